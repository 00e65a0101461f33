"""The PIC approximation of a kernel matrix, whose cost is linear in the row count.

The matrix is the sum of a low-rank term and the exact residual within each block of rows:

    K = ΦΦᵀ + R,    R block-diagonal.

This is the partially independent conditional of Snelson and Ghahramani, "Local and global sparse Gaussian process
approximations" (2007).
"""

from collections.abc import Sequence

import numpy as np

from tsvr_cli.arrays import Array, DeviceArray, IndexArray
from tsvr_cli.backend.base import CPU_BACKEND, Backend
from tsvr_cli.backend.threads import split_evenly
from tsvr_cli.linalg.kernel_matrix import KernelMatrix

MAX_BLOCK_TASKS = 4  # each task processes consecutive blocks and holds one partial sum


class PICKernelMatrix(KernelMatrix):
    """A PIC kernel matrix, stored as the row indices, the features [Φ 1] and the residual R of each block."""

    def __init__(
        self,
        block_row_indices: Sequence[IndexArray],
        block_features: Sequence[DeviceArray],
        block_residuals: Sequence[DeviceArray],
        dtype: np.dtype,
        backend: Backend = CPU_BACKEND,
    ) -> None:
        self.block_row_indices, self.block_features, self.block_residuals = (
            block_row_indices,
            block_features,
            block_residuals,
        )
        self.dtype, self.backend, xp = dtype, backend, backend.xp
        self.row_count = sum(map(len, block_row_indices))
        # The backend iterates over slices, so block i is represented by slice(i, i + 1).
        self.block_slices = split_evenly(len(block_row_indices), len(block_row_indices))
        self.max_entry = max(
            float(xp.max(xp.vecdot(features, features) + xp.linalg.diagonal(residual)))
            for features, residual in zip(block_features, block_residuals, strict=True)
        )
        self.storage_dtype = backend.get_dtype(block_residuals[0])
        self.nbytes = backend.count_host_bytes([*block_features, *block_residuals])
        capacitance_bytes = 8 * block_features[0].shape[1] ** 2 if backend.is_host else 0
        self.factorization_bytes = backend.count_host_bytes(block_residuals) + capacitance_bytes

    def make_sketch(self, row_count: int) -> tuple[KernelMatrix, IndexArray] | None:
        """Sample complete blocks at random, which preserves the distances between neighboring rows.

        Return None if about `row_count` rows would take 80% of the blocks or more.
        """
        block_count = len(self.block_row_indices)
        sample_size = round(block_count * row_count / self.row_count)
        if sample_size >= 0.8 * block_count:
            return None
        block_indices = np.sort(np.random.default_rng(0).permutation(block_count)[: max(sample_size, 1)]).tolist()
        row_indices = np.sort(np.concatenate([self.block_row_indices[i] for i in block_indices]))
        sketch = PICKernelMatrix(
            [np.searchsorted(row_indices, self.block_row_indices[i]) for i in block_indices],
            [self.block_features[i] for i in block_indices],
            [self.block_residuals[i] for i in block_indices],
            self.dtype,
            self.backend,
        )
        return sketch, row_indices

    def matmat(self, vectors: Array) -> Array:
        backend, products = self.backend, np.empty(vectors.shape)

        def project_block(block: slice) -> DeviceArray:
            block_vectors = backend.to_device(vectors[:, self.block_row_indices[block.start]])
            return backend.cast_array(backend.multiply_vectors(block_vectors, self.block_features[block.start]), float)

        def fill_products(block: slice) -> None:
            row_indices = self.block_row_indices[block.start]
            block_vectors = backend.to_device(vectors[:, row_indices])
            low_rank_term = backend.multiply_vectors(projections, self.block_features[block.start].T)
            residual_term = backend.multiply_vectors(block_vectors, self.block_residuals[block.start])
            products[:, row_indices] = backend.to_host(low_rank_term + residual_term)

        projections = backend.sum_blocks(project_block, self.block_slices, MAX_BLOCK_TASKS)
        projections = backend.cast_array(projections, vectors.dtype)
        projections[:, -1] = 0  # the column of ones is not part of K
        backend.run_blocks(fill_products, self.block_slices, MAX_BLOCK_TASKS)
        return products

    def factorize_system(self, ridge: float, weights: Array, free_bias: bool, is_inexact: bool) -> PICFactorization:
        return PICFactorization(self, ridge, weights, free_bias)


