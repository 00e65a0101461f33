"""Permutation importance and partial dependence of the feature columns of a model."""

from dataclasses import dataclass

import numpy as np

from tsvr_cli.arrays import Array, Matrix
from tsvr_cli.backend.base import get_backend
from tsvr_cli.data.dataset import Column
from tsvr_cli.inspection.background import predict_batches, select_background
from tsvr_cli.linalg.sparse import get_entry_row_indices, to_dense
from tsvr_cli.model.model import Model

IMPORTANCE_OPERATION_BUDGET = 6e10  # multiply-add operations, which take about two seconds
MAX_PERMUTATION_PAIRS = 4000  # pairs of a row and the donor row that supplies its permuted values
GRID_POINT_COUNT, MAX_DATE_GRID_POINTS, MAX_GRID_CATEGORIES = 60, 120, 10
MAX_PARTIAL_DEPENDENCE_ROWS = 150


def compute_permutation_importance(model: Model) -> dict[str, float]:
    """Return the permutation importance of each column of `model` by name, in descending order.

    The values are normalized to sum to 1. Importance measures the change in the predictions, not the change in the
    prediction error.
    """
    compute_scores = _compute_ablation_scores if model.encoder.is_sparse else _compute_permutation_scores
    scores = (
        _compute_linear_scores(model) if model.training_sample is None else compute_scores(model, model.training_sample)
    )
    fractions = scores / (scores.sum() or 1)
    return {model.schema.columns[j].name: float(fractions[j]) for j in np.argsort(-fractions, kind="stable")}


def _compute_linear_scores(model: Model) -> Array:
    """Return the standard deviation of each column's term in the linear `model`.

    A column's value, missing indicator and calendar features are nearly uncorrelated, so their variances are summed.
    """
    encoder, coefficients = model.encoder, model.twin_functions.coefficients.mean(axis=1)
    variances = np.zeros(len(model.schema.columns))
    variances[encoder.numeric_indices] = (
        coefficients[: len(encoder.numeric_indices)] * encoder.scale_factors * encoder.std
    ) ** 2
    missing_fractions = encoder.missing_fractions
    variances[encoder.numeric_indices[encoder.missing_indicator_indices]] += (
        coefficients[encoder.missing_indicator_slice] ** 2 * missing_fractions * (1 - missing_fractions)
    )
    for column_encoder, output_slice in zip(encoder.column_encoders, encoder.encoder_slices, strict=True):
        variances[column_encoder.column_index] += column_encoder.compute_term_std(coefficients[output_slice]) ** 2
    return np.sqrt(variances)


