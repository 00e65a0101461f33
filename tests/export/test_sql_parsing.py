"""Exported SQL must match `tsvr predict`, or return NULL for a row that it cannot parse."""

import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from support import fit_dataset, parse_csv_columns

from tsvr_cli.api import load
from tsvr_cli.data.dataset import Column, Dataset, Schema
from tsvr_cli.errors import TsvrError
from tsvr_cli.io.model_file.container import save_models
from tsvr_cli.io.parsing.tokens import NUMERIC_MISSING_TOKENS
from tsvr_cli.model.model import ModelSet

ROW_COUNT = 120
RNG = np.random.default_rng(0)
NUMBERS = (RNG.choice([-1, 1, 1], ROW_COUNT) * 10 ** RNG.uniform(0, 7, ROW_COUNT)).round(2)
DATES = pd.Timestamp("2021-01-01") + pd.to_timedelta(RNG.integers(0, 1200 * 1440, ROW_COUNT), "min")
DURATION_MINUTES = RNG.integers(1, 5000, ROW_COUNT)
SWAP_SEPARATORS = str.maketrans(".,", ",.")
DATE_FORMATS = [
    *("%Y-%m-%d", "%Y-%m-%d %H:%M:%S", "%Y-%m-%dT%H:%M:%S.250Z", "%Y/%m/%d %H:%M", "%d/%m/%Y", "%m/%d/%y %I:%M %p"),
    *("%d.%m.%Y", "%d %b %Y", "%d-%b-%y", "%B %d, %Y", "%Y-%m", "%m/%Y", "%b %Y", "%Y %b", "%YM%m", "%G W%V"),
    *("%Y%m%d", "%Y%m", "%Y-%m-%d %H:%M+0530"),
]
UTC_DATES = DATES.tz_localize("UTC")
TOKENS_BY_FORMAT = {
    "plain": [f"{number}" for number in NUMBERS],
    "currency": [f"{'-' * (number < 0)}${abs(number):,.2f}" for number in NUMBERS.tolist()],
    "currency_before_sign": [f"£{number:,.0f}" for number in NUMBERS],
    "accounting": [f"({-number:,.2f})" if number < 0 else f"{number:,.2f}" for number in NUMBERS],
    "trailing_minus": [f"{abs(number)}{'-' * (number < 0)}" for number in NUMBERS.tolist()],
    "decimal_comma": [f"{number:,.2f} €".translate(SWAP_SEPARATORS) for number in NUMBERS],
    "space_separator": [f"{number:_.1f}".replace("_", "\xa0").replace(".", ",") for number in NUMBERS],
    "apostrophe_separator": [f"{number:_.1f}".replace("_", "'") for number in NUMBERS],
    "percent": [f"{number % 100:.1f}%" for number in NUMBERS],
    "unit": [f"{number % 100:.1f} kg" for number in NUMBERS],
    "square_unit": [f"{number % 100:.0f} m²" for number in NUMBERS],
    "magnitude_suffix": [f"${minutes / 10}{['', 'K', 'M', 'bn'][minutes % 4]}" for minutes in DURATION_MINUTES],
    "time_of_day": [f"{minutes // 60}:{minutes % 60:02}" for minutes in DURATION_MINUTES],
    "meridiem": list(DATES.strftime("%I:%M:%S %p")),
    "duration": [f"{minutes // 60}h {minutes % 60}m" for minutes in DURATION_MINUTES],
    "timedelta": [str(pd.Timedelta(minutes=minutes)) for minutes in DURATION_MINUTES],
    "boolean": list(RNG.choice(["Yes", "no", "TRUE", "f"], ROW_COUNT)),
    "quarter": list(DATES.to_period("Q").astype(str)),
    "week_range": list(DATES.to_period("W").astype(str)),
    "london": list(UTC_DATES.tz_convert("Europe/London").astype(str)),
    "tokyo": list(UTC_DATES.tz_convert("Asia/Tokyo").astype(str)),
    "several_zones": [str(date.tz_convert(RNG.choice(["Asia/Tokyo", "America/Denver"]))) for date in UTC_DATES],
    "category": list(RNG.choice(["New York", "Köln", "it's", "None", "東京", "a", "7"], ROW_COUNT)),
    "numeric_category": list(RNG.choice(["1.00", "0.50", "1.50", "007", "-2", "1e3"], ROW_COUNT)),
    **{date_format: list(DATES.strftime(date_format)) for date_format in DATE_FORMATS},
}


