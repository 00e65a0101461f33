"""LS-TSVR (Kumar and Gopal). With f = y - eps1, the lower function minimizes

1/2 ‖w‖² + c1/2 ‖f - Gu‖²
"""

from tsvr_cli.algorithms.base import TwinAlgorithm
from tsvr_cli.algorithms.common import TWIN_EPS
from tsvr_cli.parameters import Parameter, ParameterRange, PilotEstimates, make_log2_range
from tsvr_cli.solvers.problem import Problem


def make_lower_problem(rows: float, c: float, eps: float) -> Problem:
    return Problem(ridge=1 / c, free_bias=True, squares=True, shift=eps)


def make_c_range(pilot: PilotEstimates) -> ParameterRange:
    return make_log2_range(1 / pilot.ridge, "smaller", max_exponent=16 if pilot.is_overparameterized else 8)


ALGORITHM = TwinAlgorithm(
    "lstsvr", "LS-TSVR", (Parameter("c", ("c1", "c2"), make_c_range), TWIN_EPS), make_lower_problem
)
