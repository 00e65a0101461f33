"""Read the LIBSVM format, in which each line is a label followed by index:value pairs. Omitted features are zero."""

import re
from collections.abc import Collection, Iterator, Sequence
from itertools import chain, islice
from typing import NamedTuple

import numpy as np

from tsvr_cli.arrays import Array, IndexArray, Matrix
from tsvr_cli.backend.memory import COLUMN_METADATA_BYTES
from tsvr_cli.data.dataset import Schema, should_remain_sparse
from tsvr_cli.errors import TsvrError
from tsvr_cli.io.options import ReadOptions
from tsvr_cli.io.parsing.raw_column import RawColumn
from tsvr_cli.io.parsing.table import BLOCK_CELL_COUNT, RawTable, RowBlock, check_column_count, check_memory_limit
from tsvr_cli.io.parsing.tokens import quote_text
from tsvr_cli.linalg.sparse import to_sparse

NUMBER_PATTERN = rb"[+-]?(?:(?:\d+(?:\.\d*)?|\.\d+)(?:e[+-]?\d+)?|nan|inf)"
LINE_PATTERN = re.compile(
    rb"\s*(%s(?!\S))?(?:\s+qid:\d+)?((?:\s*\b\d{1,9}:%s(?!\S))*+)\s*" % (NUMBER_PATTERN, NUMBER_PATTERN), re.I
)
ENTRY_BYTES = 64  # covers the parsed entry, its copy in the sparse matrix, and its copy in the feature matrix


class _SparseBatch(NamedTuple):
    """The rows of one chunk in coordinate format."""

    line_numbers: IndexArray  # shape (row_count,)
    labels: Array  # shape (row_count,)
    row_indices: IndexArray  # shape (entry_count,), relative to the batch
    feature_indices: IndexArray  # shape (entry_count,), as written in the file
    values: Array  # shape (entry_count,)


def is_libsvm(head: bytes, is_expected: bool) -> bool:
    """Return whether the first lines of `head` are LIBSVM. `is_expected` means that the model was trained on LIBSVM."""
    lines = [line.partition(b"#")[0] for line in head[: 2**20].splitlines()[:20]]
    pair_strings = [match[2] for match in map(LINE_PATTERN.fullmatch, lines) if match and match[2]]
    # "5 10:30" is more likely a number and a time of day.
    has_unambiguous_pairs = any(
        is_expected or not re.fullmatch(rb"(\s*\d\d?:[0-5]\d){1,2}", text) for text in pair_strings
    )
    return has_unambiguous_pairs and 2 * len(pair_strings) >= sum(b":" in line for line in lines)


