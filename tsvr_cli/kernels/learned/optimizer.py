"""Fitting of the learned kernel, which is the sum of an additive, a Matérn-1/2 and a rational quadratic component:

    k(x, z) = φ(x)ᵀφ(z) + a exp(-‖(x - z) S‖) + b / (1 + ‖(x - z) T‖²),    S diagonal, T full.

The last two components use features that are partially warped toward their ranks. The additive component is fitted
first, and initializes the others. All hyperparameters then maximize the marginal likelihood of kernel least squares,
which penalizes complexity, under priors that keep them near their initial values on small data sets. Large data sets
are processed in mini-batches.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from tsvr_cli.arrays import Array, IndexArray
from tsvr_cli.backend.base import CPU_BACKEND, Backend, get_backend
from tsvr_cli.kernels.kernel import Kernel, KernelComponent
from tsvr_cli.kernels.learned.basis import MAX_QUANTILE_KNOTS, AdditiveBasis, choose_knot_budget, make_basis
from tsvr_cli.kernels.learned.bayesian_ridge import (
    AdditiveFit,
    compute_noise_weights,
    compute_outlier_weights,
    fit_additive_model,
)
from tsvr_cli.kernels.learned.likelihood import Hyperparameters, InitialEstimates, MarginalLikelihood
from tsvr_cli.parameters import Params
from tsvr_cli.preprocessing.encoder import FeatureGroup

MAX_SAMPLE_ROWS = 30_000  # sufficient to estimate a few hundred scales
MAX_FULL_BATCH_ROWS = 450  # a step on this many rows costs about as much as a step on two mini-batches
BATCH_ROWS = 288  # six blocks of the Cholesky factor, which fit in the cache of one core
# On a GPU, data of over MIN_DEVICE_BATCH_DATA_ROWS rows uses one large mini-batch in each step. On four tables of
# 13,500 to 44,000 rows, that gave 0.92 times the test RMSE of small batches, and at worst 1.04. Doubling it again
# was no more accurate, and took 40% longer.
DEVICE_BATCH_ROWS, MIN_DEVICE_BATCH_DATA_ROWS = 2048, 5000
# (maximum row count, steps for noisy data, steps for low-noise data). More steps did not decrease the error on 59 data
# sets.
STEP_COUNTS = ((MAX_FULL_BATCH_ROWS, 18, 18), (2000, 28, 28), (5000, 40, 80), (MAX_SAMPLE_ROWS, 64, 100))
NOISY_DATA_THRESHOLD = 0.3  # data is noisy if the additive fit leaves a larger fraction of the variance unexplained
BATCH_RESAMPLING_STEPS = 5  # batches are sampled for this many steps at once, during which neighbors change little
MAX_NEIGHBOR_POOL_ROWS = 3000  # the size of the random subset in which nearest neighbors are searched
MIN_NOISE_FRACTION = 0.005  # of the leave-one-out variance
IMPORTANCE_OFFSET = 0.3  # added to each relative importance, because a feature without a main effect may interact
MIN_IDENTIFIER_GAIN = 0.1  # the fraction of the additive fit's squared error that an identifier feature must explain
# With a smaller noise variance than this, the linear terms extend proportionally further beyond the training range.
EXTRAPOLATION_NOISE_THRESHOLD = 0.05
# An additive feature is pruned if its sum of squares over all rows is at most this fraction of the noise variance.
PRUNING_THRESHOLD = 0.01
# For each hyperparameter: the Adam learning rate, the precision of the prior centered on its initial value, and the
# precision of the small-sample prior, which is multiplied by effective_dimension / row_count. Without the small-sample
# prior, the metric overfits when there are few rows for each dimension.
OPTIMIZER_SETTINGS: dict[str, tuple[float, float | Array, float | Array]] = {
    "noise": (0.5, 0, 0),
    "weights": (0.42, np.array([0.2, 0.2, 1]), np.array([10.0, 10, 0])),
    "kind_weights": (0.34, 0.5, 0),
    "block_weights": (0.17, 2, 80),
    "component_scales": (0.17, 2, 0),
    "shared_scales": (0.2, 8, 320),
    "matern12_scales": (0.25, 10, 400),
    "rq_scales": (0.34, 10, 400),
    "mixing": (0.05, 200, 8000),
    "blend": (0.17, 0, 100),
}
# The small-sample prior is centered this far below the initial log weights of the interaction components.
SMALL_SAMPLE_LOG_WEIGHT_OFFSET = 2.5


@dataclass(frozen=True)
class LearnedKernel:
    """A learned kernel, with the ridge penalty and the row weights that were estimated with it."""

    kernel: Kernel
    ridge: float  # the noise variance, relative to the scale of the kernel
    outlier_weights: Array  # 1 for all rows except isolated outliers

    def make_kernel(self, params: Params) -> Kernel:
        """Return the kernel with every squared distance multiplied by `params["gamma"]`."""
        *radial_components, additive_component = self.kernel.components
        scaled_components = (
            replace(component, metric=component.metric * params["gamma"] ** 0.5) for component in radial_components
        )
        return replace(self.kernel, components=(*scaled_components, additive_component))


def learn_kernel(
    features: Array,
    target: Array,
    weights: Array,
    groups: Sequence[FeatureGroup],
    is_robust: bool,
    train_indices: IndexArray,
    backend: Backend = CPU_BACKEND,
) -> LearnedKernel:
    """Fit the kernel of `features` to `target` at the rows `train_indices`, or a random subset if there are too many.

    `weights` are the row weights, and each of `groups` contains the features that represent one variable. `is_robust`
    specifies whether the loss of the algorithm bounds the influence of outliers. The marginal likelihood is
    computed on `backend`, and the additive fit on the host.
    """
    rng = np.random.default_rng(0)
    sample_indices = rng.permutation(train_indices)[:MAX_SAMPLE_ROWS]
    sample, target = features[sample_indices], (target - target.mean()) / (target.std() or 1)
    basis = make_basis(
        sample if len(sample_indices) == MAX_SAMPLE_ROWS else features, groups, choose_knot_budget(len(features))
    )
    additive_features = np.empty((len(sample_indices), len(basis.kinds)))
    get_backend().run_blocks(
        lambda block: np.copyto(additive_features[block], basis.additive_map(sample[block])),
        get_backend().split_blocks(*additive_features.shape),
    )
    sample_target = target[sample_indices]
    fit = fit_additive_model(basis, additive_features, sample_target, weights[sample_indices], is_robust)
    predictions, leverage = _compute_held_out_predictions(features, sample_indices, basis, fit)
    # These weights depend on the target and would bias the mean of the final fit, so only kernel learning uses them.
    errors = target - predictions
    precisions = weights * compute_noise_weights(predictions, errors, leverage, is_robust)

    initial_estimates = _compute_initial_estimates(
        sample, groups, basis, additive_features, fit, sample_target - fit.loo_predictions
    )
    prior_std = np.sqrt(fit.block_variances[basis.block_indices])
    additive_features = np.multiply(additive_features, prior_std, dtype=np.float32)
    relative_variances = precisions.mean() / precisions[sample_indices]
    likelihood = MarginalLikelihood(
        sample, groups, basis, additive_features, sample_target, relative_variances, initial_estimates, backend
    )
    hyperparameters = optimize_hyperparameters(likelihood, rng)

    noise_variance = float(np.exp(hyperparameters["noise"])) + 1e-6
    additive_scales = likelihood.compute_additive_scales(hyperparameters)
    mean_squares = additive_scales**2 * likelihood.additive_mean_squares
    mean_diagonal = float(np.exp(hyperparameters["weights"][:2]).sum() + mean_squares.sum())
    is_retained = mean_squares * len(features) > PRUNING_THRESHOLD * noise_variance
    additive_map = basis.additive_map.rescale_basis(np.where(is_retained, prior_std * additive_scales, 0))
    additive_map = additive_map.extend_limits(max(1.0, EXTRAPOLATION_NOISE_THRESHOLD / fit.noise_variance))
    components = tuple(
        replace(component, weight=component.weight / mean_diagonal)
        for component in (*likelihood.make_components(hyperparameters), KernelComponent("additive", np.ones(1)))
    )
    warp = replace(likelihood.warp, blend=likelihood.warp.blend * hyperparameters["blend"]) if likelihood.warp else None
    ridge = max(noise_variance / mean_diagonal, 1e-8 * len(sample_indices))  # must exceed the rounding error
    # A robust loss already bounds the influence of outliers.
    outlier_weights = np.ones(len(target)) if is_robust else compute_outlier_weights(errors * np.sqrt(1 - leverage))
    kernel = Kernel(components, likelihood.origin, warp, additive_map)
    return LearnedKernel(kernel, float(weights.mean()) * ridge, outlier_weights)


def _compute_held_out_predictions(
    features: Array, sample_indices: IndexArray, basis: AdditiveBasis, fit: AdditiveFit
) -> tuple[Array, Array]:
    """Return the held-out prediction and the leverage of every row of `features`, from a `fit` to `sample_indices`.

    Rows in the sample get leave-one-out predictions. The other rows are predicted from the functions of `basis`, and
    have leverage 0.
    """
    predictions, leverage = np.zeros(len(features)), np.zeros(len(features))
    if len(sample_indices) < len(features):
        blocks = get_backend().split_blocks(len(features), len(basis.kinds))
        predictions = np.concatenate(
            get_backend().parallel_map(lambda block: basis.additive_map(features[block]) @ fit.coefficients, blocks)
        )
        predictions += (fit.loo_predictions - predictions[sample_indices]).mean()
    predictions[sample_indices], leverage[sample_indices] = fit.loo_predictions, fit.leverage
    return predictions, leverage


def _compute_initial_estimates(
    features: Array,
    groups: Sequence[FeatureGroup],
    basis: AdditiveBasis,
    additive_features: Array,
    fit: AdditiveFit,
    errors: Array,
) -> InitialEstimates:
    """Return initial scales that increase with the square root of the main effect of each of `groups` in `fit`.

    `additive_features` contains the functions of `basis` at the rows of `features`. The leave-one-out `errors` of `fit`
    are used to detect an identifier feature.
    """
    order = np.argsort(basis.group_indices, kind="stable")
    terms = additive_features[:2000, order] * fit.coefficients[order]
    start_indices = np.searchsorted(basis.group_indices[order], np.arange(len(groups)))
    effect_std = np.add.reduceat(terms, start_indices, axis=1).std(axis=0)
    variances = np.bincount(basis.group_indices[: features.shape[1]], features.var(axis=0))
    scales = np.sqrt(effect_std / (np.sqrt(np.mean(effect_std**2)) or 1) + IMPORTANCE_OFFSET)
    is_numeric = np.array([not group.is_indicator for group in groups]) & (variances > 0)
    scales[is_numeric] /= np.sqrt(variances[is_numeric])
    scales /= np.sqrt(scales**2 @ variances) or 1
    matern12_log_scales = np.zeros(len(groups))
    if identifier := _find_identifier_feature(features, groups, errors):
        group_index, spacing = identifier
        matern12_log_scales[group_index] = -np.log(spacing * scales[group_index])  # scales the spacing to 1
    return InitialEstimates(scales, matern12_log_scales, float(np.clip(fit.noise_variance, 1e-3, 1)))


def _find_identifier_feature(
    features: Array, groups: Sequence[FeatureGroup], errors: Array
) -> tuple[int, float] | None:
    """Find the numeric column of `features` for which rows with equal values best predict each other's `errors`.

    Such a feature acts as an identifier: for example, the length of a route identifies the route. Return its index in
    `groups` and the median spacing of its distinct values, or None if no feature reaches `MIN_IDENTIFIER_GAIN`.
    """
    best_identifier, min_loss = None, (1 - MIN_IDENTIFIER_GAIN) * errors @ errors
    for group_index, group in enumerate(groups if len(groups) < 200 else ()):
        if group.feature_count == 1 and not group.is_indicator:
            unique_values, inverse_indices, counts = np.unique(
                features[:, group.feature_slice.start], return_inverse=True, return_counts=True
            )
            if len(unique_values) > MAX_QUANTILE_KNOTS and np.mean(counts[inverse_indices] > 1) > 0.3:
                loo_sums = np.bincount(inverse_indices, errors)[inverse_indices] - errors
                residuals = errors - loo_sums / (counts[inverse_indices] - 0.5)
                if (loss := residuals @ residuals) < min_loss:
                    best_identifier, min_loss = (group_index, float(np.median(np.diff(unique_values)))), loss
    return best_identifier


def optimize_hyperparameters(likelihood: MarginalLikelihood, rng: np.random.Generator) -> Hyperparameters:
    """Return the hyperparameters that maximize the posterior of `likelihood`. `rng` samples the mini-batches.

    The optimizer is Adam (Kingma and Ba, 2015), with β1 = 0.7 and β2 = 0.9 because the step count is small.
    """
    initial_values, row_count = likelihood.make_initial_hyperparameters(), len(likelihood.target)
    hyperparameters = dict(initial_values)
    first_moments, second_moments = (dict.fromkeys(initial_values, np.zeros(())) for _ in range(2))
    small_sample_means = initial_values | {"weights": initial_values["weights"] - SMALL_SAMPLE_LOG_WEIGHT_OFFSET}
    is_noisy = likelihood.initial_estimates.unexplained_fraction > NOISY_DATA_THRESHOLD
    step_count = next(
        noisy_step_count if is_noisy else low_noise_step_count
        for max_rows, noisy_step_count, low_noise_step_count in STEP_COUNTS
        if row_count <= max_rows
    )
    pending_batches: list[list[IndexArray]] = []
    for step in range(1, step_count + 1):
        pending_batches = pending_batches or _sample_batches(likelihood, hyperparameters, rng)
        batches = pending_batches.pop()
        gradients = likelihood.backend.parallel_map(
            lambda batch: likelihood.compute_gradient(hyperparameters, batch), batches
        )
        decay_factor = min(1, 2.5 * (1 - (step - 1) / step_count))
        for name, (learning_rate, prior_precision, small_sample_precision) in OPTIMIZER_SETTINGS.items():
            value = hyperparameters[name]
            gradient = sum(batch_gradient[name] for batch_gradient in gradients) * row_count / sum(map(len, batches))
            gradient = gradient - prior_precision * (value - initial_values[name])
            scaled_precision = small_sample_precision * likelihood.effective_dimension / row_count
            gradient = gradient - scaled_precision * (value - small_sample_means[name])
            first_moments[name] = 0.7 * first_moments[name] + 0.3 * gradient
            second_moments[name] = 0.9 * second_moments[name] + 0.1 * gradient**2
            gradient_rms = np.sqrt(second_moments[name] / (1 - 0.9**step)) + 1e-9
            update = learning_rate * decay_factor * first_moments[name] / (1 - 0.7**step) / gradient_rms
            hyperparameters[name] = value + update
        hyperparameters["blend"] = np.clip(hyperparameters["blend"], 0, 1)
        # Repeated rows would make the noise variance converge to 0, so it has a lower bound.
        min_log_noise = np.log(MIN_NOISE_FRACTION * float(gradients[0]["loo_variance"]))
        hyperparameters["noise"] = np.maximum(hyperparameters["noise"], min_log_noise)
    return hyperparameters


def _sample_batches(
    likelihood: MarginalLikelihood, hyperparameters: Hyperparameters, rng: np.random.Generator
) -> list[list[IndexArray]]:
    """Return the mini-batches for each of the next `BATCH_RESAMPLING_STEPS` steps, or one full batch for small data.

    `rng` samples the batches from the rows of `likelihood`. Two thirds of a mini-batch are the nearest neighbors of a
    random row under `hyperparameters`, because a uniform sample is too sparse to resolve short length scales.
    """
    row_count = len(likelihood.target)
    if row_count <= MAX_FULL_BATCH_ROWS:
        return [[np.arange(row_count)]]
    batch_rows, batches_per_step, pool_rows = BATCH_ROWS, 2, MAX_NEIGHBOR_POOL_ROWS
    if not likelihood.backend.is_host and row_count > MIN_DEVICE_BATCH_DATA_ROWS:
        batch_rows, batches_per_step, pool_rows = DEVICE_BATCH_ROWS, 1, MAX_SAMPLE_ROWS
    pool_indices = rng.choice(row_count, min(row_count, pool_rows), replace=False)
    points = likelihood.warp_features(hyperparameters, pool_indices) * likelihood.compute_matern12_metric(
        hyperparameters
    )
    neighbor_count, centers = batch_rows * 2 // 3, points[: batches_per_step * BATCH_RESAMPLING_STEPS]
    distance_orders = np.argsort(np.vecdot(points, points) - 2 * centers @ points.T)
    batches = []
    for order in distance_orders:
        random_indices = rng.choice(order[neighbor_count:], batch_rows - neighbor_count, replace=False)
        batches.append(pool_indices[np.r_[order[:neighbor_count], random_indices]])
    return [batches[step::BATCH_RESAMPLING_STEPS] for step in range(BATCH_RESAMPLING_STEPS)]
