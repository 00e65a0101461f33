"""A working set method that solves piecewise linear problems on many rows exactly, through small subproblems.

Near the optimum, most rows lie well inside one linear segment of the loss. The rows of each segment are aggregated into
their weighted mean, which is exact provided that none of them changes segment. Only the rows near a kink, the working
set, remain individual. The certificate on all rows detects any row that has changed segment.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import reduce

import numpy as np

from tsvr_cli.arrays import Array
from tsvr_cli.backend.base import get_backend
from tsvr_cli.solvers.bias_and_epsilon import fix_optimal_epsilons
from tsvr_cli.solvers.design import Design
from tsvr_cli.solvers.interior_point import solve_interior_point
from tsvr_cli.solvers.newton import estimate_kink_distances, run_damped_newton
from tsvr_cli.solvers.problem import Batch, PrimalDualPoint


def compute_working_set_size(design: Design) -> int:
    """Return the number of rows of `design` in the initial working set."""
    return int(max(1000, 20 * design.coefficient_count, np.sqrt(design.row_count * design.coefficient_count) / 1.5))


def iterate_screening(design: Design, batch: Batch, tolerance: float) -> Iterator[PrimalDualPoint]:
    """Yield solutions of `batch` for a growing working set, until its size reaches half of the rows of `design`.

    Each subproblem is solved to the relative duality gap `tolerance`.
    """
    working_set_size = compute_working_set_size(design)
    coefficients = _solve_subsample(design, batch)
    fixed_batch = fix_optimal_epsilons(design, batch, coefficients)[0]
    step_tolerances = 2 * estimate_kink_distances(design, fixed_batch, coefficients, working_set_size)
    coefficients = run_damped_newton(design, batch, coefficients, step_tolerances, max_iterations=12)
    sensitivities = _compute_row_sensitivities(design)
    working_mask = np.zeros((len(batch), design.row_count), dtype=bool)
    segments, distances = _assign_segments(design, batch, coefficients, sensitivities)
    while working_set_size < design.row_count / 2:
        sampled_distances = distances[:, :: 1 + design.row_count // 65536]
        thresholds = np.quantile(sampled_distances, working_set_size / design.row_count, axis=1, keepdims=True)
        working_mask |= distances < thresholds
        point = _solve_aggregated(design, batch, segments, working_mask, tolerance)
        yield point
        new_segments, new_distances = _assign_segments(design, batch, point.coefficients, sensitivities)
        violation_mask = (new_segments != segments) & ~working_mask
        # If many rows changed segment, the previous assignment is more reliable than the new one.
        is_accepted = violation_mask.sum(axis=1) < 2 * working_set_size
        working_mask[is_accepted] |= violation_mask[is_accepted]
        segments[is_accepted], distances[is_accepted] = new_segments[is_accepted], new_distances[is_accepted]
        working_set_size = int(working_set_size * (1.3 if is_accepted.all() else 2.5))


def _solve_subsample(design: Design, batch: Batch) -> Array:
    """Return approximate coefficients of `batch` from a random sample of the rows of `design`.

    The ridges are reduced in proportion to the weight of the sample.
    """
    sample_size = max(500, 30 * design.coefficient_count) // 2
    sample = design.take(np.sort(np.random.default_rng(0).choice(design.row_count, sample_size, replace=False)))
    weight_fraction = sample.operator.total_weight / design.operator.total_weight
    problems = [replace(problem, ridge=problem.ridge * weight_fraction) for problem in batch.problems]
    return solve_interior_point(sample, batch.with_problems(problems), 1e-3).coefficients


def _compute_row_sensitivities(design: Design) -> Array:
    """Estimate, for each row of `design`, the sensitivity of its fitted value to the coefficients.

    The rows of a rare category have a high sensitivity, which brings them into the working set.
    """
    backend = get_backend()
    inverse_diagonal = 1 / np.maximum(design.dense_operator.gram.diagonal(), np.finfo(float).tiny * 1e30)
    sensitivities = np.empty(design.row_count, dtype=np.float32)

    def fill_block(block: slice) -> None:
        sensitivities[block] = np.sqrt(np.square(design.dense_operator.matrix[block]) @ inverse_diagonal)

    backend.run_blocks(fill_block, backend.split_blocks(design.row_count, design.coefficient_count, 2**16))
    return sensitivities


def _assign_segments(
    design: Design, batch: Batch, coefficients: Array, sensitivities: Array
) -> tuple[np.ndarray, Array]:
    """Return the segment index of each row of `design`, and its scaled distance to the nearest kink.

    Both have the shape (k, row_count), for the k problems in `batch` at `coefficients`. The segment index is the number
    of kinks below the row's residual. The distance is in target standard deviations, divided by the row's entry of
    `sensitivities`.
    """
    batch = fix_optimal_epsilons(design, batch, coefficients)[0]
    segments = np.empty((len(batch), design.row_count), dtype=np.int8)
    distances = np.empty(segments.shape, dtype=np.float32)
    target_stds = design.get_target_stds(batch).astype(np.float32)

    def fill_block(block: slice) -> None:
        z = design.compute_residuals(batch, coefficients, block) - batch.margin
        offsets = [z - kink.at for kink in batch.loss.kinks]
        segments[:, block] = sum((offset > 0).view(np.int8) for offset in offsets)
        distances[:, block] = reduce(np.minimum, map(np.abs, offsets)) / (target_stds * sensitivities[block])

    backend = get_backend()
    backend.run_blocks(fill_block, backend.split_blocks(design.row_count, design.coefficient_count))
    return segments, distances


def _solve_aggregated(
    design: Design, batch: Batch, segments: np.ndarray, working_mask: np.ndarray, tolerance: float
) -> PrimalDualPoint:
    """Solve each problem in `batch` on an aggregation of `design`, to the relative duality gap `tolerance`.

    The aggregation has the rows in `working_mask` and one row for each nonempty segment. `segments` holds the segment
    index of each row, with the shape (k, row_count).
    """
    matrix, segment_indices = design.dense_operator.matrix, np.arange(len(batch.loss.kinks) + 1, dtype=np.int8)[:, None]

    def compute_block_sums(block: slice) -> Array:
        segment_masks = (segments[:, None, block] == segment_indices) & ~working_mask[:, None, block]
        weights = (segment_masks * design.weights[block]).reshape(-1, block.stop - block.start)
        return np.column_stack([weights @ matrix[block], weights @ design.targets[:, block].T])

    segment_sums = design.dense_operator.sum_row_blocks(compute_block_sums).reshape(
        len(batch), len(segment_indices), -1
    )
    segment_weights = segment_sums[:, :, design.coefficient_count - 1]  # the weighted sums of the column of ones
    multipliers = np.empty(segments.shape)

    def solve_problem(i: int) -> Array:
        """Fill row `i` of `multipliers`, and return the coefficients of problem `i`."""
        row_indices, is_nonempty = np.flatnonzero(working_mask[i]), segment_weights[i] > 0
        weights = segment_weights[i, is_nonempty]
        means = segment_sums[i, is_nonempty] / weights[:, None]
        aggregated_design = Design.from_matrix(
            np.vstack([matrix[row_indices], means[:, : design.coefficient_count]]),
            np.hstack([design.targets[:, row_indices], means[:, design.coefficient_count :].T]),
            np.hstack([design.weights[row_indices], weights]),
        )
        point = solve_interior_point(design, batch.take([i]), tolerance, aggregated_design)
        segment_multipliers = np.zeros(len(segment_indices))
        segment_multipliers[is_nonempty] = point.multipliers[0, len(row_indices) :]
        np.take(segment_multipliers, segments[i], out=multipliers[i], mode="clip")
        multipliers[i, row_indices] = point.multipliers[0, : len(row_indices)]
        return point.coefficients[0]

    return PrimalDualPoint(np.array(get_backend().parallel_map(solve_problem, range(len(batch)))), multipliers)
