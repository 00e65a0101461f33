"""TBSVR, also called ε-TSVR (Shao et al. 2013). The lower function minimizes

c3/2 ‖u‖² + 1/2 ‖y - Gu‖² + c1 Σ(Gu - y - eps1)+
"""

from tsvr_cli.algorithms.base import TwinAlgorithm
from tsvr_cli.algorithms.common import HINGE_COST, TWIN_EPS, TWIN_REG
from tsvr_cli.losses import Hinge
from tsvr_cli.solvers.problem import Problem


def make_lower_problem(rows: float, c: float, reg: float, eps: float) -> Problem:
    return Problem(ridge=reg, squares=True, loss=Hinge(), cost=c, margin=eps)


ALGORITHM = TwinAlgorithm("tbsvr", "TBSVR", (HINGE_COST, TWIN_REG, TWIN_EPS), make_lower_problem)
