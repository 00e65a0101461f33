"""The fit of a forecaster: a regressor of lag features, and the growth of its interval with the horizon."""

from dataclasses import replace

import numpy as np

from tsvr_cli.arrays import Array
from tsvr_cli.data.dataset import Dataset
from tsvr_cli.errors import TsvrError
from tsvr_cli.model.model import Model
from tsvr_cli.selection.splits import DEFAULT_FOLD_COUNT, make_inner_splits
from tsvr_cli.timeseries.forecaster import Forecaster
from tsvr_cli.timeseries.lags import LaggedSeries, make_lagged_series
from tsvr_cli.training.config import FitConfig
from tsvr_cli.training.feature_cache import FitCache
from tsvr_cli.training.final_model import FitResult
from tsvr_cli.training.fit import fit_model
from tsvr_cli.training.memory import estimate_dataset_bytes
from tsvr_cli.training.refit import fit_fixed

MIN_MEASURED_HORIZON, MAX_MEASURED_HORIZON = 12, 200  # in steps
MAX_ORIGINS_PER_FOLD = 150  # more forecasts would mostly overlap
MEASURED_FOLD_COUNT = 3  # the last folds; the first have too few training rows to represent the model


def fit_regressor_or_forecaster(dataset: Dataset, config: FitConfig, fit_cache: FitCache) -> FitResult:
    """Call `fit_forecaster` if `dataset` is a time series, and `fit_model` otherwise, with `config` and `fit_cache`."""
    if dataset.series is None:
        return fit_model(dataset, config, fit_cache)
    return fit_forecaster(make_lagged_series(dataset, config.transform == "log"), config, fit_cache)


def fit_forecaster(lagged: LaggedSeries, config: FitConfig, fit_cache: FitCache) -> FitResult:
    """Fit a one-step-ahead model to `lagged` with `config`, and attach the history from which it forecasts.

    `fit_cache` holds the preprocessing and the features that consecutive fits share.
    """
    model, support_mask = fit_model(lagged.dataset, _make_regressor_config(lagged, config), fit_cache)
    history = lagged.history
    if config.interval_level:
        history = replace(history, interval_scales=_estimate_width_factors(lagged.source, model, config))
    return FitResult(replace(model, history=history), support_mask)


def _make_regressor_config(lagged: LaggedSeries, config: FitConfig) -> FitConfig:
    """Return `config` with memory reserved for `lagged.source`, and without the automatic log transform.

    The transform is disabled because the lags must be on the same scale as the fitted target.
    """
    config = config.reserve_memory(estimate_dataset_bytes(lagged.source))
    return config if config.transform == "log" else replace(config, transform="none")


def _refit_forecaster(dataset: Dataset, model: Model, config: FitConfig) -> Forecaster:
    """Return a forecaster of `dataset`, fitted under `config` with the hyperparameters and the bounds of `model`."""
    lagged = make_lagged_series(dataset, model.is_logarithmic)
    config = replace(_make_regressor_config(lagged, config), use_quadprog=False, clip=tuple(model.prediction_bounds))
    refitted = fit_fixed(lagged.dataset, config, model.record.params)
    return Forecaster(lagged.history, refitted.predict_point, model.is_logarithmic)


def _estimate_width_factors(dataset: Dataset, model: Model, config: FitConfig) -> Array:
    """Return the non-decreasing factor that widens the one-step interval of `model` at each horizon.

    It is the `config.interval_level` quantile of the absolute backtest errors on `dataset` at that horizon, divided by
    the quantile at horizon 1.
    """
    series, level = dataset.series, config.interval_level
    assert series is not None and level is not None
    horizon = min(
        max(series.horizon + dataset.gap_row_count, 2 * series.seasonal_period, MIN_MEASURED_HORIZON),
        MAX_MEASURED_HORIZON,
    )
    dataset = replace(dataset, gap_row_count=0)  # --gap only lengthens the horizon
    splits = make_inner_splits(dataset, DEFAULT_FOLD_COUNT, 1, 0)[-MEASURED_FOLD_COUNT:]
    horizon = min(horizon, max(len(splits[-1].test_indices) * 2 // 3, 1))
    steps = series.compute_steps(dataset.features)
    row_by_step = {step: index for index, step in enumerate(steps.tolist())}
    errors_by_fold, horizons_by_fold = [np.empty(0)], [np.empty(0)]
    for split in splits:
        try:
            forecaster = _refit_forecaster(dataset.take(split.compute_train_indices(dataset)), model, config)
        except TsvrError:  # an early fold may be shorter than the lags
            continue
        origins = np.sort(steps[split.test_indices])[:: 1 + len(split.test_indices) // MAX_ORIGINS_PER_FOLD]
        row_indices, row_origins = np.transpose(
            [
                (row_by_step[step], origin)
                for origin in origins.tolist()
                for step in range(origin, origin + horizon)
                if step in row_by_step
            ]
        )
        inputs = forecaster.make_rolling_inputs(dataset.features, dataset.target, row_indices, row_origins)
        errors_by_fold.append(np.abs(dataset.target[row_indices] - forecaster.predict(inputs.features)))
        horizons_by_fold.append(steps[row_indices] - row_origins + 1)
    errors, horizons = np.concatenate(errors_by_fold), np.concatenate(horizons_by_fold)
    errors_by_horizon = [errors[horizons == steps_ahead] for steps_ahead in range(1, horizon + 1)]
    quantiles = [np.quantile(values, level) if len(values) else 0.0 for values in errors_by_horizon]
    return np.maximum.accumulate(quantiles) / quantiles[0] if quantiles[0] else np.ones(1)
