"""The thread pools of the CPU backend, and the limit on their size.

BLAS runs on one thread, and tsvr's thread pools process blocks of rows. Block boundaries do not depend on the thread
count, so neither do sums over blocks: results are identical for every --jobs. Importing this module does not load
numpy.
"""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from concurrent.futures import ThreadPoolExecutor

_thread_limit: ContextVar[int | None] = ContextVar("thread_limit", default=None)
_blas_lock = threading.Lock()
_blas_limiters: list[Any] = []  # one entry for each caller inside `limit_threads`: the limiter of the first caller
_thread_pools: dict[int, ThreadPoolExecutor] = {}  # by thread count
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_thread_pools.clear)  # threads do not survive a fork


@cache
def get_cpu_count() -> int:
    return os.process_cpu_count() or 1


def get_thread_count() -> int:
    """Return the number of threads that the calling thread may use. It is 1 inside a thread pool."""
    return _thread_limit.get() or get_cpu_count()


@cache
def _get_blas_controller() -> Any:
    """Return the threadpoolctl controller of the BLAS libraries that numpy loads."""
    import numpy
    from threadpoolctl import ThreadpoolController

    # Once it has freed a large array, glibc reuses memory for smaller ones instead of mapping fresh pages for each.
    numpy.empty(2**24, dtype=numpy.uint8)
    return ThreadpoolController().select(user_api="blas")


@contextmanager
def _limit_blas_to_one_thread() -> Iterator[None]:
    """Limit BLAS to one thread inside the context.

    Overlapping callers read 1 as the original setting, so the last to exit restores the setting that the first read.
    """
    with _blas_lock:
        limiter = _get_blas_controller().limit(limits=1)
        _blas_limiters.append(_blas_limiters[0] if _blas_limiters else limiter)
    try:
        yield
    finally:
        with _blas_lock:
            first_limiter = _blas_limiters.pop()
            with limiter if _blas_limiters else first_limiter:  # exiting a limiter restores the setting that it read
                pass


@contextmanager
def limit_threads(max_threads: int | None = None) -> Iterator[None]:
    """Use at most `max_threads` threads in total. None, or a value below 1, keeps the caller's limit."""
    thread_count = min(max_threads, get_cpu_count()) if max_threads and max_threads > 0 else get_thread_count()
    with _thread_limit.set(thread_count), _limit_blas_to_one_thread():
        yield


def _get_thread_pool(thread_count: int) -> ThreadPoolExecutor:
    if pool := _thread_pools.get(thread_count):
        return pool
    from concurrent.futures import ThreadPoolExecutor

    pool = ThreadPoolExecutor(thread_count, initializer=_thread_limit.set, initargs=(1,))
    return _thread_pools.setdefault(thread_count, pool)


def shutdown_thread_pools() -> None:
    """Shut down all thread pools and join their threads. `map_in_threads` recreates a pool on demand."""
    while _thread_pools:
        _thread_pools.popitem()[1].shutdown()


def map_in_threads[Item, Result](function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """Return `function(item)` for each of `items`, in order."""
    if len(items) < 2 or get_thread_count() == 1:
        return [function(item) for item in items]
    return list(_get_thread_pool(get_thread_count()).map(function, items))


def split_evenly(length: int, slice_count: int) -> list[slice]:
    """Split `range(length)` into at most `slice_count` slices of nearly equal size, and at least one."""
    slice_count = min(length, slice_count)
    slices = [slice(length * i // slice_count, length * (i + 1) // slice_count) for i in range(slice_count)]
    return slices or [slice(0, length)]


def split_rows(row_count: int, max_row_count: int) -> list[slice]:
    """Split `range(row_count)` into the minimum number of nearly equal slices of at most `max_row_count` rows."""
    return split_evenly(row_count, -(-row_count // max_row_count))
