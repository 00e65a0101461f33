"""The search for the hyperparameters that the user did not specify."""

from dataclasses import replace
from functools import partial
from time import perf_counter

import numpy as np

from tsvr_cli.kernels.nystrom import SINGLE_PRECISION_ERROR
from tsvr_cli.metrics import Metric
from tsvr_cli.parameters import Params, PilotEstimates
from tsvr_cli.selection.search_space import SearchSpace, Selection, make_dimensions
from tsvr_cli.selection.selector import CandidateScorer, select_best_candidate
from tsvr_cli.solvers.design import Design
from tsvr_cli.solvers.problem import group_by_formulation, stack_points
from tsvr_cli.training.config import FitConfig
from tsvr_cli.training.feature_cache import FeatureCache
from tsvr_cli.training.grid_search import run_grid_search
from tsvr_cli.training.kernel_plan import SCORING_SKETCH_ROWS, SEARCH_SKETCH_ROWS
from tsvr_cli.training.pilot_search import run_pilot_search, sample_search_rows
from tsvr_cli.training.planner import can_repeat_search
from tsvr_cli.training.retry import call_with_explicit_fallback
from tsvr_cli.training.scorers import SearchData, make_scorers, make_search_splits
from tsvr_cli.training.search_result import PilotResult, SearchResult, estimate_equivalent_ridge

SCORE_RESOLUTION = 1e-7  # in standard deviations of the target; smaller scores are rounding error, and tie


def search_hyperparameters(cache: FeatureCache, config: FitConfig, min_ridge: float = 0.0) -> SearchResult:
    """Return the hyperparameters with the lowest held-out error, or the user's if `config` specifies them all.

    `cache` provides the training data and the features. `min_ridge` restricts the default search to candidates with at
    least that equivalent ridge.
    """
    start_time, training, estimates = perf_counter(), cache.training, cache.training.initial_estimates
    space = _make_algorithm_space(config, estimates)
    kernel_space = SearchSpace(make_dimensions(config.kernel.parameters, config.user_values, estimates, use_grid=False))
    fixed_ridge = (
        None if space.searched_names else estimate_equivalent_ridge(config.algorithm, space.start_params, estimates)
    )
    cache.get_learned_kernel()  # before any thread requests it, so that it uses all cores and counts as search time
    if fixed_ridge and not kernel_space.searched_names:
        result = SearchResult(space.start_params | kernel_space.start_params, fixed_ridge)
    elif config.search == "grid":
        if config.uses_gpu:
            cache.clear()  # each fold plans its own matrix for the entire GPU
        result = run_grid_search(training, config, make_search_splits(training.dataset, config))
    else:
        pilot = run_pilot_search(cache, config, kernel_space, fixed_ridge)
        result = call_with_explicit_fallback(partial(_run_main_search, cache, config, pilot, min_ridge), cache, config)
    return replace(result, seconds=perf_counter() - start_time)


def _run_main_search(
    cache: FeatureCache, config: FitConfig, pilot: PilotResult, min_ridge: float, force_explicit: bool
) -> SearchResult:
    """Search the hyperparameters of `config.algorithm` on the kernel that `pilot` selected.

    `min_ridge` restricts the default search to candidates with at least that equivalent ridge. `force_explicit`
    requests a dense feature matrix from `cache`.
    """
    training, algorithm, kernel_params = cache.training, config.algorithm, pilot.kernel_selection.params
    row_indices = sample_search_rows(training, config)
    estimates = replace(pilot.estimates, ridge=max(pilot.estimates.ridge, min_ridge))
    design = cache.get_features(config, kernel_params, estimates.ridge, force_explicit).get_subset(row_indices)
    used_bytes = training.shape.data_bytes + (0 if config.kernel.is_linear else design.operator.nbytes)
    full_data = SearchData(
        design,
        row_indices,
        training.dataset.take_without_features(row_indices),
        config.reserve_memory(used_bytes),
        estimates,
        None if algorithm.weigh else pilot.ridge_path,
    )
    space = _make_algorithm_space(config, estimates, max(min_ridge, _compute_min_ridge(config, estimates, design)))
    selection, data, scorer = _select_candidate(
        space, config.metric if algorithm.quantile_parameter else pilot.metric, full_data
    )

    held_out, target_scale = scorer.held_out, training.target_scale
    predictions = target_scale.transform(held_out.target) - scorer.compute_errors([selection.params])[0]
    log_offset = float(training.estimate_log_offset(predictions, held_out.target, held_out.row_weights, config.metric))
    warm_start = None
    if data.last_fold_solutions and data is full_data and len(group_by_formulation(algorithm.example_problems)) == 1:
        (problems,) = data.make_problems([selection.params])
        warm_start = stack_points([data.last_fold_solutions[problem] for problem in problems])
    is_sampled = data.design.row_count < len(training)
    return SearchResult(
        params=selection.params | kernel_params,
        ridge=estimates.ridge,
        noise=estimates.noise_std,
        log_offset=log_offset,
        warm_start=warm_start,
        force_explicit=force_explicit,
        selections=[selection, pilot.kernel_selection],
        score_unit=target_scale.scale,
        held_out=held_out,
        errors=held_out.target - target_scale.inverse_transform(predictions, log_offset),
        scheme=scorer.scheme + (f" on {data.design.row_count:,} sampled rows" if is_sampled else ""),
        held_out_indices=scorer.held_out_indices,
    )


