"""Cross-validation of models on data sets. All models use the same splits, and all folds share one task queue."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from tsvr_cli.algorithms.base import ExternalEstimator
from tsvr_cli.data.dataset import Dataset
from tsvr_cli.errors import TsvrError
from tsvr_cli.evaluation.baselines import BASELINE_TITLES, score_baselines, select_baselines
from tsvr_cli.evaluation.executor import run_tasks
from tsvr_cli.evaluation.ranking import resolve_model_label
from tsvr_cli.evaluation.results import FoldResult, Result, Study, StudyData, StudyPlan, mark_best_result, rank_results
from tsvr_cli.evaluation.tasks import Failure, FoldTask, GridTask, Task, capture_failure
from tsvr_cli.metrics import compute_scores
from tsvr_cli.parameters import PilotEstimates
from tsvr_cli.selection.search_space import make_dimensions
from tsvr_cli.selection.splits import Split, make_holdout_splits, make_splits
from tsvr_cli.training.config import FitConfig
from tsvr_cli.training.memory import estimate_dataset_bytes
from tsvr_cli.training.planner import check_quadprog_time
from tsvr_cli.training.preprocess import fit_transformers
from tsvr_cli.training.search_result import SearchResult

if TYPE_CHECKING:
    from tsvr_cli.evaluation.cache import Cache


@dataclass(frozen=True)
class ExecutionOptions:
    """The Dask scheduler, result cache and progress callback with which the tasks of a study run.

    `progress_callback` receives the completed and total task counts. Its third argument is the number of pending
    hyperparameter searches when a batch of tasks starts, and None afterwards.
    """

    scheduler_address: str | None = None
    cache: Cache | None = None
    progress_callback: Callable[[int, int, int | None], None] = lambda completed_count, total_count, search_count: None


@dataclass
class _Evaluation:
    """The mutable state of one model on one data set while the study runs."""

    source: StudyData
    config: FitConfig
    splits: list[Split]
    error: Failure | None
    fixed_params: dict[str, list[float]] = field(default_factory=dict)
    fold_results: list[FoldResult] = field(default_factory=list)
    # Values of `FoldResult` fields from the grid search of --protocol paper, which apply to every fold.
    grid_search_fields: dict[str, Any] = field(default_factory=dict)

    @property
    def is_external(self) -> bool:
        return isinstance(self.config.algorithm, ExternalEstimator)

    @property
    def data(self) -> Dataset:
        assert self.source.data is not None
        return self.source.data


def run_study(
    sources: Sequence[StudyData],
    configs: Sequence[FitConfig],
    plan: StudyPlan,
    options: ExecutionOptions,
    is_comparison: bool,
) -> Study:
    """Evaluate each of `configs` on each of `sources`, at each contamination fraction of `plan`.

    A model that fails is recorded in its result and does not abort the study. If `is_comparison` is true, the results
    include the constant baseline. `options` controls the execution of the tasks.
    """
    labels = _make_labels(configs)
    control_label = resolve_model_label(plan.control_name, labels) if plan.control_name else None
    data_bytes = sum(estimate_dataset_bytes(source.data) for source in sources if source.data is not None)
    configs = [config.reserve_memory(data_bytes) for config in configs]
    sources = [
        replace(source, contamination_fraction=fraction)
        for source in sources
        for fraction in plan.contamination_fractions or [0.0]
    ]
    evaluations = [evaluation for source in sources for evaluation in _create_evaluations(source, configs, plan)]
    if plan.protocol == "paper":
        _run_grid_searches(
            [evaluation for evaluation in evaluations if not (evaluation.error or evaluation.is_external)], options
        )
    _run_folds([evaluation for evaluation in evaluations if not evaluation.error], plan, options, len(configs) > 1)
    results = []
    for source in sources:
        source_evaluations = [evaluation for evaluation in evaluations if evaluation.source is source]
        source_results = [
            _build_result(evaluation, label, plan) for evaluation, label in zip(source_evaluations, labels, strict=True)
        ]
        splits = source_evaluations[0].splits
        if source.data and splits and (baseline_names := select_baselines(source.data, is_comparison)):
            contamination = plan.make_contamination(source.contamination_fraction)
            results_by_split = [
                score_baselines(baseline_names, source.data, split, contamination, configs[0]) for split in splits
            ]
            source_results += [
                _aggregate_folds(
                    Result(source, name, None, name, BASELINE_TITLES[name], metric=plan.metric),
                    source.data,
                    list(fold_results),
                )
                for name, fold_results in zip(baseline_names, zip(*results_by_split, strict=True), strict=True)
            ]
        results += mark_best_result(source_results)
    first_config = configs[0]
    model_options: dict[str, object] = {
        "search": first_config.search,
        "scale": first_config.should_scale,
        "transform": first_config.transform,
        "form": first_config.kernel_form,
        "landmarks": first_config.landmark_count,
        "interval": first_config.interval_level,
        "keep_extremes": first_config.keep_outliers,
        "clip": "auto" if first_config.clip is None else list(first_config.clip),
        "solver": "quadprog" if first_config.use_quadprog else "auto",
        "device": next((config.device for config in configs if config.uses_gpu), "cpu"),
    }
    # The rank tests require independent data sets, which excludes multiple fractions or targets of one file.
    can_rank = len(plan.contamination_fractions) < 2 and len({source.file_name for source in sources}) > 1
    ranking = rank_results(results, control_label) if can_rank else None
    horizons = (source.data.series.horizon for source in sources if source.data and source.data.series)
    plan = replace(plan, horizon=next(horizons, None))
    return Study(plan, model_options, tuple(sources), tuple(results), ranking, is_comparison)


def _make_labels(configs: Sequence[FitConfig]) -> list[str]:
    """Return the algorithm name of each of `configs`, plus its kernel name if internal models use multiple kernels."""
    internal_configs = [config for config in configs if not isinstance(config.algorithm, ExternalEstimator)]
    has_multiple_kernels = len({config.kernel.name for config in internal_configs}) > 1
    return [
        f"{config.algorithm.name}/{config.kernel.name}"
        if has_multiple_kernels and config in internal_configs
        else config.algorithm.name
        for config in configs
    ]


def _make_study_splits(source: StudyData, data: Dataset, plan: StudyPlan) -> list[Split]:
    if data.series and plan.protocol == "paper":
        raise TsvrError("--protocol paper does not support time series forecasting; omit --protocol")
    if source.test_row_count:
        return [
            Split(np.arange(source.row_count, len(data)), repeat, is_test_file=True)
            for repeat in range(plan.repeat_count)
        ]
    if plan.holdout_fraction:
        return make_holdout_splits(data, plan.holdout_fraction, plan.repeat_count, plan.seed)
    return make_splits(data, plan.folds, plan.repeat_count, plan.seed)


def _create_evaluations(source: StudyData, configs: Sequence[FitConfig], plan: StudyPlan) -> list[_Evaluation]:
    """Return an evaluation of each of `configs` on `source`, with the splits of `plan`.

    An evaluation has `error` set if validation fails before any model is fitted.
    """
    if (data := source.data) is None:
        return [_Evaluation(source, config, [], Failure(source.error or "")) for config in configs]
    splits = capture_failure(lambda: _make_study_splits(source, data, plan))
    # A restriction of the GPU must not fail the models that run on the CPU.
    representative = min(configs, key=lambda config: config.uses_gpu)
    estimates = capture_failure(lambda: fit_transformers(data, representative)[2])
    if isinstance(splits, Failure) or isinstance(estimates, Failure):
        failure = next(value for value in (splits, estimates) if isinstance(value, Failure))
        return [_Evaluation(source, config, [], failure) for config in configs]

    def create_evaluation(config: FitConfig) -> _Evaluation:
        solver_failure = capture_failure(
            lambda: check_quadprog_time(len(splits[-1].compute_train_indices(data)), config, len(splits))
        )
        model_estimates = replace(estimates, uses_kernel=not config.kernel.is_linear)
        if plan.protocol == "paper":
            config = _apply_paper_defaults(config, model_estimates)
        dimensions = make_dimensions(config.parameters, config.user_values, model_estimates, use_grid=True)
        fixed_params = {
            dimension.title: list(dimension.values) for dimension in dimensions if len(dimension.values) == 1
        }
        return _Evaluation(source, config, splits, solver_failure, fixed_params)

    return [create_evaluation(config) for config in configs]


def _apply_paper_defaults(config: FitConfig, estimates: PilotEstimates) -> FitConfig:
    """Return `config` with the values that --protocol paper fixes given `estimates`, except those that the user set."""
    paper_params = {
        parameter.name: (parameter.get_protocol_value(estimates),)
        for parameter in config.parameters
        if parameter.get_protocol_value
    }
    return replace(config, user_values=paper_params | config.user_values)


def _run_grid_searches(evaluations: list[_Evaluation], options: ExecutionOptions) -> None:
    """Fix the hyperparameters of each of `evaluations` at the grid point that scores best on its test folds.

    `options` controls the execution of the searches.
    """
    tasks = [GridTask((evaluation.data,), (evaluation.config,), tuple(evaluation.splits)) for evaluation in evaluations]
    for evaluation, (outcome,) in zip(evaluations, _run_tasks_with_cache(tasks, options), strict=True):
        if isinstance(outcome, Failure):
            evaluation.error = outcome
            continue
        search: SearchResult = outcome
        evaluation.config = evaluation.config.with_fixed_params(search.params)
        tuning = search.to_record(evaluation.config.metric)
        evaluation.grid_search_fields = {
            "tune_seconds": search.seconds / len(evaluation.splits),
            "boundary_params": tuning.boundary_names,
            "evaluated_values": tuning.evaluated_values,
            "candidates": tuning.candidate_scores,
        }


def _run_folds(
    evaluations: list[_Evaluation], plan: StudyPlan, options: ExecutionOptions, uses_common_bounds: bool
) -> None:
    """Fit and score every split of `evaluations`, and store the fold results or the first failure in each.

    `plan` defines the contamination, and `options` controls how the tasks run. `uses_common_bounds` is true if an
    inferred prediction bound applies to every model.
    """

    def get_group_key(evaluation: _Evaluation) -> tuple[object, ...]:
        """Return the key that `evaluation` shares with the evaluations whose folds run in the same task.

        Algorithms with the same nonlinear kernel share its expensive search and its features. Linear algorithms run in
        separate tasks for load balancing. Targets with the same feature matrix and splits share encoding and features.
        """
        kernel, data = evaluation.config.kernel, evaluation.data
        is_target_specific = kernel.learn_kernel or data.duplicate_ids is not None or data.series
        data_key = (
            id(evaluation.source)
            if is_target_specific
            else (id(data.features), evaluation.source.contamination_fraction)
        )
        return data_key, kernel.name, evaluation.config.algorithm.name if kernel.is_linear else None

    groups: dict[object, list[_Evaluation]] = {}
    for evaluation in evaluations:
        groups.setdefault(get_group_key(evaluation), []).append(evaluation)
    group_split_pairs = [(group, split) for group in groups.values() for split in group[0].splits]
    tasks = [
        FoldTask(
            tuple(evaluation.data for evaluation in group),
            tuple(evaluation.config for evaluation in group),
            (split,),
            plan.make_contamination(group[0].source.contamination_fraction),
            uses_common_bounds,
        )
        for group, split in group_split_pairs
    ]
    for (group, _), outcomes in zip(group_split_pairs, _run_tasks_with_cache(tasks, options), strict=True):
        for evaluation, outcome in zip(group, outcomes, strict=True):
            if isinstance(outcome, Failure):
                evaluation.error = evaluation.error or outcome
            else:
                evaluation.fold_results.append(replace(outcome, **evaluation.grid_search_fields))


def _run_tasks_with_cache(tasks: Sequence[Task], options: ExecutionOptions) -> list[list[Any]]:
    """Return the outcomes of `tasks`, by task and config.

    Only the outcomes absent from `options.cache` are computed, and failures are not cached.
    """
    cache = options.cache
    keys = _make_cache_keys(tasks, cache) if cache else []
    outcomes: list[list[Any]] = [[None] * len(task.configs) for task in tasks]
    if cache:
        outcomes = [[cache.get(key) for key in task_keys] for task_keys in keys]
    cache_misses = [
        (task_index, [config_index for config_index, outcome in enumerate(task_outcomes) if outcome is None])
        for task_index, task_outcomes in enumerate(outcomes)
    ]
    cache_misses = [(task_index, config_indices) for task_index, config_indices in cache_misses if config_indices]
    pending_tasks = [tasks[task_index].take(config_indices) for task_index, config_indices in cache_misses]
    cached_count = len(tasks) - len(pending_tasks)
    options.progress_callback(cached_count, len(tasks), sum(len(task.configs) for task in pending_tasks))
    task_results = run_tasks(pending_tasks, options.scheduler_address)
    for completed_count, (pending_index, task_outcomes) in enumerate(task_results, 1 + cached_count):
        task_index, config_indices = cache_misses[pending_index]
        for config_index, outcome in zip(config_indices, task_outcomes, strict=True):
            outcomes[task_index][config_index] = outcome
            if cache and not isinstance(outcome, Failure):
                cache.put(keys[task_index][config_index], outcome)
        options.progress_callback(completed_count, len(tasks), None)
    return outcomes


def _make_cache_keys(tasks: Sequence[Task], cache: Cache) -> list[list[str]]:
    """Return the keys of `tasks` in `cache`, by task and config. Each distinct data set is hashed once."""
    datasets = {id(data): data for task in tasks for data in task.datasets}
    # `replace` creates a copy without cached properties, which would affect the hash.
    data_hashes = {data_id: cache.make_key(replace(data)) for data_id, data in datasets.items()}
    return [
        [
            cache.make_key(data_hashes[id(data)], repr(config), replace(task, datasets=(), configs=()))
            for data, config in zip(task.datasets, task.configs, strict=True)
        ]
        for task in tasks
    ]


def _build_result(evaluation: _Evaluation, label: str, plan: StudyPlan) -> Result:
    algorithm = evaluation.config.algorithm
    kernel_name = None if evaluation.is_external else evaluation.config.kernel.name
    result = Result(
        evaluation.source,
        algorithm.name,
        kernel_name,
        label,
        algorithm.title,
        metric=plan.metric,
        fixed_params=evaluation.fixed_params,
    )
    if evaluation.error:
        return replace(result, error=evaluation.error.message, traceback=evaluation.error.traceback)
    deviations = _list_paper_deviations(evaluation.config, evaluation.fold_results)
    return _aggregate_folds(replace(result, paper_deviations=deviations), evaluation.data, evaluation.fold_results)


def _aggregate_folds(result: Result, data: Dataset, fold_results: list[FoldResult]) -> Result:
    """Return `result` with `fold_results` and the scores of their pooled test predictions of the target of `data`."""
    result = replace(result, folds=tuple(fold_results))
    return replace(
        result,
        scores=compute_scores(
            data.target[result.test_indices], result.predictions, data.row_weights[result.test_indices]
        ),
    )


def _list_paper_deviations(config: FitConfig, fold_results: Sequence[FoldResult]) -> tuple[str, ...]:
    """Return a footnote for each difference between `config`, as fitted in `fold_results`, and the published model."""
    algorithm, deviations = config.algorithm, []
    if algorithm.footnote:
        deviations.append(algorithm.footnote)
    for parameter in algorithm.parameters:
        if parameter.published_value and any(
            fold.params[parameter.bound_names[0]] != parameter.published_value for fold in fold_results
        ):
            status = (
                "is tuned" if any(parameter.name in fold.evaluated_values for fold in fold_results) else "is overridden"
            )
            deviations.append(f"{parameter.name} {status}, whereas the paper fixes it at a small constant")
    if config.kernel.learn_kernel:
        deviations.append("the kernel is learned from the training rows")
        if not (algorithm.is_robust or config.keep_outliers):
            deviations.append("up to three outliers may be downweighted")
        if (
            not algorithm.is_least_squares
            and config.metric.power == 2
            and any(fold.evaluated_values for fold in fold_results)
        ):
            deviations.append("the intercept may be corrected to estimate the mean")
    if any(not fold.is_exact for fold in fold_results):
        deviations.append("the kernel is approximated with landmarks")
    return tuple(deviations)
