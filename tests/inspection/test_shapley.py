"""Shapley values compared with exact enumeration of all coalitions, partial dependence, and model plots."""

import io
from math import comb

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.sparse import random_array
from support import (
    HOUSES,
    WAVE,
    fit_dataset,
    make_dataset,
    make_mixed_table,
    make_regression,
    parse_csv_columns,
    write_csv,
)

from tsvr_cli.api import load
from tsvr_cli.inspection.background import select_background
from tsvr_cli.inspection.feature_effects import compute_partial_dependence
from tsvr_cli.inspection.shapley import Explainer
from tsvr_cli.reports.figures.explanation import _detect_spectrum


def compute_exact_shapley_values(model, row, background):
    """Return the Shapley values of the prediction of `model` for `row` against `background`.

    All 2**feature_count coalitions are enumerated.
    """
    feature_count = len(row)
    coalition_masks = (np.arange(2**feature_count)[:, None] >> np.arange(feature_count) & 1).astype(bool)
    masked_features = np.where(coalition_masks[:, None], row, background).reshape(-1, feature_count)
    coalition_values = model.predict(masked_features).prediction.reshape(2**feature_count, -1).mean(axis=1)
    shapley_values = np.zeros(feature_count)
    for feature_index in range(feature_count):
        for coalition in np.flatnonzero(~coalition_masks[:, feature_index]):
            marginal_contribution = coalition_values[coalition + 2**feature_index] - coalition_values[coalition]
            inverse_weight = feature_count * comb(feature_count - 1, coalition_masks[coalition].sum())
            shapley_values[feature_index] += marginal_contribution / inverse_weight
    return shapley_values


def make_interaction_data(row_count=250, feature_count=8):
    """Return features of shape (`row_count`, `feature_count`), and a target.

    The target has one two-way and one three-way interaction.
    """
    x = np.random.default_rng(0).uniform(-1, 1, (row_count, feature_count))
    return x, 5 + np.sin(3 * x[:, 0] * x[:, 1]) + 2 * x[:, 2] * x[:, 3] * x[:, 4] + x[:, 5] ** 2 + x[:, 0]


def assert_additivity(explanation, **tolerances):
    """Assert that the base value and the Shapley values of each row of `explanation` sum to its prediction."""
    totals = explanation.base + explanation.contributions.sum(axis=1)
    np.testing.assert_allclose(totals, explanation.prediction, **tolerances)


@pytest.mark.parametrize("kernel", ["rbf", "laplace", "poly", "learned"])
def test_explainer_approximates_exact_values_for_kernel_model(kernel):
    features, target = make_interaction_data()
    model = fit_dataset(make_dataset(features, target), kernel=kernel)
    test_features = features[:3] * 0.9
    explanation = Explainer(model, select_background(model))(test_features)
    expected = [compute_exact_shapley_values(model, row, features) for row in test_features]
    training_predictions = model.predict(features).prediction
    assert np.abs(explanation.contributions - expected).max() < 0.05 * training_predictions.std()
    assert explanation.base == pytest.approx(training_predictions.mean())
    assert_additivity(explanation, rtol=1e-9)


def test_explainer_is_exact_for_linear_model_with_missing_values():
    features, target = make_regression(60, 4)
    features[:9, 1] = np.nan
    model = fit_dataset(make_dataset(features, target))
    explanation = Explainer(model, select_background(model))(features[7:11])
    expected = [compute_exact_shapley_values(model, row, features) for row in features[7:11]]
    np.testing.assert_allclose(explanation.contributions, expected, atol=1e-10)


def test_explainer_is_exact_for_log_linear_model_with_mean_background():
    features, target = make_regression(60, 5)
    model = fit_dataset(make_dataset(features, np.exp(target / 4)), transform="log")
    explanation = Explainer(model, select_background(model))(features[:4])
    expected = [compute_exact_shapley_values(model, row, features.mean(axis=0)[None]) for row in features[:4]]
    np.testing.assert_allclose(explanation.contributions, expected, atol=1e-10)


@given(st.integers(0, 1000), st.integers(1, 5), st.sampled_from(["linear", "rbf"]), st.booleans(), st.integers(1, 30))
def test_explainer_additivity_with_custom_background(seed, feature_count, kernel, is_clipped, background_size):
    features, target = make_regression(40, feature_count, seed)
    target = np.maximum(target, np.median(target)) if is_clipped else target
    params = "c=4 gamma=0.2" if kernel == "rbf" else "c=4"
    model = fit_dataset(make_dataset(features, target), params=params, kernel=kernel)
    explainer = Explainer(model, select_background(model, features[:background_size]), seed)
    assert_additivity(explainer(3 * features[30:]), atol=1e-9)


