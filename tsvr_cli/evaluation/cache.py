"""A disk cache of task results, stored by joblib, from which an interrupted study resumes."""

from functools import cache
from pathlib import Path

import joblib
import numpy as np

import tsvr_cli
from tsvr_cli.errors import TsvrError

# joblib writes a .gitignore into its directory, which must not affect the directory that the user specified.
CACHE_SUBDIRECTORY = "tsvr-cache"


def _return_value(key: str, value: object) -> object:
    """Return `value`. Memoized on `key` alone, this function makes `joblib.Memory` a key-value store."""
    return value


@cache
def _hash_source_code() -> str:
    """Return a hash of tsvr's source files and the tsvr and numpy versions. Any edit thus invalidates the cache."""
    source_paths = sorted(Path(tsvr_cli.__file__).parent.rglob("*.py"))
    return str(joblib.hash([tsvr_cli.__version__, np.__version__, *(path.read_bytes() for path in source_paths)]))


class Cache:
    """A persistent key-value store in a subdirectory of `directory`."""

    def __init__(self, directory: Path) -> None:
        try:
            memory = joblib.Memory(directory / CACHE_SUBDIRECTORY, verbose=0)
            self._memoized_function = memory.cache(_return_value, ignore=["value"])
        except OSError as error:
            raise TsvrError(f"cannot use {directory} as the --cache directory: {error.strerror or error}") from error

    def make_key(self, *components: object) -> str:
        """Return a cache key that hashes `components` and the source code."""
        return str(joblib.hash((_hash_source_code(), *components)))

    def get(self, key: str) -> object | None:
        """Return the value stored under `key`, or None on a cache miss."""
        return self._memoized_function(key, None) if self._memoized_function.check_call_in_cache(key, None) else None

    def put(self, key: str, value: object) -> None:
        self._memoized_function.call(key, value)
