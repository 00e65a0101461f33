"""Builders of literals and expressions in the SQLite dialect."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

from tsvr_cli.errors import TsvrError

DIGITS = "0123456789"


def quote_identifier(name: str) -> str:
    return _quote_text(name, '"')


def quote_string(text: str) -> str:
    return _quote_text(text, "'")


def _quote_text(text: str, quote_character: str) -> str:
    """Enclose `text` in `quote_character`, escaping by doubling. Raise TsvrError if `text` contains NUL."""
    if "\0" in text:
        raise TsvrError(
            f"{text!r} contains a NUL character, which SQL does not support; export the model to a .onnx file"
        )
    return quote_character + text.replace(quote_character, 2 * quote_character) + quote_character


def format_number(value: float) -> str:
    """Return `value` as a full-precision literal, in parentheses if negative."""
    return repr(float(value)) if value >= 0 else f"({float(value)!r})"


def format_list(strings: Iterable[str]) -> str:
    """Return `strings` as a parenthesized list of literals, for use with IN."""
    return "(" + ", ".join(map(quote_string, strings)) + ")"


def map_strings(expression: str, result_by_key: Mapping[str, str]) -> str:
    """Return WHEN clauses that look up `expression` in `result_by_key`, with one clause for each distinct result."""
    keys_by_result = defaultdict(list)
    for key, result in result_by_key.items():
        keys_by_result[result].append(key)
    return " ".join(
        f"WHEN {expression} IN {format_list(keys)} THEN {result}" for result, keys in keys_by_result.items()
    )


def replace_substrings(expression: str, replacements: Mapping[str, str]) -> str:
    """Return SQL that applies `replacements` to `expression` in order."""
    for substring, replacement in replacements.items():
        expression = f"replace({expression}, {quote_string(substring)}, {quote_string(replacement)})"
    return expression


def is_numeral(expression: str) -> str:
    """Return a SQL condition that is true if the entire text of `expression` is a numeric literal.

    The comparison converts its operand only in that case, whereas CAST converts any numeric prefix, or returns 0.
    """
    return f"CAST({expression} AS REAL) = {expression}"


def is_digits(expression: str, min_length: int, max_length: int) -> str:
    """Return a SQL condition that is true if `expression` consists of `min_length` to `max_length` digits."""
    return f"(length({expression}) BETWEEN {min_length} AND {max_length} AND {expression} NOT GLOB '*[^0-9]*')"


def extract_prefix(expression: str, separator: str) -> str:
    """Return SQL for the text before the first `separator` character in `expression`, or all of it if there is none."""
    return f"substr({expression}, 1, instr({expression} || '{separator}', '{separator}') - 1)"


def extract_suffix(expression: str, separator: str) -> str:
    """Return SQL for the text after the first `separator` character in `expression`, or '' if there is none."""
    return f"substr({expression}, instr({expression} || '{separator}', '{separator}') + 1)"


def bind_variables(result: str, *stages: Mapping[str, str]) -> str:
    """Return a scalar subquery for `result`. Each of `stages` names expressions that later stages may use.

    OFFSET prevents SQLite from flattening a stage, which would evaluate each expression once for every use.
    """
    source = ""
    for stage in stages:
        columns = ", ".join(f"{expression} AS {name}" for name, expression in stage.items())
        source = f"(SELECT *, {columns}\n      FROM {source} LIMIT 1 OFFSET 0)" if source else f"(SELECT {columns})"
    return f"(SELECT {result}\n      FROM {source})"
