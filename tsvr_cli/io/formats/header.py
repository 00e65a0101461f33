"""Detect the header row and the first data row in a sample of a table's first rows.

In this module, a *value* is a cell that parses as a number, date or time, and a *text* cell is any other cell that is
not missing. The *body* is the second half of the sample, which is assumed to contain only data.
"""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, pairwise

from tsvr_cli.data.dataset import Schema
from tsvr_cli.errors import TsvrError
from tsvr_cli.io.formats.preamble import find_metadata_rows, is_unit_row, merge_header_rows, score_header_cells
from tsvr_cli.io.formats.records import TextRow, split_aligned_header
from tsvr_cli.io.options import ReadOptions
from tsvr_cli.io.parsing.table import RawTable, RowBlock
from tsvr_cli.io.parsing.tokens import (
    FLOAT_LITERAL_PATTERN,
    NUMERIC_MISSING_TOKENS,
    DecimalFormat,
    is_typed_value,
    make_lookup_key,
    make_name_key,
    parse_boolean,
)
from tsvr_cli.text import format_count

SAMPLE_COLUMN_COUNT = 24  # at each end of a row
YEAR_PATTERN = re.compile(r"(?:1[789]|20)\d\d")
MIN_YEAR_COUNT = 5  # five data values are in increasing order by chance in 1 of 120 rows


@dataclass(frozen=True)
class Header:
    """The column names of a table and the position at which its data starts."""

    names: list[str]  # all "" if the file has no header row
    first_data_line: int  # a line number, starting at 1
    sample_rows: list[TextRow]  # the first data rows
    skipped_row_count: int = 0  # rows of titles, comments and units

    @property
    def has_names(self) -> bool:
        return any(self.names)

    def make_table(
        self,
        read_blocks: Callable[[Sequence[int], Collection[int]], Iterator[RowBlock]],
        format_name: str,
        decimal_format: DecimalFormat,
        row_noun: str,
    ) -> RawTable:
        """Return a table with these column names, rows from `read_blocks`, and numbers in `decimal_format`.

        Messages name the file format with `format_name`, and a row with `row_noun`: "line" or "row".
        """
        used_column_count = max(
            (number for row in self.sample_rows for number in _find_last_nonblank_column(row)), default=len(self.names)
        )
        notes = (
            [f"Skipped {format_count(self.skipped_row_count, row_noun)} of titles, comments or units."]
            if self.skipped_row_count
            else []
        )
        return RawTable(
            self.names,
            read_blocks,
            format_name,
            self.has_names,
            row_noun,
            decimal_format,
            trailing_blank_column_count=max(len(self.names) - used_column_count, 0),
            notes=notes,
        )


def _find_last_nonblank_column(row: TextRow) -> Iterator[int]:
    """Yield the 1-based column number of the last non-blank cell of `row`, or nothing if all cells are blank."""
    return islice((number for number in range(len(row.cells), 0, -1) if row.cells[number - 1].strip()), 1)


def find_header(
    records: list[TextRow], options: ReadOptions, schema: Schema | None, space_separated_lines: Sequence[str] = ()
) -> Header:
    """Detect the header among `records`, the first rows of a table, unless `options` specifies it.

    `schema` is the model's schema for prediction, and None for training. `space_separated_lines` are the source lines
    of `records` if the delimiter is a space, and empty otherwise.
    """
    return _HeaderDetector(records, options, schema, space_separated_lines).detect_header()


def sample_columns(cells: Sequence) -> Sequence:
    """Return the first and the last SAMPLE_COLUMN_COUNT items of `cells`, or all items if there are no others."""
    if len(cells) <= 2 * SAMPLE_COLUMN_COUNT:
        return cells
    return [*cells[:SAMPLE_COLUMN_COUNT], *cells[-SAMPLE_COLUMN_COUNT:]]


