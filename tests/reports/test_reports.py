"""Tests of report layout, output formats, escaping and figures."""

import csv
import hashlib
import io
import re
import shutil
import subprocess

import numpy as np
import pytest
from support import HOUSES, WAVE, make_regression, write_csv

from tsvr_cli.errors import TsvrError
from tsvr_cli.evaluation import tasks
from tsvr_cli.reports import study_tables
from tsvr_cli.reports.document import format_duration
from tsvr_cli.text import escape_formula
from tsvr_cli.training.fit import fit_model

SPECIAL_COLUMN_NAMES = ["[bold]x", "a|b", "50%_$", "=cmd()", "bell\x07\x1b[31m", "$\\frac{&}#^~$"]


@pytest.fixture
def data_paths(tmp_path):
    return [write_csv(tmp_path / f"set_{seed}%.csv", *make_regression(50, seed=seed)) for seed in range(3)]


@pytest.fixture
def special_names_model(tsvr, tmp_path):
    """Return the path of a model whose data set and column names contain markup and control characters."""
    features, target = make_regression(60, len(SPECIAL_COLUMN_NAMES))
    path = write_csv(tmp_path / "[red]d.csv", features, target, SPECIAL_COLUMN_NAMES)
    tsvr("fit", path, "-o", "m", "--plot", "fit.png")
    return "m"


@pytest.mark.parametrize("target_scale", [1e-9, 1, 12345.6, 1e12])
@pytest.mark.parametrize("kernel", ["linear", "linear,learned"])
def test_compare_table_layout_with_scaled_target(tsvr, tmp_path, target_scale, kernel):
    features, target = make_regression(40)
    report = tsvr("compare", write_csv(tmp_path / "d.csv", features, target * target_scale), "-k", kernel).out
    assert max(map(len, report.splitlines())) <= 80
    assert report.count(" *") == 1
    assert "\x1b" not in report
    assert "…" not in report
    assert re.search(r"^constant ", report, re.M)


@pytest.mark.parametrize("fit_seconds", [1e-4, 0.00996, 0.1, 0.9996, 12.3, 99.96, 1234.5, 1e6])
def test_compare_table_width_with_varying_fit_time(tsvr, tmp_path, monkeypatch, fit_seconds):
    duration_text = format_duration(fit_seconds)
    monkeypatch.setattr(study_tables, "format_duration", lambda _: duration_text)
    features, target = make_regression(40)
    path = write_csv(tmp_path / "d.csv", features, target * 1e-9)
    report = tsvr("compare", path, "-a", "lstsvr", "-k", "linear,learned").out
    assert len(duration_text) <= 6
    assert duration_text in report
    assert max(map(len, report.splitlines())) <= 80


def test_compare_json_has_reproducibility_metadata_and_ranks(tsvr, data_paths):
    study = tsvr("compare", *data_paths, "--seed", 7, "-f", "json").json
    assert study["seed"] == 7
    assert {"tsvr", "numpy"} < set(study["versions"])
    expected_digests = [hashlib.sha256(path.read_bytes()).hexdigest() for path in data_paths]
    assert [dataset["sha256"] for dataset in study["datasets"]] == expected_digests

    first_result = study["results"][0]
    assert {fold["params"]["c1"] for fold in first_result["folds"]} < set(first_result["grid"]["c"])
    assert len(first_result["folds"]) == 5
    assert first_result["grid"]["eps"] == [0.1]
    assert len(first_result["grid"]["c"]) < 17
    for key in ("rows", "rmse", "mae", "r2", "support_vectors", "fit_seconds", "tune_seconds"):
        assert first_result[key] > 0, key

    errors = np.array([result["rmse"] for result in study["results"] if result["algo"] != "mean"]).reshape(3, 5)
    assert list(study["ranks"].values()) == pytest.approx(errors.argsort().argsort().mean(axis=0) + 1)
    assert study["wins"]["tsvr"]["wins"] == np.sum(errors[:, :1] < errors)
    assert {"chi2", "p", "critical_difference"} < set(study["friedman"])


def test_compare_scores_match_across_formats(tsvr, data_paths):
    results = tsvr("compare", *data_paths, "-f", "json").json["results"]
    csv_rows = list(csv.DictReader(io.StringIO(tsvr("compare", *data_paths, "-f", "csv").out)))
    assert [float(row["rmse"]) for row in csv_rows] == [result["rmse"] for result in results]
    best_r2 = min(results[:5], key=lambda result: result["rmse"])["r2"]
    for output_format, highlight_template in (("table", "{} *"), ("markdown", "**{}**"), ("latex", "\\textbf{{{}}}")):
        report = tsvr("compare", *data_paths, "-f", output_format).out
        assert any(highlight_template.format(f"{best_r2:.{decimals}f}") in report for decimals in range(3, 7))
        assert "SSR/SST" in report
        assert "too few" in report


