"""The table of solvers in order of priority, with the conditions under which each is supported and preferred."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from math import log10

import numpy as np

from tsvr_cli.arrays import Array
from tsvr_cli.errors import TsvrError
from tsvr_cli.solvers.admm import iterate_admm
from tsvr_cli.solvers.design import Design
from tsvr_cli.solvers.dual import iterate_quadprog
from tsvr_cli.solvers.interior_point import solve_interior_point, solve_rotated_interior_point
from tsvr_cli.solvers.least_squares import iterate_conjugate_gradients, solve_least_squares
from tsvr_cli.solvers.newton import solve_newton
from tsvr_cli.solvers.problem import Batch, PrimalDualPoint
from tsvr_cli.solvers.screening import compute_working_set_size, iterate_screening

EXACT_TOLERANCE = 1e-9  # the relative duality gap at which a solution counts as exact
# Up to this size, quadprog is within a millisecond of the interior point method, and exact to rounding error.
MAX_PREFERRED_QUADPROG_VARIABLES = 50
MAX_FALLBACK_QUADPROG_VARIABLES = 1000  # a solve of this size takes a few seconds
# Up to this column count, an interior point iteration costs little more than an ADMM iteration.
ADMM_COLUMN_THRESHOLD = 48
# ADMM may use this many iterations, or one per column if that is more: about the cost of an interior point solve.
DENSE_ADMM_ITERATIONS = 400
FALLBACK_ADMM_ITERATIONS = 20_000
# Scales the limit for operators that only ADMM supports: 200 iterations for a gap of 1e-3, and 1,250 for 1e-6.
ADMM_ITERATION_FACTOR = 50


@dataclass(frozen=True)
class SolveRequest:
    """The arguments of one solve, and the properties of them that determine the choice of solver."""

    design: Design
    batch: Batch
    tolerance: float  # the required relative duality gap
    noise_scales: Array  # a column of typical residual sizes
    warm_start: PrimalDualPoint | None = None  # a solution of the same problems on a subset of the rows

    @property
    def is_dense_quadratic_program(self) -> bool:
        """Whether the loss is a sum of hard or soft hinges, and the operator is dense."""
        return self.batch.has_loss and bool(self.batch.loss.kinks) and self.design.operator.is_dense

    @property
    def max_admm_iterations(self) -> int:
        if self.design.operator.is_dense:
            return max(DENSE_ADMM_ITERATIONS, self.design.coefficient_count)
        factor = ADMM_ITERATION_FACTOR * self.design.operator.iteration_limit_factor
        return round(factor * (log10(self.tolerance) + 1) ** 2)

    def run_admm(self, max_iterations: int) -> Iterator[PrimalDualPoint]:
        return iterate_admm(self.design, self.batch, self.noise_scales, max_iterations, self.warm_start)

    @property
    def can_use_interior_point(self) -> bool:
        return self.is_dense_quadratic_program and self.batch.loss.is_piecewise_linear

    @property
    def can_use_newton(self) -> bool:
        return (
            self.is_dense_quadratic_program and self.batch.loss.is_piecewise_quadratic and self.batch.has_squared_term
        )

    def has_small_dual(self, max_variables: int) -> bool:
        """Return whether each dual has at most `max_variables` variables, and each target has at most two problems.

        quadprog solves one problem at a time, so it is unsuitable for the larger batches of a search.
        """
        variable_count = self.design.row_count * len(self.batch.loss.kinks)
        return variable_count <= max_variables and int(np.bincount(self.batch.target_indices).max()) <= 2


@dataclass(frozen=True)
class SolverSpec:
    """A solver and the conditions for using it.

    `iterate_points` lazily yields successively refined points, so a solver runs only if all preceding solvers fail.
    """

    name: str
    iterate_points: Callable[[SolveRequest], Iterator[PrimalDualPoint]]
    supports: Callable[[SolveRequest], bool]
    is_preferred: Callable[[SolveRequest], bool] = lambda request: True
    can_skip_zero_weights: bool = False  # if false, the rows of weight 0 are removed before the solver runs


def _iterate_newton(request: SolveRequest) -> Iterator[PrimalDualPoint]:
    target_stds = request.design.get_target_stds(request.batch)[:, 0]
    for relative_tolerance in (1e-7, 1e-12):
        yield solve_newton(request.design, request.batch, relative_tolerance * target_stds)


CHOLESKY = SolverSpec(
    "Cholesky",
    lambda request: (
        solve_least_squares(request.design, request.batch, refinement_count) for refinement_count in (0, 2, 10)
    ),
    supports=lambda request: not (request.batch.has_loss or request.design.operator.is_iterative),
    can_skip_zero_weights=True,
)
CONJUGATE_GRADIENTS = SolverSpec(
    "conjugate gradients",
    lambda request: iterate_conjugate_gradients(request.design, request.batch, request.tolerance, request.warm_start),
    supports=lambda request: request.design.operator.is_iterative and not request.batch.has_loss,
    can_skip_zero_weights=True,
)
QUADPROG = SolverSpec(
    "quadprog",
    lambda request: iterate_quadprog(request.design, request.batch),
    supports=lambda request: request.is_dense_quadratic_program,
)
SOLVERS_BY_PRIORITY = (
    CHOLESKY,
    CONJUGATE_GRADIENTS,
    SolverSpec(
        "quadprog",
        QUADPROG.iterate_points,
        QUADPROG.supports,
        is_preferred=lambda request: request.has_small_dual(MAX_PREFERRED_QUADPROG_VARIABLES),
    ),
    SolverSpec(
        "ADMM",
        lambda request: request.run_admm(request.max_admm_iterations),
        supports=lambda request: request.batch.has_loss,
        is_preferred=lambda request: (
            not request.design.operator.is_dense
            or (request.tolerance > EXACT_TOLERANCE and request.design.coefficient_count > ADMM_COLUMN_THRESHOLD)
        ),
        can_skip_zero_weights=True,
    ),
    SolverSpec("Newton", _iterate_newton, supports=lambda request: request.can_use_newton),
    SolverSpec(
        "screening",
        lambda request: iterate_screening(request.design, request.batch, request.tolerance / 10),
        supports=lambda request: request.can_use_interior_point and request.design.row_costs is None,
        is_preferred=lambda request: request.design.row_count > 6 * compute_working_set_size(request.design),
    ),
    SolverSpec(
        "interior point",
        lambda request: (
            solve_interior_point(request.design, request.batch, request.tolerance * factor) for factor in (0.1, 1e-3)
        ),
        supports=lambda request: request.can_use_interior_point,
    ),
    SolverSpec(
        "interior point",
        lambda request: (
            solve_rotated_interior_point(request.design, request.batch, request.tolerance * factor)
            for factor in (0.1, 10, 300)
        ),
        supports=lambda request: request.can_use_interior_point,
    ),
    SolverSpec(
        "quadprog",
        QUADPROG.iterate_points,
        QUADPROG.supports,
        is_preferred=lambda request: (
            request.has_small_dual(MAX_FALLBACK_QUADPROG_VARIABLES)
            and not request.has_small_dual(MAX_PREFERRED_QUADPROG_VARIABLES)
        ),
    ),
    SolverSpec(
        "ADMM",
        lambda request: request.run_admm(FALLBACK_ADMM_ITERATIONS),
        supports=lambda request: request.batch.has_loss,
        is_preferred=lambda request: (
            request.design.operator.is_dense and not (request.can_use_interior_point or request.can_use_newton)
        ),
    ),
)


def select_solvers(request: SolveRequest, use_quadprog: bool) -> list[SolverSpec]:
    """Return the solvers to try for `request`, in order. With `use_quadprog`, only quadprog may handle a loss."""
    candidates = (CHOLESKY, CONJUGATE_GRADIENTS, QUADPROG) if use_quadprog else SOLVERS_BY_PRIORITY
    solvers = [solver for solver in candidates if solver.supports(request)]
    if not solvers:
        if not request.design.operator.is_dense:
            raise TsvrError(
                "--solver quadprog requires a dense feature matrix, but the operator is "
                f"{type(request.design.operator).__name__}; omit --solver quadprog"
            )
        raise TsvrError(
            f"--solver quadprog requires a loss that defines `kinks`, but {type(request.batch.loss).__name__} "
            "does not; omit --solver quadprog"
        )
    return [solver for solver in solvers if solver.is_preferred(request)]
