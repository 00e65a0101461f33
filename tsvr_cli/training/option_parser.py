"""Parsers for the values of -p and --clip."""

import re
from collections.abc import Sequence
from dataclasses import replace
from math import inf, isfinite
from typing import NamedTuple

from tsvr_cli.errors import UsageError
from tsvr_cli.names import normalize_name
from tsvr_cli.selection.search_space import UserValues
from tsvr_cli.training.config import UNBOUNDED, Bounds, FitConfig, validate_config

MAX_RANGE_LENGTH = 1000  # values in a range such as 2^-8..2^8


class _ParamOption(NamedTuple):
    """One parsed `-p [ALGORITHM.]NAME=VALUES`."""

    algorithm_name: str | None
    name: str
    values: tuple[float, ...]


def parse_clip(text: str) -> Bounds | None:
    """Parse `text`, the value of --clip: `auto` gives None, and `none` or LOW:HIGH gives bounds."""
    keywords = {"auto": None, "none": UNBOUNDED}
    if (keyword := text.strip().lower()) in keywords:
        return keywords[keyword]
    try:
        low_text, high_text = text.split(":")
        low, high = float(low_text.strip() or -inf), float(high_text.strip() or inf)
    except ValueError:
        raise UsageError(f"--clip takes auto, none or LOW:HIGH, such as 0:100 or 0:, not {text!r}") from None
    if not low < high:
        raise UsageError(f"--clip requires LOW < HIGH, but LOW is {low:g} and HIGH is {high:g}")
    return low, high


def apply_param_options(configs: Sequence[FitConfig], option_texts: Sequence[str]) -> list[FitConfig]:
    """Return validated `configs` with the -p values in `option_texts` that apply to each.

    `tbsvr.c=2` overrides `c=2`.
    """
    options = [_parse_param_option(text) for text in option_texts]
    if len({(option.algorithm_name, option.name) for option in options}) < len(options):
        raise UsageError("-p specifies the same parameter twice; list its values in one option, as in -p c=1,2")
    user_values: list[UserValues] = [{} for _ in configs]
    for algorithm_name, name, values in sorted(options, key=lambda option: option.algorithm_name is not None):
        selected = {
            index: config
            for index, config in enumerate(configs)
            if algorithm_name in (None, normalize_name(config.algorithm.name))
        }
        if not selected:
            raise UsageError(
                f"-p {algorithm_name}.{name} refers to {algorithm_name}, which is not selected; add it to --algo"
            )
        indices = [index for index, config in selected.items() if name in config.parameters_by_name]
        if not indices:
            valid_names = dict.fromkeys(valid for config in selected.values() for valid in config.parameters_by_name)
            models = dict.fromkeys(f"{config.algorithm.name} ({config.kernel.name})" for config in selected.values())
            raise UsageError(
                f"unknown parameter {name!r} for {', '.join(models)}; choose from {', '.join(valid_names)}"
            )
        for index in indices:
            user_values[index][name] = values
    return [
        validate_config(replace(config, user_values=values))
        for config, values in zip(configs, user_values, strict=True)
    ]


def _parse_param_option(text: str) -> _ParamOption:
    qualified_name, _, values_text = text.partition("=")
    algorithm_name, _, name = qualified_name.strip().lower().rpartition(".")
    try:
        values = {value for item in values_text.split(",") for value in _parse_values(item.strip())}
    except ValueError, ArithmeticError:
        values = set()
    if not values or not name or not all(map(isfinite, values)):
        raise UsageError(
            f"cannot parse -p {text!r}; write c=2, c=0.1,1,10 or c=2^-8..2^8, with at most {MAX_RANGE_LENGTH:,} values"
        )
    return _ParamOption(normalize_name(algorithm_name) or None, name, tuple(sorted(values)))


def _parse_values(item: str) -> list[float]:
    """Parse `item` as a number, a power such as 2^-3, or a range of powers such as 2^-8..2^8."""
    if range_match := re.fullmatch(r"([\d.]+)\^([-+]?\d+)\.\.\1\^([-+]?\d+)", item):
        low, high = sorted((int(range_match[2]), int(range_match[3])))
        if high - low >= MAX_RANGE_LENGTH:
            raise ValueError(item)
        return [float(range_match[1]) ** exponent for exponent in range(low, high + 1)]
    if power_match := re.fullmatch(r"([\d.]+)\^(.+)", item):
        return [float(power_match[1]) ** float(power_match[2])]
    return [float(item)]
