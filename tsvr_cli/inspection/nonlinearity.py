"""A fast test for nonlinear structure in the residuals of a linear model, used to recommend a kernel."""

import numpy as np

from tsvr_cli.arrays import Array
from tsvr_cli.backend.base import get_backend
from tsvr_cli.data.dataset import Dataset
from tsvr_cli.kernels.kernel import make_rbf_kernel
from tsvr_cli.model.model import Model

MAX_SAMPLE_ROWS, MIN_SAMPLE_ROWS = 400, 10  # the test takes about 10 ms
MAX_FEATURES = 24  # the features with the largest linear terms are selected
# Each pair is (gamma × the total variance of the features, the noise variance relative to a kernel of unit amplitude).
HYPERPARAMETER_CANDIDATES = ((0.25, 0.003), (1.0, 0.1), (1.0, 1.0), (16.0, 0.3))
MAX_RMSE_RATIO = 0.85  # kernel / linear; a kernel is recommended only below this ratio


def has_nonlinear_residuals(model: Model, dataset: Dataset) -> bool:
    """Return whether kernel ridge regression predicts the residuals of the linear `model` on `dataset`.

    The test is conservative: it compares leave-one-out errors with the optimistic in-sample residuals. The result is
    False for kernel models, ordered data and sparse features.
    """
    if model.twin_functions.kernel is not None or dataset.order_keys is not None or model.encoder.is_sparse:
        return False
    split_group_ids = dataset.split_group_ids
    sample_indices = np.random.default_rng(0).choice(len(dataset), min(len(dataset), MAX_SAMPLE_ROWS), replace=False)
    # Select one row from each group or set of duplicates.
    row_indices = sample_indices[np.unique(split_group_ids[sample_indices], return_index=True)[1]]
    if len(row_indices) < MIN_SAMPLE_ROWS:
        return False
    residuals = dataset.target[row_indices] - model.predict(dataset.features[row_indices]).prediction
    features = model.encoder.transform(dataset.features[row_indices])
    stds, is_numeric = features.std(axis=0), np.arange(features.shape[1]) < len(model.encoder.numeric_indices)
    term_stds = np.abs(model.twin_functions.coefficients.mean(axis=1)) * stds
    selected_indices = np.argsort(-term_stds)[:MAX_FEATURES]
    scales = np.where(is_numeric & (stds > 0), stds, 1)[selected_indices]
    features = (features - features.mean(axis=0))[:, selected_indices] / scales
    if not features.any() or residuals.std() < 1e-6 * dataset.target.std():
        return False
    feature_weights = np.sqrt(term_stds[selected_indices] / (term_stds.max() or 1) + 0.1)
    loo_residuals = _compute_loo_residuals(np.clip(features, -4, 4), feature_weights, residuals)
    error_reductions = (residuals - residuals.mean()) ** 2 - loo_residuals**2
    return bool(
        np.sqrt(np.mean(loo_residuals**2)) < MAX_RMSE_RATIO * residuals.std()
        and error_reductions.mean() > 2 * error_reductions.std() / len(row_indices) ** 0.5
    )


def _compute_loo_residuals(features: Array, feature_weights: Array, target: Array) -> Array:
    """Return the leave-one-out residuals C⁻¹y / diag(C⁻¹) for the best of `HYPERPARAMETER_CANDIDATES`.

    y is `target`. The covariance C is the sum of a constant, a linear kernel on `features` and their absolute values,
    an RBF kernel on `features` scaled by `feature_weights`, and noise.
    """
    additive_basis = np.hstack([features, np.abs(features) - np.abs(features).mean(axis=0)])
    additive_covariance = 1 + additive_basis @ additive_basis.T / features.shape[1]
    weighted_features = features * feature_weights
    identity, candidate_residuals = np.eye(len(target)), []
    for gamma, noise_variance in HYPERPARAMETER_CANDIDATES:
        kernel = make_rbf_kernel(gamma / float(weighted_features.var(axis=0).sum()), weighted_features)
        points = kernel.embed_rows(weighted_features)
        covariance = (
            additive_covariance
            + kernel.compute_block(points, slice(None), kernel.make_right_operands(points))
            + noise_variance * identity
        )
        inverse = get_backend().factorize_cholesky(covariance[None]).compute_inverse()[0]
        candidate_residuals.append(inverse @ target / inverse.diagonal())
    return min(candidate_residuals, key=lambda residuals: float(residuals @ residuals))