@pytest.mark.parametrize("kernel", ["linear", "rbf"])
def test_explainer_additivity_with_sparse_features(kernel):
    features = random_array((150, 1200), density=0.01, format="csr", rng=np.random.default_rng(0))
    model = fit_dataset(make_dataset(features, features @ np.sin(np.arange(1200))), kernel=kernel)
    explanation = Explainer(model, select_background(model))(features[:5])
    assert_additivity(explanation, atol=1e-9)
    zero_feature_contributions = explanation.contributions[features[:5].toarray() == 0]
    assert (zero_feature_contributions != 0).any() == (kernel == "linear")


@pytest.mark.parametrize("options", [[], ["--transform", "log"], ["-k", "learned"]])
@pytest.mark.filterwarnings("ignore::tsvr_cli.errors.TsvrWarning")  # new.csv has unseen categories
def test_explain_with_mixed_column_types(tsvr, tmp_path, options):
    table = make_mixed_table()
    table.to_csv("t.csv", index=False)
    table[:20].assign(kind="new").to_csv("new.csv", index=False)
    tsvr("fit", "t.csv", "-o", "m", *options)
    result = tsvr("explain", "m", "new.csv", "--plot", "w.svg", "--row", 20)
    output = pd.read_csv(io.StringIO(result.out))
    assert list(output) == ["prediction", "base", *table.columns[:-1]]
    assert "The base value is" in result.err
    np.testing.assert_allclose(output.iloc[:, 1:].sum(axis=1), output["prediction"], rtol=1e-9)
    expected_predictions = parse_csv_columns(tsvr("predict", "m", "new.csv").out)["prediction"]
    np.testing.assert_allclose(output["prediction"], expected_predictions)
    assert "kind = (unseen category)" in (tmp_path / "w.svg").read_text()
    api_explanation = load("m").explain(table[17:20].assign(kind="new"))
    np.testing.assert_allclose(api_explanation.contributions, output.iloc[17:, 2:], atol=1e-7)


def test_explain_with_seed_background_and_row_options(tsvr, tmp_path):
    features, target = make_interaction_data(80, 6)
    feature_names = ["base", "prediction", *"abcd"]
    write_csv(tmp_path / "t.csv", features, target, names=feature_names)
    write_csv(tmp_path / "one.csv", features[:1], target[:1], names=feature_names)
    tsvr("fit", "t.csv", "-k", "rbf", "-o", "m")

    output, same_seed_output, other_seed_output = (
        tsvr("explain", "m", "one.csv", "--seed", seed).out for seed in (1, 1, 2)
    )
    assert same_seed_output == output
    assert other_seed_output != output
    assert output.startswith("prediction,base,base (2),prediction (2),a,")

    columns = parse_csv_columns(tsvr("explain", "m", "one.csv", "--background", "one.csv", "--keep", "a").out)
    assert columns["base"] == pytest.approx(columns["prediction"])
    assert columns["a"] == features[0, 2]
    assert columns["a (2)"] == pytest.approx(0)

    assert "decrease --row" in tsvr("explain", "m", "one.csv", "--plot", "w.png", "--row", 2, status=1).err


def test_partial_dependence_matches_brute_force():
    features, target = make_interaction_data(100, 6)
    model = fit_dataset(make_dataset(features, target), kernel="rbf")
    result = compute_partial_dependence(model, 5)
    expected = [
        model.predict(np.where(np.arange(6) == 5, value, features)).prediction.mean() for value in result.grid_values
    ]
    np.testing.assert_allclose(result.predictions, expected)
    np.testing.assert_allclose(np.sort(result.observed_values), np.sort(features[:, 5]))


def test_detect_spectrum_requires_smooth_features():
    noise, target = np.random.default_rng(0).normal(size=(50, 60)), np.arange(50.0)
    assert not _detect_spectrum(fit_dataset(make_dataset(noise, target)))
    smooth_features = noise / 50 + np.sin(np.arange(60) / 9)
    spectrum = _detect_spectrum(fit_dataset(make_dataset(smooth_features, target)))
    assert list(spectrum.values()) == list(range(60))


def test_plots_label_outliers_and_important_features(tsvr, tmp_path):
    lines = HOUSES.read_text().splitlines()
    lines[76] = lines[76].rpartition(",")[0] + ",1500"
    (tmp_path / "t.csv").write_text("\n".join(lines))
    tsvr("fit", "t.csv", "-o", "m", "--plot", "fit.svg")
    assert (tmp_path / "fit.svg").read_text().count("line 77") == 1
    tsvr("cv", "t.csv", "--repeats", 2, "--plot", "cv.svg")
    assert (tmp_path / "cv.svg").read_text().count("line 77") == 1
    tsvr("inspect", "m", "--plot", "i.svg")
    svg_text = (tmp_path / "i.svg").read_text()
    assert "predicted price" in svg_text
    assert "harbour" in svg_text


def test_inspect_plot_with_univariate_kernel_model(tsvr, tmp_path):
    tsvr("fit", WAVE, "-k", "rbf", "-o", "m")
    tsvr("inspect", "m", "--plot", "i.svg")
    assert "predicted y" in (tmp_path / "i.svg").read_text()
