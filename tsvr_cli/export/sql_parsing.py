"""Builders of SQL expressions that parse numbers, Booleans, durations, dates and categories like tsvr's input parser.

An expression evaluates to NULL for unparsable text, and for a category that requires Unicode normalization to match.
"""

from itertools import product

import numpy as np

from tsvr_cli.arrays import Array
from tsvr_cli.data.dataset import Column, ColumnFormat, Schema
from tsvr_cli.data.time_zone import SECONDS_PER_DAY, find_transitions, get_offset
from tsvr_cli.export.sql_syntax import (
    DIGITS,
    bind_variables,
    extract_prefix,
    extract_suffix,
    format_number,
    is_digits,
    is_numeral,
    map_strings,
    quote_string,
    replace_substrings,
)
from tsvr_cli.export.token_lookups import build_boolean_lookup, get_missing_keys
from tsvr_cli.io.columns.categories import CategoryEncoder
from tsvr_cli.io.parsing.dates import HOURS_PER_TIME_UNIT, MONTH_NUMBERS, parse_time
from tsvr_cli.io.parsing.raw_column import TokenColumn
from tsvr_cli.io.parsing.tokens import (
    CURRENCY_SYMBOLS,
    FLOAT_LITERAL_PATTERN,
    MAGNITUDE_SUFFIXES,
    MISSING_TOKENS,
    make_case_sensitive_key,
    make_lookup_key,
    parse_number_token,
)
from tsvr_cli.preprocessing.categories import to_category_indices

NUMERAL_CHARACTERS = DIGITS + ".,' "
ASCII_REPLACEMENTS = {"\xa0": " ", "\u202f": " ", "−": "-", "’": "'"}
DURATION_UNITS = [token for unit in HOURS_PER_TIME_UNIT for token in (unit, f"{unit}s") if parse_time(f"1{token}")]
UNIX_EPOCH_JULIAN_DAY = 2440587.5
MAX_SERIAL_DAY = 100_000  # a larger number is a compact date, or is in another unit
ZONE_RULE_DAYS = range(47_482)  # 1970 to 2099
# CSV loaders such as pandas replace these tokens with NULL by default.
NULL_TOKENS = frozenset({"None", "NA", "N/A", "n/a", "NULL", "null", "NaN", "nan", "<NA>", "#N/A", "#NA"})
CASED_LETTER_RANGES = ("À-ɏ", "Α-ω", "Ѐ-ѿ")
CASELESS_LETTER_RANGES = ("ぁ-ゖ", "ァ-ヺ", "一-鿿", "가-힣")


