"""Parse and format dates, times of day and durations.

A date is represented by its instant, in days since 1970-01-01, and its UTC offset, in seconds. Times of day and
durations are in hours. Dates are formatted as ISO 8601 text, with one resolution for an entire column.
"""

import re
from collections.abc import Iterable
from datetime import UTC, date, datetime, timedelta, timezone
from math import nan

import numpy as np

from tsvr_cli.arrays import Array
from tsvr_cli.data.time_zone import SECONDS_PER_DAY, add_offsets

EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
ONE_DAY, ONE_HOUR = timedelta(days=1), timedelta(hours=1)
MONTH_NAMES = "january february march april may june july august september october november december"
MONTH_NUMBERS = {name[:length]: month for month, name in enumerate(MONTH_NAMES.split(), 1) for length in (3, 4, None)}
TIME_REGEX = r"(\d{1,6})(?::|\.(?=\d\d\.\d\d))(\d\d)(?:[:.](\d\d(?:[.,]\d+)?))? ?(?:([ap])\.?m\.?)?"
TIME_PATTERN = re.compile(TIME_REGEX, re.IGNORECASE)
DATE_PATTERN = re.compile(
    r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?"
    r"(\d{1,4}|[a-z]{3,9})(?:st|nd|rd|th)?([-/. ]) ?(?:(\d\d?|[a-z]{3,9})(?:st|nd|rd|th)?[-/., ] ?)?(\d{1,4})"
    r"(?:(?:t|,? +)(\d\d?[:.][\d:.,]+(?: ?[ap]\.?m\.?)?) ?(z|utc|gmt)?(?:([+-])(\d\d):?(\d\d)?)?)?",
    re.IGNORECASE,
)
PERIOD_PATTERN = re.compile(
    r"(\d{4})[- /]?(?:q([1-4])|w(\d\d?)(?:-?([1-7]))?|m(\d\d?)|([a-z]{3,9}))|q([1-4])[- /]?(\d{4})", re.IGNORECASE
)
COMPACT_DATE_PATTERN = re.compile(r"((?:18|19|20|21)\d\d)(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])?")
HOURS_PER_TIME_UNIT = {
    unit: hours
    for aliases, hours in {
        "w wk week": 168,
        "d day": 24,
        "h hr hour": 1,
        "m min minute": 1 / 60,
        "s sec second": 1 / 3600,
    }.items()
    for unit in aliases.split()
}
DURATION_COMPONENT_PATTERN = re.compile(
    r"(\d{1,15}(?:\.\d+)?) ?(w|wk|week|d|day|h|hr|hour|m|min|minute|s|sec|second)(?:(?<=\w\w)s)?(?![a-z])[, ]*",
    re.IGNORECASE,
)
ISO_DURATION_PATTERN = re.compile(r"P(?=\d|T\d)((?:\d+[WD])*)(?:T((?:[\d.]+[HMS])+))?")
# NumPy's datetime units, from coarse to fine, with their length in microseconds.
RESOLUTION_MICROSECONDS = {"D": SECONDS_PER_DAY * 10**6, "s": 10**6, "ms": 10**3, "us": 1}
MAX_MICROSECONDS = 2.0**62


def to_epoch_days(timestamp: datetime) -> float:
    """Convert `timestamp` to days since 1970-01-01. A naive `timestamp` is interpreted as UTC."""
    return (timestamp.replace(tzinfo=timestamp.tzinfo or UTC) - EPOCH) / ONE_DAY


def get_utc_offset(timestamp: datetime) -> float:
    """Return the UTC offset of `timestamp` in seconds, or NaN if `timestamp` is naive."""
    offset = timestamp.utcoffset()
    return nan if offset is None else offset.total_seconds()


def parse_time(text: str) -> float | None:
    """Parse `text` as a time of day or a duration, in hours. Return None if it is neither.

    Supported formats include 18:30, 103:10, 2h 15m, PT2H15M, and "1 days 03:00:00" as pandas and Python print it.
    """
    if iso_match := ISO_DURATION_PATTERN.fullmatch(text):
        text = iso_match[1] + (iso_match[2] or "")
    is_negative, hours = text.startswith("-"), 0.0
    end = start = int(is_negative)
    while component := DURATION_COMPONENT_PATTERN.match(text, end):
        hours, end = hours + float(component[1]) * HOURS_PER_TIME_UNIT[component[2].lower()], component.end()
    if end > start and end == len(text):
        return -hours if is_negative else hours
    time_part = _parse_hms(text[end:].removeprefix("+") if end > start else text[end:])
    if time_part is None:
        return None
    # In "-1 days +23:00:00" the minus sign applies only to the days.
    return (
        (time_part / ONE_HOUR - hours if end > start else -time_part / ONE_HOUR)
        if is_negative
        else hours + time_part / ONE_HOUR
    )


