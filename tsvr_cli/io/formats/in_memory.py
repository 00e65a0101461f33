"""Read in-memory data: data frames, Arrow tables, mappings, arrays and lists of rows."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from tsvr_cli.arrays import Matrix
from tsvr_cli.backend.threads import split_rows
from tsvr_cli.data.dataset import should_remain_sparse
from tsvr_cli.errors import TsvrError
from tsvr_cli.io.formats.arrow import convert_arrow_array, make_table_from_arrow
from tsvr_cli.io.formats.preamble import merge_header_rows
from tsvr_cli.io.parsing.raw_column import MAX_EXACT_INTEGER, RawColumn
from tsvr_cli.io.parsing.table import RawTable, RowBlock, check_column_count, compute_block_row_count
from tsvr_cli.io.parsing.tokens import quote_text
from tsvr_cli.linalg.sparse import is_sparse, to_sparse
from tsvr_cli.text import format_count


def make_in_memory_table(data: Any, format_name: str = "data") -> RawTable:
    """Return a table over `data`, whose format is called `format_name` in messages.

    Data frames, Arrow tables and mappings have column names; arrays and lists do not.
    """
    if hasattr(data, "to_arrow"):  # a Polars data frame
        data = data.to_arrow()
    if isinstance(data, pa.Table | pa.RecordBatch):
        return make_table_from_arrow(
            data.schema, lambda _: pa.table(data).to_batches(compute_block_row_count(data.num_columns)), format_name
        )
    if is_sparse(data) and data.ndim == 2 and should_remain_sparse(data.shape, data.nnz):
        return _make_sparse_table(to_sparse(data, dtype=float), format_name)
    names, columns = _extract_columns(data)
    if len({len(column) for column in columns}) > 1:
        index = next(index for index, column in enumerate(columns) if len(column) != len(columns[0]))
        raise TsvrError(
            f"all columns must have the same length, but {quote_text(names[0])} has "
            f"{format_count(len(columns[0]), 'row')} and {quote_text(names[index])} has {len(columns[index]):,}."
        )
    row_count = len(columns[0]) if columns else 0

    def read_blocks(column_indices: Sequence[int], text_indices: Collection[int]) -> Iterator[RowBlock]:
        block_size = compute_block_row_count(len(columns))
        for start in range(0, row_count, block_size):
            raw_columns = {i: _convert_column(columns[i][start : start + block_size]) for i in column_indices}
            yield RowBlock(raw_columns, np.arange(start, min(start + block_size, row_count)) + 1)

    return RawTable(names, read_blocks, format_name, has_header=any(names))


def _make_sparse_table(matrix: Matrix, format_name: str) -> RawTable:
    row_numbers = np.arange(matrix.shape[0]) + 1

    def read_blocks(column_indices: Sequence[int], text_indices: Collection[int]) -> Iterator[RowBlock]:
        for row_slice in split_rows(len(row_numbers), compute_block_row_count(len(column_indices))):
            yield RowBlock(
                dict(
                    zip(column_indices, map(RawColumn, matrix[row_slice][:, column_indices].toarray().T), strict=True)
                ),
                row_numbers[row_slice],
            )

    return RawTable(
        [""] * matrix.shape[1],
        read_blocks,
        format_name,
        has_header=False,
        read_sparse_blocks=lambda: iter([(matrix, row_numbers)]),
    )


def _extract_columns(data: Any) -> tuple[list[str], list[Any]]:
    """Return the column names of `data` ("" if unnamed) and its columns as one-dimensional NumPy or Arrow arrays."""
    if isinstance(data, Mapping) or hasattr(data, "columns"):
        labels, columns = (
            [label for label, _ in data.items()],
            [_to_1d_array(column, label) for label, column in data.items()],
        )
        is_multi_index = bool(labels) and all(isinstance(label, tuple) for label in labels)
        names = (
            merge_header_rows([list(map(str, row)) for row in zip(*labels, strict=False)])
            if is_multi_index
            else list(map(str, labels))
        )
        for index_level, name in reversed(list(enumerate(data.index.names))) if hasattr(data, "index") else ():
            if name and name not in names:  # a named index precedes the columns, as in a saved data frame
                names, columns = (
                    [str(name), *names],
                    [_to_1d_array(data.index.get_level_values(index_level), name), *columns],
                )
        return names, columns
    array = to_numpy_array(data)
    if array.dtype.names:
        return _extract_columns({name: array[name] for name in array.dtype.names})
    if array.ndim != 2:
        raise TsvrError(f"expected a 2-D array or rows of equal length, but got shape {array.shape}.")
    check_column_count(array.shape[1])
    return [""] * array.shape[1], list(array.T)


def _to_1d_array(column: Any, label: object) -> Any:
    """Return `column` as a one-dimensional NumPy or Arrow array. `label` names it in an error."""
    if isinstance(column, pa.Array | pa.ChunkedArray):
        return column
    # Arrow preserves pandas extension types: time zones, periods, nullable types and categoricals.
    if hasattr(column, "array") and not isinstance(column.dtype, np.dtype):
        try:
            return pa.array(column, from_pandas=True)
        except pa.ArrowException:  # raised for categories of mixed types
            column = column.astype(object)
    array = to_numpy_array(column)
    if array.ndim != 1:
        raise TsvrError(f"each column must be one-dimensional, but {quote_text(str(label))} has shape {array.shape}.")
    return array


def to_numpy_array(data: Any) -> np.ndarray:
    """Return `data` as a dense array. A masked array is unchanged, and data without a dtype becomes an object array."""
    if hasattr(data, "toarray"):  # a SciPy sparse array
        return data.toarray()
    if hasattr(data, "mask") and isinstance(data, np.ndarray):
        return data
    return np.asarray(data) if hasattr(data, "dtype") else np.array(data, object)


def _convert_column(column: Any) -> RawColumn:
    """Convert the NumPy or Arrow array `column` to a raw column."""
    if not isinstance(column, np.ndarray):
        return convert_arrow_array(column)
    dtype_kind = "masked" if hasattr(column, "mask") else column.dtype.kind
    if dtype_kind == "f" or (dtype_kind in "iu" and np.abs(column, dtype=float).max(initial=0) < MAX_EXACT_INTEGER):
        return RawColumn(column if column.dtype == np.float32 else column.astype(np.float64, copy=False))
    if dtype_kind == "M":
        return RawColumn((column - np.datetime64(0, "D")) / np.timedelta64(1, "D"), kind="date")
    if dtype_kind == "m":
        return RawColumn(column / np.timedelta64(1, "h"), kind="time")
    return RawColumn.from_objects(column.tolist())  # `tolist` converts masked elements to None
