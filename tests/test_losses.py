"""Tests of built-in and user-defined losses against their definitions, and with each solver."""

from dataclasses import dataclass

import cvxpy as cp
import numpy as np
import pytest
from scipy.special import expit, xlogy
from support import make_design, make_regression

from tsvr_cli.errors import TsvrError
from tsvr_cli.losses import Hinge, HuberHinge, Kink, Loss, SquaredHinge, Tube
from tsvr_cli.solvers.problem import Batch, Problem
from tsvr_cli.solvers.solve import solve


@dataclass(frozen=True)
class Huber(Loss):
    delta: float

    @property
    def derivative_bounds(self):
        return -self.delta, self.delta

    @property
    def kinks(self):
        return tuple(Kink(0.0, direction, self.delta, softness=1.0) for direction in (1, -1))

    def value(self, z):
        return self.slope(z) * (z - self.slope(z) / 2)

    def slope(self, z):
        return np.clip(z, -self.delta, self.delta)

    def prox(self, z, step):
        return z - step * self.slope(z / (1 + step))

    def conjugate(self, slope):
        return slope**2 / 2


@dataclass(frozen=True)
class Pinball(Loss):
    tau: float

    @property
    def derivative_bounds(self):
        return -self.tau, 1 - self.tau

    @property
    def kinks(self):
        return Kink(steepest=1 - self.tau), Kink(direction=-1, steepest=self.tau)

    def value(self, z):
        return z * self.slope(z)

    def slope(self, z):
        return (z > 0) - self.tau

    def prox(self, z, step):
        return z - np.clip(z, -self.tau * step, (1 - self.tau) * step)

    def conjugate(self, slope):
        return 0 * slope


@dataclass(frozen=True)
class Softplus(Loss):
    derivative_bounds = (0.0, 1.0)

    def value(self, z):
        return np.logaddexp(0, z)

    def slope(self, z):
        return expit(z)

    def prox(self, z, step):
        estimate = z
        for _ in range(30):
            estimate = estimate - (estimate + step * expit(estimate) - z) / (1 + step / 4)
        return estimate

    def conjugate(self, slope):
        return xlogy(slope, slope) + xlogy(1 - slope, 1 - slope)


CVXPY_LOSSES = {
    Hinge(): cp.pos,
    SquaredHinge(): lambda z: cp.square(cp.pos(z)) / 2,
    HuberHinge(0.4): lambda z: cp.huber(cp.pos(z), 0.4) / 2,
    Tube(0.3): lambda z: cp.pos(cp.abs(z) - 0.3),
    Huber(0.7): lambda z: cp.huber(z, 0.7) / 2,
    Pinball(0.2): lambda z: cp.maximum(0.8 * z, -0.2 * z),
    Softplus(): cp.logistic,
}
RESIDUALS = np.linspace(-3, 3, 100)
parametrize_loss = pytest.mark.parametrize("loss", CVXPY_LOSSES, ids=repr)


@parametrize_loss
def test_value_matches_cvxpy(loss):
    np.testing.assert_allclose(loss.value(RESIDUALS), CVXPY_LOSSES[loss](RESIDUALS).value, atol=1e-12)


@parametrize_loss
def test_slope_matches_finite_difference(loss):
    expected = (loss.value(RESIDUALS + 1e-6) - loss.value(RESIDUALS - 1e-6)) / 2e-6
    np.testing.assert_allclose(loss.slope(RESIDUALS), expected, atol=1e-6)


@parametrize_loss
def test_conjugate_satisfies_fenchel_young_equality(loss):
    derivatives = loss.slope(RESIDUALS)
    np.testing.assert_allclose(loss.value(RESIDUALS) + loss.conjugate(derivatives), derivatives * RESIDUALS, atol=1e-12)


@parametrize_loss
def test_prox_matches_grid_minimizer(loss):
    grid = np.linspace(-5, 5, 10_001)[:, None]
    expected = grid[(0.8 * loss.value(grid) + (grid - RESIDUALS) ** 2 / 2).argmin(axis=0), 0]
    np.testing.assert_allclose(loss.prox(RESIDUALS, np.array(0.8)), expected, atol=1e-3)


