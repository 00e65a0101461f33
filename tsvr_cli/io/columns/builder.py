"""Build the data set of one target from raw columns: select its rows, infer column types and convert the values."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from tsvr_cli.arrays import Array, IndexArray, Matrix
from tsvr_cli.data.dataset import Column, ColumnFormat, Dataset, Schema
from tsvr_cli.errors import TsvrError
from tsvr_cli.io.columns.categories import (
    extract_categories,
    has_case_variants,
    make_lazy_residuals,
    merge_case_variants,
)
from tsvr_cli.io.columns.conversion import ColumnConverter, select_sparse_features
from tsvr_cli.io.columns.read_log import ReadLog
from tsvr_cli.io.columns.roles import ColumnRoles
from tsvr_cli.io.columns.time_index import attach_series
from tsvr_cli.io.columns.totals import has_totals_row
from tsvr_cli.io.columns.type_inference import (
    classify_identifier,
    has_compact_dates,
    infer_column_type,
    is_compact_date_format,
    is_high_cardinality,
)
from tsvr_cli.io.options import ReadOptions
from tsvr_cli.io.parsing.raw_column import RawColumn, TokenColumn
from tsvr_cli.io.parsing.table import RawTable
from tsvr_cli.io.parsing.tokens import make_lookup_key, quote_text
from tsvr_cli.preprocessing.duplicates import mark_duplicates
from tsvr_cli.text import escape_control_characters, format_count, format_list

MAX_CATEGORY_COUNT = 1_000_000


@dataclass(frozen=True)
class LoadedTable:
    """The state that the builders of all targets of one file share."""

    table: RawTable
    roles: ColumnRoles
    options: ReadOptions
    line_numbers: IndexArray
    column_count: int
    sparse_matrix: Matrix | None  # all columns, if the table is read in sparse form


class DatasetBuilder:
    """Builds the `Dataset` of one target.

    The constructor converts the target and the weights, which determine `row_indices`. `column_blocks` maps each column
    position to its raw blocks; entries are removed as they are converted, to release memory.
    """

    def __init__(
        self, loaded_table: LoadedTable, column_blocks: dict[int, list[RawColumn]], target_position: int
    ) -> None:
        self.loaded_table = loaded_table
        self.column_blocks = column_blocks
        self.table = loaded_table.table
        self.roles = loaded_table.roles
        self.converter = ColumnConverter(self.table, loaded_table.options, is_training=True)
        self.read_log = ReadLog()
        self.row_indices = np.arange(len(loaded_table.line_numbers))
        self.line_numbers = loaded_table.line_numbers
        self.converted_features: tuple[tuple[Column, ...], Matrix] | None = None
        # A table with only a time column and a target can only be a time series.
        has_only_time = (
            loaded_table.sparse_matrix is None
            and self.roles.order_position is not None
            and not self.roles.select_features(target_position, column_blocks)
        )
        self.is_series = self.roles.is_series or has_only_time
        if loaded_table.sparse_matrix is None:
            self._drop_totals_row(target_position)
        self.target_column, self.target, self.weights = self._convert_target_and_weights(target_position)

    def build_dataset(self, name: str, primary_builder: DatasetBuilder) -> Dataset:
        """Convert the remaining columns and return the data set called `name`.

        `primary_builder` is the first builder with the same `row_indices`, possibly `self`. Its feature matrix is
        reused, so it must be built first.
        """
        roles, table, target_column, role_options = self.roles, self.table, self.target_column, self.roles.options
        _, groups = self._convert_required_column(roles.group_position, "--group", is_categorical=True)
        order_column, order = self._convert_required_column(roles.order_position, "--order")
        columns, features = self.converted_features = primary_builder.converted_features or self._convert_features()
        self.converter.invalid_values.raise_if_invalid(feature_names=[column.name for column in columns])
        self.column_blocks.clear()
        if any(column.categories and has_case_variants(column) for column in columns):
            # Merging modifies the codes in place, and its result depends on the target.
            features = features.copy() if len(roles.target_positions) > 1 else features
            columns = self._merge_case_variants(columns, features, self.target)
        schema = Schema(
            columns,
            target_column.name,
            target_column.file_index,
            self.loaded_table.column_count,
            table.has_header,
            self.loaded_table.options.na,
            target_column.kind,
            target_column.format,
            table.libsvm_index_base,
            tuple(position for position in roles.target_positions if position != target_column.file_index),
        )
        group_codes = None if groups is None else groups.astype(np.intp)
        dataset = Dataset(schema, features, self.target, self.weights, group_codes, order, name)
        dataset = replace(
            dataset,
            line_numbers=self.line_numbers,
            row_noun=table.row_noun,
            gap_row_count=role_options.gap,
            order_column=order_column,
        )
        if not self.is_series:
            return mark_duplicates(dataset)
        time_index = next(index for index, column in enumerate(columns) if column.file_index == roles.order_position)
        return attach_series(
            dataset,
            time_index,
            columns[time_index].kind == "date" and roles.order_position not in roles.dropped_positions,
            role_options,
            self.loaded_table.options.memory,
        )

    def _convert_features(self) -> tuple[tuple[Column, ...], Matrix]:
        """Return the feature columns and the feature matrix. For a time series, they include the time column."""
        roles, target_position = self.roles, self.target_column.file_index
        if self.loaded_table.sparse_matrix is not None:
            return self._convert_sparse_features(
                self.loaded_table.sparse_matrix[self.row_indices],
                roles.select_features(target_position, roles.required_positions),
            )
        positions = roles.select_features(target_position, self.column_blocks)
        if roles.order_position is not None and self.is_series:
            positions = sorted({*positions, roles.order_position})
        return self._convert_dense_features(positions)

    def _merge_case_variants(self, columns: Sequence[Column], features: Array, target: Array) -> tuple[Column, ...]:
        """Return `columns` with case variants merged, except in declared categories. Update `features` in place.

        The residuals of `target` are used to test whether the variants of a category differ.
        """
        merged_columns, get_residuals = list(columns), make_lazy_residuals(columns, features, target)
        for index, column in enumerate(columns):
            if column.categories and column.file_index not in self.table.categorical_indices:
                merged_columns[index], descriptions = merge_case_variants(column, features[:, index], get_residuals)
                self.read_log.category_merges += (
                    [f"{column.name} ({format_list(descriptions, 3)})"] if descriptions else []
                )
        return tuple(merged_columns)

    def _drop_totals_row(self, target_position: int) -> None:
        if (
            len(self.row_indices) >= 4
            and target_position in self.column_blocks
            and has_totals_row(list(self.column_blocks.values())[:50], self.column_blocks[target_position])
        ):
            self.read_log.exclusions.append(f"the totals row ({self.table.row_noun} {self.line_numbers[-1]})")
            self.row_indices, self.line_numbers = self.row_indices[:-1], self.line_numbers[:-1]

    def _filter_rows(self, row_mask: np.ndarray, reason: str) -> None:
        """Exclude the rows in which `row_mask` is false, and log their count with `reason`."""
        if not row_mask.all():
            self.read_log.exclusions.append(f"{format_count(int((~row_mask).sum()), 'row')} {reason}")
            self.row_indices, self.line_numbers = self.row_indices[row_mask], self.line_numbers[row_mask]

    def _convert_target_and_weights(self, position: int) -> tuple[Column, Array, Array | None]:
        """Return the target column at `position`, its values and the weights.

        Rows with a missing target or weight 0 are excluded.
        """
        column, target = self.converter.to_instants(*self._convert_column(position, should_detect_compact_dates=False))
        if column.kind == "category":
            example = max(self._join_blocks(position).to_token_column().tokens[:5], key=len)
            raise TsvrError(
                f"the target {quote_text(column.name)} contains text such as {quote_text(example)}, but regression "
                "requires a numeric target. Choose another column with --target. "
                f"{self.roles.name_index.format_available_names()}"
            )
        target = np.array(target)
        has_target = ~np.isnan(target)
        if not has_target.any():
            raise TsvrError(f"the target {quote_text(column.name)} has no values. Choose another column with --target.")
        self._filter_rows(has_target, "with a missing target")
        _, weights = self._convert_required_column(self.roles.weight_position, "--weights")
        if weights is None:
            return column, target[has_target], None
        weight_column, min_index = Column(self.table.column_names[self.roles.weight_position or 0]), weights.argmin()
        if weights[min_index] < 0:
            self.converter.raise_cell_error(
                weight_column,
                self.line_numbers[min_index],
                f"{weights[min_index]:g}",
                "is negative, but --weights requires values >= 0.",
            )
        if not weights.any():
            raise TsvrError(
                f"all weights in {quote_text(weight_column.name)} are 0. Choose another column for --weights."
            )
        self._filter_rows(weights > 0, "with weight 0")
        return column, target[has_target][weights > 0], weights[weights > 0]

    def _convert_required_column(
        self, position: int | None, option: str, is_categorical: bool = False
    ) -> tuple[Column | None, Array | None]:
        """Return the column that `option` selects and its values, or (None, None) if `position` is None.

        Raise TsvrError if the column has a missing value or a type that `option` does not accept. If `is_categorical`,
        the column is converted to categories.
        """
        if position is None:
            return None, None
        column, values = self.converter.to_instants(
            *self._convert_column(
                position, is_categorical, is_forced=True, should_detect_compact_dates=option == "--order"
            )
        )
        allowed_kinds = {"--weights": ("number", "boolean"), "--order": ("number", "date", "time")}.get(option)
        if allowed_kinds and column.kind not in allowed_kinds:
            expected_types = "numbers" if option == "--weights" else "numbers, dates or times"
            raise TsvrError(
                f"{option} requires a column of {expected_types}, but {quote_text(column.name)} has type {column.kind}."
            )
        values = np.array(values)
        if is_categorical and position not in self.table.categorical_indices:
            merge_case_variants(column, values, get_residuals=None)
        if (is_missing := np.isnan(values)).any():
            if self.converter.invalid_values.counts[column.name]:
                self.converter.invalid_values.raise_if_invalid()
            location = self.table.format_location(self.line_numbers[is_missing.argmax()], column.name)
            raise TsvrError(
                f"{location}: the value is missing, but {option} requires a value in every row. "
                "Add the value or remove the row."
            )
        return column, values

    def _join_blocks(self, position: int, out: Array | None = None) -> RawColumn:
        """Return the selected rows of the raw column at `position`. `out` is an optional buffer for its values."""
        if len(self.row_indices) == len(self.loaded_table.line_numbers):
            return RawColumn.concatenate(self.column_blocks[position], out)
        return RawColumn.concatenate(self.column_blocks[position])[self.row_indices]

    def _convert_column(
        self,
        position: int,
        is_categorical: bool = False,
        is_forced: bool = False,
        out: Array | None = None,
        should_detect_compact_dates: bool = True,
    ) -> tuple[Column, Array]:
        """Infer the type of the column at `position`, and return its description and numeric values.

        Free text yields a categorical column without categories, unless `is_categorical` or `is_forced` is true.
        Numbers such as 20240131 can be detected as dates only if `should_detect_compact_dates`. `out` is an optional
        output buffer for the concatenated blocks.
        """
        raw_column, name, converter = (
            self._join_blocks(position, out),
            self.table.column_names[position],
            self.converter,
        )
        is_declared = position in self.table.categorical_indices
        kind, notation = infer_column_type(raw_column, converter.missing_tokens, self.table.decimal_format)
        if kind == "number" and should_detect_compact_dates and not is_categorical:
            is_series_time = position == self.roles.order_position and self.is_series
            if (is_series_time and is_compact_date_format(raw_column)) or has_compact_dates(
                raw_column, name, converter.missing_tokens
            ):
                kind, notation = "date", ColumnFormat(has_compact_dates=True)
        # Declared categories such as yes/no are read as Boolean, as they are in a format without declarations.
        if kind != "category" and (not is_categorical or (kind == "boolean" and is_declared and not is_forced)):
            column = Column(name, kind, file_index=position, format=notation)
            values = converter.convert_column(raw_column, column, self.line_numbers)
            return converter.attach_notation(column), values
        text = raw_column.to_token_column()
        if not (is_categorical or is_forced) and self._is_free_text(text):
            return Column(name, "category", file_index=position), np.zeros(len(text))
        if len(text.tokens) > MAX_CATEGORY_COUNT:
            raise TsvrError(
                f"{quote_text(name)} has {len(text.tokens):,} categories, which exceeds the limit of "
                f"{MAX_CATEGORY_COUNT:,}."
            )
        column = Column(
            name,
            "category",
            extract_categories(text, converter.category_missing_tokens, converter.user_missing_tokens, is_declared),
            position,
        )
        column = replace(column, alternative_tokens=tuple(sorted(set(text.tokens) - {"", *column.categories})))
        return column, converter.convert_column(RawColumn(text=text), column, self.line_numbers)

    def _is_free_text(self, text: TokenColumn) -> bool:
        """Return whether nearly all non-missing values of `text` are distinct, ignoring case and spacing."""
        missing_tokens = self.converter.category_missing_tokens
        token_counts = text.count_occurrences()[
            [token.strip().casefold() not in missing_tokens for token in text.tokens]
        ]
        if not is_high_cardinality(len(token_counts), int(token_counts.sum())):
            return False
        sample = text.tokens[:: len(text.tokens) // 5000 + 1]  # estimates the distinct fraction after normalization
        return is_high_cardinality(
            len(token_counts) * len(set(map(make_lookup_key, sample))) // len(sample), int(token_counts.sum())
        )

    def _convert_dense_features(self, positions: Sequence[int]) -> tuple[tuple[Column, ...], Array]:
        """Convert the columns at `positions`, excluding empty, free-text and identifier columns."""
        features = np.empty((len(self.row_indices), len(positions)), order="F")
        columns: list[Column] = []
        first_position = min(self.column_blocks) if self.table.has_header else None
        for position in positions:
            buffer = features[:, len(columns)]
            is_forced = position in self.roles.forced_positions or position == self.roles.order_position
            column, values = self._convert_column(
                position, position in self.roles.categorical_positions, is_forced, buffer
            )
            del self.column_blocks[position]
            missing_count = np.count_nonzero(np.isnan(values))
            if missing_count == len(values):
                exclusion_reason: str | None = "empty"
            elif column.kind == "category" and not column.categories:
                exclusion_reason = "text that is unique in nearly every row"
            else:
                header_name = self.table.header[position]
                exclusion_reason = (
                    None
                    if is_forced
                    else classify_identifier(header_name, position == first_position, column.kind, values)
                )
            if exclusion_reason:
                self.read_log.exclusions.append(f"{column.name} ({exclusion_reason})")
                continue
            if values is not buffer:
                buffer[:] = values
            columns.append(column)
            self.read_log.missing_counts |= {column.name: int(missing_count)} if missing_count else {}
        if not columns:
            details = (
                f" Excluded: {escape_control_characters(format_list(self.read_log.exclusions))}."
                if self.read_log.exclusions
                else ""
            )
            remedy = (
                "Check --delimiter, --drop and --features."
                if self.roles.order_position is None
                else "Pass --lags auto to use earlier target values as features."
            )
            raise TsvrError(f"the file has no feature columns, only the target.{details} {remedy}")
        return tuple(columns), features[:, : len(columns)]

    def _convert_sparse_features(self, matrix: Matrix, positions: Sequence[int]) -> tuple[tuple[Column, ...], Matrix]:
        features, missing_counts = select_sparse_features(self.table, matrix, positions, self.line_numbers)
        columns = tuple(Column(self.table.column_names[position], file_index=position) for position in positions)
        self.read_log.missing_counts = {
            columns[index].name: int(missing_counts[index]) for index in np.flatnonzero(missing_counts)
        }
        return columns, features
