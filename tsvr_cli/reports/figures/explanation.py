"""Figures that explain a model: feature importance with partial dependence, and a waterfall of Shapley values."""

import re
from pathlib import Path
from typing import Any

import numpy as np

from tsvr_cli.arrays import Array
from tsvr_cli.data.dataset import Column
from tsvr_cli.inspection.feature_effects import PartialDependence, compute_partial_dependence
from tsvr_cli.inspection.shapley import Explanation
from tsvr_cli.io.parsing.raw_column import format_typed_value
from tsvr_cli.model.model import Model
from tsvr_cli.reports.document import format_number
from tsvr_cli.reports.figures.canvas import (
    BLUE,
    GREY,
    ORANGE,
    PlotDestination,
    configure_x_ticks,
    format_label,
    format_model_name,
    open_figure,
    wrap_title,
)
from tsvr_cli.text import format_count

MAX_IMPORTANCE_BARS, MAX_DEPENDENCE_PANELS, PANELS_PER_ROW = 20, 6, 3
MAX_WATERFALL_BARS = 14
MIN_WAVELENGTH_COUNT = 20
NUMBERED_NAME_PATTERN = re.compile(r"(\D*)(\d+(?:\.\d+)?)(\D*)")  # prefix, number and suffix, as in "nir_1200nm"


