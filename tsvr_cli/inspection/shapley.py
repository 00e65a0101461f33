"""Shapley values, which attribute the difference between a prediction and the base value to the feature columns.

The base value is the mean prediction over the background. The Shapley value of a column is its mean marginal
contribution when the columns of a background row b are replaced, in random order, by those of the explained row x.
Let Δ(b → x) be the contributions averaged over one permutation and its reverse (antithetic sampling). Δ is exact for
main effects and pairwise interactions.

Evaluating Δ between every background row and every x is too slow, so the estimator uses a few anchor rows a, which
are selected from the background by herding:

    φ(x) ≈ mean over a of Δ(a → x) + mean over b of Δ(b → an anchor).

The second term is computed once. With that term, the sum of the values and all main effects are exact.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from tsvr_cli.arrays import Array, IndexArray, Matrix
from tsvr_cli.backend.base import get_backend
from tsvr_cli.inspection.background import Background, predict_batches
from tsvr_cli.linalg.sparse import to_dense
from tsvr_cli.model.model import Model

MAX_BLOCK_ELEMENTS = 2**22
# The tolerance for the largest per-column sampling error, relative to the standard deviation of the predictions.
# The error of an individual Shapley value is then at most about 4 times this tolerance.
RELATIVE_ERROR_TOLERANCE = 0.012
INITIAL_ANCHOR_COUNT, MIN_ANCHOR_COUNT, MAX_ANCHOR_COUNT = 16, 4, 1024
MAX_EVALUATIONS_PER_ROW, MAX_CORRECTION_EVALUATIONS = 2**14, 2**18  # model evaluations
# At this count, the sampling error of the correction term is small relative to that of an explained row.
CORRECTION_PERMUTATIONS_PER_ANCHOR = 16
PILOT_ROW_COUNT = 12
QUADRATURE_NODE_COUNT = 32  # Gauss-Legendre quadrature is exact up to 64 columns, and accurate to rounding for more

type PredictFunction = Callable[[Array], Array]


def sample_permutations(rng: np.random.Generator, permutation_count: int, column_count: int) -> IndexArray:
    """Return each column's rank in permutations drawn from `rng`, of shape (`permutation_count`, `column_count`)."""
    return rng.random((permutation_count, column_count)).argsort(axis=1)


def compute_permutation_contributions(
    predict: PredictFunction,
    start_rows: Array,
    end_rows: Array,
    permutations: IndexArray,
    source_column_indices: IndexArray,
) -> Array:
    """Return each column's marginal contribution from `start_rows` to `end_rows`, with the shape of `permutations`.

    Each row of the result is the mean over one permutation and its reverse. `start_rows` and `end_rows` are encoded,
    and are broadcast to one row for each permutation. `source_column_indices` maps each encoded feature to its column.
    `predict` maps encoded rows to predictions.
    """
    permutation_count, column_count = permutations.shape
    start_rows, end_rows = (
        np.broadcast_to(rows, (permutation_count, len(source_column_indices))) for rows in (start_rows, end_rows)
    )
    # The first column_count steps replace the columns, and the remaining steps restore them in the same order.
    # Traversed backwards, the restoring steps are the replacement steps of the reversed permutation.
    predictions = np.empty((permutation_count, 2 * column_count + 1))
    for step_block in get_backend().split_blocks(2 * column_count, len(source_column_indices), MAX_BLOCK_ELEMENTS):
        steps = np.arange(step_block.start, step_block.stop)[:, None]
        for block in get_backend().split_blocks(
            permutation_count, len(steps) * len(source_column_indices), MAX_BLOCK_ELEMENTS
        ):
            ranks = permutations[block][:, None, source_column_indices]
            is_replaced = (ranks < steps) & (steps <= ranks + column_count)
            predictions[block, step_block] = predict(
                np.where(is_replaced, end_rows[block, None], start_rows[block, None])
            )
    predictions[:, -1] = predictions[:, 0]
    differences = np.diff(predictions, axis=1)
    return np.take_along_axis(differences[:, :column_count] - differences[:, column_count:], permutations, axis=1) / 2


class HerdingSampler:
    """A sampler whose every prefix approximately matches the moments of `features` (herding; Welling, 2009).

    The matched moments are the means and mean squares of each feature and of `predictions`, which account for most of
    the variation in pairwise interactions.
    """

    def __init__(self, features: Array, predictions: Array, rng: np.random.Generator) -> None:
        values = np.column_stack([features, predictions])
        # The lower bound on the scale limits the influence of rare categories.
        scales = np.append(np.maximum(features.std(axis=0), 0.5), predictions.std() or 1)
        values = (values - values.mean(axis=0)) / scales
        squares = np.minimum(values**2, 9) / 2
        self.embeddings = np.hstack([values, squares - squares.mean(axis=0)])
        self.costs = np.vecdot(self.embeddings, self.embeddings) / 2 + 1e-3 * rng.random(len(features))
        self.draw_counts = np.zeros(len(features))

    def draw_indices(self, sample_size: int) -> IndexArray:
        """Return the next `sample_size` row indices. No row repeats until all rows have been drawn equally often."""
        row_indices = np.empty(sample_size, np.intp)
        for i in range(sample_size):
            row_indices[i] = row_index = np.where(
                self.draw_counts == self.draw_counts.min(), self.costs, np.inf
            ).argmin()
            self.costs += self.embeddings @ self.embeddings[row_index]
            self.draw_counts[row_index] += 1
        return row_indices


