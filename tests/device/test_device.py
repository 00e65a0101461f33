"""Tests of --device, on a simulated device, on PyTorch's CPU tensors and, if there is one, on a GPU."""

import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from device_backends import StrictBackend, make_cpu_tensor_backend
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from scipy import sparse
from sklearn.svm import SVR
from support import (
    COMMAND,
    FIXED_PARAMS,
    HOUSES,
    VISITS,
    WAVE,
    compute_rmse,
    fit_dataset,
    make_config,
    make_dataset,
    make_regression,
    parse_csv_columns,
    predict_twin_functions,
)

from tsvr_cli import api
from tsvr_cli.backend import device, registry
from tsvr_cli.errors import TsvrError
from tsvr_cli.estimators import LSTSVR
from tsvr_cli.evaluation import processes
from tsvr_cli.kernels.learned import optimizer
from tsvr_cli.names import ALGORITHMS
from tsvr_cli.training import device_plan, pilot_search, search
from tsvr_cli.training.memory import DataShape

pytestmark = pytest.mark.filterwarnings("ignore::tsvr_cli.errors.TsvrWarning")


def install_backend(name, monkeypatch):
    """Make `--device cuda` use the backend `name` through `monkeypatch`, with several small blocks per matrix."""
    if name == "strict":
        backend = StrictBackend()
    elif name == "tensors":
        backend = make_cpu_tensor_backend()
    else:
        try:
            backend = registry._create_cuda_backend.__wrapped__()
        except TsvrError as error:
            pytest.skip(str(error))
    backend.max_block_elements = backend.kernel_tile_elements = 2**16
    backend.kernel_tile_columns = 200
    monkeypatch.setattr(device, "SUBSTITUTION_BLOCK_ROWS", 250)
    monkeypatch.setattr(registry, "_create_cuda_backend", lambda: backend)
    return backend


@pytest.fixture(params=["strict", "tensors", "cuda"])
def backend(request, monkeypatch):
    return install_backend(request.param, monkeypatch)


@pytest.fixture
def strict_backend(monkeypatch):
    return install_backend("strict", monkeypatch)


@pytest.fixture
def matrix_free(monkeypatch):
    monkeypatch.setattr(device_plan.DevicePlan, "_estimate_stored_bytes", lambda plan: 2**60)


def make_standardized_data(row_count):
    """Return `row_count` rows of standardized training features, their standardized target, and features to predict."""
    features, target = make_regression(row_count)
    features, target = (
        (features - features.mean(axis=0)) / features.std(axis=0),
        (target - target.mean()) / target.std(),
    )
    return features, target, np.random.default_rng(1).normal(size=(300, 3))


def make_nonlinear_data(row_count, seed=0):
    """Return `row_count` rows of features, a noisy target, and the noiseless target, generated from `seed`."""
    rng = np.random.default_rng(seed)
    features = rng.uniform(-1, 1, (row_count, 3))
    signal = np.sin(4 * features[:, 0] * features[:, 1]) + features[:, 2] ** 2
    return features, signal + 0.1 * rng.normal(size=row_count), signal


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_fixed_params_match_cpu(backend, algorithm):
    features, target, new_features = make_standardized_data(560)
    dataset = make_dataset(features, target, weights=np.random.default_rng(0).uniform(0.5, 2, 560))
    params = FIXED_PARAMS[algorithm] + " gamma=0.5"
    expected = fit_dataset(dataset, algorithm, params, "rbf")
    actual = fit_dataset(dataset, algorithm, params, "rbf", device="cuda")
    assert actual.record.representation == "exact kernel, on cuda"
    assert actual.record.duality_gap <= actual.record.gap_tolerance <= 1e-6
    np.testing.assert_allclose(
        predict_twin_functions(actual, new_features), predict_twin_functions(expected, new_features), atol=2e-3
    )


def test_fallback_to_host_solver_is_recorded(strict_backend, monkeypatch):
    monkeypatch.setattr("tsvr_cli.solvers.registry.ADMM_ITERATION_FACTOR", 0)
    features, target, _ = make_standardized_data(100)
    record = fit_dataset(make_dataset(features, target), "svr", "c=2 eps=0.1 gamma=0.5", "rbf", device="cuda").record
    assert record.solver == "interior point"
    assert record.representation == "exact kernel, on cpu"


