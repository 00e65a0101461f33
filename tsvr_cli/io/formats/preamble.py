"""Interpret the rows above a table's data.

A multi-row header is merged into one name for each column. A block of key-value metadata rows, which can resemble both
the header and the data, is identified so that it can be skipped.
"""

import re
from collections.abc import Callable, Sequence
from itertools import takewhile

from tsvr_cli.io.formats.records import TextRow
from tsvr_cli.io.parsing.tokens import NUMERIC_MISSING_TOKENS, is_date, is_number, is_typed_value, make_lookup_key

UNIT_PATTERN = re.compile(
    r"[(\[].*[)\]]|\W+|°.|deg\w?|\w{1,3}/\w{1,3}|[kcm]?[gm][²³]?|m?s|min|kW|[kM]?Pa|Hz|EUR|USD|years"
)
METADATA_KEY_PATTERN = re.compile(
    r".*:\s*|.*\b(?:title|source|series|dataset|units?|notes?|comments?|description|author|contact|licen[cs]e|version"
    r"|published|released?|created|updated?|modified|exported|generated|downloaded|rows|records|observations)\b.*",
    re.IGNORECASE,
)
MIN_SENTENCE_TOKEN_COUNT = 4
MAX_METADATA_ROWS = 40

type RowPredicate = Callable[[TextRow], bool]


def is_unit_row(cells: Sequence[str]) -> bool:
    """Return whether more than half of the distinct non-blank `cells` are units of measurement."""
    names = {cell.strip() for cell in cells} - {""}
    return 2 * sum(bool(UNIT_PATTERN.fullmatch(name)) for name in names) > len(names)


def score_header_cells(cells: Sequence[str]) -> tuple[int, ...]:
    """Return a sort key for the `cells` of a text row, which is highest for the row that contains the column names.

    In order of priority, the key prefers no JSON metadata, no units, more distinct names, and few sentences.
    """
    names = {cell.strip() for cell in cells} - {""}
    has_metadata = any(name.startswith("{") for name in names)
    sentence_count = sum(name.endswith("?") or len(name.split()) >= MIN_SENTENCE_TOKEN_COUNT for name in names)
    return not has_metadata, not is_unit_row(cells), len(names), 4 * sentence_count < len(names)


def merge_header_rows(rows: Sequence[Sequence[str]], primary_index: int | None = None) -> list[str]:
    """Return one name for each column of the multi-row header `rows`.

    The names come from the row at `primary_index`, by default the row with the highest score. The other rows supply
    names for blank cells and disambiguate duplicate names.
    """
    rows = [[cell.strip() for cell in row] for row in rows]
    if primary_index is None:
        primary_index = max(range(len(rows)), key=lambda index: (score_header_cells(rows[index]), index))
    names = list(rows[primary_index])
    for row_index in sorted(range(len(rows)), key=lambda index: abs(index - primary_index))[1:]:
        row = rows[row_index]
        if not any(row[1:]):
            # pandas writes the index name in a separate last row. In any other row, a single cell is a title.
            if row_index == len(rows) - 1 >= 2:
                names[0] = row[0]
        elif all(score_header_cells(row)[:2]):
            names = [name or cell for name, cell in zip(names, row, strict=True)]
            if row_index < primary_index:  # a merged cell that is saved as text has its value only in its first column
                for column_index in range(1, len(row)):
                    row[column_index] = row[column_index] or row[column_index - 1]
            pairs = zip(row, names, strict=True) if row_index < primary_index else zip(names, row, strict=True)
            qualified_names = [
                " ".join(filter(None, dict.fromkeys(pair))) if name else ""
                for pair, name in zip(pairs, names, strict=True)
            ]
            names = qualified_names if len(set(qualified_names)) > len(set(names)) else names
    return names


