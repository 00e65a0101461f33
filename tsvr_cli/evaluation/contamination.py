"""Noise distributions, and the selection and contamination of a fold's training rows. Test rows are never modified."""

from dataclasses import dataclass, replace

import numpy as np

from tsvr_cli.arrays import Array, Matrix
from tsvr_cli.data.dataset import Dataset
from tsvr_cli.errors import UsageError
from tsvr_cli.names import NOISE_KINDS, normalize_name
from tsvr_cli.preprocessing.outliers import Outlier, remove_outliers
from tsvr_cli.selection.splits import Split

STUDENT_T_DEGREES_OF_FREEDOM = 3  # the smallest integer for which the variance is finite
NOISE_ALIASES = {"normal": "gaussian", "student": "t", "studentt": "t", "outlier": "outliers"}


@dataclass(frozen=True)
class Noise:
    """A noise distribution and its scale, written KIND:SIZE on the command line."""

    kind: str
    scale: float

    def __str__(self) -> str:
        return f"{self.kind}:{self.scale:g}"

    def draw_samples(self, rng: np.random.Generator, sample_count: int) -> Array:
        samplers = {
            "gaussian": lambda: rng.standard_normal(sample_count),
            "uniform": lambda: rng.uniform(-1, 1, sample_count),
            "laplace": lambda: rng.laplace(size=sample_count),
            "t": lambda: rng.standard_t(STUDENT_T_DEGREES_OF_FREEDOM, sample_count),
            "outliers": lambda: rng.choice([-1, 1], sample_count) * rng.uniform(1, 2, sample_count),
        }
        return self.scale * samplers[self.kind]()


def parse_noise(text: str, option_name: str, default_scale: float | None = None) -> Noise:
    """Parse `text` as KIND:SIZE, or raise UsageError for `option_name`. SIZE is optional given a `default_scale`."""
    name, _, scale_text = text.partition(":")
    kind = NOISE_ALIASES.get(normalize_name(name), normalize_name(name))
    try:
        noise = Noise(kind, float(scale_text or default_scale or "nan"))
    except ValueError:
        noise = Noise(kind, np.nan)
    if kind not in NOISE_KINDS:
        raise UsageError(
            f"{option_name} requires KIND:SIZE, such as gaussian:0.1, but got {text!r}; "
            f"KIND must be one of {', '.join(NOISE_KINDS)}"
        )
    if not 0 <= noise.scale < 1e100:
        raise UsageError(
            f"{option_name} requires KIND:SIZE, such as gaussian:0.1, but got {text!r}; "
            "SIZE must be a non-negative number below 1e100"
        )
    return noise


@dataclass(frozen=True)
class Contamination:
    """Noise that is added to a random `fraction` of the training targets."""

    fraction: float
    noise: Noise  # its scale is in standard deviations of the uncontaminated training target
    seed: int

    def add_noise(self, training_data: Dataset, split: Split) -> Dataset:
        """Return `training_data` with contaminated targets.

        The contaminated rows depend on `seed` and `split`, not on the model, and a larger `fraction` selects a superset
        of the rows of a smaller one. Duplicate rows receive identical noise.
        """
        rng = np.random.default_rng([self.seed, split.repeat_index, int(split.test_indices[0])])
        unique_indices = (
            np.arange(len(training_data))
            if training_data.duplicate_ids is None
            else np.unique(training_data.duplicate_ids, return_inverse=True)[1]
        )
        unique_count = int(unique_indices.max()) + 1
        is_contaminated = rng.permutation(unique_count) < round(self.fraction * unique_count)
        offsets = (is_contaminated * self.noise.draw_samples(rng, unique_count))[unique_indices]
        return replace(training_data, target=training_data.target + offsets * training_data.target.std())


def select_training_rows(
    data: Dataset,
    split: Split,
    contamination: Contamination | None,
    should_keep_outliers: bool,
    features: Matrix | None = None,
) -> tuple[Dataset, tuple[Outlier, ...]]:
    """Return the training rows of `data` in `split`, and the removed outliers.

    Outliers are removed unless `should_keep_outliers`, and then `contamination`, if given, adds noise. `features` is
    the feature matrix of the training rows, if the caller has already extracted it.
    """
    row_indices = split.compute_train_indices(data)
    training_data = (
        data.take(row_indices)
        if features is None
        else replace(data.take_without_features(row_indices), features=features)
    )
    training_data, outliers = (training_data, ()) if should_keep_outliers else remove_outliers(training_data)
    return contamination.add_noise(training_data, split) if contamination else training_data, outliers
