"""Conversion between a batch and the quadratic programs that the interior point method and quadprog solve."""

from dataclasses import dataclass

import numpy as np

from tsvr_cli.arrays import Array
from tsvr_cli.solvers.bias_and_epsilon import compute_epsilon_costs
from tsvr_cli.solvers.design import Design
from tsvr_cli.solvers.problem import Batch, PrimalDualPoint


@dataclass(frozen=True)
class QuadraticProgram:
    """A batch of saddle-point problems with the Hessians Q and the linear terms p:

        min over u of  ½ uᵀQu - pᵀu + max over 0 ≤ α ≤ upper_bounds of Σ (α (matrix u - kink_positions) - softness α²/2)

    `matrix` contains each training row once per kink of the loss, and is shared by all problems. The first axis of
    every other field indexes the problems.
    """

    hessians: Array
    linear_terms: Array
    matrix: Array
    kink_positions: Array
    upper_bounds: Array
    softness: Array


def build_quadratic_program(design: Design, batch: Batch, loss_design: Design) -> QuadraticProgram:
    """Return the quadratic program of `batch`.

    The smooth terms come from `design`, and the loss terms from `loss_design`, whose weights must be positive.
    """
    matrix, kinks = loss_design.dense_operator.matrix.astype(np.float64, copy=False), batch.loss.kinks
    signed_matrices = [matrix if kink.direction > 0 else -matrix for kink in kinks]
    costs = batch.cost * loss_design.loss_weights
    program = QuadraticProgram(
        hessians=design.compute_hessians(batch),
        linear_terms=design.compute_linear_terms(batch),
        matrix=signed_matrices[0] if len(signed_matrices) == 1 else np.vstack(signed_matrices),
        kink_positions=np.hstack(
            [kink.direction * (loss_design.get_signed_targets(batch) + batch.margin + kink.at) for kink in kinks]
        ),
        upper_bounds=np.hstack([costs * kink.steepest for kink in kinks]),
        softness=np.hstack([kink.softness / costs for kink in kinks]),
    )
    if batch.has_optimized_epsilon:
        return _add_epsilon_variable(program, compute_epsilon_costs(design, batch))
    return program


def _add_epsilon_variable(program: QuadraticProgram, epsilon_costs: Array) -> QuadraticProgram:
    """Return `program` with epsilon appended to u, and a row that enforces epsilon ≥ 0.

    The row is a hinge penalty of twice `epsilon_costs`.
    """
    matrix = np.pad(program.matrix, (0, 1))
    matrix[:, -1] = -1
    return QuadraticProgram(
        hessians=np.pad(program.hessians, ((0, 0), (0, 1), (0, 1))),
        linear_terms=np.hstack([program.linear_terms, -epsilon_costs]),
        matrix=matrix,
        kink_positions=np.pad(program.kink_positions, ((0, 0), (0, 1))),
        upper_bounds=np.hstack([program.upper_bounds, 2 * epsilon_costs]),
        softness=np.pad(program.softness, ((0, 0), (0, 1))),
    )


def make_primal_dual_point(batch: Batch, loss_design: Design, variables: Array, duals: Array) -> PrimalDualPoint:
    """Convert the primal `variables` and the `duals` of a quadratic program to coefficients and row multipliers.

    The multipliers have one row per problem of `batch` and one column per row of `loss_design`.
    """
    directions = np.array([kink.direction for kink in batch.loss.kinks], float)
    duals = duals[:, : len(directions) * loss_design.row_count]
    multipliers = directions @ duals.reshape(len(batch), len(directions), -1) / loss_design.weights
    return PrimalDualPoint(variables[:, : loss_design.coefficient_count], multipliers)
