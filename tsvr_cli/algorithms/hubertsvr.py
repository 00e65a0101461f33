"""Huber TSVR, after Gupta and Gupta's RHN-TSVR (2021). With f = y - eps1, the lower function minimizes

    1/2 ‖f - Gu‖² + reg/2 ‖u‖² + c1 Σ H((Gu - f)+)

where H(z) is z²/2 up to delta, and delta (z - delta/2) above delta.
"""

from tsvr_cli.algorithms.base import TwinAlgorithm
from tsvr_cli.algorithms.common import SHARED_REG, SQUARED_COST, STANDARD_FORM_FOOTNOTE, TWIN_EPS
from tsvr_cli.losses import HuberHinge
from tsvr_cli.parameters import Parameter, ParameterRange, PilotEstimates
from tsvr_cli.solvers.problem import Problem


def make_lower_problem(rows: float, c: float, eps: float, reg: float, delta: float) -> Problem:
    return Problem(ridge=reg, squares=True, shift=eps, loss=HuberHinge(delta), cost=c, margin=-eps)


def make_delta_range(pilot: PilotEstimates) -> ParameterRange:
    thresholds = tuple(multiple * pilot.target_std for multiple in (0.01, 0.1, 1))
    return ParameterRange(thresholds, thresholds, initial_value=pilot.noise_std / 2, simpler_direction="smaller")


HUBER_THRESHOLD = Parameter("delta", ("delta", "delta"), make_delta_range)
ALGORITHM = TwinAlgorithm(
    "hubertsvr",
    "Huber TSVR",
    (SQUARED_COST, TWIN_EPS, SHARED_REG, HUBER_THRESHOLD),
    make_lower_problem,
    footnote=STANDARD_FORM_FOOTNOTE,
)
