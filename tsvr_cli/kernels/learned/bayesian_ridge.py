"""Bayesian ridge regression on the additive basis B, and row weights S derived from its leave-one-out errors.

Each block of basis functions has a separate prior variance v, estimated by MacKay's updates ("Bayesian interpolation",
Neural Computation 4, 1992). With A = BᵀSB/σ² + diag(1/v) and the posterior mean m = A⁻¹BᵀSy/σ², a block has
γ = Σ (1 - A⁻¹_jj / v) effective degrees of freedom, and v is updated to ‖m‖²/γ. Here v is also shrunk toward the
pooled variance of its kind, so that with little data all blocks of a kind have similar variances.
"""

from dataclasses import dataclass

import numpy as np

from tsvr_cli.arrays import Array
from tsvr_cli.backend.base import get_backend
from tsvr_cli.kernels.learned.basis import BASIS_KINDS, AdditiveBasis
from tsvr_cli.linalg.dense_operator import DenseOperator
from tsvr_cli.preprocessing.outliers import MAX_OUTLIERS_PER_TAIL, MIN_ROWS_PER_OUTLIER, count_extremes

# The factor on the fitted log noise scale. It is below 1 because the errors include the initial fit's estimation error.
HETEROSCEDASTICITY_SHRINKAGE = 0.4
HOMOSCEDASTICITY_PRIOR_ROW_COUNT = 8  # the strength, in pseudo-observations, of the prior that the noise is constant
OUTLIER_Z_SCORE = 4  # in robust standard deviations
# Large errors in more rows than both limits indicate structure, such as holidays, that the kernel should learn.
MAX_OUTLIER_COUNT, MAX_OUTLIER_FRACTION = 3, 0.003
MIN_ISOLATION_DISTANCE = 3  # from an isolated error to the other errors, in multiples of their range
MIN_CONTAMINATION_FRACTION = 0.04  # above this fraction of large errors, a robust algorithm downweights all of them

# For each of `BASIS_KINDS`, the fraction of the target variance that is divided among the blocks of that kind.
INITIAL_KIND_VARIANCES = np.array([0.3, 0.1, 0.02, 0.005, 0.1])
# The weight, in degrees of freedom, of the pooled variance of a kind. 1 to 8 scored alike, and larger is more stable.
POOLING_STRENGTH = 8
INITIAL_UPDATE_COUNT, REFIT_UPDATE_COUNT = 4, 2
MAX_BASIS_SIZE = 2500  # a basis larger than this, or than max(600, 3 * row_count), keeps the initial variances
MIN_ROWS_PER_FEATURE_FOR_UNIFORM_LEVERAGE = 15  # at this ratio leverages are small, and are approximated by their mean


def compute_noise_weights(predictions: Array, errors: Array, leverage: Array, is_robust: bool) -> Array:
    """Return each row's inverse noise variance, from held-out `predictions` and `errors`, decreased for outliers.

    `compute_robustness_weights` receives `is_robust` and the standardized errors, multiplied by √(1 - `leverage`).
    """
    precisions = compute_heteroscedastic_weights(predictions, errors)
    return precisions * compute_robustness_weights(errors * np.sqrt(precisions * (1 - leverage)), is_robust)


