"""Read ARFF and KEEL files, which consist of attribute declarations followed by data rows.

Rows that are sparse, weighted, commented, double-quoted or space-separated are rewritten as comma-separated text, and
all rows are then parsed by the delimited-text reader.
"""

import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from itertools import chain

from tsvr_cli.arrays import IndexArray
from tsvr_cli.errors import TsvrError
from tsvr_cli.io.formats.delimited import make_delimited_table
from tsvr_cli.io.formats.dialect import Layout
from tsvr_cli.io.formats.header import Header
from tsvr_cli.io.formats.records import Dialect
from tsvr_cli.io.formats.source import MAX_LINE_BYTES
from tsvr_cli.io.options import ReadOptions
from tsvr_cli.io.parsing.raw_column import RawColumn, TokenColumn
from tsvr_cli.io.parsing.table import RawTable, RowBlock
from tsvr_cli.io.parsing.tokens import make_lookup_key, quote_text

DATA_LINE_PATTERN = re.compile(rb"(?im)^[ \t]*@data\b.*\n")
# Matches a quoted string, or an unquoted string without whitespace.
STRING_PATTERN = r"""'(?:\\.|[^'\\])*+'|"(?:\\.|[^"\\])*+"|[^\s,{}%]++"""
ATTRIBUTE_PATTERN = re.compile(rf"(?im)^[ \t]*@attribute\s+({STRING_PATTERN})\s*(.*)")
# An unquoted cell may contain spaces, although the ARFF specification requires quotes in that case.
TOKEN_PATTERN = re.compile(r"""'(?:\\.|[^'\\])*+'|"(?:\\.|[^"\\])*+"|%.*|[{},]|[^\s,{}%][^,{}%]*+""")
# Maps the fields of a Java date pattern to `strptime` directives. A single letter matches any unlisted repetition.
STRPTIME_DIRECTIVES = {
    "yy": "%y",
    "y": "%Y",
    "MMMM": "%B",
    "MMM": "%b",
    "M": "%m",
    "d": "%d",
    "D": "%j",
    "EEEE": "%A",
    "E": "%a",
    "H": "%H",
    "h": "%I",
    "a": "%p",
    "m": "%M",
    "s": "%S",
    "S": "%f",
    "Z": "%z",
    "X": "%z",
    "z": "%Z",
}


@dataclass(frozen=True)
class _Attribute:
    """The name and the type specification of one @attribute line."""

    name: str
    declared_type: str

    @property
    def is_nominal(self) -> bool:
        return self.declared_type.startswith("{")

    @property
    def sparse_default(self) -> str:
        """The value of this attribute in a sparse row that omits it: the first category if nominal, otherwise zero."""
        return TOKEN_PATTERN.findall(self.declared_type[1:] + "}")[0].strip() if self.is_nominal else "0"

    @property
    def date_format(self) -> str | None:
        """The declared Java date pattern, or None. Dates without one are ISO 8601 and are parsed as in any format."""
        match = re.match(rf"(?i)date\s+({STRING_PATTERN})", self.declared_type)
        return _remove_quotes(match[1]) if match else None


def open_arff(head: bytes, chunks: Iterator[bytes], options: ReadOptions, is_training: bool) -> RawTable:
    """Open the ARFF text that consists of `head` followed by `chunks`. Row weights are read only if `is_training`.

    The rows are parsed with `options`, except that the decimal separator is always ".".
    """
    while not (data_line := DATA_LINE_PATTERN.search(head)):
        if not (next_chunk := next(chunks, b"")) or len(head) > MAX_LINE_BYTES:
            raise TsvrError("the file has ARFF declarations but no @data line. Add one before the first row.")
        head += next_chunk
    declarations, data_chunks = head[: data_line.end()].decode(), chain([head[data_line.end() :]], chunks)
    attributes = [
        _Attribute(_remove_quotes(name), declared_type)
        for name, declared_type in ATTRIBUTE_PATTERN.findall(declarations)
    ]
    if not attributes:
        raise TsvrError("the ARFF file has no @attribute lines. Declare each column, or save the data as CSV.")
    if any(attribute.declared_type.lower().startswith("relational") for attribute in attributes):
        raise TsvrError("relational ARFF attributes are not supported. Remove them, or save the data as CSV.")
    buffered_chunks = list(data_chunks) if is_training else []  # the first weight can occur in any row
    has_weights = any(re.search(rb",\s*\{[^{},\n]*\}\s*(?:%|\n)", chunk) for chunk in buffered_chunks if b"{" in chunk)
    names = [attribute.name for attribute in attributes]
    header = Header([*names, "row weight"] if has_weights else names, declarations.count("\n") + 1, [])
    csv_chunks = (_normalize_chunk(chunk, attributes, has_weights) for chunk in chain(buffered_chunks, data_chunks))
    table = make_delimited_table(csv_chunks, Layout(Dialect(",", "'", "\\"), header), replace(options, decimal="."))
    read_csv_blocks, date_indices = (
        table.read_blocks,
        {i for i, attribute in enumerate(attributes) if attribute.date_format},
    )

    def read_blocks(column_indices: Sequence[int], text_indices: Collection[int]) -> Iterator[RowBlock]:
        for block in read_csv_blocks(column_indices, {*text_indices, *date_indices, *table.categorical_indices}):
            for index in {*date_indices, *table.categorical_indices}.intersection(column_indices):
                block.columns[index] = _convert_column(
                    block.columns[index].to_token_column(), attributes[index], block.line_numbers
                )
            yield block

    table.read_blocks, table.format_name = read_blocks, "ARFF"
    table.categorical_indices = {index for index, attribute in enumerate(attributes) if attribute.is_nominal}
    table.feature_indices = _find_declared_indices("inputs", declarations, names) or None
    table.target_index = max(_find_declared_indices("outputs", declarations, names), default=None)
    table.weight_index = len(names) if has_weights else None
    return table


