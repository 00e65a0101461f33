"""The dense, tiled and PIC kernel representations, compared with explicit features and reference solutions."""

import numpy as np
import pytest
from primal import standardize_columns
from scipy.spatial.distance import cdist
from sklearn.svm import SVR
from support import (
    FIXED_PARAMS,
    compute_rmse,
    fit_dataset,
    make_dataset,
    make_regression,
    predict_twin_functions,
    write_csv,
)

from tsvr_cli.kernels.feature_maps import compute_nystrom_factor
from tsvr_cli.kernels.kernel import KernelEvaluator, make_standard_kernel
from tsvr_cli.kernels.matrix_maps import make_pic_map
from tsvr_cli.kernels.nystrom import LandmarkLimits
from tsvr_cli.kernels.partition import partition_into_blocks
from tsvr_cli.names import ALGORITHMS
from tsvr_cli.solvers.design import Design
from tsvr_cli.solvers.problem import Problem
from tsvr_cli.solvers.solve import solve
from tsvr_cli.training.kernel_plan import KernelPlan


def make_standardized_data(row_count, feature_count=4):
    """Return `row_count` rows of standardized training features and target, and 200 rows of test features.

    Both feature matrices have `feature_count` columns.
    """
    features, target = make_regression(row_count, feature_count)
    return (
        standardize_columns(features),
        standardize_columns(target),
        np.random.default_rng(5).normal(size=(200, feature_count)),
    )


def make_oscillating_data(row_count, seed=0):
    """Return the features, the noisy target and the noiseless signal of a nonsmooth, high-frequency function.

    Each array has `row_count` rows. `seed` seeds the features and the noise.
    """
    rng = np.random.default_rng(seed)
    features = rng.uniform(-1, 1, (row_count, 3))
    signal = np.abs(np.sin(9 * features[:, 0] * features[:, 1] + 4 * features[:, 2]))
    return features, signal + 0.05 * rng.normal(size=row_count), signal


@pytest.fixture
def disable_tiling(monkeypatch):
    """Make the planner select the PIC representation instead of the tiled one."""
    monkeypatch.setattr(KernelPlan, "_is_tiling_worthwhile", lambda *_: False)


@pytest.fixture
def disable_admm(monkeypatch):
    """Limit ADMM to zero iterations, so that no solver certifies a hinge loss on a kernel matrix."""
    monkeypatch.setattr("tsvr_cli.solvers.registry.ADMM_ITERATION_FACTOR", 0)


@pytest.mark.parametrize("row_count", [560, 2050])
@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_exact_kernel_matches_nystrom_features(algorithm, row_count):
    features, target, test_features = make_standardized_data(row_count)
    params = FIXED_PARAMS[algorithm] + " gamma=0.5"
    exact_model, nystrom_model = (
        fit_dataset(make_dataset(features, target), algorithm, params, "laplace", landmark_count=count)
        for count in (row_count, row_count - 1)
    )
    assert exact_model.record.representation == "exact kernel"
    assert exact_model.record.solver in ("Cholesky", "conjugate gradients", "ADMM")
    np.testing.assert_allclose(
        predict_twin_functions(exact_model, test_features),
        predict_twin_functions(nystrom_model, test_features),
        atol=0.03,  # the models differ by one landmark
    )


def test_single_precision_tiled_svr_matches_libsvm():
    features, target, test_features = make_standardized_data(2300, 8)
    model = fit_dataset(make_dataset(features, target), "svr", "c=0.5 eps=0.1 gamma=0.2", "rbf")
    expected = SVR(C=0.5, epsilon=0.1, gamma=0.2, tol=1e-8).fit(features, target).predict(test_features)
    assert model.record.representation == "exact kernel, single precision"
    np.testing.assert_allclose(model.predict(test_features).prediction, expected, atol=5e-3)


def test_single_precision_tiled_lstsvr_matches_direct_solve():
    features, target, test_features = make_standardized_data(2300, 8)
    model = fit_dataset(make_dataset(features, target), "lstsvr", "c=30 gamma=0.2", "rbf")
    ones, kernel_matrix = np.ones((2300, 1)), np.exp(-0.2 * cdist(np.vstack([features, test_features]), features) ** 2)
    kkt_matrix = np.block([[kernel_matrix[:2300] + np.eye(2300) / 30, ones], [ones.T, 0]])
    *dual_coefficients, bias = np.linalg.solve(kkt_matrix, np.r_[target, 0])
    expected = kernel_matrix[2300:] @ dual_coefficients + bias
    assert model.record.representation == "exact kernel, single precision"
    np.testing.assert_allclose(model.predict(test_features).prediction, expected, atol=5e-3)


@pytest.mark.parametrize(("row_count", "max_block_size"), [(1, 5), (100, 7), (1000, 384)])
def test_partition_is_balanced_and_consistent_with_tree(row_count, max_block_size):
    points = np.random.default_rng(0).normal(size=(row_count, 3))
    tree, blocks = partition_into_blocks(points, max_block_size)
    block_sizes = [len(block) for block in blocks]
    assert sum(block_sizes) == row_count
    assert max(block_sizes) <= max_block_size
    assert max(block_sizes) <= min(block_sizes) + 1
    for block_index, block in enumerate(blocks):
        assert (tree.assign_blocks(points[block]) == block_index).all()


