"""Tests of outlier removal, level shifts and the detection of missing-value codes."""

import numpy as np
import pandas as pd
import pytest
from support import make_dataset, make_regression, parse_csv_columns, write_csv

from tsvr_cli.preprocessing.outliers import find_extreme_values, remove_outliers


@pytest.mark.parametrize("column_name", ["x1", "y"])
def test_fit_reports_and_removes_outlier(tsvr, tmp_path, column_name):
    features, target = make_regression(300)
    clean_path = write_csv(tmp_path / "clean.csv", features, target)
    (features[:, 1] if column_name == "x1" else target)[7] = 9999
    contaminated_path, rmse_values = write_csv(tmp_path / "d.csv", features, target), []
    for arguments in ([clean_path], [contaminated_path], [contaminated_path, "--keep-extremes"]):
        notes = tsvr("fit", *arguments, "-o", "m").err
        assert (f"9999 in line 9, column '{column_name}'" in notes) == (arguments == [contaminated_path])
        rmse_values.append(tsvr("score", "m", clean_path, "-f", "json").json["rmse"])
    clean_rmse, outlier_removed_rmse, outlier_kept_rmse = rmse_values
    assert outlier_removed_rmse == pytest.approx(clean_rmse, rel=0.01)
    assert outlier_kept_rmse > 1.5 * clean_rmse


@pytest.mark.parametrize("row_count", [40, 5000])
@pytest.mark.parametrize("outliers", [[9999], [-9999], [9999, 9999], [9999, -9999], [1e300]])
def test_find_extreme_values_in_both_tails(row_count, outliers):
    values = np.random.default_rng(0).normal(size=(row_count, 3))
    values[:, 2] = values[:, 2] > 0
    values[10:15] = np.nan
    values[: len(outliers), 1:] = np.array(outliers)[:, None]
    actual = [(column_index, row_indices.tolist()) for column_index, row_indices in find_extreme_values(values)]
    assert actual == [(column_index, [*range(len(outliers))]) for column_index in (1, 2)]


@pytest.mark.parametrize("row_count", [30, 1000])
@pytest.mark.parametrize("distribution", ["lognormal", "pareto", "cauchy", "zero-inflated"])
def test_find_extreme_values_ignores_heavy_tailed_and_zero_inflated_columns(distribution, row_count):
    rng, shape = np.random.default_rng(0), (row_count, 1000)
    values = {
        "lognormal": rng.lognormal(0, 3, shape),
        "pareto": rng.pareto(1, shape),
        "cauchy": rng.standard_cauchy(shape),
        "zero-inflated": rng.lognormal(0, 5, shape) * (rng.random(shape) < 0.1),
    }[distribution]
    assert len(find_extreme_values(values)) <= (0 if distribution == "zero-inflated" else 20)


@pytest.mark.parametrize("column_name", ["x1", "y"])
def test_outliers_are_scored_as_test_rows(tsvr, tmp_path, column_name):
    features, target = make_regression(300)
    (features[:, 1] if column_name == "x1" else target)[7] = 9999
    path = write_csv(tmp_path / "d.csv", features, target)
    result = tsvr("cv", path, "-f", "json", "--predictions", "p.csv").json["results"][0]
    errors = pd.read_csv("p.csv").eval("prediction - actual")
    assert errors.notna().all()
    assert np.sqrt(np.mean(errors.drop(7) ** 2)) < 1
    assert result["rmse"] == pytest.approx(np.sqrt(np.mean(errors**2)))
    assert tsvr("fit", path, "-f", "json").json["cv_rmse"] == pytest.approx(result["rmse"])
    assert "9999 in line 9" in " ".join(tsvr("compare", path).out.split())
    assert "9999" not in tsvr("cv", path, "--protocol", "paper").out


