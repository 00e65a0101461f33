"""scikit-learn regressors that use the same training code as the command line. They require the `sklearn` extra.

Each hyperparameter is a number, a list of numbers to search, or None for the default search of `tsvr fit`. Numbered
hyperparameters such as `c1` and `c2` apply to one bound function, and default to the shared value (`c`).
"""

from dataclasses import replace
from typing import Any, ClassVar, Literal, Self

import numpy as np
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.utils.validation import check_array, check_is_fitted, validate_data

from tsvr_cli.algorithms.common import DEFAULT_LINEAR_REG
from tsvr_cli.algorithms.registry import get_algorithm
from tsvr_cli.arrays import Array, Matrix
from tsvr_cli.backend.threads import limit_threads
from tsvr_cli.data.dataset import Column, Dataset, Schema, should_remain_sparse
from tsvr_cli.errors import TsvrError
from tsvr_cli.inspection.coefficients import compute_numeric_coefficients
from tsvr_cli.kernels.families import get_kernel_family
from tsvr_cli.linalg.sparse import is_sparse, to_dense, to_sparse
from tsvr_cli.model.model import Prediction, stack_predictions
from tsvr_cli.names import DEVICES, resolve_choice
from tsvr_cli.training.config import UNBOUNDED, FitConfig, validate_config
from tsvr_cli.training.fit import fit_targets
from tsvr_cli.training.memory import DEFAULT_MEMORY_BYTES, MemoryBudget

type ParamValue = float | list[float] | tuple[float, ...] | None


def _convert_features(X: Matrix) -> Matrix:
    """Return `X` as a canonical CSR array if it qualifies for sparse storage, and otherwise as a dense array."""
    if not (is_sparse(X) and should_remain_sparse(X.shape, X.nnz)):
        return to_dense(X)
    features = to_sparse(X, copy=not X.has_canonical_format)
    features.sum_duplicates()
    return features


