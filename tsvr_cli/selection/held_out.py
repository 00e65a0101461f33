"""Held-out errors of candidate problems: by cross-validation folds, or by closed-form leave-one-out."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import chain

import numpy as np

from tsvr_cli.arrays import Array, IndexArray
from tsvr_cli.backend.base import get_backend
from tsvr_cli.backend.threads import split_rows
from tsvr_cli.linalg.operator import LeaveOneOutOperator
from tsvr_cli.solvers.design import Design
from tsvr_cli.solvers.problem import Problem, group_by_formulation

MAX_LOO_ROWS = 3000  # where each leverage costs O(features²); enough to rank a few ridges
# Limits of an eigendecomposition, which also costs a product with every row and a copy of the features.
MAX_RIDGE_PATH_FEATURES, MAX_RIDGE_PATH_ROWS = 700, 10_000

type Candidate = tuple[Problem, ...]  # its prediction is the mean of their solutions


@dataclass
class Fold:
    """A training design and its test rows. Each problem is solved once, even if several candidates share it."""

    design: Design
    solve: Callable[[Design, list[Problem]], Array]  # returns a row of coefficients for each problem
    predict: Callable[[Array], Array]  # maps each row of coefficients to a row of test predictions
    test_target: Array
    solutions: dict[Problem, Array] = field(default_factory=dict)

    def compute_errors(self, candidates: Sequence[Candidate]) -> Array:
        """Return the test target minus the prediction of each of `candidates`, of shape (candidates, test rows)."""
        unsolved = list(dict.fromkeys(problem for problem in chain(*candidates) if problem not in self.solutions))
        for indices in group_by_formulation(unsolved):
            self._solve_batch([unsolved[index] for index in indices])
        coefficients = np.array([[self.solutions[problem] for problem in candidate] for candidate in candidates])
        return self.test_target - self.predict(coefficients.mean(axis=1))

    def split_candidates(self, candidate_count: int) -> list[slice]:
        """Split a grid of `candidate_count` candidates into blocks.

        Each block is small enough to store and to show progress, yet large enough to share solves.
        """
        candidate_cost = len(self.test_target) + self.design.row_count * self.design.coefficient_count
        return split_rows(candidate_count, max(8, 2**22 // candidate_cost))

    def _solve_batch(self, problems: list[Problem]) -> None:
        backend, is_batched = get_backend(), self.design.operator.should_batch_problems
        blocks = backend.split_blocks(len(problems), self.design.row_count, 2**21 if is_batched else 1)
        solutions = backend.parallel_map(
            lambda block: self.solve(self.design, problems[block]), blocks, use_threads=not is_batched
        )
        self.solutions.update(zip(problems, chain.from_iterable(solutions), strict=True))


def compute_loo_errors(compute_residuals: Callable[[Array], Array], candidates: Sequence[Candidate]) -> Array:
    """Return the leave-one-out errors of least-squares `candidates` with a free bias, of shape (candidates, rows).

    `compute_residuals` maps an array of ridges to the leave-one-out residuals of each ridge regression.
    """
    ridges = [[problem.ridge for problem in candidate] for candidate in candidates]
    distinct_ridges, ridge_indices = np.unique(ridges, return_inverse=True)
    shifts = [
        np.mean([-problem.shift if problem.is_mirrored else problem.shift for problem in candidate])
        for candidate in candidates
    ]
    return compute_residuals(distinct_ridges)[ridge_indices].mean(axis=1) + np.array(shifts)[:, None]


def sample_loo_rows(row_count: int, seed: int) -> IndexArray:
    return np.sort(np.random.default_rng(seed).permutation(row_count)[:MAX_LOO_ROWS])


def should_use_ridge_path(design: Design) -> bool:
    """Return whether one eigendecomposition of `design` is cheaper than a few per-ridge Cholesky factorizations."""
    return (
        design.operator.is_dense
        and design.coefficient_count <= MAX_RIDGE_PATH_FEATURES
        and design.row_count <= MAX_RIDGE_PATH_ROWS
    )


def make_loo_function(design: Design, row_indices: IndexArray) -> Callable[[Array], Array]:
    """Return a function from ridges to the leave-one-out residuals of the rows `row_indices` of `design`.

    Each ridge requires one factorization.
    """
    operator = design.operator
    assert isinstance(operator, LeaveOneOutOperator)
    compute_residuals = cache(lambda ridge: operator.compute_loo_residuals(design.target, ridge, row_indices))
    return lambda ridges: np.array([compute_residuals(ridge) for ridge in ridges.tolist()])
