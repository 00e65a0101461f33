"""Record the decisions made while reading a training file, and format them as notes for the user."""

from dataclasses import dataclass, field

from tsvr_cli.data.dataset import Column, Dataset
from tsvr_cli.io.parsing.table import RawTable
from tsvr_cli.text import format_count, format_list


@dataclass
class ReadLog:
    """The exclusions, missing values and category merges of one data set."""

    exclusions: list[str] = field(default_factory=list)  # descriptions of the excluded rows and columns
    missing_counts: dict[str, int] = field(default_factory=dict)  # by column name
    category_merges: list[str] = field(default_factory=list)  # one description per column

    def format_notes(self, columns: tuple[Column, ...]) -> list[str]:
        """Return notes on the logged entries, and on the categorical and converted features among `columns`."""
        categorical_columns = [
            f"{column.name} ({len(column.categories):,} {'category' if len(column.categories) == 1 else 'categories'})"
            for column in columns
            if column.kind == "category"
        ]
        incomplete_columns = [f"{name} ({count:,})" for name, count in self.missing_counts.items()]
        conversions = (
            f"{column.name} ({_describe_conversion(column)})" for column in columns if _describe_conversion(column)
        )
        sections = (
            ("Excluded", self.exclusions),
            (
                f"Imputing {format_count(sum(self.missing_counts.values()), 'missing value')} from the training rows",
                incomplete_columns,
            ),
            ("Categorical features", categorical_columns),
            ("Merged categories that differ only in case", self.category_merges),
            ("Converted to numbers", list(dict.fromkeys(conversions))),
        )
        return [f"{heading}: {format_list(items)}." for heading, items in sections if items]


def format_read_summary(table: RawTable, dataset: Dataset, target_names: list[str]) -> str:
    """Return the note that states the size of `dataset`, the file format of `table`, and `target_names`."""
    format_description = (
        table.format_name
        + (", decimal commas" if table.decimal_format.decimal_separator == "," else "")
        + ("" if table.has_header else ", no header")
    )
    feature_count = len(dataset.schema.columns) - bool(dataset.series and dataset.series.has_local_time_column)
    return (
        f"Read {format_count(len(dataset), 'row')} and {format_count(feature_count, 'feature')} from {dataset.name} "
        f"({format_description}); the {'target is' if len(target_names) == 1 else 'targets are'} "
        f"{format_list(target_names)}."
    )


def _describe_conversion(column: Column) -> str:
    """Return how `column` is converted to numbers, or "" for plain numbers and categories."""
    notation = column.format
    if column.kind == "date":
        if notation.has_compact_dates:
            return "dates written as YYYYMMDD or YYYYMM"
        description = {"dmy": "day-first dates", "mdy": "month-first dates"}.get(notation.date_order, "dates")
        return f"{description} in local time" if notation.time_zone else description
    if notation.has_magnitude_suffixes:
        return "K and M as thousands and millions"
    return {"time": "hours", "boolean": "true/false"}.get(column.kind, notation.unit and f"in {notation.unit}")
