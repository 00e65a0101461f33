"""Prepare the feature matrices that saved models predict from.

For a time series, this validates the times, appends the --horizon steps and adds the lag features. Typed dates in the
passthrough (--keep) columns are converted to text, with one format per column across all batches.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from tsvr_cli.arrays import Array, Matrix
from tsvr_cli.data.time_zone import SECONDS_PER_DAY, add_offsets, subtract_times
from tsvr_cli.errors import TsvrError, UsageError
from tsvr_cli.io.columns.prediction_data import FeatureBatch, PredictionReader
from tsvr_cli.io.columns.time_index import compute_step_indices
from tsvr_cli.io.formats.source import add_error_context
from tsvr_cli.io.options import ReadOptions
from tsvr_cli.io.parsing.dates import find_resolution, format_dates
from tsvr_cli.io.parsing.raw_column import RawColumn, TokenColumn
from tsvr_cli.model.model import ModelSet
from tsvr_cli.text import format_count, format_list
from tsvr_cli.timeseries.forecaster import ModelInputs, check_log_targets, make_model_inputs

MILLISECONDS_PER_DAY = 1000 * SECONDS_PER_DAY


def format_passthrough_dates(batches: Iterable[FeatureBatch]) -> Iterator[FeatureBatch]:
    """Yield `batches` with the typed dates of their passthrough columns converted to text.

    Batches are buffered only if the file format does not give the resolution of a date column in advance.
    """
    batch_iterator = iter(batches)
    for batch in batch_iterator:
        should_buffer = any(
            raw_column.kind == "date" and not raw_column.resolution for raw_column in batch.passthrough_columns
        )
        buffered_batches = [batch, *batch_iterator] if should_buffer else [batch]
        resolutions = [
            blocks[0].resolution or find_resolution(block.values for block in blocks if block.kind == "date")
            for blocks in zip(*(buffered_batch.passthrough_columns for buffered_batch in buffered_batches), strict=True)
        ]
        for buffered_batch in buffered_batches:
            yield replace(
                buffered_batch,
                passthrough_columns=tuple(
                    map(_format_date_column, buffered_batch.passthrough_columns, resolutions, strict=False)
                ),
            )


def _format_date_column(raw_column: RawColumn, resolution: str) -> RawColumn:
    """Return `raw_column` as text with the given `resolution` if it contains typed dates, and otherwise unchanged."""
    if raw_column.kind != "date" or raw_column.values is None:
        return raw_column
    dates = format_dates(raw_column.values, raw_column.utc_offsets, resolution)
    tokens = raw_column.text.to_strings() if raw_column.text else np.full(len(raw_column), "").tolist()
    return RawColumn(text=TokenColumn.from_strings(date or token for date, token in zip(dates, tokens, strict=True)))


@dataclass(frozen=True)
class ModelInputBatch:
    """A batch of rows, encoded for each model, with the columns that are copied to the output."""

    model_inputs: list[ModelInputs]  # one per model
    passthrough_columns: tuple[RawColumn, ...]


class ModelInputReader:
    """Iterates over the rows of the file `source`, if given, followed by `horizon` forecast steps.

    The file is read as a single batch if `should_read_all` is true or the models are time series models.
    """

    def __init__(
        self,
        source: str | None,
        models: ModelSet,
        options: ReadOptions,
        passthrough_selectors: tuple[str, ...] = (),
        horizon: int = 0,
        should_read_all: bool = False,
    ) -> None:
        self.source, self.models, self.horizon = source, models, horizon
        self.is_single_batch = should_read_all or bool(models.series)
        self.max_steps_ahead = 0  # counted from the last observed target
        if horizon:
            check_horizon(models)
        if horizon and passthrough_selectors:
            raise UsageError(
                "--keep cannot be used with --horizon, because forecast rows have no columns to copy; "
                "the time column is always written"
            )
        schema, time_column = models.schema, models.schema.columns[0]
        # The forecast dates continue the file's UTC offsets, which are the difference of these two columns.
        self._zone_columns = (
            (time_column.with_utc(True), time_column.with_utc(False))
            if horizon and time_column.format.time_zone
            else ()
        )
        schema = replace(schema, columns=(*self._zone_columns, *schema.columns)) if self._zone_columns else schema
        self.reader = (
            None
            if source is None
            else PredictionReader(source, schema, options, passthrough_selectors, models.lagged_target_columns)
        )
        self.is_typed_format = self.reader.is_typed_format if self.reader and not horizon else True
        self.passthrough_names = (
            self.reader.passthrough_names if self.reader and not horizon else (models.schema.columns[0].name,)
        )

    def __iter__(self) -> Iterator[ModelInputBatch]:
        zone_column_count = len(self._zone_columns)
        column_count = zone_column_count + len(self.models.schema.columns) + len(self.models.lagged_target_columns)
        empty_batch = FeatureBatch(np.empty((0, column_count)), (), np.empty(0, np.intp))
        batches = (
            [empty_batch]
            if self.reader is None
            else [self.reader.read_all_rows()]
            if self.is_single_batch
            else self.reader
        )
        for batch in format_passthrough_dates(batches):
            values = batch.features[:, zone_column_count:] if zone_column_count else batch.features
            passthrough_columns = batch.passthrough_columns
            with add_error_context(self.source or "--horizon"):
                check_series_rows(
                    self.models, values, batch.line_numbers, self.reader.row_noun if self.reader else "row"
                )
                if self.horizon:
                    time_arrays = _extend_times(
                        self.models, self.horizon, *batch.features.T[[0, 1 if zone_column_count else 0]]
                    )
                    values = np.vstack(
                        [values, _make_time_rows(self.models, *(times[len(values) :] for times in time_arrays))]
                    )
                    passthrough_columns = (_format_times(self.models, *time_arrays),)
                model_inputs = make_model_inputs(self.models, values)
            self.max_steps_ahead = max(
                int(model_input.steps_ahead.max(initial=0)) if model_input.steps_ahead is not None else 0
                for model_input in model_inputs
            )
            yield ModelInputBatch(model_inputs, passthrough_columns)

    def format_notes(self) -> list[str]:
        """Return notes for the user on the rows that have been read."""
        horizon_note = f"Forecast up to {format_count(self.max_steps_ahead, 'step')} after the last observed target."
        return [
            *(self.reader.format_notes() if self.reader else ()),
            *([horizon_note] if self.max_steps_ahead > 1 else []),
        ]


def check_series_rows(models: ModelSet, values: Matrix, line_numbers: np.ndarray, row_noun: str) -> None:
    """Raise TsvrError if the times or observed targets in `values` are invalid for a time series model.

    `values` has the columns of `models.schema`, followed by the targets. `row_noun` is "line" or "row", for messages.
    `line_numbers` identifies the rows in the messages.
    """
    for model_index, model in enumerate(models.models):
        if history := model.history:
            time_index = history.series.time_column_index
            compute_step_indices(
                history.series.frequency,
                history.schema.columns[time_index],
                models.select_model_columns(model, values)[:, time_index],
                line_numbers,
                row_noun,
            )
            if model.is_logarithmic:
                check_log_targets(
                    history.schema.target_name,
                    values[:, len(models.schema.columns) + model_index],
                    line_numbers,
                    row_noun,
                )


def check_horizon(models: ModelSet) -> None:
    """Raise an error unless `models` are time series models without exogenous features, as --horizon requires."""
    if not models.series:
        raise UsageError("--horizon requires a time series model; fit one with, for example, --order COL --lags 1..7")
    time_column = models.models[0].file_schema.columns[models.series.time_column_index]
    if exogenous_names := [column.name for column in models.schema.columns if column.name != time_column.name]:
        raise TsvrError(
            f"--horizon cannot be used, because the model requires future values of {format_list(exogenous_names)}; "
            f"provide the rows to forecast in a file, or fit with --features {time_column.name}"
        )


def make_future_rows(models: ModelSet, step_count: int) -> Array:
    """Return rows with missing targets for the `step_count` time steps after the training data of `models`."""
    return _make_time_rows(models, *_extend_times(models, step_count, np.empty(0), np.empty(0)))


def _extend_times(models: ModelSet, step_count: int, instants: Array, local_times: Array) -> tuple[Array, Array]:
    """Return `instants` and `local_times`, extended by `step_count` time steps.

    The new steps follow both the given times and the training data of `models`. `instants` and `local_times` are equal
    for a series without a time zone.
    """
    latest_history = max(
        (model.history for model in models.models if model.history), key=lambda history: history.last_time
    )
    frequency = latest_history.series.frequency
    notation = latest_history.schema.columns[latest_history.series.time_column_index].format
    observed_times = instants if notation.is_utc else local_times
    times = frequency.to_times(
        frequency.to_steps(observed_times).max(initial=latest_history.stop_step - 1) + 1 + np.arange(step_count)
    )
    offsets: Array = np.zeros(step_count)
    if zone := notation.time_zone:
        offsets = zone.extend_offsets(times, observed_times, subtract_times(local_times, instants), not notation.is_utc)
    return (
        np.append(instants, times if notation.is_utc else add_offsets(times, -offsets)),
        np.append(local_times, add_offsets(times, offsets) if notation.is_utc else times),
    )


def _make_time_rows(models: ModelSet, instants: Array, local_times: Array) -> Array:
    """Return rows with the time columns of `models.schema`, followed by a NaN for each target.

    A UTC column contains `instants`, and any other column contains `local_times`.
    """
    times = [instants if column.format.is_utc else local_times for column in models.schema.columns]
    return np.column_stack([*times, np.full((len(instants), len(models.lagged_target_columns)), np.nan)])


def _format_times(models: ModelSet, instants: Array, local_times: Array) -> RawColumn:
    """Return `instants` as the time column of the --horizon output of `models`, with dates formatted as text.

    If the column has a time zone, the UTC offsets are the differences between `local_times` and `instants`.
    """
    column = models.schema.columns[0]
    if column.kind != "date":
        return RawColumn(instants, kind=column.kind)
    assert models.series is not None
    # Including the first two steps makes the format independent of which rows are output.
    initial_times = models.series.frequency.to_times(np.arange(2))
    resolution = find_resolution(_round_to_milliseconds(days) for days in (instants, initial_times))
    offsets = subtract_times(local_times, instants) if column.format.time_zone else None
    return RawColumn(text=TokenColumn.from_strings(format_dates(_round_to_milliseconds(instants), offsets, resolution)))


def _round_to_milliseconds(days: Array) -> Array:
    """Round `days` to milliseconds, which removes the floating-point error accumulated over many steps."""
    return np.rint(days * MILLISECONDS_PER_DAY) / MILLISECONDS_PER_DAY
