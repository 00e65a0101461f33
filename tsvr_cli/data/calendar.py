"""Calendar features of a date column: the time of year, the weekday and the hour. Dates are days since 1970."""

from dataclasses import dataclass

import numpy as np

from tsvr_cli.arrays import Array

MIN_CYCLE_COUNT = 3  # the number of weeks or days that the data must span to distinguish a cycle from a trend
DAYS_PER_YEAR = 365.2425
MIN_SPAN_YEARS = 1.9  # two years of monthly or quarterly data span slightly less than two years
HARMONIC_COUNT = 3
WEEKDAY_NAMES = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday")
# Every year is treated as a leap year, so a given month and day always have the same day-of-year index.
MONTH_START_DAYS = np.cumsum([0, 31, 29, 31, 30, 31, 30, 31, 31, 30, 31, 30])
TIME_EPSILON_DAYS = 1e-8  # added before flooring, so that rounding error does not turn 06:00 into 05:59:59.999


@dataclass(frozen=True)
class CalendarEncoder:
    """An encoder of the calendar features of one date column.

    The enabled features are, in order: the elapsed fraction of the year and its harmonics, one-hot indicators of the
    weekday, and one-hot indicators of the hour.
    """

    column_index: int
    has_season: bool
    has_weekday: bool
    has_hour: bool
    means: Array  # the training means of the features, which are imputed for a missing date
    covariance: Array

    @property
    def feature_count(self) -> int:
        return len(self.means)

    @property
    def feature_names_by_cycle(self) -> dict[str, list[str]]:
        """The names of the output features, grouped by cycle."""
        harmonic_names = [
            f"{function_name}({k} × 2π × share of the year)"
            for k in range(1, HARMONIC_COUNT + 1)
            for function_name in ("sin", "cos")
        ]
        names_by_cycle = {"day": ["share of the year"], "season": harmonic_names} if self.has_season else {}
        names_by_cycle |= {"weekday": list(WEEKDAY_NAMES)} if self.has_weekday else {}
        return names_by_cycle | ({"hour": [f"hour {hour}" for hour in range(24)]} if self.has_hour else {})

    def compute_term_std(self, coefficients: Array) -> float:
        """Return the standard deviation, over the training rows, of the features' dot product with `coefficients`."""
        return float(np.sqrt(np.abs(coefficients @ self.covariance @ coefficients)))

    def write_features(self, days: Array, out: Array) -> None:
        """Write the features of `days` to `out`, one row for each date. A NaN date is imputed with `means`."""
        is_missing = np.isnan(days)
        out[:] = _compute_features(np.where(is_missing, 0, days), self.has_season, self.has_weekday, self.has_hour)
        out[is_missing] = self.means


def fit_calendar_encoder(column_index: int, days: Array, weights: Array) -> CalendarEncoder | None:
    """Return an encoder for the cycles that `days` covers sufficiently, or None if there are no such cycles.

    `days` holds the dates of the column `column_index`. The means and the covariance use the row `weights`.
    """
    is_observed = ~np.isnan(days)
    days, weights = days[is_observed], weights[is_observed]
    unique_times = np.unique(days)
    if len(unique_times) < 2 * MIN_CYCLE_COUNT:
        return None
    span_days, day_numbers = unique_times[-1] - unique_times[0], np.unique(np.floor(unique_times + TIME_EPSILON_DAYS))
    has_season = bool(span_days >= MIN_SPAN_YEARS * DAYS_PER_YEAR and np.ptp(_compute_year_fraction(day_numbers)) > 0.1)
    # Monthly dates fall on all weekdays but carry no weekday effect, so some dates must be less than 7 days apart.
    has_weekday = bool(
        span_days >= 7 * MIN_CYCLE_COUNT - 1 and len(np.unique(day_numbers % 7)) > 1 and np.diff(day_numbers).min() < 7
    )
    has_hour = bool(
        span_days >= MIN_CYCLE_COUNT - 0.1 and len(np.unique(np.floor((unique_times + TIME_EPSILON_DAYS) % 1 * 24))) > 2
    )
    if not (has_season or has_weekday or has_hour):
        return None
    sample_indices = np.random.default_rng(0).permutation(len(days))[:50_000]
    features = _compute_features(days[sample_indices], has_season, has_weekday, has_hour)
    means = np.average(features, axis=0, weights=weights[sample_indices])
    covariance = np.cov(features.T, aweights=weights[sample_indices], ddof=0)
    return CalendarEncoder(column_index, has_season, has_weekday, has_hour, means, covariance)


def _compute_features(days: Array, has_season: bool, has_weekday: bool, has_hour: bool) -> Array:
    day_numbers = np.floor(days + TIME_EPSILON_DAYS)
    blocks: list[np.ndarray] = []
    if has_season:
        blocks.append(compute_season_features(day_numbers))
    if has_weekday:
        blocks.append((day_numbers[:, None] + 3) % 7 == np.arange(7))  # 1970-01-01 is a Thursday
    if has_hour:
        blocks.append(np.floor((days + TIME_EPSILON_DAYS - day_numbers) * 24)[:, None] == np.arange(24))
    return np.hstack(blocks, dtype=float)


def compute_season_features(day_numbers: Array) -> Array:
    """Return the elapsed fraction of the year at `day_numbers`, followed by the sine and cosine of each harmonic."""
    year_fraction = _compute_year_fraction(day_numbers)[:, None]
    angles = 2 * np.pi * year_fraction * np.arange(1, HARMONIC_COUNT + 1)
    return np.hstack(
        [year_fraction, np.stack([np.sin(angles), np.cos(angles)], axis=2).reshape(-1, 2 * HARMONIC_COUNT)]
    )


def _compute_year_fraction(day_numbers: Array) -> Array:
    """Return the elapsed fraction of a 366-day year at `day_numbers`, which are integer days since 1970."""
    dates = np.clip(day_numbers, -1e9, 1e9).astype(np.int64).astype("M8[D]")
    months = dates.astype("M8[M]")
    return (MONTH_START_DAYS[months.astype(np.int64) % 12] + (dates - months).astype(np.int64)) / 366