def _compute_permutation_scores(model: Model, sample: Array) -> Array:
    """Return the RMS change in the predictions of `model` when each column of the encoded `sample` is permuted."""
    column_count, source_column_indices = len(model.schema.columns), model.encoder.source_column_indices
    if not len(sample):
        return np.zeros(column_count)
    # An exponential costs about 100 multiply-add operations.
    operations_per_pair = column_count * max(len(model.twin_functions.coefficients), 1) * (sample.shape[1] + 100)
    pair_count = int(np.clip(IMPORTANCE_OPERATION_BUDGET / operations_per_pair, 16, MAX_PERMUTATION_PAIRS))
    rng = np.random.default_rng(0)
    # Concatenated permutations use all sample rows about equally often, both as recipients and as donors.
    repeats = range(-(-pair_count // len(sample)))
    recipient_rows, donor_rows = (
        sample[np.hstack([rng.permutation(len(sample)) for _ in repeats])[:pair_count]] for _ in range(2)
    )
    baseline_predictions = model.twin_functions(recipient_rows).mean(axis=1)

    def score_block(block: slice) -> Array:
        is_permuted = source_column_indices == np.arange(block.start, block.stop)[:, None, None]
        permuted_rows = np.where(is_permuted, donor_rows, recipient_rows).reshape(-1, recipient_rows.shape[1])
        predictions = model.twin_functions(permuted_rows).mean(axis=1)
        return np.sqrt(np.mean((predictions.reshape(-1, pair_count) - baseline_predictions) ** 2, axis=1))

    return np.concatenate(
        get_backend().parallel_map(score_block, get_backend().split_blocks(column_count, recipient_rows.size, 2**20))
    )


def _compute_ablation_scores(model: Model, sample: Matrix) -> Array:
    """Return each column's L2 norm of the changes in the predictions of `model` when each entry of `sample` is zeroed.

    This approximates permutation importance, because permuting a sparse column mostly swaps non-zeros with zeros.
    """
    nonzero_counts, column_count = np.diff(sample.indptr), len(model.schema.columns)
    cumulative_operations = np.cumsum(
        nonzero_counts * (nonzero_counts + 100.0 * len(model.twin_functions.coefficients))
    )
    sample = sample[: max(int(np.searchsorted(cumulative_operations, IMPORTANCE_OPERATION_BUDGET)), 1)]
    row_indices, baseline_predictions = get_entry_row_indices(sample), model.twin_functions(sample).mean(axis=1)
    sums_of_squares = np.zeros(column_count)
    for block in get_backend().split_blocks(len(row_indices), int(nonzero_counts.max(initial=1)), 2**21):
        ablated_rows, ablated_indices = sample[row_indices[block]], sample.indices[block]
        ablated_rows.data[ablated_rows.indices == ablated_indices[get_entry_row_indices(ablated_rows)]] = 0
        differences = model.twin_functions(ablated_rows).mean(axis=1) - baseline_predictions[row_indices[block]]
        sums_of_squares += np.bincount(
            model.encoder.source_column_indices[ablated_indices], differences**2, column_count
        )
    return np.sqrt(sums_of_squares)


@dataclass(frozen=True)
class PartialDependence:
    """The mean prediction over the background at each of the `grid_values` of `column`."""

    column: Column
    grid_values: Array  # for a categorical column, the codes of the most frequent categories
    predictions: Array
    observed_values: (
        Array  # the column's values in the background; empty if it is categorical or the model stores no sample
    )


def compute_partial_dependence(model: Model, column_index: int) -> PartialDependence:
    """Return the partial dependence of the predictions of `model` on the column at `column_index`."""
    encoder, column, background_rows = (
        model.encoder,
        model.schema.columns[column_index],
        select_background(model).encoded_features,
    )
    sample = background_rows[np.random.default_rng(0).permutation(len(background_rows))[:MAX_PARTIAL_DEPENDENCE_ROWS]]
    observed_values = np.empty(0)
    if column.kind == "category":
        category_encoder = next(
            candidate for candidate in encoder.category_encoders if candidate.column_index == column_index
        )
        frequencies = category_encoder.category_fractions[: len(column.categories)]
        category_count = min(MAX_GRID_CATEGORIES, np.count_nonzero(frequencies))
        grid = np.argsort(-frequencies, kind="stable")[:category_count].astype(float)
    else:
        numeric_index = int(np.searchsorted(encoder.numeric_indices, column_index))
        grid = _make_grid(column, encoder.minimum[numeric_index], encoder.maximum[numeric_index])
        if len(background_rows) > 1 and encoder.scale_factors[numeric_index]:
            observed_values = (
                background_rows[:, numeric_index] / encoder.scale_factors[numeric_index] + encoder.center[numeric_index]
            )
    # Over a long date range, each grid point is a 7-day mean, so that the weekday effect does not obscure the curve.
    has_weekday = any(
        calendar.column_index == column_index and calendar.has_weekday for calendar in encoder.calendar_encoders
    )
    window_days = 7 if has_weekday and np.ptp(grid) > GRID_POINT_COUNT else 1
    features = np.zeros((window_days * len(grid), len(model.schema.columns)))
    features[:, column_index] = (grid[:, None] + np.arange(window_days)).ravel()
    encoded_grid = to_dense(encoder.transform(features))[:, None]
    blocks = get_backend().split_blocks(len(features), sample.size, 2**22)
    means = [
        predict_batches(
            model, np.where(encoder.source_column_indices == column_index, encoded_grid[block], sample)
        ).mean(axis=1)
        for block in blocks
    ]
    return PartialDependence(column, grid, np.concatenate(means).reshape(-1, window_days).mean(axis=1), observed_values)


def _make_grid(column: Column, minimum: float, maximum: float) -> Array:
    """Return evenly spaced values of `column` from `minimum` to `maximum`. A long date range has an integer step."""
    if column.kind == "boolean":
        return np.array([0.0, 1.0])
    if column.kind == "date" and maximum - minimum > GRID_POINT_COUNT:
        return np.arange(minimum, maximum, np.ceil((maximum - minimum) / MAX_DATE_GRID_POINTS))
    return np.linspace(minimum, maximum, GRID_POINT_COUNT)
