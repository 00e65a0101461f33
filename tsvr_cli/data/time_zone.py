"""UTC offsets and time zones. Instants and local times are days since 1970; offsets are seconds east of UTC."""

from bisect import bisect_left
from collections import defaultdict
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta, timezone, tzinfo
from functools import cache

import numpy as np

from tsvr_cli.arrays import Array
from tsvr_cli.data.calendar import DAYS_PER_YEAR
from tsvr_cli.errors import TsvrError

SECONDS_PER_DAY = 86_400
DST_SHIFT_SECONDS = 3600
MIN_DAY, MAX_DAY = -719_160, 2_932_890  # the range of datetime, minus a margin for offsets
MAX_TRANSITIONS_PER_YEAR = 4
OFFSET_SAMPLE_SIZE = 50


@dataclass(frozen=True, slots=True)
class TimeZone:
    """The zone of a training column: the IANA zone `name`, or the fixed `offset` if `name` is empty.

    A new timestamp with one of `local_offsets` is already in local time; any other is converted to this zone.
    `local_offsets` is None if the column mixed several zones, in which case no timestamp is converted.
    """

    name: str
    offset: int
    local_offsets: tuple[int, ...] | None

    def __str__(self) -> str:
        return self.name or str(timezone(timedelta(seconds=self.offset)))

    def get_offsets(self, days: Array, is_local: bool = False) -> Array:
        """Return the offset at each of `days`, which are local times if `is_local` and otherwise instants."""
        return compute_offsets(self.name, days, is_local) if self.name else np.full(len(days), float(self.offset))

    def resolve_offsets(self, instants: Array, explicit_offsets: Array) -> Array:
        """Return the offsets that convert `instants` to local time. A NaN in `explicit_offsets` is propagated."""
        if self.local_offsets is None:
            return explicit_offsets
        is_local = np.isnan(explicit_offsets) | np.isin(explicit_offsets, self.local_offsets)
        return np.where(is_local, explicit_offsets, self.get_offsets(instants))

    def extend_offsets(self, days: Array, known_days: Array, known_offsets: Array, is_local: bool = False) -> Array:
        """Return the offset at each of `days`, which are local times if `is_local`, else UTC.

        A zone without IANA rules forward-fills `known_offsets`, the offsets at `known_days`.
        """
        if self.name:
            return self.get_offsets(days, is_local)
        sort_indices = np.argsort(known_days)
        return np.append(self.offset, known_offsets[sort_indices])[
            np.searchsorted(known_days[sort_indices], days, "right")
        ]


def add_offsets(days: Array, offsets: Array) -> Array:
    """Add `offsets` to `days` in integer microseconds, so equal times stay equal. A NaN offset is treated as 0."""
    microseconds = np.rint(days * (SECONDS_PER_DAY * 1e6)) + offsets * 1e6
    return np.where(np.isnan(offsets) | (offsets == 0), days, microseconds / (SECONDS_PER_DAY * 1e6))


def subtract_times(local_times: Array, instants: Array) -> Array:
    """Return the UTC offsets, in integer seconds, of `local_times` from `instants`."""
    return np.rint((local_times - instants) * SECONDS_PER_DAY)


@cache
def load_zone(name: str) -> tzinfo:
    """Load the IANA zone or fixed offset (such as +09:00) `name`. Raise TsvrError if `name` is unknown."""
    from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

    try:
        if name.startswith(("+", "-")):
            return datetime.strptime(name, "%z").tzinfo or UTC
        return UTC if name.upper() == "UTC" else ZoneInfo(name)
    except ZoneInfoNotFoundError, ValueError, OSError:
        raise TsvrError(f"the time zone {name!r} is not in the time zone database; install or update tzdata") from None


def get_offset(name: str, day: float, is_local: bool = False) -> float:
    """Return the UTC offset in seconds of the zone `name` at `day`, which is a local time if `is_local`, else UTC.

    An ambiguous local time resolves to its first occurrence.
    """
    zone = load_zone(name)
    timestamp = datetime(1970, 1, 1, tzinfo=zone if is_local else UTC) + timedelta(days=min(max(day, MIN_DAY), MAX_DAY))
    return ((timestamp if is_local else timestamp.astimezone(zone)).utcoffset() or timedelta()).total_seconds()


