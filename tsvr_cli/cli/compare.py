"""The `compare` command."""

from pathlib import Path
from typing import Annotated

from typer import Argument

from tsvr_cli.cli import options
from tsvr_cli.names import DEFAULT_COMPARE_ALGORITHMS

DEFAULT_ALGORITHM_SPEC = ",".join(DEFAULT_COMPARE_ALGORITHMS)


def compare_models(
    data_paths: Annotated[
        options.StringList, Argument(metavar="DATA", help="Data files. Reads stdin if DATA is - or omitted.")
    ] = None,
    algorithm_spec: options.AlgorithmOption = DEFAULT_ALGORITHM_SPEC,
    output_path: Annotated[
        Path | None,
        options.make_output_option(
            "Refit the best model on all rows and save it to FILE. Requires a single data file."
        ),
    ] = None,
    *,
    model_options: options.ModelOptions,
    column_options: options.ColumnOptions,
    fold_options: options.FoldOptions,
    study_options: options.StudyOptions,
    file_options: options.FileOptions,
    run_options: options.RunOptions,
) -> None:
    """Compare algorithms and kernels on one or more data sets.

    Every model is cross-validated on the same folds, and the differences are tested for significance.

    \b
    Examples:
      tsvr compare data.csv --folds 5
      tsvr compare data/*.csv -f latex --plot ranks.pdf
    """
    from tsvr_cli.cli.studies import StudyCommand

    StudyCommand(
        data_paths or ["-"],
        algorithm_spec,
        model_options,
        column_options,
        fold_options,
        study_options,
        file_options,
        run_options,
        is_comparison=True,
        output_path=output_path,
    ).execute_study()
