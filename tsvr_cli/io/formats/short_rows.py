"""Handle rows of delimited text with too few cells: pad omitted trailing cells, and reject malformed rows."""

from collections import Counter
from collections.abc import Collection
from functools import cached_property

from tsvr_cli.data.dataset import Schema
from tsvr_cli.errors import TsvrError
from tsvr_cli.io.formats.dialect import Layout
from tsvr_cli.io.formats.records import TextRow, split_aligned_row
from tsvr_cli.io.parsing.tokens import (
    NUMERIC_MISSING_TOKENS,
    is_date,
    is_typed_value,
    make_lookup_key,
    make_name_key,
    parse_unit,
    quote_text,
)
from tsvr_cli.text import format_count

MIN_SHORT_ROW_COUNT = 3
MAX_CHECKED_CELLS = 24  # at the end of a row, where an omitted cell shifts the values


class ShortRowPadder:
    """Pads a short row with missing values if there is evidence that none of its cells has shifted to the left.

    The evidence is the row's alignment, the type of its last cell, or a file that always omits trailing empty cells.
    """

    def __init__(self, layout: Layout, na_tokens: Collection[str], schema: Schema | None) -> None:
        self.layout, self.schema = layout, schema
        self.missing_tokens = NUMERIC_MISSING_TOKENS | set(map(make_lookup_key, na_tokens))
        names = layout.header.names
        # Cells in trailing unnamed columns are optional.
        self.required_cell_count = max((number for number, name in enumerate(names, 1) if name), default=len(names))
        self.padded_count = self.first_padded_line = 0
        self.first_ambiguous_row: TextRow | None = None
        self.min_cell_count = self.required_cell_count
        self.has_complete_row = self.has_trailing_empty_cell = False
        for row in layout.header.sample_rows:
            if len(row.cells) >= self.required_cell_count:
                self.observe_complete_row(row)

    def observe_complete_row(self, row: TextRow) -> None:
        """Record that the file has a complete row, and whether the last required cell of `row` is empty."""
        self.has_complete_row = True
        self.has_trailing_empty_cell |= not row.cells[self.required_cell_count - 1].strip()

    def pad_row(self, row: TextRow, line: str) -> list[str]:
        """Return the padded cells of the short `row`, parsed from `line`. `check_ambiguous_rows` may still raise."""
        cells = self.layout.column_extents and split_aligned_row(line, self.layout.column_extents)
        if not cells:
            cells = row.cells
            if not self._has_expected_types(cells):
                raise make_length_error(row, self.layout)
            if not self._is_unambiguous(cells):
                if self.layout.dialect.delimiter == " ":  # spaces cannot delimit an empty cell in any column
                    raise make_length_error(row, self.layout)
                self.first_ambiguous_row = self.first_ambiguous_row or row
        self.padded_count, self.first_padded_line = self.padded_count + 1, self.first_padded_line or row.line_number
        self.min_cell_count = min(self.min_cell_count, len(row.cells))
        return cells + [""] * (len(self.layout.header.names) - len(cells))

    def check_ambiguous_rows(self) -> None:
        """Raise TsvrError for the first ambiguous row, unless the rows read so far show that padding is correct."""
        if not self.first_ambiguous_row:
            return
        if self.has_complete_row:
            is_padding_valid = self.padded_count >= MIN_SHORT_ROW_COUNT and not self.has_trailing_empty_cell
        else:  # valid only for prediction rows under the training file's header; otherwise the header is too long
            present_names = set(map(make_name_key, self.layout.header.names[: self.min_cell_count]))
            is_padding_valid = self.schema is not None and all(
                make_name_key(column.name) in present_names for column in self.schema.columns
            )
        if not is_padding_valid:
            raise make_length_error(self.first_ambiguous_row, self.layout)

    def get_notes(self) -> list[str]:
        count_text = format_count(self.padded_count, "short row")
        return (
            [f"Padded {count_text} with missing values, first in line {self.first_padded_line}."]
            if self.padded_count
            else []
        )

    @cached_property
    def _column_types(self) -> list[str]:
        """The most common cell type in each column of the sample rows, or "" if all its cells are missing."""
        type_counters = [Counter[str]() for _ in range(self.required_cell_count)]
        for row in self.layout.header.sample_rows:
            for counter, cell in zip(type_counters, row.cells, strict=False):
                counter.update(filter(None, [self._classify_cell(cell)]))
        return [counter.most_common(1)[0][0] if counter else "" for counter in type_counters]

    def _classify_cell(self, cell: str) -> str:
        """Return the type of `cell`: "number", "date", "time", "text", or "" for a missing value."""
        if make_lookup_key(cell) in self.missing_tokens:
            return ""
        if parse_unit(cell := cell.strip()) is not None:
            return "number"
        return "date" if is_date(cell) else "time" if is_typed_value(cell) else "text"

    def _has_expected_types(self, cells: list[str]) -> bool:
        """Return whether each of the last MAX_CHECKED_CELLS `cells` is missing or has the type of its column."""
        if not self.layout.header.sample_rows:  # ARFF declares its column count, so a short row is invalid
            return False
        if len(cells) == 1 and self._classify_cell(cells[0]) == "text":  # a footnote, or a row with another delimiter
            return False
        pairs = list(zip(cells, self._column_types, strict=False))[-MAX_CHECKED_CELLS:]
        return all(not expected or self._classify_cell(cell) in ("", expected) for cell, expected in pairs)

    def _is_unambiguous(self, cells: list[str]) -> bool:
        """Return whether no later column has the type of the last of `cells`, so that this cell cannot have shifted."""
        last_type, later_types = self._classify_cell(cells[-1]), self._column_types[len(cells) :]
        return bool(last_type) and all(later_types) and last_type not in later_types


def make_length_error(row: TextRow, layout: Layout) -> TsvrError:
    """Return the error for a `row` whose cell count differs from the column count of `layout`."""
    return TsvrError(
        f"line {row.line_number} has {format_count(len(row.cells), 'cell')} where {len(layout.header.names):,} are "
        f"expected: {quote_text(layout.dialect.delimiter.join(row.cells))}. Correct or remove it, or set --delimiter."
    )
