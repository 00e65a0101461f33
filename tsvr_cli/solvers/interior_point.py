"""A primal-dual interior point method for piecewise linear losses, vectorized over a batch.

Each hinge is the program  min c ξ  subject to  ξ - σ = Gu - kink  and  ξ, σ ≥ 0,  where c is the upper bound of its
dual variable. The duals of σ and ξ are α and η = c - α. The optimality conditions are

    Qu - p + Gᵀα = 0,    σα = 0,    ξη = 0.

The predictor-corrector steps follow Mehrotra, "On the implementation of a primal-dual interior point method", SIAM
Journal on Optimization 2 (1992).
"""

from dataclasses import dataclass

import numpy as np

from tsvr_cli.arrays import Array, IndexArray
from tsvr_cli.backend.base import get_backend
from tsvr_cli.linalg.dense_operator import DenseOperator
from tsvr_cli.solvers.bias_and_epsilon import compute_optimal_epsilons
from tsvr_cli.solvers.certificate import compute_min_objectives
from tsvr_cli.solvers.design import Design
from tsvr_cli.solvers.problem import Batch, PrimalDualPoint
from tsvr_cli.solvers.quadratic_program import QuadraticProgram, build_quadratic_program, make_primal_dual_point

MAX_ITERATIONS = 120  # a typical solve takes 10 to 30


def solve_interior_point(
    design: Design, batch: Batch, tolerance: float, loss_design: Design | None = None
) -> PrimalDualPoint:
    """Solve `batch` until the estimated relative duality gap is below `tolerance`.

    If `loss_design` is given, the loss terms use its rows instead of those of `design`.
    """
    loss_design = loss_design or design
    program = build_quadratic_program(design, batch, loss_design)
    initial_variables, smooth_objectives = _compute_initial_coefficients(design, batch)
    if batch.has_optimized_epsilon:
        initial_epsilons = compute_optimal_epsilons(loss_design, batch, initial_variables)
        initial_variables = np.hstack([initial_variables, initial_epsilons])
    state = _make_initial_state(program, initial_variables, design.get_target_stds(batch)[:, 0])
    variables, duals = _follow_central_path(
        program.matrix, state, smooth_objectives, compute_min_objectives(design, batch), tolerance
    )
    return make_primal_dual_point(batch, loss_design, variables, duals)


def solve_rotated_interior_point(design: Design, batch: Batch, tolerance: float) -> PrimalDualPoint:
    """Solve `batch` to `tolerance` on the centered principal components of `design`.

    This is slower than `solve_interior_point`, but handles large means and collinear columns. Centering and rotation
    leave the problem unchanged, provided that a penalized bias retains its offsets, and that the principal axes also
    span the vector of column offsets.
    """
    features = design.dense_operator.matrix[:, :-1].astype(np.float64)
    feature_means, target_means = features.mean(axis=0), design.targets.mean(axis=1)
    centered_features, column_offsets = features - feature_means, feature_means - design.operator.bias_vector[:-1]
    axes = np.linalg.svd(
        centered_features if batch.has_free_bias else np.vstack([centered_features, column_offsets]),
        full_matrices=False,
    ).Vh
    operator = DenseOperator(
        np.column_stack([centered_features @ axes.T, np.ones(design.row_count)]),
        design.weights,
        column_offsets=axes @ column_offsets,
    )
    rotated_design = Design(
        operator,
        design.targets - target_means[:, None],
        design.target_offset + target_means.astype(float),
        design.row_costs,
    )
    point = solve_interior_point(rotated_design, batch, tolerance)
    coefficients = point.coefficients[:, :-1] @ axes
    signed_means = batch.sign[:, 0] * design.select_by_target(batch, target_means)
    biases = point.coefficients[:, -1] + signed_means - coefficients @ feature_means
    return PrimalDualPoint(np.column_stack([coefficients, biases]), point.multipliers)


