"""The `predict` command."""

from functools import reduce
from operator import attrgetter, or_
from typing import Annotated

from typer import Argument, Option

from tsvr_cli.backend.threads import limit_threads
from tsvr_cli.cli import arguments, options
from tsvr_cli.cli.console import print_notes
from tsvr_cli.text import format_count


def predict_rows(
    model_path: options.ModelArgument,
    data_path: Annotated[
        str | None,
        Argument(metavar="DATA", help="Data file. Reads stdin if DATA is -, or if DATA and --horizon are omitted."),
    ] = None,
    output_path: options.RowOutputOption = None,
    output_format: options.RowFormatOption = None,
    should_write_bounds: Annotated[
        bool,
        Option(
            "--bounds",
            help="Also write the lower and upper bound functions of the model. They have no coverage guarantee; for a "
            "prediction interval, fit with --interval.",
        ),
    ] = False,
    passthrough_columns: options.PassthroughColumnsOption = None,
    horizon: Annotated[
        int | None,
        options.make_horizon_option(
            "Forecast N steps of a time series. They follow the last row of DATA or, without DATA, the training data."
        ),
    ] = None,
    targets: options.ModelTargetsOption = None,
    *,
    file_options: options.FileOptions,
    run_options: options.RunOptions,
) -> None:
    """Predict the target for each row with a saved model.

    \b
    Examples:
      tsvr predict m.joblib new.csv --keep id -o predictions.csv
      tsvr predict series.joblib --horizon 14
    """
    from tsvr_cli.io.columns.model_inputs import ModelInputReader
    from tsvr_cli.io.output import check_output_paths, resolve_destination
    from tsvr_cli.io.row_writer import open_row_writer
    from tsvr_cli.reports.notes import PredictionMonitor

    data_path = data_path or (None if horizon else "-")
    destination = resolve_destination("--output", output_path, output_format)
    check_output_paths({"--output": output_path}, [model_path, *filter(None, [data_path])])
    with limit_threads(run_options.job_count):
        models, crossing_row_count = arguments.load_selected_models(model_path, targets, run_options.device), 0
        monitors = [PredictionMonitor(model) for model in models.models]
        read_options = arguments.build_read_options(file_options, run_options)
        reader = ModelInputReader(data_path, models, read_options, tuple(passthrough_columns or ()), horizon or 0)
        getters = {"prediction": attrgetter("prediction")}
        if should_write_bounds:
            getters |= {"lower_bound": attrgetter("lower_bound"), "upper_bound": attrgetter("upper_bound")}
        if models.models[0].interval:
            getters |= {"interval_low": attrgetter("interval_low"), "interval_high": attrgetter("interval_high")}
        output_names = [models.format_output_name(name, model) for model in models.models for name in getters]
        with open_row_writer(destination, reader.passthrough_names, output_names, reader.is_typed_format) as writer:
            for batch in reader:
                pairs = list(zip(models.models, batch.model_inputs, strict=True))
                predictions = [
                    model.predict(model_inputs.features, model_inputs.steps_ahead) for model, model_inputs in pairs
                ]
                writer.write_batch(
                    batch.passthrough_columns,
                    [get_column(prediction) for prediction in predictions for get_column in getters.values()],
                )
                crossing_row_count += int(
                    reduce(or_, (prediction.lower_bound > prediction.upper_bound for prediction in predictions)).sum()
                )
                for monitor, model_inputs, prediction in zip(monitors, batch.model_inputs, predictions, strict=True):
                    monitor.update(model_inputs.features, prediction)
    print_notes(reader.format_notes(), run_options.is_quiet)
    if should_write_bounds and crossing_row_count:
        print_notes(
            [
                "The bound functions cross: lower_bound exceeds upper_bound in "
                f"{format_count(crossing_row_count, 'row')}."
            ],
            run_options.is_quiet,
        )
    print_notes(dict.fromkeys(note for monitor in monitors for note in monitor.format_notes()), run_options.is_quiet)
