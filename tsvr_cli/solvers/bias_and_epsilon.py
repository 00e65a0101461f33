"""Exact minimization over the scalar variables of a problem, the bias and epsilon, for fixed feature coefficients.

An optimized epsilon ≥ 0 moves each kink of the loss outward, at a cost that is linear in epsilon. The optimal epsilon
is a weighted quantile of the residuals, as is the optimal bias of an objective that is piecewise linear in the bias.
"""

import numpy as np

from tsvr_cli.arrays import Array
from tsvr_cli.solvers.design import Design
from tsvr_cli.solvers.problem import Batch

MAX_ITERATIONS = 60  # sufficient for pure bisection; Newton steps usually converge in two or three


def compute_midpoint_quantile(values: Array, weights: Array, fraction: float) -> float:
    """Return the quantile of `values` at `fraction`, weighted by `weights`.

    If the quantile is an interval, return its midpoint, so that all solvers give the same result.
    """
    fractions = np.clip(fraction + np.array([-1e-11, 1e-11]), 1e-15, 1 - 1e-15)
    if not weights.all():
        values, weights = values[weights > 0], weights[weights > 0]
    if weights.min() == weights.max():
        ranks = np.ceil(fractions * len(values)).astype(int) - 1
        upper_tail = np.partition(values, ranks[0])[ranks[0] :]
        return float(upper_tail[0] + upper_tail[ranks[1] - ranks[0] :].min()) / 2
    return float(np.quantile(values, fractions, weights=weights, method="inverted_cdf").mean())


def compute_epsilon_costs(design: Design, batch: Batch) -> Array:
    """Return a column with the cost per unit of epsilon of each problem in `batch` on `design`.

    At the optimum, these costs bound the L1 norm of the dual variables.
    """
    return batch.cost * batch.outside_fraction * design.loss_weights.sum()


def compute_optimal_epsilons(design: Design, batch: Batch, coefficients: Array) -> Array:
    """Return a column of the epsilons ≥ 0 at which `batch.outside_fraction` of the rows lies beyond the kinks.

    The residuals are those of `coefficients` on the rows of `design`.
    """
    excesses = batch.compute_excess(design.compute_all_residuals(batch, coefficients))
    return np.array(
        [
            [max(compute_midpoint_quantile(excess, design.loss_weights, 1 - fraction), 0.0)]
            for excess, fraction in zip(excesses, batch.outside_fraction[:, 0], strict=True)
        ]
    )


def fix_optimal_epsilons(design: Design, batch: Batch, coefficients: Array) -> tuple[Batch, Array]:
    """Return `batch` with each optimized epsilon fixed at its optimum for `coefficients`, and those epsilons.

    The optimum is computed on the rows of `design`.
    """
    if not batch.has_optimized_epsilon:
        return batch, np.zeros((len(batch), 1))
    epsilons = compute_optimal_epsilons(design, batch, coefficients)
    problems = [
        problem.with_fixed_epsilon(epsilon)
        for problem, epsilon in zip(batch.problems, epsilons[:, 0].tolist(), strict=True)
    ]
    return batch.with_problems(problems), epsilons


def compute_proximal_epsilons(
    excess: Array, prox_step: Array, weights: Array, outside_fraction: Array, initial: Array
) -> Array:
    """Return a column with the epsilon ≥ 0 of ADMM's proximal step, by Newton's method safeguarded by bisection.

    Epsilon solves  Σ `weights` clip(`excess` - epsilon, 0, `prox_step`) = `outside_fraction` Σ `weights` `prox_step`.
    `excess` has the shape (problems, rows), and the iteration starts from the column `initial`.
    """
    rhs = outside_fraction * (np.broadcast_to(prox_step, excess.shape) @ weights)[:, None]
    lower_bounds = np.full(initial.shape, -1e-300)
    upper_bounds = np.maximum(excess.max(axis=1, keepdims=True), 0).astype(float)
    epsilons = np.clip(initial, 0, upper_bounds)
    for _ in range(MAX_ITERATIONS):
        violations = excess - epsilons
        residuals = (violations.clip(0, prox_step) @ weights)[:, None] - rhs
        has_converged = (np.abs(residuals) <= 1e-10 * rhs) | ((epsilons == 0) & (residuals < 0))
        if has_converged.all():
            break
        lower_bounds = np.where(residuals > 0, epsilons, lower_bounds)
        upper_bounds = np.where(residuals > 0, upper_bounds, epsilons)
        derivatives = (((violations > 0) & (violations < prox_step)) @ weights)[:, None]
        steps = np.divide(residuals, derivatives, out=np.full(derivatives.shape, np.inf), where=derivatives > 0)
        newton_iterates = np.maximum(epsilons + steps, 0)
        is_bracketed = (lower_bounds < newton_iterates) & (newton_iterates < upper_bounds)
        next_epsilons = np.where(is_bracketed, newton_iterates, (lower_bounds + upper_bounds) / 2)
        epsilons = np.where(has_converged, epsilons, next_epsilons)
    return epsilons


def optimize_bias(design: Design, batch: Batch, coefficients: Array) -> Array:
    """Return `coefficients` with the optimal bias if the objective is piecewise linear in it, and else unchanged.

    Each row of `coefficients` belongs to one problem of `batch` on `design`.
    """
    if not (batch.has_dual_equality and batch.loss.is_piecewise_linear):
        return coefficients
    coefficients = coefficients.copy()
    coefficients[:, -1] = 0
    residuals = design.compute_all_residuals(batch, coefficients)
    for i, problem in enumerate(batch.problems):
        assert problem.loss is not None
        # As b increases, the mean derivative of the loss rises from its minimum to its maximum, with a jump at each
        # breakpoint. At the optimum it equals tilt / cost.
        kinks, (min_derivative, max_derivative) = problem.loss.kinks, problem.loss.derivative_bounds
        breakpoints = np.hstack([problem.margin + kink.at - residuals[i] for kink in kinks])
        jumps = np.hstack([design.weights * kink.steepest for kink in kinks])
        fraction = np.asarray((problem.tilt / problem.cost - min_derivative) / (max_derivative - min_derivative)).item()
        coefficients[i, -1] = compute_midpoint_quantile(breakpoints, jumps, fraction)
        if problem.outside:
            # Half of the fraction `outside` lies beyond each edge of the tube, unless that requires epsilon < 0.
            tail_fractions = problem.outside / 2, 1 - problem.outside / 2
            lower_edge, upper_edge = (
                compute_midpoint_quantile(problem.margin - residuals[i], design.weights, tail_fraction)
                for tail_fraction in tail_fractions
            )
            if upper_edge - lower_edge >= 2 * kinks[0].at:
                coefficients[i, -1] = (lower_edge + upper_edge) / 2
    return coefficients
