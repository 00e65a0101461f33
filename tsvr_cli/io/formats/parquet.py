"""Read Parquet files in record batches."""

from collections.abc import Iterator
from typing import BinaryIO

import pyarrow as pa
import pyarrow.parquet

from tsvr_cli.backend.threads import get_thread_count
from tsvr_cli.io.formats.arrow import make_table_from_arrow
from tsvr_cli.io.formats.source import wrap_parser_errors
from tsvr_cli.io.options import ReadOptions
from tsvr_cli.io.parsing.table import RawTable, check_memory_limit, compute_block_row_count

# Arrow's threads never exit, which prevents forking worker processes. Tables of this size use no worker processes.
MIN_THREADED_ELEMENTS = 2**22


def open_parquet(stream: BinaryIO, options: ReadOptions, is_streaming: bool) -> RawTable:
    """Open the Parquet file in `stream`. Unless `is_streaming`, the requested columns must fit in `options.memory`."""

    def read_batches(column_count: int) -> Iterator[pa.RecordBatch]:
        if not is_streaming:
            check_memory_limit(8 * parquet_file.metadata.num_rows * column_count, options.memory)
        with wrap_parser_errors("Parquet"):
            uses_threads = parquet_file.metadata.num_rows * column_count >= MIN_THREADED_ELEMENTS
            for batch in parquet_file.iter_batches(
                compute_block_row_count(len(parquet_file.schema_arrow)), use_threads=uses_threads
            ):
                batch.validate(full=True)
                yield batch

    def read_column(name: str) -> Iterator[pa.Array]:
        with wrap_parser_errors("Parquet"):
            for batch in parquet_file.iter_batches(compute_block_row_count(1), columns=[name]):
                yield batch.column(0)

    pa.set_cpu_count(get_thread_count())
    with wrap_parser_errors("Parquet"):
        parquet_file = pyarrow.parquet.ParquetFile(stream, pre_buffer=False)
        return make_table_from_arrow(
            parquet_file.schema_arrow, read_batches, "Parquet", read_column if is_streaming else None
        )
