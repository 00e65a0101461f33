"""Convert raw columns to numbers, with the same rules for training and prediction.

Invalid values in numeric, date and time columns are accumulated and reported in a single error or note.
"""

import re
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial
from typing import NoReturn

import numpy as np

from tsvr_cli.arrays import Array, IndexArray, Matrix
from tsvr_cli.data.dataset import Column, Dataset, extract_dense_columns
from tsvr_cli.data.time_zone import TimeZone, add_offsets, infer_time_zone
from tsvr_cli.errors import TsvrError
from tsvr_cli.io.columns.categories import CategoryEncoder
from tsvr_cli.io.options import ReadOptions, parse_missing_tokens
from tsvr_cli.io.parsing.dates import detect_date_order, expand_compact_date, parse_time, parse_timestamp
from tsvr_cli.io.parsing.raw_column import RawColumn, TokenColumn
from tsvr_cli.io.parsing.table import RawTable
from tsvr_cli.io.parsing.tokens import (
    MISSING_TOKENS,
    NUMERIC_MISSING_TOKENS,
    detect_by_majority_vote,
    detect_decimal_separator,
    make_lookup_key,
    normalize_text,
    parse_boolean,
    parse_digits,
    parse_number_token,
    quote_text,
    uses_magnitude_suffixes,
)
from tsvr_cli.linalg.sparse import get_entry_row_indices
from tsvr_cli.text import format_count, format_list

KIND_DESCRIPTIONS = {"number": "a number", "boolean": "true or false", "date": "a date", "time": "a time"}
MAX_EXAMPLE_COUNT = 5
DOTTED_DATE_PATTERN = re.compile(r"\d\d?\. ?\d")

type TokenParser = Callable[[str], float | None]


class InvalidValueTracker:
    """Counts the values that cannot be parsed as their column's type, and stores examples for the error message."""

    def __init__(self, table: RawTable, should_treat_as_missing: bool) -> None:
        self.table, self.should_treat_as_missing = table, should_treat_as_missing
        self.counts: Counter[str] = Counter()  # by column name
        # (rank within the column, message); sorting by rank lists the first example of every column first.
        self.examples: list[tuple[int, str]] = []
        self.has_invalid_first_line = False

    def record_values(self, column: Column, line_numbers: IndexArray, example_tokens: Sequence[str]) -> None:
        """Record invalid values of `column` at `line_numbers`. `example_tokens` are the first few of the values."""
        if not self.counts[column.name]:
            for rank, (line_number, token) in enumerate(zip(line_numbers, example_tokens, strict=False)):
                location = self.table.format_location(line_number, column.name)
                self.examples.append((rank, f"{location}: {quote_text(token)} is not {KIND_DESCRIPTIONS[column.kind]}"))
        self.counts[column.name] += len(line_numbers)
        self.has_invalid_first_line |= 1 in line_numbers[:1]

    def raise_if_invalid(self, feature_names: Collection[str] = ()) -> None:
        """Raise TsvrError if invalid values were recorded, unless they are treated as missing.

        The message suggests --categorical and --drop for the affected columns that are in `feature_names`.
        """
        if self.should_treat_as_missing or not self.counts.total():
            return
        message = "; ".join(
            text for _, text in sorted(self.examples, key=lambda example: example[0])[:MAX_EXAMPLE_COUNT]
        )
        if self.counts.total() > 1:
            message += f". In total, there are {self._format_counts()}"
        pronoun = "it" if self.counts.total() == 1 else "them"
        message += f". Correct {pronoun}, or pass --strays gap to treat {pronoun} as missing"
        if affected_features := [name for name in +self.counts if name in feature_names]:
            message += f". Alternatively, pass {format_list(affected_features)} to --categorical or --drop"
        if self.has_invalid_first_line and not self.table.has_header:
            message += ". If the first line is a header, pass --header"
        raise TsvrError(message + ".")

    def format_notes(self) -> list[str]:
        return [f"Treated as missing: {self._format_counts()}."] if self.counts.total() else []

    def _format_counts(self) -> str:
        column_list = format_list([f"{name} ({count:,})" for name, count in (+self.counts).items()])
        return f"{format_count(self.counts.total(), 'invalid value')} in {column_list}"


