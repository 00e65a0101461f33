"""The options that describe a data file and the roles of its columns, with their validation and normalization."""

import re
from dataclasses import dataclass, replace

from tsvr_cli.errors import UsageError
from tsvr_cli.io.parsing.tokens import quote_text

DELIMITER_NAMES = {",": "comma", ";": "semicolon", "\t": "tab", "|": "bar", " ": "space"}
DELIMITER_ALIASES = {name: delimiter for delimiter, name in DELIMITER_NAMES.items()} | {
    "\\t": "\t",
    "pipe": "|",
    "whitespace": " ",
}
DECIMAL_SEPARATOR_ALIASES = {".": ".", "point": ".", "dot": ".", ",": ",", "comma": ","}


@dataclass(frozen=True)
class ReadOptions:
    """The file format options, as the user supplied them. None means that the reader detects the setting.

    Each field has the name of its command-line option.
    """

    delimiter: str | None = None
    decimal: str | None = None
    header: bool | None = None
    header_row: int | None = None
    encoding: str | None = None
    na: tuple[str, ...] = ()  # additional missing-value tokens
    sheet: str | None = None
    date_order: str | None = None
    strays: str = "stop"  # an invalid value raises an error ("stop") or is read as missing ("gap")
    memory: int = 4 * 2**30  # the memory limit in bytes


@dataclass(frozen=True)
class ColumnRoleOptions:
    """The options that assign roles to columns. Each field has the name of its command-line option.

    A column is selected by name or by 1-based index. An element of a tuple can also be a comma-separated list, a
    range or a glob pattern.
    """

    target: tuple[str, ...] = ()
    drop: tuple[str, ...] = ()
    features: tuple[str, ...] = ()
    categorical: tuple[str, ...] = ()
    weights: str | None = None
    group: str | None = None
    order: str | None = None
    gap: int = 0  # with `order`, the number of rows excluded from training before the test rows
    # If any of the next three fields is set, the rows are treated as a time series.
    lags: tuple[int, ...] | None = None  # if empty, the lags are derived from the seasonal period
    horizon: int | None = None
    season: int | None = None


DEFAULT_READ_OPTIONS = ReadOptions()
DEFAULT_ROLE_OPTIONS = ColumnRoleOptions()


def validate_read_options(options: ReadOptions) -> ReadOptions:
    """Return `options` with each alias replaced by its canonical value. Raise UsageError if an option is invalid."""
    if options.header_row and options.header is False:
        raise UsageError("--header-row and --no-header are mutually exclusive; omit one of them.")
    return replace(
        options,
        delimiter=_parse_delimiter(options.delimiter),
        decimal=_parse_choice("--decimal", options.decimal, DECIMAL_SEPARATOR_ALIASES),
        date_order=_parse_choice("--date-order", options.date_order, {"dmy": "dmy", "mdy": "mdy"}),
        encoding=_validate_encoding(options.encoding),
    )


def parse_missing_tokens(option_value: str) -> list[str]:
    """Return the missing-value tokens in one value of --na: `option_value` itself and its comma-separated elements.

    A value such as -200,0 is one number with a decimal comma. Raise UsageError for an ambiguous value such as 1,5.
    """
    if re.fullmatch(r"-?\d+,0+", option_value):
        return [option_value]
    if re.fullmatch(r"-?\d+,\d+", option_value):
        raise UsageError(
            f"--na {option_value} is ambiguous: it can be one number with a decimal comma or a list of two numbers. "
            "Use a decimal point for one number, or repeat --na for two."
        )
    return [option_value, *filter(None, option_value.split(","))]


def _parse_choice(option: str, value: str | None, choices: dict[str, str]) -> str | None:
    """Return the canonical form of the `value` of `option`. `choices` maps each lowercase alias to that form."""
    if value is not None and value.lower() not in choices:
        allowed_values = " or ".join(map(quote_text, dict.fromkeys(choices.values())))
        raise UsageError(f"{option} must be {allowed_values}, not {quote_text(value)}.")
    return value and choices[value.lower()]


def _parse_delimiter(value: str | None) -> str | None:
    """Return the character for the --delimiter `value`, which is a character or a key of DELIMITER_ALIASES."""
    if value is None:
        return None
    delimiter = DELIMITER_ALIASES.get(value.lower(), value)
    if len(delimiter) != 1 or not delimiter.isascii() or delimiter.isalnum() or delimiter in '"\r\n\0':
        raise UsageError(
            f"--delimiter must be 'tab', 'space' or a single ASCII symbol such as ';', not {quote_text(value)}."
        )
    return delimiter


def _validate_encoding(encoding: str | None) -> str | None:
    """Return `encoding` unchanged. Raise UsageError if it is not the name of a text encoding."""
    try:
        "".encode(encoding or "utf-8")
    except LookupError, ValueError:
        raise UsageError(
            f"--encoding {quote_text(encoding or '')} is not a known encoding. Examples: utf-8, utf-16, cp1252."
        ) from None
    return encoding
