"""The results of the pilot search and of the hyperparameter search."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tsvr_cli.algorithms.base import Algorithm
from tsvr_cli.arrays import Array, IndexArray
from tsvr_cli.data.dataset import Dataset
from tsvr_cli.metrics import Metric, compute_scores, find_dominant_rows
from tsvr_cli.model.model import TuningRecord
from tsvr_cli.parameters import Params, PilotEstimates
from tsvr_cli.selection.ridge_path import RidgePath
from tsvr_cli.selection.search_space import Selection
from tsvr_cli.solvers.problem import PrimalDualPoint


@dataclass(frozen=True)
class PilotResult:
    """The kernel hyperparameters and the starting estimates that the pilot search found by ridge regression."""

    kernel_selection: Selection
    estimates: PilotEstimates
    metric: Metric  # with a Huber threshold
    ridge_path: RidgePath | None  # set if the pilot search decomposed the features that the main search uses


@dataclass(frozen=True)
class SearchResult:
    """The selected hyperparameters and, if any were searched, their held-out errors."""

    params: dict[str, float]
    ridge: float  # the L2 penalty for which the features are mapped
    noise: float | None = None  # the typical size of a residual
    log_offset: float | None = None  # the retransformation offset of a log target, from the held-out rows
    warm_start: PrimalDualPoint | None = None  # the solution of a fold on the same features
    force_explicit: bool = False  # whether the search required explicit features
    seconds: float = 0.0

    selections: Sequence[Selection] = ()  # one for each search space; together they give `params`
    score_unit: float = 1.0  # converts the first selection's scores to the units of the target or its logarithm
    held_out: Dataset | None = None  # the test rows of all folds, concatenated; None if nothing was searched
    errors: Array = field(default_factory=lambda: np.empty(0))  # target minus prediction for `held_out`
    scheme: str = ""  # describes the validation, such as "5 folds"
    held_out_indices: IndexArray | None = None  # of `held_out` in the training set, if the folds shared its features

    @property
    def has_validation(self) -> bool:
        return self.held_out is not None

    @property
    def held_out_target(self) -> Array:
        assert self.held_out is not None
        return self.held_out.target

    @property
    def held_out_predictions(self) -> Array:
        return self.held_out_target - self.errors

    @property
    def unexplained_fraction(self) -> float:
        """1 - R² of the held-out predictions."""
        return float(np.mean(self.errors**2) / (self.held_out_target.var() or 1))

    def to_record(self, metric: Metric) -> TuningRecord:
        """Return the record that a model stores, with errors scored by `metric`. Requires `has_validation`."""
        selections = self.selections
        assert self.held_out is not None
        return TuningRecord(
            searched_names=tuple(name for selection in selections for name in selection.searched_names),
            candidate_count=1 + sum(len(selection.scores) - 1 for selection in selections),
            scheme=self.scheme,
            is_nested=False,
            boundary_names=tuple(name for selection in selections for name in selection.boundary_names),
            metric=metric.name,
            evaluated_values={
                name: values for selection in selections for name, values in selection.evaluated_values.items()
            },
            candidate_scores=selections[0].tabulate_scores(self.score_unit),
            **summarize_errors(self.held_out, self.errors, metric),
        )


def summarize_errors(held_out: Dataset, errors: Array, metric: Metric) -> dict[str, Any]:
    """Return the fields of `TuningRecord` that describe `errors`, the target minus the prediction for `held_out`.

    `metric` determines the baseline score and the dominant rows.
    """
    target, weights = held_out.target, held_out.row_weights
    scores = compute_scores(target, (target - errors)[None], weights)
    row_labels, fraction = find_dominant_rows(held_out, errors, metric)
    return {
        "rmse": scores.rmse,
        "mae": scores.mae,
        "r2": scores.r2,
        "bias": scores.bias,
        "baseline_score": float(metric.compute_score(target - np.average(target, weights=weights), weights)),
        "dominant_row_labels": row_labels,
        "dominant_fraction": fraction,
    }


def estimate_equivalent_ridge(algorithm: Algorithm, params: Params, estimates: PilotEstimates) -> float:
    """Return the penalty of the ridge regression that regularizes about as much as `algorithm` with `params`.

    `estimates` provides the noise standard deviation and the total row weight.
    """
    return min(
        problem.compute_equivalent_ridge(estimates.noise_std)
        for problem in algorithm.make_problems(params, estimates.total_weight)
    )