def _select_candidate(
    space: SearchSpace, metric: Metric, full_data: SearchData
) -> tuple[Selection, SearchData, CandidateScorer]:
    """Return the best candidate of `space` by `metric`, with the data and the scorer that give its reported error.

    For a large kernel, candidates are compared on a sketch of `full_data`, and only the selected one is scored on more
    rows.
    """
    data = full_data.make_sketch(SEARCH_SKETCH_ROWS)
    certified, inexact = make_scorers(data)
    resolution = SCORE_RESOLUTION * data.estimates.target_std
    can_repeat = can_repeat_search(data.design.operator)
    selection = select_best_candidate(space, metric, certified, inexact, can_repeat, resolution)
    if data is not full_data:
        uses_all_rows = full_data.uses_leave_one_out or full_data.design.operator.is_iterative
        scoring_data = full_data if uses_all_rows else full_data.make_sketch(SCORING_SKETCH_ROWS)
        scorer = make_scorers(scoring_data)[0]
        if np.isfinite(scorer.compute_errors([selection.params])).all():
            return selection, scoring_data, scorer
    return selection, data, certified


def _make_algorithm_space(config: FitConfig, estimates: PilotEstimates, min_ridge: float = 0.0) -> SearchSpace:
    """Return the search space of the algorithm of `config`, with default values derived from `estimates`.

    `min_ridge` never excludes the start point or values listed with -p.
    """
    algorithm = config.algorithm
    dimensions = make_dimensions(algorithm.parameters, config.user_values, estimates, use_grid=False)
    space = SearchSpace(dimensions, algorithm.satisfies_constraints)
    if not min_ridge or any(dimension.is_user_specified and dimension.is_searched for dimension in dimensions):
        return space
    min_ridge = min(min_ridge, estimate_equivalent_ridge(algorithm, space.start_params, estimates))

    def is_feasible(params: Params) -> bool:
        return (
            algorithm.satisfies_constraints(params)
            and estimate_equivalent_ridge(algorithm, params, estimates) >= min_ridge
        )

    return SearchSpace(dimensions, is_feasible)


def _compute_min_ridge(config: FitConfig, estimates: PilotEstimates, design: Design) -> float:
    """Return the smallest equivalent ridge that the search of `config` may select on `design`.

    The result is at most `estimates.ridge`.
    """
    if config.kernel.learn_kernel and config.kernel_form == "features":
        return estimates.ridge  # the kernel was learned from the held-out rows too, so they favor too small a ridge
    # A smaller ridge is below the rounding error of the largest terms, and no solution can be certified.
    if design.operator.gram_dtype == np.float32:
        entry_error = 0 if design.operator.is_dense else 10 * SINGLE_PRECISION_ERROR * float(design.weights.mean())
        return min(estimates.ridge, max(1e-8 * estimates.total_weight, entry_error))
    return min(estimates.ridge, 1e-7 * float(design.weights.max())) if estimates.uses_kernel else 0.0
