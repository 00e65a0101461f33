"""Encoding of input columns as numeric features: imputation, missing indicators, standardization and categories.

All statistics come from the training rows only, and are computed in one pass.
"""

from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np

from tsvr_cli.arrays import Array, IndexArray, Matrix
from tsvr_cli.backend.base import get_backend
from tsvr_cli.backend.threads import split_rows
from tsvr_cli.data.calendar import CalendarEncoder, fit_calendar_encoder
from tsvr_cli.data.dataset import Dataset, compute_sparse_scaling_variances, count_nonzeros, is_high_dimensional_sparse
from tsvr_cli.errors import TsvrError
from tsvr_cli.linalg.sparse import (
    concatenate_matrices,
    get_entry_row_indices,
    is_sparse,
    to_dense,
    to_sparse,
    with_values,
)
from tsvr_cli.preprocessing.categories import OneHotEncoder, TargetEncoder, fit_category_encoder

MIN_RELATIVE_RANGE = 4e-15  # a column whose range is a smaller fraction of its magnitude is constant up to rounding
MAX_BLOCK_COLUMNS = 2048  # columns summed at a time, so that wide rows stay in the CPU cache
# An indicator of fewer missing values would add the errors of one or two rows to every prediction that uses it.
MIN_MISSING_COUNT_FOR_INDICATOR = 3