def fit_and_export_sql(tsvr, format_name, *options):
    """Fit a model to the tokens of `format_name`, export it to m.sql, and return the result of `tsvr export`."""
    tokens = [*TOKENS_BY_FORMAT[format_name], "", "NA", "?", ""]
    target = np.random.default_rng(1).normal(size=len(tokens))
    pd.DataFrame({"x": tokens, "y": target}).to_csv("train.csv", index=False)
    categorical_options = ["--categorical", "x"] if "category" in format_name else []
    tsvr("fit", "train.csv", "-p", "c=1", "--keep-extremes", "-o", "m", *categorical_options, *options)
    return tsvr("export", "m", "-o", "m.sql")


def run_sql(table):
    """Run m.sql on `table` in SQLite, and return the predictions with NULL converted to NaN."""
    with closing(sqlite3.connect(":memory:")) as connection:
        table.to_sql("data", connection)
        return pd.read_sql(Path("m.sql").read_text(), connection)["prediction"].to_numpy(float)


def mutate_text(text, rng):
    """Replace 0 to 2 characters of `text` with a string from `rng`, and uppercase the result with probability 0.1."""
    index = rng.integers(len(text) + 1)
    insertion = rng.choice(["", "", *"0019 .,:-+/()$%eEkKTZxÖ²\t\xa0", "00", ".0", "\u0308"])
    text = text[:index] + insertion + text[index + rng.integers(3) :]
    return text.upper() if rng.random() < 0.1 else text


@pytest.mark.parametrize("format_name", TOKENS_BY_FORMAT)
def test_sql_parses_training_format(tsvr, format_name):
    fit_and_export_sql(tsvr, format_name)
    expected = parse_csv_columns(tsvr("predict", "m", "train.csv").out)["prediction"]
    actual = run_sql(pd.read_csv("train.csv", dtype=str, keep_default_na=False))
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-8)


@pytest.mark.parametrize("format_name", sorted(TOKENS_BY_FORMAT.keys() - {"category"}))
def test_sql_with_types_inferred_by_pandas(tsvr, format_name):
    fit_and_export_sql(tsvr, format_name)
    expected = parse_csv_columns(tsvr("predict", "m", "train.csv").out)["prediction"]
    actual = run_sql(pd.read_csv("train.csv", na_values=["?"]))
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-8)


@pytest.mark.parametrize("format_name", TOKENS_BY_FORMAT)
@pytest.mark.filterwarnings("ignore::tsvr_cli.errors.TsvrWarning")
def test_sql_with_mutated_text_returns_null_or_matches_predict(tsvr, format_name):
    fit_and_export_sql(tsvr, format_name, "--na", "-200,unknown")
    rng, model, training_tokens = np.random.default_rng(2), load("m"), TOKENS_BY_FORMAT[format_name]
    tokens = [mutate_text(token, rng) for token in 3 * training_tokens]
    tokens += [str(rng.choice(format_tokens)) for format_tokens in TOKENS_BY_FORMAT.values()]
    tokens += ["-200", "-200.0", "Unknown", "inf", "1e999", "abc", "0x10", "KÖLN", "Zürich", "ａ", "2024-02-30"]
    predictions = run_sql(pd.DataFrame({"x": tokens}))
    non_null_results = [(token, value) for token, value in zip(tokens, predictions, strict=True) if not np.isnan(value)]
    assert len(non_null_results) > 10

    is_temporal = model._models.schema.columns[0].kind in ("date", "time")
    mismatches = []
    for token, actual in non_null_results:
        try:  # the reader infers the decimal separator from the training tokens
            expected = model.predict({"x": [token, *training_tokens[:9]]})[0]
        except TsvrError:
            expected = np.nan
        is_day_or_hour_count = is_temporal and pd.notna(pd.to_numeric(token.strip(), errors="coerce"))
        if actual != pytest.approx(expected, rel=1e-12, abs=1e-8) and not (np.isnan(expected) and is_day_or_hour_count):
            mismatches.append((token, actual, expected))
    assert mismatches == []


