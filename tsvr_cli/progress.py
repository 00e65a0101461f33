"""Progress reporting for hyperparameter searches.

A search counts its candidates with a `ProgressCounter`, which notifies the listener of the current context. In the
parent process, a `ProgressMonitor` registers that listener and runs a display thread that can be stopped for a fork.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

# Called as listener(increment, completed_count, total_count, is_total_exact), with the counts in candidates.
type ProgressListener = Callable[[float, float, int, bool], None]
_listener: ContextVar[ProgressListener | None] = ContextVar("listener", default=None)


@contextmanager
def register_listener(listener: ProgressListener | None) -> Iterator[None]:
    """Register `listener` for the searches started by the current thread or by a process forked from it."""
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


class ProgressCounter:
    """A thread-safe counter of the candidates that one search has evaluated.

    A `total_count` of 0 means that the total is unknown, and is estimated with `set_remaining_count`.
    """

    def __init__(self, total_count: int = 0) -> None:
        self._listener, self._lock = _listener.get(), threading.Lock()
        self._completed_count, self._total_count, self._is_total_exact = 0.0, total_count, bool(total_count)
        self.add_candidates(0)

    def set_remaining_count(self, remaining_count: int) -> None:
        """Estimate the total as the completed candidates plus `remaining_count`, and notify the listener."""
        self._total_count = round(self._completed_count) + remaining_count
        self.add_candidates(0)

    def add_candidates(self, candidate_count: float) -> None:
        """Add `candidate_count` completed candidates. One of a candidate's k folds counts as 1 / k."""
        with self._lock:
            self._completed_count += candidate_count
            if self._listener:
                self._listener(candidate_count, self._completed_count, self._total_count, self._is_total_exact)


class ProgressMonitor:
    """A progress listener and the background thread that displays its state.

    `display_progress` runs on the thread until the event passed to it is set, and is called again after each
    `suspend`. `prepare_spawn` is called before `listener` is pickled for spawned workers.
    """

    def __init__(
        self,
        listener: ProgressListener,
        display_progress: Callable[[threading.Event], None],
        prepare_spawn: Callable[[], None],
    ) -> None:
        self.listener, self._display_progress, self.prepare_spawn = listener, display_progress, prepare_spawn

    @contextmanager
    def activate(self) -> Iterator[None]:
        """Start the display thread, and report the searches of the current thread and its workers to `listener`."""
        self._start_thread()
        try:
            with active_monitor.set(self), register_listener(self.listener):
                yield
        finally:
            self._stop_thread()

    @contextmanager
    def suspend(self) -> Iterator[None]:
        """Stop the display thread for the duration of the context, so that the process can fork."""
        self._stop_thread()
        try:
            yield
        finally:
            self._start_thread()

    def _start_thread(self) -> None:
        self._stop_event = threading.Event()
        self._thread = threading.Thread(target=self._display_progress, args=(self._stop_event,), daemon=True)
        self._thread.start()

    def _stop_thread(self) -> None:
        self._stop_event.set()
        self._thread.join()


active_monitor: ContextVar[ProgressMonitor | None] = ContextVar("active_monitor", default=None)
