"""Tests of closed-form leave-one-out errors against explicit refits."""

import numpy as np
import pytest
from sklearn.linear_model import Ridge
from support import make_dataset, make_design, make_regression

from tsvr_cli.algorithms.registry import get_algorithm
from tsvr_cli.metrics import MAE, RMSE
from tsvr_cli.selection.held_out import compute_loo_errors, make_loo_function
from tsvr_cli.selection.ridge_path import RidgePath, select_ridge


def compute_loo_predictions(features, target, weights, ridge):
    """Predict each row of `features` with a ridge regression that is fitted to `target` on all other rows.

    `weights` are the row weights, and `ridge` is the regularization weight.
    """
    return np.array(
        [
            Ridge(ridge)
            .fit(features[train_mask], target[train_mask], weights[train_mask])
            .predict(features[~train_mask])[0]
            for train_mask in ~np.eye(len(target), dtype=bool)
        ]
    )


@pytest.mark.parametrize(("metric", "exponent"), [(RMSE, 2), (MAE, 1)])
def test_loo_errors_match_refits_with_weights_and_asymmetric_params(metric, exponent):
    (features, target), weights = make_regression(30), np.linspace(0.2, 4, 30)
    problems = get_algorithm("lstsvr").make_problems({"c1": 0.5, "c2": 0.1, "eps1": 0.9, "eps2": 0.1}, 30)
    lower_bound = compute_loo_predictions(features, target - 0.9, weights, 2)
    upper_bound = compute_loo_predictions(features, target + 0.1, weights, 10)
    expected = abs((lower_bound + upper_bound) / 2 - target) ** exponent @ weights
    errors = compute_loo_errors(RidgePath(make_design(features, target, weights)).compute_loo_residuals, [problems])
    assert metric.compute_losses(errors) @ weights == pytest.approx([expected])


def test_make_loo_function_matches_refits():
    (features, target), weights, row_indices = make_regression(70, 60), np.linspace(0.2, 4, 70), np.arange(0, 70, 3)
    actual = make_loo_function(make_design(features, target, weights), row_indices)(np.array([0.5, 8.0]))
    expected = [(target - compute_loo_predictions(features, target, weights, ridge))[row_indices] for ridge in (0.5, 8)]
    np.testing.assert_allclose(actual, expected, atol=1e-7)


def test_select_ridge_minimizes_loo_error():
    (features, target), ridges = make_regression(30, 12, noise=2), 4.0 ** np.arange(-2, 6)
    mse_values = [
        np.mean((compute_loo_predictions(features, target, np.ones(30), ridge) - target) ** 2) for ridge in ridges
    ]
    result = select_ridge(make_design(features, target), make_dataset(features, target), ridges, RMSE, 0)
    assert result.ridge == pytest.approx(ridges[np.argmin(mse_values)])
    assert result.error**2 == pytest.approx(min(mse_values))
