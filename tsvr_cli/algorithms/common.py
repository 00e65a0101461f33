"""Hyperparameters and search ranges that several algorithms share."""

from tsvr_cli.parameters import Parameter, ParameterRange, PilotEstimates, make_log2_range

DEFAULT_LINEAR_REG = 1e-7  # only ensures that the Gram matrix is invertible
STANDARD_FORM_FOOTNOTE = "uses a standard form of the problem, not verified against the equations in the paper"


def get_default_eps(pilot: PilotEstimates) -> float:
    return 0.1 * pilot.target_std


def make_ridge_range(pilot: PilotEstimates) -> ParameterRange:
    return make_log2_range(pilot.ridge, "larger", min_exponent=-16 if pilot.is_overparameterized else -8)


def _make_hinge_cost_range(pilot: PilotEstimates) -> ParameterRange:
    """Return the range of the cost of a hinge loss that is added to a squared term.

    The cost has the units of the target, so the range is derived from the standard deviations in `pilot`.
    """
    return make_log2_range(pilot.noise_std / 4, "smaller", scale=pilot.target_std)


def _make_squared_cost_range(pilot: PilotEstimates) -> ParameterRange:
    return make_log2_range(initial_value=1, simpler_direction="smaller")


def make_absolute_cost_range(pilot: PilotEstimates) -> ParameterRange:
    """Return the range of the cost of a hinge or ε-insensitive loss in a problem without a squared term.

    The range is derived from `pilot.noise_std` / `pilot.ridge`.
    """
    max_exponent = 12 if pilot.is_overparameterized else 8
    return make_log2_range(pilot.noise_std / pilot.ridge, "smaller", max_exponent=max_exponent, scale=pilot.target_std)


def _get_default_reg(pilot: PilotEstimates) -> ParameterRange | float:
    """Return a search range if `pilot` indicates that regularization is required, otherwise `DEFAULT_LINEAR_REG`."""
    return make_ridge_range(pilot) if pilot.is_overparameterized or pilot.has_rare_categories else DEFAULT_LINEAR_REG


TWIN_EPS = Parameter("eps", ("eps1", "eps2"), get_default_eps, can_be_zero=True)
HINGE_COST = Parameter("c", ("c1", "c2"), _make_hinge_cost_range)
SQUARED_COST = Parameter("c", ("c1", "c2"), _make_squared_cost_range)
TWIN_REG = Parameter("reg", ("c3", "c4"), make_ridge_range)
# One value for both functions.
SHARED_REG = Parameter("reg", ("reg", "reg"), _get_default_reg, published_value=DEFAULT_LINEAR_REG)
