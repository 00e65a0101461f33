"""Tests of user-defined algorithms, losses and external estimators that are loaded from Python files."""

import shutil
from pathlib import Path

import cvxpy as cp
import numpy as np
import pytest
from primal import standardize_columns
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from support import HOUSES, ROOT, make_param_options, make_regression, parse_csv_columns, write_csv

SOURCE_HEADER = "from dataclasses import dataclass\nimport numpy as np\nfrom tsvr_cli.variant import *\n"
LOG_COSH_SOURCE = """
@dataclass(frozen=True)
class LogCosh(Loss):
    delta: float
    def value(self, z):
        return self.delta * (np.logaddexp(z / self.delta, -z / self.delta) - np.log(2))
    def slope(self, z):
        return np.tanh(z / self.delta)
def make_problem(row_count, c, delta):
    return Problem(ridge=1, free_bias=True, loss=LogCosh(delta), cost=c)
ALGORITHM = single("LC-SVR", make_problem, [parameter("c", [0.1, 1, 10]), parameter("delta", 0.5)])
"""
ASYMMETRIC_SOURCE = """
def make_lower_problem(row_count, c):
    return Problem(ridge=0.5, squares=True, loss=Hinge(), cost=c, outside=0.21)
def make_upper_problem(row_count, c):
    return Problem(ridge=2, free_bias=True, squares=True, loss=SquaredHinge(), cost=c, margin=0.1)
def compute_weights(features, target):
    return 1 + features[:, 0] ** 2, (target > -1) * (2 + np.sin(target))
PARAMETERS = [parameter("c", [0.3, 1, 3], sided=True)]
ALGORITHM = twin("Asymmetric", make_lower_problem, PARAMETERS, upper=make_upper_problem, weigh=compute_weights)
"""


def write_algorithm_file(file_name, source):
    """Write `SOURCE_HEADER` and `source` to `file_name`, and return the argument for --algo."""
    Path(file_name).write_text(SOURCE_HEADER + source)
    return f"./{file_name}"


def solve_primal(make_objective, features):
    """Minimize `make_objective(fitted, penalty, bias)` with CVXPY, and return the fitted values.

    The model is linear in `features`.
    """
    coefficients, bias = cp.Variable(features.shape[1]), cp.Variable()
    objective = make_objective(features @ coefficients + bias, cp.sum_squares(coefficients) / 2, bias)
    cp.Problem(cp.Minimize(objective)).solve(cp.CLARABEL)
    return features @ coefficients.value + bias.value


def fit_and_predict_bounds(tsvr, tmp_path, algorithm_path, *options, row_count=90):
    """Fit and save the model "m", and return the training features, the target and the two predicted bounds.

    `tsvr` fits the algorithm file `algorithm_path` with `options` to a CSV file of `row_count` rows in `tmp_path`.
    """
    features, target = map(standardize_columns, make_regression(row_count))
    path = write_csv(tmp_path / "d.csv", features, target)
    tsvr("fit", path, "-a", algorithm_path, *options, "-o", "m")
    Path(algorithm_path).unlink()  # A saved model must not depend on the algorithm file.
    return features, target, list(parse_csv_columns(tsvr("predict", "m", path, "--bounds").out).values())[1:]


