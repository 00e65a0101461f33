"""Training on sparse features: agreement with dense fits, memory use, and input formats."""

import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
from scipy import sparse
from sklearn.datasets import dump_svmlight_file
from sklearn.linear_model import Ridge
from sklearn.svm import SVR
from support import (
    FIXED_PARAMS,
    compute_rmse,
    fit_dataset,
    make_dataset,
    parse_csv_columns,
    predict_twin_functions,
    write_csv,
)

from tsvr_cli.api import load
from tsvr_cli.data.dataset import Column
from tsvr_cli.estimators import LSTSVR
from tsvr_cli.names import ALGORITHMS
from tsvr_cli.preprocessing.encoder import compute_column_statistics, compute_sparse_column_statistics


def make_bag_of_words(row_count, feature_count=1200, tokens_per_row=12, seed=0):
    """Return sparse token counts of shape (`row_count`, `feature_count`), and a linear target.

    Each row draws `tokens_per_row` tokens with Zipf frequencies. The target's coefficients do not depend on `seed`.
    """
    rng, frequencies = np.random.default_rng(seed), 1 / np.arange(10, feature_count + 10)
    entry_count = row_count * tokens_per_row
    row_indices = np.arange(row_count).repeat(tokens_per_row)
    column_indices = rng.choice(feature_count, entry_count, p=frequencies / frequencies.sum())
    counts = rng.integers(1, 4, entry_count) * 1.0
    features = sparse.csr_array((counts, np.int32((row_indices, column_indices))), shape=(row_count, feature_count))
    return features, 3 + features @ np.random.default_rng(1).normal(size=feature_count) + rng.normal(size=row_count)


def write_libsvm(path, features, target):
    dump_svmlight_file(features, target, str(path), zero_based=False)
    return path


def test_sparse_column_statistics_match_dense():
    rng = np.random.default_rng(0)
    values = rng.normal(size=(50, 7)) * (rng.random((50, 7)) < 0.3)
    values[:, 0], values[:, 1], values[:, 2], values[:, 3] = 0, 7, 1e9 + np.arange(50), np.nan
    values[::9, 4] = np.nan
    weights = rng.uniform(0.1, 3, 50)
    actual = compute_sparse_column_statistics(sparse.csr_array(values), weights)[:5]
    np.testing.assert_allclose(actual, compute_column_statistics(values, weights), rtol=1e-7)


@pytest.mark.parametrize("should_scale", [True, False])
@pytest.mark.parametrize("row_count", [150, 1050])
@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_sparse_fit_matches_dense_fit(monkeypatch, algorithm, row_count, should_scale):
    features, target = make_bag_of_words(row_count)
    test_features, _ = make_bag_of_words(50, seed=2)
    params = FIXED_PARAMS[algorithm].replace("c=2", "c=0.05")
    monkeypatch.setattr(
        "tsvr_cli.preprocessing.encoder.compute_sparse_scaling_variances", lambda stds, *_: np.ones(len(stds))
    )
    sparse_model = fit_dataset(make_dataset(features, target), algorithm, params, should_scale=should_scale)
    monkeypatch.setattr("tsvr_cli.data.dataset.MIN_HIGH_DIMENSIONAL_COLUMNS", 10**6)
    monkeypatch.setattr("tsvr_cli.training.planner.EXACT_TOLERANCE", 1e-7)
    dense_model = fit_dataset(make_dataset(features.toarray(), target), algorithm, params, should_scale=should_scale)

    expects_sparse_operator = row_count > 1000  # fewer rows are solved exactly in the row space
    assert sparse_model.encoder.is_sparse
    assert not dense_model.encoder.is_sparse
    assert ("sparse" in sparse_model.record.representation) == expects_sparse_operator
    actual = predict_twin_functions(sparse_model, test_features)
    expected = predict_twin_functions(dense_model, test_features.toarray())
    assert compute_rmse(actual, expected) < (0.01 if expects_sparse_operator else 1e-4) * target.std()


@pytest.mark.parametrize("row_count", [200, 700, 2100])
def test_sparse_rbf_svr_matches_libsvm(row_count):
    features, target = make_bag_of_words(row_count)
    test_features, _ = make_bag_of_words(50, seed=2)
    # As with dense features, the model ignores a column that is constant in the training data.
    test_features.data[features.sum(axis=0)[test_features.indices] == 0] = 0
    model = fit_dataset(make_dataset(features, target), "svr", "c=5 eps=0.1 gamma=0.02", "rbf", should_scale=False)
    expected = SVR(C=5, epsilon=0.1, gamma=0.02, tol=1e-7).fit(features, target).predict(test_features)
    assert sparse.issparse(model.twin_functions.landmarks)
    np.testing.assert_allclose(model.predict(test_features).prediction, expected, atol=0.01 * target.std())


