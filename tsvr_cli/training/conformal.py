"""Locally adaptive conformal prediction intervals.

A gamma regression models the scale of the held-out errors, and two TPISVR quantile regressions model their skewness.
Each error is scored against a shape that was fitted without it, and the conformal quantile of these scores scales the
interval to the requested coverage.
"""

from dataclasses import replace
from math import ceil

import numpy as np

from tsvr_cli.algorithms import tpisvr
from tsvr_cli.arrays import Array, IndexArray, Matrix
from tsvr_cli.backend.base import get_backend
from tsvr_cli.data.dataset import Dataset
from tsvr_cli.kernels.feature_maps import make_explicit_kernel_map
from tsvr_cli.kernels.kernel import Kernel, make_rbf_kernel
from tsvr_cli.kernels.nystrom import LandmarkLimits
from tsvr_cli.linalg.sparse import is_sparse
from tsvr_cli.model.interval import ConformalInterval, IntervalBasis, IntervalShape
from tsvr_cli.selection.splits import DEFAULT_FOLD_COUNT, count_max_folds, make_inner_splits
from tsvr_cli.solvers.design import Design
from tsvr_cli.solvers.solve import solve_inexact

MAX_CALIBRATION_ROWS = 20_000
BASIS_SAMPLE_ROWS = 2000
SCALE_RIDGES = np.array([1e6, 1000, 200, 40, 8, 1.5])  # from the simplest model to the most complex
QUANTILE_RIDGES = (1e6, 100, 20, 4, 1)
LOG_SCALE_BOUNDS = (-8, 4)  # relative to the mean absolute error
MIN_SKEWNESS_GROUPS = 100  # with fewer groups, the skewness of the errors is sampling noise
VARIANCE_BOUND_ALPHA = 0.3  # the probability that the variance between groups exceeds its upper confidence bound
KNOT_QUANTILES = (0.002, 0.1, 0.3, 0.5, 0.7, 0.9, 0.998)
MIN_RELATIVE_WIDTH = 0.25  # at a bound, in mean absolute errors: narrow relative to other intervals, but not a point
MAX_LANDMARKS = 64
MAX_DIRECTIONS = 32


def fit_conformal_interval(
    dataset: Dataset,
    features: Matrix,
    row_indices: IndexArray,
    predictions: Array,
    level: float,
    kernel: Kernel | None,
    seed: int,
) -> ConformalInterval:
    """Return an interval with coverage `level`, from the held-out `predictions` of the rows `row_indices`.

    `features` are the encoded features of `dataset`. `kernel`, if given, defines the distance between rows. `seed`
    determines the folds on which the interval's shape is fitted.
    """
    max_rows = max(MAX_CALIBRATION_ROWS, ceil(20 / (1 - level)))
    sample = np.random.default_rng(0).permutation(len(row_indices))[:max_rows]
    row_indices, predictions = row_indices[sample], predictions[sample]
    basis = _fit_basis(features[row_indices[:BASIS_SAMPLE_ROWS]], predictions, kernel)
    errors, weights = dataset.target[row_indices] - predictions, dataset.row_weights[row_indices]
    weights = weights / weights.mean()
    mean_absolute_error = np.abs(errors).mean() or 1e-12 * (dataset.target.std() or 1)
    signs = np.ones(len(row_indices))
    if dataset.groups is not None and len(np.unique(dataset.groups)) < MIN_SKEWNESS_GROUPS:
        signs[1::2] = -1  # the rows are shuffled, so this makes the interval symmetric
    design = Design.from_matrix(
        basis(features[row_indices], predictions), signs * errors / mean_absolute_error, weights
    )
    shape, scores = _cross_fit_shape(design, _make_shape_folds(dataset.take_without_features(row_indices), seed), level)
    corrected_level = min(level * (1 + 1 / len(row_indices)), 1)
    quantile = float(np.quantile(scores, corrected_level, weights=weights, method="inverted_cdf"))
    if dataset.groups is not None:
        quantile *= _compute_group_inflation(errors, scores, dataset.groups[row_indices], weights)
    return ConformalInterval(
        level,
        len(row_indices),
        basis,
        shape,
        conformal_quantile=float(quantile * mean_absolute_error),
        min_width=float(MIN_RELATIVE_WIDTH * mean_absolute_error),
        should_widen_outside_range=True,
    )


