"""Write rows to a single-sheet Excel workbook. Text is never written as a formula or a hyperlink."""

from collections.abc import Iterable, Sequence
from datetime import date, datetime
from itertools import chain
from math import isfinite
from pathlib import Path
from shutil import copyfileobj
from typing import Any, BinaryIO

import pyarrow as pa

from tsvr_cli.errors import TsvrError
from tsvr_cli.io.output import RowDestination

MAX_ROWS, MAX_COLUMNS, MAX_CELL_LENGTH = 2**20 - 1, 2**14, 2**15 - 1  # Excel's limits; the header uses one row
MIN_DATE = date(1900, 3, 1)  # Excel's serial dates start in 1900, which Excel incorrectly treats as a leap year
DATE_FORMATS = {date: "yyyy-mm-dd", datetime: "yyyy-mm-dd hh:mm:ss"}
COLUMN_WIDTH = 19  # in characters; Excel displays #### for a date that does not fit


def check_sheet_size(destination: RowDestination, row_count: int, column_count: int = 0) -> None:
    """Raise TsvrError if `destination` is a workbook and `row_count` or `column_count` exceeds Excel's limit."""
    for count, limit, unit in ((row_count, MAX_ROWS, "data rows"), (column_count, MAX_COLUMNS, "columns")):
        if destination.format == "xlsx" and count > limit:
            raise TsvrError(
                f"cannot write {destination.path}: an .xlsx sheet is limited to {limit:,} {unit}, "
                f"but the output has at least {count:,}; use .parquet or .csv"
            )


def write_xlsx(
    stream: BinaryIO, column_names: Sequence[str], batches: Iterable[pa.RecordBatch], temporary_directory: str
) -> None:
    """Write a workbook with the header `column_names` and the rows of `batches` to `stream`.

    The workbook is first written to a file in `temporary_directory`.
    """
    from xlsxwriter import Workbook
    from xlsxwriter.exceptions import FileCreateError

    # Use a temporary file, because `stream` can be a pipe or a file in append mode.
    path = Path(temporary_directory, "workbook.xlsx")
    rows = (row for batch in batches for row in zip(*(column.to_pylist() for column in batch.columns), strict=True))
    try:
        with Workbook(path, {"constant_memory": True, "tmpdir": temporary_directory, "use_zip64": True}) as workbook:
            sheet = workbook.add_worksheet()
            sheet.set_column(0, len(column_names) - 1, COLUMN_WIDTH)
            date_formats = {
                date_type: workbook.add_format({"num_format": format_code})
                for date_type, format_code in DATE_FORMATS.items()
            }
            for row_index, row in enumerate(chain([column_names], rows)):
                for column_index, value in enumerate(row):
                    _write_cell(sheet, row_index, column_index, value, date_formats)
    except FileCreateError as error:
        raise error.args[0] from None  # re-raise the wrapped OSError
    with path.open("rb") as file:
        copyfileobj(file, stream)


def _write_cell(
    sheet: Any, row_index: int, column_index: int, value: object, date_formats: dict[type[date], Any]
) -> None:
    """Write `value` to `sheet` at the 0-based `row_index` and `column_index`, with the cell type of its Python type.

    `date_formats` maps each date type to its cell format. Dates before MIN_DATE are written as text.
    """
    match value:
        case None:
            pass
        case bool():
            sheet.write_boolean(row_index, column_index, value)
        case int() | float() if isfinite(value):
            sheet.write_number(row_index, column_index, value)
        case date() if value.toordinal() >= MIN_DATE.toordinal():
            sheet.write_datetime(row_index, column_index, value, date_formats[type(value)])
        case str() if len(value) > MAX_CELL_LENGTH:
            raise TsvrError(
                f"an .xlsx cell is limited to {MAX_CELL_LENGTH:,} characters, but row {row_index + 1}, "
                f"column {column_index + 1} has {len(value):,}; use .parquet or .csv"
            )
        case str() if value.startswith("<r>") and value.endswith("</r>"):  # write_string would treat it as XML
            sheet.write_rich_string(row_index, column_index, "<", "r", value[2:])
        case _:
            sheet.write_string(row_index, column_index, str(value))
