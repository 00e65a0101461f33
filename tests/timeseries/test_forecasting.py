"""Time series forecasting: lag features, recursive forecasts, backtesting, and time column validation."""

import io

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import ROOT, VISITS, compute_rmse, parse_csv_columns

from tsvr_cli.api import load
from tsvr_cli.data.series import infer_frequency

SERIES_OPTIONS = "--order", "date", "--lags", "1..7"


def make_ar1_series(row_count=300, frequency="D", seed=0, start="2020-01-01", ar_coefficient=0.9):
    """Return a table of `row_count` dates from `start` at the pandas `frequency`, and an AR(1) process around 50.

    `seed` seeds the noise. An `ar_coefficient` of 1 gives a random walk.
    """
    noise, values = np.random.default_rng(seed).normal(size=row_count), np.zeros(row_count)
    for index in range(1, row_count):
        values[index] = ar_coefficient * values[index - 1] + noise[index]
    return pd.DataFrame({"date": pd.date_range(start, periods=row_count, freq=frequency), "y": 50 + values})


def write_table(table, path="t.csv"):
    table.to_csv(path, index=False)
    return path


def parse_output(result):
    return pd.read_csv(io.StringIO(result.out))


def test_forecast_matches_recursive_ridge_autoregression(tsvr):
    from sklearn.linear_model import Ridge

    values = make_ar1_series()["y"].to_numpy()
    path = write_table(pd.DataFrame({"t": range(300), "y": values}))
    tsvr("fit", path, "--order", "t", "--lags", "1,3", "-p", "c=0.5", "--no-scale", "-o", "m")
    ridge = Ridge(alpha=2).fit(np.column_stack([values[2:-1], values[:-3]]), values[3:])
    history = list(values)
    for _ in range(6):
        history.append(ridge.predict([[history[-1], history[-3]]])[0])
    expected = history[300:]
    forecast = parse_csv_columns(tsvr("predict", "m", "--horizon", 6).out)
    assert forecast["t"].tolist() == list(range(300, 306))
    np.testing.assert_allclose(forecast["prediction"], expected, rtol=1e-9)
    np.testing.assert_allclose(load("m").forecast(6).prediction, expected, rtol=1e-9)


@pytest.mark.parametrize("options", [[], ["-k", "learned"], ["--transform", "log", "--interval", 0.8]])
def test_predict_uses_only_preceding_observed_targets(tsvr, options):
    table = make_ar1_series()
    test_table = table[280:]
    tsvr("fit", write_table(table[:280]), *SERIES_OPTIONS, "-o", "m", *options)

    def predict_table(input_table):
        return parse_output(tsvr("predict", "m", write_table(input_table, "new.csv"))).to_numpy()

    # Without a target column, the predictions equal the recursive forecast.
    recursive_forecast = parse_output(tsvr("predict", "m", "--horizon", 20)).to_numpy()[:, 1:].astype(float)
    np.testing.assert_allclose(predict_table(test_table[["date"]]), recursive_forecast)
    np.testing.assert_allclose(predict_table(test_table[["date"]][5::4]), recursive_forecast[5::4])

    # With a target column, each row is a one-step-ahead forecast, regardless of the row order.
    one_step_forecast = predict_table(test_table)
    assert one_step_forecast[0] == pytest.approx(recursive_forecast[0])
    assert (one_step_forecast[1:, 0] != recursive_forecast[1:, 0]).all()
    np.testing.assert_allclose(predict_table(test_table[::-1]), one_step_forecast[::-1])
    np.testing.assert_allclose(load("m").predict(test_table), one_step_forecast[:, 0])
    report = tsvr("score", "m", write_table(test_table, "new.csv"), "-f", "json").json
    assert report["rmse"] == pytest.approx(compute_rmse(one_step_forecast[:, 0], test_table["y"]))

    # Replacing the targets from test row 10 onward affects the predictions only from test row 11 onward.
    shifted_target_forecast, missing_target_forecast = (
        predict_table(test_table.assign(y=test_table["y"].where(test_table.index < 290, replacement)))
        for replacement in (test_table["y"] + 9, np.nan)
    )
    for forecast in (shifted_target_forecast, missing_target_forecast):
        np.testing.assert_allclose(forecast[:11], one_step_forecast[:11])
        assert forecast[11, 0] != one_step_forecast[11, 0]

    # --horizon after a file is equivalent to appending rows with missing targets.
    extended_forecast = parse_output(tsvr("predict", "m", write_table(test_table[:10], "new.csv"), "--horizon", 10))
    np.testing.assert_allclose(extended_forecast["prediction"], missing_target_forecast[:, 0])


