"""Read data for prediction, matching its columns to the schema of the training data."""

import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tsvr_cli.arrays import Array, IndexArray, Matrix
from tsvr_cli.data.dataset import Column, Schema
from tsvr_cli.errors import TsvrError
from tsvr_cli.io.columns.conversion import ColumnConverter, select_sparse_features
from tsvr_cli.io.columns.totals import drop_totals_row
from tsvr_cli.io.formats.detect import open_table
from tsvr_cli.io.formats.in_memory import make_in_memory_table
from tsvr_cli.io.formats.source import ByteSource, add_error_context
from tsvr_cli.io.options import DEFAULT_READ_OPTIONS, ReadOptions, validate_read_options
from tsvr_cli.io.parsing.raw_column import RawColumn
from tsvr_cli.io.parsing.table import NameResolver, RawTable, RowBlock, check_memory_limit
from tsvr_cli.io.parsing.tokens import quote_text
from tsvr_cli.linalg.sparse import concatenate_matrices
from tsvr_cli.text import escape_control_characters, format_count, format_list


@dataclass(frozen=True)
class FeatureBatch:
    """Consecutive rows of a file, converted to the training schema."""

    features: Matrix  # the columns of the schema, followed by the optional columns
    passthrough_columns: tuple[RawColumn, ...]  # the --keep columns, unconverted
    line_numbers: IndexArray


class PredictionReader:
    """Streams the rows of a file as `FeatureBatch` objects.

    The constructor opens the file and matches its columns, so that an incompatible file fails before any output.
    """

    def __init__(
        self,
        source: str,
        schema: Schema,
        options: ReadOptions = DEFAULT_READ_OPTIONS,
        passthrough_selectors: tuple[str, ...] = (),
        optional_columns: Sequence[Column] = (),
        target_names: Sequence[str] = (),
    ) -> None:
        """Open `source`, which is a path or "-" for stdin, to read the columns of `schema` with `options`.

        `passthrough_selectors` are the values of --keep. `optional_columns` are appended to the columns of `schema`,
        and are NaN if the file does not have them. The notes do not count missing values in `target_names`.
        """
        self._source, self._target_names = source, target_names
        options = validate_read_options(replace(options, na=(*schema.missing_tokens, *options.na)))
        with add_error_context(source), ExitStack() as exit_stack:
            file = ByteSource(source, options, exit_stack, is_streaming=True)
            self._matcher = _SchemaMatcher(
                open_table(file, schema),
                schema,
                options,
                passthrough_selectors,
                optional_columns,
                should_drop_totals=True,
            )
            self._exit_stack = exit_stack.pop_all()
        # Numbers and strings are distinct types.
        self.is_typed_format = not self._matcher.table.decimal_format.delimiter
        self.passthrough_names, self.row_noun = self._matcher.passthrough_names, self._matcher.table.row_noun

    def __iter__(self) -> Iterator[FeatureBatch]:
        with add_error_context(self._source), self._exit_stack:
            yield from self._matcher.read_batches()

    def format_notes(self) -> tuple[str, ...]:
        """Return notes for the user on the rows that have been read."""
        return tuple(map(escape_control_characters, self._matcher.format_notes(self._target_names)))

    def read_all_rows(self) -> FeatureBatch:
        """Read all rows as a single batch, and close the file."""
        with add_error_context(self._source), self._exit_stack:
            return self._matcher.read_all_rows()


def convert_in_memory_features(data: Any, schema: Schema, optional_columns: Sequence[Column] = ()) -> Matrix:
    """Convert the in-memory table `data` to a matrix with the columns of `schema`, followed by `optional_columns`."""
    with add_error_context("data"):
        # No limit, because `data` is already in memory.
        options = ReadOptions(na=schema.missing_tokens, memory=sys.maxsize)
        return (
            _SchemaMatcher(make_in_memory_table(data), schema, options, (), optional_columns).read_all_rows().features
        )


