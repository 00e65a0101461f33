"""The critical difference diagram of the mean ranks of models."""

from collections.abc import Mapping
from typing import Any

from tsvr_cli.evaluation.ranking import Ranking
from tsvr_cli.reports.figures.canvas import BLUE, GREY, ORANGE, PlotDestination, format_label, open_figure, wrap_title


def plot_ranks(
    destination: PlotDestination,
    ranking: Ranking,
    display_names: Mapping[str, str],
    title_prefix: str,
    protocol_description: str = "",
) -> None:
    """Plot the critical difference diagram of `ranking` to `destination`.

    A model that is not in `display_names` is shown by label. The title consists of `title_prefix`, the data set count
    and `protocol_description`.
    """
    warning = "" if ranking.friedman.has_sufficient_datasets else " (too few for a reliable test)"
    with open_figure(destination, 7.5, 1.8 + 0.17 * len(ranking.mean_ranks)) as figure:
        _draw_critical_difference(figure.subplots(), ranking, display_names)
        figure.suptitle(
            wrap_title(
                f"{title_prefix} on {ranking.friedman.dataset_count} data sets{warning}"
                f"{protocol_description and ', '}{protocol_description}"
            )
        )


def _draw_critical_difference(axes: Any, ranking: Ranking, display_names: Mapping[str, str]) -> None:
    """Draw Demšar's diagram of `ranking` on `axes`, naming the models by `display_names`.

    Each model is drawn at its mean rank, and bars join the models that do not differ significantly.
    """
    labels, mean_ranks = zip(*sorted(ranking.mean_ranks.items(), key=lambda item: item[1]), strict=True)
    model_count, friedman = len(labels), ranking.friedman
    group_ends = [
        max(end for end in range(model_count) if mean_ranks[end] - mean_rank <= friedman.critical_difference)
        for mean_rank in mean_ranks
    ]
    groups = [
        (start, end)
        for start, end in enumerate(group_ends)
        if end > start and (start == 0 or end > group_ends[start - 1])
    ]
    for group_number, (start, end) in enumerate(groups, 1):
        axes.plot(
            [mean_ranks[start], mean_ranks[end]],
            [-0.45 * group_number] * 2,
            color=BLUE,
            linewidth=4,
            solid_capstyle="round",
            zorder=3,
        )
    left_label_count, margin = (model_count + 1) // 2, 0.04 * (model_count - 1)
    for index, (label, mean_rank) in enumerate(zip(labels, mean_ranks, strict=True)):
        is_left = index < left_label_count
        label_y, label_x = (
            -0.45 * len(groups) - 0.8 - (index if is_left else model_count - 1 - index),
            1 - margin if is_left else model_count + margin,
        )
        axes.plot([mean_rank, mean_rank, label_x], [0, label_y, label_y], color=GREY, linewidth=1)
        axes.text(
            label_x,
            label_y,
            f" {format_label(display_names.get(label, label))} ({mean_rank:.2f}) ",
            ha="right" if is_left else "left",
            va="center",
        )
    axes.plot([1, model_count], [0, 0], color="black", linewidth=1)
    for tick in range(1, model_count + 1):
        axes.plot([tick, tick], [0, 0.2], color="black", linewidth=1)
        axes.text(tick, 0.3, str(tick), ha="center", va="bottom")
    axes.plot([1, 1 + friedman.critical_difference], [1.5, 1.5], color=ORANGE, marker="|", linewidth=1.5)
    axes.text(1, 1.7, f"critical difference {friedman.critical_difference:.2f}", va="bottom")
    axes.set_xlim(1 - 8 * margin, max(model_count, 1 + friedman.critical_difference) + 8 * margin)
    axes.set_ylim(-0.45 * len(groups) - left_label_count - 0.3, 2.7)
    axes.axis("off")
