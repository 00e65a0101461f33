"""Standardization and log transformation of the target, and their inverses."""

from dataclasses import dataclass

import numpy as np

from tsvr_cli.arrays import Array
from tsvr_cli.data.dataset import Dataset
from tsvr_cli.errors import TsvrError
from tsvr_cli.preprocessing.encoder import compute_column_statistics
from tsvr_cli.text import format_count

MAX_LOG_VALUE = 700  # exp(700) is finite in double precision


@dataclass(frozen=True)
class TargetScaler:
    """Fitted transformation (y - center) / scale, where y is the target, or its logarithm if `is_logarithmic`."""

    center: float
    scale: float
    scaled_std: float  # the standard deviation of the transformed target: 1 unless --no-scale is given
    # With --no-scale, the mean of y. The problem is defined on the uncentered y, but solvers receive it centered.
    target_offset: float = 0.0
    is_logarithmic: bool = False

    def transform(self, target: Array) -> Array:
        return ((np.log(target) if self.is_logarithmic else target) - self.center) / self.scale

    def unscale_coefficients(self, coefficients: Array, offset: float = 0.0) -> Array:
        """Convert each row u = (w, b) of `coefficients` so that it predicts y + `offset`, not the scaled target."""
        coefficients = coefficients * self.scale
        coefficients[:, -1] += self.center + offset
        return coefficients

    def compute_bias_correction(self, target: Array, scaled_predictions: Array, weights: Array) -> Array:
        """Return the log-scale bias correction for each row of `scaled_predictions`, or 0 without a log transform.

        The correction makes the sum of the predictions equal that of `target`, under the row `weights`.
        """
        return (
            compute_log_bias_correction(target, scaled_predictions * self.scale + self.center, weights)
            if self.is_logarithmic
            else np.zeros(scaled_predictions.shape[:-1])
        )

    def inverse_transform(self, scaled_values: Array, offset: Array | float = 0.0) -> Array:
        """Convert `scaled_values` to the units of the target. `offset` is added before any exponentiation."""
        values = scaled_values * self.scale + self.center + offset
        return compute_clipped_exp(values) if self.is_logarithmic else values


def compute_clipped_exp(log_values: Array) -> Array:
    """Return exp(`log_values`), with the argument clipped to `MAX_LOG_VALUE` to prevent overflow."""
    return np.exp(np.minimum(log_values, MAX_LOG_VALUE))


def compute_log_bias_correction(target: Array, log_predictions: Array, weights: Array) -> Array:
    """Return the offset to `log_predictions` that makes the weighted sum of the predictions equal that of `target`.

    Without the offset, the exponential of a predicted logarithm estimates the median, which underestimates the mean.
    Both sums use the row `weights`.
    """
    # Clipping prevents one very large prediction from decreasing all the others.
    clipped_predictions = np.minimum(log_predictions, np.log(2 * float(target.max())))
    return np.log((target @ weights) / (np.exp(clipped_predictions) @ weights))


def fit_target_scaler(data: Dataset, should_standardize: bool, is_logarithmic: bool) -> TargetScaler:
    """Fit a scaler to the target of `data`, or to its logarithm if `is_logarithmic`.

    The scale is 1 unless `should_standardize`. Raise TsvrError if the logarithm or the variance is not finite.
    """
    name, target = data.schema.target_name, data.target
    if is_logarithmic and (nonpositive_count := np.count_nonzero(target <= 0)):
        raise TsvrError(
            f"--transform log requires a positive target, but {name!r} is <= 0 in "
            f"{format_count(int(nonpositive_count), 'row')}"
        )
    mean, std = compute_column_statistics((np.log(target) if is_logarithmic else target)[:, None], data.row_weights)[
        :2, 0
    ].tolist()
    if not np.isfinite(std):
        raise TsvrError(
            f"the variance of the target {name!r} overflows because its values are too large to square; "
            "rescale the target"
        )
    if should_standardize:
        return TargetScaler(mean, std or 1.0, 1.0, is_logarithmic=is_logarithmic)
    return TargetScaler(mean, 1.0, std or 1.0, mean, is_logarithmic)
