"""Recursive multi-step forecasting, in which each forecast becomes a lag of the next."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from tsvr_cli.arrays import Array, IndexArray, Matrix
from tsvr_cli.data.dataset import Dataset
from tsvr_cli.data.history import SeriesHistory
from tsvr_cli.data.series import forward_fill, scatter_to_grid
from tsvr_cli.data.time_zone import add_offsets, subtract_times
from tsvr_cli.errors import TsvrError
from tsvr_cli.model.model import Model, ModelSet, Prediction
from tsvr_cli.names import MAX_TIME_STEPS
from tsvr_cli.text import format_count

MAX_ROLLING_FORECASTS = 20_000_000  # the forecasts are in memory at once, in 160 MB


@dataclass(frozen=True)
class ModelInputs:
    """The arguments of `Model.predict`. For a time series, `features` includes the lags."""

    features: Matrix
    steps_ahead: IndexArray | None = None  # each row's distance from the last observed target


@dataclass(frozen=True)
class Forecaster:
    """A one-step-ahead regressor and the history of its time series."""

    history: SeriesHistory
    predict: Callable[[Array], Array]  # takes features that include the lags
    is_logarithmic: bool = False

    @classmethod
    def from_model(cls, model: Model) -> Forecaster:
        assert model.history is not None
        return cls(model.history, model.predict_point, model.is_logarithmic)

    def make_inputs(self, features: Array, targets: Array) -> ModelInputs:
        """Append the lags to each row of `features`: the observed `targets` where not NaN, and forecasts elsewhere."""
        timeline = _Timeline(self, features, targets)
        values, row_offsets, history_end = (
            timeline.values,
            timeline.row_offsets,
            self.history.stop_step - timeline.start,
        )
        values[:history_end] = forward_fill(values[:history_end])
        is_unknown = np.isnan(values) & (np.arange(len(values)) >= history_end)
        if (step_count := np.count_nonzero(is_unknown[: row_offsets.max(initial=0)])) > MAX_TIME_STEPS:
            raise TsvrError(
                f"these rows require a forecast of {step_count:,} steps, which exceeds the limit of {MAX_TIME_STEPS:,}"
            )
        steps_ahead = np.ones(len(values) + 1, np.intp)
        for start, stop in np.flatnonzero(np.diff(is_unknown, prepend=False, append=False)).reshape(-1, 2).tolist():
            values[start:stop] = timeline.forecast_recursively(np.array([start]), stop - start)[0]
            steps_ahead[start : stop + 1] = np.arange(1, stop - start + 2)
        return ModelInputs(timeline.append_lags(features, row_offsets, row_offsets), steps_ahead[row_offsets])

    def make_rolling_inputs(
        self, features: Array, targets: Array, row_indices: IndexArray, origins: IndexArray
    ) -> ModelInputs:
        """Return the inputs of the rows `row_indices` of `features`, which may repeat.

        Each row uses only the `targets` before its step in `origins`.
        """
        timeline = _Timeline(self, features, targets)
        timeline.values[:] = forward_fill(timeline.values)
        offsets, origins = timeline.row_offsets[row_indices], origins - timeline.start
        distinct_origins, origin_indices = np.unique(origins, return_inverse=True)
        step_count = int((offsets - origins).max())
        if (forecast_count := len(distinct_origins) * step_count) > MAX_ROLLING_FORECASTS:
            raise TsvrError(
                f"a fold requires {forecast_count:,} forecasts, which exceeds the limit of {MAX_ROLLING_FORECASTS:,}; "
                "decrease --gap"
            )
        forecasts = timeline.forecast_recursively(distinct_origins, step_count)
        lagged = timeline.append_lags(features[row_indices], offsets, origins, forecasts, origin_indices)
        return ModelInputs(lagged, offsets - origins + 1)


def make_model_inputs(models: ModelSet, values: Matrix) -> list[ModelInputs]:
    """Return the inputs of each model. `values` has the columns of `models.schema`, then the lagged targets."""
    inputs = []
    for target_index, model in enumerate(models.models, len(models.schema.columns)):
        features = models.select_model_columns(model, values)
        inputs.append(
            Forecaster.from_model(model).make_inputs(features, values[:, target_index])
            if model.history
            else ModelInputs(features)
        )
    return inputs


def check_log_targets(name: str, targets: Array, line_numbers: IndexArray, row_noun: str) -> None:
    """Raise TsvrError if one of the observed `targets` of a series with --transform log is not positive.

    Such a target has no logarithm to use as a lag. The message gives the column `name`, and identifies the row by
    `row_noun` and its entry of `line_numbers`.
    """
    if len(invalid := np.flatnonzero(targets <= 0)):
        others = f" (and <= 0 in {format_count(len(invalid) - 1, 'other row')})" if len(invalid) > 1 else ""
        raise TsvrError(
            f"--transform log requires a positive target, but {name!r} is {targets[invalid[0]]:g} in {row_noun} "
            f"{line_numbers[invalid[0]]}{others}. Correct it, leave it empty, or fit without --transform log."
        )


def predict_scorable_rows(
    model: Model, dataset: Dataset, observe: Callable[[Matrix, Prediction], None] = lambda features, prediction: None
) -> tuple[Dataset, Array]:
    """Return the rows of `dataset` that can be scored, and the predictions of `model` for them with any interval.

    The first rows of a time series serve only as lags. `observe` is called with the model's features and predictions.
    """
    if not (history := model.history):
        observe(dataset.features, prediction := model.predict(dataset.features))
        return dataset, prediction.stack_with_interval()
    if model.is_logarithmic and dataset.line_numbers is not None:
        check_log_targets(dataset.schema.target_name, dataset.target, dataset.line_numbers, dataset.row_noun)
    inputs = Forecaster.from_model(model).make_inputs(dataset.features, dataset.target)
    steps, max_lag = history.series.compute_steps(dataset.features), max(history.series.lags)
    indices = np.flatnonzero(steps >= min(history.start_step, int(steps.min())) + max_lag)
    if not len(indices):
        raise TsvrError(f"no row has the {max_lag:,} earlier steps that the model's lags require; add later rows")
    features, steps_ahead = (
        inputs.features[indices],
        None if inputs.steps_ahead is None else inputs.steps_ahead[indices],
    )
    observe(features, prediction := model.predict(features, steps_ahead))
    return replace(dataset, series=history.series).take(indices), prediction.stack_with_interval()


class _Timeline:
    """The history and the new rows on one regular grid of steps. An offset counts steps from `start`."""

    def __init__(self, forecaster: Forecaster, features: Array, targets: Array) -> None:
        history = forecaster.history
        self._forecaster, self._series, self._features = forecaster, history.series, features
        steps, is_observed = history.series.compute_steps(features), ~np.isnan(targets)
        self.start = int(steps.min(initial=history.start_step))
        self.row_offsets = steps - self.start
        step_count = int(steps.max(initial=history.stop_step - 1)) + 1 - self.start
        if step_count - len(history.values) - len(steps) > MAX_TIME_STEPS:
            raise TsvrError(
                f"the distance from these rows to the training rows exceeds the limit of {MAX_TIME_STEPS:,} steps"
            )
        self.values = scatter_to_grid(
            np.arange(history.start_step, history.stop_step) - self.start, history.values, step_count
        )
        self.values[self.row_offsets[is_observed]] = targets[is_observed]
        self._row_by_offset = np.full(step_count, -1)
        self._row_by_offset[self.row_offsets] = np.arange(len(steps))
        self._lags = np.array(history.series.lags)

    @cached_property
    def _local_times(self) -> Array:
        """The local time of every step, for a series whose steps are instants."""
        zone = self._forecaster.history.schema.columns[self._series.time_column_index].format.time_zone
        assert zone is not None
        instants = self._series.frequency.to_times(self.start + np.arange(len(self.values)))
        row_instants = self._features[:, self._series.time_column_index]
        utc_offsets = subtract_times(self._features[:, -1], row_instants)
        return add_offsets(instants, zone.extend_offsets(instants, row_instants, utc_offsets))

    def forecast_recursively(self, origins: IndexArray, step_count: int) -> Array:
        """Return forecasts of `step_count` steps from each offset in `origins`, of shape (origins, step_count).

        A step without a row has missing values for its features.
        """
        forecasts, origin_indices = np.empty((len(origins), step_count)), np.arange(len(origins))
        for step in range(step_count):
            offsets = np.minimum(origins + step, len(self.values) - 1)
            is_missing = self._row_by_offset[offsets] < 0
            features = np.where(is_missing[:, None], np.nan, self._features[self._row_by_offset[offsets]])
            features[is_missing, self._series.time_column_index] = self._series.frequency.to_times(
                offsets[is_missing] + self.start
            )
            if self._series.has_local_time_column and is_missing.any():
                features[is_missing, -1] = self._local_times[offsets[is_missing]]
            lagged = self.append_lags(features, offsets, origins, forecasts, origin_indices)
            forecasts[:, step] = self._forecaster.predict(lagged)
        return forecasts

    def append_lags(
        self,
        features: Array,
        offsets: IndexArray,
        origins: IndexArray,
        forecasts: Array | None = None,
        origin_indices: IndexArray | None = None,
    ) -> Array:
        """Return `features` with the lags of the steps `offsets` appended.

        A lag at or after its row's offset in `origins` is read from `forecasts[origin_indices]`. A lag before the first
        step takes the first value.
        """
        lag_offsets = offsets[:, None] - self._lags
        lag_values = np.where(origins[:, None] > 0, self.values[np.maximum(lag_offsets, 0)], np.nan)
        if forecasts is not None and origin_indices is not None:
            row, lag = np.nonzero(lag_offsets >= origins[:, None])
            lag_values[row, lag] = forecasts[origin_indices[row], lag_offsets[row, lag] - origins[row]]
        if shift := self._forecaster.history.level_shift:
            lag_values = shift.adjust_values(
                lag_values, lag_offsets + self.start, offsets[:, None] + self.start >= shift.step
            )
        return self._series.with_lags(features, lag_values, self._forecaster.is_logarithmic)
