"""Tests of worker processes, the result cache and Dask execution."""

import json
import os
import signal
import subprocess
import sys

import psutil
import pytest
from support import HOUSES, filter_running, make_regression, start_command, wait_until, write_csv

from tsvr_cli.evaluation import cache

LONG_STUDY_ARGUMENTS = "compare", HOUSES, "-f", "json", "--repeats", 12
# Runs tsvr, and prints the thread count before each fork and whether the workers reported any candidates.
FORK_PROBE_SCRIPT = """
import os, sys
from tsvr_cli.cli import main, progress

def report_candidates(self, completed_count, total_count, search_count=None):
    if completed_count == total_count:
        print("candidates", self.shared_counters[0] > 0, file=sys.stderr)

progress.StudyMeter.record_tasks = report_candidates
os.register_at_fork(before=lambda: print("threads", len(os.listdir("/proc/self/task")), file=sys.stderr))
main.main()
"""


def collect_scores(process):
    """Wait for `process` to succeed, and return the RMSE and the per-fold hyperparameters of each model."""
    stdout, stderr = process.communicate(timeout=120)
    assert process.returncode == 0, stderr
    return [(result["rmse"], [fold["params"] for fold in result["folds"]]) for result in json.loads(stdout)["results"]]


def list_cache_entries(directory):
    return list(directory.rglob("output.pkl"))


def start_local_cluster(worker_count):
    """Return a Dask cluster of `worker_count` single-threaded workers that listens only on the loopback interface."""
    from distributed import LocalCluster

    return LocalCluster(
        n_workers=worker_count,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},
    )


@pytest.fixture(scope="module")
def serial_scores():
    return collect_scores(start_command(*LONG_STUDY_ARGUMENTS, "-j", 1))


def test_parallel_scores_match_serial_scores(serial_scores):
    assert collect_scores(start_command(*LONG_STUDY_ARGUMENTS, "-j", 2)) == serial_scores


@pytest.mark.skipif(sys.platform != "linux" or os.process_cpu_count() < 2, reason="workers fork on multi-core Linux")
def test_compare_forks_from_single_thread():
    command = [sys.executable, "-W", "error", "-c", FORK_PROBE_SCRIPT, "compare", HOUSES, "-j", "2"]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stderr.splitlines()
    assert [line for line in lines if line.startswith("threads")] == ["threads 1"] * 2
    assert "candidates True" in lines


def test_killed_study_resumes_from_cache(tmp_path, serial_scores):
    process = start_command(*LONG_STUDY_ARGUMENTS, "--cache", tmp_path)
    wait_until(lambda: len(list_cache_entries(tmp_path)) > 20)
    workers = psutil.Process(process.pid).children()
    process.kill()
    process.communicate(timeout=60)
    wait_until(lambda: not filter_running(workers))
    modification_times = {path: path.stat().st_mtime_ns for path in list_cache_entries(tmp_path)}
    assert len(modification_times) < 300
    assert collect_scores(start_command(*LONG_STUDY_ARGUMENTS, "--cache", tmp_path)) == serial_scores
    assert {path: path.stat().st_mtime_ns for path in modification_times} == modification_times


def test_cache_key_depends_on_options_data_and_source_code(tsvr, tmp_path, monkeypatch):
    features, target = make_regression()

    def count_entries_after_cv(*options):
        tsvr("cv", write_csv(tmp_path / "d.csv", features, target), "--cache", "cache", *options)
        return len(list_cache_entries(tmp_path))

    assert count_entries_after_cv() == 5
    assert count_entries_after_cv("-j", 1) == 5
    assert count_entries_after_cv("-p", "eps=0.2") == 10
    assert count_entries_after_cv("--seed", 1) == 15
    target[0] += 1e-9
    assert count_entries_after_cv() == 20
    monkeypatch.setattr(cache, "_hash_source_code", lambda: "another version")
    assert count_entries_after_cv() == 25


def test_cache_writes_only_to_subdirectory(tsvr, tmp_path):
    (tmp_path / ".gitignore").write_text("original\n")
    tsvr("cv", HOUSES, "--cache", ".")
    assert sorted(path.name for path in tmp_path.iterdir()) == [".gitignore", "tsvr-cache"]
    assert (tmp_path / ".gitignore").read_text() == "original\n"


def test_dask_with_worker_failure_and_scheduler_shutdown(tmp_path, serial_scores):
    with start_local_cluster(2) as cluster, cluster.get_client() as client:
        scheduler_options = "--scheduler", cluster.scheduler_address
        assert collect_scores(start_command(*LONG_STUDY_ARGUMENTS, *scheduler_options)) == serial_scores

        worker_pid = next(iter(client.run(os.getpid).values()))
        process = start_command(*LONG_STUDY_ARGUMENTS, *scheduler_options, "--cache", tmp_path)
        wait_until(lambda: len(list_cache_entries(tmp_path)) > 20)
        os.kill(worker_pid, signal.SIGKILL)
        assert process.poll() is None
        assert collect_scores(process) == serial_scores

        # With 200 repeats, the study is still running when the cluster shuts down.
        process = start_command(*LONG_STUDY_ARGUMENTS[:-1], 200, *scheduler_options, "--cache", tmp_path)
        wait_until(lambda: len(list_cache_entries(tmp_path)) > 320)
    _, stderr = process.communicate(timeout=60)
    assert "lost the Dask scheduler" in stderr
    assert process.returncode == 1


def test_single_threaded_dask_cluster_executes_tasks():
    with start_local_cluster(1) as cluster, cluster.get_client() as client:
        collect_scores(start_command("cv", HOUSES, "-f", "json", "--scheduler", cluster.scheduler_address))
        assert list(client.run(lambda dask_worker: dask_worker.state.executed_count).values()) == [5]
