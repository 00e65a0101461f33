"""Streaming row writers for CSV, TSV and JSON Lines."""

import json
import re
from collections.abc import Sequence
from typing import BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.csv

from tsvr_cli.arrays import Array
from tsvr_cli.io.parsing.raw_column import RawColumn
from tsvr_cli.text import escape_formula

SPECIAL_CHARACTER_PATTERN = re.compile(r'["\r\n]')
SIGNED_NUMBER_PATTERN = re.compile(r" *[+-][$€£]?[.,]?\d[\d.,\s]*(?:[eE][+-]?\d+)?[%$€£]? *")
JSON_NUMBER_PATTERN = re.compile(r"-?(?:0|[1-9]\d{0,14})(?:\.\d+)?(?:[eE][+-]?\d\d?)?", re.ASCII)


class CsvWriter:
    """A row writer for CSV and TSV. The constructor writes the header line."""

    def __init__(
        self, stream: BinaryIO, passthrough_names: Sequence[str], value_names: Sequence[str], delimiter: str = ","
    ) -> None:
        self._stream, self._delimiter = stream, delimiter
        self._write_bytes((delimiter.join(map(self._quote_field, [*passthrough_names, *value_names])) + "\n").encode())

    def write_batch(self, passthrough_columns: Sequence[RawColumn], values: Sequence[Array] | Array) -> None:
        """Write `passthrough_columns` as text, followed by `values` in their shortest round-trip representation."""
        lines = _format_numbers(values, self._delimiter)
        if len(passthrough_columns) and lines:
            columns = (map(self._quote_field, column.to_token_column().to_strings()) for column in passthrough_columns)
            rows = zip(*columns, lines.decode().splitlines(), strict=True)
            lines = ("\n".join(map(self._delimiter.join, rows)) + "\n").encode(errors="backslashreplace")
        self._write_bytes(lines)

    def _write_bytes(self, data: bytes) -> None:
        self._stream.write(data)
        self._stream.flush()

    def _quote_field(self, text: str) -> str:
        """Escape `text` if a spreadsheet would evaluate it as a formula, and add quotes if CSV requires them."""
        if text.isalnum():
            return text
        if not SIGNED_NUMBER_PATTERN.fullmatch(text):
            text = escape_formula(text)
        return (
            '"' + text.replace('"', '""') + '"'
            if self._delimiter in text or SPECIAL_CHARACTER_PATTERN.search(text)
            else text
        )


def _format_numbers(values: Sequence[Array] | Array, delimiter: str) -> bytes:
    """Format `values`, of shape (column_count, row_count), as one line per row, with fields separated by `delimiter`.

    The values are flattened to one column, because Arrow allocates 64 kB per column: 13 GB for 200,000 columns.
    """
    table, sink = pa.Table.from_arrays([to_arrow_numbers(np.transpose(values).ravel())], [""]), pa.BufferOutputStream()
    pyarrow.csv.write_csv(table, sink, pyarrow.csv.WriteOptions(include_header=False, batch_size=8192))
    if len(values) == 1:
        return sink.getvalue().to_pybytes()
    characters = np.frombuffer(sink.getvalue(), np.uint8).copy()
    field_end_indices = np.flatnonzero(characters == ord("\n")).reshape(-1, len(values))
    characters[field_end_indices[:, :-1]] = ord(delimiter)
    return characters.tobytes()


def to_arrow_numbers(column: Array) -> pa.Array:
    """Convert `column` to an Arrow array, with null for NaN. Buffers are used because `pa.array` imports pandas."""
    numbers = np.ascontiguousarray(column, np.float64)
    validity_bitmap = np.packbits(~np.isnan(numbers), bitorder="little")
    return pa.Array.from_buffers(pa.float64(), len(numbers), [pa.py_buffer(validity_bitmap), pa.py_buffer(numbers)])


class JsonLinesWriter:
    """A row writer for JSON Lines.

    `has_typed_input` is True if the input format of the passthrough columns distinguishes numbers from text.
    Otherwise, a token that matches JSON_NUMBER_PATTERN is written as a number.
    """

    def __init__(
        self, stream: BinaryIO, passthrough_names: Sequence[str], value_names: Sequence[str], has_typed_input: bool
    ) -> None:
        self._stream, self._has_typed_input = stream, has_typed_input
        self._keys = [json.dumps(name) + ":" for name in (*passthrough_names, *value_names)]

    def write_batch(self, passthrough_columns: Sequence[RawColumn], values: Sequence[Array] | Array) -> None:
        """Write one JSON object per row of `passthrough_columns` and `values`, of shape (column_count, row_count)."""
        numbers = self._encode_column(RawColumn(np.transpose(values).ravel()))
        columns = [
            *map(self._encode_column, passthrough_columns),
            *(numbers[index :: len(values)] for index in range(len(values))),
        ]
        rows = zip(
            *([key + field for field in column] for key, column in zip(self._keys, columns, strict=True)), strict=True
        )
        self._stream.write("".join("{" + ",".join(row) + "}\n" for row in rows).encode())
        self._stream.flush()

    def _encode_column(self, column: RawColumn) -> list[str]:
        """Return the JSON representation of each row of `column`."""
        text = column.to_token_column()
        literal_mask = np.zeros(len(column), bool)
        if column.values is not None and column.kind in ("number", "boolean"):
            literal_mask = np.isfinite(column.values)
        encoded_tokens = [
            token if not self._has_typed_input and JSON_NUMBER_PATTERN.fullmatch(token) else json.dumps(token or None)
            for token in text.tokens
        ]
        codes_and_flags = zip(text.codes.tolist(), literal_mask.tolist(), strict=True)
        return [
            text.tokens[code].lower() if is_literal else encoded_tokens[code] for code, is_literal in codes_and_flags
        ]
