"""The product of a radial kernel matrix with vectors, as one Triton kernel that stores no entry of the matrix.

Distances are sums of squared differences, which are accurate in single precision even between nearby rows.
"""

import torch
import triton
import triton.language as tl

# A narrow tile keeps the coordinates of its rows in registers. On an H100 it was 4 times faster than a square tile.
TILE_ROWS, TILE_COLUMNS, WARP_COUNT = 512, 4, 4
# The sums over this many columns are in the precision of the vectors, and the sum of those sums in double precision.
CHUNK_COLUMNS = 1024


def multiply_radial_kernel(kind: str, points: torch.Tensor, vectors: torch.Tensor) -> torch.Tensor:
    """Return `vectors` @ K in double precision, where K_ij = k(‖x_i - x_j‖) for the rows x of `points`.

    `kind` selects k, which is evaluated in the precision of `points`. `vectors` has shape (k, len(points)).
    """
    row_count, dimension = points.shape
    padding = 0, -row_count % CHUNK_COLUMNS  # the padded entries of `vectors` are 0, so no load requires a mask
    coordinates, vectors = (torch.nn.functional.pad(matrix, padding).contiguous() for matrix in (points.T, vectors))
    products, padded_count = torch.empty_like(vectors, dtype=torch.float64), vectors.shape[1]
    for pair, pair_products in zip(vectors.split(2), products.split(2), strict=True):
        _multiply_tiles[(padded_count // TILE_ROWS,)](
            coordinates,
            pair,
            pair_products,
            padded_count,
            dimension,
            kind,
            len(pair) == 2,
            TILE_ROWS,
            TILE_COLUMNS,
            CHUNK_COLUMNS,
            num_warps=WARP_COUNT,
            enable_fp_fusion=True,
        )
    return products[:, :row_count]


@triton.jit
def _multiply_tiles(  # type: ignore[no-untyped-def]
    coordinates: tl.tensor,
    vectors: tl.tensor,
    products: tl.tensor,
    size: tl.tensor,
    DIMENSION: tl.constexpr,
    KIND: tl.constexpr,
    HAS_SECOND_VECTOR: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    CHUNK: tl.constexpr,
):
    """Write `ROWS` entries of the `products` of the kernel `KIND` with one or two `vectors` of length `size`.

    `coordinates` has shape (`DIMENSION`, `size`). Each tile has `COLUMNS` columns, and each partial sum `CHUNK`. There
    are two vectors if `HAS_SECOND_VECTOR`.
    """
    row_indices = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    first_total, second_total = tl.zeros([ROWS], tl.float64), tl.zeros([ROWS], tl.float64)
    for chunk_start in range(0, size, CHUNK):
        first_sums = tl.zeros([ROWS, COLUMNS], vectors.dtype.element_ty)
        second_sums = tl.zeros([ROWS, COLUMNS], vectors.dtype.element_ty)
        for offset in range(0, CHUNK, COLUMNS):
            column_indices = chunk_start + offset + tl.arange(0, COLUMNS)
            squared_distances = tl.zeros([ROWS, COLUMNS], coordinates.dtype.element_ty)
            for axis in tl.static_range(DIMENSION):
                axis_values = coordinates + axis * size
                differences = (
                    tl.load(axis_values + row_indices)[:, None] - tl.load(axis_values + column_indices)[None, :]
                )
                squared_distances += differences * differences
            if KIND == "rbf":
                values = tl.exp(-squared_distances)
            elif KIND == "laplace":
                values = tl.exp(-tl.sqrt(squared_distances))
            else:
                tl.static_assert(KIND == "cauchy")
                values = 1 / (1 + squared_distances)
            first_sums += values * tl.load(vectors + column_indices)[None, :]
            if HAS_SECOND_VECTOR:
                second_sums += values * tl.load(vectors + size + column_indices)[None, :]
        first_total += tl.sum(first_sums, 1)
        if HAS_SECOND_VECTOR:
            second_total += tl.sum(second_sums, 1)
    tl.store(products + row_indices, first_total)
    if HAS_SECOND_VECTOR:
        tl.store(products + size + row_indices, second_total)
