"""Read a training file into memory once, and build a data set for each target."""

from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np
import pyarrow as pa

from tsvr_cli.arrays import IndexArray
from tsvr_cli.backend.memory import COLUMN_METADATA_BYTES
from tsvr_cli.data.dataset import Dataset
from tsvr_cli.errors import TsvrError
from tsvr_cli.io.columns.builder import DatasetBuilder, LoadedTable
from tsvr_cli.io.columns.conversion import select_dense_columns
from tsvr_cli.io.columns.diagnostics import diagnose_dataset
from tsvr_cli.io.columns.read_log import format_read_summary
from tsvr_cli.io.columns.roles import ColumnRoles
from tsvr_cli.io.columns.time_index import format_series_note
from tsvr_cli.io.formats.detect import open_table
from tsvr_cli.io.formats.source import ByteSource, add_error_context, get_dataset_name
from tsvr_cli.io.options import (
    DEFAULT_READ_OPTIONS,
    DEFAULT_ROLE_OPTIONS,
    ColumnRoleOptions,
    ReadOptions,
    validate_read_options,
)
from tsvr_cli.io.parsing.raw_column import RawColumn
from tsvr_cli.io.parsing.table import RawTable, check_memory_limit
from tsvr_cli.linalg.sparse import concatenate_matrices, is_sparse
from tsvr_cli.text import escape_control_characters


@dataclass(frozen=True)
class TrainingFile:
    """The data sets read from one training file, with notes for the user."""

    datasets: tuple[Dataset, ...]  # one per target; data sets with the same rows share their feature matrix
    notes: tuple[str, ...]
    file_row_count: int
    file_row_indices: tuple[IndexArray, ...]  # for each data set, the indices of its rows among the file's data rows
    source: Path | bytes = field(default=b"", repr=False)  # the path, or the content if it was read from a pipe

    @cached_property
    def sha256(self) -> str:
        """The hexadecimal SHA-256 digest of the file's content."""
        import hashlib

        if isinstance(self.source, bytes):
            return hashlib.sha256(self.source).hexdigest()
        with add_error_context(str(self.source)), self.source.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()


def read_training_file(
    source: str, options: ReadOptions = DEFAULT_READ_OPTIONS, roles: ColumnRoleOptions = DEFAULT_ROLE_OPTIONS
) -> TrainingFile:
    """Read `source`, a path or "-" for stdin, with `options`, and return a data set for each target in `roles`."""
    options = validate_read_options(options)
    with add_error_context(source), ExitStack() as exit_stack:
        file = ByteSource(source, options, exit_stack)
        table = open_table(file)
        builders = _make_builders(table, ColumnRoles(table, roles), options)
        # Builders with the same rows reuse the feature matrix of the first of them.
        primary_builders = [
            next(candidate for candidate in builders if np.array_equal(candidate.row_indices, builder.row_indices))
            for builder in builders
        ]
        if len(set(primary_builders)) > 1 and builders[0].loaded_table.sparse_matrix is None:
            check_memory_limit(
                8 * len(builders[0].column_blocks) * sum(len(builder.row_indices) for builder in set(primary_builders)),
                options.memory,
            )
        datasets = tuple(
            builder.build_dataset(get_dataset_name(source), primary_builder)
            for builder, primary_builder in zip(builders, primary_builders, strict=True)
        )
    pa.default_memory_pool().release_unused()
    notes = []
    for builder, dataset in zip(builders, datasets, strict=True):
        if target_names := [
            candidate.target_column.name
            for candidate, primary_builder in zip(builders, primary_builders, strict=True)
            if primary_builder is builder
        ]:
            notes.append(format_read_summary(table, dataset, target_names))
        notes += [
            *table.notes,
            *builder.converter.invalid_values.format_notes(),
            *builder.read_log.format_notes(dataset.schema.columns),
        ]
        notes += [format_series_note(dataset)] if dataset.series else []
        notes += diagnose_dataset(select_dense_columns(dataset) if is_sparse(dataset.features) else dataset)
    return TrainingFile(
        datasets,
        tuple(dict.fromkeys(map(escape_control_characters, notes))),
        len(builders[0].loaded_table.line_numbers),
        tuple(builder.row_indices for builder in builders),
        file.piped_bytes or Path(source).absolute(),
    )


def _make_builders(table: RawTable, roles: ColumnRoles, options: ReadOptions) -> list[DatasetBuilder]:
    """Load the columns of `table` that `roles` requires, and return a builder with `options` for each target.

    The builders hold the only references to the raw columns, so each column is released once it is converted.
    """
    read_sparse_blocks = None if roles.categorical_positions or roles.is_series else table.read_sparse_blocks
    positions = (
        sorted({*roles.select_targets(roles.required_positions), *roles.auxiliary_positions})
        if read_sparse_blocks
        else roles.required_positions
    )
    column_blocks, line_numbers = _load_columns(table, positions, roles, options.memory)
    column_count = len(table.column_names) if read_sparse_blocks else _drop_blank_columns(table, roles, column_blocks)
    sparse_matrix = (
        concatenate_matrices([block for block, _ in read_sparse_blocks()], axis=0) if read_sparse_blocks else None
    )
    loaded_table = LoadedTable(table, roles, options, line_numbers, column_count, sparse_matrix)
    target_positions = roles.select_targets(column_blocks)
    return [
        DatasetBuilder(
            loaded_table,
            {
                position: blocks
                for position, blocks in column_blocks.items()
                if position == target_position or position not in target_positions
            },
            target_position,
        )
        for target_position in target_positions
    ]


def _load_columns(
    table: RawTable, positions: list[int], roles: ColumnRoles, memory_limit_bytes: int
) -> tuple[dict[int, list[RawColumn]], IndexArray]:
    """Return the raw blocks of the columns of `table` at `positions`, by position, and the line number of each row.

    `roles` specifies the columns to read as text. The estimated memory usage must not exceed `memory_limit_bytes`.
    """
    column_blocks: dict[int, list[RawColumn]] = {position: [] for position in positions}
    line_numbers, size_bytes = [], COLUMN_METADATA_BYTES * len(table.column_names)
    check_memory_limit(size_bytes, memory_limit_bytes)
    for block in table.read_blocks(positions, roles.text_positions):
        # The estimate covers the raw columns, the feature matrix, and 6 vectors for row selection.
        size_bytes += sum(raw_column.size_bytes for raw_column in block.columns.values()) + 8 * len(
            block.line_numbers
        ) * (len(column_blocks) + 6)
        check_memory_limit(size_bytes, memory_limit_bytes)
        line_numbers.append(block.line_numbers)
        for position, raw_column in block.columns.items():
            column_blocks[position].append(raw_column)
    if not sum(map(len, line_numbers)):
        raise TsvrError("the file has no data rows. If its only line is data, pass --no-header.")
    return column_blocks, np.concatenate(line_numbers)


def _drop_blank_columns(table: RawTable, roles: ColumnRoles, column_blocks: dict[int, list[RawColumn]]) -> int:
    """Remove the columns that have no name in `table`, no values and no role in `roles` from `column_blocks`.

    Return the number of columns in the file, excluding trailing blank columns.
    """
    column_count = len(table.column_names) if table.weight_index is None else table.weight_index
    for position in reversed(roles.required_positions):
        if (
            not table.header[position]
            and position not in roles.options_by_position
            and not any(block.compute_non_blank_mask().any() for block in column_blocks[position])
        ):
            del column_blocks[position]
            if position == column_count - 1:
                column_count -= 1
    return column_count
