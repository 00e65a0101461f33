"""Lookup of algorithms by name. The names are listed in `tsvr_cli.names`, so that --help does not import numpy."""

from importlib import import_module
from pathlib import Path

from tsvr_cli.algorithms.base import Algorithm
from tsvr_cli.names import ALGORITHMS, is_python_file, resolve_choice


def get_algorithm(name: str) -> Algorithm:
    """Return the built-in algorithm called `name`. Raise UsageError if there is none."""
    return import_module(f"tsvr_cli.algorithms.{resolve_choice(name, ALGORITHMS, 'algorithm')}").ALGORITHM


def resolve_algorithm(name_or_path: str) -> Algorithm:
    """Return the algorithm for the --algo value `name_or_path`: a built-in name, or the path of a Python file."""
    if not is_python_file(name_or_path):
        return get_algorithm(name_or_path)
    from tsvr_cli.algorithms.from_file import load_algorithm_file

    return load_algorithm_file(Path(name_or_path.strip()).expanduser())
