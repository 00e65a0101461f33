"""Declarations of the options and arguments that commands share.

Related options are fields of a dataclass, which `expand_option_groups` adds to a command. This module must not import
numpy. Typer reads the aliases at run time, so they are not `type` statements. Shell completion uses the first
sentence of each help text as the description of the option.
"""

import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass, fields, is_dataclass
from functools import wraps
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option

from tsvr_cli.errors import UsageError
from tsvr_cli.names import ALGORITHMS, DEFAULT_KERNEL, KERNELS, MAX_LAG_COUNT, MAX_TIME_STEPS, NOISE_KINDS

# Values that shell completion offers for the options whose type is not a Literal.
COMPLETION_CHOICES = {
    "--algo": ALGORITHMS,
    "--kernel": KERNELS,
    "--clip": ("auto", "none"),
    "--date-order": ("dmy", "mdy"),
    "--folds": ("5", "10", "loo"),
}
ROW_SUFFIXES_HELP = "The file extension selects the format, such as .csv, .tsv, .jsonl, .parquet, .xlsx or .csv.gz."

StringList = list[str] | None
ReportFormat = Literal["table", "json", "csv", "markdown", "latex"]
KernelForm = Literal["features", "columns"]
SolverName = Literal["auto", "quadprog"]
SearchStrategy = Literal["auto", "grid"]
Device = Literal["cpu", "cuda"]
EvaluationProtocol = Literal["nested", "paper"]
TargetTransform = Literal["auto", "log", "none"]
InvalidValuePolicy = Literal["stop", "gap"]
MetricName = Literal["rmse", "mae"]


def make_output_option(help_text: str) -> Any:
    return Option("--output", "-o", metavar="FILE", help=help_text)


def make_plot_option(subject: str) -> Any:
    """Return the --plot option. `subject` describes the figure in the help text."""
    return Option("--plot", metavar="FILE", help=f"Plot {subject}. FILE must end in .png, .svg, .pdf or .eps.")


def make_horizon_option(help_text: str) -> Any:
    return Option("--horizon", min=1, max=MAX_TIME_STEPS, metavar="N", help=help_text)


DataArgument = Annotated[
    str, Argument(metavar="DATA", help="Data file. Reads stdin if DATA is - or omitted.", show_default=False)
]
ModelArgument = Annotated[Path, Argument(metavar="MODEL", help="Model file saved by tsvr fit.", show_default=False)]
AlgorithmOption = Annotated[
    str,
    Option(
        "--algo",
        "-a",
        metavar="NAME",
        help=f"Regression algorithm. One of {', '.join(ALGORITHMS)}, or a .py file that defines an algorithm. "
        "The compare command accepts a comma-separated list.",
    ),
]
ReportFormatOption = Annotated[
    ReportFormat,
    Option(
        "--format",
        "-f",
        metavar="NAME",
        case_sensitive=False,
        help="Report format. One of table, json, csv, markdown or latex.",
    ),
]
WeightsOption = Annotated[str | None, Option("--weights", metavar="COL", help="Column of sample weights.")]
SeedOption = Annotated[int, Option("--seed", min=0, metavar="N", help="Random seed.")]
ReferenceModelOption = Annotated[
    str | None,
    Option(
        "--against",
        metavar="MODEL",
        help="Reference model for the Wilcoxon signed-rank tests across data sets. Default: the first model.",
    ),
]
FigureOption = Annotated[
    Literal["auto", "curves", "surface"],
    Option(
        "--figure",
        metavar="NAME",
        help="Figure type for --plot. auto: the default figure of the command. curves: the fitted functions, for data "
        "with one feature. surface: the validation error over two hyperparameters.",
    ),
]
RowOutputOption = Annotated[Path | None, make_output_option(f"Write to FILE instead of stdout. {ROW_SUFFIXES_HELP}")]
RowFormatOption = Annotated[
    Literal["csv", "jsonl"] | None,
    Option(
        "--format",
        "-f",
        metavar="NAME",
        case_sensitive=False,
        help="Output format. Either csv, or jsonl for one JSON object per row. Default: inferred from the extension "
        "of --output, otherwise csv.",
    ),
]
PassthroughColumnsOption = Annotated[
    StringList, Option("--keep", metavar="COLS", help="Copy these columns from DATA to the output.")
]
ModelTargetsOption = Annotated[
    StringList,
    Option("--target", "-t", metavar="COLS", help="Targets to select from a multi-target model. Default: all."),
]


