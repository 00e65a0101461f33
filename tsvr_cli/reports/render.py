"""Rendering of a report as terminal tables, JSON, CSV, Markdown or LaTeX.

Each renderer escapes the cells, so that a column name is never interpreted as markup, a control sequence or a formula.
The LaTeX output requires only the booktabs package.
"""

import csv
import io
import json
import re
from collections.abc import Iterator
from dataclasses import replace
from math import isfinite
from typing import Any

from tsvr_cli.names import PARAMETER_SYMBOLS
from tsvr_cli.reports.document import BoldCell, FootnotedName, ParameterAssignment, ParameterText, Report, ReportTable
from tsvr_cli.text import escape_control_characters, escape_formula

# All widths are in characters.
NON_TERMINAL_WIDTH = 80
COLUMN_SPACING = 2
MIN_WRAPPED_COLUMN_WIDTH = 10  # applies to a left-aligned last column, the only column that wraps
BEST_MARKER = " *"
MARKER_PADDING = "\u2800\u2800"  # blank braille characters, because rich strips trailing spaces from a cell

# The line width of the LaTeX article class in \small and in \scriptsize.
LATEX_SMALL_LINE_WIDTH, LATEX_SCRIPTSIZE_LINE_WIDTH = 72, 86
MAX_LATEX_TEXT_COLUMN_WIDTH = 30  # a wider left-aligned last column becomes a paragraph column
GREEK_LETTER_NAMES = {
    "χ": "chi",
    "ν": "nu",
    "ε": "varepsilon",
    "γ": "gamma",
    "τ": "tau",
    "δ": "delta",
    "α": "alpha",
    "λ": "lambda",
}
LATEX_ESCAPES = {
    **{character: "\\" + character for character in "&%$#_{}"},
    **{letter: f"$\\{name}$" for letter, name in GREEK_LETTER_NAMES.items()},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",
    "]": "{]}",
    "*": "{*}",
    "±": r"$\pm$",
    "×": r"$\times$",
    "²": r"$^2$",
}
LATEX_PARAMETER_SYMBOLS = {name: "\\" + name for name in GREEK_LETTER_NAMES.values()} | {
    name: "\\" + GREEK_LETTER_NAMES[letter] for name, letter in PARAMETER_SYMBOLS.items()
}


def render_terminal(report: Report) -> str:
    """Render `report` at the width of the terminal, or at `NON_TERMINAL_WIDTH` if stdout is redirected."""
    from rich.console import Console
    from rich.text import Text

    console = Console(highlight=False)
    output_width = console.width if console.is_terminal else NON_TERMINAL_WIDTH
    with console.capture() as capture:
        for table in report.tables:
            rich_table, min_table_width = _build_rich_table(table)
            console.width = output_width
            console.print(Text(escape_control_characters(table.title), "bold"))
            console.width = max(output_width, min_table_width)  # overflow the terminal rather than truncate numbers
            console.print(rich_table)
            console.print()
        console.width = output_width
        for remark in report.remarks:
            console.print(Text(escape_control_characters(remark)))
    lines = capture.get().replace(MARKER_PADDING, "  ").rstrip().splitlines()
    return "".join(line.rstrip() + "\n" for line in lines)


def _build_rich_table(table: ReportTable) -> tuple[Any, int]:
    """Return `table` as a `rich.table.Table`, and the minimum width that displays it without truncation."""
    from rich import box
    from rich.table import Table
    from rich.text import Text

    rich_table = Table(
        box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0), show_header=any(table.header)
    )
    columns, min_width = [], COLUMN_SPACING * (len(table.header) - 1)
    for column_index, (name, alignment) in enumerate(zip(table.header, table.alignments, strict=True)):
        heading, cells = Text(escape_control_characters(name)), [row[column_index] for row in table.rows]
        padding = MARKER_PADDING if any(isinstance(cell, BoldCell) for cell in cells) else ""
        rich_cells = [
            Text(escape_control_characters(cell) + BEST_MARKER, "bold")
            if isinstance(cell, BoldCell)
            else Text(escape_control_characters(cell) + padding)
            for cell in cells
        ]
        can_wrap = alignment == "l" and column_index == len(table.header) - 1
        rich_table.add_column(
            heading, justify="right" if alignment == "r" else "left", no_wrap=not can_wrap, overflow="fold"
        )
        min_width += MIN_WRAPPED_COLUMN_WIDTH if can_wrap else max(text.cell_len for text in (heading, *rich_cells))
        columns.append(rich_cells)
    for row in zip(*columns, strict=True):
        rich_table.add_row(*row)
    return rich_table, min_width


