"""Bounds on predictions, bias, and extrapolation outside the training range."""

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from support import compute_rmse, fit_dataset, make_dataset, parse_csv_columns, write_csv

from tsvr_cli.api import load
from tsvr_cli.errors import TsvrWarning
from tsvr_cli.estimators import LSTSVR

EXTERNAL_SVR_SOURCE = 'from sklearn.svm import SVR\nMODEL = SVR(kernel="linear", C=1, epsilon=0.1, tol=1e-6)\n'


def make_replicated_linear_data(min_target):
    """Return six replicates of five equally spaced targets from `min_target`, with target = 50 * feature."""
    target = np.repeat(min_target + 10.0 * np.arange(5), 6)
    return (target / 50 + 0.001 * np.random.default_rng(0).normal(size=30))[:, None], target


def make_censored_data(row_count=300, lower_bound=0.0, seed=0):
    """Return `row_count` rows of features and a linear target left-censored at `lower_bound`, generated from `seed`."""
    rng = np.random.default_rng(seed)
    features = rng.normal(size=(row_count, 2))
    return features, lower_bound + np.maximum(features[:, 0] + 0.3 * rng.normal(size=row_count), 0)


def make_quadratic_data():
    rng = np.random.default_rng(0)
    x = rng.uniform(0, 10, 200)
    return x[:, None], x**2 + 0.1 * rng.normal(size=200)


@pytest.mark.parametrize("min_target", [0, 10])
@pytest.mark.parametrize("kernel", ["linear", "poly", "learned"])
def test_replicated_linear_data_extrapolates_without_clipping(kernel, min_target):
    x = np.array([-0.1, 0, 0.1, 0.5, 1.2, 5])
    result = fit_dataset(make_dataset(*make_replicated_linear_data(min_target)), kernel=kernel).predict(x[:, None])
    np.testing.assert_allclose(result.prediction, 50 * x, rtol=0.02, atol=0.5)
    assert not result.clipped.any()


def test_poly_kernel_extrapolates_quadratic_target():
    x = np.array([13, 14.5, 30])
    result = fit_dataset(make_dataset(*make_quadratic_data()), kernel="poly").predict(x[:, None])
    np.testing.assert_allclose(result.prediction, x**2, rtol=0.005)


@pytest.mark.parametrize("kernel", ["poly", "learned"])
def test_extrapolation_is_bounded_on_small_noisy_data(kernel):
    for seed in range(8):
        rng = np.random.default_rng(seed)
        features = rng.lognormal(0, 1, (40, 2))
        target = np.exp(np.tanh(features[:, 0]) + 0.4 * rng.normal(size=40))
        model = fit_dataset(make_dataset(features, target), kernel=kernel)
        result = model.predict(1.5 * features.max(axis=0, keepdims=True))
        assert abs(result.prediction[0] - target.mean()) < 3 * np.ptp(target)


def test_damping_is_reported_and_exported(tsvr, tmp_path):
    rng = np.random.default_rng(0)
    features = rng.normal(size=(60, 1))
    write_csv(tmp_path / "train.csv", features, features[:, 0] ** 2 + rng.normal(size=60))
    (tmp_path / "new.csv").write_text("x0\n0\n30\n")
    tsvr("fit", "train.csv", "-k", "poly", "-o", "m")
    tsvr("fit", "train.csv", "-k", "poly", "--clip", "none", "-o", "undamped")
    tsvr("export", "m", "-o", "m.onnx")
    result = tsvr("predict", "m", "new.csv")
    damped_predictions = parse_csv_columns(result.out)["prediction"]
    onnx_predictions = onnxruntime.InferenceSession("m.onnx").run(None, {"x0": np.array([[0.0], [30]])})[0]
    assert "Damped the prediction of 'y' in 1 row" in result.err
    assert damped_predictions[1] < 50
    assert parse_csv_columns(tsvr("predict", "undamped", "new.csv").out)["prediction"][1] > 400
    np.testing.assert_allclose(onnx_predictions.ravel(), damped_predictions)


