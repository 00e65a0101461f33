"""Kernels as weighted sums of components, and their blockwise evaluation.

Only the learned kernel has more than one component. Its last component is additive and has an explicit feature map B,
so K = T + BBᵀ, where T is the sum of the other, implicit components. An implicit component is evaluated with one
matrix product: `embed_rows` gives the left operand, and `make_right_operand` the right one.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from numpy.typing import DTypeLike

from tsvr_cli.arrays import Array, DeviceArray, IndexArray, Matrix
from tsvr_cli.backend.base import CPU_BACKEND, Backend, get_backend
from tsvr_cli.backend.threads import split_rows
from tsvr_cli.errors import TsvrError
from tsvr_cli.kernels.learned.basis import AdditiveFeatureMap, RankWarp
from tsvr_cli.linalg.sparse import SparseDenseMatrix, is_sparse

type ComponentKind = Literal["rbf", "laplace", "cauchy", "poly", "additive"]
# Maps row indices to those rows of fixed kernel matrix columns.
type BlockFunction = Callable[[IndexArray | slice], Array]


@dataclass(frozen=True)
class KernelComponent:
    """One term of a kernel: weight * k(xM, zM), where `kind` selects k and M is `metric`.

    `metric` is a single scale, a vector with one scale for each feature, or a matrix.
    """

    kind: ComponentKind
    metric: Array
    weight: float = 1.0
    degree: int = 1
    coef0: float = 0.0

    @property
    def is_radial(self) -> bool:
        """Whether the component depends only on the distance between xM and zM."""
        return self.kind in ("rbf", "laplace", "cauchy")

    @property
    def squared_norm_factor(self) -> float:
        """The factor 1/2 by which `embed_rows` multiplies squared norms.

        It is slightly smaller for the Laplace kernel, so that the squared distance from a row to itself is clipped to
        exactly 0. The square root would amplify a positive rounding error.
        """
        return 0.5 - 1e-14 if self.kind == "laplace" else 0.5

    def embed_rows(self, features: Matrix) -> Matrix:
        """Return [xM, -‖xM‖²/2, 1] for each row x of `features`, or only xM for the polynomial kernel."""
        if is_sparse_input := is_sparse(features):
            projected = features * self.metric.item()
        else:
            projected = features @ self.metric if self.metric.ndim == 2 else features * self.metric
        if self.kind == "poly":
            return projected
        squared_norms = (projected * projected).sum(axis=1) if is_sparse_input else np.vecdot(projected, projected)
        extra_columns = np.column_stack([squared_norms * -self.squared_norm_factor, np.ones(len(squared_norms))])
        return SparseDenseMatrix(projected, extra_columns) if is_sparse_input else np.hstack([projected, extra_columns])

    def make_right_operand(self, embedding: Matrix) -> Matrix:
        """Return the matrix R for which `embed_rows(x) @ R` gives the negated squared distances to `embedding`.

        If the component is not radial, the product gives inner products.
        """
        if not self.is_radial:
            return embedding.T
        if isinstance(embedding, SparseDenseMatrix):
            return SparseDenseMatrix(2 * embedding.sparse_columns.T.tocsr(), 2 * embedding.dense_columns[:, ::-1].T)
        return 2 * np.vstack([embedding[:, :-2].T, embedding[:, -1], embedding[:, -2]])

    def evaluate_in_place(self, products: DeviceArray, backend: Backend = CPU_BACKEND) -> DeviceArray:
        """Return the kernel values for the `products` of two operands on `backend`. `products` may be overwritten."""
        apply = backend.apply_elementwise
        if self.kind == "poly":
            products += self.coef0
            products **= self.degree
        elif self.kind == "cauchy":
            products -= 1
            return apply("divide", -self.weight, products, out=products)
        elif self.is_radial:
            # Clipping the exponent prevents subnormal numbers, which are very slow, in later products.
            max_exponent = 80 if products.dtype == backend.xp.float64 else 30
            min_product = -(max_exponent**2) if self.kind == "laplace" else -max_exponent
            products = apply("clip", products, min_product, 0, out=products)
            for function_name in ("negative", "sqrt", "negative", "exp") if self.kind == "laplace" else ("exp",):
                products = apply(function_name, products, out=products)
        if self.weight != 1:
            products *= self.weight
        return products


@dataclass(frozen=True)
class Kernel:
    """A sum of kernel components.

    The methods that create or take embeddings require a kernel without an additive component: see `without_additive`.
    """

    components: tuple[KernelComponent, ...]
    origin: Array  # subtracted from dense rows, to avoid catastrophic cancellation with large unscaled features
    warp: RankWarp | None = None
    # The feature map of the additive component, which is the last of `components`.
    additive_map: AdditiveFeatureMap | None = None

    def without_additive(self) -> Kernel:
        """Return the kernel T, which consists of the implicit components only."""
        return replace(self, components=self.components[:-1], additive_map=None) if self.additive_map else self

    def compute_additive_features(self, features: Array) -> Array:
        """Return B for `features`, where BBᵀ is the additive component. Without that component, B has no columns."""
        if not self.additive_map:
            return np.empty((features.shape[0], 0))
        return self.additive_map(features) * self.components[-1].weight ** 0.5

    def make_additive_predictor(self, coefficients: Array) -> Callable[[Matrix], Array]:
        """Return a function that maps features to B @ `coefficients` without materializing B."""
        if not (additive_map := self.additive_map):
            return lambda features: np.zeros((features.shape[0], coefficients.shape[1]))
        linear_coefficients, splines = additive_map.combine_basis(coefficients * self.components[-1].weight ** 0.5)
        return lambda features: sum(
            (spline(features) for spline in splines),
            (np.clip(features, *additive_map.limits) - additive_map.center) @ linear_coefficients,
        )

    def embed_rows(self, features: Matrix) -> list[Matrix]:
        """Return the embedding of `features` for each component. Dense rows are first warped and centered."""
        centered = (
            features
            if is_sparse(features)
            else (self.warp.transform(features) if self.warp else features) - self.origin
        )
        return [component.embed_rows(centered) for component in self.components]

    def get_coordinates(self, embeddings: list[Array]) -> Array:
        """Return coordinates for the rows of `embeddings`, in which nearby rows are similar under the first component.

        Sparse rows have no useful neighborhoods, so they all get the coordinate 0.
        """
        if isinstance(embeddings[0], SparseDenseMatrix):
            return np.zeros((len(embeddings[0]), 1))
        return embeddings[0][:, :-2] if self.components[0].is_radial else embeddings[0]

    def make_right_operands(
        self, embeddings: list[Array], row_indices: IndexArray | slice = slice(None)
    ) -> list[Array]:
        """Return the right operand of each component for the rows `row_indices` of `embeddings`."""
        return [
            component.make_right_operand(embedding[row_indices])
            for component, embedding in zip(self.components, embeddings, strict=True)
        ]

    def compute_block(
        self,
        embeddings: list[DeviceArray],
        row_indices: IndexArray | slice,
        right_operands: list[DeviceArray],
        dtype: DTypeLike = float,
        backend: Backend = CPU_BACKEND,
    ) -> DeviceArray:
        """Return the kernel values between the rows `row_indices` of `embeddings` and the rows of `right_operands`.

        Distances are small differences of large terms, so the products use double precision regardless of `dtype`.
        The operands and the result are on `backend`.
        """
        total, *remaining_terms = (
            component.evaluate_in_place(
                backend.cast_array(backend.take_rows(embedding, row_indices) @ right_operand, dtype), backend
            )
            for component, embedding, right_operand in zip(self.components, embeddings, right_operands, strict=True)
        )
        for term in remaining_terms:
            total += term
        return total

    def compute_diagonal(self, embeddings: list[Array]) -> Array:
        """Return k(x, x) for each row x of `embeddings`."""
        return np.sum(
            [
                component.evaluate_in_place(
                    np.zeros(len(embedding)) if component.is_radial else np.vecdot(embedding, embedding)
                )
                for component, embedding in zip(self.components, embeddings, strict=True)
            ],
            axis=0,
        )

    def matmat(self, features: Matrix, landmarks: Matrix, coefficients: Array) -> Array:
        """Return K(`features`, `landmarks`) @ `coefficients`, computed on the host."""
        return self.make_product_function(landmarks, coefficients, CPU_BACKEND)(features)

    def make_product_function(
        self, landmarks: Matrix, coefficients: Array, backend: Backend
    ) -> Callable[[Matrix], Array]:
        """Return a function that maps features to K(features, `landmarks`) @ `coefficients`, in tiles on `backend`."""
        implicit_kernel, landmark_count, host = self.without_additive(), landmarks.shape[0], get_backend()
        landmark_blocks = split_rows(landmark_count, backend.kernel_tile_columns)
        host_operands = host.parallel_map(
            lambda block: implicit_kernel.make_right_operands(implicit_kernel.embed_rows(landmarks[block])),
            landmark_blocks,
        )
        operands_by_block = [list(map(backend.to_device, operands)) for operands in host_operands]
        coefficients_by_block = [backend.to_device(coefficients[block]) for block in landmark_blocks]
        additive_coefficients = host.sum_blocks(
            lambda block: self.compute_additive_features(landmarks[block]).T @ coefficients[block], landmark_blocks
        )
        predict_additive = self.make_additive_predictor(additive_coefficients)
        tile_elements = max(backend.kernel_tile_elements, 2**18 if is_sparse(landmarks) else 0)

        def multiply_rows(features: Matrix) -> Array:
            embeddings = list(map(backend.to_device, implicit_kernel.embed_rows(features)))
            product = backend.to_device(predict_additive(features))
            for operands, block_coefficients in zip(operands_by_block, coefficients_by_block, strict=True):
                for tile in backend.split_blocks(features.shape[0], block_coefficients.shape[0], tile_elements):
                    kernel_values = implicit_kernel.compute_block(embeddings, tile, operands, backend=backend)
                    product[tile, :] += kernel_values @ block_coefficients
            return backend.to_host(product)

        def multiply_kernel(features: Matrix) -> Array:
            row_count, row_size = features.shape[0], landmark_count + features.size // max(features.shape[0], 1)
            # Smaller blocks would not amortize the cost of embedding.
            max_elements = 16 * backend.kernel_tile_elements
            max_elements = max(
                max_elements, 4 * backend.kernel_tile_elements // backend.kernel_tile_columns * landmark_count
            )
            row_blocks = backend.split_blocks(row_count, row_size, max_elements)
            return np.vstack(backend.parallel_map(lambda block: multiply_rows(features[block]), row_blocks))

        return multiply_kernel


def make_standard_kernel(kind: ComponentKind, params: Mapping[str, float], features: Array) -> Kernel:
    """Return a kernel with one component of `kind`, which has the gamma, degree and coef0 in `params`.

    `features` determines the origin of the kernel.
    """
    scale = np.array([params["gamma"] if kind == "laplace" else np.sqrt(params["gamma"])])
    component = KernelComponent(kind, scale, degree=int(params.get("degree", 1)), coef0=params.get("coef0", 0.0))
    origin = np.zeros(features.shape[1]) if kind == "poly" or is_sparse(features) else features.mean(axis=0)
    return Kernel((component,), origin)


def make_rbf_kernel(gamma: float, features: Array) -> Kernel:
    return make_standard_kernel("rbf", {"gamma": gamma}, features)


class KernelEvaluator:
    """Evaluator of arbitrary blocks of the kernel matrix K = T + BBᵀ of the training rows.

    It precomputes the embeddings of the rows, the additive features B, and the diagonal of K.
    """

    def __init__(self, kernel: Kernel, features: Matrix, uses_single_precision: bool = False) -> None:
        self.kernel, self.features, self.dtype = (
            kernel,
            features,
            np.dtype(np.float32 if uses_single_precision else float),
        )
        self.implicit_kernel = kernel.without_additive()
        self.embeddings = self.implicit_kernel.embed_rows(features)
        self.additive_features = np.empty(
            (len(self), kernel.compute_additive_features(features[:1]).shape[1]), self.dtype
        )
        if self.additive_features.size:
            blocks = get_backend().split_blocks(*self.additive_features.shape)
            get_backend().run_blocks(
                lambda block: np.copyto(
                    self.additive_features[block], kernel.compute_additive_features(features[block])
                ),
                blocks,
            )
        with np.errstate(over="ignore"):
            implicit_diagonal = self.implicit_kernel.compute_diagonal(self.embeddings)
            self.diagonal = implicit_diagonal + np.vecdot(self.additive_features, self.additive_features)
        if not self.diagonal.max() < 1e30:
            component = kernel.components[0]
            raise TsvrError(
                f"the polynomial kernel overflows on the training features with gamma={component.metric.max() ** 2:g} "
                f"and degree={component.degree}; decrease gamma or degree"
            )

    def __len__(self) -> int:
        return self.features.shape[0]

    def describe_representation(self, description: str) -> str:
        """Return the `description` of a kernel representation, with a suffix if single precision is used."""
        return description + (", single precision" if self.dtype == np.float32 else "")

    @property
    def coordinates(self) -> Array:
        return self.implicit_kernel.get_coordinates(self.embeddings)

    def make_implicit_block_function(self, column_indices: IndexArray | slice) -> BlockFunction:
        """Return a function that maps row indices to the block of T with those rows and `column_indices`."""
        right_operands = self.implicit_kernel.make_right_operands(self.embeddings, column_indices)
        return lambda row_indices: self.implicit_kernel.compute_block(
            self.embeddings, row_indices, right_operands, self.dtype
        )

    def make_block_function(self, column_indices: IndexArray | slice) -> BlockFunction:
        """Return a function that maps row indices to the block of K with those rows and `column_indices`."""
        compute_implicit_block, additive_operand = (
            self.make_implicit_block_function(column_indices),
            self.additive_features[column_indices].T,
        )

        def compute_block(row_indices: IndexArray | slice) -> Array:
            values = compute_implicit_block(row_indices)
            if additive_operand.size:
                values += self.additive_features[row_indices] @ additive_operand
            return values

        return compute_block