@dataclass(frozen=True)
class ModelOptions:
    """Options that configure the model and its hyperparameter search."""

    param_specs: Annotated[
        StringList,
        Option(
            "--param",
            "-p",
            metavar="NAME=VALUES",
            help="Fix a hyperparameter or list the values to search. c=2 fixes c; c=0.1,1,10 searches a list; "
            "c=2^-8..2^8 searches powers of 2; tbsvr.c=2 applies to one algorithm only. Unspecified hyperparameters "
            "are tuned automatically. Repeatable.",
        ),
    ] = None
    kernel: Annotated[
        str,
        Option(
            "--kernel",
            "-k",
            metavar="NAME",
            help=f"Kernel function. One of {', '.join(KERNELS)}. The learned kernel is optimized on the training data, "
            "and is usually the most accurate. The compare command accepts a comma-separated list.",
        ),
    ] = DEFAULT_KERNEL
    kernel_form: Annotated[
        KernelForm,
        Option(
            metavar="NAME",
            help="Formulation of a nonlinear kernel model. features: use the kernel feature map, which regularizes the "
            "RKHS norm. columns: use the columns of the kernel matrix as features, as many twin SVR papers do.",
        ),
    ] = "features"
    landmark_count: Annotated[
        int | None,
        Option(
            "--landmarks",
            min=1,
            metavar="N",
            help="Approximate the kernel with N training rows as Nyström landmarks. If N is at least the row count, "
            "the kernel is exact. Default: the exact kernel for small data sets; otherwise chosen automatically from "
            "the approximation error, the estimated fit time and --memory.",
        ),
    ] = None
    solver: Annotated[
        SolverName,
        Option(
            metavar="NAME",
            help="Optimization method. auto: the fastest exact solver for the problem. quadprog: solve the dual "
            "quadratic program, as the original papers do.",
        ),
    ] = "auto"
    is_scaling_disabled: Annotated[
        bool, Option("--no-scale", help="Do not standardize the features and the target.")
    ] = False
    transform: Annotated[
        TargetTransform,
        Option(
            metavar="NAME",
            help="Target transformation. log: fit the logarithm of a positive target, and predict in the original "
            "units. none: no transformation. auto: use log only with --kernel learned, if it lowers the validation "
            "error.",
        ),
    ] = "auto"
    clip: Annotated[
        str,
        Option(
            metavar="LOW:HIGH",
            help="Clip predictions and intervals to a range. Either bound may be omitted, as in 0:100, 0: or :100. "
            "none: do not clip. auto: clip at 0 if no training target is negative but held-out predictions are.",
        ),
    ] = "auto"
    interval_coverage: Annotated[
        float | None,
        Option(
            "--interval",
            metavar="LEVEL",
            help="Calibrate a conformal prediction interval with this coverage, such as 0.9.",
        ),
    ] = None
    search_strategy: Annotated[
        SearchStrategy,
        Option(
            "--search",
            metavar="NAME",
            help="Hyperparameter search strategy. auto: pattern search. grid: exhaustive grid search, which is slower.",
        ),
    ] = "auto"
    metric: Annotated[
        MetricName,
        Option(metavar="NAME", case_sensitive=False, help="Error metric for tuning and ranking. Either rmse or mae."),
    ] = "rmse"


