"""Shapley values of kernel models with 8 features, compared with exact enumeration and with the shap package."""

import time
from math import comb
from statistics import geometric_mean
from typing import NamedTuple

import numpy as np
import pandas as pd
from benchmark_data import write_train_test_split
from measure import MODEL_PATH, OUTPUT_DIRECTORY, check_target, print_row, print_table_header, time_call, time_tsvr

from tsvr_cli.api import load

DATASET_NAMES = "concrete", "energy", "kin8nm", "california_housing"
EXACT_ROW_COUNT, TIMED_ROW_COUNT, BACKGROUND_ROW_COUNT = 8, 100, 1000
MAX_SHAP_TIME_RATIO = 12  # once shap takes this multiple of tsvr's time, no more expensive setting is tried


class ExplainerComparison(NamedTuple):
    """The errors, in standard deviations of the prediction, and the times per row of tsvr and shap on one model."""

    rms_error: float
    max_error: float
    milliseconds: float
    shap_milliseconds: float
    shap_setting: str
    shap_rms_error: float


def compute_exact_shapley_values(predict, features, background):
    """Return the Shapley values of `predict` at each row of `features`, from all coalitions and background rows."""
    feature_count = features.shape[1]
    coalitions = (np.arange(2**feature_count)[:, None] >> np.arange(feature_count) & 1).astype(bool)
    sizes = coalitions.sum(axis=1)
    weights = np.array([1 / (feature_count * comb(feature_count - 1, size)) for size in range(feature_count)] + [0])
    signed_weights = np.where(coalitions, weights[sizes - 1, None], -weights[sizes, None])
    masked_samples = (np.where(coalitions[:, None], row, background).reshape(-1, feature_count) for row in features)
    return np.array(
        [predict(samples).reshape(len(coalitions), -1).mean(axis=1) @ signed_weights for samples in masked_samples]
    )


def iter_shap_results(predict, features, background):
    """Yield the name, seconds per row and Shapley values of each shap setting, in order of increasing cost.

    The values explain `predict` at each row of `features`, against a subset or the centroids of `background`.
    """
    import shap

    def make_permutation_explainer(sample, permutation_count):
        explainer = shap.PermutationExplainer(predict, shap.maskers.Independent(sample, len(sample)), seed=0)
        max_evals = permutation_count * (2 * features.shape[1] + 1)
        return lambda batch: explainer(batch, max_evals=max_evals, silent=True).values

    def make_kernel_explainer(centroid_count):
        explainer = shap.KernelExplainer(predict, shap.kmeans(background, centroid_count))
        return lambda batch: explainer.shap_values(batch, silent=True, l1_reg=0)

    # Each setting is (model evaluations per row, name, factory, arguments of the factory).
    settings = [
        (17 * size * count, f"permutation, {size} rows x {count}", make_permutation_explainer, background[:size], count)
        for size in (len(background) // divisor for divisor in (8, 4, 2, 1))
        for count in (1, 2, 4, 8, 16, 32)
    ]
    settings += [
        (256 * count, f"kernel, {count} centroids", make_kernel_explainer, count) for count in (10, 25, 50, 100)
    ]
    for _, name, make_explainer, *arguments in sorted(settings, key=lambda setting: setting[0]):
        explain = make_explainer(*arguments)
        explain(features[:1])  # excludes JIT compilation from the time
        start_time = time.perf_counter()
        values = explain(features)
        yield name, (time.perf_counter() - start_time) / len(features), values


def compare_explainers(model, features, background):
    """Compare `model.explain` with the first shap setting that is as accurate or exceeds `MAX_SHAP_TIME_RATIO`.

    Both explain rows of `features` relative to the rows of `background`.
    """
    exact_values = compute_exact_shapley_values(model.predict, features[:EXACT_ROW_COUNT], background)
    prediction_std = model.predict(background).std()
    total_seconds, explanation = time_call(lambda: model.explain(features, background), max_runs=1)
    errors = np.abs(explanation.contributions[:EXACT_ROW_COUNT] - exact_values) / prediction_std
    rms_error, seconds = np.sqrt(np.mean(errors**2)), total_seconds / len(features)
    for setting, shap_seconds, values in iter_shap_results(model.predict, features[:EXACT_ROW_COUNT], background):
        shap_error = np.sqrt(np.mean((values - exact_values) ** 2)) / prediction_std
        result = ExplainerComparison(rms_error, errors.max(), 1000 * seconds, 1000 * shap_seconds, setting, shap_error)
        if shap_error <= rms_error or shap_seconds > MAX_SHAP_TIME_RATIO * seconds:
            break
    return result


def run_benchmarks(data_directory):
    print_table_header(
        f"`explain` on {TIMED_ROW_COUNT} rows; errors in standard deviations of the prediction",
        "Data set",
        "Kernel",
        "RMS error",
        "Maximum error",
        "tsvr (ms per row)",
        "shap (ms per row)",
        "shap setting and RMS error",
        "Speedup",
        "Command time (s)",
    )
    max_errors, speedups, sample_path = [], [], OUTPUT_DIRECTORY / "explain_sample.csv"
    for name in DATASET_NAMES:
        train_path, test_path = write_train_test_split(data_directory / f"large/{name}.csv")
        frame = pd.read_csv(train_path)
        background = frame.sample(min(len(frame), BACKGROUND_ROW_COUNT), random_state=0).to_numpy(float)[:, :-1]
        sample = pd.read_csv(test_path).sample(TIMED_ROW_COUNT, random_state=0, replace=True)
        sample.to_csv(sample_path, index=False)
        for kernel in ("rbf", "learned"):
            time_tsvr("fit", train_path, "-k", kernel, "-o", MODEL_PATH, max_runs=1)
            result = compare_explainers(load(MODEL_PATH), sample.to_numpy(float)[:, :-1], background)
            max_errors.append(result.max_error)
            speedups.append(result.shap_milliseconds / result.milliseconds)
            print_row(
                name,
                kernel,
                f"{result.rms_error:.1%}",
                f"{result.max_error:.1%}",
                result.milliseconds,
                result.shap_milliseconds,
                f"{result.shap_setting}: {result.shap_rms_error:.1%}",
                speedups[-1],
                time_tsvr("explain", MODEL_PATH, sample_path, max_runs=1).seconds,
            )
    check_target("Kernel Shapley values: maximum error (standard deviations)", max(max_errors), "at most", 0.05)
    description = "speedup over shap at equal error (lower bound)"
    check_target(f"Kernel Shapley values: mean {description}", geometric_mean(speedups), "at least", 10)
    check_target(f"Kernel Shapley values: minimum {description}", min(speedups), "at least", 10)
