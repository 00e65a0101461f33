"""A large kernel matrix, stored exactly in tiles and solved by conjugate gradients with a PIC preconditioner."""

from collections.abc import Callable

import numpy as np

from tsvr_cli.arrays import Array, IndexArray
from tsvr_cli.backend.base import get_backend
from tsvr_cli.backend.products import multiply_vectors
from tsvr_cli.backend.threads import split_evenly, split_rows
from tsvr_cli.linalg.kernel_matrix import KernelMatrix
from tsvr_cli.linalg.pic_matrix import PICFactorization, PICKernelMatrix

TILE_SIZE = 512  # rows and columns; a tile stays in cache for its products in both triangles of the matrix
TILE_CHUNK_ROWS = 128  # the number of rows of a tile that are computed at once, in float64


def estimate_tiled_bytes(row_count: int, itemsize: int) -> int:
    """Return the approximate bytes of the tiles of a matrix with `row_count` rows and `itemsize` bytes per entry."""
    return itemsize * row_count * (row_count + TILE_SIZE) // 2


class TiledKernelMatrix(KernelMatrix):
    """The kernel matrix K = T + BBᵀ, stored as the lower triangle of T in tiles and the explicit features B."""

    def __init__(
        self,
        make_column_evaluator: Callable[[slice], Callable[[slice], Array]],
        explicit_features: Array,
        pic_matrix: PICKernelMatrix,
    ) -> None:
        """Compute the tiles of T, which are stored in the dtype of `explicit_features`.

        `make_column_evaluator(column_block)(row_block)` returns T[row_block, column_block]. `explicit_features` is B,
        which may have no columns. `pic_matrix` is an approximation of K, for preconditioning.
        """
        self.explicit_features, self.pic_matrix = explicit_features, pic_matrix
        self.row_count, self.max_entry, self.dtype = pic_matrix.row_count, pic_matrix.max_entry, pic_matrix.dtype
        self.storage_dtype, self.factorization_bytes = explicit_features.dtype, pic_matrix.factorization_bytes
        self.nbytes = (
            pic_matrix.nbytes
            + explicit_features.nbytes
            + estimate_tiled_bytes(self.row_count, explicit_features.itemsize)
        )
        blocks = split_rows(self.row_count, TILE_SIZE)
        self.tile_ranges = [
            (row_block, column_block) for j, column_block in enumerate(blocks) for row_block in blocks[j:]
        ]
        shapes = [
            (row_block.stop - row_block.start, column_block.stop - column_block.start)
            for row_block, column_block in self.tile_ranges
        ]
        end_offsets = np.cumsum(np.prod(shapes, axis=1))
        buffers = np.split(np.empty(end_offsets[-1], explicit_features.dtype), end_offsets[:-1])
        self.tiles = [buffer.reshape(shape) for buffer, shape in zip(buffers, shapes, strict=True)]
        self.tile_slices = split_evenly(len(self.tiles), len(self.tiles))
        evaluators = {column_block.start: make_column_evaluator(column_block) for column_block in blocks}

        def fill_tile(tile_slice: slice) -> None:
            (row_block, column_block), tile = self.tile_ranges[tile_slice.start], self.tiles[tile_slice.start]
            for chunk in split_rows(len(tile), TILE_CHUNK_ROWS):
                tile[chunk] = evaluators[column_block.start](
                    slice(row_block.start + chunk.start, row_block.start + chunk.stop)
                )

        get_backend().run_blocks(fill_tile, self.tile_slices)

    def matmat(self, vectors: Array) -> Array:
        vectors = vectors.astype(np.promote_types(vectors.dtype, self.explicit_features.dtype), copy=False)

        def multiply_tiles(tile_group: slice) -> Array:
            partial_products = np.zeros(vectors.shape)
            for (row_block, column_block), stored_tile in zip(
                self.tile_ranges[tile_group], self.tiles[tile_group], strict=True
            ):
                tile = stored_tile.astype(vectors.dtype, copy=False)
                partial_products[:, row_block] += multiply_vectors(vectors[:, column_block], tile.T)
                if row_block != column_block:
                    partial_products[:, column_block] += multiply_vectors(vectors[:, row_block], tile)
            return partial_products

        def get_features(block: slice) -> Array:
            return self.explicit_features[block].astype(vectors.dtype, copy=False)

        def add_low_rank_term(block: slice) -> None:
            products[:, block] += multiply_vectors(projections, get_features(block).T)

        backend = get_backend()
        products = backend.sum_blocks(multiply_tiles, split_evenly(len(self.tiles), 8), max_tasks=8)
        if self.explicit_features.size:
            blocks = backend.split_blocks(*self.explicit_features.shape)
            projections = backend.sum_blocks(
                lambda block: multiply_vectors(vectors[:, block], get_features(block)), blocks, max_tasks=4
            )
            backend.run_blocks(add_low_rank_term, blocks, max_tasks=4)
        return products

    def factorize_system(self, ridge: float, weights: Array, free_bias: bool, is_inexact: bool) -> PICFactorization:
        """Factorize the PIC approximation's bordered system for `ridge` and the row `weights`, as a preconditioner.

        With `free_bias`, the bias is not penalized. With `is_inexact`, the factorization may trade accuracy for speed.
        """
        return self.pic_matrix.factorize_system(ridge, weights, free_bias, is_inexact)

    def make_sketch(self, row_count: int) -> tuple[KernelMatrix, IndexArray]:
        return self.pic_matrix.make_sketch(row_count) or (self.pic_matrix, np.arange(self.row_count))
