"""The fit of a model, from preprocessing to its calibrated interval."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from time import perf_counter

import numpy as np

from tsvr_cli.backend.registry import open_backend
from tsvr_cli.data.dataset import Dataset
from tsvr_cli.metrics import Metric
from tsvr_cli.model.model import Model
from tsvr_cli.preprocessing.duplicates import mark_duplicates
from tsvr_cli.solvers.solve import UncertifiedError
from tsvr_cli.training.bounds import infer_bounds
from tsvr_cli.training.calibration import calibrate_interval, plan_calibration
from tsvr_cli.training.config import FitConfig
from tsvr_cli.training.device_plan import check_device_memory
from tsvr_cli.training.feature_cache import FeatureCache, FitCache
from tsvr_cli.training.final_model import FitResult, fit_selected
from tsvr_cli.training.memory import estimate_dataset_bytes
from tsvr_cli.training.planner import check_quadprog_time
from tsvr_cli.training.search import search_hyperparameters
from tsvr_cli.training.search_result import SearchResult, estimate_equivalent_ridge

MAX_RIDGE_INCREASES = 2
RIDGE_INCREASE_FACTOR = 32  # the duality gap that rounding error leaves decreases about in proportion


def fit_model(dataset: Dataset, config: FitConfig, fit_cache: FitCache) -> FitResult:
    """Preprocess `dataset`, search the hyperparameters, solve on all rows, and calibrate the interval.

    `config` specifies the fit, and `fit_cache` provides the preprocessed data and the features.
    """
    with open_backend(config.device).translate_errors():
        cache = fit_cache.get_feature_cache(dataset, config)
        config = config.reserve_memory(cache.training.source_bytes)
        # These two steps reject an infeasible fit before any expensive work.
        check_device_memory(cache.training.shape, config)
        calibration = plan_calibration(cache.training, config)
        search = search_hyperparameters(cache, config)
        search, (model, support_mask) = _fit_final(cache, config, search)
        if search.has_validation:
            model = _add_tuning_record(model, search, config.metric)
        if calibration:
            model = replace(model, interval=calibrate_interval(model, cache, config, search, calibration))
    return FitResult(model, support_mask)


def fit_targets(
    datasets: Sequence[Dataset],
    configs: Sequence[FitConfig],
    fit: Callable[[Dataset, FitConfig, FitCache], FitResult] = fit_model,
) -> list[FitResult]:
    """Call `fit` on each of `datasets`, the targets of one table, with the corresponding element of `configs`.

    Each result equals that of a separate call. Rows of weight 0 are dropped, and duplicate rows are marked.
    """
    results, fit_cache = [], FitCache()
    bytes_by_matrix = {id(dataset.features): estimate_dataset_bytes(dataset) for dataset in datasets}
    for dataset, config in zip(datasets, configs, strict=True):
        check_quadprog_time(len(dataset), config)
        config = config.reserve_memory(sum(bytes_by_matrix.values()) - bytes_by_matrix[id(dataset.features)])
        if dataset.weights is not None and not dataset.weights.all():
            dataset = dataset.take(np.flatnonzero(dataset.weights))
        results.append(
            fit(dataset if dataset.duplicate_ids is not None else mark_duplicates(dataset), config, fit_cache)
        )
        fit_cache.release_target()
    return results


def _fit_final(cache: FeatureCache, config: FitConfig, search: SearchResult) -> tuple[SearchResult, FitResult]:
    """Fit the candidate that `search` selected to `cache.training` with `config`.

    If the fit cannot be certified, replace the candidate by the best one with a larger ridge.
    """
    dataset, initial = cache.training.dataset, cache.training.initial_estimates
    start_time = perf_counter() - search.seconds
    for _ in range(MAX_RIDGE_INCREASES if search.has_validation and config.search == "auto" else 0):
        with suppress(UncertifiedError):
            return search, fit_selected(cache, config, search, infer_bounds(dataset, config, search))
        estimates = replace(initial, noise_std=search.noise or initial.noise_std)
        min_ridge = RIDGE_INCREASE_FACTOR * estimate_equivalent_ridge(config.algorithm, search.params, estimates)
        search = search_hyperparameters(cache, config, min_ridge)
        search = replace(search, seconds=perf_counter() - start_time)  # includes the failed solves
    return search, fit_selected(cache, config, search, infer_bounds(dataset, config, search))


def _add_tuning_record(model: Model, search: SearchResult, metric: Metric) -> Model:
    """Record `search` and its `metric` in `model`.

    The held-out errors reflect the bias correction and the bounds of `model`.
    """
    predictions = np.clip(search.held_out_predictions + model.record.bias_correction, *model.prediction_bounds)
    tuning = replace(search, errors=search.held_out_target - predictions).to_record(metric)
    return replace(model, record=replace(model.record, tuning=tuning))
