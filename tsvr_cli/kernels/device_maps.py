"""Feature maps of the exact kernel on a device."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tsvr_cli.arrays import Array, DeviceArray, IndexArray
from tsvr_cli.backend.device import DeviceBackend
from tsvr_cli.kernels.feature_maps import FeatureMap
from tsvr_cli.kernels.kernel import KernelEvaluator
from tsvr_cli.kernels.matrix_maps import make_exact_map
from tsvr_cli.kernels.nystrom import DOUBLE_PRECISION_ERROR, SINGLE_PRECISION_ERROR
from tsvr_cli.kernels.partition import partition_into_blocks
from tsvr_cli.linalg.device_matrix import MatrixFreeKernel, StoredKernelMatrix
from tsvr_cli.linalg.iterative_kernel_operator import IterativeKernelOperator
from tsvr_cli.linalg.kernel_matrix import DirectKernelOperator
from tsvr_cli.linalg.pic_matrix import PICKernelMatrix

SKETCH_BLOCK_ROWS = 1000  # a sketch samples blocks of neighbors, which preserves the distances between nearby rows
MAX_FUSED_DIMENSION = 128  # the fused product unrolls its loop over the coordinates
MAX_SKETCH_FRACTION = 0.8  # of the rows; a larger sketch of a stored matrix saves too little
LANDMARK_NUGGET = 1e-8  # relative to the diagonal; uniformly sampled landmarks can be duplicates


@dataclass(frozen=True)
class DeviceLayout:
    """The representation of a kernel matrix on the device of `backend`."""

    backend: DeviceBackend
    is_stored: bool
    max_cached_factors: int = 1
    # The remaining fields apply only if `is_stored` is false.
    is_single_precision: bool = False
    landmark_count: int = 0  # of the preconditioner
    block_rows: int = 0  # of the preconditioner
    max_sketch_rows: int = 0


def make_device_map(evaluator: KernelEvaluator, layout: DeviceLayout) -> FeatureMap:
    """Return the map of the exact kernel of `evaluator`, which must be in double precision, as `layout` specifies."""
    kernel = DeviceKernel(evaluator, layout)
    if layout.is_stored:
        matrix = StoredKernelMatrix(layout.backend, kernel.compute_matrix(slice(None)), kernel.make_sketch)
        direct_operator = DirectKernelOperator(matrix, None, layout.max_cached_factors)
        return make_exact_map(direct_operator, evaluator, "exact kernel, on cuda")
    matrix_free = MatrixFreeKernel(kernel.multiply_vectors, kernel.compute_preconditioner(), kernel.make_sketch)
    precision = ", single precision" if layout.is_single_precision else ""
    operator = IterativeKernelOperator(matrix_free, None, layout.max_cached_factors)
    return make_exact_map(operator, evaluator, f"exact kernel, matrix-free{precision}, on cuda")


class DeviceKernel:
    """The operands of the kernel matrix K = T + BBᵀ of the training rows, copied to a device."""

    def __init__(self, evaluator: KernelEvaluator, layout: DeviceLayout) -> None:
        self._layout, self._backend, self._kernel = layout, layout.backend, evaluator.implicit_kernel
        self._row_count, self._coordinates = len(evaluator), evaluator.coordinates
        self._dtype = np.dtype(np.float32 if layout.is_single_precision else float)
        to_device = layout.backend.to_device
        self._embeddings = list(map(to_device, evaluator.embeddings))
        self._transposed_operands = [
            to_device(operand.T) for operand in self._kernel.make_right_operands(evaluator.embeddings)
        ]
        self._additive_features = to_device(evaluator.additive_features)

    def _compute_implicit_block(
        self, row_indices: IndexArray | slice, column_indices: IndexArray | slice
    ) -> DeviceArray:
        operands = [self._backend.take_rows(operand, column_indices).T for operand in self._transposed_operands]
        return self._kernel.compute_block(self._embeddings, row_indices, operands, backend=self._backend)

    def compute_block(self, row_indices: IndexArray | slice, column_indices: IndexArray | slice) -> DeviceArray:
        """Return K[`row_indices`, `column_indices`], in double precision."""
        block, take_rows = self._compute_implicit_block(row_indices, column_indices), self._backend.take_rows
        if self._additive_features.shape[1]:
            block += (
                take_rows(self._additive_features, row_indices) @ take_rows(self._additive_features, column_indices).T
            )
        return block

    def compute_matrix(self, row_indices: IndexArray | slice) -> DeviceArray:
        """Return the symmetric submatrix of K for `row_indices`. Only its lower triangle is evaluated."""
        indices = np.arange(self._row_count)[row_indices]
        matrix = self._backend.allocate_matrix((len(indices), len(indices)))
        for block in self._backend.split_blocks(len(indices), len(indices)):
            columns = slice(0, block.stop)
            is_complete = len(indices) == self._row_count  # slices then avoid copies of the operands
            panel = self.compute_block(*((block, columns) if is_complete else (indices[block], indices[columns])))
            matrix[columns, block], matrix[block, columns] = panel.T, panel
        return matrix

    @cached_property
    def _sketch_blocks(self) -> list[IndexArray]:
        """Blocks of neighboring rows, in random order."""
        blocks = partition_into_blocks(self._coordinates, min(SKETCH_BLOCK_ROWS, self._row_count // 8 + 1))[1]
        return [blocks[index] for index in np.random.default_rng(0).permutation(len(blocks))]

    def make_sketch(self, row_count: int) -> tuple[StoredKernelMatrix, IndexArray] | None:
        """Return the stored kernel matrix of about `row_count` rows and their indices, or None if it saves little."""
        if not self._layout.is_stored:
            row_count = min(row_count, self._layout.max_sketch_rows)
        elif row_count >= MAX_SKETCH_FRACTION * self._row_count:
            return None
        block_count = max(len(self._sketch_blocks) * row_count // self._row_count, 1)
        row_indices = np.sort(np.concatenate(self._sketch_blocks[:block_count]))
        return StoredKernelMatrix(self._backend, self.compute_matrix(row_indices)), row_indices

    def multiply_vectors(self, vectors: Array) -> Array:
        """Return vK for each row v of `vectors`, accumulated in at least their precision. K is not stored."""
        backend, components = self._backend, self._kernel.components
        device_vectors = backend.to_device(vectors, float)
        products = (device_vectors @ self._additive_features) @ self._additive_features.T
        is_low_dimensional = self._coordinates.shape[1] <= MAX_FUSED_DIMENSION
        if backend.supports_triton and is_low_dimensional and all(component.is_radial for component in components):
            from tsvr_cli.kernels.fused_product import multiply_radial_kernel

            cast_vectors = backend.cast_array(device_vectors, np.promote_types(vectors.dtype, self._dtype))
            for component, embedding in zip(components, self._embeddings, strict=True):
                points = backend.cast_array(embedding[:, :-2], self._dtype)
                products += component.weight * multiply_radial_kernel(component.kind, points, cast_vectors)
            return backend.to_host(products)
        for block in backend.split_blocks(self._row_count, self._row_count):
            products[:, block] += device_vectors @ self._compute_implicit_block(block, slice(None)).T
        return backend.to_host(products)

    def compute_preconditioner(self) -> PICKernelMatrix:
        """Return the PIC approximation of K, with uniformly sampled landmarks.

        With K[landmarks, landmarks] = LLᵀ, the features of a block are Φ = K[block, landmarks] L⁻ᵀ.
        """
        backend, landmark_count = self._backend, self._layout.landmark_count
        landmark_indices = np.sort(np.random.default_rng(0).choice(self._row_count, landmark_count, replace=False))
        landmark_matrix = self.compute_matrix(landmark_indices)
        backend.view_diagonal(landmark_matrix)[...] *= 1 + LANDMARK_NUGGET
        inverse_factor = backend.factorize_cholesky(landmark_matrix[None, ...]).compute_inverse_factor()[0, ...]
        # The jitter keeps each residual positive definite despite rounding error.
        jitter = SINGLE_PRECISION_ERROR if self._layout.is_single_precision else DOUBLE_PRECISION_ERROR
        blocks, block_features, block_residuals = (
            partition_into_blocks(self._coordinates, self._layout.block_rows)[1],
            [],
            [],
        )
        for row_indices in blocks:
            features = self.compute_block(row_indices, landmark_indices) @ inverse_factor.T
            residual = self.compute_block(row_indices, row_indices)
            backend.view_diagonal(residual)[...] *= 1 + jitter
            residual -= features @ features.T
            augmented = backend.allocate_matrix((len(row_indices), landmark_count + 1), self._dtype)
            augmented[:, :-1], augmented[:, -1] = backend.cast_array(features, self._dtype), 1
            block_features.append(augmented)
            block_residuals.append(backend.cast_array(residual, self._dtype))
        return PICKernelMatrix(blocks, block_features, block_residuals, np.dtype(float), backend)
