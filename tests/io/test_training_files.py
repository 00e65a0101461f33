"""Parsing of training files in many dialects and formats, and the error messages for invalid files."""

import bz2
import gzip
import hashlib
import io
import lzma
import sys
import zipfile
from compression import zstd
from datetime import date

import numpy as np
import openpyxl
import pandas as pd
import pytest
import scipy.io

from tsvr_cli.errors import TsvrError, UsageError
from tsvr_cli.io.columns.prediction_data import PredictionReader
from tsvr_cli.io.columns.training_data import read_training_file
from tsvr_cli.io.formats import delimited, source
from tsvr_cli.io.options import DEFAULT_ROLE_OPTIONS, ColumnRoleOptions, ReadOptions

NAN = np.nan
BASE_CSV = "town,size,price\nKöln,1.5,10\nBonn,-2.25,20\nKöln,3,35\nBonn,4,41\n"
BASE_BODY = BASE_CSV.partition("\n")[2]
BASE_FRAME = pd.read_csv(io.StringIO(BASE_CSV))
EXPECTED_FEATURES = [[1, 1.5], [0, -2.25], [1, 3], [0, 4]]
EXPECTED_TARGET = [10, 20, 35, 41]
JANUARY_31 = (date(2024, 1, 31) - date(1970, 1, 1)).days  # in days since the Unix epoch


@pytest.fixture
def read_content(tmp_path):
    """Return a function that writes `content` (str or bytes) to data.csv and reads it as a training file."""

    def write_and_read(content, roles=DEFAULT_ROLE_OPTIONS, **options):
        path = tmp_path / "data.csv"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_training_file(str(path), ReadOptions(**options), roles)

    return write_and_read


def make_single_feature_csv(cells, delimiter="\t"):
    """Return text separated by `delimiter`, with `cells` in the feature column x, and a numeric target y."""
    return f"x{delimiter}y\n" + "".join(f"{cell}{delimiter}{i * i % 7}\n" for i, cell in enumerate(cells))


def capture_bytes(write_to_stream):
    stream = io.BytesIO()
    write_to_stream(stream)
    return stream.getvalue()


def write_zip_archive(stream):
    with zipfile.ZipFile(stream, "w") as archive:
        archive.writestr("data.csv", BASE_CSV)


def get_feature_names(training_file):
    return [column.name for column in training_file.datasets[0].schema.columns]


