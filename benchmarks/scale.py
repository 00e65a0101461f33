"""Time and memory on a million rows and on high-dimensional data, and startup time."""

import sys
from functools import partial
from pathlib import Path

import numpy as np
from benchmark_data import make_synthetic_arrays, write_synthetic_csv
from measure import (
    MODEL_PATH,
    OUTPUT_DIRECTORY,
    PREDICTIONS_PATH,
    check_target,
    compute_rmse,
    print_row,
    print_table_header,
    time_call,
    time_external,
    time_process,
    time_tsvr,
)
from sklearn.linear_model import Ridge, RidgeCV
from sklearn.svm import LinearSVR

from tsvr_cli.algorithms.registry import get_algorithm
from tsvr_cli.backend.threads import limit_threads
from tsvr_cli.data.dataset import Column, Dataset, Schema
from tsvr_cli.estimators import LSTSVR, TBSVR, TPISVR, TSVR
from tsvr_cli.training.config import FitConfig
from tsvr_cli.training.fit import fit_targets

RIDGE_MODEL_PATH = OUTPUT_DIRECTORY / "ridge.joblib"
FIXED_TBSVR_OPTIONS = "-a", "tbsvr", "-p", "c=1", "-p", "reg=1"
PYARROW_READER_SCRIPT = "import sys, pyarrow.csv; pyarrow.csv.read_csv(sys.argv[1])"
TSVR_READER_SCRIPT = (
    "import sys; from tsvr_cli.io.columns.training_data import read_training_file; read_training_file(sys.argv[1])"
)


class SVRAdapter:
    """A scikit-learn interface for `svr`, which has no class in `tsvr_cli.estimators`."""

    def fit(self, features, target):
        feature_count = features.shape[1]
        schema = Schema(tuple(Column(f"x{j}") for j in range(feature_count)), "y", feature_count, feature_count + 1)
        config = FitConfig(get_algorithm("svr"), user_values={"c": (1.0,), "eps": (0.1,)})
        with limit_threads():
            self.model = fit_targets([Dataset(schema, features, target)], [config])[0].model
        return self

    def predict(self, features):
        return self.model.predict(features).prediction


def run_benchmarks(data_directory):
    measure_million_row_fits()
    measure_high_dimensional_fits()
    measure_million_row_csv()
    measure_scaling()
    measure_startup(data_directory / "paper/auto_mpg.csv")


def time_fits(title, models, features, target, test_row_count):
    """Print the fit time and the test RMSE of each of `models` under `title`, and return the seconds by model name.

    The last `test_row_count` rows of `features` and `target` are the test set, and the others are the training set.
    """
    print_table_header(title, "Model", "Fit time (s)", "Test RMSE")
    train_slice, test_slice, seconds = slice(-test_row_count), slice(-test_row_count, None), {}
    for name, model in models.items():
        seconds[name], _ = time_call(partial(model.fit, features[train_slice], target[train_slice]), max_runs=5)
        print_row(name, seconds[name], f"{compute_rmse(model.predict(features[test_slice]), target[test_slice]):.4f}")
    return seconds


def measure_million_row_fits():
    hinge_models = {"tsvr": TSVR(), "tbsvr": TBSVR(), "tpisvr": TPISVR(c=1e6, nu=2.5e5), "svr": SVRAdapter()}
    external_models = {"Ridge": Ridge(), "LinearSVR": LinearSVR(loss="squared_epsilon_insensitive", dual=False)}
    models = {"lstsvr": LSTSVR(), **hinge_models, **external_models}
    features, target = make_synthetic_arrays(1_020_000, 50)
    # LinearSVR is iterative, so its time depends on the condition number. Independent features are its best case.
    for correlation in ("independent", "correlated"):
        label = f"1,000,000 x 50, {correlation} features"
        seconds = time_fits(f"{label}, in memory", models, features, target, 20_000)
        time_ratio = max(seconds[name] for name in hinge_models) / seconds["Ridge"]
        check_target(f"{label}: time ratio (slowest hinge-loss algorithm / `Ridge`)", time_ratio, "at most", 3)
        features = features.cumsum(axis=1) / np.sqrt(np.arange(1, 51))


def measure_high_dimensional_fits():
    rng = np.random.default_rng(0)
    factors = rng.standard_normal((700, 30))
    features = factors @ rng.standard_normal((30, 50_000)) + 20 * rng.standard_normal((700, 50_000))
    target = factors[:, :5].sum(axis=1) + 0.5 * rng.standard_normal(700)
    models = {"lstsvr": LSTSVR(c=None), "tbsvr": TBSVR(c=None, reg=None), "RidgeCV": RidgeCV(np.logspace(0, 8, 17))}
    seconds = time_fits("500 x 50,000, tuned, in memory", models, features, target, 200)
    for name, max_ratio in (("lstsvr", 1), ("tbsvr", 5)):
        time_ratio = seconds[name] / seconds["RidgeCV"]
        check_target(f"500 x 50,000, tuned: time ratio (`{name}` / `RidgeCV`)", time_ratio, "at most", max_ratio)