def test_pic_predictions_match_explicit_pic_kernel():
    features, target, test_features = make_standardized_data(300)
    evaluator = KernelEvaluator(make_standard_kernel("laplace", {"gamma": 0.5}, features), features)
    factor = compute_nystrom_factor(evaluator, LandmarkLimits(20))
    feature_map = make_pic_map(evaluator, factor, 50, use_double_precision=True, max_cached_factors=1)
    solution = solve(Design(feature_map.operator, target), [Problem(0.1, squares=True)])
    expansion = feature_map.to_expansion(solution.coefficients)

    all_features = np.vstack([features, test_features])
    block_indices = expansion.local_expansion.tree.assign_blocks(0.5 * (all_features - features.mean(axis=0)))
    exact_kernel = np.exp(-0.5 * cdist(all_features, features))
    landmark_columns = exact_kernel[:, factor.landmark_indices]
    nystrom_kernel = landmark_columns @ np.linalg.solve(
        landmark_columns[factor.landmark_indices], landmark_columns[:300].T
    )
    pic_kernel = 1 + np.where(block_indices[:, None] == block_indices[:300], exact_kernel, nystrom_kernel)
    expected = pic_kernel @ np.linalg.solve(pic_kernel[:300] + 0.1 * np.eye(300), target)
    np.testing.assert_allclose(expansion(all_features)[:, 0], expected, atol=1e-5)


@pytest.mark.usefixtures("disable_tiling")
def test_pic_error_decreases_with_row_count_unlike_nystrom():
    test_features, _, test_signal = make_oscillating_data(2000, seed=1)

    def compute_test_rmse(row_count, **options):
        features, target, _ = make_oscillating_data(row_count)
        model = fit_dataset(make_dataset(features, target), "lstsvr", "c=100 gamma=1", "laplace", **options)
        return compute_rmse(model.predict(test_features).prediction, test_signal)

    small_sample_rmse = compute_test_rmse(4000)
    assert compute_test_rmse(32_000) < 0.6 * small_sample_rmse
    assert compute_test_rmse(32_000, landmark_count=500) > small_sample_rmse


@pytest.mark.usefixtures("disable_tiling")
@pytest.mark.parametrize("algorithm", ["lstsvr", "svr"])
def test_search_on_sketch_reports_score_on_all_rows(monkeypatch, algorithm):
    monkeypatch.setattr("tsvr_cli.training.search.SEARCH_SKETCH_ROWS", 1200)
    features, target, _ = make_oscillating_data(4000)
    test_features, test_target, _ = make_oscillating_data(4000, seed=1)
    record = fit_dataset(make_dataset(features, target), algorithm, "gamma=1", "laplace").record
    assert "exact cells" in record.representation
    assert "sampled" not in record.tuning.scheme

    train_count = 4000 if record.tuning.scheme == "leave-one-out" else 3200
    params = " ".join(f"{name}={value}" for name, value in record.params.items())
    refit_model = fit_dataset(make_dataset(features[:train_count], target[:train_count]), algorithm, params, "laplace")
    test_rmse = compute_rmse(refit_model.predict(test_features).prediction, test_target)
    assert record.tuning.rmse == pytest.approx(test_rmse, rel=0.06)


@pytest.mark.usefixtures("disable_tiling")
def test_saved_pic_model_is_inspectable_and_independent_of_job_count(tsvr, tmp_path):
    features, target, _ = make_oscillating_data(2500)
    path = write_csv(tmp_path / "d.csv", features, target)
    outputs = []
    for job_count in (1, 2):
        result = tsvr("fit", path, "-k", "learned", "--interval", 0.9, "--jobs", job_count, "-o", "m")
        assert "exact diagonal blocks" in " ".join(result.out.split())  # the report wraps lines
        outputs.append(tsvr("predict", "m", path).out)
    assert outputs[0] == outputs[1]
    assert min(tsvr("inspect", "m", "-f", "json").json["importance"].values()) > 0.2


def test_single_precision_pic_residuals_are_positive_definite_with_small_gamma():
    features = np.random.default_rng(0).lognormal(size=(3000, 6))
    kernel = make_standard_kernel("rbf", {"gamma": 0.005}, features)
    evaluator = KernelEvaluator(kernel, features, uses_single_precision=True)
    factor = compute_nystrom_factor(evaluator, LandmarkLimits(400, is_single_precision=True))
    pic_matrix = make_pic_map(evaluator, factor, 384, use_double_precision=True, max_cached_factors=1).operator.kernel
    assert min(np.linalg.eigvalsh(block.astype(float))[0] for block in pic_matrix.block_residuals) > 0


@pytest.mark.usefixtures("disable_admm")
def test_fit_falls_back_to_explicit_features_when_admm_fails():
    features, target, test_features = make_standardized_data(520)
    model = fit_dataset(make_dataset(features, target), "svr", "c=2 eps=0.1 gamma=0.5", "rbf")
    expected = SVR(C=2, epsilon=0.1, gamma=0.5, tol=1e-9).fit(features, target).predict(test_features)
    assert model.record.solver == "interior point"
    np.testing.assert_allclose(model.predict(test_features).prediction, expected, atol=2e-4)


@pytest.mark.usefixtures("disable_admm")
def test_search_and_calibration_fall_back_to_explicit_features_when_admm_fails():
    features, target, _ = make_standardized_data(510)
    model = fit_dataset(make_dataset(features, target), "tbsvr", kernel="learned", interval_level=0.9)
    assert model.interval is not None
    assert compute_rmse(model.predict(features).prediction, target) < 0.5