@dataclass(frozen=True)
class ColumnOptions:
    """Options that assign roles to the columns of the training data."""

    target_columns: Annotated[
        StringList,
        Option(
            "--target",
            "-t",
            metavar="COLS",
            help="Columns to predict. COLS is a comma-separated list of names, 1-based positions, ranges such as "
            "first:last, or patterns such as x_*. Default: the last column.",
        ),
    ] = None
    dropped_columns: Annotated[
        StringList, Option("--drop", metavar="COLS", help="Exclude these columns from the features.")
    ] = None
    feature_columns: Annotated[
        StringList, Option("--features", metavar="COLS", help="Use only these columns as features.")
    ] = None
    categorical_columns: Annotated[
        StringList, Option("--categorical", metavar="COLS", help="Treat these columns as categorical.")
    ] = None
    weight_column: WeightsOption = None
    group_column: Annotated[
        str | None,
        Option("--group", metavar="COL", help="Assign rows with the same value in this column to the same fold."),
    ] = None
    order_column: Annotated[
        str | None,
        Option(
            "--order",
            metavar="COL",
            help="Column that orders the rows in time. Selects expanding-window cross-validation, in which the "
            "training rows always precede the test rows.",
        ),
    ] = None
    gap_row_count: Annotated[
        int,
        Option(
            "--gap",
            min=0,
            max=MAX_TIME_STEPS,
            metavar="N",
            help="Exclude the N rows before each test fold from training. Requires --order.",
        ),
    ] = 0
    lag_spec: Annotated[
        str | None,
        Option(
            "--lags",
            metavar="STEPS",
            help="Add lagged values of the target as features. STEPS is a list of lags and ranges, such as 1..7,14, or "
            "auto to derive the lags from the seasonal period. Requires --order.",
        ),
    ] = None
    horizon: Annotated[
        int | None,
        make_horizon_option(
            "Forecast horizon in time steps, for cross-validation and prediction intervals. Requires --order, and "
            "makes auto the default for --lags. Default: 1."
        ),
    ] = None
    seasonal_period: Annotated[
        int | None,
        Option(
            "--season",
            min=1,
            max=MAX_TIME_STEPS,
            metavar="N",
            help="Seasonal period in time steps, such as 12 for monthly data. Requires --order, and makes auto the "
            "default for --lags. Default: inferred from the dates.",
        ),
    ] = None
    should_keep_outliers: Annotated[
        bool,
        Option(
            "--keep-extremes",
            help="Keep outliers in the training data. Also accept values that look like missing-value codes, such as "
            "-999.",
        ),
    ] = False

    def __post_init__(self) -> None:
        series_options = {
            "--gap": self.gap_row_count,
            "--lags": self.lag_spec is not None,
            "--horizon": self.horizon,
            "--season": self.seasonal_period,
        }
        if not self.order_column and (specified_options := [name for name, value in series_options.items() if value]):
            raise UsageError(f"{specified_options[0]} requires a column that orders the rows; add --order COL")

    @property
    def lags(self) -> tuple[int, ...] | None:
        """The sorted lags of --lags: an empty tuple for `auto`, and None if the option is absent."""
        if self.lag_spec is None or self.lag_spec.strip().lower() == "auto":
            return None if self.lag_spec is None else ()
        matches = [
            re.fullmatch(r" *([1-9]\d{0,5})(?: *(?:\.\.|[-:]) *([1-9]\d{0,5}))? *", item)
            for item in self.lag_spec.split(",")
        ]
        lag_ranges = [range(int(match[1]), int(match[2] or match[1]) + 1) if match else range(0) for match in matches]
        if not all(lag_ranges) or sum(map(len, lag_ranges)) > MAX_LAG_COUNT:
            raise UsageError(
                f"--lags must be auto or a list of at most {MAX_LAG_COUNT:,} positive integers, such as 1..7 or "
                f"1,2,12, not {self.lag_spec!r}"
            )
        return tuple(sorted({lag for lag_range in lag_ranges for lag in lag_range}))


