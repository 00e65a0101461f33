"""Read labeled data for scoring a fitted model, excluding the rows whose target is missing."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from tsvr_cli.data.dataset import Column, Dataset, Schema, merge_schemas, select_schema_columns
from tsvr_cli.data.series import SeriesSpec
from tsvr_cli.errors import TsvrError
from tsvr_cli.io.columns.prediction_data import PredictionReader
from tsvr_cli.io.columns.time_index import compute_step_indices
from tsvr_cli.io.formats.source import add_error_context, get_dataset_name
from tsvr_cli.io.options import ReadOptions
from tsvr_cli.io.parsing.tokens import quote_text
from tsvr_cli.linalg.sparse import to_dense
from tsvr_cli.text import format_count


@dataclass(frozen=True)
class ScoringData:
    """The rows of a file that have a value for one target."""

    dataset: Dataset
    has_target: np.ndarray  # Boolean mask over all data rows of the file


def read_scoring_data(
    source: str,
    schemas: Sequence[Schema],
    options: ReadOptions,
    weight_name: str | None,
    series: SeriesSpec | None = None,
    order_column: Column | None = None,
) -> tuple[list[ScoringData], list[str]]:
    """Read `source` with `options`, and return the labeled rows for each of `schemas`, and notes for the user.

    `weight_name` is the value of --weights. The times are validated against `series`, if given. `order_column` is read
    into `Dataset.order`, and is NaN if the file does not have it.
    """
    combined_schema = merge_schemas(schemas)
    extra_columns = [
        *(schema.target_column for schema in schemas),
        *([Column(weight_name, file_index=combined_schema.file_column_count)] if weight_name else []),
    ]
    reader = PredictionReader(
        source,
        replace(combined_schema, columns=(*combined_schema.columns, *extra_columns)),
        options,
        optional_columns=[order_column] if order_column else [],
        target_names=[schema.target_name for schema in schemas],
    )
    batch, results, notes = reader.read_all_rows(), [], []
    extra_values = to_dense(batch.features[:, len(combined_schema.columns) :])
    for schema, target in zip(schemas, extra_values.T, strict=False):
        has_target, features = ~np.isnan(target), select_schema_columns(combined_schema, schema, batch.features)
        weights = extra_values[has_target, len(schemas)] if weight_name else None
        with add_error_context(source):
            if not has_target.any():
                raise TsvrError(
                    f"cannot compute scores, because the target {quote_text(schema.target_name)} has no values."
                )
            if weights is not None and not ((weights >= 0).all() and weights.any()):
                raise TsvrError("--weights requires a value >= 0 in every row, and at least one value > 0.")
            if series:
                times = features[has_target, series.time_column_index]
                compute_step_indices(
                    series.frequency,
                    schema.columns[series.time_column_index],
                    times,
                    batch.line_numbers[has_target],
                    reader.row_noun,
                )
        dataset = Dataset(
            schema,
            features[has_target],
            target[has_target],
            weights,
            order_keys=extra_values[has_target, -1] if order_column else None,
            name=get_dataset_name(source),
        )
        results.append(
            ScoringData(
                replace(dataset, line_numbers=batch.line_numbers[has_target], row_noun=reader.row_noun), has_target
            )
        )
        target_description = "target" if len(schemas) == 1 else f"value of {schema.target_name}"
        notes += (
            []
            if has_target.all()
            else [f"Excluded {format_count(int((~has_target).sum()), 'row')} with a missing {target_description}."]
        )
    return results, [*notes, *reader.format_notes()]
