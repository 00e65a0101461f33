"""Parse delimited text with Arrow, block by block.

A block in which each line is one complete row is passed directly to Arrow (the fast path). Any other block is first
normalized with the `csv` module. Arrow allocates about 15 kB for each column, so rows with thousands of cells are
parsed row-wise: each row is passed to Arrow as a single column.
"""

import csv
import io
import re
from collections import deque
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import chain, count, islice

import numpy as np
import pyarrow as pa
import pyarrow.csv

from tsvr_cli.arrays import IndexArray
from tsvr_cli.backend.threads import get_thread_count
from tsvr_cli.data.dataset import Schema
from tsvr_cli.errors import TsvrError
from tsvr_cli.io.formats.arrow import NUMBER_TYPE, TEXT_TYPE, convert_arrow_array
from tsvr_cli.io.formats.dialect import Layout, infer_layout
from tsvr_cli.io.formats.records import Dialect, TextRow, decode_lines
from tsvr_cli.io.formats.short_rows import ShortRowPadder, make_length_error
from tsvr_cli.io.formats.source import CHUNK_BYTES, MAX_LINE_BYTES
from tsvr_cli.io.options import DELIMITER_NAMES, ReadOptions
from tsvr_cli.io.parsing.raw_column import RawColumn, TokenColumn
from tsvr_cli.io.parsing.table import RawTable, RowBlock, check_column_count
from tsvr_cli.io.parsing.tokens import NO_DELIMITER, NUMERIC_MISSING_TOKENS, DecimalFormat, is_typed_value, quote_text
from tsvr_cli.text import format_count

SINGLE_COLUMN_OPTIONS = pyarrow.csv.ParseOptions(delimiter="\x1f", quote_char=False, ignore_empty_lines=False)
NO_DECIMAL_SEPARATOR = "\x01"  # makes Arrow reject every number with a fractional part, which is then read as text
MIN_BLOCK_BYTES_PER_COLUMN = 1000  # wide files require large blocks, or the per-column overhead dominates
MAX_PARSE_ATTEMPTS = 20  # for one block; after that, all columns are read as text
MAX_PREFETCH_BLOCKS = 8  # prefetched blocks count toward the base memory of the process
MIN_WIDE_COLUMN_COUNT = 1000  # from this column count, Arrow receives only the missing-value tokens that a block uses
MIN_ROW_WISE_COLUMN_COUNT = 4000  # from this column count, blocks are parsed row-wise

type ColumnsByIndex = dict[int, RawColumn]


class NotANumberError(Exception):
    """The column at `column_index` was parsed as numeric, but contains a non-numeric cell."""

    def __init__(self, column_index: int) -> None:
        self.column_index = column_index


def parse_row_wise(
    data: bytes,
    dialect: Dialect,
    column_count: int,
    column_indices: Sequence[int],
    text_indices: Collection[int],
    missing_tokens: list[str],
    decimal_separator: str,
) -> ColumnsByIndex:
    """Parse the columns of `data` at `column_indices` row-wise: those in `text_indices` as text, the rest as numbers.

    `dialect` must split each row into `column_count` cells. Numbers use `decimal_separator`, and a numeric cell in
    `missing_tokens` is a missing value.
    """
    numeric_indices = [index for index in column_indices if index not in text_indices]
    text_columns = {index: list[str]() for index in column_indices if index in text_indices}
    convert_options = pyarrow.csv.ConvertOptions(
        column_types={"row": NUMBER_TYPE}, null_values=missing_tokens, decimal_point=decimal_separator
    )
    numeric_rows = []
    for record in dialect.parse_records(decode_lines(data)):
        if len(cells := record.cells) != column_count:
            raise TsvrError(f"each row must have {column_count:,} cells, but one has {len(cells):,}.")
        for index, tokens in text_columns.items():
            tokens.append(cells[index])
        numeric_cells = cells if len(numeric_indices) == column_count else [cells[index] for index in numeric_indices]
        numeric_rows.append(_parse_numbers(numeric_cells, numeric_indices, convert_options))
    values = np.stack(numeric_rows, axis=1)
    return dict(
        chain(
            zip(numeric_indices, map(RawColumn, values), strict=True),
            ((index, RawColumn(text=TokenColumn.from_strings(tokens))) for index, tokens in text_columns.items()),
        )
    )