@parametrize_loss
def test_derivative_bounds_match_slope_at_large_residuals(loss):
    np.testing.assert_allclose(loss.slope(np.array([-1e9, 1e9])), np.clip(loss.derivative_bounds, -1e9, 1e9))


@pytest.mark.parametrize("loss", [loss for loss in CVXPY_LOSSES if loss.kinks], ids=repr)
def test_sum_of_kinks_equals_value(loss):
    def evaluate_kink(kink):
        multipliers = np.linspace(0, min(kink.steepest, 4), 4001)[:, None]
        return (multipliers * kink.direction * (RESIDUALS - kink.at) - kink.softness * multipliers**2 / 2).max(axis=0)

    np.testing.assert_allclose(sum(map(evaluate_kink, loss.kinks)), loss.value(RESIDUALS), atol=1e-6)


@pytest.mark.parametrize("use_quadprog", [False, True])
@pytest.mark.parametrize("has_free_bias", [False, True])
@pytest.mark.parametrize("has_squared_term", [False, True])
@parametrize_loss
def test_solve_matches_cvxpy(loss, has_squared_term, has_free_bias, use_quadprog):
    design = make_design(*make_regression(61), np.random.default_rng(0).uniform(0.5, 2, 61))
    shift = 0.4 if has_squared_term else 0
    problem = Problem(0.6, has_free_bias, has_squared_term, shift, tilt=0.15, loss=loss, cost=2.0, margin=-0.2)
    if use_quadprog and not loss.kinks:
        with pytest.raises(TsvrError, match="quadprog requires a loss that defines `kinks`, but Softplus"):
            solve(design, [problem], use_quadprog=True)
        return
    coefficients = cp.Variable(design.coefficient_count)
    residuals = design.dense_operator.matrix @ coefficients - design.target
    squared_terms = cp.square(residuals + 0.4) / 2 if has_squared_term else 0
    row_losses = 2 * CVXPY_LOSSES[loss](residuals + 0.2) - 0.15 * residuals + squared_terms
    penalty = 0.3 * cp.sum_squares(coefficients[:-1] if has_free_bias else coefficients)
    cp.Problem(cp.Minimize(penalty + design.weights @ row_losses)).solve(cp.CLARABEL)
    actual = solve(design, [problem], use_quadprog=use_quadprog).coefficients[0]
    np.testing.assert_allclose(actual, coefficients.value, atol=2e-3)


@pytest.mark.parametrize(("loss", "expected_solver"), [(Pinball(0.2), "screening"), (Huber(0.7), "Newton")])
def test_custom_loss_with_kinks_uses_specialized_solver(loss, expected_solver):
    solution = solve(make_design(*make_regression(12_000)), [Problem(1.0, squares=True, loss=loss)])
    assert solution.solver_name == expected_solver
    assert solution.duality_gap < 1e-9


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ({"ridge": 1.0, "squares": True, "loss": "huber"}, "'huber' is not a loss"),
        ({"ridge": 1.0}, "requires a loss if squares=False"),
        ({"ridge": 0.0, "squares": True}, "requires ridge > 0"),
        ({"ridge": 1.0, "shift": 0.1, "loss": Tube(0.1)}, "requires shift=0 if squares=False"),
        (
            {"ridge": 1.0, "free_bias": True, "tilt": 2.0, "loss": Hinge()},
            "Hinge with a free bias has no unique finite minimizer",
        ),
    ],
)
def test_problem_rejects_invalid_arguments(arguments, expected_message):
    with pytest.raises(TsvrError, match=expected_message):
        Problem(**arguments)


def test_batch_rejects_mixed_formulations():
    with pytest.raises(TsvrError, match=r"cannot mix problem formulations, but got Hinge .* and Tube"):
        Batch([Problem(1.0, loss=Hinge()), Problem(1.0, loss=Tube(0.1))])