def test_compare_continues_after_missing_file_and_failed_fit(tsvr, data_paths, monkeypatch):
    def fit_or_raise(dataset, config, fit_cache):
        if config.algorithm.name == "svr" and dataset.name == "set_0%":
            raise TsvrError("injected")
        return fit_model(dataset, config, fit_cache)

    monkeypatch.setattr(tasks, "fit_model", fit_or_raise)
    result = tsvr("compare", "absent.csv", *data_paths, "-j", 1, "-f", "json", status=1)
    failures = {(record["dataset"], record["algo"]) for record in result.json["results"] if record["rmse"] is None}
    assert {failure for failure in failures if failure[0] != "absent"} == {("set_0%", "svr")}
    assert len(failures) == 6
    assert result.json["friedman"]["datasets"] == 2
    assert "injected" in result.err
    assert "svr failed: injected" in tsvr("compare", *data_paths, "-j", 1, status=1).out
    assert re.search(r"svr +failed .* injected", tsvr("compare", data_paths[0], "-j", 1, status=1).out)


def test_inspect_escapes_names_in_every_format(tsvr, tmp_path, special_names_model):
    table_report, markdown_report, csv_report = (
        tsvr("inspect", special_names_model, "-f", output_format).out for output_format in ("table", "markdown", "csv")
    )
    for name in ["[red]d", *SPECIAL_COLUMN_NAMES[:4]]:
        assert name in table_report
    assert r"bell\x07\x1b[31m" in table_report
    assert r"| a\|b |" in markdown_report
    assert r"\[bold\]x" in markdown_report
    assert "'=cmd()" in csv_report
    assert "\x1b" not in table_report + markdown_report + csv_report
    assert set(tsvr("inspect", special_names_model, "-f", "json").json["importance"]) == set(SPECIAL_COLUMN_NAMES)
    tsvr("inspect", special_names_model, "--plot", "i.svg")
    assert SPECIAL_COLUMN_NAMES[-1] in (tmp_path / "i.svg").read_text().replace("&amp;", "&")


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="requires pdflatex")
def test_latex_output_compiles(tsvr, tmp_path, data_paths, special_names_model):
    commands = ("compare", *data_paths), ("cv", data_paths[0], "--interval", 0.8), ("inspect", special_names_model)
    body = "\\clearpage\n".join(tsvr(*command, "-f", "latex").out for command in commands)
    (tmp_path / "t.tex").write_text(
        f"\\documentclass{{article}}\\usepackage{{booktabs}}\\begin{{document}}\n{body}\\end{{document}}"
    )
    result = subprocess.run(["pdflatex", "-halt-on-error", "-no-shell-escape", "t.tex"], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-1000:]


@pytest.mark.parametrize(
    ("arguments", "expected_labels"),
    [
        (("fit", WAVE, "-a", "tpisvr", "--interval", 0.9), ("upper bound function", "support vectors", "90% interval")),
        (("fit", HOUSES), ("actual price", "residual")),
        (("cv", HOUSES, "--interval", 0.9), ("held-out predictions: nested 5-fold CV", "interval")),
        (("compare", HOUSES), ("(best)", "single fold")),
        (("compare", HOUSES, WAVE), ("critical difference", "TPISVR")),
        (("compare", WAVE, "-a", "tsvr,svr", "--figure", "curves"), ("TSVR", "SVR")),
        (("compare", WAVE, "-a", "tsvr,svr", "--contaminate", "0,0.2"), ("TSVR", "contaminated training targets")),
        (("fit", HOUSES, "-a", "tbsvr", "--figure", "surface"), ("reg", "validation error")),
    ],
)
def test_figure_labels(tsvr, tmp_path, arguments, expected_labels):
    tsvr(*arguments, "--plot", "f.svg")
    svg_text = (tmp_path / "f.svg").read_text()
    assert not [label for label in expected_labels if label not in svg_text]


@pytest.mark.parametrize("text", ["=A1", "+A1", "-A1", "@SUM(A1)", "\t=A1", "\r=A1", "  =A1"])
def test_escape_formula_with_formula_prefix(text):
    assert escape_formula(text) == "'" + text
