"""ν-SVR (Schölkopf et al. 2000), in the formulation of LIBSVM. One function and the tube radius e ≥ 0 minimize

1/2 ‖w‖² + c (nu n e + Σ(|y - Gu| - e)+)
"""

from tsvr_cli.algorithms.base import SingleFunctionAlgorithm
from tsvr_cli.algorithms.common import make_absolute_cost_range
from tsvr_cli.losses import Tube
from tsvr_cli.parameters import Parameter, ParameterRange, PilotEstimates
from tsvr_cli.solvers.problem import Problem

NU_VALUES = (0.1, 0.3, 0.5, 0.7, 0.9)


def make_problem(rows: float, c: float, nu: float) -> Problem:
    return Problem(ridge=1.0, free_bias=True, loss=Tube(0.0), cost=c, outside=nu)


def make_nu_range(pilot: PilotEstimates) -> ParameterRange:
    return ParameterRange(NU_VALUES, NU_VALUES, initial_value=0.5, simpler_direction="smaller")


PARAMETERS = Parameter("c", ("c",), make_absolute_cost_range), Parameter("nu", ("nu",), make_nu_range, max_value=1)
ALGORITHM = SingleFunctionAlgorithm("nusvr", "ν-SVR", PARAMETERS, make_problem)
