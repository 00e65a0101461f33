"""The history that a time series model stores for forecasting, and the detection of late level shifts.

A level shift near the end of a series is handled explicitly because expanding-window folds cannot learn from it.
"""

from dataclasses import dataclass

import numpy as np

from tsvr_cli.arrays import Array, IndexArray
from tsvr_cli.data.dataset import Dataset, Schema
from tsvr_cli.data.series import SeriesSpec
from tsvr_cli.data.time_zone import add_offsets

# A level shift causes one large first difference, whereas a spike causes two. These are the minimum ratios of the
# largest to the second largest absolute difference. A shift at the last value requires as much evidence as an outlier.
MIN_SHIFT_RATIO, MIN_LAST_VALUE_SHIFT_RATIO = 3, 20
MIN_PRE_SHIFT_ROWS = 12
# A shift that is followed by a larger fraction of the rows lies in the training rows of the search's last fold.
MAX_POST_SHIFT_FRACTION = 1 / 3


@dataclass(frozen=True)
class LevelShift:
    """An abrupt, persistent change in the level of a time series."""

    step: int  # the first time step at the new level
    magnitude: float  # the offset added to earlier values, or their scale factor if `is_multiplicative`
    is_multiplicative: bool

    def adjust_values(self, values: Array, steps: IndexArray, adjustment_mask: np.ndarray) -> Array:
        """Shift `values` to the new level where `steps` precede the shift and `adjustment_mask` is true.

        The three arguments are broadcast against each other.
        """
        shifted_values = values * self.magnitude if self.is_multiplicative else values + self.magnitude
        return np.where(adjustment_mask & (steps < self.step), shifted_values, values)


def detect_level_shift(dataset: Dataset, is_multiplicative: bool) -> LevelShift | None:
    """Return the late level shift in the chronologically sorted `dataset`.

    The result is None if there is no shift, or if a discrete feature changes to new values at the same row. If
    `is_multiplicative`, the shift is detected in the logarithm of the target, and its magnitude is a ratio.
    """
    series, values = dataset.series, np.log(dataset.target) if is_multiplicative else dataset.target
    if series is None or len(dataset) <= MIN_PRE_SHIFT_ROWS:
        return None
    differences = np.diff(values)
    second_largest_index, largest_index = np.argsort(np.abs(differences))[-2:]
    shift_index = largest_index + 1
    min_ratio = MIN_LAST_VALUE_SHIFT_RATIO if shift_index == len(dataset) - 1 else MIN_SHIFT_RATIO
    min_magnitude = min_ratio * abs(differences[second_largest_index])
    if (
        shift_index < max(MIN_PRE_SHIFT_ROWS, (1 - MAX_POST_SHIFT_FRACTION) * len(dataset))
        or abs(differences[largest_index]) <= min_magnitude
    ):
        return None
    steps = series.compute_steps(dataset.features)
    if steps[shift_index] - steps[shift_index - 1] > max(series.lags):  # the series may have drifted while unobserved
        return None
    for column, feature in zip(dataset.schema.columns, dataset.features.T, strict=True):
        is_discrete = column.kind != "date" and len(np.unique(feature[:shift_index])) <= MIN_PRE_SHIFT_ROWS
        if is_discrete and not np.isin(feature[shift_index:], feature[:shift_index]).any():
            return None
    magnitude = float(differences[largest_index])
    return LevelShift(
        int(steps[shift_index]), float(np.exp(magnitude)) if is_multiplicative else magnitude, is_multiplicative
    )


@dataclass(frozen=True)
class SeriesHistory:
    """The observed target values and the metadata that a time series model requires for forecasting."""

    series: SeriesSpec
    schema: Schema  # the schema of the input file, which has no lag columns
    start_step: int
    values: Array  # the target at consecutive time steps, beginning at `start_step`
    interval_scales: Array  # the scale factor of the prediction interval at horizons 1, 2, ...
    level_shift: LevelShift | None = None

    @property
    def stop_step(self) -> int:
        """The time step after the last value."""
        return self.start_step + len(self.values)

    @property
    def last_time(self) -> float:
        """The local time of the last value."""
        times = self.series.frequency.to_times(np.array([self.stop_step - 1]))
        notation = self.schema.columns[self.series.time_column_index].format
        if notation.is_utc and notation.time_zone:
            times = add_offsets(times, notation.time_zone.get_offsets(times))
        return float(times[0])

    def compute_interval_scales(self, horizons: IndexArray) -> Array:
        """Return the scale factor of the prediction interval at each of `horizons`, which start at 1.

        Beyond the calibrated horizons, the factor grows with the square root of the horizon, as for a random walk.
        """
        calibrated_horizons = np.minimum(horizons, len(self.interval_scales))
        return self.interval_scales[calibrated_horizons - 1] * np.sqrt(horizons / calibrated_horizons)