@dataclass(frozen=True)
class FileOptions:
    """Options that override the detected format of a data file."""

    delimiter: Annotated[
        str | None,
        Option(metavar="CHAR", help="Field delimiter. A single character, tab or space. Default: detected."),
    ] = None
    decimal_separator: Annotated[
        str | None,
        Option("--decimal", metavar="CHAR", help="Decimal separator. Either '.' or ','. Default: detected."),
    ] = None
    has_header: Annotated[
        bool | None,
        Option(
            "--header/--no-header",
            help="Whether the first row contains column names. Default: detected.",
            show_default=False,
        ),
    ] = None
    header_row: Annotated[
        int | None,
        Option(min=1, metavar="N", help="Number of the line or worksheet row that contains the column names."),
    ] = None
    encoding: Annotated[
        str | None, Option(metavar="NAME", help="Text encoding, such as cp1251. Default: detected.")
    ] = None
    missing_tokens: Annotated[
        StringList, Option("--na", metavar="TEXT", help="Also read TEXT as a missing value. Repeatable.")
    ] = None
    sheet: Annotated[
        str | None, Option(metavar="NAME", help="Worksheet to read from a workbook, by name or 1-based position.")
    ] = None
    date_order: Annotated[
        str | None,
        Option(
            metavar="ORDER",
            help="Order of day and month in ambiguous dates such as 01/02/2024. Either dmy (day first) or mdy (month "
            "first).",
        ),
    ] = None
    invalid_value_policy: Annotated[
        InvalidValuePolicy,
        Option(
            "--strays",
            metavar="RULE",
            case_sensitive=False,
            help="How to handle unparsable text in a numeric, date or time column. stop: report an error. gap: read "
            "it as a missing value.",
        ),
    ] = "stop"


@dataclass(frozen=True)
class FoldOptions:
    """Options that define the cross-validation splits."""

    fold_spec: Annotated[
        str | None,
        Option(
            "--folds",
            metavar="N",
            help="Number of cross-validation folds, or loo for leave-one-out. In fit, the folds select the "
            "hyperparameters; in cv and compare, they estimate the error. Default: 5, but fit uses leave-one-out if "
            "it can be computed in closed form, as for lstsvr.",
        ),
    ] = None
    repeat_count: Annotated[
        int,
        Option("--repeats", min=1, metavar="N", help="Run the cross-validation N times, with different random splits."),
    ] = 1
    seed: SeedOption = 0

    @property
    def fold_count(self) -> int | Literal["loo"] | None:
        """The parsed value of --folds, or None if the option is absent."""
        if self.fold_spec is None:
            return None
        if self.fold_spec.lower() == "loo":
            return "loo"
        if not re.fullmatch(r"[0-9]{1,9}", self.fold_spec) or int(self.fold_spec) < 2:
            raise UsageError(f"--folds must be an integer >= 2 or loo, not {self.fold_spec!r}")
        return int(self.fold_spec)