ARFF_HEADER = "% it's\n@relation r\n@attribute 'town' {Köln,Bonn}\n@attribute size real\n@attribute price real\n@data\n"
ZSTD_SKIPPABLE_FRAME = b"\x50\x2a\x4d\x18\0\0\0\0"
CONTENT_BY_FORMAT = {
    "utf-8 with BOM": BASE_CSV.encode("utf-8-sig"),
    "utf-16": BASE_CSV.encode("utf-16"),
    "utf-16 without BOM": BASE_CSV.encode("utf-16-le"),
    "windows-1252": BASE_CSV.encode("cp1252"),
    "CR line endings": BASE_CSV.replace("\n", "\r"),
    "CR CR LF line endings": BASE_CSV.replace("\n", "\r\r\n"),
    "decimal commas": BASE_CSV.replace(",", ";").replace(".", ","),
    "spaces and decimal commas": BASE_CSV.replace(",", "  ").replace(".", ","),
    "pipe delimiter": BASE_CSV.replace(",", " | "),
    "sep directive": "sep=;\n" + BASE_CSV.replace(",", ";"),
    "title": "Prices, 2024\n\n" + BASE_CSV,
    "padded title": "Prices,,\nRows:,4,\n,,\n" + BASE_CSV,
    "export metadata": "By,me,today\n" + BASE_CSV,
    "markdown": BASE_CSV.replace("price\n", "price\n---,---,---\n").replace(",", "|"),
    "column group names": "where,what,what\n" + BASE_CSV,
    "comments": "# made by us, in May, twice\n" + BASE_CSV + "# the end\n",
    "commented header": "# " + BASE_CSV,
    "commented header with spaces": "# " + BASE_CSV.replace(",", " "),
    "units row": "town,size,price\n-,m,EUR\n" + BASE_BODY,
    "units row with one unit": "town,size,price\n-,-,$\n" + BASE_BODY,
    "empty columns": "".join(f",{line},,\n" for line in BASE_CSV.splitlines()),
    "trailing delimiters in data rows": "town,size,price\n" + BASE_BODY.replace("\n", ",\n"),
    "empty rows": BASE_CSV.replace("20\n", "20\n,,\n  \n\n") + ",,\n",
    "totals row": BASE_CSV + "Total,6.25,106\n",
    "unnormalized category": BASE_CSV.replace("Köln,3", " KO\u0308LN ,3"),
    "quotes after spaces": BASE_CSV.replace("size", ' "size"').replace(",3,", ', "3",'),
    "pandas index": BASE_FRAME.to_csv(),
    "R row names": "town size price\n"
    + "".join(f'"{i}" {line}\n' for i, line in enumerate(BASE_BODY.replace(",", " ").splitlines(), 1)),
    "gzip": gzip.compress(BASE_CSV.encode()),
    "bzip2": bz2.compress(BASE_CSV.encode(), 1),
    "xz": lzma.compress(BASE_CSV.encode()),
    "zstandard": zstd.compress(BASE_CSV.encode()),
    "zstandard frames": ZSTD_SKIPPABLE_FRAME + b"".join(map(zstd.compress, BASE_CSV.encode().partition(b"Bonn"))),
    "zip": capture_bytes(write_zip_archive),
    "arff": ARFF_HEADER + "%Bonn,1,2\n" + BASE_BODY.replace("Bonn", "'Bonn'"),
    "excel": capture_bytes(lambda stream: BASE_FRAME.to_excel(stream, startrow=2, startcol=1, index=False)),
    "parquet": capture_bytes(BASE_FRAME.astype({"town": "category"}).set_axis([9, 3, 4, 7]).to_parquet),
}


