"""Solvers for problems without a loss term, by Cholesky factorization or by conjugate gradients."""

from collections.abc import Iterator

import numpy as np

from tsvr_cli.arrays import Array
from tsvr_cli.linalg.operator import IterativeOperator
from tsvr_cli.solvers.design import Design
from tsvr_cli.solvers.problem import Batch, PrimalDualPoint


def solve_least_squares(design: Design, batch: Batch, refinement_count: int = 0) -> PrimalDualPoint:
    """Solve the normal equations of `batch` on `design`, with `refinement_count` steps of iterative refinement.

    Each refinement computes the gradient from the rows, which corrects the rounding error of the Gram matrix.
    """
    solve_systems = design.operator.make_ridge_solver(batch.ridge, batch.has_free_bias)
    coefficients = solve_systems(design.compute_linear_terms(batch))

    def compute_derivatives(block: slice, fitted_values: Array) -> Array:
        return batch.compute_smooth_derivatives(fitted_values - design.get_signed_targets(batch, block))

    for _ in range(refinement_count):
        data_gradient = design.operator.compute_gradient(coefficients, compute_derivatives)
        coefficients -= solve_systems(data_gradient + design.compute_penalty_gradient(batch, coefficients))
    return PrimalDualPoint(coefficients, np.empty((len(batch), 0)))


def iterate_conjugate_gradients(
    design: Design, batch: Batch, tolerance: float, warm_start: PrimalDualPoint | None
) -> Iterator[PrimalDualPoint]:
    """Yield conjugate gradient solutions of `batch` on `design`, starting from `warm_start` if it is given.

    The solves use decreasing fractions of the relative duality gap `tolerance`. Each restart recomputes the true
    residual, which removes the drift of the recursively updated residual.
    """
    assert isinstance(design.operator, IterativeOperator)
    # The two problems of a twin algorithm usually differ only in sign, so duplicate systems are solved once.
    rhs = batch.sign * design.compute_linear_terms(batch)
    keys = [row.tobytes() for row in np.hstack([batch.ridge, rhs + 0.0])]  # adding 0.0 converts -0.0 to 0.0
    unique_indices, inverse_indices = np.unique([keys.index(key) for key in keys], return_inverse=True)
    coefficients = (batch.sign * warm_start.coefficients)[unique_indices] if warm_start else None
    targets = design.select_by_target(batch.take(unique_indices), design.targets)
    for tolerance_factor in (0.8, 0.5, 0.2, 0.1, 0.1):
        coefficients = design.operator.solve_iteratively(
            targets,
            batch.ridge[unique_indices],
            batch.has_free_bias,
            rhs[unique_indices],
            coefficients,
            tolerance_factor * tolerance,
        )
        yield PrimalDualPoint(batch.sign * coefficients[inverse_indices], np.empty((len(batch), 0)))