class ColumnConverter:
    """Converts the columns of one table. A decimal mark or date order detected in one block applies to later blocks."""

    def __init__(self, table: RawTable, options: ReadOptions, is_training: bool) -> None:
        self.table, self.options, self.is_training = table, options, is_training
        self.user_missing_tokens = frozenset(
            make_lookup_key(token) for item in options.na for token in parse_missing_tokens(item)
        )
        self.missing_tokens = NUMERIC_MISSING_TOKENS | self.user_missing_tokens
        self.category_missing_tokens = MISSING_TOKENS | self.user_missing_tokens
        self.missing_value_codes = [
            number for token in self.user_missing_tokens if (number := parse_digits(token, ".")) is not None
        ]
        self.invalid_values = InvalidValueTracker(table, should_treat_as_missing=options.strays == "gap")
        self._detected_formats: dict[str, str] = {}  # decimal mark or date order, by column name
        # Keyed by the id of the category tuple, which is slow to hash. The value holds a reference to that tuple.
        self._category_encoders: dict[int, tuple[object, CategoryEncoder]] = {}
        self._time_zones: dict[str, TimeZone | None] = {}  # by name of training column
        self._instants: dict[str, Array] = {}  # by name of training column with UTC offsets

    def convert_column(self, raw_column: RawColumn, column: Column, line_numbers: IndexArray) -> Array:
        """Return the values of `raw_column` as the type of `column`, with NaN for missing and invalid values.

        A categorical column yields category indices, with -1 for an unknown category. `line_numbers` identifies the
        rows in error messages.
        """
        if column.kind == "category":
            if id(column.categories) not in self._category_encoders:
                self._category_encoders[id(column.categories)] = (
                    column.categories,
                    CategoryEncoder(column.categories, self.category_missing_tokens),
                )
            return self._category_encoders[id(column.categories)][1].encode_text(raw_column.to_token_column())
        if column.kind == "date":
            values = self._convert_dates(raw_column, column, line_numbers)
        elif raw_column.values is None or raw_column.kind != column.kind:
            values = self._parse_tokens(raw_column.to_token_column(), column, line_numbers)
        elif raw_column.text is None:
            values = raw_column.values.astype(np.float64, copy=False)
        else:
            if (
                column.kind == "number"
                and self.table.decimal_format.delimiter
                and (np.nan_to_num(raw_column.values) % 1).any()
            ):
                # The tokens must use the same decimal mark as the values that are already parsed.
                self._detected_formats[column.name] = self.table.decimal_format.parser_separator
            values = np.where(
                np.isnan(raw_column.values),
                self._parse_tokens(raw_column.text, column, line_numbers),
                raw_column.values,
            )
        if self.missing_value_codes and column.kind == "number":
            dtype = np.float64 if raw_column.values is None else raw_column.values.dtype
            values = np.where(np.isin(values, np.array(self.missing_value_codes, dtype)), np.nan, values)
        if np.isinf(values).any():
            if "inf" not in self.category_missing_tokens:
                row_index = int(np.isinf(values).argmax())
                self.raise_cell_error(
                    column,
                    line_numbers[row_index],
                    str(values[row_index]),
                    "is infinite. Correct it, or pass --na inf to treat it as missing.",
                )
            values = np.where(np.isinf(values), np.nan, values)
        return values

    def attach_notation(self, column: Column) -> Column:
        """Return `column` with the decimal mark, date order and time zone detected during its conversion."""
        detected_format = self._detected_formats.get(column.name, "")
        if column.kind == "date":
            time_zone = self._time_zones.get(column.name)
            return replace(column, format=replace(column.format, date_order=detected_format, time_zone=time_zone))
        decimal_mark, delimiter = self.table.decimal_format.get_stored_separators(detected_format)
        if column.kind != "number" or not decimal_mark:
            return column
        return replace(column, format=replace(column.format, decimal_separator=decimal_mark, delimiter=delimiter))

    def to_instants(self, column: Column, values: Array) -> tuple[Column, Array]:
        """Return the training `column` and its `values`, as instants if they are dates with UTC offsets."""
        return (column.with_utc(True), self._instants[column.name]) if column.format.time_zone else (column, values)

    def raise_cell_error(self, column: Column, line_number: int, token: str, message: str) -> NoReturn:
        """Raise TsvrError with the cell location (`line_number` and `column`), its `token`, and then `message`."""
        raise TsvrError(f"{self.table.format_location(line_number, column.name)}: {quote_text(token)} {message}")

    def _convert_dates(self, raw_column: RawColumn, column: Column, line_numbers: IndexArray) -> Array:
        """Return the dates of `raw_column` as local times, or as instants if `column.format.is_utc`.

        A date without an offset is a local time. `line_numbers` identifies the rows in error messages.
        """
        days, offsets = self._parse_dates(raw_column, column, line_numbers)
        if self.is_training:
            self._time_zones[column.name] = infer_time_zone(days, offsets, raw_column.zone_name)
        zone = self._time_zones[column.name] if self.is_training else column.format.time_zone
        if zone is None:
            return days if column.format.is_utc else add_offsets(days, offsets)
        if self.is_training or column.format.is_utc:
            instants, is_naive = days.copy(), np.isnan(offsets)
            instants[is_naive] = add_offsets(days[is_naive], -zone.get_offsets(days[is_naive], is_local=True))
            if not self.is_training:
                return instants
            self._instants[column.name] = instants
            return add_offsets(days, offsets)
        local_offsets = zone.resolve_offsets(days, offsets)
        note = f"Converted the dates in {quote_text(column.name)} to the time zone of the training data ({zone})."
        if note not in self.table.notes and not np.array_equal(local_offsets, offsets, equal_nan=True):
            self.table.notes.append(note)
        return add_offsets(days, local_offsets)

    def _parse_dates(self, raw_column: RawColumn, column: Column, line_numbers: IndexArray) -> tuple[Array, Array]:
        """Return the instant in days and the UTC offset in seconds of each cell of `raw_column`.

        Text is parsed in the format of `column`, and invalid cells are recorded with their `line_numbers`. A naive date
        has the offset NaN.
        """
        is_typed = raw_column.values is not None and raw_column.kind == "date"
        days = raw_column.values if is_typed and raw_column.values is not None else np.full(len(raw_column), np.nan)
        offsets = np.full(len(raw_column), np.nan) if raw_column.utc_offsets is None else raw_column.utc_offsets
        if (text := raw_column.text if is_typed else raw_column.to_token_column()) is None:
            return days, offsets
        token_offsets = np.full(len(text.tokens), np.nan)
        parsed_days, is_text = self._parse_tokens(text, column, line_numbers, token_offsets), np.isnan(days)
        return np.where(is_text, parsed_days, days), np.where(is_text, token_offsets[text.codes], offsets)

    def _parse_tokens(
        self, text: TokenColumn, column: Column, line_numbers: IndexArray, token_offsets: Array | None = None
    ) -> Array:
        """Parse each distinct token of `text` once, record the invalid ones, and return the value of each row.

        For a date column, also write the UTC offset of each distinct token to `token_offsets`. `line_numbers`
        identifies the rows in error messages.
        """
        tokens = [
            expand_compact_date(token.strip()) if column.kind == "date" else token.strip() for token in text.tokens
        ]

        def reject_tokens(codes: Sequence[int], describe_error: Callable[[str], str]) -> None:
            if codes and len(row_indices := np.flatnonzero(np.isin(text.codes, codes))):
                token = tokens[text.codes[row_indices[0]]]
                self.raise_cell_error(column, line_numbers[row_indices[0]], token, describe_error(token))

        offsets: dict[str, float] = {}
        primary_parser, *alternative_parsers = self._make_parsers(tokens, column, offsets)
        values = np.array([primary_parser(token) for token in tokens], np.float64)
        for code in np.flatnonzero(np.isnan(values)):
            tokens[code] = normalize_text(tokens[code])
            values[code] = _parse_leniently(primary_parser, tokens[code])
        if self.options.na:
            values[[make_lookup_key(token) in self.missing_tokens for token in tokens]] = np.nan
        invalid_codes = [
            code
            for code in np.flatnonzero(np.isnan(values)).tolist()
            if make_lookup_key(tokens[code]) not in self.missing_tokens
        ]
        # In prediction, an unknown token in a Boolean column, such as "maybe", is imputed like a missing value.
        if invalid_codes and (self.is_training or column.kind != "boolean"):
            reject_tokens(
                [code for code in invalid_codes if _describe_format_mismatch(column, tokens[code])],
                partial(_describe_format_mismatch, column),
            )
            row_indices = np.flatnonzero(np.isin(text.codes, invalid_codes))
            self.invalid_values.record_values(
                column, line_numbers[row_indices], [tokens[code] for code in text.codes[row_indices[:3]]]
            )
        for parser in alternative_parsers:
            reject_tokens(
                [code for code, token in enumerate(tokens) if values[code] == values[code] != parser(token)],
                partial(_describe_ambiguity, column),
            )
        if offsets and token_offsets is not None:
            token_offsets[:] = [offsets.get(token) or offsets.get(_strip_markers(token), np.nan) for token in tokens]
        return values[text.codes]

    def _make_parsers(self, tokens: list[str], column: Column, offsets: dict[str, float]) -> list[TokenParser]:
        """Return one parser for the `tokens` of `column`, or two whose results must agree if the format is ambiguous.

        Date parsers record the UTC offset of each token in `offsets`.
        """
        if column.kind == "date":
            return [
                partial(_parse_instant, date_order, offsets) for date_order in self._infer_date_orders(tokens, column)
            ]
        if column.kind == "time":
            return [parse_time]
        if column.kind == "boolean" or {token.lower() for token in tokens} <= {"true", "false", ""}:
            return [parse_boolean]
        notation = column.format
        decimal_marks, is_detected = self.table.decimal_format.find_candidate_separators(
            tokens, self._detected_formats.get(column.name, ""), notation
        )
        if is_detected:
            self._detected_formats[column.name] = decimal_marks
        has_magnitude_suffixes = notation.has_magnitude_suffixes or (
            not self.is_training and not notation.unit.isalpha() and uses_magnitude_suffixes(tokens[:2000])
        )
        return [
            partial(
                parse_number_token,
                decimal_separator=decimal_mark,
                unit=notation.unit,
                has_magnitude_suffixes=has_magnitude_suffixes,
            )
            for decimal_mark in decimal_marks
        ]

    def _infer_date_orders(self, tokens: list[str], column: Column) -> Sequence[str]:
        """Return the date order of the `tokens` of `column`, "dmy" or "mdy", or both if the order is ambiguous.

        The order of the training file takes precedence over detection, so that the value of 1/2/2024 does not depend on
        the other rows.
        """
        ambiguous_tokens = [token for token in tokens if token and not token[:4].isdigit()]
        date_order = self.options.date_order or column.format.date_order or self._detected_formats.get(column.name)
        date_order = (
            date_order
            or detect_by_majority_vote(detect_date_order, ambiguous_tokens)
            or ("dmy" if any(map(DOTTED_DATE_PATTERN.match, ambiguous_tokens)) else "")
        )
        if date_order and ambiguous_tokens:
            self._detected_formats[column.name] = date_order
        return [date_order or "dmy"] if date_order or not ambiguous_tokens else ["dmy", "mdy"]


