"""The learned kernel on the real-world data sets in field/, compared with CatBoost and with the linear kernel."""

from statistics import geometric_mean

import numpy as np
import pandas as pd
from benchmark_data import iter_field_datasets
from measure import OUTPUT_DIRECTORY, check_target, measure_fit, print_row, print_table_header, time_external

HINGE_ALGORITHMS = "tsvr", "tbsvr", "tpisvr", "svr"


def run_benchmarks(data_directory):
    print_table_header(
        "`--kernel learned` on the real-world data sets",
        "Data set",
        "CatBoost RMSE",
        "CatBoost time (s)",
        "RMSE ratio (`learned` / CatBoost)",
        "Fit time (s)",
        "Predict time (s)",
        "RMSE ratio (`learned` / `linear`)",
    )
    catboost_ratios, linear_ratios, speedups, fit_speedups, interval_time_ratios = [], [], [], [], []
    for name, train_path, test_path in iter_field_datasets(data_directory):
        catboost = time_external("evaluate_catboost_with_types", train_path, test_path, max_runs=1)
        learned = measure_fit(train_path, test_path, "-k", "learned")
        catboost_ratios.append(learned.rmse / float(catboost.stdout))
        linear_ratios.append(learned.rmse / measure_fit(train_path, test_path).rmse)
        speedups.append(catboost.seconds / (learned.fit_seconds + learned.predict_seconds))
        fit_speedups.append(catboost.seconds / learned.fit_seconds)
        with_interval = measure_fit(train_path, test_path, "-k", "learned", "--interval", 0.9)
        interval_time_ratios.append(with_interval.fit_seconds / learned.fit_seconds)
        print_row(
            name,
            float(catboost.stdout),
            catboost.seconds,
            f"{catboost_ratios[-1]:.3f}",
            learned.fit_seconds,
            learned.predict_seconds,
            f"{linear_ratios[-1]:.3f}",
        )
    win_count = sum(ratio < 1 for ratio in catboost_ratios)
    for description, value, comparison, threshold in (
        ("mean RMSE ratio (`learned` / CatBoost)", geometric_mean(catboost_ratios), "at most", 0.87),
        (f"wins against CatBoost on {len(catboost_ratios)} data sets", win_count, "at least", 30),
        ("maximum RMSE ratio (`learned` / CatBoost)", max(catboost_ratios), "at most", 1.15),
        ("maximum RMSE ratio (`learned` / `linear`)", max(linear_ratios), "at most", 1.05),
        ("speedup of fit and predict over CatBoost", geometric_mean(speedups), "at least", 2),
        ("fit time ratio (with / without `--interval 0.9`)", geometric_mean(interval_time_ratios), "at most", 2),
    ):
        check_target(f"Real-world data: {description}", value, comparison, threshold)
    print(f"\nThe speedup of `fit` alone over the CatBoost script is {geometric_mean(fit_speedups):.2f}.")
    print(f"The maximum fit time ratio (with / without `--interval 0.9`) is {max(interval_time_ratios):.2f}.")


def measure_alternative_splits(data_directory):
    """Compare `learned` with `linear`, testing on a random 25% of each training file in field/ of `data_directory`."""
    title = "Alternative splits of the real-world data sets: RMSE ratio (`learned` / `linear`)"
    print_table_header(title, "Seed", "Geometric mean", "Maximum")
    train_path, test_path = OUTPUT_DIRECTORY / "train.csv", OUTPUT_DIRECTORY / "test.csv"
    for seed in (1, 2):
        ratios = {}
        for name, source_path, _ in iter_field_datasets(data_directory):
            frame = pd.read_csv(source_path, dtype=str, keep_default_na=False)
            is_test = np.random.default_rng(seed).random(len(frame)) < 0.25
            frame[~is_test].to_csv(train_path, index=False)
            frame[is_test].to_csv(test_path, index=False)
            learned_rmse = measure_fit(train_path, test_path, "-k", "learned").rmse
            ratios[name] = learned_rmse / measure_fit(train_path, test_path).rmse
        worst_name = max(ratios, key=ratios.get)
        print_row(seed, geometric_mean(ratios.values()), f"{ratios[worst_name]:.3f} {worst_name}")
        description = f"Real-world data, split seed {seed}: maximum RMSE ratio (`learned` / `linear`)"
        check_target(description, ratios[worst_name], "at most", 1.05)


def measure_hinge_algorithms(data_directory):
    title = "Hinge-loss algorithms with `learned`: RMSE ratio (algorithm / `lstsvr`) and fit time (s)"
    print_table_header(title, "Data set", *HINGE_ALGORITHMS)
    ratios = []  # of shape (data sets, algorithms, 2)
    for name, train_path, test_path in iter_field_datasets(data_directory):
        lstsvr = measure_fit(train_path, test_path, "-k", "learned")
        fits = [measure_fit(train_path, test_path, "-k", "learned", "-a", algorithm) for algorithm in HINGE_ALGORITHMS]
        ratios.append([(fit.rmse / lstsvr.rmse, fit.fit_seconds / lstsvr.fit_seconds) for fit in fits])
        print_row(name, *(f"{fit.rmse / lstsvr.rmse:.3f}, {fit.fit_seconds:.1f}" for fit in fits))
    for algorithm, (rmse_ratios, time_ratios) in zip(HINGE_ALGORITHMS, np.transpose(ratios, (1, 2, 0)), strict=True):
        description = f"Real-world data, `learned`: mean RMSE ratio (`{algorithm}` / `lstsvr`)"
        check_target(description, geometric_mean(rmse_ratios), "at most", 1.03)
        print(
            f"\n`{algorithm}` / `lstsvr`: maximum RMSE ratio {rmse_ratios.max():.2f}; "
            f"mean time ratio {geometric_mean(time_ratios):.1f}."
        )
