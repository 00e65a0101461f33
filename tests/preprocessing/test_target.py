"""Tests of the log transformation of the target."""

import numpy as np
import pytest
from support import compute_rmse, fit_dataset, make_dataset, write_csv


def make_lognormal_regression(row_count, seed=0, noise_std=0.6):
    """Return `row_count` rows of features, a log-normal target, and the conditional mean of the target.

    `noise_std` is the standard deviation of the noise in log space. `seed` seeds the features and the noise.
    """
    rng = np.random.default_rng(seed)
    features = rng.uniform(-1, 1, (row_count, 4))
    mean = 50 * np.exp(features.sum(axis=1))
    return features, mean * np.exp(noise_std * rng.normal(size=row_count) - noise_std**2 / 2), mean


@pytest.mark.parametrize(
    ("algorithm_name", "kernel", "search"),
    [("lstsvr", "linear", "auto"), ("svr", "linear", "grid"), ("tbsvr", "rbf", "auto"), ("lstsvr", "learned", "auto")],
)
def test_log_transform_predicts_mean_in_original_units(algorithm_name, kernel, search):
    features, target, train_mean = make_lognormal_regression(1000)
    test_features, _, test_mean = make_lognormal_regression(1000, seed=1)
    model = fit_dataset(make_dataset(features, target), algorithm_name, kernel=kernel, search=search, transform="log")
    predictions = model.predict(test_features).prediction
    assert predictions.mean() / test_mean.mean() == pytest.approx(1, abs=0.06)  # predicting the median would give 0.84
    assert compute_rmse(predictions, test_mean) < 0.2 * test_mean.std()
    assert model.record.tuning.rmse == pytest.approx(compute_rmse(train_mean, target), rel=0.1)


def test_learned_kernel_selects_log_transform_for_lognormal_target():
    features, target, _ = make_lognormal_regression(300, noise_std=0.1)
    assert fit_dataset(make_dataset(features, target), kernel="learned").is_logarithmic


@pytest.mark.parametrize("options", [{"kernel": "learned", "transform": "none"}, {"kernel": "rbf"}], ids=str)
def test_log_transform_is_not_selected_when_disabled_or_with_rbf_kernel(options):
    features, target, _ = make_lognormal_regression(300, noise_std=0.1)
    assert not fit_dataset(make_dataset(features, target), **options).is_logarithmic


def test_log_transform_is_not_selected_for_additive_target():
    features, target, _ = make_lognormal_regression(300, noise_std=0.1)
    assert not fit_dataset(make_dataset(features, np.log(target)), kernel="learned").is_logarithmic


def test_saved_log_model_has_positive_intervals_with_nominal_coverage(tsvr, tmp_path):
    train_path, test_path = (
        write_csv(tmp_path / f"{seed}.csv", *make_lognormal_regression(1500, seed)[:2]) for seed in (0, 1)
    )
    assert (
        "log-transformed for fitting" in tsvr("fit", train_path, "--transform", "log", "--interval", 0.9, "-o", "m").out
    )
    assert tsvr("score", "m", test_path, "-f", "json").json["coverage"] == pytest.approx(0.9, abs=0.03)
    assert ",-" not in tsvr("predict", "m", test_path).out


def test_log_transform_rejects_zero_target(tsvr, tmp_path):
    features, target, _ = make_lognormal_regression(50)
    target[:2] = 0
    path = write_csv(tmp_path / "t.csv", features, target)
    assert "<= 0 in 2 rows" in tsvr("fit", path, "--transform", "log", status=1).err
