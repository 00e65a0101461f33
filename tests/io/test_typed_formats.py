"""Column types declared by typed file formats, and the consistency of predictions across formats."""

import io
import json

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import pytest
import scipy.io
from support import fit_dataset, parse_csv_columns

from tsvr_cli.data.dataset import Column, Schema
from tsvr_cli.errors import TsvrError
from tsvr_cli.io.columns.prediction_data import PredictionReader, convert_in_memory_features
from tsvr_cli.io.columns.training_data import read_training_file
from tsvr_cli.io.options import ColumnRoleOptions

NAN = np.nan


def make_random_frame(rng, row_count=60):
    """Return a DataFrame of `row_count` rows: 6 features of dtypes drawn from `rng`, 8% missing, and a target y."""
    timestamps = pd.to_datetime(rng.integers(1.5e9, 1.7e9, row_count), unit="s", utc=True)
    column_factories = {
        "number": lambda: pd.Series(rng.normal(size=row_count).round(4)),
        "single": lambda: pd.Series(rng.normal(size=row_count).round(2), dtype="float32"),
        "count": lambda: pd.Series(rng.integers(9, size=row_count), dtype="Int64"),
        "boolean": lambda: pd.Series(rng.random(row_count) < 0.5, dtype="boolean"),
        "day": lambda: pd.Series(timestamps.tz_localize(None).normalize()),
        "instant": lambda: pd.Series(timestamps.tz_convert(rng.choice(["UTC", "Asia/Kolkata", "America/New_York"]))),
        "period": lambda: pd.Series(timestamps.tz_localize(None).to_period(rng.choice(["M", "Q", "W", "D", "Y"]))),
        "duration": lambda: pd.Series(
            pd.to_timedelta(rng.integers(9e5, size=row_count), "s").as_unit(rng.choice(["s", "ns"]))
        ),
        "category": lambda: pd.Series(rng.choice(["it's", "a, b", "Köln", "50%"], row_count), dtype="category"),
        "text": lambda: pd.Series(rng.choice(["north", "south"], row_count)),
    }
    column_names = rng.choice(list(column_factories), 6, replace=False)
    frame = pd.DataFrame({name: column_factories[name]() for name in column_names})
    return frame.mask(rng.random(frame.shape) < 0.08).assign(y=rng.normal(size=row_count).round(3))


def format_arff_type(column):
    if column.name in ("category", "text"):
        return "{" + ",".join(map(json.dumps, column.dropna().unique())) + "}"
    return "numeric" if column.dtype.kind in "fi" else "string"


def format_arff(frame):
    attributes = "".join(f"@attribute {name} {format_arff_type(frame[name])}\n" for name in frame)
    cells = frame.astype("string").map(lambda cell: "?" if pd.isna(cell) else json.dumps(cell, ensure_ascii=False))
    return f"@relation r\n{attributes}@data\n" + "".join(",".join(row) + " % a remark\n" for row in cells.to_numpy())


def convert_to_excel_value(cell):
    """Return `cell` as a type that Excel supports: a period as text, and a timestamp without its time zone."""
    if pd.isna(cell):
        return None
    if isinstance(cell, pd.Period):
        return str(cell)
    return cell.replace(tzinfo=None) if getattr(cell, "tzinfo", None) else cell


def make_workbook(frame):
    workbook = openpyxl.Workbook()
    workbook.active.append(list(frame))
    for row in frame.astype(object).to_numpy():
        workbook.active.append([convert_to_excel_value(cell) for cell in row])
    return workbook


def convert_to_json_value(cell):
    if pd.isna(cell):
        return None
    return cell if isinstance(cell, float | int) else str(cell)


def format_json_lines(frame):
    rows = frame.astype(object).to_numpy()
    records = (dict(zip(frame, map(convert_to_json_value, row), strict=True)) for row in rows)
    return "".join(json.dumps(record) + "\n" for record in records)


WRITERS_BY_FORMAT = {
    "csv": lambda frame, path: frame.to_csv(path, index=False),
    "semicolons": lambda frame, path: frame.to_csv(path, sep=";", decimal=",", encoding="utf-16"),
    "parquet": lambda frame, path: frame.to_parquet(path),
    "xlsx": lambda frame, path: make_workbook(frame).save(path),
    "jsonl": lambda frame, path: path.write_text(format_json_lines(frame)),
    "arff": lambda frame, path: path.write_text(format_arff(frame), encoding="utf-8"),
}


@pytest.mark.parametrize("seed", range(25))
def test_predictions_match_for_all_format_pairs(seed, tmp_path):
    frame = make_random_frame(np.random.default_rng(seed))
    for format_name, write_frame in WRITERS_BY_FORMAT.items():
        write_frame(frame, tmp_path / format_name)
    predictions = {}
    for training_format in WRITERS_BY_FORMAT:
        model = fit_dataset(read_training_file(str(tmp_path / training_format)).datasets[0], params="c=1")
        features_by_format = {
            name: np.vstack([batch.features for batch in PredictionReader(str(tmp_path / name), model.schema)])
            for name in WRITERS_BY_FORMAT
        }
        features_by_format["pandas"] = convert_in_memory_features(frame, model.schema)
        features_by_format["arrow"] = convert_in_memory_features(pa.table(frame), model.schema)
        for prediction_format, features in features_by_format.items():
            predictions[training_format, prediction_format] = model.predict(features).prediction
    for format_pair, actual in predictions.items():
        np.testing.assert_allclose(actual, predictions["csv", "csv"], atol=1e-6, err_msg=str(format_pair))


