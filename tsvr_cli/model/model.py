"""A fitted model, the record of its fit, and the set of models that a model file holds."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import inf

import numpy as np

from tsvr_cli.arrays import Array, IndexArray, Matrix
from tsvr_cli.backend.base import get_backend
from tsvr_cli.data.dataset import Column, Schema, merge_schemas, select_schema_columns
from tsvr_cli.data.history import SeriesHistory
from tsvr_cli.data.series import SeriesSpec
from tsvr_cli.kernels.feature_maps import Expansion
from tsvr_cli.model.envelope import Envelope
from tsvr_cli.model.interval import ConformalInterval, widen_outside_range
from tsvr_cli.preprocessing.encoder import FeatureEncoder
from tsvr_cli.preprocessing.target import compute_clipped_exp

MAX_BLOCK_ELEMENTS = 2**21  # of the encoded features that are predicted at once
INTERVAL_BASIS_SIZE = 256  # approximate; used only to size the blocks


@dataclass(frozen=True)
class TuningRecord:
    """The extent of a hyperparameter search, and the held-out scores of the model."""

    searched_names: tuple[str, ...]
    candidate_count: int
    rmse: float
    scheme: str  # describes the validation, such as "5 folds"
    is_nested: bool  # if False, the scores are those by which the search selected the hyperparameters
    boundary_names: tuple[str, ...]  # hyperparameters at the end of their range, where the error still decreases
    metric: str  # the name of the metric that the search minimized
    # The next three are None only in a model from format 1.
    mae: float | None
    r2: float | None
    baseline_score: float | None  # `metric` for a constant prediction of the mean
    bias: float | None  # None before format 5
    evaluated_values: dict[str, tuple[float, ...]]
    candidate_scores: dict[str, tuple[float, ...]]  # columns of hyperparameters and scores; empty before format 3
    dominant_row_labels: tuple[str, ...]  # the few rows, if any, that cause a large fraction of the error
    dominant_fraction: float


@dataclass(frozen=True)
class FitRecord:
    """The provenance and the diagnostics of a fit."""

    algorithm_name: str
    title: str  # the display name of the algorithm
    kernel_name: str
    params: dict[str, float]
    dataset_name: str
    row_count: int
    is_weighted: bool
    representation: str  # describes the kernel representation
    is_exact: bool  # whether `representation` equals the kernel to rounding error
    solver: str
    duality_gap: float
    gap_tolerance: float
    support_vector_count: int
    fit_seconds: float
    tune_seconds: float
    tuning: TuningRecord | None
    version: str
    seed: int | None
    bias_correction: float  # added to both twin functions
    downweighted_row_count: int  # rows that the learned kernel treats as outliers


@dataclass(frozen=True)
class Prediction:
    """An array for each output of a model. The ends of the interval are None unless the model has one."""

    prediction: Array
    lower_bound: Array
    upper_bound: Array
    clipped: np.ndarray  # whether the prediction was clipped to the model's bounds
    damped: np.ndarray  # whether the prediction was clipped to the model's envelope
    interval_low: Array | None = None
    interval_high: Array | None = None

    def stack_with_interval(self) -> Array:
        """Return the predictions and any interval ends, of shape (1, rows) or (3, rows)."""
        return np.array([row for row in (self.prediction, self.interval_low, self.interval_high) if row is not None])


def _merge_predictions(predictions: Sequence[Prediction], join: Callable[[list[Array]], Array]) -> Prediction:
    names = [name for name, values in vars(predictions[0]).items() if values is not None]
    return Prediction(**{name: join([getattr(prediction, name) for prediction in predictions]) for name in names})


def stack_predictions(predictions: Sequence[Prediction]) -> Prediction:
    """Merge the `predictions` of several targets, so that each field has a column for each target."""
    return _merge_predictions(predictions, np.column_stack)


@dataclass(frozen=True)
class Model:
    """The predictor of one target."""

    schema: Schema
    encoder: FeatureEncoder
    twin_functions: Expansion  # the lower and the upper function of the target, or of its logarithm
    record: FitRecord
    interval_bounds: Array
    prediction_bounds: Array  # differ from `interval_bounds` only in models of formats 2 to 4
    is_logarithmic: bool
    training_sample: Matrix | None  # encoded rows, sampled uniformly; the background for explaining a kernel model
    envelope: Envelope | None = None
    interval: ConformalInterval | None = None
    history: SeriesHistory | None = None  # of a time series, whose lags are the last columns of `schema`

    @property
    def file_schema(self) -> Schema:
        """The schema of an input file, which has no lag columns."""
        return self.history.schema if self.history else self.schema

    @property
    def has_only_implicit_bound(self) -> bool:
        """Whether the only bound is the 0 that the exponential of a log model implies."""
        return self.is_logarithmic and tuple(self.prediction_bounds) == (0, inf)

    def predict(self, features: Matrix, steps_ahead: IndexArray | None = None) -> Prediction:
        """Predict the raw `features` in blocks, so that temporary memory does not grow with the row count.

        For a time series, `steps_ahead` is each row's distance from the last observed target.
        """
        row_count, history = features.shape[0], self.history
        feature_count = features.size // max(row_count, 1) if self.encoder.is_sparse else self.encoder.feature_count
        row_size = max(feature_count, INTERVAL_BASIS_SIZE if self.interval else 1)
        width_factors = (
            history.compute_interval_scales(steps_ahead)
            if history and steps_ahead is not None
            else np.broadcast_to(1.0, row_count)
        )
        blocks = get_backend().split_blocks(row_count, row_size, MAX_BLOCK_ELEMENTS)
        predictions = [self._predict_block(features[block], width_factors[block]) for block in blocks]
        return _merge_predictions(predictions, np.concatenate)

    def to_device(self, device: str) -> Model:
        """Return a copy that evaluates its kernel on `device`. The device is not saved in a model file."""
        return replace(self, twin_functions=self.twin_functions.to_device(device))

    def predict_point(self, features: Matrix) -> Array:
        """Return only the predictions of the raw `features`, without computing an interval."""
        return (replace(self, interval=None) if self.interval else self).predict(features).prediction

    def predict_encoded(self, encoded: Matrix) -> Array:
        """Return the prediction for each row of `encoded`, whose features are already encoded."""
        return self._postprocess(self.twin_functions(encoded).mean(axis=1), encoded)[-1]

    def _postprocess(self, outputs: Array, encoded: Matrix) -> tuple[Array, Array, Array]:
        """Return the mean `outputs` of the twin functions in the target's units, then damped, then also clipped.

        Damping limits the predictions to the envelope at the `encoded` rows.
        """
        raw = compute_clipped_exp(outputs) if self.is_logarithmic else outputs
        damped = self.envelope.damp_predictions(raw, encoded) if self.envelope else raw
        return raw, damped, np.clip(damped, *self.prediction_bounds)

    def _predict_block(self, features: Matrix, width_factors: Array) -> Prediction:
        encoded = self.encoder.transform(features)
        lower, upper = np.ascontiguousarray(self.twin_functions(encoded).T)
        raw, damped, final = self._postprocess((lower + upper) / 2, encoded)
        if self.is_logarithmic:
            lower, upper = compute_clipped_exp(lower), compute_clipped_exp(upper)
        prediction = Prediction(final, lower, upper, final != damped, damped != raw)
        if self.interval is None:
            return prediction
        distances = self.interval.compute_distances(encoded, final) * width_factors
        if self.interval.should_widen_outside_range and not self.encoder.is_sparse:
            distances = widen_outside_range(distances, encoded, final, self.encoder, self.predict_encoded)
        low, high = self.interval.clip_ends(final - distances[0], final + distances[1], self.interval_bounds)
        return replace(prediction, interval_low=low, interval_high=high)


@dataclass(frozen=True)
class ModelSet:
    """The content of a model file: one model for each target."""

    models: tuple[Model, ...]

    @property
    def targets(self) -> list[str]:
        return [model.schema.target_name for model in self.models]

    @cached_property
    def schema(self) -> Schema:
        """The union of the columns that the models read from an input file."""
        return merge_schemas([model.file_schema for model in self.models])

    @property
    def series(self) -> SeriesSpec | None:
        return self.models[0].history.series if self.models[0].history else None

    @property
    def lagged_target_columns(self) -> list[Column]:
        """The target columns that time series models read from an input file, if it has them."""
        return [model.schema.target_column for model in self.models if model.history]

    def to_device(self, device: str) -> ModelSet:
        return ModelSet(tuple(model.to_device(device) for model in self.models))

    def format_output_name(self, output_name: str, model: Model) -> str:
        """Return `output_name`, with the target of `model` appended if there are several targets."""
        return output_name if len(self.models) == 1 else f"{output_name}_{model.schema.target_name}"

    def select_model_columns(self, model: Model, values: Matrix) -> Matrix:
        """Return the columns of `values` that `model` uses. `values` starts with the columns of `schema`."""
        return select_schema_columns(self.schema, model.file_schema, values)
