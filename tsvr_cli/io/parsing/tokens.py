"""Normalize, classify and parse text tokens, and detect the decimal separator of a file.

Each `parse_` function returns None for a token that is not of its type.
"""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Self

from tsvr_cli.data.dataset import ColumnFormat, Schema
from tsvr_cli.io.parsing.dates import parse_date, parse_time
from tsvr_cli.text import escape_control_characters

MISSING_TOKENS = frozenset(
    {"", "?", "na", "n/a", "n.a.", "nan", "-nan", "null", "<null>", "<na>", "nat", "\\n"}
    | {"#n/a", "#na", "#nv", "#div/0!", "#value!", "#ref!", "#num!", "#name?", "#null!"}
)
# In a categorical column the additional tokens can be valid categories, as in "garage: none".
NUMERIC_MISSING_TOKENS = (
    MISSING_TOKENS
    | {"none", "nil", "missing", "–", "—", "…"}
    | {character * length for character in "-.*#" for length in range(1, 9)}
)
BOOLEAN_TOKENS = dict.fromkeys(("true", "yes", "t", "y", "wahr", "vrai"), 1.0) | dict.fromkeys(
    ("false", "no", "f", "n", "falsch", "faux"), 0.0
)
CURRENCY_SYMBOLS = "$€£¥₹"
WHITESPACE_PATTERN = re.compile("[\\s\0\u200b-\u200f\ufeff]+")  # includes NUL and zero-width characters
NUMERIC_KEY_PATTERN = re.compile(r"(-?)0*(\d+)(?:[.,](?!000$)0*|[.,](\d+))?")
FLOAT_LITERAL_PATTERN = re.compile(r"[+-]?(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][+-]?\d+)?")
NUMBER_WITH_UNIT_PATTERN = re.compile(
    rf"([(+-]?) ?([{CURRENCY_SYMBOLS}]?) ?([+-]?[.,]?\d(?:[\d.,' ]*[\d.])?(?:[eE][+-]?\d+)?) ?"
    rf"([{CURRENCY_SYMBOLS}%]|°?[^\W\d_]{{1,8}}(?:/[^\W\d_]{{1,4}})?|°|)((?<=m)[23]|)([)-]?)"
)
# Digits in groups of three, or in the Indian numbering system: groups of two before the last three digits.
GROUPED_NUMBER_PATTERN = re.compile(r"[+-]?[1-9]\d{0,2}(?:([,' ])\d{3}(?:\1\d{3})*|(?:,\d\d)+,\d{3})(?:\.\d*)?")
MAGNITUDE_SUFFIXES = {
    "k": 1e3,
    "K": 1e3,
    "M": 1e6,
    "m": 1e6,
    "mn": 1e6,
    "Mio": 1e6,
    "B": 1e9,
    "bn": 1e9,
    "G": 1e9,
    "T": 1e12,
}
CODE_LIST_PATTERN = re.compile(r"[1-9]\d?(?:([,;|]) ?[1-9]\d?(?:\1 ?[1-9]\d?)*)")
ASCII_PUNCTUATION_TABLE = str.maketrans("−–’", "--'")
SEPARATOR_SWAP_TABLE = str.maketrans(".,", ",.")
NO_DELIMITER = "\x1f"  # the placeholder delimiter of a single-column file


def quote_text(text: str) -> str:
    """Quote `text` for a message, truncated to 80 characters and with non-printable characters escaped."""
    return f"'{escape_control_characters(text if len(text) <= 80 else text[:77] + '...')}'"


def normalize_text(text: str) -> str:
    """Collapse and strip the whitespace in `text`, and apply Unicode NFC normalization."""
    return unicodedata.normalize("NFC", WHITESPACE_PATTERN.sub(" ", text).strip())


def make_case_sensitive_key(text: str) -> str:
    """Return a case-sensitive lookup key for `text`, in which whitespace is removed and 7, 07 and 7.0 are equal."""
    normalized_text = unicodedata.normalize("NFKC", WHITESPACE_PATTERN.sub("", text))
    match = NUMERIC_KEY_PATTERN.fullmatch(normalized_text) if normalized_text[-1:] <= "9" else None
    return match[1] + match[2] + (f".{match[3]}" if match[3] else "") if match else normalized_text


def make_lookup_key(text: str) -> str:
    """Return the case-insensitive lookup key for `text`, by which names and categories are matched."""
    return make_case_sensitive_key(text).casefold()


def make_name_key(name: str) -> str:
    """Return the lookup key for a column `name`, ignoring underscores and the "# " prefix of a commented header."""
    return make_lookup_key(name.removeprefix("# ").replace("_", ""))


