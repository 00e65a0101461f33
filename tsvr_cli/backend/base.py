"""The compute backend, which holds large matrices, splits work into blocks, runs them and factorizes matrices."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Protocol

import numpy as np
from numpy.typing import DTypeLike

from tsvr_cli.arrays import Array, DeviceArray, IndexArray
from tsvr_cli.backend.cholesky import Cholesky
from tsvr_cli.backend.products import multiply_vectors
from tsvr_cli.backend.threads import get_thread_count, map_in_threads, split_evenly

MAX_TASKS = 16  # many small blocks are grouped into this many tasks, which bounds overhead and partial sums


class CholeskyFactorization(Protocol):
    """The factorizations A = LLᵀ of a stack of matrices, of shape (k, n, n)."""

    def solve(self, rhs: Array) -> Array:
        """Solve Ax = b for each row b of `rhs`. The argument and the result are on the host."""

    def compute_inverse_factor(self) -> DeviceArray:
        """Return L⁻¹, of shape (k, n, n)."""

    def compute_inverse(self) -> DeviceArray:
        """Return A⁻¹, of shape (k, n, n)."""


class Backend:
    """The NumPy backend, whose device is the host. `DeviceBackend` overrides it for the arrays of a GPU.

    Code that supports both keeps its large matrices on the device, applies only the operations of the array API
    namespace `xp` and of this class to them, and keeps its vectors on the host.
    """

    xp: Any = np
    is_host = True
    max_block_elements = 2**18  # 2 MB of float64, which fits a core's cache
    # The size of a tile of kernel values, which is the operand of several consecutive elementwise operations.
    kernel_tile_elements, kernel_tile_columns = 2**16, 1024

    def to_device(self, array: Array, dtype: DTypeLike | None = None) -> DeviceArray:
        return array if dtype is None else array.astype(dtype, copy=False)

    def to_host(self, array: DeviceArray) -> Array:
        return array

    def cast_array(self, array: DeviceArray, dtype: DTypeLike) -> DeviceArray:
        """Return `array` in the precision of the NumPy `dtype`, without a copy if it has that precision."""
        return array.astype(dtype, copy=False)

    def get_dtype(self, array: DeviceArray) -> np.dtype:
        """Return the NumPy equivalent of the dtype of `array`."""
        return array.dtype

    def count_host_bytes(self, arrays: Iterable[DeviceArray]) -> int:
        """Return the bytes of `arrays` that count against --memory."""
        return sum(array.nbytes for array in arrays)

    def take_rows(self, matrix: DeviceArray, row_indices: IndexArray | slice) -> DeviceArray:
        """Return the rows of `matrix` at `row_indices`, which are on the host."""
        return matrix[row_indices]

    def view_diagonal(self, matrix: DeviceArray) -> DeviceArray:
        """Return a writable view of the diagonal of the square, C-contiguous `matrix`."""
        return matrix.reshape(-1, copy=False)[:: matrix.shape[0] + 1]

    def apply_elementwise(self, function_name: str, *operands: Any, out: DeviceArray) -> DeviceArray:
        """Return the array API function `function_name` of `operands`. It may overwrite `out`, one of them."""
        return getattr(np, function_name)(*operands, out=out)

    def multiply_vectors(self, vectors: DeviceArray, matrix: DeviceArray) -> DeviceArray:
        """Return `vectors @ matrix` for a few row `vectors`, with `matrix` cast to their precision."""
        return multiply_vectors(vectors, matrix.astype(vectors.dtype, copy=False))

    def sum_column_products(self, left_matrix: DeviceArray, right_matrix: DeviceArray) -> DeviceArray:
        """Return the inner product of each column of `left_matrix` with that of `right_matrix`."""
        return np.einsum("ij,ij->j", left_matrix, right_matrix)

    def translate_errors(self) -> AbstractContextManager[None]:
        """Return a context that converts the device's out-of-memory error to TsvrError."""
        return nullcontext()

    @property
    def thread_count(self) -> int:
        return get_thread_count()

    def split_blocks(self, row_count: int, row_size: int, max_elements: int | None = None) -> list[slice]:
        """Split `row_count` rows of `row_size` elements into even blocks of about `max_elements` elements."""
        return split_evenly(row_count, -(-row_count * row_size // (max_elements or self.max_block_elements)))

    def parallel_map[Item, Result](
        self, function: Callable[[Item], Result], items: Sequence[Item], use_threads: bool = True
    ) -> list[Result]:
        """Return `function(item)` for each of `items`, in order.

        Pass `use_threads=False` if an item takes less time than a thread switch, or uses all threads itself.
        """
        return map_in_threads(function, items) if use_threads else [function(item) for item in items]

    def run_blocks(
        self, function: Callable[[slice], None], blocks: Sequence[slice], max_tasks: int = MAX_TASKS
    ) -> None:
        """Call `function` on each of many small `blocks`, grouped into at most `max_tasks` tasks."""

        def run_task(task: slice) -> None:
            for block in blocks[task]:
                function(block)

        self.parallel_map(run_task, split_evenly(len(blocks), max_tasks))

    def sum_blocks(self, function: Callable[[slice], Any], blocks: Sequence[slice], max_tasks: int = MAX_TASKS) -> Any:
        """Return the sum of `function(block)` over `blocks`, with at most `max_tasks` partial sums in memory."""

        def sum_task(task: slice) -> Any:
            first_block, *other_blocks = blocks[task]
            partial_sum = function(first_block)
            for block in other_blocks:
                partial_sum += function(block)
            return partial_sum

        first_sum, *other_sums = self.parallel_map(sum_task, split_evenly(len(blocks), max_tasks))
        return sum(other_sums, first_sum)

    def factorize_cholesky(self, matrices: DeviceArray) -> CholeskyFactorization:
        """Factorize a stack of positive definite `matrices`, of shape (k, n, n). A GPU backend requires k = 1."""
        return Cholesky(matrices)


CPU_BACKEND = Backend()


def get_backend() -> Backend:
    """Return the backend of all work that runs on the host, regardless of --device."""
    return CPU_BACKEND
