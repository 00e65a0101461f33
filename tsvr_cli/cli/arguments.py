"""Convert parsed option groups to the library's read options, data sets, models and fit configurations."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from tsvr_cli.cli.console import print_notes
from tsvr_cli.cli.options import ColumnOptions, FileOptions, FoldOptions, ModelOptions, RunOptions
from tsvr_cli.errors import TsvrError, UsageError
from tsvr_cli.names import BASELINES, normalize_name

if TYPE_CHECKING:
    from tsvr_cli.io.columns.training_data import TrainingFile
    from tsvr_cli.io.options import ReadOptions
    from tsvr_cli.model.model import ModelSet
    from tsvr_cli.training.config import FitConfig


def build_read_options(file_options: FileOptions, run_options: RunOptions) -> ReadOptions:
    from tsvr_cli.io.options import ReadOptions

    return ReadOptions(
        delimiter=file_options.delimiter,
        decimal=file_options.decimal_separator,
        header=file_options.has_header,
        header_row=file_options.header_row,
        encoding=file_options.encoding,
        na=tuple(file_options.missing_tokens or ()),
        sheet=file_options.sheet,
        date_order=file_options.date_order,
        strays=file_options.invalid_value_policy,
        memory=run_options.memory_bytes,
    )


def load_training_file(
    data_path: str, column_options: ColumnOptions, file_options: FileOptions, run_options: RunOptions
) -> TrainingFile:
    """Read one data set per target from `data_path`, and print the reader's notes unless `run_options.is_quiet`.

    `column_options` assigns the column roles, and `file_options` controls parsing. Raise TsvrError if a target is
    constant or, without --keep-extremes, a column contains a likely missing-value code.
    """
    import pyarrow

    from tsvr_cli.io.columns.diagnostics import check_missing_value_codes
    from tsvr_cli.io.columns.training_data import read_training_file
    from tsvr_cli.io.options import ColumnRoleOptions

    # Arrow's signal handlers start a permanent thread, which would prevent workers from forking.
    pyarrow.enable_signal_handlers(False)
    roles = ColumnRoleOptions(
        target=tuple(column_options.target_columns or ()),
        drop=tuple(column_options.dropped_columns or ()),
        features=tuple(column_options.feature_columns or ()),
        categorical=tuple(column_options.categorical_columns or ()),
        weights=column_options.weight_column,
        group=column_options.group_column,
        order=column_options.order_column,
        gap=column_options.gap_row_count,
        lags=column_options.lags,
        horizon=column_options.horizon,
        season=column_options.seasonal_period,
    )
    read_result = read_training_file(data_path, build_read_options(file_options, run_options), roles)
    print_notes(read_result.notes, run_options.is_quiet)
    for dataset in read_result.datasets:
        if dataset.target.min() == dataset.target.max():
            raise TsvrError(
                f"the target {dataset.schema.target_name!r} of {dataset.name} is constant ({dataset.target[0]:g} in "
                "every row); select another column with --target"
            )
        if not column_options.should_keep_outliers:
            check_missing_value_codes(dataset)
    return read_result


def load_selected_models(model_path: Path, targets: list[str] | None, device: str = "cpu") -> ModelSet:
    """Load the models of `targets` from `model_path` onto `device`. All models are loaded if `targets` is empty."""
    from tsvr_cli.io.model_file.container import load_models
    from tsvr_cli.io.parsing.table import NameResolver

    models = load_models(model_path)
    target_indices = NameResolver(models.targets, "target").resolve_selectors("--target", targets or ())
    if target_indices:
        models = replace(models, models=tuple(models.models[i] for i in target_indices))
    return models.to_device(device)


def build_fit_configs(
    algorithm_spec: str,
    model_options: ModelOptions,
    fold_options: FoldOptions,
    run_options: RunOptions,
    is_comparison: bool,
) -> list[FitConfig]:
    """Return a configuration for each pair of an algorithm in the comma-separated `algorithm_spec` and a kernel.

    `model_options` lists the kernels and, with `fold_options` and `run_options`, supplies the other settings. An
    external estimator has one configuration, regardless of the kernels. Raise UsageError if there are multiple pairs
    and `is_comparison` is false.
    """
    from tsvr_cli.algorithms.base import ExternalEstimator
    from tsvr_cli.algorithms.registry import resolve_algorithm
    from tsvr_cli.kernels.families import LINEAR_KERNEL, get_kernel_family
    from tsvr_cli.metrics import METRICS
    from tsvr_cli.training.config import UNBOUNDED, FitConfig
    from tsvr_cli.training.memory import MemoryBudget
    from tsvr_cli.training.option_parser import apply_param_options, parse_clip

    names = [name for name in algorithm_spec.split(",") if name.strip().lower() not in BASELINES] or [algorithm_spec]
    algorithms = list(dict.fromkeys(map(resolve_algorithm, names)))
    if len({normalize_name(algorithm.name) for algorithm in algorithms}) < len(algorithms):
        raise UsageError("two algorithms in --algo have the same name; rename the .py file of one of them")
    external_estimators = [algorithm for algorithm in algorithms if isinstance(algorithm, ExternalEstimator)]
    kernels = dict.fromkeys(map(get_kernel_family, model_options.kernel.split(",")))
    if not is_comparison and len(algorithms) * len(kernels) > 1:
        raise UsageError("this command accepts only one --algo and one --kernel; use tsvr compare for several")
    if all(kernel.is_linear for kernel in kernels) and (
        model_options.landmark_count or model_options.kernel_form != "features"
    ):
        raise UsageError("--landmarks and --kernel-form require a nonlinear kernel, such as --kernel rbf")
    has_gpu_model = len(external_estimators) < len(algorithms) and not all(kernel.is_linear for kernel in kernels)
    clip_bounds = parse_clip(model_options.clip)
    base_configs = [
        FitConfig(
            algorithm,
            LINEAR_KERNEL if algorithm in external_estimators else kernel,
            kernel_form=model_options.kernel_form,
            landmark_count=model_options.landmark_count,
            use_quadprog=model_options.solver == "quadprog",
            should_scale=not model_options.is_scaling_disabled,
            transform=model_options.transform,
            clip=clip_bounds,
            should_damp=clip_bounds != UNBOUNDED,
            search=model_options.search_strategy,
            requested_metric=METRICS[model_options.metric],
            interval_level=model_options.interval_coverage,
            seed=fold_options.seed,
            memory=MemoryBudget(run_options.memory_bytes),
            # Linear models and external estimators may be compared with a model on the GPU. Alone, they are an error.
            device="cpu"
            if has_gpu_model and (kernel.is_linear or algorithm in external_estimators)
            else run_options.device,
        )
        for kernel in kernels
        for algorithm in algorithms
        if algorithm not in external_estimators or kernel is next(iter(kernels))
    ]
    return apply_param_options(base_configs, model_options.param_specs or ())
