"""Detection and removal of outliers in training rows.

An outlier is one of a few values that lie far outside the range of the other values in their column, and that no other
column explains.
"""

from dataclasses import dataclass, replace

import numpy as np

from tsvr_cli.arrays import Array, IndexArray
from tsvr_cli.data.dataset import Column, Dataset, extract_dense_columns
from tsvr_cli.linalg.sparse import get_entry_row_indices, is_sparse

MIN_RELATIVE_DISTANCE = 20  # from an outlier to the nearest inlier, in multiples of the range of the inliers
MAX_OUTLIERS_PER_TAIL = 3
MIN_ROWS_PER_OUTLIER = 12
MAX_TAIL_ROWS, MIN_TAIL_ROWS = 10, 3  # order statistics from which the tail exponent is estimated
MAX_TAIL_P_VALUE = 5e-3  # of an outlier, under a power law fitted to the tail of the inliers
MAX_EXPLANATION_P_VALUE = 0.05  # of an association with another column, after Bonferroni correction


@dataclass(frozen=True)
class Outlier:
    """A removed value, with its column and its position in the input."""

    column: Column
    value: float
    location: str  # for example "line 9"


def remove_outliers(data: Dataset) -> tuple[Dataset, tuple[Outlier, ...]]:
    """Replace feature outliers with NaN, and drop the rows with target outliers. `data` must contain no test rows."""
    column_indices, features = extract_dense_columns(data.features)
    columns = [*(data.schema.columns[j] for j in column_indices), data.schema.target_column]
    candidates = find_extreme_values(features) + [
        (len(column_indices), row_indices) for _, row_indices in find_extreme_values(data.target[:, None])
    ]
    time_index = data.series.time_column_index if data.series else None
    candidates = [
        (j, row_indices) for j, row_indices in candidates if columns[j].kind != "category" and j != time_index
    ]
    if not candidates:
        return data, ()
    values = np.column_stack([features, data.target])
    is_categorical = np.array([column.kind == "category" for column in columns])
    is_outlier = np.zeros(values.shape, bool)
    for j, row_indices in candidates:
        is_above_median = values[row_indices, j] > np.nanmedian(values[:, j])
        for tail_indices in (row_indices[is_above_median], row_indices[~is_above_median]):
            tail_indices = _exclude_final_rows(tail_indices, data.order_keys)
            if len(tail_indices):
                is_outlier[tail_indices, j] = ~_is_explained(values, is_categorical, j, tail_indices)
    line_numbers = np.arange(1, len(data) + 1) if data.line_numbers is None else data.line_numbers
    outliers = tuple(
        Outlier(columns[j], float(values[i, j]), f"{data.row_noun} {line_numbers[i]}")
        for i, j in np.argwhere(is_outlier).tolist()
    )
    if is_outlier[:, :-1].any():
        cleaned_features = data.features.copy()
        for i, j in np.argwhere(is_outlier[:, :-1]).tolist():
            if is_sparse(cleaned_features):  # an implicit zero is not replaced
                entry_mask = (get_entry_row_indices(cleaned_features) == i) & (
                    cleaned_features.indices == column_indices[j]
                )
                cleaned_features.data[entry_mask] = np.nan
            else:
                cleaned_features[i, j] = np.nan
        data = replace(data, features=cleaned_features)
    return (data.take(np.flatnonzero(~is_outlier[:, -1])) if is_outlier[:, -1].any() else data), outliers


def _exclude_final_rows(row_indices: IndexArray, order: Array | None) -> IndexArray:
    """Return `row_indices` without the final rows by the sort keys `order`, if given, as they may be a level shift."""
    if order is None or not len(row_indices):
        return row_indices
    return row_indices[order[row_indices] < np.delete(order, row_indices).max()]


