"""Formatting of hyperparameters in the syntax of the -p option."""

from collections.abc import Collection, Mapping
from math import log2

from tsvr_cli.algorithms.registry import get_algorithm
from tsvr_cli.names import ALGORITHMS
from tsvr_cli.reports.document import ParameterText


def format_hyperparameters(
    algorithm_name: str, params: Mapping[str, float], significant_digits: int = 6, excluded_names: Collection[str] = ()
) -> ParameterText:
    """Format `params` as NAME=VALUE assignments with `significant_digits` digits, omitting `excluded_names`.

    A pair with equal values for the lower and the upper function, such as c1 and c2, appears once under its shared
    name. If `algorithm_name` is a user-defined algorithm, pairs are identified by the suffixes 1 and 2.
    """
    name_groups: dict[str, tuple[str, ...]] = {
        name[:-1]: (name, name[:-1] + "2") for name in params if name.endswith("1") and name[:-1] + "2" in params
    }
    if algorithm_name in ALGORITHMS and params:
        name_groups = {parameter.name: parameter.bound_names for parameter in get_algorithm(algorithm_name).parameters}
    grouped_params: dict[str, float] = {}
    ungrouped_params = dict(params)
    for shared_name, member_names in name_groups.items():
        member_values = {member: ungrouped_params.pop(member) for member in dict.fromkeys(member_names)}
        grouped_params |= (
            {shared_name: member_values[member_names[0]]} if len(set(member_values.values())) == 1 else member_values
        )
    return ParameterText.from_assignments(
        [
            (name, format_hyperparameter_value(value, significant_digits))
            for name, value in (grouped_params | ungrouped_params).items()
            if name not in excluded_names
        ]
    )


def format_hyperparameter_value(value: float, significant_digits: int) -> str:
    """Format `value` to `significant_digits`, or as "2^n" if it is a power of two outside [0.25, 512]."""
    if value > 0 and log2(value).is_integer() and not 0.25 <= value <= 512:
        return f"2^{log2(value):.0f}"
    return f"{value:.0f}" if 100 <= value < 1e6 and significant_digits <= 3 else f"{value:.{significant_digits}g}"
