"""Infer the frequency of a time series, and validate its time column against that frequency."""

from dataclasses import replace

import numpy as np

from tsvr_cli.arrays import Array, IndexArray
from tsvr_cli.data.dataset import Column, Dataset
from tsvr_cli.data.series import ALIGNMENT_TOLERANCE, Frequency, SeriesSpec, choose_default_lags, infer_frequency
from tsvr_cli.data.time_zone import DST_SHIFT_SECONDS, SECONDS_PER_DAY
from tsvr_cli.errors import TsvrError
from tsvr_cli.io.options import ColumnRoleOptions
from tsvr_cli.io.parsing.dates import format_dates
from tsvr_cli.io.parsing.raw_column import format_typed_value
from tsvr_cli.io.parsing.table import check_memory_limit
from tsvr_cli.io.parsing.tokens import quote_text
from tsvr_cli.text import format_count

MIN_OBSERVED_FRACTION = 0.5  # if a smaller fraction of the time steps has a row, most lag values would be stale
IRREGULAR_TIMES_HINT = "To treat the rows as evenly spaced, add a column of row numbers and pass it to --order."


def attach_series(
    dataset: Dataset, time_index: int, is_time_feature: bool, role_options: ColumnRoleOptions, memory_limit_bytes: int
) -> Dataset:
    """Return `dataset` with its `series` set: the inferred frequency, the lags, the season and the horizon.

    `time_index` is the index of the time column among the features, and `is_time_feature` specifies whether the model
    derives calendar features from it. Raise TsvrError if the times are not a regular series. `role_options` holds the
    user's series options, and `memory_limit_bytes` limits the size of the lagged data.
    """
    if dataset.groups is not None:
        raise TsvrError(
            "--group cannot be used with a time series, which has one row per time step. "
            "Put each group in a separate file."
        )
    if len(dataset) < 3:
        raise TsvrError(
            f"a time series requires at least 3 rows, but the data has {format_count(len(dataset), 'row')}."
        )
    has_local_column = False
    if _is_regular_in_utc(dataset, time_index):
        dataset = _convert_to_instants(dataset, time_index, should_append_local=is_time_feature)
        has_local_column, is_time_feature = is_time_feature, False
    time_column, times = dataset.schema.columns[time_index], dataset.features[:, time_index]
    unique_times, frequency = np.unique(times), _fit_frequency(times, time_column.kind)
    assert dataset.line_numbers is not None
    step_indices = compute_step_indices(frequency, time_column, times, dataset.line_numbers, dataset.row_noun)
    if len(dataset) < MIN_OBSERVED_FRACTION * (np.ptp(step_indices) + 1):
        interval_start = _format_time(time_column, unique_times[np.diff(unique_times).argmax()])
        raise TsvrError(
            f"time column {quote_text(time_column.name)} is irregular: only {len(dataset):,} of "
            f"{np.ptp(step_indices) + 1:,} steps of {frequency} have a row, and the longest interval without rows "
            f"starts after {interval_start}. {IRREGULAR_TIMES_HINT}"
        )
    lags = role_options.lags or choose_default_lags(
        role_options.season or frequency.seasonal_period,
        frequency.kind == "date" and frequency.step_duration < 1,
        len(dataset),
    )
    # The estimate covers the lagged feature matrix, its indices, and a copy.
    check_memory_limit(8 * 4 * len(dataset) * (len(lags) + dataset.features.shape[1]), memory_limit_bytes)
    season = role_options.season or frequency.seasonal_period or max(role_options.lags or [1])
    series = SeriesSpec(
        time_index, is_time_feature, frequency, lags, season, role_options.horizon or 1, has_local_column
    )
    return replace(dataset, series=series)


def _fit_frequency(times: Array, kind: str) -> Frequency:
    unique_times = np.unique(times)
    return infer_frequency(unique_times, kind) if len(unique_times) > 1 else Frequency(kind, "even", times[0], 1.0)


