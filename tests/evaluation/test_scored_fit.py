"""Tests of the cross-validation error that `fit` reports."""

import numpy as np
import pytest
from support import make_regression, write_csv


@pytest.mark.parametrize("options", ["", "-k rbf", "-k learned", "-a tbsvr --seed 3", "--folds 4"])
def test_fit_reports_nested_error_on_small_data(tsvr, tmp_path, options):
    path = write_csv(tmp_path / "d.csv", *make_regression(70, 6))
    fit_report = tsvr("fit", path, *options.split(), "-f", "json").json
    cv_result = tsvr("cv", path, *options.split(), "-f", "json").json["results"][0]
    assert fit_report["tuning"]["nested"]
    assert fit_report["cv_rmse"] == pytest.approx(cv_result["rmse"])
    assert fit_report["r2"] == pytest.approx(cv_result["r2"])
    assert fit_report["bias"] == pytest.approx(cv_result["bias"])


def test_fit_reports_low_r2_on_noise(tsvr, tmp_path):
    rng = np.random.default_rng(0)
    path = write_csv(tmp_path / "d.csv", rng.normal(size=(60, 20)), rng.normal(size=60))
    assert tsvr("fit", path, "-k", "learned", "-f", "json").json["r2"] < 0.02


def test_fit_reports_search_error_on_large_data(tsvr, tmp_path):
    path = write_csv(tmp_path / "d.csv", *make_regression(3000))
    fit_report = tsvr("fit", path, "-f", "json").json
    cv_result = tsvr("cv", path, "-f", "json").json["results"][0]
    assert not fit_report["tuning"]["nested"]
    assert fit_report["cv_rmse"] == pytest.approx(cv_result["rmse"], rel=0.01)


def test_log_transform_error_with_contamination(tsvr, tmp_path):
    features, target = make_regression()
    path = write_csv(tmp_path / "d.csv", features, np.exp(target / 5))
    assert "--contaminate" in tsvr("cv", path, "--transform", "log", "--contaminate", 0.2, status=1).err