def _parse_numbers(
    cells: list[str], column_indices: list[int], convert_options: pyarrow.csv.ConvertOptions
) -> np.ndarray:
    """Parse the `cells` of one row as numbers, with Arrow's `convert_options`.

    Raise NotANumberError with the entry of `column_indices` that corresponds to a non-numeric cell.
    """
    if not cells:
        return np.empty(0)
    text = "\n".join(cells) + "\n"
    if text.count("\n") > len(cells) or "\r" in text or "\x1f" in text:
        raise NotANumberError(
            next(index for index, cell in zip(column_indices, cells, strict=True) if set(cell) & set("\n\r\x1f"))
        )
    buffer = pa.py_buffer(text.encode())
    read_options = pyarrow.csv.ReadOptions(column_names=["row"], use_threads=False, block_size=buffer.size + 1)
    try:
        table = pyarrow.csv.read_csv(buffer, read_options, SINGLE_COLUMN_OPTIONS, convert_options)
        return np.asarray(convert_arrow_array(table.column(0)).values)
    except pa.ArrowInvalid as error:
        match = re.search(r"Row #(\d+)", str(error))
        raise NotANumberError(column_indices[int(match[1]) - 1 if match else 0]) from None


def open_delimited(
    chunks: Iterator[bytes], options: ReadOptions, schema: Schema | None, is_pipe: bool = False
) -> RawTable:
    """Infer the layout from the first `chunks`, `options` and the model's `schema`, if any, and open the table.

    If `is_pipe`, the input is read only up to its first data row.
    """
    head = b""
    for chunk in chunks:
        head += chunk
        if (
            is_pipe
            and head.count(b"\n") > (options.header_row or 0)
            and infer_layout(head, options, schema).has_data_row(schema)
        ):
            break
        if not is_pipe and (head.count(b"\n", 0, 2**24) >= 6 + (options.header_row or 0) or len(head) > MAX_LINE_BYTES):
            break
    layout = infer_layout(head, options, schema)
    if not layout.header.names:
        raise TsvrError("the file is empty.")
    data_offset = sum(len(line.encode()) for line in islice(decode_lines(head), layout.header.first_data_line - 1))
    return make_delimited_table(chain([head[data_offset:]], chunks), layout, options, schema, is_pipe)


def make_delimited_table(
    chunks: Iterator[bytes], layout: Layout, options: ReadOptions, schema: Schema | None = None, is_pipe: bool = False
) -> RawTable:
    """Return a table that parses `chunks`, which start at the first data line, according to `layout`.

    `options` supplies the decimal separator and the missing-value tokens. `schema` is the model's schema, or None for
    training. If `is_pipe`, subsequent blocks are not parsed concurrently.
    """
    check_column_count(len(layout.header.names))
    delimiter = layout.dialect.delimiter
    decimal_format = DecimalFormat.from_sample(
        (cell for row in layout.header.sample_rows for cell in row.cells[:200]), delimiter, options.decimal, schema
    )
    format_name = (
        "text" if delimiter == NO_DELIMITER else f"{DELIMITER_NAMES.get(delimiter, quote_text(delimiter))}-separated"
    )
    parser = _BlockParser(chunks, layout, decimal_format, options.na, is_pipe, schema)
    table = layout.header.make_table(parser.read_blocks, format_name, decimal_format, row_noun="line")
    parser.notes = table.notes
    return table


