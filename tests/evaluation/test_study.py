"""Tests of nested cross-validation and of --protocol paper."""

import numpy as np
import pytest
from scipy import stats
from support import fit_dataset, make_dataset, make_param_options, make_regression, parse_csv_columns, write_csv

from tsvr_cli.selection.splits import make_splits


def test_weighted_cv_matches_manual_loop(tsvr, tmp_path):
    features, target = make_regression()
    weights = np.random.default_rng(0).uniform(0.5, 3, len(target))
    dataset, expected = make_dataset(features, target, weights=weights), np.empty(len(target))
    for split in make_splits(dataset, 4, seed=3):
        model = fit_dataset(dataset.take(split.compute_train_indices(dataset)), "tbsvr", seed=3)
        expected[split.test_indices] = model.predict(features[split.test_indices]).prediction
    path = write_csv(tmp_path / "d.csv", features, target, w=weights)
    options = "-a", "tbsvr", "--folds", 4, "--seed", 3, "--weights", "w", "--predictions", "p.csv", "-f", "json"
    (result,) = tsvr("cv", path, *options).json["results"]
    np.testing.assert_allclose(parse_csv_columns((tmp_path / "p.csv").read_text())["prediction"], expected)

    target_mean = np.average(target, weights=weights)
    sse, sst, ssr = (
        np.average(differences**2, weights=weights)
        for differences in (expected - target, target - target_mean, expected - target_mean)
    )
    expected_scores = {
        "rmse": sse**0.5,
        "mae": np.average(abs(expected - target), weights=weights),
        "r2": 1 - sse / sst,
        "sse_sst": sse / sst,
        "ssr_sst": ssr / sst,
    }
    assert {name: result[name] for name in expected_scores} == pytest.approx(expected_scores)


@pytest.mark.parametrize("kernel", ["linear", "rbf", "learned"])
def test_cv_has_no_leakage_from_test_rows(tsvr, tmp_path, kernel):
    features, target = make_regression()
    test_indices = make_splits(make_dataset(features, target), 2)[0].test_indices

    def predict_first_test_row():
        path = write_csv(tmp_path / "d.csv", features, target)
        tsvr("cv", path, "-k", kernel, "--folds", 2, "--interval", 0.8, "--predictions", "p.csv")
        held_out = parse_csv_columns((tmp_path / "p.csv").read_text())
        return [column[test_indices[0]] for name, column in held_out.items() if name != "actual"]

    original_outputs = predict_first_test_row()
    features[test_indices[1:]] *= 7
    target[test_indices] += 100
    assert original_outputs == pytest.approx(predict_first_test_row(), rel=1e-9)


@pytest.mark.parametrize("kernel", ["linear", "rbf", "learned"])
def test_compare_r2_on_pure_noise(tsvr, tmp_path, kernel):
    r2_scores = []
    for seed in range(3):
        rng = np.random.default_rng(seed)
        path = write_csv(tmp_path / "d.csv", rng.normal(size=(100, 30)), rng.normal(size=100))
        r2_scores += [result["r2"] for result in tsvr("compare", path, "-k", kernel, "-f", "json").json["results"]]
    assert np.mean(r2_scores) < 0
    assert max(r2_scores) < 0.1


def test_compare_with_rows_sorted_by_target(tsvr, tmp_path):
    features, target = make_regression(300)

    def compute_errors(row_indices):
        path = write_csv(tmp_path / "d.csv", features[row_indices], target[row_indices])
        return [result["rmse"] for result in tsvr("compare", path, "-f", "json").json["results"]]

    assert compute_errors(np.argsort(target)) == pytest.approx(compute_errors(np.arange(300)), rel=0.04)


def test_cv_with_leave_one_out(tsvr, tmp_path):
    path = write_csv(tmp_path / "d.csv", *make_regression(30))
    (result,) = tsvr("cv", path, "--folds", "loo", "-f", "json").json["results"]
    assert [fold["test_rows"] for fold in result["folds"]] == [1] * 30
    assert result["folds"][0]["r2"] is None


