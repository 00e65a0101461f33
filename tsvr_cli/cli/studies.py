"""The shared implementation of `cv` and `compare`: validate the options, run the study and write its outputs."""

import os
from collections import Counter
from dataclasses import dataclass, replace
from itertools import zip_longest
from pathlib import Path

import numpy as np

from tsvr_cli.algorithms.base import ExternalEstimator
from tsvr_cli.backend.registry import open_backend
from tsvr_cli.backend.threads import limit_threads
from tsvr_cli.cli import arguments, options
from tsvr_cli.cli.console import print_notes, write_stderr
from tsvr_cli.cli.options import ColumnOptions, FoldOptions, StudyOptions
from tsvr_cli.cli.progress import ProgressMeter, StudyMeter, show_progress
from tsvr_cli.errors import TsvrError, UsageError
from tsvr_cli.evaluation.contamination import parse_noise
from tsvr_cli.evaluation.external_test_data import append_test_rows
from tsvr_cli.evaluation.results import Study, StudyData, StudyPlan
from tsvr_cli.evaluation.scored_fit import fit_and_score
from tsvr_cli.evaluation.study import ExecutionOptions, run_study
from tsvr_cli.io.columns.scoring_data import read_scoring_data
from tsvr_cli.io.output import (
    RowDestination,
    check_model_suffix,
    check_output_paths,
    ignore_broken_pipe,
    resolve_destination,
)
from tsvr_cli.io.xlsx_writer import check_sheet_size
from tsvr_cli.model.model import ModelSet
from tsvr_cli.names import is_python_file
from tsvr_cli.reports.figures.canvas import check_curves_figure, check_plot_options
from tsvr_cli.reports.notes import format_outlier_notes
from tsvr_cli.reports.render import print_report
from tsvr_cli.reports.study_report import build_study_report, format_failures
from tsvr_cli.selection.splits import DEFAULT_FOLD_COUNT, check_repeats
from tsvr_cli.text import format_count, format_list
from tsvr_cli.training.config import FitConfig
from tsvr_cli.training.option_parser import parse_clip

DEFAULT_NOISE_KIND, DEFAULT_NOISE_SCALE = "outliers", 3.0


def build_study_plan(
    study_options: StudyOptions, fold_options: FoldOptions, column_options: ColumnOptions, metric: str
) -> StudyPlan:
    """Return the plan for `study_options` and `fold_options`, in which models are compared by `metric`.

    `column_options` determines whether the splits are grouped or ordered. Raise UsageError if the options are invalid
    or conflict.
    """
    holdout_fraction, test_paths = study_options.holdout_fraction, study_options.test_paths
    split_options = {"--folds": fold_options.fold_count, "--holdout": holdout_fraction, "--test": test_paths}
    if len(specified_options := [name for name, value in split_options.items() if value is not None]) > 1:
        raise UsageError(
            f"{' and '.join(specified_options)} are mutually exclusive, because each selects the test rows"
        )
    if holdout_fraction is not None and not 0 < holdout_fraction < 1:
        raise UsageError(f"--holdout must be between 0 and 1 (exclusive), such as 0.2, not {holdout_fraction:g}")
    contamination_spec = study_options.contamination_spec
    contamination_fractions = _parse_fractions(contamination_spec) if contamination_spec is not None else ()
    if study_options.noise_spec and not contamination_fractions:
        raise UsageError("--contaminate-with requires --contaminate, such as --contaminate 0.1")
    if study_options.protocol == "paper" and (test_paths or contamination_fractions):
        raise UsageError(
            "--protocol paper cannot be combined with --test or --contaminate, because it selects the hyperparameters "
            "on the test rows"
        )
    if test_paths and fold_options.repeat_count > 1 and not contamination_fractions:
        raise UsageError("--repeats with --test would repeat the same split; omit --repeats or add --contaminate")
    if not test_paths:
        check_repeats(
            fold_options.fold_count or DEFAULT_FOLD_COUNT,
            fold_options.repeat_count,
            is_ordered=bool(column_options.order_column),
        )
    split_columns = (("grouped", column_options.group_column), ("ordered", column_options.order_column))
    return StudyPlan(
        folds=1 if test_paths or holdout_fraction else fold_options.fold_count or DEFAULT_FOLD_COUNT,
        repeat_count=fold_options.repeat_count,
        seed=fold_options.seed,
        protocol=study_options.protocol,
        split_description=" and ".join(f"{split_type} by {column}" for split_type, column in split_columns if column)
        or "shuffled",
        metric=metric,
        holdout_fraction=holdout_fraction,
        has_test_file=bool(test_paths),
        contamination_fractions=contamination_fractions,
        contamination_noise=parse_noise(
            study_options.noise_spec or DEFAULT_NOISE_KIND, "--contaminate-with", DEFAULT_NOISE_SCALE
        ),
        control_name=study_options.reference_model,
        gap=column_options.gap_row_count,
    )


