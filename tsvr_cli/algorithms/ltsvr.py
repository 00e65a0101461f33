"""Lagrangian TSVR: TSVR with a squared hinge. With f = y - eps1, the lower function minimizes

1/2 ‖f - Gu‖² + reg/2 ‖u‖² + c1/2 Σ((Gu - f)+)²
"""

from tsvr_cli.algorithms.base import TwinAlgorithm
from tsvr_cli.algorithms.common import SHARED_REG, SQUARED_COST, TWIN_EPS
from tsvr_cli.losses import SquaredHinge
from tsvr_cli.solvers.problem import Problem


def make_lower_problem(rows: float, c: float, eps: float, reg: float) -> Problem:
    return Problem(ridge=reg, squares=True, shift=eps, loss=SquaredHinge(), cost=c, margin=-eps)


ALGORITHM = TwinAlgorithm("ltsvr", "LTSVR", (SQUARED_COST, TWIN_EPS, SHARED_REG), make_lower_problem)