def render_latex(report: Report) -> str:
    """Render `report` as a LaTeX fragment: the table environments, then a paragraph for each remark."""
    environments = (environment for table in report.tables for environment in _render_latex_tables(table))
    return (
        "\n\n".join([r"% Requires \usepackage{booktabs}", *environments, *map(_render_latex_text, report.remarks)])
        + "\n"
    )


def _render_latex_text(text: str) -> str:
    """Escape `text` for LaTeX, and apply the markup of a `ParameterText`, `FootnotedName` or `BoldCell`."""
    if isinstance(text, ParameterText):
        return ", ".join(map(_render_latex_assignment, text.assignments))
    if isinstance(text, FootnotedName):
        return f"{_render_latex_text(text.name)}$^{{{text.footnote_letters}}}$"
    escaped = "".join(LATEX_ESCAPES.get(character, character) for character in escape_control_characters(text))
    escaped = re.sub(r"-(?=-)", "-{}", re.sub(r"(?<![\w-])-(?=\d)", "$-$", escaped))
    return rf"\textbf{{{escaped}}}" if isinstance(text, BoldCell) else escaped


def _render_latex_assignment(assignment: ParameterAssignment) -> str:
    """Render `assignment` in math mode: ("c1", "2^-4") becomes "$c_{1}=2^{-4}$"."""
    name, value = assignment
    stem = name.rstrip("0123456789")
    symbol = LATEX_PARAMETER_SYMBOLS.get(stem) or (
        stem if len(stem) == 1 and stem.isascii() and stem.isalpha() else rf"\textrm{{{_render_latex_text(stem)}}}"
    )
    value = re.sub(r"\^(.*)", r"^{\1}", value)
    value = re.sub(r"e\+?(-?)0*(\d+)", r"\\cdot 10^{\1\2}", value).removeprefix(r"1\cdot ")
    return f"${symbol}{f'_{{{name[len(stem) :]}}}' if stem != name else ''}={value}$"


def _compute_column_widths(table: ReportTable) -> list[int]:
    """Return the column widths of `table` in characters, including spacing but excluding footnote superscripts."""
    header = [name.name if isinstance(name, FootnotedName) else name for name in table.header]
    return [2 + max(map(len, column)) for column in zip(header, *table.rows, strict=True)]


def _split_std_rows(table: ReportTable) -> ReportTable:
    """Return a narrower copy of `table` in which the "± std" part of each cell is in an additional row below it."""
    rows: list[list[str]] = []
    for row in table.rows:
        partitions = [
            cell.partition(" ± ") if column_index >= table.key_column_count else (cell, "", "")
            for column_index, cell in enumerate(row)
        ]
        rows.append([type(cell)(parts[0]) if parts[1] else cell for cell, parts in zip(row, partitions, strict=True)])
        if any(parts[1] for parts in partitions):
            rows.append([parts[1].strip() + parts[2] for parts in partitions])
    return replace(table, rows=rows)


