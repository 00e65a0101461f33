"""Validation of a separate test file (--test), and its concatenation with the training data."""

from dataclasses import replace

import numpy as np

from tsvr_cli.data.dataset import Dataset
from tsvr_cli.errors import TsvrError
from tsvr_cli.evaluation.results import StudyData
from tsvr_cli.io.formats.source import add_error_context
from tsvr_cli.linalg.sparse import concatenate_matrices, is_sparse, to_dense
from tsvr_cli.text import format_count
from tsvr_cli.timeseries.forecaster import check_log_targets


def append_test_rows(
    source: StudyData, test_data: Dataset, is_labeled: np.ndarray, uses_log_transform: bool = False
) -> StudyData:
    """Return `source` with the rows of `test_data` appended. Raise TsvrError if any precedes a training row.

    `is_labeled` is a mask over the rows of the test file that is true where the target is present.
    `uses_log_transform` is true if the models use --transform log.
    """
    data = source.data
    assert data is not None
    test_order = np.full(len(test_data), np.inf)
    if data.series:
        test_order = test_data.features[:, data.series.time_column_index]
        if data.series.frequency.to_steps(test_order).min() <= data.series.compute_steps(data.features).max():
            raise TsvrError(
                f"the test file {test_data.name} does not start after the training file {data.name} ends; "
                "forecasting requires every test time to be later than the last training time"
            )
        if uses_log_transform and test_data.line_numbers is not None:
            with add_error_context(test_data.name):
                check_log_targets(data.schema.target_name, test_data.target, test_data.line_numbers, test_data.row_noun)
        if data.order_keys is not None and data.order_column and data.order_column.format.is_utc:
            # `data.order_keys` contains UTC instants, whereas `test_order` may contain local times.
            test_order = np.max(data.order_keys) + 1 + test_order - test_order.min()
    else:
        _check_test_order(data, test_data)

    def pad_for_test_rows(values: np.ndarray | None) -> np.ndarray | None:
        return None if values is None else np.pad(values, (0, len(test_data)), "edge")

    test_features = test_data.features if is_sparse(data.features) else to_dense(test_data.features)
    combined_data = replace(
        data,
        features=concatenate_matrices([data.features, test_features], axis=0),
        target=np.concatenate([data.target, test_data.target]),
        weights=None if data.weights is None else np.concatenate([data.weights, test_data.row_weights]),
        groups=pad_for_test_rows(data.groups),
        order_keys=None if data.order_keys is None else np.append(data.order_keys, test_order),
        duplicate_ids=pad_for_test_rows(data.duplicate_ids),
        line_numbers=None
        if data.line_numbers is None or test_data.line_numbers is None
        else np.append(data.line_numbers, test_data.line_numbers),
    )
    file_row_indices = np.concatenate([np.full(len(data), -1), np.flatnonzero(is_labeled)])
    return replace(
        source,
        data=combined_data,
        file_row_count=len(is_labeled),
        file_row_indices=file_row_indices,
        test_row_count=len(test_data),
    )


def _check_test_order(data: Dataset, test_data: Dataset) -> None:
    """Raise TsvrError if a row of `test_data` precedes a row of `data`. The test file may omit the --order column."""
    if data.order_column is None:
        return
    training_order, test_order = data.order_keys, test_data.order_keys
    for index, column in enumerate(data.schema.columns):
        if column.file_index == data.order_column.file_index:  # the --order column was also parsed as a feature
            training_order, test_order = (to_dense(dataset.features[:, [index]])[:, 0] for dataset in (data, test_data))
    if training_order is None or test_order is None or test_data.line_numbers is None:
        return
    if len(preceding_indices := np.flatnonzero(test_order < training_order.max())):
        raise TsvrError(
            f"the test file {test_data.name} does not start after the training file {data.name} ends: "
            f"{data.order_column.name!r} is less than its training maximum in "
            f"{format_count(len(preceding_indices), 'test row')}, first in {test_data.row_noun} "
            f"{test_data.line_numbers[preceding_indices[0]]}, so the model would be trained on future data. "
            "Swap the files or omit --order."
        )