@pytest.mark.parametrize("format_name", CONTENT_BY_FORMAT)
def test_read_equivalent_formats(read_content, format_name):
    training_file = read_content(CONTENT_BY_FORMAT[format_name])
    assert get_feature_names(training_file) == ["town", "size"]
    assert training_file.datasets[0].features.tolist() == EXPECTED_FEATURES
    assert training_file.datasets[0].target.tolist() == EXPECTED_TARGET


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1,234.5", "1,234", "12,34,567"], [1234.5, 1234, 1234567]),
        (["1.234,5", "1.234", "2\u202f000"], [1234.5, 1234, 2000]),
        (["1'234.5", "(2.5)", "3.5-", "−4", "１２"], [1234.5, -2.5, -3.5, -4, 12]),
        (["$1,200.50", "-$3", "$4"], [1200.5, -3, 4]),
        (["1D+01", "2.5D-01"], [10, 0.25]),
        (["Wednesday, January 31, 2024", "Thu 1 Feb 2024"], [JANUARY_31, JANUARY_31 + 1]),
        (["12%", "50 %", "1.5%"], [0.12, 0.5, 0.015]),
        (["12 kg", "7.5kg", "3 kg"], [12, 7.5, 3]),
        (["1", "?", "NA", " n/a ", "#DIV/0!", "None", "2"], [1, NAN, NAN, NAN, NAN, NAN, 2]),
        (["TRUE", "false", "", "Yes"], [1, 0, NAN, 1]),
        (["None", "b", "NA", "A", "a "], [2, 1, NAN, 0, 0]),
        (["1st", "2nd", "3rd"], [0, 1, 2]),
        (["31/01/2024", "1/2/2024 12:00"], [JANUARY_31, JANUARY_31 + 1.5]),
        (["1/31/24", "2/1/24 6:00 PM"], [JANUARY_31, JANUARY_31 + 1.75]),
        (["01.02.2024", "02.02.2024"], [JANUARY_31 + 1, JANUARY_31 + 2]),
        (
            ["2024-01-31T06:00:00+06:00", "2024/2/1", "31 Jan 2024", "Feb 1, 2024", "2024-02"],
            [JANUARY_31 + 0.25, JANUARY_31 + 1, JANUARY_31, JANUARY_31 + 1, JANUARY_31 + 1],
        ),
        (["18:30", "6.00.00", "12:15 am"], [18.5, 6, 0.25]),
    ],
)
def test_parse_common_cell_formats(read_content, cells, expected):
    dataset = read_content(make_single_feature_csv(cells)).datasets[0]
    np.testing.assert_array_equal(dataset.features[:, 0], expected)


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["5:30", "103:15", "-0:45"], [5.5, 103.25, -0.75]),
        (["2h 15m", "45 min", "1 day, 3:00:00", "-1 days +23:00:00", "PT1H30M"], [2.25, 0.75, 27, -1, 1.5]),
        (["45 min", "90 min"], [45, 90]),
        (["121.50K", "2.99M", "950"], [121_500, 2_990_000, 950]),
        (["$1.2M", "$3M"], [1.2e6, 3e6]),
        (["300 K", "310 K"], [300, 310]),
        (["1970 Feb", "1970 Q2", "Q3 1970", "1970M12", "1970 W02", "1970-W02-3"], [31, 90, 181, 334, 4, 6]),
        (["1", "***", "---", "8.5*", "2"], [1, NAN, NAN, 8.5, 2]),
        (["*", "***", "**"], [0, 2, 1]),
        (["1 room", "2 rooms", "3 rooms"], [1, 2, 3]),
        ([f"{i} {'flat' if i % 2 else 'rooms'}" for i in range(10, 24)] * 2, [*range(14)] * 2),
        (["1", "1,2,3", "2"], [0, 1, 2]),
        (["EU", "NA", "", "APAC"], [1, 2, NAN, 0]),
    ],
)
def test_parse_exported_cell_formats(read_content, cells, expected):
    dataset = read_content(make_single_feature_csv(cells)).datasets[0]
    np.testing.assert_allclose(dataset.features[:, 0], expected)


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        (make_single_feature_csv([1, 2, "two", 4]), "line 4, column 'x': 'two' is not a number"),
        (make_single_feature_csv([1, 2, "-inf"]), "line 4, column 'x': '-inf' is infinite"),
        (make_single_feature_csv(["1 kg", "2 kg", "1e999 kg"]), "line 4.*infinite"),
        (make_single_feature_csv([f"{i} kg" for i in range(20)] + ["300 g"]), "'300 g' is not a number"),
        (make_single_feature_csv(["1,234", "2,500"]), "line 2, column 'x': '1,234'.*--decimal"),
        (make_single_feature_csv(["1.234", "2.500"], ";"), "'1.234'.*--decimal"),
        (make_single_feature_csv(["1.5", "2.5", "3,5"]), "line 4.*'3,5'.*--decimal"),
        (make_single_feature_csv(["1/2/2024", "3/4/2024"]), "line 2.*--date-order"),
        (make_single_feature_csv(["31/1/2024", "30/1/2024", "1/31/2024"]), "line 4.*--date-order"),
        ('x,t,y\n1,"a\nb",2\n\n2,c,3\n3,c,4\nx,c,5\n', "line 7, column 'x'"),
        (BASE_CSV + "Bonn,1\n", "line 6 has 2 cells where 3"),
        (BASE_CSV + "Bonn,1,2,3\n", "line 6 has 4 cells"),
        ("x,y\n1,5,2\n7,5,3\n9,5,4\n", "the header in line 1 has 2 columns"),
        (BASE_CSV + '"Bonn,1,2\nBonn,1,2\n"Köln",1,2\n', "line 6 has an unclosed quote"),
        ("x,y\n1,a\n2,b\n", "target 'y' contains text.*Available columns: x, y"),
        ("", "the file is empty"),
        ("x,y\n", "no data rows"),
        ("y\n1\n2\n", "no feature columns"),
        (b"\x80\x04\x95abc", "Check the order of the arguments"),
        (gzip.compress(b"\x80\x04\x95abc"), "Check the order of the arguments"),
        (bytes(range(1, 128)) * 9, "unsupported binary format"),
        (gzip.compress(BASE_CSV.encode())[:-12], "cannot be read as a compressed file"),
        (zstd.compress(BASE_CSV.encode())[:-12], "cannot be read as a compressed file"),
        ('[{"x": 1, "y": 2}]', "JSON array"),
        ("1 1:2 2:3\n2 1:4 2:1\n3 1:x\n", "line 3"),
        ("1 1:2 999999999:3\n", "--memory"),
    ],
)
def test_invalid_file_error_message(read_content, content, expected_message):
    with pytest.raises(TsvrError, match=expected_message):
        read_content(content)


