"""Tables, remarks and JSON records of model ranks and their significance tests, for `compare` and `rank`."""

from collections.abc import Mapping

from tsvr_cli.evaluation.ranking import Ranking
from tsvr_cli.evaluation.statistics import SIGNIFICANCE_LEVEL, FriedmanResult, WilcoxonResult
from tsvr_cli.io.score_tables import ScoreTable
from tsvr_cli.reports.document import BoldCell, Report, ReportTable, choose_significant_digits, format_number
from tsvr_cli.text import format_list

type DisplayNames = Mapping[str, str]  # the display name of each model, keyed by its label


def build_rank_report(score_table: ScoreTable, ranking: Ranking) -> Report:
    """Build the report of `tsvr rank`: the scores in `score_table`, followed by their `ranking` and its tests."""
    display_names = {label: label for label in ranking.mean_ranks}

    def format_score_cells(dataset_name: str) -> list[str]:
        scores, ranks = score_table.scores[dataset_name], ranking.dataset_ranks.get(dataset_name, {})
        best_score = scores[min(ranks, key=ranks.__getitem__)] if ranks else None
        digits, reference = choose_significant_digits(list(scores.values()), best_score), min(map(abs, scores.values()))
        cells = {label: format_number(scores.get(label), reference, digits) for label in display_names}
        return [
            BoldCell(cell) if best_score is not None and scores[label] == best_score else cell
            for label, cell in cells.items()
        ]

    rows = [[dataset_name, *format_score_cells(dataset_name)] for dataset_name in score_table.scores]
    title = score_table.metric_label[0].upper() + score_table.metric_label[1:]
    tables = [
        ReportTable(
            title, ["data set", *display_names], "l" + "r" * len(display_names), rows, "scores", key_column_count=1
        )
    ]
    remarks = format_rank_remarks(ranking, display_names)
    if unranked_datasets := [name for name in score_table.scores if name not in ranking.dataset_ranks]:
        remarks.append(
            f"Data sets excluded from the ranking because a score is missing: {format_list(unranked_datasets)}."
        )
    csv_rows: list[dict[str, object]] = [
        {
            "model": label,
            "mean_rank": mean_rank,
            **_serialize_win_counts(ranking, label),
            **(_serialize_wilcoxon(test) if (test := ranking.wilcoxon.get(label)) else {}),
        }
        for label, mean_rank in ranking.mean_ranks.items()
    ]
    return Report(
        [*tables, *build_rank_tables(ranking, display_names, score_table.metric_label)],
        serialize_ranking(ranking),
        csv_rows,
        remarks,
    )


def _serialize_win_counts(ranking: Ranking, label: str) -> dict[str, int]:
    """Return how often the model `label` ranks first in `ranking`, and its pairwise wins, ties and losses."""
    return {
        "best": ranking.best_counts[label],
        **dict(zip(("wins", "ties", "losses"), ranking.win_tie_loss[label], strict=True)),
    }


def serialize_ranking(ranking: Ranking) -> dict[str, object]:
    return {
        "ranks": ranking.mean_ranks,
        "dataset_ranks": ranking.dataset_ranks,
        "wins": {label: _serialize_win_counts(ranking, label) for label in ranking.mean_ranks},
        "friedman": _serialize_friedman(ranking.friedman),
        "against": ranking.control_label,
        "wilcoxon": {label: _serialize_wilcoxon(test) for label, test in ranking.wilcoxon.items()},
    }


def _serialize_friedman(test: FriedmanResult) -> dict[str, object]:
    return {
        "chi2": test.chi2,
        "p": test.p_value,
        "iman_davenport_f": test.iman_davenport_f,
        "iman_davenport_p": test.iman_davenport_p_value,
        "exact_p": test.exact_p_value,
        "critical_difference": test.critical_difference,
        "datasets": test.dataset_count,
        "enough_datasets": test.has_sufficient_datasets,
    }


def _serialize_wilcoxon(test: WilcoxonResult) -> dict[str, object]:
    return {
        "worse": test.positive_rank_sum,
        "better": test.negative_rank_sum,
        "statistic": test.statistic,
        "p": test.p_value,
        "holm_p": test.holm_p_value,
    }


