"""Prediction input and output: column matching, streaming, and CSV writing."""

import io
import os
import subprocess
import sys

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from tsvr_cli.data.dataset import Column, ColumnFormat, Schema
from tsvr_cli.errors import TsvrError
from tsvr_cli.io.columns.prediction_data import PredictionReader, convert_in_memory_features
from tsvr_cli.io.columns.training_data import read_training_file
from tsvr_cli.io.options import ReadOptions
from tsvr_cli.io.text_writers import CsvWriter

TOWN_COLUMN = Column("town", "category", ("7", "Bonn", "New York"), 1)
SCHEMA = Schema((TOWN_COLUMN, Column("floor area", file_index=3)), "price", 2, 4, missing_tokens=("-1",))
IN_MEMORY_COLUMNS = {"Floor Area": [1.5, None, 3], "other": [1, 2, 3], "town": ["bonn", "Paris", None]}


@pytest.fixture
def write_file(tmp_path):
    """Return a function that writes `text` to a temporary CSV file and returns its path."""

    def write_text(text):
        path = tmp_path / "new.csv"
        path.write_text(text, encoding="utf-8")
        return str(path)

    return write_text


def read_features(path, schema=SCHEMA, **options):
    return [row for batch in PredictionReader(path, schema, ReadOptions(**options)) for row in batch.features.tolist()]


@pytest.mark.parametrize(
    "text",
    [
        "town,floor area\nNew York,1.5\n7,2\n",
        "Title\n\nFloor_Area ;extra; TOWN\n1,5;x;new  york\n2;y;7.0\n",
        "New York,1.5\n7,2\n",
        "a\tNew York\t1.5\nb\t7\t2\n",
        "a,New York,,1.5\nb,7,9,2\n",
        "a,New York,8,1.5,\nb,7,9,2,\n",
    ],
)
def test_reader_matches_columns_by_name_or_position(write_file, text):
    assert read_features(write_file(text)) == [[2, 1.5], [0, 2]]


def test_reader_counts_missing_values_and_unseen_categories(write_file):
    reader = PredictionReader(write_file("town,floor area\nParis,-1\n,?\nBonn,3\n"), SCHEMA)
    np.testing.assert_array_equal(next(iter(reader)).features, [[-1, np.nan], [np.nan, np.nan], [1, 3]])
    assert "3 missing values" in reader.format_notes()[0]
    assert "town (1, such as 'Paris')" in reader.format_notes()[1]


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("town,area\nBonn,1\n", "missing 1 column that the model requires: floor area"),
        ("1,2,3,4,5\n", "cannot match 5 columns by position"),
        ("town,floor area\nBonn,big\n", "line 2, column 'floor area': 'big'"),
        ("town;floor area\nBonn;1,234\n", "--decimal"),
        ("1 1:2 2:3\n", "LIBSVM"),
    ],
)
def test_reader_rejects_invalid_input(write_file, text, expected_message):
    with pytest.raises(TsvrError, match=expected_message):
        read_features(write_file(text))


@pytest.mark.parametrize(
    "text",
    [
        "day;n;town;ok;y\n31/01/2024;1.234,5;Bonn;yes;1\n01/02/2024;1.234;New York;no;2\n"
        ";1,250;Bonn;;3\n?;?;Bonn;no;5\n",
        'day,n,y\n1/31/2024,"1,234.5",1\n1/2/2024,"1,234",2\n3/2/2024,1.234,4\n',
        'day,n,y\n2024-01-01,"1.234,5",1\n2024-01-02,"1,234",2\n2024-01-03,1.234,4\n',
        "n;y\n1,5;1\n2,25;2\n1,234;4\n",
        "w,share,y\n5 kg,10%,1\n6 kg,5.5%,2\n",
    ],
)
def test_single_row_parsing_matches_batch_parsing(write_file, text):
    dataset = read_training_file(write_file(text)).datasets[0]
    header, *lines = text.splitlines(keepends=True)
    for line, expected in zip(lines, dataset.features, strict=True):
        line_without_target = line[:-3] + "\n"
        for single_row_text in (header + line, line, line_without_target):
            np.testing.assert_array_equal(read_features(write_file(single_row_text), dataset.schema), [expected])


def test_reader_uses_training_date_order_unless_overridden(write_file):
    schema = Schema((Column("day", "date", format=ColumnFormat(date_order="dmy")),), "y", 1, 2)
    path = write_file("day\n1/2/1970\n1/31/1970\n")
    with pytest.raises(TsvrError, match="--date-order mdy"):
        read_features(path, schema)
    assert read_features(path, schema, date_order="mdy") == [[1], [30]]


def test_reader_treats_invalid_boolean_as_missing(write_file):
    schema = Schema((Column("ok", "boolean"),), "y", 1, 2)
    np.testing.assert_array_equal(read_features(write_file("ok\nyes\nmaybe\n0\n"), schema), [[1], [np.nan], [0]])


