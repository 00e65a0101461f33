"""Open a path or stdin as a stream of decompressed bytes, and transcode text to UTF-8 chunks of complete lines."""

import codecs
import io
import os
import re
import select
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

from tsvr_cli.errors import TsvrError, UsageError
from tsvr_cli.io.options import ReadOptions
from tsvr_cli.io.parsing.table import check_memory_limit
from tsvr_cli.text import escape_control_characters, format_byte_size

CHUNK_BYTES = 2**21
MAX_LINE_BYTES = 2**26
PIPE_TIMEOUT_SECONDS = 0.02
COMPRESSION_SIGNATURES = {
    "gzip": rb"\x1f\x8b",
    "bz2": rb"BZh[1-9]1AY",
    "lzma": rb"\xfd7zXZ",
    "zstd": rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18",  # pzstd writes a skippable frame first
}
# Tables contain too little text to distinguish more encodings, such as the different Latin code pages.
ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252", "cp1251", "cp932", "gb18030"]


def get_dataset_name(path: str) -> str:
    """Return the file name in `path` without its compression and format extensions, or "stdin" for "-"."""
    return "stdin" if path == "-" else Path(re.sub(r"(?i)\.(gz|bz2|xz|zst|zip)$", "", path)).stem or "data"


@contextmanager
def add_error_context(path: str) -> Iterator[None]:
    """Re-raise a TsvrError or OSError as a TsvrError whose message starts with `path`. A UsageError is unchanged."""
    display_name = "stdin" if path == "-" else escape_control_characters(path)
    try:
        yield
    except UsageError:
        raise
    except TsvrError as error:
        raise TsvrError(f"{display_name}: {error}") from None
    except OSError as error:
        raise TsvrError(
            f"{display_name}: {escape_control_characters(error.strerror or str(error))}. Check the path."
        ) from None


@contextmanager
def wrap_parser_errors(format_name: str) -> Iterator[None]:
    """Convert any exception from the parser of `format_name` into a TsvrError.

    Parsers of binary formats raise arbitrary exceptions for corrupt files, including Rust panics.
    """
    try:
        yield
    except TsvrError, KeyboardInterrupt, SystemExit, GeneratorExit:
        raise
    except BaseException as error:
        reason = escape_control_characters(str(error)[:120] or type(error).__name__)
        raise TsvrError(
            f"cannot be read as {format_name} ({reason}). Export the data again, or save it as CSV."
        ) from None