def _cross_fit_shape(design: Design, folds: list[IndexArray], level: float) -> tuple[IntervalShape, Array]:
    """Return the mean of the folds' shapes, and the nonconformity score of each row under its fold's shape.

    The target of `design` is the errors, and `folds` holds the test indices of each fold. `level` is the coverage of
    the interval.
    """
    errors, basis, weights, backend = design.target, design.dense_operator.matrix, design.weights, get_backend()
    train_indices = [np.setdiff1d(np.arange(design.row_count), test_indices) for test_indices in folds]

    def predict_held_out(coefficients_by_fold: Array) -> Array:
        predictions = np.empty((*coefficients_by_fold.shape[1:-1], design.row_count))
        for test_indices, coefficients in zip(folds, coefficients_by_fold, strict=True):
            predictions[..., test_indices] = coefficients @ basis[test_indices].T
        return predictions

    scale_coefficients = np.array(backend.parallel_map(_fit_log_scales, list(map(design.take, train_indices))))
    log_scales = np.clip(predict_held_out(scale_coefficients), *LOG_SCALE_BOUNDS)
    scale_index = _select_simplest_model(log_scales + np.abs(errors) * np.exp(-log_scales), weights)
    log_scale_bounds = np.quantile(log_scales[scale_index], [0.002, 0.998])
    scaled_errors = errors / np.exp(np.clip(log_scales[scale_index], *log_scale_bounds))

    tail = (1 - level) / 2
    lower_problems = [tpisvr.make_lower_problem(1, c=1 / ridge, nu=tail / ridge) for ridge in QUANTILE_RIDGES]
    problems = [problem for lower in lower_problems for problem in (lower, lower.with_negated_target())]

    def fit_quantiles(indices: IndexArray) -> Array:
        fold_design = Design.from_matrix(basis, scaled_errors, weights).take(indices)
        coefficients = solve_inexact(fold_design, problems, noise=2.0, iteration_count=40, should_optimize_bias=True)
        return coefficients.reshape(len(lower_problems), 2, -1)

    quantile_coefficients = np.array(backend.parallel_map(fit_quantiles, train_indices))
    residuals, levels = scaled_errors - predict_held_out(quantile_coefficients), np.array([[tail], [1 - tail]])
    pinball_losses = np.maximum(levels * residuals, (levels - 1) * residuals).sum(axis=1)
    quantile_coefficients = quantile_coefficients[:, _select_simplest_model(pinball_losses, weights)]
    scale_coefficients = scale_coefficients[:, scale_index]

    scores = np.empty(design.row_count)
    for test_indices, fold_scale, fold_quantiles in zip(folds, scale_coefficients, quantile_coefficients, strict=True):
        below, above = IntervalShape(fold_scale, log_scale_bounds, fold_quantiles).predict_distances(
            basis[test_indices]
        )
        scores[test_indices] = np.maximum(-errors[test_indices] / below, errors[test_indices] / above)
    return IntervalShape(scale_coefficients.mean(axis=0), log_scale_bounds, quantile_coefficients.mean(axis=0)), scores


def _fit_log_scales(design: Design) -> Array:
    """Return the coefficients of a gamma regression of abs(`design.target`), one row for each of SCALE_RIDGES.

    The link is logarithmic. The method is damped Fisher scoring, whose information matrix is the Gram matrix.
    """
    absolute_errors, ridges = np.abs(design.target), SCALE_RIDGES[:, None]
    solve = design.operator.make_ridge_solver(ridges, free_bias=True)
    coefficients = np.zeros((len(ridges), design.coefficient_count))
    for _ in range(25):
        log_scales = np.clip(design.operator.matmat(coefficients), *LOG_SCALE_BOUNDS)
        gradient = design.operator.weighted_rmatmat(np.minimum(absolute_errors * np.exp(-log_scales), 8) - 1)
        gradient[:, :-1] -= ridges * coefficients[:, :-1]
        coefficients += 0.5 * solve(gradient)
    return coefficients


def _select_simplest_model(losses: Array, weights: Array) -> int:
    """Return the index of the first row of `losses` whose mean is within half a standard error of the minimum.

    `weights` holds the weight of each column of `losses`.
    """
    excess = (losses - losses[np.argmin(losses @ weights)]) * weights
    return int(np.argmax(excess.mean(axis=1) <= 0.5 * excess.std(axis=1) / np.sqrt(len(weights))))


