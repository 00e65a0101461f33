"""The configuration of a fit, and its validation."""

from dataclasses import dataclass, field, replace
from math import inf
from typing import Literal

from tsvr_cli.algorithms.base import Algorithm
from tsvr_cli.errors import UsageError
from tsvr_cli.kernels.families import LINEAR_KERNEL, KernelFamily
from tsvr_cli.kernels.feature_maps import KernelForm
from tsvr_cli.metrics import RMSE, Metric, make_pinball_metric
from tsvr_cli.parameters import Parameter, Params
from tsvr_cli.selection.search_space import UserValues
from tsvr_cli.selection.splits import Folds
from tsvr_cli.training.memory import MemoryBudget

MAX_PARAMETER_VALUE = 1e50  # its reciprocal is the minimum

type Bounds = tuple[float, float]  # the minimum and the maximum prediction
UNBOUNDED, NON_NEGATIVE = (-inf, inf), (0.0, inf)


@dataclass(frozen=True)
class FitConfig:
    """The options of one fit. The repr is part of the key of --cache."""

    algorithm: Algorithm
    kernel: KernelFamily = LINEAR_KERNEL
    user_values: UserValues = field(default_factory=dict)
    kernel_form: KernelForm = "features"
    landmark_count: int | None = None
    use_quadprog: bool = False
    should_scale: bool = True
    transform: Literal["auto", "log", "none"] = "auto"
    clip: Bounds | None = None  # None infers the bounds from the training rows
    should_damp: bool = True  # whether a tuned polynomial or exponential model gets an Envelope
    keep_outliers: bool = False
    search: Literal["auto", "grid"] = "auto"
    requested_metric: Metric = RMSE
    interval_level: float | None = None
    folds: Folds | None = None  # of the hyperparameter search; None lets the search choose
    repeat_count: int = 1
    seed: int = 0
    memory: MemoryBudget = field(default_factory=MemoryBudget)
    device: str = "cpu"  # where the kernel is learned, stored and factorized

    @property
    def metric(self) -> Metric:
        """The metric that the search minimizes: the pinball loss for a quantile model, else `requested_metric`."""
        quantile_name = self.algorithm.quantile_parameter
        return (
            make_pinball_metric(self.user_values.get(quantile_name, (0.5,))[0])
            if quantile_name
            else self.requested_metric
        )

    @property
    def parameters(self) -> tuple[Parameter, ...]:
        return self.algorithm.parameters + self.kernel.parameters

    @property
    def parameters_by_name(self) -> dict[str, Parameter]:
        """Each hyperparameter under its shared name, such as `c`, and its per-bound names, such as `c1` and `c2`."""
        return {name: parameter for parameter in self.parameters for name in (parameter.name, *parameter.bound_names)}

    @property
    def uses_gpu(self) -> bool:
        return self.device != "cpu"

    def reserve_memory(self, byte_count: int) -> FitConfig:
        """Return a copy with `byte_count` fewer bytes available."""
        return replace(self, memory=self.memory.reserve(byte_count))

    def with_fixed_params(self, params: Params) -> FitConfig:
        return replace(self, user_values={name: (value,) for name, value in params.items()})


def validate_config(config: FitConfig) -> FitConfig:
    """Return `config`, or raise UsageError if an option is out of range or contradicts another."""
    if config.interval_level is not None and not 0 < config.interval_level < 1:
        raise UsageError(f"--interval must be between 0 and 1, such as 0.9, but is {config.interval_level:g}")
    if config.transform == "log" and config.clip and config.clip[1] <= 0:
        raise UsageError(f"--transform log predicts positive values, but --clip allows at most {config.clip[1]:g}")
    _check_device_options(config)
    quantile_name = config.algorithm.quantile_parameter
    if quantile_name and len(config.user_values.get(quantile_name, ())) > 1:
        raise UsageError(
            f"{quantile_name} is the quantile that {config.algorithm.name} predicts, so it cannot be searched; "
            "specify one value"
        )
    parameters = config.parameters_by_name
    for name, values in config.user_values.items():
        for value in values:
            _check_value(name, value, parameters[name])
    for parameter in config.parameters:
        if parameter.upper_limit_parameter:
            _check_ordering(config, parameter, parameters[parameter.upper_limit_parameter])
    return config


def _check_device_options(config: FitConfig) -> None:
    """Raise UsageError if `config` combines a GPU with a computation that runs only on the CPU."""
    if not config.uses_gpu:
        return
    if config.kernel.is_linear:
        raise UsageError(f"--device {config.device} requires a nonlinear kernel, such as --kernel learned")
    cpu_options = {
        "--landmarks": config.landmark_count is not None,
        "--kernel-form columns": config.kernel_form == "columns",
        "--solver quadprog": config.use_quadprog,
    }
    for option, is_used in cpu_options.items():
        if is_used:
            raise UsageError(f"{option} runs only on the CPU; omit it or --device {config.device}")


def _check_value(name: str, value: float, parameter: Parameter) -> None:
    if value == 0 and parameter.can_be_zero:
        return
    if not value > 0:
        raise UsageError(f"{name} must be {'>= 0' if parameter.can_be_zero else '> 0'}, but is {value:g}")
    if not 1 / MAX_PARAMETER_VALUE <= value <= MAX_PARAMETER_VALUE:
        raise UsageError(
            f"{name} must be between {1 / MAX_PARAMETER_VALUE:g} and {MAX_PARAMETER_VALUE:g}, but is {value:g}"
        )
    if parameter.max_value and value > parameter.max_value:
        raise UsageError(f"{name} must be at most {parameter.max_value:g}, but is {value:g}")
    if parameter.is_integer and value != int(value):
        raise UsageError(f"{name} must be an integer, but is {value:g}")


def _check_ordering(config: FitConfig, smaller: Parameter, larger: Parameter) -> None:
    """Raise UsageError if no combination of the user's values in `config` has `smaller` < `larger`."""
    values = config.user_values
    for smaller_name, larger_name in zip(smaller.bound_names, larger.bound_names, strict=True):
        smaller_values = values.get(smaller_name) or values.get(smaller.name)
        larger_values = values.get(larger_name) or values.get(larger.name)
        if smaller_values and larger_values and min(smaller_values) >= max(larger_values):
            raise UsageError(
                f"{config.algorithm.name} requires {smaller.name} < {larger.name}, but {smaller_name} is "
                f"{min(smaller_values):g} and {larger_name} is {max(larger_values):g}; "
                f"decrease {smaller.name} or increase {larger.name}"
            )