class PICFactorization:
    """The bordered system of a PIC kernel matrix, solved by the Woodbury identity.

    With F = [Φ 1], and (R + ridge S⁻¹)⁻¹ = WᵀW in each block,

        (diag(1, ..., 1, π) + FᵀWᵀWF) u = FᵀWᵀWt - (0, ..., 0, constraint_rhs),    a = WᵀW(t - Fu),    b = u[-1].

    Cancellation reduces t - Fu to a relative size of about ridge / row_count, so the products use the `dtype` of the
    kernel matrix, regardless of the precision in which F and W are stored.
    """

    def __init__(self, kernel: PICKernelMatrix, ridge: float, weights: Array, free_bias: bool) -> None:
        backend = kernel.backend
        self.kernel, self.dtype, self.backend = kernel, kernel.dtype, backend
        self.whitening_matrices: list[DeviceArray] = [None] * len(kernel.block_row_indices)

        def factorize_block(block: slice) -> DeviceArray:
            """Store W for `block`, and return its contribution to FᵀWᵀWF."""
            block_weights = weights[kernel.block_row_indices[block.start]]
            sqrt_weights = backend.to_device(np.sqrt(block_weights), kernel.storage_dtype)
            system = kernel.block_residuals[block.start] * sqrt_weights * sqrt_weights[:, None]
            backend.view_diagonal(system)[...] += ridge
            inverse_factor = backend.factorize_cholesky(system[None, ...]).compute_inverse_factor()[0, ...]
            self.whitening_matrices[block.start] = inverse_factor * sqrt_weights
            whitened_features = self._whiten_features(block.start)
            return backend.cast_array(whitened_features.T @ whitened_features, float)

        capacitance_matrix = backend.sum_blocks(factorize_block, kernel.block_slices, MAX_BLOCK_TASKS)
        backend.view_diagonal(capacitance_matrix)[: -1 if free_bias else None] += 1
        self.cholesky = backend.factorize_cholesky(capacitance_matrix[None, ...])

    def _whiten_features(self, block_index: int) -> DeviceArray:
        """Return WF for the block at `block_index`. W is lower triangular, so its upper right quarter is skipped."""
        whitening, features = (
            self.backend.cast_array(matrix, self.dtype)
            for matrix in (self.whitening_matrices[block_index], self.kernel.block_features[block_index])
        )
        midpoint = whitening.shape[0] // 2
        halves = whitening[:midpoint, :midpoint] @ features[:midpoint, :], whitening[midpoint:, :] @ features
        return self.backend.xp.concat(halves)

    def _apply_block_inverse(self, block_index: int, vectors: DeviceArray) -> DeviceArray:
        """Return WᵀWv for each row v of `vectors`, which has a column for each row of the block at `block_index`."""
        backend = self.backend
        whitening = backend.cast_array(self.whitening_matrices[block_index], self.dtype)
        return backend.multiply_vectors(backend.multiply_vectors(vectors, whitening.T), whitening)

    def solve(self, kernel_rhs: Array, constraint_rhs: Array) -> Array:
        kernel, backend, coefficients = self.kernel, self.backend, np.empty((len(kernel_rhs), kernel_rhs.shape[1] + 1))
        block_rhs = [backend.to_device(kernel_rhs[:, indices], self.dtype) for indices in kernel.block_row_indices]

        def project_block(block: slice) -> DeviceArray:
            solutions = self._apply_block_inverse(block.start, block_rhs[block.start])
            return backend.cast_array(backend.multiply_vectors(solutions, kernel.block_features[block.start]), float)

        def fill_coefficients(block: slice) -> None:
            low_rank_term = backend.multiply_vectors(cast_solutions, kernel.block_features[block.start].T)
            solutions = self._apply_block_inverse(block.start, block_rhs[block.start] - low_rank_term)
            coefficients[:, kernel.block_row_indices[block.start]] = backend.to_host(solutions)

        reduced_rhs = backend.to_host(backend.sum_blocks(project_block, kernel.block_slices, MAX_BLOCK_TASKS))
        reduced_rhs[:, -1] -= constraint_rhs
        reduced_solutions = self.cholesky.solve(reduced_rhs)
        cast_solutions, coefficients[:, -1] = backend.to_device(reduced_solutions, self.dtype), reduced_solutions[:, -1]
        backend.run_blocks(fill_coefficients, kernel.block_slices, MAX_BLOCK_TASKS)
        return coefficients

    def compute_inverse_diagonal(self, row_indices: IndexArray) -> Array:
        """Return (WᵀW)_ii - ‖L⁻¹(WᵀWF)_i‖² for each i in `row_indices`, where LLᵀ is the matrix of the system for u."""
        kernel, backend, xp = self.kernel, self.backend, self.backend.xp
        diagonal, is_requested = np.zeros(kernel.row_count), np.zeros(kernel.row_count, bool)
        is_requested[row_indices] = True
        inverse_factor = backend.cast_array(self.cholesky.compute_inverse_factor()[0, ...], self.dtype)

        def fill_diagonal(block: slice) -> None:
            member_indices = kernel.block_row_indices[block.start]
            if len(requested_indices := np.flatnonzero(is_requested[member_indices])):
                whitening, features = self.whitening_matrices[block.start], kernel.block_features[block.start]
                columns = backend.cast_array(backend.take_rows(whitening.T, requested_indices), self.dtype)
                projections = backend.multiply_vectors(backend.multiply_vectors(columns, whitening), features)
                projections = projections @ inverse_factor.T
                values = xp.vecdot(columns, columns) - xp.vecdot(projections, projections)
                diagonal[member_indices[requested_indices]] = backend.to_host(values)

        backend.run_blocks(fill_diagonal, kernel.block_slices)
        return np.maximum(diagonal[row_indices], 1e-300)
