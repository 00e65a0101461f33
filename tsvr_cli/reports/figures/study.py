"""Figures of the `cv` and `compare` commands."""

from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np

from tsvr_cli.errors import TsvrError
from tsvr_cli.evaluation.contamination import select_training_rows
from tsvr_cli.evaluation.results import Study, make_curve_grid
from tsvr_cli.names import BASELINES, MEAN_BASELINE
from tsvr_cli.reports.figures.canvas import (
    BLUE,
    COLOR_PALETTE,
    ORANGE,
    PlotDestination,
    add_bottom_legend,
    configure_x_ticks,
    format_label,
    open_figure,
    plot_targets,
    sample_row_indices,
    wrap_title,
)
from tsvr_cli.reports.figures.model import plot_residuals, plot_series, plot_surfaces
from tsvr_cli.reports.figures.ranks import plot_ranks
from tsvr_cli.reports.study_labels import build_display_names, describe_experiment, describe_protocol

# Line styles and markers distinguish the models in greyscale.
LINE_STYLES, MARKERS = ("-", "--", "-.", ":"), "osD^vP"


def plot_study(path: Path, study: Study, figure_type: str) -> None:
    """Save the figure of `study` to `path`, with a panel for each target. `figure_type` is the value of --figure."""
    target_studies = [
        target_study
        for target_study in study.split_by_target()
        if any(result.is_ranked for result in target_study.results)
    ]
    plot_targets(path, _plot_target, [(target_study, figure_type) for target_study in target_studies])


def _plot_target(destination: PlotDestination, study: Study, figure_type: str) -> None:
    """Plot the `study` of one target, and write the figure to `destination`.

    If `figure_type` is "auto", the structure of the study determines the figure.
    """
    display_names, first_source = build_display_names(study, is_publication=True), study.sources[0]
    if figure_type == "surface":
        searches = {
            display_names[result.label]: [fold.candidates for fold in result.folds]
            for result in study.get_results(first_source)
            if result.is_ranked
        }
        plot_surfaces(
            destination,
            searches,
            f"{format_label(first_source.name)}: {describe_experiment(study, is_publication=False)}",
        )
    elif figure_type == "curves" or (
        figure_type == "auto" and len(study.sources) == 1 and first_source.test_row_count and _can_plot_curves(study)
    ):
        _plot_curves(destination, study, display_names)
    elif len(study.plan.contamination_fractions) > 1:
        _plot_contamination(destination, study, display_names)
    elif len(study.sources) > 1:
        if study.ranking is None:
            raise TsvrError(
                "--plot cannot draw ranks: ranking requires two models, and two data sets on which all models ran"
            )
        plot_ranks(
            destination,
            study.ranking,
            display_names,
            f"Mean rank by {study.plan.metric.upper()}",
            describe_protocol(study),
        )
    elif first_source.data and first_source.data.series:
        _plot_forecasts(destination, study, display_names)
    elif len(study.results) > 1:
        with open_figure(destination, 7.5, 1.6 + 0.36 * len(study.results)) as figure:
            _draw_fold_errors(figure, study, display_names)
    else:
        result, dataset = study.results[0], first_source.data
        assert dataset is not None
        title = f"{format_label(display_names[result.label])}, held-out predictions: {describe_protocol(study)}"
        plot_residuals(destination, dataset.take_without_features(result.test_indices), result.predictions, title)


def _plot_forecasts(destination: PlotDestination, study: Study, display_names: dict[str, str]) -> None:
    """Plot to `destination` the forecasts of the best model of `study` and of the better naive baseline.

    The candidate baselines are the naive and the seasonal naive forecast. `display_names` maps labels to legend
    entries.
    """
    source = study.sources[0]
    assert source.data is not None and source.data.series is not None
    result_groups = (
        [result for result in study.results if result.is_ranked],
        [result for result in study.results if result.is_baseline and result.algorithm_name != MEAN_BASELINE],
    )
    best_results = [min(results, key=lambda result: result.primary_score) for results in result_groups]
    forecast_times = source.data.features[best_results[0].test_indices, source.data.series.time_column_index]
    forecasts = {display_names[result.label]: result.predictions for result in best_results}
    plot_series(
        destination,
        source.data,
        forecast_times,
        forecasts,
        f"{format_label(source.name)}: {describe_experiment(study, is_publication=False)}",
    )


def _can_plot_curves(study: Study) -> bool:
    return study.sources[0].data is not None and study.sources[0].data.is_univariate


