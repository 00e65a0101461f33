"""Exported models, executed by ONNX Runtime and SQLite, must match `tsvr predict`."""

import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pandas as pd
import pytest
from support import HOUSES, ROOT, VISITS, make_mixed_table, make_regression, parse_csv_columns, write_csv


def predict_with_onnx(table):
    """Validate m.onnx, run it on `table`, and return its outputs by name."""
    onnx.checker.check_model("m.onnx", full_check=True)
    session = onnxruntime.InferenceSession("m.onnx")
    input_feed = {}
    for graph_input in session.get_inputs():
        column, is_string = table[graph_input.name], graph_input.type == "tensor(string)"
        if is_string:
            column = column.astype(object).fillna("").map(str)
        elif not pd.api.types.is_numeric_dtype(column):
            column = (pd.to_datetime(column).dt.as_unit("s") - pd.Timestamp(0).as_unit("s")) / pd.Timedelta(days=1)
        input_feed[graph_input.name] = column.to_numpy(object if is_string else float)[:, None]
    outputs = zip(session.get_outputs(), session.run(None, input_feed), strict=True)
    return {graph_output.name: values[:, 0] for graph_output, values in outputs}


def predict_with_sql(table):
    """Run m.sql on `table` in SQLite, and return the result columns by name."""
    with closing(sqlite3.connect(":memory:")) as connection:
        table.to_sql("data", connection, index=False)
        result = pd.read_sql(Path("m.sql").read_text(), connection)
    return {name: values.to_numpy(float) for name, values in result.items()}


PREDICTORS_BY_FORMAT = {"onnx": predict_with_onnx, "sql": predict_with_sql}


def assert_export_matches_predict(tsvr, table, export_formats=("onnx", "sql"), model_path="m"):
    table.to_csv("new.csv", index=False)
    expected = parse_csv_columns(tsvr("predict", model_path, "new.csv").out)
    for export_format in export_formats:
        tsvr("export", model_path, "-o", f"m.{export_format}")
        actual = PREDICTORS_BY_FORMAT[export_format](table)
        assert list(actual) == [name for name in expected if name.startswith("prediction")]
        for name, values in actual.items():
            np.testing.assert_allclose(values, expected[name], rtol=0, atol=1e-6)


def make_prediction_table():
    """Return training rows, rows with unseen or uppercase categories, and dates around the end of February.

    The dates test the century rule for leap years: 2000 has a leap day, but 1900 and 2100 do not.
    """
    unseen_table = make_mixed_table(120, 1, step_hours=31)
    unseen_table.loc[:9, "kind"] = "new"
    unseen_table.loc[10:19, "kind"] = "PLAIN"
    unseen_table.loc[20:29, "lit"] = "TRUE"
    century_tables = [make_mixed_table(12, 2, start, 11) for start in ("1900-02-26", "2100-02-26", "2000-02-26")]
    return pd.concat([make_mixed_table()[:50], unseen_table, *century_tables])


@pytest.mark.parametrize(
    "options", ["", "--transform log", "--no-scale -a svr", "-k rbf", "-k laplace -a tbsvr", "-k poly", "-k learned"]
)
def test_export_with_all_column_types(tsvr, options):
    make_mixed_table().to_csv("t.csv", index=False)
    tsvr("fit", "t.csv", "-o", "m", *options.split())
    assert_export_matches_predict(tsvr, make_prediction_table(), ["onnx"] if "-k" in options else ["onnx", "sql"])


@pytest.mark.parametrize("fixture_name", ["format1_learned", "format1_linear", "format3_cells"])
def test_onnx_export_with_earlier_format_versions(tsvr, fixture_name):
    """The fixture format3_cells also covers the PIC approximation."""
    table, model_path = pd.read_csv(HOUSES), ROOT / f"tests/fixtures/{fixture_name}.joblib"
    assert_export_matches_predict(tsvr, table, ["onnx"], model_path)
    assert_export_matches_predict(tsvr, table[:1], ["onnx"], model_path)


def test_export_with_target_encoding_missing_tokens_and_multiple_targets(tsvr):
    rng = np.random.default_rng(0)
    category_codes = rng.integers(300, size=2000)
    x = rng.normal(size=2000).round(3)
    categories = np.char.add("s", category_codes.astype(str))
    table = pd.DataFrame({"shop": categories, "x": x, "a": x + np.sin(category_codes), "b": x**2})
    table.loc[::9, "x"] = -200
    table.loc[::7, "b"] = np.nan
    table.loc[::50, "shop"] = "unknown"
    table.to_csv("t.csv", index=False)
    tsvr("fit", "t.csv", "-t", "a,b", "--na", "-200,unknown", "-o", "m")
    assert_export_matches_predict(tsvr, table[:300])


def test_sql_export_with_1500_text_columns(tsvr, tmp_path):
    write_csv(tmp_path / "t.csv", *make_regression(30, 1500))
    tsvr("fit", "t.csv", "-o", "m")
    table = pd.read_csv("t.csv", dtype=str)
    table.iloc[0, :9] = ""
    table.iloc[1, :9] = "NA"
    assert_export_matches_predict(tsvr, table, ["sql"])
    with pytest.raises(Exception, match="no such column"):
        predict_with_sql(table.drop(columns="x3"))


def test_export_time_series_with_lag_columns(tsvr):
    tsvr("fit", VISITS, "--order", "date", "--lags", "1,7", "-o", "m")
    expected = parse_csv_columns(tsvr("predict", "m", VISITS).out)["prediction"]
    table = pd.read_csv(VISITS)
    table = table.assign(visits_lag1=table["visits"].shift(1), visits_lag7=table["visits"].shift(7))
    for export_format, predict in PREDICTORS_BY_FORMAT.items():
        assert "one step ahead" in tsvr("export", "m", "-o", f"m.{export_format}").err
        np.testing.assert_allclose(predict(table)["prediction"][7:], expected[7:], atol=1e-6)


def test_export_rejects_unsupported_format(tsvr, tmp_path):
    tsvr("fit", HOUSES, "-k", "rbf", "-o", "m")
    assert "export it to a .onnx" in tsvr("export", "m", "-o", "m.sql", status=1).err
    assert "must end in" in tsvr("export", "m", "-o", "m.txt", status=2).err
    assert not (tmp_path / "m.sql").exists()