@pytest.mark.parametrize("kernel", ["linear", "rbf", "learned"])
def test_censored_target_is_clipped_at_zero(kernel):
    features, target = make_censored_data(900)
    model = fit_dataset(make_dataset(features[:300], target[:300]), kernel=kernel, interval_level=0.9)
    result = model.predict(features[300:])
    assert result.prediction.min() == 0
    assert result.interval_low.min() == 0
    assert np.mean((result.interval_low <= target[300:]) & (target[300:] <= result.interval_high)) > 0.86
    assert (result.interval_high - result.interval_low).min() > 0.02


@pytest.mark.parametrize("lower_bound", [-3, 70])
def test_nonzero_bound_is_not_inferred(lower_bound):
    model = fit_dataset(make_dataset(*make_censored_data(lower_bound=lower_bound)))
    assert np.isinf(model.prediction_bounds).all()


def test_predict_and_score_count_clipped_rows(tsvr, tmp_path):
    path = write_csv(tmp_path / "d.csv", *make_censored_data())
    tsvr("fit", path, "--clip", "none", "-o", "unclipped")
    tsvr("fit", path, "-o", "m")
    negative_count = (parse_csv_columns(tsvr("predict", "unclipped", path).out)["prediction"] < 0).sum()
    expected = f"Clipped the prediction of 'y' in {negative_count} rows to at least 0."
    assert expected in tsvr("predict", "m", path).err
    assert expected in tsvr("score", "m", path).err


@pytest.mark.parametrize(
    ("clip_option", "lower_bound", "upper_bound"), [("0.5:1", 0.5, 1), (":1", -np.inf, 1), ("-0.1:", -0.1, np.inf)]
)
def test_clip_option_with_explicit_bounds(tsvr, tmp_path, clip_option, lower_bound, upper_bound):
    path = write_csv(tmp_path / "d.csv", *make_censored_data())
    tsvr("fit", path, "--clip", "none", "-o", "unclipped")
    tsvr("fit", path, "--clip", clip_option, "--interval", 0.9, "-o", "m")
    unclipped, clipped = (parse_csv_columns(tsvr("predict", model_path, path).out) for model_path in ("unclipped", "m"))
    np.testing.assert_array_equal(clipped["prediction"], np.clip(unclipped["prediction"], lower_bound, upper_bound))
    assert clipped["interval_low"].min() >= lower_bound
    assert clipped["interval_high"].max() <= upper_bound
    assert (clipped["interval_high"] - clipped["interval_low"]).min() > 0.01


@pytest.mark.parametrize("clip_option", ["0", "1:0", "a:b", "0:1:2", "nan:1"])
def test_clip_option_rejects_invalid_bounds(tsvr, clip_option):
    assert "--clip" in tsvr("fit", "unread.csv", "--clip", clip_option, status=2).err


def test_compare_clips_builtin_and_external_estimators(tsvr, tmp_path):
    (tmp_path / "libsvm.py").write_text(EXTERNAL_SVR_SOURCE)
    path = write_csv(tmp_path / "d.csv", *make_censored_data())
    arguments = "compare", path, "-a", "svr,libsvm.py", "--metric", "mae", "-p", "svr.c=1", "-p", "svr.eps=0.1"
    builtin_result, external_result, _ = tsvr(*arguments, "-f", "json").json["results"]
    assert builtin_result["mae"] == pytest.approx(external_result["mae"], rel=1e-3)
    assert external_result["folds"][0]["clipped_rows"] > 0
    assert "all predictions clipped to at least 0" in tsvr(*arguments, "-f", "latex").out


def test_paper_protocol_does_not_clip(tsvr, tmp_path):
    path = write_csv(tmp_path / "d.csv", *make_censored_data())
    tsvr("cv", path, "--protocol", "paper", "--predictions", "p.csv")
    assert pd.read_csv("p.csv")["prediction"].min() < -0.1


def test_estimator_does_not_clip():
    features, target = make_censored_data()
    assert LSTSVR(c=None).fit(features, target).predict(features).min() < -0.1


@pytest.mark.parametrize("kernel", ["linear", "rbf", "laplace", "poly", "learned"])
def test_interval_widens_outside_training_range(kernel):
    features, target = make_replicated_linear_data(10) if kernel == "linear" else make_quadratic_data()
    x = features.max() + np.ptp(features) * np.array([0, 0.1, 0.3, 0.45])
    result = fit_dataset(make_dataset(features, target), kernel=kernel, interval_level=0.9).predict(x[:, None])
    signal = 50 * x if kernel == "linear" else x**2
    assert (np.diff(result.interval_high - result.interval_low) > 0).all()
    assert (result.interval_low[1:] <= signal[1:]).all()
    assert (signal[1:] <= result.interval_high[1:]).all()


