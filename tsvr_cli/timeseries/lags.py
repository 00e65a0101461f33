"""Conversion of a time series to a regression dataset with lag features."""

from dataclasses import dataclass, replace

import numpy as np

from tsvr_cli.data.dataset import Column, Dataset, Schema
from tsvr_cli.data.history import SeriesHistory, detect_level_shift
from tsvr_cli.data.series import SeriesSpec, forward_fill, scatter_to_grid
from tsvr_cli.errors import TsvrError
from tsvr_cli.preprocessing.target import fit_target_scaler
from tsvr_cli.text import format_count

MIN_TRAINING_ROWS = 4  # for two expanding-window folds, plus one
MAX_MISSING_LAG_FRACTION = 0.5  # a row with more forward-filled lags is not used for training


@dataclass(frozen=True)
class LaggedSeries:
    """A time series, the one-step-ahead regression dataset made from it, and the history that its model stores."""

    source: Dataset
    dataset: Dataset  # the rows that have lags, in order; its `series` is None
    history: SeriesHistory


def make_lagged_series(source: Dataset, is_logarithmic: bool) -> LaggedSeries:
    """Append the lags of the target to the features of the time series `source`.

    If `is_logarithmic`, the lags are those of the logarithm of the target.
    """
    series = source.series
    assert series is not None and source.order_keys is not None
    fit_target_scaler(source, False, is_logarithmic)  # validates the first rows too, which serve only as lags
    ordered = source.take(np.argsort(source.order_keys))
    steps, lags = series.compute_steps(ordered.features), np.array(series.lags)
    offsets = steps - steps[0]
    values = scatter_to_grid(offsets, ordered.target, offsets[-1] + 1)
    indices = np.flatnonzero(offsets >= lags.max())
    indices = indices[np.isnan(values[offsets[indices, None] - lags]).mean(axis=1) <= MAX_MISSING_LAG_FRACTION]
    if len(indices) < MIN_TRAINING_ROWS:
        raise TsvrError(
            f"a lag of {lags.max():,} leaves only {format_count(len(indices), 'training row')} of {len(ordered):,}; "
            "use shorter --lags, fewer --folds or more data"
        )
    values, dataset = forward_fill(values), ordered.take(indices)
    lag_values = values[offsets[indices, None] - lags]
    if shift := detect_level_shift(ordered, is_logarithmic):
        # Every second row before the shift moves to the new level, so the model learns to follow the level of its lags.
        is_adjusted = (steps[indices] >= shift.step) | (np.arange(len(indices)) % 2 == 1)
        lag_values = shift.adjust_values(lag_values, steps[indices, None] - lags, is_adjusted[:, None])
        dataset = replace(dataset, target=shift.adjust_values(dataset.target, steps[indices], is_adjusted))
    schema = _append_lag_columns(source.schema, series, is_logarithmic)
    dataset = replace(
        dataset,
        schema=schema,
        features=series.with_lags(dataset.features, lag_values, is_logarithmic),
        series=None,
        # The lags determine the level. A linear term in time would extrapolate part of a cycle indefinitely.
        calendar_only_indices=series.get_calendar_columns(len(schema.columns) - len(lags)),
    )
    return LaggedSeries(source, dataset, SeriesHistory(series, source.schema, int(steps[0]), values, np.ones(1), shift))


def _append_lag_columns(schema: Schema, series: SeriesSpec, is_logarithmic: bool) -> Schema:
    columns = [
        column
        for index, column in enumerate(schema.columns)
        if series.uses_time_feature or index != series.time_column_index
    ]
    prefix = f"log_{schema.target_name}" if is_logarithmic else schema.target_name
    while any(column.name.casefold().startswith(f"{prefix}_lag".casefold()) for column in columns):
        prefix += "_"
    return replace(schema, columns=(*columns, *(Column(f"{prefix}_lag{lag}", file_index=-1) for lag in series.lags)))
