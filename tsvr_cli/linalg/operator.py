"""The interfaces through which solvers use the design matrix G = [Φ 1], independently of its representation.

A coefficient vector u = (w, b) has `coefficient_count` entries, of which the last is the bias. Methods take k such
vectors as the rows of an array, and `ridges` as a column of shape (k, 1). An operator stores the row weights
S = diag(weights) but no target, so any number of targets can share its Gram matrix and factorizations.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import Self

import numpy as np

from tsvr_cli.arrays import Array, IndexArray

MAX_CACHED_FACTORIZATIONS = 4  # neighboring candidates of a search usually have three distinct ridges
# An inexact solve reduces its squared residual to this fraction. The next ADMM iteration corrects the remainder.
INEXACT_SOLVE_TOLERANCE = 0.04

type RidgeSolver = Callable[[Array], Array]  # maps rows of right-hand sides to rows of coefficients


def combine_ridge_solvers(ridges: Array, make_solver: Callable[[float], RidgeSolver]) -> RidgeSolver:
    """Return a solver for the column `ridges`, calling `make_solver` once for each distinct ridge."""
    solvers = [(ridges[:, 0] == ridge, make_solver(ridge)) for ridge in np.unique(ridges).tolist()]

    def solve_systems(rhs: Array) -> Array:
        solutions = np.empty(rhs.shape)
        for group_mask, solve_group in solvers:
            solutions[group_mask] = solve_group(rhs[group_mask])
        return solutions

    return solve_systems


class DesignOperator(ABC):
    """A weighted design matrix that supports matrix products and ridge solves.

    The abstract subclasses in this module declare the operations that only some representations support.
    """

    is_dense = False  # whether G is stored as a dense matrix, which every solver supports
    is_iterative = False  # whether this is an IterativeOperator, whose ridge solves are approximate
    # Whether batched problems share passes over G, and each product is itself multithreaded.
    should_batch_problems = True
    max_batch_problems = 8  # for an operator that is not dense; each problem may hold a factorization
    iteration_limit_factor = 1  # multiplies the iteration limit of ADMM

    def __init__(
        self,
        row_count: int,
        coefficient_count: int,
        dtype: np.dtype,
        weights: Array | None,
        column_offsets: Array | None = None,
    ) -> None:
        """Initialize an operator of shape (`row_count`, `coefficient_count`) and precision `dtype`.

        The row `weights` are 1 if None. `column_offsets` were subtracted from Φ to center it, so the uncentered bias is
        b - column_offsetsᵀw.
        """
        self.column_offsets = column_offsets
        self.row_count, self.coefficient_count, self.dtype = row_count, coefficient_count, dtype
        self.weights = np.ones(row_count) if weights is None else weights
        self.total_weight = float(self.weights.sum())
        self.gram_dtype = dtype

    @abstractmethod
    def matmat(self, coefficients: Array, row_indices: slice | IndexArray = slice(None)) -> Array:
        """Return Gu at `row_indices`, for each row u of `coefficients`."""

    @abstractmethod
    def weighted_rmatmat(self, vectors: Array) -> Array:
        """Return GᵀSv for each row v of `vectors`, which has shape (k, row_count)."""

    @abstractmethod
    def with_weights(self, weights: Array) -> Self:
        """Return an operator that shares G, with new row `weights` and no cached factorizations."""

    def mask_rows(self, row_indices: IndexArray) -> Self:
        """Return an operator that shares G, in which every row outside `row_indices` has weight 0."""
        weights = np.zeros(self.row_count)
        weights[row_indices] = self.weights[row_indices]
        return self.with_weights(weights)

    @property
    @abstractmethod
    def nbytes(self) -> int:
        """The size of the stored matrix, in bytes."""

    @property
    def fold_bytes(self) -> int:
        """The additional memory that each cross-validation fold of this operator requires, in bytes."""
        return 16 * self.row_count

    def make_sketch(self, row_count: int) -> tuple[DesignOperator, IndexArray] | None:
        """Return a cheaper approximation with direct solves on about `row_count` rows, and the indices of those rows.

        Return None if the operator has no such approximation.
        """
        return None

    def copy_without_cache(self) -> Self:
        """Return an operator for a timed solve, which must not benefit from another algorithm's factorizations.

        The default returns the operator itself; `get_factorization_seconds` then accounts for its cache.
        """
        return self

    @abstractmethod
    def clear_factorizations(self) -> None:
        """Release the cached factorizations."""

    def get_factorization_seconds(self, ridges: Iterable[float]) -> float:
        """Return the time spent on the cached factorizations for `ridges` that `copy_without_cache` retains."""
        return 0.0

    def make_predictor(self, row_indices: IndexArray) -> Callable[[Array], Array]:
        """Return a function that computes `matmat` at `row_indices`, for repeated calls."""
        return lambda coefficients: self.matmat(coefficients, row_indices)

    @property
    def row_blocks(self) -> list[slice]:
        """The blocks of rows on which `matmat` should be called."""
        return [slice(0, self.row_count)]

    def compute_gradient(self, coefficients: Array, compute_derivatives: Callable[[slice, Array], Array]) -> Array:
        """Return GᵀS compute_derivatives(block, Gu), with products in the precision of `coefficients`.

        A subclass may call `compute_derivatives` on several blocks of rows, from several threads.
        """
        return self.weighted_rmatmat(compute_derivatives(slice(0, self.row_count), self.matmat(coefficients)))

    def compute_inner_products(self, left_vectors: Array, right_vectors: Array) -> Array:
        """Return the row-wise inner products of the coefficient arrays `left_vectors` and `right_vectors`.

        The inner product is that of the norm that the ridge penalizes.
        """
        return np.vecdot(left_vectors, right_vectors)

    @property
    def bias_vector(self) -> Array:
        """The vector v for which vᵀu is the uncentered bias, which the ridge penalizes."""
        return np.append(
            np.zeros(self.coefficient_count - 1) if self.column_offsets is None else -self.column_offsets, 1
        )

    @property
    def column_sums(self) -> Array:
        """The weighted column sums GᵀS1."""
        return self.weighted_rmatmat(np.ones((1, self.row_count)))[0]

    @abstractmethod
    def make_ridge_solver(self, ridges: Array, free_bias: bool, is_inexact: bool = False) -> RidgeSolver:
        """Return a function that solves (GᵀSG + ridge I) u = rhs, with one row of rhs for each of `ridges`.

        With `free_bias`, the bias is not penalized. With `is_inexact`, the solver may trade accuracy for speed.
        """

    def bound_inverse_norms(self, gradient: Array, ridges: Array) -> Array | None:
        """Return an upper bound on gᵀ(GᵀSG + ridge I)⁻¹g for each row g of `gradient`, without a linear solve.

        `ridges` has the ridge of each row. The bound holds for a free and for a penalized bias. Return None if the
        operator has no such bound.
        """
        return None

    def is_well_conditioned(self, ridges: Array, free_bias: bool) -> bool:
        """Return whether the ridge solves for `ridges` are guaranteed to retain some significant digits.

        With `free_bias`, the bias is not penalized.
        """
        return False


class PrimalOperator(DesignOperator):
    """An operator that stores G row by row, with one coefficient for each column."""

    @abstractmethod
    def take(self, row_indices: IndexArray) -> Self:
        """Return an operator that holds a copy of the rows at `row_indices`."""

    @property
    @abstractmethod
    def gram_diagonal(self) -> Array:
        """The diagonal of GᵀSG."""


class IterativeOperator(DesignOperator):
    """An operator whose ridge systems are solved by conjugate gradients."""

    is_iterative = True

    @abstractmethod
    def solve_iteratively(
        self, targets: Array, ridges: Array, free_bias: bool, rhs: Array, initial: Array | None, tolerance: float
    ) -> Array:
        """Solve (GᵀSG + ridge I) u = rhs for ridge regressions on `targets`, by preconditioned conjugate gradients.

        `rhs`, `initial` and the result have shape (k, coefficient_count), and `targets` broadcasts to (k, row_count).
        Iteration stops when the estimated relative duality gap is below `tolerance`. `ridges` has shape (k, 1). With
        `free_bias`, the bias is not penalized.
        """


class LeaveOneOutOperator(DesignOperator):
    """An operator with closed-form leave-one-out residuals."""

    @abstractmethod
    def compute_loo_residuals(self, target: Array, ridge: float, row_indices: IndexArray) -> Array:
        """Return the leave-one-out residuals at `row_indices` of a ridge regression on `target` with a free bias."""
