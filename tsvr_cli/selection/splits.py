"""Splits into training and test rows: shuffled, grouped, or with an expanding window."""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from tsvr_cli.arrays import IndexArray
from tsvr_cli.data.dataset import Dataset
from tsvr_cli.errors import TsvrError, UsageError
from tsvr_cli.text import format_count

type Folds = int | Literal["loo"]

DEFAULT_FOLD_COUNT = 5
MAX_SPLIT_COUNT = 20_000


@dataclass(frozen=True)
class Split:
    """The test rows of one fold. Training rows are computed on demand; storing them for leave-one-out is O(rows²)."""

    test_indices: IndexArray
    repeat_index: int = 0
    respects_group_and_gap: bool = True  # if False, only --order restricts the training rows
    is_test_file: bool = False  # whether the test rows are the last rows, appended from --test

    def compute_train_indices(self, dataset: Dataset) -> IndexArray:
        order, groups, gap = dataset.order_keys, dataset.groups, dataset.gap_row_count
        is_train = np.ones(len(dataset), dtype=bool) if order is None else order < order[self.test_indices].min()
        is_train[self.test_indices] = False
        if (
            gap and order is not None and self.respects_group_and_gap
        ):  # rows with equal order values are excluded together
            earlier = order[is_train]
            is_train &= order < (np.partition(earlier, -gap)[-gap] if len(earlier) > gap else -np.inf)
        if groups is not None and self.respects_group_and_gap and not self.is_test_file:
            is_train &= ~np.isin(groups, groups[self.test_indices])
        return np.flatnonzero(is_train)


def has_independent_rows(dataset: Dataset) -> bool:
    """Return whether leave-one-out validation is valid for `dataset`.

    With --group or --order it would leak information.
    """
    return dataset.groups is None and dataset.order_keys is None and len(dataset) > 2


def count_max_folds(dataset: Dataset) -> int:
    """Return the maximum fold count of `dataset`.

    With --order it is one less, because the first rows are never tested.
    """
    unit_count = int(dataset.split_group_ids.max()) + 1
    return unit_count if dataset.order_keys is None else unit_count - 1


def check_repeats(folds: Folds, repeat_count: int, is_ordered: bool) -> None:
    """Raise UsageError if `repeat_count` > 1 would repeat identical folds: if `folds` is "loo" or `is_ordered`."""
    if repeat_count > 1 and (folds == "loo" or is_ordered):
        raise UsageError("--repeats would give identical folds with --folds loo or --order; omit --repeats")


def make_splits(dataset: Dataset, folds: Folds, repeat_count: int = 1, seed: int = 0) -> list[Split]:
    """Return the splits of `repeat_count` cross-validations of `dataset` with `folds`, shuffled with `seed`.

    Raise TsvrError if a split has no training rows.
    """
    splits = _make_fold_splits(dataset, folds, repeat_count, seed)
    if len(_select_trainable(dataset, splits)) < len(splits):
        raise TsvrError(
            f"--gap {dataset.gap_row_count:,} leaves a fold without training rows; decrease --gap or --folds"
            if dataset.gap_row_count
            else "with both --group and --order, a fold has no earlier rows outside its test groups; use only one"
        )
    return splits


def make_holdout_splits(dataset: Dataset, fraction: float, repeat_count: int, seed: int) -> list[Split]:
    """Return `repeat_count` splits that each test `fraction` of the rows of `dataset`, rounded to entire groups.

    The test rows are sampled with `seed`. With --order they are the latest rows.
    """
    if repeat_count > MAX_SPLIT_COUNT:
        raise TsvrError(f"{repeat_count:,} splits exceed the limit of {MAX_SPLIT_COUNT:,}; decrease --repeats")
    units, rng = dataset.split_group_ids, np.random.default_rng(seed)
    unit_count, splits = int(units.max()) + 1, []
    for repeat_index in range(repeat_count):
        ranks = rng.permutation(unit_count)[units] if dataset.order_keys is None else unit_count - 1 - units
        last_rank = np.abs(np.cumsum(np.bincount(ranks)) - fraction * len(dataset)).argmin()
        splits.append(Split(np.flatnonzero(ranks <= last_rank), repeat_index))
    if not all(len(split.compute_train_indices(dataset)) for split in splits):
        raise TsvrError(
            f"--holdout {fraction:g} leaves {dataset.name} without training rows; decrease --holdout or add data"
        )
    return splits


