"""Tests of the solvers, the duality-gap certificate and batches with several targets."""

from dataclasses import replace

import numpy as np
import pytest
from support import compute_rmse, make_design, make_regression

from tsvr_cli.algorithms.registry import get_algorithm
from tsvr_cli.backend.threads import limit_threads
from tsvr_cli.errors import TsvrError
from tsvr_cli.linalg.dense_operator import DenseOperator
from tsvr_cli.linalg.kernel_matrix import DenseKernelMatrix, DirectKernelOperator
from tsvr_cli.losses import Hinge, SquaredHinge, Tube
from tsvr_cli.names import ALGORITHMS
from tsvr_cli.solvers import registry
from tsvr_cli.solvers.bias_and_epsilon import optimize_bias
from tsvr_cli.solvers.certificate import compute_relative_gaps
from tsvr_cli.solvers.design import Design
from tsvr_cli.solvers.interior_point import solve_interior_point
from tsvr_cli.solvers.problem import Batch, PrimalDualPoint, Problem
from tsvr_cli.solvers.solve import solve, solve_in_batches, solve_inexact

PROBLEMS = {
    "squares and hinge": Problem(ridge=0.5, squares=True, shift=0.1, loss=Hinge(), cost=1.0, margin=-0.1),
    "quantile": Problem(ridge=1.0, free_bias=True, tilt=0.3, loss=Hinge(), cost=1.0),
    "tube": Problem(ridge=1.0, free_bias=True, loss=Tube(0.1)),
}
parametrize_problem = pytest.mark.parametrize("problem", PROBLEMS.values(), ids=PROBLEMS)


def compute_objective(design, problem, coefficients):
    """Return the primal objective of `problem` on `design` at `coefficients`. The loss must be Hinge or Tube."""
    residuals = design.dense_operator.matrix @ coefficients - design.target
    excess = abs(residuals) - problem.loss.radius if isinstance(problem.loss, Tube) else residuals - problem.margin
    penalized_coefficients = coefficients[: -1 if problem.free_bias else None]
    squared_terms = problem.squares * (residuals + problem.shift) ** 2 / 2
    row_losses = squared_terms - problem.tilt * residuals + problem.cost * np.maximum(excess, 0)
    return problem.ridge * penalized_coefficients @ penalized_coefficients / 2 + design.weights @ row_losses


def make_zero_point(design, batch, *_):
    """Return an all-zero primal-dual point for `batch` on `design`, as a stub for a solver that fails to converge."""
    return PrimalDualPoint(np.zeros((len(batch), design.coefficient_count)), np.zeros((len(batch), design.row_count)))


@parametrize_problem
def test_certificate_rejects_perturbed_points(problem):
    design, batch = make_design(*make_regression()), Batch([problem])
    optimum = solve_interior_point(design, batch, 1e-11)
    assert compute_relative_gaps(design, batch, optimum) < 1e-10
    perturbed_points = [
        replace(optimum, coefficients=optimum.coefficients + 0.05),
        replace(optimum, coefficients=optimum.coefficients * np.nan),
        replace(optimum, multipliers=optimum.multipliers * 0),
        replace(optimum, multipliers=optimum.multipliers + 5),
    ]
    for point in perturbed_points:
        assert compute_relative_gaps(design, batch, point) > 1e-3


@parametrize_problem
def test_duality_gap_bounds_suboptimality(problem):
    design, batch = make_design(*make_regression()), Batch([problem])
    optimum = solve_interior_point(design, batch, 1e-11)
    perturbed_point = replace(optimum, coefficients=optimum.coefficients + 0.01)
    coefficients = batch.restore_coefficients(perturbed_point.coefficients)[0]
    objective = compute_objective(design, problem, coefficients)
    min_objective = compute_objective(design, problem, batch.restore_coefficients(optimum.coefficients)[0])
    relative_gap = compute_relative_gaps(design, batch, perturbed_point)[0]
    # The gap is relative to the objective in which the tilt term uses the absolute residuals.
    residuals = design.dense_operator.matrix @ coefficients - design.target
    objective_scale = objective + problem.tilt * (residuals + abs(residuals)).sum()
    assert 0 < objective - min_objective <= relative_gap * objective_scale * 1.0001


