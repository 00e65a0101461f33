"""Row writers for Parquet and Excel, in which each column has a single data type.

The type of a passthrough column depends on all of its rows. Batches are therefore spooled to a temporary file, with the
passthrough columns as text, and converted after the last batch. Memory usage is independent of the row count.
"""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import BinaryIO

import numpy as np
import pyarrow as pa

from tsvr_cli.arrays import Array
from tsvr_cli.io.output import RowDestination, get_temporary_parent
from tsvr_cli.io.parsing.raw_column import RawColumn
from tsvr_cli.io.text_writers import JSON_NUMBER_PATTERN, to_arrow_numbers
from tsvr_cli.io.xlsx_writer import check_sheet_size, write_xlsx

ROW_GROUP_BYTES = 2**26
ISO_DATE_REGEX = r"\d{4}-\d\d-\d\d"
# The candidates in order of preference: (Arrow type, required column kind, pattern that every token must match).
# Dates with a UTC offset remain text.
COLUMN_TYPES = (
    (pa.int64(), "number", re.compile(r"-?\d{1,15}")),
    (pa.float64(), "number", re.compile(r".+")),
    (pa.bool_(), "boolean", re.compile(r"True|False")),
    (pa.date32(), "date", re.compile(ISO_DATE_REGEX)),
    (pa.timestamp("us"), "date", re.compile(ISO_DATE_REGEX + r"(?: \d\d:\d\d:\d\d(?:\.\d{1,6})?)?")),
)


@contextmanager
def open_binary_writer(
    destination: RowDestination,
    stream: BinaryIO,
    passthrough_names: Sequence[str],
    value_names: Sequence[str],
    has_typed_input: bool,
) -> Iterator[SpooledWriter]:
    """Yield a spooling writer, and write the converted file to `stream` if the block exits without an exception.

    The file has the format of `destination`, and the columns `passthrough_names` and `value_names`. `has_typed_input`
    is true if the input format of the passthrough columns distinguishes numbers from text.
    """
    assert destination.path is not None
    with (
        TemporaryDirectory(".part", ".tsvr-", get_temporary_parent(destination.path)) as directory,
        pa.OSFile(str(Path(directory, "spool.arrow")), "wb") as spool,
    ):
        writer = SpooledWriter(spool, destination, passthrough_names, value_names, has_typed_input)
        yield writer
        schema = writer.close_spool()
        with pa.OSFile(str(Path(directory, "spool.arrow"))) as source:
            batches = (_restore_columns(batch, schema) for batch in pa.ipc.open_stream(source))
            if destination.format == "xlsx":
                write_xlsx(stream, schema.names, batches, directory)
            else:
                _write_parquet(stream, schema, batches)


class SpooledWriter:
    """A row writer that spools batches to an Arrow IPC stream and infers the types of the passthrough columns.

    A spooled batch has one string column per passthrough column, and one list column with the values of each row.
    """

    def __init__(
        self,
        spool: pa.NativeFile,
        destination: RowDestination,
        passthrough_names: Sequence[str],
        value_names: Sequence[str],
        has_typed_input: bool,
    ) -> None:
        self._destination, self._has_typed_input = destination, has_typed_input
        self._passthrough_names, self._value_names = passthrough_names, value_names
        self._candidate_types: dict[int, list[pa.DataType]] = {}  # by column index; absent while a column is empty
        self._row_count = 0
        self._check_sheet_size()
        fields = [*((name, pa.string()) for name in passthrough_names), ("", pa.list_(pa.float64(), len(value_names)))]
        self._spool_schema = pa.schema(fields)
        self._spool = pa.ipc.new_stream(spool, self._spool_schema)

    def write_batch(self, passthrough_columns: Sequence[RawColumn], values: Sequence[Array] | Array) -> None:
        """Append `passthrough_columns` and `values`, of shape (column_count, row_count), to the spool file."""
        self._row_count += len(values[0])
        self._check_sheet_size()
        columns = [self._encode_column(index, column) for index, column in enumerate(passthrough_columns)]
        value_lists = pa.FixedSizeListArray.from_arrays(to_arrow_numbers(np.transpose(values).ravel()), len(values))
        self._spool.write_batch(pa.record_batch([*columns, value_lists], self._spool_schema))

    def close_spool(self) -> pa.Schema:
        """Close the spool stream, and return the output schema with the inferred column types."""
        self._spool.close()
        types = [
            (self._candidate_types.get(index) or [pa.string()])[0] for index in range(len(self._passthrough_names))
        ]
        return pa.schema(
            [*zip(self._passthrough_names, types, strict=True), *((name, pa.float64()) for name in self._value_names)]
        )

    def _check_sheet_size(self) -> None:
        check_sheet_size(self._destination, self._row_count, len(self._passthrough_names) + len(self._value_names))

    def _encode_column(self, index: int, column: RawColumn) -> pa.Array:
        """Return `column` as strings, and remove the candidate types at `index` that cannot represent its tokens."""
        text = column.to_token_column()
        if tokens := [token for token in text.tokens if token]:
            kind: str = column.kind
            if raw_tokens := [token for token in column.text.tokens if token] if column.text else []:
                is_numeric = not self._has_typed_input and all(map(JSON_NUMBER_PATTERN.fullmatch, raw_tokens))
                kind = "number" if is_numeric and (column.values is None or kind == "number") else "category"
            self._candidate_types[index] = [
                data_type
                for data_type, required_kind, pattern in COLUMN_TYPES
                if data_type in self._candidate_types.get(index, [data_type])
                and kind == required_kind
                and all(map(pattern.fullmatch, tokens))
            ]
        return _to_arrow_strings(text.to_strings())


def _to_arrow_strings(strings: list[str]) -> pa.Array:
    """Convert `strings` to an Arrow array, with null for "". Buffers are used because `pa.array` imports pandas."""
    encoded_strings = [string.encode(errors="backslashreplace") for string in strings]
    offsets = np.cumsum([0, *map(len, encoded_strings)], dtype=np.int32)
    validity_bitmap = np.packbits(np.diff(offsets) > 0, bitorder="little")
    buffers = [pa.py_buffer(data) for data in (validity_bitmap, offsets, b"".join(encoded_strings))]
    return pa.Array.from_buffers(pa.string(), len(encoded_strings), buffers)


def _restore_columns(batch: pa.RecordBatch, schema: pa.Schema) -> pa.RecordBatch:
    """Convert a spooled `batch` to the output `schema`, with one column per value."""
    *passthrough_columns, value_lists = batch.columns
    values = np.frombuffer(value_lists.values.buffers()[1], count=len(value_lists.values)).reshape(
        -1, value_lists.type.list_size
    )
    columns = [column.cast(schema.field(index).type) for index, column in enumerate(passthrough_columns)]
    return pa.record_batch([*columns, *map(to_arrow_numbers, values.T)], schema)


def _write_parquet(stream: BinaryIO, schema: pa.Schema, batches: Iterator[pa.RecordBatch]) -> None:
    """Write `batches` to `stream` as a Parquet file with `schema`, in row groups of about ROW_GROUP_BYTES."""
    from pyarrow.parquet import ParquetWriter

    with ParquetWriter(stream, schema) as writer:
        row_group, byte_count = [], 0
        for batch in batches:
            row_group.append(batch)
            byte_count += batch.get_total_buffer_size() + 1000 * batch.num_columns  # includes the per-array overhead
            if byte_count >= ROW_GROUP_BYTES:
                writer.write_table(pa.Table.from_batches(row_group))
                row_group, byte_count = [], 0
        if row_group:
            writer.write_table(pa.Table.from_batches(row_group))
