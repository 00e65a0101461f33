"""The Nyström approximation K ≈ ΦΦᵀ by randomly pivoted Cholesky, which selects landmarks and computes Φ together.

Each landmark is sampled in proportion to the diagonal of the residual K - ΦΦᵀ, so isolated rows are covered and
duplicate rows are not selected twice. With enough landmarks, ΦΦᵀ = K.
"""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from math import log

import numpy as np

from tsvr_cli.arrays import Array, IndexArray
from tsvr_cli.backend.base import get_backend
from tsvr_cli.backend.threads import split_rows

# Relative to the kernel's diagonal; a smaller pivot is rounding error.
SINGLE_PRECISION_ERROR, DOUBLE_PRECISION_ERROR = 2e-5, 1e-12
NUGGET_FRACTION = 0.25  # of SINGLE_PRECISION_ERROR

# Maps the indices of landmarks to a function from row indices to K[rows, landmarks].
type ColumnFunction = Callable[[IndexArray], Callable[[IndexArray | slice], Array]]


@dataclass(frozen=True)
class LandmarkLimits:
    """The stopping criteria and the precision of a pivoted Cholesky factorization."""

    max_landmarks: int
    tolerance: float = 0.0  # on the mean diagonal of the residual
    is_single_precision: bool = False


@dataclass(frozen=True)
class ApproximationError:
    """The size of the residual K - ΦΦᵀ, and the rate at which it decreases."""

    landmark_count: int
    mean_residual: float  # of the diagonal
    decay_exponent: float  # p in mean_residual ∝ landmark_count⁻ᵖ, over the last doubling of the count

    @classmethod
    def from_history(cls, counts: list[int], residuals: list[float]) -> ApproximationError:
        """Return the error after the last round, from the landmark `counts` and mean `residuals` of all rounds."""
        half_index = max((index for index, count in enumerate(counts) if 0 < count <= counts[-1] / 2), default=None)
        if half_index is None or residuals[-1] <= 0:
            return cls(counts[-1], residuals[-1], 0.0)
        exponent = log(residuals[half_index] / residuals[-1]) / log(counts[-1] / counts[half_index])
        return cls(counts[-1], residuals[-1], exponent)


@dataclass(frozen=True)
class NystromFactor:
    """The features Φ = K(X, landmarks) L⁻ᵀ, where L is the Cholesky factor of the landmarks' kernel matrix."""

    features: Array  # [Φ 1]
    landmark_indices: IndexArray
    cholesky_blocks: list[Array]  # the rows of L that each round added, up to the diagonal
    is_complete: bool  # whether the residual is only rounding error
    error: ApproximationError

    def compute_landmark_coefficients(self, feature_coefficients: Array) -> Array:
        """Return β with K(x, landmarks) β = φ(x) w for each column w of `feature_coefficients`.

        This is blockwise back substitution, which avoids the import time of scipy.
        """
        solution = feature_coefficients.astype(np.float64)
        for block in reversed(self.cholesky_blocks):
            columns = slice(block.shape[1] - len(block), block.shape[1])
            solution[columns] = np.linalg.solve(block[:, columns].T, solution[columns])
            solution[: columns.start] -= block[:, : columns.start].T @ solution[columns]
        return solution


def compute_pivoted_cholesky(get_columns: ColumnFunction, diagonal: Array, limits: LandmarkLimits) -> NystromFactor:
    """Return the last factor of `iterate_pivoted_cholesky` under `limits`.

    The kernel matrix has the given `diagonal`, and `get_columns` evaluates its columns.
    """
    return deque(iterate_pivoted_cholesky(get_columns, diagonal, limits), maxlen=1)[0]


