"""A fit as the commands run it: without outliers, and scored by nested cross-validation where that matters."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from tsvr_cli.data.dataset import Dataset
from tsvr_cli.evaluation.results import StudyData, StudyPlan
from tsvr_cli.evaluation.study import ExecutionOptions, run_study
from tsvr_cli.model.model import Model
from tsvr_cli.preprocessing.outliers import Outlier, remove_outliers
from tsvr_cli.selection.splits import DEFAULT_FOLD_COUNT
from tsvr_cli.timeseries.fit import fit_regressor_or_forecaster
from tsvr_cli.training.config import FitConfig
from tsvr_cli.training.fit import fit_targets
from tsvr_cli.training.search_result import summarize_errors

# Up to these row counts, the search's own score is clearly optimistic; the benchmark `reported-score` measures it.
MAX_LINEAR_ROWS, MAX_KERNEL_ROWS, MAX_LEARNED_ROWS = 2000, 500, 1000
MAX_OUTER_FOLDS = 10  # each repeats the entire search


@dataclass(frozen=True)
class ScoredFit:
    """A model, and the rows that it was fitted on."""

    model: Model
    dataset: Dataset  # without the outliers
    support_mask: np.ndarray  # for each row of `dataset`, whether it is a support vector
    outliers: tuple[Outlier, ...]


def fit_and_score(datasets: Sequence[Dataset], configs: Sequence[FitConfig]) -> list[ScoredFit]:
    """Fit one model for each of `datasets`, the targets of one table, with the corresponding element of `configs`."""
    cleaned = [(dataset, ()) if configs[0].keep_outliers else remove_outliers(dataset) for dataset in datasets]
    results = fit_targets([dataset for dataset, _ in cleaned], configs, fit_regressor_or_forecaster)
    fits = []
    for original, config, (dataset, outliers), result in zip(datasets, configs, cleaned, results, strict=True):
        model = result.model
        # The search has not scored the rows of outlying targets, and a reported error must cover every row.
        if model.record.tuning and (len(dataset) < len(original) or _is_search_score_optimistic(dataset, config)):
            model = _add_nested_score(model, original, config)
        fits.append(ScoredFit(model, dataset, result.support_mask, outliers))
    return fits


def _is_search_score_optimistic(dataset: Dataset, config: FitConfig) -> bool:
    kernel = config.kernel
    distinct_row_count = len(dataset) if dataset.duplicate_ids is None else int(dataset.duplicate_ids.max()) + 1
    max_rows = MAX_LEARNED_ROWS if kernel.learn_kernel else MAX_LINEAR_ROWS if kernel.is_linear else MAX_KERNEL_ROWS
    return distinct_row_count <= max_rows


def _add_nested_score(model: Model, dataset: Dataset, config: FitConfig) -> Model:
    """Return `model` with the search's scores replaced by those of `tsvr cv` for `config` on `dataset`.

    `model` is returned unchanged if `dataset` is too small to be split again.
    """
    fold_count = min(config.folds, MAX_OUTER_FOLDS) if isinstance(config.folds, int) else DEFAULT_FOLD_COUNT
    dataset = (
        replace(dataset, series=replace(dataset.series, horizon=1), gap_row_count=0) if dataset.series else dataset
    )
    plan = StudyPlan(fold_count, seed=config.seed, metric=config.requested_metric.name)
    inner_config = replace(config, interval_level=None, use_quadprog=False, folds=None, repeat_count=1)
    result = run_study(
        [StudyData(dataset.name, dataset)], [inner_config], plan, ExecutionOptions(), is_comparison=False
    ).results[0]
    if result.scores is None or model.record.tuning is None:
        return model
    held_out = dataset.take_without_features(result.test_indices)
    scores = summarize_errors(held_out, held_out.target - result.predictions[0], config.metric)
    tuning = replace(model.record.tuning, scheme=f"nested, {fold_count} folds", is_nested=True, **scores)
    return replace(model, record=replace(model.record, tuning=tuning))
