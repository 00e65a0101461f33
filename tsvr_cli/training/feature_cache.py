"""The caches that let the search, the final solve and consecutive fits share their features."""

from dataclasses import dataclass, field, replace
from time import perf_counter

import numpy as np

from tsvr_cli.algorithms.base import Algorithm
from tsvr_cli.arrays import Array, IndexArray, Matrix
from tsvr_cli.backend.registry import open_backend
from tsvr_cli.data.dataset import Dataset
from tsvr_cli.errors import TsvrError
from tsvr_cli.kernels.device_maps import make_device_map
from tsvr_cli.kernels.feature_maps import (
    FeatureMap,
    make_column_map,
    make_linear_map,
    make_nystrom_map,
    make_row_space_map,
    make_sparse_map,
)
from tsvr_cli.kernels.kernel import Kernel, KernelEvaluator
from tsvr_cli.kernels.learned.optimizer import LearnedKernel
from tsvr_cli.kernels.matrix_maps import make_dense_map, make_pic_map, make_tiled_map
from tsvr_cli.kernels.nystrom import NystromFactor, iterate_pivoted_cholesky
from tsvr_cli.linalg.operator import DesignOperator
from tsvr_cli.parameters import Params
from tsvr_cli.preprocessing.duplicates import merge_duplicates
from tsvr_cli.solvers.design import Design
from tsvr_cli.training.config import FitConfig
from tsvr_cli.training.device_plan import DevicePlan
from tsvr_cli.training.kernel_plan import MAX_DENSE_KERNEL_ROWS, KernelPlan
from tsvr_cli.training.memory import estimate_dataset_bytes
from tsvr_cli.training.planner import LinearPlan, choose_tolerance, plan_fit
from tsvr_cli.training.preprocess import TrainingSet, preprocess
from tsvr_cli.training.search_result import PilotResult

MAX_CACHED_SUBSET_BYTES = 2**25  # small relative to the process itself
MIN_RELATIVE_LOSS_WEIGHT = 1e-6  # in effect 0, but the dual problem divides by it and remains well conditioned


@dataclass(frozen=True)
class MappedFeatures:
    """A feature map of the training rows, and the design that pairs it with the weights and the target."""

    feature_map: FeatureMap
    design: Design
    seconds: float  # the time to encode and map the features
    subset_operators: dict[bytes, DesignOperator] = field(default_factory=dict)

    def get_subset(self, row_indices: IndexArray) -> Design:
        """Return the design of `row_indices`. A small operator is cached with its factors, for later searches."""
        design, key = self.design, row_indices.tobytes()
        if len(row_indices) == design.row_count:
            return design
        operator = self.subset_operators.get(key) or design.take(row_indices).operator
        if operator.nbytes <= MAX_CACHED_SUBSET_BYTES:
            self.subset_operators[key] = operator
        return design.take_with_operator(operator, row_indices)

    def choose_tolerance(self, config: FitConfig) -> float:
        return choose_tolerance(self.design.operator, self.feature_map.is_exact, config)


