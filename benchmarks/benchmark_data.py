"""Benchmark data: train/test splits of the public data sets, and seeded synthetic data."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
from measure import OUTPUT_DIRECTORY


def list_paper_datasets(data_directory):
    return sorted((data_directory / "paper").glob("*.csv"))


def write_train_test_split(path, test_offset=4):
    """Split the CSV file `path` and return the training and test paths. Row i is a test row if i % 5 == test_offset."""
    frame = pd.read_csv(path)
    is_test = np.arange(len(frame)) % 5 == test_offset
    train_path, test_path = OUTPUT_DIRECTORY / f"{path.stem}.csv", OUTPUT_DIRECTORY / f"{path.stem}.test.csv"
    frame[~is_test].to_csv(train_path, index=False)
    frame[is_test].to_csv(test_path, index=False)
    return train_path, test_path


def iter_suite_datasets(data_directory, test_offset=4):
    """Yield the name, training path and test path of each data set in paper/ and large/ of `data_directory`.

    Row i is a test row if i % 5 equals `test_offset`.
    """
    for path in [*list_paper_datasets(data_directory), *sorted((data_directory / "large").glob("*.csv"))]:
        yield path.stem, *write_train_test_split(path, test_offset)


def iter_field_datasets(data_directory):
    """Yield the name, training path and test path of each real-world data set in field/ of `data_directory`."""
    for train_path in sorted((data_directory / "field").glob("*.train.csv.gz")):
        test_path = train_path.with_name(train_path.name.replace(".train.", ".test."))
        yield train_path.name.partition(".")[0], train_path, test_path


def iter_large_datasets(data_directory, row_threshold):
    """Yield the name, training path and test path of each large data set in `data_directory`.

    A data set is large if it has more than `row_threshold` training rows.
    """
    big_datasets = (
        (path.name.partition(".")[0], *write_train_test_split(path))
        for path in sorted((data_directory / "big").glob("*.csv*"))
    )
    datasets = *iter_field_datasets(data_directory), *iter_suite_datasets(data_directory), *big_datasets
    for name, train_path, test_path in datasets:
        if len(pd.read_csv(train_path, usecols=[0])) > row_threshold:
            yield name, train_path, test_path


def write_sinc_with_outliers():
    """Write sinc data and return the paths. 10% of the training targets are outliers; the test set has no noise."""
    rng = np.random.default_rng(0)
    train_x, test_x = rng.uniform(-4, 4, 200), np.linspace(-4, 4, 500)
    noise = rng.normal(size=200) * np.where(rng.random(200) < 0.1, 3, 0.05)
    train_path, test_path = OUTPUT_DIRECTORY / "sinc.csv", OUTPUT_DIRECTORY / "sinc.test.csv"
    pd.DataFrame({"x": train_x, "y": np.sinc(train_x) + noise}).to_csv(train_path, index=False)
    pd.DataFrame({"x": test_x, "y": np.sinc(test_x)}).to_csv(test_path, index=False)
    return train_path, test_path


def make_synthetic_arrays(row_count, feature_count, kind="normal"):
    """Return features of shape (`row_count`, `feature_count`) and a mostly linear target.

    `kind` is "normal", "heavy tails", "many ties" or "sorted rows".
    """
    rng, shape = np.random.default_rng(row_count + feature_count), (row_count, feature_count)
    is_heavy_tailed = kind == "heavy tails"
    features = rng.standard_t(3, shape) if is_heavy_tailed else rng.standard_normal(shape)
    if kind == "many ties":
        features = features.round()
    noise = rng.standard_t(2.5, row_count) if is_heavy_tailed else rng.standard_normal(row_count)
    linear_term = features @ rng.standard_normal(feature_count) / feature_count**0.5
    target = linear_term + 0.5 * np.sin(2 * features[:, 0]) + 0.5 * noise
    if kind == "many ties":
        target = np.maximum(target.round(), 0)
    row_order = np.argsort(target) if kind == "sorted rows" else slice(None)
    return features[row_order], target[row_order]


def make_synthetic_frame(row_count, feature_count, kind="normal"):
    """Return `make_synthetic_arrays` as a DataFrame with `row_count` rows, `feature_count` features and the target y.

    The additional `kind` "categories" makes x1 categorical.
    """
    features, target = make_synthetic_arrays(row_count, feature_count, kind)
    frame = pd.DataFrame(features.round(6), columns=[f"x{j}" for j in range(feature_count)])
    if kind == "categories":
        category_codes = np.minimum(np.random.default_rng(1).zipf(1.7, row_count), 40)
        frame["x1"], target = np.char.add("level ", category_codes.astype(str)), target + np.sin(category_codes)
    return frame.assign(y=target.round(6))


def write_synthetic_csv(row_count, feature_count, kind="normal"):
    """Write synthetic data to a CSV file, unless that file exists, and return its path.

    The data is the `make_synthetic_frame` of `kind`, with `row_count` rows and `feature_count` features.
    """
    path = OUTPUT_DIRECTORY / f"{kind.replace(' ', '_')}_{row_count}x{feature_count}.csv"
    if not path.exists():
        pyarrow.csv.write_csv(pa.Table.from_pandas(make_synthetic_frame(row_count, feature_count, kind)), path)
    return path


def write_sparse_datasets(distribution, train_row_count=20_000, feature_count=50_000, nonzeros_per_row=30):
    """Write `train_row_count` training rows and a quarter as many test rows in LIBSVM format, and return the paths.

    Each row has `feature_count` features and at most `nonzeros_per_row` non-zeros. `distribution` is that of the column
    indices of the non-zeros: "uniform", or "zipf" as for word counts.
    """
    from scipy.sparse import csr_array
    from sklearn.datasets import dump_svmlight_file

    rng, row_count = np.random.default_rng(0), train_row_count * 5 // 4
    nonzero_count = row_count * nonzeros_per_row
    frequencies = np.ones(feature_count) if distribution == "uniform" else 1 / np.arange(10, feature_count + 10)
    row_indices = np.arange(row_count).repeat(nonzeros_per_row)
    column_indices = rng.choice(feature_count, nonzero_count, p=frequencies / frequencies.sum())
    values = rng.uniform(0.1, 1, nonzero_count).round(4)
    features = csr_array((values, np.int32((row_indices, column_indices))), shape=(row_count, feature_count))
    target = (features @ rng.standard_normal(feature_count) + rng.standard_normal(row_count)).round(4)
    paths = [OUTPUT_DIRECTORY / f"{distribution}_{train_row_count}{suffix}" for suffix in (".svm", ".test.svm")]
    for path, row_slice in zip(paths, (slice(train_row_count), slice(train_row_count, None)), strict=True):
        dump_svmlight_file(features[row_slice], target[row_slice], str(path), zero_based=False)
    return paths


def write_nonlinear_datasets(kind, train_row_count, feature_count=20):
    """Write `train_row_count` training rows and 20,000 test rows with `feature_count` features, and return the paths.

    The target is a "smooth" or "nonsmooth" function (`kind`) of six features, plus noise of standard deviation 0.1.
    """
    paths = OUTPUT_DIRECTORY / f"{kind}_{train_row_count}.csv", OUTPUT_DIRECTORY / f"{kind}.test.csv"
    for path, row_count in zip(paths, (train_row_count, 20_000), strict=True):
        rng = np.random.default_rng(row_count)
        x = rng.uniform(-1, 1, (row_count, feature_count)).round(5).T
        if kind == "smooth":
            signal = np.sin(3 * x[0] * x[1]) + (x[2] - x[3]) ** 2 / 2 + np.exp(x[4]) * np.cos(2 * x[5])
        else:
            rectified_sine = np.abs(np.sin(5 * (x[0] + x[1] * x[2])))
            signal = 2 * rectified_sine + np.sign(x[3] - x[0] / 2) * np.sqrt(np.abs(x[4])) + np.abs(x[5] - x[1])
        target = (signal + 0.1 * rng.normal(size=row_count)).round(5)
        pyarrow.csv.write_csv(pa.table({f"x{j}": x[j] for j in range(feature_count)} | {"y": target}), path)
    return paths
