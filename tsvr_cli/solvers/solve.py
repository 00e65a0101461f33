"""The entry points of the solvers, which try each applicable solver until the duality gap certifies a solution.

In these functions, `target_indices` gives each problem's row of `design.targets`, and defaults to 0. `noise` is a
typical residual size, as a scalar or with one value per target, from which ADMM chooses rho.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from tsvr_cli.arrays import Array, IndexArray
from tsvr_cli.backend.base import get_backend
from tsvr_cli.backend.threads import split_rows
from tsvr_cli.errors import TsvrError
from tsvr_cli.solvers.admm import ADMMSolver
from tsvr_cli.solvers.bias_and_epsilon import fix_optimal_epsilons, optimize_bias
from tsvr_cli.solvers.certificate import compute_relative_gaps
from tsvr_cli.solvers.design import Design
from tsvr_cli.solvers.least_squares import solve_least_squares
from tsvr_cli.solvers.problem import Batch, PrimalDualPoint, Problem, TargetIndices, group_by_formulation
from tsvr_cli.solvers.registry import EXACT_TOLERANCE, SolveRequest, SolverSpec, select_solvers

# The relative duality gap that is accepted, and recorded as the tolerance, if an ill-conditioned problem stalls.
FALLBACK_TOLERANCE = 1e-6


class UncertifiedError(TsvrError):
    """No solver reached the required duality gap. Callers append a remedy that depends on the user's options."""


@dataclass(frozen=True)
class Solution:
    """The certified coefficients of a sequence of problems, with any mirroring and shift undone."""

    coefficients: Array  # of shape (problem_count, coefficient_count)
    problems: tuple[Problem, ...]  # with any optimized epsilon fixed at its optimum
    support_mask: np.ndarray  # a row mask for each target: on or beyond a kink in any of that target's problems
    duality_gap: float  # the largest relative duality gap
    tolerance: float  # the requested tolerance if it was met, and otherwise FALLBACK_TOLERANCE
    solver_name: str


def solve(
    design: Design,
    problems: Sequence[Problem],
    tolerance: float = EXACT_TOLERANCE,
    use_quadprog: bool = False,
    noise: float | Array | None = None,
    warm_start: PrimalDualPoint | None = None,
    target_indices: TargetIndices | None = None,
) -> Solution:
    """Solve `problems` on `design` to the relative duality gap `tolerance`, or raise UncertifiedError.

    `target_indices` selects each problem's target, and `use_quadprog` requests the quadprog solver. `noise` and
    `warm_start`, a solution on a subset of the rows, affect only the speed. Problems of different formulations are
    solved separately, without `warm_start`.
    """
    batch_target_indices = _check_target_indices(design, problems, target_indices)
    if len(group_by_formulation(problems)) > 1:
        solutions = [
            solve(design, [problem], tolerance, use_quadprog, noise, target_indices=batch_target_indices[[i]])
            for i, problem in enumerate(problems)
        ]
        return Solution(
            np.vstack([solution.coefficients for solution in solutions]),
            tuple(solution.problems[0] for solution in solutions),
            np.any([solution.support_mask for solution in solutions], axis=0),
            max(solution.duality_gap for solution in solutions),
            max(solution.tolerance for solution in solutions),
            " and ".join(dict.fromkeys(solution.solver_name for solution in solutions)),
        )
    batch = Batch(problems, target_indices=batch_target_indices)
    request = SolveRequest(design, batch, tolerance, _get_noise_scales(design, batch, noise), warm_start)
    solver, solved_design, point, gap = _find_certified_point(request, use_quadprog)
    coefficients = optimize_bias(solved_design, batch, point.coefficients)
    batch = fix_optimal_epsilons(solved_design, batch, coefficients)[0]
    return Solution(
        batch.restore_coefficients(coefficients),
        tuple(batch.problems),
        _find_support_vectors(solved_design, batch, coefficients, point),
        gap,
        tolerance if gap <= tolerance else FALLBACK_TOLERANCE,
        solver.name,
    )


def _check_target_indices(
    design: Design, problems: Sequence[Problem], target_indices: TargetIndices | None
) -> IndexArray:
    """Return `target_indices` as an array, or zeros for None.

    Raise ValueError unless it has one index for each of `problems`, within the range of the targets of `design`.
    """
    if target_indices is None:
        return np.zeros(len(problems), np.intp)
    indices, target_count = np.asarray(target_indices, np.intp), len(design.targets)
    if indices.shape != (len(problems),):
        raise ValueError(f"target_indices must have shape ({len(problems)},), but has shape {indices.shape}")
    if indices.min() < 0 or indices.max() >= target_count:
        raise ValueError(f"target_indices must be from 0 to {target_count - 1}, but are {indices.tolist()}")
    return indices


