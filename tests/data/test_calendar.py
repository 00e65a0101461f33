"""Calendar features of date columns: cycle selection, encoding, and extrapolation to future dates."""

from datetime import UTC, datetime, timedelta
from pathlib import Path

import numpy as np
import pytest
from support import compute_rmse, parse_csv_columns

from tsvr_cli.data.calendar import fit_calendar_encoder

EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
START_DATE = datetime(2021, 1, 1)


def write_visits_csv(path, day_offsets):
    """Write noisy visit counts for `day_offsets` after `START_DATE` to `path`, and return the noise-free counts."""
    dates = [START_DATE + timedelta(days=offset) for offset in day_offsets]
    signal = np.array(
        [100 - 40 * (date.weekday() == 6) + 15 * np.sin(date.timetuple().tm_yday / 58.2) for date in dates]
    )
    target = signal + np.random.default_rng(0).normal(size=len(signal))
    lines = [f"{date:%Y-%m-%d},{value}\n" for date, value in zip(dates, target, strict=True)]
    Path(path).write_text("date,visits\n" + "".join(lines))
    return signal


@pytest.mark.parametrize(
    ("days", "expected_cycles"),
    [
        (np.arange(10), []),
        (np.arange(60), ["weekday"]),
        (np.arange(800), ["day", "season", "weekday"]),
        (np.arange(0, 800, 7), ["day", "season"]),
        (np.arange("2020-01", "2022-01", dtype="M8[M]").astype("M8[D]").astype(int), ["day", "season"]),
        (np.arange("1990", "2022", dtype="M8[Y]").astype("M8[D]").astype(int), []),
        (np.arange(100) / 24, ["hour"]),
    ],
)
def test_fit_calendar_encoder_selects_cycles_by_date_range(days, expected_cycles):
    encoder = fit_calendar_encoder(0, days.astype(float), np.ones(len(days)))
    assert list(encoder.feature_names_by_cycle if encoder else ()) == expected_cycles


def test_weekday_and_hour_features_match_datetime():
    hours = np.random.default_rng(0).integers(-500_000, 500_000, 3000)
    encoder = fit_calendar_encoder(0, hours / 24, np.ones(3000))
    feature_names = np.concatenate(list(encoder.feature_names_by_cycle.values()))
    features = np.empty((3000, encoder.feature_count))
    encoder.write_features(hours / 24, features)
    one_hot_slice = slice(-31, None)  # 7 weekday indicators and 24 hour indicators
    for hour, row in zip(hours.tolist(), features, strict=True):
        timestamp = EPOCH + timedelta(hours=hour)
        active_names = list(feature_names[one_hot_slice][row[one_hot_slice] == 1])
        assert active_names == [f"{timestamp:%A}", f"hour {timestamp.hour}"]


@pytest.mark.parametrize("kernel", ["linear", "rbf", "learned"])
def test_predict_extrapolates_weekly_and_annual_seasonality(tsvr, kernel):
    write_visits_csv("train.csv", range(800))
    expected = write_visits_csv("test.csv", range(800, 860))
    tsvr("fit", "train.csv", "-k", kernel, "-o", "m")
    actual = parse_csv_columns(tsvr("predict", "m", "test.csv").out)["prediction"]
    assert compute_rmse(actual, expected) < 1
    assert tsvr("inspect", "m", "-f", "json").json["importance"] == {"date": 1}


def test_inspect_reports_calendar_coefficients(tsvr):
    write_visits_csv("train.csv", range(60))
    tsvr("fit", "train.csv", "-o", "m")
    report = tsvr("inspect", "m", "-f", "json").json
    coefficients = report["coefficients"]
    sunday_day_number = (datetime(2021, 1, 3, tzinfo=UTC) - EPOCH).days
    expected = report["intercept"] + coefficients["date"] * sunday_day_number + coefficients["date: Sunday"]
    assert parse_csv_columns(tsvr("predict", "m", "train.csv").out)["prediction"][2] == pytest.approx(expected)
    assert coefficients["date: Monday"] - coefficients["date: Sunday"] == pytest.approx(40, abs=2)
