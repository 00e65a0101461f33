"""Twin support vector quantile regression, after Ye et al. (arXiv 2305.03894). The lower function minimizes

    1/2 ‖u‖² + c1 tau Σ(y - Gu) + c1 Σ(Gu - y + eps1)+

The upper function uses 1 - tau, so that both functions estimate the quantile tau.
"""

from tsvr_cli.algorithms.base import TwinAlgorithm
from tsvr_cli.algorithms.common import STANDARD_FORM_FOOTNOTE, TWIN_EPS, make_absolute_cost_range
from tsvr_cli.losses import Hinge
from tsvr_cli.parameters import Parameter, PilotEstimates
from tsvr_cli.solvers.problem import Problem


def make_lower_problem(rows: float, c: float, eps: float, tau: float) -> Problem:
    return Problem(ridge=1.0, tilt=c * tau, loss=Hinge(), cost=c, margin=-eps)


def make_upper_problem(rows: float, c: float, eps: float, tau: float) -> Problem:
    return make_lower_problem(rows, c, eps, 1 - tau)


def get_default_tau(pilot: PilotEstimates) -> float:
    return 0.5


PARAMETERS = (
    Parameter("c", ("c1", "c2"), make_absolute_cost_range),
    TWIN_EPS,
    Parameter("tau", ("tau", "tau"), get_default_tau, max_value=0.999),
)
ALGORITHM = TwinAlgorithm(
    "tsvqr",
    "TSVQR",
    PARAMETERS,
    make_lower_problem,
    upper_problem_factory=make_upper_problem,
    quantile_parameter="tau",
    footnote=STANDARD_FORM_FOOTNOTE,
)