def _parse_instant(date_order: str, offsets: dict[str, float], token: str) -> float | None:
    """Return the instant of `token`, parsed with `date_order`, and record its UTC offset, if any, in `offsets`."""
    if (timestamp := parse_timestamp(token, date_order)) is None:
        return None
    instant, offset = timestamp
    if offset == offset:
        offsets[token] = offset
    return instant


def _strip_markers(token: str) -> str:
    """Remove a spreadsheet's leading apostrophe and trailing footnote markers from `token`."""
    return token.removeprefix("'").rstrip("*#†‡")


def _parse_leniently(parser: TokenParser, token: str) -> float:
    """Parse `token`, accepting infinity, a leading apostrophe and footnote markers. Return NaN on failure.

    These forms are rare, so they are tried only after `parser` has failed on the unmodified token.
    """
    if re.fullmatch(r"(?i)[+-]?(?:inf|infinity|∞)", token):
        return -np.inf if token.startswith("-") else np.inf
    value = parser(_strip_markers(token))
    return np.nan if value is None else value


def _describe_format_mismatch(column: Column, token: str) -> str:
    """Return an error message if `token` is valid for `column` with another date order or decimal mark, else ""."""
    if column.kind == "date" and (date_order := detect_date_order(token)):
        return (
            "does not match the expected order of day and month. "
            f"If all dates use this order, pass --date-order {date_order}."
        )
    if (
        column.kind == "number"
        and (decimal_mark := detect_decimal_separator(token))
        and parse_number_token(token, decimal_mark) is not None
    ):
        return (
            "does not match the expected decimal separator. "
            f"If all numbers use this format, pass --decimal '{decimal_mark}'."
        )
    return ""


