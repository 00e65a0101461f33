"""Tests that the sparse and kernel operators give the same solutions as the dense operator."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse
from scipy.linalg import block_diag
from support import make_design, make_regression

from tsvr_cli.errors import TsvrError
from tsvr_cli.linalg import tiled_matrix
from tsvr_cli.linalg.iterative_kernel_operator import IterativeKernelOperator
from tsvr_cli.linalg.kernel_matrix import DenseKernelMatrix, DirectKernelOperator
from tsvr_cli.linalg.pic_matrix import PICKernelMatrix
from tsvr_cli.linalg.sparse_operator import SparseOperator
from tsvr_cli.linalg.tiled_matrix import TiledKernelMatrix
from tsvr_cli.losses import Hinge, SquaredHinge, Tube
from tsvr_cli.solvers.certificate import compute_relative_gaps
from tsvr_cli.solvers.design import Design
from tsvr_cli.solvers.problem import Batch, PrimalDualPoint, Problem
from tsvr_cli.solvers.solve import solve

ROW_COUNT = 70
PROBLEMS = [
    Problem(0.5, free_bias=True, squares=True, shift=0.1),
    Problem(0.5, squares=True, shift=0.3),
    Problem(0.5, squares=True, loss=Hinge(), margin=0.1),
    Problem(0.5, squares=True, loss=SquaredHinge(), shift=0.1, margin=-0.1),
    Problem(1.0, free_bias=True, loss=Tube(0.1), cost=0.2),
    Problem(1.0, free_bias=True, loss=Hinge(), tilt=0.2, cost=0.7),
]


def make_equivalent_designs(seed=0):
    """Return a dense design with shared and block-diagonal columns, and its equivalents by representation name.

    `seed` seeds the features, the target and the assignment of rows to blocks.
    """
    rng, (shared_features, target) = np.random.default_rng(seed), make_regression(ROW_COUNT, seed=seed)
    block_indices = np.split(rng.permutation(ROW_COUNT), [20, 45])
    blocks = [rng.normal(size=(len(row_indices), 4)) for row_indices in block_indices]
    block_features = block_diag(*blocks)[np.argsort(np.concatenate(block_indices))]
    features, weights = np.hstack([shared_features, block_features]), np.linspace(0.5, 2, ROW_COUNT)
    shared_matrix = np.c_[shared_features, np.ones(ROW_COUNT)]

    def make_pic_matrix(residual_scale):
        shared_blocks = [shared_matrix[row_indices] for row_indices in block_indices]
        residual_blocks = [residual_scale * block @ block.T for block in blocks]
        return PICKernelMatrix(block_indices, shared_blocks, residual_blocks, np.dtype(float))

    residual_kernel, inexact_preconditioner = block_features @ block_features.T, make_pic_matrix(0.3)
    tiled_kernel = TiledKernelMatrix(
        lambda column_slice: lambda row_slice: residual_kernel[row_slice, column_slice],
        shared_features,
        inexact_preconditioner,
    )
    operators = {
        "sparse": SparseOperator(sparse.csr_array(features + 1), np.ones(features.shape[1]), weights),
        "dense kernel": DirectKernelOperator(DenseKernelMatrix(features @ features.T), weights),
        "pic": DirectKernelOperator(make_pic_matrix(1), weights),
        "tiled": IterativeKernelOperator(tiled_kernel, weights),
    }
    dense_design = make_design(features, target, weights)
    return dense_design, {name: dense_design.with_operator(operator) for name, operator in operators.items()}


@pytest.fixture(autouse=True)
def set_uneven_tile_sizes(monkeypatch):
    """Set tile and chunk sizes that leave a partial tile and partial chunks."""
    monkeypatch.setattr(tiled_matrix, "TILE_SIZE", 26)
    monkeypatch.setattr(tiled_matrix, "TILE_CHUNK_ROWS", 10)


@pytest.mark.parametrize("is_fold", [False, True])
@pytest.mark.parametrize("representation", ["sparse", "dense kernel", "pic", "tiled"])
@pytest.mark.parametrize("problem", PROBLEMS, ids=lambda problem: problem.formulation)
def test_solution_matches_dense_operator(representation, problem, is_fold):
    dense_design, designs = make_equivalent_designs()
    design, problems = designs[representation], [problem, problem.with_negated_target()]
    row_indices = np.flatnonzero(np.arange(ROW_COUNT) % 4 >= is_fold)
    expected = dense_design.operator.matmat(solve(dense_design.take(row_indices), problems).coefficients)
    actual = design.operator.matmat(solve(design.restrict_to_rows(row_indices), problems, 1e-8).coefficients)
    np.testing.assert_allclose(actual, expected, atol=3e-3)


@pytest.mark.parametrize("representation", ["dense kernel", "pic"])
def test_loo_residuals_match_refits(representation):
    (dense_design, designs), row_indices = make_equivalent_designs(), np.array([0, 31, 69])
    residuals = designs[representation].operator.compute_loo_residuals(dense_design.target, 0.5, row_indices)
    for row_index, residual in zip(row_indices, residuals, strict=True):
        training_design = dense_design.take(np.delete(np.arange(ROW_COUNT), row_index))
        coefficients = solve(training_design, [Problem(0.5, free_bias=True, squares=True)]).coefficients
        prediction = dense_design.operator.matmat(coefficients)[0, row_index]
        assert residual == pytest.approx(dense_design.target[row_index] - prediction)


@settings(max_examples=30, deadline=None, derandomize=True)
@given(seed=st.integers(0, 99), noise_std=st.floats(1e-4, 1), ridge=st.floats(1e-3, 100), free_bias=st.booleans())
def test_kernel_duality_gap_is_upper_bound_on_exact_gap(seed, noise_std, ridge, free_bias):
    """Kernel operators bound the duality gap without a linear solve."""
    dense_design, designs = make_equivalent_designs(seed)
    batch, multipliers = Batch([Problem(ridge, free_bias=free_bias, squares=True)]), np.empty((1, 0))
    perturbation = noise_std * np.random.default_rng(seed).normal(size=ROW_COUNT + 1)
    kernel_coefficients = solve(designs["dense kernel"], batch.problems).coefficients + perturbation
    primal_coefficients = np.column_stack(
        [kernel_coefficients[:, :-1] @ dense_design.dense_operator.matrix[:, :-1], kernel_coefficients[:, -1]]
    )
    exact_gap = compute_relative_gaps(dense_design, batch, PrimalDualPoint(primal_coefficients, multipliers))
    for representation in ("dense kernel", "pic", "tiled"):
        gap = compute_relative_gaps(designs[representation], batch, PrimalDualPoint(kernel_coefficients, multipliers))
        assert gap >= exact_gap * (1 - 1e-6)


def test_warm_start_gives_same_solution_with_fewer_products(monkeypatch):
    design, problems = make_equivalent_designs()[1]["tiled"], PROBLEMS[:1]
    original_matmat, matmat_calls = TiledKernelMatrix.matmat, []

    def record_matmat(*arguments):
        matmat_calls.append(arguments)
        return original_matmat(*arguments)

    monkeypatch.setattr(TiledKernelMatrix, "matmat", record_matmat)
    cold_solution = solve(design, problems)
    cold_call_count = len(matmat_calls)
    warm_start = PrimalDualPoint(cold_solution.coefficients + np.eye(ROW_COUNT + 1)[-1] * 0.1, np.empty((1, 0)))
    warm_solution = solve(design, problems, warm_start=warm_start)
    assert len(matmat_calls) - cold_call_count < cold_call_count / 2
    np.testing.assert_allclose(warm_solution.coefficients, cold_solution.coefficients, atol=1e-4)


def test_quadprog_rejects_kernel_operator():
    design = make_equivalent_designs()[1]["dense kernel"]
    with pytest.raises(TsvrError, match="requires a dense feature matrix, but the operator is DirectKernelOperator"):
        solve(design, [Problem(1.0, loss=Hinge())], use_quadprog=True)


def test_targets_share_cached_factorization():
    features, target = make_regression(200, 60)
    operator, problem = make_design(features, target).operator, Problem(1.0, squares=True)
    coefficients = solve(Design(operator, target), [problem]).coefficients
    (factorization,) = operator._factorizations.values()
    np.testing.assert_allclose(solve(Design(operator, -2 * target), [problem]).coefficients, -2 * coefficients)
    assert list(operator._factorizations.values()) == [factorization]


@pytest.mark.parametrize("representation", ["sparse", "tiled"])
def test_conjugate_gradients_with_two_targets(representation):
    design, problems = make_equivalent_designs()[1][representation], [PROBLEMS[1], PROBLEMS[1].with_negated_target()]
    targets, operator = np.array([design.target, 0.01 * design.target[::-1]]), design.operator
    actual = solve(Design(operator, targets), problems * 2, target_indices=[0, 0, 1, 1]).coefficients
    expected = np.vstack([solve(Design(operator, target), problems).coefficients for target in targets])
    np.testing.assert_allclose(operator.matmat(actual), operator.matmat(expected), atol=1e-3)
