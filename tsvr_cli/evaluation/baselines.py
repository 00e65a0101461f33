"""Baseline predictors: the training mean and, for a time series, the naive and seasonal naive forecasts."""

import numpy as np

from tsvr_cli.data.dataset import Dataset
from tsvr_cli.evaluation.contamination import Contamination, select_training_rows
from tsvr_cli.evaluation.results import FoldResult, score_fold
from tsvr_cli.names import MEAN_BASELINE, NAIVE_BASELINE, SEASONAL_NAIVE_BASELINE
from tsvr_cli.selection.splits import Split
from tsvr_cli.timeseries.backtest import forecast_naive
from tsvr_cli.training.config import UNBOUNDED, FitConfig

# The training mean is titled "Constant" because a table column titled "Mean" suggests an average of other columns.
BASELINE_TITLES = {MEAN_BASELINE: "Constant", NAIVE_BASELINE: "Naive", SEASONAL_NAIVE_BASELINE: "Seasonal naive"}


def select_baselines(data: Dataset, is_comparison: bool) -> list[str]:
    """Return the baseline names for `data`. The training mean is included only if `is_comparison` is true."""
    naive_names = [NAIVE_BASELINE, SEASONAL_NAIVE_BASELINE] if data.series else []
    return [*naive_names, MEAN_BASELINE] if is_comparison else naive_names


def score_baselines(
    names: list[str], data: Dataset, split: Split, contamination: Contamination | None, config: FitConfig
) -> list[FoldResult]:
    """Score each baseline in `names` on `split` of `data`, with the outlier removal and explicit bounds of `config`.

    `contamination`, if given, adds noise to the training rows.
    """
    training_data, _ = select_training_rows(data, split, contamination, config.keep_outliers)
    bounds = config.clip or UNBOUNDED  # baselines of a non-negative target are non-negative without an inferred bound
    fold_results = []
    for name in names:
        predictions = np.full(
            len(split.test_indices), np.average(training_data.target, weights=training_data.row_weights)
        )
        steps_ahead = None
        if name != MEAN_BASELINE and data.series:
            period = data.series.seasonal_period if name == SEASONAL_NAIVE_BASELINE else 1
            predictions, test_cases = forecast_naive(period, training_data, data, split)
            steps_ahead = test_cases.steps_ahead
        clipped = np.clip(predictions, *bounds)[None]
        fold_results.append(score_fold(data, split, len(training_data), clipped, steps_ahead))
    return fold_results