class ByteSource:
    """An open data file, or stdin if `path` is "-", with transparent decompression.

    If `is_streaming`, a pipe is read incrementally. Otherwise it is first read completely into `piped_bytes`.
    `exit_stack` closes the opened files.
    """

    def __init__(self, path: str, options: ReadOptions, exit_stack: ExitStack, is_streaming: bool = False) -> None:
        self.options, self.is_streaming = options, is_streaming
        self.encoding = options.encoding
        self.is_compressed = self.is_pipe = False
        self.piped_bytes: bytes | None = None
        self.stream = self._open_stream(path, exit_stack)
        self.is_pipe = not self.stream.seekable()
        if self.is_pipe and not is_streaming:
            self.piped_bytes = self.read_all_bytes()
            self.set_stream(io.BytesIO(self.piped_bytes))
        for module_name, signature in COMPRESSION_SIGNATURES.items():
            if re.match(signature, self.peek_head()):
                decompressed_stream = import_module(f"compression.{module_name}").open(self.stream)
                self.set_stream(exit_stack.enter_context(decompressed_stream), is_compressed=True)

    def _open_stream(self, path: str, exit_stack: ExitStack) -> Any:
        if path != "-":
            if os.path.isdir(path):
                raise TsvrError("the path is a directory. Specify a data file.")
            return exit_stack.enter_context(Path(path).open("rb"))
        if sys.stdin is None or sys.stdin.isatty():
            raise UsageError("No input data. Specify a file, or pipe data to stdin.")
        self.stream = sys.stdin.buffer
        if self.is_streaming and hasattr(self.stream, "peek"):
            return self.stream
        self.piped_bytes = self.read_all_bytes()
        return io.BufferedReader(io.BytesIO(self.piped_bytes))

    def set_stream(self, stream: Any, is_compressed: bool = False) -> None:
        """Read from `stream` from this point on. `is_compressed` means that `stream` decompresses the original file."""
        self.stream, self.is_compressed, self.is_pipe = io.BufferedReader(stream), is_compressed, False

    def peek_head(self) -> bytes:
        """Return up to 512 bytes without advancing the stream."""
        with wrap_parser_errors("a compressed file" if self.is_compressed else "a file"):
            return self.stream.peek(512)[:512]

    def read_all_bytes(self) -> bytes:
        """Return all remaining bytes. Raise TsvrError if they exceed the memory limit."""
        buffer = io.BytesIO()
        for chunk in self._read_chunks():
            buffer.write(chunk)
            check_memory_limit(buffer.tell(), self.options.memory)
        return buffer.getvalue()

    def get_seekable_stream(self) -> Any:
        """Return a seekable stream. A pipe or a compressed file is first read into memory."""
        if self.is_pipe or self.is_compressed:
            self.set_stream(io.BytesIO(self.read_all_bytes()))
        return self.stream

    def read_text_chunks(self) -> Iterator[bytes]:
        """Yield the content as UTF-8 chunks, each of which ends with a line terminator."""
        partial_line, byte_count = b"", 0
        for chunk in self._read_utf8_chunks():
            byte_count += len(chunk)
            if self.is_compressed and not self.is_streaming:
                check_memory_limit(byte_count, self.options.memory)
            line_end = chunk.rfind(b"\n") + 1 or chunk.rfind(b"\r", 0, -1) + 1
            if line_end:
                yield b"".join((partial_line, memoryview(chunk)[:line_end]))
            partial_line = chunk[line_end:] if line_end else partial_line + chunk
            if len(partial_line) > MAX_LINE_BYTES:
                raise TsvrError(f"a line exceeds the length limit of {format_byte_size(MAX_LINE_BYTES)}.")
        if partial_line:
            yield partial_line + b"\n"

    def _read_chunks(self) -> Iterator[bytes]:
        with wrap_parser_errors("a compressed file" if self.is_compressed else "a file"):
            while chunk := self._read_available_bytes() if self.is_pipe else self.stream.read(CHUNK_BYTES):
                yield chunk

    def _read_available_bytes(self) -> bytes:
        """Read from the pipe until a chunk is full or no data arrives within the timeout."""
        buffer = bytearray(self.stream.read1(CHUNK_BYTES))
        timeout = PIPE_TIMEOUT_SECONDS
        while (
            buffer
            and len(buffer) < CHUNK_BYTES
            and os.name == "posix"
            and select.select([self.stream], [], [], timeout)[0]
        ):
            if not (data := self.stream.read1(CHUNK_BYTES)):
                break
            buffer += data
            if len(data) < 4096:  # continuous small writes must not delay the rows that are already buffered
                timeout /= 2
        return bytes(buffer)

    def _read_utf8_chunks(self) -> Iterator[bytes]:
        """Yield chunks transcoded to UTF-8. Unless specified, the encoding is detected in the first non-ASCII chunk."""
        decoder = None
        try:
            for chunk in self._read_chunks():
                if not decoder and (self.encoding or not chunk.isascii() or b"\0" in chunk[:64]):
                    self.encoding = self.encoding or _detect_encoding(chunk)
                    decoder = codecs.getincrementaldecoder(self.encoding)()
                yield decoder.decode(chunk).replace("\ufeff", "").encode() if decoder else chunk
            if decoder:
                decoder.decode(b"", final=True)
        except UnicodeError:
            raise TsvrError(
                f"the file cannot be decoded as {self.encoding}. If it is a text file, set --encoding."
            ) from None


def _detect_encoding(chunk: bytes) -> str:
    import chardet

    # Digits would dominate the character statistics of a table, so only the non-ASCII tokens are used. In UTF-16 and
    # UTF-32, which contain NUL bytes, digits are the best evidence, so the entire chunk is used.
    tokens = (token for token in dict.fromkeys(re.findall(rb"[@-~\x80-\xff]+", chunk)) if not token.isascii())
    return (
        chardet.detect(chunk if b"\0" in chunk[:64] else b" ".join(tokens), include_encodings=ENCODINGS)["encoding"]
        or "utf-8"
    )
