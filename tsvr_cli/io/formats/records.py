"""Split delimited text into records with the `csv` module.

This slow path is used for the sample of first lines and for blocks that Arrow cannot parse directly. If the columns are
aligned with spaces, each token of a header or a short row is assigned to the column whose character range it overlaps.
"""

import csv
import io
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

from tsvr_cli.errors import TsvrError
from tsvr_cli.io.formats.source import MAX_LINE_BYTES
from tsvr_cli.io.parsing.raw_column import BLANK_CHARACTERS

COMMENT_PREFIXES = ("#", "%", "//", "```")

type Extent = tuple[int, int]  # the start (inclusive) and end (exclusive) character offsets within a line


class TextRow(NamedTuple):
    """The cells of one record, with the number of the line on which the record starts."""

    line_number: int
    cells: list[str]
    is_prefix_stripped: bool = False  # whether a comment prefix has been removed from `cells`

    @property
    def is_blank(self) -> bool:
        return not any(cell.strip(BLANK_CHARACTERS) for cell in self.cells)

    @property
    def is_comment(self) -> bool:
        return self.is_prefix_stripped or (bool(self.cells) and self.cells[0].startswith(COMMENT_PREFIXES))


@dataclass(frozen=True)
class Dialect:
    """The delimiter, quote and escape characters of delimited text."""

    delimiter: str  # " " matches any sequence of spaces and tabs
    quote: str = '"'
    escape: str | None = None

    def parse_records(self, lines: Iterable[str], first_line_number: int = 1) -> Iterator[TextRow]:
        """Yield the records in `lines`, which start at `first_line_number`.

        A record spans several lines if a quoted cell contains newlines.
        """
        csv.field_size_limit(2 * MAX_LINE_BYTES)
        if self.delimiter == " ":
            lines = (line.replace("\t", " ").strip() + "\n" for line in lines)
        reader = self._make_reader(lines)
        line_number = first_line_number
        for cells in reader:
            yield TextRow(line_number, cells)
            line_number = first_line_number + reader.line_num

    def check_quotes(self, lines: list[str], first_line_number: int) -> None:
        """Raise TsvrError unless the multi-line record in `lines`, at `first_line_number`, is correctly quoted.

        An unmatched quote would otherwise merge the subsequent rows into one cell.
        """
        try:
            list(self._make_reader(lines, is_strict=True))
        except csv.Error:
            raise TsvrError(f"line {first_line_number} has an unclosed quote. Remove or close it.") from None

    def _make_reader(self, lines: Iterable[str], is_strict: bool = False) -> Any:
        return csv.reader(
            lines,
            delimiter=self.delimiter,
            quotechar=self.quote,
            escapechar=self.escape,
            skipinitialspace=True,
            strict=is_strict,
        )


def decode_lines(data: bytes) -> Iterator[str]:
    """Return an iterator over the lines of the UTF-8 `data`, with their original line terminators."""
    return io.TextIOWrapper(io.BytesIO(data), "utf-8", newline="")


def split_aligned_header(row: TextRow, body_rows: Sequence[TextRow], file_lines: Sequence[str]) -> list[str] | None:
    """Split the header `row` into one cell for each aligned column of `body_rows`, by its text in `file_lines`.

    Return None if the columns are not aligned, or if a token does not overlap exactly one unassigned column.
    """
    column_extents = find_column_extents(body_rows, file_lines)
    if not column_extents:
        return None
    line, cells = re.sub(r"^(\s*)#", r"\1 ", file_lines[row.line_number - 1].expandtabs()), [""] * len(column_extents)
    has_split_phrase = False
    for phrase in re.finditer(r"\S+(?: \S+)*", line):
        is_single_column = len(_find_overlapping_columns(phrase.span(), column_extents)) == 1
        has_split_phrase |= not is_single_column
        for token in [phrase] if is_single_column else re.compile(r"\S+").finditer(line, *phrase.span()):
            column_indices = _find_overlapping_columns(token.span(), column_extents)
            if len(column_indices) != 1 or cells[column_indices[0]]:
                return None
            cells[column_indices[0]] = token[0]
    # Tokens separated by single spaces are a sentence rather than a header, unless they name every column.
    return None if has_split_phrase and not all(cells) else cells


def split_aligned_row(line: str, column_extents: Sequence[Extent]) -> list[str] | None:
    """Return one cell for each of `column_extents`, or None unless each token of `line` overlaps a distinct column."""
    cells = [""] * len(column_extents)
    for token in re.finditer(r"\S+", line.expandtabs()):
        column_indices = _find_overlapping_columns(token.span(), column_extents)
        if len(column_indices) != 1 or cells[column_indices[0]] or '"' in token[0]:
            return None
        cells[column_indices[0]] = token[0]
    return cells


def find_column_extents(complete_rows: Sequence[TextRow], file_lines: Sequence[str]) -> list[Extent] | None:
    """Return the character range in `file_lines` of each column of `complete_rows`, or None if they are not aligned."""
    lines = [file_lines[row.line_number - 1] for row in complete_rows]
    spans_by_row = [[token.span() for token in re.finditer(r"\S+", line.expandtabs())] for line in lines]
    if any(len(spans) != len(complete_rows[0].cells) for spans in spans_by_row) or not any(
        "  " in line or "\t" in line for line in lines
    ):
        return None
    extents = [
        (min(start for start, _ in spans), max(end for _, end in spans)) for spans in zip(*spans_by_row, strict=True)
    ]
    return extents if all(previous[1] < current[0] for previous, current in pairwise(extents)) else None


def _find_overlapping_columns(token_extent: Extent, column_extents: Sequence[Extent]) -> list[int]:
    return [
        index for index, (start, end) in enumerate(column_extents) if start < token_extent[1] and token_extent[0] < end
    ]
