"""Construction of the scorers that give a search the held-out errors of its candidates."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from tsvr_cli.arrays import Array, IndexArray
from tsvr_cli.backend.base import get_backend
from tsvr_cli.data.dataset import Dataset
from tsvr_cli.parameters import Params, PilotEstimates
from tsvr_cli.selection.held_out import (
    Candidate,
    Fold,
    compute_loo_errors,
    make_loo_function,
    sample_loo_rows,
    should_use_ridge_path,
)
from tsvr_cli.selection.ridge_path import RidgePath
from tsvr_cli.selection.selector import CandidateScorer
from tsvr_cli.selection.splits import DEFAULT_FOLD_COUNT, Split, has_independent_rows, make_inner_splits
from tsvr_cli.solvers.design import Design
from tsvr_cli.solvers.problem import PrimalDualPoint, Problem
from tsvr_cli.solvers.solve import solve_in_batches, solve_inexact
from tsvr_cli.text import format_count
from tsvr_cli.training.config import FitConfig
from tsvr_cli.training.planner import choose_fold_count

INEXACT_ITERATIONS = 14  # of ADMM; enough to rank candidates
FOLD_TOLERANCE = 1e-3  # a relative duality gap; the fit is then within about 3% of a residual, its score within 0.1%
MIN_PARALLEL_ELEMENTS = 2**15  # of a design; smaller folds take less time than a thread switch


@dataclass
class SearchData:
    """The design on which a search compares its candidates, and the training rows that it contains."""

    design: Design
    row_indices: IndexArray  # into the training set
    outline: Dataset  # those rows without their features, from which splits are made
    config: FitConfig
    estimates: PilotEstimates
    ridge_path: RidgePath | None = None
    last_fold_solutions: dict[Problem, PrimalDualPoint] = field(default_factory=dict)  # warm starts for the final solve

    def make_sketch(self, row_count: int) -> SearchData:
        """Return a cheaper approximation on about `row_count` rows, or `self` if the operator has none."""
        if not (sketch := self.design.make_sketch(row_count)):
            return self
        design, indices = sketch
        return SearchData(design, self.row_indices[indices], self.outline.take(indices), self.config, self.estimates)

    def make_problems(self, candidates: list[Params]) -> list[Candidate]:
        return [self.config.algorithm.make_problems(params, self.estimates.total_weight) for params in candidates]

    @property
    def uses_leave_one_out(self) -> bool:
        """Whether the options allow leave-one-out validation, and it has a closed form."""
        config = self.config
        is_allowed = config.folds == "loo" or (config.folds is None and config.repeat_count == 1)
        is_ridge = all(
            problem.free_bias and not (problem.loss or problem.tilt) for problem in config.algorithm.example_problems
        )
        return is_allowed and is_ridge and not self.design.operator.is_iterative and has_independent_rows(self.outline)


def make_search_splits(dataset: Dataset, config: FitConfig) -> list[Split]:
    return make_inner_splits(dataset, config.folds or DEFAULT_FOLD_COUNT, config.repeat_count, config.seed)


def make_scorers(data: SearchData) -> tuple[CandidateScorer, CandidateScorer]:
    """Return a scorer on `data` with certified solves, and a faster, inexact one.

    For least squares they are the same object.
    """
    if data.uses_leave_one_out:
        scorer = _make_loo_scorer(data)
        return scorer, scorer
    design, noise, all_splits = data.design, data.estimates.noise_std, make_search_splits(data.outline, data.config)
    splits = all_splits[-choose_fold_count(len(all_splits), design.operator, data.config) :]
    uses_all_splits = len(splits) == len(all_splits)
    scheme = format_count(len(splits), "fold") if uses_all_splits else f"{len(splits)} of {len(all_splits)} folds"
    test_indices = np.concatenate([split.test_indices for split in splits])
    folds = [make_shared_fold(design, data.outline, split, noise) for split in splits]
    if not design.operator.is_dense:
        folds[-1].solve = partial(
            solve_in_batches, tolerance=FOLD_TOLERANCE, noise=noise, warm_starts=data.last_fold_solutions
        )
    certified = CandidateScorer(
        partial(_compute_fold_errors, data, folds),
        data.outline.take(test_indices),
        scheme,
        min_stride=2,
        held_out_indices=data.row_indices[test_indices],
    )
    if data.config.algorithm.is_least_squares:
        return certified, certified
    solve_inexactly = partial(solve_inexact, noise=noise, iteration_count=INEXACT_ITERATIONS)
    inexact_folds = [replace(fold, solve=solve_inexactly, solutions={}) for fold in folds]
    return certified, replace(certified, compute_errors=partial(_compute_fold_errors, data, inexact_folds))


def make_shared_fold(design: Design, outline: Dataset, split: Split, noise: float) -> Fold:
    """Return the fold of `split` that reuses the features of `design`, which were mapped from all rows.

    The training indices of `split` are computed from `outline`. `noise` is the noise scale passed to the solver.
    """
    solve = partial(solve_in_batches, tolerance=FOLD_TOLERANCE, noise=noise)
    train_design = design.restrict_to_rows(split.compute_train_indices(outline))
    # A design that masks rows instead of copying them has cached all fitted values for its certificate.
    operator = (train_design if train_design.row_count == design.row_count else design).operator
    return Fold(train_design, solve, operator.make_predictor(split.test_indices), design.target[split.test_indices])


def _make_loo_scorer(data: SearchData) -> CandidateScorer:
    design, uses_all_rows = data.design, data.config.folds == "loo"
    row_indices = np.arange(design.row_count)
    compute_residuals: Callable[[Array], Array]
    if data.ridge_path or should_use_ridge_path(design) or (uses_all_rows and design.operator.is_dense):
        compute_residuals, min_stride = (data.ridge_path or RidgePath(design)).compute_loo_residuals, 1
    else:
        row_indices = row_indices if uses_all_rows else sample_loo_rows(design.row_count, data.config.seed)
        compute_residuals, min_stride = make_loo_function(design, row_indices), 2
    return CandidateScorer(
        lambda candidates: compute_loo_errors(compute_residuals, data.make_problems(candidates)),
        data.outline.take(row_indices),
        "leave-one-out",
        min_stride,
    )


def _compute_fold_errors(data: SearchData, folds: list[Fold], candidates: list[Params]) -> Array:
    problems, is_parallel = (
        data.make_problems(candidates),
        data.design.row_count * data.design.coefficient_count > MIN_PARALLEL_ELEMENTS,
    )
    return np.hstack(get_backend().parallel_map(lambda fold: fold.compute_errors(problems), folds, is_parallel))
