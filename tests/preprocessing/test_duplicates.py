"""Tests of duplicate row detection, and of its effect on fits and cross-validation scores."""

import numpy as np
import pandas as pd
import pytest
from support import FIXED_PARAMS, fit_dataset, make_dataset, make_regression, predict_twin_functions, write_csv

from tsvr_cli.preprocessing.duplicates import mark_duplicates


@pytest.mark.parametrize("kernel", ["rbf", "learned"])
def test_predictions_intervals_and_scores_are_invariant_to_duplicate_rows(tsvr, tmp_path, kernel):
    features, target = make_regression(150, noise=1)

    def compute_outputs(repeat_count):
        repeated_data = np.tile(features, (repeat_count, 1)), np.tile(target, repeat_count)
        path = write_csv(tmp_path / "d.csv", *repeated_data)
        model = fit_dataset(make_dataset(*repeated_data), kernel=kernel, interval_level=0.9)
        cv_rmse = tsvr("cv", path, "-k", kernel, "-f", "json").json["results"][0]["rmse"]
        return [cv_rmse, model.record.tuning.rmse, *model.predict(features + 0.3).stack_with_interval().ravel()]

    expected = compute_outputs(1)
    assert compute_outputs(2) == pytest.approx(expected, rel=1e-5)


def test_duplicate_rows_count_in_objective_and_support_vectors():
    features, target = make_regression(60)
    row_indices = np.r_[:60, :20]
    jittered_features = features[row_indices] + 1e-9 * np.arange(80)[:, None]
    model, reference_model = (
        fit_dataset(make_dataset(training_features, target[row_indices]), "tbsvr", FIXED_PARAMS["tbsvr"])
        for training_features in (features[row_indices], jittered_features)
    )
    expected = predict_twin_functions(reference_model, features)
    np.testing.assert_allclose(predict_twin_functions(model, features), expected, atol=1e-4)
    assert model.record.row_count == 80
    assert not model.record.is_weighted
    assert model.record.support_vector_count == pytest.approx(reference_model.record.support_vector_count, abs=2)


def test_cv_treats_natural_repeats_as_independent_rows(tsvr):
    rng = np.random.default_rng(0)
    type_codes = np.minimum(rng.zipf(1.3, 1500), 60)
    table = pd.DataFrame({"type": [f"t{code}" for code in type_codes], "seats": rng.integers(50, 400, 61)[type_codes]})
    table.to_csv("d.csv")
    result = tsvr("cv", "d.csv", "-f", "json")
    assert result.json["results"][0]["r2"] > 0.95
    assert "duplicate" not in result.err


def test_mark_duplicates_distinguishes_chance_repeats_from_resampling():
    rng = np.random.default_rng(0)
    discrete_dataset = make_dataset(rng.integers(5, size=(500, 3)) * 1.0, rng.integers(5, size=500) * 1.0)
    resampled_dataset = make_dataset(*make_regression(500)).take(rng.integers(500, size=500))
    assert mark_duplicates(discrete_dataset).duplicate_ids is None
    assert mark_duplicates(resampled_dataset).duplicate_ids.max() + 1 == len(np.unique(resampled_dataset.target))


@pytest.mark.parametrize("kernel", ["rbf", "laplace"])
def test_cv_has_no_leakage_on_unevenly_resampled_noise(tsvr, tmp_path, kernel):
    rng = np.random.default_rng(0)
    values = rng.normal(size=(200, 5))[np.minimum(rng.zipf(1.2, 600), 200) - 1]
    duplicate_count = 600 - len(np.unique(values[:, 0]))
    result = tsvr("cv", write_csv(tmp_path / "d.csv", values[:, :-1], values[:, -1]), "-k", kernel, "-f", "json")
    assert result.json["results"][0]["r2"] <= 0.02
    assert f"{duplicate_count} duplicate rows" in result.err
