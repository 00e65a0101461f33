"""The coverage and shape of conformal prediction intervals."""

import numpy as np
import pytest
from scipy import stats
from support import HOUSES, fit_dataset, make_dataset, make_regression, parse_csv_columns, write_csv

from tsvr_cli.errors import TsvrError
from tsvr_cli.names import ALGORITHMS, KERNELS


def compute_coverage_mask(result, target):
    """Return whether each interval of `result` contains `target`, and assert that it contains the prediction."""
    assert np.all(result.interval_low < result.prediction)
    assert np.all(result.prediction < result.interval_high)
    return (result.interval_low <= target) & (target <= result.interval_high)


def compute_coverage(model, features, target):
    """Return the fraction of `target` that lies within the intervals of `model` at `features`."""
    return compute_coverage_mask(model.predict(features), target).mean()


@pytest.mark.parametrize(
    ("algorithm", "kernel"),
    [*((algorithm, "linear") for algorithm in ALGORITHMS), ("lstsvr", "rbf"), ("tpisvr", "learned")],
)
def test_conditional_coverage_with_heteroscedastic_noise(algorithm, kernel):
    rng = np.random.default_rng(0)
    features = rng.uniform(size=(23_000, 2))
    noise_std = 0.1 + 0.9 * features[:, 0]
    target = 2 * features.sum(axis=1) + noise_std * rng.normal(size=len(noise_std))
    model = fit_dataset(make_dataset(features[:3000], target[:3000]), algorithm, kernel=kernel, interval_level=0.9)
    result = model.predict(features[3000:])
    is_covered = compute_coverage_mask(result, target[3000:])
    bin_indices = (3 * features[3000:, 0]).astype(int)
    for bin_index in range(3):
        assert 0.85 < is_covered[bin_indices == bin_index].mean() < 0.95
    expected_width = 2 * stats.norm.ppf(0.95) * noise_std.mean()
    assert np.mean(result.interval_high - result.interval_low) == pytest.approx(expected_width, rel=0.1)


def test_interval_is_asymmetric_with_skewed_noise():
    rng = np.random.default_rng(0)
    features = rng.uniform(-1, 1, (4000, 1))
    target = features[:, 0] + np.sign(features[:, 0]) * (rng.exponential(size=4000) - 1)
    result = fit_dataset(make_dataset(features, target), interval_level=0.9).predict(np.array([[-0.7], [0.7]]))
    upper_to_lower_ratios = (result.interval_high - result.prediction) / (result.prediction - result.interval_low)
    assert upper_to_lower_ratios[0] < 0.7
    assert upper_to_lower_ratios[1] > 1.4


@pytest.mark.parametrize("kernel", KERNELS)
def test_interval_contains_prediction_under_extrapolation(kernel):
    features, target = make_regression()
    distant_features = features * np.logspace(0, 3, len(features))[:, None]
    model = fit_dataset(make_dataset(features, target), kernel=kernel, interval_level=0.8)
    is_covered = compute_coverage_mask(model.predict(np.vstack([features, distant_features])), np.tile(target, 2))
    assert is_covered[: len(target)].mean() >= 0.75


def test_mean_coverage_with_small_samples():
    coverages = []
    for seed in range(40):
        features, target = make_regression(530, seed=seed)
        model = fit_dataset(make_dataset(features[:30], target[:30]), interval_level=0.9)
        coverages.append(compute_coverage(model, features[30:], target[30:]))
    assert 0.88 < np.mean(coverages) < 0.97


def test_calibration_respects_groups():
    rng = np.random.default_rng(0)
    groups, group_features, group_targets = np.arange(100).repeat(4), rng.normal(size=(600, 3)), rng.normal(size=600)
    features = group_features[groups] + 1e-3 * rng.normal(size=(400, 3))  # the jitter prevents duplicate detection
    ungrouped_model, grouped_model = (
        fit_dataset(make_dataset(features, group_targets[groups], **row_fields), kernel="rbf", interval_level=0.9)
        for row_fields in ({}, {"groups": groups})
    )
    assert compute_coverage(ungrouped_model, group_features[100:], group_targets[100:]) < 0.7
    assert compute_coverage(grouped_model, group_features[100:], group_targets[100:]) > 0.83


