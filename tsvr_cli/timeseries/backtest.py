"""Backtesting: the test rows of a fold are forecast one horizon at a time, from the targets before each origin."""

from dataclasses import replace

import numpy as np

from tsvr_cli.arrays import Array
from tsvr_cli.data.dataset import Dataset
from tsvr_cli.data.history import SeriesHistory
from tsvr_cli.data.series import forward_fill, scatter_to_grid
from tsvr_cli.selection.splits import Split
from tsvr_cli.timeseries.forecaster import Forecaster, ModelInputs


def make_backtest_inputs(forecaster: Forecaster, dataset: Dataset, split: Split) -> ModelInputs:
    """Return the model inputs that `forecaster` makes for the test rows of `split` in `dataset`.

    The steps of --gap before each horizon are forecast too.
    """
    series = forecaster.history.series
    steps = series.compute_steps(dataset.features)
    test_steps = steps[split.test_indices]
    origins = test_steps - (test_steps - test_steps.min()) % series.horizon - dataset.gap_row_count
    new_targets = np.where(steps >= forecaster.history.stop_step, dataset.target, np.nan)  # history has earlier steps
    return forecaster.make_rolling_inputs(dataset.features, new_targets, split.test_indices, origins)


def forecast_naive(lag: int, training: Dataset, dataset: Dataset, split: Split) -> tuple[Array, ModelInputs]:
    """Return the forecasts that repeat the value `lag` steps earlier, and their inputs.

    The forecast rows are the test rows of `split` in `dataset`, and `training` provides the history.
    """
    assert dataset.series is not None
    steps = dataset.series.compute_steps(training.features)
    values = forward_fill(scatter_to_grid(steps - steps.min(), training.target, int(np.ptp(steps)) + 1))
    history = SeriesHistory(replace(dataset.series, lags=(lag,)), dataset.schema, int(steps.min()), values, np.ones(1))
    inputs = make_backtest_inputs(Forecaster(history, lambda features: features[:, -1]), dataset, split)
    return inputs.features[:, -1], inputs
