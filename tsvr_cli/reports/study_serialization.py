"""Serialization of a study to the built-in types that the JSON and CSV renderers accept."""

import platform

import numpy as np

from tsvr_cli import __version__
from tsvr_cli.evaluation.results import FoldResult, Result, Study
from tsvr_cli.metrics import Scores
from tsvr_cli.reports.parameters import format_hyperparameters
from tsvr_cli.reports.rank_report import serialize_ranking


def serialize_study(study: Study, should_include_versions: bool) -> dict[str, object]:
    """Return the JSON record of `study`. Library versions are looked up only if `should_include_versions` is true."""
    plan = study.plan
    record: dict[str, object] = {
        "folds": plan.folds,
        "repeats": plan.repeat_count,
        "seed": plan.seed,
        "protocol": plan.protocol,
        "split": plan.split_description,
        "metric": plan.metric,
        "holdout": plan.holdout_fraction,
        "tested_apart": plan.has_test_file,
        "contaminate": plan.contamination_fractions,
        "contaminate_with": str(plan.contamination_noise) if plan.contamination_fractions else None,
        "against": plan.control_name,
        "gap": plan.gap,
        "horizon": plan.horizon,
        "optimistic": study.plan.protocol == "paper",
        "options": study.options,
        "versions": _get_versions() if should_include_versions else {},
        "datasets": [
            {
                "name": source.name,
                "sha256": source.sha256,
                "target": source.data.schema.target_name if source.data else None,
                "inputs": len(source.data.schema.columns) if source.data else None,
                "test_rows": source.test_row_count or None,
                "error": source.error,
            }
            for source in {source.name: source for source in study.sources}.values()
        ],
        "results": [
            _serialize_result(study, result)
            | {
                "title": result.title,
                "departures": result.paper_deviations,
                "grid": result.param_grid,
                **({"rmse_by_step": result.rmse_by_step} if study.plan.horizon else {}),
                "folds": [_serialize_fold(study, fold) for fold in result.folds],
            }
            for result in study.results
        ],
    }
    return record | (serialize_ranking(study.ranking) if study.ranking else {})


def build_csv_rows(study: Study) -> list[dict[str, object]]:
    """Return one CSV row for each result of `study`."""
    return [
        _serialize_result(study, result)
        | {
            "params": format_hyperparameters(result.algorithm_name, result.modal_params, 12),
            "protocol": study.plan.protocol,
        }
        for result in study.results
    ]


def _get_versions() -> dict[str, str]:
    """Return the versions of tsvr, Python and the libraries on which the results depend."""
    from importlib.metadata import version

    library_versions = {name: version(name) for name in ("scipy", "quadprog", "pyarrow")}
    return {"tsvr": __version__, "python": platform.python_version(), "numpy": np.__version__, **library_versions}


def serialize_scores(scores: Scores | None, has_interval: bool) -> dict[str, object]:
    """Return `scores` by JSON key, including the coverage and the width if `has_interval`.

    If `scores` is None because the model failed, every value is None.
    """
    record: dict[str, object] = {
        "rmse": scores and scores.rmse,
        "mae": scores and scores.mae,
        "r2": scores and scores.r2,
        "sse_sst": scores and scores.sse_sst,
        "ssr_sst": scores and scores.ssr_sst,
        "bias": scores and scores.bias,
    }
    return record | ({"coverage": scores and scores.coverage, "width": scores and scores.width} if has_interval else {})


def _serialize_result(study: Study, result: Result) -> dict[str, object]:
    return {
        "dataset": result.source.name,
        **({"target": result.source.target_name} if any(source.target_name for source in study.sources) else {}),
        "rows": result.source.row_count or None,
        "algo": result.algorithm_name,
        "kernel": result.kernel_name,
        **serialize_scores(result.scores, bool(study.options["interval"])),
        "rmse_sd": result.compute_score_std("rmse"),
        "mae_sd": result.compute_score_std("mae"),
        "support_vectors": result.compute_fold_mean("support_vector_count"),
        "fit_seconds": result.compute_fold_mean("fit_seconds"),
        "tune_seconds": result.compute_fold_mean("tune_seconds"),
        "duality_gap": max((fold.duality_gap for fold in result.folds if fold.duality_gap is not None), default=None),
        "params": result.modal_params,
        "best": result.is_best,
        "p_against_best": result.p_value_against_best,
        "error": result.error,
        **({"contamination": result.source.contamination_fraction} if study.plan.contamination_fractions else {}),
    }


def _serialize_fold(study: Study, fold: FoldResult) -> dict[str, object]:
    return {
        "repeat": fold.split.repeat_index + 1,
        "train_rows": fold.training_row_count,
        "test_rows": len(fold.split.test_indices),
        "params": fold.params,
        **serialize_scores(fold.scores, bool(study.options["interval"])),
        "clip": list(fold.bounds),
        "support_vectors": fold.support_vector_count,
        "fit_seconds": fold.fit_seconds,
        "tune_seconds": fold.tune_seconds,
        "duality_gap": fold.duality_gap,
        "route": fold.representation,
        "edges": fold.boundary_params,
        "candidates": fold.candidates,
        "clipped_rows": fold.clipped_row_count,
        "damped_rows": fold.damped_row_count,
    }
