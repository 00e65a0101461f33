"""Detect the format of a file from its content, never from its name, and dispatch to the reader for that format."""

import re
from itertools import chain

from tsvr_cli.data.dataset import Schema
from tsvr_cli.errors import TsvrError
from tsvr_cli.io.formats import matrices
from tsvr_cli.io.formats.delimited import open_delimited
from tsvr_cli.io.formats.source import ByteSource, wrap_parser_errors
from tsvr_cli.io.parsing.table import RawTable, check_memory_limit

PICKLE_PATTERN = re.compile(rb"\x80[\x02-\x05]")
CONTROL_BYTES = bytes({*range(32)} - {*b"\t\n\r\f\x1a\x1b"})
ARFF_PATTERN = re.compile(rb"(?i)(?:\s++|%[^\r\n]*+)*+@(?:relation|attribute)\s")
JSON_OBJECT_PATTERN = re.compile(rb'\s*\{\s*(?:"(?:[^"\\\n]|\\.)*+"\s*:|\}\s*\n)')
JSON_ARRAY_PATTERN = re.compile(rb"\s*\[\s*[\[{]")
MARKUP_PATTERN = re.compile(rb"(?i)\s*(?:<(?:!doctype|html|table|\?xml)|%PDF-)")


def open_table(source: ByteSource, schema: Schema | None = None) -> RawTable:
    """Open `source` in its detected format. `schema` is the model's schema for prediction, and None for training."""
    head, options = source.peek_head(), source.options
    if PICKLE_PATTERN.match(head):
        raise TsvrError("expected a data file, but found a model or another pickle. Check the order of the arguments.")
    if head.startswith(b"PK\x03\x04"):
        return _open_zip(source, schema)
    if head.startswith(b"\xd0\xcf\x11\xe0"):
        return _open_workbook(source, schema)
    if head.startswith(b"PAR1\x15"):
        from tsvr_cli.io.formats.parquet import open_parquet

        return open_parquet(source.get_seekable_stream(), options, source.is_streaming)
    if head.startswith(b"\x93NUMPY"):
        return matrices.open_npy(source.get_seekable_stream(), options)
    if re.match(rb"MATLAB \d\.\d MAT-file", head) or matrices.is_mat4(head):
        return matrices.open_mat(source.get_seekable_stream(), options, schema)
    return _open_text(source, schema)


def _open_workbook(source: ByteSource, schema: Schema | None) -> RawTable:
    from tsvr_cli.io.formats.workbook import open_workbook

    return open_workbook(source.get_seekable_stream(), source.options, schema)


def _open_zip(source: ByteSource, schema: Schema | None) -> RawTable:
    """Open the zip archive `source`, which is a workbook, an .npz file, or a container for a single data file.

    `schema` is the model's schema for prediction, and None for training.
    """
    import zipfile

    stream = source.get_seekable_stream()
    with wrap_parser_errors("a workbook or zip archive"):
        archive = zipfile.ZipFile(stream)
        check_memory_limit(sum(member.file_size for member in archive.infolist()), source.options.memory)
        names = [name for name in archive.namelist() if not name.endswith("/") and "__MACOSX" not in name]
        single_member = archive.open(names[0]) if len(names) == 1 and not names[0].endswith(".zip") else None
    stream.seek(0)
    if "[Content_Types].xml" in names or "content.xml" in names:
        return _open_workbook(source, schema)
    if all(name.endswith(".npy") for name in names):
        return matrices.open_npz(stream, source.options, schema)
    if not single_member:
        content = "another zip archive" if len(names) == 1 else f"{len(names):,} files"
        raise TsvrError(f"the zip archive contains {content}. Extract it and specify one data file.")
    source.set_stream(single_member, is_compressed=True)
    return open_table(source, schema)


def _open_text(source: ByteSource, schema: Schema | None) -> RawTable:
    """Open `source` as ARFF, JSON Lines, LIBSVM or delimited text.

    `schema` is the model's schema for prediction, and None for training.
    """
    chunks = source.read_text_chunks()
    head = next(chunks, b"")
    prefix = head[:4096]
    if len(prefix) - len(prefix.translate(None, CONTROL_BYTES)) > max(len(prefix) // 20, 2):
        raise TsvrError("the file has an unsupported binary format. Save the data as CSV, Excel or Parquet.")
    if MARKUP_PATTERN.match(prefix):
        raise TsvrError("HTML, XML and PDF files are not supported. Save the data as CSV, Excel or Parquet.")
    if JSON_ARRAY_PATTERN.match(prefix):
        raise TsvrError("the file is a JSON array. Convert it to JSON Lines (one object per row) with jq -c '.[]'.")
    if ARFF_PATTERN.match(head):
        from tsvr_cli.io.formats.arff import open_arff

        return open_arff(head, chunks, source.options, is_training=schema is None)
    chunks = chain([head], chunks)
    if JSON_OBJECT_PATTERN.match(prefix) or (source.is_pipe and prefix.strip() == b"{"):
        from tsvr_cli.io.formats.json_lines import open_json_lines

        return open_json_lines(chunks, source.options, schema, source.is_pipe)
    if b":" in prefix and source.options.delimiter is None:
        from tsvr_cli.io.formats.libsvm import is_libsvm, open_libsvm

        if is_libsvm(head, is_expected=bool(schema and schema.libsvm_index_base is not None)):
            return open_libsvm(chunks, source.options, schema)
    table = open_delimited(chunks, source.options, schema, source.is_pipe)
    if source.encoding and not source.encoding.lower().startswith(("utf-8", "ascii")):
        table.format_name += f", {source.encoding}"
    return table