class _BlockParser:
    """A parser that converts chunks of delimited text into blocks of raw columns."""

    def __init__(
        self,
        chunks: Iterator[bytes],
        layout: Layout,
        decimal_format: DecimalFormat,
        na_tokens: Sequence[str],
        is_pipe: bool,
        schema: Schema | None,
    ) -> None:
        self.chunks, self.header, self.decimal_format, self.is_pipe = chunks, layout.header, decimal_format, is_pipe
        self.dialect, self.column_count = layout.dialect, len(layout.header.names)
        self.layout, self.padder = layout, ShortRowPadder(layout, na_tokens, schema)
        self.notes: list[str] = []
        self.missing_tokens = [
            variant for token in NUMERIC_MISSING_TOKENS for variant in (token, token.upper(), token.title())
        ]
        # A column that contains only asterisks is a rating, not a column of missing values.
        self.missing_tokens = [token for token in self.missing_tokens if "*" not in token]
        self.missing_tokens = sorted({*self.missing_tokens, *filter(str.isprintable, na_tokens)})
        self.column_indices: Sequence[int] = ()
        self.text_indices: frozenset[int] = frozenset()  # extended whenever Arrow fails to parse a cell as a number
        self.empty_row_count = self.trailing_comment_count = 0

    def read_blocks(self, column_indices: Sequence[int], text_indices: Collection[int]) -> Iterator[RowBlock]:
        """Yield blocks of the columns at `column_indices`. The columns at `text_indices` keep their original text."""
        self.column_indices, self.text_indices = column_indices, frozenset(text_indices)
        line_number = self.header.first_data_line
        for data, columns, is_last in self._prefetch_blocks():
            if columns:
                self.padder.has_complete_row = True
                row_count = len(columns[column_indices[0]])
                yield RowBlock(columns, np.arange(line_number, line_number + row_count))
                line_number += row_count
                continue
            lines = list(decode_lines(data))
            normalized_data, line_numbers = self._normalize_lines(lines, line_number)
            line_number += len(lines)
            if is_last or self.is_pipe:
                self.padder.check_ambiguous_rows()
            if len(line_numbers):
                yield RowBlock(self._parse_block(normalized_data, Dialect(",")), line_numbers)
        self.padder.check_ambiguous_rows()
        self.notes += self.padder.get_notes()
        if self.empty_row_count:
            self.notes.append(f"Skipped {format_count(self.empty_row_count, 'row')} containing only delimiters.")
        if self.trailing_comment_count:
            self.notes.append(f"Skipped {format_count(self.trailing_comment_count, 'comment')} after the last column.")

    def _prefetch_blocks(self) -> Iterator[tuple[bytes, ColumnsByIndex | None, bool]]:
        """Yield the bytes of each block, its fast-path columns or None, and whether it is known to be the last block.

        Subsequent blocks are parsed concurrently, except from a pipe or when parsing row-wise.
        """
        prefetch_count = (
            0
            if self.is_pipe or self.column_count >= MIN_ROW_WISE_COLUMN_COUNT
            else min(get_thread_count(), MAX_PREFETCH_BLOCKS)
        )
        pending_blocks: deque[tuple[bytes, Future[ColumnsByIndex | None]]] = deque()
        with ThreadPoolExecutor(get_thread_count()) as pool:
            for data in chain(self._join_chunks(), [b""]):
                if data:
                    pending_blocks.append((data, pool.submit(self._try_fast_path, data)))
                while len(pending_blocks) > (prefetch_count if data else 0):
                    block_data, future = pending_blocks.popleft()
                    yield block_data, future.result(), not data and not pending_blocks

    def _join_chunks(self) -> Iterator[bytes]:
        """Yield the chunks joined into blocks that have the minimum size and do not end inside a quoted cell."""
        min_block_bytes = 0 if self.is_pipe else min(MIN_BLOCK_BYTES_PER_COLUMN * self.column_count, 8 * CHUNK_BYTES)
        buffered_chunks: list[bytes] = []
        for chunk in filter(None, self.chunks):
            buffered_chunks.append(chunk)
            if sum(map(len, buffered_chunks)) >= min_block_bytes:
                buffered_chunks = [b"".join(buffered_chunks)]
                if len(buffered_chunks[0]) > MAX_LINE_BYTES or not self._has_unclosed_quote(buffered_chunks[0]):
                    yield buffered_chunks.pop()
        if buffered_chunks:
            yield b"".join(buffered_chunks)

    def _has_unclosed_quote(self, data: bytes) -> bool:
        quote = self.dialect.quote.encode()
        if quote not in data or data.count(quote) % 2 == 0 or self.dialect.escape:
            return False
        # A quote character inside an unquoted cell, as in 5" pipe, does not start a quoted cell.
        cell_pattern = rb'(?:^|(?<=[%s\r\n])) *"(?:[^"]++|"")*+("?)' % re.escape(self.dialect.delimiter.encode())
        return re.findall(cell_pattern, data)[-1:] == [b""]

    def _try_fast_path(self, data: bytes) -> ColumnsByIndex | None:
        """Parse `data` without normalizing it.

        Return None unless each line is one complete row that Arrow and the `csv` module split identically.
        """
        quote = self.dialect.quote.encode()
        if quote in data and (self.dialect.delimiter.encode() + b" " + quote in data or self._has_unclosed_quote(data)):
            return None
        if self.dialect.delimiter == " " and (
            data.startswith(b" ") or any(whitespace in data for whitespace in (b"  ", b"\t", b"\n ", b" \n", b" \r"))
        ):
            return None
        try:
            columns = self._parse_block(data, self.dialect)
        except TsvrError:
            return None
        row_count = len(columns[self.column_indices[0]])
        line_count = np.count_nonzero(np.frombuffer(data, np.uint8) == ord("\n"))
        return columns if row_count == line_count and not _has_empty_row(columns, row_count) else None

    def _parse_block(self, data: bytes, dialect: Dialect) -> ColumnsByIndex:
        """Parse `data` in `dialect`, adding each non-numeric column to `text_indices` and retrying until success."""
        attempt_counter, decimal_separator = count(), self.decimal_format.parser_separator or NO_DECIMAL_SEPARATOR
        while True:
            try:
                if self.column_count < MIN_ROW_WISE_COLUMN_COUNT:
                    return self._parse_column_wise(data, dialect, decimal_separator)
                return parse_row_wise(
                    data,
                    dialect,
                    self.column_count,
                    self.column_indices,
                    self.text_indices,
                    self.missing_tokens,
                    decimal_separator,
                )
            except NotANumberError as error:
                # One retry for each non-numeric column is too slow if there are many such columns.
                new_text_indices = (
                    self._find_text_columns(data, dialect)
                    if next(attempt_counter) < MAX_PARSE_ATTEMPTS
                    else self.column_indices
                )
                self.text_indices |= {error.column_index, *new_text_indices}

    def _parse_column_wise(self, data: bytes, dialect: Dialect, decimal_separator: str) -> ColumnsByIndex:
        """Parse `data` in one Arrow call, with `dialect` and `decimal_separator`.

        Raise NotANumberError if a column outside `text_indices` is non-numeric.
        """
        names, text_indices = [str(index) for index in range(self.column_count)], self.text_indices
        # Arrow builds a lookup table of the missing-value tokens for each column, which uses gigabytes on wide files.
        missing_tokens = (
            self.missing_tokens
            if self.column_count < MIN_WIDE_COLUMN_COUNT
            else _find_missing_tokens(data, self.missing_tokens, dialect.delimiter)
        )
        read_options = pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=len(data) + 1)
        parse_options = pyarrow.csv.ParseOptions(
            delimiter=dialect.delimiter,
            quote_char=dialect.quote,
            escape_char=dialect.escape or False,
            newlines_in_values=True,
        )
        convert_options = pyarrow.csv.ConvertOptions(
            column_types={names[i]: TEXT_TYPE if i in text_indices else NUMBER_TYPE for i in self.column_indices},
            include_columns=[names[i] for i in self.column_indices],
            null_values=missing_tokens,
            decimal_point=decimal_separator,
        )
        try:
            table = pyarrow.csv.read_csv(pa.py_buffer(data), read_options, parse_options, convert_options)
        except pa.ArrowInvalid as error:
            match = re.match(r"In CSV column #(\d+)", str(error))
            if not match or int(match[1]) in text_indices:
                raise TsvrError(f"the file cannot be parsed as delimited text: {quote_text(str(error))}.") from None
            raise NotANumberError(int(match[1])) from None
        return dict(zip(self.column_indices, map(convert_arrow_array, table.columns), strict=True))

    def _find_text_columns(self, data: bytes, dialect: Dialect) -> set[int]:
        """Return the indices of the columns with a non-numeric cell in the first three rows of `data` in `dialect`."""
        number_pattern = self.decimal_format.compile_number_pattern()
        rows = [
            row.cells
            for row in islice(dialect.parse_records(decode_lines(data)), 3)
            if len(row.cells) == self.column_count
        ]
        return {
            index
            for row in rows
            for index in self.column_indices
            if not number_pattern.fullmatch(row[index]) and row[index] not in self.missing_tokens
        }

    def _normalize_lines(self, lines: list[str], first_line_number: int) -> tuple[bytes, IndexArray]:
        """Return `lines` as standard CSV without blank lines and comments, and the line number of each row.

        `lines` start at `first_line_number`.
        """
        output = io.StringIO()
        writer = csv.writer(output)
        line_numbers = []
        records = list(self.dialect.parse_records(lines, first_line_number))
        next_line_numbers = [*(record.line_number for record in records[1:]), first_line_number + len(lines)]
        for record, next_line_number in zip(records, next_line_numbers, strict=True):
            line_index = record.line_number - first_line_number
            if next_line_number > record.line_number + 1 or (record.cells and record.cells[-1].endswith(("\n", "\r"))):
                self.dialect.check_quotes(lines[line_index : next_line_number - first_line_number], record.line_number)
            if record.is_blank and not (self.column_count == 1 and '""' in lines[line_index]):
                self.empty_row_count += len(record.cells) > 1
            elif len(record.cells) == self.column_count or not record.is_comment:
                writer.writerow(self._resize_row(record, lines[line_index]))
                line_numbers.append(record.line_number)
        return output.getvalue().encode(), np.array(line_numbers, np.intp)

    def _resize_row(self, record: TextRow, line: str) -> list[str]:
        """Return exactly one cell for each column of `record`, which was parsed from `line`.

        Extra cells must be empty or, in space-separated text, a trailing comment.
        """
        cells = record.cells
        if len(cells) < self.padder.required_cell_count:
            return self.padder.pad_row(record, line)
        self.padder.observe_complete_row(record)
        if (
            self.dialect.delimiter == " "
            and len(cells) > self.column_count > 1
            and _has_trailing_comment(cells[self.column_count - 2 :])
        ):
            cells, self.trailing_comment_count = cells[: self.column_count], self.trailing_comment_count + 1
        if any(cell.strip() for cell in cells[self.column_count :]):
            raise make_length_error(record, self.layout)
        return cells if len(cells) == self.column_count else (cells + [""] * self.column_count)[: self.column_count]


