"""The `cv` command."""

from tsvr_cli.cli import options
from tsvr_cli.names import DEFAULT_ALGORITHM


def cross_validate_model(
    data_path: options.DataArgument = "-",
    algorithm_spec: options.AlgorithmOption = DEFAULT_ALGORITHM,
    *,
    model_options: options.ModelOptions,
    column_options: options.ColumnOptions,
    fold_options: options.FoldOptions,
    study_options: options.StudyOptions,
    file_options: options.FileOptions,
    run_options: options.RunOptions,
) -> None:
    """Estimate prediction error by nested cross-validation.

    Preprocessing and hyperparameter tuning use only the training rows of each fold.

    \b
    Example:
      tsvr cv data.csv --algo tbsvr --folds 10 --predictions held_out.csv
    """
    from tsvr_cli.cli.studies import StudyCommand

    StudyCommand(
        [data_path],
        algorithm_spec,
        model_options,
        column_options,
        fold_options,
        study_options,
        file_options,
        run_options,
        is_comparison=False,
    ).execute_study()
