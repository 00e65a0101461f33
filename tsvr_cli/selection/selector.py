"""Selection of the best candidate of a search space from held-out errors."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from tsvr_cli.arrays import Array, IndexArray
from tsvr_cli.data.dataset import Dataset
from tsvr_cli.metrics import Metric
from tsvr_cli.parameters import Params
from tsvr_cli.selection.search_space import NoCandidateError, SearchSpace, Selection

SHORTLIST_SIZE = 3
MAX_INEXACT_SCORE_ERROR = 0.01  # relative; inexact scores with a larger error may have misdirected the search
MIN_Z_SCORE = 2  # a difference that depends on only three rows reaches at most √3


@dataclass(frozen=True)
class CandidateScorer:
    """A validation scheme that gives the held-out errors of candidates."""

    compute_errors: Callable[[list[Params]], Array]  # returns the shape (candidates, held-out rows)
    held_out: Dataset  # the test rows of all folds, concatenated
    scheme: str  # its description, such as "5 folds"
    min_stride: int  # the smallest stride of the pattern search that justifies its cost
    held_out_indices: IndexArray | None = None  # of `held_out` in the training set; None for leave-one-out

    def compute_scores(self, candidates: list[Params], metric: Metric, resolution: float) -> Array:
        """Return `metric` for each of `candidates`, plus `resolution`, so that smaller scores tie."""
        return metric.compute_score(self.compute_errors(candidates), self.held_out.row_weights) + resolution


def select_best_candidate(
    space: SearchSpace,
    metric: Metric,
    certified: CandidateScorer,
    inexact: CandidateScorer,
    can_repeat: bool,
    resolution: float = 0.0,
) -> Selection:
    """Search `space` with the scorer `inexact`, and select from its best candidates with the scorer `certified`.

    With `can_repeat`, the search is repeated with `certified` if the two scorers disagree on those candidates. Scores
    are `metric` plus `resolution`, so that scores below `resolution` tie.
    """
    selection, final_metric = _search_robustly(space, metric, inexact, resolution)
    if inexact is certified:
        return selection
    others = sorted(selection.scores.keys() - {selection.point}, key=lambda point: (selection.scores[point], point))
    shortlist = [selection.point, *others[: SHORTLIST_SIZE - 1]]
    scores = certified.compute_scores([space.get_params(point) for point in shortlist], final_metric, resolution)
    relative_errors = np.abs(scores / [selection.scores[point] for point in shortlist] - 1)
    if (relative_errors <= MAX_INEXACT_SCORE_ERROR).all() if can_repeat else np.isfinite(scores).any():
        point = space.select_best(dict(zip(shortlist, scores, strict=True))).point
        return replace(selection, point=point, params=space.get_params(point))
    if not can_repeat:
        raise NoCandidateError
    start_point = shortlist[np.argmin(np.nan_to_num(scores, nan=np.inf))]
    repeated, _ = _search_robustly(space.with_start(start_point), metric, certified, resolution)
    return replace(repeated, scores=selection.scores | repeated.scores)


def _search_robustly(
    space: SearchSpace, huber_metric: Metric, scorer: CandidateScorer, resolution: float
) -> tuple[Selection, Metric]:
    """Return the best candidate of `space`, from the held-out errors of `scorer`, and the metric that selected it.

    That metric is `huber_metric`, unless another candidate is significantly better without the Huber threshold.
    `resolution` is added to each score, so that smaller scores tie.
    """

    def search(space: SearchSpace, metric: Metric) -> Selection:
        return space.search(
            lambda candidates: scorer.compute_scores(candidates, metric, resolution), min_stride=scorer.min_stride
        )

    robust = search(space, huber_metric)
    plain_metric, robust_errors = replace(huber_metric, huber_threshold=None), scorer.compute_errors([robust.params])[0]
    if np.array_equal(huber_metric.compute_losses(robust_errors), plain_metric.compute_losses(robust_errors)):
        return robust, huber_metric
    plain = search(space.with_start(robust.point), plain_metric)
    plain_errors = scorer.compute_errors([plain.params])[0]
    gains = scorer.held_out.row_weights * (
        plain_metric.compute_losses(robust_errors) - plain_metric.compute_losses(plain_errors)
    )
    standard_error = np.linalg.norm(np.bincount(scorer.held_out.split_group_ids, gains))  # clustered, as by group
    if gains.sum() > MIN_Z_SCORE * standard_error:
        return replace(plain, scores=robust.scores | plain.scores), plain_metric
    return replace(robust, scores=plain.scores | robust.scores), huber_metric
