"""The `rank` command."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from tsvr_cli.cli import arguments, options


def rank_models(
    score_paths: Annotated[
        options.StringList, Argument(metavar="FILE", help="Score tables. Reads stdin if FILE is - or omitted.")
    ] = None,
    metric: Annotated[
        str | None,
        Option(metavar="NAME", help="Column to rank by, in the output of tsvr compare -f csv. Default: rmse."),
    ] = None,
    is_higher_better: Annotated[
        bool, Option("--higher-is-better", help="Rank higher scores first, as for R². Default: lower is better.")
    ] = False,
    reference_model: options.ReferenceModelOption = None,
    report_format: options.ReportFormatOption = "table",
    plot_path: Annotated[Path | None, options.make_plot_option("the critical-difference diagram")] = None,
    *,
    file_options: options.FileOptions,
) -> None:
    """Rank models from score tables and test their differences.

    Each FILE is either the output of tsvr compare -f csv, or a table with one row per data set and one column per
    model.

    \b
    Example:
      tsvr rank ours.csv theirs.csv -f latex --plot ranks.pdf
    """
    from tsvr_cli.evaluation.ranking import rank_score_table
    from tsvr_cli.io.output import check_output_paths, ignore_broken_pipe
    from tsvr_cli.io.score_tables import read_scores
    from tsvr_cli.reports.figures.canvas import check_plot_options
    from tsvr_cli.reports.rank_report import build_rank_report
    from tsvr_cli.reports.render import print_report

    check_plot_options(plot_path)
    check_output_paths({"--plot": plot_path}, score_paths or [])
    table = read_scores(score_paths or ["-"], arguments.build_read_options(file_options, options.RunOptions()), metric)
    ranking = rank_score_table(table.scores, reference_model, is_higher_better or table.is_higher_better)
    with ignore_broken_pipe():
        print_report(build_rank_report(table, ranking), report_format)
    if plot_path:
        from tsvr_cli.reports.figures.ranks import plot_ranks

        plot_ranks(plot_path, ranking, {}, f"Mean rank by {table.metric_label}")
