"""Products of a small number of row vectors with a large matrix."""

from tsvr_cli.arrays import Array


def multiply_vectors(vectors: Array, matrix: Array) -> Array:
    """Return `vectors @ matrix`.

    For two or three vectors, separate matrix-vector products are faster, because BLAS does not repack `matrix`.
    """
    if 1 < vectors.shape[-2] <= 3 and matrix.size > 2**14:
        return (vectors[..., None, :] @ matrix[..., None, :, :])[..., 0, :]
    return vectors @ matrix
