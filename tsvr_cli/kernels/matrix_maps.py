"""Feature maps that store a kernel matrix instead of features: dense, tiled, or as a PIC approximation."""

from collections.abc import Sequence

import numpy as np

from tsvr_cli.arrays import Array, IndexArray
from tsvr_cli.backend.base import get_backend
from tsvr_cli.backend.threads import split_evenly, split_rows
from tsvr_cli.kernels.feature_maps import Expansion, FeatureMap
from tsvr_cli.kernels.kernel import KernelEvaluator
from tsvr_cli.kernels.nystrom import DOUBLE_PRECISION_ERROR, SINGLE_PRECISION_ERROR, NystromFactor
from tsvr_cli.kernels.partition import BlockExpansion, partition_into_blocks
from tsvr_cli.linalg.iterative_kernel_operator import IterativeKernelOperator
from tsvr_cli.linalg.kernel_matrix import DenseKernelMatrix, DirectKernelOperator, KernelOperator
from tsvr_cli.linalg.pic_matrix import PICKernelMatrix
from tsvr_cli.linalg.tiled_matrix import TiledKernelMatrix


def make_dense_map(evaluator: KernelEvaluator, max_cached_factors: int) -> FeatureMap:
    """Return the map of the dense kernel matrix of `evaluator`. Only the lower triangle is evaluated.

    The operator caches at most `max_cached_factors` factorizations.
    """
    backend, row_count = get_backend(), len(evaluator)
    matrix = np.empty((row_count, row_count))

    def fill_columns(column_block: slice) -> None:
        compute_block = evaluator.make_block_function(column_block)
        for offsets in split_rows(row_count - column_block.start, 512):
            row_block = slice(column_block.start + offsets.start, column_block.start + offsets.stop)
            matrix[row_block, column_block] = entries = compute_block(row_block)
            matrix[column_block, row_block] = entries.T

    backend.parallel_map(fill_columns, split_rows(row_count, 128))
    return make_exact_map(
        DirectKernelOperator(DenseKernelMatrix(matrix), None, max_cached_factors), evaluator, "exact kernel"
    )


def make_tiled_map(
    evaluator: KernelEvaluator,
    factor: NystromFactor,
    block_rows: int,
    use_double_precision: bool,
    max_cached_factors: int,
) -> FeatureMap:
    """Return the map of the exact kernel matrix of `evaluator` in tiles, preconditioned by PIC.

    The preconditioner has blocks of at most `block_rows` rows, and its products use float64 if `use_double_precision`.
    At most `max_cached_factors` factorizations are cached. `factor.features` is reordered in place.
    """
    blocks = partition_into_blocks(evaluator.coordinates, block_rows)[1]
    preconditioner = _make_pic_matrix(evaluator, factor.features, blocks, use_double_precision)
    matrix = TiledKernelMatrix(evaluator.make_implicit_block_function, evaluator.additive_features, preconditioner)
    return make_exact_map(
        IterativeKernelOperator(matrix, None, max_cached_factors),
        evaluator,
        evaluator.describe_representation("exact kernel"),
    )


def make_exact_map(operator: KernelOperator, evaluator: KernelEvaluator, representation: str) -> FeatureMap:
    """Return the map of `operator`, described by `representation`, which expands over all rows of `evaluator`."""
    kernel, features = evaluator.kernel, evaluator.features

    def to_expansion(coefficients: Array) -> Expansion:
        return Expansion(coefficients[:, :-1].T, coefficients[:, -1], kernel, features)

    return FeatureMap(operator, to_expansion, representation)


def make_pic_map(
    evaluator: KernelEvaluator,
    factor: NystromFactor,
    block_rows: int,
    use_double_precision: bool,
    max_cached_factors: int,
) -> FeatureMap:
    """Return the map of the PIC approximation of the kernel matrix of `evaluator`.

    The blocks have at most `block_rows` rows, and products use float64 if `use_double_precision`. At most
    `max_cached_factors` factorizations are cached. `factor.features` is reordered in place.

    With the dual coefficients a, the function in block c is φ(x)ᵀ(Φᵀa - Φ_cᵀa_c) + K(x, X_c) a_c + b.
    """
    kernel, features = evaluator.kernel, evaluator.features
    tree, blocks = partition_into_blocks(evaluator.coordinates, block_rows)
    landmarks = features[factor.landmark_indices]
    matrix = _make_pic_matrix(evaluator, factor.features, blocks, use_double_precision)

    def to_expansion(coefficients: Array) -> Expansion:
        def sum_block(block_index: int) -> Array:
            return coefficients[:, blocks[block_index]] @ matrix.block_features[block_index][:, :-1]

        block_sums = np.array(get_backend().parallel_map(sum_block, range(len(blocks))))
        complements = (block_sums.sum(axis=0) - block_sums).reshape(-1, len(landmarks))
        landmark_coefficients = factor.compute_landmark_coefficients(complements.T).T.reshape(block_sums.shape).mT
        order, block_ends = np.concatenate(blocks), np.cumsum([len(indices) for indices in blocks])
        local_expansion = BlockExpansion(
            tree, features[order], block_ends, coefficients[:, order].T, landmark_coefficients
        )
        return Expansion(np.empty((0, len(coefficients))), coefficients[:, -1], kernel, landmarks, local_expansion)

    representation = evaluator.describe_representation(f"{len(landmarks):,} landmarks and {len(blocks):,} exact cells")
    return FeatureMap(
        DirectKernelOperator(matrix, None, max_cached_factors), to_expansion, representation, is_exact=False
    )


def _make_pic_matrix(
    evaluator: KernelEvaluator, nystrom_features: Array, blocks: Sequence[IndexArray], use_double_precision: bool
) -> PICKernelMatrix:
    """Return the PIC matrix of `evaluator` for the row `blocks`, with float64 products if `use_double_precision`.

    `nystrom_features` is sorted by block in place, since a copy would double the largest array.
    """
    backend = get_backend()
    order, block_ends = np.concatenate(blocks), np.cumsum([len(indices) for indices in blocks])

    def reorder_columns(column_block: slice) -> None:
        for column in nystrom_features.T[column_block]:
            column[:] = column[order]

    def compute_residual_block(block_index: int) -> Array:
        indices, features = blocks[block_index], block_features[block_index][:, :-1]
        residual = evaluator.make_block_function(indices)(indices)
        # The jitter keeps the difference positive definite despite rounding error.
        jitter = SINGLE_PRECISION_ERROR if residual.itemsize == 4 else DOUBLE_PRECISION_ERROR
        residual.flat[:: len(residual) + 1] *= 1 + jitter
        residual -= features @ features.T
        return residual

    backend.parallel_map(reorder_columns, split_evenly(nystrom_features.shape[1], 8))
    block_features = np.split(nystrom_features, block_ends[:-1])
    residual_blocks = backend.parallel_map(compute_residual_block, range(len(blocks)))
    dtype = np.dtype(float) if use_double_precision else nystrom_features.dtype
    return PICKernelMatrix(blocks, block_features, residual_blocks, dtype)
