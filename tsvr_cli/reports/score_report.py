"""The report of the `score` command, which evaluates a saved model on labelled rows."""

from tsvr_cli.arrays import Array
from tsvr_cli.data.dataset import Dataset
from tsvr_cli.metrics import RMSE, compute_scores, find_dominant_rows
from tsvr_cli.model.model import Model
from tsvr_cli.reports.document import Report, ReportTable, format_number, format_ratio
from tsvr_cli.reports.model_report import format_dominant_rows_remark
from tsvr_cli.reports.study_serialization import serialize_scores
from tsvr_cli.text import format_count


def build_score_report(model: Model, dataset: Dataset, predictions: Array) -> Report:
    """Build the report of `tsvr score` for `model` on `dataset`.

    `predictions` has shape (1, row_count), or (3, row_count) with the lower and upper bounds of the interval.
    """
    scores = compute_scores(dataset.target, predictions, dataset.row_weights)
    rows = [
        ["RMSE", format_number(scores.rmse)],
        ["MAE", format_number(scores.mae, scores.rmse)],
        ["R²", format_ratio(scores.r2)],
    ]
    rows.append(["Bias (predicted - actual)", format_number(scores.bias, scores.rmse)])
    record: dict[str, object] = {"dataset": dataset.name, "target": model.schema.target_name, "rows": len(dataset)}
    record |= serialize_scores(scores, has_interval=model.interval is not None)
    if model.interval:
        record["interval"] = model.interval.level
        rows += [
            [f"Coverage of the {model.interval.level * 100:g}% interval", format_ratio(scores.coverage)],
            ["Mean interval width", format_number(scores.width, scores.rmse)],
        ]
    remarks = (
        ["Each row is forecast from the actual target values before it; use tsvr cv to score longer horizons."]
        if model.history
        else []
    )
    if scores.r2 is not None and scores.r2 <= 0:
        remarks.append("The model is no better than predicting the mean target of these rows.")
    row_locations, error_fraction = find_dominant_rows(dataset, dataset.target - predictions[0], RMSE)
    if row_locations:
        remarks.append(format_dominant_rows_remark(row_locations, error_fraction, RMSE))
    title = f"{model.record.title} model of {model.schema.target_name}, on {dataset.name}"
    return Report(
        [ReportTable(f"{title}: {format_count(len(dataset), 'row')}", ["", ""], "lr", rows)], record, [record], remarks
    )
