"""The duality gap certificate, which is computed from the training rows, independently of any solver's estimates."""

import numpy as np

from tsvr_cli.arrays import Array
from tsvr_cli.solvers.bias_and_epsilon import compute_epsilon_costs, fix_optimal_epsilons
from tsvr_cli.solvers.design import Design
from tsvr_cli.solvers.problem import Batch, PrimalDualPoint

EXACT_FIT_RESIDUAL_STDS = 1e-4  # a fit counts as exact below this residual, in target standard deviations
EXACT_FIT_EXCESS_FRACTION = 1e-3  # the fraction of that residual that is assumed to lie beyond a kink


def compute_relative_gaps(design: Design, batch: Batch, point: PrimalDualPoint) -> Array:
    """Return, for each problem of `batch` on `design`, an upper bound on the relative suboptimality of `point`.

    For any feasible multipliers a, the duality gap is ½ gᵀQ⁻¹g + Σ s cost (h(z) + h*(a/cost) - z a/cost), where z = r -
    margin, g is the gradient of the Lagrangian and h* is the convex conjugate of the loss h. Every term is
    non-negative, so there is no cancellation. A gap that is not finite is returned as infinity. Each gap is relative to
    the objective's magnitude.
    """
    operator, coefficients = design.operator, point.coefficients
    multipliers = _make_feasible(design, batch, point.multipliers) if batch.has_loss else point.multipliers
    epsilon_terms: Array = np.zeros((2, len(batch)))  # the contributions of epsilon to the gap and to the objective
    if batch.has_optimized_epsilon:
        # The dual bounds the weighted L1 norm of the multipliers. The slack in that constraint adds to the gap.
        epsilon_costs = compute_epsilon_costs(design, batch)
        multiplier_norms = (np.abs(multipliers) @ design.weights)[:, None]
        multipliers = multipliers * (epsilon_costs / np.maximum(multiplier_norms, epsilon_costs))
        batch, epsilons = fix_optimal_epsilons(design, batch, coefficients)
        epsilon_terms = (epsilons * np.hstack([np.maximum(epsilon_costs - multiplier_norms, 0), epsilon_costs])).T
    block_sums: dict[int, Array] = {}

    def compute_lagrangian_derivatives(block: slice, fitted_values: Array) -> Array:
        """Return the derivatives at `fitted_values`; record the gap and objective terms of `block` in `block_sums`."""
        residuals, weights = fitted_values - design.get_signed_targets(batch, block), design.weights[block]
        row_objectives = residuals**2 / 2 if batch.has_squared_term else np.abs(batch.tilt * residuals)
        derivatives, block_gaps = batch.compute_smooth_derivatives(residuals), np.zeros(len(batch))
        if batch.has_loss:
            z, duals = residuals - batch.margin, multipliers[:, block]
            costs = design.get_costs(batch, block)
            losses = costs * batch.loss.value(z)
            block_gaps = (losses + costs * batch.loss.conjugate(duals / costs) - duals * z) @ weights
            derivatives, row_objectives = derivatives + duals, row_objectives + losses
        block_sums[block.start] = np.array([block_gaps, row_objectives @ weights])
        return derivatives

    data_gradient = operator.compute_gradient(coefficients, compute_lagrangian_derivatives)
    gradient = data_gradient + design.compute_penalty_gradient(batch, coefficients)
    loss_gaps, objectives = np.sum([block_sums[start] for start in sorted(block_sums)], axis=0) + epsilon_terms
    feature_coefficients = _with_zero_bias(coefficients)
    objectives += batch.ridge[:, 0] / 2 * operator.compute_inner_products(feature_coefficients, feature_coefficients)
    gaps = np.abs(_compute_inverse_norms(design, batch, gradient)) / 2 + loss_gaps
    denominators = np.maximum(objectives, compute_min_objectives(design, batch))
    return np.nan_to_num(np.abs(gaps) / denominators, nan=np.inf, posinf=np.inf)