def _describe_ambiguity(column: Column, token: str) -> str:
    """Return the error message for a `token` of `column` that depends on the unknown date order or decimal mark."""
    if column.kind == "date":
        return "is ambiguous: either the day or the month could be first. Pass --date-order dmy or --date-order mdy."
    return (
        "is ambiguous: its separator could be a decimal or a thousands separator. Pass --decimal '.' or --decimal ','."
    )


def select_sparse_features(
    table: RawTable, matrix: Matrix, positions: Sequence[int], line_numbers: IndexArray
) -> tuple[Matrix, IndexArray]:
    """Return the columns of the sparse `matrix` at `positions`, and the number of missing values in each.

    Raise TsvrError if a value is infinite. The message locates the cell by `line_numbers` and the column names of
    `table`.
    """
    features = matrix[:, np.array(positions)]
    if (is_infinite := np.isinf(features.data)).any():
        entry_index = is_infinite.argmax()
        location = table.format_location(
            line_numbers[get_entry_row_indices(features)[entry_index]],
            table.column_names[positions[features.indices[entry_index]]],
        )
        raise TsvrError(f"{location}: the value is infinite. Correct it, or write nan for a missing value.")
    return features, np.bincount(features.indices[np.isnan(features.data)], minlength=len(positions))


def select_dense_columns(dataset: Dataset) -> Dataset:
    """Return the sparse `dataset` with only its mostly non-zero columns, in dense form, for the diagnostics."""
    column_indices, features = extract_dense_columns(dataset.features)
    schema = replace(dataset.schema, columns=tuple(dataset.schema.columns[index] for index in column_indices))
    return replace(dataset, schema=schema, features=features)