class _TwinRegressor(RegressorMixin, BaseEstimator):
    """The base class of the regressors. A subclass sets `_algorithm_name` and declares its hyperparameters."""

    _algorithm_name: ClassVar[str]

    def _store_params(self, arguments: dict[str, Any]) -> None:
        """Store each of the constructor's `arguments` as an attribute of the same name, as scikit-learn requires."""
        for name in arguments.keys() - {"self"}:
            setattr(self, name, arguments[name])

    def _get_device(self) -> str:
        return resolve_choice(self.get_params()["device"], DEVICES, "device")

    def _build_config(self) -> FitConfig:
        params = self.get_params()
        config = FitConfig(
            get_algorithm(self._algorithm_name),
            get_kernel_family(params["kernel"]),
            landmark_count=params["landmarks"],
            use_quadprog=resolve_choice(params["solver"], ("auto", "quadprog"), "solver") == "quadprog",
            should_scale=params["scale"],
            clip=UNBOUNDED,
            should_damp=False,
            keep_outliers=True,
            interval_level=params["interval"],
            seed=params["random_state"] or 0,
            memory=MemoryBudget(params["memory"]),
            device=self._get_device(),
        )
        if isinstance(params.get("reg"), str) and params["reg"] == "auto":
            params["reg"] = DEFAULT_LINEAR_REG if config.kernel.is_linear else None
        for name in config.parameters_by_name:
            if params[name] is not None:
                config.user_values[name] = tuple(np.unique(np.asarray(params[name], dtype=float)).tolist())
        return validate_config(config)

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Tune the unspecified hyperparameters and fit one model per column of `y`.

        NaN in `X` is a missing value. `sample_weight`, if given, has one non-negative weight per row.
        """
        # Infinite values in X are rejected later, during standardization.
        X, y = validate_data(
            self,
            X,
            y,
            accept_sparse="csr",
            dtype=np.float64,
            y_numeric=True,
            multi_output=True,
            ensure_all_finite=False,
        )
        targets = np.array(to_dense(y).reshape(X.shape[0], -1).T, float, order="C")
        X = _convert_features(X)
        if sample_weight is not None:
            sample_weight = check_array(sample_weight, dtype=np.float64, ensure_2d=False, ensure_non_negative=True)
            if sample_weight.shape != y.shape[:1]:
                raise TsvrError(f"sample_weight has shape {sample_weight.shape}, but y has shape {y.shape}")
            if not sample_weight.any():
                raise TsvrError("all sample weights are zero")
        feature_names = getattr(self, "feature_names_in_", None)
        columns = (Column("X"),) * X.shape[1] if feature_names is None else tuple(map(Column, feature_names))
        schema = Schema(columns, "y", len(columns), len(columns) + 1)
        datasets = [
            Dataset(replace(schema, target_name=f"y{index}") if len(targets) > 1 else schema, X, target, sample_weight)
            for index, target in enumerate(targets)
        ]
        with limit_threads(self.get_params()["n_jobs"]):
            results = fit_targets(datasets, [self._build_config()] * len(datasets))
        self.models_ = [model.to_device("cpu") for model, _ in results]  # so that a pickle loads without a GPU
        params_per_target = [dict(model.record.params) for model in self.models_]
        self.params_ = params_per_target if len(params_per_target) > 1 else params_per_target[0]
        return self

    def _predict_targets(self, X: Any) -> Prediction:
        check_is_fitted(self)
        X = validate_data(self, X, accept_sparse="csr", dtype=np.float64, ensure_all_finite="allow-nan", reset=False)
        with limit_threads(self.get_params()["n_jobs"]):
            features = _convert_features(X)
            predictions = [model.to_device(self._get_device()).predict(features) for model in self.models_]
        return stack_predictions(predictions) if len(predictions) > 1 else predictions[0]

    def predict(self, X: Any) -> Array:
        """Return the prediction for each row of `X`, with one column per target if there are several."""
        return self._predict_targets(X).prediction

    def predict_bounds(self, X: Any) -> Array:
        """Return the lower and upper bound functions at each row of `X`, stacked on the last axis.

        The bounds have no coverage guarantee.
        """
        prediction = self._predict_targets(X)
        return np.stack([prediction.lower_bound, prediction.upper_bound], axis=-1)

    def predict_interval(self, X: Any) -> Array:
        """Return the lower and upper limits of the prediction interval per row of `X`, stacked on the last axis."""
        prediction = self._predict_targets(X)
        if prediction.interval_low is None or prediction.interval_high is None:
            raise TsvrError(
                "this model has no prediction interval; set the interval parameter, such as interval=0.9, and refit"
            )
        return np.stack([prediction.interval_low, prediction.interval_high], axis=-1)

    def _compute_linear_terms(self) -> tuple[Array, Any]:
        """Return `coef_` and `intercept_`, or raise AttributeError if the kernel is not linear."""
        if self.models_[0].twin_functions.kernel is not None:
            raise AttributeError("coef_ and intercept_ are only available with a linear kernel")
        coefficients, intercepts = zip(*map(compute_numeric_coefficients, self.models_), strict=True)
        return (
            (np.array(coefficients), np.array(intercepts))
            if len(coefficients) > 1
            else (coefficients[0], intercepts[0])
        )

    @property
    def coef_(self) -> Array:
        return self._compute_linear_terms()[0]

    @property
    def intercept_(self) -> float | Array:
        return self._compute_linear_terms()[1]

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.sparse = tags.target_tags.multi_output = True
        return tags


# scikit-learn reads the parameter names from the `__init__` signature, so every class repeats the shared parameters.
# fmt: off
class TSVR(_TwinRegressor):
    """Twin support vector regression (Peng 2010).

    `reg="auto"` uses 1e-7 with the linear kernel, and searches `reg` with any other kernel.
    """

    _algorithm_name = "tsvr"

    def __init__(
        self, c: ParamValue = 1.0, eps: ParamValue = None, reg: ParamValue | Literal["auto"] = "auto", *,
        c1: ParamValue = None, c2: ParamValue = None, eps1: ParamValue = None, eps2: ParamValue = None,
        kernel: str = "linear", gamma: ParamValue = None, degree: ParamValue = None, coef0: ParamValue = None,
        landmarks: int | None = None, solver: str = "auto", scale: bool = True, interval: float | None = None,
        memory: int = DEFAULT_MEMORY_BYTES, n_jobs: int | None = None, random_state: int | None = 0,
        device: str = "cpu",
    ) -> None:
        self._store_params(locals())


class LSTSVR(_TwinRegressor):
    """Least-squares twin support vector regression (Kumar and Gopal)."""

    _algorithm_name = "lstsvr"

    def __init__(
        self, c: ParamValue = 1.0, eps: ParamValue = None, *,
        c1: ParamValue = None, c2: ParamValue = None, eps1: ParamValue = None, eps2: ParamValue = None,
        kernel: str = "linear", gamma: ParamValue = None, degree: ParamValue = None, coef0: ParamValue = None,
        landmarks: int | None = None, solver: str = "auto", scale: bool = True, interval: float | None = None,
        memory: int = DEFAULT_MEMORY_BYTES, n_jobs: int | None = None, random_state: int | None = 0,
        device: str = "cpu",
    ) -> None:
        self._store_params(locals())


class TBSVR(_TwinRegressor):
    """Twin bounded support vector regression (Shao et al. 2013)."""

    _algorithm_name = "tbsvr"

    def __init__(
        self, c: ParamValue = 1.0, reg: ParamValue = 1.0, eps: ParamValue = None, *,
        c1: ParamValue = None, c2: ParamValue = None, c3: ParamValue = None, c4: ParamValue = None,
        eps1: ParamValue = None, eps2: ParamValue = None,
        kernel: str = "linear", gamma: ParamValue = None, degree: ParamValue = None, coef0: ParamValue = None,
        landmarks: int | None = None, solver: str = "auto", scale: bool = True, interval: float | None = None,
        memory: int = DEFAULT_MEMORY_BYTES, n_jobs: int | None = None, random_state: int | None = 0,
        device: str = "cpu",
    ) -> None:
        self._store_params(locals())


class TPISVR(_TwinRegressor):
    """Twin parametric insensitive support vector regression (Peng 2012). `nu` must be less than `c`."""

    _algorithm_name = "tpisvr"

    def __init__(
        self, c: ParamValue = 256.0, nu: ParamValue = 64.0, *,
        c1: ParamValue = None, c2: ParamValue = None, nu1: ParamValue = None, nu2: ParamValue = None,
        kernel: str = "linear", gamma: ParamValue = None, degree: ParamValue = None, coef0: ParamValue = None,
        landmarks: int | None = None, solver: str = "auto", scale: bool = True, interval: float | None = None,
        memory: int = DEFAULT_MEMORY_BYTES, n_jobs: int | None = None, random_state: int | None = 0,
        device: str = "cpu",
    ) -> None:
        self._store_params(locals())
