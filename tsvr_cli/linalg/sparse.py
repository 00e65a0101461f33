"""Helpers for matrices that are either dense or in CSR format. scipy is imported only for sparse matrices."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from tsvr_cli.arrays import Array, IndexArray, Matrix


def is_sparse(matrix: Matrix) -> bool:
    return hasattr(matrix, "nnz")


def to_sparse(*args: Any, **kwargs: Any) -> Matrix:
    """Return `scipy.sparse.csr_array(*args, **kwargs)`."""
    from scipy.sparse import csr_array

    return csr_array(*args, **kwargs)


def to_dense(matrix: Matrix) -> Array:
    return matrix.toarray() if is_sparse(matrix) else matrix


def concatenate_matrices(matrices: list[Matrix], axis: int) -> Matrix:
    """Concatenate `matrices` along `axis`. The result is in CSR format if any of them is sparse."""
    if not any(map(is_sparse, matrices)):
        return np.concatenate(matrices, axis)
    from scipy.sparse import hstack, vstack

    return (hstack if axis else vstack)([to_sparse(matrix) for matrix in matrices], format="csr")


def with_values(matrix: Matrix, values: Array) -> Matrix:
    """Return a CSR matrix with the sparsity pattern of `matrix` and the stored entries `values`."""
    return to_sparse((values, matrix.indices, matrix.indptr), shape=matrix.shape)


def get_entry_row_indices(matrix: Matrix) -> IndexArray:
    """Return the row index of each stored entry of the CSR `matrix`."""
    return np.repeat(np.arange(matrix.shape[0]), np.diff(matrix.indptr))


@dataclass(frozen=True)
class SparseDenseMatrix:
    """A matrix of sparse columns followed by a few dense columns.

    The right operand of `@` must hold both parts transposed. The product is dense.
    """

    sparse_columns: Matrix
    dense_columns: Array

    def __len__(self) -> int:
        return len(self.dense_columns)

    def __getitem__(self, row_indices: IndexArray | slice) -> Self:
        return type(self)(self.sparse_columns[row_indices], self.dense_columns[row_indices])

    def __matmul__(self, other: Self) -> Array:
        product = (self.sparse_columns @ other.sparse_columns).toarray()
        product += self.dense_columns @ other.dense_columns
        return product
