"""Tests of the output formats, which the suffix of the output file selects."""

import subprocess
from datetime import date
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import COMMAND, HOUSES, WAVE, parse_csv_columns

from tsvr_cli.io import xlsx_writer
from tsvr_cli.io.output import resolve_destination
from tsvr_cli.io.parsing.raw_column import RawColumn, TokenColumn
from tsvr_cli.io.row_writer import open_row_writer

TABLE_READERS = {
    "o.txt": pd.read_csv,
    "o.TSV": lambda path: pd.read_csv(path, sep="\t"),
    "o.ndjson": lambda path: pd.read_json(path, lines=True, precise_float=True),
    "o.jsonl.xz": lambda path: pd.read_json(path, lines=True, precise_float=True),
    "o.Parquet": pd.read_parquet,
    "o.xlsx": lambda path: pd.read_excel(path, engine="openpyxl"),
    "o.CSV.GZ": lambda path: pd.read_csv(path, compression="gzip"),
    "o.csv.bz2": pd.read_csv,
    "o.csv.zst": lambda path: pd.read_csv(pa.input_stream(path)),
}
ROW_OUTPUT_COMMANDS = [
    ("predict", "m", HOUSES, "--keep", "district,area", "-o"),
    ("explain", "m", HOUSES, "--keep", "area", "-o"),
    ("generate", "sinc", "-o"),
    ("cv", WAVE, "--predictions"),
]


@pytest.mark.parametrize("command", ROW_OUTPUT_COMMANDS, ids=lambda command: command[0])
def test_suffix_sets_format(tsvr, command):
    tsvr("fit", HOUSES, "-o", "m")
    tsvr(*command, "expected.csv")
    for name, read_table in TABLE_READERS.items():
        tsvr(*command, name)
        pd.testing.assert_frame_equal(read_table(name), pd.read_csv("expected.csv"), check_dtype=False, obj=name)
    assert not list(Path().glob(".tsvr-*"))


@pytest.mark.parametrize("command", ROW_OUTPUT_COMMANDS, ids=lambda command: command[0])
@pytest.mark.parametrize("name", ["o.json", "o.XLS", "o.feather", "o.csv.zip", "o.parquet.gz", "o.joblib"])
def test_unsupported_suffix_is_rejected(tsvr, command, name):
    assert "rows cannot be written as" in tsvr(*command, name, status=2).err
    assert not Path(name).exists()


def test_format_option_with_output_suffix(tsvr):
    assert "conflicts with the suffix" in tsvr("predict", "m", WAVE, "-f", "csv", "-o", "o.jsonl", status=2).err
    assert resolve_destination("--output", Path("o.txt"), "jsonl").format == "jsonl"


@pytest.mark.parametrize("name", ["m.csv", "m.ONNX", "m.sql", "m.parquet", "m.joblib.gz"])
def test_model_suffix_of_another_format_is_rejected(tsvr, name):
    assert "a model cannot be saved as" in tsvr("compare", WAVE, "-o", name, status=2).err


def test_kept_column_types_across_batches(tmp_path):
    notes = ["=1+1", "<r>&</r>"]
    for file_name in ("o.parquet", "o.xlsx"):
        destination = resolve_destination("--output", tmp_path / file_name)
        with open_row_writer(destination, ["code", "size", "=note", "day"], ["p"]) as writer:
            for *tokens, value in zip(["7", "007"], ["1", "1.5"], notes, [2.0, np.nan], strict=True):
                kept_columns = [
                    *(RawColumn(text=TokenColumn.from_strings([token])) for token in tokens),
                    RawColumn(np.ones(1), kind="date"),
                ]
                writer.write_batch(kept_columns, [np.array([value])])
    expected_date = date(1970, 1, 2)
    expected = {"code": ["7", "007"], "size": [1, 1.5], "=note": notes, "day": [expected_date] * 2, "p": [2, None]}
    assert pq.read_table(tmp_path / "o.parquet").to_pydict() == expected
    sheet = openpyxl.load_workbook(tmp_path / "o.xlsx").active
    assert [(cell.value, cell.data_type) for cell in sheet["C"]] == [(note, "s") for note in ["=note", *notes]]
    assert sheet["D2"].value.date() == expected_date


def test_xlsx_row_limit(tsvr, monkeypatch):
    assert "1,048,575 data rows" in tsvr("generate", "sinc", "--rows", 2**20, "-o", "o.xlsx", status=1).err
    tsvr("fit", WAVE, "-o", "m")
    Path("o.xlsx").write_text("original")
    monkeypatch.setattr(xlsx_writer, "MAX_ROWS", 10)
    assert "10 data rows" in tsvr("predict", "m", WAVE, "-o", "o.xlsx", status=1).err
    assert Path("o.xlsx").read_text() == "original"
    assert not list(Path().glob(".tsvr-*"))


@pytest.mark.parametrize("kernel", ["linear", "rbf"])
def test_explain_wide_sparse_rows_with_address_space_limit(tsvr, kernel):
    lines = [f"{index % 7} {index % 7 + 1}:1 {60_000 - index}:1\n" for index in range(40)]
    Path("wide.svm").write_text("".join(lines))
    Path("two.svm").write_text("".join(lines[:2]))
    tsvr("fit", "wide.svm", "-k", kernel, "-o", "m")
    command = ["bash", "-c", 'ulimit -v 2600000; exec "$@"', "bash", *COMMAND, "explain", "m", "two.svm", "-j", "2"]
    prediction, *shapley_terms = parse_csv_columns(subprocess.check_output(command, text=True)).values()
    assert len(prediction) == 2
    np.testing.assert_allclose(np.sum(shapley_terms, axis=0), prediction, atol=1e-9)