def _compute_group_inflation(errors: Array, scores: Array, groups: IndexArray, weights: Array) -> float:
    """Return the factor that widens the interval for the uncertainty of a variance estimated from few groups.

    `groups` and `weights` give the group and the weight of each of `errors`. The variance of `errors` is distributed as
    a χ² with ν degrees of freedom (Satterthwaite), and is raised to its upper confidence bound. If a fraction ρ of it
    lies between G groups, ν = (G - 1)/ρ². Heteroscedasticity of the nonconformity `scores` between the groups decreases
    ν further.
    """
    from scipy.special import chdtri

    groups = np.unique(groups, return_inverse=True)[1]
    group_weights = np.bincount(groups, weights)
    fractions = group_weights / group_weights.sum()
    group_means = np.bincount(groups, weights * errors) / group_weights
    between_fraction = fractions @ group_means**2 / (np.average(errors**2, weights=weights) or 1)
    variances = np.bincount(groups, weights * np.minimum(scores, np.quantile(scores, 0.99)) ** 2) / group_weights
    heteroscedasticity = fractions @ (variances / (fractions @ variances or 1) - 1) ** 2 / 2
    effective_count = 1 / (fractions @ fractions)
    degrees_of_freedom = max(effective_count - 1, 1) / np.clip(max(between_fraction**2, heteroscedasticity), 1e-6, 1)
    return float(np.sqrt(degrees_of_freedom / chdtri(degrees_of_freedom, 1 - VARIANCE_BOUND_ALPHA)))


def _fit_basis(sample: Matrix, predictions: Array, kernel: Kernel | None) -> IntervalBasis:
    """Return the basis functions of the interval's shape. `sample` holds the rows of the first `predictions`.

    `kernel` defines the distance between rows, and None selects an RBF kernel.
    """
    if is_sparse(sample):  # sparse rows have no principal directions or neighborhoods, so only the prediction is used
        knots = np.quantile(predictions, KNOT_QUANTILES, method="nearest")[None]
        return IntervalBasis(np.empty((sample.shape[1], 0)), knots, None, np.empty(0), np.empty(0))
    std = sample.std(axis=0)
    inverse_std = (std > 1e-12 * np.abs(sample).max(axis=0)) / np.maximum(std, 1e-300)
    if len(std) <= MAX_DIRECTIONS:
        directions = np.diag(inverse_std)
    else:
        components = np.linalg.svd((sample - sample.mean(axis=0)) * inverse_std, full_matrices=False).Vh
        directions = inverse_std[:, None] * components[:MAX_DIRECTIONS].T
    projections = np.column_stack([predictions[: len(sample)], sample @ directions])
    knots = np.quantile(projections, KNOT_QUANTILES, axis=0, method="nearest").T
    if kernel is not None:  # only its distance-based components, which are bounded, with weights that sum to 1
        kernel = kernel.without_additive()
        total_weight = sum(component.weight for component in kernel.components)
        normalized = tuple(
            replace(component, weight=component.weight / total_weight) for component in kernel.components
        )
        kernel = replace(kernel, components=normalized)
    else:
        kernel = make_rbf_kernel(0.5 / len(std), sample)
        kernel = replace(
            kernel, components=(replace(kernel.components[0], metric=kernel.components[0].metric * inverse_std),)
        )
    feature_map = make_explicit_kernel_map(sample, kernel, LandmarkLimits(MAX_LANDMARKS, tolerance=1e-3), "features")
    expansion = feature_map.to_expansion(np.eye(feature_map.operator.coefficient_count)[:-1] * 2)
    assert expansion.landmarks is not None
    return IntervalBasis(directions, knots, kernel, expansion.landmarks, expansion.coefficients)


def _make_shape_folds(outline: Dataset, seed: int) -> list[IndexArray]:
    """Return the test indices of each fold of `outline`. Unordered rows are shuffled with `seed` + 1.

    Groups and runs of ordered rows stay together, which prevents leakage.
    """
    if outline.order_keys is not None:
        return np.array_split(np.argsort(outline.order_keys, kind="stable"), min(DEFAULT_FOLD_COUNT, len(outline)))
    if count_max_folds(outline) < 2:
        outline = replace(outline, groups=None)
    return [split.test_indices for split in make_inner_splits(outline, DEFAULT_FOLD_COUNT, 1, seed + 1)]