def _plot_curves(destination: PlotDestination, study: Study, display_names: dict[str, str]) -> None:
    """Plot to `destination` the fitted curve of each model of `study`, named by `display_names`.

    The curves are those of the first split and the last contamination fraction. Test rows that lie on a smooth curve
    are drawn as a line instead of as points.
    """
    source = study.sources[-1]
    results, dataset = [result for result in study.get_results(source) if result.is_ranked], source.data
    x_grid = make_curve_grid(dataset) if dataset else None
    assert dataset is not None and x_grid is not None
    split = results[0].folds[0].split
    training_data, _ = select_training_rows(
        dataset,
        split,
        study.plan.make_contamination(source.contamination_fraction),
        bool(study.options["keep_extremes"]),
    )
    test_data = dataset.take(split.test_indices)
    sort_indices = np.argsort(test_data.features[:, 0])
    x, y, plotted_indices = (
        test_data.features[sort_indices, 0],
        test_data.target[sort_indices],
        sample_row_indices(len(training_data)),
    )
    with open_figure(destination, 7.5, 4.8) as figure:
        axes = figure.subplots()
        axes.scatter(
            training_data.features[plotted_indices, 0],
            training_data.target[plotted_indices],
            s=9,
            color="#b5b5b5",
            lw=0,
            label="training rows",
        )
        if len(y) >= 20 and np.mean(np.diff(y, 2) ** 2) < 0.01 * y.var():
            axes.plot(x, y, color="black", linewidth=2.5, label="noise-free test function")
        else:
            axes.scatter(
                x[plotted_indices := sample_row_indices(len(y))],
                y[plotted_indices],
                s=9,
                color="black",
                lw=0,
                label="test rows",
            )
        for result, color, line_style in zip(results, cycle(COLOR_PALETTE), cycle(LINE_STYLES)):
            axes.plot(
                x_grid[:, 0],
                result.folds[0].curve_predictions,
                line_style,
                color=color,
                linewidth=1.4,
                label=format_label(display_names[result.label]),
            )
        configure_x_ticks(axes, dataset.schema.columns[0])
        axes.set(xlabel=format_label(dataset.schema.columns[0].name), ylabel=format_label(dataset.schema.target_name))
        contamination_text = (
            f", {source.contamination_fraction * 100:g}% contamination"
            if len(study.plan.contamination_fractions) > 1
            else ""
        )
        figure.suptitle(
            wrap_title(
                f"{format_label(source.name)}: {describe_experiment(study, is_publication=False)}{contamination_text}"
            )
        )
        add_bottom_legend(figure, axes)


def _plot_contamination(destination: PlotDestination, study: Study, display_names: dict[str, str]) -> None:
    """Plot to `destination` the test error of each model of `study` against the contamination fraction.

    Each data set has a subplot. `display_names` maps labels to legend entries.
    """
    dataset_names, metric_name = (
        list(dict.fromkeys(result.source.name for result in study.results if result.is_ranked)),
        study.plan.metric,
    )
    column_count = min(len(dataset_names), 3)
    row_count = -(-len(dataset_names) // column_count)
    with open_figure(destination, max(7, 3.4 * column_count), 1.6 + 2.9 * row_count) as figure:
        for subplot_number, dataset_name in enumerate(dataset_names, 1):
            axes = figure.add_subplot(row_count, column_count, subplot_number)
            for model_label, color, line_style, marker in zip(
                [label for label in display_names if label not in BASELINES],
                cycle(COLOR_PALETTE),
                cycle(LINE_STYLES),
                cycle(MARKERS),
            ):
                model_results = [
                    result
                    for result in study.results
                    if result.source.name == dataset_name and result.label == model_label and result.scores
                ]
                percentages, errors = (
                    [100 * result.source.contamination_fraction for result in model_results],
                    [result.primary_score for result in model_results],
                )
                axes.plot(
                    percentages,
                    errors,
                    line_style,
                    color=color,
                    marker=marker,
                    markersize=5,
                    label=format_label(display_names[model_label]),
                )
            axes.set(xlabel="contaminated training targets (%)", ylabel=f"test {metric_name.upper()}")
            axes.set_title(format_label(dataset_name), fontsize=10)
        figure.suptitle(wrap_title(describe_experiment(study, is_publication=False)))
        add_bottom_legend(figure, axes)


def _draw_fold_errors(figure: Any, study: Study, display_names: dict[str, str]) -> None:
    """Draw on `figure` the per-fold and pooled errors of each model of `study`, named by `display_names`.

    The error of the mean baseline appears only in the axis label, because plotting it would compress the scale.
    """
    results, axes = [result for result in study.results if result.is_ranked], figure.subplots()
    for index, result in enumerate(results):
        errors = result.get_fold_scores(result.metric)
        axes.scatter(
            errors, [index] * len(errors), color=BLUE, alpha=0.55, lw=0, label=None if index else "single fold"
        )
    axes.scatter(
        [result.primary_score for result in results],
        range(len(results)),
        marker="|",
        s=260,
        color=ORANGE,
        label="pooled over all folds",
    )
    axes.set_yticks(
        range(len(results)),
        [format_label(display_names[result.label]) + (" (best)" if result.is_best else "") for result in results],
    )
    baseline_error = next(result.primary_score for result in study.results if result.algorithm_name == MEAN_BASELINE)
    axes.set(
        ylim=(len(results) - 0.5, -0.5),
        xlabel=f"{study.plan.metric.upper()} (predicting the mean gives {baseline_error:.4g})",
    )
    axes.grid(axis="y", color="#e6e6e6")
    axes.set_axisbelow(True)
    figure.suptitle(wrap_title(f"{format_label(study.sources[0].name)}: {describe_protocol(study)}"))
    figure.legend(loc="outside lower center", ncols=2)
