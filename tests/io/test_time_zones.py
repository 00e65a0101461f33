"""Dates with UTC offsets, compact date formats, and the validation of time series rows."""

import io

import numpy as np
import pandas as pd
import pytest
from support import ROOT

from tsvr_cli.api import load
from tsvr_cli.errors import TsvrError
from tsvr_cli.io.columns.training_data import read_training_file
from tsvr_cli.io.formats import parquet

FIXTURE_DIRECTORY = ROOT / "tests/fixtures"


def make_seasonal_table(dates):
    """Return a table whose target increases by 20 on Saturdays and by 9 at 08:00, in the local time of `dates`."""
    noise = np.random.default_rng(0).normal(size=len(dates))
    return pd.DataFrame({"t": dates, "y": 50 + 20 * (dates.day_of_week == 5) + 9 * (dates.hour == 8) + noise})


def parse_output(result):
    return pd.read_csv(io.StringIO(result.out))


@pytest.mark.parametrize("file_format", ["csv", "parquet", "jsonl"])
def test_calendar_features_use_local_time(tsvr, file_format):
    table = make_seasonal_table(pd.date_range("2024-01-01", periods=120, tz="Europe/Berlin"))
    table.to_csv("csv", index=False)
    table.to_parquet("parquet")
    table.astype({"t": str}).to_json("jsonl", orient="records", lines=True)
    tsvr("fit", file_format, "-o", "m")
    model = load("m")
    expected = model.predict(table)
    np.testing.assert_allclose(expected, table["y"], atol=4)
    np.testing.assert_allclose(model.predict({"t": table["t"].dt.tz_localize(None)}), expected)
    np.testing.assert_allclose(model.predict({"t": table["t"].dt.tz_convert("UTC")}), expected)
    np.testing.assert_allclose(model.predict({"t": table["t"].tolist()}), expected)
    table.assign(t=table["t"].dt.tz_convert("UTC")).to_csv("utc.csv", index=False)
    assert "Converted the dates in 't'" in tsvr("score", "m", "utc.csv").err


@pytest.mark.parametrize(
    ("frequency", "time_zone", "row_count", "has_local_steps"),
    [
        ("B", "Asia/Tokyo", 100, True),
        ("MS", "Europe/London", 60, True),
        ("D", "America/New_York", 240, True),
        ("6h", "Europe/Berlin", 200, True),
        ("6h", "Europe/Berlin", 200, False),
        ("h", "Europe/Berlin", 5755, False),
        ("h", "Europe/Berlin", 5800, False),
    ],
)
def test_forecast_dates_preserve_time_zone_and_frequency(tsvr, frequency, time_zone, row_count, has_local_steps):
    dates = pd.date_range(
        "2024-03-01", periods=row_count + 12, freq=frequency, tz=None if has_local_steps else time_zone
    )
    dates = dates.tz_localize(time_zone) if has_local_steps else dates
    make_seasonal_table(dates)[:row_count][::-1].to_csv("t.csv", index=False)
    tsvr("fit", "t.csv", "--order", "t", "--lags", "1,2", "-o", "m")
    forecast = parse_output(tsvr("predict", "m", "--horizon", 12))
    assert forecast["t"].tolist() == list(map(str, dates[row_count:]))


def test_hourly_forecast_with_dst_transition_after_training_data(tsvr):
    table = make_seasonal_table(pd.date_range("2024-02-20", "2024-04-10", freq="h", tz="Europe/Berlin"))
    table[:900].to_csv("t.csv", index=False)
    table[900:].drop(index=[1100, 1101]).to_csv("new.csv", index=False)
    tsvr("fit", "t.csv", "--order", "t", "--lags", "1", "-o", "m", "--keep-extremes")
    assert tsvr("score", "m", "new.csv", "-f", "json").json["rmse"] < 2.3
    forecast = parse_output(tsvr("predict", "m", "new.csv", "--horizon", 8))
    assert forecast["t"].iloc[-1] == "2024-04-10 08:00:00+02:00"
    assert forecast["prediction"].diff().iloc[-1] > 7


