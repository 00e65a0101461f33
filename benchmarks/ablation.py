"""An ablation study of the learned kernel: the test RMSE on the real-world data sets with each component disabled."""

from contextlib import ExitStack
from statistics import geometric_mean
from unittest.mock import patch

import numpy as np
from benchmark_data import iter_field_datasets
from joblib import Parallel, delayed
from measure import print_row, print_table_header
from reliability import compute_test_rmse, fit_dataset, read_train_and_test

from tsvr_cli.algorithms.registry import get_algorithm
from tsvr_cli.kernels.families import LEARNED_KERNEL
from tsvr_cli.kernels.learned.likelihood import MarginalLikelihood
from tsvr_cli.kernels.learned.optimizer import OPTIMIZER_SETTINGS
from tsvr_cli.training.config import FitConfig

MAX_TRAINING_ROWS = 2000  # small enough that every kernel representation is exact
DISABLED_LOG_WEIGHT = -30


def make_component_patch(component_index):
    """Return a patch that initializes the weight of the kernel component `component_index` to nearly 0."""
    make_original_hyperparameters = MarginalLikelihood.make_initial_hyperparameters

    def make_initial_hyperparameters(likelihood):
        hyperparameters = make_original_hyperparameters(likelihood)
        hyperparameters["weights"][component_index] = DISABLED_LOG_WEIGHT
        return hyperparameters

    return {"kernels.learned.likelihood.MarginalLikelihood.make_initial_hyperparameters": make_initial_hyperparameters}


def make_unit_weights_patch(function_name):
    """Return a patch that makes the weight function `function_name` return 1 for every row."""
    return {f"kernels.learned.bayesian_ridge.{function_name}": lambda values, _: np.ones(len(values))}


# For each ablation, the replacements by attribute path within `tsvr_cli`.
ABLATIONS = {
    "Additive component": make_component_patch(2),
    "Matérn-1/2 component": make_component_patch(0),
    "Rational quadratic component": make_component_patch(1),
    "Calendar features": {"preprocessing.encoder.fit_calendar_encoder": lambda *_: None},
    "Identifier detection": {"kernels.learned.optimizer._find_identifier_feature": lambda *_: None},
    "Small-sample priors": {
        "kernels.learned.optimizer.OPTIMIZER_SETTINGS": {
            name: (learning_rate, prior_precision, 0)
            for name, (learning_rate, prior_precision, _) in OPTIMIZER_SETTINGS.items()
        }
    },
    "Heteroscedastic weights in kernel learning": make_unit_weights_patch("compute_heteroscedastic_weights"),
    "Robustness weights in kernel learning": make_unit_weights_patch("compute_robustness_weights"),
    "Log transform": {"training.preprocess.is_log_transform_better": lambda *_: False},
}


def compute_ablation_ratios(paths):
    """Return the test RMSE with each of `ABLATIONS`, divided by that of the full model. `paths` is (train, test)."""
    train_data, test_data = read_train_and_test(*paths)
    train_data = train_data.take(np.sort(np.random.default_rng(0).permutation(len(train_data))[:MAX_TRAINING_ROWS]))
    rmses = []
    for patches in ({}, *ABLATIONS.values()):
        with ExitStack() as stack:
            for attribute_path, replacement in patches.items():
                stack.enter_context(patch(f"tsvr_cli.{attribute_path}", replacement))
            model = fit_dataset(train_data, FitConfig(get_algorithm("lstsvr"), LEARNED_KERNEL))
            rmses.append(compute_test_rmse(model, test_data))
    return np.array(rmses[1:]) / rmses[0]


def run_benchmarks(data_directory):
    paths_by_name = {name: paths for name, *paths in iter_field_datasets(data_directory)}
    ratios = np.array(Parallel(-1)(delayed(compute_ablation_ratios)(paths) for paths in paths_by_name.values()))
    print_table_header("RMSE ratio (ablated model / full model)", "Disabled component", "Geometric mean", "Maximum")
    for component, component_ratios in zip(ABLATIONS, ratios.T, strict=True):
        worst_name = list(paths_by_name)[component_ratios.argmax()]
        print_row(component, f"{geometric_mean(component_ratios):.3f}", f"{component_ratios.max():.2f} {worst_name}")
