"""Convert Arrow arrays to raw columns according to their declared types.

Values are read directly from the Arrow buffers, because `to_numpy` imports pandas.
"""

import json
import re
from ast import literal_eval
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from tsvr_cli.arrays import Array
from tsvr_cli.data.time_zone import compute_offsets
from tsvr_cli.errors import TsvrError
from tsvr_cli.io.formats.preamble import merge_header_rows
from tsvr_cli.io.parsing.dates import find_resolution
from tsvr_cli.io.parsing.raw_column import MAX_EXACT_INTEGER, RawColumn, TokenColumn
from tsvr_cli.io.parsing.table import RawTable, RowBlock

TEXT_TYPE = pa.dictionary(pa.int32(), pa.string())
NUMBER_TYPE = pa.float64()
TICKS_PER_HOUR = {"s": 3600, "ms": 3600e3, "us": 3600e6, "ns": 3600e9}
# Maps pandas period aliases to NumPy datetime units.
PERIOD_UNITS = {
    "M": "M",
    "D": "D",
    "h": "h",
    "H": "h",
    "min": "m",
    "T": "m",
    "s": "s",
    "S": "s",
    "ms": "ms",
    "L": "ms",
    "us": "us",
    "U": "us",
    "ns": "ns",
    "N": "ns",
}
WEEK_ANCHORS = ("SUN", "MON", "TUE", "WED", "THU", "FRI", "SAT")  # the last day of a weekly period, as in "W-SUN"


def make_table_from_arrow(
    schema: pa.Schema,
    read_batches: Callable[[int], Iterable[pa.RecordBatch]],
    format_name: str,
    read_column: Callable[[str], Iterable[pa.Array]] | None = None,
) -> RawTable:
    """Return a table over Arrow record batches, applying the pandas index and category metadata of `schema`.

    `read_batches` receives the number of requested columns. `read_column` yields the blocks of one named column, so
    that the resolution of a date column is known before the first row is output. `format_name` names the format in
    messages.
    """
    pandas_metadata = schema.pandas_metadata or {}
    index_columns = pandas_metadata.get("index_columns", [])
    # A RangeIndex is stored as start, stop and step in the metadata, not as a column.
    range_indexes = [entry for entry in index_columns if isinstance(entry, dict) and entry["name"] is not None]
    # pandas stores index columns last. Move them to the front, because the last column is the default target.
    fields = sorted(enumerate(schema), key=lambda pair: pair[1].name not in index_columns)
    names = ["" if field.name.startswith("__index_level_") else field.name for _, field in fields]
    if len(pandas_metadata.get("column_indexes", ())) > 1:
        index_column_count = sum(field.name in index_columns for field in schema)
        names[index_column_count:] = merge_header_rows(
            [list(map(str, row)) for row in zip(*map(literal_eval, names[index_column_count:]), strict=True)]
        )
    categorical_names = {
        column["field_name"] for column in pandas_metadata.get("columns", ()) if column["pandas_type"] == "categorical"
    }

    def read_blocks(column_indices: Sequence[int], text_indices: Collection[int]) -> Iterator[RowBlock]:
        start = 0
        resolutions: dict[int, str] = {}
        for batch in read_batches(len(column_indices)):
            row_indices, columns = np.arange(start, start + len(batch)), {}
            for index in column_indices:
                if index < len(range_indexes):
                    columns[index] = RawColumn(
                        range_indexes[index]["start"] + range_indexes[index]["step"] * row_indices.astype(float)
                    )
                else:
                    field_index, field = fields[index - len(range_indexes)]
                    columns[index] = convert_arrow_array(batch.column(field_index), field)
                    if read_column and index in text_indices and columns[index].kind == "date":
                        if index not in resolutions:
                            resolutions[index] = find_resolution(
                                _read_days(block, field) for block in read_column(field.name)
                            )
                        columns[index] = replace(columns[index], resolution=resolutions[index])
            yield RowBlock(columns, row_indices + 1)
            start += len(batch)

    categorical_indices = {
        index
        for index, (_, field) in enumerate(fields, len(range_indexes))
        if pa.types.is_dictionary(field.type) or field.name in categorical_names
    }
    return RawTable(
        [*(str(entry["name"]) for entry in range_indexes), *names],
        read_blocks,
        format_name,
        categorical_indices=categorical_indices,
    )


def _read_days(column: pa.Array, field: pa.Field) -> Array | None:
    """Return the dates in `column`, described by `field`, in days since 1970, without computing their UTC offsets."""
    if pa.types.is_timestamp(column.type):
        column = column.view(pa.timestamp(column.type.unit))
    return convert_arrow_array(column, field).values