def _has_trailing_comment(trailing_cells: list[str]) -> bool:
    """Return whether `trailing_cells`, the last two columns and the extra cells, are two values followed by text.

    Text that follows a text cell is not a comment, because it can be the remainder of a name that contains spaces.
    """
    value_mask = [is_typed_value(cell.rstrip("*#")) or cell in NUMERIC_MISSING_TOKENS for cell in trailing_cells]
    return all(value_mask[:2]) and not any(value_mask[2:])


def _find_missing_tokens(data: bytes, missing_tokens: list[str], delimiter: str) -> list[str]:
    """Return the `missing_tokens` that are empty or that occur in `data` with `delimiter` on both sides."""
    byte_values = set(data.translate(None, b"0123456789.,-\r\n")) | set(b"0123456789.,-")
    candidates = [token for token in missing_tokens if byte_values.issuperset(token.encode())]
    return [token for token in candidates if not token or (delimiter + token + delimiter).encode() in data]


def _has_empty_row(columns: ColumnsByIndex, row_count: int) -> bool:
    empty_indices = np.arange(row_count)
    for column in columns.values():
        empty_indices = empty_indices[
            ~(column if len(empty_indices) == row_count else column[empty_indices]).compute_non_blank_mask()
        ]
        if not len(empty_indices):
            return False
    return True
