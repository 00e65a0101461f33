"""Design operators that store only the kernel matrix K = ΦΦᵀ, and a kernel matrix small enough to factorize densely.

The features Φ are never computed: a coefficient vector (a, b) represents w = Φᵀa and the bias b. The ridge system
(GᵀSG + ridge I) u = (p, q) then becomes the bordered system

    (K + ridge S⁻¹) a + b = S⁻¹p,    Σa - πb = (Σp - q) / ridge,

where π is 1 for a penalized bias and 0 for a free bias. The two right-hand sides are named `kernel_rhs` (t in the
equations) and `constraint_rhs`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from time import perf_counter
from typing import Protocol, Self

import numpy as np

from tsvr_cli.arrays import Array, IndexArray
from tsvr_cli.backend.base import get_backend
from tsvr_cli.backend.products import multiply_vectors
from tsvr_cli.backend.threads import split_rows
from tsvr_cli.linalg.operator import (
    MAX_CACHED_FACTORIZATIONS,
    DesignOperator,
    LeaveOneOutOperator,
    RidgeSolver,
    combine_ridge_solvers,
)

# The limit on total weight / ridge below which a float32 solve has a relative error of at most about 1%.
MAX_FLOAT32_CONDITION = 2e5
TRIANGULAR_BLOCK_ROWS = 192  # a block of L⁻¹ with this many rows stays in cache for its second product


class Factorization(Protocol):
    """A factorization of the bordered system for one ridge."""

    def solve(self, kernel_rhs: Array, constraint_rhs: Array) -> Array:
        """Return the rows (a, b) for `kernel_rhs` of shape (k, row_count) and `constraint_rhs` of shape (k,)."""

    def compute_inverse_diagonal(self, row_indices: IndexArray) -> Array:
        """Return the diagonal entries ∂a_i/∂t_i of the inverse of the system, for each i in `row_indices`."""


class KernelMatrix(ABC):
    """A symmetric kernel matrix that supports products and the factorization of its bordered system."""

    row_count: int
    max_entry: float  # an upper bound on the entries
    storage_dtype: np.dtype
    dtype: np.dtype  # the precision in which products are accurate enough for solver iterations
    nbytes: int
    factorization_bytes: int
    max_batch_problems, iteration_limit_factor = (
        DesignOperator.max_batch_problems,
        DesignOperator.iteration_limit_factor,
    )

    @abstractmethod
    def matmat(self, vectors: Array) -> Array:
        """Return vK for each row v of `vectors`, accumulated in at least the precision of `vectors`."""

    @abstractmethod
    def factorize_system(self, ridge: float, weights: Array, free_bias: bool, is_inexact: bool) -> Factorization:
        """Factorize the bordered system for `ridge` and the row `weights`. With `free_bias`, the bias is not penalized.

        With `is_inexact`, the factorization may trade accuracy for speed.
        """

    def make_sketch(self, row_count: int) -> tuple[KernelMatrix, IndexArray] | None:
        """Return a cheaper approximation on about `row_count` rows and their indices, or None if there is none."""
        return None


class KernelOperator(DesignOperator):
    """The products and cached factorizations that direct and iterative kernel operators share."""

    def __init__(self, kernel: KernelMatrix, weights: Array | None = None, max_factorizations: int = 1) -> None:
        super().__init__(kernel.row_count, kernel.row_count + 1, kernel.dtype, weights)
        self.kernel, self.max_factorizations = kernel, max_factorizations
        self.gram_dtype, self.iteration_limit_factor = kernel.storage_dtype, kernel.iteration_limit_factor
        self.max_batch_problems = kernel.max_batch_problems
        # Maps (ridge, free_bias, is_inexact) to the factorization and its duration in seconds, in order of last use.
        self._factorizations: dict[tuple[float, bool, bool], tuple[Factorization, float]] = {}
        self._sketches: dict[int, tuple[DesignOperator, IndexArray] | None] = {}
        self._product_cache: tuple[Array, Array] = np.empty(0), np.empty(0)

    def with_weights(self, weights: Array) -> Self:
        return type(self)(self.kernel, weights, self.max_factorizations)

    @property
    def nbytes(self) -> int:
        return self.kernel.nbytes

    @property
    def fold_bytes(self) -> int:
        return super().fold_bytes + self.max_factorizations * self.kernel.factorization_bytes

    def make_sketch(self, row_count: int) -> tuple[DesignOperator, IndexArray] | None:
        if row_count not in self._sketches:
            sketch = self.kernel.make_sketch(row_count)
            self._sketches[row_count] = sketch and (
                DirectKernelOperator(sketch[0], self.weights[sketch[1]], MAX_CACHED_FACTORIZATIONS),
                sketch[1],
            )
        return self._sketches[row_count]

    def clear_factorizations(self) -> None:
        self._factorizations.clear()
        self._sketches.clear()

    def get_factorization_seconds(self, ridges: Iterable[float]) -> float:
        return sum(seconds for (ridge, _, _), (_, seconds) in self._factorizations.items() if ridge in ridges)

    def _multiply_kernel(self, vectors: Array) -> Array:
        """Return `vectors` @ K. The last product is cached: the certificate, bias and support vectors all use it."""
        cached_vectors, product = self._product_cache
        if cached_vectors.dtype != vectors.dtype or not np.array_equal(cached_vectors, vectors):
            self._product_cache = cached_vectors, product = vectors.copy(), self.kernel.matmat(vectors)
        return product

    def matmat(self, coefficients: Array, row_indices: slice | IndexArray = slice(None)) -> Array:
        return self._multiply_kernel(coefficients[:, :-1])[:, row_indices] + coefficients[:, -1:]

    def weighted_rmatmat(self, vectors: Array) -> Array:
        weighted_vectors = vectors * self.weights
        return np.column_stack([weighted_vectors, weighted_vectors.sum(axis=1)])

    def compute_inner_products(self, left_vectors: Array, right_vectors: Array) -> Array:
        return (
            np.vecdot(self._multiply_kernel(left_vectors[:, :-1]), right_vectors[:, :-1])
            + left_vectors[:, -1] * right_vectors[:, -1]
        )

    def bound_inverse_norms(self, gradient: Array, ridges: Array) -> Array:
        """Return an upper bound on gᵀQ⁻¹g for each row g of `gradient`, where Q = GᵀSG + ridge I.

        g is the sum of Gᵀp and a multiple of the bias direction e, with GQ⁻¹Gᵀ ≤ S⁻¹ and
        eᵀQ⁻¹e ≤ max K / ridge + 1 / Σs. The bound is infinite if p is nonzero in a row of weight 0. `ridges` has the
        ridge of each row of `gradient`.
        """
        kernel_rhs, constraint_rhs = self._split_rhs(gradient, ridges)
        bias_term = (
            np.abs(constraint_rhs) * np.sqrt(ridges * self.kernel.max_entry + ridges**2 / self.total_weight)[:, 0]
        )
        bound = (np.sqrt(kernel_rhs**2 @ self.weights) + bias_term) ** 2
        return np.where(gradient[:, :-1][:, self.weights == 0].any(axis=1), np.inf, bound)

    def _split_rhs(self, rhs: Array, ridges: Array) -> tuple[Array, Array]:
        """Convert the rows (p, q) of `rhs` to `kernel_rhs` and `constraint_rhs` of the bordered system for `ridges`."""
        kernel_rhs = rhs[:, :-1] / np.where(self.weights > 0, self.weights, np.inf)
        return kernel_rhs, (rhs[:, :-1].sum(axis=1) - rhs[:, -1]) / ridges[:, 0]

    def get_factorization(self, ridge: float, free_bias: bool, is_inexact: bool = False) -> Factorization:
        """Return the factorization of the bordered system for `ridge`, through a least-recently-used cache.

        With `free_bias`, the bias is not penalized. With `is_inexact`, the factorization may trade accuracy for speed.
        """
        cache_entry = self._factorizations.pop(key := (ridge, free_bias, is_inexact), None)
        if len(self._factorizations) >= self.max_factorizations:
            del self._factorizations[next(iter(self._factorizations))]
        start_time = perf_counter()
        cache_entry = cache_entry or (
            self.kernel.factorize_system(ridge, self.weights, free_bias, is_inexact),
            perf_counter() - start_time,
        )
        self._factorizations[key] = cache_entry
        return cache_entry[0]


class DirectKernelOperator(KernelOperator, LeaveOneOutOperator):
    """A kernel operator whose ridge systems are solved by factorization."""

    def __init__(self, kernel: KernelMatrix, weights: Array | None = None, max_factorizations: int = 1) -> None:
        super().__init__(kernel, weights, max_factorizations)
        self._inverse_diagonals: dict[tuple[float, bytes], Array] = {}  # keyed by ridge and row indices

    def make_ridge_solver(self, ridges: Array, free_bias: bool, is_inexact: bool = False) -> RidgeSolver:
        def make_solver(ridge: float) -> Callable[[Array], Array]:
            factorization = self.get_factorization(ridge, free_bias, is_inexact)
            return lambda rhs: factorization.solve(*self._split_rhs(rhs, np.array([[ridge]])))

        return combine_ridge_solvers(ridges, make_solver)

    def recover_fitted_values(self, solutions: Array, rhs: Array, ridges: Array) -> Array:
        """Return Gu for the `solutions` u of the systems with `ridges` and `rhs`, without a kernel product.

        The result is 0 in rows of weight 0.
        """
        return (rhs[:, :-1] - ridges * solutions[:, :-1]) / np.where(self.weights > 0, self.weights, np.inf)

    def compute_loo_residuals(self, target: Array, ridge: float, row_indices: IndexArray) -> Array:
        factorization, key = self.get_factorization(ridge, free_bias=True), (ridge, row_indices.tobytes())
        if key not in self._inverse_diagonals:
            self._inverse_diagonals[key] = factorization.compute_inverse_diagonal(row_indices)
        return factorization.solve(target[None], np.zeros(1))[0, row_indices] / self._inverse_diagonals[key]


class DenseKernelMatrix(KernelMatrix):
    """A kernel matrix stored as one dense array."""

    def __init__(self, matrix: Array) -> None:
        self.matrix = matrix
        self.row_count, self.max_entry, self.dtype = len(matrix), float(matrix.diagonal().max()), matrix.dtype
        self.storage_dtype, self.nbytes, self.factorization_bytes = matrix.dtype, matrix.nbytes, matrix.nbytes

    def matmat(self, vectors: Array) -> Array:
        backend = get_backend()
        blocks = backend.split_blocks(self.row_count, self.row_count)
        products = np.empty(vectors.shape)
        backend.run_blocks(
            lambda block: np.copyto(products[:, block], multiply_vectors(vectors, self.matrix[block].T)),
            blocks,
            max_tasks=2,
        )
        return products

    def factorize_system(self, ridge: float, weights: Array, free_bias: bool, is_inexact: bool) -> DenseFactorization:
        return DenseFactorization(self.matrix, ridge, weights, free_bias, is_inexact)


class BorderedFactorization(ABC):
    """The bordered system of a stored kernel matrix, solved by Cholesky factorization and block elimination.

    With D = K + ridge S⁻¹ = LLᵀ on the rows of nonzero weight, which are `active_indices`,

        a = D⁻¹(t - b),    b = (1ᵀD⁻¹t - constraint_rhs) / (1ᵀD⁻¹1 + π).

    A subclass factorizes D before it calls this constructor.
    """

    def __init__(self, active_indices: IndexArray, free_bias: bool) -> None:
        self.active_indices = active_indices
        self.inverse_row_sums = self._apply_inverse(np.ones((1, len(active_indices))))[0]
        self.schur_complement = self.inverse_row_sums.sum() + (not free_bias)

    @abstractmethod
    def _apply_inverse(self, rhs: Array) -> Array:
        """Return D⁻¹t for each row t of `rhs`."""

    @abstractmethod
    def _extract_inverse_diagonal(self, indices: IndexArray) -> Array:
        """Return the diagonal entries of D⁻¹ at `indices`, which index `active_indices`."""

    def solve(self, kernel_rhs: Array, constraint_rhs: Array) -> Array:
        coefficients = np.zeros((len(kernel_rhs), kernel_rhs.shape[1] + 1))
        columns = self.active_indices if len(self.active_indices) < kernel_rhs.shape[1] else slice(kernel_rhs.shape[1])
        unconstrained_solutions = self._apply_inverse(kernel_rhs[:, columns])
        coefficients[:, -1] = (unconstrained_solutions.sum(axis=1) - constraint_rhs) / self.schur_complement
        coefficients[:, columns] = unconstrained_solutions - coefficients[:, -1:] * self.inverse_row_sums
        return coefficients

    def compute_inverse_diagonal(self, row_indices: IndexArray) -> Array:
        indices = np.searchsorted(self.active_indices, row_indices)
        return self._extract_inverse_diagonal(indices) - self.inverse_row_sums[indices] ** 2 / self.schur_complement


class DenseFactorization(BorderedFactorization):
    """The bordered system of a kernel matrix on the host.

    `is_inexact` is intended for the hundreds of solves in ADMM, each of which corrects the previous one. Such a solve
    makes one pass over the explicit L⁻¹, in float32 if the ridge is large enough.
    """

    def __init__(self, matrix: Array, ridge: float, weights: Array, free_bias: bool, is_inexact: bool) -> None:
        active_indices = np.flatnonzero(weights)
        uses_float32 = is_inexact and weights.sum() / ridge < MAX_FLOAT32_CONDITION
        system = matrix.astype(np.float32 if uses_float32 else float)
        if len(active_indices) != len(matrix):
            system = system[active_indices][:, active_indices]
        system.flat[:: len(system) + 1] += ridge / weights[active_indices]
        cholesky = get_backend().factorize_cholesky(system[None])
        self._cholesky = None if is_inexact else cholesky
        self._inverse_factor = cholesky.compute_inverse_factor()[0] if is_inexact else np.empty(0)
        super().__init__(active_indices, free_bias)

    def _apply_inverse(self, rhs: Array) -> Array:
        if self._cholesky:
            return self._cholesky.solve(rhs)
        rhs, solutions = rhs.astype(self._inverse_factor.dtype), np.zeros(rhs.shape)
        for block in split_rows(len(self._inverse_factor), TRIANGULAR_BLOCK_ROWS):
            panel = self._inverse_factor[block, : block.stop]
            solutions[:, : block.stop] += multiply_vectors(multiply_vectors(rhs[:, : block.stop], panel.T), panel)
        return solutions

    def _extract_inverse_diagonal(self, indices: IndexArray) -> Array:
        inverse_factor = self._cholesky.compute_inverse_factor()[0] if self._cholesky else self._inverse_factor
        return np.einsum("ij,ij->j", inverse_factor, inverse_factor)[indices]