@pytest.mark.parametrize("options", ["", "--horizon 5 --gap 3 --interval 0.8", "-k rbf --horizon 4"])
@pytest.mark.parametrize(("shift_index", "shift_size"), [(200, 30), (299, 1e9)])
def test_cv_forecasts_have_no_lookahead_leakage(tsvr, options, shift_index, shift_size):
    table = make_ar1_series()

    def run_backtest(offset):
        path = write_table(table.assign(y=table["y"] + offset * (table.index >= shift_index)))
        tsvr("cv", path, *SERIES_OPTIONS, *options.split(), "--predictions", "p.csv")
        return pd.read_csv("p.csv").drop(columns="actual")

    original, shifted = run_backtest(0), run_backtest(shift_size)
    is_origin_shifted = original.index - original["steps_ahead"] >= shift_index
    assert not is_origin_shifted[shift_index]
    assert original["prediction"][shift_index] > 0
    pd.testing.assert_frame_equal(original[~is_origin_shifted], shifted[~is_origin_shifted])
    assert (original["last_value"] != shifted["last_value"])[is_origin_shifted].all()


def test_compare_includes_naive_and_seasonal_naive_baselines(tsvr, tmp_path):
    table = make_ar1_series()
    split_options = "--horizon", 10, "--gap", 2, "--folds", 2
    output_options = "--plot", "p.svg", "--predictions", "p.csv", "-f", "json"
    algorithms = f"lstsvr,{ROOT / 'examples/forest.py'}"
    report = tsvr(
        "compare", write_table(table), *SERIES_OPTIONS, "-a", algorithms, *split_options, *output_options
    ).json
    results = report["results"]
    assert [result["algo"] for result in results] == ["lstsvr", "forest", "last_value", "last_season", "mean"]
    assert list(results[0]["rmse_by_step"]) == list(map(str, range(3, 13)))
    predictions = pd.read_csv("p.csv").dropna()
    steps_ahead, target = predictions["steps_ahead"].astype(int), table["y"].to_numpy()
    seasonal_lags = 7 * -(-steps_ahead // 7)  # `steps_ahead` rounded up to a multiple of the seasonal period
    np.testing.assert_allclose(predictions["last_value"], target[predictions.index - steps_ahead])
    np.testing.assert_allclose(predictions["last_season"], target[predictions.index - seasonal_lags])
    assert results[0]["folds"][0]["train_rows"] == predictions.index[0] - 2 - 7  # minus --gap and the maximum lag
    assert "3 to 12 steps ahead" in (tmp_path / "p.svg").read_text()


def test_cv_with_test_file_matches_forecast(tsvr):
    table = make_ar1_series()
    train_path, test_path = write_table(table[:280]), write_table(table[280:], "u.csv")
    report = tsvr("cv", train_path, *SERIES_OPTIONS, "--test", test_path, "--horizon", 20, "-f", "json").json
    tsvr("fit", train_path, *SERIES_OPTIONS, "-o", "m")
    expected_rmse = compute_rmse(load("m").forecast(20).prediction, table["y"][280:])
    assert report["results"][0]["rmse"] == pytest.approx(expected_rmse)


def test_cv_rejects_overlapping_test_file(tsvr):
    path = write_table(make_ar1_series()[:280])
    assert "does not start after" in tsvr("cv", path, *SERIES_OPTIONS, "--test", path, status=1).err


def test_cv_applies_gap_without_lags(tsvr):
    path = write_table(make_ar1_series(60).assign(x=np.sin(np.arange(60))))

    def count_training_rows(gap):
        report = tsvr("cv", path, "-t", "y", "--order", "date", "--gap", gap, "-f", "json").json
        return np.array([fold["train_rows"] for fold in report["results"][0]["folds"]])

    assert (count_training_rows(0) - count_training_rows(4)).tolist() == [4] * 5


def test_interval_width_and_coverage_for_random_walk(tsvr):
    path = write_table(make_ar1_series(3000, ar_coefficient=1))
    options = "--order", "date", "--lags", 1, "--interval", 0.9
    tsvr("fit", path, *options, "--drop", "date", "-o", "m")
    forecast = load("m").forecast(36)
    interval_widths = forecast.interval_high - forecast.interval_low
    horizons = np.array([1, 9, 36])
    np.testing.assert_allclose(interval_widths[horizons - 1], 2 * 1.645 * np.sqrt(horizons), rtol=0.25)
    report = tsvr("cv", path, *options, "--horizon", 12, "-f", "json").json
    assert 0.85 < report["results"][0]["coverage"] < 0.96


@pytest.mark.parametrize(
    ("frequency", "seasonal_period"),
    [("D", 7), ("B", 5), ("W", 52), ("MS", 12), ("ME", 12), ("QE", 4), ("YS", 1), ("h", 24), ("15min", 96), ("28D", 1)],
)
def test_forecast_dates_follow_inferred_frequency(tsvr, frequency, seasonal_period):
    table = make_ar1_series(90, frequency, start="1921-03-01")
    path = write_table(table[:80].drop([11, 12, 50]).sample(frac=1, random_state=0))
    assert tsvr("fit", path, "--order", "date", "-o", "m", "-f", "json").json["season"] == seasonal_period
    forecast = parse_output(tsvr("predict", "m", "--horizon", 10))
    assert pd.to_datetime(forecast["date"], format="ISO8601").tolist() == table["date"][80:].tolist()


@given(st.integers(0, 1000), st.sampled_from([1 / 12, 0.25, 1, 5, 60]), st.integers(8, 400))
def test_infer_frequency_with_rounded_times_and_missing_steps(seed, step_size, step_count):
    steps = np.flatnonzero(np.r_[[True] * 6, np.random.default_rng(seed).random(step_count) < 0.8])
    times = (1950 + steps * step_size).round(2)
    np.testing.assert_array_equal(infer_frequency(times, "number").to_steps(times), steps - steps[-1])


def test_forecast_is_invariant_to_row_order_and_outlier(tsvr):
    def fit_and_forecast(training_table):
        tsvr("fit", write_table(training_table), *SERIES_OPTIONS, "-o", "m")
        return tsvr("predict", "m", "--horizon", 3).out

    table = make_ar1_series()
    missing_value_table, outlier_table = (
        table.assign(y=table["y"].mask(table.index == 150, value)) for value in (np.nan, 999_999)
    )
    expected = fit_and_forecast(missing_value_table)
    assert fit_and_forecast(missing_value_table[::-1]) == expected
    assert fit_and_forecast(outlier_table) == expected


@pytest.mark.parametrize(
    ("frequency", "date_format"), [("D", "%Y%m%d"), ("MS", "%Y%m"), ("D", "%d.%m.%Y"), ("MS", "%b %Y")]
)
def test_forecast_is_invariant_to_date_format(tsvr, frequency, date_format):
    def fit_and_forecast(input_table):
        tsvr("fit", write_table(input_table[:90]), *SERIES_OPTIONS, "-o", "m")
        return tsvr("predict", "m", write_table(input_table[90:]), "--horizon", 3).out

    table = make_ar1_series(100, frequency)
    expected = fit_and_forecast(table)
    assert fit_and_forecast(table.assign(date=table["date"].dt.strftime(date_format))) == expected


def make_bivariate_series():
    """Return a table with the independent AR(1) series y and z. The last 3 values of z are missing."""
    return make_ar1_series().assign(z=make_ar1_series(seed=1)["y"].mask(lambda series: series.index > 296))


def test_multi_target_forecast_uses_separate_lags(tsvr):
    path = write_table(make_bivariate_series())
    tsvr("fit", path, *SERIES_OPTIONS, "-t", "y,z", "-o", "both")
    tsvr("fit", path, *SERIES_OPTIONS, "-t", "z", "--drop", "y", "-o", "m")
    np.testing.assert_allclose(load("both").forecast(4).prediction[:, 1], load("m").forecast(7).prediction[3:])


def test_horizon_rejects_exogenous_features(tsvr):
    tsvr("fit", write_table(make_bivariate_series()), *SERIES_OPTIONS, "-t", "y", "-o", "m")
    assert "requires future values of z" in tsvr("predict", "m", "--horizon", 3, status=1).err


@pytest.mark.parametrize(
    ("row_index", "date", "expected_message"),
    [
        (9, "2020-01-09", "duplicate time step: 2020-01-09 in line 10 and 2020-01-09 in line 11"),
        (9, "2020-01-10 11:00", "2020-01-10 11:00:00 in line 11 is not aligned with the step of 1 day"),
        (299, "2020-10-26 11:00", "line 301 is not aligned with the step of 1 day"),
        (9, "2120-01-10", "longest interval without rows starts after 2020-10-26"),
        (9, None, "line 11, column 'date': the value is missing"),
    ],
)
def test_fit_rejects_invalid_dates(tsvr, row_index, date, expected_message):
    table = make_ar1_series()
    table.loc[row_index, "date"] = pd.Timestamp(date)
    assert expected_message in tsvr("fit", write_table(table), *SERIES_OPTIONS, status=1).err


@pytest.mark.parametrize(
    ("options", "expected_status", "expected_message"),
    [
        ("--lags 1..7", 2, "add --order"),
        ("--order date --lags 0..3", 2, "--lags must be"),
        ("--order date --lags 1..999999", 2, "--lags must be"),
        ("--order date --lags 2000", 1, "use shorter --lags"),
        ("--order date --lags 1 --gap 5000", 1, "--gap 5,000"),
        ("--order date --lags 1 --protocol paper", 1, "does not support time series forecasting"),
    ],
)
def test_cv_rejects_invalid_series_options(tsvr, options, expected_status, expected_message):
    assert expected_message in tsvr("cv", VISITS, *options.split(), status=expected_status).err


def test_predict_validates_dates(tsvr, tmp_path):
    tsvr("fit", VISITS, *SERIES_OPTIONS, "-o", "m")
    for dates, expected_message in (
        ("2025-02-01\n2025-02-01", "duplicate time step"),
        ("2025-02-01 12:00", "not aligned with the step"),
        ("2525-01-01", "limit"),
    ):
        (tmp_path / "new.csv").write_text(f"date\n{dates}\n")
        assert expected_message in tsvr("predict", "m", "new.csv", status=1).err
    (tmp_path / "new.csv").write_text("date\n")
    assert tsvr("predict", "m", "new.csv").out == "prediction\n"
