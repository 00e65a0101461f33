"""Parsing of JSON Lines with missing keys, null objects and escape sequences."""

import json

import numpy as np
import pytest

from tsvr_cli.errors import TsvrError
from tsvr_cli.io.columns.prediction_data import PredictionReader
from tsvr_cli.io.columns.training_data import read_training_file
from tsvr_cli.io.formats import source


@pytest.fixture(params=[200, source.CHUNK_BYTES], ids=["multiple chunks", "single chunk"])
def write_records(request, tmp_path, monkeypatch):
    """Set the chunk size, and return a function that writes `records` as JSON Lines and returns the path."""
    monkeypatch.setattr(source, "CHUNK_BYTES", request.param)

    def write_file(records):
        path = tmp_path / "rows.jsonl"
        path.write_text("".join(json.dumps(record) + "\n" for record in records))
        return str(path)

    return write_file


def make_records():
    return [{"a": i / 2, "b": i % 7 + 0.5, "y": i % 5} for i in range(100)]


def get_column_names(dataset):
    return [*(column.name for column in dataset.schema.columns), dataset.schema.target_name]


@pytest.mark.parametrize("missing_keys", ["a", "b", "y", "ab", "aby"])
@pytest.mark.parametrize("incomplete_count", [1, 70])
def test_column_order_with_keys_missing_from_first_records(write_records, missing_keys, incomplete_count):
    records = make_records()
    for record in records[:incomplete_count]:
        for key in missing_keys:
            del record[key]
    if missing_keys == "y":
        records[0]["y"] = None
    assert get_column_names(read_training_file(write_records(records)).datasets[0]) == ["a", "b", "y"]


def test_default_target_with_optional_last_key(write_records):
    records = make_records()
    records[80]["extra"] = 3
    training_file = read_training_file(write_records(records))
    assert get_column_names(training_file.datasets[0]) == ["a", "b", "extra", "y"]
    assert any("the default target is 'y'" in note for note in training_file.notes)


def test_prediction_data_with_key_only_in_last_record(write_records):
    schema = read_training_file(write_records(make_records())).datasets[0].schema
    features = PredictionReader(write_records([{"a": 1}] * 90 + [{"a": 2, "b": 3}]), schema).read_all_rows().features
    np.testing.assert_array_equal(features, [[1, np.nan]] * 90 + [[2, 3]])


def test_prediction_data_with_key_missing_from_all_records(write_records):
    schema = read_training_file(write_records(make_records())).datasets[0].schema
    with pytest.raises(TsvrError, match="missing 1 column that the model requires: b"):
        PredictionReader(write_records([{"a": 1}] * 90), schema)


@pytest.mark.parametrize("null_object", [None, {}, {"inner": None}, {"inner": {"x": None}}])
@pytest.mark.parametrize("row_index", [0, 99])
def test_null_object_is_missing_value(write_records, null_object, row_index):
    records = [{"m": {"inner": {"x": record["a"]}}, "y": record["y"]} for record in make_records()]
    records[row_index]["m"] = null_object
    dataset = read_training_file(write_records(records)).datasets[0]
    assert get_column_names(dataset) == ["m.inner.x", "y"]
    assert np.flatnonzero(np.isnan(dataset.features)).tolist() == [row_index]
    prediction_features = PredictionReader(write_records([{"m": None}] * 30), dataset.schema).read_all_rows().features
    assert np.isnan(prediction_features).sum() == 30


@pytest.mark.parametrize("key", ['len "in"', "back\\", "é😀", "a/b", "\\ud83d"])
def test_first_key_with_escape_sequences(write_records, key):
    records = [{key: record["a"], "y": record["y"]} for record in make_records()]
    assert get_column_names(read_training_file(write_records(records)).datasets[0]) == [key, "y"]


@pytest.mark.parametrize("invalid_record", [{"c": "\ud83d"}, {"\udc00": 1}, {"c": {"d": "x\ude00\ud83d"}}])
def test_unpaired_surrogate_raises_error(write_records, invalid_record):
    with pytest.raises(TsvrError, match=r"line 101, key .*unpaired surrogate"):
        read_training_file(write_records([*make_records(), invalid_record]))


def test_deep_nesting_raises_error(tmp_path):
    path = tmp_path / "rows.jsonl"
    path.write_text('{"a":' * 3000 + "1" + "}" * 3000 + "\n")
    with pytest.raises(TsvrError, match="line 1"):
        read_training_file(str(path))
