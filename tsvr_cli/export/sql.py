"""Conversion of a linear model to one SELECT statement. An unparsable value makes the row's prediction NULL."""

from collections import defaultdict
from collections.abc import Sequence
from math import isfinite

import numpy as np

from tsvr_cli.arrays import Array
from tsvr_cli.data.calendar import HARMONIC_COUNT, MONTH_START_DAYS, TIME_EPSILON_DAYS, CalendarEncoder
from tsvr_cli.data.dataset import Column, Schema
from tsvr_cli.errors import TsvrError
from tsvr_cli.export.sql_parsing import (
    UNIX_EPOCH_JULIAN_DAY,
    map_category,
    parse_boolean,
    parse_date,
    parse_duration,
    parse_number,
)
from tsvr_cli.export.sql_syntax import bind_variables, format_list, format_number, is_numeral, quote_identifier
from tsvr_cli.export.token_lookups import get_missing_keys, get_missing_sentinels
from tsvr_cli.inspection.coefficients import compute_numeric_coefficients
from tsvr_cli.io.parsing.tokens import NUMERIC_MISSING_TOKENS
from tsvr_cli.model.model import Model, ModelSet
from tsvr_cli.preprocessing.target import MAX_LOG_VALUE

MAX_TERMS_PER_GROUP = 50  # terms in one pair of parentheses; SQLite limits the expression depth to 1,000


def export_sql(models: ModelSet) -> str:
    """Return a query that predicts each target of `models` from the table `data`.

    Raise TsvrError if a model has a kernel.
    """
    if any(model.twin_functions.kernel is not None for model in models.models):
        raise TsvrError("SQL export requires a linear model, but this model has a kernel; export it to a .onnx file")
    output_names = [quote_identifier(models.format_output_name("prediction", model)) for model in models.models]
    inner_select_list = ",\n".join(
        f"{_format_sum(_build_terms(model))} AS {name}" for model, name in zip(models.models, output_names, strict=True)
    )
    predictions = [
        _postprocess_prediction(model, name) for model, name in zip(models.models, output_names, strict=True)
    ]
    if predictions == output_names:
        return f"SELECT\n{inner_select_list}\nFROM data;\n"
    outer_select_list = ",\n".join(
        f"  {prediction} AS {name}" for prediction, name in zip(predictions, output_names, strict=True)
    )
    return f"SELECT\n{outer_select_list}\nFROM (SELECT\n{inner_select_list}\nFROM data) AS linear_predictors;\n"


def _format_sum(terms: Sequence[str]) -> str:
    """Return the sum of `terms`, nested in groups of at most `MAX_TERMS_PER_GROUP`."""
    while len(terms) > MAX_TERMS_PER_GROUP:
        terms = [
            "(" + "\n  + ".join(terms[start : start + MAX_TERMS_PER_GROUP]) + ")"
            for start in range(0, len(terms), MAX_TERMS_PER_GROUP)
        ]
    return "  " + "\n  + ".join(terms)


def _postprocess_prediction(model: Model, linear_predictor: str) -> str:
    """Return SQL that applies the inverse target transform of `model` to `linear_predictor` and clips the result."""
    prediction = (
        f"exp(CASE WHEN {linear_predictor} > {MAX_LOG_VALUE} THEN {MAX_LOG_VALUE} ELSE {linear_predictor} END)"
        if model.is_logarithmic
        else linear_predictor
    )
    bounds = [
        (comparison, format_number(bound))
        for comparison, bound in zip("<>", model.prediction_bounds, strict=True)
        if isfinite(bound)
    ]
    bounds = bounds[1:] if model.is_logarithmic and model.prediction_bounds[0] == 0 else bounds
    clip_clauses = " ".join(f"WHEN {prediction} {comparison} {bound} THEN {bound}" for comparison, bound in bounds)
    return f"CASE {clip_clauses} ELSE {prediction} END" if clip_clauses else prediction


def _build_terms(model: Model) -> list[str]:
    """Return the intercept of `model`, followed by one SQL expression for each column that affects the prediction.

    Numeric values are centered on their training mean, which avoids cancellation error in columns far from zero.
    """
    encoder, columns, coefficients = model.encoder, model.schema.columns, model.twin_functions.coefficients.mean(axis=1)
    numeric_coefficients, indicator_coefficients = (
        compute_numeric_coefficients(model)[0],
        np.zeros(len(encoder.numeric_indices)),
    )
    indicator_coefficients[encoder.missing_indicator_indices] = coefficients[encoder.missing_indicator_slice]
    # Both are keyed by column index: the terms as expressions of `value`, and their sum for a missing value.
    value_terms: defaultdict[int, list[str]] = defaultdict(list)
    missing_terms: defaultdict[int, float] = defaultdict(float)
    for j, coefficient, mean, indicator_coefficient in zip(
        encoder.numeric_indices.tolist(), numeric_coefficients, encoder.mean, indicator_coefficients, strict=True
    ):
        if coefficient or indicator_coefficient:
            value_terms[j].append(f"{format_number(coefficient)} * (value - {format_number(mean)})")
            missing_terms[j] += indicator_coefficient
    terms = {}
    for column_encoder, output_slice in zip(encoder.column_encoders, encoder.encoder_slices, strict=True):
        j, column_coefficients = column_encoder.column_index, coefficients[output_slice]
        if isinstance(column_encoder, CalendarEncoder):
            value_terms[j].append(_build_calendar_term(column_encoder, "value", column_coefficients))
            missing_terms[j] += column_coefficients @ column_encoder.means
        else:
            terms[j] = map_category(
                _qualify_column(columns[j].name),
                columns[j],
                model.schema,
                column_encoder.compute_terms(column_coefficients),
            )
    for j, expressions in value_terms.items():
        terms[j] = _map_value(columns[j], model.schema, " + ".join(expressions), format_number(missing_terms[j]))
    intercept = model.twin_functions.biases.mean() + numeric_coefficients @ (encoder.mean - encoder.center)
    return [format_number(intercept), *(terms[j] for j in sorted(terms))]


