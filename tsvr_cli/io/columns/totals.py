"""Detect a final row that contains column totals or means instead of an observation."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

import numpy as np

from tsvr_cli.io.parsing.raw_column import RawColumn
from tsvr_cli.io.parsing.table import RowBlock
from tsvr_cli.io.parsing.tokens import make_lookup_key

TOTALS_LABEL_PATTERN = re.compile(
    r"\s*(?:grand\s*|sub\s*)?(?:totals?|sum|summe|gesamt|(average|mean))\s*:?\s*", re.IGNORECASE
)
MIN_ROW_COUNT = 4
MAX_COLUMN_COUNT = 50

type ColumnBlocks = Sequence[RawColumn]  # the consecutive blocks of one column


class ColumnSummary:
    """Running statistics of a column, used to test whether its last value aggregates the preceding values."""

    def __init__(self, blocks: ColumnBlocks = (), categories: Collection[str] = ()) -> None:
        """Accumulate `blocks`. A token that is in `categories` is never treated as a totals label."""
        self.categories = categories
        self.label_counts: Counter[str] = Counter()
        self.last_token, self.last_value = "", np.nan
        self.total, self.value_count, self.nonzero_count = 0.0, 0, 0
        for block in blocks:
            self.add_block(block)

    def add_block(self, block: RawColumn) -> None:
        """Update the statistics with `block`. A block that contains text sets `total` to NaN."""
        self.last_token = _get_last_token(block)
        if block.text and (labels := list(filter(TOTALS_LABEL_PATTERN.fullmatch, block.text.tokens))):
            token_counts = block.text.count_occurrences()
            self.label_counts.update({label: int(token_counts[block.text.tokens.index(label)]) for label in labels})
        if block.values is None or block.text is not None:
            self.total = np.nan
            return
        is_missing = np.isnan(block.values)
        values = block.values[~is_missing] if is_missing.any() else block.values
        with np.errstate(all="ignore"):
            self.total += float(values.sum(dtype=float))
        self.last_value = float(block.values[-1])
        self.value_count += len(values)
        self.nonzero_count += int(np.count_nonzero(values))

    def match_label(self) -> re.Match[str] | None:
        """Return a match if the last token is a totals label that occurs only once. Group 1 is set for a mean."""
        if self.label_counts[self.last_token] != 1 or make_lookup_key(self.last_token) in map(
            make_lookup_key, self.categories
        ):
            return None
        return TOTALS_LABEL_PATTERN.fullmatch(self.last_token)

    def is_last_value_sum(self) -> bool:
        """Return whether the last value is the sum of the preceding values, of which at least 5 are non-zero."""
        return self.nonzero_count > 5 and abs(self.total - 2 * self.last_value) < 1e-6 * abs(self.last_value)

    def is_last_value_mean(self) -> bool:
        """Return whether the last value is the mean of the preceding values, to within 1% or two decimals."""
        mean = (self.total - self.last_value) / max(self.value_count - 1, 1)
        return abs(self.last_value - mean) <= max(0.01 * abs(mean), 0.005)


def has_totals_row(columns: Sequence[ColumnBlocks], target: ColumnBlocks) -> bool:
    """Return whether the last row of the training `columns` has a totals label, or sums `target` and another column."""
    target_summary = ColumnSummary(target)
    has_label = any(TOTALS_LABEL_PATTERN.fullmatch(_get_last_token(blocks[-1])) for blocks in columns)
    if not has_label and not target_summary.is_last_value_sum():
        return False
    return _is_totals_row(
        [ColumnSummary(blocks) for blocks in columns], should_check_sums=target_summary.is_last_value_sum()
    )


def drop_totals_row(
    blocks: Iterable[RowBlock], categories: Mapping[int, Collection[str]], dropped_line_numbers: list[int]
) -> Iterator[RowBlock]:
    """Yield `blocks` without a final totals row, whose line number is appended to `dropped_line_numbers`.

    `categories` has the model's categories by column position. Only a candidate totals row is buffered, until the next
    block arrives.
    """
    summaries: dict[int, ColumnSummary] = {}
    row_count, buffered_row = 0, None
    for block in (block for block in blocks if len(block.line_numbers)):
        if buffered_row:
            yield buffered_row
        summaries = summaries or {
            position: ColumnSummary(categories=categories.get(position, ()))
            for position in list(block.columns)[:MAX_COLUMN_COUNT]
        }
        for position, summary in summaries.items():
            summary.add_block(block.columns[position])
        row_count, buffered_row = row_count + len(block.line_numbers), None
        if row_count >= MIN_ROW_COUNT and _is_totals_row(summaries.values()):
            block, buffered_row = _slice_block(block, slice(-1)), _slice_block(block, slice(-1, None))
        if len(block.line_numbers):
            yield block
    if buffered_row:
        dropped_line_numbers.append(int(buffered_row.line_numbers[0]))


def _is_totals_row(summaries: Collection[ColumnSummary], should_check_sums: bool = True) -> bool:
    """Return whether the last row has a totals label or, if `should_check_sums`, sums at least two columns.

    `summaries` has one element for each column.
    """
    label_matches = [label_match for summary in summaries if (label_match := summary.match_label())]
    if any(not label_match[1] for label_match in label_matches):
        return True
    if label_matches:  # "Average" is also a common rating, so at least half of the numeric columns must end in a mean
        is_mean = [
            summary.is_last_value_mean() for summary in summaries if np.isfinite(summary.total + summary.last_value)
        ]
        if 2 * sum(is_mean) >= len(is_mean):
            return True
    return should_check_sums and sum(summary.is_last_value_sum() for summary in summaries) >= 2


def _get_last_token(raw_column: RawColumn) -> str:
    return raw_column.text.tokens[raw_column.text.codes[-1]] if raw_column.text else ""


def _slice_block(block: RowBlock, row_slice: slice) -> RowBlock:
    return RowBlock(
        {position: raw_column[row_slice] for position, raw_column in block.columns.items()},
        block.line_numbers[row_slice],
    )
