"""The gradient of the marginal likelihood of the learned kernel on a batch of rows.

The kernel has a Matérn-1/2 ("laplace"), a rational quadratic ("cauchy", abbreviated rq) and an additive component.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tsvr_cli.arrays import Array, DeviceArray, IndexArray
from tsvr_cli.backend.base import CPU_BACKEND, Backend
from tsvr_cli.kernels.kernel import KernelComponent
from tsvr_cli.kernels.learned.basis import BASIS_KINDS, AdditiveBasis, fit_rank_warp
from tsvr_cli.preprocessing.encoder import FeatureGroup

MAX_PRINCIPAL_AXES = 48  # the dimension of the input to the rational quadratic component
MAX_WARPED_FEATURES = 64  # data with more numeric features is usually spectra, whose features must remain comparable
INITIAL_BLEND = 0.3
# The smallest noise variance, relative to the kernel diagonal, that dominates the rounding error of single precision.
MIN_SINGLE_PRECISION_NOISE = 1e-4
DISTANCE_EPSILON = 1e-4  # below this distance, the direction between two points is dominated by rounding error

type Hyperparameters = dict[str, Array]  # all entries except "mixing" and "blend" are logarithms


@dataclass(frozen=True)
class InitialEstimates:
    """Initial values for the optimizer, derived from the additive fit."""

    group_scales: Array  # the inverse length scale of each feature group
    matern12_log_scales: Array  # added to log(group_scales) in the Matérn-1/2 component
    unexplained_fraction: float  # the fraction of the target variance that the additive fit does not explain


class MarginalLikelihood:
    """The Gaussian process marginal likelihood of `target` as a function of the kernel hyperparameters.

    `additive_features` contains the basis functions, scaled by their prior standard deviations from the additive fit.
    `relative_variances` contains the noise variance of each row, relative to the "noise" hyperparameter.
    The square matrices of a batch are computed on `backend`.
    """

    def __init__(
        self,
        features: Array,
        groups: Sequence[FeatureGroup],
        basis: AdditiveBasis,
        additive_features: Array,
        target: Array,
        relative_variances: Array,
        initial_estimates: InitialEstimates,
        backend: Backend = CPU_BACKEND,
    ) -> None:
        self.backend = backend
        numeric_count = sum(group.feature_count for group in groups if not group.is_indicator)
        self.warp = fit_rank_warp(features) if numeric_count <= MAX_WARPED_FEATURES else None
        self.origin = features.mean(axis=0)
        self.centered_features, self.group_indices = features - self.origin, basis.group_indices[: features.shape[1]]
        self.rank_offsets = self.warp.compute_rank_offsets(features) if self.warp else np.zeros((len(features), 1))
        self.basis, self.additive_features, self.target = basis, backend.to_device(additive_features), target
        self.relative_variances, self.initial_estimates = relative_variances, initial_estimates
        self.additive_mean_squares = np.einsum("ij,ij->j", additive_features, additive_features) / len(
            additive_features
        )
        feature_scales = initial_estimates.group_scales[self.group_indices]
        sample = (self.centered_features[:1000] + INITIAL_BLEND * self.rank_offsets[:1000]) * feature_scales
        _, singular_values, right_vectors = np.linalg.svd(sample, full_matrices=False)
        self.principal_axes = right_vectors[:MAX_PRINCIPAL_AXES].T
        # The participation ratio of the singular values, which is below the feature count if features are correlated.
        self.effective_dimension = float(singular_values.sum() ** 2 / (singular_values @ singular_values or 1))

    def make_initial_hyperparameters(self) -> Hyperparameters:
        """Return the initial hyperparameters.

        The weights of the two interaction components exceed the unexplained variance, because the additive fit may
        have absorbed part of the interactions.
        """
        feature_count, axis_count = self.principal_axes.shape
        unexplained_fraction = self.initial_estimates.unexplained_fraction
        interaction_weight = unexplained_fraction / 2 + 0.3
        return {
            "noise": np.asarray(np.log(unexplained_fraction / 2)),
            "weights": np.log([interaction_weight, interaction_weight, 0.5]),  # Matérn-1/2, rq, additive
            "kind_weights": np.zeros(len(BASIS_KINDS)),
            "block_weights": np.zeros(self.basis.block_indices.max() + 1),
            "component_scales": np.array([-0.3, -0.65]),  # Matérn-1/2, rq
            "shared_scales": np.zeros(len(self.initial_estimates.group_scales)),
            "matern12_scales": self.initial_estimates.matern12_log_scales,
            "rq_scales": np.zeros(axis_count),
            "mixing": np.eye(axis_count),
            "blend": np.full(feature_count, INITIAL_BLEND),
        }

    def _compute_shared_scales(self, hyperparameters: Hyperparameters) -> Array:
        """Return the scale of each feature that the two interaction components share under `hyperparameters`."""
        return (self.initial_estimates.group_scales * np.exp(hyperparameters["shared_scales"]))[self.group_indices]

    def _compute_rq_projection(self, hyperparameters: Hyperparameters) -> Array:
        """Return the rational quadratic component's metric before its multiplication by `hyperparameters["mixing"]`."""
        axis_scales = np.exp(hyperparameters["component_scales"][1] + hyperparameters["rq_scales"])
        return self._compute_shared_scales(hyperparameters)[:, None] * self.principal_axes * axis_scales

    def compute_matern12_metric(self, hyperparameters: Hyperparameters) -> Array:
        """Return the scale of each feature in the Matérn-1/2 component under `hyperparameters`."""
        log_scales = hyperparameters["component_scales"][0] + hyperparameters["matern12_scales"][self.group_indices]
        return self._compute_shared_scales(hyperparameters) * np.exp(log_scales)

    def make_components(self, hyperparameters: Hyperparameters) -> tuple[KernelComponent, KernelComponent]:
        """Return the Matérn-1/2 component and the rational quadratic component that `hyperparameters` define."""
        matern12_weight, rq_weight = np.exp(hyperparameters["weights"][:2]).tolist()
        return (
            KernelComponent("laplace", self.compute_matern12_metric(hyperparameters), matern12_weight),
            KernelComponent(
                "cauchy", self._compute_rq_projection(hyperparameters) @ hyperparameters["mixing"], rq_weight
            ),
        )

    def compute_additive_scales(self, hyperparameters: Hyperparameters) -> Array:
        """Return the multiplier of each column of `additive_features` under `hyperparameters`."""
        log_variances = (
            hyperparameters["weights"][2]
            + hyperparameters["kind_weights"][self.basis.kinds]
            + hyperparameters["block_weights"][self.basis.block_indices]
        )
        return np.exp(log_variances / 2)

    def warp_features(self, hyperparameters: Hyperparameters, row_indices: IndexArray) -> Array:
        return self.centered_features[row_indices] + hyperparameters["blend"] * self.rank_offsets[row_indices]

    def compute_gradient(self, hyperparameters: Hyperparameters, row_indices: IndexArray) -> Hyperparameters:
        """Return the gradient of L, twice the log likelihood of `row_indices` with the kernel amplitude profiled out.

        With C = K + 1 + noise,  L = -n log(yᵀC⁻¹y) - log det C.  Its gradient with respect to C is

            W = n a aᵀ / (aᵀy) - C⁻¹,    a = C⁻¹y,

        so its derivative with respect to a hyperparameter θ is Σ W ∘ ∂C/∂θ (Rasmussen and Williams, "Gaussian
        Processes for Machine Learning", 2006, section 5.4.1). For the log variance of an additive feature b, that is
        bᵀWb. For a component k(d²) of projected rows p, the chain rule uses
        ∂L/∂p_i = 4 Σ_j W_ij k'(d²_ij) (p_i - p_j).

        The result is evaluated at `hyperparameters`. It has one additional entry, "loo_variance": the mean
        leave-one-out predictive variance.
        """
        matern12, rational_quadratic = self.make_components(hyperparameters)
        noise_variances = np.exp(hyperparameters["noise"]) * self.relative_variances[row_indices]
        additive_scales = self.compute_additive_scales(hyperparameters)
        mean_diagonal = (
            1 + matern12.weight + rational_quadratic.weight + self.additive_mean_squares @ additive_scales**2
        )
        backend, xp = self.backend, self.backend.xp
        can_use_float32 = backend.is_host and noise_variances.min() > MIN_SINGLE_PRECISION_NOISE * mean_diagonal
        dtype: type[np.floating] = np.float32 if can_use_float32 else np.float64
        features, target = self.warp_features(hyperparameters, row_indices), self.target[row_indices].astype(dtype)
        features = (features - features.mean(axis=0)).astype(dtype)
        matern12_metric, rq_projection, mixing = (
            array.astype(dtype)
            for array in (matern12.metric, self._compute_rq_projection(hyperparameters), hyperparameters["mixing"])
        )
        matern12_points, projected = features * matern12_metric, features @ rq_projection
        rq_points, distances = projected @ mixing, xp.sqrt(_compute_squared_distances(matern12_points, backend))
        matern12_matrix = _evaluate_matern12(distances, matern12.weight, backend)
        rq_correlation = 1 / (1 + _compute_squared_distances(rq_points, backend))
        rq_matrix = rational_quadratic.weight * rq_correlation
        additive_features = backend.cast_array(backend.take_rows(self.additive_features, row_indices), dtype)
        additive_features *= backend.to_device(additive_scales, dtype)
        covariance = additive_features @ additive_features.T
        for term in (matern12_matrix, rq_matrix, 1):  # the constant 1 models the bias
            covariance += term
        backend.view_diagonal(covariance)[...] += backend.to_device(noise_variances + 1e-6)
        precision = backend.factorize_cholesky(covariance[None, ...]).compute_inverse()[0, ...]
        dual_coefficients = precision @ (target := backend.to_device(target))
        amplitude_factor = len(row_indices) / (dual_coefficients @ target + 1e-30)
        covariance_gradient = dual_coefficients[:, None] * (dual_coefficients * amplitude_factor)
        covariance_gradient -= precision

        additive_gradient = backend.to_host(
            backend.sum_column_products(additive_features, covariance_gradient @ additive_features)
        )
        matern12_matrix *= covariance_gradient
        rq_matrix *= covariance_gradient
        weight_gradient = np.array(
            [float(xp.sum(matern12_matrix)), float(xp.sum(rq_matrix)), additive_gradient.sum()], dtype
        )
        # The derivative k'(d²) is -k/2d for the Matérn-1/2 component, and -k/(1 + d²) for the rational quadratic.
        matern12_matrix *= distances / (xp.square(distances) + DISTANCE_EPSILON**2)
        rq_matrix *= rq_correlation
        matern12_point_gradient = 2 * _sum_weighted_differences(matern12_matrix, matern12_points, backend)
        rq_point_gradient = 4 * _sum_weighted_differences(rq_matrix, rq_points, backend)
        projected_gradient = rq_point_gradient @ mixing.T
        feature_gradient = matern12_point_gradient * matern12_metric + projected_gradient @ rq_projection.T
        matern12_scale_gradient = np.bincount(
            self.group_indices, (matern12_point_gradient * matern12_points).sum(axis=0)
        )
        rq_scale_gradient = (projected_gradient * projected).sum(axis=0, dtype=float)
        return {
            "loo_variance": np.mean(1 / backend.to_host(xp.linalg.diagonal(precision))),
            "noise": backend.to_host(xp.linalg.diagonal(covariance_gradient)) @ noise_variances,
            "weights": weight_gradient,
            "kind_weights": np.bincount(self.basis.kinds, additive_gradient, len(BASIS_KINDS)).astype(float),
            "block_weights": np.bincount(self.basis.block_indices, additive_gradient).astype(float),
            "component_scales": np.array([matern12_scale_gradient.sum(), rq_scale_gradient.sum()]),
            "shared_scales": np.bincount(self.group_indices, (feature_gradient * features).sum(axis=0)).astype(float),
            "matern12_scales": matern12_scale_gradient.astype(float),
            "rq_scales": rq_scale_gradient,
            "mixing": projected.T @ rq_point_gradient,
            "blend": (feature_gradient * self.rank_offsets[row_indices]).sum(axis=0),
        }


