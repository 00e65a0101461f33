"""Calibration of a prediction interval: the folds, and the held-out predictions that conformal.py is fitted on."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from itertools import batched
from math import ceil

import numpy as np

from tsvr_cli.arrays import Array, IndexArray
from tsvr_cli.backend.base import get_backend
from tsvr_cli.data.dataset import Dataset
from tsvr_cli.errors import TsvrError
from tsvr_cli.model.interval import ConformalInterval
from tsvr_cli.model.model import Model
from tsvr_cli.selection.splits import DEFAULT_FOLD_COUNT, Split, count_max_folds, make_inner_splits
from tsvr_cli.solvers.solve import UncertifiedError
from tsvr_cli.training.config import FitConfig
from tsvr_cli.training.conformal import MAX_CALIBRATION_ROWS, fit_conformal_interval
from tsvr_cli.training.feature_cache import FeatureCache
from tsvr_cli.training.kernel_plan import MAX_DENSE_KERNEL_ROWS
from tsvr_cli.training.planner import count_concurrent_fits, plan_fit
from tsvr_cli.training.preprocess import TrainingSet
from tsvr_cli.training.refit import RefitPlan, fit_fixed
from tsvr_cli.training.retry import call_with_explicit_fallback
from tsvr_cli.training.scorers import make_shared_fold
from tsvr_cli.training.search_result import SearchResult

# The error of a linear model of this many rows is within 0.3% of that of a model of all rows.
LINEAR_SAMPLE_ROWS, LINEAR_SAMPLE_ROWS_PER_FEATURE = 200_000, 200
SUFFICIENT_KERNEL_ROWS = 1500  # held-out rows; they determine the coverage to about 0.008
MIN_GROUP_COUNT = 4
MAX_RELEARN_ROWS = 10_000  # the few hundred hyperparameters of a learned kernel cannot overfit more rows
MAX_PARALLEL_RELEARN_ROWS = 5000
LEARNED_FOLD_COUNT, FOLDS_PER_KERNEL = 6, 2  # each relearned kernel excludes two folds, so three cover all rows


@dataclass(frozen=True)
class CalibrationPlan:
    """The folds on which an interval is calibrated."""

    level: float
    row_indices: IndexArray  # into the training set; `splits` index these rows
    splits: list[Split]
    refit_plan: RefitPlan | None  # None if the folds share the features of the final model


def plan_calibration(training: TrainingSet, config: FitConfig) -> CalibrationPlan | None:
    """Return the plan that calibrates --interval on `training`, or None if `config` requests no interval.

    Raise TsvrError if the rows or the memory do not suffice.
    """
    if not (level := config.interval_level):
        return None
    kernel, sufficient_rows = config.kernel, _count_sufficient_rows(level, config)
    linear_size = max(
        LINEAR_SAMPLE_ROWS, LINEAR_SAMPLE_ROWS_PER_FEATURE * training.encoder.feature_count, 2 * sufficient_rows
    )
    row_indices = training.sample_rows(linear_size if kernel.is_linear else len(training), config.seed)
    splits = _make_calibration_splits(training.dataset.take_without_features(row_indices), level, config)
    if kernel.learn_kernel or (not kernel.is_linear and len(training) > MAX_DENSE_KERNEL_ROWS):
        return CalibrationPlan(level, row_indices, splits, None)
    refit_plan = RefitPlan.from_training_set(training, config, len(row_indices))
    plan_fit(refit_plan.shape, refit_plan.config)
    return CalibrationPlan(level, row_indices, splits, refit_plan)


def calibrate_interval(
    model: Model, cache: FeatureCache, config: FitConfig, search: SearchResult, plan: CalibrationPlan
) -> ConformalInterval:
    """Return the interval of `model`, calibrated on held-out predictions for the folds of `plan`.

    The folds are fitted with `config` and the hyperparameters of `search`. The features in `cache` are freed.
    """
    training = cache.training
    if plan.refit_plan:
        cache.clear()
        row_indices, predictions = _predict_by_refitting(model, training, search, plan, plan.refit_plan)
    else:
        row_indices, predictions = _predict_with_shared_features(cache, config, search, plan)
        predictions = predictions + model.record.bias_correction
        cache.clear()
    kernel = model.twin_functions.kernel if config.kernel.learn_kernel else None
    predictions = np.clip(predictions, *model.prediction_bounds)
    interval = fit_conformal_interval(
        training.dataset, training.features, row_indices, predictions, plan.level, kernel, config.seed
    )
    # An exponential never reaches its bound of 0, and narrow intervals are correct for its small predictions.
    return replace(interval, min_width=0.0) if model.has_only_implicit_bound else interval


def _count_required_rows(level: float) -> int:
    """Return the number of held-out rows below which the conformal quantile at `level` is undefined."""
    return max(ceil(level / (1 - level) - 1e-9), 3)


def _count_sufficient_rows(level: float, config: FitConfig) -> int:
    """Return the held-out row count after which no further fold is fitted, for coverage `level` and `config.kernel`."""
    return max(
        MAX_CALIBRATION_ROWS if config.kernel.is_linear else SUFFICIENT_KERNEL_ROWS, 20 * _count_required_rows(level)
    )


def _make_calibration_splits(outline: Dataset, level: float, config: FitConfig) -> list[Split]:
    required_rows, is_ordered = _count_required_rows(level), outline.order_keys is not None
    if outline.groups is not None and (group_count := len(np.unique(outline.groups))) < MIN_GROUP_COUNT:
        raise TsvrError(
            f"--interval requires at least {MIN_GROUP_COUNT} groups to estimate the variation between groups, but "
            f"there are {group_count}; add groups or omit --group"
        )
    fold_count = LEARNED_FOLD_COUNT if config.kernel.learn_kernel else DEFAULT_FOLD_COUNT
    splits = make_inner_splits(outline, fold_count, 1, config.seed) if count_max_folds(outline) > 1 else []
    cumulative_rows = np.cumsum([0, *(len(split.test_indices) for split in reversed(splits))])
    if cumulative_rows[-1] < required_rows:
        required_rows = ceil(required_rows * 1.2) + 1 if is_ordered else required_rows
        raise TsvrError(
            f"--interval {level:g} requires at least {required_rows:,} training rows for calibration, but there are "
            f"{len(outline):,}; add rows or decrease --interval"
        )
    if outline.groups is not None:  # the number of groups limits the precision, so every group is held out once
        return splits
    sufficient_count = int(np.searchsorted(cumulative_rows, _count_sufficient_rows(level, config)))
    return splits[::-1][: max(2 if is_ordered else 1, sufficient_count)]  # one period can have unusually low noise


def _predict_by_refitting(
    model: Model, training: TrainingSet, search: SearchResult, plan: CalibrationPlan, refit_plan: RefitPlan
) -> tuple[IndexArray, Array]:
    """Return the indices of the held-out rows of `training` and their predictions, from a fit per split of `plan`.

    Each fit uses the configuration of `refit_plan`, the hyperparameters of `search` and the bounds of `model`.
    """
    dataset = training.dataset if len(plan.row_indices) == len(training) else training.dataset.take(plan.row_indices)
    config = replace(refit_plan.config, clip=tuple(model.prediction_bounds))

    def predict_split(split: Split) -> Array:
        fold_model = fit_fixed(dataset.take(split.compute_train_indices(dataset)), config, search)
        return fold_model.predict_point(dataset.features[split.test_indices])

    row_indices = plan.row_indices[np.concatenate([split.test_indices for split in plan.splits])]
    return row_indices, np.concatenate(refit_plan.map_splits(predict_split, plan.splits))


def _predict_with_shared_features(
    cache: FeatureCache, config: FitConfig, search: SearchResult, plan: CalibrationPlan
) -> tuple[IndexArray, Array]:
    """Return the indices of the held-out rows and their predictions, from the shared features in `cache`.

    The folds of `plan` are fitted with `config` and the hyperparameters of `search`, unless the held-out predictions of
    `search` suffice. A learned kernel gives optimistic errors on the rows that it was learned from, so it is relearned
    without them.
    """
    training, dataset, backend = cache.training, cache.training.dataset, get_backend()
    is_ungrouped = dataset.groups is None
    if not config.kernel.learn_kernel or (
        len(dataset) >= MAX_RELEARN_ROWS and is_ungrouped and dataset.order_keys is None
    ):
        indices = search.held_out_indices
        if indices is not None and len(indices) >= _count_sufficient_rows(plan.level, config) and is_ungrouped:
            return indices, search.held_out_predictions
        return _predict_splits(cache, config, search, plan.splits)
    cache.clear()

    def predict_with_relearned_kernel(splits: Sequence[Split]) -> tuple[IndexArray, Array]:
        train_indices = reduce(np.intersect1d, (split.compute_train_indices(dataset) for split in splits))
        relearned, ridge_ratio = cache.relearn_kernel(train_indices)
        return _predict_splits(relearned, config, replace(search, ridge=search.ridge * ridge_ratio), splits)

    can_pair_folds = dataset.order_keys is None and count_max_folds(dataset) >= LEARNED_FOLD_COUNT
    batches = list(batched(plan.splits, FOLDS_PER_KERNEL if can_pair_folds else 1, strict=False))
    has_memory = count_concurrent_fits(training.shape, config) >= min(backend.thread_count, len(batches))
    is_parallel = len(dataset) <= MAX_PARALLEL_RELEARN_ROWS and has_memory
    indices_by_batch, predictions = zip(
        *backend.parallel_map(predict_with_relearned_kernel, batches, is_parallel), strict=True
    )
    return np.concatenate(indices_by_batch), np.concatenate(predictions)


def _predict_splits(
    cache: FeatureCache, config: FitConfig, search: SearchResult, splits: Sequence[Split]
) -> tuple[IndexArray, Array]:
    """Return the test indices of `splits` and their predictions, from the features in `cache`.

    The folds are fitted with `config` and the hyperparameters of `search`. Leave-one-out predictions are not used: each
    is biased away from its target, and the interval would be fitted to that bias.
    """
    training, dataset, config = cache.training, cache.training.dataset, replace(config, use_quadprog=False)
    problems = config.algorithm.make_problems(search.params, training.initial_estimates.total_weight)
    noise = search.noise or training.initial_estimates.noise_std

    def compute_errors(force_explicit: bool) -> Array:
        design = cache.get_features(config, search.params, search.ridge, force_explicit).design
        design.operator.clear_factorizations()  # frees memory for the folds' factors
        errors = np.concatenate(
            [make_shared_fold(design, dataset, split, noise).compute_errors([problems])[0] for split in splits]
        )
        if np.isnan(errors).any():
            raise UncertifiedError("no solver could certify the fits that calibrate --interval; omit --interval")
        return errors

    errors = call_with_explicit_fallback(compute_errors, cache, config, search.force_explicit)
    indices = np.concatenate([split.test_indices for split in splits])
    predictions = training.target[indices] - errors
    offset = training.estimate_log_offset(
        predictions, dataset.target[indices], training.weights[indices], config.metric
    )
    return indices, training.target_scale.inverse_transform(predictions, offset)