def compute_outlier_weights(errors: Array) -> Array:
    """Return 1 for each of the held-out `errors`, or less for the few that are isolated from all the others.

    A heavy tail has no isolated errors, so these weights do not bias the mean of a skewed target.
    """
    sorted_errors = np.sort(np.abs(errors))
    max_count = min(MAX_OUTLIERS_PER_TAIL, len(sorted_errors) // MIN_ROWS_PER_OUTLIER)
    outlier_count = count_extremes(sorted_errors, max_count, min_distance=MIN_ISOLATION_DISTANCE)
    if not outlier_count:
        return np.ones(len(errors))
    max_inlier_error = sorted_errors[-1 - outlier_count]
    return (max_inlier_error / np.maximum(np.abs(errors), max_inlier_error)) ** 2


def compute_heteroscedastic_weights(predictions: Array, errors: Array) -> Array:
    """Return each row's inverse noise variance, normalized to mean 1.

    The noise scale is estimated by a gamma regression of the absolute `errors` on `predictions` and their ranks.
    """
    ranks = 2 * (np.searchsorted(np.sort(predictions), predictions) + 0.5) / len(predictions) - 1
    z_scores = np.clip((predictions - predictions.mean()) / (predictions.std() or 1), -3, 3)
    design_matrix = np.column_stack([np.ones(len(ranks)), ranks, ranks**2 - 1 / 3, z_scores / 2])
    relative_errors = np.abs(errors) / (np.abs(errors).mean() or 1)
    penalty = HOMOSCEDASTICITY_PRIOR_ROW_COUNT * np.array([0, 1, 1, 1])
    fisher_information, coefficients = design_matrix.T @ design_matrix + np.diag(penalty), np.zeros(4)
    for _ in range(12):
        working_residuals = np.minimum(relative_errors * np.exp(-design_matrix @ coefficients), 6) - 1
        gradient = working_residuals @ design_matrix - penalty * coefficients
        coefficients += 0.7 * np.linalg.solve(fisher_information, gradient)
    weights = np.exp(-2 * HETEROSCEDASTICITY_SHRINKAGE * np.clip(design_matrix[:, 1:] @ coefficients[1:], -2, 2))
    return weights / weights.mean()


def compute_robustness_weights(errors: Array, is_robust: bool) -> Array:
    """Return 1 for each of `errors` within the outlier threshold, and (threshold / error)² for the others.

    The threshold is increased to limit the number of outliers, unless `is_robust` and their fraction exceeds
    `MIN_CONTAMINATION_FRACTION`.
    """
    sorted_errors = np.sort(np.abs(errors))
    robust_std = max(1.48 * sorted_errors[len(errors) // 2], (0.2 if is_robust else 0.8) * sorted_errors.mean())
    threshold = OUTLIER_Z_SCORE * robust_std
    if not (is_robust and np.mean(sorted_errors > threshold) > MIN_CONTAMINATION_FRACTION):
        max_outlier_count = max(MAX_OUTLIER_COUNT, int(MAX_OUTLIER_FRACTION * len(errors)))
        threshold = max(threshold, sorted_errors[max(len(errors) - 1 - max_outlier_count, 0)])
    return (threshold / np.maximum(np.abs(errors), threshold)) ** 2 if threshold else np.ones(len(errors))


@dataclass(frozen=True)
class AdditiveFit:
    """The result of a Bayesian ridge regression on the additive basis."""

    block_variances: Array  # the prior variance of each block
    coefficients: Array
    noise_variance: float
    loo_predictions: Array
    leverage: Array


def fit_additive_model(
    basis: AdditiveBasis, additive_features: Array, target: Array, weights: Array, is_robust: bool
) -> AdditiveFit:
    """Fit the standardized `target`, then refit with lower `weights` on the rows with high noise or outlying errors.

    `additive_features` contains the functions of `basis` at each row. There are three refits if `is_robust`, and
    otherwise one.
    """
    fit = _fit_bayesian_ridge(basis, additive_features, target, weights / weights.mean(), None)
    for _ in range(3 if is_robust else 1):
        precisions = weights * compute_noise_weights(
            fit.loo_predictions, target - fit.loo_predictions, fit.leverage, is_robust
        )
        fit = _fit_bayesian_ridge(basis, additive_features, target, precisions / precisions.mean(), fit)
    return fit


def _fit_bayesian_ridge(
    basis: AdditiveBasis, additive_features: Array, target: Array, weights: Array, previous_fit: AdditiveFit | None
) -> AdditiveFit:
    """Regress `target` on `additive_features`, the functions of `basis` at each row, with MacKay's updates.

    The updates start from the variances of `previous_fit` if given. `weights` must have mean 1.
    """
    (row_count, basis_size), block_indices = additive_features.shape, basis.block_indices
    block_kinds = np.zeros(block_indices.max() + 1, np.intp)
    block_kinds[block_indices] = basis.kinds
    block_counts = np.maximum(np.bincount(block_kinds, minlength=len(BASIS_KINDS)), 1)
    initial_variances = (INITIAL_KIND_VARIANCES / block_counts)[block_kinds]
    if basis_size > min(MAX_BASIS_SIZE, max(600, 3 * row_count)):
        return AdditiveFit(
            initial_variances, np.sqrt(initial_variances[block_indices]), 1.0, np.zeros(row_count), np.zeros(row_count)
        )
    variances, noise_variance = (
        (previous_fit.block_variances, previous_fit.noise_variance) if previous_fit else (initial_variances, 0.3)
    )
    feature_means, target_mean = weights @ additive_features / row_count, weights @ target / row_count
    operator = DenseOperator(additive_features, weights)
    gram = operator.gram - row_count * np.outer(feature_means, feature_means)
    rhs = operator.weighted_rmatmat(target[None] - target_mean)[0]
    total_sum_of_squares = weights @ (target - target_mean) ** 2
    for remaining_updates in range(REFIT_UPDATE_COUNT if previous_fit else INITIAL_UPDATE_COUNT, -1, -1):
        prior_std = np.sqrt(variances[block_indices])
        scaled_precision = gram * (prior_std / noise_variance)
        scaled_precision *= prior_std[:, None]
        scaled_precision.flat[:: basis_size + 1] += 1
        inverse_factor = get_backend().factorize_cholesky(scaled_precision[None]).compute_inverse_factor()[0]
        coefficients = prior_std * (inverse_factor @ (prior_std * rhs) @ inverse_factor) / noise_variance
        degrees_of_freedom = np.bincount(
            block_indices, np.maximum(1 - np.einsum("ij,ij->j", inverse_factor, inverse_factor), 1e-12)
        )
        squared_norms = np.bincount(block_indices, coefficients**2)
        if remaining_updates:
            kind_degrees_of_freedom = np.maximum(np.bincount(block_kinds, degrees_of_freedom), 1e-12)
            pooled_variances = (np.bincount(block_kinds, squared_norms) / kind_degrees_of_freedom)[block_kinds]
            variances = np.maximum(
                (squared_norms + POOLING_STRENGTH * pooled_variances) / (degrees_of_freedom + POOLING_STRENGTH), 1e-10
            )
            residual_sum_of_squares = total_sum_of_squares - 2 * coefficients @ rhs + coefficients @ gram @ coefficients
            noise_variance = max(residual_sum_of_squares / max(row_count - 1 - degrees_of_freedom.sum(), 1), 1e-7)

    def compute_leverage(row_block: slice) -> Array:
        whitened = (additive_features[row_block] - feature_means).astype(np.float32) @ whitening_matrix
        return weights[row_block] * (np.vecdot(whitened, whitened) / noise_variance + 1 / row_count)

    whitening_matrix = (inverse_factor * prior_std).T.astype(np.float32)
    leverage = np.full(row_count, (degrees_of_freedom.sum() + 1) / row_count)
    if row_count < MIN_ROWS_PER_FEATURE_FOR_UNIFORM_LEVERAGE * basis_size:
        row_blocks = get_backend().split_blocks(row_count, basis_size)
        leverage = np.minimum(np.concatenate(get_backend().parallel_map(compute_leverage, row_blocks)), 1 - 1e-6)
    residuals = target - target_mean - (additive_features @ coefficients - feature_means @ coefficients)
    return AdditiveFit(variances, coefficients, noise_variance, target - residuals / (1 - leverage), leverage)
