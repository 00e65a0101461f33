"""Error metrics for hyperparameter search and model comparison, and summaries of held-out predictions."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from tsvr_cli.arrays import Array
from tsvr_cli.data.dataset import Dataset

MAD_TO_STD = 1.4826  # the ratio of the standard deviation to the median absolute value of normal errors
OUTLIER_Z_SCORE = 4  # in robust standard deviations; normal errors exceed it once in 16,000 rows
ROBUST_OUTLIER_Z_SCORE = 2  # a robust algorithm is scored mainly on the inliers
# For a non-robust algorithm, the larger of this count and this fraction of the rows may be treated as outliers.
MAX_OUTLIER_COUNT, MAX_OUTLIER_FRACTION = 3, 0.005
# Outliers dominate the error if each contributes the first fraction of the total loss, and together the second.
MIN_ROW_LOSS_FRACTION, MIN_JOINT_LOSS_FRACTION = 0.05, 0.25
MAX_DOMINANT_ROWS = 5


@dataclass(frozen=True)
class Metric:
    """A weighted power mean of the absolute errors, in the units of the target.

    Above `huber_threshold`, the squared error is continued linearly, as in the Huber loss.
    """

    name: str
    power: int
    huber_threshold: float | None = None
    quantile: float | None = None  # if set, the metric is the pinball loss of this quantile

    @property
    def title(self) -> str:
        return self.name.upper()

    def compute_losses(self, errors: Array) -> Array:
        """Return the loss of each element of `errors`, before weighting and averaging."""
        if self.quantile is not None:
            return errors * (self.quantile - (errors < 0))
        absolute_errors = np.abs(errors)
        if self.huber_threshold is None or self.power == 1:
            return absolute_errors**self.power
        clipped_errors = np.minimum(absolute_errors, self.huber_threshold)
        return clipped_errors * (2 * absolute_errors - clipped_errors)

    def compute_score(self, errors: Array, weights: Array) -> Array:
        """Return the metric along the last axis of `errors`, which has the same length as `weights`."""
        return self.compute_score_from_sums(self.compute_losses(errors) @ weights, float(weights.sum()))

    def compute_score_from_sums(self, loss_sums: Array, total_weight: float) -> Array:
        """Return the metric for each of `loss_sums`, the weighted sums of losses over rows with `total_weight`."""
        return (loss_sums / total_weight) ** (1 / self.power)

    def huberize(self, errors: Array, is_robust: bool) -> Self:
        """Return this metric with its Huber threshold at the outlier threshold of `errors` from a reference model.

        This prevents a few outliers from determining which candidate is selected. Unless `is_robust`, the threshold is
        increased to limit the number of outliers.
        """
        absolute_errors = np.abs(errors)
        if is_robust:
            threshold = ROBUST_OUTLIER_Z_SCORE * estimate_robust_std(errors)
        else:
            max_outlier_count = max(MAX_OUTLIER_COUNT, int(MAX_OUTLIER_FRACTION * len(absolute_errors)))
            last_inlier_index = max(len(absolute_errors) - 1 - max_outlier_count, 0)
            max_inlier_error = float(np.partition(absolute_errors, last_inlier_index)[last_inlier_index])
            threshold = max(OUTLIER_Z_SCORE * estimate_robust_std(errors), max_inlier_error)
        return replace(self, huber_threshold=threshold or None)


def estimate_robust_std(errors: Array) -> float:
    """Estimate the standard deviation of the inliers among `errors` from the median absolute error.

    The result is at least 1/20 of the mean absolute error, so it is positive even if the median is 0.
    """
    absolute_errors, median_index = np.abs(errors), len(errors) // 2
    median_error = float(np.partition(absolute_errors, median_index)[median_index])
    return max(MAD_TO_STD * median_error, float(absolute_errors.mean()) / 20)


def make_pinball_metric(quantile: float) -> Metric:
    return Metric("pinball", 1, quantile=quantile)


RMSE, MAE = Metric("rmse", 2), Metric("mae", 1)
METRICS = {metric.name: metric for metric in (RMSE, MAE)}


@dataclass(frozen=True)
class Scores:
    """Scores of a set of predictions. An undefined score is None: R² of one row, or coverage without an interval."""

    rmse: float
    mae: float
    r2: float | None
    sse_sst: float | None
    ssr_sst: float | None
    bias: float  # the mean of prediction minus target
    coverage: float | None = None  # the weighted fraction of the targets that lie in their prediction interval
    width: float | None = None  # the mean width of the prediction interval


def compute_scores(target: Array, predictions: Array, weights: Array) -> Scores:
    """Return the scores of `predictions` against `target`, weighted by the row `weights`.

    `predictions` has shape (1, row_count), or (3, row_count) with the lower and upper interval limits in rows 1 and 2.
    """
    normalized_weights, errors = weights / weights.sum(), predictions[0] - target
    mean = normalized_weights @ target
    sse, sst, ssr = (float(normalized_weights @ values**2) for values in (errors, target - mean, predictions[0] - mean))
    r2, sse_sst, ssr_sst = (1 - sse / sst, sse / sst, ssr / sst) if np.ptp(target) > 0 else (None, None, None)
    rmse, mae, bias = map(
        float, (RMSE.compute_score(errors, weights), MAE.compute_score(errors, weights), normalized_weights @ errors)
    )
    scores = Scores(rmse, mae, r2, sse_sst, ssr_sst, bias)
    if len(predictions) == 1:
        return scores
    lower_limits, upper_limits = predictions[1:]
    coverage = float(normalized_weights @ ((lower_limits <= target) & (target <= upper_limits)))
    return replace(scores, coverage=coverage, width=float(normalized_weights @ (upper_limits - lower_limits)))


def find_dominant_rows(test_data: Dataset, errors: Array, metric: Metric) -> tuple[tuple[str, ...], float]:
    """Return the locations, such as "line 9", of the outliers that dominate `metric`, and their fraction of its loss.

    `errors` has one entry for each row of `test_data`. The result is ((), 0.0) if there are no such outliers, or if
    `test_data` has no line numbers.
    """
    losses = metric.compute_losses(errors) * test_data.row_weights
    is_outlier = np.abs(errors) > OUTLIER_Z_SCORE * estimate_robust_std(errors)
    if test_data.line_numbers is None or not is_outlier.any():
        return (), 0.0
    # Repeated cross-validation tests a row more than once, so the losses are summed by line number.
    line_numbers, inverse_indices = np.unique(test_data.line_numbers[is_outlier], return_inverse=True)
    loss_fractions = np.bincount(inverse_indices, losses[is_outlier]) / losses.sum()
    dominant_indices = [
        i for i in np.argsort(-loss_fractions)[:MAX_DOMINANT_ROWS] if loss_fractions[i] >= MIN_ROW_LOSS_FRACTION
    ]
    joint_fraction = float(loss_fractions[dominant_indices].sum())
    if joint_fraction < MIN_JOINT_LOSS_FRACTION:
        return (), 0.0
    return tuple(f"{test_data.row_noun} {line_numbers[i]}" for i in dominant_indices), joint_fraction