def parse_number(text: str, notation: ColumnFormat) -> str:
    """Return SQL that parses the expression `text` as a number in `notation`.

    The text is split into a sign, digits and affixes. The affixes, concatenated around "1", select a scale factor.
    """
    decimal_separator, group_separator = (",", ".") if notation.decimal_separator == "," else (".", ",")
    decimal_point_text = replace_substrings(text, {".": "x", ",": "."}) if decimal_separator == "," else text
    grouped_integer = "printf('%,d', CAST(magnitude AS INTEGER))"
    valid_groupings = ", ".join(
        replace_substrings(grouped_integer, {",": separator}) for separator in ("", group_separator, " ", "'")
    )
    conditions = [f"integer_part IN ({valid_groupings})", "fraction NOT GLOB '*[^0-9]*'", "digits NOT GLOB '*,'"]
    if not notation.decimal_separator:  # the training data did not determine whether 1,234 has a decimal comma
        conditions.append("(digits NOT GLOB '*,*' OR digits GLOB '*,*[.,]*')")
    scale_factor = map_strings(
        "affixes", {affixes: format_number(value) for affixes, value in _compute_scale_factors(notation).items()}
    )
    formatted_value = bind_variables(
        f"CASE WHEN {' AND '.join(conditions)} THEN CAST(magnitude || '.' || fraction AS REAL)"
        f" * CASE WHEN unsigned = signed THEN 1 ELSE -1 END * CASE {scale_factor} END END",
        {"signed": replace_substrings(text, ASCII_REPLACEMENTS)},
        {
            "unsigned": "CASE WHEN signed GLOB '(*)' THEN substr(signed, 2, length(signed) - 2)"
            " WHEN signed GLOB '-*' THEN substr(signed, 2)"
            " WHEN signed GLOB '*-' THEN substr(signed, 1, length(signed) - 1) ELSE signed END"
        },
        {"unprefixed": f"ltrim(unsigned, '{CURRENCY_SYMBOLS} +-')"},
        {
            "digits": "rtrim(substr(unprefixed, 1, length(unprefixed)"
            f" - length(ltrim(unprefixed, {quote_string(NUMERAL_CHARACTERS)}))))"
        },
        {
            "affixes": "CASE WHEN unsigned = signed OR unsigned NOT GLOB '*[+-]*'"
            " THEN substr(unsigned, 1, length(unsigned) - length(unprefixed))"
            " || 1 || substr(unprefixed, length(digits) + 1) END",
            "integer_part": extract_prefix("digits", decimal_separator),
            "fraction": extract_suffix("digits", decimal_separator),
            "magnitude": replace_substrings(
                extract_prefix("digits", decimal_separator), dict.fromkeys((group_separator, " ", "'"), "")
            ),
        },
    )
    # Unlike a decimal point, a decimal comma must be followed by a digit.
    is_numeric_literal = f"{is_numeral(decimal_point_text)} AND {text} || ' ' NOT GLOB '*,[^0-9]*'"
    return f"CASE WHEN {is_numeric_literal} THEN CAST({decimal_point_text} AS REAL) ELSE {formatted_value} END"


def _compute_scale_factors(notation: ColumnFormat) -> dict[str, float]:
    """Map "1", with each combination of the currency and units of `notation`, to its parsed value."""
    currency = notation.unit[:1] if notation.unit[:1] in CURRENCY_SYMBOLS else ""
    unit = notation.unit.removeprefix(currency)
    prefixes = ["", "+", *([currency, f"{currency} ", f"{currency}-"] if currency else [])]
    units = [currency, unit, f"{unit}s", unit.replace("2", "²").replace("3", "³")]
    units += list(MAGNITUDE_SUFFIXES) if notation.has_magnitude_suffixes else []
    tokens = (f"{prefix}1{space}{suffix}" for prefix, space, suffix in product(prefixes, ("", " "), units))
    factors = {
        token.strip(): parse_number_token(token, ".", notation.unit, notation.has_magnitude_suffixes)
        for token in tokens
    }
    return {token: factor for token, factor in factors.items() if factor is not None}


def parse_boolean(text: str) -> str:
    """Return SQL that parses the expression `text` as 0.0 or 1.0."""
    literal_by_token = {token.lower(): format_number(value) for token, value in build_boolean_lookup().items()}
    return f"CASE {map_strings(f'lower({text})', literal_by_token)} END"


def parse_clock_time(text: str, max_hours: int) -> str:
    """Return SQL that converts lowercase `text` such as 18:30, 18:30:15.5 or 6:30 pm to hours, up to `max_hours`."""
    return bind_variables(
        f"CASE WHEN {is_digits('hours', 1, len(str(max_hours)))} AND hours + 0 <= {max_hours}"
        " AND (minutes GLOB '[0-5][0-9]' OR minutes GLOB '[0-5][0-9]:[0-5][0-9]'"
        f" OR minutes GLOB '[0-5][0-9]:[0-5][0-9].*' AND {is_digits('substr(minutes, 7)', 1, 9)})"
        " THEN CASE WHEN meridiem = '' THEN hours + 0"
        " WHEN hours + 0 <= 12 AND meridiem IN ('am', ' am', 'pm', ' pm')"
        " THEN hours % 12 + 12 * (meridiem GLOB '*pm') END"
        " + substr(minutes, 1, 2) / 60.0 + substr(minutes, 4) / 3600.0 END",
        {"clock": f"rtrim({text}, ' apm')", "meridiem": f"substr({text}, length(rtrim({text}, ' apm')) + 1)"},
        {"hours": extract_prefix("clock", ":"), "minutes": extract_suffix("clock", ":")},
    )