def split_unit(text: str) -> tuple[str, str] | None:
    """Split `text` into signed digits and a currency, percent sign or unit: "($1,200)" gives ("-1,200", "$").

    Return None if `text` does not have that form.
    """
    if FLOAT_LITERAL_PATTERN.fullmatch(text):
        return text, ""
    text = unicodedata.normalize("NFKC", text).translate(ASCII_PUNCTUATION_TABLE).strip()
    match = NUMBER_WITH_UNIT_PATTERN.fullmatch(text.replace("D+", "e+").replace("D-", "e-"))  # Fortran exponents
    if not match:
        return None
    sign_prefix, currency, digits, unit, unit_exponent, sign_suffix = match.groups()
    sign = {"": "", "+": "", "-": "-", "()": "-"}.get(sign_prefix + sign_suffix)
    # Singularize the unit, so that "1 room" and "2 rooms" have the same unit.
    unit = unit.removesuffix("s") if len(unit) > 3 or unit in ("lbs", "hrs", "yrs") else unit
    return None if sign is None else (sign + digits, currency + unit + unit_exponent)


def parse_digits(digits: str, decimal_separator: str) -> float | None:
    """Parse `digits` as a number with the given `decimal_separator` and optional thousands separators."""
    if decimal_separator == ",":
        digits = digits.translate(SEPARATOR_SWAP_TABLE)
    if FLOAT_LITERAL_PATTERN.fullmatch(digits):
        return float(digits)
    return float(re.sub("[,' ]", "", digits)) if GROUPED_NUMBER_PATTERN.fullmatch(digits) else None


def parse_number_token(
    text: str, decimal_separator: str, unit: str = "", has_magnitude_suffixes: bool = False
) -> float | None:
    """Parse `text` as a number with `decimal_separator` and either the expected `unit` or no unit.

    If `unit` is "", a currency symbol is also accepted. A percentage is divided by 100. If `has_magnitude_suffixes`,
    a suffix such as K or M scales the number.
    """
    digits_and_unit = split_unit(text)
    if not digits_and_unit or (number := parse_digits(digits_and_unit[0], decimal_separator)) is None:
        return None
    actual_unit = digits_and_unit[1]
    if has_magnitude_suffixes and (suffix := actual_unit.lstrip(CURRENCY_SYMBOLS)) in MAGNITUDE_SUFFIXES:
        number, actual_unit = float(f"{number * MAGNITUDE_SUFFIXES[suffix]:.15g}"), actual_unit.removesuffix(suffix)
    if actual_unit not in ("", unit) and (unit or actual_unit not in CURRENCY_SYMBOLS):
        return None
    return number / 100 if actual_unit == "%" else number


def uses_magnitude_suffixes(tokens: Sequence[str]) -> bool:
    """Return whether suffixes such as K and M in `tokens` denote thousands and millions.

    Without a currency symbol, a single suffix that occurs on every number is a unit instead, such as K for kelvin.
    """
    units = [unit for token in tokens if (unit := parse_unit(token)) is not None]
    suffix_counts = Counter(unit.lstrip(CURRENCY_SYMBOLS) for unit in units)
    no_suffix_count = suffix_counts.pop("", 0)
    if not suffix_counts or not suffix_counts.keys() <= MAGNITUDE_SUFFIXES.keys():
        return False
    has_currency = any(unit[:1] in CURRENCY_SYMBOLS for unit in units if unit)
    return (
        has_currency
        or len(suffix_counts) > 1
        or (no_suffix_count > 0 and suffix_counts.total() > max(1, no_suffix_count / 9) and "m" not in suffix_counts)
    )


def is_code_list(text: str) -> bool:
    """Return whether `text` is a list of distinct integer codes, such as the multiple-choice response 1,3,4."""
    codes = re.findall(r"\d+", text) if CODE_LIST_PATTERN.fullmatch(text) else []
    return len(set(codes)) == len(codes) > 1


def parse_boolean(text: str) -> float | None:
    """Parse `text` as a Boolean, and return 1.0 for true or 0.0 for false."""
    return {"1": 1.0, "0": 0.0}.get(make_lookup_key(text), BOOLEAN_TOKENS.get(make_lookup_key(text)))


def parse_unit(text: str) -> str | None:
    """Return the unit of `text`, "" if it has none, or None if it is not a number with either decimal separator."""
    digits_and_unit = split_unit(text)
    is_numeric = digits_and_unit and any(parse_digits(digits_and_unit[0], separator) is not None for separator in ".,")
    return digits_and_unit[1] if digits_and_unit and is_numeric else None


def is_number(text: str) -> bool:
    """Return whether `text` is a number with no unit other than a currency symbol or a percent sign."""
    unit = parse_unit(text)
    return unit is not None and (unit in CURRENCY_SYMBOLS or unit == "%")


def is_date(text: str) -> bool:
    """Return whether `text` is a valid date in either day-first or month-first order."""
    return parse_date(text, "dmy") is not None or parse_date(text, "mdy") is not None


