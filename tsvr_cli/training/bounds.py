"""The bounds of a model's predictions: those of --clip, or a lower bound of 0 if held-out predictions require one."""

import numpy as np

from tsvr_cli.algorithms import lstsvr
from tsvr_cli.data.dataset import Dataset
from tsvr_cli.progress import register_listener
from tsvr_cli.selection.splits import DEFAULT_FOLD_COUNT, count_max_folds
from tsvr_cli.training.config import NON_NEGATIVE, UNBOUNDED, Bounds, FitConfig
from tsvr_cli.training.feature_cache import FeatureCache
from tsvr_cli.training.memory import MemoryBudget
from tsvr_cli.training.preprocess import preprocess
from tsvr_cli.training.search import search_hyperparameters
from tsvr_cli.training.search_result import SearchResult

MIN_NEGATIVE_ROWS = 2  # a single negative prediction may only be a row of high leverage
MIN_UNDERSHOOT = 0.02  # below 0, in standard deviations of the target
# An accurate model of a target that reaches 0, such as a calibration line with blanks, scatters around 0 by its error.
MAX_ACCURATE_RMSE = 0.15  # in standard deviations of the target
NOISE_RMSE_MULTIPLE = 3
MAX_PILOT_ROWS, MIN_PILOT_ROWS, MAX_PILOT_ELEMENTS = 2000, 200, 200_000  # the pilot fit then takes milliseconds


def infer_common_bounds(dataset: Dataset, config: FitConfig) -> Bounds:
    """Return the bounds that apply to every model of `dataset`.

    The bounds are `config.clip` if it is set, and are otherwise inferred from a linear ridge regression.
    """
    if config.clip is not None:
        return config.clip
    # Negative predictions are unlikely if the target's minimum is over one standard deviation above 0.
    if config.transform == "log" or not 0 <= dataset.target.min() < dataset.target.std():
        return UNBOUNDED
    affordable_rows = MAX_PILOT_ELEMENTS * len(dataset) // max(dataset.features.size, 1)
    row_count = int(np.clip(affordable_rows, MIN_PILOT_ROWS, MAX_PILOT_ROWS))
    if row_count < len(dataset):
        dataset = dataset.take(np.sort(np.random.default_rng(0).choice(len(dataset), row_count, replace=False)))
    if count_max_folds(dataset) < DEFAULT_FOLD_COUNT:
        return UNBOUNDED
    pilot_config = FitConfig(lstsvr.ALGORITHM, memory=MemoryBudget(config.memory.limit_bytes))
    with register_listener(None):  # this search is not part of the displayed progress
        search = search_hyperparameters(FeatureCache(preprocess(dataset, pilot_config), pilot_config), pilot_config)
    return NON_NEGATIVE if _has_negative_predictions(search) else UNBOUNDED


def infer_bounds(dataset: Dataset, config: FitConfig, search: SearchResult) -> Bounds:
    """Return the bounds of one model of `dataset` under `config`, also using the held-out predictions of `search`."""
    if config.clip is None and dataset.target.min() >= 0 and _has_negative_predictions(search):
        return NON_NEGATIVE
    return infer_common_bounds(dataset, config)


def _has_negative_predictions(search: SearchResult) -> bool:
    if not search.has_validation:
        return False
    std, rmse = search.held_out_target.std(), np.sqrt(np.mean(search.errors**2))
    tolerance = max(MIN_UNDERSHOOT * std, NOISE_RMSE_MULTIPLE * rmse if rmse < MAX_ACCURATE_RMSE * std else 0)
    return int(np.count_nonzero(search.held_out_predictions < -tolerance)) >= MIN_NEGATIVE_ROWS
