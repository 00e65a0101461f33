"""Kernel models on the suite of 24 data sets, compared with tuned LIBSVM, CatBoost and Intel's SVR."""

from functools import partial
from statistics import geometric_mean
from typing import NamedTuple

import joblib
from benchmark_data import iter_suite_datasets, write_synthetic_csv
from external_estimators import StandardizedData, read_features_and_target
from measure import (
    MODEL_PATH,
    PREDICTIONS_PATH,
    check_target,
    compute_rmse,
    measure_fit,
    print_row,
    print_table_header,
    time_call,
    time_external,
    time_tsvr,
)

from tsvr_cli.estimators import TBSVR

MAX_HINGE_RMSE_RATIOS = {"tsvr": 1.05, "tbsvr": 1.05, "tpisvr": 1.10}  # relative to lstsvr, with the learned kernel


class ExternalMeasurement(NamedTuple):
    """The process time and the test RMSE of an external estimator."""

    fit_seconds: float
    rmse: float


def run_benchmarks(data_directory):
    measure_tuned_models(data_directory)
    compare_with_intel_svr(data_directory)
    measure_nested_comparison(data_directory / "paper/auto_mpg.csv")
    measure_peak_memory()


def measure_libsvm(train_path, test_path):
    seconds = time_external("fit_libsvm", train_path, MODEL_PATH, max_runs=1).seconds
    data = StandardizedData(*read_features_and_target(train_path))
    test_features, actual = read_features_and_target(test_path)
    predicted = data.inverse_transform_target(joblib.load(MODEL_PATH).predict(data.transform_features(test_features)))
    return ExternalMeasurement(seconds, compute_rmse(predicted, actual))


def measure_all_models(train_path, test_path):
    """Return the measurement of each external estimator, kernel and hinge-loss algorithm, by name.

    Each model is fitted to `train_path` and scored on `test_path`.
    """
    catboost = time_external("evaluate_catboost", train_path, test_path, max_runs=1)
    return {
        "libsvm": measure_libsvm(train_path, test_path),
        "catboost": ExternalMeasurement(catboost.seconds, float(catboost.stdout)),
        **{kernel: measure_fit(train_path, test_path, "-k", kernel) for kernel in ("rbf", "learned")},
        **{name: measure_fit(train_path, test_path, "-k", "learned", "-a", name) for name in MAX_HINGE_RMSE_RATIOS},
    }


def measure_tuned_models(data_directory):
    model_titles = {"rbf": "`rbf`", "learned": "`learned`", "catboost": "CatBoost"}
    print_table_header(
        "Tuned `tsvr fit` on the suite: RMSE ratio (model / LIBSVM) and time",
        "Data set",
        "LIBSVM RMSE",
        "LIBSVM time (s)",
        *(f"{title} {quantity}" for title in model_titles.values() for quantity in ("RMSE ratio", "time (s)")),
    )
    results = []
    for name, train_path, test_path in iter_suite_datasets(data_directory):
        result = measure_all_models(train_path, test_path)
        libsvm, cells = result["libsvm"], []
        for model_name in model_titles:
            cells += [f"{result[model_name].rmse / libsvm.rmse:.3f}", result[model_name].fit_seconds]
        print_row(name, libsvm.rmse, libsvm.fit_seconds, *cells)
        results.append(result)
    check_tuned_model_targets(results)


def check_tuned_model_targets(results):
    """Check the targets for `results`, which has the return value of `measure_all_models` for each data set."""

    def compute_time_ratio(numerator, denominator):
        return geometric_mean(result[numerator].fit_seconds / result[denominator].fit_seconds for result in results)

    def compute_rmse_ratios(numerator, denominator):
        return [result[numerator].rmse / result[denominator].rmse for result in results]

    for kernel, max_rmse_ratio, min_speedup in (("rbf", 1.0, 8), ("learned", 0.75, 4)):
        rmse_ratio = geometric_mean(compute_rmse_ratios(kernel, "libsvm"))
        check_target(f"Mean RMSE ratio (`{kernel}` / LIBSVM)", rmse_ratio, "at most", max_rmse_ratio)
        speedup = compute_time_ratio("libsvm", kernel)
        check_target(f"Speedup of `{kernel}` over LIBSVM", speedup, "at least", min_speedup)
    libsvm_ratios, catboost_ratios = (compute_rmse_ratios("learned", name) for name in ("libsvm", "catboost"))
    check_target("Maximum RMSE ratio (`learned` / LIBSVM)", max(libsvm_ratios), "at most", 1.1)
    check_target("Mean RMSE ratio (`learned` / CatBoost)", geometric_mean(catboost_ratios), "at most", 0.85)
    win_count = sum(ratio < 1 for ratio in catboost_ratios)
    check_target(f"Wins of `learned` against CatBoost on {len(results)} data sets", win_count, "at least", 13)
    for algorithm, max_rmse_ratio in MAX_HINGE_RMSE_RATIOS.items():
        rmse_ratio = geometric_mean(compute_rmse_ratios(algorithm, "learned"))
        check_target(f"`learned`: mean RMSE ratio (`{algorithm}` / `lstsvr`)", rmse_ratio, "at most", max_rmse_ratio)
        time_ratio = compute_time_ratio(algorithm, "learned")
        check_target(f"`learned`: mean time ratio (`{algorithm}` / `lstsvr`)", time_ratio, "at most", 3)