def parse_duration(text: str) -> str:
    """Return SQL that converts the expression `text` to hours.

    The text is a number, a clock time, or a quantity with a unit, optionally followed by a quantity or a clock time.
    """
    hours_by_unit = {unit: format_number(parse_time(f"1{unit}") or 0) for unit in DURATION_UNITS}

    def parse_quantity(source: str, remainder: str) -> str:
        return bind_variables(
            f"CASE WHEN amount GLOB '[0-9]*' AND amount GLOB '*[0-9]' AND {is_numeral('amount')}"
            f" THEN amount * CASE {map_strings(extract_prefix('tail', ' '), hours_by_unit)} END"
            f" + CASE WHEN remainder = '' THEN 0 ELSE {remainder} END END",
            {"quantity": source, "suffix": f"ltrim({source}, '{DIGITS}.')"},
            {
                "amount": "substr(quantity, 1, length(quantity) - length(suffix))",
                "tail": "substr(suffix, 1 + (suffix GLOB ' *'))",
            },
            {"remainder": extract_suffix("tail", " ")},
        )

    remainder_hours = f"COALESCE({parse_clock_time('remainder', 999_999)}, {parse_quantity('remainder', 'NULL')})"
    signed_clock_hours = f"CASE WHEN duration GLOB '-*' THEN -1 ELSE 1 END * {parse_clock_time('unsigned', 999_999)}"
    return bind_variables(
        f"CASE WHEN {is_numeral('duration')} THEN CAST(duration AS REAL)"
        f" ELSE COALESCE({signed_clock_hours}, {parse_quantity('duration', remainder_hours)}) END",
        {"duration": f"lower({text})", "unsigned": f"lower(substr({text}, 1 + ({text} GLOB '-*')))"},
    )


def parse_date(text: str, notation: ColumnFormat) -> str:
    """Return SQL that converts `text` to days since 1970: in UTC if `notation.is_utc`, otherwise in local time."""
    offset = (
        "CASE WHEN zone IN ('z', 'utc', 'gmt') THEN 0"
        " WHEN (zone GLOB '[+-][01][0-9]:[0-5][0-9]' OR zone GLOB '[+-][01][0-9][0-5][0-9]'"
        " OR zone GLOB '[+-][01][0-9]') THEN (substr(zone, 1, 1) || 1)"
        " * (3600 * substr(zone, 2, 2) + 60 * ltrim(substr(zone, 4), ':')) END"
    )
    day = _parse_day("day_text", "time_text <> ''", notation.date_order)
    timestamp = bind_variables(
        f"CASE WHEN zone = '' THEN literal_time WHEN utc_offset IS NOT NULL THEN {_convert_time_zone(notation)} END",
        {"timestamp_text": f"lower({text})"},
        {
            "head": "CASE WHEN timestamp_text GLOB '*:*'"
            f" THEN rtrim({extract_prefix('timestamp_text', ':')}, '{DIGITS}') ELSE timestamp_text END"
        },
        {
            "day_text": "CASE WHEN head = timestamp_text THEN head WHEN head GLOB '*[0-9], ' THEN rtrim(head, ', ')"
            " WHEN head GLOB '*[0-9][t ]' THEN substr(head, 1, length(head) - 1) END",
            "time_text": "substr(timestamp_text, length(head) + 1)",
        },
        {"zone": f"ltrim(time_text, '{DIGITS}:. apm')"},
        {"clock_text": "rtrim(substr(time_text, 1, length(time_text) - length(zone)))"},
        {
            "literal_time": f"{day} + CASE WHEN time_text = '' THEN 0"
            f" ELSE {parse_clock_time('clock_text', 23)} / 24.0 END",
            "utc_offset": offset,
        },
        {"instant": f"literal_time - utc_offset / {SECONDS_PER_DAY}.0"},
    )
    if notation.has_compact_dates:
        return timestamp
    is_serial_date = f"{is_numeral(text)} AND abs({text}) < {MAX_SERIAL_DAY}"
    return f"CASE WHEN {is_serial_date} THEN CAST({text} AS REAL) ELSE {timestamp} END"


