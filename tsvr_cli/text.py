"""Format counts, lists and sizes for messages, and escape untrusted text for terminals and spreadsheets."""

from collections.abc import Sequence

FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")


def escape_control_characters(text: str) -> str:
    """Escape the non-printable characters in `text`, to prevent terminal escape sequences and line breaks."""
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)


def escape_formula(text: str) -> str:
    """Prefix `text` with an apostrophe if a spreadsheet would evaluate it as a formula."""
    return "'" + text if text.lstrip(" ").startswith(FORMULA_PREFIXES) else text


def format_count(count: int, noun: str) -> str:
    """Return `count` with thousands separators, followed by `noun` in the singular or plural: "1,200 rows"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_list(names: Sequence[str], max_count: int = 12, separator: str = ", ") -> str:
    """Join the first `max_count` names with `separator`, and append the number of omitted names."""
    joined = separator.join(names[:max_count])
    return joined if len(names) <= max_count else f"{joined} and {len(names) - max_count:,} more"


def format_byte_size(byte_count: float) -> str:
    """Format `byte_count` in MB (2**20 bytes) or GB (2**30 bytes), with one decimal digit."""
    return f"{byte_count / 2**30:,.1f} GB" if byte_count >= 2**30 else f"{byte_count / 2**20:,.1f} MB"