def test_solve_falls_back_until_all_solvers_fail(monkeypatch):
    design, problems = make_design(*make_regression()), [PROBLEMS["quantile"]]
    expected = solve(design, problems)
    assert expected.solver_name == "interior point"

    monkeypatch.setattr(registry, "solve_interior_point", make_zero_point)
    np.testing.assert_allclose(solve(design, problems).coefficients, expected.coefficients, atol=1e-5)

    monkeypatch.setattr(registry, "solve_rotated_interior_point", make_zero_point)
    fallback_solution = solve(design, problems)
    assert fallback_solution.solver_name == "quadprog"
    np.testing.assert_allclose(fallback_solution.coefficients, expected.coefficients, atol=1e-5)

    monkeypatch.setattr(registry, "iterate_quadprog", lambda *arguments: iter([make_zero_point(*arguments)]))
    with pytest.raises(TsvrError, match="no solver could certify"):
        solve(design, problems)


@pytest.mark.parametrize("case", ["default", "sorted", "ties", "rare category", "weighted"])
@parametrize_problem
def test_screening_matches_solve_on_all_rows(problem, case):
    features, target = make_regression(12_000, 4)
    weights = np.random.default_rng(0).lognormal(size=len(target)) if case == "weighted" else None
    if case == "sorted":
        features, target = features[np.argsort(target)], np.sort(target)
    elif case == "ties":
        features, target = features.round(), target.round()
    elif case == "rare category":
        features[:, 3] = np.arange(len(target)) < 5
        target[:5] += 8
    design, problems = make_design(features, target, weights), [problem, problem.with_negated_target()]
    solution, batch = solve(design, problems), Batch(problems)
    expected = batch.restore_coefficients(solve_interior_point(design, batch, 1e-11).coefficients)
    expected_objective = compute_objective(design, problem, expected[0])
    assert solution.solver_name == "screening"
    assert compute_objective(design, problem, solution.coefficients[0]) == pytest.approx(expected_objective, rel=1e-8)
    np.testing.assert_allclose(solution.coefficients[1, :3], expected[1, :3], atol=1e-4)


@pytest.mark.parametrize("problem", [*PROBLEMS.values(), Problem(0.5, squares=True, loss=SquaredHinge(), cost=3.0)])
def test_admm_matches_exact_solution(problem):
    features, target = make_regression(300, 60)
    design = make_design(features / 20, target / target.std())
    actual, expected = solve(design, [problem], tolerance=1e-4), solve(design, [problem])
    assert actual.solver_name == "ADMM"
    assert (
        compute_rmse(design.operator.matmat(actual.coefficients), design.operator.matmat(expected.coefficients)) < 0.02
    )


@pytest.mark.parametrize("loss", [None, Hinge()])
def test_solve_with_float32_features_and_small_ridge(loss):
    features, target = make_regression(3000, 2)
    rbf_features = np.exp(-np.square(features[:, :1] - np.linspace(-3, 3, 60)) / 4)
    matrix = make_design(rbf_features, target).dense_operator.matrix.astype(np.float32)
    problems = [Problem(ridge=1e-6, free_bias=True, squares=True, loss=loss, cost=0.01)]
    actual = solve(Design.from_matrix(matrix, target), problems, 1e-5)
    expected = solve(Design.from_matrix(matrix.astype(float), target), problems)
    assert compute_rmse(matrix @ actual.coefficients[0], matrix @ expected.coefficients[0]) < 0.01 * target.std()


def test_restrict_to_rows_shares_matrix_and_computes_subset_gram():
    design, row_indices = make_design(*make_regression(30_000, 10)), np.arange(6000, 30_000)
    fold_design = design.restrict_to_rows(row_indices)
    assert fold_design.dense_operator.matrix is design.dense_operator.matrix
    np.testing.assert_allclose(fold_design.operator.gram, design.take(row_indices).operator.gram, rtol=1e-10)


def test_solution_is_identical_across_thread_counts():
    coefficients = []
    for thread_count in (1, 2):
        with limit_threads(thread_count):
            coefficients.append(solve(make_design(*make_regression(60_000, 10)), [PROBLEMS["tube"]]).coefficients)
    np.testing.assert_array_equal(*coefficients)


def test_certificate_rejects_multipliers_that_violate_dual_equality():
    """With the bias too low, every hinge is inactive, so zero multipliers satisfy complementary slackness."""
    design, batch = make_design(np.zeros((50, 1)), np.arange(50.0)), Batch([PROBLEMS["quantile"]])
    assert compute_relative_gaps(design, batch, PrimalDualPoint(np.array([[0.0, -9.0]]), np.zeros((1, 50)))) > 0.1


def test_solve_rejects_point_stalled_above_fallback_tolerance(monkeypatch):
    design, problems = make_design(*make_regression()), [PROBLEMS["squares and hinge"]]
    optimum = solve_interior_point(design, Batch(problems), 1e-11)
    stalled_point = replace(optimum, coefficients=optimum.coefficients + 1e-3)
    assert 1e-6 < compute_relative_gaps(design, Batch(problems), stalled_point) < 1e-3
    for function_name in ("solve_interior_point", "solve_rotated_interior_point"):
        monkeypatch.setattr(registry, function_name, lambda *_: stalled_point)
    assert solve(design, problems).solver_name == "quadprog"


