"""Blocked Cholesky factorization of a stack of matrices.

numpy has no triangular solve. scipy takes 115 ms to import, compared with 200 ms for a complete small `fit`, and is
slower on 4,000 columns: 0.39 s compared with 0.28 s on two cores. The blocked algorithm consists of matrix products,
which run in parallel.
"""

from functools import partial
from math import ceil

import numpy as np

from tsvr_cli.arrays import Array
from tsvr_cli.backend.products import multiply_vectors
from tsvr_cli.backend.threads import map_in_threads, split_evenly, split_rows

# Relative increments of the diagonal, tried in order if rounding has made a matrix indefinite. Callers compensate by
# iterative refinement.
JITTERS = (1e-15, 1e-13, 1e-11, 1e-9, 1e-7, 1e-6, 1e-5, 1e-4, 1e-3)


class Cholesky:
    """The factorization A = LLᵀ of each matrix in a stack of shape (k, n, n).

    `lower_factor` holds the blocks of L below the diagonal. The diagonal blocks are stored only as their inverses.
    """

    def __init__(self, matrices: Array) -> None:
        size = matrices.shape[-1]
        # Inverting a diagonal block costs block_size³, which larger matrices amortize over longer panels.
        block_size = 48 if size < 700 else 128
        self.blocks = [slice(start, min(start + block_size, size)) for start in range(0, size, block_size)]
        for jitter in JITTERS:
            try:
                self._factorize(matrices, jitter)
            except np.linalg.LinAlgError:
                continue
            return
        raise np.linalg.LinAlgError("the matrix is not positive definite")

    def _factorize(self, matrices: Array, jitter: float) -> None:
        """Run the left-looking blocked algorithm on `matrices`, with their diagonals multiplied by 1 + `jitter`."""
        self.lower_factor = factor = matrices.copy()
        matrix_count, size, _ = factor.shape
        factor.reshape(matrix_count, -1)[:, :: size + 1] *= 1 + jitter
        self.diagonal_inverses: list[Array] = []
        for block in self.blocks:
            if block.start:
                self._apply_schur_update(block, block)
            self.diagonal_inverses.append(np.linalg.inv(np.linalg.cholesky(factor[:, block, block])))
            if block.stop < size:
                chunks = split_evenly(size - block.stop, ceil((size - block.stop) * block.stop / 2**19))
                row_blocks = [slice(block.stop + chunk.start, block.stop + chunk.stop) for chunk in chunks]
                map_in_threads(partial(self._compute_panel, block), row_blocks)

    def _apply_schur_update(self, column_block: slice, row_block: slice) -> None:
        """Subtract the contribution of the columns of L before `column_block`, in the rows of `row_block`."""
        self.lower_factor[:, row_block, column_block] -= (
            self.lower_factor[:, row_block, : column_block.start]
            @ self.lower_factor[:, column_block, : column_block.start].mT
        )

    def _compute_panel(self, column_block: slice, row_block: slice) -> None:
        """Compute L[`row_block`, `column_block`], below the most recently factorized diagonal block."""
        self._apply_schur_update(column_block, row_block)
        self.lower_factor[:, row_block, column_block] = (
            self.lower_factor[:, row_block, column_block] @ self.diagonal_inverses[-1].mT
        )

    def solve(self, rhs: Array) -> Array:
        """Solve Ax = b for each row b of `rhs`: one row for each matrix, or any number of rows for a single matrix."""
        x = rhs.reshape(len(self.lower_factor), -1, rhs.shape[-1])
        if len(self.blocks) == 1:
            return (x @ self.diagonal_inverses[0].mT @ self.diagonal_inverses[0]).reshape(rhs.shape)
        x = self.solve_lower(x)
        for block, inverse in reversed(list(zip(self.blocks, self.diagonal_inverses, strict=True))):
            x[..., block] = x[..., block] @ inverse
            x[..., : block.start] -= multiply_vectors(x[..., block], self.lower_factor[:, block, : block.start])
        return x.reshape(rhs.shape)

    def solve_lower(self, rhs: Array) -> Array:
        """Solve Lx = b in float64 for each row b of `rhs`, which has shape (k, rhs_count, n)."""
        x = rhs.astype(np.float64)
        for block, inverse in zip(self.blocks, self.diagonal_inverses, strict=True):
            preceding = slice(block.start)
            x[..., block] = (
                x[..., block] - multiply_vectors(x[..., preceding], self.lower_factor[:, block, preceding].mT)
            ) @ inverse.mT
        return x

    def compute_inverse_factor(self) -> Array:
        """Return L⁻¹, of shape (k, n, n)."""
        inverse_factor = np.zeros(self.lower_factor.shape, self.lower_factor.dtype)
        self._invert_blocks(inverse_factor, range(len(self.blocks)))
        return inverse_factor

    def _invert_blocks(self, inverse_factor: Array, block_indices: range) -> slice:
        """Fill the square of `inverse_factor` that `block_indices` span, and return its index range.

        The recursion uses [[A, 0], [B, C]]⁻¹ = [[A⁻¹, 0], [-C⁻¹BA⁻¹, C⁻¹]].
        """
        if len(block_indices) == 1:
            block = self.blocks[block_indices[0]]
            inverse_factor[:, block, block] = self.diagonal_inverses[block_indices[0]]
            return block
        top, bottom = (
            self._invert_blocks(inverse_factor, block_indices[: len(block_indices) // 2]),
            self._invert_blocks(inverse_factor, block_indices[len(block_indices) // 2 :]),
        )

        def fill_off_diagonal(chunk: slice) -> None:
            row_block, nonzero_columns = (
                slice(bottom.start + start, bottom.start + chunk.stop) for start in (chunk.start, 0)
            )
            inverse_factor[:, row_block, top] = (
                -(inverse_factor[:, row_block, nonzero_columns] @ self.lower_factor[:, nonzero_columns, top])
                @ inverse_factor[:, top, top]
            )

        map_in_threads(fill_off_diagonal, split_rows(bottom.stop - bottom.start, 192))
        return slice(top.start, bottom.stop)

    def compute_inverse(self) -> Array:
        """Return A⁻¹, of shape (k, n, n)."""
        inverse_factor = self.compute_inverse_factor()
        return inverse_factor.mT @ inverse_factor
