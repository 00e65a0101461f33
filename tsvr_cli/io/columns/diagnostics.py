"""Data quality checks: duplicate rows, constant features, target leakage and missing-value codes such as -999."""

import re

import numpy as np

from tsvr_cli.arrays import Array
from tsvr_cli.data.dataset import Dataset, extract_dense_columns
from tsvr_cli.errors import TsvrError
from tsvr_cli.preprocessing.outliers import MIN_ROWS_PER_OUTLIER, find_extreme_values
from tsvr_cli.text import escape_control_characters, format_count, format_list

MAX_SAMPLE_ROW_COUNT = 1000
MAX_REGRESSOR_COUNT = 200
MIN_DEGREES_OF_FREEDOM = 8  # distinct rows in excess of the rank, so that an exact fit is not due to chance
EXACT_FIT_TOLERANCE = 1e-7

# Nines (99, 999.9, 9998), negative round numbers and repeated digits (-1, -200, -888), and the limits of integer types.
MISSING_CODE_PATTERN = re.compile(r"-?9[9.]*[789]|-([1-9])(?:0*|\1*)|-3276[78]|32767|65535|-?214748364[78]")
# Distance of a code from the other values, in multiples of their range. The second threshold applies to a repeated
# negative code in an otherwise non-negative column. Neither gave a false positive in 1,000 public tables.
MIN_CODE_DISTANCE, MIN_NEGATIVE_CODE_DISTANCE = 2, 0.1
MAX_NEGATIVE_CODE = -9  # -1 and -2 occur as real values in columns that are almost always non-negative


def diagnose_dataset(dataset: Dataset) -> list[str]:
    """Return notes on the duplicate rows, constant features and target leakage in the dense `dataset`."""
    notes = []
    if dataset.duplicate_ids is not None:
        duplicate_count = len(dataset) - int(dataset.duplicate_ids.max()) - 1
        notes.append(
            f"Found {format_count(duplicate_count, 'duplicate row')}; identical rows are assigned to the same fold."
        )
    if constant_names := _find_constant_features(dataset):
        notes.append(
            "Constant features, which have no effect on the model: "
            f"{escape_control_characters(format_list(constant_names))}."
        )
    with np.errstate(all="ignore"):
        leaking_names = _detect_target_leakage(dataset)
    if leaking_names:
        notes.append(
            f"Possible target leakage: {escape_control_characters(dataset.schema.target_name)} is an exact linear "
            f"function of {escape_control_characters(format_list(leaking_names))}. Use --drop for features that are "
            "unavailable at prediction time."
        )
    return notes


def _find_constant_features(dataset: Dataset) -> list[str]:
    sample, features = dataset.features[:: len(dataset) // 64 + 1], dataset.features
    candidate_indices = np.flatnonzero((sample == sample[0]).all(axis=0))
    return [
        dataset.schema.columns[index].name
        for index in candidate_indices
        if (features[:, index] == features[0, index]).all()
    ]


def _detect_target_leakage(dataset: Dataset) -> list[str]:
    """Return the names of the features of which the target is an exact linear function in a sample of `dataset`.

    The most correlated feature is tried first, and then all complete numeric features together.
    """
    stride = len(dataset) // MAX_SAMPLE_ROW_COUNT + 1
    columns = dataset.schema.columns
    features, target = _standardize_columns(dataset.features[::stride]), _standardize_columns(dataset.target[::stride])
    is_numeric = np.array([column.kind != "category" for column in columns], bool)
    candidate_indices = np.flatnonzero(np.isfinite(features).all(axis=0) & is_numeric)
    if len(target) < MIN_DEGREES_OF_FREEDOM or not len(candidate_indices) or not np.isfinite(target).all():
        return []
    best_index = candidate_indices[np.abs(target @ features)[candidate_indices].argmax()]
    for regressor_indices in (
        [np.array([best_index]), candidate_indices]
        if len(candidate_indices) <= MAX_REGRESSOR_COUNT
        else [np.array([best_index])]
    ):
        coefficients, _, rank, _ = np.linalg.lstsq(features[:, regressor_indices], target)
        is_exact = np.abs(features[:, regressor_indices] @ coefficients - target).max() < EXACT_FIT_TOLERANCE
        if (
            is_exact
            and len(np.unique(features[:, candidate_indices[:MAX_REGRESSOR_COUNT]], axis=0))
            >= rank + MIN_DEGREES_OF_FREEDOM
        ):
            return [
                columns[index].name for index in regressor_indices[np.abs(coefficients) > 1e3 * EXACT_FIT_TOLERANCE]
            ]
    return []


def _standardize_columns(values: Array) -> Array:
    standardized = values - values.mean(axis=0)
    standardized /= np.sqrt(np.einsum("i...,i...->...", standardized, standardized) / len(values))
    return standardized


def check_missing_value_codes(dataset: Dataset) -> None:
    """Raise TsvrError if the minimum or maximum of a column of `dataset` is a common missing-value code.

    A code is reported only if it is far from the column's other values.
    """
    column_indices, features = extract_dense_columns(dataset.features)
    columns = [dataset.schema.target_column, *(dataset.schema.columns[index] for index in column_indices)]
    blocks = dataset.target[:, None], features
    minima, maxima = (np.concatenate([ufunc.reduce(block, axis=0) for block in blocks]) for ufunc in (np.fmin, np.fmax))
    for extrema in (minima, maxima):
        for index in np.flatnonzero((extrema <= -1) | (extrema >= 97)).tolist():
            token, values = f"{extrema[index]:.12g}", features[:, index - 1] if index else dataset.target
            if (
                columns[index].kind == "number"
                and MISSING_CODE_PATTERN.fullmatch(token)
                and _is_isolated_code(values, float(extrema[index]))
            ):
                other_values = values[values != extrema[index]]
                raise TsvrError(
                    f"column {columns[index].name!r} of {dataset.name} is {token} in "
                    f"{format_count(len(values) - len(other_values), 'row')}, but its other values range from "
                    f"{np.nanmin(other_values):g} to {np.nanmax(other_values):g}. If {token} is a code for a missing "
                    f"value, pass --na {token}; if it is a valid value, pass --keep-extremes"
                )


def _is_isolated_code(values: Array, code: float) -> bool:
    """Return whether `code` is far from the other `values`, and is not already removed as an outlier in training."""
    other_values = values[(values != code) & ~np.isnan(values)]
    if len(other_values) < MIN_ROWS_PER_OUTLIER or not (value_range := np.ptp(other_values)):
        return False
    is_repeated = np.count_nonzero(values == code) > 1
    is_only_negative_value = is_repeated and code <= MAX_NEGATIVE_CODE and other_values.min() >= 0
    if np.abs(other_values - code).min() <= value_range * (
        MIN_NEGATIVE_CODE_DISTANCE if is_only_negative_value else MIN_CODE_DISTANCE
    ):
        return False
    return not any(code in values[row_indices] for _, row_indices in find_extreme_values(values[:, None]))