def is_typed_value(text: str) -> bool:
    """Return whether `text` is a number, a date, or a time that contains a colon."""
    return is_number(text) or is_date(text) or (":" in text and parse_time(text) is not None)


def detect_decimal_separator(text: str) -> str:
    """Return the only decimal separator with which `text` parses: "," for 1,5 and 1.234.567; "" for 12 and 1,234."""
    digits_and_unit = split_unit(text) if "." in text or "," in text else None
    separators = [
        separator for separator in ".," if digits_and_unit and parse_digits(digits_and_unit[0], separator) is not None
    ]
    return separators[0] if len(separators) == 1 else ""


def detect_by_majority_vote(detector: Callable[[str], str], tokens: Iterable[str]) -> str:
    """Return the most common of the first 200 non-empty results of `detector` on `tokens`, or "" if there are none."""
    vote_counts = Counter(islice(filter(None, map(detector, tokens)), 200))
    return vote_counts.most_common(1)[0][0] if vote_counts else ""


@dataclass(frozen=True)
class DecimalFormat:
    """The file-level information that determines the decimal separator.

    A file format without a `delimiter` stores typed numbers, so the separator applies only to its text tokens.
    """

    delimiter: str = ""
    decimal_separator: str = ""  # from --decimal, or detected in the first rows; "" if unknown
    should_assume_point: bool = True  # whether "." is the decimal separator of an ambiguous token such as 1.234

    @classmethod
    def from_sample(
        cls, sample_tokens: Iterable[str], delimiter: str, requested_separator: str | None, schema: Schema | None
    ) -> Self:
        """Detect the format from `sample_tokens`, the cells of the first rows of a file with `delimiter`.

        `requested_separator` is the value of --decimal, and takes precedence. `schema` describes the training data
        if the file is read for a fitted model.
        """
        separator_by_token = {
            token: separator
            for token in map(str.strip, sample_tokens)
            if (separator := detect_decimal_separator(token))
        }
        separators = set(separator_by_token.values())
        point_count = sum(separator == "." for separator in separator_by_token.values())
        if point_count >= (3 if delimiter == ";" else 1) and all(
            is_code_list(token) for token, separator in separator_by_token.items() if separator == ","
        ):
            separators = {"."}  # a token such as 1,2 is then a list of two codes
        # The delimiters of the training data, if it used decimal commas.
        decimal_comma_delimiters = (
            {column.format.delimiter for column in schema.columns if column.format.decimal_separator == ","}
            if schema
            else set()
        )
        is_ambiguous = delimiter in {";", *decimal_comma_delimiters} or (
            bool(decimal_comma_delimiters) and delimiter in "\t| " + NO_DELIMITER
        )
        return cls(
            delimiter,
            requested_separator or (min(separators) if len(separators) == 1 else ""),
            not (separators or (delimiter and is_ambiguous)),
        )

    @property
    def parser_separator(self) -> str:
        """The decimal separator for the fast parser, or "" if that parser must return all non-integers as tokens."""
        return self.decimal_separator or ("." if self.should_assume_point else "")

    def find_candidate_separators(
        self, tokens: Sequence[str], column_separator: str, training_format: ColumnFormat
    ) -> tuple[str, bool]:
        """Return the candidate decimal separators for a column's `tokens`, and whether the separator is confirmed.

        If there are two candidates, a token must parse to the same number with both. `column_separator` is the
        separator detected in the column's earlier blocks, or "". `training_format`, the column's format in the training
        data, supplies an unconfirmed separator if none is detected.
        """
        if (
            separator := self.decimal_separator
            or column_separator
            or detect_by_majority_vote(detect_decimal_separator, tokens)
        ):
            return separator, True
        if training_format.decimal_separator and self.delimiter in (training_format.delimiter, NO_DELIMITER):
            return training_format.decimal_separator, False
        return "." if self.should_assume_point and not any("," in token for token in tokens) else ".,", False

    def get_stored_separators(self, column_separator: str) -> tuple[str, str]:
        """Return the decimal separator and the delimiter that a model stores for a column.

        `column_separator` is the separator detected in the column, or "". The default, a decimal point, is ("", "").
        """
        separator = column_separator or self.decimal_separator or "."
        return (
            ("", "")
            if separator == "." and self.delimiter != ";" and not column_separator
            else (separator, self.delimiter or ",")
        )

    def compile_number_pattern(self) -> re.Pattern[str]:
        """Compile a pattern for a number with `parser_separator` and without a unit or thousands separators."""
        separator_regex = re.escape(self.parser_separator) + "?" if self.parser_separator else ""
        return re.compile(rf"\s*[+-]?\d*{separator_regex}\d*(?:[eE][+-]?\d+)?\s*")
