"""TPISVR (Peng 2012). With 0 < nu1 < c1, the lower function minimizes

    1/2 ‖w‖² - nu1/n Σ Gu + c1/n Σ(Gu - y)+

which is a regularized quantile regression at the quantile nu1/c1.
"""

from tsvr_cli.algorithms.base import TwinAlgorithm
from tsvr_cli.losses import Hinge
from tsvr_cli.parameters import Parameter, ParameterRange, PilotEstimates, make_log2_range
from tsvr_cli.solvers.problem import Problem

QUANTILE_GRID = (0.05, 0.1, 0.2, 0.3, 0.4, 0.5)


def make_lower_problem(rows: float, c: float, nu: float) -> Problem:
    return Problem(ridge=1.0, free_bias=True, tilt=nu / rows, loss=Hinge(), cost=c / rows)


def make_c_range(pilot: PilotEstimates) -> ParameterRange:
    initial_value = 2 * pilot.total_weight * pilot.noise_std / pilot.ridge
    max_exponent = 12 if pilot.is_overparameterized else 8
    return make_log2_range(
        initial_value, "smaller", max_exponent=max_exponent, scale=pilot.total_weight * pilot.target_std
    )


def make_nu_range(pilot: PilotEstimates) -> ParameterRange:
    return ParameterRange(
        QUANTILE_GRID, (0.01, 0.02, *QUANTILE_GRID), initial_value=0.3, simpler_direction="larger", initial_stride=2
    )


ALGORITHM = TwinAlgorithm(
    "tpisvr",
    "TPISVR",
    (
        Parameter("c", ("c1", "c2"), make_c_range),
        Parameter("nu", ("nu1", "nu2"), make_nu_range, upper_limit_parameter="c"),
    ),
    make_lower_problem,
)
