"""The `export` command."""

from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from tsvr_cli.backend.threads import limit_threads
from tsvr_cli.cli import arguments, options
from tsvr_cli.cli.console import print_notes
from tsvr_cli.errors import TsvrError, UsageError
from tsvr_cli.text import format_list

if TYPE_CHECKING:
    from tsvr_cli.data.dataset import Column

ONNX_INPUT_UNITS = {"date": "days since 1970", "time": "hours"}  # by column kind


def export_model(
    model_path: options.ModelArgument,
    output_path: Annotated[
        Path, options.make_output_option("File to write. Must end in .onnx, or in .sql for a linear model.")
    ],
    targets: options.ModelTargetsOption = None,
) -> None:
    """Export a saved model to ONNX or SQL, to predict without tsvr.

    \b
    Example:
      tsvr export m.joblib -o m.onnx
    """
    from tsvr_cli.export.token_lookups import check_encodable
    from tsvr_cli.io.output import check_output_paths, write_atomically

    suffix = output_path.suffix.lower()
    if suffix not in (".onnx", ".sql"):
        raise UsageError(f"--output {output_path} must end in .onnx or .sql")
    if suffix == ".onnx" and not find_spec("onnx"):
        raise TsvrError("ONNX export requires the onnx package; install tsvr with the extra: pip install '.[onnx]'")
    check_output_paths({"--output": output_path}, [model_path])
    with limit_threads():
        models = arguments.load_selected_models(model_path, targets)
        check_encodable(models)
        if suffix == ".onnx":
            from tsvr_cli.export.onnx_model import export_onnx

            content = export_onnx(models)
        else:
            from tsvr_cli.export.sql import export_sql

            content = export_sql(models).encode()
    with write_atomically(output_path) as file:
        file.write(content)
    columns = [column for model in models.models for column in model.schema.columns]
    notes = _describe_onnx_inputs(columns) if suffix == ".onnx" else _describe_sql_inputs(columns)
    notes += (
        ["The exported model takes the lagged targets as inputs, and predicts one step ahead."] if models.series else []
    )
    notes += ["The exported model does not include the prediction interval."] if models.models[0].interval else []
    print_notes([f"Wrote {output_path}.", *notes])


def _describe_onnx_inputs(columns: list[Column]) -> list[str]:
    """Return a note that lists the `columns` that the caller of the ONNX model must convert to numbers, if any."""
    input_formats: dict[str, str] = {}
    for column in columns:
        notation = column.format
        number_format = "a fraction" if notation.unit == "%" else notation.unit and "a number without its unit"
        input_format = ONNX_INPUT_UNITS.get(column.kind, number_format)
        if notation.time_zone:
            has_mixed_zones = notation.time_zone.local_offsets is None
            input_format += " in local time" + ("" if has_mixed_zones else f" ({notation.time_zone} in training)")
        input_formats |= {column.name: input_format} if input_format else {}
    descriptions = [f"{name} as {input_format}" for name, input_format in input_formats.items()]
    return [f"Pass {format_list(descriptions)}."] if descriptions else []


def _describe_sql_inputs(columns: list[Column]) -> list[str]:
    """Return notes on the values of `columns` for which the exported SQL predicts NULL."""
    from tsvr_cli.export.sql_parsing import find_null_categories

    notes = ["The prediction is NULL for a row with a value that the SQL cannot parse."]
    notes += [
        f"The prediction is also NULL if {column.name!r} is NULL, because a database loader may have converted the "
        f"category {null_categories[0]!r} to NULL; pass '' for a missing value in that column."
        for column in columns
        if (null_categories := find_null_categories(column))
    ]
    return list(dict.fromkeys(notes))
