"""Read score tables for `tsvr rank`: the CSV output of `tsvr compare`, or a wide table of data sets by models."""

import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace

from tsvr_cli.errors import TsvrError
from tsvr_cli.io.formats.detect import open_table
from tsvr_cli.io.formats.source import ByteSource, add_error_context
from tsvr_cli.io.options import ReadOptions, validate_read_options
from tsvr_cli.io.parsing.table import NameResolver
from tsvr_cli.io.parsing.tokens import NUMERIC_MISSING_TOKENS, quote_text
from tsvr_cli.names import BASELINES, normalize_name

# A score as printed in a paper: a number with optional asterisks, and an optional standard deviation or rank.
SCORE_PATTERN = re.compile(r"\**([-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?)\**\s*(?:(?:±|\+/?-|\().*)?", re.I)
SUMMARY_ROW_LABELS = ("mean", "average", "avg", "meanrank", "averagerank", "avgrank", "total")
MAX_CELL_COUNT = 1_000_000


@dataclass(frozen=True)
class ScoreTable:
    """The scores of several models on several data sets, in one metric."""

    scores: dict[str, dict[str, float]]  # by data set name, and then by model name
    metric_label: str  # such as "RMSE", or "score" if the metric is unknown
    is_higher_better: bool


@dataclass(frozen=True)
class _ScoreEntry:
    dataset_name: str
    model_name: str
    kernel_name: str
    score: float


def read_scores(sources: Sequence[str], options: ReadOptions, metric: str | None) -> ScoreTable:
    """Read and merge the score tables in `sources` with `options`. Each table may add data sets or models.

    `metric` selects the column of `tsvr compare` output, by default "rmse". If there are several kernels, a model is
    labeled "model/kernel". Raise TsvrError if two scores conflict.
    """
    entries: list[_ScoreEntry] = []
    metric_name = metric
    for source in sources:
        with add_error_context(source):
            columns, decimal_mark = _read_text_columns(source, options)
            is_compare_output = {"dataset", "algo"} <= columns.keys()
            metric_name = metric_name or ("rmse" if is_compare_output else None)
            entries += (
                _parse_compare_output(columns, metric or "rmse", decimal_mark, options)
                if is_compare_output
                else _parse_wide_table(columns, decimal_mark, options)
            )
    has_multiple_kernels = len({entry.kernel_name for entry in entries} - {""}) > 1
    scores: dict[str, dict[str, float]] = {}
    # The first spelling of each name, by normalized name.
    dataset_names: dict[str, str] = {}
    model_labels: dict[str, str] = {}
    for entry in entries:
        label = (
            f"{entry.model_name}/{entry.kernel_name}"
            if has_multiple_kernels and entry.kernel_name
            else entry.model_name
        )
        dataset_name, label = (
            spellings.setdefault(_normalize_name(name), name)
            for spellings, name in ((dataset_names, entry.dataset_name), (model_labels, label))
        )
        if scores.setdefault(dataset_name, {}).setdefault(label, entry.score) != entry.score:
            raise TsvrError(
                f"model {quote_text(label)} has two different scores on data set {quote_text(dataset_name)}; "
                "remove or rename one"
            )
    return ScoreTable(
        scores,
        metric_name.upper() if metric_name else "score",
        is_higher_better=_normalize_name(metric_name or "") == "r2",
    )


def _normalize_name(name: str) -> str:
    return normalize_name(name).replace(" ", "").replace(".", "")


def _read_text_columns(source: str, options: ReadOptions) -> tuple[dict[str, list[str]], str]:
    """Return the cells of `source`, read with `options`, by column name, and the decimal mark.

    The decimal mark is "," if decimal commas are allowed.
    """
    with ExitStack() as exit_stack:
        table = open_table(
            ByteSource(source, validate_read_options(replace(options, header=options.header is not False)), exit_stack)
        )
        columns: dict[str, list[str]] = {name: [] for name in table.column_names}
        for block in table.read_blocks(positions := range(len(table.column_names)), positions):
            for position, raw_column in block.columns.items():
                columns[table.column_names[position]] += [
                    cell.strip() for cell in raw_column.to_token_column().to_strings()
                ]
            if sum(map(len, columns.values())) > MAX_CELL_COUNT:
                raise TsvrError(
                    f"the file exceeds the limit of {MAX_CELL_COUNT:,} cells for a score table. "
                    "Check that it contains scores and is not a data set."
                )
    return columns, options.decimal or ("" if table.decimal_format.delimiter == "," else ",")


