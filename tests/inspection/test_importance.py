"""Linear coefficients and permutation importance, as reported by `tsvr inspect`."""

import numpy as np
import pandas as pd
import pytest
from support import HOUSES, compute_rmse, fit_dataset, make_dataset, parse_csv_columns

from tsvr_cli.inspection.feature_effects import compute_permutation_importance


@pytest.mark.parametrize("options", [(), ("--no-scale",), ("-a", "tpisvr")])
def test_coefficients_reproduce_predictions(tsvr, options):
    tsvr("fit", HOUSES, "-o", "m", *options)
    report = tsvr("inspect", "m", "-f", "json").json
    features = pd.get_dummies(pd.read_csv(HOUSES), prefix_sep="=")
    terms = [coefficient * features[name] for name, coefficient in report["coefficients"].items()]
    expected = parse_csv_columns(tsvr("predict", "m", HOUSES).out)["prediction"]
    np.testing.assert_allclose(report["intercept"] + sum(terms), expected)


@pytest.mark.parametrize("category_count", [3, 40, 300])
def test_coefficients_reproduce_predictions_with_missing_values_and_unseen_categories(tsvr, category_count):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(900, 3)) + 5, columns=["a", "b", "y"])
    last_category = "k0" if category_count == 3 else "once"
    table.insert(0, "kind", [f"k{index % category_count}" for index in range(899)] + [last_category])
    table["y"] += table.a + table.b + np.arange(900) % category_count % 3
    table.assign(a=table.a.mask(table.index % 9 == 0)).to_csv("d.csv", index=False)
    tsvr("fit", "d.csv", "-o", "m")
    pd.DataFrame({"kind": ["k1", "new", None], "a": [None, 1, 2], "b": [3, None, 4]}).to_csv("new.csv", index=False)
    report = tsvr("inspect", "m", "-f", "json").json
    coefficients, missing_terms = report["coefficients"], report["if_gap"]
    term_sums = [
        coefficients["kind=k1"] + missing_terms["a"] + 3 * coefficients["b"],
        report["if_unseen"]["kind"] + coefficients["a"] + missing_terms["b"],
        missing_terms["kind"] + 2 * coefficients["a"] + 4 * coefficients["b"],
    ]
    expected = parse_csv_columns(tsvr("predict", "m", "new.csv").out)["prediction"]
    np.testing.assert_allclose(np.add(term_sums, report["intercept"]), expected)


@pytest.mark.parametrize("kernel", ["linear", "rbf", "learned"])
def test_permutation_importance_ranks_noise_feature_last(tsvr, kernel):
    tsvr("fit", HOUSES, "-k", kernel, "--drop", "rooms", "-o", "m")
    importances = tsvr("inspect", "m", "-f", "json").json["importance"]
    assert list(importances)[::4] == ["area", "door_number"]
    assert "district" in importances
    assert sum(importances.values()) == pytest.approx(1)


def test_permutation_importance_uses_training_rows_instead_of_landmarks():
    rng = np.random.default_rng(0)
    features = np.column_stack([rng.normal(size=(3000, 2)), rng.random(3000) < 0.01])
    dataset = make_dataset(features, features @ [1, 0.5, 2])
    model = fit_dataset(dataset, "lstsvr", "c=100 gamma=0.1", "rbf", landmark_count=60)
    baseline_predictions = model.predict(features).prediction
    rms_changes = []
    for feature_index in range(3):
        permuted_features = np.where(np.arange(3) == feature_index, rng.permutation(features), features)
        rms_changes.append(compute_rmse(model.predict(permuted_features).prediction, baseline_predictions))
    importances = compute_permutation_importance(model)
    actual = [importances[f"x{feature_index}"] for feature_index in range(3)]
    assert actual == pytest.approx(rms_changes / np.sum(rms_changes), abs=0.04)
