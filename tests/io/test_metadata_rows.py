"""Detection of key-value metadata rows that precede a table."""

import numpy as np
import pytest

from tsvr_cli.errors import TsvrError
from tsvr_cli.io.columns.prediction_data import PredictionReader
from tsvr_cli.io.columns.training_data import read_training_file

MONTHLY_BODY = "".join(f"{2018 + i // 12}-{i % 12 + 1:02},{i % 7}.5\n" for i in range(36))
BODY_BY_HEADER = {
    "month,rate": MONTHLY_BODY,
    "x,y": "".join(f"{i}.5,{i % 7}\n" for i in range(36)),
    "site,y": "".join(f"{'ABC'[i % 3]},{i % 7}.5\n" for i in range(36)),
    "site,x,y": "".join(f"{'ABC'[i % 3]},{i}.5,{i % 7}\n" for i in range(36)),
    "x,site,z,y": "".join(f"{i}.5,{'ABC'[i % 3]},{i % 4},{i % 7}\n" for i in range(36)),
}
METADATA_BLOCKS = [
    ["Title,Widget prices", "Series,X1", "Prefix,", "Unit,%", "Published,17-01-2024", "Notes,"],
    ["Station,Oslo", "Latitude,59.9", "Elevation,94"],
    ["Rows,36"],
    ["Exported:,2024-01-17", "By:,Ann Lee"],
]


@pytest.fixture
def write_text(tmp_path):
    """Return a function that writes `text` to data.csv and returns the path."""

    def write_file(text):
        path = tmp_path / "data.csv"
        path.write_text(text)
        return str(path)

    return write_file


@pytest.mark.parametrize("header", BODY_BY_HEADER)
@pytest.mark.parametrize("metadata_lines", METADATA_BLOCKS, ids=lambda lines: lines[0])
@pytest.mark.parametrize("separator", ["", "\n"], ids=["adjacent", "blank line"])
@pytest.mark.parametrize("is_padded", [False, True])
def test_metadata_before_header_is_skipped(write_text, header, metadata_lines, separator, is_padded):
    table_text = f"{header}\n{BODY_BY_HEADER[header]}"
    expected = read_training_file(write_text(table_text)).datasets[0]
    padding = "," * (header.count(",") - 1) if is_padded else ""
    path = write_text("".join(f"{line}{padding}\n" for line in metadata_lines) + separator + table_text)
    training_file = read_training_file(path)
    actual = training_file.datasets[0]
    assert actual.schema == expected.schema
    assert f"Skipped {len(metadata_lines)} line" in training_file.notes[1]
    np.testing.assert_array_equal(actual.target, expected.target)
    np.testing.assert_array_equal(PredictionReader(path, expected.schema).read_all_rows().features, expected.features)


@pytest.mark.parametrize(
    ("metadata_lines", "expected_target_name"),
    [
        (METADATA_BLOCKS[0], "Widget prices"),
        ([*METADATA_BLOCKS[0], "Observations,36"], "Widget prices"),
        (["Title,Widget prices", "Published,17-01-2024", "Unit,%"], "Widget prices"),
        (["month,rate", "Unit,%", "Published,17-01-2024"], "rate"),
        (["Source,Survey", "Unit,%", "Published,17-01-2024"], "column2"),
        (["Title,Widget prices", "Rows,36", "month,rate", "-,%"], "rate"),
    ],
)
def test_target_name_with_metadata_adjacent_to_data(write_text, metadata_lines, expected_target_name):
    path = write_text("\n".join([*metadata_lines, MONTHLY_BODY]))
    dataset = read_training_file(path).datasets[0]
    assert len(dataset) == 36
    assert dataset.schema.target_name == expected_target_name
    np.testing.assert_array_equal(PredictionReader(path, dataset.schema).read_all_rows().features, dataset.features)


@pytest.mark.parametrize(
    "text",
    [
        "site,y\nA,1\nB,oops\n" + BODY_BY_HEADER["site,y"],
        "site,y\nZ,1\nZ,2\nZ,oops\n" + BODY_BY_HEADER["site,y"],
        "Title,Prices\nSource,Survey\nx,y\noops,1\n" + BODY_BY_HEADER["x,y"],
    ],
)
def test_invalid_data_row_is_not_skipped_as_metadata(write_text, text):
    with pytest.raises(TsvrError, match="'oops' is not a number"):
        read_training_file(write_text(text))
