"""Tests of the `generate` command: benchmark functions, seeds and noise distributions."""

import numpy as np
import pytest
from scipy import stats
from sklearn import datasets
from support import parse_csv_columns

from tsvr_cli.evaluation.synthetic import BENCHMARK_FUNCTIONS
from tsvr_cli.names import SYNTHETIC_FUNCTION_NAMES


@pytest.mark.parametrize("name", ["friedman1", "friedman2", "friedman3"])
def test_friedman_functions_match_scikit_learn(name):
    features, target = getattr(datasets, f"make_{name}")(2000, random_state=0)
    function = BENCHMARK_FUNCTIONS[name]
    np.testing.assert_allclose(function.compute_target(features.T), target)
    expected_ranges = np.c_[features.min(axis=0), features.max(axis=0)]
    np.testing.assert_allclose(function.feature_ranges, expected_ranges, atol=0.01, rtol=0.02)


@pytest.mark.parametrize("name", SYNTHETIC_FUNCTION_NAMES)
def test_seed_determines_output(tsvr, name):
    arguments = "generate", name, "--rows", 9
    output = tsvr(*arguments).out
    assert tsvr(*arguments).out == output
    assert tsvr(*arguments, "--seed", 1).out != output


@pytest.mark.parametrize("name", SYNTHETIC_FUNCTION_NAMES)
def test_noise_changes_only_target(tsvr, name):
    arguments = "generate", name, "--rows", 9
    *features, target = parse_csv_columns(tsvr(*arguments).out).values()
    *noisy_features, noisy_target = parse_csv_columns(tsvr(*arguments, "--noise", "t:1").out).values()
    assert np.array_equal(features, noisy_features)
    assert len(target) == 9
    assert (target != noisy_target).all()


def generate_sinc_noise(tsvr, *options):
    """Generate 5,000 rows of sinc with `tsvr` and `options`, and return the feature and the noise in the target."""
    x, y = parse_csv_columns(tsvr("generate", "sinc", "--rows", 5000, *options).out).values()
    return x, y - np.sin(x) / x


@pytest.mark.parametrize(
    ("kind", "distribution"),
    [("gaussian", stats.norm()), ("uniform", stats.uniform(-1, 2)), ("laplace", stats.laplace()), ("t", stats.t(3))],
)
def test_noise_distribution(tsvr, kind, distribution):
    _, noise = generate_sinc_noise(tsvr, "--noise", f"{kind}:0.2")
    assert stats.kstest(noise / 0.2, distribution.cdf).pvalue > 0.01


def test_outlier_noise_fraction(tsvr):
    _, noise = generate_sinc_noise(tsvr, "--noise", "outliers:2", "--noise", "gaussian:0.1")
    assert np.mean(abs(noise) > 1) == pytest.approx(0.1, abs=0.015)


def test_rising_noise_scale_is_linear_in_feature(tsvr):
    x, noise = generate_sinc_noise(tsvr, "--noise", "gaussian:1", "--spread", "rising")
    assert np.std(noise / (x / (8 * np.pi) + 0.5)) == pytest.approx(1, abs=0.03)


def test_noise_option_without_kind(tsvr):
    assert "KIND:SIZE" in tsvr("generate", "sinc", "--noise", "0.1", status=2).err