def compare_with_intel_svr(data_directory):
    title = "Fixed hyperparameters, in memory: `tbsvr` with `rbf` compared with Intel's `SVR`"
    print_table_header(title, "Data set", "Model", "Fit time (s)", "Predict time (s)", "RMSE")
    for name, train_path, test_path in iter_suite_datasets(data_directory):
        if name in ("california_housing", "protein_casp"):
            measure_fixed_models(name, train_path, test_path)


def measure_fixed_models(name, train_path, test_path):
    """Time the fit on `train_path` and the prediction of `test_path` for `TBSVR` and Intel's `SVR`.

    Check the targets, which are labeled with the data set `name`.
    """
    from sklearnex.svm import SVR

    data = StandardizedData(*read_features_and_target(train_path))
    test_features, actual = read_features_and_target(test_path)
    test_features, gamma, results = data.transform_features(test_features), 1 / data.features.shape[1], []
    # c and reg are tuned on the training rows in advance. Only the fit with the selected values is timed.
    params = TBSVR(kernel="rbf", gamma=gamma, c=None, reg=None).fit(data.features, data.target).params_
    for model in (TBSVR(kernel="rbf", **params), SVR(C=10, gamma=gamma)):
        fit_seconds, _ = time_call(partial(model.fit, data.features, data.target))
        predict_seconds, predicted = time_call(partial(model.predict, test_features), max_runs=7)
        results.append((fit_seconds, predict_seconds, compute_rmse(data.inverse_transform_target(predicted), actual)))
        print_row(name, type(model).__name__, *results[-1])
    (fit_seconds, predict_seconds, rmse), (intel_fit_seconds, intel_predict_seconds, intel_rmse) = results
    check_target(f"{name}: fit speedup over Intel's `SVR`", intel_fit_seconds / fit_seconds, "at least", 2)
    check_target(f"{name}: predict speedup over Intel's `SVR`", intel_predict_seconds / predict_seconds, "at least", 5)
    check_target(f"{name}: RMSE ratio (`tbsvr` / Intel's `SVR`)", rmse / intel_rmse, "at most", 1)


def measure_nested_comparison(path):
    libsvm_seconds = time_external("evaluate_nested_svr", path, "rbf", max_runs=1).seconds
    speedup = libsvm_seconds / time_tsvr("compare", path, "--kernel", "rbf").seconds
    check_target(f"`compare --kernel rbf` on {path.stem}: speedup over nested LIBSVM", speedup, "at least", 3)


def measure_peak_memory():
    path = write_synthetic_csv(500_000, 20)
    fit = time_tsvr("fit", path, "-k", "rbf", "-p", "gamma=0.05", "--memory", "4G", "-o", MODEL_PATH, max_runs=1)
    predict = time_tsvr("predict", MODEL_PATH, path, "-o", PREDICTIONS_PATH, max_runs=1)
    print(f"\n`rbf` with gamma 1/20 on 500,000 x 20: {fit.seconds:.1f} s to fit, {predict.seconds:.1f} s to predict.")
    check_target("500,000 x 20, `rbf`: peak memory of `fit --memory 4G` (MB)", fit.peak_megabytes, "at most", 4096)
    check_target("500,000 x 20, `rbf`: peak memory of `predict` (MB)", predict.peak_megabytes, "at most", 1024)


def measure_alternative_splits(data_directory):
    """Repeat the comparison with LIBSVM on other train/test splits of the data sets in `data_directory`.

    Only the small data sets are used, on which LIBSVM is fast.
    """
    title = "Alternative splits of the data sets with fewer than 1,100 rows: RMSE ratio (tsvr / LIBSVM)"
    print_table_header(title, "Test rows", "`rbf` mean", "`learned` mean", "`learned` maximum")
    for test_offset in (0, 2):
        rbf_ratios, learned_ratios = [], []
        for _, train_path, test_path in iter_suite_datasets(data_directory, test_offset):
            if len(read_features_and_target(train_path)[1]) < 880:
                libsvm_rmse = measure_libsvm(train_path, test_path).rmse
                rbf_ratios.append(measure_fit(train_path, test_path, "-k", "rbf").rmse / libsvm_rmse)
                learned_ratios.append(measure_fit(train_path, test_path, "-k", "learned").rmse / libsvm_rmse)
        split_label = f"{test_offset + 1}, {test_offset + 6}, ..."
        print_row(split_label, geometric_mean(rbf_ratios), geometric_mean(learned_ratios), max(learned_ratios))
        description = f"Maximum RMSE ratio (`learned` / LIBSVM), test rows {split_label}"
        check_target(description, max(learned_ratios), "at most", 1.15)