def make_inner_splits(dataset: Dataset, folds: Folds, repeat_count: int, seed: int) -> list[Split]:
    """Return the splits of `dataset` for a search or a calibration: `repeat_count` repeats, shuffled with `seed`.

    Each repeat has fewer than `folds` splits if the rows do not suffice.
    """
    if (max_folds := count_max_folds(dataset)) < 2:
        raise TsvrError(
            f"{format_count(len(dataset), 'sample')} cannot be split for tuning or calibration; "
            "add data, or specify every hyperparameter with -p"
        )
    splits = _make_fold_splits(dataset, folds if folds == "loo" else min(folds, max_folds), repeat_count, seed)
    trainable = _select_trainable(dataset, splits)
    return trainable if len(trainable) >= 2 else [replace(split, respects_group_and_gap=False) for split in splits]


def _make_fold_splits(dataset: Dataset, folds: Folds, repeat_count: int, seed: int) -> list[Split]:
    units, max_folds, is_ordered = dataset.split_group_ids, count_max_folds(dataset), dataset.order_keys is not None
    fold_count = max_folds if folds == "loo" else folds
    if not 2 <= fold_count <= max_folds:
        row_noun = "row" if dataset.duplicate_ids is None else "distinct row"
        noun = "distinct --order value" if is_ordered else "group" if dataset.groups is not None else row_noun
        fold_count = max(fold_count, 2)
        raise TsvrError(
            f"{fold_count} folds require at least {format_count(fold_count + is_ordered, noun)}, but {dataset.name} "
            f"has {units.max() + 1}; decrease --folds or add data"
        )
    check_repeats(folds, repeat_count, is_ordered)
    if (split_count := fold_count * repeat_count) > MAX_SPLIT_COUNT:
        raise TsvrError(f"{split_count:,} folds exceed the limit of {MAX_SPLIT_COUNT:,}; decrease --folds or --repeats")
    if dataset.series:  # the first rows serve only as lags, and the first model requires more rows than lags
        lags = dataset.series.lags
        first_unit = min(
            max(lags) + len(lags) + dataset.gap_row_count, len(dataset) - 1 - (2 if folds == "loo" else fold_count)
        )
        eligible = np.flatnonzero(units >= first_unit)
        parts = _partition_units(units[eligible] - first_unit, min(fold_count + 1, len(eligible)))
        return [Split(eligible[indices]) for indices in parts[1:]]
    if is_ordered:
        return [Split(indices) for indices in _partition_units(units, fold_count + 1)[1:]]
    rng = np.random.default_rng(seed)
    return [
        Split(indices, repeat_index)
        for repeat_index in range(repeat_count)
        for indices in _partition_units(rng.permutation(max_folds)[units], fold_count)
    ]


def _select_trainable(dataset: Dataset, splits: list[Split]) -> list[Split]:
    """Return the `splits` that have training rows in `dataset`.

    With --order, --group or --gap can exclude all earlier rows.
    """
    if dataset.order_keys is None or (dataset.groups is None and not dataset.gap_row_count):
        return splits
    return [split for split in splits if len(split.compute_train_indices(dataset))]


def _partition_units(units: IndexArray, part_count: int) -> list[IndexArray]:
    """Return the row indices of `part_count` non-empty ranges of `units`, with about equal row counts."""
    cumulative_rows = np.cumsum(np.bincount(units))
    part_indices = np.arange(1, part_count)
    cuts = np.searchsorted(cumulative_rows, part_indices * len(units) / part_count + 0.5)
    cuts = np.clip(np.maximum.accumulate(cuts - part_indices), 0, len(cumulative_rows) - part_count) + part_indices
    return [np.sort(indices) for indices in np.split(np.argsort(units), cumulative_rows[cuts - 1])]
