"""The `inspect` command."""

from pathlib import Path
from typing import Annotated

from tsvr_cli.backend.threads import limit_threads
from tsvr_cli.cli import arguments, options


def inspect_model(
    model_path: options.ModelArgument,
    report_format: options.ReportFormatOption = "table",
    plot_path: Annotated[Path | None, options.make_plot_option("permutation importance and partial dependence")] = None,
    targets: options.ModelTargetsOption = None,
) -> None:
    """Describe a saved model and the importance of its features.

    The report shows the training data, the hyperparameters, the support vectors, the permutation importance of each
    feature and, for a linear model, the coefficients.

    \b
    Example:
      tsvr inspect m.joblib --plot importance.png
    """
    from tsvr_cli.inspection.feature_effects import compute_permutation_importance
    from tsvr_cli.io.output import check_output_paths, ignore_broken_pipe
    from tsvr_cli.reports.document import merge_target_reports
    from tsvr_cli.reports.figures.canvas import check_plot_options, plot_targets
    from tsvr_cli.reports.figures.explanation import plot_feature_effects
    from tsvr_cli.reports.model_report import build_inspect_report
    from tsvr_cli.reports.render import print_report

    check_plot_options(plot_path)
    check_output_paths({"--plot": plot_path}, [model_path])
    with limit_threads():
        models = arguments.load_selected_models(model_path, targets)
        results = [(model, compute_permutation_importance(model)) for model in models.models]
        with ignore_broken_pipe():
            print_report(
                merge_target_reports(models.targets, [build_inspect_report(*result) for result in results]),
                report_format,
            )
        if plot_path:
            plot_targets(plot_path, plot_feature_effects, results)
