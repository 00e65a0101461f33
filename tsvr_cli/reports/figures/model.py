"""Figures of a fitted model: residuals, fitted curves, time series forecasts and hyperparameter search surfaces."""

from collections.abc import Mapping, Sequence
from itertools import cycle
from typing import Any

import numpy as np

from tsvr_cli.arrays import Array, IndexArray
from tsvr_cli.data.dataset import Dataset
from tsvr_cli.data.time_zone import add_offsets
from tsvr_cli.errors import TsvrError
from tsvr_cli.model.model import Model
from tsvr_cli.reports.figures.canvas import (
    BLUE,
    COLOR_PALETTE,
    GREY,
    ORANGE,
    PlotDestination,
    add_bottom_legend,
    configure_x_ticks,
    format_label,
    format_model_name,
    open_figure,
    sample_row_indices,
    wrap_title,
)
from tsvr_cli.reports.parameters import format_hyperparameter_value
from tsvr_cli.timeseries.forecaster import predict_scorable_rows

MAX_ANNOTATED_ROWS = 5
ZOOM_ROW_COUNT = 100  # rows in the enlarged view of the end of a long series
MAX_SURFACE_TICKS = 9

type CandidateScores = Mapping[str, Sequence[float]]  # a column for each searched hyperparameter, and a "score" column


def plot_residuals(destination: PlotDestination, dataset: Dataset, predictions: Array, title: str) -> None:
    """Plot `predictions` against the targets of `dataset`, and residuals against `predictions`, to `destination`.

    `predictions` has shape (1, row_count), or (3, row_count) with the lower and upper bounds of the interval. `title`
    is the title of the figure.
    """
    with open_figure(destination, 9, 4.3) as figure:
        _draw_residuals(figure, dataset, predictions, title)


def _draw_residuals(figure: Any, dataset: Dataset, predictions: Array, title: str) -> None:
    target_name, actual, residuals = dataset.schema.target_name, dataset.target, dataset.target - predictions[0]
    annotated_indices = _find_largest_residuals(dataset, residuals)
    plotted_indices = np.union1d(sample_row_indices(len(actual)), annotated_indices)
    plotted_indices = plotted_indices[np.argsort(predictions[0, plotted_indices])]
    figure.suptitle(
        wrap_title(
            f"{title} ({len(plotted_indices):,} of {len(actual):,} rows shown)"
            if len(plotted_indices) < len(actual)
            else title
        )
    )
    actual, (predicted, *interval_bounds) = actual[plotted_indices], predictions[:, plotted_indices]
    marker_options = {"s": 12 if len(plotted_indices) < 1000 else 5, "alpha": 0.6, "color": BLUE, "linewidths": 0}
    prediction_axes, residual_axes = figure.subplots(1, 2)
    for axes in (prediction_axes, residual_axes):
        axes.locator_params(axis="x", nbins=5)
    prediction_axes.scatter(actual, predicted, **marker_options)
    prediction_axes.axline((actual[0], actual[0]), slope=1, color=GREY, linewidth=1)
    prediction_axes.set(xlabel=f"actual {format_label(target_name)}", ylabel=f"predicted {format_label(target_name)}")
    if interval_bounds:
        residual_axes.vlines(
            predicted,
            interval_bounds[0] - predicted,
            interval_bounds[1] - predicted,
            color="#f6d9b8",
            zorder=0,
            label="prediction interval",
        )
        figure.legend(loc="outside lower right")
    residual_axes.scatter(predicted, actual - predicted, **marker_options)
    residual_axes.axhline(0, color=GREY, linewidth=1)
    residual_axes.set(xlabel=f"predicted {format_label(target_name)}", ylabel="residual (actual - predicted)")
    if dataset.line_numbers is not None:
        _annotate_residuals(
            residual_axes,
            [f"{dataset.row_noun} {line_number}" for line_number in dataset.line_numbers[annotated_indices]],
            predictions[0, annotated_indices],
            residuals[annotated_indices],
        )


