"""ε-SVR (Vapnik), the reference algorithm. Its bounds are Gu ± eps, where the function Gu minimizes

1/2 ‖w‖² + c Σ(|y - Gu| - eps)+
"""

from tsvr_cli.algorithms.base import SingleFunctionAlgorithm
from tsvr_cli.algorithms.common import get_default_eps, make_absolute_cost_range
from tsvr_cli.losses import Tube
from tsvr_cli.parameters import Parameter, ParameterRange, PilotEstimates
from tsvr_cli.solvers.problem import Problem


def make_problem(rows: float, c: float, eps: float) -> Problem:
    return Problem(ridge=1.0, free_bias=True, loss=Tube(eps), cost=c)


def make_eps_range(pilot: PilotEstimates) -> ParameterRange:
    radii = tuple(
        multiple * pilot.target_std for multiple in (0, 1e-5, 1e-4, 0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 0.6, 1)
    )
    return ParameterRange((radii[3], *radii[5:9]), radii, initial_value=pilot.noise_std / 3, simpler_direction="larger")


ALGORITHM = SingleFunctionAlgorithm(
    "svr",
    "SVR",
    (
        Parameter("c", ("c",), make_absolute_cost_range),
        Parameter("eps", ("eps",), make_eps_range, can_be_zero=True, get_protocol_value=get_default_eps),
    ),
    make_problem,
)
