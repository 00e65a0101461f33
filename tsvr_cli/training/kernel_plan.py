"""The cost model that selects the representation and precision of a kernel, and estimates its memory.

| Representation | Stored as                                                                       |
|----------------|---------------------------------------------------------------------------------|
| `nystrom`      | Explicit Nyström features, of shape (rows, landmarks)                           |
| `dense`        | The full kernel matrix, factorized directly                                     |
| `tiled`        | The lower triangle of the full kernel matrix, solved by conjugate gradients     |
| `pic`          | Nyström features plus exact diagonal blocks (partially independent conditional) |

The relative residual is the mean diagonal of K - ΦΦᵀ, where Φ are the Nyström features, divided by the ridge.
"""

from dataclasses import dataclass
from functools import cached_property
from math import ceil, isqrt, sqrt
from typing import Literal

from tsvr_cli.kernels.learned.basis import MAX_SPLINE_KNOTS, choose_knot_budget
from tsvr_cli.kernels.learned.bayesian_ridge import MAX_BASIS_SIZE
from tsvr_cli.kernels.learned.optimizer import MAX_SAMPLE_ROWS
from tsvr_cli.kernels.nystrom import (
    DOUBLE_PRECISION_ERROR,
    SINGLE_PRECISION_ERROR,
    ApproximationError,
    LandmarkLimits,
    NystromFactor,
)
from tsvr_cli.linalg.operator import MAX_CACHED_FACTORIZATIONS
from tsvr_cli.linalg.tiled_matrix import estimate_tiled_bytes
from tsvr_cli.selection.held_out import MAX_RIDGE_PATH_FEATURES, MAX_RIDGE_PATH_ROWS
from tsvr_cli.selection.splits import DEFAULT_FOLD_COUNT
from tsvr_cli.training.config import FitConfig
from tsvr_cli.training.memory import SQUARE_MATRIX_COUNT, DataShape

type Representation = Literal["nystrom", "dense", "tiled", "pic"]

MAX_EXPLICIT_ROWS = 500  # up to this row count the interior-point method is fast, and it requires explicit features
MAX_DENSE_KERNEL_ROWS = 2000  # a Cholesky factorization of this size takes about 0.05 s
MAX_DOUBLE_PRECISION_ROWS = 10_000  # for an exact kernel requested with --landmarks
SEARCH_SKETCH_ROWS = 8000  # the size of the subset of PIC blocks on which candidates are compared
SCORING_SKETCH_ROWS = 30_000  # the size of the subset on which the selected candidate of a hinge loss is scored
# For folds that are large kernel solves. These rows determine the difference of two errors to about one percent.
SUFFICIENT_HELD_OUT_ROWS_IMPLICIT = 1500

MAX_LANDMARKS = 4000  # a Cholesky factorization of this size takes 0.3 s, and a search requires several
MIN_LANDMARKS = 500  # for any row count; with fewer, accuracy decreases quickly
MIN_LANDMARKS_UNDER_MEMORY_LIMIT = 50  # a budget too small for these is an error
# Limits on rows × landmarks². The first two take about 1 s and 4 s in single precision; PIC costs more per landmark.
MAX_SMOOTH_NYSTROM_COST, MAX_NONSMOOTH_NYSTROM_COST, MAX_PIC_COST = 10**11, 4 * 10**11, 5 * 10**10
MIN_BLOCK_ROWS, MAX_BLOCK_ROWS = 384, 1024

# The constants below were measured on 16 public tables of 6,000 to 43,000 rows.
INITIAL_LANDMARKS = 256  # enough to estimate the decay exponent of the residual
SLOW_DECAY_EXPONENT = 0.62  # slower decay indicates local structure, where PIC is within about 3% of the exact error
NYSTROM_RESIDUAL_LIMIT, PIC_RESIDUAL_LIMIT = 0.005, 0.1  # relative residuals at which each representation suffices
# Limits on rows² × passes over the tiles; 6e9 take about 1 s. Slow decay or a small residual leaves little to gain.
MAX_TILED_COST, MAX_TILED_COST_SLOW_DECAY, TILED_COST_PER_RESIDUAL = 4e10, 2e9, 5e9
TILE_SETUP_PASSES, TILE_SETUP_DOUBLING_FEATURES = 20, 80  # the cost to compute the tiles; the features that double it
HINGE_PASS_FACTOR, ROBUST_PASS_FACTOR = 5, 15  # ADMM's passes with and without a squared term, over least squares'
MAX_ROBUST_TILED_RESIDUAL = 5  # above this relative residual, ADMM without a squared term takes thousands of passes