def _is_regular_in_utc(dataset: Dataset, time_index: int) -> bool:
    """Return whether the steps of feature `time_index` of `dataset` are in elapsed time rather than in local time.

    Steps of a day or more are local unless they are irregular in local time. Shorter steps are local only if local time
    fits better, as when rows are at 00:00, 06:00, 12:00 and 18:00 on both sides of a daylight saving transition.
    """
    if not dataset.schema.columns[time_index].format.time_zone or dataset.order_keys is None:
        return False
    local_times, instants = dataset.features[:, time_index], dataset.order_keys
    local_frequency, utc_frequency = _fit_frequency(local_times, "date"), _fit_frequency(instants, "date")
    is_subdaily = local_frequency.step_duration < 1 - ALIGNMENT_TOLERANCE

    def count_errors(frequency: Frequency, times: Array) -> int:
        duplicate_count = len(times) - len(np.unique(frequency.to_steps(times)))
        return duplicate_count + int(
            np.count_nonzero(
                frequency.compute_alignment_errors(times)
                > (ALIGNMENT_TOLERANCE / 10 if is_subdaily else ALIGNMENT_TOLERANCE)
            )
        )

    local_error_count, utc_error_count = (
        count_errors(local_frequency, local_times),
        count_errors(utc_frequency, instants),
    )
    return utc_error_count <= local_error_count if is_subdaily else utc_error_count == 0 < local_error_count


def _convert_to_instants(dataset: Dataset, time_index: int, should_append_local: bool) -> Dataset:
    """Return `dataset` with the local times in feature `time_index` replaced by instants.

    If `should_append_local` is true, append the local times as the last feature.
    """
    columns = list(dataset.schema.columns)
    column_indices = [*range(len(columns)), *([time_index] if should_append_local else [])]
    columns, features = [columns[index] for index in column_indices], dataset.features[:, column_indices]
    columns[time_index], features[:, time_index] = columns[time_index].with_utc(True), dataset.order_keys
    return replace(dataset, schema=replace(dataset.schema, columns=tuple(columns)), features=features)


def _format_time(column: Column, time: float) -> str:
    zone = column.format.time_zone
    if not (zone and column.format.is_utc):
        return format_typed_value(column.kind, time)
    instants = np.array([time])
    return format_dates(instants, zone.get_offsets(instants), "s")[0]


def compute_step_indices(
    frequency: Frequency, column: Column, times: Array, line_numbers: IndexArray, row_noun: str
) -> IndexArray:
    """Return the index of the time step of each of `times`, the values of the time column `column`.

    Raise TsvrError if a time is missing, is not aligned with `frequency`, or has the same step as another time.
    `line_numbers` and `row_noun` ("line" or "row") identify the rows in the message.
    """

    def describe_row(row_index: int) -> str:
        return f"{_format_time(column, times[row_index])} in {row_noun} {line_numbers[row_index]}"

    name = quote_text(column.name)
    if (is_missing := np.isnan(times)).any():
        raise TsvrError(
            f"time column {name} has a missing value in {row_noun} {line_numbers[is_missing.argmax()]}, but a time "
            "series requires a time in every row. Add the value or remove the row."
        )
    # Training data without a daylight saving transition does not determine whether steps of several hours are in local
    # time, so a deviation equal to the daylight saving shift is accepted. Both are measured in steps.
    dst_shift = DST_SHIFT_SECONDS / SECONDS_PER_DAY / frequency.step_duration if column.format.time_zone else 0
    deviations = frequency.compute_alignment_errors(times)
    if (
        is_misaligned := (deviations > ALIGNMENT_TOLERANCE) & ~((dst_shift < 0.4) & np.isclose(deviations, dst_shift))
    ).any():
        raise TsvrError(
            f"time column {name} is irregular: {describe_row(int(is_misaligned.argmax()))} is not aligned with the "
            f"step of {frequency}. {IRREGULAR_TIMES_HINT}"
        )
    step_indices = frequency.to_steps(times)
    sort_indices = np.argsort(step_indices, kind="stable")
    if len(duplicate_indices := np.flatnonzero(np.diff(step_indices[sort_indices]) == 0)):
        first_index, second_index = sort_indices[duplicate_indices[0] : duplicate_indices[0] + 2]
        raise TsvrError(
            f"time column {name} has a duplicate time step: {describe_row(first_index)} and "
            f"{describe_row(second_index)}. A time series requires one row per step; sum or average the duplicates, "
            "or put each series in a separate file or column."
        )
    return step_indices


def format_series_note(dataset: Dataset) -> str:
    """Return a note on the frequency and lags of the time series `dataset`, and on unsorted or missing steps."""
    series = dataset.series
    assert series is not None
    step_indices = series.compute_steps(dataset.features)
    missing_count = int(np.ptp(step_indices)) + 1 - len(dataset)
    clauses = [f"Time series with a step of {series.frequency} and lags {series.formatted_lags}"]
    clauses += ["the rows were sorted by time"] if (np.diff(step_indices) < 0).any() else []
    clauses += (
        [f"lag features are forward-filled for {format_count(missing_count, 'missing step')}"] if missing_count else []
    )
    return "; ".join(clauses) + "."
