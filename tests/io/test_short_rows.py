"""Padding of rows that omit trailing empty cells, and errors for malformed rows."""

import numpy as np
import pytest

from tsvr_cli.errors import TsvrError
from tsvr_cli.io.columns.prediction_data import PredictionReader
from tsvr_cli.io.columns.training_data import read_training_file
from tsvr_cli.io.formats import delimited, source
from tsvr_cli.io.options import ReadOptions

HEADER = ["a", "b", "y"]


@pytest.fixture
def write_rows(tmp_path):
    """Return a function that writes `rows` to data.csv and returns the path."""

    def write_file(rows, delimiter=","):
        path = tmp_path / "data.csv"
        path.write_text("".join(delimiter.join(row) + "\n" for row in rows))
        return str(path)

    return write_file


def make_rows(short_indices=()):
    """Return 80 rows of 3 cells, except that the rows at `short_indices` omit the last cell."""
    return [[f"{i}.5", f"{i % 7}.25", f"{i % 5}.75"][: 2 if i in short_indices else 3] for i in range(80)]


@pytest.mark.parametrize("delimiter", ",;\t|")
@pytest.mark.parametrize("short_indices", [range(12), range(70, 80), range(5, 80), range(70), range(0, 80, 2)], ids=str)
def test_short_rows_are_padded(write_rows, delimiter, short_indices):
    path = write_rows([HEADER, *make_rows(short_indices)], delimiter)
    training_file = read_training_file(path)
    schema = training_file.datasets[0].schema
    assert schema.target_name == "y"
    assert training_file.file_row_indices[0].tolist() == [i for i in range(80) if i not in short_indices]
    assert f"Padded {len(short_indices)} short rows" in training_file.notes[1]
    features = PredictionReader(path, schema).read_all_rows().features
    assert features.tolist() == [[i + 0.5, i % 7 + 0.25] for i in range(80)]


def test_short_rows_in_separate_blocks(write_rows, monkeypatch):
    monkeypatch.setattr(source, "CHUNK_BYTES", 128)
    monkeypatch.setattr(delimited, "MIN_BLOCK_BYTES_PER_COLUMN", 1)
    assert len(read_training_file(write_rows([HEADER, *make_rows([10, 40, 70])])).datasets[0]) == 77
    with pytest.raises(TsvrError, match="line 12 has 2 cells"):
        read_training_file(write_rows([HEADER, *make_rows([10])]))


@pytest.mark.parametrize("delimiter", ", ")
def test_single_short_row_with_unambiguous_column_type(write_rows, delimiter):
    rows = [[f"2024-01-{day:02}", str(day % 5)] for day in range(1, 21)]
    path = write_rows([["day", "y"], *rows, ["2024-01-21"]], delimiter)
    assert len(read_training_file(path).datasets[0]) == 20


def test_two_column_file_with_majority_of_short_rows(write_rows):
    rows = [[f"2024-01-{day:02}", str(day % 5)][: 2 if day < 9 else 1] for day in range(1, 31)]
    assert len(read_training_file(write_rows([["day", "y"], *rows])).datasets[0]) == 8


def test_fixed_width_short_rows_are_padded_by_position(write_rows):
    rows = [HEADER, *make_rows([3])]
    rows[6][0] = ""
    dataset = read_training_file(write_rows([[cell.rjust(7) for cell in row] for row in rows], " ")).datasets[0]
    assert len(dataset) == 79
    np.testing.assert_array_equal(dataset.features[4], [np.nan, 5.25])


@pytest.mark.parametrize(
    ("rows", "delimiter", "line_number"),
    [
        pytest.param(make_rows([20]), ",", 22, id="one ambiguous row"),
        pytest.param(make_rows([20, 30, 40]), " ", 22, id="single spaces"),
        pytest.param([["1", "2", ""], *make_rows([20, 30, 40])], ",", 23, id="explicit trailing empty cell"),
        pytest.param([*make_rows(range(9)), ["Source: survey"]], ",", 82, id="footnote"),
        pytest.param([*make_rows(range(9)), ["2024-01-01", "3"]], ",", 82, id="type mismatch"),
        pytest.param(make_rows(range(80)), ",", 2, id="no complete row"),
    ],
)
def test_malformed_row_raises_error(write_rows, rows, delimiter, line_number):
    with pytest.raises(TsvrError, match=f"line {line_number} has . cells? where 3 are expected"):
        read_training_file(write_rows([HEADER, *rows], delimiter))


@pytest.fixture
def training_schema(write_rows):
    return read_training_file(write_rows([HEADER, *make_rows()])).datasets[0].schema


def test_prediction_row_without_target_cell(write_rows, training_schema):
    path = write_rows([HEADER, ["1.5", "2"]])
    assert PredictionReader(path, training_schema).read_all_rows().features.tolist() == [[1.5, 2]]


def test_prediction_row_without_feature_cell_raises_error(write_rows, training_schema):
    path = write_rows([HEADER, ["1.5"]])
    with pytest.raises(TsvrError, match="line 2 has 1 cell"):
        PredictionReader(path, training_schema, ReadOptions(delimiter=",")).read_all_rows()


def test_malformed_prediction_row_raises_error_before_first_batch(write_rows, training_schema):
    path = write_rows([HEADER, *make_rows([20])])
    with pytest.raises(TsvrError, match="line 22 has 2 cells"):
        next(iter(PredictionReader(path, training_schema)))
