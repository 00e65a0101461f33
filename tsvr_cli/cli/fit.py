"""The `fit` command."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

from tsvr_cli.backend.threads import limit_threads
from tsvr_cli.cli import arguments, options
from tsvr_cli.cli.console import print_notes
from tsvr_cli.errors import UsageError
from tsvr_cli.names import DEFAULT_ALGORITHM

# Testing a target for nonlinearity costs nearly as much as another linear fit.
MAX_NONLINEARITY_TEST_TARGETS = 2


def fit_model(
    data_path: options.DataArgument = "-",
    algorithm_spec: options.AlgorithmOption = DEFAULT_ALGORITHM,
    output_path: Annotated[
        Path | None, options.make_output_option("Save the model to FILE. Default: the model is not saved.")
    ] = None,
    report_format: options.ReportFormatOption = "table",
    plot_path: Annotated[
        Path | None,
        options.make_plot_option("predicted against actual values, or the fitted functions if there is one feature"),
    ] = None,
    figure_type: options.FigureOption = "auto",
    *,
    model_options: options.ModelOptions,
    column_options: options.ColumnOptions,
    fold_options: options.FoldOptions,
    file_options: options.FileOptions,
    run_options: options.RunOptions,
) -> None:
    """Tune the hyperparameters, fit a model and save it.

    Hyperparameters that --param does not fix are selected by cross-validation. The final model is fitted on all rows.

    \b
    Example:
      tsvr fit data.csv --algo tbsvr --kernel learned -o m.joblib
    """
    from tsvr_cli.algorithms.base import ExternalEstimator
    from tsvr_cli.cli.progress import ProgressMeter, show_progress
    from tsvr_cli.evaluation.scored_fit import fit_and_score
    from tsvr_cli.inspection.nonlinearity import has_nonlinear_residuals
    from tsvr_cli.io.model_file.container import save_models
    from tsvr_cli.io.output import check_model_suffix, check_output_paths, ignore_broken_pipe
    from tsvr_cli.model.model import ModelSet
    from tsvr_cli.reports.document import merge_target_reports
    from tsvr_cli.reports.figures.canvas import check_curves_figure, check_plot_options, plot_targets
    from tsvr_cli.reports.model_report import build_fit_report
    from tsvr_cli.reports.notes import format_outlier_notes
    from tsvr_cli.reports.render import print_report
    from tsvr_cli.selection.splits import DEFAULT_FOLD_COUNT, make_splits

    (config,) = arguments.build_fit_configs(
        algorithm_spec, model_options, fold_options, run_options, is_comparison=False
    )
    config = replace(
        config,
        folds=fold_options.fold_count,
        repeat_count=fold_options.repeat_count,
        keep_outliers=column_options.should_keep_outliers,
    )
    if isinstance(config.algorithm, ExternalEstimator):
        raise UsageError(f"{algorithm_spec} defines an external estimator (MODEL), which only cv and compare accept")
    check_plot_options(plot_path, figure_type)
    check_model_suffix(output_path)
    check_output_paths({"--output": output_path, "--plot": plot_path}, [data_path])
    with limit_threads(run_options.job_count):
        datasets = arguments.load_training_file(data_path, column_options, file_options, run_options).datasets
        check_curves_figure(figure_type, datasets)
        for dataset in datasets if fold_options.fold_count or fold_options.repeat_count > 1 else ():
            # Validation only: raises TsvrError if the data set cannot be split into the requested folds.
            make_splits(dataset, fold_options.fold_count or DEFAULT_FOLD_COUNT, fold_options.repeat_count)
        with show_progress("Fitting", ProgressMeter(), run_options.is_quiet):
            fits = fit_and_score(datasets, [config] * len(datasets))
        print_notes(format_outlier_notes([outlier for fit in fits for outlier in fit.outliers]), run_options.is_quiet)
        model_set = ModelSet(models := tuple(fit.model for fit in fits))
        if output_path:
            with ignore_broken_pipe():
                save_models(model_set, output_path)
        is_nonlinear = [
            index < MAX_NONLINEARITY_TEST_TARGETS and has_nonlinear_residuals(fit.model, fit.dataset)
            for index, fit in enumerate(fits)
        ]
        with ignore_broken_pipe():
            print_report(
                merge_target_reports(
                    model_set.targets, list(map(build_fit_report, models, is_nonlinear, strict=False))
                ),
                report_format,
            )
        if plot_path:
            from tsvr_cli.reports.figures.model import plot_fit, plot_search

            if figure_type == "surface":
                plot_targets(plot_path, plot_search, [(model,) for model in models])
            else:
                plot_targets(plot_path, plot_fit, [(fit.model, fit.dataset, fit.support_mask) for fit in fits])
    print_notes(
        [f"Saved the model to {output_path}." if output_path else "The model was not saved; add -o FILE to save it."],
        run_options.is_quiet,
    )