@pytest.mark.parametrize("solver", ["auto", "quadprog"])
def test_asymmetric_algorithm_with_optimized_epsilon_and_weights_matches_primal(tsvr, tmp_path, solver):
    algorithm_path = write_algorithm_file("custom.py", ASYMMETRIC_SOURCE)
    options = *make_param_options("custom.c1=2 c2=0.5"), "--solver", solver
    features, target, actual = fit_and_predict_bounds(tsvr, tmp_path, algorithm_path, *options)
    squared_weights, loss_weights = 1 + features[:, 0] ** 2, (target > -1) * (2 + np.sin(target))
    epsilon = cp.Variable(nonneg=True)

    def make_lower_objective(fitted, penalty, bias):
        loss = 0.21 * loss_weights.sum() * epsilon + loss_weights @ cp.pos(fitted - target - epsilon)
        return (penalty + bias**2 / 2) / 2 + squared_weights @ (fitted - target) ** 2 / 2 + 2 * loss

    def make_upper_objective(fitted, penalty, bias):
        loss = loss_weights @ cp.pos(fitted + target - 0.1) ** 2
        return 2 * penalty + squared_weights @ (fitted + target) ** 2 / 2 + loss / 4

    expected = [solve_primal(make_lower_objective, features), -solve_primal(make_upper_objective, features)]
    np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_custom_loss_with_only_value_and_slope_matches_primal(tsvr, tmp_path):
    algorithm_path = write_algorithm_file("cosh.py", LOG_COSH_SOURCE)
    features, target, actual = fit_and_predict_bounds(tsvr, tmp_path, algorithm_path, "-p", "c=2")

    def make_objective(fitted, penalty, bias):
        return penalty + cp.sum(cp.logistic(4 * (fitted - target)) - 2 * (fitted - target))

    np.testing.assert_allclose(actual, [solve_primal(make_objective, features)] * 2, atol=1e-4)
    assert "LC-SVR model" in tsvr("inspect", "m").out


@pytest.mark.parametrize(("kernel", "row_count"), [("linear", 200), ("learned", 200), ("laplace", 600)])
@pytest.mark.parametrize("source", [LOG_COSH_SOURCE, ASYMMETRIC_SOURCE], ids=["custom loss", "mixed formulations"])
def test_custom_algorithm_is_tuned_and_certified(tsvr, tmp_path, source, kernel, row_count):
    path = write_csv(tmp_path / "d.csv", *make_regression(row_count))
    algorithm_path = write_algorithm_file("custom.py", source)
    report = tsvr("fit", path, "-a", algorithm_path, "-k", kernel, "--interval", 0.8, "-f", "json").json
    assert report["algo"] == "custom"
    assert report["r2"] > 0.7
    assert report["duality_gap"] <= report["gap_tolerance"] <= 1e-6


@pytest.mark.parametrize(
    ("original", "replacement", "expected_message"),
    [
        ("np.tanh(z / self.delta)", "np.tanh(z)", "the loss LogCosh is invalid near z = "),
        ("np.tanh(z / self.delta)", "2 * np.tanh(z / self.delta)", "slope(z) is not the derivative of value(z)"),
        ("return self.delta * (np", "return np.sqrt(abs(z)) + 0 * (np", "value(z) is not convex"),
        (
            "    def slope",
            "    def prox(self, z, step):\n        return z\n    def slope",
            "prox(z, step) is not the proximal operator",
        ),
        (
            "    def slope",
            "    def conjugate(self, slope):\n        return 0 * slope\n    def slope",
            "conjugate(slope) is not the convex conjugate",
        ),
        ("    delta: float", "    delta: float\n    kinks = (Kink(),)", "the sum of kinks differs from value(z)"),
        ("cost=c)", "cost=undefined_name)", "custom.py, line 13: NameError"),
        ("def make_problem(", "def make_problem((", "custom.py, line 12: SyntaxError"),
        ("return Problem(", "return dict(", "make_problem must return a Problem"),
        ("ALGORITHM =", "algorithm =", "must define either ALGORITHM"),
        (
            "0.5)])",
            "0.5)], weigh=lambda features, target: (1, target))",
            "weigh must return weights >= 0 for the loss",
        ),
    ],
)
def test_invalid_algorithm_file_is_rejected(tsvr, original, replacement, expected_message):
    algorithm_path = write_algorithm_file("custom.py", LOG_COSH_SOURCE.replace(original, replacement))
    assert expected_message in tsvr("fit", HOUSES, "-a", algorithm_path, status=1).err


