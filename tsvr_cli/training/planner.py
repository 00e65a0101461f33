"""The planner: the representation, memory, tolerance and fold count of a fit, decided before any allocation."""

from contextlib import suppress
from dataclasses import dataclass, replace
from math import ceil

import numpy as np

from tsvr_cli.backend.memory import PROCESS_OVERHEAD_BYTES
from tsvr_cli.errors import TsvrError
from tsvr_cli.linalg.operator import DesignOperator
from tsvr_cli.solvers.dual import estimate_quadprog_seconds
from tsvr_cli.solvers.registry import EXACT_TOLERANCE
from tsvr_cli.training.config import FitConfig
from tsvr_cli.training.device_plan import DevicePlan
from tsvr_cli.training.kernel_plan import MAX_DENSE_KERNEL_ROWS, KernelPlan, count_sufficient_folds
from tsvr_cli.training.memory import SQUARE_MATRIX_COUNT, DataShape

# In these names, cost is the row count times the squared feature count.
MAX_INTERIOR_POINT_COST = 2e8  # above it, ADMM is several times faster than the interior-point method
MAX_CERTIFIED_SEARCH_COST = 2e9  # above it, a pattern search with certified solves takes many seconds
MAX_ALL_FOLDS_COST = 3e9  # summed over the folds of a search; about 0.1 s

ADMM_TOLERANCE = 1e-6  # ADMM reaches it in a few hundred iterations, and single precision resolves it
# The fit is then within 1% of a residual, which is the size of the error of the kernel approximations.
APPROXIMATE_TOLERANCE = 1e-4
MAX_SPARSE_ROW_SPACE_ROWS = 1000  # up to this limit, the direct solvers take about a second at most
SPARSE_SOLVER_VECTOR_COUNT = 200  # of conjugate gradients within ADMM, for one batch of a search
MAX_QUADPROG_SECONDS = 600  # the default solvers give the same solution in seconds
SUFFICIENT_HELD_OUT_ROWS = 5000  # they determine the difference of two candidates' errors to a fraction of a percent


@dataclass(frozen=True)
class LinearPlan:
    """The plan of a fit with the linear kernel."""

    shape: DataShape
    config: FitConfig
    force_explicit: bool

    @property
    def uses_row_space(self) -> bool:
        """Whether the problem is solved in the span of the rows, the only explicit form of sparse features."""
        shape = self.shape
        if shape.is_sparse:
            return self.force_explicit or shape.row_count <= min(shape.feature_count, MAX_SPARSE_ROW_SPACE_ROWS)
        return shape.feature_count > shape.row_count

    def estimate_peak_bytes(self) -> int:
        """Return the peak memory of the fit, or raise TsvrError if it exceeds the budget."""
        shape = self.shape
        row_count, feature_count = shape.row_count, shape.feature_count
        if self.uses_row_space:
            rank = min(row_count, feature_count)
            solver_elements = row_count**2 + row_count * rank + SQUARE_MATRIX_COUNT * rank**2
        elif shape.is_sparse:
            solver_elements = SPARSE_SOLVER_VECTOR_COUNT * (row_count + feature_count)
        else:
            solver_elements = SQUARE_MATRIX_COUNT * feature_count**2
        centered_copy_bytes = 0 if self.config.should_scale else shape.matrix_bytes
        peak_bytes = shape.data_bytes + centered_copy_bytes + 8 * solver_elements
        self.config.memory.check_available(peak_bytes, shape.format_size())
        return peak_bytes


def plan_fit(
    shape: DataShape, config: FitConfig, ridge: float = 1.0, force_explicit: bool = False, force_double: bool = False
) -> LinearPlan | KernelPlan | DevicePlan:
    """Return the plan of the fit `config` on data of `shape`, or raise TsvrError if it exceeds the memory budget.

    `ridge` is the L2 penalty relative to a row of weight 1. `force_explicit` requests a dense feature matrix, which
    every solver supports. `force_double` rules out single precision.
    """
    plan: LinearPlan | KernelPlan | DevicePlan
    if config.kernel.is_linear:
        plan = LinearPlan(shape, config, force_explicit)
    elif config.uses_gpu and not force_explicit:
        plan = DevicePlan(shape, config, ridge)
    else:
        if config.uses_gpu:  # explicit features are on the host, but they must still represent the exact kernel
            config = replace(config, landmark_count=shape.row_count)
        plan = KernelPlan.from_request(shape, config, ridge, force_explicit, force_double)
    plan.estimate_peak_bytes()
    return plan


