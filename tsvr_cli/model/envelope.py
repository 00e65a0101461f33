"""A limit on how far a polynomial or exponential model may deviate from its own linear trend."""

from dataclasses import dataclass

import numpy as np

from tsvr_cli.arrays import Array
from tsvr_cli.backend.base import get_backend

# The margin is MIN_MARGIN + MARGIN_GAIN √(rows / features) / (1 - R²), in ranges of the training deviations, so it is
# in effect unlimited for a relation that the data determines. On 70 small public tables, it reduced the worst RMSE
# of `poly` from 5 standard deviations of the target to that of the linear model.
MIN_MARGIN, MARGIN_GAIN = 0.25, 0.01
TREND_RIDGE = 0.01  # per row; collinear features then get no large coefficients of opposite sign
MAX_TREND_ROWS = 1000


@dataclass(frozen=True)
class Envelope:
    """A prediction f(x) is damped so that f(x) - xᵀ `trend_coefficients` stays between the two `offsets`."""

    trend_coefficients: Array
    offsets: Array

    def damp_predictions(self, predictions: Array, encoded: Array) -> Array:
        trend = encoded @ self.trend_coefficients
        return np.clip(predictions, trend + self.offsets[0], trend + self.offsets[1])


def fit_envelope(encoded: Array, fitted: Array, unexplained_fraction: float) -> Envelope:
    """Fit the envelope of `fitted`, the predictions for the `encoded` training rows.

    `unexplained_fraction` is the held-out 1 - R².
    """
    sample = slice(None, None, 1 + len(fitted) // MAX_TREND_ROWS)
    scales = np.maximum(encoded.std(axis=0), 1e-300)
    features = (encoded[sample] - encoded[sample].mean(axis=0)) / scales
    features[:, np.ptp(encoded[sample], axis=0) == 0] = 0
    response, is_wide = fitted[sample] - fitted[sample].mean(), features.shape[1] > len(features)
    gram = features @ features.T if is_wide else features.T @ features
    solve = get_backend().factorize_cholesky((gram + TREND_RIDGE * len(features) * np.eye(len(gram)))[None]).solve
    coefficients = (solve(response[None]) @ features if is_wide else solve(response[None] @ features))[0] / scales
    deviations = fitted - encoded @ coefficients
    margin = MIN_MARGIN + MARGIN_GAIN * np.sqrt(len(encoded) / encoded.shape[1]) / max(unexplained_fraction, 1e-12)
    extent = max(np.ptp(deviations), 1e-6 * np.ptp(fitted))
    return Envelope(coefficients, np.array([deviations.min() - margin * extent, deviations.max() + margin * extent]))
