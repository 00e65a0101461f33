"""Tests of the evaluation protocols: test files, holdout splits and contamination."""

from pathlib import Path

import numpy as np
import pytest
from support import HOUSES, compute_rmse, make_dataset, make_regression, parse_csv_columns, write_csv

from tsvr_cli.evaluation.contamination import Contamination, Noise, select_training_rows
from tsvr_cli.names import NOISE_KINDS
from tsvr_cli.selection.splits import Split, make_holdout_splits


def test_compare_with_test_file_matches_fit_and_score(tsvr):
    header, *lines = HOUSES.read_text().splitlines()
    line_without_target = lines[0].rpartition(",")[0] + ","
    Path("train.csv").write_text("\n".join([header, *lines[:300]]))
    Path("test.csv").write_text("\n".join([header, line_without_target, *lines[300:]]).replace("harbour", "docks"))
    options = "-a", "tbsvr", "--predictions", "p.csv", "-o", "best", "-f", "json"
    result = tsvr("compare", "train.csv", "--test", "test.csv", *options).json["results"][0]
    tsvr("fit", "train.csv", "-a", "tbsvr", "-o", "m")
    for model_path in ("m", "best"):
        assert tsvr("score", model_path, "test.csv", "-f", "json").json["rmse"] == pytest.approx(result["rmse"])
    assert result["rows"] == 300
    assert result["rmse_sd"] is None

    held_out = parse_csv_columns(Path("p.csv").read_text())
    assert len(held_out["row"]) == 101
    assert np.isnan(held_out["tbsvr"][0])
    assert compute_rmse(held_out["tbsvr"][1:], held_out["actual"][1:]) == pytest.approx(result["rmse"])
    assert "separate test set" in tsvr("compare", "train.csv", "--test", "test.csv").out


def test_holdout_splits_differ_between_repeats():
    first_split, second_split = make_holdout_splits(make_dataset(*make_regression(200)), 0.25, 2, 0)
    assert len(first_split.test_indices) == 50
    assert len(second_split.test_indices) == 50
    assert set(first_split.test_indices) != set(second_split.test_indices)


def test_holdout_split_with_groups():
    dataset = make_dataset(*make_regression(200), groups=np.arange(200) // 10)
    (split,) = make_holdout_splits(dataset, 0.25, 1, 0)
    assert len(split.test_indices) == 50
    assert not set(dataset.groups[split.test_indices]) & set(dataset.groups[split.compute_train_indices(dataset)])


def test_holdout_split_with_order_keys():
    dataset = make_dataset(*make_regression(200), order_keys=-np.arange(200.0))
    split = make_holdout_splits(dataset, 0.1, 1, 0)[0]
    assert split.test_indices.tolist() == list(range(20))


@pytest.mark.parametrize("kind", NOISE_KINDS)
def test_contamination_is_nested_across_fractions(kind):
    dataset, split = make_dataset(*make_regression(250)), Split(np.arange(50))
    original_target = dataset.target.copy()

    def compute_added_noise(fraction):
        training, _ = select_training_rows(dataset, split, Contamination(fraction, Noise(kind, 2), 0), False)
        return training.target - original_target[50:]

    low_fraction_noise, high_fraction_noise = compute_added_noise(0.1), compute_added_noise(0.3)
    assert np.count_nonzero(low_fraction_noise) == 20
    assert np.count_nonzero(high_fraction_noise) == 60
    is_contaminated = low_fraction_noise != 0
    assert np.array_equal(low_fraction_noise[is_contaminated], high_fraction_noise[is_contaminated])
    assert np.array_equal(dataset.target, original_target)


@pytest.mark.parametrize(
    "protocol_options", [("--folds", 3), ("--holdout", 0.3, "--repeats", 2), ("--test", "d.csv", "--repeats", 2)]
)
def test_contamination_excludes_test_rows(tsvr, tmp_path, protocol_options):
    features, target = make_regression(120)
    write_csv(tmp_path / "d.csv", features, target)
    options = "--contaminate", "0,0.2", "--contaminate-with", "outliers:50", "--predictions", "p.csv", "--cache", "c"
    results = tsvr("compare", "d.csv", "-a", "lstsvr,svr", *protocol_options, *options, "-f", "json").json["results"]
    errors = {(result["algo"], result["contamination"]): result["rmse"] for result in results}
    assert errors["svr", 0.2] < 2 * errors["svr", 0] < errors["lstsvr", 0.2] / 2
    held_out = parse_csv_columns(Path("p.csv").read_text())
    np.testing.assert_array_equal(held_out["actual"], np.tile(target, 2))
    contaminated_predictions = np.array([values[120:] for name, values in held_out.items() if name.startswith("svr")])
    assert np.sqrt(np.nanmean((contaminated_predictions - target) ** 2)) == pytest.approx(errors["svr", 0.2])


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ("--holdout 0.2 --folds 3", "mutually exclusive"),
        ("--holdout 20", "between 0 and 1"),
        ("--test a --test b", "once for each"),
        ("--test a --repeats 2", "would repeat the same split"),
        ("--contaminate 10", "fractions from 0 to 1"),
        ("--contaminate 0.1 --contaminate-with pink:1", "KIND:SIZE"),
        ("--contaminate-with t:1", "requires --contaminate"),
        ("--contaminate 0.1 --protocol paper", "cannot be combined with --test or --contaminate"),
        ("--contaminate 0.1 -o m", "--output cannot be combined with --contaminate"),
        ("--against nobody", "does not identify a model"),
        ("--figure surface", "add --plot"),
        ("-a tsvqr -p tau=0.1,0.9", "cannot be searched"),
        ("-a nusvr -p nu=2", "at most 1"),
    ],
)
def test_compare_rejects_invalid_options(tsvr, options, expected_message):
    assert expected_message in tsvr("compare", HOUSES, *options.split(), status=2).err
