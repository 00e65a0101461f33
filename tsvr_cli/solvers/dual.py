"""The method of the original papers: quadprog on the dual, a dense quadratic program with one variable per row."""

import threading
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from tsvr_cli.arrays import Array, IndexArray
from tsvr_cli.backend.base import get_backend
from tsvr_cli.solvers.bias_and_epsilon import optimize_bias
from tsvr_cli.solvers.design import Design
from tsvr_cli.solvers.problem import Batch, PrimalDualPoint, Problem, stack_points
from tsvr_cli.solvers.quadratic_program import build_quadratic_program, make_primal_dual_point

# quadprog requires a positive definite Hessian, but that of the dual is singular. If the jitter on the diagonal is too
# small, the solution is infeasible.
JITTERS = (1e-7, 1e-7, 1e-9, 1e-9, 1e-5, 1e-5, 1e-8, 1e-10)
SECONDS_PER_CUBED_VARIABLE = 3e-9


def estimate_quadprog_seconds(row_count: int, problems: Sequence[Problem]) -> float:
    """Estimate the quadprog time in seconds for `problems` on `row_count` rows, with one variable per row and kink."""
    return SECONDS_PER_CUBED_VARIABLE * sum(
        (row_count * len(problem.loss.kinks)) ** 3 for problem in problems if problem.loss
    )


def iterate_quadprog(design: Design, batch: Batch) -> Iterator[PrimalDualPoint]:
    """Yield successively refined quadprog solutions of `batch` on `design`, whose problems are solved separately."""
    for points in zip(*(_iterate_single_problem(design, batch.take([i])) for i in range(len(batch))), strict=False):
        yield stack_points(points)


def _iterate_single_problem(design: Design, batch: Batch) -> Iterator[PrimalDualPoint]:
    """Yield successively refined solutions on `design` of a `batch` with one problem.

    The dual is  min ½ αᵀHα - (G Q⁻¹p - t)ᵀα  over  0 ≤ α ≤ upper_bounds,  with the kink positions t,
    H = G Q⁻¹Gᵀ + softness  and  u = Q⁻¹(p - Gᵀα). If the bias or epsilon does not appear in Q, its column g is removed
    from G and gives the equality constraint  gᵀα = p_g. Each jitter is a proximal term centered on the previous
    solution, instead of on zero.
    """
    program = build_quadratic_program(design, batch, design)
    equality_count = batch.has_dual_equality + batch.has_optimized_epsilon
    quadratic_columns = slice(program.matrix.shape[1] - equality_count)
    matrix = program.matrix[:, quadratic_columns]
    linear_term, upper_bounds = program.linear_terms[0], program.upper_bounds[0]
    # If the bias does not appear in Q, then Q = ridge I.
    apply_inverse = (
        get_backend().factorize_cholesky(program.hessians[:, quadratic_columns, quadratic_columns]).solve
        if not batch.has_dual_equality
        else lambda rhs: rhs / batch.ridge[0]
    )
    inverse_product = apply_inverse(matrix)
    hessian = inverse_product @ matrix.T
    dual_linear_term = inverse_product @ linear_term[quadratic_columns] - program.kink_positions[0]
    identity: Array = np.eye(len(matrix))
    hessian += identity * program.softness
    is_bounded = np.isfinite(upper_bounds)
    constraint_blocks = [program.matrix[:, quadratic_columns.stop :], identity, -identity[:, is_bounded]]
    rhs_blocks = [linear_term[quadratic_columns.stop :], np.zeros(len(matrix)), -upper_bounds[is_bounded]]

    # The tolerances of quadprog are absolute, so the Hessian and the variables are scaled to order 1.
    hessian_scale = hessian.diagonal().mean() or 1.0
    dual_scale = min(batch.cost.item() * design.weights.mean(), design.get_target_stds(batch).item() / hessian_scale)
    hessian, dual_linear_term = hessian / hessian_scale, dual_linear_term / (hessian_scale * dual_scale)
    constraint_matrix, constraint_rhs = np.hstack(constraint_blocks), np.hstack(rhs_blocks) / dual_scale
    duals = np.zeros(len(matrix))
    for jitter in np.multiply(JITTERS, max(1, np.abs(dual_linear_term).max() / 1000)):
        result = _run_quadprog(
            hessian + jitter * identity,
            dual_linear_term + jitter * duals,
            constraint_matrix,
            constraint_rhs,
            equality_count,
        )
        if result is None:
            continue
        duals, active_indices = result[0], result[-1] - 1
        active_indices = active_indices[active_indices >= equality_count]
        polished_duals = dual_scale * _polish_duals(
            hessian, dual_linear_term, duals, constraint_matrix, constraint_rhs, active_indices, equality_count
        )
        coefficients = np.zeros((1, design.coefficient_count))
        coefficients[0, quadratic_columns] = apply_inverse(linear_term[quadratic_columns] - polished_duals @ matrix)
        softness = program.softness[0]
        is_quadratic = (softness > 0) & (polished_duals > 0) & (polished_duals < 0.999 * upper_bounds)
        if batch.has_dual_equality and is_quadratic.any():
            # In the quadratic region of a soft kink, excess = softness * dual, which determines the bias.
            signed_biases = softness * polished_duals + program.kink_positions[0] - program.matrix @ coefficients[0]
            coefficients[0, -1] = np.average(
                signed_biases[is_quadratic] * program.matrix[is_quadratic, -1], weights=1 / softness[is_quadratic]
            )
        yield make_primal_dual_point(batch, design, optimize_bias(design, batch, coefficients), polished_duals[None])


