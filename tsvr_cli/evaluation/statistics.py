"""Significance tests for model comparison: rank tests across data sets, and a t-test across the folds of one."""

from collections import Counter
from dataclasses import dataclass
from itertools import permutations
from math import factorial, prod

import numpy as np

from tsvr_cli.arrays import Array

SIGNIFICANCE_LEVEL = 0.05
# The maximum number of rank-sum vectors in one step of the exact Friedman test, which then takes under a second.
MAX_EXACT_TEST_STATES = 6e5


@dataclass(frozen=True)
class FriedmanResult:
    """The result of the Friedman test, with the Iman-Davenport correction and the Nemenyi critical difference."""

    chi2: float
    p_value: float
    iman_davenport_f: float | None  # None if all data sets have the same ranking, in which case F is infinite
    iman_davenport_p_value: float
    exact_p_value: float | None  # None if there are too many rankings to enumerate
    critical_difference: float
    dataset_count: int
    has_sufficient_datasets: bool


@dataclass(frozen=True)
class WilcoxonResult:
    """The result of a two-sided Wilcoxon signed-rank test of a model against the control. Ties are excluded."""

    positive_rank_sum: float  # R+, over the data sets on which the model has a larger error than the control
    negative_rank_sum: float  # R-, over the data sets on which the model has a smaller error than the control
    statistic: float
    p_value: float
    holm_p_value: float  # adjusted for the number of models tested


def run_wilcoxon_tests(differences: Array) -> list[WilcoxonResult]:
    """Test each row of `differences`: a model's errors minus the control's, of shape (model_count, dataset_count)."""
    from scipy import stats

    p_values = np.array([stats.wilcoxon(row).pvalue if row.any() else 1.0 for row in differences])
    results = []
    for row, p_value, holm_p_value in zip(
        differences, p_values.tolist(), adjust_p_values(p_values).tolist(), strict=True
    ):
        nonzero_differences = row[row != 0]
        positive_sum, negative_sum = (
            float(stats.rankdata(np.abs(nonzero_differences))[nonzero_differences * sign > 0].sum()) for sign in (1, -1)
        )
        results.append(
            WilcoxonResult(positive_sum, negative_sum, min(positive_sum, negative_sum), p_value, holm_p_value)
        )
    return results


def adjust_p_values(p_values: Array) -> Array:
    """Apply Holm's correction: multiply the k-th smallest of m `p_values` by m - k + 1, and enforce monotonicity."""
    sorted_indices, adjusted_p_values = np.argsort(p_values), np.empty(len(p_values))
    adjusted_p_values[sorted_indices] = np.minimum(
        np.maximum.accumulate(p_values[sorted_indices] * np.arange(len(p_values), 0, -1)), 1
    )
    return adjusted_p_values


def compute_ranks(errors: Array) -> Array:
    """Return the ranks within each row of `errors`. The smallest error has rank 1, and ties have their mean rank."""
    model_errors, other_errors = errors[:, :, None], errors[:, None, :]
    return (model_errors > other_errors).sum(axis=2) + ((model_errors == other_errors).sum(axis=2) + 1) / 2


def compute_friedman_statistics(
    mean_ranks: Array, dataset_count: int, tie_correction: float = 1.0
) -> tuple[float, float | None]:
    """Return Friedman's χ² and the Iman-Davenport F statistic, which is None if infinite.

    `mean_ranks` holds the mean rank of each model over `dataset_count` data sets. `tie_correction` is the variance of
    the ranks divided by their variance without ties.
    """
    model_count = len(mean_ranks)
    sum_of_squares = float(mean_ranks @ mean_ranks) - model_count * (model_count + 1) ** 2 / 4
    chi2 = (
        max(12 * dataset_count / (model_count * (model_count + 1)) * sum_of_squares / tie_correction, 0.0)
        if tie_correction
        else 0.0
    )
    denominator = dataset_count * (model_count - 1) - chi2
    return chi2, (dataset_count - 1) * chi2 / denominator if denominator > 1e-9 else None