def _find_largest_residuals(dataset: Dataset, residuals: Array) -> IndexArray:
    """Return the indices of the `MAX_ANNOTATED_ROWS` largest absolute `residuals`, in descending order.

    Repeated cross-validation tests a row more than once, so only the largest residual of each file line of `dataset` is
    included.
    """
    row_indices = np.argsort(-np.abs(residuals), kind="stable")[: 100 * MAX_ANNOTATED_ROWS]
    row_indices = (
        row_indices
        if dataset.line_numbers is None
        else row_indices[np.sort(np.unique(dataset.line_numbers[row_indices], return_index=True)[1])]
    )
    return row_indices[:MAX_ANNOTATED_ROWS]


def _annotate_residuals(axes: Any, labels: list[str], x: Array, y: Array) -> None:
    """Highlight the points (`x`, `y`), which are in descending order of |y|, and annotate them with `labels`.

    Each label is offset toward the center of the axes, and moved toward y = 0 if it would overlap the previous label.
    """
    axes.scatter(x, y, s=18, color=ORANGE, linewidths=0)
    (x_min, x_max), line_height, label_heights = axes.get_xlim(), np.ptp(axes.get_ylim()) / 25, {1: np.inf, -1: np.inf}
    for index in range(len(labels)):
        x_direction, y_sign = 1 if x[index] < (x_min + x_max) / 2 else -1, 1 if y[index] > 0 else -1
        label_heights[y_sign] = min(abs(y[index]), label_heights[y_sign] - line_height)
        arrow_options = {"arrowstyle": "-", "color": ORANGE, "linewidth": 0.5, "shrinkA": 0}
        text_position = x[index] + x_direction * (x_max - x_min) / 25, y_sign * label_heights[y_sign]
        axes.annotate(
            labels[index],
            (x[index], y[index]),
            text_position,
            ha="left" if x_direction > 0 else "right",
            va="center",
            size=7,
            arrowprops=arrow_options,
        )


def plot_series(
    destination: PlotDestination, dataset: Dataset, forecast_times: Array, forecasts: Mapping[str, Array], title: str
) -> None:
    """Plot the time series in `dataset` and the named `forecasts`, with an enlarged view of the end of a long series.

    Each forecast has shape (1, len(forecast_times)), or 3 rows with the lower and upper bounds of the interval. Only
    the interval of the first forecast is drawn. The figure has the title `title` and is written to `destination`.
    """
    assert dataset.series is not None
    time_column, actual_times = (
        dataset.schema.columns[dataset.series.time_column_index],
        dataset.features[:, dataset.series.time_column_index],
    )
    if time_column.format.is_utc and (time_zone := time_column.format.time_zone):
        actual_times, forecast_times = (
            add_offsets(times, time_zone.get_offsets(times)) for times in (actual_times, forecast_times)
        )
    actual_order, forecast_order = np.argsort(actual_times), np.argsort(forecast_times)
    start_times = [
        actual_times.min(),
        *([actual_times[actual_order[-ZOOM_ROW_COUNT]]] if len(actual_times) > 2 * ZOOM_ROW_COUNT else []),
    ]
    with open_figure(destination, 9, 1.2 + 2.6 * len(start_times)) as figure:
        for axes, start_time in zip(figure.subplots(len(start_times), squeeze=False).flat, start_times, strict=True):
            actual_indices, forecast_indices = (
                actual_order[actual_times[actual_order] >= start_time],
                forecast_order[forecast_times[forecast_order] >= start_time],
            )
            line_width = 1.2 if len(actual_indices) < 500 else 0.5
            axes.plot(
                actual_times[actual_indices],
                dataset.target[actual_indices],
                color="black",
                linewidth=line_width,
                label="actual",
            )
            for line_index, ((name, (predicted, *interval_bounds)), color) in enumerate(
                zip(forecasts.items(), cycle(COLOR_PALETTE))
            ):
                axes.plot(
                    forecast_times[forecast_indices],
                    predicted[forecast_indices],
                    color=color,
                    linewidth=line_width,
                    zorder=3 - line_index / 10,
                    label=format_label(name),
                )
                if interval_bounds and not line_index:
                    axes.fill_between(
                        forecast_times[forecast_indices],
                        interval_bounds[0][forecast_indices],
                        interval_bounds[1][forecast_indices],
                        color="#d3e4f2",
                        lw=0,
                        label="prediction interval",
                    )
            axes.set_ylabel(format_label(dataset.schema.target_name))
            configure_x_ticks(axes, time_column)
        axes.set_xlabel(format_label(time_column.name))
        figure.suptitle(wrap_title(title))
        add_bottom_legend(figure, axes)


