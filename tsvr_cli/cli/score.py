"""The `score` command."""

from pathlib import Path
from typing import Annotated

from tsvr_cli.backend.threads import limit_threads
from tsvr_cli.cli import arguments, options
from tsvr_cli.cli.console import print_notes


def score_model(
    model_path: options.ModelArgument,
    data_path: options.DataArgument = "-",
    report_format: options.ReportFormatOption = "table",
    plot_path: Annotated[Path | None, options.make_plot_option("predicted against actual values")] = None,
    weight_column: options.WeightsOption = None,
    targets: options.ModelTargetsOption = None,
    *,
    file_options: options.FileOptions,
    run_options: options.RunOptions,
) -> None:
    """Evaluate a saved model on data that includes the target.

    \b
    Example:
      tsvr score m.joblib test.csv --plot errors.png
    """
    from tsvr_cli.io.columns.scoring_data import read_scoring_data
    from tsvr_cli.io.output import check_output_paths, ignore_broken_pipe
    from tsvr_cli.reports.document import merge_target_reports
    from tsvr_cli.reports.figures.canvas import check_plot_options
    from tsvr_cli.reports.notes import PredictionMonitor
    from tsvr_cli.reports.render import print_report
    from tsvr_cli.reports.score_report import build_score_report
    from tsvr_cli.timeseries.forecaster import predict_scorable_rows

    check_plot_options(plot_path)
    check_output_paths({"--plot": plot_path}, [model_path, data_path])
    with limit_threads(run_options.job_count):
        models = arguments.load_selected_models(model_path, targets, run_options.device)
        schemas = [model.file_schema for model in models.models]
        read_options = arguments.build_read_options(file_options, run_options)
        test_sets, notes = read_scoring_data(data_path, schemas, read_options, weight_column, models.series)
        results = []
        for model, test_set in zip(models.models, test_sets, strict=True):
            monitor = PredictionMonitor(model)
            results.append((model, *predict_scorable_rows(model, test_set.dataset, monitor.update)))
            notes += monitor.format_notes()
        print_notes(dict.fromkeys(notes), run_options.is_quiet)
        with ignore_broken_pipe():
            print_report(
                merge_target_reports(models.targets, [build_score_report(*result) for result in results]), report_format
            )
        if plot_path:
            from tsvr_cli.reports.figures.canvas import plot_targets
            from tsvr_cli.reports.figures.model import plot_predictions

            plot_targets(plot_path, plot_predictions, results)