@pytest.fixture
def read_dataset(tmp_path):
    """Return a function that reads a dataset from `content`: text, or a function that writes to a binary file."""

    def write_and_read(content, **roles):
        path = tmp_path / "data"
        if isinstance(content, str):
            path.write_text(content)
        else:
            with path.open("wb") as file:
                content(file)
        return read_training_file(str(path), roles=ColumnRoleOptions(**roles)).datasets[0]

    return write_and_read


@pytest.mark.parametrize("frequency", ["M", "2M", "Q", "W", "W-WED", "D", "h", "min", "s"])
def test_periods_convert_to_start_times(read_dataset, frequency):
    periods = pd.period_range("1969-11-05", periods=9, freq=frequency)
    expected = (periods.start_time - pd.Timestamp(0)) / pd.Timedelta(days=1)
    # If pandas is not imported, Arrow represents a period column as int64 with this extension metadata.
    metadata = {"ARROW:extension:name": "pandas.period", "ARROW:extension:metadata": json.dumps({"freq": frequency})}
    arrow_schema = pa.schema([pa.field("p", pa.int64(), metadata=metadata), ("y", "f8")])
    table = pa.table([periods.asi8, np.arange(9.0)], arrow_schema)
    in_memory_features = convert_in_memory_features(table, Schema((Column("p", "date"),), "y", 1, 2))
    np.testing.assert_allclose(in_memory_features[:, 0], expected)
    parquet_features = read_dataset(pd.DataFrame({"p": periods, "y": range(9)}).to_parquet).features
    np.testing.assert_allclose(parquet_features[:, 0], expected)


def test_parquet_with_named_index_and_categories(read_dataset):
    frame = pd.DataFrame(
        {
            "g": pd.Categorical(["a", "A", "NA", None]),
            "n": pd.Categorical([3, 1, 3, 1]),
            "dose": np.float32([0.1, 0.3, 0.1, 0.3]),
            "y": [1, 5, 2, 4],
        },
        index=pd.RangeIndex(1960, 1968, 2, name="year"),
    )
    dataset = read_dataset(frame.to_parquet, categorical=("dose",))
    assert [(column.name, column.categories) for column in dataset.schema.columns] == [
        ("year", ()),
        ("g", ("A", "a", "NA")),
        ("n", ("1", "3")),
        ("dose", ("0.1", "0.3")),
    ]
    np.testing.assert_array_equal(dataset.features.T[:2], [[1960, 1962, 1964, 1966], [1, 0, 2, NAN]])
    np.testing.assert_array_equal(convert_in_memory_features(frame, dataset.schema), dataset.features)


def test_parquet_with_binary_column(read_dataset):
    table = pa.table({"c": pa.array([b"\xff", b"\xfe", b"\xff"], pa.large_binary()), "y": [1, 2, 4]})
    dataset = read_dataset(lambda file: pyarrow.parquet.write_table(table, file))
    assert dataset.features[:, 0].tolist() == [1, 0, 1]


def test_masked_array_elements_are_missing_values():
    schema = Schema((Column("a"), Column("b")), "y", 2, 3)
    masked_array = np.ma.masked_equal([[1, -9], [3, 4]], -9)
    np.testing.assert_array_equal(convert_in_memory_features(masked_array, schema), [[1, NAN], [3, 4]])


def test_arff_with_dates_sparse_rows_and_weights(read_dataset):
    dataset = read_dataset(
        "@relation r\n@attribute g {a,A,NA,'x y'} % four\n@attribute d date \"yy-MM-dd'T'HH\"\n@attribute n real\n"
        '@attribute y real\n@data\nA,70-01-02T12,1.500,1 % checked\n"x y",?,2,2,{5}\n'
        "{1 70-01-03T00, 3 7}, {2}\nNA,?,?,4\n?,?,0,6\n"
    )
    expected_features = [[0, 1.5, 1.5], [3, NAN, 2], [1, 2, 0], [2, NAN, NAN], [NAN, NAN, 0]]
    assert dataset.schema.columns[0].categories == ("A", "a", "NA", "x y")
    np.testing.assert_array_equal(dataset.features, expected_features)
    assert dataset.target.tolist() == [1, 2, 7, 4, 6]
    assert dataset.weights.tolist() == [1, 5, 2, 1, 1]


def test_arff_with_mismatched_date_format(read_dataset):
    with pytest.raises(TsvrError, match="line 5, column 'd': '2024' does not match the declared date format"):
        read_dataset("@relation r\n@attribute d date yyyy-MM\n@attribute y real\n@data\n2024,1\n")


