"""Output of the held-out predictions of a study, with one row for each input row, in input order."""

from collections import Counter

import numpy as np

from tsvr_cli.arrays import Array
from tsvr_cli.evaluation.results import Study, StudyData
from tsvr_cli.io.output import RowDestination
from tsvr_cli.io.parsing.raw_column import RawColumn, TokenColumn
from tsvr_cli.io.row_writer import open_row_writer
from tsvr_cli.selection.splits import Split

SHARED_COLUMN_NAMES = ("row", "contamination")  # written once for all targets of a file, without a target suffix
PREDICTION_COLUMN_NAMES = ("prediction", "interval_low", "interval_high")


def write_held_out_predictions(study: Study, destination: RowDestination) -> None:
    """Write the held-out predictions of `study` to `destination`. Skipped and untested rows have empty cells."""
    columns_by_file: dict[tuple[str, float], dict[str, Array]] = {}  # keyed by file name and contamination fraction
    for source in (source for source in study.sources if source.data):
        source_columns = {
            name if name in SHARED_COLUMN_NAMES or not source.target_name else f"{name}_{source.target_name}": values
            for name, values in _build_columns(study, source).items()
        }
        columns_by_file.setdefault((source.file_name, source.contamination_fraction), {}).update(source_columns)
    column_names = list(dict.fromkeys(name for columns in columns_by_file.values() for name in columns))
    has_multiple_files = len({source.file_name for source in study.sources}) > 1
    with open_row_writer(
        destination, ["dataset"] if has_multiple_files else [], column_names, has_typed_input=True
    ) as writer:
        for (file_name, _), columns in columns_by_file.items():
            empty_column = np.full(len(columns["row"]), np.nan)
            text_columns = (
                [RawColumn(text=TokenColumn.from_strings([file_name] * len(empty_column)))]
                if has_multiple_files
                else []
            )
            writer.write_batch(text_columns, [columns.get(name, empty_column) for name in column_names])


def _build_columns(study: Study, source: StudyData) -> dict[str, Array]:
    """Return the output columns of `source` in `study` by name, each with one value for each row of its file."""
    assert source.data is not None and source.file_row_indices is not None
    columns = {"row": np.arange(1.0, source.file_row_count + 1)}

    def get_or_create_column(name: str) -> Array:
        if name not in columns:
            columns[name] = np.full(source.file_row_count, np.nan)
        return columns[name]

    is_in_file = source.file_row_indices >= 0  # with --test, true only for the rows of the test file
    get_or_create_column("actual")[source.file_row_indices[is_in_file]] = source.data.target[is_in_file]
    is_single_model = not study.is_comparison
    for result in study.get_results(source):
        for fold in result.folds:
            for base_name, values in zip(PREDICTION_COLUMN_NAMES, fold.predictions, strict=False):
                name = (
                    base_name
                    if is_single_model and not result.is_baseline
                    else f"{result.label}_{base_name}".removesuffix("_prediction")
                )
                get_or_create_column(name + _format_repeat_suffix(study, fold.split))[
                    source.file_row_indices[fold.split.test_indices]
                ] = values
    fold_counts: Counter[int] = Counter()  # keyed by repeat
    for fold in next((result.folds for result in study.get_results(source) if result.folds), ()):
        fold_counts[fold.split.repeat_index] += 1
        get_or_create_column("fold" + _format_repeat_suffix(study, fold.split))[
            source.file_row_indices[fold.split.test_indices]
        ] = fold_counts[fold.split.repeat_index]
    for fold in (fold for result in study.get_results(source) for fold in result.folds if fold.steps_ahead is not None):
        get_or_create_column("steps_ahead")[source.file_row_indices[fold.split.test_indices]] = fold.steps_ahead
    if len(study.plan.contamination_fractions) > 1:
        get_or_create_column("contamination")[:] = source.contamination_fraction
    return columns


def _format_repeat_suffix(study: Study, split: Split) -> str:
    """Return the column suffix for the repeat of `split`, such as "_2", or "" if `study` has a single repeat."""
    return f"_{split.repeat_index + 1}" if study.plan.repeat_count > 1 else ""
