"""Definitions of the hyperparameters of algorithms and kernels, and of their search ranges."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from math import log2
from typing import Literal

type Params = Mapping[str, float]

GRID_EXTENSION_DOUBLINGS = 8  # how far the pattern search may move beyond either end of the grid


@dataclass(frozen=True)
class PilotEstimates:
    """Statistics of the data and of a pilot ridge regression, which determine search ranges and initial values."""

    total_weight: float  # the sum of the row weights
    target_std: float  # the standard deviation of the scaled target: 1 unless --no-scale is given
    total_variance: float  # the sum of the feature variances, which equals the feature count after standardization
    ridge: float  # the optimal L2 penalty of the pilot regression
    noise_std: float  # the held-out RMSE of the pilot regression
    uses_kernel: bool
    is_high_dimensional: bool  # there are at least as many features as rows
    has_rare_categories: bool = False  # an indicator has so few rows that its coefficient is unstable without a penalty

    @property
    def is_overparameterized(self) -> bool:
        """Whether the model can interpolate the training rows."""
        return self.uses_kernel or self.is_high_dimensional


@dataclass(frozen=True)
class ParameterRange:
    """The candidate values of one hyperparameter.

    `--search grid` evaluates all of `grid`. The default pattern search moves through `values` from `initial_value`.
    """

    grid: tuple[float, ...]
    values: tuple[float, ...]
    initial_value: float
    # Which values give the simpler model, which is preferred in a near-tie.
    simpler_direction: Literal["smaller", "larger"]
    initial_stride: int = 1  # the initial step of the pattern search, as a number of indices into `values`


def make_log2_range(
    initial_value: float,
    simpler_direction: Literal["smaller", "larger"],
    min_exponent: int = -8,
    max_exponent: int = 8,
    scale: float = 1.0,
) -> ParameterRange:
    """Return a range whose grid is `scale` times the powers of 2 from `min_exponent` to `max_exponent`.

    `scale` and `initial_value` are rounded to powers of 2. The values for the pattern search extend beyond the grid.
    `simpler_direction` specifies whether smaller or larger values give the simpler model.
    """
    scale_exponent, initial_exponent = round(log2(scale)), round(log2(initial_value))
    grid_exponents = range(min_exponent + scale_exponent, max_exponent + scale_exponent + 1)
    search_exponents = range(
        min(grid_exponents[0], initial_exponent) - GRID_EXTENSION_DOUBLINGS,
        max(grid_exponents[-1], initial_exponent) + GRID_EXTENSION_DOUBLINGS + 1,
    )
    grid, values = tuple(2.0**k for k in grid_exponents), tuple(2.0**k for k in search_exponents)
    return ParameterRange(grid, values, 2.0**initial_exponent, simpler_direction, initial_stride=2)


@dataclass(frozen=True)
class Parameter:
    """A hyperparameter of an algorithm or a kernel. Setting `name` sets all of `bound_names`."""

    name: str
    bound_names: tuple[str, ...]  # the name in the paper for each bound function, such as ("c1", "c2")
    # Returns the search range or the fixed value for an unspecified parameter.
    get_default: Callable[[PilotEstimates], ParameterRange | float]
    can_be_zero: bool = False
    is_integer: bool = False
    # A parameter that must be greater; the search range then contains fractions of its value.
    upper_limit_parameter: str | None = None
    max_value: float | None = None
    example_value: float | None = None  # a value that is known to be valid
    published_value: float | None = None  # the fixed value in the algorithm's paper; reports note the use of any other
    # Returns the fixed value in the protocol of Li and Fan.
    get_protocol_value: Callable[[PilotEstimates], float] | None = None
