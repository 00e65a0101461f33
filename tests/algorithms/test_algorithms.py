"""Tests of the built-in algorithms against reference values, CVXPY and scikit-learn."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from primal import solve_twin_primal, standardize_columns
from scipy.spatial.distance import cdist
from sklearn.linear_model import QuantileRegressor, Ridge, RidgeCV
from sklearn.model_selection import cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import NuSVR
from support import (
    FIXED_PARAMS,
    compute_rmse,
    fit_dataset,
    get_public_data_path,
    make_dataset,
    make_param_options,
    make_regression,
    parse_csv_columns,
    predict_twin_functions,
)

from tsvr_cli.io.columns.training_data import read_training_file
from tsvr_cli.names import ALGORITHMS
from tsvr_cli.selection.splits import make_splits

# For auto_mpg: the lower bound, prediction and upper bound of row 1, the prediction of row 392, and the RMSE.
REFERENCE_VALUES = {
    ("tsvr", "linear"): (12.1814, 14.9882, 17.7950, 27.9304, 3.3289),
    ("lstsvr", "linear"): (14.2265, 15.4014, 16.5764, 29.1291, 3.3173),
    ("tbsvr", "linear"): (13.3849, 14.5265, 15.6681, 27.5757, 3.4004),
    ("tpisvr", "linear"): (13.8541, 15.2155, 16.5768, 27.0655, 3.5770),
    ("svr", "linear"): (14.5987, 15.3782, 16.1577, 27.6000, 3.3919),
    ("ltsvr", "linear"): (13.2864, 15.0794, 16.8723, 28.6798, 3.2947),
    ("tsvr", "rbf"): (15.6672, 17.6131, 19.5590, 28.7460, 2.0484),
    ("lstsvr", "rbf"): (16.3890, 17.5682, 18.7474, 29.0506, 2.3461),
    ("tbsvr", "rbf"): (15.9085, 16.5331, 17.1577, 28.2520, 2.4708),
    ("tpisvr", "rbf"): (15.3538, 17.5348, 19.7159, 25.6008, 4.3152),
    ("svr", "rbf"): (16.8204, 17.5999, 18.3794, 28.2176, 2.0795),
    ("ltsvr", "rbf"): (16.0985, 17.4972, 18.8959, 28.8259, 2.0933),
}


@pytest.mark.parametrize("solver", ["auto", "quadprog"])
@pytest.mark.parametrize(("algorithm_name", "kernel"), REFERENCE_VALUES)
def test_fit_matches_reference_values(tsvr, algorithm_name, kernel, solver):
    path = get_public_data_path("paper/auto_mpg.csv")
    params = FIXED_PARAMS[algorithm_name]
    params = params + " gamma=0.25" if kernel == "rbf" else params.replace("reg=0.5", "reg=1e-7")
    options = "-a", algorithm_name, "-k", kernel, "--solver", solver, *make_param_options(params)
    report = tsvr("fit", path, *options, "-o", "m", "-f", "json").json
    predictions, lower_bound, upper_bound = parse_csv_columns(tsvr("predict", "m", path, "--bounds").out).values()
    rmse = compute_rmse(predictions, parse_csv_columns(path.read_text())["mpg"])
    actual = lower_bound[0], predictions[0], upper_bound[0], predictions[-1], rmse
    assert actual == pytest.approx(REFERENCE_VALUES[algorithm_name, kernel], abs=1e-3)
    assert (report["solver"] == "quadprog") == (solver == "quadprog" and algorithm_name != "lstsvr")


def assert_matches_primal(algorithm_name, features, target, params, should_scale=True, atol=1e-4):
    """Assert that the default solver and quadprog match CVXPY to within `atol` standard deviations of `target`.

    Each solver fits `algorithm_name` with `params` to `features` and `target`, standardized if `should_scale` is true.
    """
    dataset, target_std = make_dataset(features, target), target.std()
    models = [
        fit_dataset(dataset, algorithm_name, params, use_quadprog=use_quadprog, should_scale=should_scale)
        for use_quadprog in (False, True)
    ]
    fitted_params = models[0].record.params
    if should_scale:
        expected = solve_twin_primal(
            algorithm_name, standardize_columns(features), standardize_columns(target), fitted_params
        )
        expected = expected * target_std + target.mean()
    else:
        expected = solve_twin_primal(algorithm_name, features, target, fitted_params)
    for model in models:
        actual = predict_twin_functions(model, features)
        if algorithm_name == "svr":  # The optimal bias may not be unique. Other tests compare its midpoint with LIBSVM.
            actual, expected = actual - actual.mean(), expected - expected.mean()
        np.testing.assert_allclose(actual, expected, atol=atol * target_std, rtol=0)


@pytest.mark.parametrize("algorithm_name", ALGORITHMS)
@given(seed=st.integers(0, 10**6), should_scale=st.booleans())
def test_fit_matches_primal_on_random_problems(algorithm_name, seed, should_scale):
    rng = np.random.default_rng(seed)
    features, target = make_regression(rng.integers(8, 90), rng.integers(1, 12), seed)
    params = {setting.split("=")[0]: 2 ** rng.uniform(-4, 4) for setting in FIXED_PARAMS[algorithm_name].split()}
    params |= {name: rng.uniform(0, 0.5) for name in params if name.startswith("eps")}
    params |= (
        {name: params[f"c{name[-1]}"] * rng.uniform(0.05, 0.95) for name in params if name.startswith("nu")}
        if algorithm_name == "tpisvr"
        else {name: rng.uniform(0.05, 0.95) for name in params if name.startswith(("nu", "tau"))}
    )
    params_text = " ".join(f"{name}={value}" for name, value in params.items())
    assert_matches_primal(algorithm_name, features, target, params_text, should_scale)


def make_degenerate_regression(case):
    features, target = make_regression(*{"wide": (20, 70), "one column": (70, 1)}.get(case, (70, 3)))
    if case == "duplicate rows":
        return np.vstack([features, features[:35]]), np.hstack([target, target[:35]])
    extra_column = {"constant": np.full(len(target), 0.1), "collinear": 2 * features[:, 0] - features[:, -1]}.get(case)
    return features if extra_column is None else np.column_stack([features, extra_column]), target


@pytest.mark.parametrize("case", ["duplicate rows", "constant", "collinear", "wide", "one column"])
@pytest.mark.parametrize("algorithm_name", ALGORITHMS)
@pytest.mark.filterwarnings("ignore:Solution may be inaccurate")  # from CVXPY; the assertion bounds the error
def test_fit_matches_primal_on_degenerate_data(algorithm_name, case):
    assert_matches_primal(algorithm_name, *make_degenerate_regression(case), FIXED_PARAMS[algorithm_name])


@pytest.mark.parametrize("should_scale", [True, False])
@pytest.mark.parametrize("target_scale", [1e-9, 1e12])
@pytest.mark.parametrize("algorithm_name", ALGORITHMS)
def test_fit_is_invariant_to_target_scale(algorithm_name, target_scale, should_scale):
    features, target = make_regression(120)
    features = np.column_stack([features * [1, 1000, 1], features[:, 1] * 1000])

    def compute_training_rmse(factor):
        model = fit_dataset(make_dataset(features, target * factor), algorithm_name, should_scale=should_scale)
        return compute_rmse(model.predict(features).prediction / factor, target)

    expected, actual = compute_training_rmse(1), compute_training_rmse(target_scale)
    assert actual == pytest.approx(expected, rel=1e-6 if should_scale else 0.05)
    assert actual < 1.1 * compute_rmse(Ridge(1e-3).fit(features, target).predict(features), target)


@pytest.mark.parametrize("algorithm_name", ["tsvr", "tbsvr", "tpisvr", "svr"])
def test_solvers_agree_on_large_unscaled_target(algorithm_name):
    features, target = make_regression(70)
    dataset, params = make_dataset(features, target * 1e12), FIXED_PARAMS[algorithm_name]
    default_result, quadprog_result = (
        fit_dataset(dataset, algorithm_name, params, should_scale=False, use_quadprog=use_quadprog).predict(features)
        for use_quadprog in (False, True)
    )
    np.testing.assert_allclose(default_result.prediction, quadprog_result.prediction, rtol=1e-6)


def test_small_unscaled_target_gives_hard_margin_model():
    """For residuals of 1e-9, c=1 permits no constraint violation, like c=1e6 for residuals of 1."""
    features, target = make_regression(70)
    model = fit_dataset(make_dataset(features, target * 1e-9), "tsvr", "c=1 eps=0.1 reg=1e-20", should_scale=False)
    reference_model = fit_dataset(make_dataset(features, target), "tsvr", "c=1e6 eps=0.1 reg=1e-20", should_scale=False)
    expected = reference_model.predict(features).prediction
    np.testing.assert_allclose(model.predict(features).prediction * 1e9, expected, atol=1e-3)


@pytest.mark.parametrize("dataset_name", ["gasoline_nir", "permeability_qsar"])
def test_compare_matches_ridge_cv_on_wide_data(tsvr, dataset_name):
    path = get_public_data_path(f"large/{dataset_name}.csv")
    dataset = read_training_file(str(path)).datasets[0]
    reference_model = make_pipeline(StandardScaler(), RidgeCV(np.logspace(-3, 5, 25)))
    folds = [(split.compute_train_indices(dataset), split.test_indices) for split in make_splits(dataset, 5)]
    predictions = cross_val_predict(reference_model, dataset.features, dataset.target, cv=folds)
    expected = compute_rmse(predictions, dataset.target)
    rmse_values = [result["rmse"] for result in tsvr("compare", path, "-f", "json").json["results"][:-1]]
    assert rmse_values[1] == pytest.approx(expected, rel=0.03)
    assert max(rmse_values) < 1.25 * expected


@pytest.mark.parametrize(("algorithm_name", "params"), [("lstsvr", "c=0.25"), ("tsvr", "c=1e-10 reg=4")])
def test_lstsvr_and_zero_cost_limit_of_tsvr_match_ridge_regression(algorithm_name, params):
    features, target = make_regression()
    expected = Ridge(alpha=4).fit(standardize_columns(features), target).predict(standardize_columns(features))
    model = fit_dataset(make_dataset(features, target), algorithm_name, params)
    np.testing.assert_allclose(model.predict(features).prediction, expected)


def test_tpisvr_bounds_match_quantile_regression_with_large_cost():
    features, target = make_regression(101)
    expected = [
        QuantileRegressor(quantile=quantile, alpha=0).fit(features, target).predict(features) for quantile in (0.2, 0.8)
    ]
    model = fit_dataset(make_dataset(features, target), "tpisvr", "c=1e6 nu=2e5")
    np.testing.assert_allclose(predict_twin_functions(model, features), expected, atol=1e-4)


def test_negated_target_with_swapped_params_negates_model():
    features, target = make_regression()
    model = fit_dataset(make_dataset(features, target), "tbsvr", FIXED_PARAMS["tbsvr"])
    negated_model = fit_dataset(make_dataset(features, -target), "tbsvr", "c2=2 c1=0.5 c4=4 c3=1 eps2=0.1 eps1=0.2")
    np.testing.assert_allclose(
        predict_twin_functions(model, features), -predict_twin_functions(negated_model, features)[::-1], atol=1e-6
    )


@pytest.mark.parametrize("kernel", ["linear", "rbf"])
@pytest.mark.parametrize("algorithm_name", ALGORITHMS)
def test_integer_weights_equal_repeated_rows(algorithm_name, kernel):
    features, target = make_regression(90)
    features[::11, 1] = np.nan
    repeat_counts = np.random.default_rng(1).integers(0, 4, len(target))
    params = FIXED_PARAMS[algorithm_name] + " gamma=0.3" * (kernel == "rbf")
    weighted_dataset = make_dataset(features, target, weights=repeat_counts * 1.0)
    repeated_dataset = make_dataset(features.repeat(repeat_counts, axis=0), target.repeat(repeat_counts))
    actual, expected = (
        predict_twin_functions(fit_dataset(dataset, algorithm_name, params, kernel=kernel), features)
        for dataset in (weighted_dataset, repeated_dataset)
    )
    np.testing.assert_allclose(actual, expected, atol=1e-4 * target.std())


def test_support_vector_count_equals_rows_on_or_outside_bounds():
    features, target = make_regression(200)
    model = fit_dataset(make_dataset(features, target), "tpisvr", FIXED_PARAMS["tpisvr"])
    lower_bound, upper_bound = predict_twin_functions(model, features)
    assert model.record.support_vector_count == np.sum((target <= lower_bound + 1e-5) | (target >= upper_bound - 1e-5))


@pytest.mark.parametrize("use_quadprog", [False, True])
@pytest.mark.parametrize("algorithm_name", ALGORITHMS[6:])  # the algorithms without REFERENCE_VALUES
def test_fit_matches_primal_with_rbf_kernel(algorithm_name, use_quadprog):
    features, target = map(standardize_columns, make_regression(70))
    eigenvalues, eigenvectors = np.linalg.eigh(np.exp(-0.3 * cdist(features, features) ** 2))
    kernel_features = eigenvectors * np.sqrt(np.maximum(eigenvalues, 0))
    params = FIXED_PARAMS[algorithm_name] + " gamma=0.3"
    model = fit_dataset(make_dataset(features, target), algorithm_name, params, "rbf", use_quadprog=use_quadprog)
    expected = solve_twin_primal(algorithm_name, kernel_features, target, model.record.params)
    np.testing.assert_allclose(predict_twin_functions(model, features), expected, atol=1e-4)
    assert (model.record.solver == "quadprog") == use_quadprog


@pytest.mark.parametrize(("row_count", "kernel"), [(150, "linear"), (150, "rbf"), (900, "rbf")])
def test_nusvr_matches_libsvm(row_count, kernel):
    features, target = map(standardize_columns, make_regression(row_count, 6))
    expected = NuSVR(kernel=kernel, C=0.5, nu=0.37, gamma=0.3, tol=1e-9).fit(features, target).predict(features)
    params = "c=0.5 nu=0.37" + " gamma=0.3" * (kernel == "rbf")
    model = fit_dataset(make_dataset(features, target), "nusvr", params, kernel)
    np.testing.assert_allclose(model.predict(features).prediction, expected, atol=1e-4 if row_count < 500 else 2e-3)


@pytest.mark.parametrize("row_count", [300, 20_000])
@pytest.mark.parametrize("nu", [0.05, 0.4])
def test_nusvr_nu_bounds_error_and_support_vector_fractions(nu, row_count):
    features, target = make_regression(row_count)
    model = fit_dataset(make_dataset(features, target), "nusvr", f"c=1 nu={nu}")
    lower_bound, upper_bound = predict_twin_functions(model, features)
    assert np.mean((target < lower_bound - 1e-6) | (target > upper_bound + 1e-6)) <= nu
    assert nu <= model.record.support_vector_count / row_count < nu + 0.03


@pytest.mark.parametrize("row_count", [300, 20_000])
@pytest.mark.parametrize("nu", [0.05, 0.4])
def test_nutsvr_nu_bounds_support_vector_fraction(nu, row_count):
    dataset = make_dataset(*make_regression(row_count))
    record = fit_dataset(dataset, "nutsvr", f"c={row_count / 10} reg=1 nu={nu / 2}").record
    assert nu <= record.support_vector_count / row_count < nu + 0.04
    assert (record.solver == "screening") == (row_count > 1000)


@pytest.mark.parametrize("kernel", ["linear", "rbf"])
@pytest.mark.parametrize("tau", [0.1, 0.5, 0.8])
def test_tuned_tsvqr_predicts_requested_quantile(tau, kernel):
    rng = np.random.default_rng(0)
    features = rng.uniform(size=(21_000, 1))
    target = features[:, 0] + (0.5 + features[:, 0]) * rng.exponential(size=21_000)
    model = fit_dataset(make_dataset(features[:1000], target[:1000]), "tsvqr", f"tau={tau} eps=0", kernel)
    assert np.mean(target[1000:] < model.predict(features[1000:]).prediction) == pytest.approx(tau, abs=0.035)
    assert model.record.tuning.metric == "pinball"
    assert "tau" not in model.record.tuning.searched_names