def _compute_initial_coefficients(design: Design, batch: Batch) -> tuple[Array, Array]:
    """Return the coefficients of the ridge regressions on `design` that are equivalent to the problems in `batch`.

    The second result is an estimate of the squared term at each row of coefficients.
    """
    target_stds = np.full(len(batch), design.get_target_stds(batch)[:, 0]).tolist()
    ridges = np.array(
        [[problem.compute_equivalent_ridge(std)] for problem, std in zip(batch.problems, target_stds, strict=True)]
    )
    rhs = design.compute_linear_terms(batch) if batch.has_squared_term else design.compute_ridge_rhs(batch, ridges)
    coefficients = design.operator.make_ridge_solver(ridges, batch.has_free_bias)(rhs)
    if not batch.has_squared_term:
        return coefficients, np.zeros(len(batch))
    sample = slice(None, None, 1 + design.row_count // 4096)
    sums_of_squares = design.compute_residuals(batch, coefficients, sample) ** 2 @ design.weights[sample]
    return coefficients, sums_of_squares * sample.step / 2


@dataclass
class _IterationState:
    """The iterates of the unconverged problems. Along axis 1, `slacks` holds σ and ξ, and `duals` holds α and η."""

    problem_indices: IndexArray
    hessians: Array
    linear_terms: Array
    variables: Array
    slacks: Array
    duals: Array
    infeasibility: Array  # as a fraction of the initial infeasibility

    def take(self, problem_mask: np.ndarray) -> _IterationState:
        return _IterationState(**{name: values[problem_mask] for name, values in vars(self).items()})


def _make_initial_state(program: QuadraticProgram, variables: Array, target_stds: Array) -> _IterationState:
    """Return a state of `program` at `variables` whose slacks and duals are strictly positive.

    `target_stds`, the standard deviation of each problem's target, scales the lower bound on the slacks.
    """
    upper_bounds, excess = program.upper_bounds, variables @ program.matrix.T - program.kink_positions
    mean_distances = np.vecdot(np.abs(excess), upper_bounds) / upper_bounds.sum(axis=1)
    padding = np.maximum(mean_distances, 1e-3 * target_stds)[:, None] / 2
    if upper_bounds[0].max() > 8 * upper_bounds[0].min():
        # Rows of very different weight should start with similar complementarity products.
        padding = padding * np.minimum(1, np.median(upper_bounds[0]) / upper_bounds[0])
    slacks = np.stack([np.maximum(-excess, 0) + padding, np.maximum(excess, 0) + padding], axis=1)
    duals = upper_bounds[:, None] * slacks[:, ::-1] / slacks.sum(axis=1, keepdims=True)
    problem_count = len(variables)
    return _IterationState(
        np.arange(problem_count),
        program.hessians,
        program.linear_terms,
        variables,
        slacks,
        duals,
        np.ones(problem_count),
    )


def _follow_central_path(
    matrix: Array, state: _IterationState, smooth_objectives: Array, min_objectives: Array, tolerance: float
) -> tuple[Array, Array]:
    """Iterate from `state`, removing each problem when it converges, and return the primal variables and α.

    `matrix` is G. A problem converges at a duality gap of `tolerance` relative to `smooth_objectives`, or to
    `min_objectives` if that is larger. Without a squared term `smooth_objectives` is all zero, and the objective is
    estimated in each iteration instead.
    """
    variables, duals = state.variables.copy(), state.duals[:, 0].copy()
    for _ in range(MAX_ITERATIONS):
        complementarity = state.slacks * state.duals
        gaps = complementarity.sum(axis=(1, 2))
        hessian_products = (state.hessians @ state.variables[:, :, None])[:, :, 0]
        objectives = smooth_objectives[state.problem_indices]
        if not smooth_objectives.any():
            penalties = np.vecdot(state.variables, hessian_products) / 2
            objectives = penalties + np.vecdot(state.slacks[:, 1], state.duals[:, 0])
        max_gaps = tolerance * np.maximum(objectives, min_objectives[state.problem_indices])
        is_active = (gaps > max_gaps) | (state.infeasibility > tolerance * 10)
        is_active &= np.isfinite(gaps)
        if not is_active.any():
            break
        if not is_active.all():
            variables[state.problem_indices], duals[state.problem_indices] = state.variables, state.duals[:, 0]
            state = state.take(is_active)
            complementarity, hessian_products = complementarity[is_active], hessian_products[is_active]
        try:
            _apply_predictor_corrector_step(matrix, state, hessian_products - state.linear_terms, complementarity)
        except np.linalg.LinAlgError:
            break
    variables[state.problem_indices], duals[state.problem_indices] = state.variables, state.duals[:, 0]
    return variables, duals


def _apply_predictor_corrector_step(
    matrix: Array, state: _IterationState, smooth_gradient: Array, complementarity: Array
) -> None:
    """Update `state` in place by one predictor-corrector step.

    G is `matrix`, Qu - p is `smooth_gradient`, and `complementarity` holds the products σα and ξη.

    The Newton equations that move the products σα and ξη to a value t are  Δσ = d_σ - (σ/α) Δα  and
    Δξ = d_ξ + (ξ/η) Δα,  where d = t / dual - slack. With  Δξ - Δσ = G Δu  they give

        Δα = D (d_σ - d_ξ + G Δu),    D = 1 / (σ/α + ξ/η),
        (Q + GᵀDG) Δu = -(Qu - p) - Gᵀ(α + D (d_σ - d_ξ)).

    This system has one unknown per coefficient, so no matrix of shape (row_count, row_count) is required.
    """
    slacks, duals = state.slacks, state.duals
    ratios = slacks / duals
    weights = 1 / (ratios[:, 0] + ratios[:, 1])
    factorization = get_backend().factorize_cholesky(state.hessians + _compute_weighted_grams(matrix, weights))
    dual_signs = np.array([[1.0], [-1.0]])  # Δη = -Δα

    def compute_direction(slack_rhs: Array) -> tuple[Array, Array, Array]:
        """Return Δu, the slack directions and the dual directions, for d = `slack_rhs`."""
        dual_offset = weights * (slack_rhs[:, 0] - slack_rhs[:, 1])
        primal_step = factorization.solve(-smooth_gradient - (duals[:, 0] + dual_offset) @ matrix)
        dual_step = (dual_offset + weights * (primal_step @ matrix.T))[:, None] * dual_signs
        return primal_step, slack_rhs - ratios * dual_step, dual_step

    def compute_max_step_size(slack_step: Array, dual_step: Array) -> Array:
        """Return the step size along `slack_step` and `dual_step` at which the first slack or dual variable is zero."""
        min_relative_change = np.minimum(slack_step / slacks, dual_step / duals).min(axis=(1, 2), keepdims=True)
        return 1 / np.maximum(-min_relative_change, 1e-9)

    # The predictor uses t = 0, and would multiply the gap by `gap_ratio`.
    _, slack_step, dual_step = compute_direction(-slacks)
    step_size = np.minimum(compute_max_step_size(slack_step, dual_step), 1)
    second_order_term = slack_step * dual_step
    gaps = complementarity.sum(axis=(1, 2), keepdims=True)
    gap_ratio = np.clip(1 - step_size + step_size**2 * second_order_term.sum(axis=(1, 2), keepdims=True) / gaps, 0, 1)
    # The corrector uses t = gap_ratio³ times the mean product, minus the second-order term that the predictor omits.
    centring_term = gap_ratio**3 * gaps / complementarity[0].size
    primal_step, slack_step, dual_step = compute_direction((centring_term - second_order_term) / duals - slacks)
    # The step ends before the boundary, by a fraction that decreases with `gap_ratio`.
    step_size = np.minimum(compute_max_step_size(slack_step, dual_step) * (1 - np.clip(gap_ratio / 10, 1e-5, 0.01)), 1)
    state.variables += step_size[:, 0] * primal_step
    slacks += step_size * slack_step
    duals += step_size * dual_step
    state.infeasibility *= 1 - step_size[:, 0, 0]


def _compute_weighted_grams(matrix: Array, weights: Array) -> Array:
    """Return Gᵀ diag(d) G for G = `matrix` and each row d of `weights`."""

    def compute_block_grams(block: slice) -> Array:
        scaled_features = matrix[block] * np.sqrt(weights[:, block, None])
        return scaled_features.mT @ scaled_features

    backend, column_count = get_backend(), matrix.shape[1]
    blocks = backend.split_blocks(len(matrix), column_count * len(weights), max(2**18, column_count**2))
    return backend.sum_blocks(compute_block_grams, blocks, max_tasks=4)
