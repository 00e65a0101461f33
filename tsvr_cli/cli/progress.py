"""The progress line on stderr, which shows the elapsed time, the completed work and the estimated remaining time."""

import mmap
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from time import monotonic
from typing import Any

from tsvr_cli.cli.console import write_stderr
from tsvr_cli.progress import ProgressMonitor


class ProgressMeter:
    """The progress of one fit, measured in candidates of its current hyperparameter search."""

    def __init__(self) -> None:
        self.completed_count, self.total_count, self.is_total_exact, self.start_time = 0.0, 0, False, monotonic()
        self.update_time = self.start_time

    def prepare_spawn(self) -> None:
        """Make `record_candidates` callable from spawned workers. Only `StudyMeter` has workers and overrides this."""

    def record_candidates(
        self, increment: float, completed_count: float, total_count: int, is_total_exact: bool
    ) -> None:
        """Record a `ProgressListener` notification: `completed_count` of `total_count` candidates are complete.

        `increment` is the number of newly completed candidates, and `is_total_exact` is false if `total_count` is an
        estimate. A `completed_count` of 0 marks the start of a search.
        """
        self.start_time = self.start_time if completed_count else monotonic()
        self.update_time = monotonic() if increment else self.update_time
        self.completed_count, self.total_count, self.is_total_exact = completed_count, total_count, is_total_exact

    def format_status_fields(self) -> list[str]:
        """Return the fields of the progress line that follow the elapsed time."""
        if round(self.completed_count) >= self.total_count:
            return ["solving"] if self.total_count else []
        count_field = (
            f"{int(self.completed_count):,} of {'' if self.is_total_exact else 'about '}{self.total_count:,} candidates"
        )
        return [
            count_field,
            *_format_remaining_time(self.completed_count / self.total_count, self.start_time, self.update_time),
        ]


class StudyMeter(ProgressMeter):
    """The progress of a study, measured in tasks and in the candidates of their searches."""

    def __init__(self) -> None:
        super().__init__()
        # Three doubles: the completed candidates, the completed grid searches (fractional), and the time of the last
        # grid search update. Forked workers write to them without a lock; a lost update only delays the display.
        self.shared_counters: Any = memoryview(mmap.mmap(-1, 24)).cast("d")
        self.cached_task_count = self.search_count = 0

    def prepare_spawn(self) -> None:
        """Move `shared_counters` to a RawArray, because a spawned worker does not inherit anonymous memory maps."""
        if isinstance(self.shared_counters, memoryview):
            from multiprocessing.sharedctypes import RawArray

            self.shared_counters = RawArray("d", self.shared_counters.tolist())

    def record_candidates(
        self, increment: float, completed_count: float, total_count: int, is_total_exact: bool
    ) -> None:
        self.shared_counters[0] += increment
        if is_total_exact and increment:
            self.shared_counters[1] += increment / total_count
            self.shared_counters[2] = monotonic()

    def record_tasks(self, completed_count: int, total_count: int, search_count: int | None = None) -> None:
        """Record that `completed_count` of `total_count` tasks are complete.

        `search_count` is the number of uncached searches, and is passed only at the start of a batch of tasks.
        """
        if search_count is not None:
            self.cached_task_count, self.search_count = completed_count, search_count
            self.start_time, self.shared_counters[1] = monotonic(), 0.0
        self.completed_count, self.total_count, self.update_time = completed_count, total_count, monotonic()

    def format_status_fields(self) -> list[str]:
        if self.total_count == self.cached_task_count:
            return []
        task_fraction = (self.completed_count - self.cached_task_count) / (self.total_count - self.cached_task_count)
        completed_fraction, update_time = max(
            (task_fraction, self.update_time), (self.shared_counters[1] / self.search_count, self.shared_counters[2])
        )
        candidate_fields = [f"{int(self.shared_counters[0]):,} candidates"] if self.shared_counters[0] >= 1 else []
        return [
            f"{self.completed_count}/{self.total_count} tasks done",
            *candidate_fields,
            *_format_remaining_time(completed_fraction, self.start_time, update_time),
        ]


class RowMeter(ProgressMeter):
    """The progress of a command that streams its output, measured in rows."""

    completed_count: int

    def __init__(self) -> None:
        super().__init__()
        self.completed_count = 0

    def add_rows(self, row_count: int) -> None:
        self.completed_count, self.update_time = self.completed_count + row_count, monotonic()

    def format_status_fields(self) -> list[str]:
        return [
            f"{self.completed_count:,} rows",
            *_format_remaining_time(self.completed_count / (self.total_count or 1), self.start_time, self.update_time),
        ]


def _format_remaining_time(completed_fraction: float, start_time: float, update_time: float) -> list[str]:
    """Return the remaining-time field, or an empty list unless 0 < `completed_fraction` < 1.

    The estimate extrapolates linearly from the `completed_fraction` reached between `start_time` and `update_time`.
    """
    if not 0 < completed_fraction < 1:
        return []
    remaining_seconds = start_time + (update_time - start_time) / completed_fraction - monotonic()
    return [f"about {_format_duration(max(remaining_seconds, 1))} remaining"]


def _format_duration(seconds: float) -> str:
    return (
        f"{seconds:.0f} s"
        if seconds < 100
        else f"{seconds / 60:.0f} min"
        if seconds < 6000
        else f"{seconds / 3600:.1f} h"
    )


@contextmanager
def show_progress(label: str, meter: ProgressMeter, is_quiet: bool) -> Iterator[None]:
    """Display `label` and the state of `meter` on stderr for the duration of the context, unless `is_quiet` is true.

    On a terminal, one line appears after 1 s and is redrawn every 0.25 s. Otherwise, a new line is written after 3 s,
    and then at intervals that double up to 60 s.
    """
    start_time, is_terminal = monotonic(), sys.stderr.isatty()
    interval_seconds, has_displayed = 1.0 if is_terminal else 3.0, False

    def display_progress(stop_event: threading.Event) -> None:
        nonlocal interval_seconds, has_displayed
        while not is_quiet and not stop_event.wait(interval_seconds):
            line = f"{label}: {', '.join([_format_duration(monotonic() - start_time), *meter.format_status_fields()])}"
            write_stderr(f"\r{line}\033[K" if is_terminal else f"{line}\n")
            interval_seconds, has_displayed = 0.25 if is_terminal else min(2 * interval_seconds, 60), True

    try:
        with ProgressMonitor(meter.record_candidates, display_progress, meter.prepare_spawn).activate():
            yield
    finally:
        if is_terminal and has_displayed:
            write_stderr("\r\033[K")
