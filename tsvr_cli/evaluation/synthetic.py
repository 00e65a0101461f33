"""Synthetic data from the benchmark functions of the regression literature, on their standard domains."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from tsvr_cli.arrays import Array
from tsvr_cli.backend.base import get_backend
from tsvr_cli.evaluation.contamination import Noise

OUTLIER_FRACTION = 0.1  # the probability that a row receives noise of the kind "outliers"
# Friedman, "Multivariate adaptive regression splines", Annals of Statistics 19 (1991).
FRIEDMAN_CIRCUIT_RANGES = ((0, 100), (40 * np.pi, 560 * np.pi), (0, 1), (1, 11))

type NoiseProfile = Literal["even", "rising", "middle"]  # how the noise scale varies with the first feature


@dataclass(frozen=True)
class BenchmarkFunction:
    """A benchmark function and the (minimum, maximum) range of each of its features."""

    feature_ranges: tuple[tuple[float, float], ...]
    compute_target: Callable[[Array], Array]  # maps shape (feature_count, row_count) to shape (row_count,)

    @property
    def feature_names(self) -> list[str]:
        return (
            ["x"] if len(self.feature_ranges) == 1 else [f"x{index + 1}" for index in range(len(self.feature_ranges))]
        )


def _compute_sinc(x: Array) -> Array:
    """Return sin(`x`) / `x`, elementwise."""
    return np.sinc(x / np.pi)


def _compute_reactance(x: Array) -> Array:
    """Return the reactance ωL - 1 / (ωC) of a series circuit, where the rows of `x` are R, ω, L and C."""
    return x[1] * x[2] - 1 / (x[1] * x[3])


BENCHMARK_FUNCTIONS = {
    "sinc": BenchmarkFunction(((-4 * np.pi, 4 * np.pi),), lambda x: _compute_sinc(x[0])),
    "power": BenchmarkFunction(((-2, 2),), lambda x: np.abs(x[0]) ** (2 / 3)),
    "mexicanhat": BenchmarkFunction(((-4 * np.pi, 4 * np.pi),) * 2, lambda x: _compute_sinc(np.hypot(*x))),
    "gabor": BenchmarkFunction(
        ((0, 1),) * 2, lambda x: np.pi / 2 * np.exp(-2 * np.hypot(*x) ** 2) * np.cos(2 * np.pi * x.sum(axis=0))
    ),
    "friedman1": BenchmarkFunction(
        ((0, 1),) * 10, lambda x: 10 * np.sin(np.pi * x[0] * x[1]) + 20 * (x[2] - 0.5) ** 2 + 10 * x[3] + 5 * x[4]
    ),
    "friedman2": BenchmarkFunction(FRIEDMAN_CIRCUIT_RANGES, lambda x: np.hypot(x[0], _compute_reactance(x))),
    "friedman3": BenchmarkFunction(FRIEDMAN_CIRCUIT_RANGES, lambda x: np.arctan2(_compute_reactance(x), x[0])),
}


def generate_blocks(
    function: BenchmarkFunction, row_count: int, noises: Sequence[Noise], noise_profile: NoiseProfile, seed: int
) -> Iterator[list[Array]]:
    """Yield `row_count` random rows in blocks. Each block is a list of the feature columns and then the target.

    For a given `seed`, the features do not depend on `noises`. The target is `function` of the features plus `noises`,
    which `noise_profile` scales along the first feature.
    """
    feature_rng, noise_rng = np.random.default_rng(seed).spawn(2)
    minima, maxima = np.transpose(function.feature_ranges)
    for block in get_backend().split_blocks(row_count, len(minima)):
        unit_samples = feature_rng.random((block_size := block.stop - block.start, len(minima)))
        features, first_coordinate = (minima + unit_samples * (maxima - minima)).T, unit_samples[:, 0]
        noise_scales = {
            "even": np.ones(block_size),
            "rising": first_coordinate,
            "middle": 1 - np.abs(2 * first_coordinate - 1),
        }[noise_profile]
        target = function.compute_target(features)
        for noise in noises:
            noise_mask = noise_rng.random(block_size) < OUTLIER_FRACTION if noise.kind == "outliers" else 1
            target = target + noise_scales * noise_mask * noise.draw_samples(noise_rng, block_size)
        yield [*features, target]
