"""The units of a study that run independently: several models on one fold, or one grid of --protocol paper."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from time import perf_counter
from traceback import format_exc
from typing import Protocol, Self

from tsvr_cli.algorithms.base import ExternalEstimator
from tsvr_cli.arrays import Array, IndexArray, Matrix
from tsvr_cli.backend.registry import open_backend
from tsvr_cli.data.dataset import Dataset
from tsvr_cli.errors import TsvrError
from tsvr_cli.evaluation.contamination import Contamination, select_training_rows
from tsvr_cli.evaluation.external_estimator import fit_external_estimator
from tsvr_cli.evaluation.results import FoldResult, make_curve_grid, score_fold
from tsvr_cli.linalg.sparse import is_sparse
from tsvr_cli.model.model import Prediction
from tsvr_cli.preprocessing.categories import MAX_ONE_HOT_CATEGORIES
from tsvr_cli.selection.splits import Split
from tsvr_cli.timeseries.backtest import make_backtest_inputs
from tsvr_cli.timeseries.fit import fit_forecaster
from tsvr_cli.timeseries.forecaster import Forecaster, ModelInputs
from tsvr_cli.timeseries.lags import LaggedSeries, make_lagged_series
from tsvr_cli.training.bounds import infer_common_bounds
from tsvr_cli.training.config import UNBOUNDED, FitConfig
from tsvr_cli.training.feature_cache import FitCache
from tsvr_cli.training.fit import fit_model
from tsvr_cli.training.grid_search import run_grid_search
from tsvr_cli.training.memory import DataShape, estimate_dataset_bytes
from tsvr_cli.training.planner import count_concurrent_fits
from tsvr_cli.training.preprocess import preprocess
from tsvr_cli.training.search_result import SearchResult

# The time of a fit relative to least squares. That of an external estimator is unknown, so its factor is assumed.
HINGE_TIME_FACTOR, EXTERNAL_TIME_FACTOR = 6, 30


class Regressor(Protocol):
    """The interface by which a fold scores both tsvr's models and external estimators."""

    @property
    def is_logarithmic(self) -> bool: ...

    def predict(self, features: Matrix, steps_ahead: IndexArray | None = None) -> Prediction: ...

    def predict_point(self, features: Matrix) -> Array: ...


@dataclass(frozen=True)
class Failure:
    """The exception that one model raised, in a form that a worker process can return."""

    message: str
    traceback: str = ""


def capture_failure[Result](function: Callable[[], Result]) -> Result | Failure:
    """Return the result of `function`, or its exception as a Failure, so that the rest of the study continues."""
    try:
        return function()
    except TsvrError as error:
        return Failure(str(error), format_exc())
    except Exception as error:
        return Failure(f"{type(error).__name__}: {error} (set TSVR_TRACEBACK=1 to print the traceback)", format_exc())


@dataclass(frozen=True)
class Task:
    """Work that has one result for each pair of `datasets` and `configs`, which differ in target and algorithm only."""

    datasets: tuple[Dataset, ...]
    configs: tuple[FitConfig, ...]
    splits: tuple[Split, ...]
    contamination: Contamination | None = None
    uses_common_bounds: bool = False  # whether an inferred bound applies to every model, and so must depend on none

    def run(self) -> list[object]:
        """Return a result or a Failure for each configuration."""
        raise NotImplementedError

    def take(self, indices: list[int]) -> Self:
        """Return the task of only the datasets and configurations at `indices`."""
        datasets = tuple(self.datasets[index] for index in indices)
        return replace(self, datasets=datasets, configs=tuple(self.configs[index] for index in indices))

    @property
    def estimated_seconds(self) -> float:
        """An estimate that suffices to start long tasks first, and to decide whether to start worker processes."""
        config, row_count = self.configs[0], len(self.datasets[0])
        fit_seconds = 0.001 + 2e-8 * self.element_count if config.kernel.is_linear else 2e-4 * row_count
        algorithm_factor = sum(map(_get_time_factor, self.configs)) * (8 if config.search == "grid" else 1)
        option_factor = 30 if config.use_quadprog else 4 if config.interval_level else 1
        return fit_seconds * algorithm_factor * len(self.splits) * option_factor

    @property
    def uses_gpu(self) -> bool:
        return self.configs[0].uses_gpu

    @property
    def element_count(self) -> int:
        return self.datasets[0].features.size

    @property
    def max_concurrency(self) -> int:
        """The number of such tasks that the memory budget holds at once."""
        dataset, config = self.datasets[0], self.configs[0]
        row_count, column_count = dataset.features.shape
        category_counts = [len(column.categories) for column in dataset.schema.columns]
        indicator_count = sum(count for count in category_counts if count <= MAX_ONE_HOT_CATEGORIES)
        nonzero_count = self.element_count if is_sparse(dataset.features) and config.kernel.supports_sparse else None
        shape = DataShape(row_count, column_count + indicator_count, nonzero_count)
        # A worker holds a copy of the entire dataset, and its serialized form.
        return count_concurrent_fits(shape, config, worker_bytes=2 * estimate_dataset_bytes(dataset))