def test_calibration_respects_row_order():
    """A random walk has a small interpolation error but a large forecast error."""
    times = np.arange(300.0)
    random_walk = np.random.default_rng(0).normal(size=300).cumsum()
    models = [
        fit_dataset(make_dataset(times[:, None], random_walk, **row_fields), kernel="laplace", interval_level=0.9)
        for row_fields in ({}, {"order_keys": times})
    ]
    unordered_width, ordered_width = (
        np.ptp(model.predict(np.array([[299.0]])).stack_with_interval()) for model in models
    )
    assert ordered_width > 2 * unordered_width


def test_interval_rejects_insufficient_row_count(tsvr, tmp_path):
    path = write_csv(tmp_path / "d.csv", *make_regression(40))
    assert "at least 99 training rows" in tsvr("fit", path, "--interval", 0.99, status=1).err


def test_predict_writes_interval_columns(tsvr):
    tsvr("fit", HOUSES, "--interval", 0.9, "-o", "m")
    column_names = list(parse_csv_columns(tsvr("predict", "m", HOUSES, "--bounds").out))
    assert column_names == ["prediction", "lower_bound", "upper_bound", "interval_low", "interval_high"]


def test_compare_reports_coverage_and_interval_width(tsvr):
    report = tsvr("compare", HOUSES, "-a", "lstsvr,svr", "--interval", 0.9, "-f", "json").json
    *model_results, baseline_result = report["results"]
    for result in model_results:
        assert 0.85 < result["coverage"] < 0.96
        assert 0 < result["width"] < 5 * result["rmse"]
    assert baseline_result["coverage"] is None


def test_weighted_coverage_matches_interval_level():
    rng = np.random.default_rng(0)
    features, has_large_weight = rng.normal(size=(4000, 1)), np.arange(4000) % 4 == 0
    target = rng.normal(size=4000) * np.where(has_large_weight, 3, 0.3)
    weights = np.where(has_large_weight, 30.0, 1)
    model = fit_dataset(make_dataset(features, target, weights=weights), interval_level=0.9)
    is_covered = compute_coverage_mask(model.predict(features), target)
    assert np.average(is_covered, weights=weights) == pytest.approx(0.9, abs=0.02)


@pytest.mark.parametrize(("group_count", "min_coverage"), [(5, 0.6), (40, 0.8)])
def test_coverage_of_unseen_groups(group_count, min_coverage):
    coverages = []
    for seed in range(30):
        rng = np.random.default_rng(seed)
        groups = np.r_[np.arange(200) % group_count, group_count : group_count + 1000]
        features = rng.normal(size=(1200, 2))
        target = features[:, 0] + rng.normal(size=1200)[groups] + 0.3 * rng.normal(size=1200)
        model = fit_dataset(make_dataset(features[:200], target[:200], groups=groups[:200]), interval_level=0.9)
        coverages.append(compute_coverage(model, features[200:], target[200:]))
    assert 0.9 < np.mean(coverages) < 0.98
    assert min(coverages) > min_coverage


def test_interval_rejects_insufficient_group_count():
    with pytest.raises(TsvrError, match="at least 4 groups"):
        fit_dataset(make_dataset(*make_regression(90), groups=np.arange(90) % 3), interval_level=0.9)


@pytest.mark.parametrize(("train_count", "kernel"), [(900, "learned"), (2500, "rbf"), (10_500, "learned")])
def test_coverage_with_pure_noise_target(train_count, kernel):
    rng = np.random.default_rng(0)
    features, target = rng.normal(size=(train_count + 5000, 3)), rng.uniform(size=train_count + 5000)
    model = fit_dataset(make_dataset(features[:train_count], target[:train_count]), kernel=kernel, interval_level=0.9)
    assert 0.87 < compute_coverage(model, features[train_count:], target[train_count:]) < 0.93