def _compute_squared_distances(points: Array, backend: Backend) -> DeviceArray:
    """Return the pairwise squared distances between `points`, on `backend` and in the dtype of `points`.

    The sums use double precision, because the scale of an identifier feature gives points norms in the hundreds.
    """
    points_float64 = points.astype(float)
    squared_norms, ones = np.vecdot(points_float64, points_float64)[:, None], np.ones((len(points), 1))
    left_operand = np.hstack([-2 * points_float64, squared_norms, ones])
    right_operand = np.hstack([points_float64, ones, squared_norms]).T
    squared_distances = backend.cast_array(
        backend.to_device(left_operand) @ backend.to_device(right_operand), points.dtype
    )
    backend.view_diagonal(squared_distances)[...] = 0
    return backend.apply_elementwise("abs", squared_distances, out=squared_distances)


def _evaluate_matern12(distances: DeviceArray, weight: float, backend: Backend) -> DeviceArray:
    """Return `weight` * exp(-`distances`) on `backend`. The exponent is clipped, because subnormals are very slow."""
    exponents = math.log(weight) - distances
    exponents = backend.apply_elementwise("clip", exponents, -25, 25, out=exponents)
    return backend.apply_elementwise("exp", exponents, out=exponents)


def _sum_weighted_differences(weights: DeviceArray, points: Array, backend: Backend) -> Array:
    """Return Σ_j w_ij (x_j - x_i) for each row x_i of `points`. `weights` holds w, on `backend`."""
    row_sums = backend.to_host(backend.xp.sum(weights, axis=1))
    return backend.to_host(weights @ backend.to_device(points)) - row_sums[:, None] * points