def _get_time_factor(config: FitConfig) -> int:
    if isinstance(config.algorithm, ExternalEstimator):
        return EXTERNAL_TIME_FACTOR
    return 1 if config.algorithm.is_least_squares else HINGE_TIME_FACTOR


class FoldTask(Task):
    """Fits and scores each configuration on one split."""

    def run(self) -> list[object]:
        (split,), first_dataset, fit_cache = self.splits, self.datasets[0], FitCache()
        features = first_dataset.features[split.compute_train_indices(first_dataset)]  # the same for every target
        results: list[object] = []
        for _, pairs in groupby(zip(self.datasets, self.configs, strict=True), key=lambda pair: id(pair[0])):
            (dataset, *_), configs = zip(*pairs, strict=True)
            training, outliers = select_training_rows(
                dataset, split, self.contamination, configs[0].keep_outliers, features
            )
            outcome = capture_failure(partial(self._evaluate_target, dataset, training, configs, fit_cache))
            fit_cache.release_target()
            for result in [outcome] * len(configs) if isinstance(outcome, Failure) else outcome:
                results.append(result if isinstance(result, Failure) else replace(result, outliers=outliers))
        return results

    def _evaluate_target(
        self, dataset: Dataset, training: Dataset, configs: Sequence[FitConfig], fit_cache: FitCache
    ) -> list[FoldResult | Failure]:
        """Fit each of `configs` on `training`, the training rows of `dataset`, and score it on the test rows.

        The tsvr models share `fit_cache`.
        """
        first_config = configs[0]
        is_logarithmic = first_config.transform == "log"
        if self.contamination and is_logarithmic and training.target.min() <= 0 < dataset.target.min():
            raise TsvrError(
                f"the noise of --contaminate ({self.contamination.noise}) makes training targets <= 0, which "
                "--transform log cannot fit; decrease its size with --contaminate-with, or omit --transform"
            )
        lagged = make_lagged_series(training, is_logarithmic) if training.series else None
        training = lagged.dataset if lagged else training
        is_external = isinstance(first_config.algorithm, ExternalEstimator)
        if first_config.clip is None and (self.uses_common_bounds or is_external):
            bounds = infer_common_bounds(training, first_config)
            configs = [replace(config, clip=bounds) for config in configs]
        evaluate = self._evaluate_external if is_external else partial(self._evaluate_model, fit_cache)
        return [capture_failure(partial(evaluate, dataset, training, lagged, config)) for config in configs]

    def _evaluate_model(
        self, fit_cache: FitCache, dataset: Dataset, training: Dataset, lagged: LaggedSeries | None, config: FitConfig
    ) -> FoldResult:
        model, _ = fit_forecaster(lagged, config, fit_cache) if lagged else fit_model(training, config, fit_cache)
        record, tuning = model.record, model.record.tuning
        return replace(
            self._score_regressor(model, dataset, len(training), lagged),
            bounds=UNBOUNDED if model.has_only_implicit_bound else tuple(model.prediction_bounds),
            params=record.params,
            support_vector_count=record.support_vector_count,
            fit_seconds=record.fit_seconds,
            tune_seconds=record.tune_seconds,
            duality_gap=record.duality_gap,
            representation=record.representation,
            is_exact=record.is_exact,
            boundary_params=tuning.boundary_names if tuning else (),
            evaluated_values=tuning.evaluated_values if tuning else {},
            candidates=tuning.candidate_scores if tuning else {},
        )

    def _evaluate_external(
        self, dataset: Dataset, training: Dataset, lagged: LaggedSeries | None, config: FitConfig
    ) -> FoldResult:
        model = fit_external_estimator(training, config)
        return replace(
            self._score_regressor(model, dataset, len(training), lagged),
            bounds=model.bounds,
            params=model.params,
            support_vector_count=model.support_vector_count,
            fit_seconds=model.fit_seconds,
            tune_seconds=model.tune_seconds,
        )

    def _score_regressor(
        self, regressor: Regressor, dataset: Dataset, train_row_count: int, lagged: LaggedSeries | None
    ) -> FoldResult:
        split, curve_features = self.splits[0], make_curve_grid(dataset)
        if lagged:
            forecaster = Forecaster(lagged.history, regressor.predict_point, regressor.is_logarithmic)
            inputs = make_backtest_inputs(forecaster, dataset, split)
        else:
            inputs = ModelInputs(dataset.features[split.test_indices])
        prediction = regressor.predict(inputs.features, inputs.steps_ahead)
        return replace(
            score_fold(dataset, split, train_row_count, prediction.stack_with_interval(), inputs.steps_ahead),
            clipped_row_count=int(prediction.clipped.sum()),
            damped_row_count=int(prediction.damped.sum()),
            curve_predictions=None if curve_features is None else regressor.predict_point(curve_features),
        )


class GridTask(Task):
    """The non-nested grid search of --protocol paper, which selects and scores hyperparameters on the same `splits`."""

    def run(self) -> list[object]:
        return [capture_failure(self._search_grid)]

    def _search_grid(self) -> SearchResult:
        start_time, config = perf_counter(), self.configs[0]
        with open_backend(config.device).translate_errors():
            search = run_grid_search(preprocess(self.datasets[0], config), config, self.splits, tie_tolerance=0)
        return replace(search, seconds=perf_counter() - start_time)