@pytest.mark.parametrize(
    ("cell", "options", "expected"),
    [
        ("1,234", {"decimal": ","}, 1.234),
        ("1,234", {"decimal": "."}, 1234),
        ("1.234", {"decimal": ","}, 1234),
        ("2/1/2024", {"date_order": "mdy"}, JANUARY_31 + 1),
        ("1/2/2024", {"date_order": "DMY"}, JANUARY_31 + 1),
    ],
)
def test_ambiguous_cell_with_explicit_format(read_content, cell, options, expected):
    dataset = read_content(make_single_feature_csv([cell, cell], ";"), **options).datasets[0]
    assert dataset.features[0, 0] == expected


def test_header_option_overrides_detection(read_content):
    assert get_feature_names(read_content("7,3\n1,2\n4,9\n", header=True)) == ["7"]
    assert read_content("a,b,1\nc,d,2\n", header=False).datasets[0].target.tolist() == [1, 2]


def test_delimiter_option(read_content):
    assert read_content("x:y\n1:2\n3:5\n", delimiter=":").datasets[0].target.tolist() == [2, 5]


def test_encoding_option(read_content):
    assert get_feature_names(read_content("τιμή,y\n1,2\n".encode("cp1253"), encoding="cp1253")) == ["τιμή"]


def test_na_option(read_content):
    content = make_single_feature_csv(["-200,0", "1,5", "lost", "inf"], ";")
    dataset = read_content(content, na=("-200", "lost,inf")).datasets[0]
    np.testing.assert_array_equal(dataset.features[:, 0], [NAN, 1.5, NAN, NAN])


@pytest.mark.parametrize(
    "options",
    [{"delimiter": "ab"}, {"decimal": ";"}, {"encoding": "hex"}, {"date_order": "x"}, {"na": ("-9,9",)}],
)
def test_invalid_read_option_raises_usage_error(read_content, options):
    with pytest.raises(UsageError):
        read_content(BASE_CSV, **options)


@pytest.mark.parametrize(
    ("header", "expected_names"),
    [("0,1,2,3", ["0", "1", "2"]), ("900,902,904,y", ["900", "902", "904"]), ("a,a,A,y", ["a", "a (2)", "A"])],
)
def test_header_with_numeric_or_duplicate_names(read_content, header, expected_names):
    assert get_feature_names(read_content(header + "\n1.5,2,7,4\n2.5,9,1,5\n3.5,4,4,7\n")) == expected_names


@pytest.fixture
def multi_chunk_csv(monkeypatch):
    """Return 1,000 ASCII rows with an ambiguous decimal separator, and reduce the chunk size to 256 bytes."""
    monkeypatch.setattr(source, "CHUNK_BYTES", 256)
    integer_rows = "".join(f"{i};a;1\n" for i in range(100))
    ambiguous_rows = "".join(f"1.{i:03};{'a' if i % 2 else 'b'};{i}\n" for i in range(900))
    return "x;t;y\n" + integer_rows + ambiguous_rows


def test_decimal_comma_in_last_chunk(read_content, multi_chunk_csv):
    dataset = read_content(multi_chunk_csv + "2,5;a;1\n").datasets[0]
    assert dataset.features[-2:, 0].tolist() == [1899, 2.5]


def test_non_ascii_text_in_last_chunk(read_content, multi_chunk_csv):
    dataset = read_content((multi_chunk_csv + "2.5;Köln;1\n").encode("cp1252")).datasets[0]
    assert dataset.schema.columns[1].categories == ("a", "b", "Köln")