@pytest.mark.parametrize("format_name", ["plain", "currency", "time_of_day", "boolean", "%Y%m%d"])
def test_sql_with_missing_and_invalid_tokens(tsvr, format_name):
    fit_and_export_sql(tsvr, format_name)
    missing_tokens = [None, *(token.upper() for token in NUMERIC_MISSING_TOKENS)]
    np.testing.assert_allclose(run_sql(pd.DataFrame({"x": missing_tokens})), load("m").predict({"x": missing_tokens}))
    assert np.isnan(run_sql(pd.DataFrame({"x": ["maybe", "12 apples", "$", "1.2.3.4"]}))).all()


@pytest.mark.parametrize("format_name", ["london", "tokyo"])
@pytest.mark.filterwarnings("ignore::tsvr_cli.errors.TsvrWarning")
def test_sql_converts_dates_to_training_time_zone(tsvr, format_name):
    fit_and_export_sql(tsvr, format_name)
    dst_transition_hours = pd.date_range("2025-03-29 23:00", periods=5, freq="h", tz="UTC")
    instants = dst_transition_hours.append(UTC_DATES)
    expected = load("m").predict(pd.DataFrame({"x": instants.tz_convert("Asia/Kolkata")}))
    actual = run_sql(pd.DataFrame({"x": instants.strftime("%Y-%m-%dT%H:%MZ")}))
    np.testing.assert_allclose(actual, expected, atol=1e-8)


@pytest.mark.filterwarnings("ignore::tsvr_cli.errors.TsvrWarning")
def test_sql_with_unseen_categories(tsvr):
    fit_and_export_sql(tsvr, "category")
    tokens = ["Paris", "new  york", "köln", "大阪", "Zürich", "07", "8", "2.5", "-"]
    np.testing.assert_allclose(run_sql(pd.DataFrame({"x": tokens})), load("m").predict({"x": tokens}))


def test_sql_with_ambiguous_null_category(tsvr):
    assert "the category 'None' to NULL" in fit_and_export_sql(tsvr, "category").err
    assert np.isnan(run_sql(pd.DataFrame({"x": [None, "a"]}))).tolist() == [True, False]


def test_sql_with_ambiguous_numeric_category(tsvr):
    pd.DataFrame({"x": ["1.1", "1.10", "2"] * 9, "y": [1, 5, 3] * 9}).to_csv("train.csv", index=False)
    tsvr("fit", "train.csv", "--categorical", "x", "-o", "m")
    tsvr("export", "m", "-o", "m.sql")
    assert np.isnan(run_sql(pd.DataFrame({"x": [1.1, 2.0]}))).tolist() == [True, False]


@pytest.mark.parametrize("export_format", ["sql", "onnx"])
@pytest.mark.parametrize(("column_name", "category"), [("c", "\ud83d"), ("\ud83d", "b")], ids=["category", "name"])
def test_export_rejects_lone_surrogate(tsvr, export_format, column_name, category):
    """The reader rejects lone surrogates, but a model saved by an earlier release can contain them."""
    columns = Column("x"), Column(column_name, "category", ("a", category), file_index=1)
    row_indices = np.arange(30.0)
    dataset = Dataset(Schema(columns, "y", 2, 3), np.column_stack([row_indices, row_indices % 2]), row_indices % 7)
    save_models(ModelSet((fit_dataset(dataset),)), Path("m"))
    assert "lone surrogate" in tsvr("export", "m", "-o", f"m.{export_format}", status=1).err
    assert not Path(f"m.{export_format}").exists()