def build_rank_tables(ranking: Ranking, display_names: DisplayNames, metric_name: str) -> list[ReportTable]:
    """Build the tables of `ranking`: ranks on each data set, mean ranks, and Wilcoxon signed-rank tests.

    `display_names` maps each model label to its name, and the titles state that the ranks are by `metric_name`.
    """

    def format_rank_cells(ranks: Mapping[str, float], format_spec: str) -> dict[str, str]:
        return {
            label: (BoldCell if rank == min(ranks.values()) else str)(f"{rank:{format_spec}}")
            for label, rank in ranks.items()
        }

    labels, mean_rank_cells, dataset_count = (
        list(ranking.mean_ranks),
        format_rank_cells(ranking.mean_ranks, ".2f"),
        ranking.friedman.dataset_count,
    )
    dataset_rows = [
        [dataset_name, *format_rank_cells(ranks, "g").values()] for dataset_name, ranks in ranking.dataset_ranks.items()
    ]
    summary_rows = [
        [display_names[label], mean_rank_cells[label], *map(str, _serialize_win_counts(ranking, label).values())]
        for label in sorted(labels, key=ranking.mean_ranks.__getitem__)
    ]
    wilcoxon_rows = [
        [
            display_names[label],
            f"{test.positive_rank_sum:g}",
            f"{test.negative_rank_sum:g}",
            f"{test.p_value:.3g}",
            f"{test.holm_p_value:.3g}",
            "no"
            if test.holm_p_value >= SIGNIFICANCE_LEVEL
            else "yes, worse"
            if test.positive_rank_sum > test.negative_rank_sum
            else "yes, better",
        ]
        for label, test in ranking.wilcoxon.items()
    ]
    control_name = display_names[ranking.control_label]
    return [
        ReportTable(
            f"Rank by {metric_name} on each data set",
            ["data set", *(display_names[label] for label in labels)],
            "l" + "r" * len(labels),
            dataset_rows,
            "dataset-ranks",
            key_column_count=1,
        ),
        ReportTable(
            f"Mean rank by {metric_name} over {dataset_count} data sets, with pairwise wins, ties and losses",
            ["model", "mean rank", "ranked first", "wins", "ties", "losses"],
            "lrrrrr",
            summary_rows,
            "ranks",
        ),
        ReportTable(
            f"Wilcoxon signed-rank test of each model against {control_name}; R+ and R- are the rank sums over the "
            f"data sets on which {control_name} is better and worse, respectively",
            ["model", "R+", "R-", "p", "Holm-adjusted p", f"differs at {SIGNIFICANCE_LEVEL:.0%}"],
            "lrrrrr",
            wilcoxon_rows,
            "wilcoxon",
        ),
    ]


def format_rank_remarks(ranking: Ranking | None, display_names: DisplayNames) -> list[str]:
    """Return the statistics and the conclusion of the Friedman and Nemenyi tests of `ranking`.

    `display_names` maps each model label to its name in the remarks.
    """
    if ranking is None:
        return ["No ranks were computed: ranking requires two models, and two data sets on which all models ran."]
    friedman, best_mean_rank = ranking.friedman, min(ranking.mean_ranks.values())
    test_summaries = [f"Friedman test: χ² = {friedman.chi2:.2f}, p = {friedman.p_value:.3g}"]
    if friedman.iman_davenport_f is not None:
        test_summaries.append(
            f"Iman-Davenport F = {friedman.iman_davenport_f:.2f}, p = {friedman.iman_davenport_p_value:.3g}"
        )
    if friedman.exact_p_value is not None:
        test_summaries.append(f"exact p = {friedman.exact_p_value:.3g}")
    remarks = [
        "; ".join(test_summaries) + ".",
        f"The Nemenyi critical difference in mean rank is {friedman.critical_difference:.2f} at the "
        f"{SIGNIFICANCE_LEVEL:.0%} level.",
        "The Wilcoxon test ranks unscaled score differences, so data sets whose scores are in larger units have more"
        " weight.",
    ]
    worse_models = [
        display_names[label]
        for label, mean_rank in ranking.mean_ranks.items()
        if mean_rank - best_mean_rank > friedman.critical_difference
    ]
    if not friedman.has_sufficient_datasets:
        return [
            *remarks,
            f"{friedman.dataset_count} data sets are too few for the Friedman and Nemenyi tests to be reliable; "
            "add more data sets.",
        ]
    if (
        friedman.iman_davenport_p_value if friedman.exact_p_value is None else friedman.exact_p_value
    ) >= SIGNIFICANCE_LEVEL:
        return [*remarks, f"The mean ranks are not significantly different at the {SIGNIFICANCE_LEVEL:.0%} level."]
    return [
        *remarks,
        f"The mean ranks are significantly different at the {SIGNIFICANCE_LEVEL:.0%} level. Models whose mean rank "
        f"exceeds the best by more than the critical difference: {format_list(worse_models, 30) or 'none'}.",
    ]
