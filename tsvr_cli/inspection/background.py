"""Selection of the background sample for model explanations, and prediction on arrays of encoded rows."""

from dataclasses import dataclass

import numpy as np

from tsvr_cli.arrays import Array, IndexArray, Matrix
from tsvr_cli.linalg.sparse import to_dense, to_sparse
from tsvr_cli.model.model import Model
from tsvr_cli.text import format_count

MAX_BACKGROUND_ROWS = 1000


@dataclass(frozen=True)
class Background:
    """The reference rows against which predictions are explained."""

    encoded_features: Array  # encoded, with shape (row_count, encoded_feature_count)
    description: str  # a noun phrase that describes the rows in reports


def select_background(model: Model, features: Matrix | None = None, seed: int = 0) -> Background:
    """Return a background sampled from the unencoded `features`, or from the training rows if `features` is None.

    The background of a linear model is the mean row, which determines its explanations. `seed` determines which rows of
    `features` are sampled for any other `model`.
    """
    row_noun, encoder = "training row" if features is None else "background row", model.encoder
    if model.training_sample is None:
        mean_row = encoder.feature_means if features is None else encoder.transform(features).mean(axis=0)
        return Background(mean_row[None], f"the average {row_noun}")
    if encoder.is_sparse and features is None:  # sparse rows share few non-zeros, so they are uninformative references
        return Background(np.zeros((1, encoder.feature_count)), "a row of zeros")
    sample, row_count = model.training_sample, model.record.row_count
    if features is not None:
        row_count, max_rows = features.shape[0], min(MAX_BACKGROUND_ROWS, max(2**24 // encoder.feature_count, 1))
        row_indices = np.sort(np.random.default_rng(seed).permutation(row_count)[:max_rows])
        sample = to_dense(encoder.transform(features[row_indices]))
    if not len(sample):
        return Background(encoder.feature_means[None], f"the average {row_noun}")
    return Background(
        sample,
        f"{'the' if len(sample) == row_count else f'{len(sample):,} of the'} {format_count(row_count, row_noun)}",
    )


def predict_batches(model: Model, encoded_features: Array, column_indices: IndexArray | None = None) -> Array:
    """Return predictions of shape (...) for `encoded_features` of shape (..., encoded_feature_count).

    For a sparse model, the last axis may hold only the columns at `column_indices`. The other columns are then 0.
    """
    matrix: Matrix = encoded_features.reshape(-1, encoded_features.shape[-1])
    matrix = to_sparse(matrix) if model.encoder.is_sparse else matrix
    if column_indices is not None:
        shape = matrix.shape[0], model.encoder.feature_count
        matrix = to_sparse((matrix.data, column_indices[matrix.indices], matrix.indptr), shape=shape)
    return model.predict_encoded(matrix).reshape(encoded_features.shape[:-1])
