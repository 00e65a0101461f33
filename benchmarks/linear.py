"""Linear models on the paper's data sets: a single fit compared with quadprog, and `compare` with scikit-learn."""

from dataclasses import replace
from statistics import geometric_mean

from benchmark_data import list_paper_datasets
from measure import check_target, print_row, print_table_header, run_tsvr_json, time_call, time_external, time_tsvr

from tsvr_cli.algorithms.registry import get_algorithm
from tsvr_cli.backend.threads import limit_threads
from tsvr_cli.io.columns.training_data import read_training_file
from tsvr_cli.training.config import FitConfig
from tsvr_cli.training.fit import fit_targets

FIXED_PARAMS = {"tsvr": {"c": (1.0,)}, "tbsvr": {"c": (1.0,), "reg": (1.0,)}, "tpisvr": {"c": (64.0,), "nu": (7.0,)}}


def run_benchmarks(data_directory):
    measure_single_fits(read_training_file(str(data_directory / "paper/auto_mpg.csv")).datasets[0])
    measure_compare_command(list_paper_datasets(data_directory))


def time_fit(dataset, config):
    """Return the median seconds of an in-memory fit of `dataset` with `config`."""
    return time_call(lambda: fit_targets([dataset], [config]), max_runs=101)[0]


def measure_single_fits(dataset):
    title = f"Single fit on {len(dataset)} rows, in memory"
    print_table_header(title, "Algorithm", "Default solver (ms)", "quadprog (ms)", "Speedup")
    for algorithm, user_values in FIXED_PARAMS.items():
        config = FitConfig(get_algorithm(algorithm), user_values=user_values)
        with limit_threads():
            default_seconds = time_fit(dataset, config)
            quadprog_seconds = time_fit(dataset, replace(config, use_quadprog=True))
        speedup = quadprog_seconds / default_seconds
        print_row(algorithm, default_seconds * 1000, quadprog_seconds * 1000, speedup)
        check_target(f"Single `{algorithm}` fit: speedup over quadprog", speedup, "at least", 100)


def measure_compare_command(paths):
    print_table_header(
        "`tsvr compare` (five algorithms) and nested `GridSearchCV` of one linear model",
        "Data set",
        "tsvr time (s)",
        "`SVR` time (s)",
        "Speedup over `SVR`",
        "`LinearSVR` time (s)",
        "Speedup over `LinearSVR`",
        "`svr` RMSE",
        "`SVR` RMSE",
        "`LinearSVR` RMSE",
    )
    libsvm_speedups, liblinear_speedups, separate_seconds = [], [], 0
    for path in paths:
        seconds = time_tsvr("compare", path, "--folds", 5, max_runs=5).seconds
        libsvm = time_external("evaluate_nested_svr", path, "linear", max_runs=1)
        liblinear = time_external("evaluate_nested_svr", path, "liblinear", max_runs=1)
        libsvm_speedups.append(libsvm.seconds / seconds)
        liblinear_speedups.append(liblinear.seconds / seconds)
        separate_seconds += seconds
        svr_rmse = run_tsvr_json("cv", path, "-a", "svr")["results"][0]["rmse"]
        time_cells = seconds, libsvm.seconds, libsvm_speedups[-1], liblinear.seconds, liblinear_speedups[-1]
        print_row(path.stem, *time_cells, svr_rmse, float(libsvm.stdout), float(liblinear.stdout))
    label = "`compare` on the paper's data sets"
    check_target(f"{label}: speedup over nested `SVR`", geometric_mean(libsvm_speedups), "at least", 25)
    print(f"\nThe speedup of `compare` over nested `LinearSVR` is {geometric_mean(liblinear_speedups):.2g}.")
    combined_seconds = time_tsvr("compare", *paths).seconds
    check_target(f"{label}: time ratio (one run / five runs)", combined_seconds / separate_seconds, "at most", 1)
    repeated = time_tsvr("compare", *paths, "--repeats", 10, max_runs=1)
    print(f"\n{label} with `--repeats 10` uses {repeated.cpu_seconds / repeated.seconds:.2f} cores on average.")
