"""Parsing of .npz and .mat files with sparse matrices or additional variables."""

import numpy as np
import pytest
import scipy.io
import scipy.sparse
from support import parse_csv_columns

from tsvr_cli.errors import TsvrError
from tsvr_cli.io.columns.prediction_data import PredictionReader
from tsvr_cli.io.columns.training_data import read_training_file
from tsvr_cli.io.options import ReadOptions
from tsvr_cli.linalg.sparse import is_sparse, to_dense


def make_sparse_regression(row_count, feature_count, nonzero_count=200):
    rng = np.random.default_rng(0)
    density = nonzero_count / (row_count * feature_count)
    features = scipy.sparse.random_array((row_count, feature_count), density=density, rng=rng, format="csc")
    return features, features @ rng.normal(size=feature_count) + 1


@pytest.mark.parametrize("sparse_format", ["csr", "csc", "coo", "bsr", "dia"])
@pytest.mark.parametrize("feature_count", [5, 1500])
def test_read_sparse_npz_formats(tmp_path, sparse_format, feature_count):
    features, target = make_sparse_regression(30, feature_count, nonzero_count=60)
    path = tmp_path / "data.npz"
    scipy.sparse.save_npz(path, scipy.sparse.hstack([features, target[:, None]]).asformat(sparse_format))
    dataset = read_training_file(str(path)).datasets[0]
    assert is_sparse(dataset.features) == (feature_count == 1500)
    np.testing.assert_array_equal(to_dense(dataset.features), features.toarray())
    np.testing.assert_array_equal(dataset.target, target)


@pytest.mark.parametrize("dtype", [float, bool])
def test_sparse_mat_with_dense_size_above_memory_limit(tmp_path, dtype):
    features, target = make_sparse_regression(3000, 20_000)
    path = tmp_path / "data.mat"
    scipy.io.savemat(path, {"y": target, "X": features.astype(dtype)})
    dataset = read_training_file(str(path), ReadOptions(memory=2**28)).datasets[0]
    assert (dataset.features != features.astype(dtype)).nnz == 0
    np.testing.assert_array_equal(dataset.target, target)


def test_predict_and_score_match_for_sparse_and_dense_files(tsvr):
    features, target = make_sparse_regression(40, 1200)
    np.save("dense.npy", np.column_stack([features.toarray(), target]))
    scipy.io.savemat("sparse.mat", {"X": features, "y": target})
    scipy.io.savemat("one_row.mat", {"X": features[:1]})
    scipy.sparse.save_npz("features.npz", features)
    tsvr("fit", "sparse.mat", "-o", "model")
    expected = parse_csv_columns(tsvr("predict", "model", "dense.npy").out)["prediction"]
    for file_name, row_count in (("sparse.mat", 40), ("features.npz", 40), ("one_row.mat", 1)):
        actual = parse_csv_columns(tsvr("predict", "model", file_name).out)["prediction"]
        np.testing.assert_allclose(actual, expected[:row_count])
    expected_rmse = tsvr("score", "model", "dense.npy", "-f", "json").json["rmse"]
    assert tsvr("score", "model", "sparse.mat", "-f", "json").json["rmse"] == pytest.approx(expected_rmse)


def test_sparse_npz_with_index_out_of_range(tmp_path):
    path = tmp_path / "data.npz"
    np.savez(path, format="csr", shape=[2, 2], data=[1.0, 2], indices=[0, 10**6], indptr=[0, 1, 2])
    with pytest.raises(TsvrError, match="cannot be read"):
        read_training_file(str(path))


def test_sparse_npz_above_memory_limit(tmp_path):
    path = tmp_path / "data.npz"
    scipy.sparse.save_npz(path, scipy.sparse.coo_array((10**10, 3)))
    with pytest.raises(TsvrError, match="--memory"):
        read_training_file(str(path))


def test_complex_matrix_raises_error(tmp_path):
    path = tmp_path / "data.mat"
    scipy.io.savemat(path, {"X": np.eye(3) * 1j})
    with pytest.raises(TsvrError, match="'X' is complex"):
        read_training_file(str(path))


@pytest.mark.parametrize("is_compressed", [False, True])
def test_mat_with_additional_variables(tmp_path, is_compressed):
    variables = {"text": "abc", "cells": np.array(["a", 1], object), "info": {"m": np.eye(2)}, "n": 3, "empty": []}
    path = tmp_path / "data.mat"
    scipy.io.savemat(path, variables | {"X": np.eye(3), "y": [4, 5, 6]}, do_compression=is_compressed)
    dataset = read_training_file(str(path)).datasets[0]
    assert dataset.target.tolist() == [4, 5, 6]
    assert PredictionReader(str(path), dataset.schema).read_all_rows().features.tolist() == np.eye(3).tolist()


def test_npz_with_feature_names(tmp_path):
    path = tmp_path / "data.npz"
    np.savez(path, X=np.eye(3), y=[4, 5, 6], feature_names=["a", "b", "c"])
    assert read_training_file(str(path)).datasets[0].target.tolist() == [4, 5, 6]
