"""Read a sequence of JSON objects: JSON Lines, or the multi-line output of jq.

Nested objects are flattened into columns named `outer.inner`.
"""

import json
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import accumulate, chain
from typing import Any, NamedTuple

import numpy as np

from tsvr_cli.arrays import IndexArray
from tsvr_cli.backend.memory import PROCESS_OVERHEAD_BYTES
from tsvr_cli.data.dataset import Schema
from tsvr_cli.errors import TsvrError
from tsvr_cli.io.formats.source import MAX_LINE_BYTES
from tsvr_cli.io.options import ReadOptions
from tsvr_cli.io.parsing.raw_column import RawColumn
from tsvr_cli.io.parsing.table import RawTable, RowBlock, check_memory_limit
from tsvr_cli.io.parsing.tokens import make_name_key, quote_text

NON_WHITESPACE_PATTERN = re.compile(r"\S")
SURROGATE_ESCAPE_PATTERN = re.compile(r"\\u[dD][89a-fA-F]")
MIN_ROWS_FOR_ABSENT_KEY = 20  # with fewer rows, a feature without a key is a missing value, not a missing column


class _JsonBlock(NamedTuple):
    """The objects of one chunk, as raw columns by key."""

    columns: dict[str, RawColumn]
    line_numbers: IndexArray
    key_orders: Counter[tuple[str, ...]]  # the row count of each sequence of keys


def open_json_lines(chunks: Iterator[bytes], options: ReadOptions, schema: Schema | None, is_pipe: bool) -> RawTable:
    """Open `chunks` as a table with one row for each object. A key that an object omits is a missing value.

    With a `schema`, rows are streamed once all of its column names have occurred. Otherwise all rows are buffered.
    Buffering is limited by `options.memory`, and ends at the first small block if `is_pipe` and `schema` is given.
    """
    remaining_blocks = _parse_blocks(chunks)
    buffered_blocks = (
        _buffer_until_keys_occur(remaining_blocks, schema, options, is_pipe)
        if schema
        else _buffer_all_blocks(remaining_blocks, options)
    )
    row_count = sum(len(block.line_numbers) for block in buffered_blocks)
    key_orders: Counter[tuple[str, ...]] = Counter()
    for block in buffered_blocks:
        key_orders.update(block.key_orders)
    names = _merge_key_orders(key_orders)
    if schema:
        absent_keys = _find_absent_keys([column.name for column in schema.columns], names)
        if row_count < MIN_ROWS_FOR_ABSENT_KEY and len(absent_keys) < len(schema.columns):
            names += absent_keys
        else:
            null_keys = {name for name in names if _is_all_null(name, buffered_blocks)}
            names += [name for name in absent_keys if not null_keys.isdisjoint(_list_parent_keys(name))]
    else:
        check_memory_limit(8 * len(names) * row_count, options.memory)
        parent_keys = {parent for name in names for parent in _list_parent_keys(name)}
        names = [name for name in names if name not in parent_keys or not _is_all_null(name, buffered_blocks)]
    known_names = set(names)

    def read_blocks(column_indices: Sequence[int], text_indices: Collection[int]) -> Iterator[RowBlock]:
        for columns, line_numbers, _ in chain(buffered_blocks, remaining_blocks):
            fallback_columns = {
                make_name_key(name): column for name, column in columns.items() if name not in known_names
            }
            missing_column = RawColumn(np.full(len(line_numbers), np.nan))
            yield RowBlock(
                {
                    index: columns.get(names[index])
                    or fallback_columns.get(make_name_key(names[index]), missing_column)
                    for index in column_indices
                },
                line_numbers,
            )

    table = RawTable(names, read_blocks, "JSON Lines", row_noun="line")
    if not schema and (target := _find_target_before_optional_keys(names, key_orders)) is not None:
        table.target_index = names.index(target)
        table.notes.append(
            f"Most rows omit the last key, {quote_text(names[-1])}; the default target is {quote_text(target)}."
        )
    return table


def _buffer_all_blocks(blocks: Iterator[_JsonBlock], options: ReadOptions) -> list[_JsonBlock]:
    """Return all `blocks`. Raise TsvrError if they exceed `options.memory`."""
    buffered_blocks, byte_count = [], 0
    for block in blocks:
        buffered_blocks.append(block)
        check_memory_limit(byte_count := byte_count + 8 * len(block.columns) * len(block.line_numbers), options.memory)
    return buffered_blocks


def _buffer_until_keys_occur(
    blocks: Iterator[_JsonBlock], schema: Schema, options: ReadOptions, is_pipe: bool
) -> list[_JsonBlock]:
    """Read `blocks` until all `schema` keys occur, `options.memory` is reached or, if `is_pipe`, a block is small."""
    buffered_blocks, byte_count, absent_keys = [], 0, [column.name for column in schema.columns]
    for block in blocks:
        buffered_blocks.append(block)
        byte_count += sum(column.size_bytes for column in block.columns.values())
        absent_keys = _find_absent_keys(absent_keys, block.columns)
        is_slow_pipe = is_pipe and len(block.line_numbers) < MIN_ROWS_FOR_ABSENT_KEY
        if not absent_keys or is_slow_pipe or PROCESS_OVERHEAD_BYTES + 2 * byte_count > options.memory:
            break
    return buffered_blocks


