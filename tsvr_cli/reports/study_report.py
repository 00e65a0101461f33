"""The report of the `cv` and `compare` commands: tables, remarks and warnings for a study."""

import shlex
from collections import Counter
from dataclasses import replace

from tsvr_cli.evaluation.results import Result, Study
from tsvr_cli.evaluation.statistics import SIGNIFICANCE_LEVEL
from tsvr_cli.metrics import METRICS, find_dominant_rows
from tsvr_cli.names import MEAN_BASELINE
from tsvr_cli.reports.document import Report, merge_target_reports
from tsvr_cli.reports.model_report import format_boundary_remark, format_dominant_rows_remark
from tsvr_cli.reports.notes import format_outlier_notes
from tsvr_cli.reports.rank_report import format_rank_remarks
from tsvr_cli.reports.study_labels import is_publication_format
from tsvr_cli.reports.study_serialization import build_csv_rows, serialize_study
from tsvr_cli.reports.study_tables import StudyTableBuilder
from tsvr_cli.text import format_count, format_list


def build_study_report(study: Study, output_format: str) -> Report:
    """Build the report of `study` for `output_format`, with separate tables for each target of a single file."""
    target_studies = study.split_by_target()
    text_report = merge_target_reports(
        [target_study.sources[0].target_name or "" for target_study in target_studies],
        [_build_text_report(target_study, output_format) for target_study in target_studies],
    )
    return replace(
        text_report, json_record=serialize_study(study, output_format == "json"), csv_rows=build_csv_rows(study)
    )


def _build_text_report(study: Study, output_format: str) -> Report:
    """Build a report with the tables and remarks of `study` for `output_format`, but without JSON or CSV data."""
    builder = StudyTableBuilder(study, is_publication_format(output_format))
    if len(study.plan.contamination_fractions) > 1:
        remarks = [
            "The contam. column is the percentage of training targets that are contaminated. The noise size is "
            "in standard deviations of the uncontaminated training target. Test rows are not contaminated."
        ]
    elif len(study.sources) > 1:
        remarks = format_rank_remarks(study.ranking, builder.display_names)
    else:
        remarks = _format_single_dataset_remarks(study, builder.display_names)
    return Report(builder.build_tables(), {}, [], remarks + _format_warnings(study))


def _format_single_dataset_remarks(study: Study, display_names: dict[str, str]) -> list[str]:
    """Return remarks that explain the score table of `study` and state whether its best model is significantly better.

    `display_names` maps each model label to its name in the remarks.
    """
    metric_name, best_result = (
        study.plan.metric.upper(),
        next((result for result in study.results if result.is_best), None),
    )
    if all(len(result.folds) < 2 for result in study.results):
        return (
            [
                f"{display_names[best_result.label]} has the lowest {metric_name}; "
                "statistical significance cannot be tested with a single split."
            ]
            if best_result
            else []
        )
    remarks = [
        f"Scores are computed over all held-out rows; sd is the standard deviation of the per-fold {metric_name}. "
        "The support vector count (SVs) and training time (fit) are means over the folds, and the parameters are the "
        "modal (most often selected) hyperparameters."
    ]
    if best_result and study.plan.has_test_file:
        remarks.append(
            f"{display_names[best_result.label]} has the lowest {metric_name}; "
            "statistical significance is not tested, because all repeats use the same test rows."
        )
    elif best_result:
        indistinguishable_models = [
            display_names[result.label]
            for result in study.results
            if result.p_value_against_best is not None and result.p_value_against_best >= SIGNIFICANCE_LEVEL
        ]
        conclusion = (
            f"{format_list(indistinguishable_models, 30)} "
            f"{'is' if len(indistinguishable_models) == 1 else 'are'} not significantly different from it"
            if indistinguishable_models
            else "every other model is significantly worse"
        )
        remarks.append(
            f"{display_names[best_result.label]} has the lowest {metric_name}; {conclusion} "
            f"(corrected resampled t-test, {SIGNIFICANCE_LEVEL:.0%} level)."
        )
    return remarks


