"""Open a batch writer for the format and compression of a `RowDestination`.

Each output row consists of the passthrough columns, which are copied from the input (--keep), and the numeric values.
"""

import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from importlib import import_module
from typing import BinaryIO, Protocol

from tsvr_cli.arrays import Array
from tsvr_cli.io.output import RowDestination, write_atomically
from tsvr_cli.io.parsing.raw_column import RawColumn
from tsvr_cli.io.parsing.table import make_names_unique
from tsvr_cli.io.text_writers import CsvWriter, JsonLinesWriter


class RowWriter(Protocol):
    """The interface for writing output rows in batches."""

    def write_batch(self, passthrough_columns: Sequence[RawColumn], values: Sequence[Array] | Array) -> None:
        """Append a batch of rows: `passthrough_columns`, followed by `values` of shape (column_count, row_count)."""


@contextmanager
def open_row_writer(
    destination: RowDestination,
    passthrough_names: Sequence[str],
    value_names: Sequence[str],
    has_typed_input: bool = False,
) -> Iterator[RowWriter]:
    """Yield a writer to `destination`, for rows with the columns `passthrough_names` followed by `value_names`.

    `has_typed_input` is True if the input format of the passthrough columns distinguishes numbers from text.
    """
    passthrough_names = rename_collisions(passthrough_names, value_names)
    with ExitStack() as stack:
        stream = stack.enter_context(write_atomically(destination.path)) if destination.path else sys.stdout.buffer
        if destination.compression:
            stream = stack.enter_context(_open_compressor(destination.compression, stream))
        match destination.format:
            case "csv" | "tsv":
                yield CsvWriter(stream, passthrough_names, value_names, "," if destination.format == "csv" else "\t")
            case "jsonl":
                yield JsonLinesWriter(stream, passthrough_names, value_names, has_typed_input)
            case _:
                from tsvr_cli.io.binary_writers import open_binary_writer

                yield stack.enter_context(
                    open_binary_writer(destination, stream, passthrough_names, value_names, has_typed_input)
                )


def rename_collisions(names: Sequence[str], reserved_names: Sequence[str]) -> list[str]:
    """Append a numeric suffix, as in "area (2)", to each of `names` that is in `reserved_names`."""
    reserved_set = set(reserved_names)
    collisions = [name for name in names if name in reserved_set]
    if not collisions:
        return list(names)
    replacements = iter(make_names_unique([*reserved_set.union(names), *collisions])[-len(collisions) :])
    return [next(replacements) if name in reserved_set else name for name in names]


def _open_compressor(compression: str, stream: BinaryIO) -> BinaryIO:
    module = import_module(f"compression.{compression}")
    if compression == "gzip":  # omit the temporary file's name and the modification time from the header
        return module.GzipFile("", "wb", compresslevel=6, fileobj=stream, mtime=0)
    return module.open(stream, "wb")
