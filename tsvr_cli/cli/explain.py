"""The `explain` command."""

from pathlib import Path
from typing import Annotated

from typer import Option

from tsvr_cli.backend.threads import limit_threads
from tsvr_cli.cli import arguments, options
from tsvr_cli.cli.console import print_notes
from tsvr_cli.errors import TsvrError, UsageError
from tsvr_cli.text import format_count, format_list

# Explaining a row of a kernel model is slow, so output and progress are updated after small blocks.
MAX_KERNEL_BLOCK_ROWS = 32


def explain_predictions(
    model_path: options.ModelArgument,
    data_path: options.DataArgument = "-",
    output_path: options.RowOutputOption = None,
    output_format: options.RowFormatOption = None,
    passthrough_columns: options.PassthroughColumnsOption = None,
    targets: Annotated[
        options.StringList,
        Option("--target", "-t", metavar="COLS", help="Target to explain. Required for a multi-target model."),
    ] = None,
    background_path: Annotated[
        str | None,
        Option(
            "--background",
            metavar="FILE",
            help="Background data set, whose rows define the base value. Default: the training data.",
        ),
    ] = None,
    plot_path: Annotated[Path | None, options.make_plot_option("the Shapley values of one row as a waterfall")] = None,
    row_number: Annotated[
        int | None, Option("--row", min=1, metavar="N", help="Number of the data row to show in --plot. Default: 1.")
    ] = None,
    seed: options.SeedOption = 0,
    *,
    file_options: options.FileOptions,
    run_options: options.RunOptions,
) -> None:
    """Explain each prediction with Shapley values.

    Each output row has the prediction, the base value and one Shapley value per feature. The base value and the
    Shapley values sum to the prediction.

    \b
    Example:
      tsvr explain m.joblib new.csv --plot waterfall.png --row 3
    """
    import numpy as np

    from tsvr_cli.backend.base import get_backend
    from tsvr_cli.backend.threads import split_rows
    from tsvr_cli.cli.progress import RowMeter, show_progress
    from tsvr_cli.inspection.background import select_background
    from tsvr_cli.inspection.shapley import Explainer
    from tsvr_cli.io.columns.model_inputs import ModelInputReader
    from tsvr_cli.io.output import check_output_paths, ignore_broken_pipe, resolve_destination
    from tsvr_cli.io.row_writer import open_row_writer, rename_collisions
    from tsvr_cli.linalg.sparse import to_dense
    from tsvr_cli.reports.figures.canvas import check_plot_options
    from tsvr_cli.reports.notes import PredictionMonitor

    if row_number and not plot_path:
        raise UsageError("--row selects the row to plot, so it requires --plot FILE")
    check_plot_options(plot_path)
    destination = resolve_destination("--output", output_path, output_format)
    check_output_paths(
        {"--output": output_path, "--plot": plot_path}, [model_path, data_path, *filter(None, [background_path])]
    )
    with limit_threads(run_options.job_count), show_progress("Explaining", meter := RowMeter(), run_options.is_quiet):
        models = arguments.load_selected_models(model_path, targets)
        read_options = arguments.build_read_options(file_options, run_options)
        if len(models.models) > 1:
            raise UsageError(
                f"{model_path} has multiple targets ({format_list(models.targets)}); select one with --target"
            )
        (model,), reader = (
            models.models,
            ModelInputReader(data_path, models, read_options, tuple(passthrough_columns or ())),
        )
        background_features = (
            next(iter(ModelInputReader(background_path, models, read_options, should_read_all=True)))
            .model_inputs[0]
            .features
            if background_path
            else None
        )
        if background_features is not None and not background_features.shape[0]:
            raise TsvrError(f"--background {background_path} has no rows")
        background = select_background(model, background_features, seed)
        explainer, plot_features, plot_row_index = Explainer(model, background, seed), None, (row_number or 1) - 1
        feature_names, output_names = [column.name for column in model.schema.columns], ["prediction", "base"]
        passthrough_names = rename_collisions(reader.passthrough_names, output_names)
        shapley_names = rename_collisions(feature_names, [*output_names, *passthrough_names])
        output_names += shapley_names
        monitor = PredictionMonitor(model)
        block_size = get_backend().max_block_elements // len(output_names) + 1
        block_size = block_size if model.twin_functions.kernel is None else min(block_size, MAX_KERNEL_BLOCK_ROWS)
        with (
            ignore_broken_pipe(),
            open_row_writer(destination, passthrough_names, output_names, reader.is_typed_format) as writer,
        ):
            for batch in reader:
                features = batch.model_inputs[0].features
                if 0 <= plot_row_index - meter.completed_count < features.shape[0]:
                    plot_features = features[[plot_row_index - meter.completed_count]]
                monitor.update(features, model.predict(features))
                meter.total_count = meter.completed_count + features.shape[0]
                for block in split_rows(features.shape[0], block_size) if features.shape[0] else ():
                    explanation = explainer(features[block])
                    base_values = np.full(len(explanation.prediction), explanation.base)
                    values = np.column_stack([explanation.prediction, base_values, explanation.contributions]).T
                    writer.write_batch([column[block] for column in batch.passthrough_columns], values)
                    meter.add_rows(block.stop - block.start)
        if plot_path:
            from tsvr_cli.reports.figures.explanation import plot_waterfall

            if plot_features is None:
                raise TsvrError(
                    f"cannot plot row {plot_row_index + 1}, because the data has "
                    f"{format_count(meter.completed_count, 'row')}; decrease --row"
                )
            plot_waterfall(
                plot_path,
                model,
                to_dense(plot_features)[0],
                explainer(plot_features),
                plot_row_index + 1,
                background.description,
            )
    sampling_note = (
        f" The Shapley values are estimated by sampling; the largest error of any feature is about "
        f"{explainer.relative_error:.1%} of the standard deviation of the predictions."
    )
    statistic = "mean prediction" if len(background.encoded_features) > 1 else "prediction"
    base_note = f"The base value is the {statistic} for {background.description}."
    renamed_columns = [
        f"{old_name!r} to {new_name!r}"
        for old_name, new_name in zip(feature_names, shapley_names, strict=True)
        if old_name != new_name
    ]
    rename_notes = (
        [f"Renamed Shapley value columns to avoid duplicate names: {format_list(renamed_columns)}."]
        if renamed_columns
        else []
    )
    print_notes(
        [
            *reader.format_notes(),
            *monitor.format_notes(),
            *rename_notes,
            base_note + sampling_note * (explainer.relative_error > 5e-4),
        ],
        run_options.is_quiet,
    )
