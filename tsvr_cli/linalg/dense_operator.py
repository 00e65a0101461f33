"""The design operator for a dense matrix, which is processed in blocks of rows."""

from collections.abc import Callable
from typing import Any, Self

import numpy as np

from tsvr_cli.arrays import Array, IndexArray
from tsvr_cli.backend.base import MAX_TASKS, get_backend
from tsvr_cli.backend.cholesky import Cholesky
from tsvr_cli.backend.products import multiply_vectors
from tsvr_cli.backend.threads import split_evenly, split_rows
from tsvr_cli.linalg.operator import (
    MAX_CACHED_FACTORIZATIONS,
    LeaveOneOutOperator,
    PrimalOperator,
    RidgeSolver,
    combine_ridge_solvers,
)

# Up to this column count, factorizing all Hessians of a batch as one stack is faster than sharing factorizations.
MAX_STACKED_COLUMNS = 48
# Above this column count, the Gram matrix of a block exceeds the CPU cache, so fewer and longer blocks are used.
MAX_SMALL_GRAM_COLUMNS = 256
MAX_GRAM_BLOCK_ROWS = 8192  # single-precision sums over many more rows than this lose significant digits


class DenseOperator(PrimalOperator, LeaveOneOutOperator):
    """A dense design matrix, with a cached Gram matrix and cached Cholesky factorizations.

    Rows of weight 0 have no effect, so a cross-validation fold can share the matrix of the full training set.
    """

    is_dense = True

    def __init__(
        self,
        matrix: Array,
        weights: Array | None = None,
        column_offsets: Array | None = None,
        gram: Array | None = None,
    ) -> None:
        super().__init__(matrix.shape[0], matrix.shape[1], matrix.dtype, weights, column_offsets)
        self.matrix, self._gram = matrix, gram
        # Keyed by (ridge, free_bias), in order of last use.
        self._factorizations: dict[tuple[float, bool], Cholesky] = {}

    def take(self, row_indices: IndexArray) -> Self:
        return type(self)(self.matrix[row_indices], self.weights[row_indices], self.column_offsets)

    def with_weights(self, weights: Array) -> Self:
        return type(self)(self.matrix, weights, self.column_offsets)

    def mask_rows(self, row_indices: IndexArray) -> Self:
        """Set the weights outside `row_indices` to 0, and downdate the Gram matrix if over half the rows remain."""
        masked_operator = super().mask_rows(row_indices)
        if 2 * len(row_indices) > self.row_count:
            masked_operator._gram = self.gram - self.compute_weighted_gram(self.weights - masked_operator.weights)
        return masked_operator

    @property
    def nbytes(self) -> int:
        return self.matrix.nbytes

    @property
    def fold_bytes(self) -> int:
        """The bytes of a fold's copied rows or masked weights, its Gram matrix and its cached factorizations."""
        return super().fold_bytes + 8 * (
            min(self.matrix.size, get_backend().max_block_elements)
            + (1 + MAX_CACHED_FACTORIZATIONS) * self.coefficient_count**2
        )

    def make_predictor(self, row_indices: IndexArray) -> Callable[[Array], Array]:
        transposed_features = self.matrix[row_indices].T
        return lambda coefficients: coefficients.astype(self.dtype, copy=False) @ transposed_features

    def copy_without_cache(self) -> Self:
        """Return a copy without factorizations. The Gram matrix is computed if necessary, and shared."""
        return type(self)(self.matrix, self.weights, self.column_offsets, self.gram)

    @property
    def row_blocks(self) -> list[slice]:
        return get_backend().split_blocks(self.row_count, self.coefficient_count)

    def compute_loo_residuals(self, target: Array, ridge: float, row_indices: IndexArray) -> Array:
        """Return r / (1 - h) at `row_indices`, for the residual r and leverage h = s ‖L⁻¹g‖² of each row g.

        The residuals are those of a regression on `target` with the penalty `ridge` and a free bias.
        """
        factorization = self.get_factorization(ridge, free_bias=True)
        coefficients = factorization.solve(self.weighted_rmatmat(target[None]))[0]

        def compute_block_residuals(block: slice) -> Array:
            block_indices = row_indices[block]
            features = self.matrix[block_indices]
            leverage = self.weights[block_indices] * np.square(factorization.solve_lower(features[None])[0]).sum(axis=1)
            return (target[block_indices] - features @ coefficients) / np.maximum(1 - leverage, 1e-12)

        return np.concatenate(get_backend().parallel_map(compute_block_residuals, split_evenly(len(row_indices), 8)))

    def with_float64_gram(self) -> DenseOperator:
        """Return a copy whose Gram matrix is computed in float64, for ridges below the float32 rounding error."""
        operator = DenseOperator(
            self.matrix, self.weights, self.column_offsets, self.compute_weighted_gram(self.weights, use_float64=True)
        )
        operator.gram_dtype = np.dtype(float)
        return operator

    def sum_row_blocks(self, function: Callable[[slice], Any]) -> Any:
        """Return the sum of `function(block)` over row blocks small enough to stay in cache for several products."""
        backend = get_backend()
        max_elements = max(backend.max_block_elements, 512 * self.coefficient_count)
        return backend.sum_blocks(function, backend.split_blocks(self.row_count, self.coefficient_count, max_elements))

    def matmat(self, coefficients: Array, row_indices: slice | IndexArray = slice(None)) -> Array:
        return multiply_vectors(coefficients, self.matrix[row_indices].T)

    def weighted_rmatmat(self, vectors: Array) -> Array:
        weighted_vectors = (vectors * self.weights).astype(self.dtype, copy=False)
        return self.sum_row_blocks(
            lambda block: multiply_vectors(weighted_vectors[:, block], self.matrix[block]).astype(np.float64)
        )

    def compute_gradient(self, coefficients: Array, compute_derivatives: Callable[[slice, Array], Array]) -> Array:
        def compute_block_gradient(block: slice) -> Array:
            features = self.matrix[block].astype(coefficients.dtype, copy=False)
            weights = self.weights[block].astype(coefficients.dtype, copy=False)
            weighted_derivatives = compute_derivatives(block, multiply_vectors(coefficients, features.T)) * weights
            return multiply_vectors(weighted_derivatives, features).astype(np.float64, copy=False)

        return self.sum_row_blocks(compute_block_gradient)

    @property
    def column_sums(self) -> Array:
        return self.gram[-1]

    def compute_weighted_gram(self, weights: Array, use_float64: bool = False) -> Array:
        """Return Gᵀ diag(weights) G for non-negative `weights`. `use_float64` converts G before the products."""

        def compute_block_gram(block: slice) -> Array:
            features, block_weights = self.matrix[block], weights[block]
            features = features.astype(np.float64) if use_float64 else features
            if not block_weights.all():
                features, block_weights = features[block_weights > 0], block_weights[block_weights > 0]
            if (block_weights != 1).any():
                features = features * np.sqrt(block_weights, dtype=features.dtype)[:, None]
            return (features.T @ features).astype(np.float64, copy=False)

        backend = get_backend()
        if self.coefficient_count <= MAX_SMALL_GRAM_COLUMNS:
            return backend.sum_blocks(compute_block_gram, backend.split_blocks(self.row_count, self.coefficient_count))
        rows_per_active_row = self.row_count // max(int(np.count_nonzero(weights)), 1)
        block_pair_count = len(split_rows(self.row_count, MAX_GRAM_BLOCK_ROWS * rows_per_active_row))
        # Each task holds a partial sum, which takes megabytes from about 1,000 columns.
        max_tasks = MAX_TASKS if self.coefficient_count < 1024 else 2
        return backend.sum_blocks(compute_block_gram, split_evenly(self.row_count, 2 * block_pair_count), max_tasks)

    @property
    def gram(self) -> Array:
        """The Gram matrix GᵀSG, computed on first use."""
        if self._gram is None:
            self._gram = self.compute_weighted_gram(self.weights)
        return self._gram

    @property
    def gram_diagonal(self) -> Array:
        return self.gram.diagonal()

    def compute_hessians(self, ridges: Array, free_bias: bool, include_gram: bool = True) -> Array:
        """Return GᵀSG + ridge I for each of `ridges`, or only the penalty term if `include_gram` is false.

        With `free_bias`, the bias is not penalized. The result has shape (k, coefficient_count, coefficient_count).
        """
        hessians = np.empty((len(ridges), self.coefficient_count, self.coefficient_count))
        hessians[:] = self.gram if include_gram else 0
        diagonals = hessians.reshape(len(ridges), -1)[:, :: self.coefficient_count + 1]
        diagonals[:, : -1 if free_bias or self.column_offsets is not None else None] += ridges
        if not free_bias and self.column_offsets is not None:
            hessians += ridges[:, :, None] * np.outer(self.bias_vector, self.bias_vector)
        return hessians

    def make_ridge_solver(self, ridges: Array, free_bias: bool, is_inexact: bool = False) -> RidgeSolver:
        if self.coefficient_count <= MAX_STACKED_COLUMNS:
            return get_backend().factorize_cholesky(self.compute_hessians(ridges, free_bias)).solve
        return combine_ridge_solvers(ridges, lambda ridge: self.get_factorization(ridge, free_bias).solve)

    def is_well_conditioned(self, ridges: Array, free_bias: bool) -> bool:
        """Return whether all `ridges` are well above the rounding error of the Hessian.

        With `free_bias`, the Hessian has no penalty on the bias.
        """
        if self._gram is None:
            return False
        trace = self._gram.trace() + (0 if free_bias else ridges * (self.bias_vector @ self.bias_vector))
        return bool(np.all(ridges > 10 * np.finfo(self.gram_dtype).eps * trace / self.coefficient_count**0.5))

    def get_factorization(self, ridge: float, free_bias: bool) -> Cholesky:
        """Return the Cholesky factorization of the Hessian for `ridge`, through a least-recently-used cache.

        With `free_bias`, the bias is not penalized.
        """
        factorization = self._factorizations.pop((ridge, free_bias), None)
        if len(self._factorizations) >= MAX_CACHED_FACTORIZATIONS:
            del self._factorizations[next(iter(self._factorizations))]
        self._factorizations[ridge, free_bias] = factorization or Cholesky(
            self.compute_hessians(np.array([[ridge]]), free_bias)
        )
        return self._factorizations[ridge, free_bias]

    def clear_factorizations(self) -> None:
        self._factorizations.clear()
