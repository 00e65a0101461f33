"""Exported models compared with `predict`, on real-world test rows with added missing values and unseen categories."""

import sqlite3
from functools import partial
from statistics import geometric_mean
from typing import NamedTuple

import numpy as np
import pandas as pd
from benchmark_data import iter_field_datasets
from measure import MODEL_PATH, OUTPUT_DIRECTORY, check_target, print_row, print_table_header, time_call, time_tsvr

from tsvr_cli.api import load

KERNELS = "linear", "rbf", "learned"


class ExportResult(NamedTuple):
    """The maximum error and the cost of one exported model."""

    absolute_error: float
    dataset_name: str
    export_seconds: float
    time_ratio: float  # the prediction time of the exported model, divided by that of `SavedModel.predict`
    relative_error: float  # in standard deviations of the prediction


def read_perturbed_frame(path):
    """Read `path`, and replace 2% of the categorical values by an unseen category and 3% of all values by NaN."""
    frame, rng = pd.read_csv(path, keep_default_na=False, na_values=[""]), np.random.default_rng(0)
    for name in frame:
        if not pd.api.types.is_numeric_dtype(frame[name]) and name != "date":
            frame[name] = frame[name].mask(rng.random(len(frame)) < 0.02, 'o\'never "seen"')
        frame[name] = frame[name].mask(rng.random(len(frame)) < 0.03)
    return frame


def time_onnx_prediction(model_path, frame):
    """Return the seconds that onnxruntime takes to predict `frame` with `model_path`, and the predictions."""
    import onnxruntime

    session, input_feed = onnxruntime.InferenceSession(model_path), {}
    for model_input in session.get_inputs():
        column, is_string = frame[model_input.name], model_input.type == "tensor(string)"
        if is_string:
            column = column.astype(object).fillna("").map(str)
        elif not pd.api.types.is_numeric_dtype(column):
            column = (pd.to_datetime(column) - pd.Timestamp(0)) / pd.Timedelta(days=1)
        input_feed[model_input.name] = column.to_numpy(object if is_string else float)[:, None]
    return time_call(lambda: session.run(None, input_feed)[0][:, 0], max_runs=1)


def time_sqlite_prediction(query_path, frame):
    """Return the seconds that SQLite takes to predict `frame` with the query at `query_path`, and the predictions."""
    database = sqlite3.connect(":memory:")
    frame.to_sql("data", database, index=False)
    return time_call(lambda: np.array(database.execute(query_path.read_text()).fetchall())[:, 0], max_runs=1)


def measure_exports(dataset_name, train_path, frame, kernel):
    """Fit a model with `kernel` to `train_path`, and yield each supported export format with its result on `frame`.

    `dataset_name` labels the results.
    """
    time_tsvr("fit", train_path, "-k", kernel, "-o", MODEL_PATH, max_runs=1)
    python_seconds, expected = time_call(partial(load(MODEL_PATH).predict, frame), max_runs=1)
    timers = {"onnx": time_onnx_prediction} | ({"sql": time_sqlite_prediction} if kernel == "linear" else {})
    for export_format, time_prediction in timers.items():
        path = OUTPUT_DIRECTORY / f"model.{export_format}"
        export_seconds = time_tsvr("export", MODEL_PATH, "-o", path, max_runs=1).seconds
        seconds, actual = time_prediction(path, frame)
        error = np.nan_to_num(np.abs(actual - expected), nan=np.inf).max()
        result = ExportResult(error, dataset_name, export_seconds, seconds / python_seconds, error / expected.std())
        yield export_format, result


def run_benchmarks(data_directory):
    print_table_header(
        "Exported models on the real-world data sets",
        "Kernel, format",
        "Maximum error",
        "Data set of the maximum",
        "`export` time (s)",
        "Time ratio (exported model / Python `predict`)",
    )
    results_by_label = {}
    for name, train_path, test_path in iter_field_datasets(data_directory):
        frame = read_perturbed_frame(test_path)
        for kernel in KERNELS:
            for export_format, result in measure_exports(name, train_path, frame, kernel):
                results_by_label.setdefault(f"{kernel}, {export_format}", []).append(result)
    for label, results in results_by_label.items():
        worst_result = max(results)
        print_row(
            label,
            f"{worst_result.absolute_error:.1e}",
            worst_result.dataset_name,
            geometric_mean(result.export_seconds for result in results),
            geometric_mean(result.time_ratio for result in results),
        )
    all_results = [result for results in results_by_label.values() for result in results]
    relative_error = max(result.relative_error for result in all_results)
    absolute_error = max(result.absolute_error for result in all_results)
    check_target("Exports: maximum error (standard deviations of the prediction)", relative_error, "at most", 1e-6)
    check_target("Exports: maximum error (units of the target)", absolute_error, "at most", 1e-6)
