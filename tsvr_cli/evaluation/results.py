"""The results of a study, from which all reports and figures are generated, and the comparison of those results."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from tsvr_cli.arrays import Array, IndexArray
from tsvr_cli.data.dataset import Dataset
from tsvr_cli.evaluation.contamination import Contamination, Noise
from tsvr_cli.evaluation.ranking import Ranking, rank_models
from tsvr_cli.evaluation.statistics import run_corrected_t_test
from tsvr_cli.metrics import METRICS, Scores, compute_scores
from tsvr_cli.names import BASELINES
from tsvr_cli.preprocessing.outliers import Outlier
from tsvr_cli.selection.splits import Folds, Split
from tsvr_cli.training.config import UNBOUNDED, Bounds

CURVE_POINT_COUNT = 300


@dataclass(frozen=True)
class StudyData:
    """A data set of a study, or the `error` that prevented reading it.

    With --test, `file_row_count` and `file_row_indices` refer to the test file, and training rows have the index -1.
    """

    name: str
    data: Dataset | None = None
    sha256: str | None = None
    file_row_count: int = 0
    file_row_indices: IndexArray | None = None  # for each row of `data`, its index among the data rows of the file
    error: str | None = None
    test_row_count: int = 0  # the number of trailing rows of `data` that come from the test file
    # Set only if the file has multiple targets, in which case it is the suffix of `name`.
    target_name: str | None = None
    contamination_fraction: float = 0.0  # the fraction of the training targets that receive noise

    @property
    def row_count(self) -> int:
        """The number of rows, excluding those of the test file."""
        return len(self.data) - self.test_row_count if self.data else 0

    @property
    def file_name(self) -> str:
        return self.name.removesuffix(f": {self.target_name}") if self.target_name else self.name

    @property
    def title(self) -> str:
        return f"{self.name} at {self.contamination_fraction * 100:g}%" if self.contamination_fraction else self.name


def make_curve_grid(data: Dataset) -> Array | None:
    """Return the feature values at which fitted curves are plotted, of shape (CURVE_POINT_COUNT, 1).

    Return None unless `data` has exactly one feature and that feature is not categorical.
    """
    if not data.is_univariate:
        return None
    return np.linspace(np.nanmin(data.features), np.nanmax(data.features), CURVE_POINT_COUNT)[:, None]


@dataclass(frozen=True)
class FoldResult:
    """The predictions, scores and training diagnostics of one model on one split."""

    split: Split
    training_row_count: int
    predictions: Array  # row 0 contains the predictions; with an interval, further rows contain its endpoints
    scores: Scores
    params: dict[str, float] = field(default_factory=dict)
    support_vector_count: int | None = None
    fit_seconds: float = 0.0
    tune_seconds: float = 0.0
    duality_gap: float | None = None
    representation: str | None = None  # a description of the kernel representation
    is_exact: bool = True  # false if the kernel is approximated
    boundary_params: tuple[str, ...] = ()  # hyperparameters at a search boundary, with the error still decreasing
    evaluated_values: dict[str, tuple[float, ...]] = field(default_factory=dict)  # by hyperparameter name
    candidates: dict[str, tuple[float, ...]] = field(default_factory=dict)  # columns of hyperparameters and scores
    curve_predictions: Array | None = None  # predictions at the feature values from `make_curve_grid`
    steps_ahead: IndexArray | None = None  # for a time series: the steps from the last observed target to each test row
    bounds: Bounds = UNBOUNDED  # the range to which predictions are clipped
    clipped_row_count: int = 0
    damped_row_count: int = 0
    outliers: tuple[Outlier, ...] = ()  # removed from the training rows


def score_fold(
    data: Dataset, split: Split, training_row_count: int, predictions: Array, steps_ahead: IndexArray | None = None
) -> FoldResult:
    """Score `predictions`, in the layout of `FoldResult.predictions`, against the test rows of `split` in `data`.

    `training_row_count` and `steps_ahead` are stored unchanged in the result.
    """
    scores = compute_scores(data.target[split.test_indices], predictions, data.row_weights[split.test_indices])
    return FoldResult(split, training_row_count, predictions, scores, steps_ahead=steps_ahead)


@dataclass(frozen=True)
class Result:
    """The evaluation of one model on one data set. If the model failed, `error` is set and `scores` is None."""

    source: StudyData
    algorithm_name: str
    kernel_name: str | None
    label: str
    title: str
    scores: Scores | None = None
    folds: tuple[FoldResult, ...] = ()
    metric: str = "rmse"  # the field of `scores` by which models are ranked
    fixed_params: dict[str, list[float]] = field(default_factory=dict)
    error: str | None = None
    traceback: str = ""
    is_best: bool = False
    p_value_against_best: float | None = None
    paper_deviations: tuple[str, ...] = ()  # footnotes on how the evaluated model differs from the published algorithm

    @property
    def is_ranked(self) -> bool:
        return self.scores is not None and not self.is_baseline

    @property
    def is_baseline(self) -> bool:
        return self.algorithm_name in BASELINES

    @property
    def test_indices(self) -> IndexArray:
        """The test row indices of all folds, in the order of `predictions`."""
        return np.concatenate([fold.split.test_indices for fold in self.folds])

    @property
    def predictions(self) -> Array:
        return np.hstack([fold.predictions for fold in self.folds])

    @property
    def rmse_by_step(self) -> dict[int, float]:
        """The RMSE by number of steps ahead. The dictionary is empty unless the data is a time series."""
        if not (self.source.data and self.folds and self.folds[0].steps_ahead is not None):
            return {}
        data = self.source.data
        steps_ahead = np.concatenate([fold.steps_ahead for fold in self.folds if fold.steps_ahead is not None])
        weights = data.row_weights[self.test_indices]
        weight_sums = np.bincount(steps_ahead, weights)
        squared_error_sums = np.bincount(
            steps_ahead, weights * (data.target[self.test_indices] - self.predictions[0]) ** 2
        )
        return {
            step: float(np.sqrt(squared_error_sums[step] / weight_sums[step]))
            for step in np.flatnonzero(weight_sums).tolist()
        }

    @property
    def rmse(self) -> float:
        return self.scores.rmse if self.scores else np.inf

    @property
    def primary_score(self) -> float:
        """The value of `metric`, or infinity if the model failed."""
        return getattr(self.scores, self.metric) if self.scores else np.inf

    def get_fold_scores(self, metric_name: str) -> Array:
        """Return the score `metric_name` of each fold."""
        return np.array([getattr(fold.scores, metric_name) for fold in self.folds])

    def compute_score_std(self, metric_name: str) -> float | None:
        """Return the sample standard deviation of `metric_name` across folds, or None for fewer than two folds."""
        return float(np.std(self.get_fold_scores(metric_name), ddof=1)) if len(self.folds) > 1 else None

    @property
    def param_grid(self) -> dict[str, list[float]]:
        """The fixed values and the values evaluated in any fold, by hyperparameter name."""
        names = dict.fromkeys(name for fold in self.folds for name in fold.evaluated_values)
        return self.fixed_params | {
            name: sorted({value for fold in self.folds for value in fold.evaluated_values.get(name, ())})
            for name in names
        }

    @property
    def modal_params(self) -> dict[str, float]:
        """The modal hyperparameters across folds. Ties are broken by total L1 distance to all folds in log space."""
        if not self.folds:
            return {}
        counts = Counter(tuple(fold.params.items()) for fold in self.folds)
        # The hyperparameter names of an external estimator may differ between folds.
        names = dict.fromkeys(name for fold in self.folds for name in fold.params)
        log_values = {params: np.log([dict(params).get(name, 0) + 1e-300 for name in names]) for params in counts}

        def compute_total_distance(params: tuple[tuple[str, float], ...]) -> float:
            return sum(
                count * float(np.abs(log_values[params] - log_values[other_params]).sum())
                for other_params, count in counts.items()
            )

        return dict(min(counts, key=lambda params: (-counts[params], compute_total_distance(params), params)))

    def compute_fold_mean(self, field_name: str) -> float | None:
        """Return the mean of the `FoldResult` field `field_name`, ignoring None. Return None if no fold has a value."""
        values = [value for fold in self.folds if (value := getattr(fold, field_name)) is not None]
        return float(np.mean(values)) if values else None


@dataclass(frozen=True)
class StudyPlan:
    """The evaluation protocol: how the data is split and contaminated, and how the models are compared."""

    folds: Folds = 5
    repeat_count: int = 1
    seed: int = 0
    protocol: str = "nested"
    split_description: str = "shuffled"
    metric: str = "rmse"
    holdout_fraction: float | None = None  # a holdout set or a test file overrides `folds`
    has_test_file: bool = False
    contamination_fractions: tuple[float, ...] = ()
    contamination_noise: Noise | None = None
    control_name: str | None = None
    gap: int = 0
    horizon: int | None = None  # None unless the data is a time series

    def make_contamination(self, fraction: float) -> Contamination | None:
        """Return the contamination of `fraction` of the training targets, or None if no noise is added."""
        return (
            Contamination(fraction, self.contamination_noise, self.seed)
            if fraction and self.contamination_noise
            else None
        )


@dataclass(frozen=True)
class Study:
    """The results of every model and baseline on every data set, with the settings that produced them."""

    plan: StudyPlan
    options: dict[str, object]
    sources: tuple[StudyData, ...]
    results: tuple[Result, ...]
    ranking: Ranking | None
    is_comparison: bool  # true for `tsvr compare`

    def is_better_than_baselines(self, result: Result) -> bool:
        return all(
            result.primary_score < baseline.primary_score
            for baseline in self.get_results(result.source)
            if baseline.is_baseline
        )

    def split_by_target(self) -> list[Study]:
        """Return one study per target if all sources come from one file, and `[self]` otherwise.

        The targets of one file are not independent data sets, so they are reported separately instead of ranked.
        """
        if len({source.file_name for source in self.sources}) > 1:
            return [self]
        source_groups = [
            tuple(source for source in self.sources if source.name == name)
            for name in dict.fromkeys(source.name for source in self.sources)
        ]
        return [
            replace(
                self,
                sources=sources,
                results=tuple(result for source in sources for result in self.get_results(source)),
            )
            for sources in source_groups
        ]

    def get_results(self, source: StudyData) -> list[Result]:
        return [result for result in self.results if result.source is source]


def mark_best_result(results: list[Result]) -> list[Result]:
    """Return the `results` of one data set with `is_best` and `p_value_against_best` set.

    The model with the lowest error is marked only if it outperforms every baseline. The per-fold losses of every other
    model, baselines excluded, are compared with that model's by the corrected t-test.
    """
    ranked_results = [result for result in results if result.is_ranked]
    if len(ranked_results) < 2:
        return results
    best_result = min(ranked_results, key=lambda result: result.primary_score)
    is_better_than_baselines = all(
        best_result.primary_score < result.primary_score for result in results if result.is_baseline
    )
    metric_name, power = best_result.metric, METRICS[best_result.metric].power
    test_row_count = sum(len(fold.split.test_indices) for fold in best_result.folds)
    test_train_ratio = test_row_count / sum(fold.training_row_count for fold in best_result.folds)

    def compare_with_best(result: Result) -> Result:
        if (
            result is best_result
            or not result.is_ranked
            or len(best_result.folds) < 2
            or best_result.source.test_row_count
        ):
            return replace(result, is_best=result is best_result and is_better_than_baselines)
        differences = result.get_fold_scores(metric_name) ** power - best_result.get_fold_scores(metric_name) ** power
        relative_differences = differences / (result.primary_score**power or 1)
        return replace(result, p_value_against_best=run_corrected_t_test(relative_differences, test_train_ratio))

    return [compare_with_best(result) for result in results]


def rank_results(results: Sequence[Result], control_label: str | None) -> Ranking | None:
    """Rank the models in `results` across data sets by `primary_score`. Baselines and failures are excluded.

    `control_label` selects the control model, and defaults to the first model if it is None.
    """
    scores: dict[str, dict[str, float]] = {}
    for result in results:
        if result.is_ranked:
            scores.setdefault(result.source.name, {})[result.label] = result.primary_score
    return rank_models(scores, control_label)
