"""The pilot search: ridge regression selects the kernel hyperparameters and the start of the main search."""

from dataclasses import replace
from functools import cache as memoize

import numpy as np

from tsvr_cli.algorithms import lstsvr
from tsvr_cli.arrays import Array, IndexArray
from tsvr_cli.backend.base import get_backend
from tsvr_cli.backend.registry import open_device_backend
from tsvr_cli.kernels.device_maps import DeviceLayout, make_device_map
from tsvr_cli.kernels.feature_maps import make_explicit_kernel_map
from tsvr_cli.kernels.kernel import KernelEvaluator
from tsvr_cli.kernels.nystrom import SINGLE_PRECISION_ERROR, LandmarkLimits
from tsvr_cli.linalg.operator import PrimalOperator
from tsvr_cli.parameters import Params
from tsvr_cli.selection.ridge_path import (
    RIDGE_TIE_TOLERANCE,
    RidgeScore,
    make_kernel_ridge_grid,
    score_ridge,
    select_ridge,
)
from tsvr_cli.selection.search_space import SearchSpace, Selection
from tsvr_cli.solvers.design import Design
from tsvr_cli.training.config import FitConfig
from tsvr_cli.training.feature_cache import FeatureCache
from tsvr_cli.training.kernel_plan import MAX_DENSE_KERNEL_ROWS, SEARCH_SKETCH_ROWS, KernelPlan
from tsvr_cli.training.memory import SQUARE_MATRIX_COUNT
from tsvr_cli.training.planner import plan_fit
from tsvr_cli.training.preprocess import TrainingSet
from tsvr_cli.training.search_result import PilotResult

LINEAR_SEARCH_ROWS, LINEAR_SEARCH_ROWS_PER_FEATURE = 30_000, 100  # a linear search samples the larger of the two
# Kernel hyperparameters are searched on a small sample, and then refined on a larger one with Nyström features.
COARSE_ROWS, FINE_ROWS, FINE_LANDMARKS = 500, 6000, 800
DEVICE_RIDGE_STRIDE = 2  # in powers of 2; the main search refines the ridge
KERNEL_TIE_TOLERANCE = 3e-3  # relative to the score


def run_pilot_search(
    cache: FeatureCache, config: FitConfig, kernel_space: SearchSpace, fixed_ridge: float | None
) -> PilotResult:
    """Search `kernel_space` and, unless `fixed_ridge` is given, the ridge, for the kernel and algorithm of `config`.

    Algorithms with the same kernel candidates share the result through `cache`.
    """
    key = tuple(kernel_space.dimensions), fixed_ridge, config.algorithm.is_robust, config.algorithm.weigh
    if key not in cache.pilot_results:
        selection, learned = kernel_space.select_best({kernel_space.start_point: 0.0}), cache.get_learned_kernel()
        if config.kernel.is_linear:
            ridge_score = _search_linear_ridge(cache, config)
        elif learned and not kernel_space.searched_names and config.kernel_form == "features":
            ridge_score = _score_learned_kernel(cache, config, selection.params, fixed_ridge or learned.ridge)
        else:
            selection, ridge_score = _search_kernel(cache, config, kernel_space, fixed_ridge)
        initial = cache.training.initial_estimates
        estimates = replace(
            initial, ridge=ridge_score.ridge, noise_std=max(ridge_score.noise, 1e-6 * initial.target_std)
        )
        cache.pilot_results[key] = PilotResult(selection, estimates, ridge_score.metric, ridge_score.ridge_path)
    return cache.pilot_results[key]


def sample_search_rows(training: TrainingSet, config: FitConfig) -> IndexArray:
    """Return the indices of the rows of `training` that the search uses.

    These are all rows, or a sample drawn with `config.seed` for a large linear fit.
    """
    linear_size = max(LINEAR_SEARCH_ROWS, LINEAR_SEARCH_ROWS_PER_FEATURE * training.encoder.feature_count)
    return training.sample_rows(linear_size if config.kernel.is_linear else len(training), config.seed)