@dataclass(frozen=True)
class StudyOptions:
    """Options for the evaluation protocol and the outputs of `cv` and `compare`."""

    protocol: Annotated[
        EvaluationProtocol,
        Option(
            metavar="NAME",
            help="Evaluation protocol. nested: tune the hyperparameters on the training rows of each fold. paper: "
            "report the cross-validation error of the best grid point, which is optimistically biased.",
        ),
    ] = "nested"
    test_paths: Annotated[
        StringList,
        Option(
            "--test",
            metavar="FILE",
            help="Evaluate on this test set instead of cross-validating. Give it once per data file.",
        ),
    ] = None
    holdout_fraction: Annotated[
        float | None,
        Option(
            "--holdout",
            metavar="FRACTION",
            help="Evaluate on this held-out fraction of the rows, such as 0.2, instead of cross-validating.",
        ),
    ] = None
    contamination_spec: Annotated[
        str | None,
        Option(
            "--contaminate",
            metavar="FRACTION",
            help="Add noise to this fraction of the training targets, to measure robustness. Test rows are unchanged. "
            "Accepts a comma-separated list, such as 0,0.1,0.2.",
        ),
    ] = None
    noise_spec: Annotated[
        str | None,
        Option(
            "--contaminate-with",
            metavar="KIND:SIZE",
            help=f"Noise distribution for --contaminate. KIND is one of {', '.join(NOISE_KINDS)}. SIZE is the scale, "
            "in standard deviations of the target. Default: outliers:3.",
        ),
    ] = None
    reference_model: ReferenceModelOption = None
    report_format: ReportFormatOption = "table"
    plot_path: Annotated[
        Path | None,
        make_plot_option("predicted against actual values (cv), or the fold errors or mean ranks (compare)"),
    ] = None
    figure_type: FigureOption = "auto"
    predictions_path: Annotated[
        Path | None,
        Option("--predictions", metavar="FILE", help=f"Write the held-out predictions to FILE. {ROW_SUFFIXES_HELP}"),
    ] = None
    cache_directory: Annotated[
        Path | None,
        Option("--cache", metavar="DIR", help="Cache completed folds in DIR, so that an interrupted run can resume."),
    ] = None
    scheduler_address: Annotated[
        str | None,
        Option("--scheduler", metavar="ADDRESS", help="Run the folds on the Dask cluster with this scheduler address."),
    ] = None


@dataclass(frozen=True)
class RunOptions:
    """Options for resource limits and verbosity."""

    job_count: Annotated[
        int | None, Option("--jobs", "-j", metavar="N", help="Number of CPU cores to use. Default: all.")
    ] = None
    memory_spec: Annotated[str, Option("--memory", metavar="SIZE", help="Memory budget, such as 500M or 8G.")] = "4G"
    device: Annotated[
        Device,
        Option(
            "--device",
            help="Where kernel models are fitted and evaluated. cuda uses an NVIDIA GPU and always the exact kernel; "
            "it requires the gpu extra.",
        ),
    ] = "cpu"
    is_quiet: Annotated[bool, Option("--quiet", "-q", help="Do not print progress or notes to stderr.")] = False

    def __post_init__(self) -> None:
        if self.job_count is not None and self.job_count < 1 and self.job_count != -1:
            raise UsageError(f"--jobs must be 1 or more, or -1 for all cores, not {self.job_count}")

    @property
    def memory_bytes(self) -> int:
        """The parsed value of --memory. The suffixes K, M, G and T are powers of 1024."""
        match = re.fullmatch(r"(\d{1,15}(?:\.\d+)?) ?([kmgt]?)i?b?", self.memory_spec.strip().lower())
        if not match or not float(match[1]):
            raise UsageError(f"--memory must be a size such as 500M or 4G, not {self.memory_spec!r}")
        return int(float(match[1]) * 1024 ** " kmgt".index(match[2] or " "))


def expand_option_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Wrap `command` so that Typer treats each field of its dataclass parameters as an option.

    The wrapper constructs the dataclasses from the parsed values and passes them to `command`. Field names must be
    unique across the groups and the other parameters of `command`.
    """
    parameters = inspect.signature(command).parameters
    groups: dict[str, Any] = {
        name: parameter.annotation for name, parameter in parameters.items() if is_dataclass(parameter.annotation)
    }
    keyword_only = inspect.Parameter.KEYWORD_ONLY
    flat_parameters = [
        parameter.replace(kind=keyword_only) for name, parameter in parameters.items() if name not in groups
    ]
    flat_parameters += [
        inspect.Parameter(field.name, keyword_only, default=field.default, annotation=field.type)
        for group in groups.values()
        for field in fields(group)
    ]

    @wraps(command)
    def invoke_command(**values: Any) -> None:
        group_instances = {
            name: group(**{field.name: values.pop(field.name) for field in fields(group)})
            for name, group in groups.items()
        }
        command(**values, **group_instances)

    invoke_command.__signature__ = inspect.Signature(flat_parameters)  # type: ignore[attr-defined]
    invoke_command.__annotations__ = {parameter.name: parameter.annotation for parameter in flat_parameters}
    return invoke_command