def test_non_numeric_value_in_last_chunk(read_content, multi_chunk_csv):
    with pytest.raises(TsvrError, match="line 1002, column 'x': 'word'"):
        read_content(multi_chunk_csv + "word;a;1\n", decimal=".")


def test_identifier_and_free_text_columns_are_excluded(read_content):
    body = "".join(f"{i},{i},{900 - 7 * i},{i % 3},remark {i},,{i * i}\n" for i in range(1, 21))
    content = "No,day,user_id,shop_id,remark,unused,y\n" + body
    # The column "day" has the same values as the row number "No", but remains a feature.
    assert get_feature_names(read_content(content)) == ["day", "shop_id"]
    assert get_feature_names(read_content(content, ColumnRoleOptions(features=("no,5",)))) == ["No", "remark"]


def test_order_and_pid_columns_are_excluded(read_content):
    body = "".join(f"{i},0{526301100 + 977 * i},{i * 37},{i % 7}\n" for i in range(1, 30))
    assert get_feature_names(read_content("Order,PID,PAID,y\n" + body)) == ["PAID"]


ROLES_CSV = (
    'when,"a,b",code,w,shop,Net Price\n2024-02-01,1,7,2,x,5\n2024-01-31,2,07,1,y,6\n'
    "2024-01-01,3,8,0,y,7\n2024-01-02,4,9,,y,\n"
)


def test_column_role_assignment(read_content):
    roles = ColumnRoleOptions(("net_price",), categorical=("3",), weights="W", group="shop", order="when")
    training_file = read_content(ROLES_CSV, roles)
    dataset = training_file.datasets[0]
    assert get_feature_names(training_file) == ["a,b", "code"]
    assert dataset.features.tolist() == [[1, 0], [2, 0]]
    assert dataset.weights.tolist() == [2, 1]
    assert dataset.groups.tolist() == [0, 1]
    assert dataset.order_keys.tolist() == [JANUARY_31 + 1, JANUARY_31]
    assert training_file.file_row_count == 4
    assert training_file.file_row_indices[0].tolist() == [0, 1]
    assert "1 row with a missing target, 1 row with weight 0" in training_file.notes[1]


def test_drop_column_with_comma_in_name(read_content):
    assert get_feature_names(read_content(ROLES_CSV, ColumnRoleOptions(drop=("a,b", "1,shop")))) == ["code", "w"]


def test_order_column_as_feature(read_content):
    roles = ColumnRoleOptions(features=("when",), order="when")
    assert get_feature_names(read_content(ROLES_CSV, roles)) == ["when"]


@pytest.mark.parametrize(
    ("roles", "expected_message"),
    [
        (
            ColumnRoleOptions(target=("nope",)),
            r"'nope' does not match any column. Available columns: \[bold\]x, a\\x1bb, c, d, y",
        ),
        (ColumnRoleOptions(target=("y",), drop=("y",)), "both --target and --drop"),
        (ColumnRoleOptions(weights="1"), "line 3.*negative"),
        (ColumnRoleOptions(weights="2"), "all weights"),
        (ColumnRoleOptions(group="c"), "line 2, column 'c': the value is missing"),
        (ColumnRoleOptions(order="d"), "requires a column of numbers, dates or times"),
    ],
)
def test_invalid_column_role_error_message(read_content, roles, expected_message):
    with pytest.raises(TsvrError, match=expected_message):
        read_content("[bold]x,a\x1bb,c,d,y\n1,0,,p,1\n-1,0,2,q,2\n", roles)


def test_column_selectors_with_ranges_and_globs(read_content):
    content = "x_1,x_2,x_3,a:b,z*,y\n" + "".join(f"{i},{i % 2},{i % 3},{i % 4},{i % 5},{i * i}\n" for i in range(9))

    def select_features(**roles):
        return get_feature_names(read_content(content, ColumnRoleOptions(**roles)))

    assert select_features(drop=("X_*",)) == ["a:b", "z*"]
    assert select_features(features=("x_2:a:b",), target=("y",)) == ["x_2", "x_3", "a:b"]
    assert select_features(features=("1:3,z*",), target=("x_2",)) == ["x_1", "x_3", "z*"]
    with pytest.raises(TsvrError, match=r"requires exactly one column, but 'x_\*' matches x_1, x_2, x_3"):
        select_features(weights="x_*")


