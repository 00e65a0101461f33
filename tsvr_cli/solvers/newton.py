"""A damped Newton method, which is exact for piecewise quadratic losses and approximate for hinges on many rows."""

from dataclasses import dataclass

import numpy as np

from tsvr_cli.arrays import Array
from tsvr_cli.backend.base import get_backend
from tsvr_cli.losses import Loss
from tsvr_cli.solvers.bias_and_epsilon import compute_epsilon_costs, fix_optimal_epsilons
from tsvr_cli.solvers.design import Design
from tsvr_cli.solvers.least_squares import solve_least_squares
from tsvr_cli.solvers.problem import Batch, PrimalDualPoint

SMOOTHING_ROWS_PER_COLUMN = 300  # the number of rows near the kink from which the Hessian of a hinge is estimated


@dataclass(frozen=True)
class _QuadraticModel:
    """The objective, gradient and Hessian of each problem at one coefficient vector."""

    objective: Array
    gradient: Array
    hessian: Array


def solve_newton(design: Design, batch: Batch, tolerance: float | Array) -> PrimalDualPoint:
    """Solve `batch` on `design` by Newton's method, starting from the least-squares solution.

    Iteration stops when the RMS change of the fit is below `tolerance`.
    """
    coefficients = run_damped_newton(
        design,
        batch,
        solve_least_squares(design, batch).coefficients,
        np.full(len(batch), tolerance),
        max_iterations=200,
    )
    z = design.compute_residuals(batch, coefficients) - batch.margin
    return PrimalDualPoint(coefficients, design.get_costs(batch) * batch.loss.slope(z))


def run_damped_newton(design: Design, batch: Batch, initial: Array, tolerances: Array, max_iterations: int) -> Array:
    """Return the coefficients of `batch` on `design` after at most `max_iterations` Newton steps from `initial`.

    A step that increases the objective is halved. A problem has converged when the RMS change of its fitted values is
    at most its entry of `tolerances`.
    """
    coefficients, objectives = initial.copy(), np.full(len(batch), np.inf)
    steps, active_indices = np.zeros_like(initial), np.arange(len(batch))
    for _ in range(max_iterations):
        trial_coefficients = coefficients[active_indices] + steps[active_indices]
        model = _build_quadratic_model(design, batch.take(active_indices), trial_coefficients)
        is_accepted = model.objective <= objectives[active_indices]
        accepted_indices = active_indices[is_accepted]
        coefficients[accepted_indices] = trial_coefficients[is_accepted]
        objectives[accepted_indices] = model.objective[is_accepted]
        newton_steps = -get_backend().factorize_cholesky(model.hessian).solve(model.gradient)
        steps[active_indices] = np.where(is_accepted[:, None], newton_steps, steps[active_indices] / 2)
        rms_changes = np.sqrt(
            np.abs(np.vecdot(steps @ design.dense_operator.gram, steps)) / design.operator.total_weight
        )
        active_indices = active_indices[rms_changes[active_indices] > tolerances[active_indices]]
        if not len(active_indices):
            return coefficients + steps
    return coefficients


def estimate_kink_distances(design: Design, batch: Batch, coefficients: Array, row_count: float) -> Array:
    """Estimate the distance from the kinks within which the nearest `row_count` rows of `design` lie.

    The result has one value for each problem in `batch`, at its row of `coefficients`.
    """
    sample = slice(None, None, 1 + design.row_count // 16384)
    distances = np.abs(batch.compute_excess(design.compute_residuals(batch, coefficients, sample)))
    return np.maximum(
        np.quantile(distances, min(row_count / design.row_count, 0.5), axis=1),
        1e-9 * design.get_target_stds(batch)[:, 0],
    )


def _build_quadratic_model(design: Design, batch: Batch, coefficients: Array) -> _QuadraticModel:
    """Return the second-order expansion at `coefficients` of each objective of `batch` on `design`.

    Epsilon is fixed at its optimum.
    """
    epsilon_costs, has_optimized_epsilon = compute_epsilon_costs(design, batch), batch.has_optimized_epsilon
    batch, epsilons = fix_optimal_epsilons(design, batch, coefficients)
    operator, loss, weights = design.dense_operator, batch.loss, design.loss_weights
    # The second derivative of a hinge is zero almost everywhere, so its kink is smoothed over the nearest rows.
    is_smoothed = loss.is_piecewise_linear
    bandwidths = (
        estimate_kink_distances(design, batch, coefficients, SMOOTHING_ROWS_PER_COLUMN * design.coefficient_count)[
            :, None
        ]
        if is_smoothed
        else np.empty(0)
    )
    # For a smoothed hinge, this array is the mask of the rows within the bandwidth.
    second_derivatives = np.empty((len(batch), design.row_count), dtype=bool if is_smoothed else float)
    block_losses: dict[int, Array] = {}

    def compute_derivatives(block: slice, fitted_values: Array) -> Array:
        """Return the loss derivatives at `fitted_values` of `block`, and record the loss and second derivatives."""
        z = fitted_values - (design.get_signed_targets(batch, block) + batch.margin)
        second_derivatives[:, block] = (
            np.abs(loss.compute_excess(z)) < bandwidths if is_smoothed else _compute_second_derivatives(loss, z)
        )
        block_losses[block.start] = loss.value(z) @ weights[block]
        return loss.slope(z) if design.row_costs is None else loss.slope(z) * design.row_costs[block]

    loss_gradient = batch.cost * operator.compute_gradient(coefficients, compute_derivatives)
    losses = batch.cost[:, 0] * np.sum([block_losses[start] for start in sorted(block_losses)], axis=0)
    hessians, linear_terms = design.compute_hessians(batch), design.compute_linear_terms(batch)
    hessian_products = (hessians @ coefficients[:, :, None])[:, :, 0]
    for i, row_curvatures in enumerate(second_derivatives):
        if not is_smoothed:
            hessians[i] += batch.cost[i] * operator.compute_weighted_gram(weights * row_curvatures)
        elif row_curvatures.any():
            local_operator = operator.take(np.flatnonzero(row_curvatures))
            local_weight, local_sums = local_operator.total_weight, local_operator.column_sums
            # Mixing in 2% of the full Gram matrix regularizes the columns that are zero in all rows near the kink.
            gram = 0.98 * local_operator.gram + 0.02 * operator.gram * local_weight / operator.total_weight
            if has_optimized_epsilon and epsilons[i] and len(loss.kinks) == 1:
                # The optimized epsilon absorbs the mean change of the fitted values.
                gram -= 0.98 * np.outer(local_sums, local_sums) / local_weight
            hessians[i] += batch.cost[i] / (2 * bandwidths[i]) * gram
    smooth_objectives = np.vecdot(hessian_products / 2 - linear_terms, coefficients)
    return _QuadraticModel(
        objective=smooth_objectives + losses + (epsilon_costs * epsilons)[:, 0],
        gradient=hessian_products - linear_terms + loss_gradient,
        hessian=hessians,
    )


def _compute_second_derivatives(loss: Loss, z: Array) -> Array:
    """Return the second derivative of `loss` at `z`. Each soft kink adds 1 / softness in its quadratic region."""
    second_derivatives = np.zeros(z.shape)
    for kink in loss.kinks:
        excess = kink.compute_excess(z)
        second_derivatives += ((excess > 0) & (excess < kink.steepest * kink.softness)) / kink.softness
    return second_derivatives
