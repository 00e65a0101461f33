"""Exact kernel matrices on a device: stored and factorized, or recomputed in each product."""

from collections.abc import Callable

import numpy as np

from tsvr_cli.arrays import Array, DeviceArray, IndexArray
from tsvr_cli.backend.device import DeviceBackend, DeviceCholesky
from tsvr_cli.linalg.kernel_matrix import BorderedFactorization, Factorization, KernelMatrix
from tsvr_cli.linalg.pic_matrix import PICKernelMatrix

# Maps a row count to the kernel matrix of a subset of about that size and the indices of its rows, or to None.
type SketchFunction = Callable[[int], tuple[KernelMatrix, IndexArray] | None]


class StoredKernelMatrix(KernelMatrix):
    """A kernel matrix that is stored in full on the device, in double precision."""

    max_batch_problems = 2  # the plan reserves memory for the factors of one pair of bound functions
    iteration_limit_factor = 4  # an iteration takes milliseconds, and a large matrix has no other solver

    def __init__(
        self, backend: DeviceBackend, matrix: DeviceArray, make_sketch: SketchFunction = lambda row_count: None
    ) -> None:
        self.backend, self.matrix, self._make_sketch = backend, matrix, make_sketch
        self.row_count, self.max_entry = matrix.shape[0], float(backend.xp.max(backend.view_diagonal(matrix)))
        self.dtype = self.storage_dtype = np.dtype(float)
        self.nbytes = self.factorization_bytes = 0  # on the host

    def matmat(self, vectors: Array) -> Array:
        return self.backend.to_host(self.backend.to_device(vectors, float) @ self.matrix)

    def factorize_system(self, ridge: float, weights: Array, free_bias: bool, is_inexact: bool) -> Factorization:
        return StoredFactorization(self, ridge, weights, free_bias)

    def make_sketch(self, row_count: int) -> tuple[KernelMatrix, IndexArray] | None:
        return self._make_sketch(row_count)

    def copy_submatrix(self, indices: IndexArray) -> DeviceArray:
        """Return a copy of the rows and columns at the sorted `indices`."""
        backend, xp = self.backend, self.backend.xp
        if len(indices) == self.row_count:
            return xp.asarray(self.matrix, copy=True)
        submatrix = backend.allocate_matrix((len(indices), len(indices)))
        device_indices = xp.asarray(indices, device=backend.device, copy=True)
        for block in backend.split_blocks(len(indices), self.row_count):
            submatrix[block, :] = xp.take(xp.take(self.matrix, device_indices[block], axis=0), device_indices, axis=1)
        return submatrix


class StoredFactorization(BorderedFactorization):
    """The bordered system of a kernel matrix on a device. The factor is the only copy that is made of the matrix."""

    def __init__(self, kernel: StoredKernelMatrix, ridge: float, weights: Array, free_bias: bool) -> None:
        backend, active_indices = kernel.backend, np.flatnonzero(weights)

        def make_system() -> DeviceArray:
            system = kernel.copy_submatrix(active_indices)
            backend.view_diagonal(system)[...] += backend.to_device(ridge / weights[active_indices])
            return system

        self._cholesky = DeviceCholesky(backend, make_system)
        super().__init__(active_indices, free_bias)

    def _apply_inverse(self, rhs: Array) -> Array:
        return self._cholesky.solve(rhs)

    def _extract_inverse_diagonal(self, indices: IndexArray) -> Array:
        return self._cholesky.compute_inverse_diagonal(indices)


class MatrixFreeKernel(KernelMatrix):
    """A kernel matrix whose entries `multiply` recomputes, with the PIC approximation as its preconditioner."""

    max_batch_problems = StoredKernelMatrix.max_batch_problems

    def __init__(
        self, multiply: Callable[[Array], Array], preconditioner: PICKernelMatrix, make_sketch: SketchFunction
    ) -> None:
        self._multiply, self._preconditioner, self._make_sketch = multiply, preconditioner, make_sketch
        self.row_count, self.max_entry = preconditioner.row_count, preconditioner.max_entry
        self.dtype, self.storage_dtype = preconditioner.dtype, preconditioner.storage_dtype
        self.nbytes = self.factorization_bytes = 0  # on the host

    def matmat(self, vectors: Array) -> Array:
        return self._multiply(vectors)

    def factorize_system(self, ridge: float, weights: Array, free_bias: bool, is_inexact: bool) -> Factorization:
        return self._preconditioner.factorize_system(ridge, weights, free_bias, is_inexact)

    def make_sketch(self, row_count: int) -> tuple[KernelMatrix, IndexArray] | None:
        return self._make_sketch(row_count)
