"""The `Loss` interface, the built-in losses, and the validation of user-defined losses.

The solvers and the duality-gap certificate access a loss only through the methods of `Loss`, so the certificate is
valid only if those methods are mutually consistent. (z)+ denotes max(z, 0).
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from functools import reduce
from numbers import Real
from typing import Self

import numpy as np

from tsvr_cli.arrays import Array
from tsvr_cli.errors import TsvrError

type ScalarOrColumn = float | Array  # in a batch of problems, an array of shape (problem_count, 1)

MAX_RESIDUAL = 1e6  # in standard deviations of the target; larger than any actual residual
BISECTION_STEPS = 56
# The residuals at which a loss is validated: dense near 0, and up to 55 standard deviations of the target.
VALIDATION_RESIDUALS = np.sinh(np.linspace(-7, 7, 2801) + 1e-3)[None] / 10
VALIDATION_TOLERANCE = 1e-6


@dataclass(frozen=True)
class Kink:
    """One term of a loss, which is 0 at `at` and increases to the right (`direction` 1) or to the left (-1):

        max over 0 ≤ a ≤ steepest of  a direction (z - at) - softness a²/2

    If `softness` is 0, the term is a hinge with a discontinuous derivative. Otherwise it is quadratic until the
    magnitude of its derivative reaches `steepest`, and linear from there.
    """

    at: ScalarOrColumn = 0.0
    direction: int = 1
    steepest: ScalarOrColumn = 1.0
    softness: float = 0.0

    def compute_excess(self, z: Array) -> Array:
        """Return the signed distance of `z` from `at`, which is positive where the term is nonzero."""
        return z - self.at if self.direction > 0 else self.at - z

    def compute_value(self, z: Array) -> Array:
        excess = self.compute_excess(z)
        derivative = (
            np.clip(excess / self.softness, 0, self.steepest) if self.softness else self.steepest * (excess > 0)
        )
        return derivative * (excess - self.softness * derivative / 2)


@dataclass(frozen=True)
class Loss(ABC):
    """A convex function h(z) ≥ 0 of one residual. All fields must be numbers, and all methods are elementwise.

    A subclass must define `value` and `slope`. The default `prox` and `conjugate` use bisection, which is about 50
    times slower than a closed form.
    """

    @abstractmethod
    def value(self, z: Array) -> Array:
        """Return the loss h(z) of each residual in `z`."""

    @abstractmethod
    def slope(self, z: Array) -> Array:
        """Return the derivative h'(z) at each residual in `z`, or any subgradient where h is not differentiable."""

    def prox(self, z: Array, step: Array) -> Array:
        """Return the proximal operator at `z`: the x that minimizes step h(x) + (x - z)²/2."""
        bracket_end = z - step * self.slope(z)
        return _find_root(
            lambda x: x + step * self.slope(x) - z, np.minimum(z, bracket_end), np.maximum(z, bracket_end)
        )

    def conjugate(self, slope: Array) -> Array:
        """Return the convex conjugate h*(a) = max over z of a z - h(z), for a = `slope` within `derivative_bounds`.

        The default implementation evaluates it at the maximizer z that is nearest to 0.
        """
        zero = np.zeros(slope.shape)
        direction = np.sign(slope - self.slope(zero))

        def compute_slope_difference(arcsinh_z: Array) -> Array:
            return direction * (self.slope(direction * np.sinh(arcsinh_z)) - slope) + 1e-13 * np.abs(slope)

        z = direction * np.sinh(_find_root(compute_slope_difference, zero, zero + np.arcsinh(MAX_RESIDUAL)))
        return slope * z - self.value(z)

    @property
    def derivative_bounds(self) -> tuple[ScalarOrColumn, ScalarOrColumn]:
        """The infimum and the supremum of h', which may be infinite."""
        with np.errstate(all="ignore"):
            derivatives = self.slope(np.array([[-MAX_RESIDUAL, -MAX_RESIDUAL / 2, MAX_RESIDUAL / 2, MAX_RESIDUAL]]))
            bounds, inner_derivatives = derivatives[:, [0, 3]], derivatives[:, [1, 2]]
            has_converged = np.abs(bounds - inner_derivatives) <= 1e-6 * np.abs(inner_derivatives)
            bounds = np.where(has_converged, bounds, [-np.inf, np.inf])
        return bounds[:, :1], bounds[:, 1:]

    @property
    def kinks(self) -> tuple[Kink, ...]:
        """The hinge terms whose sum is h, or () if h has no such decomposition. The exact solvers require them."""
        return ()

    @property
    def is_piecewise_linear(self) -> bool:
        return bool(self.kinks) and not any(kink.softness for kink in self.kinks)

    @property
    def is_piecewise_quadratic(self) -> bool:
        return bool(self.kinks) and all(kink.softness for kink in self.kinks)

    def compute_excess(self, z: Array) -> Array:
        """Return the largest signed distance of `z` beyond any kink, or |z| if the loss has no kinks."""
        return reduce(np.maximum, (kink.compute_excess(z) for kink in self.kinks)) if self.kinks else np.abs(z)

    @classmethod
    def stack_losses(cls, losses: Sequence[Loss], dtype: np.dtype | type = float) -> Self:
        """Return a batched loss that applies `losses[i]` to row i of its argument.

        The fields of the result are column vectors of `dtype`.
        """
        field_names = [field.name for field in fields(cls)]
        return cls(**{name: np.array([[getattr(loss, name)] for loss in losses], dtype) for name in field_names})


