"""Regularly sampled time series: frequency inference, conversion between times and steps, and lag features."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from tsvr_cli.arrays import Array, IndexArray
from tsvr_cli.data.calendar import DAYS_PER_YEAR, TIME_EPSILON_DAYS
from tsvr_cli.data.time_zone import SECONDS_PER_DAY

DAYS_PER_MONTH, DAYS_PER_SECOND = DAYS_PER_YEAR / 12, 1 / SECONDS_PER_DAY
# The allowed distance between a time and its step, as a fraction of the step size. This covers the first business day
# of a month, a daylight saving transition, and a decimal year rounded to two digits.
ALIGNMENT_TOLERANCE = 0.15
DECIMAL_YEAR_PERIODS = (4, 12, 52)  # the steps per unit at which a numeric time column is treated as decimal years


@dataclass(frozen=True)
class Frequency:
    """A regular time grid of fixed intervals, business days or months, with step 0 at `origin`."""

    kind: str  # the type of the time column
    unit: Literal["even", "working day", "month"]
    origin: float
    step_size: float  # in months if `unit` is "month", otherwise in the unit of the time column
    day_of_month: int = 1  # the day of the month, clipped to the last day in shorter months

    def to_steps(self, times: Array) -> IndexArray:
        """Return the nearest time step to each of `times`."""
        if self.unit == "working day":
            return np.busday_count(_to_dates(np.array(self.origin)), _to_dates(times))
        return np.rint(np.clip((times - self.origin) / self.step_duration, -1e15, 1e15)).astype(np.intp)

    def to_times(self, steps: IndexArray) -> Array:
        """Return the time at each of `steps`, in the unit of the time column."""
        if self.unit == "even":
            times = self.origin + steps * self.step_size
            return times.round(max(5 - int(np.floor(np.log10(self.step_size))), 0)) if self.kind == "number" else times
        origin_date = _to_dates(np.array(self.origin))
        if self.unit == "working day":
            dates = np.busday_offset(origin_date, steps, roll="forward")
        else:
            months = origin_date.astype("M8[M]") + (steps * int(self.step_size)).astype("m8[M]")
            month_ends = months + np.timedelta64(1, "M") - np.timedelta64(1, "D")
            dates = np.minimum(months + np.timedelta64(self.day_of_month - 1, "D"), month_ends)
        return self.origin + (dates - origin_date).astype(float)

    @property
    def step_duration(self) -> float:
        """The nominal duration of one step, in the unit of the time column."""
        return self.step_size * (DAYS_PER_MONTH if self.unit == "month" else 1)

    def compute_alignment_errors(self, times: Array) -> Array:
        """Return the distance from each of `times` to its nearest step, as a fraction of the step duration."""
        return np.abs(self.to_times(self.to_steps(times)) - times) / self.step_duration

    @property
    def seasonal_period(self) -> int | None:
        """The number of steps in the shortest calendar cycle (a day, a week or a year), or None if no cycle fits."""
        if self.unit != "even":
            period = 5 if self.unit == "working day" else 12 / self.step_size
        elif self.kind == "date":
            period = {1.0: 7, 7.0: 52}.get(self.step_size, 1 / self.step_size)
        else:
            period = (24 if self.kind == "time" else 1) / self.step_size
        is_calendar_period = self.kind != "number" or round(period) in DECIMAL_YEAR_PERIODS
        return round(period) if is_calendar_period and period > 1.5 and abs(period / round(period) - 1) < 0.01 else None

    def __str__(self) -> str:
        if self.kind == "number":
            return f"{self.step_size:.6g}"
        unit_count, unit = self.step_size, str(self.unit)
        if self.unit == "even":
            step_hours = self.step_size * (24 if self.kind == "date" else 1)
            units = (("day", 24), ("hour", 1), ("minute", 1 / 60), ("second", 1 / 3600))
            unit, unit_hours = next((pair for pair in units if step_hours > 0.999 * pair[1]), units[-1])
            unit_count = round(step_hours / unit_hours, 3)
        return f"{unit_count:g} {unit}{'' if unit_count == 1 else 's'}"


def infer_frequency(times: Array, kind: str) -> Frequency:
    """Return the frequency that aligns with the largest number of `times`, for a time column of type `kind`.

    `times` must contain at least two distinct values, in ascending order.
    """
    # The last time may be misaligned, so candidates are also generated without it.
    fallback_candidates = _generate_candidates(times[:-1], kind) if len(times) > 2 else ()
    return min(
        (*_generate_candidates(times, kind), *fallback_candidates),
        key=lambda frequency: np.count_nonzero(frequency.compute_alignment_errors(times) > ALIGNMENT_TOLERANCE),
    )


def _generate_candidates(times: Array, kind: str) -> Iterator[Frequency]:
    """Yield candidate frequencies for `times`, whose column type is `kind`, in descending order of plausibility."""
    intervals = np.diff(times)
    median_interval = float(np.quantile(intervals, 0.5, method="lower"))
    fixed_frequency = Frequency(kind, "even", float(times[-1]), median_interval)
    if kind == "date":
        dates = _to_dates(times)
        if round(median_interval, 6) == 1 and intervals.max() >= 3 and np.is_busday(dates).all():
            yield replace(fixed_frequency, unit="working day", step_size=1.0)
        if median_interval >= 28 and (len(times) < 6 or fixed_frequency.compute_alignment_errors(times).max() > 1e-6):
            days_of_month = (dates - dates.astype("M8[M]")).astype(int) + 1
            day_of_month = int(days_of_month.max() if days_of_month.min() >= 28 else np.median(days_of_month))
            yield replace(
                fixed_frequency,
                unit="month",
                step_size=float(round(median_interval / DAYS_PER_MONTH)),
                day_of_month=day_of_month,
            )
    # The 10% quantile estimates the step size if most steps are missing.
    for initial_step_size in (median_interval, float(np.quantile(intervals, 0.1, method="lower"))):
        # Averaging over the entire range removes the rounding error of a single interval.
        mean_step_size = float(np.ptp(times) / np.maximum(np.rint(intervals / initial_step_size), 1).sum())
        if kind == "date":  # prefer an integer number of days, hours, minutes or seconds
            yield from (
                replace(fixed_frequency, step_size=step_size)
                for unit_days in (1, 1 / 24, 1 / 1440, DAYS_PER_SECOND)
                if (step_size := round(mean_step_size / unit_days) * unit_days)
            )
        yield replace(fixed_frequency, step_size=mean_step_size)


def _to_dates(times: Array) -> np.ndarray:
    """Convert `times`, in days since 1970, to datetime64 dates."""
    return np.floor(times + TIME_EPSILON_DAYS).astype(np.int64).astype("M8[D]")


@dataclass(frozen=True)
class SeriesSpec:
    """The specification of a time series: its time column, frequency, lags, seasonal period and forecast horizon."""

    time_column_index: int  # the index of the feature column that holds the time
    uses_time_feature: bool  # whether the time column is also passed to the model, for its calendar features
    frequency: Frequency
    lags: tuple[int, ...]
    seasonal_period: int
    horizon: int
    # If true, the time column holds UTC instants, and the last feature holds their local times for calendar features.
    has_local_time_column: bool = False

    def get_calendar_columns(self, feature_count: int) -> tuple[int, ...]:
        """Return the index of the calendar's date column among `feature_count` non-lag features, or () if none."""
        return (
            (feature_count - 1,)
            if self.has_local_time_column
            else (self.time_column_index,)
            if self.uses_time_feature
            else ()
        )

    @property
    def formatted_lags(self) -> str:
        """The lags in the syntax of --lags, such as "1..3,12"."""
        runs = np.split(np.array(self.lags), np.flatnonzero(np.diff(self.lags) > 1) + 1)
        return ",".join(f"{run[0]}..{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)

    def compute_steps(self, features: Array) -> IndexArray:
        """Return the time step of each row of `features`."""
        return self.frequency.to_steps(features[:, self.time_column_index])

    def with_lags(self, features: Array, lag_values: Array, is_logarithmic: bool) -> Array:
        """Return `features` with `lag_values` appended, omitting the time column unless `uses_time_feature`.

        If `is_logarithmic`, the lags are log-transformed like the target; otherwise recursive forecasts would diverge.
        """
        if is_logarithmic:
            lag_values = np.log(np.where(lag_values > 0, lag_values, np.nan))
        return np.hstack(
            [features if self.uses_time_feature else np.delete(features, self.time_column_index, axis=1), lag_values]
        )


def choose_default_lags(seasonal_period: int | None, has_daily_period: bool, row_count: int) -> tuple[int, ...]:
    """Return the default lags: the most recent steps and, if `row_count` permits, those near 1 and 2 seasonal periods.

    If `has_daily_period`, the lags near one week are also included. `seasonal_period` is in steps, and is None for a
    series without seasonality.
    """
    lags = set(range(1, min(max(seasonal_period or 0, 6), 24) + 1))
    longer_periods = (
        [2 * seasonal_period, *([7 * seasonal_period] if has_daily_period else [])] if seasonal_period else []
    )
    for period in filter(None, (seasonal_period, *(period for period in longer_periods if period <= row_count / 8))):
        lags |= {period - 1, period, period + 1}
    return tuple(sorted(lag for lag in lags if 1 <= lag <= max(row_count / 3, 1)))


def scatter_to_grid(step_indices: IndexArray, values: Array, step_count: int) -> Array:
    """Return an array of length `step_count` with `values` at `step_indices` and NaN elsewhere."""
    grid = np.full(step_count, np.nan)
    grid[step_indices] = values
    return grid


def forward_fill(values: Array) -> Array:
    """Replace each NaN in `values` with the last preceding value. Leading NaNs remain."""
    return values[np.maximum.accumulate(np.where(np.isnan(values), 0, np.arange(len(values))))]
