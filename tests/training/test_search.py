"""The hyperparameter search: its scores, constraints, grouping and subsampling."""

from dataclasses import replace
from itertools import product

import numpy as np
import pytest
from primal import standardize_columns
from sklearn.linear_model import Ridge
from sklearn.model_selection import LeaveOneOut, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from support import compute_rmse, fit_dataset, make_dataset, make_regression, write_csv

from tsvr_cli.selection.splits import make_splits


def make_grouped_noise():
    """Return the features, the pure noise target and the group IDs of 60 groups of 4 near-duplicate rows."""
    rng = np.random.default_rng(0)
    groups = np.arange(60).repeat(4)
    features = rng.normal(size=(60, 3))[groups] + 1e-3 * rng.normal(size=(240, 3))  # jitter avoids exact duplicates
    return features, rng.normal(size=60)[groups], groups


def compute_cv_rmse(dataset, splits, algorithm, params):
    """Return the pooled test RMSE of a separate fit of `algorithm` with `params` on each of `splits` of `dataset`."""
    predictions, targets = [], []
    for split in splits:
        model = fit_dataset(dataset.take(split.compute_train_indices(dataset)), algorithm, params)
        predictions.append(model.predict(dataset.features[split.test_indices]).prediction)
        targets.append(dataset.target[split.test_indices])
    return compute_rmse(np.concatenate(predictions), np.concatenate(targets))


@pytest.mark.parametrize("command", ["fit", "cv"])
def test_optimum_at_range_boundary_is_reported(tsvr, tmp_path, command):
    path = write_csv(tmp_path / "d.csv", *make_regression())
    assert "boundary of its search range" in tsvr(command, path, "-p", "c=2^-12..2^-9").out


def test_interior_optimum_has_no_boundary_remark(tsvr, tmp_path):
    assert "boundary" not in tsvr("fit", write_csv(tmp_path / "d.csv", *make_regression())).out


def test_search_score_matches_leave_one_out_refits():
    features, target = make_regression(40, 20, noise=4)
    record = fit_dataset(make_dataset(features, target)).record
    reference = make_pipeline(StandardScaler(), Ridge(1 / record.params["c1"]))
    expected_rmse = compute_rmse(cross_val_predict(reference, features, target, cv=LeaveOneOut()), target)
    assert record.tuning.rmse == pytest.approx(expected_rmse, rel=0.005)
    assert record.tuning.r2 == pytest.approx(1 - expected_rmse**2 / target.var(), abs=0.005)


def test_grid_search_matches_separate_cross_validations():
    dataset = make_dataset(*make_regression(60))
    splits = make_splits(dataset, 5)
    rmse_by_params = {
        (c1, c2): compute_cv_rmse(dataset, splits, "tsvr", f"c1={c1} c2={c2}")
        for c1, c2 in product((0.1, 10), (0.03, 1, 30))
    }
    record = fit_dataset(dataset, "tsvr", "c1=0.1,10 c2=0.03,1,30", search="grid").record
    assert record.tuning.candidate_count == 6
    assert record.tuning.rmse == pytest.approx(rmse_by_params[record.params["c1"], record.params["c2"]], rel=1e-5)
    assert record.tuning.rmse <= min(rmse_by_params.values()) * 1.001


@pytest.mark.parametrize("search", ["auto", "grid"])
def test_search_constrains_c_above_fixed_nu(search):
    model = fit_dataset(make_dataset(*make_regression()), "tpisvr", "nu=5000", search=search)
    assert model.record.params["c1"] > 5000


@pytest.mark.parametrize("kernel", ["rbf", "learned"])
def test_cv_with_groups_prevents_leakage(tsvr, tmp_path, kernel):
    features, target, groups = make_grouped_noise()
    path = write_csv(tmp_path / "d.csv", features, target, site=groups)
    ungrouped_r2, grouped_r2 = (
        tsvr("cv", path, "-k", kernel, option, "site", "-f", "json").json["results"][0]["r2"]
        for option in ("--drop", "--group")
    )
    assert ungrouped_r2 > 0.6
    assert grouped_r2 < 0.05


@pytest.mark.parametrize("algorithm", ["lstsvr", "svr"])
def test_search_with_groups_prevents_leakage(algorithm):
    features, target, groups = make_grouped_noise()
    dataset = make_dataset(features, target)
    ungrouped_rmse = fit_dataset(dataset, algorithm, kernel="rbf").record.tuning.rmse
    grouped_rmse = fit_dataset(replace(dataset, groups=groups), algorithm, kernel="rbf").record.tuning.rmse
    assert ungrouped_rmse < 0.5 * target.std()
    assert grouped_rmse > 0.85 * target.std()


def test_large_dataset_is_tuned_on_sample_and_certified_on_all_rows():
    record = fit_dataset(make_dataset(*make_regression(40_000)), "tbsvr").record
    assert "30,000 sampled rows" in record.tuning.scheme
    assert record.row_count == 40_000
    assert record.solver == "screening"
    assert record.duality_gap < 1e-9


def test_high_dimensional_fit_in_row_space_matches_ridge():
    features, target = make_regression(30, 20_000)
    model = fit_dataset(make_dataset(features, target), "lstsvr", "c1=2 c2=2 eps1=0.1 eps2=0.1", memory=2**28)
    test_features = features + np.random.default_rng(0).normal(size=features.shape)
    reference = Ridge(0.5).fit(standardize_columns(features), target)
    expected = reference.predict((test_features - features.mean(axis=0)) / features.std(axis=0))
    np.testing.assert_allclose(model.predict(test_features).prediction, expected, rtol=1e-7)