MATRIX = np.array([[1.5, 0, 3], [0, 5, 6], [7, 8, 0]])
MATRIX_VARIABLES = {"y": MATRIX[:, 2], "X": MATRIX[:, :2]}
MATRIX_CONTENT_BY_FORMAT = {
    "npy": capture_bytes(lambda stream: np.save(stream, MATRIX)),
    "npz": capture_bytes(lambda stream: np.savez(stream, **MATRIX_VARIABLES)),
    "mat": capture_bytes(lambda stream: scipy.io.savemat(stream, MATRIX_VARIABLES | {"note": "text"})),
    "one-based libsvm": "3 1:1.5\n6 2:5 # remark\n\n0 1:7 2:8\n",
    "zero-based libsvm": "3 0:1.5\n6 1:5\n0 0:7 1:8\n",
}


@pytest.mark.parametrize("format_name", MATRIX_CONTENT_BY_FORMAT)
def test_read_matrix_formats(read_content, format_name):
    dataset = read_content(MATRIX_CONTENT_BY_FORMAT[format_name]).datasets[0]
    assert np.column_stack([dataset.features, dataset.target]).tolist() == MATRIX.tolist()


def test_npz_with_two_matrices_requires_sheet(read_content):
    with pytest.raises(TsvrError, match="--sheet"):
        read_content(capture_bytes(lambda stream: np.savez(stream, a=MATRIX, b=MATRIX)))


def test_npy_with_object_dtype_raises_error(read_content):
    with pytest.raises(TsvrError, match="pickle"):
        read_content(capture_bytes(lambda stream: np.save(stream, MATRIX.astype(object))))


@pytest.fixture
def workbook_content():
    """Return a workbook whose second sheet contains the table, with one number stored as text."""
    workbook = openpyxl.Workbook()
    workbook.active.append(["About"])
    sheet = workbook.create_sheet("Data")
    for row in [["x", "day", "y"], [1.234, date(2024, 1, 31), 1], ["2,5", None, 2], [3, None, 4]]:
        sheet.append(row)
    return capture_bytes(workbook.save)


def test_workbook_with_number_stored_as_text(read_content, workbook_content):
    dataset = read_content(workbook_content).datasets[0]
    np.testing.assert_array_equal(dataset.features, [[1.234, JANUARY_31], [2.5, NAN], [3, NAN]])


def test_workbook_with_unknown_sheet_name(read_content, workbook_content):
    with pytest.raises(TsvrError, match="Available sheets: Sheet, Data"):
        read_content(workbook_content, sheet="other")


def test_compressed_file_above_memory_limit(read_content):
    with pytest.raises(TsvrError, match="--memory"):
        read_content(gzip.compress(b"1,2\n" * 10**5), memory=10**5)


def test_line_above_length_limit(read_content, monkeypatch):
    monkeypatch.setattr(source, "MAX_LINE_BYTES", 100)
    with pytest.raises(TsvrError, match="a line exceeds the length limit"):
        read_content("1," * 100)


def test_directory_path_raises_error(tmp_path):
    with pytest.raises(TsvrError, match="the path is a directory"):
        read_training_file(str(tmp_path))


def test_nonexistent_path_raises_error(tmp_path):
    with pytest.raises(TsvrError, match="No such file"):
        read_training_file(str(tmp_path / "none.csv"))


@pytest.mark.parametrize("column_count", [1200, 30])
def test_no_leakage_note_with_more_columns_than_rows(read_content, column_count):
    matrix = np.random.default_rng(0).normal(size=(12, 1200)).round(3)
    matrix[3, 5] = matrix[4, 0] = NAN
    training_file = read_content(pd.DataFrame(matrix[:, :column_count]).to_csv(index=False, na_rep="NA"))
    np.testing.assert_array_equal(training_file.datasets[0].features, matrix[:, : column_count - 1])
    assert not any("target leakage" in note for note in training_file.notes)


