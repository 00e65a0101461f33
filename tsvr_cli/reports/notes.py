"""Notes about extrapolation, unseen categories, clipped or damped predictions, and removed outliers."""

from collections.abc import Iterable
from math import isfinite

from tsvr_cli.arrays import Matrix
from tsvr_cli.data.dataset import Column
from tsvr_cli.inspection.drift import DriftMonitor
from tsvr_cli.io.parsing.raw_column import format_typed_value
from tsvr_cli.model.model import Model, Prediction
from tsvr_cli.preprocessing.outliers import Outlier
from tsvr_cli.text import format_count, format_list

MAX_EXTRAPOLATION_NOTES = 5  # one for each column; further columns are listed in a single note


class PredictionMonitor:
    """An accumulator of the extrapolated, clipped and damped predictions of `model` over batches of rows."""

    def __init__(self, model: Model) -> None:
        self.model, self.drift_monitor = model, DriftMonitor(model)
        self.clipped_count = self.damped_count = 0

    def update(self, features: Matrix, prediction: Prediction) -> None:
        """Add one batch of `features` and the model's `prediction` for that batch."""
        self.drift_monitor.update(features)
        self.clipped_count += int(prediction.clipped.sum())
        self.damped_count += int(prediction.damped.sum())

    def format_notes(self) -> list[str]:
        """Return the notes for all batches added so far."""
        extrapolations, target = self.drift_monitor.find_extrapolations(), self.model.schema.target_name
        notes = [
            f"Extrapolation in {format_count(item.row_count, 'row')}: {item.column.name!r} "
            f"{'is' if item.row_count == 1 else 'reaches'} {_format_value(item.column, item.farthest_value)}, "
            f"training range {_format_value(item.column, item.training_min)} to "
            f"{_format_value(item.column, item.training_max)}."
            for item in extrapolations[:MAX_EXTRAPOLATION_NOTES]
        ]
        if remaining_names := [repr(item.column.name) for item in extrapolations[MAX_EXTRAPOLATION_NOTES:]]:
            notes.append(f"Other features with values outside the training range: {format_list(remaining_names)}.")
        if self.clipped_count:
            bounds_text = format_bounds(self.model.prediction_bounds)
            notes.append(
                f"Clipped the prediction of {target!r} in {format_count(self.clipped_count, 'row')} to {bounds_text}."
            )
        if self.damped_count:
            notes.append(
                f"Damped the prediction of {target!r} in {format_count(self.damped_count, 'row')}, where it deviates "
                "further from the model's linear trend than the training data supports."
            )
        return notes


def format_prediction_notes(model: Model, features: Matrix, prediction: Prediction) -> list[str]:
    """Return the notes of a `PredictionMonitor` of `model` for a single batch of `features` and its `prediction`."""
    monitor = PredictionMonitor(model)
    monitor.update(features, prediction)
    return monitor.format_notes()


def format_unseen_notes(model: Model, features: Matrix) -> list[str]:
    """Return a note for each column of `features` with categories unseen in the training of `model` (code -1)."""
    unseen_counts = {
        encoder.column_index: int((features[:, encoder.column_index] < 0).sum())
        for encoder in model.encoder.category_encoders
    }
    return [
        f"{model.schema.columns[column_index].name!r} has a category unseen in training in "
        f"{format_count(count, 'row')}."
        for column_index, count in unseen_counts.items()
        if count
    ]


def format_bounds(bounds: Iterable[float]) -> str:
    """Return text such as "at least 0 and at most 100", or an empty string if both `bounds` are infinite."""
    prefixed_bounds = zip(("at least", "at most"), bounds, strict=True)
    return " and ".join(f"{prefix} {bound:g}" for prefix, bound in prefixed_bounds if isfinite(bound))


def format_outlier_notes(outliers: Iterable[Outlier], scope: str = "in training") -> list[str]:
    """Return one note that lists `outliers`, or no note if there are none. `scope` states when they were removed."""
    descriptions = [
        f"{_format_value(outlier.column, outlier.value)} in {outlier.location}, column {outlier.column.name!r}"
        for outlier in outliers
    ]
    text = format_list(list(dict.fromkeys(descriptions)), separator="; ")
    note = f"Outliers treated as missing {scope}: {text}. Use --keep-extremes to keep them."
    return [note] if descriptions else []


def _format_value(column: Column, value: float) -> str:
    return format_typed_value(column.kind, value) if column.kind in ("date", "time") else f"{value:.7g}"