def _search_linear_ridge(cache: FeatureCache, config: FitConfig) -> RidgeScore:
    row_indices = sample_search_rows(cache.training, config)
    design = cache.get_features(config, {}, 1.0).get_subset(row_indices)
    assert isinstance(design.operator, PrimalOperator)
    # The grid spans from above the Gram matrix's trace down to rounding error. Unscaled features need a wider one.
    trace = design.operator.gram_diagonal[:-1].sum() or 1.0
    ridges = 2.0 ** (round(np.log2(trace)) + np.arange(-32 if config.should_scale else -46, 6))
    return _select_ridge(cache.training, config, design, row_indices, ridges)


def _score_learned_kernel(cache: FeatureCache, config: FitConfig, params: Params, ridge: float) -> RidgeScore:
    """Estimate the noise at `ridge`, which kernel learning or the user has determined already.

    The features come from `cache`, for `config` and the kernel hyperparameters `params`.
    """
    design = cache.get_features(config, params, ridge).design
    design, row_indices = design.make_sketch(SEARCH_SKETCH_ROWS) or (design, np.arange(design.row_count))
    outline = cache.training.dataset.take_without_features(row_indices)
    grid_ridge = 2.0 ** round(np.log2(ridge))  # a value of the search's grid, so that the search reuses this factor
    ridge_score = score_ridge(
        design, outline, grid_ridge, config.requested_metric, config.seed, config.algorithm.is_robust
    )
    return replace(ridge_score, ridge=ridge)


def _search_kernel(
    cache: FeatureCache, config: FitConfig, space: SearchSpace, fixed_ridge: float | None
) -> tuple[Selection, RidgeScore]:
    training = cache.training
    ridges = np.array([fixed_ridge]) if fixed_ridge else make_kernel_ridge_grid(training.weights)
    row_indices = training.sample_rows(COARSE_ROWS, config.seed)
    limits = LandmarkLimits(config.landmark_count or COARSE_ROWS, tolerance=1e-9)
    coarse, ridge_score = _search_kernel_on_sample(cache, config, space, row_indices, limits, ridges)
    if len(row_indices) == len(training):
        return coarse, ridge_score
    row_indices = training.sample_rows(FINE_ROWS, config.seed)
    fine_space = space.with_start(coarse.point, use_unit_stride=True)
    if config.uses_gpu:
        fine, ridge_score = _search_kernel_on_device(cache, config, fine_space, row_indices, ridges, ridge_score.ridge)
    else:
        limits = _plan_fine_landmarks(training, config, len(row_indices), ridge_score.ridge)
        fine, ridge_score = _search_kernel_on_sample(cache, config, fine_space, row_indices, limits, ridges)
    return replace(fine, scores=coarse.scores | fine.scores), ridge_score


def _plan_fine_landmarks(training: TrainingSet, config: FitConfig, row_count: int, ridge: float) -> LandmarkLimits:
    """Return the landmark limits of the refinement stage on `row_count` rows of `training`.

    They respect the memory budget of `config`. The residual must be negligible relative to the coarse `ridge`.
    """
    tolerance = ridge / float(training.weights.mean()) / 500 if row_count > MAX_DENSE_KERNEL_ROWS else 0
    ridge_config = replace(
        config.reserve_memory(2 * training.shape.matrix_bytes),
        algorithm=lstsvr.ALGORITHM,
        landmark_count=config.landmark_count and min(config.landmark_count, FINE_LANDMARKS),
    )
    plan = plan_fit(training.shape.with_row_count(row_count), ridge_config, force_explicit=True)
    assert isinstance(plan, KernelPlan)
    return LandmarkLimits(
        min(plan.landmark_limits.max_landmarks, FINE_LANDMARKS),
        max(tolerance, 1e-9),
        plan.is_single_precision and tolerance > SINGLE_PRECISION_ERROR,
    )


