"""Every algorithm, kernel, input format and data distribution, compared with a pandas + Ridge script."""

import gzip
from typing import NamedTuple

import joblib
import numpy as np
import pandas as pd
import scipy.io
from benchmark_data import make_synthetic_frame, write_synthetic_csv
from measure import (
    MODEL_PATH,
    OUTPUT_DIRECTORY,
    PREDICTIONS_PATH,
    compute_rmse,
    print_row,
    print_table_header,
    time_external,
    time_tsvr,
)
from sklearn.datasets import dump_svmlight_file

from tsvr_cli.names import ALGORITHMS, KERNELS

RIDGE_MODEL_PATH = OUTPUT_DIRECTORY / "ridge.joblib"
DATA_KINDS = "normal", "heavy tails", "sorted rows", "many ties", "categories"
RESULT_HEADINGS = "Fit time (s)", "Peak memory (MB)", "Time ratio (tsvr / `Ridge`)", "RMSE ratio (tsvr / `Ridge`)"


class RidgeComparison(NamedTuple):
    """The cost of one `tsvr fit`, and its time and test RMSE relative to the `Ridge` script."""

    seconds: float
    peak_megabytes: float
    time_ratio: float
    rmse_ratio: float


def run_benchmarks(data_directory):
    measure_algorithms()
    measure_kernels()
    measure_input_formats(50_000)


def compare_with_ridge(train_row_count, kind, options_by_name):
    """Return a `RidgeComparison` for each entry of `options_by_name`, on `train_row_count` synthetic rows of `kind`.

    Every fifth row is a test row, so the training rows keep their order.
    """
    frame = make_synthetic_frame(train_row_count * 5 // 4, 20, kind)
    train_path, test_path = OUTPUT_DIRECTORY / "train.csv", OUTPUT_DIRECTORY / "test.csv"
    is_test = np.arange(len(frame)) % 5 == 4
    frame[~is_test].to_csv(train_path, index=False)
    frame[is_test].to_csv(test_path, index=False)
    ridge_seconds = time_external("fit_ridge", train_path, RIDGE_MODEL_PATH, max_runs=1).seconds
    ridge, actual, results = joblib.load(RIDGE_MODEL_PATH), frame.y[is_test], {}
    test_features = pd.get_dummies(frame[is_test]).reindex(columns=ridge.feature_names_in_, fill_value=0)
    ridge_rmse = compute_rmse(ridge.predict(test_features), actual)
    for name, options in options_by_name.items():
        fit = time_tsvr("fit", train_path, "-o", MODEL_PATH, *options, max_runs=1)
        time_tsvr("predict", MODEL_PATH, test_path, "-o", PREDICTIONS_PATH, max_runs=1)
        rmse = compute_rmse(pd.read_csv(PREDICTIONS_PATH).prediction, actual)
        results[name] = RidgeComparison(fit.seconds, fit.peak_megabytes, fit.seconds / ridge_seconds, rmse / ridge_rmse)
    return results


def measure_algorithms():
    title = "Tuned linear `fit` on 20 features: the slowest algorithm, and the maximum RMSE of all algorithms"
    print_table_header(title, "Rows", "Data", "Slowest algorithm", *RESULT_HEADINGS)
    for row_count in (2000, 300_000):
        for kind in DATA_KINDS:
            results = compare_with_ridge(row_count, kind, {algorithm: ("-a", algorithm) for algorithm in ALGORITHMS})
            slowest_name, slowest_result = max(results.items(), key=lambda item: item[1].seconds)
            max_rmse_ratio = max(result.rmse_ratio for result in results.values())
            print_row(f"{row_count:,}", kind, slowest_name, *slowest_result._replace(rmse_ratio=max_rmse_ratio))


def measure_kernels():
    title = "Tuned kernel `fit` (`lstsvr`) on 20 features"
    print_table_header(title, "Rows", "Kernel", *RESULT_HEADINGS, "`inspect` time (s)")
    for row_count in (500, 20_000):
        for kernel in KERNELS[1:]:
            result = compare_with_ridge(row_count, "normal", {kernel: ("-k", kernel)})[kernel]
            print_row(f"{row_count:,}", kernel, *result, time_tsvr("inspect", MODEL_PATH, max_runs=1).seconds)


def measure_input_formats(row_count):
    csv_path = write_synthetic_csv(row_count, 20)
    frame, ridge_seconds = pd.read_csv(csv_path), time_external("fit_ridge", csv_path).seconds
    arff_header = "@relation r\n" + "".join(f"@attribute {name} real\n" for name in frame) + "@data\n"
    writers = {
        "comma.csv": lambda path: frame.to_csv(path, index=False),
        "decimal_comma.csv": lambda path: frame.to_csv(path, index=False, sep=";", decimal=","),
        "utf16.tsv": lambda path: frame.to_csv(path, index=False, sep="\t", encoding="utf-16"),
        "aligned.data": lambda path: np.savetxt(path, frame, fmt="%12.6f"),
        "compressed.csv.gz": lambda path: path.write_bytes(gzip.compress(csv_path.read_bytes(), 1)),
        "table.parquet": frame.to_parquet,
        "workbook.xlsx": lambda path: frame.to_excel(path, index=False),
        "weka.arff": lambda path: path.write_text(arff_header + frame.to_csv(index=False, header=False)),
        "sparse.libsvm": lambda path: dump_svmlight_file(
            frame.iloc[:, :-1].to_numpy(), frame.y, str(path), zero_based=False
        ),
        "matrix.npy": lambda path: np.save(path, frame.to_numpy()),
        "matrix.mat": lambda path: scipy.io.savemat(path, {"data": frame.to_numpy()}),
    }
    title = f"Input formats, {row_count:,} x 20; the `Ridge` script always reads uncompressed CSV"
    print_table_header(title, "File", *RESULT_HEADINGS[:3], "Predict time (s)")
    for name, write_file in writers.items():
        if not (path := OUTPUT_DIRECTORY / name).exists():
            write_file(path)
        fit = time_tsvr("fit", path, "-o", MODEL_PATH, max_runs=1)
        predict = time_tsvr("predict", MODEL_PATH, path, "-o", PREDICTIONS_PATH, max_runs=1)
        print_row(name, fit.seconds, fit.peak_megabytes, fit.seconds / ridge_seconds, predict.seconds)
