"""Extract the categories of a text column, encode tokens as category indices, and merge case variants."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import cache

import numpy as np

from tsvr_cli.arrays import Array, IndexArray
from tsvr_cli.data.dataset import Column
from tsvr_cli.io.parsing.raw_column import TokenColumn
from tsvr_cli.io.parsing.tokens import (
    NUMERIC_KEY_PATTERN,
    is_code_list,
    make_case_sensitive_key,
    make_lookup_key,
    normalize_text,
)

UPPERCASE_CODE_PATTERN = re.compile(r"[A-Z]{2,6}")
MIN_VARIANT_ROW_COUNT = 3  # a case variant with fewer rows is excluded from the F-test
SIGNIFICANCE_LEVEL = 1e-3  # family-wise error rate of all F-tests of one column
MAX_COVARIATE_COUNT = 200  # with more numeric columns, the target is not adjusted for them


class CategoryEncoder:
    """Maps tokens to category indices.

    A token is matched verbatim, then after normalizing spacing and number format, and finally case-insensitively if
    exactly one category matches that way.
    """

    def __init__(self, categories: Sequence[str], missing_tokens: Collection[str]) -> None:
        self.missing_tokens = missing_tokens
        self.codes_by_normalized_token = {
            make_case_sensitive_key(category): code for code, category in enumerate(categories)
        }
        keys = [make_lookup_key(category) for category in categories]
        key_counts = Counter(keys)
        self.codes_by_casefolded_token = {
            token: code for code, token in enumerate(keys) if key_counts[token] == 1 and token not in missing_tokens
        }
        self.codes_by_token = {category: code for code, category in enumerate(categories)}

    def encode_text(self, text: TokenColumn) -> Array:
        """Return the category index of each row of `text`: NaN for a missing value, -1 for an unknown category."""
        return np.array([self._encode_token(token) for token in text.tokens], np.float64)[text.codes]

    def _encode_token(self, token: str) -> float:
        code = self.codes_by_token.get(token, self.codes_by_normalized_token.get(make_case_sensitive_key(token)))
        return (
            code
            if code is not None
            else self.codes_by_casefolded_token.get(
                make_lookup_key(token), np.nan if make_lookup_key(token) in self.missing_tokens else -1
            )
        )


def extract_categories(
    text: TokenColumn, missing_tokens: Collection[str], user_missing_tokens: Collection[str], is_declared: bool
) -> tuple[str, ...]:
    """Return the categories of `text`, excluding `missing_tokens`, sorted to be independent of the row order.

    Tokens that differ only in spacing form one category, named by the most frequent spelling; case variants stay
    distinct. "NA" is a category if all other tokens are uppercase codes. A format that declares its categories
    (`is_declared`) marks missing values itself, so only `user_missing_tokens` then count as missing.
    """
    token_counts = [
        (token, count) for token, count in zip(text.tokens, text.count_occurrences().tolist(), strict=True) if count
    ]
    if is_declared:
        return tuple(
            sorted(
                {token for token, _ in token_counts if token and make_lookup_key(token) not in user_missing_tokens},
                key=_get_sort_key,
            )
        )
    non_missing_tokens = [token.strip() for token, _ in token_counts if make_lookup_key(token) not in missing_tokens]
    is_code_column = (
        len(non_missing_tokens) > 1
        and all(map(UPPERCASE_CODE_PATTERN.fullmatch, non_missing_tokens))
        and "na" not in user_missing_tokens
    )
    spelling_counts: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for token, count in token_counts:
        if make_lookup_key(token) not in missing_tokens or (is_code_column and token.strip() == "NA"):
            category = make_case_sensitive_key(token)
            spelling = (
                category
                if NUMERIC_KEY_PATTERN.fullmatch(category) and not is_code_list(token)
                else normalize_text(token)
            )
            spelling_counts[category][spelling] += count
    return tuple(
        sorted((max(sorted(counts), key=counts.__getitem__) for counts in spelling_counts.values()), key=_get_sort_key)
    )


def _get_sort_key(category: str) -> tuple[str, str]:
    return make_lookup_key(category), category


def has_case_variants(column: Column) -> bool:
    """Return whether any categories of `column` differ only in case."""
    return len(set(map(make_lookup_key, column.categories))) < len(column.categories)


def merge_case_variants(
    column: Column, codes: Array, get_residuals: Callable[[], Array] | None
) -> tuple[Column, list[str]]:
    """Merge categories that differ only in case, unless their mean residuals differ significantly.

    If `get_residuals` is None, all case variants are merged. `codes` is renumbered in place. Return the updated column
    and a description of each merge, such as "Paris = paris".
    """
    codes_by_key: defaultdict[str, list[int]] = defaultdict(list)
    for code, category in enumerate(column.categories):
        codes_by_key[make_lookup_key(category)].append(code)
    variant_groups = [group for group in codes_by_key.values() if len(group) > 1]
    if not variant_groups:
        return column, []
    is_valid = codes >= 0
    valid_codes = codes[is_valid].astype(np.intp)
    row_counts, merged_codes = (
        np.bincount(valid_codes, minlength=len(column.categories)),
        np.arange(len(column.categories)),
    )
    is_significant = (
        _make_f_test(valid_codes, row_counts, get_residuals()[is_valid], len(variant_groups))
        if get_residuals
        else lambda group: False
    )
    merged_groups = [group for group in variant_groups if not is_significant(group)]
    for group in merged_groups:
        merged_codes[group] = group[row_counts[group].argmax()]
    retained_codes, new_codes = np.unique(merged_codes, return_inverse=True)
    codes[is_valid] = new_codes[valid_codes]
    descriptions = [" = ".join(column.categories[code] for code in group) for group in merged_groups]
    categories = tuple(column.categories[code] for code in retained_codes)
    spellings = tuple(sorted({*column.alternative_tokens, *column.categories} - set(categories)))
    return replace(column, categories=categories, alternative_tokens=spellings), descriptions


def _make_f_test(
    codes: IndexArray, row_counts: IndexArray, residuals: Array, test_count: int
) -> Callable[[list[int]], bool]:
    """Return a predicate that tests whether a group of categories has unequal mean `residuals`.

    The test is a one-way ANOVA within the group, with a Bonferroni correction for `test_count` tests. `codes` holds the
    category of each row, and `row_counts` the number of rows in each category.
    """
    from scipy.special import fdtrc

    means = np.bincount(codes, residuals, len(row_counts)) / np.maximum(row_counts, 1)
    sums_of_squares = np.bincount(codes, (residuals - means[codes]) ** 2, len(row_counts))

    def is_significant(group: list[int]) -> bool:
        tested_codes = [code for code in group if row_counts[code] >= MIN_VARIANT_ROW_COUNT]
        if len(tested_codes) < 2:
            return False
        grand_mean = np.average(means[tested_codes], weights=row_counts[tested_codes])
        ss_between = row_counts[tested_codes] @ (means[tested_codes] - grand_mean) ** 2
        df_between, df_within = len(tested_codes) - 1, row_counts[tested_codes].sum() - len(tested_codes)
        ss_within = max(sums_of_squares[tested_codes].sum(), 1e-12 * residuals @ residuals, np.finfo(float).tiny)
        f_statistic = ss_between / df_between / (ss_within / df_within)
        return bool(fdtrc(df_between, df_within, f_statistic) < SIGNIFICANCE_LEVEL / test_count)

    return is_significant


def make_lazy_residuals(columns: Sequence[Column], features: Array, target: Array) -> Callable[[], Array]:
    """Return a cached function that computes the least-squares residuals of `target` on the numeric features.

    Variance that the numeric features explain would otherwise mask a difference between categories. `columns`
    determines which columns of `features` are numeric.
    """

    @cache
    @np.errstate(all="ignore")
    def compute_residuals() -> Array:
        numeric_indices = [index for index, column in enumerate(columns) if column.kind != "category"]
        covariates = features[
            :, numeric_indices if len(numeric_indices) <= min(MAX_COVARIATE_COUNT, len(target) / 4) else []
        ]
        covariates = np.nan_to_num(
            (covariates - np.nanmean(covariates, axis=0)) / np.nanstd(covariates, axis=0), posinf=0, neginf=0
        )
        scaled_target = target / (np.abs(target).max() or 1)
        centered_target = scaled_target - scaled_target.mean()
        return (
            centered_target - covariates @ np.linalg.lstsq(covariates.T @ covariates, centered_target @ covariates)[0]
        )

    return compute_residuals