@dataclass(frozen=True)
class KernelPlan:
    """The plan of a kernel fit. Landmarks are selected first, and their residual determines the representation."""

    shape: DataShape
    config: FitConfig
    ridge: float  # relative to a row of weight 1
    is_single_precision: bool
    requires_explicit_features: bool

    @classmethod
    def from_request(
        cls, shape: DataShape, config: FitConfig, ridge: float, force_explicit: bool, force_double: bool
    ) -> KernelPlan:
        """Return the plan of a kernel fit with `config` on data of `shape`, for the arguments of `plan_fit`.

        `ridge` is the L2 penalty relative to a row of weight 1. `force_explicit` requests a dense feature matrix, and
        `force_double` rules out single precision.
        """
        row_count, requested_count = shape.row_count, config.landmark_count
        is_exact_requested = bool(requested_count and requested_count >= row_count)
        is_explicit = (
            force_explicit
            or row_count <= MAX_EXPLICIT_ROWS
            or config.kernel_form == "columns"
            or bool(requested_count and not is_exact_requested)
            # A polynomial kernel matrix has finite rank and is ill-conditioned.
            or (row_count <= MAX_DENSE_KERNEL_ROWS and not config.kernel.is_bounded)
        )
        is_double = (
            force_double
            or row_count <= (MAX_DOUBLE_PRECISION_ROWS if is_exact_requested else MAX_DENSE_KERNEL_ROWS)
            or config.kernel_form == "columns"
            or not config.kernel.is_bounded
        )
        return cls(shape, config, ridge, not is_double, is_explicit)

    @cached_property
    def can_store_dense(self) -> bool:
        is_small = self.shape.row_count <= MAX_DENSE_KERNEL_ROWS
        return not self.requires_explicit_features and is_small and self._is_within_budget(self._dense_bytes)

    @cached_property
    def _is_nystrom_only(self) -> bool:
        """Whether no other representation is possible. Sparse rows have no neighborhoods to form PIC blocks from."""
        if self.requires_explicit_features or self.shape.row_count <= MAX_DENSE_KERNEL_ROWS:
            return not self.can_store_dense
        return self.shape.is_sparse and not (self.config.landmark_count or self._can_store_tiles(INITIAL_LANDMARKS))

    @cached_property
    def _max_landmarks(self) -> int:
        row_count, max_cost = self.shape.row_count, MAX_PIC_COST
        if self._is_nystrom_only and self.config.landmark_count:
            return min(row_count, self.config.landmark_count)
        if self._is_nystrom_only:
            max_cost = MAX_NONSMOOTH_NYSTROM_COST if self.config.kernel.is_nonsmooth else MAX_SMOOTH_NYSTROM_COST
            max_cost = max_cost * 4 // self._itemsize
        count = min(row_count, max(MIN_LANDMARKS, min(MAX_LANDMARKS, isqrt(max_cost // row_count))))
        while count > MIN_LANDMARKS_UNDER_MEMORY_LIMIT and not self._is_within_budget(self._estimate_bytes(count)):
            count = max(MIN_LANDMARKS_UNDER_MEMORY_LIMIT, count * 15 // 16)
        return count

    @property
    def landmark_limits(self) -> LandmarkLimits:
        if self.can_store_dense:
            return LandmarkLimits(INITIAL_LANDMARKS)
        config = self.config
        is_count_fixed = (
            config.kernel_form == "columns" or self.shape.row_count <= MAX_DENSE_KERNEL_ROWS or config.landmark_count
        )
        tolerance = 0.0 if is_count_fixed else NYSTROM_RESIDUAL_LIMIT * self.ridge
        return LandmarkLimits(self._max_landmarks, tolerance, self.is_single_precision)

    def should_stop(self, error: ApproximationError) -> bool:
        """Return whether to stop adding landmarks because another representation is cheaper at this `error`."""
        landmark_count, decay_exponent = error.landmark_count, error.decay_exponent
        if self.can_store_dense:  # continue only at a rate that reaches rounding error, as with one or two features
            return error.mean_residual > DOUBLE_PRECISION_ERROR ** (landmark_count / INITIAL_LANDMARKS)
        if self._is_nystrom_only or landmark_count < INITIAL_LANDMARKS:
            return False
        residual, is_slow = error.mean_residual / self.ridge, decay_exponent < SLOW_DECAY_EXPONENT
        if self._select_large_representation(error) == "tiled":
            # Each landmark improves the preconditioner, and each iteration saved costs rows².
            sufficient_count = self.shape.row_count // (48 if is_slow or residual < 2 else 10)
            return landmark_count >= sufficient_count or not self._can_store_tiles(landmark_count * 3 // 2)
        return is_slow or NYSTROM_RESIDUAL_LIMIT * 2**decay_exponent < residual < PIC_RESIDUAL_LIMIT

    def select_representation(self, factor: NystromFactor) -> Representation:
        if self._is_nystrom_only or factor.is_complete:
            return "nystrom"
        return "dense" if self.can_store_dense else self._select_large_representation(factor.error)

    def _select_large_representation(self, error: ApproximationError) -> Representation:
        residual = error.mean_residual / self.ridge
        if residual <= NYSTROM_RESIDUAL_LIMIT and not self.config.landmark_count:
            return "nystrom"
        if self.config.landmark_count or self.shape.is_sparse:
            return "tiled"
        is_worthwhile = self._is_tiling_worthwhile(residual, error.decay_exponent)
        return "tiled" if is_worthwhile and self._can_store_tiles(error.landmark_count) else "pic"

    def _is_tiling_worthwhile(self, residual: float, decay_exponent: float) -> bool:
        """Return whether the accuracy of the exact kernel justifies its cost at this relative `residual`.

        If `decay_exponent` is below SLOW_DECAY_EXPONENT, the cost limit is MAX_TILED_COST_SLOW_DECAY.
        """
        row_count, algorithm = self.shape.row_count, self.config.algorithm
        if residual < PIC_RESIDUAL_LIMIT or (algorithm.is_robust and residual > MAX_ROBUST_TILED_RESIDUAL):
            return False
        iteration_count = 4 + 8 * sqrt(residual) * (row_count / 10_000) ** 1.5  # of conjugate gradients
        pass_factor = (
            1 if algorithm.is_least_squares else ROBUST_PASS_FACTOR if algorithm.is_robust else HINGE_PASS_FACTOR
        )
        solve_passes = 2 * iteration_count * pass_factor  # on one fold, and then on all rows
        setup_passes = TILE_SETUP_PASSES * (1 + self.shape.feature_count / TILE_SETUP_DOUBLING_FEATURES)
        max_cost = (
            MAX_TILED_COST_SLOW_DECAY
            if decay_exponent < SLOW_DECAY_EXPONENT
            else min(residual * TILED_COST_PER_RESIDUAL, MAX_TILED_COST)
        )
        return row_count**2 * (solve_passes + setup_passes) < max_cost

    def choose_block_rows(self, landmark_count: int) -> int:
        """Return the row count of each PIC block for `landmark_count` landmarks."""
        return _choose_block_rows(landmark_count, self._max_landmarks)

    @property
    def max_cached_factors(self) -> int:
        """The number of factorizations to cache. A search on a sketch factorizes the full matrix only once."""
        return MAX_CACHED_FACTORIZATIONS if self.shape.row_count <= SEARCH_SKETCH_ROWS / 0.8 else 1

    def requires_double_precision(self, representation: Representation, mean_residual: float) -> bool:
        """Return whether single-precision error is significant relative to both the ridge and `mean_residual`.

        `mean_residual` applies only if `representation` is "nystrom".
        """
        negligible_error = max(self.ridge / 50, mean_residual / 5) if representation == "nystrom" else self.ridge / 10
        return self.is_single_precision and negligible_error <= SINGLE_PRECISION_ERROR

    @property
    def requires_double_precision_blocks(self) -> bool:
        """Whether rows / ridge exceeds the float32 limit of PIC solves: 1e6, or 2e5 for the smaller ridges of ADMM."""
        return self.shape.row_count / self.ridge > (1e6 if self.config.algorithm.is_least_squares else 2e5)

    def estimate_peak_bytes(self) -> int:
        """Return the peak memory over the possible representations, or raise TsvrError if it exceeds the budget."""
        shape = self.shape
        learning_bytes = shape.data_bytes + estimate_learning_bytes(shape) if self.config.kernel.learn_kernel else 0
        self.config.memory.check_available(learning_bytes, shape.format_size())
        fit_bytes = self._base_bytes + self._dense_bytes if self.can_store_dense else self._estimate_large_bytes()
        return max(learning_bytes, fit_bytes)

    def _estimate_large_bytes(self) -> int:
        row_count, memory, requested_count = self.shape.row_count, self.config.memory, self.config.landmark_count
        remedy = "decrease --landmarks" if requested_count else ""
        if requested_count and not self._is_nystrom_only:
            exact_bytes = self._base_bytes + self._estimate_pic_bytes(INITIAL_LANDMARKS) + self._tile_bytes
            memory.check_available(exact_bytes, f"{row_count:,} rows with the exact kernel", remedy)
        required_bytes = self._base_bytes + self._estimate_bytes(self._max_landmarks)
        memory.check_available(required_bytes, f"{row_count:,} rows with {self._max_landmarks:,} landmarks", remedy)
        may_use_tiles = not self._is_nystrom_only and (
            requested_count or self.shape.is_sparse or row_count**2 * TILE_SETUP_PASSES < MAX_TILED_COST
        )
        return min(required_bytes + self._tile_bytes, memory.available_bytes) if may_use_tiles else required_bytes

    @property
    def _itemsize(self) -> int:
        return 4 if self.is_single_precision else 8

    @property
    def _base_bytes(self) -> int:
        return estimate_evaluator_bytes(self.shape, self.config, self._itemsize)

    def _is_within_budget(self, kernel_bytes: int) -> bool:
        return self._base_bytes + kernel_bytes <= self.config.memory.available_bytes

    @property
    def _fold_matrix_count(self) -> int:
        """The number of square matrices that the folds of a search hold. Least squares usually uses no folds."""
        return 0 if self.config.algorithm.is_least_squares else DEFAULT_FOLD_COUNT * (1 + MAX_CACHED_FACTORIZATIONS)

    @property
    def _dense_bytes(self) -> int:
        """The memory of the kernel matrix, its cached factors, a factorization in progress and the folds' matrices."""
        return 8 * (3 + MAX_CACHED_FACTORIZATIONS + self._fold_matrix_count) * self.shape.row_count**2

    @property
    def _tile_bytes(self) -> int:
        return estimate_tiled_bytes(self.shape.row_count, self._itemsize)

    def _can_store_tiles(self, landmark_count: int) -> bool:
        return self._is_within_budget(self._estimate_pic_bytes(landmark_count) + self._tile_bytes)

    def _estimate_bytes(self, landmark_count: int) -> int:
        if not self._is_nystrom_only:
            return self._estimate_pic_bytes(landmark_count)
        # With --landmarks there may be no search, and a search checks the memory of its folds itself.
        fold_bytes = 0 if self.config.landmark_count else 8 * self._fold_matrix_count * landmark_count**2
        return self._estimate_nystrom_bytes(landmark_count) + fold_bytes

    def _estimate_nystrom_bytes(self, landmark_count: int) -> int:
        row_count = self.shape.row_count
        path_elements = row_count * min(landmark_count, MAX_RIDGE_PATH_FEATURES) * (row_count <= MAX_RIDGE_PATH_ROWS)
        feature_bytes = self._itemsize * row_count * landmark_count
        return feature_bytes + 8 * (path_elements + SQUARE_MATRIX_COUNT * landmark_count**2)

    def _estimate_pic_bytes(self, landmark_count: int) -> int:
        """Return the memory in bytes of a PIC representation with `landmark_count` landmarks.

        It comprises the features, the residual blocks, one factor of all blocks and the search's factors.
        """
        row_count = self.shape.row_count
        scoring_rows = 0 if self.config.algorithm.is_least_squares else 2 * min(row_count, SCORING_SKETCH_ROWS)
        stored_rows = 2 * row_count + MAX_CACHED_FACTORIZATIONS * min(row_count, SEARCH_SKETCH_ROWS) + scoring_rows
        block_bytes = self._itemsize * _choose_block_rows(landmark_count, landmark_count) * stored_rows
        return self._estimate_nystrom_bytes(landmark_count) + block_bytes


def estimate_evaluator_bytes(shape: DataShape, config: FitConfig, itemsize: int) -> int:
    """Return the memory of data of `shape`, its centered copy, and a copy for each component of `config.kernel`.

    It includes any additive features, with `itemsize` bytes for each entry.
    """
    is_learned = config.kernel.learn_kernel
    additive_count = shape.feature_count + choose_knot_budget(shape.row_count) if is_learned else 0
    copy_bytes = (3 if is_learned else 2) * (shape.matrix_bytes + 16 * shape.row_count)
    return shape.data_bytes + copy_bytes + itemsize * shape.row_count * additive_count


def estimate_learning_bytes(shape: DataShape) -> int:
    """Return the memory of kernel learning on data of `shape`: a sample's features, their Gram matrix, and weights."""
    sample_size = min(shape.row_count, MAX_SAMPLE_ROWS)
    basis_size = shape.feature_count + choose_knot_budget(shape.row_count) + MAX_SPLINE_KNOTS
    gram_elements = 6 * min(basis_size, MAX_BASIS_SIZE, 3 * sample_size) ** 2
    batch_elements = 4 * min(sample_size, 1000) * shape.feature_count
    sample_elements = sample_size * (3 * basis_size // 2 + 4 * shape.feature_count)
    return 8 * (sample_elements + gram_elements + batch_elements + 8 * shape.row_count)


def _choose_block_rows(landmark_count: int, max_landmarks: int) -> int:
    """Return the row count of a block that costs about as much as `landmark_count` landmarks.

    Its lower bound decreases with `max_landmarks` under a memory limit.
    """
    return min(max(landmark_count * 2 // 3, min(MIN_BLOCK_ROWS, max_landmarks)), MAX_BLOCK_ROWS)


def count_sufficient_folds(available_count: int, row_count: int) -> int:
    """Return how many of `available_count` folds a search evaluates on an implicit operator of `row_count` rows."""
    return min(available_count, ceil(available_count * SUFFICIENT_HELD_OUT_ROWS_IMPLICIT / row_count))
