"""The format-independent structure of a report, and the formatting of the numbers in its cells."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from math import floor, log10

type ParameterAssignment = tuple[str, str]  # a hyperparameter's name and value, in the syntax of -p


class BoldCell(str):
    """The text of a table cell that is highlighted because it contains the best score or rank."""


class FootnotedName(str):
    """A model name followed by its footnote letters, which LaTeX renders as a superscript."""

    name: str
    footnote_letters: str

    @classmethod
    def from_parts(cls, name: str, footnote_letters: str) -> FootnotedName:
        text = cls(f"{name} ({footnote_letters})")
        text.name, text.footnote_letters = name, footnote_letters
        return text


class ParameterText(str):
    """Hyperparameter assignments in the syntax of -p, which LaTeX renders in math mode."""

    assignments: list[ParameterAssignment]

    @classmethod
    def from_assignments(cls, assignments: list[ParameterAssignment]) -> ParameterText:
        text = cls(" ".join(f"{name}={value}" for name, value in assignments))
        text.assignments = assignments
        return text


@dataclass(frozen=True)
class ReportTable:
    """A titled table of text cells.

    `alignments` has "l" or "r" for each column. Right-aligned columns contain numbers and never wrap.
    """

    title: str
    header: list[str]
    alignments: str
    rows: list[list[str]]
    latex_label: str = ""  # derived from the title if empty
    key_column_count: int = 0  # leading columns that identify a row; nonzero only if every other column is a model
    footnotes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Report:
    """The result of a command, with the data that each output format requires."""

    tables: list[ReportTable]
    json_record: dict[str, object]
    csv_rows: list[dict[str, object]]
    remarks: list[str] = field(default_factory=list)


def merge_target_reports(targets: Sequence[str], reports: Sequence[Report]) -> Report:
    """Merge `reports`, one for each of `targets`, into one report. A remark that all of them contain appears once."""
    if len(reports) == 1:
        return reports[0]
    target_reports = list(zip(targets, reports, strict=True))
    common_remarks = [remark for remark in reports[0].remarks if all(remark in report.remarks for report in reports)]
    return Report(
        [table for report in reports for table in report.tables],
        {"targets": {target: report.json_record for target, report in target_reports}},
        [{"target": target} | row for target, report in target_reports for row in report.csv_rows],
        common_remarks
        + [
            f"{target}: {remark}"
            for target, report in target_reports
            for remark in report.remarks
            if remark not in common_remarks
        ],
    )


def format_number(value: float | None, reference: float | None = None, significant_digits: int = 4) -> str:
    """Format `value` with the decimal places that give `reference` its `significant_digits`, or "-" for None.

    Values formatted with the same `reference` align in a column. The default reference is `value` itself.
    """
    if value is None:
        return "-"
    magnitude = abs(reference or value)
    if not magnitude:
        return "0"
    if not 1e-4 <= magnitude < 1e7 or abs(value) >= 1e9:
        return f"{value:.{significant_digits - 1}e}"
    return f"{value:.{max(significant_digits - 1 - floor(log10(magnitude)), 0)}f}"


def choose_precision(
    format_value: Callable[[float, int], str], values: Sequence[float], best_value: float | None, min_precision: int
) -> int:
    """Return the lowest precision at which `format_value` distinguishes `best_value` from all other `values`.

    The result is between `min_precision` and `min_precision + 3`.
    """
    other_values = [] if best_value is None else [value for value in values if value != best_value]
    sufficient_precisions = (
        precision
        for precision in range(min_precision, min_precision + 3)
        if all(format_value(value, precision) != format_value(best_value or 0, precision) for value in other_values)
    )
    return next(sufficient_precisions, min_precision + 3)


def choose_significant_digits(values: Sequence[float], best_value: float | None) -> int:
    """Return the significant digits, 4 to 7, at which `format_number` distinguishes `best_value` from `values`."""
    reference = min(map(abs, values), default=None)
    return choose_precision(lambda value, digits: format_number(value, reference, digits), values, best_value, 4)


def format_ratio(value: float | None, decimal_places: int = 3) -> str:
    """Format a dimensionless `value` such as R² with `decimal_places`, or return "-" for None."""
    return "-" if value is None else f"{value:.{decimal_places}f}" if abs(value) < 1000 else f"{value:.1e}"


def format_duration(seconds: float | None) -> str:
    """Format `seconds` in at most six characters, so that the width of a table does not depend on timings."""
    if not seconds:
        return "-"
    # Each threshold is the value at which rounding would add a digit.
    for threshold_seconds, text in (
        (0.00995, f"{seconds * 1000:.1f} ms"),
        (0.9995, f"{seconds * 1000:.0f} ms"),
        (99.95, f"{seconds:.1f} s"),
    ):
        if seconds < threshold_seconds:
            return text
    return f"{seconds:.0f} s" if seconds < 9999.5 else f"{seconds / 3600:.0f} h"
