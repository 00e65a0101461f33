"""Tests of progress notifications and of the remaining-time estimate."""

from functools import partial
from types import SimpleNamespace

import pytest
from support import fit_dataset, make_dataset, make_regression

from tsvr_cli.cli import progress
from tsvr_cli.evaluation.processes import run_in_processes
from tsvr_cli.progress import ProgressCounter, register_listener


@pytest.fixture
def fake_clock(monkeypatch):
    clock = SimpleNamespace(seconds=0.0)
    monkeypatch.setattr(progress, "monotonic", lambda: clock.seconds)
    return clock


@pytest.mark.parametrize(
    ("search", "algorithm_name", "kernel"),
    [("grid", "lstsvr", "rbf"), ("grid", "tbsvr", "linear"), ("auto", "tbsvr", "linear")],
)
def test_search_reports_every_candidate(search, algorithm_name, kernel):
    notifications = []
    with register_listener(lambda *notification: notifications.append(notification)):
        model = fit_dataset(make_dataset(*make_regression(40)), algorithm_name, kernel=kernel, search=search)
    increments, completed_counts, total_counts, is_total_exact_values = zip(*notifications, strict=True)
    assert sum(increments) == pytest.approx(completed_counts[-1])
    assert round(completed_counts[-1]) == total_counts[-1]
    assert total_counts[-1] >= model.record.tuning.candidate_count
    assert len(notifications) > (4 if search == "grid" else 3)
    assert set(is_total_exact_values) == {search == "grid"}


def test_progress_meter_extrapolates_remaining_time(fake_clock):
    meter = progress.ProgressMeter()
    with register_listener(meter.record_candidates):
        fake_clock.seconds = 100  # the time before the search starts must not affect the estimate
        counter = ProgressCounter(2000)
        assert meter.format_status_fields() == ["0 of 2,000 candidates"]
        fake_clock.seconds = 160
        counter.add_candidates(200)
        fake_clock.seconds = 220
        assert meter.format_status_fields() == ["200 of 2,000 candidates", "about 8 min remaining"]
        counter.add_candidates(1800)
    assert meter.format_status_fields() == ["solving"]


def report_candidates(candidate_count):
    ProgressCounter(100).add_candidates(candidate_count)


def test_study_meter_with_spawned_worker():
    meter = progress.StudyMeter()
    meter.record_tasks(3, 5, search_count=2)
    with progress.show_progress("Testing", meter, is_quiet=True):
        list(run_in_processes([partial(report_candidates, 50)], 1, "spawn"))
    assert meter.format_status_fields()[:2] == ["3/5 tasks done", "50 candidates"]
    assert meter.shared_counters[1] == 0.5


def test_study_meter_remaining_time_excludes_cached_tasks(fake_clock):
    meter = progress.StudyMeter()
    meter.record_tasks(3, 5, search_count=2)
    fake_clock.seconds = 10
    with register_listener(meter.record_candidates):
        report_candidates(50)
    assert meter.format_status_fields() == ["3/5 tasks done", "50 candidates", "about 30 s remaining"]
