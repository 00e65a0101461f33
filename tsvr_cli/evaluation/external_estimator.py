"""A scikit-learn regressor from --algo, fitted on the same encoded features and scaled target as tsvr's models."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from numbers import Real
from time import perf_counter
from typing import Any

import numpy as np

from tsvr_cli.algorithms.base import ExternalEstimator
from tsvr_cli.arrays import Array, IndexArray, Matrix
from tsvr_cli.backend.threads import get_thread_count
from tsvr_cli.data.dataset import Dataset
from tsvr_cli.errors import TsvrError
from tsvr_cli.linalg.sparse import to_dense
from tsvr_cli.model.model import Prediction
from tsvr_cli.training.config import UNBOUNDED, Bounds, FitConfig
from tsvr_cli.training.preprocess import preprocess


@dataclass(frozen=True)
class ExternalModel:
    """A fitted external estimator, with the prediction methods of `Model`."""

    predict_unclipped: Callable[[Matrix], Array]
    bounds: Bounds
    is_logarithmic: bool
    params: dict[str, float]  # those that the estimator's own search selected
    support_vector_count: int | None
    fit_seconds: float
    tune_seconds: float

    def predict(self, features: Matrix, steps_ahead: IndexArray | None = None) -> Prediction:
        """Return the predictions for `features`. `steps_ahead` is unused, because it affects only intervals."""
        unclipped = self.predict_unclipped(features)
        clipped = np.clip(unclipped, *self.bounds)
        return Prediction(clipped, unclipped, unclipped, clipped != unclipped, np.zeros(len(clipped), bool))

    def predict_point(self, features: Matrix) -> Array:
        return self.predict(features).prediction


def fit_external_estimator(dataset: Dataset, config: FitConfig) -> ExternalModel:
    """Fit a clone of the estimator of `config.algorithm` to `dataset`, with `config.seed` for unset random states."""
    from sklearn.base import clone
    from sklearn.utils import get_tags
    from sklearn.utils.validation import has_fit_parameter
    from threadpoolctl import ThreadpoolController

    training, algorithm, controller = preprocess(dataset, config), config.algorithm, ThreadpoolController()
    assert isinstance(algorithm, ExternalEstimator)

    @contextmanager
    def isolate_user_code() -> Iterator[None]:
        with (
            algorithm.add_error_context(),
            warnings.catch_warnings(action="ignore"),
            controller.limit(limits=get_thread_count(), user_api="openmp"),
        ):
            yield

    with isolate_user_code():
        estimator = clone(algorithm.model)
        unseeded_names = [
            name for name, value in estimator.get_params().items() if name.endswith("random_state") and value is None
        ]
        estimator.set_params(**dict.fromkeys(unseeded_names, config.seed))
        fit_params = {} if dataset.weights is None else {"sample_weight": dataset.weights}
        if fit_params and not (has_fit_parameter(estimator, "sample_weight") or hasattr(estimator, "estimator")):
            raise TsvrError("MODEL.fit has no sample_weight parameter, which --weights requires")
        convert = (lambda matrix: matrix) if get_tags(estimator).input_tags.sparse else to_dense
        start_time = perf_counter()
        estimator.fit(convert(training.features), training.target, **fit_params)
        seconds, log_offset = perf_counter() - start_time, 0.0
        if training.target_scale.is_logarithmic:
            fitted = estimator.predict(convert(training.features))
            log_offset = float(training.estimate_log_offset(fitted, dataset.target, training.weights, config.metric))

    def predict(features: Matrix) -> Array:
        with isolate_user_code():
            predictions = np.ravel(estimator.predict(convert(training.encoder.transform(features))))
            if not np.isfinite(predictions).all():
                raise TsvrError("MODEL predicted NaN or infinite values")
        return training.target_scale.inverse_transform(predictions, log_offset)

    fit_seconds = getattr(estimator, "refit_time_", seconds)
    support_indices = getattr(getattr(estimator, "best_estimator_", estimator), "support_", None)
    return ExternalModel(
        predict,
        config.clip or UNBOUNDED,
        training.target_scale.is_logarithmic,
        _get_best_params(estimator),
        None if support_indices is None else len(support_indices),
        fit_seconds,
        max(seconds - fit_seconds, 0),
    )


def _get_best_params(estimator: Any) -> dict[str, float]:
    """Return the non-negative numeric `best_params_` of a search estimator, without their pipeline prefixes."""
    return {
        name.rpartition("__")[2]: float(value)
        for name, value in getattr(estimator, "best_params_", {}).items()
        if isinstance(value, Real) and float(value) >= 0
    }