def can_form_explicit_features(shape: DataShape, config: FitConfig) -> bool:
    """Return whether a dense feature matrix for data of `shape` fits in the memory budget of `config`.

    With --device it must also be small, because it is solved on the host.
    """
    if config.uses_gpu and shape.row_count > MAX_DENSE_KERNEL_ROWS:
        return False
    try:
        plan_fit(shape, config, force_explicit=True)
    except TsvrError:
        return False
    return True


def count_concurrent_fits(shape: DataShape, config: FitConfig, worker_bytes: int | None = None) -> int:
    """Return the number of fits that the memory budget holds at once in either precision, or 0 if it holds none.

    Each fit applies `config` to data of `shape`. With `worker_bytes`, each fit runs in a process of its own, which
    holds that many additional bytes.
    """
    try:
        fit_bytes = plan_fit(shape, config).estimate_peak_bytes()
    except TsvrError:
        return 0
    with suppress(TsvrError):
        fit_bytes = max(fit_bytes, plan_fit(shape, config, force_double=True).estimate_peak_bytes())
    fit_bytes += -PROCESS_OVERHEAD_BYTES if worker_bytes is None else worker_bytes
    return max((config.memory.available_bytes - PROCESS_OVERHEAD_BYTES) // fit_bytes, 1)


def choose_tolerance(operator: DesignOperator, is_exact: bool, config: FitConfig) -> float:
    """Return the relative duality gap to reach for the algorithm, kernel and solver of `config`.

    `is_exact` is whether `operator` represents the kernel exactly.
    """
    is_single_precision, is_least_squares = operator.gram_dtype == np.float32, config.algorithm.is_least_squares
    if operator.is_iterative and (is_single_precision or (config.kernel.is_linear and not is_least_squares)):
        return APPROXIMATE_TOLERANCE
    if is_least_squares or (operator.is_dense and (config.use_quadprog or config.kernel.is_linear)):
        return ADMM_TOLERANCE if is_single_precision else EXACT_TOLERANCE
    if operator.row_count > MAX_DENSE_KERNEL_ROWS and (config.uses_gpu or not is_exact):
        return APPROXIMATE_TOLERANCE
    return (
        EXACT_TOLERANCE if operator.is_dense and _estimate_cost(operator) <= MAX_INTERIOR_POINT_COST else ADMM_TOLERANCE
    )


def can_repeat_search(operator: DesignOperator) -> bool:
    """Return whether it is affordable to repeat a pattern search on `operator` with certified solves."""
    return operator.is_dense and _estimate_cost(operator) <= MAX_CERTIFIED_SEARCH_COST


def choose_fold_count(available_count: int, operator: DesignOperator, config: FitConfig) -> int:
    """Return how many of `available_count` folds a search evaluates, or raise TsvrError if they exceed the budget.

    A search evaluates all folds, unless they are expensive on `operator` and a subset holds out enough rows. `config`
    gives the memory budget and the user's fold and repeat counts.
    """
    if config.folds is not None or config.repeat_count > 1:
        fold_count = available_count
    elif operator.is_dense:
        affordable_count = int(MAX_ALL_FOLDS_COST / _estimate_cost(operator))
        sufficient_count = ceil(available_count * SUFFICIENT_HELD_OUT_ROWS / operator.row_count)
        fold_count = min(available_count, max(2, affordable_count, sufficient_count))
    else:
        fold_count = count_sufficient_folds(available_count, operator.row_count)
    config.memory.check_available(
        fold_count * operator.fold_bytes, f"the {fold_count:,} folds of this search", "decrease --folds or --repeats"
    )
    return fold_count


def check_quadprog_time(row_count: int, config: FitConfig, fit_count: int = 1) -> None:
    """Raise TsvrError if `fit_count` fits with --solver quadprog would exceed MAX_QUADPROG_SECONDS.

    Each fit applies `config` to `row_count` rows.
    """
    if not config.use_quadprog:
        return
    if (
        seconds := fit_count * estimate_quadprog_seconds(row_count, config.algorithm.example_problems)
    ) > MAX_QUADPROG_SECONDS:
        raise TsvrError(
            f"--solver quadprog would take about {seconds / 60:,.0f} minutes for {config.algorithm.name} on "
            f"{row_count:,} rows, which exceeds the limit of {MAX_QUADPROG_SECONDS // 60} minutes; "
            "--solver auto solves the same problem"
        )


def _estimate_cost(operator: DesignOperator) -> int:
    return operator.row_count * operator.coefficient_count**2