def test_workbook_with_merged_header_and_data_cells(read_dataset):
    workbook = openpyxl.Workbook()
    header_rows = [["Report"], ["site", "Sales", None, "Costs"], [None, "Q1", "Q2", "Q1", "Q2"]]
    data_rows = [["east", 1, 2, 3, 4], [None, 5, 7, 6, 9], ["west", 2, 2, 8, 1], [None, 4, 1, 1, 3]]
    for row in header_rows + data_rows:
        workbook.active.append(row)
    for cell_range in ("A1:E1", "A2:A3", "B2:C2", "D2:E2", "A4:A5", "A6:A7"):
        workbook.active.merge_cells(cell_range)
    dataset = read_dataset(workbook.save)
    assert [column.name for column in dataset.schema.columns] == ["site", "Sales Q1", "Sales Q2", "Costs Q1"]
    assert dataset.schema.target_name == "Costs Q2"
    assert dataset.features[:, 0].tolist() == [0, 0, 1, 1]


def test_opendocument_with_dates(read_dataset):
    frame = pd.DataFrame({"d": pd.to_datetime(["1970-01-02", "1970-01-05"]), "y": [1.5, 2]})
    assert read_dataset(lambda file: frame.to_excel(file, engine="odf", index=False)).features.tolist() == [[1], [4]]


def test_matlab_version_4_file(read_dataset):
    dataset = read_dataset(lambda file: scipy.io.savemat(file, {"X": np.eye(3)[:, :2], "y": [4.0, 5, 6]}, format="4"))
    assert dataset.features.shape == (3, 2)
    assert dataset.target.tolist() == [4, 5, 6]


def encode_mat_element(data_type, payload):
    """Return a MAT-file data element: the tag with `data_type`, `payload`, and padding to a multiple of 8 bytes."""
    return np.array([data_type, len(payload)], "<u4").tobytes() + payload + bytes(-len(payload) % 8)


def make_mat_object_writer(variables):
    """Return a function that writes a MAT-file with `variables` and one MATLAB object.

    MATLAB stores a table or a string as an opaque array with three names and a reference.
    """
    variables_stream, reference_stream = io.BytesIO(), io.BytesIO()
    scipy.io.savemat(variables_stream, variables)
    scipy.io.savemat(reference_stream, {"r": np.ones((6, 1), np.uint32)})
    array_flags = encode_mat_element(6, np.array([17, 0], "<u4").tobytes())
    name_elements = b"".join(encode_mat_element(1, name) for name in (b"rows", b"MCOS", b"table"))
    opaque_array = encode_mat_element(14, array_flags + name_elements + reference_stream.getvalue()[128:])
    return lambda file: file.write(variables_stream.getvalue() + opaque_array)


def test_matlab_object_with_matrix_is_skipped(read_dataset):
    assert read_dataset(make_mat_object_writer({"data": np.eye(3)})).features.shape == (3, 2)


def test_matlab_object_without_matrix_raises_error(read_dataset):
    with pytest.raises(TsvrError, match="writetable"):
        read_dataset(make_mat_object_writer({}))


@pytest.mark.parametrize(("training_base", "prediction_base"), [(0, 1), (1, 0)])
def test_predict_libsvm_with_different_index_base(tsvr, tmp_path, training_base, prediction_base):
    for file_name, index_base in (("train", training_base), ("new", prediction_base)):
        lines = (f"{i % 3} {index_base}:{i} {index_base + 1}:{i * i}\n" for i in range(1, 9))
        (tmp_path / file_name).write_text("".join(lines))
    tsvr("fit", "train", "-o", "model")
    result = tsvr("predict", "model", "new", status=1)
    assert f"the feature indices are {prediction_base}-based" in result.err
    assert not result.out


def test_predict_with_json_lines_input_and_output(tsvr, tmp_path):
    records = [{"id": f"{i:03}", "n": i, "at": {"x": i % 5, "ok": i % 2 == 0}, "y": i % 5 + i % 2} for i in range(30)]
    (tmp_path / "train").write_text("".join(json.dumps(record) + "\n" for record in records))
    assert tsvr("fit", "train", "-o", "model", "-f", "json").json["inputs"] == ["n", "at.x", "at.ok"]

    prediction_records = [*records[:2], {"id": "7", "n": 2}]
    (tmp_path / "indented").write_text("".join(json.dumps(record, indent=2) + "\n" for record in prediction_records))
    result = tsvr("predict", "model", "indented", "--keep", "id,n,at.ok", "-f", "jsonl")
    output_records = [json.loads(line) for line in result.out.splitlines()]
    actual_predictions = [record.pop("prediction") for record in output_records]
    assert actual_predictions == list(parse_csv_columns(tsvr("predict", "model", "indented").out)["prediction"])
    assert output_records == [
        {"id": "000", "n": 0, "at.ok": True},
        {"id": "001", "n": 1, "at.ok": False},
        {"id": "7", "n": 2, "at.ok": None},
    ]

    (tmp_path / "invalid").write_text('{"n": 1}\n\n{"n": oops}\n{"n": 3}\n')
    assert "line 3 is not valid JSON" in tsvr("predict", "model", "invalid", status=1).err