def test_reader_with_omitted_libsvm_features(write_file):
    schema = read_training_file(write_file("1 0:1 2:5\n2 1:3\n")).datasets[0].schema
    assert read_features(write_file("0 1:30\n1:2 9:1\n"), schema) == [[0, 30, 0], [0, 2, 0]]


@pytest.mark.parametrize(
    "make_table",
    [
        pytest.param(dict, id="dict"),
        pytest.param(pd.DataFrame, id="pandas"),
        pytest.param(lambda columns: pd.DataFrame(columns).convert_dtypes(), id="pandas_nullable"),
        pytest.param(pa.table, id="arrow"),
        pytest.param(lambda _: [["bonn", 1.5], ["Paris", None], [None, 3]], id="nested_list"),
    ],
)
def test_convert_in_memory_features_with_categories_and_missing_values(make_table):
    actual = convert_in_memory_features(make_table(IN_MEMORY_COLUMNS), SCHEMA)
    np.testing.assert_array_equal(actual, [[1, 1.5], [-1, np.nan], [np.nan, 3]])


def test_convert_in_memory_features_with_numeric_array():
    assert convert_in_memory_features(np.array([[7, 2]]), SCHEMA).tolist() == [[0, 2]]


def test_convert_in_memory_features_with_dates_and_booleans():
    schema = Schema((Column("day", "date"), Column("ok", "boolean")), "y", 2, 3)
    frame = pd.DataFrame({"day": pd.to_datetime(["1970-01-02 12:00", None]), "ok": [True, False]})
    for table in (frame, pa.table(frame)):
        np.testing.assert_array_equal(convert_in_memory_features(table, schema), [[1.5, 1], [np.nan, 0]])


@pytest.mark.skipif(os.name != "posix", reason="requires POSIX pipes")
@pytest.mark.parametrize("header", [b"", b"A title\ntown,floor area\n"])
def test_reader_streams_rows_from_pipe(monkeypatch, header):
    read_descriptor, write_descriptor = os.pipe()
    with open(read_descriptor) as stdin:
        monkeypatch.setattr(sys, "stdin", stdin)
        os.write(write_descriptor, header + b"Bonn,1\n")
        batches = iter(PredictionReader("-", SCHEMA))
        assert next(batches).features.tolist() == [[1, 1]]
        os.write(write_descriptor, b"New York,2.5\n7,")
        assert next(batches).features.tolist() == [[2, 2.5]]
        os.write(write_descriptor, b"3")
        os.close(write_descriptor)
        assert [batch.features.tolist() for batch in batches] == [[[0, 3]]]


def test_passthrough_columns_preserve_text_and_escape_formulas(write_file):
    text = 'id,=note,town,floor area\n007,"a,""b""",Bonn,-1.50\n8,=1+1,Bonn,2e0\n9,-2+3,Bonn,NA\n'
    reader = PredictionReader(write_file(text), SCHEMA, passthrough_selectors=("id,2", "floor area"))
    stream = io.BytesIO()
    writer = CsvWriter(stream, reader.passthrough_names, ["prediction"])
    for batch in reader:
        writer.write_batch(batch.passthrough_columns, [batch.features[:, 1]])
    assert stream.getvalue().decode().splitlines() == [
        "id,'=note,floor area,prediction",
        '007,"a,""b""",-1.50,-1.5',
        "8,'=1+1,2e0,2",
        "9,'-2+3,NA,",
    ]


def test_csv_writer_round_trips_floats():
    values = np.random.default_rng(0).normal(size=(200, 2)) * 10.0 ** np.arange(-100, 100)[:, None]
    stream = io.BytesIO()
    CsvWriter(stream, (), ["a", "b"]).write_batch((), list(values.T))
    assert np.loadtxt(io.BytesIO(stream.getvalue()), delimiter=",", skiprows=1).tolist() == values.tolist()


def test_reader_imports_dependencies_lazily(write_file, tmp_path):
    csv_path, parquet_path = (
        write_file("town,day,n,y\nUlm,2024-01-01,,1\nBonn,2024-01-02,2,3\n"),
        tmp_path / "data.parquet",
    )
    pd.read_csv(csv_path, parse_dates=["day"]).to_parquet(parquet_path)
    script = """if True:
        import io, sys
        from tsvr_cli.io.text_writers import CsvWriter
        from tsvr_cli.io.columns.prediction_data import PredictionReader
        from tsvr_cli.io.columns.training_data import read_training_file
        for path in sys.argv[1:]:
            schema = read_training_file(path).datasets[0].schema
            for batch in PredictionReader(path, schema, passthrough_selectors=("n",)):
                CsvWriter(io.BytesIO(), ["n"], ["p"]).write_batch(batch.passthrough_columns, [batch.features[:, 2]])
            lazy_modules = {"pandas", "scipy", "python_calamine", "chardet", "pyarrow.compute"}
            print(sorted(lazy_modules & set(sys.modules)))
    """
    command = [sys.executable, "-c", script, csv_path, parquet_path]
    assert subprocess.check_output(command, text=True).splitlines() == ["[]", "['pyarrow.compute']"]
