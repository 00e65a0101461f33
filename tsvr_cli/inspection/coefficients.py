"""The coefficients of a linear model in the original, unscaled units of its features and target."""

from dataclasses import dataclass

from tsvr_cli.arrays import Array
from tsvr_cli.model.model import Model


@dataclass(frozen=True)
class LinearEquation:
    """A linear model in the original units. A prediction is `intercept` plus one term for each column."""

    intercept: float
    coefficients: dict[str, float]  # keyed by name for a numeric column, and by `column=category` for a category
    missing_terms: dict[str, float]  # by column name: the column's entire term for a missing value
    unseen_terms: dict[str, float]  # by column name: the column's term for a category that was absent from training


def compute_numeric_coefficients(model: Model) -> tuple[Array, float]:
    """Return the coefficients of the numeric columns and the intercept of the linear `model`, in the original units."""
    encoder = model.encoder
    coefficients = (
        model.twin_functions.coefficients[: len(encoder.numeric_indices)].mean(axis=1) * encoder.scale_factors
    )
    return coefficients, float(model.twin_functions.biases.mean() - coefficients @ encoder.center)


def extract_linear_equation(model: Model) -> LinearEquation | None:
    """Return the equation of `model` in the original units, or None if `model` has a kernel."""
    if model.twin_functions.kernel is not None:
        return None
    encoder, columns, encoded_coefficients = (
        model.encoder,
        model.schema.columns,
        model.twin_functions.coefficients.mean(axis=1),
    )
    numeric_coefficients, intercept = compute_numeric_coefficients(model)
    imputed_terms = numeric_coefficients * encoder.mean
    imputed_terms[encoder.missing_indicator_indices] += encoded_coefficients[encoder.missing_indicator_slice]
    terms_by_column = {
        int(j): {columns[j].name: float(coefficient)}
        for j, coefficient in zip(encoder.numeric_indices, numeric_coefficients, strict=True)
    }
    missing_terms, unseen_terms = dict(zip(encoder.numeric_indices.tolist(), imputed_terms.tolist(), strict=True)), {}
    calendar_slices = encoder.encoder_slices[len(encoder.category_encoders) :]
    for calendar, output_slice in zip(encoder.calendar_encoders, calendar_slices, strict=True):
        names = [
            f"{columns[calendar.column_index].name}: {name}"
            for names in calendar.feature_names_by_cycle.values()
            for name in names
        ]
        terms_by_column[calendar.column_index] |= dict(
            zip(names, encoded_coefficients[output_slice].tolist(), strict=True)
        )
        missing_terms[calendar.column_index] += float(encoded_coefficients[output_slice] @ calendar.means)
    for category_encoder, output_slice in zip(encoder.category_encoders, encoder.encoder_slices, strict=False):
        column = columns[category_encoder.column_index]
        terms = category_encoder.compute_terms(encoded_coefficients[output_slice]).tolist()
        *category_terms, missing_terms[category_encoder.column_index], unseen_terms[column.name] = terms
        terms_by_column[category_encoder.column_index] = {
            f"{column.name}={category}": term
            for category, term, is_seen in zip(
                column.categories, category_terms, category_encoder.seen_mask, strict=False
            )
            if is_seen
        }
    coefficients = {name: term for j in sorted(terms_by_column) for name, term in terms_by_column[j].items()}
    return LinearEquation(
        intercept, coefficients, {columns[j].name: missing_terms[j] for j in sorted(missing_terms)}, unseen_terms
    )