def _get_noise_scales(design: Design, batch: Batch, noise: float | Array | None) -> Array:
    """Return a column with the `noise` of each problem of `batch`.

    None or 0 selects half of the standard deviation of the problem's target in `design`.
    """
    if isinstance(noise, float) and noise and len(design.targets) == 1:  # the usual case, in every solve of a search
        return np.array([[noise]])
    noise_by_target = np.full(len(design.targets), 0.0 if noise is None else noise, float)[:, None]
    noise_scales = design.select_by_target(batch, noise_by_target)
    return np.where(noise_scales == 0, design.get_target_stds(batch) / 2, noise_scales)


def _find_certified_point(
    initial_request: SolveRequest, use_quadprog: bool
) -> tuple[SolverSpec, Design, PrimalDualPoint, float]:
    """Return the first solver whose solution of `initial_request` is certified. `use_quadprog` requests quadprog.

    The other results are the design that the solver used, its point and its relative duality gap.
    """
    min_gap = np.inf
    for solver, request in _iterate_attempts(initial_request, use_quadprog):
        point, gap = _find_best_point(request.design, request.batch, solver.iterate_points(request), request.tolerance)
        if point and gap <= max(request.tolerance, FALLBACK_TOLERANCE):
            return solver, request.design, point, gap
        min_gap = min(min_gap, gap)
    raise UncertifiedError(
        f"no solver could certify this fit: the smallest relative duality gap was {min_gap:.1e}, "
        f"which exceeds the tolerance {max(initial_request.tolerance, FALLBACK_TOLERANCE):.1e}"
    )


def _iterate_attempts(request: SolveRequest, use_quadprog: bool) -> Iterator[tuple[SolverSpec, SolveRequest]]:
    """Yield each solver to try, with `request` adapted to it. `use_quadprog` requests the quadprog solver.

    For a dense float32 operator, only the first solver is tried before the Gram matrix is recomputed in float64.
    """
    solvers = select_solvers(request, use_quadprog)
    is_dense_float32 = request.design.operator.is_dense and request.design.operator.dtype == np.float32
    for attempt_index, solver in enumerate([solvers[0], *solvers] if is_dense_float32 else solvers):
        design = request.design
        if not solver.can_skip_zero_weights and not design.weights.all():
            design = design.take(np.flatnonzero(design.weights))
        if attempt_index and design.operator.gram_dtype == np.float32:
            design = design.with_operator(design.dense_operator.with_float64_gram())
        request = replace(request, design=design)
        yield solver, request


def _find_best_point(
    design: Design, batch: Batch, points: Iterator[PrimalDualPoint], tolerance: float
) -> tuple[PrimalDualPoint | None, float]:
    """Return the element of `points` with the smallest relative duality gap for `batch` on `design`, and that gap.

    Iteration stops when the gap reaches `tolerance`, or stalls below FALLBACK_TOLERANCE.
    """
    best_point, min_gap = None, np.inf
    with suppress(np.linalg.LinAlgError), np.errstate(all="ignore"):
        for point in points:
            gap = float(compute_relative_gaps(design, batch, point).max())
            has_stalled = gap > min_gap / 2
            if gap < min_gap:
                best_point, min_gap = point, gap
            if min_gap <= tolerance or (has_stalled and min_gap <= FALLBACK_TOLERANCE):
                break
    return best_point, min_gap


def solve_inexact(
    design: Design,
    problems: Sequence[Problem],
    noise: float | Array,
    iteration_count: int,
    should_optimize_bias: bool = False,
    target_indices: TargetIndices | None = None,
) -> Array:
    """Return uncertified coefficients of `problems` on `design` after `iteration_count` ADMM iterations.

    They serve to rank search candidates. `target_indices` selects each problem's target, and rho is chosen from the
    typical residual size `noise`. Problems without a loss are solved directly. `should_optimize_bias` replaces the bias
    by its exact optimum.
    """
    batch = Batch(problems, target_indices=_check_target_indices(design, problems, target_indices))
    if not batch.has_loss:
        return batch.restore_coefficients(solve_least_squares(design, batch).coefficients)
    solver = ADMMSolver(design, batch, _get_noise_scales(design, batch, noise))
    solver.run_iterations(iteration_count)
    return batch.restore_coefficients(
        optimize_bias(design, batch, solver.coefficients) if should_optimize_bias else solver.coefficients
    )


