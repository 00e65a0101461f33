"""A column as a file reader returns it, before type inference: typed values, unparsed text tokens, or both."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from numbers import Real
from typing import Self

import numpy as np

from tsvr_cli.arrays import Array, IndexArray
from tsvr_cli.data.dataset import ColumnType
from tsvr_cli.io.parsing.dates import EPOCH, ONE_DAY, ONE_HOUR, get_utc_offset, to_epoch_days

BLANK_CHARACTERS = " \t\x1a\xa0"  # includes the DOS end-of-file character and the no-break space
MAX_EXACT_INTEGER = 2**53  # a larger integer is treated as an identifier, and stored as a token to preserve its digits


@dataclass(frozen=True, slots=True)
class TokenColumn:
    """A dictionary-encoded text column, in which each distinct token is stored, and later parsed, only once."""

    tokens: list[str]
    codes: IndexArray  # the index into `tokens` of each row

    @classmethod
    def from_strings(cls, strings: Iterable[str]) -> Self:
        """Encode `strings`, one per row. Tokens are numbered in order of first occurrence."""
        token_codes: dict[str, int] = {}
        codes = np.array([token_codes.setdefault(string, len(token_codes)) for string in strings], np.intp)
        return cls(list(token_codes), codes)

    @classmethod
    def concatenate(cls, blocks: Sequence[TokenColumn]) -> Self:
        """Concatenate the rows of `blocks` and merge their dictionaries."""
        dictionary = cls.from_strings(token for block in blocks for token in block.tokens)
        start_indices = np.cumsum([0, *(len(block.tokens) for block in blocks)])
        return cls(
            dictionary.tokens,
            np.concatenate(
                [dictionary.codes[start + block.codes] for start, block in zip(start_indices, blocks, strict=False)]
            ),
        )

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, row_indices: IndexArray | slice) -> TokenColumn:
        """Select `row_indices`, and remove the tokens that do not occur in those rows."""
        used_codes, codes = np.unique(self.codes[row_indices], return_inverse=True)
        return TokenColumn([self.tokens[code] for code in used_codes.tolist()], codes)

    def count_occurrences(self) -> IndexArray:
        """Return the number of rows in which each token occurs."""
        return np.bincount(self.codes, minlength=len(self.tokens))

    def to_strings(self) -> list[str]:
        """Decode the column to one string per row."""
        return [self.tokens[code] for code in self.codes.tolist()]


@dataclass(frozen=True, slots=True)
class RawColumn:
    """A column in which each row has either a typed value or a text token.

    A row with a typed value has "" in `text`, and a row with a token has NaN in `values`. A missing cell has both.
    """

    values: Array | None = None  # dates are in days since 1970; times and durations are in hours
    text: TokenColumn | None = None
    kind: ColumnType = "number"  # the data type of `values`
    utc_offsets: Array | None = None  # in seconds; a date is a UTC instant, or a local time if its offset is NaN
    zone_name: str = ""  # the time zone that the file format declares
    resolution: str = ""  # the NumPy datetime unit of the dates in all blocks, if the reader can determine it

    @classmethod
    def from_objects(cls, objects: Sequence[object]) -> RawColumn:
        """Build a column from Python `objects`. Those of the majority kind become values, and the others tokens."""
        if set(map(type, objects)) <= {float, type(None)}:
            return cls(np.array(objects, float))
        typed_values = [_to_typed_value(cell) for cell in objects]
        kinds = [kind for kind, value in typed_values if value == value]
        if not kinds:
            return cls(text=TokenColumn.from_strings(map(format_cell, objects)))
        majority_kind = max(dict.fromkeys(kinds), key=kinds.count)
        values = np.array([value if kind == majority_kind else np.nan for kind, value in typed_values])
        text = TokenColumn.from_strings(
            "" if kind == majority_kind else format_cell(cell)
            for cell, (kind, _) in zip(objects, typed_values, strict=True)
        )
        column = cls(values, text if any(text.tokens) else None, majority_kind)
        if majority_kind != "date" or not (time_zones := {getattr(cell, "tzinfo", None) for cell in objects} - {None}):
            return column
        offsets = [get_utc_offset(cell) if isinstance(cell, datetime) and cell == cell else np.nan for cell in objects]
        zone_name = (getattr(time_zones.pop(), "key", "") or "") if len(time_zones) == 1 else ""
        return replace(column, utc_offsets=np.array(offsets), zone_name=zone_name)

    @classmethod
    def concatenate(cls, blocks: Sequence[RawColumn], out: Array | None = None) -> RawColumn:
        """Concatenate the `blocks` of one column. A block whose values have a different kind is converted to tokens.

        If there are several blocks and their values are float64, the values are written to the buffer `out`.
        """
        if len(blocks) == 1:
            return blocks[0]
        typed_blocks = [block for block in blocks if block.values is not None and not np.isnan(block.values[:64]).all()]
        kind = typed_blocks[0].kind if typed_blocks else blocks[0].kind
        blocks = [
            block if block.values is None or block.kind == kind else cls(text=block.to_token_column())
            for block in blocks
        ]
        values = text = None
        if any(block.values is not None for block in blocks):
            value_arrays = [np.full(len(block), np.nan) if block.values is None else block.values for block in blocks]
            values = np.concatenate(value_arrays, out=out if value_arrays[0].dtype == np.float64 else None)
        if any(block.text is not None and any(block.text.tokens) for block in blocks) or values is None:
            text = TokenColumn.concatenate(
                [block.text or TokenColumn([""], np.zeros(len(block), np.intp)) for block in blocks]
            )
        if not (zone_names := {block.zone_name for block in blocks if block.utc_offsets is not None}):
            return cls(values, text, kind)
        offsets = [np.full(len(block), np.nan) if block.utc_offsets is None else block.utc_offsets for block in blocks]
        return cls(values, text, kind, np.concatenate(offsets), zone_names.pop() if len(zone_names) == 1 else "")

    def __len__(self) -> int:
        return len(self.values if self.values is not None else self.text or ())

    def __getitem__(self, row_indices: IndexArray | slice) -> RawColumn:
        values = None if self.values is None else self.values[row_indices]
        offsets = None if self.utc_offsets is None else self.utc_offsets[row_indices]
        return RawColumn(
            values, self.text and self.text[row_indices], self.kind, offsets, self.zone_name, self.resolution
        )

    @property
    def size_bytes(self) -> int:
        """The estimated memory usage, including the Python object overhead, which dominates in a short block."""
        tokens = self.text.tokens if self.text else []
        array_count = (self.values is not None) + bool(self.text) + (self.utc_offsets is not None)
        return 250 + 8 * len(self) * array_count + 60 * len(tokens) + sum(map(len, tokens))

    def to_token_column(self) -> TokenColumn:
        """Convert all rows to tokens, formatted as in a CSV file.

        Instants are formatted in UTC, so that equal instants map to the same category.
        """
        if self.values is None:
            assert self.text is not None
            return self.text
        unique_values, codes = np.unique(self.values, return_inverse=True)
        # Convert float32 through its shortest decimal representation, so that 0.1 is formatted as "0.1".
        double_values = unique_values.astype(str).astype(float) if unique_values.itemsize < 8 else unique_values
        tokens = [format_typed_value(self.kind, value) for value in double_values.tolist()]
        if self.text is None:
            return TokenColumn(tokens, codes)
        dictionary = TokenColumn.from_strings([*tokens, *self.text.tokens])
        return TokenColumn(
            dictionary.tokens, dictionary.codes[np.where(np.isnan(self.values), len(tokens) + self.text.codes, codes)]
        )[:]

    def compute_non_blank_mask(self) -> np.ndarray:
        """Return a Boolean mask of the rows that have a typed value or a non-blank token."""
        has_token = (
            self.text and np.array([bool(token.strip(BLANK_CHARACTERS)) for token in self.text.tokens])[self.text.codes]
        )
        has_value = np.zeros(len(self), bool) if self.values is None else ~np.isnan(self.values)
        return has_token | has_value if isinstance(has_token, np.ndarray) else has_value


def _to_typed_value(cell: object) -> tuple[ColumnType, float]:
    """Return the kind and the numeric value of `cell`, or ("category", NaN) if it has no numeric representation."""
    if isinstance(cell, str):
        return "category", np.nan
    if isinstance(cell, np.datetime64 | np.timedelta64):
        cell = cell.astype(f"{cell.dtype.kind}8[us]").item()
    if isinstance(cell, bool | np.bool_):
        return "boolean", float(cell)
    if isinstance(cell, Real | Decimal) and not (isinstance(cell, int) and abs(cell) > MAX_EXACT_INTEGER):
        return "number", float(str(cell) if isinstance(cell, np.float32) else cell)
    if isinstance(cell, date) and cell == cell:  # pandas.NaT is an instance of `date`, and compares unequal to itself
        return "date", to_epoch_days(cell if isinstance(cell, datetime) else datetime(cell.year, cell.month, cell.day))
    if isinstance(cell, time):
        cell = datetime.combine(EPOCH, cell, UTC) - EPOCH
    return ("time", cell / ONE_HOUR) if isinstance(cell, timedelta) else ("category", np.nan)


def format_cell(cell: object) -> str:
    """Format the Python object `cell` as a token. None and the missing values of pandas and NumPy give ""."""
    kind, value = _to_typed_value(cell)
    if kind != "category":
        return format_typed_value(kind, value)
    if isinstance(cell, bytes):
        return cell.decode(errors="backslashreplace")
    return "" if cell is None or (not isinstance(cell, str) and str(cell) in ("NaT", "<NA>", "--")) else str(cell)


def format_typed_value(kind: ColumnType, value: float) -> str:
    """Format `value`, the numeric representation of a cell of type `kind`, as a token. NaN gives ""."""
    if value != value:
        return ""
    if kind == "boolean":
        return str(bool(value))
    if kind == "date" and -719_162 < value < 2_932_896:  # the years 1 to 9999
        timestamp = EPOCH + timedelta(milliseconds=round(value * (ONE_DAY / timedelta(milliseconds=1))))
        return timestamp.replace(tzinfo=None).isoformat(" ").removesuffix(" 00:00:00")
    if kind == "time":
        minutes, seconds = divmod(round(abs(value) * 3600, 6), 60)
        time_text = f"{minutes // 60:02.0f}:{minutes % 60:02.0f}:{seconds:09.6f}".rstrip("0").removesuffix(".")
        return "-" + time_text if value < 0 else time_text
    return str(float(value) + 0.0).removesuffix(".0")