def _convert_time_zone(notation: ColumnFormat) -> str:
    """Return SQL that converts a timestamp with a UTC offset to the time zone of `notation`.

    The expression uses the variables `literal_time`, `utc_offset` and `instant`, like `TimeZone.resolve_offsets`.
    """
    zone = notation.time_zone
    if notation.is_utc:
        return "instant"
    if zone is None or zone.local_offsets is None:
        return "literal_time"
    offset = format_number(zone.offset)
    if zone.name:
        first_day, stop_day = ZONE_RULE_DAYS.start, ZONE_RULE_DAYS.stop
        period_ends = [*find_transitions(zone.name, ZONE_RULE_DAYS), stop_day * SECONDS_PER_DAY]
        # Half a millisecond allows for the rounding error of an instant that is exactly at a transition.
        period_clauses = " ".join(
            f"WHEN instant < {format_number((end_seconds - 0.0005) / SECONDS_PER_DAY)}"
            f" THEN {get_offset(zone.name, (end_seconds - 1) / SECONDS_PER_DAY):.0f}"
            for end_seconds in period_ends
        )
        offset = f"CASE WHEN instant < {first_day} THEN NULL {period_clauses} END"
    local_offsets = ", ".join(map(str, zone.local_offsets))
    return (
        f"CASE WHEN utc_offset IN ({local_offsets}) THEN literal_time ELSE instant + {offset} / {SECONDS_PER_DAY}.0 END"
    )


