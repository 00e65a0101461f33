"""Target encoding of high-cardinality categories, as random effects in a ridge regression on the other features X.

With Z the category indicators, the effects a minimize ‖y - Xβ - Za‖² + ‖β‖² + λ‖a‖². ZᵀZ is diagonal, so a can be
eliminated: with D = (ZᵀZ + λ)⁻¹ and M = ZᵀX,

    (XᵀX - MᵀDM + I) β = Xᵀy - MᵀD Zᵀy,    a = D Zᵀ(y - Xβ).
"""

from dataclasses import replace

import numpy as np

from tsvr_cli.arrays import Array, IndexArray
from tsvr_cli.backend.base import get_backend
from tsvr_cli.data.dataset import Dataset
from tsvr_cli.linalg.dense_operator import DenseOperator
from tsvr_cli.preprocessing.categories import to_category_indices
from tsvr_cli.preprocessing.encoder import FeatureEncoder

SHRINKAGE_GRID = 2.0 ** np.arange(-8, 13)  # candidates for λ, in units of rows
MAX_VALIDATION_ROWS = 50_000  # sufficient to select one scalar
FOLD_COUNT = 5
MAX_COVARIATE_COUNT = 2000  # with more columns than this, or than half the row count, X is only an intercept


def fit_target_encoders(encoder: FeatureEncoder, encoded: Array, data: Dataset, target: Array) -> FeatureEncoder:
    """Return `encoder` with its category effects fitted to the standardized `target` on the rows of `data`.

    The target-encoded columns of `encoded` are overwritten with out-of-fold effects. An effect estimated from the
    target of the same row would leak it, and appear more predictive in training than on new rows.
    """
    if not encoder.target_encoders:
        return encoder
    start_index = encoder.encoder_slices[len(encoder.one_hot_encoders)].start
    weights = data.row_weights / data.row_weights.mean()
    covariates = encoded[:, : start_index if start_index <= min(MAX_COVARIATE_COUNT, len(data) / 2) else 0]
    design_matrix = np.ones((len(data), covariates.shape[1] + 1))
    np.subtract(covariates, covariates.mean(axis=0), out=design_matrix[:, :-1])
    operator, unit_ids = DenseOperator(design_matrix, weights), data.split_group_ids
    fold_indices = np.random.default_rng(0).permutation(unit_ids.max() + 1)[unit_ids] % FOLD_COUNT
    target_encoders, fitted_terms = list(encoder.target_encoders), np.zeros((len(encoder.target_encoders), len(data)))
    # Backfitting: each column is fitted to the partial residuals of the other target-encoded columns.
    for _ in range(1 if len(target_encoders) == 1 else 3):
        for k, target_encoder in enumerate(target_encoders):
            effect_count = len(target_encoder.effects)
            category_indices = to_category_indices(data.features[:, target_encoder.column_index], effect_count - 1)
            residuals, shrinkage = _fit_mixed_model(
                operator, category_indices, effect_count, target - fitted_terms.sum(axis=0) + fitted_terms[k]
            )
            bin_indices = category_indices * FOLD_COUNT + fold_indices
            residual_sums, weight_sums = (
                np.bincount(bin_indices, values, effect_count * FOLD_COUNT).reshape(effect_count, FOLD_COUNT)
                for values in (weights * residuals, weights)
            )
            effects = residual_sums.sum(axis=1) / (weight_sums.sum(axis=1) + shrinkage)
            out_of_fold_effects = (residual_sums.sum(axis=1)[:, None] - residual_sums) / (
                weight_sums.sum(axis=1)[:, None] - weight_sums + shrinkage
            )
            target_encoders[k], fitted_terms[k] = replace(target_encoder, effects=effects), effects[category_indices]
            encoded[:, start_index + k] = out_of_fold_effects[category_indices, fold_indices]
    return replace(encoder, target_encoders=tuple(target_encoders))


def _fit_mixed_model(
    operator: DenseOperator, category_indices: IndexArray, effect_count: int, target: Array
) -> tuple[Array, float]:
    """Return the residuals y - Xβ, and the λ that minimizes the leave-one-out error of the category effects.

    `operator` stores X and the row weights, and `target` is y. `category_indices` assigns each row to one of
    `effect_count` effects.
    """
    weights, shrinkage = operator.weights, 1.0
    category_weights, rhs = (
        np.bincount(category_indices, weights, effect_count),
        operator.weighted_rmatmat(target[None]),
    )
    column_sums = np.array(
        [np.bincount(category_indices, weights * column, effect_count) for column in operator.matrix.T]
    )
    validation_slice = slice(None, None, 1 + len(target) // MAX_VALIDATION_ROWS)
    for _ in range(2):
        shrunken_means = column_sums / (category_weights + shrinkage)
        schur_complement = operator.compute_hessians(np.ones((1, 1)), free_bias=True) - shrunken_means @ column_sums.T
        coefficients = (
            get_backend()
            .factorize_cholesky(schur_complement)
            .solve(rhs - shrunken_means @ np.bincount(category_indices, weights * target, effect_count))
        )
        residuals = target - operator.matmat(coefficients)[0]
        residual_sums = np.bincount(category_indices, weights * residuals, effect_count)
        loo_sums = (residual_sums[category_indices] - weights * residuals)[validation_slice]
        loo_weights = (category_weights[category_indices] - weights)[validation_slice]
        loo_effects = loo_sums / (loo_weights + SHRINKAGE_GRID[:, None])
        loo_losses = (residuals[validation_slice] - loo_effects) ** 2 @ weights[validation_slice]
        shrinkage = float(SHRINKAGE_GRID[np.argmin(loo_losses)])
    return residuals, shrinkage
