"""Exclusion of a final totals row by every command, without the exclusion of data rows."""

import numpy as np
import pytest
from support import parse_csv_columns

from tsvr_cli.io.columns.prediction_data import PredictionReader, convert_in_memory_features
from tsvr_cli.io.columns.training_data import read_training_file
from tsvr_cli.io.formats import delimited, source

AREAS = 50 + np.arange(30) * 7 % 31
PRICES = 3 * AREAS + np.arange(30) % 4
LABELS_BY_COLUMN = {
    "site": ["north", "south"] * 15,
    "id": [f"p{i}" for i in range(30)],
    "day": [f"2024-01-{day:02}" for day in range(1, 31)],
}
TOTALS_ROW = f"Total,{AREAS.sum()},{PRICES.sum()}\n"


def make_csv(label_column):
    rows = zip(LABELS_BY_COLUMN[label_column], AREAS, PRICES, strict=True)
    return f"{label_column},area,price\n" + "".join(f"{label},{area},{price}\n" for label, area, price in rows)


@pytest.mark.parametrize("label_column", LABELS_BY_COLUMN)
@pytest.mark.parametrize("last_row", [TOTALS_ROW, TOTALS_ROW.removeprefix("Total")], ids=["labeled", "unlabeled"])
def test_score_and_predict_exclude_totals_row(tsvr, tmp_path, label_column, last_row):
    (tmp_path / "clean.csv").write_text(make_csv(label_column))
    (tmp_path / "totals.csv").write_text(make_csv(label_column) + last_row)
    tsvr("fit", "totals.csv", "-o", "model")
    result = tsvr("score", "model", "totals.csv", "-f", "json")
    assert result.json["rows"] == 30
    assert result.err == "Excluded the totals row (line 32).\n"
    assert tsvr("predict", "model", "totals.csv").out == tsvr("predict", "model", "clean.csv").out


def test_cv_test_file_with_totals_row(tsvr, tmp_path):
    (tmp_path / "clean.csv").write_text(make_csv("site"))
    (tmp_path / "totals.csv").write_text(make_csv("site") + TOTALS_ROW)
    result = tsvr("cv", "clean.csv", "--test", "totals.csv", "--predictions", "out.csv")
    assert "totals row (line 32)" in result.err
    assert parse_csv_columns((tmp_path / "out.csv").read_text())["actual"].tolist() == PRICES.tolist()


@pytest.mark.parametrize("chunk_bytes", [16, source.CHUNK_BYTES])
@pytest.mark.parametrize(
    ("last_rows", "expected_row_count"),
    [
        (TOTALS_ROW, 30),
        (f"Average,{AREAS.mean():.1f},{PRICES.mean():.1f}\n", 30),
        ("Average,52,157\n", 31),
        (TOTALS_ROW + "north,52,157\n", 32),
        ("Total,52,157\nTotal,53,160\n", 32),
    ],
)
def test_only_final_aggregate_row_is_excluded(tmp_path, monkeypatch, chunk_bytes, last_rows, expected_row_count):
    monkeypatch.setattr(source, "CHUNK_BYTES", chunk_bytes)
    monkeypatch.setattr(delimited, "MIN_BLOCK_BYTES_PER_COLUMN", 1)
    path = tmp_path / "data.csv"
    path.write_text(make_csv("site"))
    schema = read_training_file(str(path)).datasets[0].schema
    path.write_text(make_csv("site") + last_rows)
    assert len(read_training_file(str(path)).datasets[0]) == expected_row_count
    line_numbers = PredictionReader(str(path), schema).read_all_rows().line_numbers
    assert line_numbers.tolist() == list(range(2, expected_row_count + 2))


def test_prediction_data_with_category_named_total(tmp_path):
    path = tmp_path / "data.csv"
    path.write_text(make_csv("site").replace("south", "Total"))
    schema = read_training_file(str(path)).datasets[0].schema
    path.write_text("site,area\n" + "north,60\n" * 5 + "Total,70\n")
    assert len(PredictionReader(str(path), schema).read_all_rows().line_numbers) == 6


def test_in_memory_data_retains_totals_row(tmp_path):
    path = tmp_path / "data.csv"
    path.write_text(make_csv("site"))
    schema = read_training_file(str(path)).datasets[0].schema
    columns = {"site": [*LABELS_BY_COLUMN["site"], "Total"], "area": [*AREAS, AREAS.sum()]}
    assert len(convert_in_memory_features(columns, schema)) == 31