def _render_latex_tables(table: ReportTable) -> Iterator[str]:
    """Yield the LaTeX table environments of `table`.

    A table with key columns that exceeds the line width is split by column into several environments, each of which
    repeats the key columns.
    """
    if table.key_column_count and sum(_compute_column_widths(table)) > LATEX_SCRIPTSIZE_LINE_WIDTH:
        table = _split_std_rows(table)
    widths, key_indices, column_groups = (
        _compute_column_widths(table),
        list(range(table.key_column_count)),
        [list[int]()],
    )
    for column_index in range(table.key_column_count, len(widths)):
        if (
            table.key_column_count
            and column_groups[-1]
            and sum(widths[index] for index in (*key_indices, *column_groups[-1], column_index))
            > LATEX_SCRIPTSIZE_LINE_WIDTH
        ):
            column_groups.append([])
        column_groups[-1].append(column_index)
    slug = re.sub(r"[^a-z0-9]+", "-", (table.latex_label or table.title).lower()).strip("-")[:60]
    for group_number, column_group in enumerate(column_groups, 1):
        column_indices, is_last_group = key_indices + column_group, group_number == len(column_groups)
        column_spec, total_width = (
            "".join(table.alignments[index] for index in column_indices),
            sum(widths[index] for index in column_indices),
        )
        if not table.key_column_count and column_spec[-1] == "l" and widths[-1] > MAX_LATEX_TEXT_COLUMN_WIDTH:
            column_spec, total_width = (
                column_spec[:-1] + r"p{0.3\linewidth}",
                total_width - widths[-1] + MAX_LATEX_TEXT_COLUMN_WIDTH,
            )
        header, *rows = (
            " & ".join(_render_latex_text(row[index]) for index in column_indices) + r" \\"
            for row in [table.header, *table.rows]
        )
        footnotes = (
            [rf"\par{{\footnotesize {_render_latex_text(footnote)}}}" for footnote in table.footnotes]
            if is_last_group
            else []
        )
        yield "\n".join(
            [
                r"\begin{table}[htbp]",
                r"\centering\small"
                if total_width <= LATEX_SMALL_LINE_WIDTH
                else r"\centering\scriptsize\setlength{\tabcolsep}{2.5pt}",
                rf"\caption{{{_render_latex_text(table.title)}{' (continued)' if group_number > 1 else ''}}}",
                rf"\label{{tab:{slug}{f'-{group_number}' if group_number > 1 else ''}}}",
                rf"\begin{{tabular}}{{{column_spec}}}",
                r"\toprule",
                *([header, r"\midrule"] if any(table.header) else []),
                *rows,
                r"\bottomrule",
                r"\end{tabular}",
                *([r"\par\smallskip\raggedright", *footnotes] if footnotes else []),
                r"\end{table}",
            ]
        )


def print_report(report: Report, output_format: str) -> None:
    """Print `report` to stdout in `output_format`, which is a value of --format."""
    renderers = {
        "table": render_terminal,
        "json": _render_json,
        "csv": _render_csv,
        "markdown": _render_markdown,
        "latex": render_latex,
    }
    print(renderers[output_format](report), end="", flush=True)


def _replace_non_finite(value: Any) -> Any:
    """Recursively replace each NaN and infinity in `value` with None, as strict JSON requires."""
    if isinstance(value, dict):
        return {key: _replace_non_finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_replace_non_finite(item) for item in value]
    return None if isinstance(value, float) and not isfinite(value) else value


def _render_json(report: Report) -> str:
    return json.dumps(_replace_non_finite(report.json_record), indent=2, allow_nan=False) + "\n"


def _render_csv(report: Report) -> str:
    buffer = io.StringIO()
    writer = csv.DictWriter(
        buffer, list(dict.fromkeys(key for row in report.csv_rows for key in row)), lineterminator="\n"
    )
    writer.writeheader()
    for row in _replace_non_finite(report.csv_rows):
        writer.writerow(
            {
                key: escape_formula(escape_control_characters(cell)) if isinstance(cell, str) else cell
                for key, cell in row.items()
            }
        )
    return buffer.getvalue()


def _render_markdown_text(text: str) -> str:
    """Escape `text` for Markdown, and make it bold if it is a `BoldCell`."""
    escaped = re.sub(r"[\\`*_\[\]<>|$~&#!]", r"\\\g<0>", escape_control_characters(text))
    return f"**{escaped}**" if isinstance(text, BoldCell) else escaped


def _render_markdown(report: Report) -> str:
    def render_table(table: ReportTable) -> str:
        header, *rows = ([_render_markdown_text(cell) for cell in row] for row in [table.header, *table.rows])
        delimiter_row = ["---:" if alignment == "r" else "---" for alignment in table.alignments]
        body = "\n".join(f"| {' | '.join(row)} |" for row in [header, delimiter_row, *rows])
        return "\n\n".join(
            [f"### {_render_markdown_text(table.title)}", body, *map(_render_markdown_text, table.footnotes)]
        )

    return "\n\n".join([*map(render_table, report.tables), *map(_render_markdown_text, report.remarks)]) + "\n"
