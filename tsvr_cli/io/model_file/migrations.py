"""Migrations from each released model format version to the next.

A migration modifies the parsed JSON document and its arrays in place. Its strings are file keys, not attribute names.
"""

import re
from collections.abc import Callable
from typing import Any

import numpy as np

from tsvr_cli.algorithms.registry import get_algorithm
from tsvr_cli.io.model_file.codecs import ARRAY_CODEC, ArrayList

type Migration = Callable[[dict[str, Any], ArrayList], None]


def _migrate_version_1(model: dict[str, Any], arrays: ArrayList) -> None:
    """Upgrade `model` from version 1 to 2, which adds feature encodings, column formats and target bounds.

    New arrays are appended to `arrays`.
    """
    encoder, record = model["encoder"], model["record"]
    encoder |= {
        "flagged": ARRAY_CODEC.encode(np.empty(0, np.intp), arrays),
        "gap_shares": ARRAY_CODEC.encode(np.empty(0), arrays),
        "one_hots": encoder.pop("categories"),
        "effects": [],
        "calendars": [],
    }
    for one_hot in encoder["one_hots"]:  # version 1 has no one-hot index for missing values
        one_hot["slots"] = ARRAY_CODEC.encode(np.append(arrays[one_hot["slots"]], -1), arrays)
        one_hot["unseen"] = one_hot["shares"]
    schema, first_column = model["schema"], model["schema"]["columns"][0]
    for column in schema["columns"]:
        column["notation"] = _convert_column_format(column["kind"], column.pop("spelling"))
    # A LIBSVM file is recognized by its generated column names.
    libsvm_match = re.fullmatch(r"feature(\d+)", first_column["name"]) if schema["target"] == "label" else None
    schema |= {"target_kind": "number", "target_notation": _convert_column_format("number", "")}
    schema["first_index"] = int(libsvm_match[1]) - first_column["position"] + 1 if libsvm_match else None
    record["seed"] = None
    if record["tuning"]:
        record["tuning"] |= dict.fromkeys(("mae", "r2", "of_the_mean"))
        record["tuning"] |= {"metric": "rmse", "tried": {}, "dominant_rows": [], "dominant_share": 0.0}
    if model["band"]:
        model["band"]["basis"] = model["band"].pop("clues")
    for expansion in filter(None, (model["twins"], model["band"] and model["band"]["basis"])):
        if expansion["kernel"]:
            expansion["kernel"]["additive"] = None
    infinite_bounds = ARRAY_CODEC.encode(np.array([-np.inf, np.inf]), arrays)
    model |= {"stops": infinite_bounds, "limits": infinite_bounds, "logarithmic": False}
    model["sample"] = model["twins"]["landmarks"]  # the only training rows that version 1 stores


def _convert_column_format(kind: str, format_string: str) -> dict[str, Any]:
    """Convert the version 1 `format_string` of a column of type `kind` to a version 2 column format.

    The string holds the date order, or a number's decimal separator, delimiter and unit. Version 2 units are singular.
    """
    date_order, number_format = (format_string, "") if kind == "date" else ("", format_string)
    unit = (
        number_format[2:].removesuffix("s")
        if len(number_format) > 5 or number_format[2:] in ("lbs", "hrs", "yrs")
        else number_format[2:]
    )
    return {
        "mark": number_format[:1],
        "delimiter": number_format[1:2],
        "unit": unit,
        "multiples": False,
        "date_order": date_order,
    }


def _migrate_version_2(model: dict[str, Any], arrays: ArrayList) -> None:
    """Upgrade `model` from version 2 to 3, which stores the columns of the schema field by field.

    `arrays` is unchanged.
    """
    model["twins"]["local"] = model["encoder"]["variances"] = None
    model["record"]["title"] = get_algorithm(model["record"]["algo"]).title
    if model["record"]["tuning"]:
        model["record"]["tuning"]["scores"] = {}
    columns = model["schema"]["columns"]
    model["schema"]["columns"] = {
        key: {"values": [column[key] for column in columns], "which": list(range(len(columns)))} for key in columns[0]
    }


def _migrate_version_3(document: dict[str, Any], arrays: ArrayList) -> None:
    """Upgrade `document` from version 3 to 4, which stores a list of models and their time series history.

    `arrays` is unchanged.
    """
    model: dict[str, Any] = document | {"past": None, "schema": document["schema"] | {"other_targets": []}}
    columns = model["schema"]["columns"]
    columns["spellings"] = {"values": [[]], "which": [0] * len(columns["name"]["which"])}
    model["record"]["exact"] = not re.search("landmarks|kernel columns", model["record"]["route"])
    document.clear()
    document["models"] = [model]


def _migrate_version_4(document: dict[str, Any], arrays: ArrayList) -> None:
    """Upgrade `document` from version 4 to 5, which adds time zones, level shifts and bias correction.

    `arrays` is unchanged.
    """
    for model in document["models"]:
        history = model["past"]
        for schema in [model["schema"], *([history["schema"]] if history else [])]:
            for column_format in [*schema["columns"]["notation"]["values"], schema["target_notation"]]:
                column_format |= {"compact_dates": False, "time_zone": None, "utc": True}  # version 4 always uses UTC
        if history:
            history["series"]["has_local_column"] = False
            del history["series"]["keep_extremes"]  # applies only to training
            history["level_shift"] = None
        model["envelope"] = None
        model["record"] |= {"bias_correction": 0.0, "downweighted_rows": 0}
        if model["record"]["tuning"]:
            model["record"]["tuning"] |= {"nested": False, "bias": None}
        if model["band"]:
            model["band"] |= {"min_width": 0.0, "widens_outside": False}


# Keyed by the source version of each migration.
MIGRATIONS: dict[int, Migration] = {
    1: _migrate_version_1,
    2: _migrate_version_2,
    3: _migrate_version_3,
    4: _migrate_version_4,
}


def migrate_document(document: dict[str, Any], arrays: ArrayList, source_version: int, target_version: int) -> None:
    """Upgrade `document` and `arrays` in place from `source_version` to `target_version`."""
    for version in range(source_version, target_version):
        MIGRATIONS[version](document, arrays)
