"""The learned kernel: its accuracy, row weights, additive model and marginal likelihood."""

import numpy as np
import pytest
from scipy.spatial.distance import cdist
from support import compute_rmse, fit_dataset, make_dataset, make_regression

from tsvr_cli.kernels.learned import bayesian_ridge
from tsvr_cli.kernels.learned.basis import make_basis
from tsvr_cli.kernels.learned.bayesian_ridge import (
    compute_heteroscedastic_weights,
    compute_robustness_weights,
    fit_additive_model,
)
from tsvr_cli.kernels.learned.likelihood import InitialEstimates, MarginalLikelihood
from tsvr_cli.preprocessing.encoder import FeatureGroup


def compute_test_rmse(features, target, expected, train_count, algorithm="lstsvr", kernel="learned"):
    """Return the RMSE against `expected` on the rows after the first `train_count`.

    The model is `algorithm` with `kernel`, fitted to the first `train_count` rows of `features` and `target`.
    """
    model = fit_dataset(make_dataset(features[:train_count], target[:train_count]), algorithm, kernel=kernel)
    return compute_rmse(model.predict(features[train_count:]).prediction, expected[train_count:])


def make_additive_problem():
    """Return the features, feature groups, basis, additive features and standardized target of 40 rows."""
    features, target = make_regression(40)
    groups = [FeatureGroup(slice(j, j + 1)) for j in range(3)]
    basis = make_basis(features, groups, 30)
    return features, groups, basis, basis.additive_map(features), (target - target.mean()) / target.std()


@pytest.mark.parametrize("train_count", [300, 700])
def test_learned_kernel_on_single_index_target(train_count):
    rng = np.random.default_rng(0)
    features = rng.normal(size=(train_count + 500, 8))
    signal = np.sin(1.5 * (features[:, 0] + features[:, 1]))
    target = signal + 0.1 * rng.normal(size=len(signal))
    learned_rmse = compute_test_rmse(features, target, signal, train_count)
    assert learned_rmse < 0.17
    assert learned_rmse < compute_test_rmse(features, target, signal, train_count, kernel="rbf") / 2


@pytest.mark.parametrize(("train_count", "feature_count"), [(25, 5), (60, 20), (130, 50)])
def test_learned_kernel_matches_linear_model_on_small_linear_data(train_count, feature_count):
    rmse_ratios = []
    for seed in range(5):
        rng = np.random.default_rng(seed)
        features = rng.normal(size=(train_count + 500, feature_count))
        target = features @ rng.normal(size=feature_count) * (5 / feature_count) ** 0.5 + rng.normal(size=len(features))
        learned_rmse = compute_test_rmse(features, target, target, train_count)
        linear_rmse = compute_test_rmse(features, target, target, train_count, kernel="linear")
        rmse_ratios.append(learned_rmse / linear_rmse)
    assert np.mean(rmse_ratios) < 1.07
    assert max(rmse_ratios) < 1.2


def test_learned_kernel_on_additive_nonlinear_target():
    rng = np.random.default_rng(0)
    features = rng.uniform(-1, 1, (900, 12))
    signal = np.cos(3 * features).sum(axis=1)
    assert compute_test_rmse(features, signal + 0.2 * rng.normal(size=900), signal, 400) < 0.1 * signal.std()


def test_learned_kernel_with_numeric_identifier_feature():
    rng = np.random.default_rng(0)
    group_ids, group_values = rng.integers(400, size=2000), rng.uniform(100, 3000, 400)
    features = np.column_stack([group_values[group_ids], rng.normal(size=(2000, 2))])
    signal = rng.normal(size=400)[group_ids] + features[:, 1]
    assert compute_test_rmse(features, signal + 0.1 * rng.normal(size=2000), signal, 1600) < 0.45


@pytest.mark.parametrize(("algorithm", "outlier_count"), [("lstsvr", 2), ("svr", 30)])
def test_learned_kernel_with_target_outliers(algorithm, outlier_count):
    rng = np.random.default_rng(0)
    features = rng.uniform(-3, 3, (600, 2))
    signal = np.sin(features[:, 0]) + 0.3 * features[:, 1]
    target = signal + 0.1 * rng.normal(size=600)
    target[:outlier_count] += rng.choice([-10, 10], outlier_count)
    assert compute_test_rmse(features, target, signal, 300, algorithm) < 0.08


def test_learned_kernel_predictions_are_bounded_under_extrapolation():
    features, target = make_regression(200)
    model = fit_dataset(make_dataset(features, target), kernel="learned")
    predictions = model.predict(1e6 * np.r_[np.eye(3), -np.eye(3)]).prediction
    assert np.all(abs(predictions - target.mean()) < 1.5 * np.ptp(target))


