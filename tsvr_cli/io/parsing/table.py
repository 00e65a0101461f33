"""The raw table that every file reader returns: named columns, read in blocks of rows.

This module also resolves user-supplied selectors to columns, sheets and variables, and checks the limits on size.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import cached_property

from tsvr_cli.arrays import IndexArray, Matrix
from tsvr_cli.backend.memory import PROCESS_OVERHEAD_BYTES
from tsvr_cli.errors import TsvrError
from tsvr_cli.io.parsing.raw_column import RawColumn
from tsvr_cli.io.parsing.tokens import DecimalFormat, make_name_key, normalize_text, quote_text
from tsvr_cli.text import escape_control_characters, format_byte_size, format_list

MAX_COLUMN_COUNT = 2_000_000
BLOCK_CELL_COUNT = 2**20
MIN_BLOCK_ROW_COUNT = 1000  # with fewer rows, the per-column overhead would dominate


class NameResolver:
    """Resolve selectors to indices into `names`. `noun` is the term for one of the named items in error messages.

    In order of precedence, a selector is a name, a 1-based index, an inclusive range `first:last`, or a glob pattern
    with * and ?.
    """

    def __init__(self, names: Sequence[str], noun: str = "column") -> None:
        self.names, self.noun = names, noun
        self._index_by_name = {name: index for index, name in enumerate(names)}

    @cached_property
    def _indices_by_key(self) -> dict[str, list[int]]:
        """The indices of the names, grouped by normalized name."""
        indices_by_key: dict[str, list[int]] = {}
        for index, name in enumerate(self.names):
            indices_by_key.setdefault(make_name_key(name), []).append(index)
        return indices_by_key

    def find_name(self, name: str) -> int | None:
        """Return the index of `name`, or None if it is absent. Raise TsvrError if `name` is ambiguous.

        If there is no exact match, case and whitespace are ignored.
        """
        if name in self._index_by_name:
            return self._index_by_name[name]
        indices = self._indices_by_key.get(make_name_key(name), [])
        if len(indices) > 1:
            matching_names = ", ".join(quote_text(self.names[index]) for index in indices[:5])
            raise TsvrError(
                f"the {self.noun} name {quote_text(name)} is ambiguous: it matches {matching_names}. Use the exact "
                "name."
            )
        return indices[0] if indices else None

    def resolve_selector(self, option: str, selector: str) -> int:
        """Return the index that `selector`, the value of `option`, matches. Raise TsvrError unless it is unique."""
        indices = self._match_selector(option, selector)
        if len(indices) > 1:
            names = escape_control_characters(format_list([self.names[index] for index in indices]))
            raise TsvrError(f"{option} requires exactly one {self.noun}, but {quote_text(selector)} matches {names}.")
        return indices[0]

    def resolve_selectors(
        self, option: str, option_values: Iterable[str], excluded_indices: Collection[int] = ()
    ) -> list[int]:
        """Return the distinct indices that `option_values`, the values of `option`, match.

        Each value is a comma-separated list of selectors. Ranges and patterns skip `excluded_indices`, but an explicit
        name or index can select them.
        """
        selector_lists = [[value] if self.find_name(value) is not None else value.split(",") for value in option_values]
        indices: dict[int, None] = {}
        for selector in (selector for selectors in selector_lists for selector in selectors if selector.strip()):
            is_explicit = self._match_name_or_index(selector) is not None
            indices |= dict.fromkeys(
                index
                for index in self._match_selector(option, selector)
                if is_explicit or index not in excluded_indices
            )
        return list(indices)

    def _match_name_or_index(self, selector: str) -> int | None:
        """Return the 0-based index for a `selector` that is a name or a 1-based index, and None otherwise."""
        index = self.find_name(selector)
        if (
            index is None
            and selector.strip().isdecimal()
            and len(selector) < 12
            and 1 <= int(selector) <= len(self.names)
        ):
            return int(selector) - 1
        return index

    def _match_selector(self, option: str, selector: str) -> list[int]:
        """Return the indices that `selector`, a value of `option`, matches. Raise TsvrError if there are none."""
        if (index := self._match_name_or_index(selector)) is not None:
            return [index]
        for colon_index in (i for i, character in enumerate(selector) if character == ":"):
            first_index, last_index = (
                self._match_name_or_index(selector[:colon_index]),
                self._match_name_or_index(selector[colon_index + 1 :]),
            )
            if first_index is not None and last_index is not None:
                return list(range(min(first_index, last_index), max(first_index, last_index) + 1))
        pattern = selector.strip().casefold().replace("[", "[[]")
        if indices := [i for i, name in enumerate(self.names) if fnmatchcase(name.casefold(), pattern)]:
            return indices
        raise TsvrError(
            f"{option} {quote_text(selector)} does not match any {self.noun}. {self.format_available_names()}"
        )

    def format_available_names(self) -> str:
        """Return a sentence that lists the available names, for an error message."""
        return f"Available {self.noun}s: {escape_control_characters(format_list(self.names, 40))}."


@dataclass(frozen=True)
class RowBlock:
    """Consecutive rows of the requested columns of a table."""

    columns: dict[int, RawColumn]  # keyed by the column's index in the file
    line_numbers: IndexArray  # the 1-based line or row number of each row in the file


@dataclass
class RawTable:
    """The column names and metadata of a data file, with a callback that reads its rows."""

    header: Sequence[str]  # "" for an unnamed column
    # Called once, with the indices of the columns to read and the subset of them to return as unparsed text.
    read_blocks: Callable[[Sequence[int], Collection[int]], Iterator[RowBlock]]
    format_name: str  # shown in messages, such as "Parquet" or "semicolon-separated"
    has_header: bool = True
    row_noun: str = "row"  # the term for a row's location in messages: "row" or "line"
    decimal_format: DecimalFormat = field(default_factory=DecimalFormat)
    # The next five fields are set only if the file format declares them.
    target_index: int | None = None
    weight_index: int | None = None
    feature_indices: Collection[int] | None = None
    categorical_indices: Collection[int] = ()
    libsvm_index_base: int | None = None  # the index of the first feature in a LIBSVM file
    # An alternative to `read_blocks`, set if the data is best read as a sparse matrix. It yields blocks of all columns,
    # with their line numbers.
    read_sparse_blocks: Callable[[], Iterator[tuple[Matrix, IndexArray]]] | None = None
    trailing_blank_column_count: int = 0  # the number of trailing columns that are blank in the first rows
    notes: list[str] = field(default_factory=list)
    column_names: list[str] = field(init=False)  # unique and non-empty, derived from `header`

    def __post_init__(self) -> None:
        check_column_count(len(self.header))
        self.header = [normalize_text(name) for name in self.header]
        self.column_names = make_names_unique(name or f"column{number}" for number, name in enumerate(self.header, 1))
        if changed_names := [
            name
            for header_name, name in zip(self.header, self.column_names, strict=True)
            if header_name and header_name != name
        ]:
            self.notes.append(f"Renamed columns with duplicate names: {format_list(changed_names)}.")

    def format_location(self, line_number: int, column_name: str) -> str:
        """Format the cell location `line_number`, `column_name` for a message, as in "line 12, column 'area'"."""
        return f"{self.row_noun} {line_number}, column {quote_text(column_name)}"


def make_names_unique(names: Iterable[str]) -> list[str]:
    """Return `names` with a numeric suffix appended to each duplicate, as in "area (2)"."""
    unique_names: dict[str, None] = {}
    duplicate_counts: Counter[str] = Counter()
    for name in names:
        candidate = name
        while candidate in unique_names:
            duplicate_counts[name] += 1
            candidate = f"{name} ({duplicate_counts[name] + 1})"
        unique_names[candidate] = None
    return list(unique_names)


def compute_block_row_count(column_count: int) -> int:
    """Return the number of rows per block for a table with `column_count` columns."""
    return max(BLOCK_CELL_COUNT // max(column_count, 1), MIN_BLOCK_ROW_COUNT)


def check_column_count(column_count: int) -> None:
    """Raise TsvrError if `column_count` exceeds MAX_COLUMN_COUNT."""
    if column_count > MAX_COLUMN_COUNT:
        raise TsvrError(
            f"the data has {column_count:,} columns, which exceeds the limit of {MAX_COLUMN_COUNT:,}. "
            "Check whether rows and columns are transposed."
        )


def check_memory_limit(data_bytes: float, limit_bytes: int) -> None:
    """Raise TsvrError if `data_bytes` plus the base memory usage of the process exceeds `limit_bytes`."""
    if PROCESS_OVERHEAD_BYTES + data_bytes > limit_bytes:
        raise TsvrError(
            f"reading the data requires at least {format_byte_size(PROCESS_OVERHEAD_BYTES + data_bytes)}, which "
            f"exceeds the --memory limit of {format_byte_size(limit_bytes)}. Increase --memory, or use fewer rows or "
            "columns."
        )
