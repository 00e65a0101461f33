"""Lookup tables for the category, Boolean and missing-value tokens that an exported model recognizes.

Each token maps to the value that tsvr's input parser assigns to it.
"""

import re

import numpy as np

from tsvr_cli.data.dataset import Column, Schema
from tsvr_cli.errors import TsvrError
from tsvr_cli.io.columns.categories import CategoryEncoder
from tsvr_cli.io.options import parse_missing_tokens
from tsvr_cli.io.parsing.raw_column import TokenColumn
from tsvr_cli.io.parsing.tokens import BOOLEAN_TOKENS, MISSING_TOKENS, make_lookup_key, parse_digits
from tsvr_cli.model.model import ModelSet
from tsvr_cli.preprocessing.categories import to_category_indices

SURROGATE_PATTERN = re.compile(r"[\ud800-\udfff]")
COMMON_MISSING_TOKENS = ("", "NA", "N/A", "NaN", "NULL", "?")


def get_custom_missing_tokens(schema: Schema) -> list[str]:
    """Return the tokens in `schema` that --na specified at training time."""
    return [token for option_value in schema.missing_tokens for token in parse_missing_tokens(option_value)]


def get_missing_keys(schema: Schema) -> frozenset[str]:
    """Return the normalized form of each token in `schema` that --na specified at training time."""
    return frozenset(map(make_lookup_key, get_custom_missing_tokens(schema)))


def get_missing_sentinels(schema: Schema) -> list[float]:
    """Return the numeric values in `schema`, such as -999, that --na specified at training time."""
    return [
        number
        for token in get_custom_missing_tokens(schema)
        if (number := parse_digits(make_lookup_key(token), ".")) is not None
    ]


def build_category_lookup(column: Column, schema: Schema) -> dict[str, int]:
    """Map each recognized token of `column` to its category index, or to the category count if it denotes missing.

    A token that is absent from the result is an unseen category. `schema` supplies the custom missing tokens.
    """
    tokens = _expand_variants(
        [
            *column.categories,
            *column.alternative_tokens,
            *COMMON_MISSING_TOKENS,
            *MISSING_TOKENS,
            *get_custom_missing_tokens(schema),
        ]
    )
    codes = CategoryEncoder(column.categories, MISSING_TOKENS | get_missing_keys(schema)).encode_text(
        TokenColumn.from_strings(tokens)
    )
    token_index_pairs = zip(tokens, to_category_indices(codes, len(column.categories)).tolist(), strict=True)
    return {token: index for token, index in token_index_pairs if index <= len(column.categories)}


def check_encodable(models: ModelSet) -> None:
    """Raise TsvrError if a column name, category or --na token of `models` cannot be encoded as UTF-8."""
    for schema in (model.schema for model in models.models):
        texts = (
            text for column in schema.columns for text in (column.name, *column.categories, *column.alternative_tokens)
        )
        for text in (*texts, *schema.missing_tokens, *(models.targets if len(models.models) > 1 else ())):
            if SURROGATE_PATTERN.search(text):
                raise TsvrError(
                    f"cannot export {text!a}: a lone surrogate has no UTF-8 encoding. Correct it in the training data."
                )


def build_boolean_lookup() -> dict[str, float]:
    """Map each recognized Boolean token to 0.0 or 1.0. A token that is absent from the result is a missing value."""
    value_by_token = BOOLEAN_TOKENS | {"1": 1.0, "0": 0.0}
    return {variant: value for token, value in value_by_token.items() for variant in _expand_variants([token])}


def _expand_variants(tokens: list[str]) -> list[str]:
    """Return the sorted unique letter-case variants of `tokens`, plus the form "3.0" of each integer token.

    Integers take that form when a loader converts a column with missing values to floating point.
    """
    case_variants = (
        variant
        for token in tokens
        for variant in (token, token.lower(), token.upper(), token.capitalize(), token.title())
    )
    float_variants = (f"{token}.0" for token in tokens if token.removeprefix("-").isdecimal())
    return np.unique(np.array([*case_variants, *float_variants], object)).tolist()