@pytest.mark.parametrize("algorithm", ["lstsvr", "tbsvr", "svr"])
def test_learned_kernel_estimates_mean_of_zero_inflated_target(algorithm):
    rng = np.random.default_rng(0)
    features = rng.normal(size=(1500, 3))
    target = (rng.random(1500) < 0.1 * np.exp(0.5 * features[:, 0])) * rng.lognormal(7, 0.8, 1500)
    predictions = fit_dataset(make_dataset(features, target), algorithm, kernel="learned").predict(features).prediction
    assert predictions.mean() == pytest.approx(target.mean(), rel=0.03)


def test_score_bias_is_mean_prediction_minus_target(tsvr, tmp_path):
    features, target = make_censored_data()
    tsvr("fit", write_csv(tmp_path / "train.csv", features, target), "--clip", "none", "-o", "m")
    shifted_path = write_csv(tmp_path / "test.csv", features, target + 2)
    assert tsvr("score", "m", shifted_path, "-f", "json").json["bias"] == pytest.approx(-2)


def test_cv_bias_and_rmse_match_held_out_predictions(tsvr, tmp_path):
    path = write_csv(tmp_path / "train.csv", *make_censored_data())
    result = tsvr("cv", path, "-f", "json", "--predictions", "p.csv").json["results"][0]
    held_out = pd.read_csv("p.csv")
    assert result["bias"] == pytest.approx((held_out["prediction"] - held_out["actual"]).mean())
    assert result["rmse"] == pytest.approx(compute_rmse(held_out["prediction"], held_out["actual"]))


def test_extrapolation_warning_names_column_and_range(tsvr):
    dates = pd.date_range("2024-01-01", periods=100).strftime("%Y-%m-%d")
    area = np.linspace(500, 900, 100)
    pd.DataFrame({"area": area, "sold": dates, "y": area + np.arange(100) % 7}).to_csv("train.csv", index=False)
    test_table = pd.DataFrame({"area": [700, 7800], "sold": ["2024-05-01", "2024-02-01"], "y": [1, 2]})
    test_table.to_csv("new.csv", index=False)
    expected = [
        "Extrapolation in 1 row: 'area' is 7800, training range 500 to 900.",
        "Extrapolation in 1 row: 'sold' is 2024-05-01, training range 2024-01-01 to 2024-04-09.",
    ]
    tsvr("fit", "train.csv", "-o", "m")
    assert tsvr("predict", "m", "new.csv").err.splitlines() == expected
    assert tsvr("score", "m", "new.csv").err.splitlines() == expected
    assert not tsvr("predict", "m", "train.csv").err
    with pytest.warns(TsvrWarning) as warning_records:
        load("m").predict(test_table)
    assert [str(warning.message) for warning in warning_records] == expected


def test_slight_extrapolation_is_reported_only_for_many_rows(tsvr, tmp_path):
    features = np.linspace(0, 1, 200)[:, None]
    tsvr("fit", write_csv(tmp_path / "train.csv", features, np.sin(features[:, 0]) - 1), "-o", "m")
    single_row_path, multiple_row_path = (
        write_csv(tmp_path / f"{row_count}.csv", np.full((row_count, 1), 1.03), np.zeros(row_count))
        for row_count in (1, 20)
    )
    assert not tsvr("predict", "m", single_row_path).err
    assert "Extrapolation in 20 rows" in tsvr("predict", "m", multiple_row_path).err


def test_fit_reports_biased_predictions_with_skewed_noise(tsvr, tmp_path):
    rng = np.random.default_rng(0)
    features = rng.normal(size=(400, 2))
    path = write_csv(tmp_path / "d.csv", features, features[:, 0] + rng.lognormal(0, 1, 400))
    assert "predictions are biased" in tsvr("fit", path, "-a", "svr", "-p", "eps=0.01").out
    assert "biased" not in tsvr("fit", path).out
