"""Save and load model files.

A model file is a pickle that contains only built-in types, so `joblib.load` can open it and tsvr can load it without
executing code. It holds a JSON document, the arrays in NPY format, and a SHA-256 checksum of both.
"""

import hashlib
import io
import json
import pickle
import pickletools
from pathlib import Path
from typing import Any

import numpy as np

from tsvr_cli.errors import TsvrError
from tsvr_cli.io.model_file.migrations import migrate_document
from tsvr_cli.io.model_file.schema import FORMAT_VERSION, MODEL_SET_CODEC
from tsvr_cli.io.output import write_atomically
from tsvr_cli.model.model import ModelSet

FILE_SIGNATURE = "tsvr-model"
# The pickle opcodes for dicts, lists, strings, bytes and small integers. None of them imports or calls an object.
ALLOWED_OPCODES = (
    "PROTO FRAME STOP MARK MEMOIZE BINGET LONG_BINGET BINPUT LONG_BINPUT EMPTY_DICT SETITEM SETITEMS EMPTY_LIST "
    "APPEND APPENDS SHORT_BINUNICODE BINUNICODE SHORT_BINBYTES BINBYTES BINBYTES8 BININT BININT1 BININT2"
)


def save_models(models: ModelSet, path: Path) -> None:
    """Write `models` to `path` atomically, in the current format version."""
    arrays: list[np.ndarray] = []
    json_text = json.dumps(MODEL_SET_CODEC.encode(models, arrays), separators=(",", ":"))
    # Intern equal arrays, such as the landmarks that several targets share: pickle writes each object only once.
    interned_arrays: dict[bytes, bytes] = {}
    serialized_arrays = [interned_arrays.setdefault(data, data) for data in map(_to_npy_bytes, arrays)]
    content = {
        "format": FILE_SIGNATURE,
        "version": FORMAT_VERSION,
        "sha256": _compute_checksum(json_text, serialized_arrays),
        "model": json_text,
        "arrays": serialized_arrays,
    }
    with write_atomically(path) as file:
        pickle.dump(content, file, protocol=4)


def load_models(path: Path) -> ModelSet:
    """Load the models in `path`, migrating older format versions. Raise TsvrError if the file is invalid."""
    content = _read_container(path)
    version = content.get("version")
    if isinstance(version, int) and FORMAT_VERSION < version < 10**6:
        raise TsvrError(
            f"{path} has model format version {version}, but the latest supported version is {FORMAT_VERSION}; upgrade "
            "tsvr"
        )
    try:
        if version not in range(1, FORMAT_VERSION + 1) or content["sha256"] != _compute_checksum(
            content["model"], content["arrays"]
        ):
            raise ValueError("invalid format version or SHA-256 checksum")
        arrays = [np.lib.format.read_array(io.BytesIO(data), allow_pickle=False) for data in content["arrays"]]
        document = json.loads(content["model"])
        migrate_document(document, arrays, content["version"], FORMAT_VERSION)
        model_set: ModelSet = MODEL_SET_CODEC.decode(document, arrays)
        if not model_set.models:
            raise ValueError("the file contains no models")
        # Predict one row, so that inconsistent components fail at load time instead of during a prediction run.
        with np.errstate(all="ignore"):
            for model in model_set.models:
                float(model.predict(np.full((1, len(model.schema.columns)), np.nan)).prediction.item())
    except Exception as error:
        raise _make_corruption_error(path) from error
    return model_set


class _RestrictedUnpickler(pickle.Unpickler):
    """An unpickler that rejects every reference to a class or function."""

    def find_class(self, module: str, name: str) -> Any:
        raise pickle.UnpicklingError(f"forbidden reference to {module}.{name}")


def _unpickle_builtins(data: bytes) -> Any:
    """Unpickle `data`, and raise UnpicklingError unless it uses only ALLOWED_OPCODES.

    Overriding `find_class` is sufficient to prevent code execution. The opcode scan also prevents a few bytes of input
    from causing an allocation of gigabytes.
    """
    allowed_opcodes = set(ALLOWED_OPCODES.split())
    for opcode, argument, _ in pickletools.genops(data):
        has_size_argument = opcode.name in ("FRAME", "LONG_BINPUT")
        if opcode.name not in allowed_opcodes or (has_size_argument and (argument or 0) > len(data)):
            raise pickle.UnpicklingError(f"forbidden or oversized pickle opcode {opcode.name}")
    return _RestrictedUnpickler(io.BytesIO(data)).load()


def _read_container(path: Path) -> dict[Any, Any]:
    """Return the top-level dictionary of the model file `path`. Raise TsvrError if it is not a readable model file."""
    try:
        with path.open("rb") as file:
            header = file.read(64)
            if not header.startswith(pickle.PROTO):
                hint = (
                    "the file is empty"
                    if not header
                    else "specify the model before the data, as in: tsvr predict MODEL DATA"
                )
                raise TsvrError(f"{path} is not a tsvr model; {hint}")
            if FILE_SIGNATURE.encode() not in header:
                raise TsvrError(f"{path} is not a tsvr model, so it was not loaded; create one with tsvr fit -o")
            data = header + file.read()
    except OSError as error:
        raise TsvrError(f"cannot read the model file {path}: {error.strerror or error}") from error
    try:
        content = _unpickle_builtins(data)
    except Exception as error:
        raise _make_corruption_error(path) from error
    if not isinstance(content, dict):
        raise _make_corruption_error(path)
    return content


def _make_corruption_error(path: Path) -> TsvrError:
    return TsvrError(f"the model file {path} is truncated, corrupted or modified; copy it again or rerun tsvr fit")


def _to_npy_bytes(array: np.ndarray) -> bytes:
    buffer = io.BytesIO()
    np.lib.format.write_array(buffer, array, allow_pickle=False)
    return buffer.getvalue()


def _compute_checksum(json_text: str, serialized_arrays: list[bytes]) -> str:
    """Return the hexadecimal SHA-256 digest of `json_text` followed by `serialized_arrays`."""
    digest = hashlib.sha256(json_text.encode())
    for data in serialized_arrays:
        digest.update(data)
    return digest.hexdigest()