def open_libsvm(chunks: Iterator[bytes], options: ReadOptions, schema: Schema | None) -> RawTable:
    """Open `chunks` as a table whose first column is the label.

    With a `schema`, rows are streamed and have the index range of the training file. Otherwise all rows are buffered,
    and must fit in `options.memory`.
    """
    batches = _parse_batches(chunks)
    if schema:
        if schema.libsvm_index_base is None:
            raise TsvrError("LIBSVM input requires a model trained on a LIBSVM file. Save the data as CSV.")
        first_index, last_index = schema.libsvm_index_base, schema.libsvm_index_base + schema.file_column_count - 2
        batches = (_check_index_base(batch, first_index, last_index) for batch in batches)
        buffered_batches = list(islice(batches, 1))  # an invalid file must fail before any output is written
        batches = chain(buffered_batches, batches)
    else:
        buffered_batches, entry_count = [], 0
        for batch in batches:
            buffered_batches.append(batch)
            entry_count += len(batch.values) + len(batch.line_numbers)
            check_memory_limit(ENTRY_BYTES * entry_count, options.memory)
        first_index = min(int(batch.feature_indices.min(initial=1)) for batch in buffered_batches)
        last_index = max(int(batch.feature_indices.max(initial=0)) for batch in buffered_batches)
        batches = iter(buffered_batches)
    check_memory_limit(COLUMN_METADATA_BYTES * last_index, options.memory)
    check_column_count(last_index)
    column_count = last_index - first_index + 2

    def read_blocks(column_indices: Sequence[int], text_indices: Collection[int]) -> Iterator[RowBlock]:
        block_size, output_indices = max(BLOCK_CELL_COUNT // len(column_indices), 100), np.full(column_count, -1)
        output_indices[list(column_indices)] = np.arange(len(column_indices))
        for batch in batches if schema else buffered_batches:
            for start in range(0, len(batch.line_numbers), block_size):
                line_numbers = batch.line_numbers[start : start + block_size]
                # Output index -1 is an extra column that receives the values of all unrequested columns.
                columns = np.zeros((len(column_indices) + 1, len(line_numbers)))
                columns[output_indices[0]] = batch.labels[start : start + block_size]
                entry_slice = slice(*np.searchsorted(batch.row_indices, [start, start + block_size]))
                row_indices, feature_indices, values = (
                    batch.row_indices[entry_slice],
                    batch.feature_indices[entry_slice],
                    batch.values[entry_slice],
                )
                is_in_range = (first_index <= feature_indices) & (feature_indices <= last_index)
                columns[
                    output_indices[feature_indices[is_in_range] - first_index + 1], row_indices[is_in_range] - start
                ] = values[is_in_range]
                yield RowBlock(
                    {index: RawColumn(columns[output_indices[index]]) for index in column_indices}, line_numbers
                )

    def read_sparse_blocks() -> Iterator[tuple[Matrix, IndexArray]]:
        for batch in batches:
            yield _to_csr_matrix(batch, first_index, last_index), batch.line_numbers

    names = ["label", *(f"feature{index}" for index in range(first_index, last_index + 1))]
    table = RawTable(names, read_blocks, "LIBSVM", row_noun="line", target_index=0, libsvm_index_base=first_index)
    if should_remain_sparse(
        (sum(len(batch.line_numbers) for batch in buffered_batches), column_count - 1),
        sum(len(batch.values) for batch in buffered_batches),
    ):
        table.read_sparse_blocks = read_sparse_blocks
    return table


def _to_csr_matrix(batch: _SparseBatch, first_index: int, last_index: int) -> Matrix:
    """Return `batch` as a CSR matrix: the labels in column 0, then the features `first_index` to `last_index`.

    For a duplicate index, the last value is used.
    """
    row_count, column_count = len(batch.line_numbers), last_index - first_index + 2
    is_in_range = (first_index <= batch.feature_indices) & (batch.feature_indices <= last_index)
    flat_indices = np.concatenate(
        [
            np.arange(row_count) * column_count,
            batch.row_indices[is_in_range] * column_count + batch.feature_indices[is_in_range] - first_index + 1,
        ]
    )
    sort_indices = np.argsort(flat_indices, kind="stable")
    sort_indices = sort_indices[np.diff(flat_indices[sort_indices], append=-1) != 0]
    row_indices, column_indices = np.divmod(flat_indices[sort_indices], column_count)
    values = np.concatenate([batch.labels, batch.values[is_in_range]])[sort_indices]
    return to_sparse(
        (
            values,
            column_indices.astype(np.int32),
            np.searchsorted(row_indices, np.arange(row_count + 1)).astype(np.int32),
        ),
        shape=(row_count, column_count),
    )


def _check_index_base(batch: _SparseBatch, first_index: int, last_index: int) -> _SparseBatch:
    """Return `batch`, or raise TsvrError if its index base differs from `first_index`, which would shift all columns.

    After zero-based training, `batch` counts as one-based if it has no index 0 and its maximum is `last_index + 1`.
    """
    min_index, max_index = batch.feature_indices.min(initial=first_index + 1), batch.feature_indices.max(initial=0)
    if min_index < first_index or (first_index == 0 < min_index and max_index == last_index + 1):
        raise TsvrError(
            f"the feature indices are {1 - first_index}-based, but the training file was {first_index}-based. Save the "
            f"file with {first_index}-based indices (zero_based={not first_index} in scikit-learn)."
        )
    return batch


def _parse_batches(chunks: Iterator[bytes]) -> Iterator[_SparseBatch]:
    """Yield one batch for each of `chunks`, skipping blank lines and comments. An omitted label is NaN."""
    line_number = 0
    for chunk in chunks:
        line_numbers, labels, pair_strings = [], [], []
        for line in chunk.splitlines():
            line_number += 1
            match = LINE_PATTERN.fullmatch(line.partition(b"#")[0])
            if not match:
                raise TsvrError(
                    f"line {line_number} is not in LIBSVM format 'label index:value ...': {quote_text(line.decode())}."
                )
            if match[1] or match[2]:
                line_numbers.append(line_number)
                labels.append(float(match[1] or "nan"))
                pair_strings.append(match[2])
        flat_pairs = np.array(b" ".join(pair_strings).replace(b":", b" ").split(), np.float64)
        row_indices = np.repeat(
            np.arange(len(line_numbers)), np.array([text.count(b":") for text in pair_strings], np.intp)
        )
        yield _SparseBatch(
            np.array(line_numbers, np.intp),
            np.array(labels),
            row_indices,
            flat_pairs[::2].astype(np.intp),
            flat_pairs[1::2],
        )
