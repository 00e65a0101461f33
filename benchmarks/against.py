"""Compare the run time of this checkout with that of another, on a sample of each benchmark section.

Usage: against.py DATA OTHER_CHECKOUT [SECTION...]

The other checkout may have different internals, so only `tsvr_cli.cli.main.main` and `tsvr_cli.estimators` are used.
"""

import compileall
import sys
from pathlib import Path
from statistics import geometric_mean
from typing import NamedTuple

from benchmark_data import iter_field_datasets, iter_large_datasets, list_paper_datasets, write_synthetic_csv
from measure import OUTPUT_DIRECTORY, PREDICTIONS_PATH, print_row, print_table_header, time_process

CURRENT_CHECKOUT = Path(__file__).parents[1]
MODEL_PATH = OUTPUT_DIRECTORY / "against.joblib"  # each checkout appends its name, because model formats may differ
IMPORT_PATH_SETUP = "import sys; sys.path.insert(0, sys.argv.pop(1)); "
COMMAND_SCRIPT = IMPORT_PATH_SETUP + "from tsvr_cli.cli.main import main; main()"
ESTIMATOR_SCRIPT = (
    IMPORT_PATH_SETUP
    + """
import numpy as np, timeit
from tsvr_cli import estimators
rng, (row_count, feature_count) = np.random.default_rng(0), map(int, sys.argv[2:4])
features = rng.standard_normal((row_count, feature_count))
target, model = features[:, :9].sum(axis=1) + rng.standard_normal(row_count), eval(sys.argv[1], vars(estimators))
print(min(timeit.repeat(lambda: model.fit(features, target), number=1, repeat=3 if features.size > 1e4 else 200)))
"""
)


class EstimatorWorkload(NamedTuple):
    """An in-memory fit on synthetic data. `constructor` is an expression in the namespace `tsvr_cli.estimators`."""

    constructor: str
    row_count: int
    feature_count: int


def make_workloads(data_directory):
    """Return the workloads of each section, with the public data sets in `data_directory`.

    A workload is an `EstimatorWorkload` or a tuple of command arguments.
    """
    paper_paths, million_row_path = list_paper_datasets(data_directory), write_synthetic_csv(1_000_000, 20)
    concrete, power_plant, abalone = (
        data_directory / f"large/{name}.csv" for name in ("concrete", "power_plant", "abalone")
    )
    return {
        "startup": [("--help",), ("fit", "--help")],
        "linear": [
            *(("compare", path) for path in paper_paths[:3]),
            EstimatorWorkload("TBSVR()", 392, 7),
            EstimatorWorkload("TPISVR()", 392, 7),
        ],
        "scale": [
            ("fit", million_row_path, "-a", "tbsvr", "-o", MODEL_PATH),
            ("predict", MODEL_PATH, million_row_path, "-o", PREDICTIONS_PATH),
            ("compare", write_synthetic_csv(100_000, 20)),
            EstimatorWorkload("TBSVR()", 1_000_000, 50),
            EstimatorWorkload("TPISVR(c=1e6, nu=2.5e5)", 1_000_000, 50),
            EstimatorWorkload("TBSVR(c=None, reg=None)", 500, 50_000),
        ],
        "survey": [
            *(("fit", write_synthetic_csv(300_000, 20, "categories"), "-a", name) for name in ("svr", "ltsvr")),
            *(("fit", write_synthetic_csv(500, 20), "-k", kernel) for kernel in ("laplace", "poly")),
        ],
        "kernels, splits": [
            *(
                ("fit", path, "-k", kernel)
                for path in (paper_paths[0], concrete, power_plant)
                for kernel in ("rbf", "learned")
            ),
            ("fit", abalone, "-k", "learned", "-a", "tpisvr"),
            ("compare", paper_paths[0], "-k", "rbf"),
        ],
        "intervals": [("fit", abalone, "--interval", 0.9), ("fit", concrete, "-k", "learned", "--interval", 0.9)],
        "field": [("fit", train_path, "-k", "learned") for _, train_path, _ in iter_field_datasets(data_directory)],
        "large": [
            *(
                ("fit", train_path, "-k", "learned")
                for name, train_path, _ in iter_large_datasets(data_directory, 30_000)
                if name.startswith(("kin", "pro"))
            ),
            ("fit", write_synthetic_csv(20_000, 20), "-k", "laplace"),
            EstimatorWorkload("TBSVR(kernel='rbf', gamma=1 / 8)", 1500, 8),
        ],
        "paper": [
            ("compare", *paper_paths),
            ("compare", paper_paths[1], "--protocol", "paper"),
            ("compare", paper_paths[1], "--solver", "quadprog"),
        ],
    }


def time_workload(checkout, workload):
    """Return the seconds that `workload` takes with the `tsvr_cli` package of `checkout`."""
    if isinstance(workload, EstimatorWorkload):
        return float(time_process(sys.executable, "-c", ESTIMATOR_SCRIPT, checkout, *workload, max_runs=1).stdout)
    arguments = [f"{argument}.{checkout.name}" if argument == MODEL_PATH else argument for argument in workload]
    return time_process(sys.executable, "-c", COMMAND_SCRIPT, checkout, *arguments, max_runs=1).seconds


def measure_time_ratio(workload, other_checkout):
    """Return the minimum time of `workload` in this checkout, divided by its minimum time in `other_checkout`.

    The runs are interleaved, so that a drift in the speed of the machine affects both checkouts equally.
    """
    current_times, other_times = [], []
    while len(current_times) < 2 or (len(current_times) < 3 and sum(current_times) < 2):
        current_times.append(time_workload(CURRENT_CHECKOUT, workload))
        other_times.append(time_workload(other_checkout, workload))
    return min(current_times) / min(other_times)


def main():
    data_directory, other_checkout = map(Path, sys.argv[1:3])
    OUTPUT_DIRECTORY.mkdir(exist_ok=True)
    title = f"Time ratio (this checkout / {other_checkout.name})"
    print_table_header(title, "Section", "Geometric mean", "Maximum", "Ratio by workload")
    for checkout in (CURRENT_CHECKOUT, other_checkout):
        compileall.compile_dir(checkout / "tsvr_cli", quiet=1)
    workloads_by_section = make_workloads(data_directory)
    for section in sys.argv[3:] or workloads_by_section:
        ratios = [measure_time_ratio(workload, other_checkout) for workload in workloads_by_section[section]]
        print_row(section, geometric_mean(ratios), max(ratios), " ".join(f"{ratio:.2f}" for ratio in ratios))


if __name__ == "__main__":
    main()
