"""The reliability of a default fit: search quality, search score, sensitivity to the seed and interval coverage."""

from dataclasses import replace
from statistics import geometric_mean
from typing import NamedTuple

import numpy as np
import pandas as pd
from benchmark_data import iter_field_datasets, list_paper_datasets, write_sinc_with_outliers, write_train_test_split
from external_estimators import compute_ridge_cv_rmse
from joblib import Parallel, delayed
from measure import check_target, compute_rmse, print_row, print_table_header

from tsvr_cli.algorithms.registry import get_algorithm
from tsvr_cli.backend.threads import limit_threads
from tsvr_cli.io.columns.scoring_data import read_scoring_data
from tsvr_cli.io.columns.training_data import read_training_file
from tsvr_cli.io.options import DEFAULT_READ_OPTIONS
from tsvr_cli.kernels.families import get_kernel_family
from tsvr_cli.selection.splits import make_splits
from tsvr_cli.training.config import FitConfig
from tsvr_cli.training.fit import fit_targets

# The base-2 exponents of the `rbf` grids, mostly subsampled in steps of 3. tpisvr's c is multiplied by the row count.
COARSE_GRID_EXPONENTS = {
    "tsvr": {"c": range(-8, 2, 3), "reg": range(-14, 5, 3)},
    "ltsvr": {"c": range(-6, 4, 3), "reg": range(-14, 5, 3)},
    "tbsvr": {"c": range(-8, 2, 3), "reg": range(-14, 5, 3)},
    "lstsvr": {"c": range(-5, 15)},
    "tpisvr": {"c": range(-3, 13, 3)},
    "svr": {"c": range(-3, 13, 3)},
}


class SearchComparison(NamedTuple):
    """The quality of the default search for one data set, kernel and algorithm."""

    dataset: str
    kernel: str
    algorithm: str
    rmse_ratio: float  # the test RMSE after the default search, divided by that after a grid search
    score_ratio: float  # the validation RMSE of the search, divided by its recomputed value


class SeedSensitivity(NamedTuple):
    """The variation of the test RMSE over five seeds, for one data set and kernel."""

    dataset: str
    kernel: str
    rmse_ratio: float  # the maximum test RMSE divided by the minimum
    coverage: float  # of the 90% interval with seed 0


def run_benchmarks(data_directory):
    measure_search_quality(data_directory)
    measure_seed_sensitivity(data_directory)
    compare_with_ridge_cv(data_directory)


def read_train_and_test(train_path, test_path):
    """Return the `Dataset` of `train_path`, and the `Dataset` of `test_path` parsed with the same schema."""
    train_data = read_training_file(str(train_path)).datasets[0]
    (scoring_data,), _ = read_scoring_data(str(test_path), [train_data.schema], DEFAULT_READ_OPTIONS, None)
    return train_data, scoring_data.dataset


def fit_dataset(dataset, config):
    """Return the model of `dataset` for `config`, fitted on one thread because callers run one process per core."""
    with limit_threads(1):
        return fit_targets([dataset], [config])[0].model


def compute_test_rmse(model, test_data):
    return compute_rmse(model.predict(test_data.features).prediction, test_data.target)


def make_coarse_grid_config(config, row_count, total_variance):
    """Return `config` with the grid of `COARSE_GRID_EXPONENTS`, and gamma in units of 1 / `total_variance`.

    For `tpisvr`, the values of c are multiplied by `row_count`.
    """
    grid = {
        name: tuple(2.0**exponent for exponent in exponents)
        for name, exponents in COARSE_GRID_EXPONENTS[config.algorithm.name].items()
    }
    grid["gamma"] = tuple(2.0**exponent / total_variance for exponent in range(-7, 3, 3))
    if config.algorithm.name == "tpisvr":
        grid["c"] = tuple(c * row_count for c in grid["c"])
    if config.algorithm.name == "svr":
        grid["eps"] = (0.01, 0.1, 0.3)
    return replace(config, user_values=grid)


def recompute_validation_rmse(dataset, config, model):
    """Return the cross-validated RMSE on `dataset` of `config` with the hyperparameters of `model`.

    Each fold has separate preprocessing and a certified fit.
    """
    splits = make_splits(dataset, "loo" if model.record.tuning.scheme == "leave-one-out" else 5, seed=config.seed)
    fixed_config, predictions = config.with_fixed_params(model.record.params), []
    for split in splits:
        fold_model = fit_dataset(dataset.take(split.compute_train_indices(dataset)), fixed_config)
        predictions.append(fold_model.predict(dataset.features[split.test_indices]).prediction)
    return compute_rmse(np.hstack(predictions), dataset.target[np.hstack([split.test_indices for split in splits])])


def compare_with_grid_search(name, paths, kernel, algorithm):
    """Return the `SearchComparison` of `algorithm` with `kernel` for the data set `name`. `paths` is (train, test)."""
    train_data, test_data = read_train_and_test(*paths)
    config = FitConfig(get_algorithm(algorithm), get_kernel_family(kernel))
    model, grid_config = fit_dataset(train_data, config), replace(config, search="grid")
    if kernel != "linear":
        grid_config = make_coarse_grid_config(grid_config, len(train_data), model.encoder.total_variance)
    grid_model = fit_dataset(train_data, grid_config)
    rmse_ratio = compute_test_rmse(model, test_data) / compute_test_rmse(grid_model, test_data)
    score_ratio = model.record.tuning.rmse / recompute_validation_rmse(train_data, config, model)
    return SearchComparison(name, kernel, algorithm, rmse_ratio, score_ratio)


