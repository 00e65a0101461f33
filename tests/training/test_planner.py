"""The planner's memory estimates, and its choice of representation, precision and tolerance."""

import pickle
import tracemalloc

import pytest
from support import FIXED_PARAMS, fit_dataset, make_config, make_dataset, make_regression

from tsvr_cli.backend.memory import PROCESS_OVERHEAD_BYTES
from tsvr_cli.errors import TsvrError
from tsvr_cli.kernels.nystrom import ApproximationError, NystromFactor
from tsvr_cli.names import ALGORITHMS, KERNELS
from tsvr_cli.training.memory import DataShape
from tsvr_cli.training.planner import plan_fit


def get_fixed_params(algorithm, kernel):
    """Return a value for every hyperparameter of `algorithm` and `kernel`, so that no search runs."""
    return FIXED_PARAMS[algorithm] + ("" if kernel == "linear" else " gamma=0.3")


@pytest.mark.parametrize(
    ("row_count", "feature_count", "kernel", "landmark_count"),
    [
        (400_000, 20, "linear", None),
        (600, 10_000, "linear", None),
        (50_000, 5, "laplace", 500),
        (9000, 5, "laplace", 9000),
    ],
)
def test_estimated_peak_bytes_bound_measured_allocation(row_count, feature_count, kernel, landmark_count):
    dataset = make_dataset(*make_regression(row_count, feature_count))
    algorithm = "lstsvr" if landmark_count == row_count else "tbsvr"
    options = {"params": get_fixed_params(algorithm, kernel), "kernel": kernel, "landmark_count": landmark_count}
    tracemalloc.start()
    fit_dataset(dataset, algorithm, **options)
    measured_bytes = tracemalloc.get_traced_memory()[1] + dataset.features.nbytes
    tracemalloc.stop()
    plan = plan_fit(DataShape(row_count, feature_count), make_config(algorithm, **options))
    estimated_bytes = plan.estimate_peak_bytes() - PROCESS_OVERHEAD_BYTES
    assert measured_bytes > estimated_bytes / 3
    assert measured_bytes < estimated_bytes + PROCESS_OVERHEAD_BYTES / 4  # the margin is for temporary blocks


def test_landmark_limit_decreases_with_memory_budget():
    small_budget_limits, large_budget_limits = (
        plan_fit(DataShape(500_000, 20), make_config(kernel="laplace", memory=memory_gib * 2**30)).landmark_limits
        for memory_gib in (2, 4)
    )
    assert 100 < small_budget_limits.max_landmarks < large_budget_limits.max_landmarks


@pytest.mark.parametrize("landmark_count", [20_000, 500_000])
def test_plan_fit_rejects_landmark_count_above_memory_budget(landmark_count):
    with pytest.raises(TsvrError, match=r"require about .*B.*decrease --landmarks"):
        plan_fit(DataShape(500_000, 20), make_config(kernel="rbf", landmark_count=landmark_count))


@pytest.mark.parametrize(
    ("row_count", "algorithm", "relative_residual", "decay_exponent", "memory_mib", "expected"),
    [
        (12_000, "lstsvr", 0.001, 2, 4096, "nystrom"),
        (12_000, "lstsvr", 20, 1, 4096, "tiled"),
        (12_000, "lstsvr", 20, 1, 500, "pic"),
        (12_000, "lstsvr", 20, 0.3, 4096, "pic"),
        (12_000, "svr", 20, 1, 4096, "pic"),
        (6000, "svr", 1, 1, 4096, "pic"),
        (6000, "svr", 3, 1, 4096, "tiled"),
        (100_000, "lstsvr", 20, 1, 2**20, "pic"),
    ],
)
def test_select_representation_by_residual_and_cost(
    row_count, algorithm, relative_residual, decay_exponent, memory_mib, expected
):
    ridge = 0.01
    plan = plan_fit(DataShape(row_count, 8), make_config(algorithm, kernel="rbf", memory=memory_mib * 2**20), ridge)
    error = ApproximationError(512, ridge * relative_residual, decay_exponent)
    assert plan.select_representation(NystromFactor(None, None, [], is_complete=False, error=error)) == expected


@pytest.mark.parametrize(
    ("row_count", "algorithm", "kernel", "expected_tolerance"),
    [
        (3000, "svr", "linear", 1e-9),
        (300, "svr", "laplace", 1e-9),
        (700, "lstsvr", "laplace", 1e-9),
        (700, "tbsvr", "laplace", 1e-6),
        (2100, "lstsvr", "laplace", 1e-4),
        (12_000, "lstsvr", "laplace", 1e-6),
        (2100, "tbsvr", "laplace", 1e-4),
    ],
)
def test_duality_gap_meets_documented_tolerance(row_count, algorithm, kernel, expected_tolerance):
    dataset = make_dataset(*make_regression(row_count))
    record = fit_dataset(dataset, algorithm, get_fixed_params(algorithm, kernel), kernel).record
    assert record.gap_tolerance == expected_tolerance
    assert record.duality_gap <= expected_tolerance


@pytest.mark.parametrize(("algorithm", "kernel"), list(zip(ALGORITHMS, KERNELS * 2, strict=False)))
def test_fit_config_is_picklable_with_stable_repr(algorithm, kernel):
    """Worker processes receive the pickled config, and its repr is part of the cache key."""
    config = make_config(algorithm, kernel=kernel)
    assert repr(pickle.loads(pickle.dumps(config))) == repr(config)
    assert "0x" not in repr(config)


@pytest.mark.parametrize(("c", "expects_single_precision"), [(1, True), (1e5, False)])
def test_small_ridge_requires_double_precision(c, expects_single_precision):
    record = fit_dataset(make_dataset(*make_regression(2100, 2)), "lstsvr", f"c={c} gamma=0.3", "rbf").record
    assert ("single precision" in record.representation) == expects_single_precision
