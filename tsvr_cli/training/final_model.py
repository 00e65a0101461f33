"""The certified solve on all training rows, and the model built from its solution."""

from dataclasses import dataclass
from functools import partial
from time import perf_counter
from typing import NamedTuple

import numpy as np

from tsvr_cli import __version__
from tsvr_cli.arrays import Array
from tsvr_cli.data.dataset import Dataset
from tsvr_cli.model.envelope import Envelope, fit_envelope
from tsvr_cli.model.model import FitRecord, Model
from tsvr_cli.solvers.solve import Solution, UncertifiedError, solve
from tsvr_cli.training.config import Bounds, FitConfig
from tsvr_cli.training.feature_cache import FeatureCache, MappedFeatures
from tsvr_cli.training.retry import call_with_explicit_fallback
from tsvr_cli.training.search_result import SearchResult

STORED_SAMPLE_ROWS = 1000  # in a kernel model; they include a category of frequency 1/200 with probability 0.99
MIN_BIAS_Z_SCORE = 2.5  # symmetric noise reaches it in about 1 of 80 fits


class FitResult(NamedTuple):
    model: Model
    support_mask: np.ndarray  # for each row of the dataset, whether it is a support vector


@dataclass(frozen=True)
class _FinalSolution:
    mapped: MappedFeatures  # the features that the coefficients of `solution` refer to
    solution: Solution
    seconds: float  # includes the time of cached work, so that it equals the time of a separate fit


def fit_selected(cache: FeatureCache, config: FitConfig, search: SearchResult, bounds: Bounds) -> FitResult:
    """Solve the problems of `search.params` on all rows, and return the model, which predicts within `bounds`.

    `cache` provides the features, and `config` the algorithm. Raise UncertifiedError, with advice for the user, if no
    solver reaches the tolerance.
    """
    try:
        final = call_with_explicit_fallback(
            partial(_solve, cache, config, search), cache, config, search.force_explicit
        )
    except UncertifiedError as error:
        raise UncertifiedError(f"{error}; {_format_remedies(cache.training.source, config)}") from error
    return _build_model(cache, config, search, final, bounds)


def _solve(cache: FeatureCache, config: FitConfig, search: SearchResult, force_explicit: bool) -> _FinalSolution:
    problems = config.algorithm.make_problems(search.params, cache.training.initial_estimates.total_weight)
    mapped = cache.get_features(config, search.params, search.ridge, force_explicit)
    design = mapped.design.with_operator(mapped.design.operator.copy_without_cache())
    cached_seconds = mapped.seconds + design.operator.get_factorization_seconds([problem.ridge for problem in problems])
    warm_start = search.warm_start if force_explicit == search.force_explicit else None
    start_time = perf_counter()
    solution = solve(design, problems, mapped.choose_tolerance(config), config.use_quadprog, search.noise, warm_start)
    return _FinalSolution(mapped, solution, cached_seconds + perf_counter() - start_time)


def _build_model(
    cache: FeatureCache, config: FitConfig, search: SearchResult, final: _FinalSolution, bounds: Bounds
) -> FitResult:
    start_time, training, algorithm = perf_counter(), cache.training, config.algorithm
    feature_map, solution, is_logarithmic = (
        final.mapped.feature_map,
        final.solution,
        training.target_scale.is_logarithmic,
    )
    dataset, support_mask = training.source, solution.support_mask[training.source_to_dataset]
    coefficients = algorithm.compute_bounds(solution.coefficients, solution.problems)
    offset, envelope = _fit_corrections(cache, config, search, final.mapped, coefficients)
    twin_functions = feature_map.to_expansion(training.target_scale.unscale_coefficients(coefficients, offset))
    record = FitRecord(
        algorithm_name=algorithm.name,
        title=algorithm.title,
        kernel_name=config.kernel.name,
        params=search.params,
        dataset_name=dataset.name,
        row_count=len(dataset),
        is_weighted=dataset.weights is not None,
        representation=feature_map.representation,
        is_exact=feature_map.is_exact,
        solver=solution.solver_name,
        duality_gap=solution.duality_gap,
        gap_tolerance=solution.tolerance,
        support_vector_count=int(support_mask.sum()),
        fit_seconds=final.seconds + perf_counter() - start_time,
        tune_seconds=search.seconds,
        tuning=None,
        version=__version__,
        seed=config.seed,
        bias_correction=0.0 if is_logarithmic else offset,
        downweighted_row_count=int(np.count_nonzero(cache.outlier_weights < 1)),
    )
    sample = None if config.kernel.is_linear else training.features[training.sample_rows(STORED_SAMPLE_ROWS, seed=0)]
    limits = np.array([max(bounds[0], 0) if is_logarithmic else bounds[0], bounds[1]])
    model = Model(
        dataset.schema, training.encoder, twin_functions, record, limits, limits, is_logarithmic, sample, envelope
    )
    return FitResult(model.to_device(config.device), support_mask)


def _fit_corrections(
    cache: FeatureCache, config: FitConfig, search: SearchResult, mapped: MappedFeatures, coefficients: Array
) -> tuple[float, Envelope | None]:
    """Return the offset of both twin functions, and the envelope of a model that `search` tuned and that can diverge.

    The model has `coefficients` on the features `mapped`, and was fitted to `cache.training` with `config`. The offset
    corrects the retransformation bias of a log target, or the bias of a hinge loss with the learned kernel.
    """
    training, is_learned, offset = cache.training, bool(config.kernel.learn_kernel), search.log_offset or 0.0
    target, target_scale = training.dataset.target, training.target_scale
    # A linear model of the logarithm is explicitly requested, whereas the learned kernel may choose the logarithm.
    can_diverge = not config.kernel.is_bounded or (target_scale.is_logarithmic and is_learned)
    if not (target_scale.is_logarithmic or can_diverge or is_learned):
        return offset, None
    fitted = mapped.design.operator.matmat(coefficients.mean(axis=0, keepdims=True))[0]
    if target_scale.is_logarithmic and search.log_offset is None:
        offset = float(training.estimate_log_offset(fitted, target, training.weights, config.metric))
    elif not target_scale.is_logarithmic and search.has_validation and is_learned:
        offset = _estimate_bias_correction(target - target_scale.inverse_transform(fitted), cache.weights, config)
    if not (can_diverge and config.should_damp and search.has_validation):
        return offset, None
    return offset, fit_envelope(
        training.features, target_scale.inverse_transform(fitted, offset), search.unexplained_fraction
    )


def _estimate_bias_correction(residuals: Array, weights: Array, config: FitConfig) -> float:
    """Return the mean of `residuals` under `weights` if `config` tunes a hinge algorithm for RMSE, and otherwise 0.

    A hinge loss does not estimate the mean. For a robust algorithm the mean must be significant, because symmetric
    outliers would otherwise shift the model.
    """
    if config.algorithm.is_least_squares or config.metric.power != 2:
        return 0.0
    weights = weights / weights.sum()
    mean = float(weights @ residuals)
    standard_error = np.linalg.norm(weights * (residuals - mean))
    return 0.0 if config.algorithm.is_robust and abs(mean) < MIN_BIAS_Z_SCORE * standard_error else mean


def _format_remedies(dataset: Dataset, config: FitConfig) -> str:
    """Return advice for an uncertified fit that mentions only the options that `dataset` and `config` use."""
    remedies = {
        "use less extreme values with -p": bool(config.user_values),
        "omit --no-scale": not config.should_scale,
        "omit --solver quadprog": config.use_quadprog,
        "use less extreme --weights": dataset.weights is not None,
    }
    return " or ".join(text for text, applies in remedies.items() if applies) or "try another --algo or --kernel"
