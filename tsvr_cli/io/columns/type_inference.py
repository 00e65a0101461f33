"""Infer the type of a training column (number, date, time, Boolean or category), and detect identifier columns."""

import re
from collections import Counter

import numpy as np

from tsvr_cli.arrays import Array
from tsvr_cli.data.dataset import DEFAULT_COLUMN_FORMAT, ColumnFormat, ColumnType
from tsvr_cli.io.parsing.dates import COMPACT_DATE_PATTERN, expand_compact_date, parse_date, parse_time
from tsvr_cli.io.parsing.raw_column import RawColumn, TokenColumn
from tsvr_cli.io.parsing.tokens import (
    BOOLEAN_TOKENS,
    CURRENCY_SYMBOLS,
    DecimalFormat,
    is_code_list,
    is_date,
    make_lookup_key,
    normalize_text,
    parse_unit,
    uses_magnitude_suffixes,
)

MAX_SAMPLE_SIZE = 2000
LOW_CARDINALITY_THRESHOLD = 12  # distinct tokens
HIGH_CARDINALITY_FRACTION = 0.75  # distinct values per row
# A column with several of these suffixes is one quantity in mixed units, which the user must correct. A column with
# several other suffixes is categorical.
MEASUREMENT_UNIT_PATTERN = re.compile(
    r"(?i)\W.*|.*/.*|[kcmµμnd]?[gmlsw][23]?|k?wh|lb|oz|ft|in|mi|yd|mph|kph|[kmg]b|(?:mile|meter|metre|gram|pound|ton|tonne|litre|liter|acre|year|yr|month|week|day)|feet|inch|inche|eur|usd|gbp"
)
IDENTIFIER_PREFIXES = (
    "user|customer|client|patient|subject|student|person|order|product|item|record|row|case|sample|parcel|respondent"
)
IDENTIFIER_NAME_PATTERN = re.compile(
    rf"(?i:(?:^|[\W_])(?:[cfgnoprstu]?id|uuid|guid|identifier|code|key|sku|isbn|ssn|(?:{IDENTIFIER_PREFIXES})id)$|^id[\W_])|[a-z]I[dD]$"
)
ROW_NUMBER_NAME_PATTERN = re.compile(
    r"(?:(?:row|record|case|serial|sample|obs|s|sl|sr)[._]*)?(?:no|nr|num|number|names?|id|index)\.?"
    r"|order|seq|sequence|counter|idx|row|obs|record|serial|#"
)
DATE_NAME_PATTERN = re.compile(
    r"(?i)(?<![a-z])(?:(?:year|yyyy)?(?:date|datum|fecha|day|month|mm|mmdd)|dt|ymd?|period|time)s?(?![a-z])|date$"
)
MIN_COMPACT_DATE_COUNT = 8  # distinct values; an 8-digit number in the range of years is a valid date 4% of the time
MIN_VALID_DATE_FRACTION = 0.9  # of the distinct values; the remainder is reported as invalid dates
UNNAMED_COLUMN_PATTERN = re.compile(r"(?:unnamed:\d+|\.\.\.1)?")


