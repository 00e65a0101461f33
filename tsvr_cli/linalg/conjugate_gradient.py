"""Preconditioned conjugate gradients for a batch of linear systems that share each pass over the matrix."""

from collections.abc import Callable

import numpy as np

from tsvr_cli.arrays import Array, IndexArray

MAX_ITERATIONS = 400

# Maps one row for each unconverged system, and the indices of those systems, to one row for each.
type BatchedOperator = Callable[[Array, IndexArray], Array]
# Maps the iterates and residuals of all systems to a mask of the converged systems.
type ConvergenceTest = Callable[[Array, Array], np.ndarray]


def run_conjugate_gradients(
    apply_matrix: BatchedOperator,
    apply_preconditioner: BatchedOperator,
    iterates: Array,
    residuals: Array,
    has_converged: ConvergenceTest,
) -> Array:
    """Solve Ax = b for each row x of `iterates`, given the initial `residuals` b - Ax. Both are updated in place.

    `apply_matrix` multiplies by A, and `apply_preconditioner` by an approximation of A⁻¹. A system stops when
    `has_converged` is true for it, or after MAX_ITERATIONS. Each direction is explicitly made conjugate to the previous
    one, which tolerates rounding error in either operator (Notay, "Flexible conjugate gradients", SIAM Journal on
    Scientific Computing 22, 2000).
    """
    directions, products, curvatures = np.zeros(iterates.shape), np.zeros(iterates.shape), np.ones(len(iterates))
    for _ in range(MAX_ITERATIONS):
        active_indices = np.flatnonzero(~has_converged(iterates, residuals) & (curvatures > 0))
        if not len(active_indices):
            break
        direction = apply_preconditioner(residuals[active_indices], active_indices)
        projection = np.vecdot(direction, products[active_indices]) / curvatures[active_indices]
        direction -= projection[:, None] * directions[active_indices]
        product = apply_matrix(direction, active_indices)
        curvature = np.vecdot(direction, product)
        step_size = np.vecdot(direction, residuals[active_indices]) / np.where(curvature > 0, curvature, np.inf)
        iterates[active_indices] += step_size[:, None] * direction
        residuals[active_indices] -= step_size[:, None] * product
        directions[active_indices], products[active_indices], curvatures[active_indices] = direction, product, curvature
    return iterates
