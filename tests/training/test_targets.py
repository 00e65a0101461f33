"""Multi-target fits, whose models must equal those of separate single-target fits."""

from unittest.mock import Mock

import numpy as np
import pandas as pd
import pytest
from support import make_mixed_table, make_regression, parse_csv_columns

from tsvr_cli.api import load
from tsvr_cli.estimators import TBSVR
from tsvr_cli.training import preprocess

TARGET_NAMES = ["y", "b", "c"]


@pytest.fixture
def table(tsvr):
    """The contents of t.csv. Target `c` is missing for one category, so its training rows and categories differ."""
    table = make_mixed_table(150)
    table["b"] = np.sqrt(table["y"]) + np.random.default_rng(1).normal(size=150) / 9
    table["c"] = (-table["y"] + table.iloc[:, 1].fillna(0)).mask(table["kind"] == "Plain")
    table.to_csv("t.csv", index=False)
    return table


def make_single_target_options(target_name):
    """Return the options that select `target_name` and drop the other targets."""
    return "-t", target_name, "--drop", ",".join(name for name in TARGET_NAMES if name != target_name)


def parse_csv_matrix(text):
    return np.column_stack(list(parse_csv_columns(text).values()))


@pytest.mark.parametrize("options", ["", "-a tbsvr --interval 0.8", "-k rbf", "-k laplace"])
def test_multi_target_fit_matches_single_target_fits(tsvr, table, options):
    fit_arguments = "fit", "t.csv", "-f", "json", *options.split()
    reports = tsvr(*fit_arguments, "-t", "y,b", "-t", "c", "-o", "all").json["targets"]
    output_columns = parse_csv_columns(tsvr("predict", "all", "t.csv").out)
    scores = tsvr("score", "all", "t.csv", "-f", "json").json["targets"]
    assert [name for name in output_columns if "prediction" in name] == ["prediction_y", "prediction_b", "prediction_c"]
    for target_name in TARGET_NAMES:
        expected_report = tsvr(*fit_arguments, *make_single_target_options(target_name), "-o", "one").json
        assert expected_report["inputs"] == list(table)[:5]
        assert reports[target_name]["inputs"] == expected_report["inputs"]
        assert reports[target_name]["params"] == expected_report["params"]
        for column_name, expected in parse_csv_columns(tsvr("predict", "one", "t.csv").out).items():
            np.testing.assert_allclose(output_columns[f"{column_name}_{target_name}"], expected, rtol=1e-9)
        assert scores[target_name] == pytest.approx(tsvr("score", "one", "t.csv", "-f", "json").json)


@pytest.fixture
def expected_predictions(tsvr, table):
    """The predictions for t.csv, with a column for each target, of a linear model that is saved as m."""
    tsvr("fit", "t.csv", "-t", "y:c", "-o", "m")
    return parse_csv_matrix(tsvr("predict", "m", "t.csv").out)


@pytest.mark.parametrize("column_count", [5, 8])
def test_multi_target_predict_without_header(tsvr, table, expected_predictions, column_count):
    table.iloc[:, :column_count].to_csv("headerless.csv", index=False, header=False)
    np.testing.assert_allclose(parse_csv_matrix(tsvr("predict", "m", "headerless.csv").out), expected_predictions)


@pytest.mark.filterwarnings("ignore:.*unseen in training:tsvr_cli.errors.TsvrWarning")
def test_multi_target_predict_with_python_api(table, expected_predictions):
    np.testing.assert_allclose(load("m").predict(table), expected_predictions)
    np.testing.assert_allclose(load("m")["c"].predict(table), expected_predictions[:, 2])


def test_multi_target_explain_requires_target_option(tsvr, expected_predictions):
    assert "select one with --target" in tsvr("explain", "m", "t.csv", status=2).err
    actual = parse_csv_columns(tsvr("explain", "m", "t.csv", "-t", "b").out)["prediction"]
    np.testing.assert_allclose(actual, expected_predictions[:, 1])


@pytest.mark.parametrize("split_options", [["--folds", 3], ["--test", "t.csv"]])
def test_multi_target_compare_matches_single_target_runs(tsvr, tmp_path, table, split_options):
    arguments = "compare", "t.csv", "-a", "lstsvr,svr", "-f", "json", *split_options
    output_options = "-o", "m", "--predictions", "p.csv", "--plot", "p.svg", "--cache", "cache"
    report = tsvr(*arguments, "-t", "y,b,c", *output_options).json
    assert "ranks" not in report
    assert load("m").targets == TARGET_NAMES
    assert "t: c" in (tmp_path / "p.svg").read_text()
    held_out = pd.read_csv("p.csv")
    for target_name in TARGET_NAMES:
        actual_rmses = [result["rmse"] for result in report["results"] if result["target"] == target_name]
        expected_results = tsvr(*arguments, *make_single_target_options(target_name)).json["results"]
        assert actual_rmses == pytest.approx([result["rmse"] for result in expected_results])
        svr_errors = held_out[f"svr_{target_name}"] - table[target_name]
        assert np.sqrt(np.mean(svr_errors**2)) == pytest.approx(actual_rmses[1])


def test_multi_target_estimator_matches_separate_fits_with_shared_encoder(monkeypatch):
    features, base_target = make_regression()
    targets = np.column_stack([base_target, base_target**2, -base_target])
    fit_encoder_spy = Mock(wraps=preprocess.fit_encoder)
    monkeypatch.setattr(preprocess, "fit_encoder", fit_encoder_spy)
    model = TBSVR().fit(features, targets)
    assert fit_encoder_spy.call_count == 1
    assert model.predict_bounds(features).shape == (80, 3, 2)
    expected = [TBSVR().fit(features, target).predict(features) for target in targets.T]
    np.testing.assert_allclose(model.predict(features).T, expected)
    np.testing.assert_allclose(features @ model.coef_.T + model.intercept_, model.predict(features))