def _is_explained(values: Array, is_categorical: np.ndarray, column_index: int, row_indices: IndexArray) -> np.ndarray:
    """Return, for each extreme value `values[row_indices, column_index]`, whether another column explains it.

    `is_categorical` is the mask of the categorical columns of `values`.
    """
    tested_column, other_columns = values[:, column_index], np.delete(values, column_index, axis=1)
    is_categorical = np.delete(is_categorical, column_index)
    explained_mask = np.full(len(row_indices), _has_common_rare_values(other_columns, is_categorical, row_indices))
    for column, is_category_column in zip(other_columns.T, is_categorical, strict=True):
        explained_mask |= (
            _has_exclusive_category(column, row_indices)
            if is_category_column
            else _is_isolated(column, tested_column, row_indices)
        )
    return explained_mask


def _has_exclusive_category(codes: Array, row_indices: IndexArray) -> np.ndarray:
    """Return, for each of `row_indices`, whether its category occurs only in `row_indices`.

    The result is false for all rows if rare categories are common in `codes`.
    """
    _, inverse_indices, counts = np.unique(codes, return_inverse=True, return_counts=True)
    rare_fraction = np.mean(counts[inverse_indices] <= MAX_OUTLIERS_PER_TAIL)
    is_significant = rare_fraction <= max(MAX_EXPLANATION_P_VALUE, len(row_indices) / len(codes))
    return is_significant & ~np.isin(codes[row_indices], np.delete(codes, row_indices)) & ~np.isnan(codes[row_indices])


def _is_isolated(column: Array, tested_column: Array, row_indices: IndexArray) -> np.ndarray:
    """Return whether each of `column[row_indices]` is further from the other values of `column` than their range.

    This includes an indicator of a few rows. A value that is equal in `column` and `tested_column` is a sentinel
    value, and does not count.
    """
    inliers = np.delete(column, row_indices)
    inliers = inliers[~np.isnan(inliers)]
    if len(inliers) < MIN_ROWS_PER_OUTLIER - MAX_OUTLIERS_PER_TAIL:
        return np.zeros(len(row_indices), bool)
    minimum, maximum = inliers.min(), inliers.max()
    distances = np.maximum(minimum - column[row_indices], column[row_indices] - maximum)
    return (distances > maximum - minimum) & (column[row_indices] != tested_column[row_indices])


def _has_common_rare_values(other_columns: Array, is_categorical: np.ndarray, row_indices: IndexArray) -> bool:
    """Return whether the k > 1 `row_indices` share one column's tail, a rare value, or rare values in two columns.

    The columns are `other_columns`, and those in the mask `is_categorical` have no tails. Random rows all fall in a
    given tail that contains a fraction f of the rows with probability f^k. They all have the value of the first of
    them, whose frequency is f, with probability f^(k - 1).
    """
    if len(row_indices) < 2:
        return False
    column_count, selected_rows = other_columns.shape[1], other_columns[row_indices]
    tail_fractions = np.minimum(
        (other_columns >= selected_rows.min(axis=0)).mean(axis=0),
        (other_columns <= selected_rows.max(axis=0)).mean(axis=0),
    )
    tail_fractions = tail_fractions[~is_categorical & ~np.isnan(selected_rows).any(axis=0)]
    p_values = [2 * column_count * tail_fractions.min(initial=1) ** len(row_indices)]
    match_mask = (other_columns == selected_rows[0])[:, (selected_rows == selected_rows[0]).all(axis=0)]
    rarest_mask = match_mask[:, np.argsort(match_mask.mean(axis=0))[:2]]
    p_values += [
        column_count**size / size * rarest_mask[:, :size].all(axis=1).mean() ** (len(row_indices) - 1)
        for size in range(1, rarest_mask.shape[1] + 1)
    ]
    return bool(min(p_values) < MAX_EXPLANATION_P_VALUE)


