"""One-hot encoding and target encoding of categorical columns. Both treat a missing value as one more category."""

from dataclasses import dataclass

import numpy as np

from tsvr_cli.arrays import Array, IndexArray

# The cost of a fit is quadratic in the number of indicators, so a column with more categories is target-encoded.
MAX_ONE_HOT_CATEGORIES = 256
MAX_RARE_CATEGORY_ROWS = 3


def to_category_indices(codes: Array, category_count: int) -> IndexArray:
    """Convert `codes` to indices: NaN (missing) to `category_count`, and negative (unseen) to `category_count + 1`."""
    return np.where(codes < 0, category_count + 1, np.nan_to_num(codes, nan=category_count)).astype(np.intp)


@dataclass(frozen=True)
class OneHotEncoder:
    """Encoder of one categorical column as one indicator feature for each category in the training rows."""

    column_index: int
    output_indices: (
        IndexArray  # the indicator of each category, then of missing values; -1 if absent from the training rows
    )
    fractions: Array  # the fraction of the training weight on each indicator
    unseen_encoding: Array  # the output for a category that is absent from the training rows

    @property
    def feature_count(self) -> int:
        return len(self.fractions)

    @property
    def seen_mask(self) -> np.ndarray:
        """Whether the training rows contain each category and, in the last element, missing values."""
        return self.output_indices >= 0

    @property
    def means(self) -> Array:
        return self.fractions

    @property
    def category_fractions(self) -> Array:
        """The fraction of the training weight on each category and, in the last element, on missing values."""
        return np.append(self.fractions, 0)[self.output_indices]

    def write_features(self, codes: Array, out: Array) -> None:
        """Write the indicators of `codes` to `out`, which has shape (len(codes), feature_count)."""
        output_indices = np.append(self.output_indices, -1)[to_category_indices(codes, len(self.output_indices) - 1)]
        out[:] = output_indices[:, None] == np.arange(self.feature_count)
        out[output_indices < 0] = self.unseen_encoding
        # A missing value without an indicator is imputed with the distribution of the training categories.
        out[(output_indices < 0) & np.isnan(codes)] = self.fractions

    def compute_terms(self, coefficients: Array) -> Array:
        """Return a linear model's term for each category, then for missing values, then for unseen categories.

        `coefficients` contains the model's coefficient of each indicator.
        """
        terms = np.append(coefficients, self.unseen_encoding @ coefficients)[np.append(self.output_indices, -1)]
        if self.output_indices[-1] < 0:
            terms[-2] = self.fractions @ coefficients
        return terms

    def compute_term_std(self, coefficients: Array) -> float:
        """Return the standard deviation over the training rows of this column's linear term with `coefficients`."""
        return float(np.sqrt(self.fractions @ (coefficients - self.fractions @ coefficients) ** 2))


@dataclass(frozen=True)
class TargetEncoder:
    """Encoder of one categorical column as a single feature: the shrunken effect of the category on the target."""

    column_index: int
    effects: Array  # one for each category, then one for missing values
    fractions: Array  # the fraction of the training weight on each element of `effects`
    feature_count = 1

    @property
    def seen_mask(self) -> np.ndarray:
        """Whether the training rows contain each category and, in the last element, missing values."""
        return self.fractions > 0

    @property
    def means(self) -> Array:
        return np.array([self.fractions @ self.effects])

    @property
    def category_fractions(self) -> Array:
        return self.fractions

    def write_features(self, codes: Array, out: Array) -> None:
        """Write the effects of `codes` to `out`, which has shape (len(codes), 1). An unseen category has effect 0."""
        out[:, 0] = self.compute_terms(np.ones(1))[to_category_indices(codes, len(self.effects) - 1)]

    def compute_terms(self, coefficients: Array) -> Array:
        """Return a linear model's term for each category, then for missing values, then for unseen categories.

        `coefficients` contains the model's single coefficient for this column.
        """
        return np.append(self.effects, 0) * coefficients

    def compute_term_std(self, coefficients: Array) -> float:
        """Return the standard deviation over the training rows of this column's linear term with `coefficients`."""
        return float(
            np.sqrt(self.fractions @ (self.effects - self.fractions @ self.effects) ** 2) * abs(coefficients[0])
        )


def fit_category_encoder(
    column_index: int, codes: Array, weights: Array, category_count: int
) -> OneHotEncoder | TargetEncoder:
    """Return an encoder for the column at `column_index`, fitted to its category `codes` and the row `weights`.

    The result is a `OneHotEncoder`, or a `TargetEncoder` with zero effects if `category_count` is too large for one-hot
    encoding.
    """
    category_weights = np.bincount(to_category_indices(codes, category_count), weights, category_count + 2)[:-1]
    is_seen, fractions = category_weights > 0, category_weights / category_weights.sum()
    # `category_count` refers to the file, not to the fold, so every fold and the saved model use the same encoding.
    if category_count > MAX_ONE_HOT_CATEGORIES:
        return TargetEncoder(column_index, np.zeros(category_count + 1), fractions)
    # If some categories are rare, unseen categories are likely and resemble them: they get the prior mean effect, 0.
    # A weight of 2 counts as two rows, but small weights do not make a category rare.
    effective_counts = np.maximum(
        category_weights, np.bincount(to_category_indices(codes, category_count), minlength=category_count + 2)[:-1]
    )
    unseen_encoding = (
        np.zeros(is_seen.sum()) if (effective_counts[is_seen] <= MAX_RARE_CATEGORY_ROWS).any() else fractions[is_seen]
    )
    return OneHotEncoder(
        column_index, np.where(is_seen, np.cumsum(is_seen) - 1, -1), fractions[is_seen], unseen_encoding
    )
