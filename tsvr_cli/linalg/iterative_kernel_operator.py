"""The design operator of a kernel matrix that is too large to factorize."""

import numpy as np

from tsvr_cli.arrays import Array, IndexArray
from tsvr_cli.linalg.conjugate_gradient import ConvergenceTest, run_conjugate_gradients
from tsvr_cli.linalg.kernel_matrix import KernelOperator
from tsvr_cli.linalg.operator import INEXACT_SOLVE_TOLERANCE, IterativeOperator, RidgeSolver

# Reusing a preconditioner whose ridge is within this factor is cheaper than computing a new one.
MAX_PRECONDITIONER_RIDGE_RATIO = 4.1


class IterativeKernelOperator(KernelOperator, IterativeOperator):
    """A kernel operator whose bordered systems are solved by projected conjugate gradients.

    Every search direction satisfies Σa - πb = 0, and the system is positive definite on that subspace. The
    `factorize_system` method of the kernel matrix gives the preconditioner.
    """

    def make_ridge_solver(self, ridges: Array, free_bias: bool, is_inexact: bool = False) -> RidgeSolver:
        def solve_systems(rhs: Array) -> Array:
            threshold = (INEXACT_SOLVE_TOLERANCE if is_inexact else 1e-12) * self.bound_inverse_norms(rhs, ridges)
            return self._run_conjugate_gradients(
                ridges, free_bias, rhs, None, lambda _, residuals: self._compute_squared_norms(residuals) <= threshold
            )

        return solve_systems

    def solve_iteratively(
        self, targets: Array, ridges: Array, free_bias: bool, rhs: Array, initial: Array | None, tolerance: float
    ) -> Array:
        kernel_rhs = self._split_rhs(rhs, ridges)[0]

        def has_converged(coefficients: Array, residuals: Array) -> np.ndarray:
            # At the optimum, twice the objective equals ridge aᵀt, where t is `kernel_rhs`.
            threshold = tolerance * ridges[:, 0] * np.vecdot(coefficients[:, :-1], kernel_rhs)
            return self._compute_squared_norms(residuals) <= threshold

        return self._run_conjugate_gradients(ridges, free_bias, rhs, initial, has_converged)

    def _compute_squared_norms(self, residuals: Array) -> Array:
        return residuals[:, :-1] ** 2 @ self.weights

    def _run_conjugate_gradients(
        self, ridges: Array, free_bias: bool, rhs: Array, initial: Array | None, has_converged: ConvergenceTest
    ) -> Array:
        """Solve the bordered system for each of `ridges` and each corresponding row of `rhs`.

        Iteration starts from `initial` or from zero, and `has_converged` is the stopping criterion. With `free_bias`,
        the bias is not penalized.
        """
        is_active, (kernel_rhs, constraint_rhs) = self.weights > 0, self._split_rhs(rhs, ridges)
        ridge_diagonals = ridges / np.where(is_active, self.weights, np.inf)

        def compute_lhs(vectors: Array, fitted_values: Array, system_indices: IndexArray | slice) -> Array:
            """Return ((K + ridge S⁻¹) a + b, 0) for each row (a, b) of `vectors`, given `fitted_values` = Ka + b.

            `system_indices` selects the ridge of each row.
            """
            lhs = (fitted_values + ridge_diagonals[system_indices] * vectors[:, :-1]) * is_active
            return np.column_stack([lhs, np.zeros(len(vectors))])

        def apply_matrix(vectors: Array, system_indices: IndexArray) -> Array:
            cast_vectors = vectors[:, :-1].astype(self.kernel.storage_dtype)
            return compute_lhs(vectors, self.kernel.matmat(cast_vectors) + vectors[:, -1:], system_indices)

        def apply_preconditioner(vectors: Array, system_indices: IndexArray) -> Array:
            directions = np.empty(vectors.shape)
            for ridge in np.unique(preconditioner_ridges[system_indices]).tolist():
                group_mask = preconditioner_ridges[system_indices] == ridge
                directions[group_mask] = preconditioners[ridge].solve(
                    vectors[group_mask, :-1], np.zeros(group_mask.sum())
                )
            return self._enforce_constraint(directions, np.zeros(len(system_indices)), free_bias)

        preconditioner_ridges = self._choose_preconditioner_ridges(ridges[:, 0], free_bias)
        preconditioners = {
            ridge: self.get_factorization(ridge, free_bias) for ridge in np.unique(preconditioner_ridges).tolist()
        }
        coefficients = np.zeros(rhs.shape) if initial is None else initial.copy()
        kernel_products = (
            np.zeros(kernel_rhs.shape) if initial is None else self.matmat(coefficients) - coefficients[:, -1:]
        )
        # This changes a only by rounding error, whose effect on Ka is corrected by the caller's next restart.
        coefficients = self._enforce_constraint(coefficients, constraint_rhs, free_bias)
        residuals = np.column_stack([kernel_rhs, np.zeros(len(rhs))]) - compute_lhs(
            coefficients, kernel_products + coefficients[:, -1:], slice(None)
        )
        return run_conjugate_gradients(apply_matrix, apply_preconditioner, coefficients, residuals, has_converged)

    def _enforce_constraint(self, coefficients: Array, constraint_rhs: Array, free_bias: bool) -> Array:
        """Adjust the rows (a, b) of `coefficients` in place so that Σa - πb = `constraint_rhs`, and return them.

        With `free_bias`, π is 0 and a is adjusted. Otherwise π is 1 and b is adjusted.
        """
        deficits = constraint_rhs - coefficients[:, :-1].sum(axis=1)
        if free_bias:
            coefficients[:, :-1] += deficits[:, None] * self.weights / self.total_weight
        else:
            coefficients[:, -1] = -deficits
        return coefficients

    def _choose_preconditioner_ridges(self, ridges: Array, free_bias: bool) -> Array:
        """Return the ridge of the preconditioner for each of `ridges`, reusing a nearby one where possible.

        A cached factorization is reused only if it has the same `free_bias`.
        """
        available_ridges = [ridge for ridge, has_free_bias, _ in self._factorizations if has_free_bias == free_bias]
        selected_ridges = np.empty(len(ridges))
        for i in np.argsort(ridges):
            log_distances = np.abs(np.log(np.array(available_ridges) / ridges[i]))
            if not (log_distances < np.log(MAX_PRECONDITIONER_RIDGE_RATIO)).any():
                available_ridges, log_distances = [*available_ridges, float(ridges[i])], np.append(log_distances, 0)
            selected_ridges[i] = available_ridges[log_distances.argmin()]
        return selected_ridges
