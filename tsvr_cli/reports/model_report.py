"""The reports of the `fit` and `inspect` commands."""

import re

from tsvr_cli.inspection.coefficients import LinearEquation, extract_linear_equation
from tsvr_cli.io.parsing.raw_column import format_typed_value
from tsvr_cli.kernels.families import get_kernel_family
from tsvr_cli.metrics import MAE, METRICS, Metric
from tsvr_cli.model.model import Model, TuningRecord
from tsvr_cli.names import DEFAULT_ALGORITHM
from tsvr_cli.reports.document import Report, ReportTable, format_duration, format_number, format_ratio
from tsvr_cli.reports.notes import format_bounds
from tsvr_cli.reports.parameters import format_hyperparameters
from tsvr_cli.text import format_count, format_list

MAX_BASELINE_ERROR_RATIO = 0.99  # a higher ratio of the model's error to that of predicting the mean is reported
MIN_REPORTED_BIAS_RATIO = 0.05  # relative to the RMSE; a reported bias must also exceed three standard errors
MAX_DOMINANT_ERROR_FRACTION = 0.99  # if outliers cause this much of the error, the score is uninformative for the rest
COEFFICIENT_UNIT_SUFFIXES = {"date": " (per day since 1970)", "time": " (per hour)", "boolean": " (if true)"}

# Regular expression substitutions that expand the short strings in a model file for display, applied in order.
VALIDATION_SCHEME_SUBSTITUTIONS = (
    (r"^nested, (\d+) folds", r"nested \1-fold cross-validation"),
    (r"^(\d+) of (\d+) folds", r"the search evaluated \1 of its \2 cross-validation folds"),
    (r"^([\d,]+ folds?)", r"cross-validation with \1"),
    (r"^leave-one-out", "leave-one-out cross-validation"),
    (r" on ([\d,]+) sampled rows$", r", on a sample of \1 rows"),
)
REPRESENTATION_SUBSTITUTIONS = (
    (r"^exact kernel", "exact kernel matrix"),
    (r"^([\d,]+ landmarks)", r"Nyström approximation with \1"),
    (r", on cuda$", ", on the GPU"),
    (r", on cpu$", ", on the CPU, because its solver does not run on a GPU"),
    (r"exact cells", "exact diagonal blocks"),
    (r"^every kernel column", "all kernel matrix columns as features"),
    (r"kernel columns", "kernel matrix columns as features"),
    (r"^linear, sparse$", "linear (sparse features)"),
    (r"^linear, in the row space$", "linear (solved in the row space of the feature matrix)"),
)


def build_fit_report(model: Model, should_suggest_kernel: bool) -> Report:
    """Build the report of `tsvr fit` for `model`.

    `should_suggest_kernel` adds a remark that recommends a nonlinear kernel.
    """
    record, remarks = _serialize_model(model), _format_remarks(model)
    scalar_fields = {key: value for key, value in record.items() if not isinstance(value, dict | list)}
    if should_suggest_kernel:
        remarks.append(
            "The residuals show a nonlinear pattern that a linear model cannot fit; "
            "--kernel learned is likely to give a substantially lower error."
        )
    return Report(
        [_build_summary_table(model)], record | {"remarks": remarks}, [scalar_fields | model.record.params], remarks
    )


def build_inspect_report(model: Model, importances: dict[str, float]) -> Report:
    """Build the report of `tsvr inspect` for `model`.

    `importances` maps each feature to its fraction of the total importance.
    """
    record = _serialize_model(model) | {"importance": importances}
    tables = [
        _build_summary_table(model),
        ReportTable(
            "Feature importance (percentage of the total)",
            ["feature", "importance"],
            "lr",
            [[name, f"{importance:.1%}"] for name, importance in importances.items()],
            "importance",
        ),
    ]
    terms: dict[str, dict[str, object]] = {name: {"importance": importance} for name, importance in importances.items()}
    intercept_rows = []
    if linear_equation := extract_linear_equation(model):
        record |= {
            "intercept": linear_equation.intercept,
            "coefficients": linear_equation.coefficients,
            "if_gap": linear_equation.missing_terms,
            "if_unseen": linear_equation.unseen_terms,
        }
        tables.append(_build_equation_table(model, linear_equation))
        for key, values in (
            ("coefficient", linear_equation.coefficients),
            ("if_gap", linear_equation.missing_terms),
            ("if_unseen", linear_equation.unseen_terms),
        ):
            for name, value in values.items():
                terms.setdefault(name, {})[key] = value
        intercept_rows = [{"term": "(intercept)", "coefficient": linear_equation.intercept}]
    term_rows = [{"term": name, **values} for name, values in terms.items()]
    return Report(tables, record, [*term_rows, *intercept_rows], _format_remarks(model))