def _match_score(cell: str, decimal_mark: str) -> re.Match[str] | None:
    return SCORE_PATTERN.fullmatch(cell.replace("−", "-").replace(",", "." if decimal_mark == "," else ","))


def _parse_score(cell: str, decimal_mark: str, options: ReadOptions, location: str) -> float | None:
    """Return the score in `cell`, parsed with `decimal_mark`, or None if it is missing, in `options.na` or "failed".

    `location` identifies the cell in an error.
    """
    if cell.casefold() in (*NUMERIC_MISSING_TOKENS, "failed") or cell in options.na:
        return None
    if not (score_match := _match_score(cell, decimal_mark)):
        raise TsvrError(
            f"the score of {location} is {quote_text(cell)}, which is not a number. "
            "Correct it, or use an empty cell for a missing score."
        )
    return float(score_match[1])


def _parse_compare_output(
    columns: dict[str, list[str]], metric: str, decimal_mark: str, options: ReadOptions
) -> Iterator[_ScoreEntry]:
    """Yield the scores in the `metric` column of `columns`, the output of `tsvr compare`, excluding the baselines.

    Scores are parsed with `decimal_mark`, and cells in `options.na` are skipped.
    """
    if len(set(columns.get("contamination", ()))) > 1:
        raise TsvrError(
            "the file contains several contamination fractions, which cannot be ranked as separate data sets. "
            "Remove the rows of all but one fraction."
        )
    names = list(columns)
    score_cells, kernel_names = (
        columns[names[NameResolver(names).resolve_selector("--metric", metric)]],
        columns.get("kernel"),
    )
    for row_index, (dataset_name, algorithm_name, cell) in enumerate(
        zip(columns["dataset"], columns["algo"], score_cells, strict=True)
    ):
        if (
            algorithm_name not in BASELINES
            and (
                score := _parse_score(
                    cell, decimal_mark, options, f"{quote_text(algorithm_name)} on {quote_text(dataset_name)}"
                )
            )
            is not None
        ):
            yield _ScoreEntry(dataset_name, algorithm_name, kernel_names[row_index] if kernel_names else "", score)


def _parse_wide_table(columns: dict[str, list[str]], decimal_mark: str, options: ReadOptions) -> Iterator[_ScoreEntry]:
    """Yield the scores in `columns`, a table with a row per data set and a column per model.

    The data set names are in the first column of mostly distinct, non-numeric values. Summary rows and other columns
    without a score are ignored. Scores are parsed with `decimal_mark`, and cells in `options.na` are skipped.
    """
    score_counts = {
        name: sum(bool(_match_score(cell, decimal_mark)) for cell in cells) for name, cells in columns.items()
    }
    index_candidates = (
        name for name, cells in columns.items() if 2 * score_counts[name] < len(set(cells) - {""}) > len(cells) / 2
    )
    index_name = next(index_candidates, next(iter(columns)))
    dataset_names = columns[index_name]
    model_columns = [(name, cells) for name, cells in columns.items() if name != index_name and score_counts[name]]
    if all(re.fullmatch(r"[-+]?\d*[.,]\d+.*|", name) for name in dataset_names) or not model_columns:
        raise TsvrError("the first column must contain data set names, and each other column the scores of one model.")
    for row_index, dataset_name in enumerate(dataset_names):
        for model_name, cells in () if _normalize_name(dataset_name) in SUMMARY_ROW_LABELS else model_columns:
            if (
                score := _parse_score(
                    cells[row_index], decimal_mark, options, f"{quote_text(model_name)} on {quote_text(dataset_name)}"
                )
            ) is not None:
                yield _ScoreEntry(dataset_name, model_name, "", score)