def _search_kernel_on_sample(
    cache: FeatureCache,
    config: FitConfig,
    space: SearchSpace,
    row_indices: IndexArray,
    limits: LandmarkLimits,
    ridges: Array,
) -> tuple[Selection, RidgeScore]:
    """Search `space`, scoring each kernel by the best of `ridges` on the rows `row_indices` of `cache.training`.

    Each kernel is mapped to explicit features of `config.kernel_form`, within the landmark `limits`.
    """
    ridge_scores: dict[tuple[float, ...], RidgeScore] = {}
    training, features = cache.training, cache.training.features[row_indices]

    def score_kernel(params: Params) -> float:
        kernel = cache.make_kernel(params)
        assert kernel is not None
        operator = make_explicit_kernel_map(features, kernel, limits, config.kernel_form).operator
        design = Design(operator.with_weights(cache.weights[row_indices]), training.target[row_indices])
        ridge_score = _select_ridge(training, config, design, row_indices, ridges)
        is_small = len(row_indices) <= COARSE_ROWS
        ridge_scores[tuple(params.values())] = ridge_score if is_small else replace(ridge_score, ridge_path=None)
        return ridge_score.error

    candidate_bytes = 8 * limits.max_landmarks * (2 * len(row_indices) + SQUARE_MATRIX_COUNT * limits.max_landmarks)
    # An iteration of the pattern search has about three candidates.
    is_parallel = training.shape.data_bytes + 3 * candidate_bytes <= config.memory.available_bytes
    selection = space.search(
        lambda candidates: get_backend().parallel_map(score_kernel, candidates, is_parallel),
        tie_tolerance=KERNEL_TIE_TOLERANCE,
    )
    return selection, ridge_scores[tuple(selection.params.values())]


def _search_kernel_on_device(
    cache: FeatureCache,
    config: FitConfig,
    space: SearchSpace,
    row_indices: IndexArray,
    ridges: Array,
    initial_ridge: float,
) -> tuple[Selection, RidgeScore]:
    """Search `space` on the device, with the exact kernel of the rows `row_indices` of `cache.training`.

    Each of `ridges` costs a factorization, so each kernel descends from the previous kernel's best ridge, and the first
    from `initial_ridge`. `config` gives the metric and the seed.
    """
    ridge_scores: dict[tuple[float, ...], RidgeScore] = {}
    training, features = cache.training, cache.training.features[row_indices]
    outline = training.dataset.take_without_features(row_indices)
    layout = DeviceLayout(open_device_backend(), is_stored=True)
    best_index = int(np.abs(np.log(ridges / initial_ridge)).argmin())

    def score_kernel(params: Params) -> float:
        nonlocal best_index
        kernel = cache.make_kernel(params)
        assert kernel is not None
        operator = make_device_map(KernelEvaluator(kernel, features), layout).operator
        design = Design(operator.with_weights(cache.weights[row_indices]), training.target[row_indices])

        @memoize
        def score_index(index: int) -> RidgeScore:
            ridge, is_robust = float(ridges[index]), config.algorithm.is_robust
            return score_ridge(design, outline, ridge, config.requested_metric, config.seed, is_robust)

        for step in (-DEVICE_RIDGE_STRIDE, DEVICE_RIDGE_STRIDE):
            while 0 <= best_index + step < len(ridges):
                if score_index(best_index + step).error >= score_index(best_index).error * (1 - RIDGE_TIE_TOLERANCE):
                    break
                best_index += step
        ridge_scores[tuple(params.values())] = score_index(best_index)
        return score_index(best_index).error

    selection = space.search(lambda candidates: list(map(score_kernel, candidates)), tie_tolerance=KERNEL_TIE_TOLERANCE)
    return selection, ridge_scores[tuple(selection.params.values())]


def _select_ridge(
    training: TrainingSet, config: FitConfig, design: Design, row_indices: IndexArray, ridges: Array
) -> RidgeScore:
    outline = training.dataset.take_without_features(row_indices)
    return select_ridge(design, outline, ridges, config.requested_metric, config.seed, config.algorithm.is_robust)