def measure_million_row_csv():
    path = write_synthetic_csv(1_000_000, 20)
    results = {
        "pandas + `Ridge`": time_external("fit_ridge", path, RIDGE_MODEL_PATH),
        "`fit`, fixed `tbsvr`": time_tsvr("fit", path, *FIXED_TBSVR_OPTIONS),
        "`fit`, tuned `tbsvr`": time_tsvr("fit", path, "-a", "tbsvr", "-o", MODEL_PATH),
        "pandas + scikit-learn + `to_csv`": time_external("predict_ridge", RIDGE_MODEL_PATH, path, PREDICTIONS_PATH),
        "`predict`": time_tsvr("predict", MODEL_PATH, path, "-o", PREDICTIONS_PATH),
        "Read with pyarrow": time_process(sys.executable, "-c", PYARROW_READER_SCRIPT, path, max_runs=5),
        "Read with tsvr": time_process(sys.executable, "-c", TSVR_READER_SCRIPT, path, max_runs=5),
    }
    title = f"1,000,000 x 20 CSV file of {path.stat().st_size / 1e6:.0f} MB"
    print_table_header(title, "Workload", "Process time (s)", "Peak memory (MB)")
    for name, result in results.items():
        print_row(name, result.seconds, result.peak_megabytes)
    ridge_fit, fixed_fit, tuned_fit, ridge_predict, predict, pyarrow_read, tsvr_read = results.values()
    startup_megabytes = time_tsvr("fit", write_synthetic_csv(400, 20), *FIXED_TBSVR_OPTIONS).peak_megabytes
    memory_ratio = (fixed_fit.peak_megabytes - startup_megabytes) / (21 * 8e6 / 2**20)
    for description, value, comparison, threshold in (
        ("time ratio (fixed `fit` / `Ridge` script)", fixed_fit.seconds / ridge_fit.seconds, "at most", 1),
        ("memory ratio (peak of fixed `fit` above startup / data as float64)", memory_ratio, "at most", 3),
        ("time ratio (tuned `fit` / `Ridge` script)", tuned_fit.seconds / ridge_fit.seconds, "at most", 3),
        ("speedup of `predict` over the `Ridge` script", ridge_predict.seconds / predict.seconds, "at least", 2),
        ("peak memory of `predict` (MB)", predict.peak_megabytes, "at most", 400),
        ("read time ratio (tsvr / pyarrow)", tsvr_read.seconds / pyarrow_read.seconds, "at most", 1.3),
    ):
        check_target(f"1,000,000-row CSV: {description}", value, comparison, threshold)


def measure_scaling():
    row_counts, times_by_command = (1000, 10_000, 100_000, 1_000_000), {}
    for row_count in row_counts:
        path = write_synthetic_csv(row_count, 20)
        results = {
            "fit": time_tsvr("fit", path, "-a", "tbsvr", "-o", MODEL_PATH),
            "predict": time_tsvr("predict", MODEL_PATH, path, "-o", PREDICTIONS_PATH),
            "cv": time_tsvr("cv", path, "-a", "tbsvr"),
            "compare": time_tsvr("compare", path),
            "pandas + Ridge": time_external("fit_ridge", path),
        }
        for command, result in results.items():
            times_by_command.setdefault(command, []).append(result.seconds)
    title = "Time (s) by row count, on 20 features: tuned `tbsvr`, or five algorithms for `compare`"
    print_table_header(title, "Command", *(f"{row_count:,}" for row_count in row_counts))
    for command, times in times_by_command.items():
        print_row(command, *times)
        if "Ridge" not in command:
            check_target(f"`{command}`: time ratio (1,000,000 / 100,000 rows)", times[-1] / times[-2], "at most", 12)
    plot_scaling(row_counts, times_by_command)


def plot_scaling(row_counts, times_by_command):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6.5, 3.8), layout="constrained")
    axes = figure.subplots()
    for command, times in times_by_command.items():
        if "Ridge" in command:
            axes.loglog(row_counts, times, marker="o", label=command, color="grey", linestyle="--")
        else:
            axes.loglog(row_counts, times, marker="o", label=f"tsvr {command}")
    axes.set(xlabel="rows (20 features)", ylabel="process time (s)")
    axes.legend(frameon=False)
    figure.savefig(OUTPUT_DIRECTORY / "scaling.png", dpi=110)


def measure_startup(path):
    ridge_seconds = time_external("fit_ridge", path, max_runs=5).seconds
    completion_path = Path(__file__).parents[1] / "completions/tsvr.bash"
    completion_script = f". {completion_path}; COMP_WORDS=(tsvr fit --); COMP_CWORD=2; _tsvr"
    measurements = (
        ("Tuned `fit`", time_tsvr("fit", path, "-o", MODEL_PATH, max_runs=9), 2),
        ("`predict`", time_tsvr("predict", MODEL_PATH, path, max_runs=9), 3),
        ("`--help`", time_tsvr("--help", max_runs=9), 6),
        ("Shell completion", time_process("bash", "-c", completion_script), 6),
    )
    print_table_header("Startup time, on 392 rows", "Workload", "Process time (s)")
    print_row("pandas + `Ridge`", ridge_seconds)
    for name, result, min_speedup in measurements:
        print_row(name, result.seconds)
        description = f"{name}: speedup over the `Ridge` script on 392 rows"
        check_target(description, ridge_seconds / result.seconds, "at least", min_speedup)
