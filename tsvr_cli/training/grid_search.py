"""The exhaustive grid search of --search grid and --protocol paper."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from tsvr_cli.arrays import Array
from tsvr_cli.kernels.feature_maps import FeatureMap
from tsvr_cli.parameters import Params
from tsvr_cli.progress import ProgressCounter
from tsvr_cli.selection.held_out import Candidate, Fold
from tsvr_cli.selection.search_space import DEFAULT_TIE_TOLERANCE, SearchSpace, make_dimensions
from tsvr_cli.selection.splits import Split
from tsvr_cli.solvers.solve import solve_in_batches
from tsvr_cli.text import format_count
from tsvr_cli.training.config import FitConfig
from tsvr_cli.training.feature_cache import FeatureCache
from tsvr_cli.training.kernel_plan import MAX_DENSE_KERNEL_ROWS
from tsvr_cli.training.preprocess import TrainingSet, preprocess
from tsvr_cli.training.refit import RefitPlan
from tsvr_cli.training.search_result import SearchResult, estimate_equivalent_ridge


def run_grid_search(
    training: TrainingSet, config: FitConfig, splits: Sequence[Split], tie_tolerance: float = DEFAULT_TIE_TOLERANCE
) -> SearchResult:
    """Solve and certify every candidate of the grid of `config` on each of the `splits` of `training`.

    Each fold is preprocessed from its own training rows. The simplest candidate whose score is within the relative
    `tie_tolerance` of the minimum is selected.
    """
    algorithm, estimates = config.algorithm, training.initial_estimates
    dimensions = make_dimensions(config.parameters, config.user_values, estimates, use_grid=True)
    held_out = training.dataset.take_without_features(np.concatenate([split.test_indices for split in splits]))
    max_train_rows = len(training) - min(len(split.test_indices) for split in splits)
    plan = RefitPlan.from_training_set(training, config, max_train_rows)

    def score_candidates(candidates: list[Params]) -> Array:
        counter = ProgressCounter(len(candidates))

        def sum_losses(split: Split) -> Array:
            loss_sums, weights = np.empty(len(candidates)), training.weights[split.test_indices]
            for indices, fold, problems in _iterate_kernel_folds(training, plan.config, candidates, split):
                for block in fold.split_candidates(len(indices)):
                    loss_sums[indices[block]] = (
                        config.metric.compute_losses(fold.compute_errors(problems[block])) @ weights
                    )
                    counter.add_candidates((block.stop - block.start) / len(splits))
                del fold  # frees its kernel matrix before the next is built
            return loss_sums

        loss_sums = np.sum(plan.map_splits(sum_losses, splits), axis=0)
        return config.metric.compute_score_from_sums(loss_sums, float(held_out.row_weights.sum()))

    def compute_selected_errors(split: Split) -> Array:
        ((_, fold, problems),) = _iterate_kernel_folds(training, plan.config, [selection.params], split)
        return fold.compute_errors(problems)[0]

    space = SearchSpace(dimensions, algorithm.satisfies_constraints)
    selection = space.search(score_candidates, is_exhaustive=True, tie_tolerance=tie_tolerance)
    return SearchResult(
        params=selection.params,
        ridge=estimate_equivalent_ridge(algorithm, selection.params, estimates),
        selections=[selection],
        held_out=held_out,
        errors=np.concatenate(plan.map_splits(compute_selected_errors, splits)),
        scheme=format_count(len(splits), "fold"),
    )


def _iterate_kernel_folds(
    full_training: TrainingSet, config: FitConfig, candidates: list[Params], split: Split
) -> Iterator[tuple[list[int], Fold, list[Candidate]]]:
    """Yield, for each distinct kernel in `candidates`, the indices of its candidates, its fold and their problems.

    The fold is `split` of `full_training`, preprocessed with `config`.
    """
    algorithm, dataset = config.algorithm, full_training.dataset
    training = preprocess(dataset.take(split.compute_train_indices(dataset)), config)
    cache, estimates = FeatureCache(training, config), training.initial_estimates
    test_features = training.encoder.transform(dataset.features[split.test_indices])

    def predict(feature_map: FeatureMap, coefficients: Array) -> Array:
        offsets: Array = np.zeros(len(coefficients))
        if training.target_scale.is_logarithmic:
            fitted = feature_map.operator.matmat(coefficients)
            offsets = training.estimate_log_offset(fitted, training.dataset.target, training.weights, config.metric)
        return training.target_scale.inverse_transform(
            feature_map.to_expansion(coefficients).to_device(config.device)(test_features).T, offsets[:, None]
        )

    indices_by_kernel: dict[tuple[tuple[str, float], ...], list[int]] = {}
    for index, params in enumerate(candidates):
        indices_by_kernel.setdefault(tuple(config.kernel.select_params(params).items()), []).append(index)
    # The extreme values of a grid require every solver, and therefore explicit features.
    force_explicit = not algorithm.is_least_squares and len(training) <= MAX_DENSE_KERNEL_ROWS
    for kernel_items, indices in indices_by_kernel.items():
        ridge = min(estimate_equivalent_ridge(algorithm, candidates[index], estimates) for index in indices)
        mapped = cache.get_features(config, dict(kernel_items), ridge, force_explicit)
        solve = partial(solve_in_batches, tolerance=mapped.choose_tolerance(config))
        fold = Fold(mapped.design, solve, partial(predict, mapped.feature_map), dataset.target[split.test_indices])
        yield indices, fold, [algorithm.make_problems(candidates[index], estimates.total_weight) for index in indices]
        del mapped, fold
