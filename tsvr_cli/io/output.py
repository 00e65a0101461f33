"""Validate output paths before any computation starts, and write output files atomically.

The suffix of a path determines the output format. A file is never written with the suffix of a different format.
"""

import os
import re
import stat
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from tsvr_cli.errors import TsvrError, UsageError

TEXT_FORMATS = {".csv": "csv", ".tsv": "tsv", ".tab": "tsv", ".jsonl": "jsonl", ".ndjson": "jsonl"}
BINARY_FORMATS = {".parquet": "parquet", ".pq": "parquet", ".xlsx": "xlsx"}
COMPRESSIONS = {".gz": "gzip", ".gzip": "gzip", ".bz2": "bz2", ".xz": "lzma", ".zst": "zstd", ".zstd": "zstd"}
MODEL_SUFFIXES = {".joblib", ".pickle", ".pkl"}
EXPORT_SUFFIXES = {".onnx", ".sql"}
UNSUPPORTED_SUFFIXES = {
    *(".xls", ".xlsb", ".xlsm", ".ods", ".fods", ".numbers"),
    *(".arrow", ".arrows", ".avro", ".feather", ".ipc", ".orc", ".db", ".dbf", ".duckdb", ".sqlite", ".sqlite3"),
    *(".arff", ".libsvm", ".svm", ".svmlight", ".psv", ".mat", ".npy", ".npz", ".h5", ".hdf", ".hdf5", ".nc"),
    *(".dta", ".rda", ".rdata", ".rds", ".sas7bdat", ".sav", ".xpt"),
    *(".json", ".geojson", ".msgpack", ".toml", ".xml", ".yaml", ".yml"),
    *(".docx", ".htm", ".html", ".markdown", ".md", ".odt", ".rtf", ".tex"),
    *(".eps", ".gif", ".jpeg", ".jpg", ".pdf", ".png", ".svg", ".tif", ".tiff", ".webp"),
    *(".7z", ".br", ".lz", ".lz4", ".lzma", ".rar", ".snappy", ".tar", ".tbz2", ".tgz", ".txz", ".z", ".zip"),
    *(".keras", ".pb", ".pmml", ".pt", ".pth", ".safetensors", ".skops", ".tflite"),
}
FORMAT_SUFFIXES = {
    *TEXT_FORMATS,
    *BINARY_FORMATS,
    *COMPRESSIONS,
    *MODEL_SUFFIXES,
    *EXPORT_SUFFIXES,
    *UNSUPPORTED_SUFFIXES,
}
MAX_SYMLINK_DEPTH = 40  # the operating system's limit


@dataclass(frozen=True)
class RowDestination:
    """The path, format and compression of a tabular output."""

    path: Path | None  # None means stdout
    format: str
    compression: str | None = None  # the name of a module in the `compression` package


def resolve_destination(option: str, path: Path | None, requested_format: str | None = None) -> RowDestination:
    """Determine the format and compression of `path`, the value of `option`, from its suffixes.

    If the suffix is not a known format, use `requested_format` (--format), which defaults to CSV. Raise UsageError if
    the suffix is that of an unsupported format, or conflicts with `requested_format`.
    """
    file_name = Path(path.name.lower() if path else "")
    compression = COMPRESSIONS.get(file_name.suffix)
    suffix = Path(file_name.stem).suffix if compression else file_name.suffix
    if suffix not in FORMAT_SUFFIXES:
        return RowDestination(path, requested_format or "csv", compression)
    suffix_format = (TEXT_FORMATS if compression else TEXT_FORMATS | BINARY_FORMATS).get(suffix)
    if suffix_format is None:
        raise UsageError(
            f"{option} {path}: rows cannot be written as {suffix}{file_name.suffix if compression else ''}; "
            "use .parquet, .xlsx, or .csv, .tsv or .jsonl with an optional .gz, .bz2, .xz or .zst"
        )
    if requested_format not in (None, suffix_format):
        raise UsageError(
            f"--format {requested_format} conflicts with the suffix {suffix} of {option} {path}; "
            "omit --format or change the suffix"
        )
    return RowDestination(path, suffix_format, compression)