def measure_search_quality(data_directory):
    paths_by_name = {path.stem: write_train_test_split(path) for path in list_paper_datasets(data_directory)}
    paths_by_name["sinc"] = write_sinc_with_outliers()
    paths_by_name |= {
        name: paths for name, *paths in iter_field_datasets(data_directory) if len(pd.read_csv(paths[0])) < 400
    }
    jobs = (
        delayed(compare_with_grid_search)(name, paths, kernel, algorithm)
        for kernel in ("rbf", "linear")
        for name, paths in paths_by_name.items()
        for algorithm in COARSE_GRID_EXPONENTS
    )
    results = pd.DataFrame(Parallel(-1)(jobs))
    print_table_header(
        f"The default search on {len(paths_by_name)} small data sets",
        "Kernel",
        "Algorithm",
        "Test RMSE ratio (default / grid search)",
        "Maximum",
        "Score ratio (search / recomputed)",
        "Farthest from 1",
    )
    groups = results.groupby(["kernel", "algorithm"], sort=False)
    for (kernel, algorithm), group in groups:
        worst_rmse = group.loc[group.rmse_ratio.idxmax()]
        worst_score = group.loc[np.log(group.score_ratio).abs().idxmax()]
        print_row(
            kernel,
            algorithm,
            f"{geometric_mean(group.rmse_ratio):.3f}",
            f"{worst_rmse.rmse_ratio:.2f} {worst_rmse.dataset}",
            f"{geometric_mean(group.score_ratio):.3f}",
            f"{worst_score.score_ratio:.3f} {worst_score.dataset}",
        )
    max_rmse_ratio = groups.rmse_ratio.agg(geometric_mean).max()
    check_target("Test RMSE ratio (default / grid search), worst algorithm", max_rmse_ratio, "at most", 1.01)
    description = "Relative error of the search score against a certified recomputation"
    max_score_error = (groups.score_ratio.agg(geometric_mean) - 1).abs().max()
    check_target(f"{description}, worst algorithm", max_score_error, "at most", 0.02)
    check_target(f"{description}, worst single fit", (results.score_ratio - 1).abs().max(), "at most", 0.02)


def compare_seeds(name, paths, kernel):
    """Return the `SeedSensitivity` of `lstsvr` with `kernel` for the data set `name`. `paths` is (train, test)."""
    train_data, test_data = read_train_and_test(*paths)
    config = FitConfig(get_algorithm("lstsvr"), get_kernel_family(kernel))
    interval_model = fit_dataset(train_data, replace(config, interval_level=0.9))
    other_models = (fit_dataset(train_data, replace(config, seed=seed)) for seed in range(1, 5))
    rmses = [compute_test_rmse(model, test_data) for model in (interval_model, *other_models)]
    _, low, high = interval_model.predict(test_data.features).stack_with_interval()
    coverage = np.mean((low <= test_data.target) & (test_data.target <= high))
    return SeedSensitivity(name, kernel, max(rmses) / min(rmses), coverage)


def measure_seed_sensitivity(data_directory):
    paths_by_name = {
        name: paths for name, *paths in iter_field_datasets(data_directory) if len(pd.read_csv(paths[0])) > 1000
    }
    jobs = (
        delayed(compare_seeds)(name, paths, kernel)
        for kernel in ("learned", "linear")
        for name, paths in paths_by_name.items()
    )
    results = pd.DataFrame(Parallel(-1)(jobs))
    print_table_header(
        f"Five seeds on the {len(paths_by_name)} real-world data sets with more than 1,000 rows",
        "Kernel",
        "Maximum RMSE ratio (worst / best seed)",
        "Minimum coverage at 0.9",
        "Mean coverage",
    )
    for kernel, group in results.groupby("kernel"):
        worst_rmse, worst_coverage = group.loc[group.rmse_ratio.idxmax()], group.loc[group.coverage.idxmin()]
        print_row(
            kernel,
            f"{worst_rmse.rmse_ratio:.3f} {worst_rmse.dataset}",
            f"{worst_coverage.coverage:.3f} {worst_coverage.dataset}",
            group.coverage.mean(),
        )
        label = f"Real-world data, `{kernel}`"
        check_target(f"{label}: maximum RMSE ratio (worst / best seed)", worst_rmse.rmse_ratio, "at most", 1.1)
        check_target(f"{label}: minimum coverage at 0.9", worst_coverage.coverage, "at least", 0.85)


def compare_with_ridge_cv(data_directory):
    ratios = {}
    for name, *paths in iter_field_datasets(data_directory):
        train_data, test_data = read_train_and_test(*paths)
        if all(column.kind != "date" for column in train_data.schema.columns):
            model = fit_dataset(train_data, FitConfig(get_algorithm("lstsvr")))
            ratios[name] = compute_test_rmse(model, test_data) / compute_ridge_cv_rmse(*paths)
    worst_name, description = max(ratios, key=ratios.get), "RMSE ratio (default linear model / `RidgeCV`)"
    print(f"\nThe maximum {description} is {ratios[worst_name]:.3f}, on {worst_name}.")
    check_target(f"Real-world data without dates: {description}", geometric_mean(ratios.values()), "at most", 1.01)
