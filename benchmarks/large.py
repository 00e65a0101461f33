"""The learned kernel on up to 500,000 rows compared with CatBoost, and sparse data compared with scikit-learn."""

from statistics import geometric_mean

from benchmark_data import iter_large_datasets, write_nonlinear_datasets, write_sparse_datasets
from measure import (
    MODEL_PATH,
    PREDICTIONS_PATH,
    check_target,
    measure_fit,
    print_row,
    print_table_header,
    time_external,
    time_tsvr,
)

from tsvr_cli.io.model_file.container import load_models


def run_benchmarks(data_directory):
    measure_public_datasets(data_directory)
    measure_nonlinear_datasets()
    measure_sparse_datasets()


def measure_public_datasets(data_directory):
    print_table_header(
        "`--kernel learned` on more than 5,000 rows",
        "Data set",
        "Rows",
        "Kernel representation",
        "RMSE ratio (tsvr / CatBoost)",
        "tsvr time (s)",
        "CatBoost time (s)",
    )
    speedups = []
    for name, train_path, test_path in iter_large_datasets(data_directory, 5000):
        catboost = time_external("evaluate_catboost_with_types", train_path, test_path, max_runs=1)
        learned = measure_fit(train_path, test_path, "-k", "learned")
        record, seconds = load_models(MODEL_PATH).models[0].record, learned.fit_seconds + learned.predict_seconds
        speedups.append(catboost.seconds / seconds)
        representation = record.representation.removesuffix(", single precision")
        rmse_ratio = learned.rmse / float(catboost.stdout)
        print_row(name, f"{record.row_count:,}", representation, f"{rmse_ratio:.3f}", seconds, catboost.seconds)
    description = "More than 5,000 rows: speedup of fit and predict over CatBoost"
    check_target(description, geometric_mean(speedups), "at least", 1)


def measure_nonlinear_datasets():
    print_table_header(
        "`--kernel learned` on 20 synthetic features, with a noise standard deviation of 0.1",
        "Target function",
        "Rows",
        "RMSE",
        "Fit time (s)",
        "Peak memory (MB)",
        "CatBoost RMSE",
        "CatBoost time (s)",
    )
    for kind in ("smooth", "nonsmooth"):
        fit_times = []
        for row_count in (50_000, 500_000):
            train_path, test_path = write_nonlinear_datasets(kind, row_count)
            catboost = time_external("evaluate_catboost", train_path, test_path, max_runs=1)
            fit, catboost_rmse = measure_fit(train_path, test_path, "-k", "learned"), float(catboost.stdout)
            print_row(
                kind, f"{row_count:,}", fit.rmse, fit.fit_seconds, fit.peak_megabytes, catboost_rmse, catboost.seconds
            )
            fit_times.append(fit.fit_seconds)
        label = f"500,000 x 20, {kind}"
        check_target(f"{label}: peak memory (MB)", fit.peak_megabytes, "at most", 4096)
        check_target(f"{label}: RMSE ratio (tsvr / CatBoost)", fit.rmse / catboost_rmse, "at most", 1)
        check_target(f"{label}: time ratio (500,000 / 50,000 rows)", fit_times[1] / fit_times[0], "at most", 12)
    predict = time_tsvr("predict", MODEL_PATH, train_path, "-o", PREDICTIONS_PATH, max_runs=1)
    print(f"\n`predict` on 500,000 rows takes {predict.seconds:.1f} s and {predict.peak_megabytes:.0f} MB.")


def measure_sparse_datasets():
    print_table_header(
        "Tuned `fit` on sparse 20,000 x 50,000 data with 30 non-zeros per row",
        "Column distribution",
        "Algorithm",
        "RMSE",
        "Fit time (s)",
        "Peak memory (MB)",
        "scikit-learn RMSE",
        "scikit-learn time (s)",
    )
    for distribution in ("uniform", "zipf"):
        train_path, test_path = write_sparse_datasets(distribution)
        for algorithm in ("lstsvr", "svr"):
            search = time_external("evaluate_sparse_grid_search", train_path, test_path, algorithm)
            fit, search_rmse = measure_fit(train_path, test_path, "-a", algorithm), float(search.stdout)
            seconds = time_tsvr("fit", train_path, "-a", algorithm, "-o", MODEL_PATH).seconds
            cells = f"{fit.rmse:.3f}", seconds, fit.peak_megabytes, f"{search_rmse:.3f}", search.seconds
            print_row(distribution, algorithm, *cells)
            label = f"Sparse `{algorithm}`, {distribution}"
            check_target(f"{label}: speedup over `GridSearchCV`", search.seconds / seconds, "at least", 2)
            check_target(f"{label}: RMSE ratio (tsvr / `GridSearchCV`)", fit.rmse / search_rmse, "at most", 1.01)
            check_target(f"{label}: peak memory (MB)", fit.peak_megabytes, "at most", 1024)