def solve_in_batches(
    design: Design,
    problems: Sequence[Problem],
    tolerance: float,
    noise: float | Array | None = None,
    warm_starts: dict[Problem, PrimalDualPoint] | None = None,
    target_indices: TargetIndices | None = None,
) -> Array:
    """Return certified coefficients for many `problems` of one formulation, solved in batches that fit the CPU cache.

    `tolerance` is the relative duality gap, `noise` is the typical residual size, and `target_indices` selects each
    problem's target. The row of a problem that no solver can certify is NaN. If `warm_starts` is given, it receives
    each problem's primal-dual point, from which a solve on more rows can start. This requires a `design` with a single
    target.
    """
    if warm_starts is not None and len(design.targets) > 1:
        raise ValueError(f"warm_starts requires a design with one target, but the design has {len(design.targets)}")
    target_indices = _check_target_indices(design, problems, target_indices)
    # The interior point method stores a Hessian for each problem, whereas ADMM benefits from larger batches, which
    # share each pass over the rows.
    chunks = get_backend().split_blocks(len(problems), design.row_count + design.coefficient_count**2 // 8, 2**14)
    if not design.operator.is_dense:  # without a squared term, rho must be adapted for each problem separately
        chunks = split_rows(len(problems), design.operator.max_batch_problems if problems[0].squares else 1)
    elif tolerance > FALLBACK_TOLERANCE and len(chunks) > len(problems) / 8:
        chunks = split_rows(len(problems), 8)
    batches = (Batch(problems[chunk], target_indices=target_indices[chunk]) for chunk in chunks)
    return np.vstack([_solve_batch(design, batch, tolerance, noise, warm_starts) for batch in batches])


def _solve_batch(
    design: Design,
    batch: Batch,
    tolerance: float,
    noise: float | Array | None,
    warm_starts: dict[Problem, PrimalDualPoint] | None,
) -> Array:
    """Return coefficients for `batch` on `design`, certified to the relative duality gap `tolerance`.

    On failure, retry each problem separately, and return NaN for one that fails again. `noise` is the typical residual
    size. `warm_starts`, if given, receives the primal-dual point of each certified problem.
    """
    request = SolveRequest(design, batch, tolerance, _get_noise_scales(design, batch, noise))
    try:
        _, solved_design, point, _ = _find_certified_point(request, use_quadprog=False)
    except UncertifiedError:
        if len(batch) == 1:
            return np.full((1, design.coefficient_count), np.nan)
        return np.vstack(
            [_solve_batch(design, batch.take([i]), tolerance, noise, warm_starts) for i in range(len(batch))]
        )
    if warm_starts is not None:
        warm_starts.update(
            (problem, PrimalDualPoint(point.coefficients[[i]], point.multipliers[[i]]))
            for i, problem in enumerate(batch.problems)
        )
    return batch.restore_coefficients(optimize_bias(solved_design, batch, point.coefficients))


def _find_support_vectors(design: Design, batch: Batch, coefficients: Array, point: PrimalDualPoint) -> np.ndarray:
    """Return a mask, shaped like `design.target`, of the rows on or beyond a kink of `batch` at `coefficients`.

    Without a loss, all rows count. A residual equals its kink only to within the solver's tolerance, so the multiplier
    in `point` decides borderline rows.
    """
    support_mask = np.zeros(design.targets.shape, dtype=bool)
    cast_coefficients, target_stds = coefficients.astype(design.operator.dtype), design.get_target_stds(batch)
    unique_target_indices = set(batch.target_indices.tolist())

    def fill_block(block: slice) -> None:
        residuals = design.compute_residuals(batch, cast_coefficients, block)
        relative_multipliers = np.abs(point.multipliers[:, block]) / design.get_costs(batch, block)
        is_support = batch.compute_excess(residuals) / target_stds + relative_multipliers >= -1e-9
        for target_index in unique_target_indices:
            support_mask[target_index, block] = is_support[batch.target_indices == target_index].any(axis=0)

    if batch.has_loss:
        get_backend().run_blocks(fill_block, design.operator.row_blocks)
    else:
        support_mask[batch.target_indices] = True
    return support_mask.reshape(design.target.shape)