def parse_date(text: str, date_order: str) -> float | None:
    """Return the instant that `parse_timestamp` parses from `text` in `date_order`, or None if it is not a date."""
    timestamp = parse_timestamp(text, date_order)
    return None if timestamp is None else timestamp[0]


def parse_timestamp(text: str, date_order: str) -> tuple[float, float] | None:
    """Parse `text` into (days since 1970, UTC offset in seconds). Return None if it is not a date.

    If `text` has no UTC offset, the result is its local time and NaN. `date_order`, "dmy" or "mdy", applies only to
    all-numeric dates that end with the year.
    """
    try:
        if len(text) >= 10 and text[4] == text[7] == "-":
            is_date_range = len(text) == 21 and text[10] == "/"  # pandas prints a weekly period as "start/end"
            timestamp = datetime.fromisoformat(text[:10] if is_date_range else text)
            return to_epoch_days(timestamp), get_utc_offset(timestamp)
        if period_match := PERIOD_PATTERN.fullmatch(text):
            period_start = _parse_period_start(*period_match.groups())
            return None if period_start is None else (period_start, nan)
    except ValueError:
        pass  # fall back to DATE_PATTERN, which is slower but matches more formats
    match = DATE_PATTERN.fullmatch(text)
    if not match:
        return None
    first_field, separator, middle_field, last_field, time_text, utc_designator, sign, hours, minutes = match.groups()
    time_of_day = _parse_hms(time_text or "0:00")
    midnight = _parse_date_fields(first_field, separator, middle_field, last_field, date_order)
    offset = timedelta(hours=int(hours or 0), minutes=int(minutes or 0)) * (-1 if sign == "-" else 1)
    if midnight is None or time_of_day is None or abs(offset) >= ONE_DAY:
        return None
    return (
        midnight - EPOCH + time_of_day - offset
    ) / ONE_DAY, offset.total_seconds() if utc_designator or sign else nan


def expand_compact_date(text: str) -> str:
    """Insert hyphens into a compact date such as 20240131 or 202401. Return any other `text` unchanged.

    A compact date is also a valid integer, so this applies only to a column that is known to contain dates.
    """
    return "-".join(filter(None, match.groups())) if (match := COMPACT_DATE_PATTERN.fullmatch(text)) else text


def _parse_period_start(*groups: str | None) -> float | None:
    """Return the start, in days since 1970, of the period given by the `groups` of PERIOD_PATTERN, or None if invalid.

    Examples of periods are 1960 Q1, 1991 W06, 1960M02, 1960 Feb and Q1 1960.
    """
    leading_year, quarter, week, weekday, month, month_name, leading_quarter, trailing_year = groups
    year = int(leading_year or trailing_year or 0)
    if not 1000 <= year < 2200 or (month_name and month_name.lower() not in MONTH_NUMBERS):
        return None
    if week:
        return (date.fromisocalendar(year, int(week), int(weekday or 1)) - EPOCH.date()) / ONE_DAY
    first_month = (
        MONTH_NUMBERS[month_name.lower()] if month_name else int(month or 3 * int(quarter or leading_quarter or 0) - 2)
    )
    return to_epoch_days(datetime(year, first_month, 1))


def detect_date_order(text: str) -> str:
    """Return the only date order in which `text` is valid: "dmy" for 31/1/2024, but "" for 1/2/2024 and 2024-01-31."""
    valid_orders = [date_order for date_order in ("dmy", "mdy") if parse_date(text, date_order) is not None]
    return valid_orders[0] if len(valid_orders) == 1 else ""