def _polish_duals(
    hessian: Array,
    linear_term: Array,
    duals: Array,
    constraint_matrix: Array,
    constraint_rhs: Array,
    active_indices: IndexArray,
    equality_count: int,
) -> Array:
    """Fix the `duals` whose bounds are in `active_indices`, and solve the dual without jitter for the others.

    The dual minimizes ½ αᵀHα - aᵀα subject to Cᵀα ≥ b, where H is `hessian`, a is `linear_term`, C is
    `constraint_matrix` and b is `constraint_rhs`. The first `equality_count` constraints are equalities.
    """
    is_free = ~constraint_matrix[:, active_indices].any(axis=1)
    duals = np.where(is_free, duals, constraint_matrix[:, active_indices] @ constraint_rhs[active_indices])
    equality_matrix = constraint_matrix[is_free, :equality_count]
    kkt_matrix = np.block(
        [[hessian[np.ix_(is_free, is_free)], equality_matrix], [equality_matrix.T, np.zeros((equality_count,) * 2)]]
    )
    kkt_residuals = np.hstack(
        [(linear_term - hessian @ duals)[is_free], (constraint_rhs - duals @ constraint_matrix)[:equality_count]]
    )
    if equality_count and is_free.any():
        # Project out the bias, which can dominate the residuals but does not affect the dual variables.
        kkt_residuals[:-equality_count] -= (
            equality_matrix @ np.linalg.lstsq(equality_matrix, kkt_residuals[:-equality_count])[0]
        )
    duals[is_free] += np.linalg.lstsq(kkt_matrix, kkt_residuals)[0][: is_free.sum()]
    return duals


def _run_quadprog(*args: Any) -> tuple[Any, ...] | None:
    """Return `quadprog.solve_qp(*args)`, or None if it fails.

    quadprog does not handle Ctrl-C, so it runs in a daemon thread while the calling thread remains interruptible.
    """
    import quadprog

    results: list[tuple[Any, ...]] = []

    def store_result() -> None:
        try:
            results.append(quadprog.solve_qp(*args))
        except ValueError:  # quadprog reports inconsistent constraints for a badly scaled problem
            return

    thread = threading.Thread(target=store_result, daemon=True)
    thread.start()
    while thread.is_alive():
        thread.join(0.2)
    return results[0] if results else None