@pytest.mark.parametrize("algorithm", ["lstsvr", "svr"])
def test_sparse_tuning_matches_best_ridge_without_densifying(algorithm):
    features, target = make_bag_of_words(3000, 20_000)
    test_features, test_target = make_bag_of_words(3000, 20_000, seed=2)
    tracemalloc.start()
    result = fit_dataset(make_dataset(features, target), algorithm, interval_level=0.9).predict(test_features)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    min_ridge_rmse = min(
        compute_rmse(Ridge(alpha).fit(features, target).predict(test_features), test_target)
        for alpha in 2.0 ** np.arange(-2, 6)
    )
    dense_bytes = 8 * 3000 * 20_000
    assert compute_rmse(result.prediction, test_target) < 1.04 * min_ridge_rmse
    assert peak_bytes < dense_bytes / 6
    assert 0.87 < np.mean((result.interval_low <= test_target) & (test_target <= result.interval_high)) < 0.95


@pytest.mark.parametrize("kernel", ["linear", "rbf"])
def test_input_formats_give_same_model_with_missing_values(tsvr, tmp_path, kernel):
    features, target = make_bag_of_words(300)
    features.data[np.flatnonzero(features.indices == 0)[:5]] = np.nan
    features = sparse.csr_array(sparse.hstack([features, np.linspace(1000, 2000, 300)[:, None]]))
    lines = (" ".join(f"{j + 1}:{value}" for j, value in zip(row.indices, row.data, strict=True)) for row in features)
    (tmp_path / "d.svm").write_text("".join(f"{y} {line}\n" for y, line in zip(target, lines, strict=True)))
    expected = LSTSVR(c=None, kernel=kernel).fit(features, target).predict(features)
    for path in (tmp_path / "d.svm", write_csv(tmp_path / "d.csv", features.toarray(), target)):
        assert "Imputing 5 missing values" in tsvr("fit", path, "-k", kernel, "-o", "m").err
        np.testing.assert_allclose(parse_csv_columns(tsvr("predict", "m", path).out)["prediction"], expected, atol=1e-6)
        assert tsvr("score", "m", path, "-f", "json").json["rmse"] == pytest.approx(compute_rmse(expected, target))
        np.testing.assert_allclose(load("m").predict(sparse.coo_matrix(features)), expected, atol=1e-6)
    names_by_importance = list(tsvr("inspect", "m", "-f", "json").json["importance"])
    assert len(names_by_importance) == 1201
    assert int(names_by_importance[0].removeprefix("x")) < 100


@pytest.fixture
def grouped_libsvm_data(tmp_path):
    """The path and the target of a LIBSVM file whose last column, feature1201, holds the group IDs 1 to 30."""
    features, target = make_bag_of_words(300)
    features = sparse.csr_matrix(sparse.hstack([features, 1 + np.arange(300)[:, None] % 30]))
    return write_libsvm(tmp_path / "d.svm", features, target), target


def test_column_role_options_on_sparse_file(tsvr, grouped_libsvm_data):
    path, _ = grouped_libsvm_data
    report = tsvr("fit", path, "--group", "feature1201", "--drop", "feature1:feature5", "-o", "m", "-f", "json").json
    assert report["inputs"][::1194] == ["feature6", "feature1200"]
    assert report["tuning"]["scheme"] == "nested, 5 folds"
    output_columns = parse_csv_columns(tsvr("predict", "m", path, "--keep", "feature1201").out)
    assert list(output_columns["feature1201"][:3]) == [1, 2, 3]


def test_compare_kernels_on_sparse_file(tsvr, grouped_libsvm_data):
    path, target = grouped_libsvm_data
    results = tsvr("compare", path, "-a", "lstsvr", "-k", "linear,rbf,poly", "--folds", 2, "-f", "json").json["results"]
    assert results[0]["r2"] > 0.1
    assert results[1]["r2"] > 0.1
    assert results[2]["rmse"] < 1.1 * target.std()


def test_infinite_value_error_names_line_and_column(tsvr, tmp_path):
    path = write_libsvm(tmp_path / "d.svm", *make_bag_of_words(300))
    path.write_text(path.read_text() + "1 7:inf\n")
    assert "line 301, column 'feature7': the value is infinite" in tsvr("fit", path, status=1).err


def test_high_cardinality_category_has_bounded_memory():
    rng = np.random.default_rng(0)
    codes, effects = rng.integers(20_000, size=60_000), rng.normal(size=20_000)
    dataset = make_dataset(codes[:, None] * 1.0, effects[codes] + 0.3 * rng.normal(size=60_000))
    schema = replace(dataset.schema, columns=(Column("id", "category", tuple(map(str, range(20_000)))),))
    tracemalloc.start()
    model = fit_dataset(replace(dataset, schema=schema), "svr")
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 2**26
    assert compute_rmse(model.predict(dataset.features).prediction, effects[codes]) < 0.3
