"""The backend for a device with memory of its own, written against the array API standard."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from tsvr_cli.arrays import Array, DeviceArray, IndexArray
from tsvr_cli.backend.base import MAX_TASKS, Backend
from tsvr_cli.backend.cholesky import JITTERS
from tsvr_cli.backend.threads import split_rows

# A triangular solve with few right-hand sides is sequential, so it is computed from products with blocks of this size.
SUBSTITUTION_BLOCK_ROWS = 4096


class DeviceBackend(Backend, ABC):
    """A backend whose arrays are on `device`, in the array API namespace `xp`.

    One operation occupies the entire device, so blocks are large and are processed in sequence.
    """

    is_host = False
    supports_triton = False
    max_block_elements = kernel_tile_elements = 2**25  # 256 MB of float64; each operation then outlasts its launch
    kernel_tile_columns = 2**14

    def __init__(self, xp: Any, device: Any) -> None:
        self.xp, self.device = xp, device

    @abstractmethod
    def get_memory_bytes(self) -> int:
        """Return the memory of the device that this process can use, including what its arrays occupy."""

    @abstractmethod
    def factorize_in_place(self, matrix: DeviceArray) -> DeviceArray | None:
        """Return the lower Cholesky factor of the symmetric `matrix`, or None if it is not positive definite.

        `matrix` may be overwritten.
        """

    @abstractmethod
    def invert_triangular(self, lower_factor: DeviceArray) -> DeviceArray:
        """Return the inverse of the lower triangular matrix `lower_factor`."""

    def allocate_matrix(self, shape: tuple[int, int], dtype: DTypeLike = float) -> DeviceArray:
        """Return an uninitialized matrix of `shape` on the device, in the precision of `dtype`."""
        return self.xp.empty(shape, dtype=self._convert_dtype(dtype), device=self.device)

    def _convert_dtype(self, dtype: DTypeLike) -> Any:
        return getattr(self.xp, np.dtype(dtype).name)

    def to_device(self, array: Array, dtype: DTypeLike | None = None) -> DeviceArray:
        return self.xp.asarray(np.require(array, dtype, ["C_CONTIGUOUS", "WRITEABLE"]), device=self.device, copy=True)

    def cast_array(self, array: DeviceArray, dtype: DTypeLike) -> DeviceArray:
        return self.xp.astype(array, self._convert_dtype(dtype), copy=False)

    def get_dtype(self, array: DeviceArray) -> np.dtype:
        return np.dtype(np.float32 if array.dtype == self.xp.float32 else np.float64)

    def count_host_bytes(self, arrays: Iterable[DeviceArray]) -> int:
        return 0

    def take_rows(self, matrix: DeviceArray, row_indices: IndexArray | slice) -> DeviceArray:
        if isinstance(row_indices, slice):
            return matrix[row_indices, :]
        return self.xp.take(matrix, self.xp.asarray(row_indices, device=self.device, copy=True), axis=0)

    def view_diagonal(self, matrix: DeviceArray) -> DeviceArray:
        return self.xp.reshape(matrix, (-1,), copy=False)[:: matrix.shape[0] + 1]

    def apply_elementwise(self, function_name: str, *operands: Any, out: DeviceArray) -> DeviceArray:
        return getattr(self.xp, function_name)(*operands)

    def multiply_vectors(self, vectors: DeviceArray, matrix: DeviceArray) -> DeviceArray:
        return vectors @ self.xp.astype(matrix, vectors.dtype, copy=False)

    def sum_column_products(self, left_matrix: DeviceArray, right_matrix: DeviceArray) -> DeviceArray:
        return self.xp.sum(left_matrix * right_matrix, axis=0)

    def parallel_map[Item, Result](
        self, function: Callable[[Item], Result], items: Sequence[Item], use_threads: bool = True
    ) -> list[Result]:
        return [function(item) for item in items]

    def sum_blocks(self, function: Callable[[slice], Any], blocks: Sequence[slice], max_tasks: int = MAX_TASKS) -> Any:
        return super().sum_blocks(function, blocks, max_tasks=1)

    def factorize_cholesky(self, matrices: DeviceArray) -> DeviceCholesky:
        matrix = self.xp.squeeze(matrices, axis=0)
        return DeviceCholesky(self, lambda: self.xp.astype(matrix, self.xp.float64, copy=True), self.get_dtype(matrix))


class DeviceCholesky:
    """The factorization A = LLᵀ of one matrix on a device, in double precision.

    `make_matrix` returns a new copy of A, which is overwritten by L, so a large A is never stored twice. Inverses are
    returned in `dtype`.
    """

    def __init__(
        self, backend: DeviceBackend, make_matrix: Callable[[], DeviceArray], dtype: DTypeLike = float
    ) -> None:
        self._backend, self._dtype = backend, dtype
        self._factor = self._factorize_matrix(make_matrix)
        self._blocks = split_rows(self._factor.shape[0], SUBSTITUTION_BLOCK_ROWS)
        self._diagonal_inverses = [backend.invert_triangular(self._factor[block, block]) for block in self._blocks]

    def _factorize_matrix(self, make_matrix: Callable[[], DeviceArray]) -> DeviceArray:
        for jitter in JITTERS:
            matrix = make_matrix()
            self._backend.view_diagonal(matrix)[...] *= 1 + jitter
            if (factor := self._backend.factorize_in_place(matrix)) is not None:
                return factor
            del matrix  # before its replacement is allocated
        raise np.linalg.LinAlgError("the matrix is not positive definite")

    def _substitute_forward(self, x: DeviceArray, start_index: int = 0) -> None:
        """Replace each row b of `x` by L⁻¹b. The columns before `start_index` must be 0."""
        blocks = [
            pair for pair in zip(self._blocks, self._diagonal_inverses, strict=True) if pair[0].stop > start_index
        ]
        for block, inverse in blocks:
            if (preceding := slice(blocks[0][0].start, block.start)).start < preceding.stop:
                x[:, block] -= x[:, preceding] @ self._factor[block, preceding].T
            x[:, block] = x[:, block] @ inverse.T

    def solve(self, rhs: Array) -> Array:
        """Solve Ax = b for each row b of `rhs`. The argument and the result are on the host."""
        x = self._backend.to_device(rhs, float)
        self._substitute_forward(x)
        for block, inverse in reversed(list(zip(self._blocks, self._diagonal_inverses, strict=True))):
            x[:, block] = x[:, block] @ inverse
            if block.start:
                x[:, : block.start] -= x[:, block] @ self._factor[block, : block.start]
        return self._backend.to_host(x)

    def compute_inverse_diagonal(self, indices: IndexArray) -> Array:
        """Return the diagonal entries ‖L⁻¹e_i‖² of A⁻¹ for each i in `indices`."""
        backend, size, diagonal = self._backend, self._factor.shape[0], np.empty(len(indices))
        all_indices = backend.xp.arange(size, device=backend.device)
        for block in backend.split_blocks(len(indices), size):
            block_indices = backend.xp.asarray(indices[block, None], device=backend.device, copy=True)
            unit_vectors = backend.cast_array(all_indices == block_indices, float)
            self._substitute_forward(unit_vectors, int(indices[block].min()))
            diagonal[block] = backend.to_host(backend.xp.sum(unit_vectors * unit_vectors, axis=1))
        return diagonal

    def compute_inverse_factor(self) -> DeviceArray:
        """Return L⁻¹, of shape (1, n, n)."""
        is_one_block = len(self._blocks) == 1
        inverse = self._diagonal_inverses[0] if is_one_block else self._backend.invert_triangular(self._factor)
        return self._backend.cast_array(inverse, self._dtype)[None, ...]

    def compute_inverse(self) -> DeviceArray:
        """Return A⁻¹, of shape (1, n, n)."""
        inverse_factor = self.compute_inverse_factor()
        return inverse_factor.mT @ inverse_factor