def infer_column_type(
    raw_column: RawColumn, missing_tokens: frozenset[str], decimal_format: DecimalFormat
) -> tuple[ColumnType, ColumnFormat]:
    """Return the majority type of a sample of `raw_column`, and its notation, which includes the unit of numbers.

    Values of another type are reported as invalid when the column is converted. The sample excludes `missing_tokens`,
    and `decimal_format` distinguishes code lists from decimal-comma numbers.
    """
    text = raw_column.text
    if text is None:
        return raw_column.kind, DEFAULT_COLUMN_FORMAT
    token_counts = _sample_tokens(text, missing_tokens)
    typed_count = 0 if raw_column.values is None else np.count_nonzero(~np.isnan(raw_column.values))
    if not token_counts:
        is_star_rating = not typed_count and len({make_lookup_key(token) for token in text.tokens if "*" in token}) > 1
        return "category" if is_star_rating else raw_column.kind, DEFAULT_COLUMN_FORMAT
    if typed_count:  # typed values are formatted as text and sampled together with the tokens
        if raw_column.kind != "number" and typed_count >= np.count_nonzero(raw_column.compute_non_blank_mask()) / 2:
            return raw_column.kind, DEFAULT_COLUMN_FORMAT
        text = raw_column[:: len(raw_column) // (4 * MAX_SAMPLE_SIZE) + 1].to_token_column()
        token_counts = _sample_tokens(text, missing_tokens) or token_counts
    boolean_values = {BOOLEAN_TOKENS.get(make_lookup_key(token)) for token in token_counts}
    if boolean_values == {0, 1} and all(
        make_lookup_key(token) in BOOLEAN_TOKENS or make_lookup_key(token) in missing_tokens for token in text.tokens
    ):
        return "boolean", DEFAULT_COLUMN_FORMAT
    if _is_multiple_response(token_counts, decimal_format):
        return "category", DEFAULT_COLUMN_FORMAT
    majority_threshold, unit_counts = token_counts.total() / 2, _count_units(token_counts)
    date_count = sum(count for token, count in token_counts.items() if is_date(token))
    time_count = sum(count for token, count in token_counts.items() if parse_time(token) is not None)
    has_single_unit = len(unit_counts) == 1 and unit_counts.total() >= time_count  # "45 min", "90 min"
    if max(date_count, 0 if has_single_unit else time_count) > majority_threshold:
        return "date" if date_count >= time_count else "time", DEFAULT_COLUMN_FORMAT
    if unit_counts.total() < majority_threshold:
        return "category", DEFAULT_COLUMN_FORMAT
    if uses_magnitude_suffixes(list(token_counts.elements())):
        return "number", ColumnFormat(
            unit=max((unit[:1] for unit in unit_counts if unit[:1] in CURRENCY_SYMBOLS), default=""),
            has_magnitude_suffixes=True,
        )
    non_numeric_count = sum(parse_unit(token) is None for token in token_counts)
    # Alphanumeric codes, such as the ticket numbers "113803" and "PC 17599".
    has_codes = non_numeric_count > 2 * LOW_CARDINALITY_THRESHOLD and unit_counts.total() < 0.8 * token_counts.total()
    # Labels that start with a number, such as "1st", "2nd" and "3rd".
    has_labels = (
        len(token_counts) <= LOW_CARDINALITY_THRESHOLD
        and unit_counts[""] < majority_threshold
        and len(unit_counts) + non_numeric_count > 1
    )
    # Numbers followed by different nouns, such as "1 flat" and "2 rooms".
    frequent_units = [unit for unit, count in unit_counts.items() if unit and count >= unit_counts.total() / 10]
    has_phrases = len(frequent_units) > 1 and not all(
        MEASUREMENT_UNIT_PATTERN.fullmatch(unit) for unit in frequent_units
    )
    return (
        ("category", DEFAULT_COLUMN_FORMAT)
        if has_codes or has_labels or has_phrases
        else ("number", ColumnFormat(unit=unit_counts.most_common(1)[0][0]))
    )


def _count_units(token_counts: Counter[str]) -> Counter[str]:
    """Return the number of numeric values in `token_counts` with each unit. Numbers without a unit have the key ""."""
    unit_counts: Counter[str] = Counter()
    for token, count in token_counts.items():
        if (unit := parse_unit(token)) is not None:
            unit_counts[unit] += count
    return unit_counts


def _is_multiple_response(token_counts: Counter[str], decimal_format: DecimalFormat) -> bool:
    """Return whether tokens such as "1,2" in `token_counts` are lists of response codes, not decimal-comma numbers.

    The tokens are lists if the decimal mark of `decimal_format` is a point, if a token is not a valid number, or if a
    comma-separated file has at least 3 distinct lists and all are ascending.
    """
    code_lists = [[int(code) for code in re.findall(r"\d+", token)] for token in token_counts if is_code_list(token)]
    if not code_lists or not all(token.isdecimal() or is_code_list(token) for token in token_counts):
        return False
    is_ascending = (
        len(code_lists) >= 3 and decimal_format.delimiter == "," and all(codes == sorted(codes) for codes in code_lists)
    )
    return (
        decimal_format.decimal_separator == "."
        or is_ascending
        or any(parse_unit(token) is None for token in token_counts)
    )


def _sample_tokens(text: TokenColumn, missing_tokens: frozenset[str]) -> Counter[str]:
    """Return the token counts of an evenly spaced sample of the rows of `text` that are not in `missing_tokens`."""
    is_missing = np.array(
        [len(token) < 12 and token.strip().casefold() in missing_tokens for token in text.tokens], bool
    )
    codes = text.codes[~is_missing[text.codes]]
    token_counts: Counter[str] = Counter()
    for code, count in Counter(codes[:: len(codes) // MAX_SAMPLE_SIZE + 1].tolist()).items():
        if make_lookup_key(text.tokens[code]) not in missing_tokens:
            token_counts[normalize_text(text.tokens[code])] += count
    return token_counts


def is_compact_date_format(raw_column: RawColumn) -> bool:
    """Return whether every non-blank value of `raw_column` has the form YYYYMMDD or YYYYMM."""
    return all(
        COMPACT_DATE_PATTERN.fullmatch(token.strip()) for token in raw_column.to_token_column().tokens if token.strip()
    )


def has_compact_dates(raw_column: RawColumn, name: str, missing_tokens: frozenset[str]) -> bool:
    """Return whether the numeric `raw_column` contains dates such as 20240131, or months such as 202401.

    The values other than `missing_tokens` must be valid dates. Unless `name` indicates a date, they must also be too
    varied to be valid by chance.
    """
    if raw_column.text is None and raw_column.values is not None:
        sample = raw_column.values[:: len(raw_column) // 16 + 1].tolist()
        if not any(180_000 < value < 22e6 and COMPACT_DATE_PATTERN.fullmatch(f"{value:.0f}") for value in sample):
            return False
        if len(raw_column) > MAX_SAMPLE_SIZE:
            raw_column = RawColumn(np.unique(raw_column.values))
    elif (
        raw_column.text is not None
        and raw_column.values is None
        and not any(map(COMPACT_DATE_PATTERN.search, raw_column.text.tokens[:50]))
    ):
        return False
    token_counts = _sample_tokens(raw_column.to_token_column(), missing_tokens)
    dates = [
        token
        for token in token_counts
        if COMPACT_DATE_PATTERN.fullmatch(token) and parse_date(expand_compact_date(token), "dmy") is not None
    ]
    if len({len(date) for date in dates}) != 1 or len(dates) < MIN_VALID_DATE_FRACTION * len(token_counts):
        return False
    if DATE_NAME_PATTERN.search(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)):
        return True
    if IDENTIFIER_NAME_PATTERN.search(name) or ROW_NUMBER_NAME_PATTERN.fullmatch(make_lookup_key(name)):
        return False
    years, months = {date[:4] for date in dates}, {date[4:6] for date in dates}
    if len(dates[0]) == 6:
        return len(dates) == len(token_counts) and len(years) > 1 and len(months) == 12
    return len(dates) >= MIN_COMPACT_DATE_COUNT and len({date[:6] for date in dates}) > 1


def is_high_cardinality(distinct_count: int, value_count: int) -> bool:
    """Return whether `distinct_count` tokens in `value_count` non-missing rows are too many for a category column."""
    return distinct_count > max(LOW_CARDINALITY_THRESHOLD, HIGH_CARDINALITY_FRACTION * value_count)


def classify_identifier(name: str, is_first_column: bool, kind: ColumnType, values: Array) -> str | None:
    """Return "row labels", "identifier" or "row number" if the column only identifies its rows, and otherwise None.

    `name` is the header text, which may be empty. `is_first_column` is true only in a file that has a header. The
    column must be of `kind` "number" or "category", and its `values` must be integers.
    """
    is_unnamed = bool(UNNAMED_COLUMN_PATTERN.fullmatch(make_lookup_key(name))) and (is_first_column or bool(name))
    identifier_match, row_number_match = (
        IDENTIFIER_NAME_PATTERN.search(name),
        ROW_NUMBER_NAME_PATTERN.fullmatch(make_lookup_key(name)),
    )
    if kind not in ("number", "category") or not (is_unnamed or identifier_match or row_number_match):
        return None
    is_integer = bool((values == np.floor(values)).all())
    distinct_fraction = len(np.unique(values)) / len(values)
    if (
        is_unnamed
        and is_integer
        and (distinct_fraction == 1 or (kind == "number" and (np.diff(values) == 1).mean() > 0.5))
    ):
        return "row labels"
    if identifier_match and is_integer and distinct_fraction > HIGH_CARDINALITY_FRACTION:
        return "identifier"
    is_counter = distinct_fraction == 1 and np.ptp(values) < 2 * len(values)
    return "row number" if row_number_match and is_integer and is_counter else None