def find_metadata_rows(
    rows: Sequence[TextRow], body_rows: Sequence[TextRow], is_data: RowPredicate, is_header: RowPredicate
) -> list[TextRow]:
    """Return the metadata rows at the start of `rows`, excluding the header. `body_rows` are known to be data.

    `is_data` and `is_header` test whether a row resembles data and a header, respectively.
    """
    rows = [row for row in rows[:MAX_METADATA_ROWS] if not row.is_comment]
    keyed_rows = list(takewhile(_has_key, rows))
    if any(map(_has_key, body_rows[-3:])):
        return _find_metadata_above_labels(rows[: len(keyed_rows) + 1], body_rows, is_data, is_header)
    # The first data column contains no text, so the block ends at the last row that cannot be data with a typo.
    while keyed_rows and not _has_metadata_key(keyed_rows[-1]) and _has_number(keyed_rows[-1]):
        keyed_rows.pop()
    has_dates = len(keyed_rows) > 3 and any(is_date(cell.strip()) for row in keyed_rows for cell in row.cells[1:2])
    if not has_dates and sum(map(_has_metadata_key, keyed_rows)) < 2:
        return []
    return _find_metadata_above_values(rows[: len(keyed_rows) + 1], is_header)


def _find_metadata_above_values(rows: Sequence[TextRow], is_header: RowPredicate) -> list[TextRow]:
    """Return the metadata rows of a table whose first column contains values.

    `rows` are the candidate block and the row after it. The header follows the block, is its first row, or is absent.
    `is_header` tests whether a row resembles a header.
    """
    *block, next_row = rows
    if is_header(next_row) and not is_unit_row(next_row.cells):  # a header whose first name is blank
        return list(takewhile(_is_key_value_pair, block))
    text_rows = list(
        takewhile(lambda row: not any(is_typed_value(cell.strip()) for cell in row.cells), reversed(block))
    )
    for row in text_rows:
        is_name_row = not _has_metadata_key(row) or (row is block[-1] and not is_unit_row(row.cells[1:]))
        if is_header(row) and is_name_row and not is_unit_row(row.cells):
            return list(takewhile(_is_key_value_pair, block[: block.index(row)]))
    candidate = next(filter(is_header, block), None)
    has_names = candidate and (
        make_lookup_key(candidate.cells[0]) == "title"
        or not _has_metadata_key(candidate)
        or not _is_key_value_pair(candidate)
    )
    return [row for row in block if not has_names or row is not candidate]


def _find_metadata_above_labels(
    rows: Sequence[TextRow], body_rows: Sequence[TextRow], is_data: RowPredicate, is_header: RowPredicate
) -> list[TextRow]:
    """Return the metadata rows of a table whose first column contains text labels.

    Keys are indistinguishable from labels, so `rows` count as metadata only if a header follows them. `body_rows` are
    known to be data. `is_data` and `is_header` test whether a row resembles data and a header, respectively.
    """
    pair_count = len(list(takewhile(_is_key_value_pair, rows)))
    labels = [make_lookup_key(row.cells[0]) for row in body_rows]
    for index in reversed(range(1, min(pair_count + 1, len(rows)))):
        header_row, rows_above = rows[index], rows[:index]
        data_like_rows = list(filter(is_data, rows_above))
        if not data_like_rows or not is_header(header_row) or is_unit_row(header_row.cells):
            continue
        is_header_wider = index == pair_count and not any(map(is_header, rows_above))
        # Categories repeat, whereas metadata keys are unique.
        keys = {make_lookup_key(row.cells[0]) for row in (*rows_above, header_row)}
        has_unique_keys = 2 * len(set(labels)) <= len(labels) and len(keys.difference(labels)) == index + 1
        if is_header_wider or has_unique_keys or all(map(_has_metadata_key, data_like_rows)):
            return list(rows_above)
    return []


def _has_key(row: TextRow) -> bool:
    """Return whether the first cell of `row` is text, rather than a value or a missing value."""
    return make_lookup_key(row.cells[0]) not in NUMERIC_MISSING_TOKENS and not is_typed_value(row.cells[0].strip())


def _has_metadata_key(row: TextRow) -> bool:
    return METADATA_KEY_PATTERN.fullmatch(row.cells[0].replace("_", " ")) is not None


def _has_number(row: TextRow) -> bool:
    return any(is_number(cell.strip()) for cell in row.cells[1:])


def _is_key_value_pair(row: TextRow) -> bool:
    return not any(cell.strip() for cell in row.cells[2:])