@pytest.mark.parametrize(("kernel", "params"), [("laplace", "gamma=0.4"), ("poly", "gamma=0.3 degree=3")])
def test_laplace_and_poly_kernels_match_cpu(backend, kernel, params):
    features, target, new_features = make_standardized_data(560)
    dataset, params = make_dataset(features, target), f"c=2 eps=0.1 {params}"
    expected = fit_dataset(dataset, "lstsvr", params, kernel).predict_point(new_features)
    actual = fit_dataset(dataset, "lstsvr", params, kernel, device="cuda").predict_point(new_features)
    np.testing.assert_allclose(actual, expected, atol=1e-7)


def test_svr_matches_libsvm(backend):
    features, target, new_features = make_standardized_data(520)
    model = fit_dataset(make_dataset(features, target), "svr", "c=2 eps=0.1 gamma=0.5", "rbf", device="cuda")
    expected = SVR(C=2, epsilon=0.1, gamma=0.5, tol=1e-9).fit(features, target).predict(new_features)
    np.testing.assert_allclose(model.predict_point(new_features), expected, atol=2e-3)


@pytest.mark.usefixtures("matrix_free")
@pytest.mark.parametrize("algorithm", ["lstsvr", "tbsvr", "svr"])
@pytest.mark.parametrize("kernel", ["rbf", "laplace"])
def test_matrix_free_fit_matches_cpu(backend, algorithm, kernel):
    features, target, new_features = make_standardized_data(600)
    dataset, params = make_dataset(features, target), FIXED_PARAMS[algorithm] + " gamma=0.5"
    expected = fit_dataset(dataset, algorithm, params, kernel)
    actual = fit_dataset(dataset, algorithm, params, kernel, device="cuda")
    assert actual.record.representation == "exact kernel, matrix-free, single precision, on cuda"
    assert actual.record.duality_gap <= actual.record.gap_tolerance == 1e-4
    assert compute_rmse(actual.predict_point(new_features), expected.predict_point(new_features)) < 5e-3


@pytest.mark.usefixtures("matrix_free")
def test_matrix_free_fit_with_small_ridge_uses_double_precision(backend):
    features, target, new_features = make_standardized_data(600)
    model = fit_dataset(make_dataset(features, target), "lstsvr", "c=1e5 eps=0 gamma=0.5", "laplace", device="cuda")
    expected = fit_dataset(make_dataset(features, target), "lstsvr", "c=1e5 eps=0 gamma=0.5", "laplace")
    assert model.record.representation == "exact kernel, matrix-free, on cuda"
    np.testing.assert_allclose(model.predict_point(new_features), expected.predict_point(new_features), atol=1e-4)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=8)