def convert_arrow_array(column: pa.Array | pa.ChunkedArray, field: pa.Field | None = None) -> RawColumn:
    """Convert `column` to a raw column. The metadata of `field` identifies pandas periods."""
    if isinstance(column, pa.ChunkedArray):
        return (
            RawColumn.concatenate([convert_arrow_array(chunk, field) for chunk in column.chunks])
            if len(column)
            else RawColumn(np.empty(0))
        )
    data_type, types = column.type, pa.types
    if data_type == NUMBER_TYPE:
        return RawColumn(_read_buffer(column, np.float64))
    if data_type == TEXT_TYPE:
        tokens = [token or "" for token in column.dictionary.to_pylist()]
        codes = _read_buffer(column.indices, np.int32, fill_value=len(tokens)).astype(np.intp)
        return RawColumn(text=TokenColumn([*tokens, ""], codes)[:] if column.null_count else TokenColumn(tokens, codes))
    if frequency := _get_period_frequency(data_type, field):
        return _convert_periods(_read_buffer(getattr(column, "storage", column), np.int64), frequency)
    if types.is_dictionary(data_type):
        indices = column.indices.cast(pa.int32())
        categories = RawColumn.concatenate([convert_arrow_array(column.dictionary), RawColumn(np.full(1, np.nan))])
        return categories[_read_buffer(indices, np.int32, fill_value=len(column.dictionary)).astype(np.intp)]
    if types.is_floating(data_type):
        return RawColumn(_read_buffer(column, np.dtype(f"f{data_type.byte_width}")))
    if types.is_temporal(data_type) and not types.is_interval(data_type):
        ticks = _read_buffer(column, np.dtype(f"i{data_type.byte_width}")).astype(float)  # in UTC for every time zone
        if types.is_date(data_type):
            return RawColumn(ticks if data_type == pa.date32() else ticks / (24 * TICKS_PER_HOUR["ms"]), kind="date")
        if types.is_timestamp(data_type):
            days = ticks / (24 * TICKS_PER_HOUR[data_type.unit])
            offsets = compute_offsets(data_type.tz, days) if data_type.tz else None
            return RawColumn(days, kind="date", utc_offsets=offsets, zone_name=data_type.tz or "")
        return RawColumn(ticks / TICKS_PER_HOUR[data_type.unit], kind="time")
    if types.is_boolean(data_type):
        return RawColumn(_read_buffer(column.cast(NUMBER_TYPE), np.float64), kind="boolean")
    if types.is_integer(data_type):
        numbers = _read_buffer(column.cast(NUMBER_TYPE, safe=False), np.float64)
        if not (np.abs(numbers) >= MAX_EXACT_INTEGER).any():
            return RawColumn(numbers)
    if types.is_string(data_type) or types.is_large_string(data_type):
        return convert_arrow_array(column.cast(pa.string()).dictionary_encode())
    return RawColumn.from_objects(column.to_pylist())


def _get_period_frequency(data_type: pa.DataType, field: pa.Field | None) -> str | None:
    """Return the frequency of a pandas period column of `data_type`, or None for any other column.

    Periods have an extension type if pandas is imported. Otherwise they are integers with metadata in `field`.
    """
    if getattr(data_type, "extension_name", "") == "pandas.period":
        return str(data_type.freq)
    metadata = (field and field.metadata) or {}
    if metadata.get(b"ARROW:extension:name") == b"pandas.period":
        return str(json.loads(metadata[b"ARROW:extension:metadata"])["freq"])
    return None


def _convert_periods(ordinals: Array, frequency: str) -> RawColumn:
    """Convert the `ordinals` of pandas periods of `frequency` to start dates, or to year numbers if it is annual.

    The result is the same as for the parsed text of the periods.
    """
    unit, _, anchor = re.sub(r"^\d+", "", frequency).partition("-")
    if unit in ("Y", "A"):
        return RawColumn(1970.0 + ordinals)
    if unit == "W":
        return RawColumn(7.0 * ordinals - 10 + WEEK_ANCHORS.index(anchor or "SUN"), kind="date")
    if unit == "B":
        return RawColumn((ordinals + 3.0) // 5 * 7 + (ordinals + 3) % 5 - 3, kind="date")
    if unit == "Q":
        unit, ordinals = "M", 3 * ordinals
    if unit not in PERIOD_UNITS:
        raise TsvrError(f"the pandas period frequency {frequency!r} is not supported. Convert the periods to dates.")
    start_times = np.nan_to_num(ordinals).astype(np.int64).astype(f"M8[{PERIOD_UNITS[unit]}]")
    return RawColumn(
        np.where(np.isnan(ordinals), np.nan, (start_times - np.datetime64(0, "D")) / np.timedelta64(1, "D")),
        kind="date",
    )


def _read_buffer(column: pa.Array, dtype: np.dtype | type, fill_value: float = np.nan) -> np.ndarray:
    """Return the data buffer of `column` as an array of `dtype`, with `fill_value` for each null."""
    if not len(column):
        return np.empty(0, dtype)
    validity_bitmap, data_buffer = column.buffers()
    row_slice = slice(column.offset, column.offset + len(column))
    values: np.ndarray = np.frombuffer(data_buffer, dtype, row_slice.stop)[row_slice]
    if not column.null_count:
        return values
    return np.where(
        np.unpackbits(np.frombuffer(validity_bitmap, np.uint8), bitorder="little")[row_slice], values, fill_value
    )
