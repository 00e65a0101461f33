"""The public API for defining an algorithm in a Python file passed to --algo. See docs/your-algorithm.md."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from tsvr_cli.algorithms.base import Algorithm, SingleFunctionAlgorithm, TwinAlgorithm, WeightFunction
from tsvr_cli.algorithms.common import HINGE_COST as C
from tsvr_cli.algorithms.common import SHARED_REG as REG
from tsvr_cli.algorithms.common import TWIN_EPS as EPS
from tsvr_cli.errors import TsvrError
from tsvr_cli.losses import Hinge, HuberHinge, Kink, Loss, SquaredHinge, Tube
from tsvr_cli.parameters import Parameter, ParameterRange, PilotEstimates
from tsvr_cli.solvers.problem import Problem

__all__ = [
    "EPS",
    "REG",
    "C",
    "Hinge",
    "HuberHinge",
    "Kink",
    "Loss",
    "Problem",
    "SquaredHinge",
    "Tube",
    "parameter",
    "single",
    "twin",
]


def parameter(name: str, values: float | Sequence[float], sided: bool = False) -> Parameter:
    """Define a hyperparameter.

    A single number in `values` is a fixed default. A sequence is searched starting from its middle element, and
    near-ties are resolved in favor of the earlier value. If `sided` is true, the lower and upper bound functions can
    have separate values, named `<name>1` and `<name>2`.
    """
    grid = tuple(map(float, values)) if hasattr(values, "__iter__") else (float(values),)
    if not (name.isidentifier() and name.islower()):
        raise TsvrError(f"a parameter name must be a lowercase identifier, not {name!r}")
    if not (grid and min(grid) >= 0):
        raise TsvrError(f"the parameter {name!r} requires one or more values, all >= 0, but has {list(grid)}")
    bound_names = (f"{name}1", f"{name}2") if sided else (name, name)
    return Parameter(
        name,
        bound_names,
        partial(_make_parameter_range, grid),
        can_be_zero=0 in grid,
        example_value=grid[len(grid) // 2],
    )


def _make_parameter_range(values: tuple[float, ...], pilot_estimates: PilotEstimates) -> ParameterRange:
    """Return the search range over `values`, which is independent of `pilot_estimates`."""
    return ParameterRange(values, values, values[len(values) // 2], "smaller" if values[0] <= values[-1] else "larger")


def twin(
    title: str,
    lower: Callable[..., Problem],
    parameters: Sequence[Parameter],
    upper: Callable[..., Problem] | None = None,
    weigh: WeightFunction | None = None,
) -> Algorithm:
    """Define the algorithm `title`, which has two bound functions and the hyperparameters `parameters`.

    The algorithm predicts the mean of a lower and an upper bound function. `lower` takes the row count `rows` and the
    hyperparameters as keyword arguments, and returns the `Problem` of the lower bound. `upper` defaults to `lower`, and
    returns the problem of the upper bound for the negated target -y. `weigh(features, target)` returns the sample
    weights of the squared term and of the loss term.
    """
    return TwinAlgorithm(title, title, tuple(parameters), lower, upper_problem_factory=upper, weigh=weigh)


def single(
    title: str, problem: Callable[..., Problem], parameters: Sequence[Parameter], weigh: WeightFunction | None = None
) -> Algorithm:
    """Define the algorithm `title`, which fits one function and has the hyperparameters `parameters`.

    With a `Tube` loss, the bounds are the edges of the tube. `problem` and `weigh` have the same signatures as `lower`
    and `weigh` in `twin`.
    """
    shared_parameters = tuple(
        replace(hyperparameter, bound_names=(hyperparameter.name,)) for hyperparameter in parameters
    )
    return SingleFunctionAlgorithm(title, title, shared_parameters, problem, weigh=weigh)
