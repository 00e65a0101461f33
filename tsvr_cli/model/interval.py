"""A prediction interval whose ends are functions of the features and of the prediction."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from tsvr_cli.arrays import Array
from tsvr_cli.kernels.kernel import Kernel
from tsvr_cli.preprocessing.encoder import FeatureEncoder

RANGE_TOLERANCE = 1e-9  # relative to a feature's training range
MIN_END_DISTANCE = 0.05  # in local error scales; the interval then contains the prediction, and its ends cannot cross


@dataclass(frozen=True)
class IntervalBasis:
    """The bounded basis functions on which the shape of an interval depends."""

    directions: Array  # of shape (features, directions)
    knots: Array  # a row for the prediction, then one for each direction
    kernel: Kernel | None
    landmarks: Array
    whitening: Array  # maps the kernel values at `landmarks` to Nyström features

    def __call__(self, encoded: Array, predictions: Array) -> Array:
        """Return the basis functions at the rows of `encoded`, whose predicted values are `predictions`.

        The columns are clipped linear splines of `predictions` and of the projections, Nyström features, and a
        constant.
        """
        projections, widths = np.column_stack([predictions, encoded @ self.directions]), np.diff(self.knots)
        axes, segments = np.nonzero(widths > 0)
        splines = np.clip((projections[:, axes] - self.knots[axes, segments]) / widths[axes, segments], 0, 1)
        nystrom_features = (
            self.kernel.matmat(encoded, self.landmarks, self.whitening) if self.kernel else splines[:, :0]
        )
        return np.column_stack([splines, nystrom_features, np.ones(len(predictions))])


@dataclass(frozen=True)
class IntervalShape:
    """Linear models of the log scale of the error, and of its lower and upper quantile in units of that scale."""

    log_scale_coefficients: Array
    log_scale_bounds: Array
    quantile_coefficients: Array

    def predict_scale(self, basis: Array) -> Array:
        return np.exp(np.clip(basis @ self.log_scale_coefficients, *self.log_scale_bounds))

    def predict_distances(self, basis: Array) -> Array:
        """Return the uncalibrated distances from the prediction to the lower and upper end, of shape (2, rows).

        `basis` contains the values of the `IntervalBasis` functions at each row.
        """
        quantiles = self.quantile_coefficients @ basis.T
        return self.predict_scale(basis) * np.maximum(quantiles * [[-1], [1]], MIN_END_DISTANCE)


@dataclass(frozen=True)
class ConformalInterval:
    """An interval shape, scaled so that it covers the fraction `level` of held-out targets."""

    level: float
    calibration_row_count: int
    basis: IntervalBasis
    shape: IntervalShape
    conformal_quantile: float  # in the units of the target
    min_width: float  # applies if the model has a finite bound; 0 before format 5
    should_widen_outside_range: bool  # False before format 5

    def compute_distances(self, encoded: Array, prediction: Array) -> Array:
        """Return the distances from `prediction` to the interval's lower and upper end, of shape (2, rows).

        `encoded` contains the encoded features of the predicted rows.
        """
        return self.conformal_quantile * self.shape.predict_distances(self.basis(encoded, prediction))

    def clip_ends(self, low: Array, high: Array, bounds: Array) -> tuple[Array, Array]:
        """Clip the interval ends `low` and `high` to `bounds`.

        Errors are 0 where targets lie at a bound, but the width must not be 0.
        """
        low, high = np.clip(low, *bounds), np.clip(high, *bounds)
        if np.isfinite(bounds).any():
            high = np.minimum(np.maximum(high, low + self.min_width), bounds[1])
            low = np.maximum(np.minimum(low, high - self.min_width), bounds[0])
        return low, high


def widen_outside_range(
    distances: Array, encoded: Array, prediction: Array, encoder: FeatureEncoder, predict: Callable[[Array], Array]
) -> Array:
    """Return `distances`, increased for the rows of `encoded` that have a feature outside its range in `encoder`.

    `predict` evaluates the model f on encoded rows, and `prediction` is f(`encoded`). `encoder` stores the training
    range of each feature.

    For a row x at the distance d from the nearest point c in range, in multiples of each feature's range, the result is
    (1 + d) (distances + |f(x) - q(x)|). The factor covers the error of a fitted slope. q is the parabola through f(c),
    f(c - s) and f(c - 2s), with x = c + t s. So the second term is 0 for a linear model, and large for a kernel whose
    trend does not continue outside the range.
    """
    low, high = ((end - encoder.center) * encoder.scale_factors for end in (encoder.minimum, encoder.maximum))
    features, extents = encoded[:, : len(low)], high - low
    excess = np.where(extents > 0, features - np.clip(features, low, high), 0)
    relative_excess = np.abs(excess) / np.where(extents > 0, extents, 1)
    row_indices = np.flatnonzero(relative_excess.max(axis=1, initial=0) > RANGE_TOLERANCE)
    if not len(row_indices):
        return distances
    t = np.maximum(2 * relative_excess[row_indices].max(axis=1), 1)  # two steps s then stay within the range
    points = np.tile(encoded[row_indices], (3, 1, 1))
    points[:, :, : len(low)] -= excess[row_indices] * (1 + np.arange(3)[:, None] / t)[:, :, None]
    f0, f1, f2 = predict(points.reshape(-1, encoded.shape[1])).reshape(3, -1)
    parabola = f0 + t * (f0 - f1) + t * (t + 1) / 2 * (f0 - 2 * f1 + f2)
    widened = distances.copy()
    widened[:, row_indices] += np.abs(prediction[row_indices] - parabola)
    widened[:, row_indices] *= 1 + np.linalg.norm(relative_excess[row_indices], axis=1)
    return widened