@dataclass(frozen=True)
class Explanation:
    """Shapley values for a batch of rows. Each `prediction` equals `base` plus the row's sum of `contributions`."""

    prediction: Array
    base: float
    contributions: Array  # shape (row_count, column_count)


class Explainer:
    """An estimator of the Shapley values of `model` against `background`.

    The values of a row do not depend on the other rows in its batch. `relative_error` is the largest estimated sampling
    error of any column, divided by the standard deviation of the background predictions.
    """

    def __init__(self, model: Model, background: Background, seed: int = 0) -> None:
        self.model, self.background_rows, self.seed = model, background.encoded_features, seed
        self.source_column_indices, self.column_count = model.encoder.source_column_indices, len(model.schema.columns)
        self.predict: PredictFunction = partial(predict_batches, model)
        self.background_predictions = self.predict(self.background_rows)
        self.base_value, self.relative_error = float(self.background_predictions.mean()), 0.0
        if model.twin_functions.kernel is not None and not model.encoder.is_sparse:
            self._select_anchors()

    def __call__(self, features: Matrix) -> Explanation:
        """Return the predictions and Shapley values for the unencoded `features`."""
        model = self.model
        encoded_features = to_dense(model.encoder.transform(features))
        prediction = model.predict(features).prediction
        if model.twin_functions.kernel is None:
            contributions = self._explain_linear_model(encoded_features, prediction)
        elif model.encoder.is_sparse:
            contributions = np.array([self._explain_sparse_row(row) for row in encoded_features]).reshape(
                -1, self.column_count
            )
        else:
            contributions = (
                self._compute_anchor_contributions(encoded_features, slice(len(self.anchor_indices))) + self.correction
            )
        return Explanation(prediction, self.base_value, contributions + 0.0)

    def _explain_linear_model(self, encoded_features: Array, prediction: Array) -> Array:
        """Return the closed-form Shapley values of `encoded_features`.

        The values are rescaled proportionally where `prediction` or the base value is clipped.
        """
        sort_indices = np.argsort(self.source_column_indices, kind="stable")
        terms = ((encoded_features - self.background_rows) * self.model.twin_functions.coefficients.mean(axis=1))[
            :, sort_indices
        ]
        start_indices = np.searchsorted(self.source_column_indices[sort_indices], np.arange(self.column_count))
        terms = np.add.reduceat(terms, start_indices, axis=1)
        if self.model.is_logarithmic:
            terms = self.base_value * _compute_product_shapley_values(np.exp(np.clip(terms, -50, 50)))
        unclipped_totals, clipped_totals = terms.sum(axis=1), prediction - self.base_value
        is_clipped = np.isin(prediction, self.model.prediction_bounds) | (
            self.base_value in self.model.prediction_bounds
        )
        scales = np.divide(
            clipped_totals,
            unclipped_totals,
            out=np.ones(len(unclipped_totals)),
            where=is_clipped & (unclipped_totals != 0),
        )
        return terms * scales[:, None]

    def _explain_sparse_row(self, row: Array) -> Array:
        """Return the Shapley values of the encoded `row` under a sparse kernel model.

        For each background row, only the differing columns are permuted and only the non-zero columns are stored.
        """
        contributions, rng = np.zeros(self.column_count), np.random.default_rng(self.seed)
        for background_row in self.background_rows:
            differing_indices = np.unique(self.source_column_indices[row != background_row])
            nonzero_indices = np.flatnonzero((row != 0) | (background_row != 0))
            source_indices = np.searchsorted(differing_indices, self.source_column_indices[nonzero_indices]).clip(
                max=len(differing_indices) - 1
            )
            permutations = sample_permutations(
                rng, max(2 * INITIAL_ANCHOR_COUNT // len(self.background_rows), 1), len(differing_indices)
            )
            if len(differing_indices):
                predict = partial(predict_batches, self.model, column_indices=nonzero_indices)
                contributions[differing_indices] += compute_permutation_contributions(
                    predict,
                    background_row[None, nonzero_indices],
                    row[None, nonzero_indices],
                    permutations,
                    source_indices,
                ).mean(axis=0)
        return contributions / len(self.background_rows)

    def _select_anchors(self) -> None:
        """Double the anchor count until the error on pilot rows is within `RELATIVE_ERROR_TOLERANCE`, or up to a limit.

        The error of the mean of two half-sample estimates is estimated by half of their difference.
        """
        rng = np.random.default_rng(self.seed)
        budgeted_anchor_count = 2 ** np.floor(np.log2(MAX_EVALUATIONS_PER_ROW / 2 / self.column_count))
        max_anchor_count = int(np.clip(budgeted_anchor_count, MIN_ANCHOR_COUNT, MAX_ANCHOR_COUNT))
        sampler = HerdingSampler(self.background_rows, self.background_predictions, rng)
        self.permutations = sample_permutations(rng, max_anchor_count, self.column_count)
        pilot_rows = self.background_rows[rng.permutation(len(self.background_rows))[:PILOT_ROW_COUNT]]
        anchor_count = max(min(INITIAL_ANCHOR_COUNT, max_anchor_count // 8), MIN_ANCHOR_COUNT) // 2
        self.anchor_indices = sampler.draw_indices(anchor_count)
        estimate = self._compute_anchor_contributions(pilot_rows, slice(anchor_count))
        scale = float(self.background_predictions.std())
        while True:
            self.anchor_indices = np.concatenate([self.anchor_indices, sampler.draw_indices(anchor_count)])
            second_estimate = self._compute_anchor_contributions(pilot_rows, slice(anchor_count, None))
            anchor_count *= 2
            scale = scale or float(np.abs(estimate).max()) or 1.0
            self.relative_error = float(np.std((estimate - second_estimate) / 2, axis=0).max() / scale)
            estimate = (estimate + second_estimate) / 2
            if anchor_count >= max_anchor_count or (
                self.relative_error <= RELATIVE_ERROR_TOLERANCE and len(pilot_rows) >= PILOT_ROW_COUNT
            ):
                break
        self.correction = self._compute_correction(rng)

    def _compute_anchor_contributions(self, encoded_features: Array, anchor_slice: slice) -> Array:
        """Return the mean of Δ(a → x) over the anchors a in `anchor_slice`, for each row x of `encoded_features`."""
        anchors = self.background_rows[self.anchor_indices[anchor_slice]]
        permutations = self.permutations[: len(self.anchor_indices)][anchor_slice]
        start_rows, end_rows = (
            np.broadcast_to(rows, (len(encoded_features), *anchors.shape))
            for rows in (anchors, encoded_features[:, None])
        )
        flat_shape = (-1, encoded_features.shape[1])
        contributions = np.empty((len(encoded_features), self.column_count))
        for block in get_backend().split_blocks(len(encoded_features), anchors.size, MAX_BLOCK_ELEMENTS // 8):
            row_count = block.stop - block.start
            block_permutations = np.tile(permutations, (row_count, 1))
            block_contributions = compute_permutation_contributions(
                self.predict,
                start_rows[block].reshape(flat_shape),
                end_rows[block].reshape(flat_shape),
                block_permutations,
                self.source_column_indices,
            )
            contributions[block] = block_contributions.reshape(row_count, len(anchors), self.column_count).mean(axis=1)
        return contributions

    def _compute_correction(self, rng: np.random.Generator) -> Array:
        """Return the mean of Δ(b → an anchor) over the background rows b, which are shuffled with `rng`.

        The background rows and the anchors each partition one interval into equal segments. Overlapping segments are
        paired and weighted by the length of the overlap, so every row and every anchor has its exact total weight.
        Each anchor reuses its permutation, which cancels the bias that the permutation adds to every explained row.
        """
        row_count, anchor_count = len(self.background_rows), len(self.anchor_indices)
        contributions = np.zeros(self.column_count)
        breakpoints = np.union1d(np.arange(row_count + 1) * anchor_count, np.arange(anchor_count + 1) * row_count)
        permutation_count = min(
            MAX_CORRECTION_EVALUATIONS // (2 * self.column_count), CORRECTION_PERMUTATIONS_PER_ANCHOR * anchor_count
        )
        repeat_count = -(-permutation_count // len(breakpoints)) or 1
        anchor_by_segment = breakpoints[:-1] // row_count
        for _ in range(repeat_count):
            start_rows = self.background_rows[rng.permutation(row_count)[breakpoints[:-1] // anchor_count]]
            end_rows = self.background_rows[self.anchor_indices[anchor_by_segment]]
            contributions += np.diff(breakpoints) @ compute_permutation_contributions(
                self.predict, start_rows, end_rows, self.permutations[anchor_by_segment], self.source_column_indices
            )
        return contributions / (repeat_count * row_count * anchor_count)


def _compute_product_shapley_values(factors: Array) -> Array:
    """Return the Shapley values of the product Π a_j of each row a of `factors`, against a baseline of all ones.

    φ_j = (a_j - 1) ∫ Π_{k≠j} (1 + t (a_k - 1)) dt, integrated over t from 0 to 1 (Owen, 1972).
    """
    nodes, weights = np.polynomial.legendre.leggauss(QUADRATURE_NODE_COUNT)
    integrals = np.zeros(factors.shape)
    for t, weight in zip((nodes + 1) / 2, weights / 2, strict=True):
        interpolated_factors = 1 + t * (factors - 1)
        integrals += weight * interpolated_factors.prod(axis=1, keepdims=True) / interpolated_factors
    return integrals * (factors - 1)
