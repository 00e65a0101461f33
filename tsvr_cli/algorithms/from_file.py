"""Loading of a user-defined algorithm from a Python file.

The algorithm stores its source code, so worker processes and the cache do not require the file.
"""

import hashlib
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from tsvr_cli.algorithms.base import Algorithm, ExternalEstimator
from tsvr_cli.errors import TsvrError, UsageError
from tsvr_cli.losses import validate_loss
from tsvr_cli.names import ALGORITHMS, BASELINES, normalize_name


@dataclass(frozen=True)
class SourceFile:
    """The file name and the source code of a user-defined algorithm."""

    name: str
    source_code: bytes

    @property
    def sha256(self) -> str:
        return hashlib.sha256(self.source_code).hexdigest()

    @contextmanager
    def add_error_context(self) -> Iterator[None]:
        """Re-raise any exception as a TsvrError with the file name, and the line number if it occurred in this file."""
        try:
            yield
        except Exception as error:
            if isinstance(error, TsvrError) and str(error).startswith(self.name):
                raise
            frames = traceback.extract_tb(error.__traceback__)
            line_numbers = [frame.lineno for frame in frames if frame.filename == self.name]
            line_number = error.lineno if isinstance(error, SyntaxError) else line_numbers[-1] if line_numbers else None
            message = str(error) if isinstance(error, TsvrError) else f"{type(error).__name__}: {error}"
            raise TsvrError(f"{self.name}{f', line {line_number}' if line_number else ''}: {message}") from error

    def load_algorithm(self) -> Algorithm:
        return _execute_source(self)


def load_algorithm_file(path: Path) -> Algorithm:
    """Execute the Python file at `path`, and return the algorithm or the external estimator that it defines."""
    if normalize_name(path.stem) in map(normalize_name, (*ALGORITHMS, *BASELINES)):
        raise UsageError(
            f"the name of {path} conflicts with the built-in model {normalize_name(path.stem)}; rename the file"
        )
    try:
        return SourceFile(path.name, path.read_bytes()).load_algorithm()
    except OSError as error:
        raise TsvrError(f"cannot read the algorithm file {path}: {error.strerror}") from error


@cache
def _execute_source(source: SourceFile) -> Algorithm:
    """Execute `source` as a module, once in each process, and return its algorithm, named after the file's stem."""
    module = ModuleType(f"tsvr_user_{source.sha256[:16]}")
    sys.modules[module.__name__] = module  # @dataclass looks up the defining module in sys.modules
    with source.add_error_context():
        exec(compile(source.source_code, source.name, "exec", dont_inherit=True), vars(module))
        stem = Path(source.name).stem
        return replace(_extract_algorithm(vars(module), stem), name=stem, source=source)


def _extract_algorithm(namespace: dict[str, Any], stem: str) -> Algorithm:
    """Validate and return the ALGORITHM in `namespace`, or wrap its MODEL as an external estimator named `stem`."""
    if "ALGORITHM" in namespace and "MODEL" in namespace:
        raise TsvrError("the file defines both ALGORITHM and MODEL; remove one of them")
    if "ALGORITHM" not in namespace and "MODEL" not in namespace:
        raise TsvrError(
            "the file must define either ALGORITHM (created with tsvr_cli.variant) or MODEL (a scikit-learn regressor)"
        )
    if "MODEL" in namespace:
        model = namespace["MODEL"]
        if isinstance(model, type) or not all(hasattr(model, method) for method in ("fit", "predict", "get_params")):
            raise TsvrError("MODEL must be an instance of a scikit-learn regressor, such as Ridge()")
        return ExternalEstimator(stem, str(namespace.get("TITLE", stem)), model=model)
    algorithm = namespace["ALGORITHM"]
    if not isinstance(algorithm, Algorithm):
        raise TsvrError(
            "ALGORITHM must be created by tsvr_cli.variant.twin or tsvr_cli.variant.single, "
            f"but its type is {type(algorithm).__name__}"
        )
    for magnitude in (1.0, 0.37):  # testing only at 1 would not detect a factor that is missing from `slope`
        for loss in filter(None, (problem.loss for problem in algorithm.make_example_problems(magnitude))):
            validate_loss(loss)
    return algorithm