class FeatureCache:
    """The kernel and the most recently mapped features of one training set.

    Only one set of features is stored, because it dominates the memory of a kernel fit. Targets with the same
    encoding pass the same `store`.
    """

    def __init__(
        self, training: TrainingSet, config: FitConfig, store: dict[object, MappedFeatures] | None = None
    ) -> None:
        self.training, self._config = training, config
        self.pilot_results: dict[object, PilotResult] = {}
        self._store = {} if store is None else store
        self._learned_kernel: LearnedKernel | None = None
        self._weight_factor = 1.0

    def get_learned_kernel(self) -> LearnedKernel | None:
        """Return the learned kernel, learning it on the first call, or None for any other kernel family."""
        if self._learned_kernel is None and self._config.kernel.learn_kernel:
            self._learned_kernel = self._learn_kernel(np.arange(len(self.training)))
        return self._learned_kernel

    def relearn_kernel(self, row_indices: IndexArray) -> tuple[FeatureCache, float]:
        """Return a cache whose kernel is learned from the targets of `row_indices` only, and the ratio of the ridges.

        The weights of the new cache are divided by that ratio, so that equal hyperparameters regularize equally.
        """
        original, cache = self.get_learned_kernel(), FeatureCache(self.training, self._config)
        assert original is not None
        cache._learned_kernel = relearned = self._learn_kernel(row_indices)
        ridge_ratio = relearned.ridge / original.ridge
        cache._weight_factor = 1 / ridge_ratio
        return cache, ridge_ratio

    def _learn_kernel(self, row_indices: IndexArray) -> LearnedKernel:
        training, learn, is_robust = self.training, self._config.kernel.learn_kernel, self._config.algorithm.is_robust
        assert learn is not None
        groups, backend = training.encoder.feature_groups, open_backend(self._config.device)
        return learn(training.features, training.target, training.weights, groups, is_robust, row_indices, backend)

    @property
    def outlier_weights(self) -> Array:
        """The factor by which the learned kernel downweights each row, or a single 1 that broadcasts."""
        learned = self.get_learned_kernel()
        return learned.outlier_weights if learned and not self._config.keep_outliers else np.ones(1)

    @property
    def weights(self) -> Array:
        """The weight of each row in a fit."""
        weights = self.training.weights
        return weights * self.outlier_weights * self._weight_factor if self._config.kernel.learn_kernel else weights

    def make_kernel(self, params: Params) -> Kernel | None:
        """Return the kernel with the hyperparameters `params`, or None for the linear kernel."""
        if learned := self.get_learned_kernel():
            return learned.make_kernel(params)
        make = self._config.kernel.make_kernel
        return make(params, self.training.features) if make else None

    def get_features(
        self, config: FitConfig, params: Params, ridge: float, force_explicit: bool = False
    ) -> MappedFeatures:
        """Return the features of `config` for the kernel hyperparameters in `params`, mapping them unless cached.

        `ridge` determines how accurate a kernel approximation must be. `force_explicit` requests a dense feature
        matrix, which every solver supports.
        """
        training, algorithm, kernel_params = self.training, config.algorithm, config.kernel.select_params(params)
        kernel = self.make_kernel(kernel_params)
        force_explicit |= config.use_quadprog and not algorithm.is_least_squares
        is_large_kernel = kernel is not None and len(training) > MAX_DENSE_KERNEL_ROWS
        key = (
            algorithm.weigh and (algorithm.weigh, training.dataset.schema.target_name),
            tuple(kernel_params.items()),
            force_explicit and (kernel is not None or training.encoder.is_sparse),
            (ridge, algorithm.is_least_squares, algorithm.is_robust) if is_large_kernel else None,
        )
        target_mean = training.target_scale.target_offset
        if key not in self._store:
            self.clear()
            start_time = perf_counter()
            feature_map = self._map_features(kernel, config, ridge / float(training.weights.mean()), force_explicit)
            weights, loss_factors = self._compute_term_weights(algorithm)
            operator = feature_map.operator.with_weights(weights).copy_without_cache()
            design = Design(operator, training.target, target_mean, loss_factors)
            self._store[key] = MappedFeatures(feature_map, design, training.seconds + perf_counter() - start_time)
        if (cached := self._store[key]).design.target is not training.target:
            self._store[key] = replace(cached, design=Design(cached.design.operator, training.target, target_mean))
        return self._store[key]

    @property
    def has_explicit_features(self) -> bool:
        """Whether the most recently mapped features are a dense matrix."""
        return any(mapped.design.operator.is_dense for mapped in self._store.values())

    def clear(self) -> None:
        """Free the features."""
        self._store.clear()

    def _compute_term_weights(self, algorithm: Algorithm) -> tuple[Array, Array | None]:
        """Return the row weights for `algorithm`, and the ratios of its loss weights to its squared-term weights.

        The ratios are None unless the two terms have separate weights.
        """
        if algorithm.weigh is None:
            return self.weights, None
        square_weights, loss_weights = algorithm.compute_term_weights(self.training.features, self.training.target)
        loss_weights = np.maximum(loss_weights, MIN_RELATIVE_LOSS_WEIGHT * loss_weights.mean())
        has_squares = {problem.squares for problem in algorithm.example_problems}
        if has_squares == {True, False}:
            raise TsvrError(
                f"{algorithm.name} defines weigh, so either both of its problems or neither must have squares=True"
            )
        if True in has_squares:
            return self.weights * square_weights, loss_weights / square_weights
        return self.weights * loss_weights, None

    def _map_features(self, kernel: Kernel | None, config: FitConfig, ridge: float, force_explicit: bool) -> FeatureMap:
        """Plan and build the feature map of `kernel` for `config`, in double precision if single is insufficient.

        `kernel` is None for a linear fit. `ridge` determines how accurate a kernel approximation must be, and
        `force_explicit` requests a dense feature matrix.
        """
        for force_double in (False, True):
            plan = plan_fit(self.training.shape, config, ridge, force_explicit, force_double)
            if isinstance(plan, LinearPlan):
                return _map_linear_features(self.training, plan)
            assert kernel is not None
            if isinstance(plan, DevicePlan):
                return make_device_map(KernelEvaluator(kernel, self.training.features), plan.make_layout())
            if feature_map := _map_kernel_features(self.training.features, kernel, plan):
                break
        assert feature_map is not None
        if config.uses_gpu:  # the solvers that require explicit features run only on the host
            return replace(feature_map, representation=f"{feature_map.representation}, on cpu")
        return feature_map