def run_friedman_test(rank_matrix: Array) -> FriedmanResult:
    """Run the Friedman test on `rank_matrix`, of shape (dataset_count, model_count)."""
    from scipy import stats

    dataset_count, model_count = rank_matrix.shape
    chi2, f_statistic = compute_friedman_statistics(
        rank_matrix.mean(axis=0), dataset_count, float(rank_matrix.var()) * 12 / (model_count**2 - 1)
    )
    critical_value = stats.studentized_range.ppf(1 - SIGNIFICANCE_LEVEL, model_count, np.inf) / np.sqrt(2)
    critical_difference = float(critical_value * np.sqrt(model_count * (model_count + 1) / (6 * dataset_count)))
    f_p_value = (
        0.0
        if f_statistic is None
        else float(stats.f.sf(f_statistic, model_count - 1, (model_count - 1) * (dataset_count - 1)))
    )
    return FriedmanResult(
        chi2=chi2,
        p_value=float(stats.chi2.sf(chi2, model_count - 1)),
        iman_davenport_f=f_statistic,
        iman_davenport_p_value=max(f_p_value, _compute_min_p_value(rank_matrix)),
        exact_p_value=compute_exact_p_value(rank_matrix),
        critical_difference=critical_difference,
        dataset_count=dataset_count,
        has_sufficient_datasets=dataset_count >= 5 and critical_difference < model_count - 1,
    )


def _compute_min_p_value(rank_matrix: Array) -> float:
    """Return a lower bound on the p-value: the null probability of `rank_matrix` up to a permutation of the models."""
    permutation_counts = [
        factorial(len(row)) // prod(map(factorial, Counter(row.tolist()).values())) for row in rank_matrix
    ]
    return max(permutation_counts) / prod(permutation_counts)


def compute_exact_p_value(rank_matrix: Array) -> float | None:
    """Return the exact p-value of the Friedman test, or None if the enumeration exceeds MAX_EXACT_TEST_STATES.

    The p-value is the probability that the sum of squared rank sums is at least the observed one when each row of
    `rank_matrix` is permuted uniformly at random.
    """
    model_count = rank_matrix.shape[1]
    if factorial(model_count) > MAX_EXACT_TEST_STATES**0.5:
        return None
    doubled_ranks = np.rint(2 * rank_matrix).astype(np.int64)  # tied ranks are multiples of 1/2
    radix_powers = (int(doubled_ranks.max(axis=1).sum()) + 1) ** np.arange(model_count)
    rank_sums = np.zeros((1, model_count), np.int64)
    probabilities: np.ndarray = np.ones(1)
    for row in doubled_ranks:
        row_permutations = np.unique(list(permutations(row)), axis=0)
        if len(rank_sums) * len(row_permutations) > MAX_EXACT_TEST_STATES:
            return None
        # The statistic is symmetric in the models, so vectors that are equal after sorting are merged.
        rank_sums = np.sort((rank_sums[:, None] + row_permutations).reshape(-1, model_count))
        _, unique_indices, inverse_indices = np.unique(rank_sums @ radix_powers, return_index=True, return_inverse=True)
        rank_sums, probabilities = (
            rank_sums[unique_indices],
            np.bincount(inverse_indices, np.repeat(probabilities / len(row_permutations), len(row_permutations))),
        )
    observed_statistic = (doubled_ranks.sum(axis=0) ** 2).sum()
    return min(float(probabilities[np.vecdot(rank_sums, rank_sums) >= observed_statistic].sum()), 1.0)


def run_corrected_t_test(differences: Array, test_train_ratio: float) -> float:
    """Return the two-sided p-value of Nadeau and Bengio's corrected t-test, which allows for overlapping training sets.

    `differences` contains the difference between two models' errors in each fold. `test_train_ratio` is the number of
    test rows divided by the number of training rows.
    """
    variance = differences.var(ddof=1) * (1 / len(differences) + test_train_ratio)
    if not variance:
        return float(not differences.any())
    return compute_t_tail_probability(float(abs(differences.mean()) / variance**0.5), len(differences) - 1)


def compute_t_tail_probability(t: float, degrees_of_freedom: int) -> float:
    """Return P(|T| > t), where T has Student's t distribution with ν = `degrees_of_freedom`.

    The result is a finite series in cos²θ, θ = atan(t/√ν) (Abramowitz and Stegun, 26.7.3 and 26.7.4). scipy is avoided
    because importing it takes 115 ms, a quarter of the run time of a small `tsvr compare`.
    """
    theta, parity = np.arctan(t / degrees_of_freedom**0.5), degrees_of_freedom % 2
    denominators = np.arange(2 + parity, degrees_of_freedom - 1, 2)
    series_sum = (
        1 + np.cumprod((denominators - 1) / denominators * np.cos(theta) ** 2).sum() if degrees_of_freedom > 1 else 0
    )
    central_probability = (
        2 / np.pi * (theta + np.sin(theta) * np.cos(theta) * series_sum) if parity else np.sin(theta) * series_sum
    )
    return max(float(1 - central_probability), 0.0)