def test_duplicate_row_count_note(read_content):
    assert "4 duplicate rows" in read_content(BASE_CSV + BASE_BODY).notes[-1]


def test_read_compressed_stdin_with_checksum(read_content, monkeypatch):
    compressed_content = gzip.compress(BASE_CSV.encode())
    expected_digest = hashlib.sha256(compressed_content).hexdigest()
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(compressed_content)))
    training_file = read_training_file("-")
    assert training_file.datasets[0].name == "stdin"
    assert training_file.datasets[0].target.tolist() == EXPECTED_TARGET
    assert training_file.sha256 == expected_digest
    assert read_content(compressed_content).sha256 == expected_digest


def test_integer_list_in_file_with_decimal_points(read_content):
    dataset = read_content('tools,y\n1,2.5\n"1,2",3.5\n2,1.5\n').datasets[0]
    assert dataset.schema.columns[0].categories == ("1", "1,2", "2")


def test_integer_list_in_file_with_decimal_commas(read_content):
    dataset = read_content("tools;y\n1;2,5\n1,2;3,5\n2;1,5\n").datasets[0]
    assert dataset.features[:, 0].tolist() == [1, 1.2, 2]


DATED_BODY = "".join(f"2024-01-0{i},{i}.5,{i * i % 7},{i % 4}\n" for i in range(1, 9))
FIXED_WIDTH_BODY = "".join(f" {2000 + i // 3}   {i:2}     {200 + i * i:5.1f}       {i % 3:4.2f}\n" for i in range(1, 9))


@pytest.mark.parametrize(
    ("content", "expected_names"),
    [
        ("Price,Close,Open,Volume\nTicker,Q,Q,Q\nDate,,,\n" + DATED_BODY, "Date|Close|Open|Volume"),
        ("Price,Close,Close,Volume\nTicker,A,B,A\nDate,,,\n" + DATED_BODY, "Date|Close A|Close B|Volume A"),
        (
            'When,Q1,Q2,Q3\nStart,Slept?,Tea?,Mood?\n"{""a"":0}","{""a"":1}","{""a"":2}","{""a"":3}"\n' + DATED_BODY,
            "When|Q1|Q2|Q3",
        ),
        (",Sales,,Costs\nDay,Q1,Q2,Q1\n" + DATED_BODY, "Day|Sales Q1|Sales Q2|Costs Q1"),
        ("day,a,b,y\nkg,m\n" + DATED_BODY, "day|a|b|y"),
        (
            "# bench run\n#               oven    day to\n#               heat    day spread\n" + FIXED_WIDTH_BODY,
            "column1|column2|heat|day spread",
        ),
        ("#       the month  heat  spread\n" + FIXED_WIDTH_BODY, "column1|column2|column3|column4"),
        (
            " year  mon      heat     rain\n                degC       mm\n"
            + FIXED_WIDTH_BODY[:-1]
            + "  Provisional\n",
            "year|mon|heat|rain",
        ),
        (" year  mon  max heat  all rain\n" + FIXED_WIDTH_BODY, "year|mon|max heat|all rain"),
    ],
)
def test_multi_row_and_fixed_width_headers(read_content, content, expected_names):
    training_file = read_content(content)
    dataset = training_file.datasets[0]
    assert len(dataset) == 8
    assert [*get_feature_names(training_file), dataset.schema.target_name] == expected_names.split("|")


def test_header_row_option(read_content):
    content = "1,2,3,4\n" * 80 + "a,b,c,d\nwhen,x,z,y\n" + DATED_BODY
    assert get_feature_names(read_content(content, header_row=81)) == ["a", "b", "c"]
    assert get_feature_names(read_content(content, header_row=82)) == ["when", "x", "z"]
    with pytest.raises(TsvrError, match="beyond the end of the file"):
        read_content(content, header_row=200)


