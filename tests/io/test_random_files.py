"""Round trips of random tables in random dialects, and error handling for randomly corrupted files."""

import csv
import gzip
import io
import random
from datetime import date, timedelta

import numpy as np
import pandas as pd
import pytest

from tsvr_cli.errors import TsvrError
from tsvr_cli.io.columns.prediction_data import PredictionReader
from tsvr_cli.io.columns.training_data import read_training_file
from tsvr_cli.io.formats import delimited, source
from tsvr_cli.io.options import ReadOptions

CATEGORIES = ["a, b", "Köln", "New York", 'pipe 5"', "two\nlines", "x;y"]  # in the sort order of the reader
# These values are also the column names, so changing one changes the files that a seed generates.
NUMBER_TYPE, NULLABLE_TYPE, CATEGORY_TYPE, DATE_TYPE = COLUMN_TYPES = ("number", "gappy", "level", "date")
CORRUPTION_FRAGMENTS = [
    *(bytes([byte]) for byte in b"\0\n\r\",;\t #:-.\\'%{\xff"),
    b"1e999",
    b"9" * 5000,
    "²٣".encode(),
    b"",
]


def make_random_column(rng, row_count, decimal_separator, column_type):
    """Return the expected values and the formatted cells of `row_count` rows of `column_type`, drawn from `rng`.

    Numbers are formatted with `decimal_separator`. The first cell makes the column format unambiguous.
    """
    if column_type == CATEGORY_TYPE:
        codes = [rng.randrange(len(CATEGORIES)) for _ in range(row_count)]
        return [sorted(set(codes)).index(code) for code in codes], [CATEGORIES[code] for code in codes]
    if column_type == DATE_TYPE:
        epoch_days = [19753] + [rng.randrange(19000, 21000) for _ in range(row_count - 1)]
        date_format = rng.choice(["%Y-%m-%d", "%d/%m/%Y", "%m/%d/%y", "%d.%m.%Y", "%d %b %Y"])
        return epoch_days, [(date(1970, 1, 1) + timedelta(day)).strftime(date_format) for day in epoch_days]
    format_spec = rng.choice(["", ".0f", ".3f", ",.2f", ",.0f", ".6e"])
    cells = ["0.5"] + [format(rng.gauss(0, 10 ** rng.randrange(7)), format_spec) for _ in range(row_count - 1)]
    values = [float(cell.replace(",", "")) for cell in cells]
    for row_index in range(1, row_count):
        if column_type == NULLABLE_TYPE and rng.random() < 0.2:
            values[row_index] = np.nan
            cells[row_index] = rng.choice(["NA", "?", "NaN", ""])
    if decimal_separator == ",":
        cells = [cell.translate(str.maketrans(".,", ",.")) for cell in cells]
    return values, cells


def make_random_file(rng):
    """Return the bytes of a delimited file in a dialect drawn from `rng`, and its expected values, target last."""
    row_count = rng.choice([2, 5, 30, 150])
    decimal_separator = rng.choice(".,")
    delimiter = rng.choice(",;\t| ")
    column_types = [*rng.choices(COLUMN_TYPES, k=rng.randint(1, 5)), NUMBER_TYPE]
    columns = [make_random_column(rng, row_count, decimal_separator, column_type) for column_type in column_types]
    value_columns, cell_columns = zip(*columns, strict=True)
    empty_cell_token = "?" if delimiter == " " else ""
    rows = [[cell or empty_cell_token for cell in row] for row in zip(*cell_columns, strict=True)]
    if rng.random() < 0.7:
        rows.insert(0, [f"{column_type} {j}" for j, column_type in enumerate(column_types)])
        rows[:0] = rng.choice([[], [["# a comment"]], [["Report"], []]])
    if rng.random() < 0.3:
        rows.insert(-1, [])
    stream = io.StringIO()
    quoting = rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
    csv.writer(stream, delimiter=delimiter, quoting=quoting, lineterminator="\n").writerows(rows)
    text = stream.getvalue().replace("\n", rng.choice(["\n", "\r\n", "\r"]))
    content = text.encode(rng.choice(["utf-8", "utf-8-sig", "utf-16", "cp1252"]))
    if rng.random() < 0.2:
        content = gzip.compress(content)
    return content, np.array(value_columns, float).T


@pytest.mark.parametrize("seed", range(300))
def test_round_trip_with_random_dialect(seed, tmp_path, monkeypatch):
    content, expected = make_random_file(random.Random(seed))
    if seed % 3 == 0:  # read the file in multiple blocks
        monkeypatch.setattr(source, "CHUNK_BYTES", 700)
        monkeypatch.setattr(delimited, "MIN_BLOCK_BYTES_PER_COLUMN", 1)
    path = tmp_path / "data"
    path.write_bytes(content)
    dataset = read_training_file(str(path)).datasets[0]
    np.testing.assert_array_equal(np.column_stack([dataset.features, dataset.target]), expected)
    prediction_features = np.concatenate([batch.features for batch in PredictionReader(str(path), dataset.schema)])
    np.testing.assert_array_equal(prediction_features, dataset.features)


def generate_format_samples():
    """Yield the bytes of a Parquet, an Excel, a NumPy, an ARFF and a LIBSVM file, and of a CSV file with units."""
    frame = pd.DataFrame({"a": ["p", "q", None], "b": [1.5, 2, 3], "y": [1, 5, 2]})
    for write_to_stream in (frame.to_parquet, frame.to_excel, lambda stream: np.save(stream, np.eye(3))):
        stream = io.BytesIO()
        write_to_stream(stream)
        yield stream.getvalue()
    yield b"@relation r\n@attribute 'a' {p,q}\n@attribute y real\n@outputs y\n@data\n'p',1\nq,2\n"
    yield b"1 1:2 3:4.5\n2 2:1e3\n3 1:1\n"
    yield b"id,t,w,ok,y\n1,10:30,5 kg,yes,$1\n2,11:00 pm,6 kg,no,(2)\n3,1:00,7 kg,no,3\n"


def corrupt_content(rng, content):
    """Return `content`, truncated with probability 1/3, with 1 to 4 insertions, replacements or deletions by `rng`."""
    corrupted = bytearray(content[: rng.choice([None, None, rng.randrange(len(content))])])
    for _ in range(rng.randint(1, 4)):
        start = rng.randint(0, min(len(corrupted), rng.choice([40, 10**6])))
        fragment = rng.choice(CORRUPTION_FRAGMENTS)
        corrupted[start : start + rng.choice([0, 1, 1, 9])] = fragment
    return corrupted


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_corrupted_file_parses_or_raises_printable_error(seed, tmp_path):
    rng = random.Random(seed)
    path = tmp_path / "data"
    for content in [*generate_format_samples(), *(make_random_file(rng)[0] for _ in range(6))]:
        path.write_bytes(content)
        schema = read_training_file(str(path)).datasets[0].schema
        for _ in range(6):
            path.write_bytes(corrupt_content(rng, content))
            options = ReadOptions(header=rng.choice([None, None, True, False]), memory=2**26)
            for is_training in (True, False):
                try:
                    batches = (
                        read_training_file(str(path), options).datasets
                        if is_training
                        else PredictionReader(str(path), schema, options)
                    )
                    assert not any(np.isinf(batch.features).any() for batch in batches)
                except TsvrError as error:
                    assert str(error).isprintable()
