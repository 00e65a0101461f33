"""Input warping and the additive basis functions of the learned kernel.

The warp is a monotone transformation that makes heavy-tailed and clustered features more uniform. The additive
component is a linear kernel on explicit basis functions: a linear term and a spline for each numeric feature, and an
indicator for each category. The basis functions of one kind and one feature group form a block.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from tsvr_cli.arrays import Array, IndexArray
from tsvr_cli.preprocessing.encoder import FeatureGroup

WARP_QUANTILES = np.linspace(0, 1, 33)
# Estimating the block variances is cubic in the basis size, and more knots did not decrease the error.
MAX_TOTAL_KNOTS = 450
MAX_SPLINE_ELEMENTS = 4e7  # the row count times the knot count; the matrix is stored in full
MIN_SPLINE_KNOTS, MAX_QUANTILE_KNOTS = 6, 48
MAX_SPLINE_KNOTS = 366  # a feature with few distinct values has a knot at each, up to one for each day of the year
MAX_SPLINE_COUNT = 120  # data with more numeric features is usually spectra or fingerprints, which are nearly linear
MAX_LOW_FREQUENCY_ORDER, MAX_MID_FREQUENCY_ORDER = 4, 16
EXTRAPOLATION_MARGIN = 2  # how far a linear term extends beyond the training range, in multiples of that range
BASIS_KINDS = LINEAR_KIND, LOW_FREQUENCY_KIND, MID_FREQUENCY_KIND, HIGH_FREQUENCY_KIND, INDICATOR_KIND = range(5)


@dataclass(frozen=True)
class RankWarp:
    """The transformation x + blend * (rank(x) - x) of each feature.

    For feature j, rank is the piecewise-linear function that maps the quantiles `knots[j]` to `ranks[j]`.
    """

    knots: Array
    ranks: Array
    blend: Array

    def compute_rank_offsets(self, features: Array) -> Array:
        """Return rank(x) - x for each element x of `features`, or 0 in the columns where `blend` is 0."""
        offsets = np.zeros(features.shape)
        for j in np.flatnonzero(self.blend):
            offsets[:, j] = np.interp(features[:, j], self.knots[j], self.ranks[j]) - features[:, j]
        return offsets

    def transform(self, features: Array) -> Array:
        return features + self.blend * self.compute_rank_offsets(features)


def fit_rank_warp(features: Array) -> RankWarp:
    """Fit a warp whose ranks have the mean and standard deviation of each column of `features`.

    Binary features are not warped.
    """
    knots = np.quantile(features, WARP_QUANTILES, axis=0).T
    ranks, blend = knots.copy(), np.zeros(len(knots))
    for j, column in enumerate(features.T):
        unique_knots, inverse_indices = np.unique(knots[j], return_inverse=True)
        if len(unique_knots) > 2:
            midranks = (np.bincount(inverse_indices, WARP_QUANTILES) / np.bincount(inverse_indices))[inverse_indices]
            row_ranks = np.interp(column, knots[j], midranks)
            ranks[j], blend[j] = column.mean() + (midranks - row_ranks.mean()) * column.std() / row_ranks.std(), 1
    return RankWarp(knots, ranks, blend)


@dataclass(frozen=True)
class LinearSpline:
    """Piecewise-linear functions of one feature, which are constant outside the range of `knots`."""

    feature_index: int
    knots: Array
    values: Array  # shape (len(knots), function_count)

    def __call__(self, features: Array) -> Array:
        positions = np.interp(features[:, self.feature_index], self.knots, np.arange(len(self.knots)))
        segment_indices = np.minimum(positions.astype(np.intp), len(self.knots) - 2)
        increments = (positions - segment_indices)[:, None] * np.diff(self.values, axis=0)[segment_indices]
        return self.values[segment_indices] + increments


@dataclass(frozen=True)
class AdditiveFeatureMap:
    """The feature map of the additive component: each feature, clipped, centered and scaled, followed by `splines`."""

    limits: Array  # the lower and the upper clipping limit, with shape (2, feature_count)
    center: Array
    scales: Array
    splines: tuple[LinearSpline, ...]

    def __call__(self, features: Array) -> Array:
        linear_terms = (np.clip(features, *self.limits) - self.center) * self.scales
        return np.hstack([linear_terms, *(spline(features) for spline in self.splines)])

    def combine_basis(self, coefficients: Array) -> tuple[Array, list[LinearSpline]]:
        """Combine the basis functions with `coefficients`, which has shape (basis_size, output_count).

        Return the coefficients of the clipped and centered features, and one combined spline for each of `splines`.
        """
        linear_coefficients, *spline_coefficients = np.split(coefficients, self._end_indices[:-1])
        splines = [
            replace(spline, values=spline.values @ weights)
            for spline, weights in zip(self.splines, spline_coefficients, strict=True)
        ]
        return self.scales[:, None] * linear_coefficients, splines

    @property
    def _end_indices(self) -> IndexArray:
        """The exclusive end index, in the output, of the linear terms and of each spline."""
        return np.cumsum([len(self.scales), *(spline.values.shape[1] for spline in self.splines)])

    def extend_limits(self, factor: float) -> AdditiveFeatureMap:
        """Return a copy in which the distance between the limits of each feature is multiplied by `factor`."""
        midpoints = self.limits.mean(axis=0)
        return replace(self, limits=midpoints + factor * (self.limits - midpoints))

    def rescale_basis(self, scales: Array) -> AdditiveFeatureMap:
        """Return a copy with basis function i multiplied by `scales[i]`. Spline functions with scale 0 are dropped."""
        linear_scales, *spline_scales = np.split(scales, self._end_indices[:-1])
        splines = tuple(
            replace(spline, values=(spline.values * factors)[:, factors > 0])
            for spline, factors in zip(self.splines, spline_scales, strict=True)
            if factors.any()
        )
        return replace(self, scales=self.scales * linear_scales, splines=splines)


@dataclass(frozen=True)
class AdditiveBasis:
    """The unweighted additive feature map, with the feature group, kind and block of each basis function."""

    additive_map: AdditiveFeatureMap
    group_indices: IndexArray
    kinds: IndexArray  # elements of `BASIS_KINDS`
    block_indices: IndexArray


def choose_knot_budget(row_count: int) -> int:
    """Return the total number of spline knots for `row_count` training rows."""
    return int(min(MAX_TOTAL_KNOTS, max(row_count, 100), MAX_SPLINE_ELEMENTS / row_count))


def make_basis(features: Array, groups: Sequence[FeatureGroup], knot_budget: int) -> AdditiveBasis:
    """Return the additive basis of the encoded `features`, in which each of `groups` represents one variable.

    `knot_budget` is allocated in increasing order of the number of distinct values, so the knots that a discrete
    feature does not use are divided among the remaining features.
    """
    group_indices = np.repeat(np.arange(len(groups)), [group.feature_count for group in groups])
    is_numeric = np.array([not group.is_indicator for group in groups])[group_indices]
    minimum, maximum, std = features.min(axis=0), features.max(axis=0), features.std(axis=0)
    limits = np.array([minimum, maximum]) + EXTRAPOLATION_MARGIN * (maximum - minimum) * np.array([[-1], [1]])
    scales = (maximum > minimum) / np.where(is_numeric & (std > 0), std, 1)
    scalar_group_indices = [i for i, group in enumerate(groups) if not group.is_indicator and group.feature_count == 1]
    unique_values = {
        i: np.unique(features[:, groups[i].feature_slice.start])
        for i in scalar_group_indices
        if len(scalar_group_indices) <= MAX_SPLINE_COUNT
    }
    spline_group_indices = sorted(
        (i for i, values in unique_values.items() if len(values) > 2), key=lambda i: len(unique_values[i])
    )
    splines, group_index_arrays, kind_arrays = [], [group_indices], [np.where(is_numeric, LINEAR_KIND, INDICATOR_KIND)]
    for spline_index, group_index in enumerate(spline_group_indices):
        group, remaining_count = groups[group_index], len(spline_group_indices) - spline_index
        max_knots = int(np.clip(knot_budget // remaining_count, MIN_SPLINE_KNOTS, MAX_SPLINE_KNOTS))
        if group.has_per_value_effects and len(features) * MAX_SPLINE_KNOTS < MAX_SPLINE_ELEMENTS:
            max_knots = MAX_SPLINE_KNOTS
        spline, spline_kinds = _make_cosine_spline(
            features, group.feature_slice.start, unique_values[group_index], max_knots
        )
        splines.append(spline)
        group_index_arrays.append(np.full(len(spline_kinds), group_index))
        kind_arrays.append(spline_kinds)
        knot_budget -= len(spline_kinds)
    basis_group_indices, kinds = np.concatenate(group_index_arrays), np.concatenate(kind_arrays)
    block_indices = np.unique(basis_group_indices * len(BASIS_KINDS) + kinds, return_inverse=True)[1]
    additive_map = AdditiveFeatureMap(limits, features.mean(axis=0), scales, tuple(splines))
    return AdditiveBasis(additive_map, basis_group_indices, kinds, block_indices)


def _make_cosine_spline(
    features: Array, feature_index: int, unique_values: Array, max_knots: int
) -> tuple[LinearSpline, IndexArray]:
    """Return a centered discrete cosine basis for column `feature_index` of `features`, and each function's kind.

    The knots are the column's `unique_values`, or its quantiles if there are more than `max_knots` values. The
    amplitude at order k is proportional to k^-1.5 at low frequencies and 1/k at mid frequencies, and is constant at
    high frequencies.
    """
    knots = unique_values
    if len(unique_values) > max_knots:
        quantiles = np.linspace(0, 1, min(max_knots, MAX_QUANTILE_KNOTS))
        knots = np.unique(np.quantile(features[:, feature_index], quantiles, method="nearest"))
        knots = knots if len(knots) > 2 else unique_values[[0, len(unique_values) // 2, -1]]
    orders = np.arange(1.0, len(knots))
    cosines = np.cos(np.pi * orders * (np.arange(len(knots))[:, None] + 0.5) / len(knots))
    kinds = np.select(
        [orders <= MAX_LOW_FREQUENCY_ORDER, orders <= MAX_MID_FREQUENCY_ORDER],
        [LOW_FREQUENCY_KIND, MID_FREQUENCY_KIND],
        HIGH_FREQUENCY_KIND,
    )
    cosines *= np.select(
        [kinds == LOW_FREQUENCY_KIND, kinds == MID_FREQUENCY_KIND], [orders**-1.5, 3 / orders], len(knots) ** -0.5
    )
    means = LinearSpline(feature_index, knots, cosines)(features[:: 1 + len(features) // 2000]).mean(axis=0)
    return LinearSpline(feature_index, knots, cosines - means), kinds
