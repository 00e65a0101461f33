"""Ranks of models across data sets, and their significance tests, computed from a table of scores."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tsvr_cli.errors import TsvrError, UsageError
from tsvr_cli.evaluation.statistics import (
    FriedmanResult,
    WilcoxonResult,
    compute_ranks,
    run_friedman_test,
    run_wilcoxon_tests,
)
from tsvr_cli.names import is_python_file, normalize_name
from tsvr_cli.text import format_list

MAX_MODELS = 500

# Maps a data set name and a model label to a score. A model that failed on a data set has no entry for it.
type ScoresByDataset = Mapping[str, Mapping[str, float]]


@dataclass(frozen=True)
class Ranking:
    """Ranks and test results by model label, computed on the data sets for which every model has a score."""

    mean_ranks: dict[str, float]
    dataset_ranks: dict[str, dict[str, float]]  # by data set name, then by model label
    win_tie_loss: dict[str, tuple[int, int, int]]  # counted over all other models and all data sets
    best_counts: dict[str, int]  # the number of data sets on which the model has the best score, including ties
    friedman: FriedmanResult
    control_label: str  # the label of the control model
    wilcoxon: dict[str, WilcoxonResult]  # compares each other model with the control model


def resolve_model_label(requested_name: str, labels: Sequence[str]) -> str:
    """Return the element of `labels` that matches `requested_name`, the value of --against, or raise UsageError."""
    normalized_name = normalize_name(Path(requested_name).stem if is_python_file(requested_name) else requested_name)
    matches = [label for label in labels if normalize_name(label) == normalized_name]
    if requested_name not in labels and len(matches) != 1:
        raise UsageError(
            f"--against {requested_name!r} does not identify a model; choose from {format_list(labels, 30)}"
        )
    return requested_name if requested_name in labels else matches[0]


def _collect_labels(scores: ScoresByDataset) -> list[str]:
    """Return the model labels in the order of the most complete row of `scores`.

    Missing scores therefore do not affect the order.
    """
    return list(dict.fromkeys(label for row in sorted(scores.values(), key=len, reverse=True) for label in row))


def rank_models(
    scores: ScoresByDataset, control_label: str | None = None, is_higher_better: bool = False
) -> Ranking | None:
    """Rank the models in `scores`. Return None if there are fewer than two models or two complete data sets.

    `control_label` defaults to the first model, because selecting the control by its scores would bias the tests. The
    lowest score ranks first, unless `is_higher_better`.
    """
    labels = _collect_labels(scores)
    dataset_names = [name for name, row in scores.items() if len(row) == len(labels)]
    if min(len(labels), len(dataset_names)) < 2:
        return None
    # Scores that are equal to nine significant digits are ties.
    errors = np.array([[float(f"{scores[name][label]:.9g}") for label in labels] for name in dataset_names])
    errors = -errors if is_higher_better else errors
    rank_matrix, best_counts = compute_ranks(errors), (errors == errors.min(axis=1, keepdims=True)).sum(axis=0).tolist()
    pairwise_signs = np.sign(errors[:, :, None] - errors[:, None, :])
    win_tie_loss = {
        label: (int((signs < 0).sum()), int((signs == 0).sum()) - len(errors), int((signs > 0).sum()))
        for label, signs in zip(labels, pairwise_signs.swapaxes(0, 1), strict=True)
    }
    control_index = labels.index(control_label) if control_label in labels else 0
    compared_labels = [label for label in labels if label != labels[control_index]]
    wilcoxon_results = run_wilcoxon_tests((np.delete(errors, control_index, axis=1) - errors[:, [control_index]]).T)
    return Ranking(
        mean_ranks=dict(zip(labels, rank_matrix.mean(axis=0).tolist(), strict=True)),
        dataset_ranks={
            name: dict(zip(labels, row, strict=True))
            for name, row in zip(dataset_names, rank_matrix.tolist(), strict=True)
        },
        win_tie_loss=win_tie_loss,
        best_counts=dict(zip(labels, best_counts, strict=True)),
        friedman=run_friedman_test(rank_matrix),
        control_label=labels[control_index],
        wilcoxon=dict(zip(compared_labels, wilcoxon_results, strict=True)),
    )


def rank_score_table(scores: ScoresByDataset, control_name: str | None, is_higher_better: bool) -> Ranking:
    """Validate and rank the user-supplied `scores`. Raise TsvrError if they cannot be ranked.

    `control_name`, if given, selects the control model. The lowest score ranks first, unless `is_higher_better`.
    """
    labels = _collect_labels(scores)
    if len(labels) > MAX_MODELS:
        raise TsvrError(
            f"the score table has {len(labels):,} models, which exceeds the limit of {MAX_MODELS}; "
            "check whether the table is transposed"
        )
    control_label = control_name and resolve_model_label(control_name, labels)
    if not (ranking := rank_models(scores, control_label, is_higher_better)):
        raise TsvrError(
            "ranking requires at least two models and at least two data sets on which every model has a score; "
            "check that the model and data set names are consistent"
        )
    return ranking