@np.errstate(all="ignore")
def compute_column_statistics(values: Array, weights: Array) -> Array:
    """Return the statistics of each column of `values` under the row `weights`, with shape (5, column_count).

    The rows are the mean, the standard deviation after mean imputation, the minimum, the maximum, and the total weight
    of the missing values. The standard deviation is not finite if a value is infinite or too large to square.
    """
    row_count, column_count = values.shape
    if column_count > MAX_BLOCK_COLUMNS:
        block_statistics = get_backend().parallel_map(
            lambda block: compute_column_statistics(values[:, block], weights),
            split_rows(column_count, MAX_BLOCK_COLUMNS),
        )
        return np.hstack(block_statistics)
    sample = values[:: 1 + row_count // 16]
    # Shifting by the sample mean avoids catastrophic cancellation in columns that are far from zero.
    origin = np.nansum(sample, axis=0) if np.isnan(sample).any() else sample.sum(axis=0)
    observed_counts = (~np.isnan(sample)).sum(axis=0)
    origin /= np.maximum(observed_counts, 1)
    origin[observed_counts == 0] = np.nan_to_num(np.fmax.reduce(values[:, observed_counts == 0], axis=0))

    @np.errstate(all="ignore")  # the error state is thread-local, and this function may run on another thread
    def summarize_block(block: slice) -> Array:
        shifted, missing_weight = values[block] - origin, np.zeros(column_count)
        minimum, maximum = np.fmin.reduce(shifted, axis=0), np.fmax.reduce(shifted, axis=0)
        weighted_sum = weights[block] @ shifted
        if np.isnan(weighted_sum).any():
            is_missing = np.isnan(shifted)
            shifted[is_missing] = 0
            weighted_sum, missing_weight = weights[block] @ shifted, weights[block] @ is_missing
        return np.array(
            [missing_weight, weighted_sum, weights[block] @ np.square(shifted, out=shifted), minimum, maximum]
        )

    summaries = np.array(
        get_backend().parallel_map(summarize_block, get_backend().split_blocks(row_count, column_count))
    )
    missing_weight, weighted_sum, sum_of_squares = summaries[:, :3].sum(axis=0)
    observed_weight = weights.sum() - missing_weight
    minimum = np.fmin.reduce(summaries[:, 3], axis=0) + origin
    maximum = np.fmax.reduce(summaries[:, 4], axis=0) + origin
    shifted_mean = weighted_sum / np.where(observed_weight > 0, observed_weight, 1)
    std = np.sqrt(np.maximum(sum_of_squares - shifted_mean * weighted_sum, 0) / weights.sum())
    is_varying = maximum - minimum > MIN_RELATIVE_RANGE * np.abs(origin)
    return np.array(
        [origin + shifted_mean, np.where(is_varying | ~np.isfinite(std), std, 0), minimum, maximum, missing_weight]
    )


@np.errstate(all="ignore")
def compute_sparse_column_statistics(matrix: Matrix, weights: Array) -> Array:
    """Return the five rows of `compute_column_statistics` for the sparse `matrix` and row `weights`, and a sixth.

    The sixth row is the weighted fraction of nonzero values.
    """
    (row_count, column_count), is_missing = matrix.shape, np.isnan(matrix.data)
    entry_weights, missing_weight = weights[get_entry_row_indices(matrix)], np.zeros(column_count)
    np.add.at(missing_weight, matrix.indices[is_missing], entry_weights[is_missing])
    is_nonzero = ~is_missing & (matrix.data != 0)
    column_indices, values = matrix.indices[is_nonzero], matrix.data[is_nonzero]
    entry_weights = entry_weights[is_nonzero]
    observed_weight = weights.sum() - missing_weight
    nonzero_weight = np.bincount(column_indices, entry_weights, column_count)
    weighted_sum = np.bincount(column_indices, entry_weights * values, column_count)
    mean = weighted_sum / np.where(observed_weight > 0, observed_weight, 1)
    nonzero_counts = np.bincount(column_indices, minlength=column_count)
    has_zeros = nonzero_counts + np.bincount(matrix.indices[is_missing], minlength=column_count) < row_count
    sum_of_squares = np.bincount(column_indices, entry_weights * (values - mean[column_indices]) ** 2, column_count)
    zero_weight = has_zeros * np.maximum(observed_weight - nonzero_weight, 0)
    std = np.sqrt((sum_of_squares + zero_weight * mean**2) / weights.sum())
    minimum, maximum = np.where(has_zeros, 0, np.nan), np.where(has_zeros, 0, np.nan)
    np.fmin.at(minimum, column_indices, values)
    np.fmax.at(maximum, column_indices, values)
    is_varying = maximum - minimum > MIN_RELATIVE_RANGE * np.abs(mean)
    std = np.where(is_varying | ~np.isfinite(std), std, 0)
    return np.array([mean, std, minimum, maximum, missing_weight, nonzero_weight / weights.sum()])


@dataclass(frozen=True)
class FeatureGroup:
    """Adjacent encoded features that represent one variable, and so share one scale in the learned kernel."""

    feature_slice: slice
    is_indicator: bool = False
    has_per_value_effects: bool = False  # each distinct value may have a separate effect, such as a day of the year

    @property
    def feature_count(self) -> int:
        return self.feature_slice.stop - self.feature_slice.start


@dataclass(frozen=True)
class FeatureEncoder:
    """Fitted transformation from input columns to encoded features.

    The features are, in order: the numeric columns as (x - center) * scale_factors, their missing indicators, the
    categorical features and the calendar features.
    """

    numeric_indices: IndexArray
    mean: Array
    std: Array
    minimum: Array
    maximum: Array
    missing_indicator_indices: IndexArray  # indices into `numeric_indices` of the columns that have a missing indicator
    missing_fractions: Array  # the weighted fraction of missing values in each of those columns
    one_hot_encoders: tuple[OneHotEncoder, ...]
    target_encoders: tuple[TargetEncoder, ...]
    calendar_encoders: tuple[CalendarEncoder, ...]
    should_standardize: bool
    # The variance of each column after scaling, for sparse data only. Sparse columns are not centered by the encoder.
    scaled_variances: Array | None = None

    @property
    def is_sparse(self) -> bool:
        return self.scaled_variances is not None

    @property
    def category_encoders(self) -> tuple[OneHotEncoder | TargetEncoder, ...]:
        return *self.one_hot_encoders, *self.target_encoders

    @property
    def column_encoders(self) -> tuple[OneHotEncoder | TargetEncoder | CalendarEncoder, ...]:
        """The category and calendar encoders, each of which maps one input column to a slice of the features."""
        return *self.category_encoders, *self.calendar_encoders

    @cached_property
    def center(self) -> Array:
        return self.mean if self.should_standardize and not self.is_sparse else np.zeros(len(self.mean))

    @cached_property
    def scale_factors(self) -> Array:
        """The multiplier of each numeric column. It is 0 for a column that is constant in the training rows."""
        is_varying = self.std > 0
        divisors = (
            self.std
            if self.scaled_variances is None
            else self.std / np.sqrt(np.where(is_varying, self.scaled_variances, 1))
        )
        return is_varying / np.where(is_varying & self.should_standardize, divisors, 1)

    @property
    def missing_indicator_slice(self) -> slice:
        """The slice of the encoded features that contains the missing indicators."""
        return slice(len(self.numeric_indices), len(self.numeric_indices) + len(self.missing_indicator_indices))

    @cached_property
    def encoder_slices(self) -> list[slice]:
        """The slice of the encoded features that each of `column_encoders` writes."""
        boundaries = np.cumsum(
            [self.missing_indicator_slice.stop, *(encoder.feature_count for encoder in self.column_encoders)]
        )
        return [slice(int(start), int(stop)) for start, stop in pairwise(boundaries)]

    @property
    def feature_count(self) -> int:
        return self.encoder_slices[-1].stop if self.column_encoders else self.missing_indicator_slice.stop

    @property
    def source_column_indices(self) -> IndexArray:
        """For each encoded feature, the index of the input column from which it is derived."""
        encoder_column_indices = (
            np.full(encoder.feature_count, encoder.column_index) for encoder in self.column_encoders
        )
        return np.concatenate(
            [self.numeric_indices, self.numeric_indices[self.missing_indicator_indices], *encoder_column_indices]
        )

    @property
    def feature_groups(self) -> list[FeatureGroup]:
        """One group for each numeric feature, missing indicator, categorical column and calendar cycle."""
        groups = [
            FeatureGroup(slice(j, j + 1), is_indicator=j >= self.missing_indicator_slice.start)
            for j in range(self.missing_indicator_slice.stop)
        ]
        for encoder, feature_slice in zip(self.column_encoders, self.encoder_slices, strict=True):
            if not isinstance(encoder, CalendarEncoder):
                groups.append(FeatureGroup(feature_slice, is_indicator=isinstance(encoder, OneHotEncoder)))
                continue
            start = feature_slice.start
            for cycle, feature_names in encoder.feature_names_by_cycle.items():
                groups.append(
                    FeatureGroup(slice(start, start + len(feature_names)), cycle in ("weekday", "hour"), cycle == "day")
                )
                start += len(feature_names)
        return groups

    @property
    def feature_means(self) -> Array:
        """The mean of each encoded feature over the training rows."""
        numeric_means = (self.mean - self.center) * self.scale_factors
        return np.concatenate(
            [numeric_means, self.missing_fractions, *(encoder.means for encoder in self.column_encoders)]
        )

    @property
    def indicator_fractions(self) -> Array:
        """The training mean of each missing indicator and each one-hot indicator."""
        return np.concatenate([self.missing_fractions, *(encoder.fractions for encoder in self.one_hot_encoders)])

    @property
    def total_variance(self) -> float:
        """The sum of the variances of the encoded features, where a target-encoded feature counts as 1."""
        fractions = self.indicator_fractions
        return float(
            np.sum((self.std * self.scale_factors) ** 2)
            + fractions @ (1 - fractions)
            + len(self.target_encoders)
            + sum(encoder.covariance.trace() for encoder in self.calendar_encoders)
        )

    def transform(self, features: Matrix) -> Matrix:
        """Encode `features` without an intercept column. The result is sparse if and only if `is_sparse` is true."""
        if not self.is_sparse:
            return self.transform_with_intercept(to_dense(features))[:, :-1]
        features = to_sparse(features)
        is_missing = np.isnan(features.data)
        scaled = with_values(
            features,
            np.where(is_missing, self.mean[features.indices], features.data) * self.scale_factors[features.indices],
        )
        if not len(self.missing_indicator_indices):
            return scaled
        missing_indicators = with_values(features, is_missing.astype(float))[:, self.missing_indicator_indices]
        missing_indicators.eliminate_zeros()
        return concatenate_matrices([scaled, missing_indicators], axis=1)

    def transform_with_intercept(self, features: Array) -> Array:
        """Encode dense `features` and append a column of ones. The result has `feature_count + 1` columns."""
        encoded = np.empty((len(features), self.feature_count + 1))

        def encode_block(block: slice) -> None:
            centered = (
                features[block, self.numeric_indices] if self.category_encoders else features[block]
            ) - self.center
            encoded[block, self.missing_indicator_slice] = np.isnan(centered[:, self.missing_indicator_indices])
            if np.isnan(centered.min(initial=0)):
                centered = np.where(np.isnan(centered), self.mean - self.center, centered)
            np.multiply(centered, self.scale_factors, out=encoded[block, : len(self.numeric_indices)])
            encoded[block, -1] = 1
            for encoder, feature_slice in zip(self.column_encoders, self.encoder_slices, strict=True):
                encoder.write_features(features[block, encoder.column_index], encoded[block, feature_slice])

        get_backend().run_blocks(encode_block, get_backend().split_blocks(len(features), self.feature_count, 2**17))
        return encoded


def fit_encoder(data: Dataset, should_standardize: bool, uses_sparse_format: bool = False) -> FeatureEncoder:
    """Fit an encoder to the features of `data`, which standardizes numeric columns if `should_standardize`.

    If `uses_sparse_format`, the encoded features are sparse. The target encoders have zero effects until
    `fit_target_encoders` estimates them from the target and the other features. Raise TsvrError if the variance of a
    column is not finite.
    """
    weights, columns = data.row_weights, data.schema.columns
    is_categorical = np.array([column.kind == "category" for column in columns])
    numeric_indices = np.flatnonzero(~is_categorical)
    category_encoders = [
        fit_category_encoder(j, data.features[:, j], weights, len(columns[j].categories))
        for j in np.flatnonzero(is_categorical).tolist()
    ]
    numeric_features = data.features[:, numeric_indices] if category_encoders else data.features
    scaled_variances = None
    if uses_sparse_format or is_sparse(numeric_features):
        mean, std, minimum, maximum, missing_weight, density = compute_sparse_column_statistics(
            to_sparse(numeric_features), weights
        )
        if uses_sparse_format:
            is_bag_of_words = is_high_dimensional_sparse(numeric_features.shape, count_nonzeros(numeric_features))
            scaled_variances = (
                compute_sparse_scaling_variances(std, density, len(data)) if is_bag_of_words else np.ones(len(density))
            )
    else:
        mean, std, minimum, maximum, missing_weight = compute_column_statistics(numeric_features, weights)
    if not np.isfinite(std).all():
        column_name = columns[numeric_indices[~np.isfinite(std)][0]].name
        raise TsvrError(
            f"the variance of column {column_name!r} overflows because its values are infinite or too large to square; "
            "rescale or drop the column"
        )
    std[np.isin(numeric_indices, data.calendar_only_indices)] = 0
    # A weight of 2 counts as two rows, but small weights do not make missing values rare.
    incomplete_indices = np.flatnonzero((missing_weight > 0) & ~np.isnan(minimum))
    missing_counts = np.maximum(
        missing_weight[incomplete_indices], np.isnan(to_dense(numeric_features[:, incomplete_indices])).sum(axis=0)
    )
    indicator_indices = incomplete_indices[missing_counts >= MIN_MISSING_COUNT_FOR_INDICATOR]
    calendar_encoders = (
        fit_calendar_encoder(j, data.features[:, j], weights)
        for j, column in enumerate(columns)
        if column.kind == "date"
    )
    return FeatureEncoder(
        numeric_indices,
        mean,
        std,
        minimum,
        maximum,
        indicator_indices,
        missing_weight[indicator_indices] / weights.sum(),
        tuple(encoder for encoder in category_encoders if isinstance(encoder, OneHotEncoder)),
        tuple(encoder for encoder in category_encoders if isinstance(encoder, TargetEncoder)),
        tuple(filter(None, calendar_encoders)),
        should_standardize,
        scaled_variances,
    )
