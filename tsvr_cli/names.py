"""The names and limits that options accept.

This module must not import numpy, so that `--help` and shell completion start quickly.
"""

from tsvr_cli.errors import UsageError

# The algorithm registry: each name is a module of tsvr_cli.algorithms that defines ALGORITHM.
ALGORITHMS = (
    "tsvr",
    "lstsvr",
    "tbsvr",
    "tpisvr",
    "svr",
    "ltsvr",
    "hubertsvr",
    "nutsvr",
    "tsvqr",
    "nusvr",
)
DEFAULT_COMPARE_ALGORITHMS = ALGORITHMS[:5]
DEVICES = ("cpu", "cuda")
KERNELS = ("linear", "rbf", "laplace", "poly", "learned")
DEFAULT_ALGORITHM, DEFAULT_KERNEL = "lstsvr", "linear"
MEAN_BASELINE = "mean"
NAIVE_BASELINE, SEASONAL_NAIVE_BASELINE = "last_value", "last_season"
# Baselines are reported with the models, but are excluded from rankings and statistical tests.
BASELINES = (MEAN_BASELINE, NAIVE_BASELINE, SEASONAL_NAIVE_BASELINE)
MAX_TIME_STEPS = 100_000  # upper limit of --horizon, --season and --gap
MAX_LAG_COUNT = 2000
PARAMETER_SYMBOLS = {"eps": "ε"}
SYNTHETIC_FUNCTION_NAMES = ("sinc", "power", "mexicanhat", "gabor", "friedman1", "friedman2", "friedman3")
NOISE_KINDS = ("gaussian", "uniform", "laplace", "t", "outliers")


def normalize_name(name: str) -> str:
    """Return `name` in lowercase, without surrounding whitespace, hyphens or underscores."""
    return name.strip().lower().replace("-", "").replace("_", "")


def is_python_file(name: str) -> bool:
    """Return whether the --algo value `name` is the path of a Python file."""
    return name.strip().lower().endswith(".py")


def resolve_choice(name: str, choices: tuple[str, ...], noun: str) -> str:
    """Return the normalized `name`, or raise UsageError if it is not in `choices`.

    `noun` describes the value in the error message, such as "kernel".
    """
    normalized_name = normalize_name(name)
    if normalized_name not in choices:
        raise UsageError(f"unknown {noun} {name!r}; choose from {', '.join(choices)}")
    return normalized_name
