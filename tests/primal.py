"""Reference solutions of the published primal problems, computed with CVXPY and independent of `tsvr_cli`."""

import cvxpy as cp
import numpy as np

PARAMETER_NAMES = "c", "eps", "reg", "nu", "delta", "tau"


def solve_lower_problem(algorithm_name, features, target, c, eps, reg, nu, delta, tau):
    """Return the fitted values of the lower bound function of `algorithm_name` on `features` and `target`.

    For nusvr, return both bounds, of shape (2, row_count). `c` is the cost of the loss, `eps` the insensitivity margin,
    `reg` the regularization weight, `nu` the ν parameter, `delta` the Huber threshold and `tau` the quantile. Each
    algorithm ignores the hyperparameters that its objective does not contain.
    """
    coefficients, bias, epsilon = cp.Variable(features.shape[1]), cp.Variable(), cp.Variable(nonneg=True)
    row_count, fitted, shifted_target = len(target), features @ coefficients + bias, target - eps
    penalty = cp.sum_squares(coefficients) / 2
    penalty_with_bias = penalty + bias**2 / 2
    objective = {
        "tsvr": lambda: (
            cp.sum_squares(shifted_target - fitted) / 2
            + reg * penalty_with_bias
            + c * cp.sum(cp.pos(fitted - shifted_target))
        ),
        "ltsvr": lambda: (
            cp.sum_squares(shifted_target - fitted) / 2
            + reg * penalty_with_bias
            + c / 2 * cp.sum_squares(cp.pos(fitted - shifted_target))
        ),
        "lstsvr": lambda: penalty + c / 2 * cp.sum_squares(shifted_target - fitted),
        "tbsvr": lambda: (
            reg * penalty_with_bias + cp.sum_squares(target - fitted) / 2 + c * cp.sum(cp.pos(fitted - target - eps))
        ),
        "tpisvr": lambda: penalty - nu / row_count * cp.sum(fitted) + c / row_count * cp.sum(cp.pos(fitted - target)),
        "svr": lambda: penalty + c * cp.sum(cp.pos(cp.abs(target - fitted) - eps)),
        "hubertsvr": lambda: (
            cp.sum_squares(shifted_target - fitted) / 2
            + reg * penalty_with_bias
            + c / 2 * cp.sum(cp.huber(cp.pos(fitted - shifted_target), delta))
        ),
        "nutsvr": lambda: (
            reg * penalty_with_bias
            + cp.sum_squares(target - fitted) / 2
            + c * (nu * epsilon + cp.sum(cp.pos(fitted - target - epsilon)) / row_count)
        ),
        "tsvqr": lambda: (
            penalty_with_bias + c * tau * cp.sum(target - fitted) + c * cp.sum(cp.pos(fitted - target + eps))
        ),
        "nusvr": lambda: penalty + c * (nu * row_count * epsilon + cp.sum(cp.pos(cp.abs(target - fitted) - epsilon))),
    }[algorithm_name]()
    cp.Problem(cp.Minimize(objective)).solve(cp.CLARABEL, tol_gap_abs=1e-11, tol_gap_rel=1e-11, tol_feas=1e-11)
    return fitted.value + np.array([[-1], [1]]) * epsilon.value if algorithm_name == "nusvr" else fitted.value


def solve_twin_primal(algorithm_name, features, target, params):
    """Return the fitted values of the lower and the upper bound function, of shape (2, row_count).

    The problems are those of `algorithm_name` on `features` and `target`, with the hyperparameters `params`.
    """

    def solve_bound(bound_number, sign):
        bound_params = {name: params.get(f"{name}{bound_number}", params.get(name, 0)) for name in PARAMETER_NAMES}
        bound_params["reg"] = params.get(f"c{bound_number + 2}", bound_params["reg"])
        bound_params["tau"] = bound_params["tau"] if sign > 0 else 1 - bound_params["tau"]
        return sign * solve_lower_problem(algorithm_name, features, sign * target, **bound_params)

    if algorithm_name == "nusvr":
        return solve_bound(1, 1)
    if algorithm_name == "svr":
        return solve_bound(1, 1) + np.array([[-1], [1]]) * params["eps"]
    return np.array([solve_bound(1, 1), solve_bound(2, -1)])


def standardize_columns(values):
    """Scale each column of `values` to mean 0 and standard deviation 1. A constant column is only centered."""
    return (values - values.mean(axis=0)) / np.where(np.ptp(values, axis=0) > 0, values.std(axis=0), 1)
