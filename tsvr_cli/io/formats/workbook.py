"""Read Excel and OpenDocument sheets. The header is detected as in delimited text, and data cells keep their types."""

import math
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from typing import Any, BinaryIO

import numpy as np
from python_calamine import CalamineWorkbook, MergedCellsNotSupported, SheetTypeEnum, SheetVisibleEnum

from tsvr_cli.data.dataset import Schema
from tsvr_cli.errors import TsvrError
from tsvr_cli.io.formats.dialect import MAX_SAMPLE_ROWS
from tsvr_cli.io.formats.header import find_header
from tsvr_cli.io.formats.records import TextRow
from tsvr_cli.io.formats.source import wrap_parser_errors
from tsvr_cli.io.options import ReadOptions
from tsvr_cli.io.parsing.raw_column import RawColumn, format_cell
from tsvr_cli.io.parsing.table import NameResolver, RawTable, RowBlock, check_memory_limit
from tsvr_cli.io.parsing.tokens import DecimalFormat, quote_text

CELL_BYTES = 48


def open_workbook(stream: BinaryIO, options: ReadOptions, schema: Schema | None) -> RawTable:
    """Open the sheet `options.sheet` of the workbook in `stream`.

    The default is the first visible sheet that is not a cover sheet. `schema` is the model's schema for prediction, and
    None for training.
    """
    with wrap_parser_errors("a workbook"):
        sheet, sheet_count = _select_sheet(CalamineWorkbook.from_filelike(stream), options.sheet)
        check_memory_limit(CELL_BYTES * math.prod(last_index + 1 for last_index in sheet.end or ()), options.memory)
        numbered_rows = enumerate(_read_unmerged_rows(sheet), 1)
        rows = [
            (row_number, row)
            for row_number, row in numbered_rows
            if row_number >= (options.header_row or 0) and any(map(_is_nonblank, row))
        ]
    sample_rows = [
        TextRow(row_number, [" ".join(format_cell(cell).splitlines()) for cell in row])
        for row_number, row in rows[:MAX_SAMPLE_ROWS]
    ]
    header = find_header(sample_rows, options, schema)
    data_rows = [(row_number, row) for row_number, row in rows if row_number >= header.first_data_line]

    def read_blocks(column_indices: Sequence[int], text_indices: Collection[int]) -> Iterator[RowBlock]:
        if data_rows:
            yield RowBlock(
                {index: RawColumn.from_objects([row[index] for _, row in data_rows]) for index in column_indices},
                np.array([row_number for row_number, _ in data_rows]),
            )

    tokens = (cell for _, row in data_rows[:MAX_SAMPLE_ROWS] for cell in row if isinstance(cell, str))
    decimal_format = DecimalFormat.from_sample(tokens, "", options.decimal, schema)
    table = header.make_table(read_blocks, f"sheet {quote_text(sheet.name)}", decimal_format, row_noun="row")
    if sheet_count > 1:
        table.notes.append(
            f"Read {quote_text(sheet.name)}, one of {sheet_count} sheets with data. Use --sheet to select another."
        )
    return table


def _is_nonblank(cell: object) -> bool:
    return bool(cell.strip()) if isinstance(cell, str) else cell is not None


def _select_sheet(workbook: Any, requested_sheet: str | None) -> tuple[Any, int]:
    """Return the sheet of `workbook` to read and the number of non-empty candidate sheets.

    The only candidate is `requested_sheet`, the value of --sheet. If it is None, all visible worksheets are candidates.
    """
    if requested_sheet is None:
        visible_worksheet = (SheetTypeEnum.WorkSheet, SheetVisibleEnum.Visible)
        names = [sheet.name for sheet in workbook.sheets_metadata if (sheet.typ, sheet.visible) == visible_worksheet]
    else:
        names = [
            workbook.sheet_names[
                NameResolver(workbook.sheet_names, "sheet").resolve_selector("--sheet", requested_sheet)
            ]
        ]
    sheets = [sheet for name in names if (sheet := _load_sheet(workbook, name)).height]
    if not sheets:
        raise TsvrError(
            "the workbook is empty." if requested_sheet is None else f"sheet {quote_text(names[0])} is empty."
        )
    max_cell_count = max(sheet.height * sheet.width for sheet in sheets)
    # Skip cover sheets, which are much smaller than the data sheet.
    return next(sheet for sheet in sheets if 10 * sheet.height * sheet.width > max_cell_count), len(sheets)


def _load_sheet(workbook: Any, name: str) -> Any:
    try:
        return workbook.get_sheet_by_name(name, load_merged_cells=True)
    except MergedCellsNotSupported:  # raised for OpenDocument files
        return workbook.get_sheet_by_name(name, load_merged_cells=False)


def _read_unmerged_rows(sheet: Any) -> list[list[object]]:
    """Return the rows of `sheet`, with the value of each merged range copied to all cells of the range.

    A range that spans all columns is a title and is not expanded.
    """
    rows = sheet.to_python(skip_empty_area=False, empty_as_none=True)
    with suppress(MergedCellsNotSupported):
        for (first_row, first_column), (last_row, last_column) in sheet.merged_cell_ranges:
            if (
                first_row < len(rows)
                and first_column < len(rows[first_row])
                and last_column - first_column + 1 < max(sheet.width, 2)
            ):
                column_slice = slice(first_column, last_column + 1)
                for row in rows[first_row : last_row + 1]:
                    row[column_slice] = [rows[first_row][first_column]] * len(row[column_slice])
    return rows
