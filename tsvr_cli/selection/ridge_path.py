"""Selection of the penalty of a ridge regression with a free bias, which is the pilot search's surrogate model.

For explicit features, one eigendecomposition gives the fit and its leave-one-out residuals for every penalty.
"""

from dataclasses import dataclass
from weakref import WeakKeyDictionary

import numpy as np

from tsvr_cli.arrays import Array
from tsvr_cli.backend.base import get_backend
from tsvr_cli.data.dataset import Dataset
from tsvr_cli.linalg.dense_operator import DenseOperator
from tsvr_cli.linalg.operator import IterativeOperator, LeaveOneOutOperator, PrimalOperator
from tsvr_cli.metrics import MAE, RMSE, Metric, estimate_robust_std
from tsvr_cli.selection.held_out import sample_loo_rows, should_use_ridge_path
from tsvr_cli.selection.splits import DEFAULT_FOLD_COUNT, has_independent_rows, make_inner_splits
from tsvr_cli.solvers.design import Design

HUBER_ITERATIONS = 8  # each approximately halves the remaining influence of outliers
HUBER_THRESHOLD = 1.5  # in median absolute residuals: about one standard deviation of normal noise
RIDGE_TIE_TOLERANCE = 1e-4  # relative to the error
ITERATIVE_TOLERANCE = 1e-2  # a relative duality gap; the score is then within about 0.5%
# Outliers make least squares select too large a ridge, so a robust regression mostly tries smaller multiples of it.
ROBUST_RIDGE_FACTORS = 4.0 ** np.arange(-6, 2)


class _Eigendecomposition:
    """Centered features R, rotated so that their weighted Gram matrix is diag(e). It does not depend on the target."""

    def __init__(self, operator: DenseOperator) -> None:
        gram, matrix = operator.gram, operator.matrix
        self.weights, self.total_weight, self.row_blocks = operator.weights, operator.total_weight, operator.row_blocks
        means = gram[-1, :-1] / self.total_weight
        eigenvalues, eigenvectors = np.linalg.eigh(gram[:-1, :-1] - self.total_weight * np.outer(means, means))
        self.eigenvalues = np.maximum(eigenvalues, 0)
        self.rotation = np.vstack([eigenvectors, -means @ eigenvectors]).astype(matrix.dtype)
        self.rotated = np.empty((operator.row_count, operator.coefficient_count - 1))
        get_backend().parallel_map(
            lambda block: np.copyto(self.rotated[block], matrix[block] @ self.rotation), self.row_blocks
        )
        self.min_ridge = self.eigenvalues.max(initial=1e-300) * (1e-8 if matrix.itemsize == 4 else 1e-14)
        self._cached_odds: dict[float, Array] = {}

    def invert_eigenvalues(self, ridges: Array) -> Array:
        """Return 1 / (e + ridge) for each of `ridges`. A ridge below the rounding error of e is raised to it."""
        return 1 / (self.eigenvalues + np.maximum(ridges, self.min_ridge)[:, None])

    def compute_leverage_odds(self, ridges: Array) -> Array:
        """Return h / (1 - h) for the leverages h at each of `ridges`, of shape (ridges, rows).

        The result of the first call is cached, because later searches mostly use a subset of its ridges.
        """
        if self._cached_odds.keys() >= set(ridges.tolist()):
            return np.array([self._cached_odds[ridge] for ridge in ridges.tolist()])
        inverses = self.invert_eigenvalues(ridges)
        variances = np.hstack(
            get_backend().parallel_map(lambda block: inverses @ np.square(self.rotated[block]).T, self.row_blocks)
        )
        leverages = self.weights * (variances + 1 / self.total_weight)
        odds = leverages / np.maximum(1 - leverages, 1e-12)
        self._cached_odds = self._cached_odds or dict(zip(ridges.tolist(), odds, strict=True))
        return odds


_decompositions: WeakKeyDictionary[DenseOperator, _Eigendecomposition] = WeakKeyDictionary()


