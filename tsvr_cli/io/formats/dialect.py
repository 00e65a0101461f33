"""Infer the delimiter and the header of delimited text from a sample of its first lines."""

import re
from dataclasses import dataclass
from itertools import islice

from tsvr_cli.data.dataset import Schema
from tsvr_cli.io.formats.header import Header, find_header, infer_column_count, sample_columns, select_body_rows
from tsvr_cli.io.formats.records import Dialect, Extent, TextRow, decode_lines, find_column_extents
from tsvr_cli.io.options import DELIMITER_NAMES, ReadOptions
from tsvr_cli.io.parsing.tokens import (
    NO_DELIMITER,
    is_typed_value,
    make_lookup_key,
    make_name_key,
)

MAX_SAMPLE_ROWS = 60
MAX_SAMPLE_BYTES = 2**18
UNSPLIT_CELL_PATTERN = re.compile(r'[,;|\t]|" | "|^[-\d]\S* +[-\d"?]')  # a cell that contains another delimiter
COLUMN_NAME_PATTERN = re.compile(r'(?:[^\W\d][^;|\t"]*)?')


@dataclass(frozen=True)
class Layout:
    """The dialect and the header of a delimited text file."""

    dialect: Dialect
    header: Header
    column_extents: list[Extent] | None = None  # None unless the columns are aligned with spaces

    def has_data_row(self, schema: Schema | None) -> bool:
        """Return whether the sample read from a pipe contains a data row, rather than only titles and the header.

        If the model's `schema` is given, a short sample must also match its column names or its column count and types.
        """
        rows = self.header.sample_rows
        if not rows or not schema or len(rows) >= MAX_SAMPLE_ROWS // 2:
            return bool(rows)
        has_values = any(is_typed_value(cell.strip()) for cell in rows[-1].cells)
        is_all_categorical = all(column.kind in ("category", "boolean") for column in schema.columns)
        has_enough_columns = len(self.header.names) >= len(schema.columns)
        matched_names = set(map(make_name_key, self.header.names)) & {
            make_name_key(column.name) for column in schema.columns
        }
        return bool(matched_names) or (
            has_enough_columns and (has_values or is_all_categorical) and not rows[-1].is_comment
        )


def infer_layout(head: bytes, options: ReadOptions, schema: Schema | None) -> Layout:
    """Infer the layout from `head`, except for any delimiter or header that `options` specifies.

    For prediction, the column names in the model's `schema` identify the header.
    """
    lines = sample_lines(head, skip_count=(options.header_row or 1) - 1)
    delimiter = options.delimiter
    if sep_directive := re.fullmatch(r'"?sep=([,;|\t])"?\W*', lines[0] if lines else ""):
        delimiter, lines[0] = delimiter or sep_directive[1], "\n"
    candidates = (
        [delimiter]
        if delimiter
        else [candidate for candidate in DELIMITER_NAMES if any(candidate in line for line in lines)]
    )
    records_by_delimiter = {candidate: list(Dialect(candidate).parse_records(lines)) for candidate in candidates}
    scores = {candidate: _score_delimiter(candidate, records) for candidate, records in records_by_delimiter.items()}
    if not delimiter and (not any(scores.values()) or _is_single_column(lines, schema)):
        records_by_delimiter = {NO_DELIMITER: list(Dialect(NO_DELIMITER).parse_records(lines))}
        scores = {NO_DELIMITER: 1}
    best_delimiter = max(scores, key=scores.__getitem__)
    header = find_header(records_by_delimiter[best_delimiter], options, schema, lines if best_delimiter == " " else ())
    complete_rows = [row for row in header.sample_rows if len(row.cells) == len(header.names) and not row.is_comment]
    return Layout(
        Dialect(best_delimiter), header, find_column_extents(complete_rows, lines) if best_delimiter == " " else None
    )


def sample_lines(head: bytes, skip_count: int) -> list[str]:
    """Return the first lines of `head`, up to MAX_SAMPLE_ROWS rows that are neither blank nor comments.

    The sample has fewer rows if it exceeds MAX_SAMPLE_BYTES. The first `skip_count` lines are returned as blank lines.
    """
    line_iterator, row_count, sample_size = decode_lines(head), 0, 0
    lines = ["\n" for _ in islice(line_iterator, skip_count)]
    for line in islice(line_iterator, 10_000):
        lines.append(line)
        row_count += bool(line.strip(' ,;|"\t\r\n')) and not line.startswith("#")
        sample_size += len(line)
        if row_count >= MAX_SAMPLE_ROWS or (sample_size > MAX_SAMPLE_BYTES and row_count >= 6):
            break
    return lines


def _score_delimiter(delimiter: str, records: list[TextRow]) -> float:
    """Score `delimiter` by the `records` that it produces, or return 0 if they have fewer than two columns.

    The score is higher for rows of equal length, a header of that length, and cells that parse as single values.
    """
    body_rows = select_body_rows(records)
    column_count = infer_column_count(records)
    if column_count < 2:
        return 0
    complete_fraction = sum(len(row.cells) == column_count for row in body_rows) / len(body_rows)
    cells = [cell.strip() for row in body_rows[:8] for cell in sample_columns(row.cells) if cell.strip()]
    value_score = sum(1 if is_typed_value(cell) else -bool(UNSPLIT_CELL_PATTERN.search(cell)) for cell in cells) / max(
        len(cells), 1
    )
    first_row = next(record for record in records if len(record.cells) == column_count)
    has_header = not first_row.is_comment and all(
        COLUMN_NAME_PATTERN.fullmatch(cell.strip()) for cell in sample_columns(first_row.cells)
    )
    # Spaces and commas also occur inside cells, so they require more evidence than other delimiters.
    penalty = {" ": 0.2, ",": 0.01}.get(delimiter, 0)
    return 1 + complete_fraction + value_score / 2 + 0.3 * has_header - penalty


def _is_single_column(lines: list[str], schema: Schema | None) -> bool:
    """Return whether each of `lines` is one cell of the only feature in `schema`, even if it has commas or spaces."""
    if not schema or len(schema.columns) != 1:
        return False
    column = schema.columns[0]
    cells = [line.strip().strip('"') for line in lines if line.strip()]
    if any(make_name_key(cell) == make_name_key(column.name) for cell in cells):
        return True
    if column.kind == "category":
        return bool(cells) and make_lookup_key(cells[0]) in map(make_lookup_key, column.categories)
    return (column.kind != "number" or column.format.decimal_separator == ",") and all(map(is_typed_value, cells))
