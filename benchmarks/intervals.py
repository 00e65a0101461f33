"""90% prediction intervals of the learned kernel, compared with MAPIE's cross-conformal intervals for tuned LIBSVM."""

from statistics import geometric_mean

import numpy as np
import pandas as pd
from benchmark_data import iter_suite_datasets
from external_estimators import read_features_and_target
from measure import MODEL_PATH, PREDICTIONS_PATH, check_target, print_row, print_table_header, time_external, time_tsvr


def score_intervals(actual):
    """Return the coverage of `actual` by the intervals in `PREDICTIONS_PATH`, and their mean width at 90% coverage."""
    predicted, low, high = pd.read_csv(PREDICTIONS_PATH).to_numpy().T
    residuals = actual - predicted
    required_scales = np.maximum(residuals / (high - predicted), residuals / (low - predicted))
    return float(np.mean(required_scales <= 1)), float(np.mean(high - low) * np.quantile(required_scales, 0.9))


def measure_tsvr_intervals(train_path, test_path, actual, kernel):
    """Return the total seconds of `fit` and `predict`, followed by the result of `score_intervals`.

    The model is fitted to `train_path` with `kernel`, and predicts `test_path`, whose target values are `actual`.
    """
    fit = time_tsvr("fit", train_path, "-k", kernel, "--interval", 0.9, "-o", MODEL_PATH, max_runs=1)
    predict = time_tsvr("predict", MODEL_PATH, test_path, "-o", PREDICTIONS_PATH, max_runs=1)
    return fit.seconds + predict.seconds, *score_intervals(actual)


def run_benchmarks(data_directory):
    print_table_header(
        "90% intervals: time to fit, calibrate and predict, and width at equal coverage",
        "Data set",
        "`linear` coverage",
        "`learned` coverage",
        "MAPIE coverage",
        "Width ratio (`learned` / MAPIE)",
        "tsvr time (s)",
        "MAPIE time (s)",
    )
    results = []
    for name, train_path, test_path in iter_suite_datasets(data_directory):
        _, actual = read_features_and_target(test_path)
        if len(actual) <= 200:
            continue
        _, linear_coverage, _ = measure_tsvr_intervals(train_path, test_path, actual, "linear")
        seconds, learned_coverage, learned_width = measure_tsvr_intervals(train_path, test_path, actual, "learned")
        mapie = time_external("predict_mapie_intervals", train_path, test_path, PREDICTIONS_PATH, max_runs=1)
        mapie_coverage, mapie_width = score_intervals(actual)
        width_ratio = learned_width / mapie_width
        print_row(name, linear_coverage, learned_coverage, mapie_coverage, width_ratio, seconds, mapie.seconds)
        results.append((linear_coverage, learned_coverage, width_ratio, mapie.seconds / seconds))
    linear_coverages, learned_coverages, width_ratios, speedups = zip(*results, strict=True)
    for kernel, coverages in (("linear", linear_coverages), ("learned", learned_coverages)):
        description = f"`{kernel}` 90% intervals: absolute difference of the mean coverage from 0.905"
        check_target(description, abs(np.mean(coverages) - 0.905), "at most", 0.025)
        check_target(f"`{kernel}` 90% intervals: minimum coverage", min(coverages), "at least", 0.86)
    check_target("90% intervals: width ratio (`learned` / MAPIE)", geometric_mean(width_ratios), "at most", 0.8)
    check_target("90% intervals: speedup of `learned` over MAPIE", geometric_mean(speedups), "at least", 3)