def _find_absent_keys(expected_keys: Iterable[str], present_keys: Iterable[str]) -> list[str]:
    """Return the `expected_keys` that are not among `present_keys`, ignoring case and spacing."""
    normalized_keys = set(map(make_name_key, present_keys))
    return [name for name in dict.fromkeys(expected_keys) if make_name_key(name) not in normalized_keys]


def _list_parent_keys(name: str) -> list[str]:
    """Return the keys of the objects that enclose `name`: "a" and "a.b" for "a.b.c"."""
    return list(accumulate(name.split(".")[:-1], "{}.{}".format))


def _is_all_null(name: str, blocks: Sequence[_JsonBlock]) -> bool:
    return not any(block.columns[name].compute_non_blank_mask().any() for block in blocks if name in block.columns)


def _merge_key_orders(key_orders: Iterable[tuple[str, ...]]) -> list[str]:
    """Return all keys in `key_orders`, the key sequences of the rows, ordered as in the longest row.

    Any other key is inserted before its successor in its row.
    """
    merged_keys: dict[str, None] = {}
    for keys in sorted(key_orders, key=len, reverse=True):
        insertions: dict[str, list[str]] = {}
        new_keys: list[str] = []
        for name in keys:
            if name not in merged_keys:
                new_keys.append(name)
            elif new_keys:
                insertions[name], new_keys = new_keys, []
        if insertions:
            merged_keys = dict.fromkeys(
                name for successor in merged_keys for name in (*insertions.get(successor, ()), successor)
            )
        merged_keys |= dict.fromkeys(new_keys)
    return list(merged_keys)


def _find_target_before_optional_keys(names: list[str], key_orders: Counter[tuple[str, ...]]) -> str | None:
    """Return the last key of the first row if it also ends most rows and is not the last of `names`; otherwise None.

    `key_orders` has the row count of each sequence of keys.
    """
    first_keys = next(filter(None, key_orders), ())
    if not first_keys or first_keys[-1] not in names[:-1] or names[-1] in first_keys:
        return None
    row_count = sum(count for keys, count in key_orders.items() if keys[-1:] == first_keys[-1:])
    return first_keys[-1] if 2 * row_count > key_orders.total() else None


def _parse_blocks(chunks: Iterator[bytes]) -> Iterator[_JsonBlock]:
    """Yield one block for each of `chunks` that completes an object. An object can span several chunks."""
    decoder, partial_object, line_number = json.JSONDecoder(), "", 1
    for chunk in chunks:
        text, object_end, rows, line_numbers = partial_object + chunk.decode(), 0, [], []
        object_start, partial_object = 0, ""
        while match := NON_WHITESPACE_PATTERN.search(text, object_end):
            line_number, object_start = line_number + text.count("\n", object_start, match.start()), match.start()
            try:
                row, object_end = decoder.raw_decode(text, match.start())
                if not isinstance(row, dict):
                    raise TsvrError(
                        f"line {line_number} is not a JSON object. Each row must be an object keyed by column name."
                    )
                rows.append(dict(_flatten_object(row)) if dict in map(type, row.values()) else row)
            except (ValueError, RecursionError) as error:
                if getattr(error, "pos", 0) < len(text.rstrip()) or len(text) > MAX_LINE_BYTES:
                    reason = getattr(error, "msg", "too long or too deeply nested")
                    raise TsvrError(
                        f"the object starting at line {line_number} is not valid JSON ({reason})."
                    ) from None
                partial_object = text[object_start:]  # the object continues in the next chunk
                break
            line_numbers.append(line_number)
        line_number += 0 if partial_object else text.count("\n", object_start)
        if SURROGATE_ESCAPE_PATTERN.search(text):
            _check_surrogates(rows, line_numbers)
        if rows:
            key_orders = Counter(map(tuple, rows))
            names = dict.fromkeys(chain.from_iterable(key_orders))
            columns = {name: RawColumn.from_objects([row.get(name) for row in rows]) for name in names}
            yield _JsonBlock(columns, np.array(line_numbers), key_orders)
    if partial_object:
        raise TsvrError(f"the file ends inside the JSON object starting at line {line_number}.")


def _check_surrogates(rows: Sequence[dict[str, Any]], line_numbers: Sequence[int]) -> None:
    """Raise TsvrError if `rows` contain an unpaired UTF-16 surrogate, which JSON can escape but UTF-8 cannot encode.

    `line_numbers` locates the row in the error message.
    """
    for row, line_number in zip(rows, line_numbers, strict=True):
        for name, value in row.items():
            try:
                (name + value if isinstance(value, str) else name).encode()
            except UnicodeEncodeError as error:
                raise TsvrError(
                    f"line {line_number}, key {quote_text(name)}: {quote_text(error.object[error.start])} is an "
                    "unpaired surrogate, not a Unicode character. Complete or remove the escape."
                ) from None


def _flatten_object(row: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the items of `row` with `prefix` before each key, joining the keys of nested objects with dots."""
    for name, value in row.items():
        if isinstance(value, dict):
            yield from _flatten_object(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value
