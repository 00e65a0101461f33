"""Local worker processes. Workers are forked to avoid interpreter startup if the parent is single-threaded."""

import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor, as_completed
from contextlib import ExitStack, contextmanager, nullcontext

from tsvr_cli.backend.threads import shutdown_thread_pools
from tsvr_cli.errors import TsvrError
from tsvr_cli.progress import ProgressListener, active_monitor, register_listener

THREAD_EXIT_TIMEOUT_SECONDS = 0.05  # a thread remains briefly in /proc/self/task after it has been joined
_worker_context = ExitStack()  # open for the lifetime of a worker


def select_start_method() -> str:
    """Return "fork" if this process is single-threaded once tsvr stops its threads, and "spawn" otherwise."""
    if sys.platform != "linux" or not os.path.isdir("/proc/self/task"):
        return "spawn"
    with _suspend_threads() as is_single_threaded:
        return "fork" if is_single_threaded else "spawn"


def run_in_processes[Result](
    calls: Sequence[Callable[[], Result]], worker_count: int, start_method: str
) -> Iterator[Result]:
    """Run `calls` in `worker_count` processes, and yield the results in order of completion.

    `start_method` is the multiprocessing start method. The workers are killed on an exception or an interrupt.
    """
    monitor, context = active_monitor.get(), multiprocessing.get_context(start_method)
    if monitor and start_method == "spawn":
        monitor.prepare_spawn()
    executor = ProcessPoolExecutor(worker_count, context, _initialize_worker, (monitor.listener if monitor else None,))
    try:
        with _suspend_threads() if start_method == "fork" else nullcontext():
            futures = as_completed([executor.submit(call) for call in calls])  # the first submit forks all workers
        for future in futures:
            yield future.result()
    except BrokenExecutor as error:
        raise TsvrError(
            "a worker process was killed, possibly because the system ran out of memory; decrease --jobs or --memory"
        ) from error
    except BaseException:
        executor.kill_workers()
        raise
    finally:
        executor.shutdown()


@contextmanager
def _suspend_threads() -> Iterator[bool]:
    """Stop tsvr's thread pools and its progress thread, and yield whether the process is then single-threaded."""
    shutdown_thread_pools()
    monitor = active_monitor.get()
    with monitor.suspend() if monitor else nullcontext():
        deadline = time.monotonic() + THREAD_EXIT_TIMEOUT_SECONDS
        while (thread_count := len(os.listdir("/proc/self/task"))) > 1 and time.monotonic() < deadline:
            time.sleep(0.0005)
        yield thread_count == 1


def _initialize_worker(listener: ProgressListener | None) -> None:
    """Send progress to `listener`, ignore SIGINT (the parent handles it), and exit when the parent exits."""
    _worker_context.enter_context(register_listener(listener))
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    for signal_number in signal.valid_signals():
        if callable(signal.getsignal(signal_number)):
            signal.signal(signal_number, signal.SIG_DFL)

    def wait_for_parent_exit() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
        os._exit(1)

    threading.Thread(target=wait_for_parent_exit, daemon=True).start()