def _parse_day(text: str, has_time: str, date_order: str) -> str:
    """Return SQL that splits `text` into year, month and day fields and converts them to days since 1970.

    `has_time` is a SQL condition. `date_order` ("dmy", "mdy" or empty) applies if the fields are otherwise ambiguous.
    """
    is_compact = f"{text} NOT GLOB '*[^0-9]*' AND length({text}) IN (6, 8) AND {text} BETWEEN '18' AND '22'"
    expanded = (
        f"CASE WHEN {is_compact} AND NOT {has_time}"
        f" THEN rtrim(substr({text}, 1, 4) || '-' || substr({text}, 5, 2) || '-' || substr({text}, 7), '-')"
        f" WHEN {text} GLOB '[0-9][0-9][0-9][0-9][qmw][0-9]*' THEN substr({text}, 1, 4) || ' ' || substr({text}, 5)"
        f" WHEN length({text}) = 21 AND {text} GLOB '????-??-??/????-??-??' THEN substr({text}, 1, 10)"
        f" ELSE {text} END"
    )
    layout_by_condition = {  # a layout is the order of the year, month and day fields
        f"field3 = '' AND ({has_time} OR separator = '.' OR separator = ' ' AND fields NOT GLOB '*[a-z]*')": "NULL",
        "field3 = '' AND field1 GLOB '[0-9][0-9][0-9][0-9]'": "'ym'",
        "field3 = ''": "'my'",
        "field1 GLOB '[0-9][0-9][0-9][0-9]'": "'ymd'",
        "field1 GLOB '[a-z]*'": "'mdy'",
        "field2 GLOB '[a-z]*'": "'dmy'",
    }
    layout_clauses = " ".join(f"WHEN {condition} THEN {result}" for condition, result in layout_by_condition.items())

    def select_field(letter: str) -> str:
        return f"CASE instr(layout, '{letter}') WHEN 1 THEN field1 WHEN 2 THEN field2 WHEN 3 THEN field3 ELSE '1' END"

    month_name_clauses = map_strings("month_text", {name: str(number) for name, number in MONTH_NUMBERS.items()})
    first_monday = "julianday(year || '-01-04', '-6 days', 'weekday 1')"  # of ISO week 1
    return bind_variables(
        f"CASE WHEN separator NOT IN ('-', '/', '.', ' ') OR fields GLOB '* ' OR fields GLOB '*  *' THEN NULL"
        f" WHEN length(layout) = 2 AND (length(year_text) <> 4 OR year NOT BETWEEN 1800 AND 2199) THEN NULL"
        f" WHEN layout = 'ym' AND month_text GLOB 'w[0-5][0-9]' THEN CASE WHEN strftime('%Y', monday + 3) + 0 = year"
        f" THEN monday END WHEN {is_digits('day_number', 1, 2)} AND year >= 1000 AND date(iso, '+0 days') = iso"
        f" THEN julianday(iso) END - {UNIX_EPOCH_JULIAN_DAY}",
        {"expanded": expanded},
        {"fields": replace_substrings("expanded", dict.fromkeys((", ", "-", "/", "."), " "))},
        {"field1": extract_prefix("fields", " "), "remaining_fields": extract_suffix("fields", " ")},
        {
            "separator": "substr(expanded, length(field1) + 1, 1)",
            "field2": extract_prefix("remaining_fields", " "),
            "field3": extract_suffix("remaining_fields", " "),
        },
        {"layout": f"CASE {layout_clauses} ELSE {quote_string(date_order) if date_order else 'NULL'} END"},
        {"year_text": select_field("y"), "month_text": select_field("m"), "day_number": select_field("d")},
        {
            "year": f"CASE WHEN {is_digits('year_text', 4, 4)} THEN year_text + 0"
            f" WHEN {is_digits('year_text', 2, 2)} THEN 1969 + (year_text + 31) % 100 END",
            "month": f"CASE WHEN {is_digits('month_text', 1, 2)} THEN month_text + 0 {month_name_clauses}"
            " WHEN length(layout) = 2 AND month_text GLOB 'q[1-4]' THEN 3 * substr(month_text, 2) - 2"
            " WHEN layout = 'ym' AND month_text GLOB 'm[01][0-9]' THEN substr(month_text, 2) + 0 END",
        },
        {
            "iso": "printf('%04d-%02d-%02d', year, month, day_number)",
            "monday": f"{first_monday} + 7 * (substr(month_text, 2) - 1)",
        },
    )


def find_null_categories(column: Column) -> list[str]:
    """Return the categories of `column` that a CSV loader converts to NULL, like a missing value."""
    spellings = (token for token in column.alternative_tokens if make_lookup_key(token) not in MISSING_TOKENS)
    return sorted(NULL_TOKENS.intersection((*column.categories, *spellings)))


