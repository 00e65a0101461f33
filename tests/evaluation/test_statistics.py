"""Tests of the Friedman test and the corrected resampled t-test against reference values."""

from itertools import permutations, product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from tsvr_cli.evaluation.statistics import (
    compute_exact_p_value,
    compute_friedman_statistics,
    compute_ranks,
    compute_t_tail_probability,
    run_corrected_t_test,
    run_friedman_test,
)


def test_friedman_statistics_match_reference_example():
    mean_ranks = np.array([3.44, 4.89, 6.39, 3.67, 6.00, 2.17, 1.44])
    assert compute_friedman_statistics(mean_ranks, 18) == pytest.approx((80.34, 49.38), abs=0.005)


def test_critical_difference_matches_reference_example():
    result = run_friedman_test(np.tile(np.arange(1.0, 8), (18, 1)))
    assert result.critical_difference == pytest.approx(2.949 * np.sqrt(7 * 8 / (6 * 18)), abs=5e-4)
    assert result.has_sufficient_datasets


@given(seed=st.integers(0, 10**6), dataset_count=st.integers(3, 20), model_count=st.integers(3, 7))
def test_friedman_matches_scipy_with_ties(seed, dataset_count, model_count):
    errors = np.random.default_rng(seed).integers(0, 5, (dataset_count, model_count)).astype(float)
    ranks = compute_ranks(errors)
    np.testing.assert_array_equal(ranks, stats.rankdata(errors, axis=1))
    result = run_friedman_test(ranks)
    assert (result.chi2, result.p_value) == pytest.approx(tuple(stats.friedmanchisquare(*errors.T)), abs=1e-9)


def test_friedman_with_identical_rankings():
    result = run_friedman_test(np.tile([1.0, 2, 3], (3, 1)))
    assert result.iman_davenport_f is None
    assert not result.has_sufficient_datasets


def test_friedman_with_all_ranks_tied():
    result = run_friedman_test(np.full((3, 3), 2.0))
    assert result.chi2 == 0
    assert result.p_value == 1


def test_friedman_p_value_is_exact_with_identical_rankings():
    result = run_friedman_test(np.tile([1.0, 2], (5, 1)))
    expected = stats.binomtest(5, 5).pvalue
    assert result.exact_p_value == expected
    assert result.iman_davenport_p_value == expected


def test_friedman_p_value_is_positive_with_identical_rankings():
    assert run_friedman_test(np.tile(np.arange(1.0, 9), (6, 1))).iman_davenport_p_value > 0


@given(seed=st.integers(0, 10**6))
def test_exact_p_value_matches_full_enumeration(seed):
    ranks = compute_ranks(np.random.default_rng(seed).integers(0, 4, (4, 3)).astype(float))
    null_statistics = [(np.sum(permuted, axis=0) ** 2).sum() for permuted in product(*map(permutations, ranks))]
    observed_statistic = (ranks.sum(axis=0) ** 2).sum()
    assert compute_exact_p_value(ranks) == pytest.approx(np.mean(null_statistics >= observed_statistic))


@given(t_statistic=st.floats(0, 30), degrees_of_freedom=st.integers(1, 20_000))
def test_t_tail_probability_matches_scipy(t_statistic, degrees_of_freedom):
    expected = 2 * stats.t.sf(t_statistic, degrees_of_freedom)
    assert compute_t_tail_probability(t_statistic, degrees_of_freedom) == pytest.approx(expected, abs=1e-9)


def test_corrected_t_test_inflates_variance():
    differences = np.array([0.3, 0.1, 0.4, 0.05, 0.25])
    uncorrected = stats.ttest_1samp(differences, 0)
    assert run_corrected_t_test(differences, 0) == pytest.approx(uncorrected.pvalue, rel=1e-9)
    expected = 2 * stats.t.sf(uncorrected.statistic / 1.5, 4)
    assert run_corrected_t_test(differences, 0.25) == pytest.approx(expected, rel=1e-9)