@pytest.mark.parametrize(("row_count", "feature_count"), [(5, 1), (6, 3), (12, 400), (40, 3000)])
def test_learned_kernel_on_small_and_high_dimensional_data(row_count, feature_count):
    features, target = make_regression(row_count, feature_count)
    features[:, 1:2] = 7
    model = fit_dataset(make_dataset(features, target), kernel="learned")
    assert compute_rmse(model.predict(features).prediction, target) < 1.01 * target.std()


def test_heteroscedastic_weights_decrease_with_noise_variance():
    rng = np.random.default_rng(0)
    predictions, errors = np.sort(rng.uniform(1, 5, 3000)), rng.normal(size=3000)
    weights = compute_heteroscedastic_weights(predictions, predictions * errors)
    assert weights[:300].mean() > 2 * weights[-300:].mean()
    np.testing.assert_allclose(compute_heteroscedastic_weights(predictions, errors), 1, atol=0.15)


def test_robustness_weights_downweight_all_outliers_only_if_robust():
    errors = np.random.default_rng(0).normal(size=1000)
    errors[:60] = np.linspace(30, 40, 60)
    assert np.sum(compute_robustness_weights(errors, is_robust=False) < 1) == 3
    assert np.array_equal(np.flatnonzero(compute_robustness_weights(errors, is_robust=True) < 0.5), np.arange(60))


def test_additive_loo_predictions_match_gaussian_process_refits(monkeypatch):
    monkeypatch.setattr(bayesian_ridge, "compute_heteroscedastic_weights", lambda predictions, errors: np.ones(40))
    monkeypatch.setattr(bayesian_ridge, "compute_robustness_weights", lambda errors, is_robust: np.ones(40))
    _, _, basis, additive_features, target = make_additive_problem()
    result = fit_additive_model(basis, additive_features, target, np.ones(40), is_robust=False)
    bias_variance = 1e6  # approximates an unpenalized bias
    covariance = additive_features * result.block_variances[basis.block_indices] @ additive_features.T + bias_variance
    for row_index in (0, 17):
        train_mask = np.arange(40) != row_index
        train_covariance = covariance[train_mask][:, train_mask] + result.noise_variance * np.eye(39)
        expected = covariance[row_index, train_mask] @ np.linalg.solve(train_covariance, target[train_mask])
        assert result.loo_predictions[row_index] == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(("min_single_precision_noise", "tolerance"), [(np.inf, 1e-4), (0, 0.02)])
def test_likelihood_gradient_matches_finite_differences(monkeypatch, min_single_precision_noise, tolerance):
    monkeypatch.setattr("tsvr_cli.kernels.learned.likelihood.MIN_SINGLE_PRECISION_NOISE", min_single_precision_noise)
    rng, initial_estimates = np.random.default_rng(0), InitialEstimates(np.full(3, 0.3), np.zeros(3), 0.2)
    likelihood = MarginalLikelihood(*make_additive_problem(), np.linspace(0.5, 2, 40), initial_estimates)
    hyperparameters = {
        name: value + 0.1 * rng.normal(size=value.shape)
        for name, value in likelihood.make_initial_hyperparameters().items()
    }

    def compute_objective(point):
        """Return twice the profile log likelihood at the hyperparameters `point`."""
        warped_features = likelihood.centered_features + point["blend"] * likelihood.rank_offsets
        matern12, rational_quadratic = likelihood.make_components(point)
        matern12_points, rq_points = warped_features * matern12.metric, warped_features @ rational_quadratic.metric
        additive_features = likelihood.additive_features * likelihood.compute_additive_scales(point)
        covariance = 1 + additive_features @ additive_features.T
        covariance += matern12.weight * np.exp(-cdist(matern12_points, matern12_points))
        covariance += rational_quadratic.weight / (1 + cdist(rq_points, rq_points) ** 2)
        covariance += np.diag(np.exp(point["noise"]) * likelihood.relative_variances + 1e-6)
        quadratic_form = likelihood.target @ np.linalg.solve(covariance, likelihood.target)
        return -40 * np.log(quadratic_form) - np.linalg.slogdet(covariance)[1]

    gradient = likelihood.compute_gradient(hyperparameters, np.arange(40))
    for name, value in hyperparameters.items():
        step = 1e-6 * rng.normal(size=value.shape)
        forward, backward = (compute_objective(hyperparameters | {name: value + sign * step}) for sign in (1, -1))
        assert np.sum(gradient[name] * step) == pytest.approx((forward - backward) / 2, rel=tolerance), name