def map_category(expression: str, column: Column, schema: Schema, terms: Array) -> str:
    """Return SQL that maps the category in `expression` to its element of `terms`.

    `terms` has one element for each category of `column`, then one for a missing value and one for an unseen category.
    `schema` supplies the custom missing tokens.
    """
    category_index = CategoryEncoder(column.categories, MISSING_TOKENS | get_missing_keys(schema))
    literals = list(map(format_number, terms))
    missing_term, unseen_term = literals[-2:]
    tokens = [*column.categories, *column.alternative_tokens]
    codes = to_category_indices(
        category_index.encode_text(TokenColumn.from_strings(tokens)), len(column.categories)
    ).tolist()
    verbatim_terms = {token: literals[code] for token, code in zip(tokens, codes, strict=True)}
    casefolded_terms = dict.fromkeys(sorted(category_index.missing_tokens), missing_term) | {
        token: literals[code] for token, code in category_index.codes_by_casefolded_token.items()
    }
    case_sensitive_terms = {token: literals[code] for token, code in category_index.codes_by_normalized_token.items()}
    verbatim_terms = {
        token: term
        for token, term in verbatim_terms.items()
        if token != make_case_sensitive_key(token) or case_sensitive_terms.get(token) != term
    }
    is_integer = (
        f"{is_digits(extract_prefix('compact', '.'), 1, 15)}"
        " AND rtrim(compact, '0') NOT GLOB '*.?*' AND compact NOT GLOB '*.000'"
    )
    text_lookup = bind_variables(
        f"CASE {map_strings('label', verbatim_terms)}\n      {map_strings('normal', case_sensitive_terms)}"
        f"\n      {map_strings('lower(normal)', casefolded_terms)}"
        f"\n      WHEN {_is_normalized('normal', set(''.join(casefolded_terms)))}"
        f" THEN {unseen_term} END",
        {"label": f"CAST({expression} AS TEXT)", "compact": f"replace({expression}, ' ', '')"},
        {"normal": f"CASE WHEN {is_integer} THEN CAST(CAST(compact AS INTEGER) AS TEXT) ELSE compact END"},
    )
    numeric_lookup = "".join(
        f" WHEN {expression} = {number} THEN {term}" for number, term in _map_numbers(category_index, literals).items()
    )
    numeric_lookup = f"CASE{numeric_lookup} ELSE {unseen_term} END" if numeric_lookup else unseen_term
    return (
        f"CASE WHEN {expression} IS NULL THEN {'NULL' if find_null_categories(column) else missing_term}"
        f"\n      WHEN typeof({expression}) IN ('integer', 'real') THEN {numeric_lookup}"
        f"\n      ELSE {text_lookup} END"
    )


def _map_numbers(category_index: CategoryEncoder, literals: list[str]) -> dict[str, str]:
    """Map each number that a loader may parse from a category of `category_index` to its term, or NULL if ambiguous.

    `literals` has the SQL term of each category, then one for a missing value and one for an unseen category.
    """
    terms: dict[str, str] = {}
    missing_codes = dict.fromkeys(sorted(category_index.missing_tokens), len(literals) - 2)
    for token, code in (missing_codes | category_index.codes_by_token).items():
        numeral = {"true": "1", "false": "0"}.get(make_lookup_key(token), make_lookup_key(token))
        if FLOAT_LITERAL_PATTERN.fullmatch(numeral) and np.isfinite(value := float(numeral)):
            is_long_integer = numeral.removeprefix("-").isdecimal() and abs(value) >= 2**53
            number = str(int(numeral)) if is_long_integer else format_number(value)
            terms[number] = literals[code] if terms.get(number, literals[code]) == literals[code] else "NULL"
    return terms


def _is_normalized(text: str, alphabet: set[str]) -> str:
    """Return a SQL condition that is true if further normalization cannot map `text` to a string over `alphabet`."""
    letters = (
        chr(code_point)
        for letter_range in CASED_LETTER_RANGES
        for code_point in range(ord(letter_range[0]), ord(letter_range[-1]) + 1)
    )
    foldable_letters = "".join(
        letter for letter in letters if make_lookup_key(letter) != letter and set(make_lookup_key(letter)) <= alphabet
    )
    conditions = [
        f"{text} NOT GLOB '*[^!-~{''.join(CASED_LETTER_RANGES + CASELESS_LETTER_RANGES)}]*'",
        # A number with a redundant zero, a trailing decimal point or a decimal comma has other spellings.
        f"({text} GLOB '*[^0-9.,-]*' OR {text} NOT GLOB '*[0-9]*' OR NOT (ltrim({text}, '-') GLOB '0[0-9]*'"
        f" OR {text} GLOB '*,*' OR rtrim({text}, '0') GLOB '*.'))",
    ]
    return " AND ".join(
        [*conditions, *([f"{text} NOT GLOB {quote_string(f'*[{foldable_letters}]*')}"] if foldable_letters else [])]
    )
