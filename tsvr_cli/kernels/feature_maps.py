"""Feature maps: the operator that a solver uses, and the conversion of its coefficients to a prediction function."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np

from tsvr_cli.arrays import Array, Matrix
from tsvr_cli.backend.base import get_backend
from tsvr_cli.backend.registry import open_backend
from tsvr_cli.backend.threads import split_evenly
from tsvr_cli.errors import TsvrError
from tsvr_cli.kernels.kernel import Kernel, KernelEvaluator
from tsvr_cli.kernels.nystrom import LandmarkLimits, NystromFactor, compute_pivoted_cholesky
from tsvr_cli.kernels.partition import BlockExpansion
from tsvr_cli.linalg.dense_operator import DenseOperator
from tsvr_cli.linalg.operator import DesignOperator
from tsvr_cli.linalg.sparse import concatenate_matrices, is_sparse
from tsvr_cli.linalg.sparse_operator import SparseOperator

type KernelForm = Literal["features", "columns"]  # the penalty is the RKHS norm, or the norm of the dual coefficients


@dataclass(frozen=True)
class Expansion:
    """Linear functions or kernel expansions of the encoded features, one for each column of `coefficients`."""

    coefficients: Array
    biases: Array
    kernel: Kernel | None = None
    landmarks: Matrix | None = None
    local_expansion: BlockExpansion | None = None  # of the PIC approximation; it replaces `coefficients`

    def __call__(self, features: Array) -> Array:
        """Return the value of each function at each row of `features`, of shape (rows, functions)."""
        if self.kernel is None or self.landmarks is None:
            return features @ self.coefficients + self.biases
        if self.local_expansion:
            return self.local_expansion(self.kernel, self.landmarks, features) + self.biases
        return self.kernel.matmat(features, self.landmarks, self.coefficients) + self.biases

    def to_device(self, device: str) -> Expansion:
        """Return the same functions, evaluated on `device`. Raise TsvrError if the device does not support them."""
        arguments = self.coefficients, self.biases, self.kernel, self.landmarks, self.local_expansion
        if device == "cpu":
            return Expansion(*arguments)
        unsupported_models = {
            "a linear model": self.kernel is None,
            "a model of sparse features": is_sparse(self.landmarks),
            "a model with the PIC approximation": self.local_expansion is not None,
        }
        for description, is_match in unsupported_models.items():
            if is_match:
                raise TsvrError(f"--device {device} does not support {description}; omit --device")
        open_backend(device)  # raises now, rather than at the first prediction
        return DeviceExpansion(*arguments, device=device)


@dataclass(frozen=True)
class DeviceExpansion(Expansion):
    """A kernel expansion whose landmarks are copied to `device` on the first call."""

    device: str = "cuda"

    @cached_property
    def _product_function(self) -> Callable[[Array], Array]:
        assert self.kernel is not None
        return self.kernel.make_product_function(self.landmarks, self.coefficients, open_backend(self.device))

    def __call__(self, features: Array) -> Array:
        with open_backend(self.device).translate_errors():
            return self._product_function(features) + self.biases

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "_product_function"}


@dataclass(frozen=True)
class FeatureMap:
    """The mapped features of the training rows."""

    operator: DesignOperator  # with a weight of 1 for each row
    to_expansion: Callable[[Array], Expansion]  # takes a row of solver coefficients for each function
    representation: str  # a description of the map, which the model records
    is_exact: bool = True  # whether the map represents the kernel to rounding error


def make_linear_map(design_matrix: Array, means: Array | None) -> FeatureMap:
    """Return the identity map of `design_matrix`.

    `means` centers unscaled columns, which prevents cancellation in the Gram matrix.
    """
    matrix = design_matrix if means is None else design_matrix - np.append(means, 0)
    return _make_primal_map(DenseOperator(matrix, column_offsets=means), means, "linear")


def make_row_space_map(features: Array, means: Array | None) -> FeatureMap:
    """Return a linear map of `features` X, which has more columns than rows, centered by `means` unless it is None.

    w lies in the span of the rows, so only XXᵀ is formed.
    """
    backend = get_backend()
    if means is not None:
        features = np.vstack([features - means, means])  # spans the uncentered rows
    blocks = split_evenly(features.shape[1], 8 if features.size > 2**20 else 1)
    gram = backend.sum_blocks(lambda block: features[:, block] @ features[:, block].T, blocks, max_tasks=4)

    def combine_rows(row_coefficients: Array) -> Array:
        return np.hstack(backend.parallel_map(lambda block: row_coefficients @ features[:, block], blocks))

    return _make_gram_map(gram, combine_rows, means, has_origin=means is not None)


def make_sparse_map(features: Matrix, means: Array, is_scaled: bool, use_row_space: bool) -> FeatureMap:
    """Return a linear map of uncentered sparse `features`, whose column means are `means`.

    If `is_scaled`, the problem is that of the centered features. If `use_row_space`, the map is derived from the Gram
    matrix of the rows.
    """
    if not use_row_space:
        operator = SparseOperator(features, means, column_offsets=None if is_scaled else means)
        return _make_primal_map(operator, means, "linear, sparse")
    # [X; meansᵀ] is converted to [X - 1 meansᵀ; meansᵀ] only within the products, so that it stays sparse.
    stacked, centering = concatenate_matrices([features, means[None]], axis=0), np.append(np.ones(features.shape[0]), 0)
    gram = (stacked @ stacked.T).toarray()
    gram -= centering[:, None] * gram[-1]
    gram -= gram[:, -1:] * centering

    def combine_rows(row_coefficients: Array) -> Array:
        return row_coefficients @ stacked - (row_coefficients @ centering)[:, None] * means

    return _make_gram_map(gram, combine_rows, means, has_origin=not is_scaled)


def _make_primal_map(operator: DesignOperator, means: Array | None, representation: str) -> FeatureMap:
    def to_expansion(coefficients: Array) -> Expansion:
        return _make_linear_expansion(coefficients[:, :-1].T, coefficients[:, -1], means)

    return FeatureMap(operator, to_expansion, representation)


def _make_gram_map(
    gram: Array, combine_rows: Callable[[Array], Array], means: Array | None, has_origin: bool
) -> FeatureMap:
    """Return the map whose features are a Cholesky factor of `gram`, the inner products of the rows and of `means`.

    `combine_rows` returns linear combinations of those vectors. If `has_origin`, the mapped `means` are the column
    offsets of the operator.
    """
    vector_count = len(gram)
    row_count = vector_count - (means is not None)
    factor = compute_pivoted_cholesky(
        lambda column_indices: lambda row_indices: gram[row_indices][:, column_indices],
        gram.diagonal(),
        LandmarkLimits(vector_count),
    )

    def to_expansion(coefficients: Array) -> Expansion:
        row_coefficients = np.zeros((len(coefficients), vector_count))
        row_coefficients[:, factor.landmark_indices] = factor.compute_landmark_coefficients(coefficients[:, :-1].T).T
        return _make_linear_expansion(combine_rows(row_coefficients).T, coefficients[:, -1], means)

    origin = factor.features[row_count, :-1] if has_origin else None
    return FeatureMap(
        DenseOperator(factor.features[:row_count], column_offsets=origin), to_expansion, "linear, in the row space"
    )


def _make_linear_expansion(coefficients: Array, biases: Array, means: Array | None) -> Expansion:
    return Expansion(coefficients, biases if means is None else biases - means @ coefficients)


def make_explicit_kernel_map(features: Array, kernel: Kernel, limits: LandmarkLimits, form: KernelForm) -> FeatureMap:
    """Return a dense map of `features` under `limits`: columns of `kernel` or Nyström features, according to `form`."""
    evaluator = KernelEvaluator(kernel, features, limits.is_single_precision)
    if form == "columns":
        return make_column_map(evaluator, limits)
    return make_nystrom_map(evaluator, compute_nystrom_factor(evaluator, limits))


def compute_nystrom_factor(evaluator: KernelEvaluator, limits: LandmarkLimits) -> NystromFactor:
    return compute_pivoted_cholesky(evaluator.make_block_function, evaluator.diagonal, limits)


def make_column_map(evaluator: KernelEvaluator, limits: LandmarkLimits) -> FeatureMap:
    """Return the map whose features are columns of the kernel matrix of `evaluator`, as in the twin SVR papers.

    If there are more than `limits.max_landmarks` rows, only the columns of the Nyström landmarks are used.
    """
    backend, kernel, features, row_count = get_backend(), evaluator.kernel, evaluator.features, len(evaluator)
    is_exact = limits.max_landmarks >= row_count
    indices = np.arange(row_count) if is_exact else compute_nystrom_factor(evaluator, limits).landmark_indices
    matrix, compute_block = np.ones((row_count, len(indices) + 1)), evaluator.make_block_function(indices)
    backend.parallel_map(
        lambda block: np.copyto(matrix[block, :-1], compute_block(block)), backend.split_blocks(*matrix.shape)
    )
    return FeatureMap(
        DenseOperator(matrix),
        lambda coefficients: Expansion(coefficients[:, :-1].T, coefficients[:, -1], kernel, features[indices]),
        "every kernel column" if is_exact else f"{len(indices):,} kernel columns",
        is_exact,
    )


def make_nystrom_map(evaluator: KernelEvaluator, factor: NystromFactor) -> FeatureMap:
    kernel, landmarks = evaluator.kernel, evaluator.features[factor.landmark_indices]

    def to_expansion(coefficients: Array) -> Expansion:
        landmark_coefficients = factor.compute_landmark_coefficients(coefficients[:, :-1].T)
        return Expansion(landmark_coefficients, coefficients[:, -1], kernel, landmarks)

    is_exact = factor.is_complete and evaluator.dtype != np.float32
    representation = "exact kernel" if is_exact else f"{len(factor.landmark_indices):,} landmarks"
    return FeatureMap(
        DenseOperator(factor.features), to_expansion, evaluator.describe_representation(representation), is_exact
    )