class RidgePath:
    """Ridge regressions for any penalty: with the rotated features R, the fit is R diag(1 / (e + ridge)) RᵀSy."""

    def __init__(self, design: Design) -> None:
        self._weights, self._target, self._total_weight = design.weights, design.target, design.operator.total_weight
        self._decomposition = _decompositions.get(design.dense_operator) or _Eigendecomposition(design.dense_operator)
        _decompositions[design.dense_operator] = self._decomposition
        self._rotated = self._decomposition.rotated

    def compute_loo_residuals(self, ridges: Array, is_robust: bool = False) -> Array:
        """Return the leave-one-out residuals for `ridges`, of shape (ridges, rows), exact unless `is_robust`."""
        odds, threshold = self._decomposition.compute_leverage_odds(ridges), None
        if is_robust:
            coefficients, intercepts, threshold = self._fit_huber(ridges, odds)
        else:
            coefficients, intercepts = self._fit(ridges, self._target[None])
        return _correct_for_leverage(self._target - coefficients @ self._rotated.T - intercepts, odds, threshold)

    def predict(self, features: Array, ridges: Array, is_robust: bool = False) -> Array:
        """Return the predictions for the rows of `features`, of shape (ridges, rows).

        Each of `ridges` gives a Huber fit if `is_robust`, and a least-squares fit otherwise.
        """
        if is_robust:
            coefficients, intercepts, _ = self._fit_huber(ridges, self._decomposition.compute_leverage_odds(ridges))
        else:
            coefficients, intercepts = self._fit(ridges, self._target[None])
        return coefficients @ (features @ self._decomposition.rotation).T + intercepts

    def _fit(self, ridges: Array, targets: Array) -> tuple[Array, Array]:
        means = (targets @ self._weights / self._total_weight)[:, None]
        moments = ((targets - means) * self._weights) @ self._rotated
        return self._decomposition.invert_eigenvalues(ridges) * moments, means

    def _fit_huber(self, ridges: Array, odds: Array) -> tuple[Array, Array, Array]:
        """Return the coefficients, intercepts and thresholds of a Huber regression for each of `ridges`.

        Each iteration refits to the previous fit plus its residuals, clipped to the threshold. The threshold is
        estimated from leave-one-out residuals, using the leverage `odds` of shape (ridges, rows).
        """
        coefficients, intercepts = self._fit(ridges, self._target[None])
        threshold, sample = None, slice(None, None, 1 + len(self._target) // 1000)
        for iteration in range(HUBER_ITERATIONS):
            fitted = coefficients @ self._rotated.T + intercepts
            residuals = self._target - fitted
            if iteration % 2 == 0:
                magnitudes = np.abs(_correct_for_leverage(residuals[:, sample], odds[:, sample], threshold))
                median_index = magnitudes.shape[1] // 2
                threshold = HUBER_THRESHOLD * np.partition(magnitudes, median_index, axis=1)[:, median_index, None]
            assert threshold is not None
            clipped = np.minimum(np.maximum(residuals, -threshold), threshold)
            coefficients, intercepts = self._fit(ridges, fitted + clipped)
        assert threshold is not None
        return coefficients, intercepts, threshold


def _correct_for_leverage(residuals: Array, odds: Array, threshold: Array | None) -> Array:
    """Return the leave-one-out residuals r + r h / (1 - h), for r = `residuals` and h / (1 - h) = `odds`.

    With a Huber `threshold`, the second term uses the clipped residual, and is divided by the fraction of inliers.
    """
    if threshold is None:
        return residuals * (1 + odds)
    inlier_fraction = np.maximum(np.mean(np.abs(residuals) <= threshold, axis=1, keepdims=True), 0.5)
    return residuals + np.minimum(np.maximum(residuals, -threshold), threshold) * odds / inlier_fraction


@dataclass(frozen=True)
class RidgeScore:
    """A ridge and its held-out error."""

    error: float
    ridge: float
    noise: float  # the typical size of a held-out error
    metric: Metric  # with a Huber threshold estimated from the held-out errors
    ridge_path: RidgePath | None


def make_kernel_ridge_grid(weights: Array) -> Array:
    return 2.0 ** (np.arange(-18, 9) + round(np.log2(weights.mean())))


def select_ridge(
    design: Design, outline: Dataset, ridges: Array, metric: Metric, seed: int, is_robust: bool = False
) -> RidgeScore:
    """Return the best of `ridges` for `design` by the Huber form of `metric`, preferring the largest among ties.

    `outline` has the rows' groups and order, and `seed` determines any folds. With `is_robust`, the regression uses the
    Huber loss and is scored by its mean absolute error.
    """
    if design.operator.is_iterative:
        return _select_ridge_iteratively(design, outline, ridges, metric, seed, is_robust)
    path = RidgePath(design) if has_independent_rows(outline) else None
    splits = [] if path else make_inner_splits(outline, DEFAULT_FOLD_COUNT, 1, seed)
    folds = [
        (RidgePath(design.take(split.compute_train_indices(outline))), design.take(split.test_indices))
        for split in splits
    ]
    weights = design.weights if path else np.concatenate([test.weights for _, test in folds])

    def compute_errors(ridges: Array, is_robust: bool) -> Array:
        if path:
            return path.compute_loo_residuals(ridges, is_robust)
        return np.hstack(
            [test.target - fold.predict(test.dense_operator.matrix, ridges, is_robust) for fold, test in folds]
        )

    errors = compute_errors(ridges, is_robust=False)
    if is_robust:
        least_squares_ridge = ridges[MAE.compute_score(errors, weights).argmin()]
        ridges = np.unique(np.clip(least_squares_ridge * ROBUST_RIDGE_FACTORS, ridges.min(), ridges.max()))
        errors = compute_errors(ridges, is_robust=True)
    huber_metric = metric.huberize(errors[MAE.compute_score(errors, weights).argmin()], is_robust)
    scores = (MAE if is_robust else huber_metric).compute_score(errors, weights)
    best_index = np.flatnonzero(scores <= scores.min() * (1 + RIDGE_TIE_TOLERANCE))[-1]
    noise = (
        estimate_robust_std(errors[best_index]) if is_robust else float(RMSE.compute_score(errors[best_index], weights))
    )
    return RidgeScore(float(scores.min()), float(ridges[best_index]), noise, huber_metric, path)


def score_ridge(
    design: Design, outline: Dataset, ridge: float, metric: Metric, seed: int, is_robust: bool
) -> RidgeScore:
    """Return the held-out score of one `ridge`. The operator of `design` must have a direct solver.

    `outline` has the rows' groups and order, and `seed` determines the held-out rows. The result holds `metric` with a
    Huber threshold. With `is_robust`, the score is the mean absolute error.
    """
    if should_use_ridge_path(design):
        return select_ridge(design, outline, np.array([ridge]), metric, seed, is_robust)
    if has_independent_rows(outline):
        assert isinstance(design.operator, LeaveOneOutOperator)
        row_indices = sample_loo_rows(design.row_count, seed)
        errors = design.operator.compute_loo_residuals(design.target, ridge, row_indices)
    else:
        split = make_inner_splits(outline, DEFAULT_FOLD_COUNT, 1, seed)[-1]
        fold, row_indices = design.restrict_to_rows(split.compute_train_indices(outline)), split.test_indices
        coefficients = fold.operator.make_ridge_solver(np.array([[ridge]]), free_bias=True)(fold.moment[None])
        errors = design.target[row_indices] - design.operator.matmat(coefficients, row_indices)[0]
    return _score_errors(errors, design.weights[row_indices], ridge, metric, is_robust)


def _score_errors(errors: Array, weights: Array, ridge: float, metric: Metric, is_robust: bool) -> RidgeScore:
    error = float((MAE if is_robust else RMSE).compute_score(errors, weights))
    noise = estimate_robust_std(errors) if is_robust else error
    return RidgeScore(error, ridge, noise, metric.huberize(errors, is_robust), None)


def _select_ridge_iteratively(
    design: Design, outline: Dataset, ridges: Array, metric: Metric, seed: int, is_robust: bool
) -> RidgeScore:
    """Try every second value of `ridges` on one fold of `design`, until the error stops decreasing.

    The ridges are solved in decreasing order, with warm starts. `outline` and `seed` determine the fold. The result
    holds `metric` with a Huber threshold. The error is the MAE if `is_robust`, and otherwise the RMSE.
    """
    split = make_inner_splits(outline, DEFAULT_FOLD_COUNT, 1, seed)[-1]
    fold, test_indices = design.restrict_to_rows(split.compute_train_indices(outline)), split.test_indices
    operator, weights, test_target = fold.operator, design.weights[test_indices], design.target[test_indices]
    assert isinstance(operator, IterativeOperator) and isinstance(operator, PrimalOperator)
    squared_norms = operator.gram_diagonal[:-1]
    max_ridge = max(64 * squared_norms @ squared_norms / (squared_norms.sum() or 1), ridges[0])
    coefficients = None
    scores: list[RidgeScore] = []
    for ridge in ridges[ridges <= max_ridge][::-2].tolist():
        coefficients = operator.solve_iteratively(
            fold.target, np.array([[ridge]]), True, fold.moment[None], coefficients, ITERATIVE_TOLERANCE
        )
        errors = test_target - operator.matmat(coefficients, test_indices)[0]
        scores.append(_score_errors(errors, weights, ridge, metric, is_robust))
        # Once the ridge no longer dominates most columns, a gain below 0.1% indicates convergence.
        min_gain = 1e-3 if ridge < np.mean(squared_norms) else 0
        if len(scores) > 1 and scores[-1].error > scores[-2].error * (1 - min_gain):
            break
    return min(scores, key=lambda score: score.error)