def _build_equation_table(model: Model, linear_equation: LinearEquation) -> ReportTable:
    """Build the table of the coefficients in `linear_equation` of `model`, with the term for each missing value."""
    rows = []
    for column in model.schema.columns:
        name, missing_term = column.name, f"{linear_equation.missing_terms[column.name]:.9g}"
        if column.kind == "category":
            category_terms = (
                term for category in column.categories if (term := f"{name}={category}") in linear_equation.coefficients
            )
            rows += [[term, f"{linear_equation.coefficients[term]:.9g}", ""] for term in category_terms]
            rows.append([f"{name}: unseen category", f"{linear_equation.unseen_terms[name]:.9g}", missing_term])
        else:
            rows.append(
                [
                    name + COEFFICIENT_UNIT_SUFFIXES.get(column.kind, ""),
                    f"{linear_equation.coefficients[name]:.9g}",
                    missing_term,
                ]
            )
            if column.kind == "date":
                rows += [
                    [term, f"{coefficient:.9g}", ""]
                    for term, coefficient in linear_equation.coefficients.items()
                    if term.startswith(f"{name}: ")
                ]
    rows.append(["(intercept)", f"{linear_equation.intercept:.9g}", ""])
    response_name = f"the logarithm of {model.schema.target_name}" if model.is_logarithmic else model.schema.target_name
    return ReportTable(f"Equation for {response_name}", ["term", "coefficient", "term if missing"], "lrr", rows)


def _serialize_model(model: Model) -> dict[str, object]:
    record, tuning, series = model.record, model.record.tuning, model.history.series if model.history else None
    return {
        "algo": record.algorithm_name,
        "title": record.title,
        "kernel": record.kernel_name,
        "params": record.params,
        "dataset": record.dataset_name,
        "rows": record.row_count,
        "weighted": record.is_weighted,
        "route": record.representation,
        "exact": record.is_exact,
        "solver": record.solver,
        "duality_gap": record.duality_gap,
        "gap_tolerance": record.gap_tolerance,
        "support_vectors": record.support_vector_count,
        "fit_seconds": record.fit_seconds,
        "tune_seconds": record.tune_seconds,
        "tuning": _serialize_tuning(tuning) if tuning else None,
        "version": record.version,
        "seed": record.seed,
        "bias_correction": record.bias_correction,
        "downweighted_rows": record.downweighted_row_count,
        "target": model.schema.target_name,
        "inputs": [column.name for column in model.schema.columns],
        "transform": "log" if model.is_logarithmic else "none",
        "least_prediction": float(model.prediction_bounds[0]),
        "greatest_prediction": float(model.prediction_bounds[1]),
        "scaled": model.encoder.should_standardize,
        "cv_rmse": tuning.rmse if tuning else None,
        "cv_mae": tuning.mae if tuning else None,
        "bias": tuning.bias if tuning else None,
        "r2": tuning.r2 if tuning else None,
        "interval": model.interval.level if model.interval else None,
        **({"lags": series.lags, "step": str(series.frequency), "season": series.seasonal_period} if series else {}),
    }


def _serialize_tuning(tuning: TuningRecord) -> dict[str, object]:
    return {
        "searched": tuning.searched_names,
        "candidates": tuning.candidate_count,
        "rmse": tuning.rmse,
        "scheme": tuning.scheme,
        "nested": tuning.is_nested,
        "edges": tuning.boundary_names,
        "metric": tuning.metric,
        "mae": tuning.mae,
        "r2": tuning.r2,
        "of_the_mean": tuning.baseline_score,
        "bias": tuning.bias,
        "tried": tuning.evaluated_values,
        "scores": tuning.candidate_scores,
        "dominant_rows": tuning.dominant_row_labels,
        "dominant_share": tuning.dominant_fraction,
    }


def _apply_substitutions(text: str, substitutions: tuple[tuple[str, str], ...]) -> str:
    """Apply each (pattern, replacement) pair in `substitutions` to `text`, in order."""
    for pattern, replacement in substitutions:
        text = re.sub(pattern, replacement, text)
    return text


