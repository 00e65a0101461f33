"""Preprocessing of a training set: feature encoding, target scaling and the choice of a log transform.

Every statistic is computed from the training rows alone.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from time import perf_counter

import numpy as np

from tsvr_cli.arrays import Array, IndexArray, Matrix
from tsvr_cli.backend.base import get_backend
from tsvr_cli.data.dataset import Dataset, count_nonzeros, should_encode_as_sparse
from tsvr_cli.kernels.learned.basis import choose_knot_budget, make_basis
from tsvr_cli.kernels.learned.bayesian_ridge import fit_additive_model
from tsvr_cli.linalg.sparse import to_dense
from tsvr_cli.metrics import Metric
from tsvr_cli.parameters import PilotEstimates
from tsvr_cli.preprocessing.encoder import FeatureEncoder, FeatureGroup, fit_encoder
from tsvr_cli.preprocessing.target import TargetScaler, compute_log_bias_correction, fit_target_scaler
from tsvr_cli.preprocessing.target_encoding import fit_target_encoders
from tsvr_cli.training.config import FitConfig
from tsvr_cli.training.memory import DataShape, estimate_dataset_bytes
from tsvr_cli.training.planner import plan_fit

RARE_CATEGORY_ROWS = 10  # an effect estimated from fewer rows adds over 10% to the noise variance
LOG_TEST_ROWS, LOG_TEST_KNOTS = 3000, 250  # enough to decide, in a few hundredths of a second
MIN_LOG_RANGE_RATIO = 2  # max / min of the target; over a narrower range the logarithm is nearly linear
MIN_LOG_Z_SCORE = 2  # the full kernel is more flexible than the additive test model, and gains less from a logarithm


@dataclass(frozen=True)
class TrainingSet:
    """A dataset with its fitted transformers, its encoded features and its scaled target."""

    dataset: Dataset
    encoder: FeatureEncoder
    target_scale: TargetScaler
    design_matrix: Matrix  # the encoded features, followed by a column of ones unless sparse
    target: Array
    initial_estimates: PilotEstimates  # from summary statistics only; the pilot search replaces the ridge and the noise
    seconds: float  # the time that preprocessing took
    source: Dataset  # `dataset` before its duplicate rows were merged
    source_to_dataset: IndexArray | slice = field(default_factory=lambda: slice(None))  # the row of each source row

    def __len__(self) -> int:
        return len(self.dataset)

    @property
    def features(self) -> Matrix:
        return self.design_matrix if self.encoder.is_sparse else self.design_matrix[:, :-1]

    @property
    def shape(self) -> DataShape:
        return DataShape(
            len(self), self.encoder.feature_count, self.design_matrix.nnz if self.encoder.is_sparse else None
        )

    @property
    def weights(self) -> Array:
        return self.dataset.row_weights

    @property
    def source_bytes(self) -> int:
        """The memory of `source`, if that is a separate dataset."""
        return 0 if self.source is self.dataset else estimate_dataset_bytes(self.source)

    def estimate_log_offset(self, scaled_predictions: Array, target: Array, weights: Array, metric: Metric) -> Array:
        """Return the retransformation offset of each row of `scaled_predictions`, or 0 without a log transform.

        The offset is estimated from `target` and the row `weights`. Only a squared `metric` requires an offset. Other
        metrics estimate a quantile, which the exponential preserves.
        """
        if metric.power != 2:
            return np.zeros(scaled_predictions.shape[:-1])
        return self.target_scale.compute_bias_correction(target, scaled_predictions, weights)

    def sample_rows(self, size: int, seed: int) -> IndexArray:
        """Return the sorted indices of at most `size` rows, drawn without replacement using the random `seed`."""
        if size >= len(self):
            return np.arange(len(self))
        return np.sort(np.random.default_rng(seed).choice(len(self), size, replace=False))

    def can_share_encoding(self, dataset: Dataset) -> bool:
        """Return whether `dataset`, another target of the same table, has the same encoded features."""
        has_same_rows = self.dataset.features is dataset.features and np.array_equal(self.weights, dataset.row_weights)
        return has_same_rows and not self.encoder.target_encoders


def preprocess(dataset: Dataset, config: FitConfig, shared: TrainingSet | None = None) -> TrainingSet:
    """Encode and scale `dataset`. The result does not depend on `config.algorithm`.

    `shared` is a training set whose encoding is reused; `shared.can_share_encoding(dataset)` must hold.
    """
    start_time = perf_counter()
    encoder, target_scale, estimates = fit_transformers(dataset, config, shared.encoder if shared else None)
    if shared:
        matrix = shared.design_matrix
    else:
        matrix = (
            encoder.transform(dataset.features)
            if encoder.is_sparse
            else encoder.transform_with_intercept(to_dense(dataset.features))
        )
    target = target_scale.transform(dataset.target)
    encoder = fit_target_encoders(encoder, matrix, dataset, target / target_scale.scaled_std)
    can_choose_log = config.transform == "auto" and config.kernel.learn_kernel and config.should_scale
    if can_choose_log and is_log_transform_better(
        matrix[:, :-1], dataset.target, dataset.row_weights, encoder.feature_groups
    ):
        training = preprocess(dataset, replace(config, transform="log"), shared)
        return replace(training, seconds=perf_counter() - start_time)
    seconds = shared.seconds if shared else perf_counter() - start_time
    return TrainingSet(dataset, encoder, target_scale, matrix, target, estimates, seconds, source=dataset)


def fit_transformers(
    dataset: Dataset, config: FitConfig, encoder: FeatureEncoder | None = None
) -> tuple[FeatureEncoder, TargetScaler, PilotEstimates]:
    """Fit the encoder and the target scale to `dataset`; return them with the initial search estimates.

    A given `encoder` is reused instead of fitted. Raise TsvrError if the fit would exceed the memory budget of
    `config`, before the encoded matrix is allocated.
    """
    is_sparse = not encoder and config.kernel.supports_sparse and should_encode_as_sparse(dataset)
    encoder = encoder or fit_encoder(dataset, config.should_scale, uses_sparse_format=is_sparse)
    target_scale = fit_target_scaler(dataset, config.should_scale, config.transform == "log")
    plan_fit(
        DataShape(len(dataset), encoder.feature_count, count_nonzeros(dataset.features) if encoder.is_sparse else None),
        config,
    )
    total_weight = float(dataset.row_weights.sum())
    sample_size = max(total_weight, len(dataset))
    estimates = PilotEstimates(
        total_weight,
        target_std=target_scale.scaled_std,
        total_variance=encoder.total_variance or 1.0,
        ridge=1.0,
        noise_std=target_scale.scaled_std / 2,
        uses_kernel=not config.kernel.is_linear,
        is_high_dimensional=encoder.feature_count >= sample_size,
        has_rare_categories=bool((encoder.indicator_fractions * sample_size < RARE_CATEGORY_ROWS).any()),
    )
    return encoder, target_scale, estimates


def is_log_transform_better(features: Array, target: Array, weights: Array, groups: Sequence[FeatureGroup]) -> bool:
    """Return whether an additive model of log(`target`) has a significantly lower leave-one-out squared error.

    It is compared with a model of `target` itself. Both use the feature `groups` of `features` and the row `weights`,
    and both errors are measured in the units of `target`.
    """
    if not 0 < MIN_LOG_RANGE_RATIO * target.min() < target.max():
        return False
    row_indices = np.random.default_rng(0).permutation(len(target))[:LOG_TEST_ROWS]
    features, target, weights = features[row_indices], target[row_indices], weights[row_indices]
    basis = make_basis(features, groups, min(LOG_TEST_KNOTS, choose_knot_budget(len(row_indices))))
    additive_features = basis.additive_map(features)

    def predict_loo(values: Array) -> Array:
        mean, std = values.mean(), values.std() or 1
        return (
            mean
            + std
            * fit_additive_model(
                basis, additive_features, (values - mean) / std, weights, is_robust=False
            ).loo_predictions
        )

    predictions, log_predictions = get_backend().parallel_map(predict_loo, [target, np.log(target)])
    log_predictions = np.clip(log_predictions, np.log(target.min()) - 0.5, np.log(target.max()) + 0.3)
    retransformed = np.exp(log_predictions + compute_log_bias_correction(target, log_predictions, weights))
    gains = weights * (((target - predictions) / target.max()) ** 2 - ((target - retransformed) / target.max()) ** 2)
    return bool(gains.mean() > MIN_LOG_Z_SCORE * gains.std() / len(gains) ** 0.5)