class FitCache:
    """The preprocessing and the features that consecutive fits share.

    Fits of one dataset object share everything, and their configurations may differ only in the algorithm and its
    hyperparameters. Fits of several targets of one table share the encoding and the features.
    """

    def __init__(self) -> None:
        self._kernel_name = ""
        self._training: TrainingSet | None = None
        self._store: dict[object, MappedFeatures] = {}
        self._feature_caches: dict[bool, FeatureCache] = {}

    def get_feature_cache(self, dataset: Dataset, config: FitConfig) -> FeatureCache:
        """Return the feature cache of `dataset` for `config`, after merging duplicate rows and preprocessing."""
        if config.kernel.name != self._kernel_name:
            self._training, self._kernel_name = None, config.kernel.name
        if self._training is None or self._training.source is not dataset:
            self._training = self._preprocess(dataset, config)
        # A learned kernel depends on the target, and on whether the algorithm is robust.
        is_robust_kernel = bool(config.kernel.learn_kernel and config.algorithm.is_robust)
        if other_cache := self._feature_caches.get(not is_robust_kernel):
            other_cache.clear()
        if is_robust_kernel not in self._feature_caches:
            store = None if config.kernel.learn_kernel else self._store
            self._feature_caches[is_robust_kernel] = FeatureCache(self._training, config, store)
        return self._feature_caches[is_robust_kernel]

    def release_target(self) -> None:
        """Free the learned kernels and pilot results, which the next target cannot share."""
        self._feature_caches.clear()

    def _preprocess(self, dataset: Dataset, config: FitConfig) -> TrainingSet:
        self.release_target()
        distinct, row_indices = merge_duplicates(dataset)
        if not (self._training and self._training.can_share_encoding(distinct)):
            self._training, self._store = None, {}
        config = config.reserve_memory(0 if distinct is dataset else estimate_dataset_bytes(dataset))
        return replace(preprocess(distinct, config, self._training), source=dataset, source_to_dataset=row_indices)


def _map_linear_features(training: TrainingSet, plan: LinearPlan) -> FeatureMap:
    features, weights, should_scale = training.features, training.weights, plan.config.should_scale
    if training.encoder.is_sparse:
        return make_sparse_map(features, weights @ features / weights.sum(), should_scale, plan.uses_row_space)
    means = None if should_scale else weights @ features / weights.sum()
    return (
        make_row_space_map(features, means) if plan.uses_row_space else make_linear_map(training.design_matrix, means)
    )


def _map_kernel_features(features: Matrix, kernel: Kernel, plan: KernelPlan) -> FeatureMap | None:
    """Return the feature map of `kernel` on `features` that `plan` selects.

    Return None if the map requires a plan in double precision.
    """
    evaluator = KernelEvaluator(kernel, features, plan.is_single_precision)
    if plan.config.kernel_form == "columns":
        return make_column_map(evaluator, plan.landmark_limits)
    # A non-smooth kernel has no accurate low-rank approximation.
    if plan.can_store_dense and plan.config.kernel.is_nonsmooth:
        return make_dense_map(evaluator, plan.max_cached_factors)
    factor = _select_landmarks(evaluator, plan)
    representation = plan.select_representation(factor)
    if plan.requires_double_precision(representation, factor.error.mean_residual):
        return None
    if representation == "nystrom":
        return make_nystrom_map(evaluator, factor)
    if representation == "dense":
        return make_dense_map(evaluator, plan.max_cached_factors)
    make_map = make_tiled_map if representation == "tiled" else make_pic_map
    block_rows = plan.choose_block_rows(len(factor.landmark_indices))
    return make_map(evaluator, factor, block_rows, plan.requires_double_precision_blocks, plan.max_cached_factors)


def _select_landmarks(evaluator: KernelEvaluator, plan: KernelPlan) -> NystromFactor:
    for factor in iterate_pivoted_cholesky(evaluator.make_block_function, evaluator.diagonal, plan.landmark_limits):
        if plan.should_stop(factor.error):
            break
    return factor
