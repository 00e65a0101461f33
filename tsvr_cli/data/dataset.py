"""Parsed datasets, their column schemas, and the rules for storing and scaling sparse feature matrices."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from math import prod
from typing import Literal, Self

import numpy as np

from tsvr_cli.arrays import Array, IndexArray, Matrix
from tsvr_cli.data.series import SeriesSpec
from tsvr_cli.data.time_zone import TimeZone
from tsvr_cli.linalg.sparse import is_sparse

# A matrix with this many columns and this low a density typically holds token counts, tags or fingerprints.
# A matrix with fewer columns is solved faster, and exactly, in dense form.
MIN_HIGH_DIMENSIONAL_COLUMNS, MAX_HIGH_DIMENSIONAL_DENSITY = 1000, 0.05
# Sparse input also stays sparse if its dense form takes at least 512 MiB and its sparse form less than half of that.
MIN_LARGE_MATRIX_ELEMENTS, MAX_LARGE_MATRIX_DENSITY = 2**26, 0.25
SHRINKAGE_PSEUDOCOUNT = 100  # the non-zero count at which a column's scale and the median scale have equal weight

type ColumnType = Literal["number", "boolean", "date", "time", "category"]


@dataclass(frozen=True, slots=True)
class ColumnFormat:
    """The text format of a column, as inferred from the training file. An empty string means undetermined."""

    decimal_separator: str = ""  # the decimal separator, which also applies to other files with the same `delimiter`
    delimiter: str = ""
    unit: str = ""
    has_magnitude_suffixes: bool = False  # whether the suffixes K and M denote thousands and millions
    date_order: str = ""  # "dmy" or "mdy"
    has_compact_dates: bool = False  # whether dates have no separators, as in 20240131 or 202401
    time_zone: TimeZone | None = None  # None if no date had a UTC offset
    is_utc: bool = False  # whether dates are parsed as UTC instants instead of local times


DEFAULT_COLUMN_FORMAT = ColumnFormat()


@dataclass(frozen=True, slots=True)
class Column:
    """The name, type and format of one column.

    Dates are stored as days since 1970, times as hours, and categorical values as indices into `categories`.
    """

    name: str
    kind: ColumnType = "number"
    categories: tuple[str, ...] = ()
    file_index: int = 0  # the zero-based column index in the training file
    format: ColumnFormat = DEFAULT_COLUMN_FORMAT
    # Training tokens not in `categories`, for export.
    alternative_tokens: tuple[str, ...] = field(default=(), compare=False)

    def with_utc(self, is_utc: bool) -> Self:
        """Return a copy of this date column that is parsed as UTC instants if `is_utc`, otherwise as local times."""
        return replace(self, format=replace(self.format, is_utc=is_utc))


@dataclass(frozen=True)
class Schema:
    """The layout of a training file, which a model stores in order to parse prediction data consistently."""

    columns: tuple[Column, ...]
    target_name: str
    target_file_index: int
    file_column_count: int  # the number of columns in the training file, including unused columns
    has_header: bool = True  # whether the training file had a header
    missing_tokens: tuple[str, ...] = ()  # the values of --na at training time
    target_kind: ColumnType = "number"
    target_format: ColumnFormat = DEFAULT_COLUMN_FORMAT
    libsvm_index_base: int | None = None  # the first feature index of a LIBSVM training file; None for other formats
    other_target_indices: tuple[int, ...] = ()  # the column indices of the other targets in the training file

    @property
    def is_all_numeric(self) -> bool:
        """Whether every feature column is numeric or Boolean."""
        return all(column.kind in ("number", "boolean") for column in self.columns)

    @property
    def target_column(self) -> Column:
        return Column(self.target_name, self.target_kind, file_index=self.target_file_index, format=self.target_format)


def merge_schemas(schemas: Sequence[Schema]) -> Schema:
    """Return a schema with the union of the columns of `schemas`, which belong to the targets of one file.

    Targets with different rows can have different categories for a column, which then occurs once for each variant.
    """
    if all(schema.columns == schemas[0].columns for schema in schemas):
        return schemas[0]
    columns = dict.fromkeys(column for schema in schemas for column in schema.columns)
    return replace(schemas[0], columns=tuple(sorted(columns, key=lambda column: column.file_index)))


def select_schema_columns(merged_schema: Schema, schema: Schema, values: Matrix) -> Matrix:
    """Return the columns of `schema` from `values`, whose leading columns are those of `merged_schema`."""
    if schema.columns == merged_schema.columns:
        return values if values.shape[1] == len(schema.columns) else values[:, : len(schema.columns)]
    index_by_column = {column: j for j, column in enumerate(merged_schema.columns)}
    return values[:, [index_by_column[column] for column in schema.columns]]


@dataclass(frozen=True)
class Dataset:
    """Labeled rows for one target. `features` has one column for each column of `schema`, with NaN where missing."""

    schema: Schema
    features: Matrix
    target: Array
    weights: Array | None = None
    groups: IndexArray | None = None  # rows with equal codes belong to the same group
    order_keys: Array | None = None  # the chronological sort key of each row
    name: str = "data"
    duplicate_ids: IndexArray | None = None  # rows with equal codes are duplicates
    line_numbers: IndexArray | None = None  # the position of each row in the source file
    row_noun: str = "row"  # the noun for `line_numbers` in messages: "row" or "line"
    gap_row_count: int = 0  # the number of rows that an expanding-window split excludes before its test rows (--gap)
    series: SeriesSpec | None = None
    # The date columns that contribute calendar features but no linear trend.
    calendar_only_indices: tuple[int, ...] = ()
    order_column: Column | None = None  # the source column of `order_keys`

    def __len__(self) -> int:
        return len(self.target)

    @cached_property
    def row_weights(self) -> Array:
        """The sample weights, or ones if `weights` is None."""
        return np.ones(len(self)) if self.weights is None else self.weights

    @property
    def split_group_ids(self) -> IndexArray:
        """A consecutive integer ID for each row. Rows with equal IDs must be assigned to the same fold."""
        keys = next((codes for codes in (self.order_keys, self.groups, self.duplicate_ids) if codes is not None), None)
        return np.arange(len(self)) if keys is None else np.unique(keys, return_inverse=True)[1]

    @property
    def is_univariate(self) -> bool:
        """Whether there is exactly one feature, which is not categorical, and the dataset is not a time series."""
        return len(self.schema.columns) == 1 and self.schema.columns[0].kind != "category" and not self.series

    def take_without_features(self, row_indices: IndexArray | slice = slice(None)) -> Self:
        """Return the rows at `row_indices` with an empty feature matrix, which is sufficient to compute splits."""
        return replace(self, features=np.empty((len(self), 0))).take(row_indices)

    def take(self, row_indices: IndexArray | slice) -> Self:
        """Return a dataset of the rows at `row_indices`."""
        return replace(
            self,
            features=self.features[row_indices],
            target=self.target[row_indices],
            weights=None if self.weights is None else self.weights[row_indices],
            groups=None if self.groups is None else self.groups[row_indices],
            order_keys=None if self.order_keys is None else self.order_keys[row_indices],
            duplicate_ids=None if self.duplicate_ids is None else self.duplicate_ids[row_indices],
            line_numbers=None if self.line_numbers is None else self.line_numbers[row_indices],
        )


def is_high_dimensional_sparse(shape: tuple[int, ...], nonzero_count: int) -> bool:
    """Return whether a matrix of `shape` has enough columns, and a low enough density, to be treated as sparse.

    The density is `nonzero_count` divided by the number of elements.
    """
    return shape[1] >= MIN_HIGH_DIMENSIONAL_COLUMNS and nonzero_count <= MAX_HIGH_DIMENSIONAL_DENSITY * prod(shape)


def should_remain_sparse(shape: tuple[int, ...], nonzero_count: int) -> bool:
    """Return whether a sparse input matrix of `shape` with `nonzero_count` non-zeros should remain sparse."""
    element_count = prod(shape)
    return is_high_dimensional_sparse(shape, nonzero_count) or (
        element_count >= MIN_LARGE_MATRIX_ELEMENTS and nonzero_count <= MAX_LARGE_MATRIX_DENSITY * element_count
    )


def count_nonzeros(features: Matrix) -> int:
    return int(np.count_nonzero(features.data if is_sparse(features) else features))


def should_encode_as_sparse(dataset: Dataset) -> bool:
    """Return whether the features of `dataset` should be encoded as a sparse matrix.

    For high-dimensional data, the result depends only on the values, so CSV and LIBSVM input give the same model.
    """
    features = dataset.features
    if is_sparse(features):
        return should_remain_sparse(features.shape, count_nonzeros(features))
    is_eligible = features.shape[1] >= MIN_HIGH_DIMENSIONAL_COLUMNS and dataset.schema.is_all_numeric
    return is_eligible and is_high_dimensional_sparse(features.shape, count_nonzeros(features))


def compute_sparse_scaling_variances(stds: Array, densities: Array, row_count: int) -> Array:
    """Return the variance to which each sparse column is scaled, given `densities`, its fraction of non-zero rows.

    Standardization would give a token that occurs once the same variance as any other token, which causes overfitting.
    Instead, the non-zeros are scaled to unit magnitude. A few non-zeros estimate the scale of a column poorly, so the
    scale of a low-density column is shrunk towards the median over all columns. `stds` holds the standard deviation of
    each column over `row_count` rows.
    """
    is_nonconstant = stds > 0
    squared_scales = stds**2 / np.where(is_nonconstant, densities, 1)
    median_squared_scale = np.median(squared_scales[is_nonconstant]) if is_nonconstant.any() else 1.0
    shrinkage = np.where(densities < 0.5, SHRINKAGE_PSEUDOCOUNT / (densities * row_count + SHRINKAGE_PSEUDOCOUNT), 0)
    return stds**2 / np.where(is_nonconstant, squared_scales + shrinkage * (median_squared_scale - squared_scales), 1)


def extract_dense_columns(features: Matrix) -> tuple[IndexArray, Array]:
    """Return the indices and values of all columns of dense `features`, or of sparse columns with density >= 0.5."""
    if not is_sparse(features):
        return np.arange(features.shape[1]), features
    column_indices = np.flatnonzero(np.bincount(features.indices, minlength=features.shape[1]) >= features.shape[0] / 2)
    return column_indices, features[:, column_indices].toarray()