def compute_offsets(name: str, days: Array, is_local: bool = False) -> Array:
    """Apply `get_offset` with the zone `name` and `is_local` to `days`, propagating NaN.

    Only days with a transition are looked up row by row.
    """
    offsets, valid_indices = np.full(len(days), np.nan), np.flatnonzero(~np.isnan(days))
    midnights, inverse_indices = np.unique(np.floor(days[valid_indices]), return_inverse=True)
    start_offsets, end_offsets = (
        np.array([get_offset(name, day + day_shift, is_local) for day in midnights.tolist()]) for day_shift in (0, 1)
    )
    offsets[valid_indices] = start_offsets[inverse_indices]
    transition_day_indices = valid_indices[(start_offsets != end_offsets)[inverse_indices]]
    offsets[transition_day_indices] = [get_offset(name, day, is_local) for day in days[transition_day_indices].tolist()]
    return offsets


def find_transitions(name: str, days: range) -> list[int]:
    """Return the instants, in seconds since 1970, at which the offset of the zone `name` changes during `days`."""
    offsets = [get_offset(name, day) for day in (*days, days.stop)]

    def find_transition(day: int, offset: float) -> int:
        seconds = range(day * SECONDS_PER_DAY, (day + 1) * SECONDS_PER_DAY)
        index = bisect_left(seconds, True, key=lambda second: get_offset(name, second / SECONDS_PER_DAY) != offset)
        return seconds.start + index

    return [find_transition(days[index], offsets[index]) for index in np.flatnonzero(np.diff(offsets)).tolist()]


def infer_time_zone(instants: Array, offsets: Array, declared_name: str = "") -> TimeZone | None:
    """Return a zone that is consistent with `offsets` at `instants`, or None if all offsets are NaN.

    Daylight saving rules are adopted only if `declared_name` specifies them, or if they reproduce `offsets`.
    """
    valid_indices = np.flatnonzero(~np.isnan(offsets + instants))
    if not len(valid_indices):
        return None
    valid_indices = valid_indices[np.argsort(instants[valid_indices], kind="stable")]
    instants, offsets = instants[valid_indices], offsets[valid_indices]
    last_offset, observed_offsets = int(offsets[-1]), set(map(int, np.unique(offsets)))
    if declared_name and not isinstance(load_zone(declared_name), timezone):
        return TimeZone(declared_name, last_offset, ())
    transition_indices = np.flatnonzero(np.diff(offsets))
    if len(transition_indices) > MAX_TRANSITIONS_PER_YEAR * (np.ptp(instants) / DAYS_PER_YEAR + 1):
        return TimeZone("", last_offset, None)
    sample_indices = np.r_[
        -1, transition_indices, transition_indices + 1, 0 : len(offsets) : len(offsets) // OFFSET_SAMPLE_SIZE + 1
    ]
    candidates = _find_matching_zones(instants[sample_indices], offsets[sample_indices])
    if len(observed_offsets) == 1:
        seasonal_offsets = {
            int(offset)
            for future_offsets in candidates
            for offset in future_offsets
            if abs(offset - last_offset) <= DST_SHIFT_SECONDS
        }
        # An offset of 0 usually denotes UTC rather than local time.
        return TimeZone("", last_offset, tuple(sorted(observed_offsets | (seasonal_offsets - {0}))))
    for names in sorted(candidates.values(), key=len, reverse=True):
        if np.array_equal(compute_offsets(names[0], instants), offsets):
            return TimeZone(names[0], last_offset, ())
    is_single_zone = max(observed_offsets) - min(observed_offsets) <= DST_SHIFT_SECONDS
    return TimeZone("", last_offset, tuple(sorted(observed_offsets)) if is_single_zone else None)


def _find_matching_zones(instants: Array, offsets: Array) -> dict[tuple[float, ...], list[str]]:
    """Return the IANA zones that have `offsets` at `instants`, grouped by their weekly offsets in the next year."""
    observations = list(zip(instants.tolist(), offsets.tolist(), strict=True))
    next_year_instants = (instants.max() + np.arange(0, DAYS_PER_YEAR, 7)).tolist()
    names_by_offsets = defaultdict(list)
    for name in _list_zones():
        if all(get_offset(name, day) == offset for day, offset in observations):
            names_by_offsets[tuple(get_offset(name, day) for day in next_year_instants)].append(name)
    return names_by_offsets


@cache
def _list_zones() -> list[str]:
    """Return the IANA zone names of the form Area/City, excluding aliases that are not available on all systems."""
    from zoneinfo import available_timezones

    areas = ("Europe", "America", "Australia", "Asia", "Africa", "Pacific", "Atlantic", "Indian")
    names = sorted(available_timezones())
    return [name for area in areas for name in names if name.startswith(f"{area}/")]