@given(size=st.integers(1, 600), seed=st.integers(0, 2**16))
def test_cholesky_matches_numpy(backend, size, seed):
    rng = np.random.default_rng(seed)
    factor = rng.normal(size=(size, size))
    matrix, rhs, indices = factor @ factor.T + np.eye(size), rng.normal(size=(3, size)), np.arange(size)[size // 2 :]
    cholesky = backend.factorize_cholesky(backend.to_device(matrix[None]))
    expected_inverse = np.linalg.inv(matrix)
    np.testing.assert_allclose(cholesky.solve(rhs), rhs @ expected_inverse, atol=1e-9)
    np.testing.assert_allclose(cholesky.compute_inverse_diagonal(indices), expected_inverse.diagonal()[indices])
    np.testing.assert_allclose(backend.to_host(cholesky.compute_inverse())[0], expected_inverse, atol=1e-9)


def test_cholesky_rejects_indefinite_matrix(backend):
    with pytest.raises(np.linalg.LinAlgError):
        backend.factorize_cholesky(backend.to_device(np.array([[[1.0, 2.0], [2.0, 1.0]]])))


def test_learned_kernel_matches_cpu(backend):
    features, target, _ = make_nonlinear_data(400)
    expected, actual = (
        fit_dataset(make_dataset(features, target), kernel="learned", device=name) for name in ("cpu", "cuda")
    )
    assert actual.record.params == expected.record.params
    np.testing.assert_allclose(actual.predict_point(features), expected.predict_point(features), atol=2e-3)


@pytest.mark.parametrize("is_stored", [True, False])
@pytest.mark.parametrize(("algorithm", "kernel"), [("lstsvr", "learned"), ("tbsvr", "rbf")])
def test_search_and_interval_on_sketch(backend, monkeypatch, request, is_stored, algorithm, kernel):
    if not is_stored:
        request.getfixturevalue("matrix_free")
    for module in (search, pilot_search):
        monkeypatch.setattr(module, "SEARCH_SKETCH_ROWS", 400)
    monkeypatch.setattr(pilot_search, "FINE_ROWS", 550)
    monkeypatch.setattr(optimizer, "MIN_DEVICE_BATCH_DATA_ROWS", 500)
    monkeypatch.setattr(optimizer, "DEVICE_BATCH_ROWS", 300)
    (features, target, _), (test_features, test_target, signal) = make_nonlinear_data(800), make_nonlinear_data(2000, 1)
    model = fit_dataset(make_dataset(features, target), algorithm, kernel=kernel, interval_level=0.9, device="cuda")
    prediction = model.predict(test_features)
    coverage = np.mean((prediction.interval_low <= test_target) & (test_target <= prediction.interval_high))
    assert model.record.representation.endswith("on cuda")
    assert compute_rmse(prediction.prediction, signal) < 0.06
    assert 0.09 < model.record.tuning.rmse < 0.14
    assert 0.85 < coverage < 0.96


@pytest.mark.parametrize("kind", ["rbf", "laplace", "cauchy"])
def test_fused_product_matches_direct_sum(kind):
    """Without a GPU, Triton's interpreter runs the kernel. It is selected when Triton is imported."""
    pytest.importorskip("triton")
    script = f"""
import numpy as np, torch
from scipy.spatial.distance import cdist
from tsvr_cli.kernels import fused_product
if not torch.cuda.is_available():
    fused_product.TILE_ROWS, fused_product.TILE_COLUMNS, fused_product.CHUNK_COLUMNS = 128, 64, 128
rng = np.random.default_rng(0)
points, vectors = rng.normal(size=(300, 3)), rng.normal(size=(3, 300))
distances = cdist(points, points)
matrix = dict(rbf=np.exp(-distances**2), laplace=np.exp(-distances), cauchy=1 / (1 + distances**2))["{kind}"]
for dtype, tolerance in ((torch.float32, 1e-4), (torch.float64, 1e-12)):
    tensors = (torch.tensor(array, dtype=dtype, device="cuda" if torch.cuda.is_available() else "cpu")
               for array in (points, vectors))
    actual = fused_product.multiply_radial_kernel("{kind}", *tensors).cpu().numpy()
    np.testing.assert_allclose(actual, vectors @ matrix, atol=tolerance)
"""
    import torch

    environment = os.environ | {"TRITON_INTERPRET": "0" if torch.cuda.is_available() else "1"}
    result = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_saved_model_predicts_identically_on_both_devices(backend, tsvr):
    report = tsvr("fit", HOUSES, "-k", "rbf", "--device", "cuda", "--interval", 0.9, "-o", "m", "-f", "json").json
    assert report["route"] == "exact kernel, on cuda"
    Path("new.csv").write_text("".join(HOUSES.read_text().splitlines(keepends=True)[:6]))
    for command in ("predict", "explain"):
        expected, actual = (
            parse_csv_columns(tsvr(command, "m", "new.csv", "--device", name).out) for name in ("cpu", "cuda")
        )
        assert list(actual) == list(expected)
        np.testing.assert_allclose(list(actual.values()), list(expected.values()), rtol=1e-7, atol=1e-6)
    expected, actual = (tsvr("score", "m", HOUSES, "--device", name, "-f", "json").json for name in ("cpu", "cuda"))
    assert actual["rmse"] == pytest.approx(expected["rmse"])


@pytest.mark.parametrize("command", ["predict", "score", "explain"])
def test_prediction_commands_use_device(strict_backend, tsvr, command):
    tsvr("fit", WAVE, "-k", "rbf", "-o", "m")
    transfers, to_host = [], strict_backend.to_host
    strict_backend.to_host = lambda array: transfers.append(array.shape) or to_host(array)
    tsvr(command, "m", WAVE, "--device", "cuda")
    assert transfers


def test_grid_search_matches_cpu(backend):
    dataset = make_dataset(*make_nonlinear_data(300)[:2])
    expected, actual = (
        fit_dataset(dataset, "lstsvr", "c=1,10,100 gamma=0.1,1", "rbf", search="grid", device=name).record
        for name in ("cpu", "cuda")
    )
    assert actual.params == expected.params
    assert actual.tuning.rmse == pytest.approx(expected.tuning.rmse)


def test_plan_counts_memory_of_folds(strict_backend):
    shape = DataShape(5000, 3)
    default, repeated = (make_config("svr", kernel="rbf", device="cuda", repeat_count=count) for count in (1, 10))
    assert device_plan.DevicePlan(shape, default, ridge=1).make_layout().is_stored
    assert not device_plan.DevicePlan(shape, repeated, ridge=1).make_layout().is_stored


def test_study_runs_in_one_process(strict_backend, tsvr, monkeypatch):
    monkeypatch.setattr(processes, "run_in_processes", lambda *arguments: pytest.fail("a worker was started"))
    arguments = "compare", WAVE, "-a", "lstsvr,tbsvr", "-k", "linear,laplace", "-f", "json"
    results = tsvr(*arguments, "--device", "cuda").json["results"]
    routes = {result["kernel"]: result["folds"][0]["route"] for result in results if result["kernel"]}
    assert routes == {"linear": "linear", "laplace": "exact kernel, on cuda"}


def test_forecast_matches_cpu(strict_backend, tsvr):
    arguments = (
        "cv",
        VISITS,
        "--order",
        "date",
        "--lags",
        "1,7",
        "--horizon",
        3,
        "--folds",
        2,
        "-k",
        "rbf",
        "-f",
        "json",
    )
    expected, actual = (
        tsvr(*arguments, "-p", "gamma=0.05", "--device", name).json["results"][0] for name in ("cpu", "cuda")
    )
    assert actual["rmse"] == pytest.approx(expected["rmse"], rel=0.02)


def test_estimator_pickle_predicts_without_device(strict_backend, monkeypatch):
    features, target, new_features = make_standardized_data(200)
    estimator = LSTSVR(c=2, eps=0, kernel="rbf", gamma=0.5, device="cuda").fit(features, target)
    expected = estimator.predict(new_features)
    monkeypatch.setattr(registry, "_create_cuda_backend", lambda: pytest.fail("the device was opened"))
    restored = pickle.loads(pickle.dumps(estimator)).set_params(device="cpu")
    np.testing.assert_allclose(restored.predict(new_features), expected, atol=1e-10)


def test_api_load_with_device(strict_backend, tsvr):
    tsvr("fit", WAVE, "-k", "rbf", "-o", "m")
    features = np.linspace(-1, 1, 5)[:, None]
    np.testing.assert_allclose(api.load("m", device="cuda").predict(features), api.load("m").predict(features))
    model = api.load("m", device="cuda")
    expected = model.predict(features)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(model)).predict(features), expected)
    with pytest.raises(TsvrError, match="unknown device 'gpu'"):
        api.load("m", device="gpu")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("", "requires a nonlinear kernel"),
        ("-k rbf --landmarks 50", "--landmarks runs only on the CPU"),
        ("-k rbf --kernel-form columns", "--kernel-form columns runs only on the CPU"),
        ("-k rbf -a tsvr --solver quadprog", "--solver quadprog runs only on the CPU"),
    ],
)
def test_cpu_only_option_is_usage_error(tsvr, options, message):
    assert message in tsvr("fit", WAVE, "--device", "cuda", *options.split(), status=2).err