def iterate_pivoted_cholesky(
    get_columns: ColumnFunction, diagonal: Array, limits: LandmarkLimits
) -> Iterator[NystromFactor]:
    """Yield the factor after each round of pivots, at least once, until `limits` are reached.

    The factors share one buffer, so each is valid only until the next is requested. The kernel matrix has the given
    `diagonal`, and `get_columns` evaluates its columns.
    """
    row_count, rng, is_single = len(diagonal), np.random.default_rng(0), limits.is_single_precision
    max_rank, rank = min(limits.max_landmarks, row_count), 0
    features = np.empty((row_count, max_rank + 1), dtype=np.float32 if is_single else np.float64, order="F")
    rounding_errors = diagonal * (SINGLE_PRECISION_ERROR if is_single else DOUBLE_PRECISION_ERROR)
    residuals, landmark_indices = diagonal.copy(), np.empty(0, dtype=np.intp)
    ranks, mean_residuals = [0], [float(diagonal.mean())]
    cholesky_blocks: list[Array] = []

    def make_factor() -> NystromFactor:
        features[:, rank] = 1
        error = ApproximationError.from_history(ranks, mean_residuals)
        return NystromFactor(features[:, : rank + 1], landmark_indices, cholesky_blocks, not eligible.size, error)

    eligible = np.flatnonzero(residuals > rounding_errors)
    while rank < max_rank and eligible.size and mean_residuals[-1] > limits.tolerance:
        sample_size = min(max_rank - rank, max(64, min(rank // 2, 192)))
        sample = eligible[np.argsort(rng.exponential(size=len(eligible)) / residuals[eligible])[:sample_size]]
        sample_features = np.ascontiguousarray(features[sample, :rank])
        block = (get_columns(sample)(sample) - sample_features @ sample_features.T).astype(np.float64)
        residuals[sample] = np.minimum(residuals[sample], block.diagonal())
        # A nugget on the landmarks prevents single-precision error from making K - ΦΦᵀ indefinite.
        nugget = rounding_errors[sample] * NUGGET_FRACTION * is_single
        # A sampled row that the other pivots of this round nearly span is deferred to a later round.
        min_pivots = np.maximum(rounding_errors[sample], 0.02 * residuals[eligible].mean())
        pivots, lower = _factorize_greedily(block + np.diag(nugget), min_pivots + nugget)
        if len(pivots):
            cholesky_blocks.append(np.hstack([sample_features[pivots], lower]))
            _append_columns(features, residuals, get_columns(sample[pivots]), sample_features[pivots], lower)
        residuals[sample[pivots]] = 0
        landmark_indices, rank = np.append(landmark_indices, sample[pivots]), rank + len(pivots)
        ranks.append(rank)
        mean_residuals.append(float(residuals.mean()))
        eligible = np.flatnonzero(residuals > rounding_errors)
        yield make_factor()
    if len(ranks) == 1:
        yield make_factor()


def _factorize_greedily(block: Array, min_pivots: Array) -> tuple[IndexArray, Array]:
    """Return the pivot indices and the Cholesky factor of `block`, stopping when no pivot exceeds `min_pivots`."""
    residuals, factor, pivots = block.diagonal().copy(), np.zeros(block.shape), []
    for step in range(len(block)):
        pivot = (residuals - min_pivots).argmax()
        if residuals[pivot] <= min_pivots[pivot]:
            break
        factor[step] = column = (block[pivot] - factor[:step, pivot] @ factor[:step]) / residuals[pivot] ** 0.5
        residuals -= column * column
        residuals[pivot] = 0
        pivots.append(pivot)
    return np.array(pivots, dtype=np.intp), np.tril(factor[: len(pivots), pivots].T)


def _append_columns(
    features: Array, residuals: Array, compute_block: Callable[[slice], Array], pivot_features: Array, lower: Array
) -> None:
    """Write the new columns (K[:, pivots] - Φ Φ[pivots]ᵀ) `lower`⁻ᵀ to `features`, and update `residuals`.

    `compute_block` maps a slice of rows to K[rows, pivots], and `pivot_features` is Φ[pivots].
    """
    backend, (pivot_count, rank) = get_backend(), pivot_features.shape
    inverse = np.linalg.inv(lower).astype(features.dtype)

    def fill_block(block: slice) -> None:
        columns = compute_block(block)
        columns -= features[block, :rank] @ pivot_features.T
        columns = inverse @ columns.T
        features[block, rank : rank + pivot_count] = columns.T
        residuals[block] -= np.einsum("ij,ij->j", columns, columns)

    backend.parallel_map(fill_block, split_rows(len(features), 640))