INVALID_VALUES_CSV = (
    "a,b,y\n" + "".join(f"{i},{i % 3},{i % 5}\n" for i in range(20)) + "sale,1,2\ngood,soon,3\n4,5,lost\n"
)


def test_invalid_value_counts_in_training_error(read_content):
    expected_message = r"4 invalid values in y \(1\), a \(2\), b \(1\).*--strays gap.*Alternatively, pass a, b to"
    with pytest.raises(TsvrError, match=expected_message):
        read_content(INVALID_VALUES_CSV)


def test_invalid_values_treated_as_missing(read_content):
    training_file = read_content(INVALID_VALUES_CSV, strays="gap")
    dataset = training_file.datasets[0]
    assert np.isnan(dataset.features).sum() == 3
    assert len(dataset) == 22
    assert "4 invalid values" in training_file.notes[1]


def test_invalid_value_count_in_prediction_error(read_content, tmp_path):
    schema = read_content(INVALID_VALUES_CSV, strays="gap").datasets[0].schema
    with pytest.raises(TsvrError, match=r"3 invalid values.*--strays gap to treat them as missing\.$"):
        list(PredictionReader(str(tmp_path / "data.csv"), schema))


def test_category_case_sensitivity_depends_on_target(read_content):
    rng = np.random.default_rng(0)
    gene_codes = rng.integers(3, size=90)
    side_codes = rng.integers(3, size=90)
    numeric_feature = rng.normal(size=90)
    frame = pd.DataFrame(
        {
            "gene": np.array(["AA", "Aa", "aa"])[gene_codes],
            "side": np.array(["North", "north", "South"])[side_codes],
            "x": numeric_feature,
            "y": gene_codes + 20 * numeric_feature + rng.normal(size=90) / 3,
        }
    )
    training_file = read_content(frame.to_csv(index=False))
    assert [len(column.categories) for column in training_file.datasets[0].schema.columns] == [3, 2, 0]
    assert any("side (North = north)" in note for note in training_file.notes)


@pytest.mark.parametrize(
    ("column_name", "encoding"),
    [
        ("цена", "cp1251"),
        ("価格", "cp932"),
        *((name, "cp1252") for name in ("größe", "ÉTÉ", "µg/m³", "prix €", "año", "£")),
    ],
)
def test_header_encoding_detection_with_numeric_body(read_content, column_name, encoding):
    content = f"{column_name},y\n" + "".join(f"{i},{i % 7}\n" for i in range(500))
    assert get_feature_names(read_content(content.encode(encoding))) == [column_name]


@pytest.mark.parametrize(("delimiter", "decimal_separator"), [(",", "."), (";", ","), ("\t", ".")])
def test_row_wise_parser_matches_columnar_parser(read_content, monkeypatch, delimiter, decimal_separator):
    rng = np.random.default_rng(0)
    rows = [[f"{value:.2f}".replace(".", decimal_separator) for value in row] for row in rng.normal(size=(40, 6))]
    for i, row in enumerate(rows):
        row[0] = ("red", '"dark\nblue"', f'"a{delimiter}b"')[i % 3]
        row[2] = ("", "NA", row[2], " 7")[i % 4]
    rows[30][3] = "$5"
    content = "\n".join(map(delimiter.join, [list("abcdef"), *rows[:9], [], *rows[9:]])) + "\n"
    expected = read_content(content).datasets[0]
    monkeypatch.setattr(delimited, "MIN_ROW_WISE_COLUMN_COUNT", 2)
    actual = read_content(content).datasets[0]
    assert actual.schema == expected.schema
    assert actual.features[30, 3] == 5
    np.testing.assert_array_equal(actual.features, expected.features)
    np.testing.assert_array_equal(actual.line_numbers, expected.line_numbers)


def test_header_with_unevenly_spaced_years(tsvr, tmp_path):
    values = np.random.default_rng(0).random((30, 6))
    np.savetxt(tmp_path / "d.csv", values, delimiter=",", header="1900,1950,1990,2000,2001,2002", comments="")
    report = tsvr("fit", "d.csv", "-f", "json").json
    assert report["target"] == "2002"
    assert report["rows"] == 30
