"""Tests that the remarks, notes and scores in reports are accurate."""

import numpy as np
import pandas as pd
import pytest
from support import HOUSES, WAVE, compute_rmse, make_param_options, make_regression, parse_csv_columns, write_csv

from tsvr_cli.evaluation import tasks
from tsvr_cli.evaluation.results import FoldResult, Result
from tsvr_cli.selection.splits import Split
from tsvr_cli.training.fit import fit_model


def normalize_whitespace(text):
    return " ".join(text.split())


def test_fit_remarks_with_and_without_target_outlier(tsvr, tmp_path):
    features, target = make_regression(25)
    path = tmp_path / "d.csv"
    report = normalize_whitespace(tsvr("fit", write_csv(path, features, target)).out)
    assert "CV R²" in report
    assert "seed 0" in report
    assert "the mean" not in report
    assert "check" not in report

    target[9] += 25 * target.std()
    report = normalize_whitespace(tsvr("fit", write_csv(path, features, target)).out)
    assert "no better than predicting the mean" in report
    assert "comes from line 11; check that row" in report


@pytest.mark.parametrize("seed", range(5))
def test_fit_suggests_learned_kernel_only_for_nonlinear_target(tsvr, tmp_path, seed):
    rng, row_count = np.random.default_rng(seed), 20 * 3**seed
    features, noise = rng.normal(size=(row_count, 3)), 0.3 * rng.normal(size=row_count)
    linear_path = write_csv(tmp_path / "d.csv", features, features[:, 0] + noise)
    assert "learned" not in tsvr("fit", linear_path).out
    nonlinear_path = write_csv(tmp_path / "d.csv", features, features[:, 0] + 2 * np.abs(features[:, 1]) + noise)
    assert "--kernel learned is likely to give" in normalize_whitespace(tsvr("fit", nonlinear_path).out)


def test_compare_marks_no_best_model_when_baseline_is_better(tsvr, tmp_path):
    rng = np.random.default_rng(0)
    paths = [write_csv(tmp_path / f"{name}.csv", rng.normal(size=(40, 20)), rng.normal(size=40)) for name in "ab"]
    options = "-a", "lstsvr,tbsvr", *make_param_options("c=10 reg=0.01")
    single_file_report = tsvr("compare", paths[0], *options).out
    assert "*" not in single_file_report
    assert "No model outperforms the baseline that predicts the mean" in single_file_report
    score_tables, _ = tsvr("compare", *paths, *options).out.split("Rank by", 1)
    assert "*" not in score_tables
    assert not any(result["best"] for result in tsvr("compare", paths[0], *options, "-f", "json").json["results"])


def test_cv_remarks_with_date_and_constant_columns(tsvr, tmp_path):
    dates = pd.date_range("2024-01-01", periods=80).strftime("%Y-%m-%d")
    path = write_csv(tmp_path / "d.csv", *make_regression(), day=dates, site=[7] * 80)
    result = tsvr("cv", path, "--seed", 3)
    assert "--order day" in normalize_whitespace(result.out)
    assert "seed 3" in result.out
    assert "Constant features, which have no effect on the model: site." in result.err
    assert "--order" not in tsvr("cv", path, "--order", "day").out


def test_predict_reports_crossing_bounds(tsvr):
    tsvr("fit", WAVE, "-a", "tpisvr", *make_param_options("c=100 nu=90"), "-o", "m")
    assert "lower_bound exceeds upper_bound in 300 rows" in tsvr("predict", "m", WAVE, "--bounds").err
    assert not tsvr("predict", "m", WAVE).err


def test_modal_params_use_median_when_all_folds_differ():
    folds = tuple(FoldResult(Split(np.arange(1)), 1, np.zeros(1), None, {"c": c}) for c in (64.0, 1.0, 8.0, 4.0, 16.0))
    assert Result(None, "svr", "linear", "svr", "SVR", folds=folds).modal_params == {"c": 8}


def test_fold_exception_traceback_requires_environment_variable(tsvr, monkeypatch):
    def fit_or_raise(dataset, config, fit_cache):
        if config.algorithm.name == "svr":
            raise KeyError("missing")
        return fit_model(dataset, config, fit_cache)

    monkeypatch.setattr(tasks, "fit_model", fit_or_raise)
    assert "in fit_or_raise" not in tsvr("compare", WAVE, "-j", 1, status=1).err
    monkeypatch.setenv("TSVR_TRACEBACK", "1")
    with pytest.raises(ValueError, match="KeyError") as exception_info:
        tsvr("compare", WAVE, "-j", 1, status=1)
    assert "incomplete" in str(exception_info.value)
    # The next command returns the captured stderr of the command that raised.
    assert "in fit_or_raise" in tsvr("--version").err


def test_score_matches_predict_output(tsvr, tmp_path):
    tsvr("fit", HOUSES, "--interval", 0.8, "-o", "m")
    frame, output_columns = pd.read_csv(HOUSES), parse_csv_columns(tsvr("predict", "m", HOUSES).out)
    predictions, interval_low, interval_high = (values[1:] for values in output_columns.values())
    target = frame.price[1:]
    frame.assign(price=target).iloc[:, ::-1].to_csv("test.csv", index=False)
    result = tsvr("score", "m", "test.csv", "-f", "json", "--plot", "f.svg")
    expected = {
        "rows": 399,
        "rmse": compute_rmse(predictions, target),
        "mae": np.mean(abs(predictions - target)),
        "r2": 1 - compute_rmse(predictions, target) ** 2 / target.var(ddof=0),
        "coverage": np.mean((interval_low <= target) & (target <= interval_high)),
        "width": np.mean(interval_high - interval_low),
    }
    assert {name: result.json[name] for name in expected} == pytest.approx(expected)
    assert "1 row with a missing target" in result.err
    assert "residual" in (tmp_path / "f.svg").read_text()
    weighted_mae = tsvr("score", "m", "test.csv", "--weights", "rooms", "-f", "json").json["mae"]
    assert weighted_mae == pytest.approx(np.average(abs(predictions - target), weights=frame.rooms[1:]))


@pytest.fixture
def unit_suffix_model(tsvr, tmp_path):
    """Return the path of a model fitted on d.csv, whose target values have the suffix "kg"."""
    (tmp_path / "d.csv").write_text("x,y\n" + "".join(f"{x},{2 * x + x % 2} kg\n" for x in range(20)))
    tsvr("fit", "d.csv", "-o", "m")
    return "m"


def test_score_parses_target_with_unit_suffix(tsvr, unit_suffix_model):
    assert tsvr("score", unit_suffix_model, "d.csv", "-f", "json").json["rmse"] == pytest.approx(0.5, abs=0.01)


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [("x\n1\n", "missing 1 column"), ("1\n2\n", "by position"), ("x,y\n1,\n", "the target 'y' has no values")],
)
def test_score_without_target(tsvr, tmp_path, unit_suffix_model, text, expected_message):
    (tmp_path / "new.csv").write_text(text)
    assert expected_message in tsvr("score", unit_suffix_model, "new.csv", status=1).err