def plot_surfaces(destination: PlotDestination, searches: Mapping[str, Sequence[CandidateScores]], title: str) -> None:
    """Plot a heat map of search scores for each model that searched at least two hyperparameters together.

    `searches` maps each model name to the candidate scores of each fold. The figure has the title `title` and is
    written to `destination`. Raise TsvrError if no model qualifies.
    """
    plotted_searches = {name: folds for name, folds in searches.items() if folds and len(folds[0]) > 2}
    if not plotted_searches:
        raise TsvrError(
            "--figure surface requires a joint search of two hyperparameters; "
            "add --search grid, and use a nonlinear kernel or -a tbsvr"
        )
    column_count = min(len(plotted_searches), 2)
    row_count = -(-len(plotted_searches) // column_count)
    with open_figure(destination, 1.5 + 4 * column_count, 0.6 + 3.5 * row_count) as figure:
        for subplot_number, (name, folds) in enumerate(plotted_searches.items(), 1):
            _draw_surface(figure, figure.add_subplot(row_count, column_count, subplot_number), name, folds)
        figure.suptitle(wrap_title(title, 60 if column_count == 1 else 95))


def _draw_surface(figure: Any, axes: Any, model_name: str, folds: Sequence[CandidateScores]) -> None:
    """Draw on `axes` the search scores of `model_name` over the two hyperparameters with the most distinct values.

    Each cell is the minimum over the other hyperparameters, averaged over the `folds` that evaluated the cell. A color
    bar is added to `figure`.
    """
    grid = {name: np.unique(np.hstack([fold[name] for fold in folds])) for name in folds[0] if name != "score"}
    x_name, y_name, *other_names = sorted(grid, key=lambda name: -len(grid[name]))
    fold_surfaces = np.full((len(folds), len(grid[y_name]), len(grid[x_name])), np.nan)
    for fold_surface, fold in zip(fold_surfaces, folds, strict=True):
        np.fmin.at(
            fold_surface, tuple(np.searchsorted(grid[name], fold[name]) for name in (y_name, x_name)), fold["score"]
        )
    surface = np.ma.masked_invalid(fold_surfaces).mean(axis=0)
    # Scores at the extremes of the grid are many times the minimum, so an uncapped color scale would show no contrast
    # near the optimum.
    color_limit = max(float(np.quantile(surface.compressed(), 0.8)), float(surface.min()) * 1.001)
    mesh = axes.pcolormesh(surface, cmap="viridis_r", vmax=color_limit)
    figure.colorbar(mesh, ax=axes, label="validation error", extend="max" if surface.max() > color_limit else "neither")
    best_row_index, best_column_index = np.unravel_index(surface.argmin(), surface.shape)
    axes.plot(best_column_index + 0.5, best_row_index + 0.5, "*", color=ORANGE, markersize=13, markeredgecolor="black")
    for axis, name in ((axes.xaxis, x_name), (axes.yaxis, y_name)):
        tick_indices = np.arange(0, len(grid[name]), -(-len(grid[name]) // MAX_SURFACE_TICKS))
        axis.set_ticks(
            tick_indices + 0.5,
            [_format_superscript(format_hyperparameter_value(value, 3)) for value in grid[name][tick_indices].tolist()],
        )
        axis.set_label_text(format_label(name))
    axes.set_title(
        format_label(model_name) + (f", minimized over {' and '.join(other_names)}" if other_names else ""), fontsize=10
    )


def _format_superscript(text: str) -> str:
    """Convert the exponent in `text` to superscript characters: "2^-4" becomes "2⁻⁴"."""
    base, _, exponent = text.partition("^")
    return base + exponent.translate(str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹"))


def plot_fit(destination: PlotDestination, model: Model, dataset: Dataset, support_mask: np.ndarray) -> None:
    """Plot `model` on its training `dataset`: the fitted curves for a single feature, or otherwise the predictions.

    `support_mask` has shape (row_count,) and is true for the support vectors. The figure is written to `destination`.
    """
    if dataset.is_univariate:
        with open_figure(destination, 7.5, 4.8) as figure:
            _draw_curves(figure, model, dataset, support_mask)
    else:
        plot_predictions(
            destination, model, *predict_scorable_rows(model, dataset), data_description="the training rows"
        )


def plot_search(destination: PlotDestination, model: Model) -> None:
    """Plot the scores of the hyperparameter search of `model` as a heat map, and write it to `destination`."""
    tuning = model.record.tuning
    searches = {format_model_name(model): [tuning.candidate_scores] if tuning else []}
    plot_surfaces(destination, searches, f"{format_label(model.record.dataset_name)}: hyperparameter search")


def plot_predictions(
    destination: PlotDestination, model: Model, dataset: Dataset, predictions: Array, data_description: str = ""
) -> None:
    """Plot `predictions` against time if `dataset` is a time series, or otherwise against the actual values.

    `data_description` replaces the name of `dataset` in the title, which also names `model`. The figure is written to
    `destination`.
    """
    title = f"{format_model_name(model)}, on {data_description or format_label(dataset.name)}"
    if dataset.series:
        plot_series(
            destination,
            dataset,
            dataset.features[:, dataset.series.time_column_index],
            {"one-step-ahead forecast": predictions},
            title,
        )
    else:
        plot_residuals(destination, dataset, predictions, title)


def _draw_curves(figure: Any, model: Model, dataset: Dataset, support_mask: np.ndarray) -> None:
    """Draw on `figure` the prediction and the two bound functions of `model`, which has a single feature.

    The rows of the training `dataset` are drawn as points, and `support_mask` is true for the support vectors.
    """
    axes, plotted_indices = figure.subplots(), sample_row_indices(len(dataset))
    x_grid = np.linspace(model.encoder.minimum[0], model.encoder.maximum[0], 400)
    curves, x, y, support_mask = (
        model.predict(x_grid[:, None]),
        dataset.features[plotted_indices, 0],
        dataset.target[plotted_indices],
        support_mask[plotted_indices],
    )
    if model.interval:
        interval_label = f"{model.interval.level * 100:g}% interval"
        axes.fill_between(
            x_grid, curves.interval_low, curves.interval_high, color="#e2ecf5", zorder=0, lw=0, label=interval_label
        )
    marker_scale = 1 if len(plotted_indices) < 600 else 0.3
    axes.scatter(x, y, s=9 * marker_scale, color=GREY, linewidths=0, label="training rows")
    axes.scatter(
        x[support_mask],
        y[support_mask],
        s=36 * marker_scale,
        facecolors="none",
        edgecolors="#444444",
        lw=0.5,
        label="support vectors",
    )
    axes.plot(x_grid, curves.upper_bound, "--", color=ORANGE, label="upper bound function")
    axes.plot(x_grid, curves.prediction, color=BLUE, linewidth=2, label="prediction")
    axes.plot(x_grid, curves.lower_bound, "-.", color=ORANGE, label="lower bound function")
    axes.set(
        title=format_model_name(model),
        xlabel=format_label(dataset.schema.columns[0].name),
        ylabel=format_label(dataset.schema.target_name),
    )
    configure_x_ticks(axes, dataset.schema.columns[0])
    figure.legend(loc="outside lower center", ncols=3)