def _find_root(function: Callable[[Array], Array], lower: Array, upper: Array) -> Array:
    """Return the smallest point in [`lower`, `upper`] where the nondecreasing `function` is >= 0, by bisection."""
    for _ in range(BISECTION_STEPS):
        midpoint = (lower + upper) / 2
        is_negative = function(midpoint) < 0
        lower, upper = np.where(is_negative, midpoint, lower), np.where(is_negative, upper, midpoint)
    return upper


@dataclass(frozen=True)
class Hinge(Loss):
    """The hinge loss h(z) = (z)+."""

    derivative_bounds = (0.0, 1.0)
    kinks = (Kink(),)

    def value(self, z: Array) -> Array:
        return np.maximum(z, 0)

    def slope(self, z: Array) -> Array:
        return (z > 0).astype(z.dtype)

    def prox(self, z: Array, step: Array) -> Array:
        return z - np.minimum(np.maximum(z, 0), step)

    def conjugate(self, slope: Array) -> Array:
        return np.zeros(slope.shape)


@dataclass(frozen=True)
class SquaredHinge(Loss):
    """The squared hinge loss h(z) = (z)+² / 2."""

    derivative_bounds = (0.0, np.inf)
    kinks = (Kink(steepest=np.inf, softness=1.0),)

    def value(self, z: Array) -> Array:
        return np.maximum(z, 0) ** 2 / 2

    def slope(self, z: Array) -> Array:
        return np.maximum(z, 0)

    def prox(self, z: Array, step: Array) -> Array:
        return z - np.maximum(z, 0) * (step / (1 + step))

    def conjugate(self, slope: Array) -> Array:
        return slope**2 / 2


@dataclass(frozen=True)
class HuberHinge(Loss):
    """The one-sided Huber loss: h(z) = (z)+² / 2 for z ≤ `delta`, and delta (z - delta/2) for z > `delta`."""

    delta: float

    @property
    def derivative_bounds(self) -> tuple[float, float]:
        return 0.0, self.delta

    @property
    def kinks(self) -> tuple[Kink, ...]:
        return (Kink(steepest=self.delta, softness=1.0),)

    def value(self, z: Array) -> Array:
        derivative = self.slope(z)
        return derivative * (z - derivative / 2)

    def slope(self, z: Array) -> Array:
        return np.minimum(np.maximum(z, 0), self.delta)

    def prox(self, z: Array, step: Array) -> Array:
        return z - step * self.slope(z / (1 + step))

    def conjugate(self, slope: Array) -> Array:
        return slope**2 / 2


