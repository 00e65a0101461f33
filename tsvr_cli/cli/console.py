"""Write notes, progress and error messages to stderr."""

import sys
from collections.abc import Iterable
from contextlib import suppress

from tsvr_cli.text import escape_control_characters


def print_notes(lines: Iterable[str], is_quiet: bool = False) -> None:
    """Print each of `lines` to stderr with its control characters escaped, unless `is_quiet` is true."""
    for line in () if is_quiet else lines:
        write_stderr(escape_control_characters(line) + "\n")


def write_stderr(text: str) -> None:
    """Write and flush `text`. OSError is ignored, so that a closed stderr does not abort the command."""
    with suppress(OSError):
        print(text, end="", file=sys.stderr, flush=True)