def check_output_paths(output_paths: Mapping[str, Path | None], input_paths: Sequence[str | Path]) -> None:
    """Raise TsvrError if an output is not writable, or is the same file as an input or another output.

    `output_paths` maps each option name to its path. In `input_paths`, "-" means stdin.
    """
    usage_by_file_id = {_get_file_id(Path(source)): "an input file" for source in input_paths if source != "-"}
    if "-" in input_paths:
        with suppress(OSError):
            file_status = os.fstat(0)
            usage_by_file_id[file_status.st_dev, file_status.st_ino] = "an input file"
    for option, path in output_paths.items():
        if path is None or _is_device(path):
            continue
        if str(path) == "-":
            raise UsageError(f"{option} requires a file path, not '-'")
        if (file_id := _get_file_id(path)) in usage_by_file_id:
            raise TsvrError(
                f"{option} {path} is also {usage_by_file_id[file_id]} and would be overwritten; use a different path"
            )
        usage_by_file_id[file_id] = f"the output file of {option}"
        output_directory = Path(os.path.realpath(path)).parent
        if path.is_dir():
            raise TsvrError(f"{option} {path} is a directory; specify a file path")
        if not output_directory.is_dir():
            raise TsvrError(f"{option} {path}: the directory {output_directory} does not exist; create it first")
        if not os.access(output_directory, os.W_OK) or (path.exists() and not os.access(path, os.W_OK)):
            raise TsvrError(f"{option} {path} cannot be written: permission denied; use a different path")


def check_model_suffix(path: Path | None) -> None:
    """Raise UsageError if the suffix of `path` belongs to a file format other than the model file's."""
    if path and (suffix := path.suffix.lower()) in FORMAT_SUFFIXES - MODEL_SUFFIXES:
        hint = f", then run: tsvr export MODEL.joblib -o {path}" if suffix in EXPORT_SUFFIXES else ""
        raise UsageError(f"--output {path}: a model cannot be saved as {suffix}; use the suffix .joblib{hint}")


def get_temporary_parent(path: Path) -> Path | None:
    """Return the directory for the temporary files of the output `path`, or None (the system default) for a device."""
    return None if _is_device(path) else Path(os.path.realpath(path)).parent


def _get_file_id(path: Path) -> object:
    """Return the device and inode numbers of `path`, or its resolved path if the file does not exist."""
    if not path.exists():
        return os.path.realpath(path)
    file_status = path.stat()
    return file_status.st_dev, file_status.st_ino


def _is_device(path: Path) -> bool:
    """Return whether `path` refers to an open file descriptor or a special file, such as a device or a pipe."""
    return _find_file_descriptor(path) is not None or (path.exists() and not path.is_file() and not path.is_dir())


def _find_file_descriptor(path: Path) -> int | None:
    """Return the file descriptor to which a `path` such as /dev/stdout refers, or None for any other path.

    Callers must write through the descriptor, because reopening `path` would truncate the file.
    """
    for _ in range(MAX_SYMLINK_DEPTH):
        path = Path(os.path.realpath(path.parent), path.name)
        if match := re.fullmatch(rf"/(?:dev|proc/{os.getpid()})/fd/(\d+)", str(path)):
            return int(match[1])
        if not path.is_symlink():
            break
        path = path.parent / path.readlink()
    return None


@contextmanager
def ignore_broken_pipe() -> Iterator[None]:
    """Suppress BrokenPipeError, so that a closed pipe ends one output and the other outputs are still written."""
    with suppress(BrokenPipeError):
        yield


@contextmanager
def write_atomically(path: Path) -> Iterator[BinaryIO]:
    """Yield a temporary file in the directory of `path`, and rename it to `path` if the block succeeds.

    After a failure, an existing file is unchanged. A device, pipe or open file descriptor is written directly.
    """
    resolved_path = Path(os.path.realpath(path))
    temporary_path = resolved_path.with_name(f".tsvr-{os.urandom(6).hex()}.part")
    try:
        if _is_device(path):
            descriptor = _find_file_descriptor(path)
            with path.open("wb") if descriptor is None else os.fdopen(os.dup(descriptor), "wb") as device:
                yield device
            return
        with temporary_path.open("xb") as file:
            if resolved_path.exists():
                temporary_path.chmod(stat.S_IMODE(resolved_path.stat().st_mode))
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(resolved_path)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise TsvrError(f"cannot write {path}: {error.strerror or error}; any existing file is unchanged") from error
    finally:
        with suppress(OSError):
            temporary_path.unlink()