def plot_feature_effects(destination: PlotDestination, model: Model, importances: dict[str, float]) -> None:
    """Plot the feature `importances`, and the partial dependence of `model` on the most important features.

    `importances` must be in descending order. For spectral data, importance is plotted against wavelength. The figure
    is written to `destination`.
    """
    column_indices = {column.name: index for index, column in enumerate(model.schema.columns)}
    wavelengths, target_label = _detect_spectrum(model), format_label(model.schema.target_name)
    important_names = [
        name for name, importance in importances.items() if importance > 0 and not (wavelengths and name in wavelengths)
    ]
    dependences = [
        compute_partial_dependence(model, column_indices[name]) for name in important_names[:MAX_DEPENDENCE_PANELS]
    ]
    importance_height, panel_row_count = (
        3 if wavelengths else 0.8 + 0.22 * min(len(importances), MAX_IMPORTANCE_BARS),
        -(-len(dependences) // PANELS_PER_ROW),
    )
    with open_figure(destination, 9, 0.4 + importance_height + 2.4 * panel_row_count) as figure:
        grid = figure.add_gridspec(
            1 + panel_row_count,
            min(len(dependences), PANELS_PER_ROW) or 1,
            height_ratios=[importance_height, *[2.4] * panel_row_count],
        )
        importance_axes = figure.add_subfigure(grid[0, :]).subplots()
        if wavelengths:
            importance_axes.fill_between(
                list(wavelengths.values()), [100 * importances[name] for name in wavelengths], color=BLUE, lw=0.5
            )
            importance_axes.set(
                xlabel=" to ".join(format_label([*wavelengths][index]) for index in (0, -1)),
                ylabel="importance (% of total)",
            )
        else:
            _draw_importance_bars(importance_axes, importances)
        panels = (
            figure.add_subfigure(grid[1:, :]).subplots(panel_row_count, grid.ncols, sharey=True, squeeze=False)
            if panel_row_count
            else None
        )
        for panel_index, axes in enumerate(panels.flat if panels is not None else ()):
            if panel_index < len(dependences):
                _draw_partial_dependence(axes, dependences[panel_index])
                axes.set_ylabel("" if panel_index % PANELS_PER_ROW else f"predicted {format_label(target_label, 18)}")
            else:
                axes.remove()
        figure.suptitle(
            wrap_title(f"Feature importance and partial dependence for {target_label}: {format_model_name(model)}")
        )


def _detect_spectrum(model: Model) -> dict[str, float]:
    """Return the wavelength of each column by name if the features of `model` form a spectrum, or an empty dict.

    In a spectrum, at least 80% of the columns have monotonically numbered names with a common prefix and suffix, and
    their means or their standard deviations vary smoothly.
    """
    encoder, columns = model.encoder, model.schema.columns
    groups: dict[tuple[str, str], dict[int, float]] = {}
    for numeric_index, column_index in enumerate(encoder.numeric_indices.tolist()):
        if (match := NUMBERED_NAME_PATTERN.fullmatch(columns[column_index].name)) and columns[
            column_index
        ].file_index >= 0:
            groups.setdefault((match[1], match[3]), {})[numeric_index] = float(match[2])
    largest_group = max(groups.values(), key=len, default={})
    if (
        len(largest_group) < max(MIN_WAVELENGTH_COUNT, 0.8 * len(columns))
        or len(set(np.sign(np.diff([*largest_group.values()])))) > 1
    ):
        return {}
    if not any(_is_smooth(values[list(largest_group)]) for values in (encoder.mean, encoder.std)):
        return {}
    return {
        columns[encoder.numeric_indices[numeric_index]].name: wavelength
        for numeric_index, wavelength in largest_group.items()
    }


def _is_smooth(values: Array) -> bool:
    """Return whether the mean squared difference of adjacent `values` is below 0.3 times their variance.

    For independent values, the expected ratio is 2.
    """
    return bool(np.mean(np.diff(values) ** 2) < 0.3 * values.var())


def _draw_importance_bars(axes: Any, importances: dict[str, float]) -> None:
    names = list(importances)[:MAX_IMPORTANCE_BARS]
    bars = axes.barh(range(len(names)), [100 * importances[name] for name in names], color=BLUE)
    axes.bar_label(bars, fmt="%.1f", padding=3)
    axes.set_yticks(range(len(names)), [format_label(name) for name in names])
    axes.invert_yaxis()
    truncation_note = f", top {len(names)} of {len(importances):,}" if len(names) < len(importances) else ""
    axes.set_xlabel(f"importance (% of total){truncation_note}")


def _draw_partial_dependence(axes: Any, dependence: PartialDependence) -> None:
    """Draw `dependence` on `axes`: points for a categorical or Boolean feature, otherwise a curve with a rug plot."""
    column = dependence.column
    axes.set_xlabel(format_label(column.name, 30))
    axes.grid(axis="y", color="#e6e6e6")
    axes.set_axisbelow(True)
    if column.kind in ("category", "boolean"):
        sort_indices = np.argsort(dependence.predictions) if column.categories else np.arange(2)
        tick_labels = [
            format_label((column.categories or ("no", "yes"))[int(dependence.grid_values[index])], 12)
            for index in sort_indices
        ]
        axes.plot(dependence.predictions[sort_indices], "o", color=BLUE)
        rotation_options = {"rotation": 45, "ha": "right"} if sum(map(len, tick_labels)) > 24 else {}
        axes.set_xticks(range(len(tick_labels)), tick_labels, fontsize=8, **rotation_options)
        axes.set_xlim(-0.5, len(tick_labels) - 0.5)
        return
    axes.plot(dependence.grid_values, dependence.predictions, color=BLUE)
    axes.plot(
        dependence.observed_values,
        np.full(len(dependence.observed_values), 0.025),
        "|",
        color=GREY,
        alpha=0.25,
        transform=axes.get_xaxis_transform(),
    )
    configure_x_ticks(axes, column, tick_count=4)


def plot_waterfall(
    path: Path, model: Model, features: Array, explanation: Explanation, row_number: int, background_description: str
) -> None:
    """Save to `path` a waterfall of one row's Shapley values, from the base value to the prediction of `model`.

    `features` has shape (feature_count,), and `explanation` contains that row only. `row_number` starts at 1. The title
    states that the values are relative to `background_description`.
    """
    contributions, columns, prediction = (
        explanation.contributions[0],
        model.schema.columns,
        float(explanation.prediction[0]),
    )
    sort_indices = np.argsort(-np.abs(contributions), kind="stable")
    top_indices = sort_indices if len(sort_indices) <= MAX_WATERFALL_BARS else sort_indices[: MAX_WATERFALL_BARS - 1]
    tick_labels, bar_values = (
        [
            f"{format_label(columns[index].name, 28)} = {_format_feature_value(columns[index], features[index])}"
            for index in top_indices
        ],
        contributions[top_indices],
    )
    if len(top_indices) < len(sort_indices):
        tick_labels.append(format_count(len(sort_indices) - len(top_indices), "other feature"))
        bar_values = np.append(bar_values, contributions[sort_indices[len(top_indices) :]].sum())
    bar_ends, reference = explanation.base + np.cumsum(bar_values), float(np.abs(bar_values).max())
    with open_figure(path, 8, 1.9 + 0.34 * len(tick_labels)) as figure:
        axes = figure.subplots()
        bars = axes.barh(
            range(len(tick_labels)),
            bar_values,
            0.7,
            bar_ends - bar_values,
            color=np.where(bar_values < 0, ORANGE, BLUE),
        )
        bar_labels = [("+" if value >= 0 else "") + format_number(value, reference, 3) for value in bar_values]
        axes.bar_label(bars, bar_labels, padding=3, bbox={"color": "white", "pad": 0.5})
        axes.vlines(
            bar_ends[:-1], np.arange(len(bar_ends) - 1) - 0.35, np.arange(1, len(bar_ends)) + 0.35, color=GREY, lw=0.8
        )
        for value, line_style, name in ((explanation.base, ":", "base value"), (prediction, "-", "prediction")):
            axes.axvline(
                value,
                color=GREY,
                linestyle=line_style,
                lw=1,
                zorder=0,
                label=f"{name} {format_number(value, reference, 3)}",
            )
        axes.set_yticks(range(len(tick_labels)), tick_labels)
        axes.use_sticky_edges = False
        axes.margins(x=0.15)
        axes.invert_yaxis()
        axes.set_xlabel(format_label(model.schema.target_name))
        figure.suptitle(
            wrap_title(
                f"Shapley values for {format_label(model.schema.target_name)} in row {row_number}, "
                f"relative to {background_description}"
            )
        )
        figure.legend(loc="outside lower center", ncols=2)


def _format_feature_value(column: Column, value: float) -> str:
    if np.isnan(value):
        return "(missing)"
    if column.kind == "category":
        return "(unseen category)" if value < 0 else format_label(column.categories[int(value)], 20)
    return f"{value:.6g}" if column.kind == "number" else format_typed_value(column.kind, value)
