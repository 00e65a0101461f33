"""Tests of shuffled, grouped and ordered cross-validation splits."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from support import make_dataset, make_regression

from tsvr_cli.selection.splits import make_splits


@given(
    row_count=st.integers(12, 80),
    fold_count=st.integers(2, 5),
    seed=st.integers(0, 99),
    row_field=st.sampled_from(["", "groups", "order_keys"]),
)
def test_make_splits_has_no_leakage(row_count, fold_count, seed, row_field):
    labels = np.append(np.arange(6), np.random.default_rng(seed).geometric(0.3, row_count - 6))
    dataset = make_dataset(*make_regression(row_count), **({row_field: labels} if row_field else {}))
    splits = make_splits(dataset, fold_count, seed=seed)
    all_test_indices = np.concatenate([split.test_indices for split in splits])
    assert len(splits) == fold_count
    assert len(set(all_test_indices)) == len(all_test_indices)
    assert (len(all_test_indices) == row_count) == (row_field != "order_keys")
    for split in splits:
        train_indices = split.compute_train_indices(dataset)
        assert len(train_indices) > 0
        assert len(split.test_indices) > 0
        assert set(train_indices).isdisjoint(split.test_indices)
        if row_field == "groups":
            assert set(labels[train_indices]).isdisjoint(labels[split.test_indices])
        if row_field == "order_keys":
            assert labels[train_indices].max() < labels[split.test_indices].min()


def test_ordered_group_splits_exclude_earlier_rows_of_test_groups():
    dataset = make_dataset(*make_regression(60), groups=np.arange(60) // 7, order_keys=np.arange(60.0))
    for split in make_splits(dataset, 3):
        assert split.compute_train_indices(dataset).tolist() == list(range(split.test_indices.min() // 7 * 7))