def test_cache_and_workers_use_current_file_content(tsvr, tmp_path):
    algorithm_path = tmp_path / "custom.py"
    shutil.copy(ROOT / "examples/wtsvr.py", algorithm_path)

    def compute_cv_rmse(*options):
        return tsvr("cv", HOUSES, "-a", algorithm_path, "-f", "json", *options).json["results"][0]["rmse"]

    original_rmse = compute_cv_rmse("--cache", "c", "--jobs", 2)
    assert original_rmse == compute_cv_rmse("--jobs", 1)
    algorithm_path.write_text(algorithm_path.read_text().replace("3 * np.median", "0.3 * np.median"))
    modified_rmse = compute_cv_rmse("--cache", "c")
    assert modified_rmse != original_rmse
    assert modified_rmse == compute_cv_rmse()


def test_weighted_tsvr_example_is_robust_to_outliers(tsvr):
    tsvr("generate", "sinc", "--rows", 200, "--noise", "gaussian:0.05", "-o", "d.csv")
    options = "-a", f"{ROOT}/examples/wtsvr.py,tsvr", "-k", "rbf", "--contaminate", 0.15, "-f", "json"
    weighted_result, unweighted_result, _ = tsvr("compare", "d.csv", *options).json["results"]
    assert weighted_result["title"] == "WTSVR"
    assert weighted_result["rmse"] < 0.6 * unweighted_result["rmse"]


@pytest.fixture
def ridge_estimator_path(tsvr):
    """The path of an external estimator file in the working directory that the `tsvr` fixture sets."""
    return write_algorithm_file("ridge.py", "from sklearn.linear_model import Ridge\nMODEL = Ridge(7)\n")


def test_external_estimator_uses_folds_recorded_in_predictions(tsvr, tmp_path, ridge_estimator_path):
    features, target = make_regression(60)
    path = write_csv(tmp_path / "d.csv", features, target)
    options = "-a", f"lstsvr,{ridge_estimator_path}", "-k", "linear,rbf", "--predictions", "p.csv"
    results = tsvr("compare", path, *options, "-o", "m", "-f", "json").json["results"]
    assert [(result["algo"], result["kernel"]) for result in results][1:3] == [("ridge", None), ("lstsvr", "rbf")]
    predictions = parse_csv_columns(Path("p.csv").read_text())
    for fold_number in range(1, 6):
        test_mask = predictions["fold"] == fold_number
        reference_model = make_pipeline(StandardScaler(), Ridge(7)).fit(features[~test_mask], target[~test_mask])
        np.testing.assert_allclose(predictions["ridge"][test_mask], reference_model.predict(features[test_mask]))


def test_fit_rejects_external_estimator(tsvr, ridge_estimator_path):
    assert "only cv and compare" in tsvr("fit", HOUSES, "-a", ridge_estimator_path, status=2).err


def test_external_grid_search_with_categories_is_reproducible_and_reports_params(tsvr):
    search = "GridSearchCV(ExtraTreesRegressor(5), {'max_depth': [1, 6]}, cv=2)"
    imports = "from sklearn.ensemble import *\nfrom sklearn.model_selection import GridSearchCV\n"
    estimator_path = write_algorithm_file("trees.py", f"{imports}MODEL = {search}\n")
    serial_result, parallel_result = (
        tsvr("cv", HOUSES, "-a", estimator_path, "-j", job_count, "-f", "json").json["results"][0]
        for job_count in (1, 2)
    )
    assert serial_result["rmse"] == parallel_result["rmse"]
    assert serial_result["r2"] > 0.6
    assert serial_result["params"] == {"max_depth": 6}


def test_algorithm_file_with_builtin_name_is_rejected(tsvr):
    algorithm_path = write_algorithm_file("TSVR.py", LOG_COSH_SOURCE)
    assert "conflicts with the built-in model tsvr" in tsvr("cv", HOUSES, "-a", algorithm_path, status=2).err


def test_missing_algorithm_file_is_reported(tsvr):
    assert "cannot read the algorithm" in tsvr("cv", HOUSES, "-a", "none.py", status=1).err
