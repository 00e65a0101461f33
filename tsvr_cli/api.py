"""The Python API for loading a saved model, and for predicting, forecasting and explaining with it."""

import warnings
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from tsvr_cli.arrays import Array
from tsvr_cli.backend.threads import limit_threads
from tsvr_cli.errors import TsvrError, TsvrWarning
from tsvr_cli.inspection.background import select_background
from tsvr_cli.inspection.shapley import Explainer, Explanation
from tsvr_cli.io.columns.model_inputs import check_horizon, check_series_rows, make_future_rows
from tsvr_cli.io.columns.prediction_data import convert_in_memory_features
from tsvr_cli.io.model_file.container import load_models
from tsvr_cli.io.parsing.table import NameResolver
from tsvr_cli.model.model import Model, ModelSet, Prediction, stack_predictions
from tsvr_cli.names import DEVICES, MAX_TIME_STEPS, resolve_choice
from tsvr_cli.reports.notes import format_prediction_notes, format_unseen_notes
from tsvr_cli.text import format_list
from tsvr_cli.timeseries.forecaster import ModelInputs, make_model_inputs


@dataclass(frozen=True)
class SavedModel:
    """A model loaded from a file that `tsvr fit` saved.

    `data` arguments accept a data frame, an Arrow table or a dict of columns, whose columns are matched by name, or a
    2-D array, whose columns are matched by position. With multiple targets, each returned array has one column per
    target, and `model[target]` is the model of a single target.
    """

    _models: ModelSet

    @property
    def columns(self) -> list[str]:
        """The names of the feature columns."""
        return list(dict.fromkeys(column.name for column in self._models.schema.columns))

    @property
    def targets(self) -> list[str]:
        """The names of the target columns."""
        return self._models.targets

    def __getitem__(self, target: str) -> SavedModel:
        return SavedModel(
            replace(
                self._models,
                models=(self._models.models[NameResolver(self.targets, "target").resolve_selector("target", target)],),
            )
        )

    @property
    def params(self) -> dict[str, float]:
        """The hyperparameters of a single-target model."""
        return dict(self._single_target_model.record.params)

    def predict(self, data: Any) -> Array:
        """Return the prediction for each row of `data`."""
        return self.predict_all(data).prediction

    def predict_all(self, data: Any) -> Prediction:
        """Return the predictions for `data` with both bound functions and, if calibrated, the prediction interval."""
        with limit_threads():
            return self._predict_with_warnings(self._make_inputs(data))

    def forecast(self, horizon: int) -> Prediction:
        """Forecast the `horizon` steps that follow the training rows of a time series."""
        check_horizon(models := self._models)
        if not 0 < horizon <= MAX_TIME_STEPS:
            raise TsvrError(f"horizon must be between 1 and {MAX_TIME_STEPS:,}, not {horizon}")
        with limit_threads():
            return self._predict_with_warnings(make_model_inputs(models, make_future_rows(models, horizon)))

    def explain(self, data: Any, background: Any = None, seed: int = 0) -> Explanation:
        """Return the Shapley values of a single-target model for each row of `data`.

        `background` is the background data set, by default the training data. `seed` seeds the sampling.
        """
        model = self._single_target_model
        with limit_threads():
            background_sample = select_background(
                model, None if background is None else self._make_inputs(background)[0].features, seed
            )
            self._predict_with_warnings(inputs_per_model := self._make_inputs(data))  # only the warnings are used
            return Explainer(model, background_sample, seed)(inputs_per_model[0].features)

    @property
    def _single_target_model(self) -> Model:
        if len(self.targets) > 1:
            raise TsvrError(
                f"this model has multiple targets ({format_list(self.targets)}); select one, as in "
                f"model[{self.targets[0]!r}]"
            )
        return self._models.models[0]

    def _make_inputs(self, data: Any) -> list[ModelInputs]:
        """Convert `data` to the inputs of each target's model."""
        values = convert_in_memory_features(data, self._models.schema, self._models.lagged_target_columns)
        check_series_rows(self._models, values, np.arange(values.shape[0]) + 1, "row")
        return make_model_inputs(self._models, values)

    def _predict_with_warnings(self, inputs_per_model: list[ModelInputs]) -> Prediction:
        """Predict each target from its element of `inputs_per_model`.

        Issue a TsvrWarning for extrapolation, clipping and unseen categories.
        """
        predictions = [
            model.predict(model_inputs.features, model_inputs.steps_ahead)
            for model, model_inputs in zip(self._models.models, inputs_per_model, strict=True)
        ]
        notes = [
            note
            for model, model_inputs, prediction in zip(self._models.models, inputs_per_model, predictions, strict=True)
            for note in [
                *format_unseen_notes(model, model_inputs.features),
                *format_prediction_notes(model, model_inputs.features, prediction),
            ]
        ]
        for note in dict.fromkeys(notes):
            warnings.warn(note, TsvrWarning, skip_file_prefixes=(str(Path(__file__).parent),))
        return predictions[0] if len(predictions) == 1 else stack_predictions(predictions)


def load(path: str | PathLike[str], device: str = "cpu") -> SavedModel:
    """Load the model that `tsvr fit` saved at `path`. Loading cannot execute code from the file.

    With `device="cuda"`, the kernel is evaluated on the GPU.
    """
    return SavedModel(load_models(Path(path)).to_device(resolve_choice(device, DEVICES, "device")))
