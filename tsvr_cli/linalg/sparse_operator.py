"""The design operator for a sparse matrix, with implicit centering and conjugate gradient solves."""

from typing import Self

import numpy as np

from tsvr_cli.arrays import Array, IndexArray, Matrix
from tsvr_cli.linalg.conjugate_gradient import ConvergenceTest, run_conjugate_gradients
from tsvr_cli.linalg.operator import INEXACT_SOLVE_TOLERANCE, IterativeOperator, PrimalOperator, RidgeSolver
from tsvr_cli.linalg.sparse import with_values


class SparseOperator(PrimalOperator, IterativeOperator):
    """The design matrix G = [X - 1 meansᵀ, 1] of a sparse matrix X, which is never densified."""

    should_batch_problems = False

    def __init__(
        self, matrix: Matrix, means: Array, weights: Array | None = None, column_offsets: Array | None = None
    ) -> None:
        super().__init__(matrix.shape[0], matrix.shape[1] + 1, matrix.dtype, weights, column_offsets)
        self.matrix, self.means, self._transpose = matrix, means, matrix.T
        self._gram_diagonal: Array | None = None

    def with_weights(self, weights: Array) -> Self:
        return type(self)(self.matrix, self.means, weights, self.column_offsets)

    def take(self, row_indices: IndexArray) -> Self:
        return type(self)(self.matrix[row_indices], self.means, self.weights[row_indices], self.column_offsets)

    @property
    def nbytes(self) -> int:
        return self.matrix.data.nbytes + self.matrix.indices.nbytes

    @property
    def fold_bytes(self) -> int:
        """The bytes of a fold's row data, and of the coefficients of 100 search candidates."""
        return super().fold_bytes + 8 * 100 * self.coefficient_count

    def clear_factorizations(self) -> None:
        """Do nothing, because this operator caches no factorizations."""

    def matmat(self, coefficients: Array, row_indices: slice | IndexArray = slice(None)) -> Array:
        products = np.array([self.matrix @ vector for vector in coefficients[:, :-1]])
        return products[:, row_indices] + (coefficients[:, -1] - coefficients[:, :-1] @ self.means)[:, None]

    def weighted_rmatmat(self, vectors: Array) -> Array:
        products = np.empty((len(vectors), self.coefficient_count))
        for product, weighted_vector in zip(products, vectors * self.weights, strict=True):
            product[-1] = weighted_vector.sum()
            np.subtract(self._transpose @ weighted_vector, product[-1] * self.means, out=product[:-1])
        return products

    @property
    def gram_diagonal(self) -> Array:
        if self._gram_diagonal is None:
            sums_of_squares = self.weights @ with_values(self.matrix, self.matrix.data**2)
            centering_term = self.means * (2 * (self.weights @ self.matrix) - self.total_weight * self.means)
            self._gram_diagonal = np.append(np.maximum(sums_of_squares - centering_term, 0), self.total_weight)
        return self._gram_diagonal

    def make_ridge_solver(self, ridges: Array, free_bias: bool, is_inexact: bool = False) -> RidgeSolver:
        """Return a conjugate gradient solver for the systems Qu = rhs, one for each of `ridges`.

        With `free_bias`, the bias is not penalized. Unless `is_inexact`, the solver iterates until the bound on eᵀQ⁻¹e
        for the residual e is at most uᵀrhs, as the certificate requires.
        """

        def solve_systems(rhs: Array) -> Array:
            def is_error_bounded(coefficients: Array, residuals: Array) -> np.ndarray:
                return self._estimate_error_bound(ridges, residuals) <= np.vecdot(coefficients, rhs)

            def is_residual_reduced(_: Array, residuals: Array) -> np.ndarray:
                return np.vecdot(residuals * inverse_diagonals, residuals) <= threshold

            if not is_inexact:
                return self._run_conjugate_gradients(ridges, free_bias, rhs, None, is_error_bounded)
            inverse_diagonals = 1 / (self.gram_diagonal + ridges)
            threshold = INEXACT_SOLVE_TOLERANCE * np.vecdot(rhs * inverse_diagonals, rhs)
            return self._run_conjugate_gradients(ridges, free_bias, rhs, None, is_residual_reduced)

        return solve_systems

    def solve_iteratively(
        self, targets: Array, ridges: Array, free_bias: bool, rhs: Array, initial: Array | None, tolerance: float
    ) -> Array:
        squared_target_norms = targets**2 @ self.weights

        def has_converged(coefficients: Array, residuals: Array) -> np.ndarray:
            # At the optimum, twice the objective equals yᵀSy - uᵀGᵀSy, and is at least ridge ‖w‖².
            doubled_objective = np.maximum(
                squared_target_norms - np.vecdot(coefficients, rhs),
                ridges[:, 0] * np.vecdot(coefficients[:, :-1], coefficients[:, :-1]),
            )
            return self._estimate_error_bound(ridges, residuals) <= tolerance * doubled_objective / 2

        return self._run_conjugate_gradients(ridges, free_bias, rhs, initial, has_converged)

    def _estimate_error_bound(self, ridges: Array, residuals: Array) -> Array:
        """Return an approximate upper bound on eᵀQ⁻¹e for each row e of `residuals`, where Q = GᵀSG + ridge I.

        `ridges` has the ridge of each row.
        """
        return (
            np.vecdot(residuals[:, :-1], residuals[:, :-1]) / ridges[:, 0] + residuals[:, -1] ** 2 / self.total_weight
        )

    def _run_conjugate_gradients(
        self, ridges: Array, free_bias: bool, rhs: Array, initial: Array | None, has_converged: ConvergenceTest
    ) -> Array:
        """Solve the ridge system for each of `ridges` and its row of `rhs`, with a Jacobi preconditioner.

        Iteration starts from `initial` or from zero, and `has_converged` is the stopping criterion. With `free_bias`,
        the bias is not penalized.
        """
        inverse_diagonals, bias_vector = 1 / (self.gram_diagonal + ridges), self.bias_vector

        def apply_hessian(vectors: Array, system_indices: IndexArray) -> Array:
            products = self.weighted_rmatmat(self.matmat(vectors))
            products[:, :-1] += ridges[system_indices] * vectors[:, :-1]
            if free_bias:
                return products
            return products + ridges[system_indices] * (vectors @ bias_vector)[:, None] * bias_vector

        def apply_preconditioner(vectors: Array, system_indices: IndexArray) -> Array:
            return vectors * inverse_diagonals[system_indices]

        coefficients = np.zeros(rhs.shape) if initial is None else initial.copy()
        residuals = rhs.copy() if initial is None else rhs - apply_hessian(coefficients, np.arange(len(rhs)))
        return run_conjugate_gradients(apply_hessian, apply_preconditioner, coefficients, residuals, has_converged)
