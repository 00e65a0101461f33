"""Tests of categorical encoding and missing-value imputation."""

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import Ridge
from support import HOUSES, compute_rmse, parse_csv_columns


def make_shop_table(row_count, category_count, seed):
    """Return a table of `row_count` rows whose categorical feature `shop` is drawn from `category_count` categories.

    The effects of the categories are the same for every `seed`.
    """
    rng = np.random.default_rng(seed)
    shop_codes, numeric_feature = rng.integers(category_count, size=row_count), rng.normal(size=row_count)
    shop_effects = 4 * np.random.default_rng(0).normal(size=category_count)[shop_codes]
    target = shop_effects + 2 * numeric_feature + 0.5 * rng.normal(size=row_count)
    return pd.DataFrame({"shop": [f"s{code}" for code in shop_codes], "x": numeric_feature, "y": target})


def fit_and_score(tsvr, train_table, test_table, *options):
    """Return the JSON reports of the `tsvr` commands `fit` on `train_table` and `score` on `test_table`."""
    train_table.to_csv("train.csv", index=False)
    test_table.to_csv("test.csv", index=False)
    fit_report = tsvr("fit", "train.csv", "-o", "m", "-f", "json", *options).json
    return fit_report, tsvr("score", "m", "test.csv", "-f", "json").json


def test_predict_with_missing_values_unseen_category_and_extrapolation(tsvr, tmp_path):
    tsvr("fit", HOUSES, "-o", "m")
    (tmp_path / "new.csv").write_text(
        "area,rooms,age,distance,district,door_number\nNA,?,,,moon,\n9000,3,1,2,hills,4\n"
    )
    result = tsvr("predict", "m", "new.csv")
    assert parse_csv_columns(result.out)["prediction"][0] == pytest.approx(pd.read_csv(HOUSES).price.mean())
    assert "moon" in result.err
    assert "Extrapolation in 1 row: 'area' is 9000" in result.err
    assert not tsvr("predict", "m", HOUSES).err
    assert not tsvr("predict", "m", "new.csv", "-q").err


@pytest.mark.parametrize("algorithm_name", ["lstsvr", "tsvr", "svr"])
@pytest.mark.parametrize(("row_count", "category_count"), [(300, 100), (6000, 600)])
def test_high_cardinality_feature_matches_one_hot_ridge(tsvr, row_count, category_count, algorithm_name):
    train_table, test_table = make_shop_table(row_count, category_count, 1), make_shop_table(2000, category_count, 2)
    fit_report, score_report = fit_and_score(tsvr, train_table, test_table, "-a", algorithm_name)
    one_hot_features = pd.get_dummies(pd.concat([train_table, test_table]).drop(columns="y")).to_numpy(float)
    reference_model = Ridge(0.05).fit(one_hot_features[:row_count], train_table.y)
    reference_rmse = compute_rmse(reference_model.predict(one_hot_features[row_count:]), test_table.y)
    assert score_report["rmse"] < 1.08 * reference_rmse
    assert fit_report["cv_rmse"] > 0.5


def test_uninformative_high_cardinality_feature_does_not_overfit(tsvr):
    train_table, test_table = (
        make_shop_table(3000, 1000, seed).assign(y=lambda table: table.x + np.sin(1e4 * table.x)) for seed in (1, 2)
    )
    fit_report, score_report = fit_and_score(tsvr, train_table, test_table)
    noise_std = 0.5**0.5
    assert fit_report["cv_rmse"] == pytest.approx(noise_std, rel=0.03)
    assert score_report["rmse"] == pytest.approx(noise_std, rel=0.03)


@pytest.mark.parametrize("column_name", ["x", "shop"])
def test_fit_learns_informative_missingness(tsvr, column_name):
    def make_incomplete_table(seed):
        table, is_missing = make_shop_table(600, 3, seed), np.arange(600) % 4 == 0
        target = table.y.mask(is_missing, 30 + 2 * table.x * (column_name != "x"))
        return table.assign(**{column_name: table[column_name].mask(is_missing)}, y=target)

    options = ["--drop", "shop"] if column_name == "x" else []
    _, score_report = fit_and_score(tsvr, make_incomplete_table(1), make_incomplete_table(2), *options)
    assert score_report["r2"] > 0.95