def _parse_fractions(text: str) -> tuple[float, ...]:
    """Return the sorted distinct values of `text`, the comma-separated fractions or percentages of --contaminate."""
    try:
        fractions = {float(item.strip().rstrip("%")) / (100 if "%" in item else 1) for item in text.split(",")}
    except ValueError:
        fractions = {-1}
    if not all(0 <= fraction <= 1 for fraction in fractions):
        raise UsageError(f"--contaminate requires fractions from 0 to 1, such as 0.1 or 0,0.1,0.2, not {text!r}")
    return tuple(sorted(fractions))


@dataclass(frozen=True)
class StudyCommand:
    """The parsed arguments of one invocation of `cv` or `compare`."""

    data_paths: list[str]
    algorithm_spec: str
    model_options: options.ModelOptions
    column_options: options.ColumnOptions
    fold_options: options.FoldOptions
    study_options: options.StudyOptions
    file_options: options.FileOptions
    run_options: options.RunOptions
    is_comparison: bool
    output_path: Path | None = None

    def execute_study(self) -> None:
        """Run the study, print its report and write its files. Afterward, raise TsvrError if any model failed."""
        study_options = self.study_options
        configs = self._build_configs()
        plan = build_study_plan(study_options, self.fold_options, self.column_options, self.model_options.metric)
        self._check_paths(plan, configs)
        destination = resolve_destination("--predictions", study_options.predictions_path)
        cache = None
        if study_options.cache_directory:
            from tsvr_cli.evaluation.cache import Cache

            cache = Cache(study_options.cache_directory)
        with limit_threads(self.run_options.job_count):
            sources = self._read_sources()
            row_count = sum({source.file_name: source.file_row_count for source in sources}.values())
            check_sheet_size(destination, row_count * max(len(plan.contamination_fractions), 1))
            check_curves_figure(study_options.figure_type, [source.data for source in sources if source.data])
            with show_progress("Cross-validating", meter := StudyMeter(), self.run_options.is_quiet):
                runner = ExecutionOptions(study_options.scheduler_address, cache, meter.record_tasks)
                study = run_study(sources, configs, plan, runner, self.is_comparison)
            if os.environ.get("TSVR_TRACEBACK"):
                write_stderr("".join(dict.fromkeys(result.traceback for result in study.results)))
            if not any(result.is_ranked for result in study.results):
                raise TsvrError("; ".join(dict.fromkeys(result.error for result in study.results if result.error)))
            with ignore_broken_pipe():
                print_report(build_study_report(study, study_options.report_format), study_options.report_format)
            self._write_files(study, configs, destination)
        if errors := [
            f"{source.title}: {line}" for source in study.sources for line in format_failures(study.get_results(source))
        ]:
            raise TsvrError("the study is incomplete. " + "; ".join(errors))

    def _build_configs(self) -> list[FitConfig]:
        """Return the fit configurations. --protocol paper uses grid search, keeps outliers and infers no bounds."""
        model_options = self.model_options
        if self.study_options.protocol == "paper":
            clip = "none" if parse_clip(model_options.clip) is None else model_options.clip
            model_options = replace(model_options, search_strategy="grid", clip=clip)
        configs = arguments.build_fit_configs(
            self.algorithm_spec, model_options, self.fold_options, self.run_options, self.is_comparison
        )
        should_keep_outliers = self.column_options.should_keep_outliers or self.study_options.protocol == "paper"
        return [replace(config, keep_outliers=should_keep_outliers) for config in configs]

    def _check_paths(self, plan: StudyPlan, configs: list[FitConfig]) -> None:
        """Raise TsvrError if an input or output path is invalid or conflicts with `plan`, `configs` or an option."""
        study_options, file_count = self.study_options, len(self.data_paths)
        if study_options.test_paths and len(study_options.test_paths) != file_count:
            raise UsageError(
                f"got {format_count(len(study_options.test_paths), '--test file')} for "
                f"{format_count(file_count, 'data file')}; give --test once for each data file, in the same order"
            )
        if self.output_path and plan.contamination_fractions:
            raise UsageError("--output cannot be combined with --contaminate; omit one of them")
        if self.output_path and all(isinstance(config.algorithm, ExternalEstimator) for config in configs):
            raise UsageError("--output cannot save an external estimator; add a tsvr algorithm to --algo")
        if study_options.figure_type != "auto" and file_count > 1:
            raise UsageError(f"--figure {study_options.figure_type} requires a single data file, not {file_count:,}")
        if self.output_path and file_count > 1:
            raise UsageError(f"--output requires a single data file, not {file_count:,}")
        if len({Path(path).resolve() for path in self.data_paths}) < file_count:
            raise UsageError("a data file is listed twice, and would count twice in the ranks; remove the duplicate")
        check_plot_options(study_options.plot_path, study_options.figure_type)
        check_model_suffix(self.output_path)
        if self.output_path or not study_options.scheduler_address:  # otherwise, only Dask workers require the device
            open_backend(self.run_options.device)
        output_paths = {
            "--output": self.output_path,
            "--plot": study_options.plot_path,
            "--predictions": study_options.predictions_path,
        }
        algorithm_paths = [name.strip() for name in self.algorithm_spec.split(",") if is_python_file(name)]
        check_output_paths(output_paths, [*self.data_paths, *(study_options.test_paths or ()), *algorithm_paths])

    def _read_sources(self) -> list[StudyData]:
        """Return one source per data file and target. Files with the same name are identified by their paths."""
        sources_per_file = [
            self._read_file(data_path, test_path)
            for data_path, test_path in zip_longest(self.data_paths, self.study_options.test_paths or ())
        ]
        name_counts = Counter(sources[0].name for sources in sources_per_file)
        return [
            replace(
                source,
                name=(path if name_counts[source.name] > 1 else source.name)
                + (f": {source.target_name}" if source.target_name else ""),
            )
            for sources, path in zip(sources_per_file, self.data_paths, strict=True)
            for source in sources
        ]

    def _read_file(self, data_path: str, test_path: str | None) -> list[StudyData]:
        """Return one source per target of `data_path`, with the rows of `test_path` as its test set.

        With multiple data files, an unreadable file yields a source with its error, and the study continues.
        """
        try:
            read_result = arguments.load_training_file(
                data_path, self.column_options, self.file_options, self.run_options
            )
            sha256 = read_result.sha256 if self.study_options.report_format == "json" else None
            datasets = read_result.datasets
            sources = [
                StudyData(
                    dataset.name,
                    dataset,
                    sha256,
                    read_result.file_row_count,
                    row_indices,
                    target_name=dataset.schema.target_name if datasets[1:] else None,
                )
                for dataset, row_indices in zip(datasets, read_result.file_row_indices, strict=True)
            ]
            if not test_path:
                return sources
            schemas = [dataset.schema for dataset in datasets]
            read_options = arguments.build_read_options(self.file_options, self.run_options)
            series = datasets[0].series
            order_column = None if series else datasets[0].order_column
            test_sets, notes = read_scoring_data(
                test_path, schemas, read_options, self.column_options.weight_column, series, order_column
            )
            print_notes(notes, self.run_options.is_quiet)
            return [
                append_test_rows(source, test_set.dataset, test_set.has_target, self.model_options.transform == "log")
                for source, test_set in zip(sources, test_sets, strict=True)
            ]
        except TsvrError as error:
            if len(self.data_paths) == 1 or isinstance(error, UsageError):
                raise
            print_notes([f"Skipping {data_path}: {error}"], self.run_options.is_quiet)
            return [StudyData(Path(data_path).stem, error=str(error))]

    def _write_files(self, study: Study, configs: list[FitConfig], predictions_destination: RowDestination) -> None:
        """Write the files that --predictions, --output and --plot request for `study`.

        The predictions are written to `predictions_destination`, and the saved models are refitted from `configs`.
        """
        if predictions_destination.path:
            from tsvr_cli.reports.study_predictions import write_held_out_predictions

            with ignore_broken_pipe():
                write_held_out_predictions(study, predictions_destination)
        if self.output_path:
            self._save_best_models(study, configs, self.output_path)
        if self.study_options.plot_path:
            from tsvr_cli.reports.figures.study import plot_study

            plot_study(self.study_options.plot_path, study, self.study_options.figure_type)

    def _save_best_models(self, study: Study, configs: list[FitConfig], path: Path) -> None:
        """Refit the best tsvr model of each target in `study` on all training rows, and save the models to `path`.

        `configs` is in the order of each target's results.
        """
        from tsvr_cli.io.model_file.container import save_models

        datasets, best_configs, labels = [], [], []
        for source in study.sources:
            assert source.data is not None
            pairs = zip(study.get_results(source), configs, strict=False)
            best_result, config = min(
                (pair for pair in pairs if not isinstance(pair[1].algorithm, ExternalEstimator)),
                key=lambda pair: pair[0].primary_score,
            )
            datasets.append(source.data.take(np.arange(source.row_count)) if source.test_row_count else source.data)
            best_configs.append(
                config.with_fixed_params(best_result.modal_params) if study.plan.protocol == "paper" else config
            )
            labels.append(best_result.label + (f" for {source.target_name}" if source.target_name else ""))
        is_quiet = self.run_options.is_quiet
        with show_progress("Refitting", ProgressMeter(), is_quiet):
            fits = fit_and_score(datasets, best_configs)
        print_notes(format_outlier_notes(outlier for fit in fits for outlier in fit.outliers), is_quiet)
        models = ModelSet(tuple(fit.model for fit in fits))
        with ignore_broken_pipe():
            save_models(models, path)
        print_notes([f"Saved {format_list(labels)}, refitted on all training rows, to {path}."], is_quiet)