def _parse_hms(text: str) -> timedelta | None:
    """Parse `text` as hours:minutes[:seconds] with an optional am or pm suffix. Return None if it is invalid."""
    match = TIME_PATTERN.fullmatch(text)
    if not match:
        return None
    hours, minutes, seconds = int(match[1]), int(match[2]), float((match[3] or "0").replace(",", "."))
    if minutes > 59 or seconds >= 61 or (match[4] and hours > 12):
        return None
    if match[4]:
        hours = hours % 12 + 12 * (match[4] in "pP")
    return timedelta(hours=hours, minutes=minutes, seconds=seconds)


def _parse_date_fields(
    first_field: str, separator: str, middle_field: str | None, last_field: str, date_order: str
) -> datetime | None:
    """Return midnight UTC of the date that DATE_PATTERN matched, or None if the date is invalid.

    `first_field`, `middle_field` and `last_field` are in text order, delimited by `separator`. `middle_field` is None
    for a year and a month. `date_order`, "dmy" or "mdy", applies to an all-numeric date that ends with the year.
    """
    if middle_field is None:  # a year and a month: 2024-01, 01/2024 or Jan 2024, but not the number 2024.01
        year, month, day = (
            (first_field, last_field, "1")
            if len(first_field) == 4 and first_field.isdigit()
            else (last_field, first_field, "1")
        )
        if len(year) != 4 or not "1800" <= year < "2200" or (separator in ". " and month.isdigit()):
            return None
    elif len(first_field) == 4 and first_field.isdigit():
        year, month, day = first_field, middle_field, last_field
    elif first_field.isalpha() or (date_order == "mdy" and middle_field.isdigit()):
        month, day, year = first_field, middle_field, last_field
    else:
        day, month, year = first_field, middle_field, last_field
    if len(year) not in (2, 4):
        return None
    century = 0 if len(year) == 4 else 2000 if int(year) < 69 else 1900
    try:
        return datetime(century + int(year), MONTH_NUMBERS.get(month.lower()) or int(month), int(day), tzinfo=UTC)
    except ValueError:
        return None


def find_resolution(blocks: Iterable[Array | None]) -> str:
    """Return the coarsest key of RESOLUTION_MICROSECONDS that represents all `blocks` of days since 1970 exactly."""
    units = list(RESOLUTION_MICROSECONDS)
    for days in blocks:
        if days is not None:
            microseconds = _to_microseconds(days)
            units = [unit for unit in units if not (microseconds % RESOLUTION_MICROSECONDS[unit]).any()]
    return units[0]


def format_dates(instants: Array, utc_offsets: Array | None, resolution: str) -> list[str]:
    """Format `instants` (days since 1970) as ISO 8601 text, in the local time of `utc_offsets` (seconds).

    NaN is formatted as "". If `utc_offsets` is given, the text includes the time even if `resolution` is "D".
    """
    days = instants if utc_offsets is None else add_offsets(instants, utc_offsets)
    unit = "s" if resolution == "D" and utc_offsets is not None else resolution
    texts = _to_microseconds(days).astype("M8[us]").astype(f"M8[{unit}]").astype(str)
    if utc_offsets is not None:
        unique_offsets, inverse_indices = np.unique(utc_offsets, return_inverse=True)
        texts = np.strings.add(
            texts, np.array([_format_offset(offset) for offset in unique_offsets.tolist()], str)[inverse_indices]
        )
    return [text.replace("T", " ") for text in np.where(np.isnan(days), "", texts).tolist()]


def _format_offset(seconds: float) -> str:
    """Format a UTC offset of `seconds` as in "+01:00". NaN is formatted as ""."""
    return "" if np.isnan(seconds) else str(timezone(timedelta(seconds=seconds))).removeprefix("UTC") or "+00:00"


def _to_microseconds(days: Array) -> np.ndarray:
    """Convert `days` to integer microseconds. NaN becomes 0.

    A value is rounded to milliseconds if the difference is within the floating-point error of `days`.
    """
    microseconds = np.clip(np.nan_to_num(days) * RESOLUTION_MICROSECONDS["D"], -MAX_MICROSECONDS, MAX_MICROSECONDS)
    milliseconds = np.rint(microseconds / 1000)
    is_integer_milliseconds = np.abs(microseconds - 1000 * milliseconds) <= 2 * np.spacing(np.abs(microseconds))
    return np.where(
        is_integer_milliseconds, 1000 * milliseconds.astype(np.int64), np.rint(microseconds).astype(np.int64)
    )
