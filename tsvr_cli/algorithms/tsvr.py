"""TSVR (Peng 2010). With f = y - eps1, the lower function minimizes

1/2 ‖f - Gu‖² + reg/2 ‖u‖² + c1 Σ(Gu - f)+
"""

from tsvr_cli.algorithms.base import TwinAlgorithm
from tsvr_cli.algorithms.common import HINGE_COST, SHARED_REG, TWIN_EPS
from tsvr_cli.losses import Hinge
from tsvr_cli.solvers.problem import Problem


def make_lower_problem(rows: float, c: float, eps: float, reg: float) -> Problem:
    return Problem(ridge=reg, squares=True, shift=eps, loss=Hinge(), cost=c, margin=-eps)


ALGORITHM = TwinAlgorithm("tsvr", "TSVR", (HINGE_COST, TWIN_EPS, SHARED_REG), make_lower_problem)