def _qualify_column(name: str) -> str:
    """Return the column `name` qualified with its table. SQLite treats an unknown unqualified name as a string."""
    return f"data.{quote_identifier(name)}"


def _map_value(column: Column, schema: Schema, term: str, missing_term: str) -> str:
    """Return SQL for `term`, with the variable `value` bound to the parsed value of `column`.

    The result evaluates to `missing_term` for a missing value, and to NULL for an unparsable or infinite value.
    `schema` supplies the custom missing tokens and sentinels.
    """
    column_reference = _qualify_column(column.name)
    missing_tokens = format_list(sorted(NUMERIC_MISSING_TOKENS | get_missing_keys(schema)))
    conditions = ["content IS NULL", f"lower(replace(content, ' ', '')) IN {missing_tokens}"]
    if sentinels := ", ".join(map(format_number, get_missing_sentinels(schema))):
        conditions.append(f"{is_numeral('content')} AND content + 0 IN ({sentinels})")
        conditions += [f"value IN ({sentinels})"] if column.kind == "number" else []
    # In a column with NULLs, the integer 20240131 may be stored as a real, which SQLite formats as 20240131.0.
    integer = f"CAST({column_reference} AS INTEGER)"
    text = (
        f"CASE WHEN typeof({column_reference}) = 'real' AND {column_reference} = {integer}"
        f" THEN {integer} ELSE {column_reference} END"
    )
    parsed_value = {
        "number": lambda: parse_number("content", column.format),
        "boolean": lambda: parse_boolean("content"),
        "date": lambda: parse_date("content", column.format),
        "time": lambda: parse_duration("content"),
    }[column.kind]()
    if column.kind in ("number", "time"):
        parsed_value = (
            f"CASE WHEN typeof({column_reference}) IN ('integer', 'real')"
            f" THEN {column_reference} ELSE {parsed_value} END"
        )
    return bind_variables(
        f"CASE WHEN {' OR '.join(conditions)} THEN {missing_term}\n      WHEN abs(value * 1.0) < 9e999 THEN {term} END",
        {"content": f"trim({text}, char(9, 10, 13, 32, 160))"},
        {"value": parsed_value},
    )


def _build_calendar_term(calendar: CalendarEncoder, days: str, coefficients: Array) -> str:
    """Return SQL for the dot product of `coefficients` and the features of `calendar` at `days` since 1970."""

    def extract_field(format_code: str) -> str:
        return f"CAST(strftime('%{format_code}', {days} + {UNIX_EPOCH_JULIAN_DAY + TIME_EPSILON_DAYS!r}) AS INTEGER)"

    def build_lookup(expression: str, first_key: int, values: Array) -> str:
        clauses = " ".join(f"WHEN {key} THEN {format_number(value)}" for key, value in enumerate(values, first_key))
        return f"CASE {expression} {clauses} END"

    stop_indices = np.cumsum([len(names) for names in calendar.feature_names_by_cycle.values()])
    coefficients_by_cycle, terms = (
        dict(zip(calendar.feature_names_by_cycle, np.split(coefficients, stop_indices[:-1]), strict=True)),
        [],
    )
    if calendar.has_season:
        year_fraction = (
            f"(({build_lookup(extract_field('m'), 1, MONTH_START_DAYS - 1)} + {extract_field('d')}) / 366.0)"
        )
        harmonics = [
            f"{function_name}({2 * np.pi * k!r} * {year_fraction})"
            for k in range(1, HARMONIC_COUNT + 1)
            for function_name in ("sin", "cos")
        ]
        season_coefficients = [*coefficients_by_cycle["day"], *coefficients_by_cycle["season"]]
        terms += [
            f"{format_number(coefficient)} * {feature}"
            for coefficient, feature in zip(season_coefficients, [year_fraction, *harmonics], strict=True)
        ]
    if calendar.has_weekday:  # strftime numbers the weekdays from Sunday, whereas the coefficients start on Monday
        terms.append(build_lookup(extract_field("w"), 0, np.roll(coefficients_by_cycle["weekday"], 1)))
    if calendar.has_hour:
        terms.append(build_lookup(extract_field("H"), 0, coefficients_by_cycle["hour"]))
    return "\n      + ".join(terms)