def find_extreme_values(values: Array) -> list[tuple[int, IndexArray]]:
    """Return the index of each column of `values` that has extreme values, with the indices of their rows."""
    if len(values) < MIN_ROWS_PER_OUTLIER:
        return []
    # The interquartile range of a sample is smaller than the range of the inliers, so this filter misses no column.
    sample = np.sort(values[:: 1 + len(values) // 64], axis=0)
    counts, column_indices = (~np.isnan(sample)).sum(axis=0), np.arange(values.shape[1])
    with np.errstate(all="ignore"):
        interquartile_ranges = sample[counts * 3 // 4 - 1, column_indices] - sample[counts // 4, column_indices]
        ranges = np.fmax.reduce(values, axis=0) - np.fmin.reduce(values, axis=0)
        is_candidate = ~(ranges <= MIN_RELATIVE_DISTANCE * interquartile_ranges)
        extremes = ((j, _find_extreme_rows(values[:, j])) for j in np.flatnonzero(is_candidate).tolist())
        return [(j, row_indices) for j, row_indices in extremes if len(row_indices)]


def _find_extreme_rows(column: Array) -> IndexArray:
    """Return the indices of the extreme values in both tails of `column`."""
    sorted_values = np.sort(column)[: np.count_nonzero(~np.isnan(column))]
    if len(sorted_values) < MIN_ROWS_PER_OUTLIER or _is_zero_inflated(sorted_values):
        return np.empty(0, np.intp)
    max_count, negated_values = (
        min(MAX_OUTLIERS_PER_TAIL, len(sorted_values) // MIN_ROWS_PER_OUTLIER),
        -sorted_values[::-1],
    )
    lower_count, upper_count = (
        count_extremes(negated_values, max_count, skip_count=max_count),
        count_extremes(sorted_values, max_count, skip_count=max_count),
    )
    # The first pass skips the opposite tail, which may be extreme too. The second skips only its extreme values.
    lower_count, upper_count = (
        count_extremes(negated_values, lower_count, skip_count=upper_count),
        count_extremes(sorted_values, upper_count, skip_count=lower_count),
    )
    return np.flatnonzero((column < sorted_values[lower_count]) | (column > sorted_values[-1 - upper_count]))


def _is_zero_inflated(values: Array) -> bool:
    """Return whether over half of `values` are 0, so that they have no typical range.

    A binary column in which both values are common does not count as zero-inflated.
    """
    zero_count, one_count = np.count_nonzero(values == 0), np.count_nonzero(values == 1)
    is_binary = zero_count + one_count >= len(values) - MAX_OUTLIERS_PER_TAIL and one_count >= len(values) / 10
    return bool(zero_count > len(values) / 2 and not is_binary)


def count_extremes(
    sorted_values: Array, max_count: int, skip_count: int = 0, min_distance: float = MIN_RELATIVE_DISTANCE
) -> int:
    """Count the extreme values, up to `max_count`, at the end of `sorted_values`.

    They must exceed the inliers by `min_distance` times the range of the inliers, and be improbable under a power-law
    tail. The first `skip_count` values are excluded from the inliers.
    """
    for count in range(max_count, 0, -1):
        inliers, smallest_extreme = sorted_values[skip_count:-count], sorted_values[-count]
        is_distant = smallest_extreme - inliers[-1] > min_distance * (inliers[-1] - inliers[0]) > 0
        if is_distant and _compute_tail_p_value(inliers, smallest_extreme) < MAX_TAIL_P_VALUE:
            return count
    return 0


def _compute_tail_p_value(inliers: Array, value: float) -> float:
    """Return the probability of a maximum of at least `value`, if the tail of the sorted `inliers` is a power law.

    Let d be the k + 1 largest distances above the lower quartile. The excesses of log d over its minimum are then
    exponentially distributed, and their sum S gives the Hill estimator. Averaged over the posterior of the exponent,
    the probability is (1 + log(d_value / d_max) / S)^-k.
    """
    lower_quartile = inliers[len(inliers) // 4]
    distances = inliers[-min(MAX_TAIL_ROWS, len(inliers) // 2) - 1 :] - lower_quartile
    if distances[0] <= 0:
        distances = distances[distances > 0]
    if len(distances) <= MIN_TAIL_ROWS:
        return 0.0 if inliers[-1] == lower_quartile else 1.0
    log_excess_sum = np.log(distances[1:] / distances[0]).sum()
    if not log_excess_sum:
        return 0.0
    return float((1 + np.log((value - lower_quartile) / distances[-1]) / log_excess_sum) ** (1 - len(distances)))