@pytest.mark.parametrize("time_zone", [None, "Asia/Tokyo"])
def test_passthrough_date_format_is_consistent_across_blocks(tsvr, monkeypatch, time_zone):
    dates = pd.to_datetime([*["2024-01-01 00:00"] * 4, "2024-01-02 06:00"]).tz_localize(time_zone)
    table = make_seasonal_table(dates)
    table.to_parquet("t.parquet")
    tsvr("fit", "t.parquet", "-p", "c=1", "-o", "m")
    monkeypatch.setattr(parquet, "compute_block_row_count", lambda column_count: 2)
    output = parse_output(tsvr("predict", "m", "t.parquet", "--keep", "t"))
    assert output["t"].tolist() == list(map(str, table["t"]))


def test_hourly_forecast_at_midnight_includes_time(tsvr):
    make_seasonal_table(pd.date_range("2024-01-01", periods=96, freq="h")).to_csv("t.csv", index=False)
    tsvr("fit", "t.csv", "--order", "t", "-o", "m")
    assert parse_output(tsvr("predict", "m", "--horizon", 1))["t"].tolist() == ["2024-01-05 00:00:00"]


@pytest.mark.parametrize(
    ("column_name", "values", "expected_type"),
    [
        ("x", pd.date_range("2024-01-01", periods=40).strftime("%Y%m%d"), "date"),
        ("OrderDate", [20240101, 20240102] * 20, "date"),
        ("x", pd.date_range("2020-01-01", periods=40, freq="MS").strftime("%Y%m"), "date"),
        ("amount", np.random.default_rng(0).integers(19e6, 21e6, 40), "number"),
        ("batch", [20240101, 20240102] * 20, "number"),
        ("week", range(202401, 202441), "number"),
    ],
)
def test_type_inference_with_compact_dates(tmp_path, column_name, values, expected_type):
    pd.DataFrame({column_name: values, "y": np.sin(range(40))}).to_csv(tmp_path / "t.csv", index=False)
    training_file = read_training_file(str(tmp_path / "t.csv"))
    assert training_file.datasets[0].schema.columns[0].kind == expected_type
    assert ("YYYYMMDD" in "".join(training_file.notes)) == (expected_type == "date")


@pytest.mark.parametrize("fixture_name", ["format4_offsets", "format4_offsets_series"])
def test_format_version_4_converts_offsets_to_utc(tsvr, fixture_name):
    csv_path = FIXTURE_DIRECTORY / f"{fixture_name}.csv"
    expected = pd.read_csv(csv_path)
    actual = parse_output(tsvr("predict", FIXTURE_DIRECTORY / f"{fixture_name}.joblib", csv_path))
    np.testing.assert_allclose(actual["prediction"], expected["prediction"], rtol=1e-12)


def test_log_transformed_series_rejects_zero_target(tsvr):
    table = make_seasonal_table(pd.date_range("2024-01-01", periods=64))
    table.loc[61, "y"] = 0
    table[:60].to_csv("t.csv", index=False)
    table[60:].to_csv("new.csv", index=False)
    options = "--order", "t", "--transform", "log"
    tsvr("fit", "t.csv", *options, "-o", "m")
    for command in ("predict", "score", "explain"):
        assert "'y' is 0 in line 3" in tsvr(command, "m", "new.csv", status=1).err
    with pytest.raises(TsvrError, match="'y' is 0 in row 2"):
        load("m").predict(table[60:])
    assert "'y' is 0 in line 3" in tsvr("cv", "t.csv", *options, "--test", "new.csv", status=1).err


@pytest.mark.parametrize("feature_names", ["x", "x,t"])
def test_cv_rejects_test_rows_before_training_rows(tsvr, feature_names):
    table = make_seasonal_table(pd.date_range("2024-01-01", periods=80, tz="Asia/Tokyo")).assign(x=np.sin(range(80)))
    table[:40].to_csv("early.csv", index=False)
    table[40:].to_csv("late.csv", index=False)
    options = "--order", "t", "-t", "y", "--features", feature_names
    assert "trained on future data" in tsvr("cv", "late.csv", *options, "--test", "early.csv", status=1).err
    assert "lstsvr" in tsvr("cv", "early.csv", *options, "--test", "late.csv").out
