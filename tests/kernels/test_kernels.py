"""Standard kernels and their Nyström approximation, compared with reference solutions."""

import numpy as np
import pytest
from primal import solve_twin_primal, standardize_columns
from scipy.spatial.distance import cdist
from sklearn.svm import SVR
from support import FIXED_PARAMS, compute_rmse, fit_dataset, make_dataset, make_regression, predict_twin_functions

from tsvr_cli.kernels.kernel import make_standard_kernel
from tsvr_cli.names import ALGORITHMS, KERNELS

REFERENCE_KERNELS = {
    "rbf": lambda left, right: np.exp(-0.3 * cdist(left, right) ** 2),
    "laplace": lambda left, right: np.exp(-0.3 * cdist(left, right)),
    "poly": lambda left, right: (0.3 * left @ right.T + 1) ** 3,
}
KERNEL_PARAMS = {"rbf": "gamma=0.3", "laplace": "gamma=0.3", "poly": "gamma=0.3 degree=3 coef0=1"}


def make_standardized_data(row_count=120):
    """Return `row_count` rows of standardized training features and target, and 30 rows of test features."""
    features, target = make_regression(row_count)
    return standardize_columns(features), standardize_columns(target), np.random.default_rng(5).normal(size=(30, 3))


@pytest.mark.parametrize("row_count", [1, 3001])
@pytest.mark.parametrize("kernel_name", REFERENCE_KERNELS)
def test_kernel_matmat_matches_dense_product(kernel_name, row_count):
    rng = np.random.default_rng(0)
    features = rng.normal(size=(row_count, 4))
    landmarks = rng.normal(size=(700, 4))
    coefficients = rng.normal(size=(700, 2))
    landmarks[0] = features[0]
    kernel = make_standard_kernel(kernel_name, {"gamma": 0.3, "degree": 3, "coef0": 1.0}, landmarks)
    expected = REFERENCE_KERNELS[kernel_name](features, landmarks) @ coefficients
    np.testing.assert_allclose(kernel.matmat(features, landmarks, coefficients), expected, atol=1e-9)


@pytest.mark.parametrize("kernel_name", REFERENCE_KERNELS)
def test_kernel_svr_matches_libsvm(kernel_name):
    features, target, test_features = make_standardized_data()
    reference = SVR(kernel=REFERENCE_KERNELS[kernel_name], C=2, epsilon=0.1, tol=1e-9).fit(features, target)
    params = f"{FIXED_PARAMS['svr']} {KERNEL_PARAMS[kernel_name]}"
    model = fit_dataset(make_dataset(features, target), "svr", params, kernel=kernel_name)
    np.testing.assert_allclose(model.predict(test_features).prediction, reference.predict(test_features), atol=2e-4)
    assert model.record.support_vector_count == len(reference.support_)


@pytest.mark.parametrize("kernel_name", REFERENCE_KERNELS)
def test_lstsvr_matches_kernel_ridge_with_unpenalized_bias(kernel_name):
    features, target, test_features = make_standardized_data()
    compute_kernel, ones = REFERENCE_KERNELS[kernel_name], np.ones((len(target), 1))
    kkt_matrix = np.block([[compute_kernel(features, features) + np.eye(len(target)) / 4, ones], [ones.T, 0]])
    *dual_coefficients, bias = np.linalg.solve(kkt_matrix, np.append(target, 0))
    expected = compute_kernel(test_features, features) @ dual_coefficients + bias
    model = fit_dataset(make_dataset(features, target), "lstsvr", f"c=4 {KERNEL_PARAMS[kernel_name]}", kernel_name)
    np.testing.assert_allclose(model.predict(test_features).prediction, expected, atol=1e-6)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_columns_form_matches_linear_fit_on_kernel_matrix(algorithm):
    features, target, _ = make_standardized_data(51)
    params = FIXED_PARAMS[algorithm] + " gamma=0.3"
    model = fit_dataset(make_dataset(features, target), algorithm, params, kernel="rbf", kernel_form="columns")
    expected = solve_twin_primal(algorithm, REFERENCE_KERNELS["rbf"](features, features), target, model.record.params)
    np.testing.assert_allclose(predict_twin_functions(model, features), expected, atol=1e-4)


def test_nystrom_error_decreases_with_landmark_count():
    features, target, test_features = make_standardized_data(2100)
    expected = SVR(C=2, epsilon=0.1, gamma=0.3, tol=1e-8).fit(features, target).predict(test_features)
    models = {
        count: fit_dataset(make_dataset(features, target), "svr", "c=2 eps=0.1 gamma=0.3", "rbf", landmark_count=count)
        for count in (20, None, 2100)
    }
    max_errors = {
        count: abs(model.predict(test_features).prediction - expected).max() for count, model in models.items()
    }
    assert max_errors[20] > 0.03
    assert max_errors[None] < 0.03
    assert max_errors[2100] < 1e-3
    assert models[20].record.representation.split(",")[0] == "20 landmarks"
    assert models[2100].record.representation.split(",")[0] == "exact kernel"


def test_nystrom_fits_feature_outliers():
    features, target = make_regression(3000)
    features[:3], target[:3] = [[40, 0, 0], [0, 40, 0], [0, 0, 40]], 50
    model = fit_dataset(make_dataset(features, target), "lstsvr", "c=1000 gamma=0.2", kernel="rbf", landmark_count=150)
    np.testing.assert_allclose(model.predict(features[:3]).prediction, 50, rtol=0.01)


def test_single_precision_matches_double_precision():
    features, target, test_features = make_standardized_data(2100)
    float32_model, float64_model = (
        fit_dataset(make_dataset(features, target), "lstsvr", "c=8 gamma=0.3", kernel="laplace", landmark_count=count)
        for count in (2099, 2100)
    )
    assert "single precision" in float32_model.record.representation
    assert "single" not in float64_model.record.representation
    np.testing.assert_allclose(
        float32_model.predict(test_features).prediction, float64_model.predict(test_features).prediction, atol=2e-3
    )


@pytest.mark.parametrize("kernel_form", ["features", "columns"])
@pytest.mark.parametrize("kernel_name", KERNELS[1:])
@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_tuned_kernel_model_fits_quadratic_target(algorithm, kernel_name, kernel_form):
    rng = np.random.default_rng(0)
    features = rng.uniform(-2, 2, (300, 2))
    target = features[:, 0] ** 2 + features[:, 1] + 0.1 * rng.normal(size=300)
    dataset = make_dataset(features[:100], target[:100])
    model = fit_dataset(dataset, algorithm, kernel=kernel_name, kernel_form=kernel_form)
    assert compute_rmse(model.predict(features[100:]).prediction, target[100:]) < 0.25
