"""Data generators and helper functions that the tests share."""

import csv
import io
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

from tsvr_cli.algorithms.registry import get_algorithm
from tsvr_cli.backend.threads import limit_threads
from tsvr_cli.data.dataset import Column, Dataset, Schema
from tsvr_cli.kernels.families import get_kernel_family
from tsvr_cli.solvers.design import Design
from tsvr_cli.timeseries.fit import fit_regressor_or_forecaster
from tsvr_cli.training.config import FitConfig
from tsvr_cli.training.fit import fit_targets
from tsvr_cli.training.memory import DEFAULT_MEMORY_BYTES, MemoryBudget
from tsvr_cli.training.option_parser import apply_param_options

ROOT = Path(__file__).parents[1]
HOUSES, WAVE = ROOT / "examples/houses.csv", ROOT / "examples/wave.csv"
VISITS = ROOT / "examples/visits.csv"
COMMAND = [sys.executable, "-m", "tsvr_cli"]
# The two bounds have different values, so that a test detects swapped bounds.
FIXED_PARAMS = {
    "tsvr": "c1=2 c2=0.5 eps1=0.1 eps2=0.2 reg=0.5",
    "lstsvr": "c1=2 c2=0.5 eps1=0.1 eps2=0.2",
    "tbsvr": "c1=2 c2=0.5 c3=4 c4=1 eps1=0.1 eps2=0.2",
    "tpisvr": "c1=64 c2=32 nu1=7 nu2=7",
    "svr": "c=2 eps=0.1",
    "ltsvr": "c1=2 c2=0.5 eps1=0.1 eps2=0.2 reg=0.5",
    "hubertsvr": "c1=2 c2=0.5 eps1=0.1 eps2=0.2 reg=0.5 delta=0.15",
    "nutsvr": "c1=64 c2=32 c3=4 c4=1 nu1=0.13 nu2=0.27",
    "tsvqr": "c1=2 c2=0.5 eps1=0.1 eps2=0.2 tau=0.3",
    "nusvr": "c=2 nu=0.43",
}


def get_public_data_path(name):
    path = ROOT.parent / "shared/data" / name
    if not path.exists():
        pytest.skip("the public data sets are not in ../shared/data")
    return path


def make_regression(row_count=80, feature_count=3, seed=0, noise=0.4):
    rng = np.random.default_rng(seed)
    features = rng.normal(size=(row_count, feature_count)) * rng.uniform(0.5, 3, feature_count) + rng.normal(
        size=feature_count
    )
    signal = features @ rng.normal(size=feature_count) + np.sin(features[:, 0])
    return features, 5 + signal + noise * rng.standard_t(4, row_count)


def make_dataset(features, target, **row_fields):
    feature_count = features.shape[1]
    columns = tuple(Column(f"x{j}", file_index=j) for j in range(feature_count))
    return Dataset(Schema(columns, "y", feature_count, feature_count + 1), features, target, **row_fields)


def make_config(algo="lstsvr", params="", kernel="linear", memory=DEFAULT_MEMORY_BYTES, **options):
    config = FitConfig(get_algorithm(algo), get_kernel_family(kernel), memory=MemoryBudget(memory), **options)
    return apply_param_options([config], params.split())[0]


def fit_dataset(data, *arguments, **options):
    with limit_threads():
        return fit_targets([data], [make_config(*arguments, **options)], fit_regressor_or_forecaster)[0].model


def make_design(features, target, weights=None):
    return Design.from_matrix(np.column_stack([features, np.ones(len(features))]), target, weights)


def compute_rmse(predicted, actual):
    return np.sqrt(np.mean((predicted - actual) ** 2))


def predict_twin_functions(model, features):
    prediction = model.predict(features)
    return np.array([prediction.lower_bound, prediction.upper_bound])


def write_csv(path, features, target, names=None, **extra):
    names = names or [f"x{j}" for j in range(features.shape[1])]
    with path.open("w", newline="") as file:
        rows = zip(*extra.values(), *features.T.tolist(), target.tolist(), strict=True)
        csv.writer(file).writerows([[*extra, *names, "y"], *rows])
    return path


def parse_csv_columns(text):
    header, *rows = csv.reader(io.StringIO(text))
    return {name: np.array([float(row[j] or "nan") for row in rows]) for j, name in enumerate(header)}


def make_mixed_table(row_count=300, seed=0, start="2019-11-01", step_hours=67):
    """Return a DataFrame of `row_count` rows with every column type, missing values, and names that require quoting.

    The timestamps begin at `start` and are `step_hours` hours apart. `seed` seeds the random values.
    """
    import pandas as pd

    rng = np.random.default_rng(seed)
    times = pd.Timestamp(start) + pd.to_timedelta(step_hours * np.arange(row_count), "h")
    table = pd.DataFrame(
        {
            'size "net"': rng.normal(1e6, 2, row_count),
            "o'clock); --": rng.uniform(0, 5, row_count),
            "kind": rng.choice(["it's", 'a "b"', "Plain", "x'); DROP TABLE data; --", "two  spaces"], row_count),
            "lit": rng.choice(["yes", "no"], row_count),
            "when": times.strftime("%Y-%m-%d %H:%M:%S"),
        }
    )
    signal = (
        table.iloc[:, 0] - 1e6 + np.sin(2 * table.iloc[:, 1]) * (table["lit"] == "yes") + table["kind"].str.len() / 9
    )
    table = table.mask(rng.random(table.shape) < 0.04)
    return table.assign(y=np.maximum(8 + signal + times.day_of_week / 3 + 0.3 * rng.normal(size=row_count), 7))


def make_param_options(params):
    return [argument for setting in params.split() for argument in ("-p", setting)]


POPEN_PIPES = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}


def start_command(*arguments):
    return subprocess.Popen([*COMMAND, *map(str, arguments)], **POPEN_PIPES)


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def filter_running(processes):
    return [process for process in processes if process.is_running() and process.status() != psutil.STATUS_ZOMBIE]
