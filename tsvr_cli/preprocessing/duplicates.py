"""Detection and merging of duplicate rows, as distinct from natural repeats.

A duplicate of a training row in a test fold makes the score of any model that can memorize optimistic, because new
data contains no such duplicates. A natural repeat, such as another aircraft of a known type, is representative of new
data, so it is treated as an independent row.
"""

from dataclasses import replace
from itertools import chain

import numpy as np

from tsvr_cli.arrays import Array, IndexArray
from tsvr_cli.data.dataset import Dataset
from tsvr_cli.linalg.sparse import is_sparse, with_values

# Repeats are natural if chance is expected to produce at least this fraction of the observed repeats.
MIN_CHANCE_FRACTION = 0.1
# The multiplicities of catalog items are overdispersed: E[count²] > MIN_DISPERSION_RATIO E[count]², with at least
# MIN_DISTINCT_MULTIPLICITIES different counts. One expected chance match then suffices. Rows that cannot match by
# chance are duplicates regardless of the distribution of their multiplicities.
MIN_DISPERSION_RATIO, MIN_DISTINCT_MULTIPLICITIES = 2.0, 8


def mark_duplicates(data: Dataset) -> Dataset:
    """Return `data` with one ID for each set of identical rows, or unchanged if all repeats are natural."""
    hashes = _hash_rows(data)
    if hashes is None:
        return data
    _, first_indices, inverse_indices, multiplicities = np.unique(
        hashes, return_index=True, return_inverse=True, return_counts=True
    )
    if _has_natural_repeats(data, first_indices, multiplicities):
        return data
    return replace(data, duplicate_ids=np.argsort(np.argsort(first_indices))[inverse_indices])


def merge_duplicates(data: Dataset) -> tuple[Dataset, IndexArray]:
    """Merge each set of duplicates into one row with their total weight, which gives the same optimization problem.

    Return the merged data set and, for each row of `data`, the index of its merged row.
    """
    if data.duplicate_ids is None:
        return data, np.arange(len(data))
    _, first_indices, inverse_indices = np.unique(data.duplicate_ids, return_index=True, return_inverse=True)
    weights = np.bincount(inverse_indices, data.row_weights).astype(float)
    return replace(data.take(first_indices), weights=weights, duplicate_ids=None), inverse_indices


def _get_key_columns(data: Dataset) -> Array:
    """Return the columns that compare rows of `data`: all dense features, or one random projection of sparse ones."""
    if not is_sparse(data.features):
        return data.features.T
    features = with_values(data.features, np.nan_to_num(data.features.data, nan=np.pi))
    return (features @ np.random.default_rng(0).normal(size=features.shape[1]))[None]


def _hash_rows(data: Dataset) -> np.ndarray | None:
    """Return a 64-bit hash of each row of `data`, or None if all rows are distinct."""
    hashes = np.zeros(len(data), np.uint64)
    non_feature_columns = [values for values in (data.target, data.groups, data.order_keys) if values is not None]
    feature_columns = _get_key_columns(data)
    column_count = len(non_feature_columns) + len(feature_columns)
    for hashed_count, column in enumerate(chain(non_feature_columns, feature_columns), 1):
        hashes ^= (column + 0.0).view(np.uint64)  # adding zero converts -0 to 0
        hashes *= np.uint64(0x9E3779B97F4A7C15)
        hashes ^= hashes >> np.uint64(32)
        hashes *= np.uint64(0x9E3779B97F4A7C15)
        if hashed_count in (1, 2, 8, 64, column_count):  # the first few columns usually distinguish all rows
            sorted_hashes = np.sort(hashes)
            if not (sorted_hashes[1:] == sorted_hashes[:-1]).any():
                return None
    return hashes


def _has_natural_repeats(data: Dataset, first_indices: IndexArray, multiplicities: IndexArray) -> bool:
    """Return whether chance explains the repeated rows of `data`.

    `first_indices` has the first occurrence of each distinct row, and `multiplicities` its number of occurrences.
    """
    is_overdispersed = (
        np.mean(multiplicities**2) > MIN_DISPERSION_RATIO * np.mean(multiplicities) ** 2
        and len(np.unique(multiplicities)) >= MIN_DISTINCT_MULTIPLICITIES
    )
    # Estimate the number of pairs of distinct rows that would match by chance in every numeric column. Categorical
    # columns identify an item, and one may determine the others, so they are not evidence of duplication.
    expected_matches = len(first_indices) * (len(first_indices) - 1) / 2
    repeat_count = np.count_nonzero(multiplicities > 1)
    columns = zip(_get_key_columns(data), data.schema.columns, strict=False)
    for column in chain([data.target], (values for values, column in columns if column.kind != "category")):
        expected_matches *= _estimate_match_probability(column[first_indices])
        if expected_matches < min(MIN_CHANCE_FRACTION * repeat_count, 1 if is_overdispersed else np.inf):
            return len(first_indices) < 3  # too few distinct rows to test, or to split into folds
    return True


def _estimate_match_probability(values: Array) -> float:
    """Return the probability that two rows have equal `values`, smoothed so that a small sample never gives 0."""
    counts = np.unique(values, return_counts=True)[1]
    return float((counts @ (counts - 1.0) + 1) / (len(values) * (len(values) - 1.0) + 1))
