"""Snapshot tests of output keys and predictions, which a refactoring must not change.

After an intended change, run `TSVR_REGENERATE=1 pytest tests/test_golden.py` and review the diff.
"""

import json
import os
from pathlib import Path

import joblib
import numpy as np
import pytest
from support import ROOT, make_mixed_table, parse_csv_columns

from tsvr_cli.io.model_file import schema
from tsvr_cli.io.model_file.codecs import StructCodec
from tsvr_cli.names import ALGORITHMS, KERNELS

GOLDEN_DIRECTORY = ROOT / "tests/golden"
# In standard deviations of the expected values. `learned` uses single precision, which varies between CPUs.
TOLERANCE, LEARNED_TOLERANCE = 1e-4, 1e-2
HOUSES, VISITS, WAVE = (f"examples/{name}.csv" for name in ("houses", "visits", "wave"))
SERIES_ARGUMENTS = f"{VISITS} --order date --lags 1,7"
REPORT_COMMANDS = {
    "fit": f"fit {HOUSES} --interval 0.9",
    "fit_series": f"fit {SERIES_ARGUMENTS}",
    "fit_targets": f"fit {HOUSES} -t price,rooms",
    "inspect": "inspect houses.joblib",
    "score": f"score houses.joblib {HOUSES}",
    "cv": f"cv {HOUSES} --interval 0.9 --folds 2",
    "cv_series": f"cv {SERIES_ARGUMENTS} --horizon 2 --folds 2",
    "cv_targets": f"cv {HOUSES} -t price,rooms --folds 2",
    "cv_contaminated": f"cv {WAVE} --contaminate 0,0.1 --folds 2",
    "compare": f"compare {HOUSES} {WAVE} -a lstsvr,tbsvr --folds 2",
    "rank": "rank scores.csv",
}


@pytest.fixture(autouse=True)
def link_examples(tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")


def load_golden(file_name, key, actual):
    """Return the expected value of `key` in `file_name`, after storing `actual` there if TSVR_REGENERATE is set."""
    path = GOLDEN_DIRECTORY / file_name
    values = json.loads(path.read_text()) if path.exists() else {}
    if os.environ.get("TSVR_REGENERATE"):
        values[key] = actual
        lines = (f"{json.dumps(name)}: {json.dumps(value)}" for name, value in sorted(values.items()))
        path.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    return values[key]


def list_json_keys(value, prefix=""):
    """Yield the dotted path of each key in the JSON `value`, after `prefix`. The items of a list share its path."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield prefix + key
            yield from list_json_keys(item, f"{prefix}{key}.")
    elif isinstance(value, list):
        for item in value:
            yield from list_json_keys(item, prefix)


def list_schema_keys(codec, prefix=""):
    if isinstance(codec, StructCodec):
        for key, item in codec.fields.values():
            yield prefix + key
            yield from list_schema_keys(item, f"{prefix}{key}.")
    elif hasattr(codec, "item"):
        yield from list_schema_keys(codec.item, prefix)


@pytest.mark.parametrize("name", REPORT_COMMANDS)
def test_report_keys(tsvr, name):
    tsvr("fit", HOUSES, "-p", "c=1", "--interval", 0.9, "-o", "houses.joblib")
    Path("scores.csv").write_text("dataset,a,b\nfirst,1,2\nsecond,1,3\nthird,2,1\n")
    arguments = REPORT_COMMANDS[name].split()
    actual = {
        "json": sorted(set(list_json_keys(tsvr(*arguments, "-f", "json").json))),
        "csv": tsvr(*arguments, "-f", "csv").out.splitlines()[0],
    }
    assert actual == load_golden("keys.json", name, actual)


def test_row_output_columns(tsvr):
    tsvr("fit", HOUSES, "-t", "price,rooms", "-p", "c=1", "--interval", 0.9, "-o", "m")
    tsvr(
        "compare",
        *SERIES_ARGUMENTS.split(),
        "-a",
        "lstsvr",
        "--interval",
        0.9,
        "--folds",
        2,
        "--predictions",
        "held_out.csv",
    )
    outputs = {
        "predict": tsvr("predict", "m", HOUSES, "-t", "price", "--bounds").out,
        "predict_targets": tsvr("predict", "m", HOUSES, "--bounds").out,
        "explain": tsvr("explain", "m", HOUSES, "-t", "price").out,
        "held_out": Path("held_out.csv").read_text(),
    }
    actual = {name: text.splitlines()[0] for name, text in outputs.items()}
    assert actual == load_golden("keys.json", "rows", actual)


def test_model_file_keys(tsvr):
    tsvr("fit", WAVE, "-p", "c=1", "-o", "m")
    actual = {"container": sorted(joblib.load("m")), "model": sorted(list_schema_keys(schema.MODEL_SET_CODEC))}
    assert actual == load_golden("keys.json", f"model_format_{schema.FORMAT_VERSION}", actual)


def assert_golden_predictions(key, output, tolerance):
    actual = {name: values.round(8).tolist() for name, values in parse_csv_columns(output).items()}
    expected = load_golden("predictions.json", key, actual)
    assert list(actual) == list(expected)
    expected_std = np.std(expected["prediction"])
    np.testing.assert_allclose(list(actual.values()), list(expected.values()), rtol=0, atol=tolerance * expected_std)


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("algorithm_name", ALGORITHMS)
def test_tuned_predictions(tsvr, algorithm_name, kernel):
    table = make_mixed_table(66).drop(columns="when")
    table[:60].to_csv("train.csv", index=False)
    table[60:].to_csv("new.csv", index=False)
    tsvr("fit", "train.csv", "-a", algorithm_name, "-k", kernel, "--interval", 0.8, "-o", "m")
    output = tsvr("predict", "m", "new.csv", "--bounds").out
    assert_golden_predictions(
        f"{algorithm_name}/{kernel}", output, LEARNED_TOLERANCE if kernel == "learned" else TOLERANCE
    )


def test_series_predictions(tsvr):
    tsvr("fit", VISITS, "--order", "date", "--interval", 0.9, "-o", "m")
    lines = tsvr("predict", "m", "--horizon", 8).out.splitlines()
    assert_golden_predictions("series", "\n".join(line.partition(",")[2] for line in lines), TOLERANCE)