def _format_warnings(study: Study) -> list[str]:
    """Return the distinct warnings about the validity of the scores of `study`, and about its failed models."""
    remarks = []
    if study.plan.protocol == "paper":
        remarks.append("These scores are optimistic, because the hyperparameters were selected on the same test rows.")
    if study.ranking and any(source.target_name for source in study.sources):
        remarks.append("The targets of one file are not independent, so these tests overstate significance.")
    for source in study.sources:
        results, prefix = study.get_results(source), f"{source.title}: " if len(study.sources) > 1 else ""
        for result in results:
            boundary_counts = Counter(name for fold in result.folds for name in fold.boundary_params)
            if boundary_names := tuple(
                name for name, count in boundary_counts.items() if 2 * count > len(result.folds)
            ):
                remarks.append(f"{prefix}{result.label}: {format_boundary_remark(boundary_names)}")
        model_results = [result for result in results if result.is_ranked]
        remarks += [f"{prefix}{note}" for note in _describe_automatic_steps(model_results)]
        if model_results and not any(map(study.is_better_than_baselines, model_results)):
            best_baseline = min(
                (result for result in results if result.is_baseline), key=lambda result: result.primary_score
            )
            baseline_text = (
                "the baseline that predicts the mean"
                if best_baseline.algorithm_name == MEAN_BASELINE
                else f"the {best_baseline.title.lower()} baseline"
            )
            remarks.append(f"{prefix}No model outperforms {baseline_text}.")
        elif len(results) == 1 and results[0].scores and (results[0].scores.r2 or 0) < 0:
            remarks.append("The model is no better than predicting the mean.")
        if source.data and (series := source.data.series):
            exogenous_note = (
                " The other features are assumed to be known at forecast time."
                if len(source.data.schema.columns) > 1
                else ""
            )
            remarks.append(
                f"{prefix}The seasonal period is {format_count(series.seasonal_period, 'step')}.{exogenous_note}"
            )
        date_columns = (
            [column.name for column in source.data.schema.columns if column.kind == "date"] if source.data else []
        )
        if date_columns and source.data and source.data.order_keys is None and not source.test_row_count:
            remarks.append(
                f"{prefix}The data has a date column, but the folds are shuffled, so models are trained on rows that "
                f"are later than their test rows. To evaluate forecasts, add --order {shlex.quote(date_columns[0])}."
            )
        if prefix:
            remarks += [f"{prefix}{failure}" for failure in format_failures(results)]
    return list(dict.fromkeys(remarks))


def _describe_automatic_steps(results: list[Result]) -> list[str]:
    """Return remarks on outliers and damped predictions, for the `results` of one data set."""
    outliers = [outlier for result in results[:1] for fold in result.folds for outlier in fold.outliers]
    remarks = format_outlier_notes(outliers, "when training any model, but still scored as test rows")
    best_result = min(results, key=lambda result: result.primary_score) if outliers else None
    if best_result and best_result.source.data:
        test_data, metric = (
            best_result.source.data.take_without_features(best_result.test_indices),
            METRICS[best_result.metric],
        )
        row_locations, error_fraction = find_dominant_rows(
            test_data, test_data.target - best_result.predictions[0], metric
        )
        remarks += [format_dominant_rows_remark(row_locations, error_fraction, metric)] if row_locations else []
    damped_models = [
        f"{result.label} ({format_count(damped_count, 'row')})"
        for result in results
        if (damped_count := sum(fold.damped_row_count for fold in result.folds))
    ]
    return remarks + (
        [f"Predictions damped toward the model's linear trend: {format_list(damped_models)}."] if damped_models else []
    )


def format_failures(results: list[Result]) -> list[str]:
    """Return one message for each distinct error in the `results` of one data set, naming the models that failed."""
    errors = dict.fromkeys(result.error for result in results if result.error)
    return [
        f"{format_list([result.label for result in results if result.error == error])} failed: {error}"
        for error in errors
    ]