def _remove_quotes(token: str) -> str:
    """Return a quoted `token` without its quotes and backslash escapes, and an unquoted `token` unchanged."""
    return re.sub(r"\\(.)", r"\1", token[1:-1]) if len(token) > 1 and token[0] == token[-1] in "'\"" else token


def _normalize_chunk(chunk: bytes, attributes: Sequence[_Attribute], has_weights: bool) -> bytes:
    """Apply `_normalize_row` with `attributes` and `has_weights` to each line of `chunk`, unless it is normalized."""
    is_normalized = not has_weights and not re.search(rb'[%{"]', chunk) and (b"," in chunk or len(attributes) == 1)
    return (
        chunk
        if is_normalized
        else "".join(
            _normalize_row(line, attributes, has_weights) + "\n" for line in chunk.decode().split("\n")[:-1]
        ).encode()
    )


def _normalize_row(line: str, attributes: Sequence[_Attribute], has_weights: bool) -> str:
    """Return `line` as a dense, comma-separated row with single quotes and without a comment.

    If `has_weights`, the row weight is appended as the last cell. A value that a sparse row omits is the default of its
    entry in `attributes`.
    """
    tokens, weight = [token.strip() for token in TOKEN_PATTERN.findall(line) if token[0] != "%"], "1"
    if tokens[-4:-2] == [",", "{"]:
        tokens, weight = tokens[:-4], tokens[-2]
    if not tokens:
        return ""
    if tokens[0] == "{":
        cells = [attribute.sparse_default for attribute in attributes]
        for index, value in re.findall(rf"[{{,]\s*(\d{{1,9}})\s+({STRING_PATTERN})", line):
            cells[int(index) : int(index) + 1] = [value]
    elif "," in tokens or len(attributes) == 1:
        cells = [
            token
            for token, previous_token in zip(tokens, [",", *tokens], strict=False)
            if token != "," or previous_token == ","
        ]
    else:
        cells = re.findall(STRING_PATTERN, " ".join(tokens))
    values = ["?" if cell == "," else _remove_quotes(cell) for cell in cells] + ([weight] if has_weights else [])
    return ",".join(
        "'" + re.sub(r"(['\\])", r"\\\1", text) + "'" if re.search(r"[',\\]", text) else text for text in values
    )


def _convert_column(text: TokenColumn, attribute: _Attribute, line_numbers: IndexArray) -> RawColumn:
    """Convert `text` to the nominal or date type that `attribute` declares. The token "?" is a missing value.

    `line_numbers` locates an invalid date in the error message.
    """
    tokens = ["" if token.strip() == "?" else token.strip() for token in text.tokens]
    if not (java_format := attribute.date_format):
        return RawColumn(text=TokenColumn(tokens, text.codes))
    strptime_format = re.sub(r"'([^']*)'|([A-Za-z])\2*|%", _translate_date_field, java_format)
    dates: list[datetime | None] = [None] * len(tokens)
    for code, token in enumerate(tokens):
        try:
            dates[code] = datetime.strptime(token, strptime_format) if token else None
        except ValueError, re.error:
            location = f"line {line_numbers[(text.codes == code).argmax()]}, column {quote_text(attribute.name)}"
            raise TsvrError(
                f"{location}: {quote_text(token)} does not match the declared date format {quote_text(java_format)}."
            ) from None
    return replace(RawColumn.from_objects(dates)[text.codes], kind="date")


def _translate_date_field(match: re.Match[str]) -> str:
    """Translate `match`, one field, quoted literal or percent sign of a Java date pattern, to `strptime` syntax."""
    if match[2] is None:
        return "%%" if match[0] == "%" else match[1].replace("%", "%%") or "'"
    return STRPTIME_DIRECTIVES.get(match[0]) or STRPTIME_DIRECTIVES.get(match[2], match[0])


def _find_declared_indices(keyword: str, declarations: str, names: list[str]) -> set[int]:
    """Return the indices of the `names` listed after the KEEL `keyword` ("inputs" or "outputs") in `declarations`."""
    match = re.search(rf"(?im)^[ \t]*@{keyword}?\s(.*)", declarations)
    declared_names = {make_lookup_key(name).strip("'\"") for name in match[1].split(",")} if match else set()
    return {index for index, name in enumerate(names) if make_lookup_key(name) in declared_names}
