"""Base classes of algorithms, which map hyperparameters to optimization problems and solutions to bound functions."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import Any, Protocol

import numpy as np

from tsvr_cli.arrays import Array, Matrix
from tsvr_cli.errors import TsvrError
from tsvr_cli.losses import Tube
from tsvr_cli.parameters import Parameter, Params
from tsvr_cli.solvers.problem import Problem

# Maps the encoded training features and the scaled target to the row weights of the squared term and of the loss.
type WeightFunction = Callable[[Matrix, Array], tuple[Any, Any]]


class AlgorithmSource(Protocol):
    """The source file of a user-defined algorithm."""

    @property
    def sha256(self) -> str: ...

    def add_error_context(self) -> AbstractContextManager[None]: ...

    def load_algorithm(self) -> Algorithm: ...


@dataclass(frozen=True, repr=False, eq=False)
class Algorithm(ABC):
    """A regression algorithm: its hyperparameters and the optimization problems that they define.

    A built-in algorithm is pickled for worker processes, so its functions must be defined at module level.
    """

    name: str
    title: str
    parameters: tuple[Parameter, ...] = ()
    _: KW_ONLY
    weigh: WeightFunction | None = None
    quantile_parameter: str | None = None  # the parameter that specifies the quantile to predict and to tune for
    footnote: str = ""  # added to every result table that includes the algorithm
    source: AlgorithmSource | None = None

    def __repr__(self) -> str:
        return f"{self.name} {self.source.sha256}" if self.source else self.name

    def __reduce_ex__(self, protocol: Any) -> Any:
        return (type(self.source).load_algorithm, (self.source,)) if self.source else super().__reduce_ex__(protocol)

    def add_error_context(self) -> AbstractContextManager[None]:
        """Return a context manager that adds the file name and line number of a user-defined algorithm to errors."""
        return self.source.add_error_context() if self.source else nullcontext()

    @abstractmethod
    def make_problems(self, params: Params, row_count: float) -> tuple[Problem, ...]:
        """Return the problems for `params` and the weighted `row_count`. The mean of their solutions is the model."""

    def compute_bounds(self, coefficients: Array, problems: tuple[Problem, ...]) -> Array:
        """Return the coefficients of the lower and the upper bound function.

        `coefficients` has one row for each of `problems`, in which any optimized epsilon has its final value.
        """
        return coefficients

    def _make_bound_problem(
        self, problem_factory: Callable[..., Problem], bound_index: int, params: Params, row_count: float
    ) -> Problem:
        """Call `problem_factory` with `row_count` and the hyperparameters in `params` of one bound function.

        `bound_index` is 0 for the lower function and 1 for the upper function.
        """
        with self.add_error_context():
            arguments = {parameter.name: params[parameter.bound_names[bound_index]] for parameter in self.parameters}
            problem = problem_factory(row_count, **arguments)
            if not isinstance(problem, Problem):
                raise TsvrError(
                    f"{problem_factory.__name__} must return a Problem, but returned {type(problem).__name__}"
                )
        return problem

    def make_example_problems(self, magnitude: float) -> tuple[Problem, ...]:
        """Return the problems for arbitrary valid hyperparameters near `magnitude`, to inspect their structure."""
        params: dict[str, float] = {}
        for parameter in self.parameters:
            fallback = magnitude / 2 if parameter.upper_limit_parameter or parameter.max_value else magnitude
            params |= dict.fromkeys(
                parameter.bound_names, fallback if parameter.example_value is None else parameter.example_value
            )
        return self.make_problems(params, row_count=1)

    @cached_property
    def example_problems(self) -> tuple[Problem, ...]:
        return self.make_example_problems(1.0)

    @property
    def is_least_squares(self) -> bool:
        return not any(problem.loss for problem in self.example_problems)

    @property
    def is_robust(self) -> bool:
        """Whether the influence of a row is bounded: there is no squared term, and the loss derivative is bounded."""
        return all(
            not problem.squares and problem.loss and np.isfinite(np.array(problem.loss.derivative_bounds)).all()
            for problem in self.example_problems
        )

    def satisfies_constraints(self, params: Params) -> bool:
        """Return whether `params` satisfies every inequality between two hyperparameters, such as nu1 < c1."""
        bound_names = {parameter.name: parameter.bound_names for parameter in self.parameters}
        return all(
            params[smaller_name] < params[larger_name]
            for parameter in self.parameters
            if parameter.upper_limit_parameter
            for smaller_name, larger_name in zip(
                parameter.bound_names, bound_names[parameter.upper_limit_parameter], strict=True
            )
        )

    def compute_term_weights(self, features: Matrix, target: Array) -> tuple[Array, Array]:
        """Return the validated row weights of the squared term and the loss: `weigh` of `features` and `target`."""
        assert self.weigh is not None
        with self.add_error_context():
            squared_weights, loss_weights = (
                np.broadcast_to(np.asarray(weights, float), target.shape)
                for weights in self.weigh(features.copy(), target.copy())
            )
            if not np.isfinite(squared_weights + loss_weights).all():
                raise TsvrError("weigh must return finite weights, but returned NaN or infinity")
            if (minimum := squared_weights.min()) <= 0:
                raise TsvrError(f"weigh must return weights > 0 for the squared term, but the minimum is {minimum:g}")
            if (minimum := loss_weights.min()) < 0:
                raise TsvrError(f"weigh must return weights >= 0 for the loss, but the minimum is {minimum:g}")
            if not loss_weights.any():
                raise TsvrError("weigh must return at least one weight > 0 for the loss, but all are 0")
        return squared_weights, loss_weights


@dataclass(frozen=True, repr=False, eq=False)
class _ProblemBasedAlgorithm(Algorithm):
    # Takes the row count and, as keyword arguments named by `Parameter.name`, the hyperparameters of one function.
    problem_factory: Callable[..., Problem] = Problem


@dataclass(frozen=True, repr=False, eq=False)
class TwinAlgorithm(_ProblemBasedAlgorithm):
    """An algorithm that fits a lower and an upper bound function.

    `problem_factory` defines the lower problem. `upper_problem_factory`, which defaults to `problem_factory`, defines
    the upper problem for the negated target, with the second hyperparameter of each pair.
    """

    upper_problem_factory: Callable[..., Problem] | None = None

    def make_problems(self, params: Params, row_count: float) -> tuple[Problem, ...]:
        lower_problem = self._make_bound_problem(self.problem_factory, 0, params, row_count)
        upper_problem = self._make_bound_problem(
            self.upper_problem_factory or self.problem_factory, 1, params, row_count
        )
        return lower_problem, upper_problem.with_negated_target()


class SingleFunctionAlgorithm(_ProblemBasedAlgorithm):
    """An algorithm that fits one function. With an ε-insensitive loss, its bounds are that function ± ε."""

    def make_problems(self, params: Params, row_count: float) -> tuple[Problem, ...]:
        return (self._make_bound_problem(self.problem_factory, 0, params, row_count),)

    def compute_bounds(self, coefficients: Array, problems: tuple[Problem, ...]) -> Array:
        bounds, loss = np.repeat(coefficients, 2, axis=0), problems[0].loss
        bounds[:, -1] += [-loss.radius, loss.radius] if isinstance(loss, Tube) else 0
        return bounds


@dataclass(frozen=True, repr=False, eq=False)
class ExternalEstimator(Algorithm):
    """A scikit-learn regressor. It defines no problem, and only `cv` and `compare` accept it."""

    model: Any = None

    def make_problems(self, params: Params, row_count: float) -> tuple[Problem, ...]:
        return ()