@pytest.mark.parametrize("extreme_count", [1, 2, 3])
@pytest.mark.parametrize("feature_kind", ["indicator", "category", "quantity"])
def test_fit_keeps_extreme_targets_explained_by_feature(tsvr, feature_kind, extreme_count):
    rng, is_extreme = np.random.default_rng(0), np.arange(300) < extreme_count
    table = pd.DataFrame({"x": rng.normal(size=300)})
    table["cause"] = {
        "indicator": is_extreme * 1,
        "category": np.where(is_extreme, "bulk", rng.choice(["shop", "web"], 300)),
        "quantity": np.where(is_extreme, 500, rng.uniform(1, 3, 300)),
    }[feature_kind]
    table["y"] = 100 + table["x"] + (2 * table["cause"] if feature_kind == "quantity" else 1000 * is_extreme)
    table.to_csv("d.csv", index=False)
    assert "Outliers" not in tsvr("fit", "d.csv", "-o", "m").err
    assert tsvr("score", "m", "d.csv", "-f", "json").json["rmse"] < 2


def test_remove_outliers_keeps_extreme_targets_explained_by_two_features():
    rng = np.random.default_rng(0)
    features = np.column_stack([rng.normal(size=300), np.arange(300) < 40, np.arange(300) >= 37])
    target = rng.normal(size=300) + 1000 * features[:, 1] * features[:, 2]
    assert remove_outliers(make_dataset(features, target))[1] == ()


def test_remove_outliers_with_sentinel_value_in_feature_and_target():
    features, target = make_regression(100)
    features[5, 0] = target[5] = 9999
    cleaned_dataset, outliers = remove_outliers(make_dataset(features, target))
    assert [outlier.column.name for outlier in outliers] == ["x0", "y"]
    assert len(cleaned_dataset) == 99


def test_remove_outliers_detection_rate_at_random_rows():
    detection_results = []
    for seed in range(100):
        rng = np.random.default_rng(seed)
        features = np.column_stack([rng.normal(size=(200, 5)), rng.integers(3, size=(200, 3))])
        target = rng.normal(size=200)
        outlier_count = 1 + seed % 3
        target[rng.choice(200, outlier_count, replace=False)] = rng.uniform(1e4, 2e4, outlier_count)
        detection_results.append(len(remove_outliers(make_dataset(features, target))[1]) == outlier_count)
    assert np.mean(detection_results) >= 0.95


def write_daily_series(values):
    pd.DataFrame({"date": pd.date_range("2022-01-01", periods=len(values)), "y": values}).to_csv("d.csv", index=False)


@pytest.mark.parametrize("options", ["", "-k rbf", "--transform log"])
@pytest.mark.parametrize("shifted_step_count", [1, 3, 20])
def test_forecasts_follow_level_shift_at_end_of_series(tsvr, shifted_step_count, options):
    is_shifted = np.arange(400) >= 400 - shifted_step_count
    write_daily_series(100 + np.random.default_rng(0).normal(size=400) + 200 * is_shifted)
    assert "Level shift" in tsvr("fit", "d.csv", "--order", "date", *options.split(), "-o", "m").out
    for input_paths in ([], ["d.csv"]):
        date, forecast = tsvr("predict", "m", *input_paths, "--horizon", 3).out.splitlines()[-1].split(",")
        assert date == "2023-02-07"
        assert float(forecast) == pytest.approx(300, abs=6)
    assert parse_csv_columns(tsvr("predict", "m", "d.csv").out)["prediction"][50:300] == pytest.approx(100, abs=4)


def test_fit_removes_outlier_before_end_of_series(tsvr):
    write_daily_series(100 + np.random.default_rng(0).normal(size=400) + 9000 * (np.arange(400) == 396))
    assert "line 398" in tsvr("fit", "d.csv", "--order", "date", "-o", "m").err
    assert float(tsvr("predict", "m", "--horizon", 1).out.split(",")[-1]) == pytest.approx(100, abs=2)


@pytest.mark.parametrize(("column_name", "missing_code"), [("y", -200), ("y", 999), ("x1", -999), ("x1", 99.9)])
def test_fit_rejects_undeclared_missing_value_code(tsvr, tmp_path, column_name, missing_code):
    features, target = make_regression(300)
    (features[:, 1] if column_name == "x1" else target)[:15] = missing_code
    path = write_csv(tmp_path / "d.csv", features, target)
    assert f"--na {missing_code}" in tsvr("fit", path, status=1).err
    assert tsvr("fit", path, "--na", missing_code, "-f", "json").json["cv_rmse"] < 1
    assert tsvr("fit", path, "--keep-extremes", "-f", "json").json["rows"] == 300
