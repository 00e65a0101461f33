"""ν-TSVR, after Rastogi, Anand and Chandra (2017). The lower function and the margin e ≥ 0 minimize

    c3/2 ‖u‖² + 1/2 ‖y - Gu‖² + c1 (nu1 e + 1/n Σ(Gu - y - e)+)

The fraction of the rows with Gu - y > e is at most nu1.
"""

from tsvr_cli.algorithms.base import TwinAlgorithm
from tsvr_cli.algorithms.common import STANDARD_FORM_FOOTNOTE, TWIN_REG
from tsvr_cli.losses import Hinge
from tsvr_cli.parameters import Parameter, ParameterRange, PilotEstimates, make_log2_range
from tsvr_cli.solvers.problem import Problem

NU_VALUES = (0.05, 0.2, 0.5)


def make_lower_problem(rows: float, c: float, reg: float, nu: float) -> Problem:
    return Problem(ridge=reg, squares=True, loss=Hinge(), cost=c / rows, outside=nu)


def make_c_range(pilot: PilotEstimates) -> ParameterRange:
    return make_log2_range(
        pilot.total_weight * pilot.noise_std / 4, "smaller", scale=pilot.total_weight * pilot.target_std
    )


def make_nu_range(pilot: PilotEstimates) -> ParameterRange:
    return ParameterRange(NU_VALUES, NU_VALUES, initial_value=0.2, simpler_direction="smaller")


PARAMETERS = (
    Parameter("c", ("c1", "c2"), make_c_range),
    TWIN_REG,
    Parameter("nu", ("nu1", "nu2"), make_nu_range, max_value=1),
)
ALGORITHM = TwinAlgorithm("nutsvr", "ν-TSVR", PARAMETERS, make_lower_problem, footnote=STANDARD_FORM_FOOTNOTE)
