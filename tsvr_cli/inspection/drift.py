"""Detection of prediction-time feature values that lie outside their training range."""

from dataclasses import dataclass

import numpy as np

from tsvr_cli.arrays import Array, Matrix
from tsvr_cli.data.dataset import Column
from tsvr_cli.linalg.sparse import to_dense, to_sparse
from tsvr_cli.model.model import Model

# Distances outside the training range, as fractions of that range. Rows from the training distribution rarely exceed
# RANGE_TOLERANCE. Dates use a smaller tolerance because their distribution has no tails.
RANGE_TOLERANCE, DATE_RANGE_TOLERANCE = 0.1, 0.01
# Of m new rows, about 2m / (n + 1) lie outside the range of n training rows. A much larger count indicates drift.
DRIFT_FACTOR, MIN_DRIFT_ROWS = 8, 5
# A sparse column with a lower ratio of standard deviation to range has too few non-zeros to estimate its range.
MIN_SPARSE_STD_RATIO = 0.05


@dataclass(frozen=True)
class Extrapolation:
    """A summary of the values of `column` outside its training range, which is `training_min` to `training_max`."""

    column: Column
    row_count: int  # the number of rows outside the training range
    farthest_value: float  # the value farthest from the training range
    training_min: float
    training_max: float


class DriftMonitor:
    """An accumulator that compares batches of rows with the training ranges of the numeric features of `model`."""

    def __init__(self, model: Model) -> None:
        self.model, encoder = model, model.encoder
        self.row_count, self.out_of_range_counts = 0, np.zeros(len(encoder.numeric_indices), int)
        self.minima, self.maxima = encoder.minimum.copy(), encoder.maximum.copy()

    def update(self, features: Matrix) -> None:
        """Add a batch of unencoded `features` to the out-of-range counts and the running minima and maxima."""
        encoder = self.model.encoder
        self.row_count += features.shape[0]
        if encoder.is_sparse:
            features = to_sparse(features)
            column_indices, values = features.indices, features.data
        else:
            numeric_features = features[:, encoder.numeric_indices] if encoder.category_encoders else to_dense(features)
            row_indices, column_indices = np.nonzero(
                (numeric_features < encoder.minimum) | (numeric_features > encoder.maximum)
            )
            values = numeric_features[row_indices, column_indices]
        is_out_of_range = (values < encoder.minimum[column_indices]) | (values > encoder.maximum[column_indices])
        self.out_of_range_counts += np.bincount(
            column_indices[is_out_of_range], minlength=len(self.out_of_range_counts)
        )
        np.minimum.at(self.minima, column_indices[is_out_of_range], values[is_out_of_range])
        np.maximum.at(self.maxima, column_indices[is_out_of_range], values[is_out_of_range])

    def find_extrapolations(self) -> list[Extrapolation]:
        """Return the features with one value far outside their training range, or with many values outside it.

        The result is sorted by descending distance from the range, relative to the width of the range.
        """
        model, encoder = self.model, self.model.encoder
        training_minima, training_maxima, ranges = encoder.minimum, encoder.maximum, encoder.maximum - encoder.minimum
        lower_excess, upper_excess = training_minima - self.minima, self.maxima - training_maxima
        excess: Array = np.maximum(lower_excess, upper_excess)
        expected_count = 2 * self.row_count / (model.record.row_count + 1)
        has_drift = self.out_of_range_counts >= max(
            MIN_DRIFT_ROWS, min(DRIFT_FACTOR * expected_count, self.row_count / 2)
        )
        # The time column of a series contributes only calendar features, and its stored standard deviation is 0.
        is_monitored = (
            encoder.std > MIN_SPARSE_STD_RATIO * ranges if encoder.is_sparse else (encoder.std > 0) | (ranges == 0)
        )
        extrapolations = []
        for j in np.flatnonzero(is_monitored & (self.out_of_range_counts > 0)).tolist():
            column = model.schema.columns[encoder.numeric_indices[j]]
            tolerance = DATE_RANGE_TOLERANCE if column.kind == "date" else RANGE_TOLERANCE
            if has_drift[j] or excess[j] > ranges[j] * tolerance:
                farthest_value = self.minima[j] if lower_excess[j] > upper_excess[j] else self.maxima[j]
                extrapolation = Extrapolation(
                    column,
                    int(self.out_of_range_counts[j]),
                    *map(float, (farthest_value, training_minima[j], training_maxima[j])),
                )
                extrapolations.append((excess[j] / (ranges[j] or 1), extrapolation))
        return [extrapolation for _, extrapolation in sorted(extrapolations, key=lambda pair: -pair[0])]