@dataclass(frozen=True)
class Tube(Loss):
    """Vapnik's ε-insensitive loss h(z) = (|z| - radius)+."""

    radius: float
    derivative_bounds = (-1.0, 1.0)

    @property
    def kinks(self) -> tuple[Kink, ...]:
        return Kink(self.radius), Kink(-self.radius, direction=-1)

    def value(self, z: Array) -> Array:
        return np.maximum(np.abs(z) - self.radius, 0)

    def slope(self, z: Array) -> Array:
        return np.copysign(np.abs(z) > self.radius, z)

    def prox(self, z: Array, step: Array) -> Array:
        signed_excess = z - np.minimum(np.maximum(z, -self.radius), self.radius)
        return z - np.minimum(np.maximum(signed_excess, -step), step)

    def conjugate(self, slope: Array) -> Array:
        return self.radius * np.abs(slope)


def validate_loss(loss: Loss) -> None:
    """Raise TsvrError unless `loss` is convex, nonnegative and self-consistent at `VALIDATION_RESIDUALS`."""
    name, z = type(loss).__name__, VALIDATION_RESIDUALS
    if set(vars(loss)) != {field.name for field in fields(loss)} or not all(
        isinstance(field_value, Real) for field_value in vars(loss).values()
    ):
        raise TsvrError(f"the loss {name} must be a @dataclass(frozen=True) whose fields are numbers")

    def check_condition(is_valid: np.ndarray, message: str) -> None:
        if not is_valid.all():
            invalid_z = z[0, : is_valid.size][~is_valid[0]]
            raise TsvrError(
                f"the loss {name} is invalid near z = {invalid_z[np.abs(invalid_z).argmin()]:.3g}: {message}"
            )

    batched_loss = loss.stack_losses([loss])  # the form in which solvers use the loss
    value, slope = batched_loss.value(z), batched_loss.slope(z)
    if np.shape(value) != z.shape or np.shape(slope) != z.shape:
        raise TsvrError(
            f"value(z) and slope(z) of the loss {name} must have the shape of z, {z.shape}, "
            f"but have shapes {np.shape(value)} and {np.shape(slope)}"
        )
    slope_tolerance, secant_slope = VALIDATION_TOLERANCE * (1 + np.abs(slope[:, 1:])), np.diff(value) / np.diff(z)
    check_condition(
        np.isfinite(value + slope) & (value >= -VALIDATION_TOLERANCE),
        "value(z) must be finite and >= 0, and slope(z) must be finite",
    )
    check_condition(np.diff(secant_slope) >= -slope_tolerance[:, 1:], "value(z) is not convex")
    check_condition(
        (slope[:, :-1] - slope_tolerance <= secant_slope) & (secant_slope <= slope[:, 1:] + slope_tolerance),
        "slope(z) is not the derivative of value(z)",
    )
    min_slope, max_slope = batched_loss.derivative_bounds
    check_condition(
        (min_slope - VALIDATION_TOLERANCE <= slope) & (slope <= max_slope + VALIDATION_TOLERANCE),
        "slope(z) is outside derivative_bounds",
    )
    check_condition(
        _is_close(batched_loss.prox(z + 0.7 * slope, np.full((1, 1), 0.7)), z),
        "prox(z, step) is not the proximal operator of value(z)",
    )
    check_condition(
        _is_close(batched_loss.conjugate(slope), slope * z - value),
        "conjugate(slope) is not the convex conjugate of value(z)",
    )
    if loss.kinks:
        check_condition(
            _is_close(np.sum([kink.compute_value(z) for kink in loss.kinks], axis=0), value),
            "the sum of kinks differs from value(z)",
        )


def _is_close(actual: Array, expected: Array) -> np.ndarray:
    return np.abs(actual - expected) <= VALIDATION_TOLERANCE * (1 + np.abs(expected))