def _compute_inverse_norms(design: Design, batch: Batch, gradient: Array) -> Array:
    """Return gᵀQ⁻¹g, or an upper bound on it, for each row g of `gradient`.

    Q is the Hessian of the smooth terms of the corresponding problem of `batch` on `design`.
    """
    operator = design.operator
    if not batch.has_squared_term:
        # Q contains only the ridge penalty. For a free bias, feasible multipliers make the bias gradient zero.
        bias_gradient = np.zeros((len(batch), 1)) if batch.has_free_bias else gradient[:, -1:]
        feature_gradient = _with_zero_bias(gradient - bias_gradient * operator.bias_vector)
        squared_norms = operator.compute_inner_products(feature_gradient, feature_gradient) + bias_gradient[:, 0] ** 2
        return squared_norms / batch.ridge[:, 0]
    if (bound := operator.bound_inverse_norms(gradient, batch.ridge)) is not None:
        return bound
    step = operator.make_ridge_solver(batch.ridge, batch.has_free_bias)(gradient)
    if operator.is_well_conditioned(batch.ridge, batch.has_free_bias):
        return operator.compute_inner_products(gradient, step)
    # The factorization may have the same errors as the solver that used it. With the step s and the residual
    # e = g - Qs computed from the rows, gᵀQ⁻¹g = (g + e)ᵀs + eᵀQ⁻¹e. The last term is bounded using only the ridge
    # and the curvature in the bias.
    gram_product = operator.compute_gradient(step, lambda block, fitted_values: fitted_values)
    hessian_product = gram_product + batch.ridge * _with_zero_bias(step)
    if not batch.has_free_bias:
        hessian_product += batch.ridge * (step @ operator.bias_vector)[:, None] * operator.bias_vector
    error = gradient - hessian_product
    centered_error = _with_zero_bias(error - error[:, -1:] * operator.column_sums / operator.total_weight)
    error_bound = (
        operator.compute_inner_products(centered_error, centered_error) / batch.ridge[:, 0]
        + error[:, -1] ** 2 / operator.total_weight
    )
    return np.abs(operator.compute_inner_products(gradient + error, step)) + error_bound


def _with_zero_bias(coefficients: Array) -> Array:
    return np.column_stack([coefficients[:, :-1], np.zeros(len(coefficients))])


def compute_min_objectives(design: Design, batch: Batch) -> Array:
    """Return the objective of a nearly exact fit to `design`, for each problem in `batch`.

    This is a lower limit for the denominator of the relative gap, which would be undefined for an exact fit.
    """
    residual = EXACT_FIT_RESIDUAL_STDS * design.get_target_stds(batch)[:, 0]
    if batch.has_squared_term:
        row_objectives = np.full(len(batch), residual**2)
    else:
        row_objectives = EXACT_FIT_EXCESS_FRACTION * residual * batch.cost[:, 0]
    return design.operator.total_weight * row_objectives


def _make_feasible(design: Design, batch: Batch, multipliers: Array) -> Array:
    """Return `multipliers` clipped to their box constraints and, if the dual has an equality, moved to satisfy it.

    The constraints are those of the problems of `batch` on `design`.
    """
    lower_bounds, upper_bounds = (design.get_costs(batch) * bound for bound in batch.loss.derivative_bounds)
    multipliers = np.minimum(np.maximum(multipliers, lower_bounds), upper_bounds)
    if not batch.has_dual_equality:
        return multipliers
    # The equality requires the weighted mean of the multipliers to equal the tilt. All multipliers are interpolated
    # toward one feasible value on the opposite side of the tilt.
    means = (multipliers @ design.weights)[:, None] / design.operator.total_weight
    endpoints = np.clip(batch.tilt + np.where(means > batch.tilt, -batch.cost, batch.cost), lower_bounds, upper_bounds)
    return multipliers + (means - batch.tilt) / (means - endpoints) * (endpoints - multipliers)