def test_linear_model_is_rejected_for_prediction(strict_backend, tsvr):
    tsvr("fit", WAVE, "-o", "m")
    assert "does not support a linear model" in tsvr("predict", "m", WAVE, "--device", "cuda", status=1).err


def test_sparse_features_are_rejected(strict_backend):
    features = sparse.random_array((100, 2000), density=0.01, format="csr", rng=0)
    with pytest.raises(TsvrError, match="does not support sparse features"):
        LSTSVR(kernel="rbf", device="cuda").fit(features, np.arange(100.0))


def test_job_exceeding_device_memory_is_rejected_before_any_transfer(strict_backend):
    strict_backend.get_memory_bytes = lambda: 2**23
    strict_backend.to_device = lambda *arguments: pytest.fail("the fit was started")
    with pytest.raises(TsvrError, match=r"5,000 rows of 3 encoded columns require about .* but 8.0 MB is available"):
        fit_dataset(make_dataset(*make_regression(5000)), kernel="learned", device="cuda")


def test_missing_gpu_is_an_error():
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    command = [*COMMAND, "fit", WAVE, "-k", "rbf", "--device", "cuda"]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 1
    assert "Error: --device cuda" in result.stderr


def test_missing_extra_is_an_error(tsvr, monkeypatch):
    monkeypatch.setattr(registry, "find_spec", lambda name: None)
    monkeypatch.setattr(registry, "_create_cuda_backend", registry._create_cuda_backend.__wrapped__)
    assert "install the gpu extra" in tsvr("fit", WAVE, "-k", "rbf", "--device", "cuda", status=1).err


def test_cpu_fit_does_not_import_torch():
    script = (
        "import sys; from tsvr_cli.cli.main import run_command; run_command(['fit', sys.argv[1], '-k', 'rbf']); "
        "assert not {'torch', 'triton', 'array_api_compat'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script, WAVE], check=True, capture_output=True)