def select_body_rows(records: list[TextRow]) -> list[TextRow]:
    """Return the second half of the non-blank `records`. Comments are excluded unless all rows are comments."""
    rows = [record for record in records if not record.is_blank]
    rows = [row for row in rows if not row.is_comment] or rows
    return rows[len(rows) // 2 :]


def infer_column_count(records: list[TextRow]) -> int:
    """Return the most common length of the body rows of `records`, or the header length if the body rows are short."""
    body_rows = select_body_rows(records)
    if not body_rows:
        return 0
    modal_length = Counter(len(row.cells) for row in body_rows).most_common(1)[0][0]
    rows = [row for row in records if not row.is_blank and not row.is_comment]
    header_row = next((row for row in rows if len(row.cells) > modal_length and row.cells[-1].strip()), None)
    if not header_row or _has_value(header_row):
        return modal_length
    rows_below = [row for row in rows if row.line_number > header_row.line_number]
    complete_count = sum(
        len(row.cells) == len(header_row.cells) and is_typed_value(row.cells[-1].strip()) for row in rows_below
    )
    has_shorter_header = _has_value(body_rows[-1]) and any(
        len(row.cells) == modal_length and not _has_value(row) for row in rows_below
    )
    return len(header_row.cells) if complete_count >= 2 and not has_shorter_header else modal_length


def _has_value(row: TextRow) -> bool:
    return any(is_typed_value(cell.strip()) for cell in sample_columns(row.cells))


def _is_consecutive(labels: Sequence[str]) -> bool:
    """Return whether `labels` are integers that increase by 1."""
    return all(map(str.isdecimal, labels)) and all(
        int(current[:18]) == int(previous[:18]) + 1 for previous, current in pairwise(labels)
    )


def _is_year_row(cells: Sequence[str]) -> bool:
    """Return whether the numbers among `cells` are at least MIN_YEAR_COUNT increasing years, with any spacing."""
    numbers = [cell.strip() for cell in sample_columns(cells) if FLOAT_LITERAL_PATTERN.fullmatch(cell.strip())]
    is_increasing = all(previous < current for previous, current in pairwise(numbers))
    return len(numbers) >= MIN_YEAR_COUNT and is_increasing and all(map(YEAR_PATTERN.fullmatch, numbers))


class _HeaderDetector:
    """Heuristics that classify the first rows of a table as titles, metadata, header, units or data.

    A header is a row with text in the value columns, which are the columns whose body cells are mostly values.
    """

    def __init__(
        self, records: list[TextRow], options: ReadOptions, schema: Schema | None, space_separated_lines: Sequence[str]
    ) -> None:
        self.records, self.options, self.schema = records, options, schema
        self.space_separated_lines = space_separated_lines
        self.missing_tokens = NUMERIC_MISSING_TOKENS | set(map(make_lookup_key, options.na))
        self.rows = [record for record in records if not record.is_blank]
        body_rows = select_body_rows(records)
        self.column_count = infer_column_count(records)
        self.body_rows = list(filter(self._is_complete, body_rows)) or list(filter(self._is_complete, self.rows))[1:]
        self.nonblank_indices = [
            index
            for index in sample_columns(range(self.column_count))
            if any(row.cells[index].strip() for row in self.body_rows)
        ]
        self.value_indices = [
            index
            for index in self.nonblank_indices
            if self._has_value_majority([row.cells[index] for row in self.body_rows[:9]])
        ]
        self.metadata_rows: list[TextRow] = []
        if self.value_indices and not options.header_row and options.header is not False:
            self.metadata_rows = find_metadata_rows(self.rows, self.body_rows, self._is_data, self._is_complete_header)
            self.rows = [row for row in self.rows if row not in self.metadata_rows]
        data_index = next((index for index, row in enumerate(self.rows) if self._is_data(row)), len(self.rows))
        self.rows[:data_index] = map(self._normalize_leading_row, self.rows[:data_index])

    def _normalize_leading_row(self, row: TextRow) -> TextRow:
        """Remove the "# " prefix from a `row` above the data, and assign aligned tokens to the columns they overlap."""
        first_cell, *other_cells = row.cells
        if self.space_separated_lines and first_cell == "#" and other_cells:
            is_row_number_label = len(row.cells) == self.column_count and _is_consecutive(
                [body_row.cells[0] for body_row in self.body_rows]
            )
            row = row if is_row_number_label else TextRow(row.line_number, other_cells, is_prefix_stripped=True)
        elif re.match("# (?!of )", first_cell) and other_cells:
            row = TextRow(row.line_number, [first_cell[2:], *other_cells], is_prefix_stripped=True)
        value_count, text_count = self._count_cell_types(row.cells[:SAMPLE_COLUMN_COUNT])
        # Splitting at spaces misassigns names that contain spaces, so aligned names are assigned by character offset.
        line = (
            self.space_separated_lines[row.line_number - 1].strip("# \r\n")
            if self.space_separated_lines and text_count > value_count
            else ""
        )
        if line and (not self._is_complete(row) or "  " in line):
            if cells := split_aligned_header(row, self.body_rows, self.space_separated_lines):
                return TextRow(row.line_number, cells, row.is_comment)
            if row.is_comment and "  " in line and re.search(r"\S \S", line):
                return TextRow(row.line_number, [line], is_prefix_stripped=True)
        return row

    def _find_header_row(self) -> TextRow | None:
        """Return the header row that the options specify or that is detected, or None if there is no header."""
        if line_number := self.options.header_row:
            if not self.rows or self.rows[0].line_number != line_number:
                raise TsvrError(f"--header-row {line_number} is blank or beyond the end of the file.")
            return self.rows[0]
        header_row = None if self.options.header is False else self._match_schema_header() or self._infer_header_row()
        if not header_row and self.options.header:
            return next((row for row in self.rows if not self._is_title(row)), None)
        return header_row

    def detect_header(self) -> Header:
        header_row = self._find_header_row()
        rows_below = [row for row in self.rows if not header_row or row.line_number > header_row.line_number]
        should_skip = self._is_subheader if header_row else self._is_title
        data_index = next((index for index, row in enumerate(rows_below) if not should_skip(row)), len(rows_below))
        data_rows = rows_below[data_index:]
        last_leading_row = max(filter(None, [header_row, *rows_below[:data_index], *self.metadata_rows]), default=None)
        data_line_numbers = [
            record.line_number
            for record in self.records
            if not last_leading_row or record.line_number > last_leading_row.line_number
        ]
        first_data_line = data_line_numbers[0] if data_line_numbers else self._get_next_line_number(last_leading_row)
        names = self._resolve_column_names(header_row, data_rows) if header_row else [""] * self.column_count
        skipped_row_count = len(self.metadata_rows) + len(self.rows) - len(data_rows) - bool(header_row)
        return Header(names, first_data_line, data_rows, skipped_row_count)

    def _get_next_line_number(self, row: TextRow | None) -> int:
        """Return the number of the line after `row`, whose cells can contain newlines, or 1 if `row` is None."""
        return row.line_number + 1 + sum(cell.count("\n") for cell in row.cells) if row else 1

    def _count_cell_types(self, cells: Sequence[str]) -> tuple[int, int]:
        """Return the number of values and the number of text cells among `cells`."""
        tokens = [cell.strip() for cell in cells if make_lookup_key(cell) not in self.missing_tokens]
        value_count = sum(map(is_typed_value, tokens))
        return value_count, len(tokens) - value_count

    def _has_value_majority(self, cells: Sequence[str]) -> bool:
        value_count, text_count = self._count_cell_types(cells)
        return value_count > text_count

    def _count_value_column_types(self, row: TextRow) -> tuple[int, int]:
        """Count the values and text cells of `row` in the value columns, or in all sampled columns if incomplete."""
        if len(row.cells) != self.column_count:
            return self._count_cell_types(sample_columns(row.cells))
        return self._count_cell_types([row.cells[index] for index in self.value_indices])

    def _is_dense(self, row: TextRow) -> bool:
        """Return whether `row` has more than half as many non-blank cells as the body has non-blank columns."""
        nonblank_count = sum(bool(cell.strip()) for cell in sample_columns(row.cells))
        has_unnamed_index = (
            len(row.cells) == self.column_count and not row.cells[0].strip() and 0 in self.nonblank_indices
        )
        return 2 * (nonblank_count + has_unnamed_index) > len(self.nonblank_indices)

    def _is_data(self, row: TextRow) -> bool:
        value_count, text_count = self._count_value_column_types(row)
        is_annotation = row.cells[0].rstrip().endswith(":") or row.cells[0].startswith("# ") or row.is_prefix_stripped
        return (
            len(row.cells) == self.column_count
            and value_count > text_count
            and self._is_dense(row)
            and not is_annotation
        )

    def _is_title(self, row: TextRow) -> bool:
        """Return whether `row`, at the top of a table without a header, is a title or a comment rather than data."""
        value_count, text_count = self._count_value_column_types(row)
        if len(row.cells) != self.column_count:
            return (
                row.is_comment or row.cells[0].endswith(":") or (text_count > value_count and not self._is_dense(row))
            )
        return (
            row.is_prefix_stripped
            or row.cells[0].startswith("# ")
            or (text_count > 0 == value_count and not self._is_dense(row))
        )

    def _is_subheader(self, row: TextRow) -> bool:
        """Return whether `row`, directly below the header, contains units, a comment or a horizontal rule."""
        value_count, text_count = self._count_value_column_types(row)
        if len(row.cells) != self.column_count or row.is_prefix_stripped:
            return row.is_comment or (
                len(row.cells) < self.column_count and value_count == 0 and is_unit_row(row.cells)
            )
        is_horizontal_rule = re.fullmatch(r"[-=:]{3,}", "".join(row.cells).replace(" ", "")) is not None
        has_single_token = (
            text_count == 1
            and self._count_cell_types(sample_columns(row.cells)) == (0, 1)
            and len(self.nonblank_indices) > 1
        )
        return is_horizontal_rule or (
            value_count == 0 and (text_count > 1 or has_single_token) and row not in self.body_rows
        )

    def _match_schema_header(self) -> TextRow | None:
        """Return the leading row with the most column names of the schema, if it has more than half of them."""
        if not self.schema or not self.rows:
            return None
        names = {make_name_key(column.name) for column in self.schema.columns}
        candidates = self.rows[: self._find_first_data_index() + 1]
        match_counts = [len(names.intersection(map(make_name_key, row.cells))) for row in candidates]
        return candidates[match_counts.index(max(match_counts))] if 2 * max(match_counts) > len(names) else None

    def _find_first_data_index(self) -> int:
        """Return the index in `rows` of the first data row, or the length of `rows` if there is no data row."""
        data_index = next((index for index, row in enumerate(self.rows) if self._is_data(row)), len(self.rows))
        # Export metadata can resemble data, but a blank line separates it from the header.
        for index, (previous_row, row) in enumerate(pairwise(self.rows[:16]), 1):
            is_separated = (
                index > data_index
                and row.line_number > previous_row.line_number + 1
                and not all(map(self._is_data, self.rows[:index]))
            )
            if is_separated and self._is_header(row) and not self._count_value_column_types(row)[0]:
                return index + 1
        return data_index

    def _is_header(self, row: TextRow) -> bool:
        value_count, text_count = self._count_value_column_types(row)
        return text_count > value_count and self._is_dense(row)

    def _is_complete_header(self, row: TextRow) -> bool:
        """Return whether `row` names every column, except possibly the first, and has no value in a value column."""
        if len(row.cells) <= self.nonblank_indices[-1] or not all(
            row.cells[index].strip() for index in self.nonblank_indices if index
        ):
            return False
        value_count, text_count = self._count_cell_types([row.cells[index] for index in self.value_indices])
        return text_count > 0 == value_count and not any(map(str.strip, row.cells[self.column_count :]))

    def _infer_header_row(self) -> TextRow | None:
        """Return the leading row with the highest header score, or None if no row is a candidate."""
        if not self.value_indices:
            if self.schema and all(column.kind in ("category", "boolean") for column in self.schema.columns):
                return None
            complete_rows = [row for row in self.rows if self._is_complete(row) and self._is_dense(row)]
            return complete_rows[0] if complete_rows and not self._has_feature_token(complete_rows[0]) else None
        data_index = self._find_first_data_index()
        text_candidates = [
            row
            for row in self.rows[:data_index]
            if self._is_header(row) and (not row.is_comment or self._is_complete(row))
        ]
        if self.schema:  # a comment that does not match the feature names is not a header
            text_candidates = [row for row in text_candidates if not row.is_comment]
        numeric_candidates = [
            row for row in self.rows[: data_index + 1] if not self.schema and self._is_numeric_header(row)
        ]
        return max(text_candidates + numeric_candidates, key=self._score_header_row, default=None)

    def _has_feature_token(self, row: TextRow) -> bool:
        """Return whether a `row` without values is nevertheless data for the schema.

        The row must contain a missing value, a Boolean, a known category or a number with a unit, such as "5 kg".
        """
        if not self.schema:
            return False
        known_tokens = self.missing_tokens | {
            make_lookup_key(category) for column in self.schema.columns for category in column.categories
        }
        cells = [cell.strip() for cell in row.cells if cell.strip()]
        return any(
            cell[0].isdigit() or make_lookup_key(cell) in known_tokens or parse_boolean(cell) is not None
            for cell in cells
        )

    def _is_complete(self, row: TextRow) -> bool:
        """Return whether `row` has exactly `column_count` cells."""
        return len(row.cells) == self.column_count

    def _score_header_row(self, row: TextRow) -> tuple[int, ...]:
        """Return a sort key for `row`, highest for the header. Ties favor the row below titles and above units."""
        is_uncommented = not row.is_prefix_stripped and not row.cells[0].startswith("# ")
        tie_breaker = -row.line_number if is_unit_row(row.cells) else row.line_number
        return (
            is_uncommented,
            self._is_complete(row),
            *score_header_cells(row.cells),
            -self._count_value_column_types(row)[0],
            tie_breaker,
        )

    def _is_numeric_header(self, row: TextRow) -> bool:
        """Return whether the numbers in `row` are column names, such as pandas' 0, 1, 2, years or wavelengths."""
        if (
            self._is_complete(row)
            and _is_year_row(row.cells)
            and not any(_is_year_row(body_row.cells) for body_row in self.body_rows[-3:])
        ):
            return True
        progression = self._find_arithmetic_progression(row)
        if (
            not self._is_complete(row)
            or not progression
            or any(self._find_arithmetic_progression(body_row) == progression for body_row in self.body_rows[-3:])
        ):
            return False
        start, step, term_count = progression
        if self._count_value_column_types(row)[1] or not row.cells[0].strip():
            return term_count >= 3 or (start, step) == (0, 1)
        has_decimals = any("." in cell for body_row in self.body_rows for cell in body_row.cells)
        is_index_or_year_range = step == 1 and (
            (start == 0 and term_count + has_decimals >= 4) or (1900 <= start < 2100 and term_count >= 3)
        )
        return is_index_or_year_range or term_count >= 12

    def _find_arithmetic_progression(self, row: TextRow) -> tuple[float, float, int] | None:
        """Return the start, step and count of the numbers in `row` if they have a constant nonzero step."""
        numbers = [float(cell) for cell in row.cells if FLOAT_LITERAL_PATTERN.fullmatch(cell.strip())]
        steps = {round(current - previous, 6) for previous, current in pairwise(numbers)}
        return (numbers[0], steps.pop(), len(numbers)) if len(steps) == 1 and 0 not in steps else None

    def _merge_adjacent_rows(self, header_row: TextRow, data_rows: list[TextRow]) -> list[str]:
        """Return the names in `header_row`, merged with the text rows adjacent to it that precede `data_rows`."""
        rows_by_line = {row.line_number: row for row in self.rows if self._is_complete(row) and not row.is_comment} | {
            header_row.line_number: header_row
        }
        first_line = last_line = header_row.line_number
        while first_line - 1 in rows_by_line and not self._is_data(rows_by_line[first_line - 1]):
            first_line -= 1
        while last_line + 1 in rows_by_line and data_rows and last_line + 1 < data_rows[0].line_number:
            last_line += 1
        return merge_header_rows(
            [rows_by_line[line_number].cells for line_number in range(first_line, last_line + 1)],
            primary_index=header_row.line_number - first_line,
        )

    def _resolve_column_names(self, header_row: TextRow, data_rows: list[TextRow]) -> list[str]:
        """Return the column names. Raise TsvrError if the lengths of `header_row` and `data_rows` are incompatible."""
        names = self._merge_adjacent_rows(header_row, data_rows) if self._is_complete(header_row) else header_row.cells
        unnamed_count = self.column_count - len(names)
        if unnamed_count < 0 and data_rows and self.space_separated_lines:
            raise TsvrError(
                f"the header in line {header_row.line_number} has {len(names):,} space-separated names, but the data "
                f"has {self.column_count:,} columns. Quote names that contain spaces."
            )
        if unnamed_count <= 0 or not data_rows:
            return names
        if not any(cell.strip() for row in self.body_rows for cell in row.cells[len(names) :]):
            return names + [""] * unnamed_count
        labels = [row.cells[0].strip() for row in data_rows]
        is_row_index = labels[0] in ("0", "1") and _is_consecutive(labels)
        if (
            unnamed_count == 1
            and len(set(labels)) == len(labels) > 1
            and (is_row_index or not any(map(is_typed_value, labels)))
        ):
            return ["", *names]  # R's write.table writes no header cell for the column of row names
        raise TsvrError(
            f"the header in line {header_row.line_number} has {format_count(len(names), 'column')}, but the data rows "
            f"have {self.column_count:,}. Correct the header, or set --delimiter."
        )