def _build_summary_table(model: Model) -> ReportTable:
    """Build the two-column table of the training data, hyperparameters, scores and solver of `model`."""
    record, tuning = model.record, model.record.tuning
    row_count_text = format_count(record.row_count, "weighted row" if record.is_weighted else "row")
    representation = _apply_substitutions(record.representation, REPRESENTATION_SUBSTITUTIONS)
    rows = [
        [
            "Training data",
            f"{record.dataset_name}: {row_count_text}, {format_count(len(model.schema.columns), 'feature')}",
        ],
        [
            "Kernel",
            representation
            if get_kernel_family(record.kernel_name).is_linear
            else f"{record.kernel_name} ({representation})",
        ],
        [
            "Hyperparameters",
            format_hyperparameters(record.algorithm_name, record.params)
            if model.encoder.should_standardize
            else f"{format_hyperparameters(record.algorithm_name, record.params)}, on unscaled data",
        ],
    ]
    if history := model.history:
        end_time = format_typed_value(history.schema.columns[history.series.time_column_index].kind, history.last_time)
        rows.append(
            [
                "Time series",
                f"time step {history.series.frequency}, ending at {end_time}; lags {history.series.formatted_lags}",
            ]
        )
        if shift := history.level_shift:
            shift_text = (
                f"by a factor of {shift.magnitude:.4g}" if shift.is_multiplicative else f"by {shift.magnitude:+.4g}"
            )
            step_count_text = format_count(history.stop_step - shift.step, "step")
            rows.append(["Level shift", f"{shift_text} in the last {step_count_text}; forecasts use the new level"])
    if record.downweighted_row_count:
        rows.append(
            [
                "Outliers",
                f"{format_count(record.downweighted_row_count, 'row')} downweighted (--keep-extremes disables this)",
            ]
        )
    if record.bias_correction:
        rows.append(["Bias correction", f"{record.bias_correction:+.4g}, added so that predictions estimate the mean"])
    if model.is_logarithmic:
        rows.append(["Target", "log-transformed for fitting; predictions and errors are in the original units"])
    if bounds_text := format_bounds(model.prediction_bounds):
        rows.append(["Predictions", f"clipped to {bounds_text}"])
    if tuning:
        candidates_text = f"{format_count(tuning.candidate_count, 'candidate')} for {', '.join(tuning.searched_names)}"
        seed_text = "" if record.seed is None else f", seed {record.seed}"
        scheme = _apply_substitutions(tuning.scheme, VALIDATION_SCHEME_SUBSTITUTIONS)
        rows += [
            ["Search", f"{candidates_text} in {format_duration(record.tune_seconds)}{seed_text}"],
            ["CV RMSE", f"{format_number(tuning.rmse)} ({scheme}{', one step ahead' if model.history else ''})"],
        ]
        if tuning.metric == "mae":
            rows.append(["CV MAE", f"{format_number(tuning.mae, tuning.rmse)} (the metric that the search minimized)"])
        elif tuning.metric not in METRICS:
            rows.append(["Search metric", f"{tuning.metric} loss at the fitted quantile"])
        if tuning.r2 is not None:
            rows.append(["CV R²", format_ratio(tuning.r2)])
        if tuning.bias is not None:
            rows.append(["CV bias", f"{format_number(tuning.bias, tuning.rmse)} (mean of predicted - actual)"])
    rows += [
        ["Support vectors", f"{record.support_vector_count:,}"],
        ["Solver", f"{record.solver}, {format_duration(record.fit_seconds)}"],
        ["Duality gap", f"{record.duality_gap:.1e} (relative; tolerance {record.gap_tolerance:.0e})"],
    ]
    if model.interval:
        rows.append(
            [
                "Interval",
                f"{model.interval.level * 100:g}% coverage, calibrated on {model.interval.calibration_row_count:,} "
                "held-out rows",
            ]
        )
    return ReportTable(f"{record.title} model of {model.schema.target_name}", ["", ""], "ll", rows)


def _format_remarks(model: Model) -> list[str]:
    """Return the warnings that apply to the cross-validation scores and the hyperparameter search of `model`."""
    tuning = model.record.tuning
    if not tuning:
        return [
            "No hyperparameters were searched, so the prediction error was not estimated; run tsvr cv to estimate it."
        ]
    remarks = []
    if not tuning.is_nested:
        remarks.append(
            "The CV scores may be optimistic, because the same rows were used to select the hyperparameters; "
            "run tsvr cv for the nested cross-validation error."
        )
    if (
        tuning.metric in METRICS
        and tuning.baseline_score
        and tuning.dominant_fraction < MAX_DOMINANT_ERROR_FRACTION
        and (error_ratio := getattr(tuning, tuning.metric) / tuning.baseline_score) > MAX_BASELINE_ERROR_RATIO
    ):
        remarks.append(
            f"The model is {'no' if error_ratio >= 1 else 'only marginally'} better than predicting the mean."
        )
    is_biased = abs(tuning.bias or 0) > tuning.rmse * max(MIN_REPORTED_BIAS_RATIO, 3 / model.record.row_count**0.5)
    if is_biased and tuning.metric == "rmse" and model.record.algorithm_name != DEFAULT_ALGORITHM and not model.history:
        remarks.append(f"The predictions are biased; to estimate the mean, use --algo {DEFAULT_ALGORITHM}.")
    if tuning.dominant_row_labels:
        remarks.append(
            format_dominant_rows_remark(
                tuning.dominant_row_labels, tuning.dominant_fraction, METRICS.get(tuning.metric, MAE)
            )
        )
    return [*remarks, format_boundary_remark(tuning.boundary_names)] if tuning.boundary_names else remarks


def format_dominant_rows_remark(row_locations: tuple[str, ...], error_fraction: float, metric: Metric) -> str:
    """Return a remark that the rows at `row_locations` account for `error_fraction` of the loss of `metric`."""
    loss_name = "squared error" if metric.power == 2 else "absolute error"
    return (
        f"{error_fraction:.0%} of the total {loss_name} comes from {format_list(row_locations)}; "
        f"check {'that row' if len(row_locations) == 1 else 'those rows'} for invalid data."
    )


def format_boundary_remark(parameter_names: tuple[str, ...]) -> str:
    """Return a remark that the selected values of `parameter_names` are on the boundary of their search ranges."""
    return (
        f"The selected value of {' and of '.join(parameter_names)} is at the boundary of its search range, where the "
        "error is still decreasing; extend the range with -p."
    )