class _SchemaMatcher:
    """Matches the columns of `table` to `schema`, by name or else by position, and converts its blocks."""

    def __init__(
        self,
        table: RawTable,
        schema: Schema,
        options: ReadOptions,
        passthrough_selectors: Sequence[str],
        optional_columns: Sequence[Column],
        should_drop_totals: bool = False,
    ) -> None:
        self.table, self.schema, self.optional_columns = table, schema, optional_columns
        self.should_drop_totals = should_drop_totals
        self.totals_line_numbers: list[int] = []
        self.converter = ColumnConverter(table, options, is_training=False)
        self.feature_positions = self._match_columns_by_name() or self._match_columns_by_position()
        self.optional_positions = [self._find_optional_position(column) for column in optional_columns]
        names = list(table.column_names)
        if not table.has_header:
            for column, position in zip(schema.columns, self.feature_positions, strict=True):
                names[position] = column.name if schema.has_header else names[position]
        self.passthrough_positions = NameResolver(names).resolve_selectors("--keep", passthrough_selectors)
        self.passthrough_names = tuple(names[position] for position in self.passthrough_positions)
        self.missing_counts: Counter[str] = Counter()
        self.unknown_category_counts: Counter[str] = Counter()
        self.unknown_category_examples: dict[str, str] = {}

    def _find_optional_position(self, column: Column) -> int | None:
        """Return the position of the optional `column` in the table, or None if it is absent."""
        if self.table.has_header and self.schema.has_header:
            position = NameResolver(self.table.column_names).find_name(column.name)
            return None if position in self.feature_positions else position
        has_training_layout = (
            0 <= len(self.table.column_names) - self.schema.file_column_count <= self.table.trailing_blank_column_count
        )
        return column.file_index if has_training_layout else None

    def _match_columns_by_name(self) -> list[int]:
        """Return the position of each schema column by its name, or [] if the columns must be matched by position."""
        if not self.table.has_header:
            return []
        name_index = NameResolver(self.table.column_names)
        positions = [name_index.find_name(column.name) for column in self.schema.columns]
        # If the schema has both "T" and "t", a column "T" must not also match the absent "t".
        match_counts = Counter(
            dict(zip((column.name for column in self.schema.columns), positions, strict=True)).values()
        )
        missing_names = [
            column.name
            for column, position in zip(self.schema.columns, positions, strict=True)
            if position is None or (match_counts[position] > 1 and self.table.column_names[position] != column.name)
        ]
        if len(missing_names) == len(positions) and not self.schema.has_header:
            return []
        if missing_names:
            raise TsvrError(
                f"missing {format_count(len(missing_names), 'column')} that the model requires: "
                f"{escape_control_characters(format_list(missing_names))}. {name_index.format_available_names()}"
            )
        return [position for position in positions if position is not None]

    def _match_columns_by_position(self) -> list[int]:
        """Return the position of each schema column, inferring the layout from the number of columns.

        The supported layouts are the features only, the training file, and the training file without its targets.
        """
        schema, column_count = self.schema, len(self.table.column_names)
        training_positions = [column.file_index for column in schema.columns]
        feature_indices = {
            name: index for index, name in enumerate(dict.fromkeys(column.name for column in schema.columns))
        }
        target_positions = (schema.target_file_index, *schema.other_target_indices)
        non_target_count = schema.file_column_count - len(target_positions)
        layouts = {
            schema.file_column_count: training_positions,
            non_target_count: [
                position - sum(position > target_position for target_position in target_positions)
                for position in training_positions
            ],
            len(feature_indices): [feature_indices[column.name] for column in schema.columns],
        }
        # The layout without targets does not apply if the schema includes the target, as it does for scoring.
        if schema.target_file_index in training_positions and len(feature_indices) != non_target_count:
            del layouts[non_target_count]
        for candidate_count in range(column_count, column_count - self.table.trailing_blank_column_count - 1, -1):
            if candidate_count in layouts:
                if candidate_count == non_target_count > len(feature_indices):
                    self.table.notes.append(
                        "Matched the columns by position, assuming the layout of the training file without its target."
                    )
                return layouts[candidate_count]
        raise TsvrError(
            f"cannot match {format_count(column_count, 'column')} by position: expected {len(feature_indices):,} "
            f"({escape_control_characters(format_list(list(feature_indices)))}), or {schema.file_column_count:,} as in "
            "the training file." + (" Add a header, or check --delimiter." if schema.has_header else "")
        )

    def read_batches(self) -> Iterator[FeatureBatch]:
        """Yield one batch per block of the table. A sparse table stays sparse if all features are numeric."""
        if self.table.read_sparse_blocks and self.schema.is_all_numeric and not self.optional_columns:
            for matrix, line_numbers in self.table.read_sparse_blocks():
                features, missing_counts = select_sparse_features(
                    self.table, matrix, self.feature_positions, line_numbers
                )
                self._record_missing_counts(missing_counts)
                yield FeatureBatch(
                    features, tuple(map(RawColumn, matrix[:, self.passthrough_positions].toarray().T)), line_numbers
                )
            return
        matched_columns = list(zip(self.schema.columns, self.feature_positions, strict=True))
        text_positions = {
            *self.passthrough_positions,
            *(position for column, position in matched_columns if column.kind != "number"),
        }
        positions = {
            *self.feature_positions,
            *self.passthrough_positions,
            *(position for position in self.optional_positions if position is not None),
        }
        if self.should_drop_totals and self.schema.target_name in (column.name for column, _ in matched_columns):
            # The first column may label a totals row. Only scoring reads it, to avoid parsing identifiers in `predict`.
            positions.add(0)
        if self.should_drop_totals and self.schema.target_name in self.table.column_names:
            # The target's sum is evidence of a totals row.
            positions.add(self.table.column_names.index(self.schema.target_name))
        blocks = self.table.read_blocks(sorted(positions), text_positions)
        if self.should_drop_totals:
            blocks = drop_totals_row(
                blocks, {position: column.categories for column, position in matched_columns}, self.totals_line_numbers
            )
        for block in blocks:
            yield FeatureBatch(
                self._convert_block(block),
                tuple(block.columns[position] for position in self.passthrough_positions),
                block.line_numbers,
            )

    def read_all_rows(self) -> FeatureBatch:
        """Return all rows as a single batch. Raise TsvrError if that would exceed the memory limit."""
        batches, size_bytes = [], 0
        for batch in self.read_batches():
            batches.append(batch)
            # Three copies are counted: the batches, their concatenation, and the subset of rows with a target.
            check_memory_limit(
                size_bytes := size_bytes + 8 * (3 * batch.features.size + 16 * len(batch.line_numbers)),
                self.converter.options.memory,
            )
        return FeatureBatch(
            concatenate_matrices(
                [
                    np.empty((0, len(self.feature_positions) + len(self.optional_positions))),
                    *(batch.features for batch in batches),
                ],
                axis=0,
            ),
            tuple(map(RawColumn.concatenate, zip(*(batch.passthrough_columns for batch in batches), strict=True))),
            np.concatenate([np.empty(0, np.intp), *(batch.line_numbers for batch in batches)]),
        )

    def _convert_block(self, block: RowBlock) -> Array:
        """Return the feature matrix of `block`, and count its missing values and unknown categories."""
        features = np.empty(
            (len(block.line_numbers), len(self.feature_positions) + len(self.optional_positions)), order="F"
        )
        for column, position, values in zip(self.schema.columns, self.feature_positions, features.T, strict=False):
            values[:] = self.converter.convert_column(block.columns[position], column, block.line_numbers)
            if column.kind == "category" and len(unknown_indices := np.flatnonzero(values < 0)):
                text = block.columns[position].to_token_column()
                self.unknown_category_counts[column.name] += len(unknown_indices)
                self.unknown_category_examples.setdefault(column.name, text.tokens[text.codes[unknown_indices[0]]])
        for column, optional_position, values in zip(
            self.optional_columns, self.optional_positions, features.T[len(self.feature_positions) :], strict=True
        ):
            values[:] = (
                np.nan
                if optional_position is None
                else self.converter.convert_column(block.columns[optional_position], column, block.line_numbers)
            )
        self.converter.invalid_values.raise_if_invalid()
        self._record_missing_counts(np.isnan(features[:, : len(self.feature_positions)]).sum(axis=0))
        return features

    def _record_missing_counts(self, missing_counts: IndexArray) -> None:
        self.missing_counts.update(
            {self.schema.columns[index].name: int(missing_counts[index]) for index in np.flatnonzero(missing_counts)}
        )

    def format_notes(self, target_names: Sequence[str]) -> Iterator[str]:
        """Yield notes on the rows that have been read. Missing values in `target_names` are not reported."""
        yield from self.table.notes
        for line_number in self.totals_line_numbers:
            yield f"Excluded the totals row ({self.table.row_noun} {line_number})."
        yield from self.converter.invalid_values.format_notes()
        for name in target_names:
            del self.missing_counts[name]
        if self.missing_counts:
            details = [f"{name} ({count:,})" for name, count in self.missing_counts.items()]
            yield (
                f"Imputed {format_count(self.missing_counts.total(), 'missing value')} from the training data: "
                f"{format_list(details)}."
            )
        if self.unknown_category_counts:
            details = [
                f"{name} ({count:,}, such as {quote_text(self.unknown_category_examples[name])})"
                for name, count in self.unknown_category_counts.items()
            ]
            yield (
                f"Found {format_count(self.unknown_category_counts.total(), 'value')} with a category not seen in "
                f"training: {format_list(details)}."
            )