def test_cv_with_repeats(tsvr, tmp_path):
    path = write_csv(tmp_path / "d.csv", *make_regression(30))
    (result,) = tsvr("cv", path, "--repeats", 3, "-f", "json").json["results"]
    assert len({fold["rmse"] for fold in result["folds"]}) == 15


def test_ordered_cv_excludes_untested_rows(tsvr, tmp_path):
    features, target = make_regression(60)
    days = np.random.default_rng(0).permutation(60)
    target[7] = np.nan
    path = write_csv(tmp_path / "d.csv", features, target, day=days)
    (result,) = tsvr("cv", path, "--order", "day", "--predictions", "p.csv", "-f", "json").json["results"]
    predictions = parse_csv_columns((tmp_path / "p.csv").read_text())["prediction"]
    is_missing = np.isnan(predictions)
    assert is_missing[7]
    assert is_missing.sum() == 11
    assert days[is_missing & ~np.isnan(target)].max() < days[~is_missing].min()
    assert result["rmse"] == pytest.approx(np.sqrt(np.nanmean((predictions - target) ** 2)))


def test_compare_statistics_match_held_out_predictions(tsvr, tmp_path):
    features, target = make_regression(100)
    path, splits = write_csv(tmp_path / "d.csv", features, target), make_splits(make_dataset(features, target), 5)
    options = "-a", "lstsvr,svr", "--interval", 0.8, "--predictions", "p.csv", "-f", "json"
    lstsvr_result, svr_result, _ = tsvr("compare", path, *options).json["results"]
    held_out = parse_csv_columns((tmp_path / "p.csv").read_text())
    lstsvr_fold_mse, svr_fold_mse = (
        [np.mean((held_out[algorithm_name] - target)[split.test_indices] ** 2) for split in splits]
        for algorithm_name in ("lstsvr", "svr")
    )
    assert lstsvr_result["rmse_sd"] == pytest.approx(np.std(np.sqrt(lstsvr_fold_mse), ddof=1))
    interval_widths = held_out["lstsvr_interval_high"] - held_out["lstsvr_interval_low"]
    assert lstsvr_result["width"] == pytest.approx(np.mean(interval_widths))
    corrected_t_statistic = abs(stats.ttest_rel(lstsvr_fold_mse, svr_fold_mse).statistic) / np.sqrt(1 + 5 / 4)
    p_value = lstsvr_result["p_against_best"] or svr_result["p_against_best"]
    assert p_value == pytest.approx(2 * stats.t.sf(corrected_t_statistic, 4))
    for split in splits:
        np.testing.assert_allclose(held_out["mean"][split.test_indices], np.delete(target, split.test_indices).mean())


@pytest.mark.parametrize(("algorithm_name", "fixed_params"), [("lstsvr", ""), ("tpisvr", "nu=2")])
def test_paper_protocol_reports_minimum_grid_error(tsvr, tmp_path, algorithm_name, fixed_params):
    path = write_csv(tmp_path / "d.csv", *make_regression(50))
    cv_arguments = "cv", path, "-a", algorithm_name, *make_param_options(fixed_params)
    grid_errors = [
        tsvr(*cv_arguments, "-p", f"c={c}", "-f", "json").json["results"][0]["rmse"] for c in (4, 16, 64, 256)
    ]
    paper_arguments = *cv_arguments, "-p", "c=4,16,64,256", "--protocol", "paper"
    report = tsvr(*paper_arguments, "-f", "json").json
    assert report["results"][0]["rmse"] == pytest.approx(min(grid_errors))
    assert report["optimistic"]
    assert "optimistic" in tsvr(*paper_arguments).out


def test_paper_protocol_uses_fixed_svr_epsilon(tsvr, tmp_path):
    path = write_csv(tmp_path / "d.csv", *make_regression(40))
    options = "-a", "svr", "-k", "rbf", "-p", "c=1,4", "-p", "gamma=0.1", "--protocol", "paper", "-f", "json"
    (result,) = tsvr("cv", path, *options).json["results"]
    assert result["grid"]["eps"] == [0.1]
    assert result["params"]["eps"] == 0.1
