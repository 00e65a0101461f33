"""Task execution in the current process, in local worker processes or on a Dask cluster."""

import threading
from _thread import interrupt_main
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from typing import Any, Protocol
from uuid import uuid4

from tsvr_cli import __version__
from tsvr_cli.backend.threads import get_thread_count, limit_threads
from tsvr_cli.errors import TsvrError

# By start method: the minimum estimated total run time for which worker processes outweigh their startup cost.
MIN_WORK_SECONDS = {"fork": 0.12, "spawn": 2.0}
# From this data size, the threads of a single task use all cores, and copying the data to a worker is too expensive.
MAX_WORKER_ELEMENTS = 2**22

type TaskResult = tuple[int, list[object]]  # the index of a task, and the return value of its `run` method


class Runnable(Protocol):
    """A picklable unit of work, with the cost estimates that `run_tasks` uses for scheduling."""

    @property
    def estimated_seconds(self) -> float:
        """The approximate run time."""

    @property
    def element_count(self) -> int:
        """The number of data elements that are serialized with the task."""

    @property
    def max_concurrency(self) -> int:
        """The maximum number of tasks of this size that can run concurrently within the memory budget."""

    @property
    def uses_gpu(self) -> bool:
        """Whether the task runs on the GPU of its process."""

    def run(self) -> list[object]:
        """Run the task and return its results."""


@dataclass(frozen=True, eq=False)
class _RemoteCall:
    """A callable that runs `task` on one thread of a worker.

    The callable contains the data, because Dask would scatter an argument and lose it if the worker terminated.
    """

    index: int
    task: Runnable

    def __call__(self) -> TaskResult:
        with limit_threads(1):
            return self.index, self.task.run()


def run_tasks(tasks: Sequence[Runnable], scheduler_address: str | None) -> Iterator[TaskResult]:
    """Run `tasks`, on Dask if `scheduler_address` is given, and yield the index and results of each on completion.

    Workers receive the longest tasks first, which minimizes idle time at the end.
    """
    sorted_indices = sorted(range(len(tasks)), key=lambda index: -tasks[index].estimated_seconds)
    if scheduler_address and tasks:
        yield from _run_on_cluster(scheduler_address, [_RemoteCall(index, tasks[index]) for index in sorted_indices])
        return
    parallel_indices = [index for index in sorted_indices if tasks[index].element_count < MAX_WORKER_ELEMENTS]
    work_seconds = sum(tasks[index].estimated_seconds for index in parallel_indices)
    # A CUDA context does not survive a fork, and local workers would compete for the memory of one GPU.
    if work_seconds < min(MIN_WORK_SECONDS.values()) or any(task.uses_gpu for task in tasks):
        parallel_indices = []
    sampled_indices = parallel_indices[:: len(parallel_indices) // 50 + 1]
    worker_count = min(
        get_thread_count(), len(parallel_indices), *(tasks[index].max_concurrency for index in sampled_indices)
    )
    if worker_count < 2:
        parallel_indices = []
    elif len(parallel_indices) < 4 * worker_count:
        # An incomplete last batch would leave cores idle, so its tasks run in this process, each on all threads.
        parallel_indices = parallel_indices[: len(parallel_indices) - len(parallel_indices) % worker_count]
    if parallel_indices:
        from tsvr_cli.evaluation.processes import run_in_processes, select_start_method

        if work_seconds >= MIN_WORK_SECONDS[start_method := select_start_method()]:
            calls = [_RemoteCall(index, tasks[index]) for index in parallel_indices]
            yield from run_in_processes(calls, worker_count, start_method)
        else:
            parallel_indices = []
    for index in sorted(set(sorted_indices) - set(parallel_indices)):
        yield index, tasks[index].run()


def _run_on_cluster(address: str, calls: Sequence[Callable[[], Any]]) -> Iterator[Any]:
    """Run `calls` on the Dask cluster at `address`, and yield their results in order of completion.

    joblib's Dask backend is unsuitable because it runs the calls locally if the cluster has a single thread.
    """
    with _connect_to_cluster(address) as client:
        from distributed import as_completed

        pending_calls, futures = iter(calls), as_completed()

        def submit_calls() -> None:
            # Each call contains its data, so at most three per cluster thread are outstanding.
            free_slot_count = 3 * max(sum(client.nthreads().values()), 1) - futures.count()
            batch = islice(pending_calls, max(free_slot_count, 0))
            futures.update([client.submit(call, key=f"tsvr-{uuid4().hex}") for call in batch])

        submit_calls()
        for future in futures:
            yield future.result()
            submit_calls()


@contextmanager
def _connect_to_cluster(address: str) -> Iterator[Any]:
    """Yield a Dask client for `address`. Raise TsvrError unless it has workers, all with this version of tsvr."""
    try:
        from distributed import Client
    except ImportError:
        raise TsvrError("--scheduler requires Dask; install the dask extra: pip install '.[dask]'") from None
    try:
        client = Client(address, timeout=10)
    except (OSError, ValueError) as error:
        raise TsvrError(f"cannot connect to a Dask scheduler at {address} ({error}); check --scheduler") from error
    with client:
        try:
            client.wait_for_workers(1, timeout=30)
            worker_versions = set(client.run(_get_version).values())
        except (TimeoutError, ImportError) as error:
            raise TsvrError(
                f"the Dask cluster at {address} has no worker with tsvr installed ({error}); start such a worker"
            ) from error
        if worker_versions != {__version__}:
            raise TsvrError(
                f"the Dask workers run tsvr {', '.join(sorted(worker_versions))}, but the client runs {__version__}; "
                f"install tsvr {__version__} on every worker"
            )
        with _monitor_connection(client):
            yield client


@contextmanager
def _monitor_connection(client: Any) -> Iterator[None]:
    """Raise TsvrError if `client` loses the connection to its scheduler.

    The client would block indefinitely, so a background thread polls its status and interrupts the main thread.
    """
    from concurrent.futures import CancelledError

    stop_event, disconnect_event = threading.Event(), threading.Event()

    def poll_status() -> None:
        while not stop_event.wait(0.5):
            if client.status != "running":
                disconnect_event.set()
                interrupt_main()
                return

    threading.Thread(target=poll_status, daemon=True).start()
    try:
        yield
    except (KeyboardInterrupt, Exception) as error:
        # Dask may detect the disconnection first, and then cancels its futures or raises OSError.
        if disconnect_event.is_set() or client.status != "running" or isinstance(error, CancelledError | OSError):
            raise TsvrError(
                "lost the Dask scheduler connection; rerun the command, with --cache to save completed folds"
            ) from error
        raise
    finally:
        stop_event.set()


def _get_version() -> str:
    return __version__
