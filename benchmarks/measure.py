"""Timing of processes and function calls, and Markdown output of the results."""

import json
import operator
import os
import statistics
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

OUTPUT_DIRECTORY = Path(__file__).parent / "out"
MODEL_PATH = OUTPUT_DIRECTORY / "model.joblib"
PREDICTIONS_PATH = OUTPUT_DIRECTORY / "predictions.csv"
TIME_BUDGET_SECONDS = 5  # a measurement is not repeated once its runs have taken this long in total
# A child process inherits the peak memory of its parent, so a minimal interpreter spawns the measured process.
LAUNCHER_SCRIPT = """
import os, sys, time
start_time = time.perf_counter()
_, status, usage = os.wait4(os.posix_spawnp(sys.argv[1], sys.argv[1:], os.environ), 0)
print("", time.perf_counter() - start_time, usage.ru_maxrss / 1024, usage.ru_utime + usage.ru_stime, file=sys.stderr)
sys.exit(bool(status))
"""
COMPARISON_OPERATORS = {"at least": operator.ge, "at most": operator.le}


@dataclass(frozen=True)
class ProcessResult:
    """The wall-clock time, peak resident memory, CPU time and output of one process."""

    seconds: float
    peak_megabytes: float
    cpu_seconds: float
    stdout: str


class FitMeasurement(NamedTuple):
    """The cost of `tsvr fit` and `tsvr score`, and the test RMSE. `peak_megabytes` is that of the fit."""

    fit_seconds: float
    predict_seconds: float
    rmse: float
    peak_megabytes: float


class TargetResult(NamedTuple):
    """A measured value, and whether it meets its performance target."""

    description: str
    value: float
    requirement: str
    is_met: bool


target_results: list[TargetResult] = []


def time_process(*command, max_runs=3):
    """Run `command` up to `max_runs` times within `TIME_BUDGET_SECONDS`, and return the run with the median time."""
    results = []
    while len(results) < max_runs and sum(result.seconds for result in results) < TIME_BUDGET_SECONDS:
        process = subprocess.run(
            [sys.executable, "-S", "-c", LAUNCHER_SCRIPT, *map(str, command)], capture_output=True, text=True
        )
        if process.returncode:
            raise RuntimeError(f"{command} failed: {process.stderr}")
        seconds, peak_megabytes, cpu_seconds = map(float, process.stderr.split()[-3:])
        results.append(ProcessResult(seconds, peak_megabytes, cpu_seconds, process.stdout))
    return sorted(results, key=lambda result: result.seconds)[len(results) // 2]


def time_tsvr(*arguments, max_runs=3):
    return time_process(Path(sys.executable).with_name("tsvr"), *arguments, max_runs=max_runs)


def time_external(function_name, *arguments, max_runs=3):
    """Time a process that calls the function `function_name` of external_estimators.py with `arguments`.

    The process runs at most `max_runs` times.
    """
    script_path = Path(__file__).with_name("external_estimators.py")
    return time_process(sys.executable, script_path, function_name, *arguments, max_runs=max_runs)


def time_call(function, max_runs=3):
    """Call `function` up to `max_runs` times within `TIME_BUDGET_SECONDS`; return the median time and last result."""
    durations = []
    while len(durations) < max_runs and sum(durations) < TIME_BUDGET_SECONDS:
        start_time = time.perf_counter()
        result = function()
        durations.append(time.perf_counter() - start_time)
    time.sleep(0.3)  # lets idle worker threads stop busy-waiting before the next measurement
    return statistics.median(durations), result


def run_tsvr_json(*arguments):
    """Run tsvr once with `arguments` and `-f json`, and return the parsed output."""
    return json.loads(time_tsvr(*arguments, "-f", "json", max_runs=1).stdout)


def measure_fit(train_path, test_path, *options):
    """Time `tsvr fit` with `options` on `train_path`, and `tsvr score` on `test_path`. The model is in `MODEL_PATH`."""
    fit = time_tsvr("fit", train_path, "-o", MODEL_PATH, *options, max_runs=1)
    score = time_tsvr("score", MODEL_PATH, test_path, "-f", "json", max_runs=1)
    return FitMeasurement(fit.seconds, score.seconds, json.loads(score.stdout)["rmse"], fit.peak_megabytes)


def compute_rmse(predicted, actual):
    return float(np.sqrt(np.mean((np.asarray(predicted) - np.asarray(actual)) ** 2)))


def _format_cell(value):
    return (f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.3g}") if isinstance(value, float) else str(value)


def print_row(*cells):
    print("|", " | ".join(map(_format_cell, cells)), "|", flush=True)


def print_table_header(title, *headings):
    print(f"\n### {title}\n")
    print_row(*headings)
    print_row(*["---"] * len(headings))


def check_target(description, value, comparison, threshold):
    """Record in `target_results` whether `value` is "at least" or "at most" `threshold`, as `comparison` specifies.

    `description` labels the result.
    """
    is_met = bool(COMPARISON_OPERATORS[comparison](value, threshold))
    target_results.append(TargetResult(description, float(value), f"{comparison} {threshold}", is_met))


def print_target_results():
    if target_results:
        print_table_header("Targets", "Measurement", "Value", "Target", "Result")
    for result in target_results:
        print_row(result.description, result.value, result.requirement, "met" if result.is_met else "MISSED")


def describe_environment():
    """Return the core count and the versions of Python and the main libraries."""
    from importlib.metadata import version

    versions = ", ".join(f"{name} {version(name)}" for name in ("numpy", "pyarrow", "typer", "scikit-learn", "pandas"))
    return f"{os.cpu_count()} cores, Python {sys.version.split()[0]}, {versions}"