def test_optimize_bias_returns_midpoint_of_optimal_interval():
    design = make_design(np.zeros((4, 1)), np.array([0.0, 1, 5, 9]))
    median_batch = Batch([Problem(1.0, free_bias=True, loss=Tube(0.0))])
    assert optimize_bias(design, median_batch, np.zeros((1, 2)))[0, -1] == 3


def make_three_target_design(representation="dense", row_count=80):
    """Return a design of `row_count` rows whose three targets differ in shape, scale and subtracted offset.

    The operator is linear if `representation` is "dense", and otherwise uses an RBF kernel matrix.
    """
    features, target = make_regression(row_count)
    targets = np.array([target / target.std(), 0.2 * np.sin(2 * features[:, 0]), 3 * np.abs(features[:, 1]) - 1])
    targets += 0.1 * np.random.default_rng(1).normal(size=targets.shape)
    weights = np.linspace(0.5, 2, row_count)
    if representation == "dense":
        operator = DenseOperator(np.column_stack([features, np.ones(row_count)]), weights)
    else:
        squared_distances = np.square(features[:, None] - features).sum(axis=2)
        operator = DirectKernelOperator(DenseKernelMatrix(np.exp(-squared_distances / 4)), weights)
    return Design(operator, targets, np.array([0.0, 2.0, -1.0]))


def split_by_target(design):
    return [
        Design(design.operator, target, offset)
        for target, offset in zip(design.targets, design.target_offset, strict=True)
    ]


def assert_batch_equals_separate_solves(design, problems, **options):
    """Solve `problems` for each target of `design`, in one batch and separately, and return the batch's solution."""
    target_indices = np.repeat([2, 0, 1], len(problems))
    batched = solve(design, problems * 3, target_indices=target_indices, **options)
    for target_index, single_target_design in enumerate(split_by_target(design)):
        expected = solve(single_target_design, problems, **options)
        fitted = design.operator.matmat(batched.coefficients[target_indices == target_index])
        np.testing.assert_allclose(fitted, design.operator.matmat(expected.coefficients), atol=2e-3)
        assert np.mean(batched.support_mask[target_index] == expected.support_mask) > 0.97
    return batched


@pytest.mark.parametrize("representation", ["dense", "kernel"])
@pytest.mark.parametrize("algorithm_name", ALGORITHMS)
def test_three_target_batch_equals_separate_solves(algorithm_name, representation):
    problems = get_algorithm(algorithm_name).make_example_problems(0.5)
    assert_batch_equals_separate_solves(make_three_target_design(representation), problems, tolerance=1e-8)


@parametrize_problem
@pytest.mark.parametrize(("solver_name", "row_count"), [("quadprog", 40), ("screening", 7000)])
def test_three_target_batch_with_specific_solver(problem, solver_name, row_count):
    design = make_three_target_design(row_count=row_count)
    solution = assert_batch_equals_separate_solves(design, [problem], use_quadprog=solver_name == "quadprog")
    assert solution.solver_name == solver_name


def test_three_target_batch_with_rotated_interior_point(monkeypatch):
    monkeypatch.setattr(registry, "solve_interior_point", make_zero_point)
    solution = assert_batch_equals_separate_solves(make_three_target_design(), [PROBLEMS["squares and hinge"]])
    assert solution.solver_name == "interior point"


def test_three_target_batch_with_mixed_formulations():
    assert_batch_equals_separate_solves(make_three_target_design(), [PROBLEMS["tube"], PROBLEMS["quantile"]])


@pytest.mark.parametrize(
    ("solver", "options"), [(solve_in_batches, {"tolerance": 1e-9}), (solve_inexact, {"iteration_count": 20})]
)
def test_search_solvers_with_three_targets(solver, options):
    design, problems, noise_scales = make_three_target_design(), [PROBLEMS["tube"]], np.array([0.5, 0.1, 2.0])
    batched = solver(design, problems * 3, noise=noise_scales, target_indices=[0, 1, 2], **options)
    for target_index, single_target_design in enumerate(split_by_target(design)):
        expected = solver(single_target_design, problems, noise=noise_scales[target_index], **options)
        np.testing.assert_allclose(batched[target_index], expected[0], atol=1e-6)


@pytest.mark.parametrize("target_indices", [[1], [-1], [0, 0]])
def test_solve_rejects_invalid_target_indices(target_indices):
    with pytest.raises(ValueError, match="target_indices must"):
        solve(make_design(*make_regression()), [PROBLEMS["tube"]], target_indices=target_indices)
