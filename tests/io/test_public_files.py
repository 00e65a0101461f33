"""Parsing of unmodified public data files."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

from tsvr_cli.io.columns.prediction_data import PredictionReader
from tsvr_cli.io.columns.training_data import read_training_file
from tsvr_cli.io.options import ColumnRoleOptions, ReadOptions

RAW_DATA_DIRECTORY = Path(__file__).parents[3] / "shared/data/raw"
pytestmark = pytest.mark.skipif(
    not RAW_DATA_DIRECTORY.is_dir(), reason="the public data sets are not in ../shared/data/raw"
)


class FileSpec(NamedTuple):
    """The --target option for a file, and the expected result of reading the file."""

    target_selector: str | None
    file_row_count: int
    labeled_row_count: int
    feature_count: int
    missing_value_count: int  # in the features of the labeled rows
    first_target_value: float


FILE_SPECS = {
    "Advertising.csv": FileSpec(None, 200, 200, 3, 0, 22.1),
    "AirQualityUCI.csv": FileSpec("C6H6(GT)", 9357, 8991, 14, 12944, 11.9),
    "Concrete_Data.xls": FileSpec(None, 1030, 1030, 8, 0, 79.986111),
    "ENB2012_data.xlsx": FileSpec("Y1", 768, 768, 9, 0, 15.55),
    "Real estate valuation data set.xlsx": FileSpec(None, 414, 414, 6, 0, 37.9),
    "abalone.arff": FileSpec(None, 4177, 4177, 8, 0, 15),
    "abalone.data": FileSpec(None, 4177, 4177, 8, 0, 15),
    "abalone_scale.txt": FileSpec(None, 4176, 4176, 8, 0, 7),
    "airfoil_self_noise.dat": FileSpec(None, 1503, 1503, 5, 0, 126.201),
    "auto-mpg.data": FileSpec("1", 398, 398, 7, 6, 18),
    "autohorse.arff": FileSpec(None, 205, 203, 25, 53, 111),
    "autompg.arff": FileSpec(None, 398, 398, 7, 6, 18),
    "clean_df.csv": FileSpec("price", 201, 201, 27, 0, 13495),
    "cpu.arff": FileSpec(None, 209, 209, 7, 0, 199),
    "day.csv": FileSpec(None, 731, 731, 15, 0, 985),
    "forestFires.dat": FileSpec(None, 517, 517, 12, 0, 70.76),
    "housing.data": FileSpec(None, 506, 506, 13, 0, 24),
    "housing.mat": FileSpec(None, 414, 414, 7, 0, 37.9),
    "housing_scale": FileSpec(None, 506, 506, 13, 0, 24),
    "imports-85.data": FileSpec(None, 205, 201, 25, 51, 13495),
    "insurance.csv": FileSpec(None, 1338, 1338, 6, 0, 16884.924),
    "machine.data": FileSpec("9", 209, 209, 8, 0, 198),
    "machineCPU.dat": FileSpec(None, 209, 209, 6, 0, 198),
    "mpg_scale.txt": FileSpec(None, 392, 392, 7, 0, 18),
    "prostate.data": FileSpec("lpsa", 97, 97, 9, 0, -0.4307829),
    "winequality-red.csv": FileSpec(None, 1599, 1599, 11, 0, 5),
    "wpbc.data": FileSpec("3", 198, 198, 34, 4, 31),
    "yacht_hydrodynamics.data": FileSpec(None, 308, 308, 6, 0, 0.11),
}


def test_file_specs_cover_all_files():
    assert {path.name for path in RAW_DATA_DIRECTORY.iterdir()} == set(FILE_SPECS)


@pytest.mark.parametrize("file_name", FILE_SPECS)
def test_read_public_file_for_training_and_prediction(file_name):
    spec = FILE_SPECS[file_name]
    path = str(RAW_DATA_DIRECTORY / file_name)
    options = ReadOptions(na=("-200",) if file_name == "AirQualityUCI.csv" else ())
    roles = ColumnRoleOptions(target=(spec.target_selector,) if spec.target_selector else ())
    training_file = read_training_file(path, options, roles)
    dataset = training_file.datasets[0]
    assert training_file.file_row_count == spec.file_row_count
    assert dataset.features.shape == (spec.labeled_row_count, spec.feature_count)
    assert np.isnan(dataset.features).sum() == spec.missing_value_count
    assert dataset.target[0] == pytest.approx(spec.first_target_value)
    prediction_features = np.concatenate([batch.features for batch in PredictionReader(path, dataset.schema)])
    np.testing.assert_array_equal(prediction_features[training_file.file_row_indices[0]], dataset.features)


def test_air_quality_with_missing_value_sentinel():
    path = str(RAW_DATA_DIRECTORY / "AirQualityUCI.csv")
    dataset = read_training_file(path, ReadOptions(na=("-200",)), ColumnRoleOptions(target=("Time",))).datasets[0]
    assert np.isnan(dataset.features).sum() == 16701
    assert dataset.features[0, 0] == np.datetime64("2004-03-10").astype(int)


def test_abalone_arff_matches_csv():
    arff_dataset = read_training_file(str(RAW_DATA_DIRECTORY / "abalone.arff")).datasets[0]
    csv_dataset = read_training_file(str(RAW_DATA_DIRECTORY / "abalone.data")).datasets[0]
    np.testing.assert_array_equal(arff_dataset.features, csv_dataset.features)


def test_bike_sharing_target_leakage_note():
    notes = read_training_file(str(RAW_DATA_DIRECTORY / "day.csv")).notes
    assert "target leakage: cnt is an exact linear function of casual, registered." in notes[-1]
