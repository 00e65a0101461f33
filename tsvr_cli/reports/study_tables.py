"""The tables of a study.

The publication formats, LaTeX and Markdown, add algorithm titles, standard deviations, data set sizes and footnotes.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from tsvr_cli.evaluation.results import FoldResult, Result, Study, StudyData
from tsvr_cli.metrics import Scores
from tsvr_cli.names import BASELINES
from tsvr_cli.reports.document import (
    BoldCell,
    ReportTable,
    choose_precision,
    choose_significant_digits,
    format_duration,
    format_number,
    format_ratio,
)
from tsvr_cli.reports.parameters import format_hyperparameters
from tsvr_cli.reports.rank_report import build_rank_tables
from tsvr_cli.reports.study_labels import add_footnotes, build_display_names, describe_experiment
from tsvr_cli.text import format_count

MAX_FOLD_TABLE_ROWS, MAX_HORIZON_COLUMNS = 25, 7
# The title of each metric, and the function that selects its best value (None if no direction is better).
METRIC_SPECS: dict[str, tuple[str, Callable[..., float] | None]] = {
    "rmse": ("RMSE", min),
    "mae": ("MAE", min),
    "r2": ("R²", max),
    "sse_sst": ("SSE/SST", min),
    "ssr_sst": ("SSR/SST", None),
    "coverage": ("Interval coverage", None),
    "width": ("Mean interval width", min),
}
INTERVAL_METRICS = ("coverage", "width")
TARGET_UNIT_METRICS = ("rmse", "mae", "width")

type RowFormatter = Callable[[list[Result]], dict[str, str]]  # maps the results of one data set to cells by model label


class StudyTableBuilder:
    """A builder of the tables of `study`, in the publication style if `is_publication` is true."""

    def __init__(self, study: Study, is_publication: bool) -> None:
        self.study, self.is_publication, self.description = (
            study,
            is_publication,
            describe_experiment(study, is_publication),
        )
        self.display_names = build_display_names(study, is_publication)
        self.footnoted_names, self.footnotes = (
            add_footnotes(study, self.display_names) if is_publication else (self.display_names, ())
        )
        self.model_labels = [label for label in self.display_names if label not in BASELINES]

    def build_tables(self) -> list[ReportTable]:
        """Build the tables for several contamination fractions, for one data set, or for several data sets."""
        study = self.study
        if len(study.plan.contamination_fractions) > 1:
            return [replace(self._build_metric_table(study.plan.metric), latex_label="contamination")]
        if len(study.sources) == 1:
            return self._build_single_dataset_tables()
        tables = [
            self._build_metric_table(metric_name)
            for metric_name in METRIC_SPECS
            if metric_name not in INTERVAL_METRICS or study.options["interval"]
        ]
        tables += [
            self._build_comparison_table(
                "Mean number of support vectors",
                "support-vectors",
                lambda results: {
                    result.label: _format_mean_count(result.compute_fold_mean("support_vector_count"))
                    for result in results
                },
            ),
            self._build_comparison_table(
                "Mean training time per fit",
                "times",
                lambda results: {
                    result.label: format_duration(result.compute_fold_mean("fit_seconds")) for result in results
                },
            ),
        ]
        if self.is_publication:
            tables.append(
                self._build_comparison_table(
                    f"Modal hyperparameters across folds: {self.description}",
                    "parameters",
                    _format_hyperparameter_cells,
                )
            )
        return tables + (
            build_rank_tables(study.ranking, self.display_names, study.plan.metric.upper()) if study.ranking else []
        )

    def _build_comparison_table(
        self, title: str, latex_label: str, format_row: RowFormatter, should_include_baselines: bool = False
    ) -> ReportTable:
        """Build a table with a column for each model and a row for each data set and contamination fraction.

        The table has the given `title` and `latex_label`. `format_row` maps the results of one row to cells by model
        label. The baselines have columns only if `should_include_baselines`.
        """
        study, is_primary_metric = self.study, latex_label == self.study.plan.metric
        key_formatters: dict[str, Callable[[StudyData], str]] = {"data set": lambda source: source.name}
        if self.is_publication and is_primary_metric:
            key_formatters["n × d"] = _format_dataset_shape
            title += "; n rows, d features"
        if len(study.plan.contamination_fractions) > 1:
            key_formatters["contam."] = lambda source: f"{source.contamination_fraction * 100:g}%"
        labels, rows = list(self.display_names) if should_include_baselines else self.model_labels, []
        for source in study.sources:
            cells = format_row([result for result in study.get_results(source) if result.scores])
            rows.append(
                [
                    *(format_key(source) for format_key in key_formatters.values()),
                    *(cells.get(label, "failed") for label in labels),
                ]
            )
        header = [
            *key_formatters,
            *((self.footnoted_names if is_primary_metric else self.display_names)[label] for label in labels),
        ]
        return ReportTable(
            title,
            header,
            "l" + "r" * (len(header) - 1),
            rows,
            latex_label,
            len(key_formatters),
            self.footnotes if is_primary_metric else (),
        )

    def _build_metric_table(self, metric_name: str) -> ReportTable:
        should_show_std = (
            self.is_publication
            and metric_name in ("rmse", "mae")
            and any(len(result.folds) > 1 for result in self.study.results)
        )
        title = METRIC_SPECS[metric_name][0] + (
            " over all held-out rows ± standard deviation across splits" if should_show_std else ""
        )
        format_row = partial(self._format_metric_cells, metric_name=metric_name, should_show_std=should_show_std)
        return self._build_comparison_table(
            f"{title}{':' if self.is_publication else ','} {self.description}",
            metric_name,
            format_row,
            metric_name not in INTERVAL_METRICS,
        )

    def _format_metric_cells(self, results: list[Result], metric_name: str, should_show_std: bool) -> dict[str, str]:
        """Return the `metric_name` cell of each of `results` by label.

        The best value is bold if its model outperforms the baselines. If `should_show_std`, a result with several folds
        includes its standard deviation.
        """
        values = {result.label: getattr(result.scores, metric_name) for result in results}
        model_values = [value for label, value in values.items() if label not in BASELINES and value is not None]
        select_best = METRIC_SPECS[metric_name][1]
        best_value = select_best(model_values) if select_best and len(model_values) > 1 else None
        reference, significant_digits, decimal_places = (
            min(model_values, default=None),
            choose_significant_digits(model_values, best_value),
            choose_precision(format_ratio, model_values, best_value, 3),
        )

        def format_cell(result: Result) -> str:
            value = values[result.label]
            text = (
                format_number(value, reference, significant_digits)
                if metric_name in TARGET_UNIT_METRICS
                else format_ratio(value, decimal_places)
            )
            if should_show_std and len(result.folds) > 1:
                text += f" ± {_format_std(result, metric_name, reference)}"
            return (
                BoldCell(text)
                if best_value is not None and value == best_value and self.study.is_better_than_baselines(result)
                else text
            )

        return {result.label: format_cell(result) for result in results}

    def _build_single_dataset_tables(self) -> list[ReportTable]:
        """Build the score table and, where they apply, the tables by forecast horizon, of intervals and by fold."""
        study, source = self.study, self.study.sources[0]
        assert source.data is not None
        results, primary_metric = study.results, study.plan.metric
        reference, primary_scores = (
            min(result.rmse for result in results),
            [result.primary_score for result in results if result.is_ranked],
        )
        format_row = partial(
            self._format_model_row,
            reference=reference,
            significant_digits=choose_significant_digits(primary_scores, min(primary_scores)),
        )
        size_text = (
            f"{_format_dataset_shape(source)} (rows × features)"
            if self.is_publication
            else format_count(source.row_count, "row")
        )
        separator = ";" if self.is_publication else ","
        title = (
            f"{source.file_name}: target {source.data.schema.target_name}, {size_text}{separator} {self.description}"
        )
        error_headings = [
            heading
            for metric_name in ("rmse", "mae")
            for heading in self._format_error_headings(metric_name, metric_name == primary_metric)
        ]
        header = ["model", *error_headings, "R²", "SVs", "fit", "parameters"]
        tables = [
            ReportTable(
                title,
                header,
                "l" + "r" * (len(header) - 2) + "l",
                list(map(format_row, results)),
                f"{source.name}-scores",
                footnotes=self.footnotes,
            )
        ]
        if len(steps := sorted({step for result in results for step in result.rmse_by_step})) > 1:
            selected_steps = [
                steps[step_index]
                for step_index in sorted(
                    {index * (len(steps) - 1) // (MAX_HORIZON_COLUMNS - 1) for index in range(MAX_HORIZON_COLUMNS)}
                )
            ]
            rows = [
                [
                    self.display_names[result.label],
                    *(format_number(rmse_by_step[step], reference) for step in selected_steps),
                ]
                for result in results
                if (rmse_by_step := result.rmse_by_step)
            ]
            horizon_header = ["model", *map(str, selected_steps)]
            tables.append(
                ReportTable(
                    "RMSE by forecast horizon (steps ahead)",
                    horizon_header,
                    "l" + "r" * len(selected_steps),
                    rows,
                    f"{source.name}-steps",
                )
            )
        if confidence_level := study.options["interval"]:
            rows = [
                [
                    self.display_names[result.label],
                    format_ratio(result.scores.coverage),
                    format_number(result.scores.width),
                ]
                for result in results
                if result.scores and result.is_ranked
            ]
            tables.append(
                ReportTable(
                    f"Prediction intervals with nominal coverage {confidence_level}",
                    ["model", "coverage", "mean width"],
                    "lrr",
                    rows,
                    f"{source.name}-intervals",
                )
            )
        if not study.is_comparison and 1 < len(results[0].folds) <= MAX_FOLD_TABLE_ROWS:
            rows = [
                [str(fold_number), *_format_fold_cells(results[0].algorithm_name, fold, reference)]
                for fold_number, fold in enumerate(results[0].folds, 1)
            ]
            tables.append(
                ReportTable(
                    "Results by fold", ["fold", "RMSE", "MAE", *header[-4:]], "lrrrrrl", rows, f"{source.name}-folds"
                )
            )
        return tables

    def _format_error_headings(self, metric_name: str, is_primary_metric: bool) -> list[str]:
        """Return the column headings of `metric_name`, with a standard deviation only if `is_primary_metric`."""
        if not is_primary_metric or all(len(result.folds) < 2 for result in self.study.results):
            return [metric_name.upper()]
        return [f"{metric_name.upper()} ± sd"] if self.is_publication else [metric_name.upper(), "sd"]

    def _format_model_row(self, result: Result, reference: float, significant_digits: int) -> list[str]:
        """Return the row of `result` in the score table.

        The errors are formatted with the reference value `reference`, and the primary metric with `significant_digits`
        digits. For a failed model, the last cell is the error message.
        """
        primary_headings = self._format_error_headings(result.metric, is_primary_metric=True)
        if result.scores is None:
            return [self.display_names[result.label], "failed", *"-" * (3 + len(primary_headings)), result.error or ""]
        error_cells = []
        for metric_name in ("rmse", "mae"):
            is_primary_metric = metric_name == result.metric
            cells = [
                format_number(
                    getattr(result.scores, metric_name), reference, significant_digits if is_primary_metric else 4
                )
            ]
            if is_primary_metric and len(result.folds) > 1:
                std_text = _format_std(result, metric_name, reference)
                cells = [f"{cells[0]} ± {std_text}"] if self.is_publication else [cells[0], std_text]
            error_cells += [BoldCell(cells[0]) if is_primary_metric and result.is_best else cells[0], *cells[1:]]
        fit_cells = _format_fit_cells(
            result.scores, result.compute_fold_mean("support_vector_count"), result.compute_fold_mean("fit_seconds")
        )
        return [
            self.footnoted_names[result.label],
            *error_cells,
            *fit_cells,
            format_hyperparameters(result.algorithm_name, result.modal_params, 3),
        ]


def _format_std(result: Result, metric_name: str, reference: float | None) -> str:
    """Format the standard deviation of `metric_name` across the folds of `result`.

    `reference` is the reference value of `format_number`. A value in scientific notation has one digit.
    """
    text = format_number(result.compute_score_std(metric_name), reference)
    return format_number(result.compute_score_std(metric_name), significant_digits=1) if "e" in text else text


def _format_dataset_shape(source: StudyData) -> str:
    """Format the shape of `source`: "400 × 6" for 400 rows of 6 features, "400 + 100 × 6" with 100 test file rows."""
    if source.data is None:
        return "-"
    row_count_text = f"{source.row_count:,}" + (f" + {source.test_row_count:,}" if source.test_row_count else "")
    return f"{row_count_text} × {len(source.data.schema.columns):,}"


def _format_mean_count(mean_count: float | None) -> str:
    return "-" if mean_count is None else f"{mean_count:.0f}"


def _format_hyperparameter_cells(results: list[Result]) -> dict[str, str]:
    """Return the modal hyperparameters of each of `results` by label, excluding the fixed hyperparameters."""
    return {
        result.label: format_hyperparameters(
            result.algorithm_name, result.modal_params, 3, excluded_names=result.fixed_params
        )
        or "-"
        for result in results
    }


def _format_fit_cells(scores: Scores, support_vector_count: float | None, fit_seconds: float | None) -> list[str]:
    return [format_ratio(scores.r2), _format_mean_count(support_vector_count), format_duration(fit_seconds)]


def _format_fold_cells(algorithm_name: str, fold: FoldResult, reference: float) -> list[str]:
    error_cells = format_number(fold.scores.rmse, reference), format_number(fold.scores.mae, reference)
    return [
        *error_cells,
        *_format_fit_cells(fold.scores, fold.support_vector_count, fold.fit_seconds),
        format_hyperparameters(algorithm_name, fold.params, 3),
    ]
