"""Tests of argument validation, output file handling and end-to-end behavior of the commands."""

import os
import stat

import numpy as np
import pandas as pd
import pytest
from support import HOUSES, WAVE, make_regression, parse_csv_columns, write_csv

from tsvr_cli.names import KERNELS


@pytest.mark.parametrize(
    ("arguments", "expected_status", "expected_message"),
    [
        ("fit -a nope", 2, "choose from tsvr, lstsvr"),
        ("fit -p gamma=1", 2, "unknown parameter 'gamma' for lstsvr (linear); choose from c, c1"),
        ("fit -a tpisvr -p c=2 -p nu=2", 2, "requires nu < c"),
        ("fit -a tpisvr -p c=9 -p c2=1 -p nu=2", 2, "nu2 is 2 and c2 is 1"),
        ("fit -p c=-1", 2, "c must be > 0"),
        ("fit -p c=nan", 2, "cannot parse -p"),
        ("fit -p c", 2, "cannot parse -p"),
        ("fit -p c=2^-9999..2^9999", 2, "at most 1,000 values"),
        ("fit -p c=1 -p c=2", 2, "the same parameter twice"),
        ("fit --group area --group price", 2, "--group is given 2 times"),
        ("compare -a svr -a tsvr", 2, "separate its values with commas"),
        ("fit -p svr.c=1", 2, "svr, which is not selected"),
        ("fit -k poly -p degree=1.5", 2, "degree must be an integer"),
        ("fit -a svr,tsvr", 2, "use tsvr compare for several"),
        ("fit --landmarks 9", 2, "require a nonlinear kernel"),
        ("fit --interval 90", 2, "between 0 and 1"),
        ("fit --memory lots", 2, "such as 500M"),
        ("fit --plot p.bmp", 2, ".png, .svg, .pdf or .eps"),
        ("fit --jobs 0", 2, "--jobs must be"),
        ("cv --folds 1", 2, "--folds must be an integer >= 2"),
        ("cv --folds loo --repeats 2", 2, "would give identical folds"),
        ("cv --folds 401", 1, "require at least 401 rows, but houses has 400"),
        ("fit --folds 401", 1, "require at least 401 rows, but houses has 400"),
        ("cv --repeats 99999", 1, "exceed the limit of 20,000"),
        ("fit -t cost", 1, "area, rooms"),
        ("fit -t district", 1, "contains text"),
        ("fit -o nowhere/m", 1, "does not exist"),
        ("fit -o .", 1, "is a directory"),
        ("compare -o same --predictions same", 1, "also the output file of --output"),
        ("fit -o model.csv", 2, "cannot be saved as .csv"),
        ("fit --memory 1M", 1, "exceeds the --memory limit"),
        ("fit -a tbsvr --search grid -p c1=2^-20..2^20 -p c2=2^-20..2^20 -p c3=2^-20..2^20", 1, "limit of 200,000"),
    ],
)
def test_invalid_arguments(tsvr, arguments, expected_status, expected_message):
    command, *options = arguments.split()
    result = tsvr(command, HOUSES, *options, status=expected_status)
    assert expected_message in result.err
    assert not result.out


@pytest.mark.parametrize(
    ("command", "expected_suffix"),
    [("fit", " [DATA]"), ("predict", " [DATA]"), ("compare", " [DATA]..."), ("rank", " [FILE]...")],
)
def test_usage_line_with_optional_argument(tsvr, command, expected_suffix):
    usage_line = tsvr(command, "--help").out.splitlines()[0]
    assert usage_line.endswith(expected_suffix)


def test_fit_rejects_constant_target(tsvr, tmp_path):
    path = write_csv(tmp_path / "d.csv", make_regression()[0], np.full(80, 3.0))
    assert "is constant (3 in every row)" in tsvr("fit", path, status=1).err


def test_quadprog_time_limit(tsvr, tmp_path):
    path = write_csv(tmp_path / "d.csv", *make_regression(9000))
    assert "would take about 73 minutes" in tsvr("fit", path, "-a", "tsvr", "--solver", "quadprog", status=1).err
    assert "Cholesky" in tsvr("fit", path, "-a", "LS-TSVR", "--solver", "quadprog").out


def test_fit_rejects_folds_exceeding_memory_limit(tsvr, tmp_path):
    path = write_csv(tmp_path / "d.csv", *make_regression(12_000))
    result = tsvr("fit", path, "-a", "svr", "--folds", "loo", status=1)
    assert "12,000 folds of this search require about" in result.err


def test_qualified_parameter_takes_precedence(tsvr):
    param_options = "-p", "tbsvr.c=2^-1", "-p", "c=3", "-p", "c2=7"
    results = tsvr("compare", WAVE, "-a", "svr,tbsvr", *param_options, "-f", "json").json["results"]
    assert results[0]["params"]["c"] == 3
    assert results[1]["params"]["c1"] == 0.5
    assert results[1]["params"]["c2"] == 7


def test_output_cannot_overwrite_input_file(tsvr, tmp_path):
    path = write_csv(tmp_path / "d.csv", *make_regression())
    (tmp_path / "link").symlink_to(path)
    original_content = path.read_bytes()
    tsvr("fit", path, "-o", "m")
    for arguments in (
        ("fit", path, "-o", "link"),
        ("cv", path, "--predictions", "d.csv"),
        ("predict", "m", path, "-o", "m"),
    ):
        assert "is also an input file" in tsvr(*arguments, status=1).err
    assert path.read_bytes() == original_content


def test_output_write_is_atomic_and_preserves_file_mode(tsvr, tmp_path, monkeypatch):
    tsvr("fit", WAVE, "-o", "m")
    output_path = tmp_path / "out.csv"
    output_path.write_text("original")
    output_path.chmod(0o600)
    (tmp_path / "bad.csv").write_text("x\n" + "1.5\n" * 5000 + "oops\n")
    assert "oops" in tsvr("predict", "m", "bad.csv", "-o", output_path, status=1).err

    def raise_disk_full(_):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", raise_disk_full)
        assert "No space left" in tsvr("predict", "m", WAVE, "-o", output_path, status=1).err
    assert output_path.read_text() == "original"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["bad.csv", "m", "out.csv"]
    tsvr("predict", "m", WAVE, "-o", output_path)
    assert stat.S_IMODE(output_path.stat().st_mode) == 0o600


@pytest.mark.parametrize("kernel", KERNELS)
def test_predict_single_row_with_reordered_columns_matches_batch(tsvr, kernel):
    tsvr("fit", HOUSES, "-k", kernel, "--interval", 0.9, "-o", "m")
    batch_columns = parse_csv_columns(tsvr("predict", "m", HOUSES).out)
    single_row = pd.read_csv(HOUSES).iloc[[17], -2::-1].assign(extra="x")
    single_row.to_csv("one.csv", index=False, sep=";", decimal=",")
    actual = [column[0] for column in parse_csv_columns(tsvr("predict", "m", "one.csv").out).values()]
    expected = [column[17] for column in batch_columns.values()]
    assert actual == pytest.approx(expected, rel=1e-9)


def test_compare_saves_best_model(tsvr):
    results = tsvr("compare", WAVE, "-a", "lstsvr,svr", "-k", "linear,rbf", "-o", "best", "-f", "json").json["results"]
    best_result = min(results, key=lambda result: result["rmse"])
    tsvr("fit", WAVE, "-a", best_result["algo"], "-k", best_result["kernel"], "-o", "m")
    assert best_result["best"]
    assert best_result["kernel"] == "rbf"
    assert tsvr("predict", "best", WAVE).out == tsvr("predict", "m", WAVE).out
