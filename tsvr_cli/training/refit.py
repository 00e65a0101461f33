"""Refits on subsets of a training set, with hyperparameters that are already selected."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from tsvr_cli.backend.base import get_backend
from tsvr_cli.backend.memory import PROCESS_OVERHEAD_BYTES
from tsvr_cli.backend.registry import open_backend
from tsvr_cli.data.dataset import Dataset
from tsvr_cli.model.model import Model
from tsvr_cli.selection.splits import Split
from tsvr_cli.training.config import UNBOUNDED, FitConfig
from tsvr_cli.training.feature_cache import FitCache
from tsvr_cli.training.final_model import fit_selected
from tsvr_cli.training.kernel_plan import MAX_DENSE_KERNEL_ROWS
from tsvr_cli.training.memory import DataShape
from tsvr_cli.training.planner import count_concurrent_fits
from tsvr_cli.training.preprocess import TrainingSet
from tsvr_cli.training.search_result import SearchResult, estimate_equivalent_ridge


def fit_fixed(dataset: Dataset, config: FitConfig, selected: SearchResult | dict[str, float]) -> Model:
    """Fit `dataset` with no search, no interval and the bounds `config.clip`.

    `selected` is a value for every hyperparameter, or the result of a search, whose corrections then apply too.
    """
    cache = FitCache().get_feature_cache(dataset, config)
    config = config.reserve_memory(cache.training.source_bytes)
    if isinstance(selected, SearchResult):
        search = replace(selected, warm_start=None)
    else:
        ridge = estimate_equivalent_ridge(config.algorithm, selected, cache.training.initial_estimates)
        search = SearchResult(selected, ridge)
    with open_backend(config.device).translate_errors():
        return fit_selected(cache, config, search, config.clip or UNBOUNDED).model


@dataclass(frozen=True)
class RefitPlan:
    """The largest shape and the configuration of folds that are fitted while the training set stays in memory."""

    shape: DataShape
    config: FitConfig

    @classmethod
    def from_training_set(cls, training: TrainingSet, config: FitConfig, max_row_count: int) -> RefitPlan:
        config = config.reserve_memory(training.shape.data_bytes - PROCESS_OVERHEAD_BYTES)
        return cls(training.shape.with_row_count(max_row_count), replace(config, use_quadprog=False))

    def map_splits[Result](self, function: Callable[[Split], Result], splits: Sequence[Split]) -> list[Result]:
        """Apply `function` to each of `splits`, in parallel unless one fold uses all cores or too much memory."""
        backend = get_backend()
        is_small = self.shape.row_count <= MAX_DENSE_KERNEL_ROWS
        is_parallel = is_small and count_concurrent_fits(self.shape, self.config) >= backend.thread_count
        return backend.parallel_map(function, splits, is_parallel)
