"""Benchmark --device cuda against the CPU and GPyTorch: gpu.py DATA [SECTION...]. All times exclude start-up."""

import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
from measure import check_target, compute_rmse, print_row, print_table_header, print_target_results

from tsvr_cli.algorithms.registry import get_algorithm
from tsvr_cli.backend.registry import open_backend
from tsvr_cli.backend.threads import get_cpu_count, limit_threads
from tsvr_cli.data.dataset import Column, Dataset, Schema
from tsvr_cli.errors import TsvrError
from tsvr_cli.kernels.families import get_kernel_family
from tsvr_cli.names import ALGORITHMS
from tsvr_cli.training.config import FitConfig
from tsvr_cli.training.fit import fit_targets
from tsvr_cli.training.memory import MemoryBudget

TABLE_PATHS = {
    "kin40k": "big/kin40k.csv.gz",
    "protein_casp": "large/protein_casp.csv",
    "pol": "big/pol.csv.gz",
    "keggdirected": "big/keggdirected.csv.gz",
}
HOST_MEMORY = MemoryBudget(64 * 2**30)


def make_split(features, target, train_row_count):
    """Return the `Dataset` of the first `train_row_count` rows of `features` and `target`, and the remaining rows."""
    columns = tuple(Column(f"x{index}") for index in range(features.shape[1]))
    schema = Schema(columns, "y", len(columns), len(columns) + 1)
    dataset = Dataset(schema, features[:train_row_count], target[:train_row_count])
    return dataset, features[train_row_count:], target[train_row_count:]


def load_split(data_directory, name, max_row_count=None):
    """Return a random 90/10 split of at most `max_row_count` rows of the table `name` in `data_directory`."""
    table = pd.read_csv(data_directory / TABLE_PATHS[name]).to_numpy(float)
    table = np.random.default_rng(0).permutation(table)[:max_row_count]
    return make_split(table[:, :-1], table[:, -1], len(table) * 9 // 10)


def time_fit(split, algorithm, kernel, params=None, **options):
    """Fit `algorithm` with `kernel`, fixed `params` and the `FitConfig` fields `options` to the rows of `split`.

    Return the seconds of the fit, its test RMSE in standard deviations of the target, the model and its predictions.
    """
    dataset, test_features, test_target = split
    config = FitConfig(get_algorithm(algorithm), get_kernel_family(kernel), memory=HOST_MEMORY, **options)
    with limit_threads():
        start_time = time.perf_counter()
        model = fit_targets([dataset], [config.with_fixed_params(params or {})])[0].model
        seconds, predictions = time.perf_counter() - start_time, model.predict_point(test_features)
    return seconds, compute_rmse(predictions, test_target) / dataset.target.std(), model, predictions


def measure_algorithms(data_directory):
    """Tune each algorithm on the GPU, on tables in `data_directory`, and refit the small one on the CPU."""
    small, large = load_split(data_directory, "pol", 2000), load_split(data_directory, "pol")
    print_table_header("pol", "Algorithm", "rbf, 1,800 rows: max |GPU - CPU| / std", "learned, 13,500 rows: s", "RMSE")
    for algorithm in ALGORITHMS:
        try:
            *_, model, predictions = time_fit(small, algorithm, "rbf", device="cuda")
            cpu_predictions = time_fit(
                small, algorithm, "rbf", model.record.params, clip=tuple(model.prediction_bounds)
            )[3]
            difference = np.abs(predictions - cpu_predictions).max() / small[0].target.std()
            print_row(algorithm, difference, *time_fit(large, algorithm, "learned", device="cuda")[:2])
        except TsvrError as error:
            print_row(algorithm, error, "", "")


def measure_solves(data_directory):
    """Time one fit with tuned hyperparameters on kin40k in `data_directory`, beside a Cholesky factorization."""
    import torch

    split = load_split(data_directory, "kin40k")
    points = torch.tensor(split[0].features, device="cuda")
    matrix = torch.cdist(points, points).neg_().exp_()
    matrix.diagonal().add_(0.1)
    for _ in range(2):  # the first run allocates the workspace
        torch.cuda.synchronize()
        start_time = time.perf_counter()
        torch.linalg.cholesky(matrix)
        torch.cuda.synchronize()
        cholesky_seconds = time.perf_counter() - start_time
    del matrix
    print_table_header("kin40k, rbf, 36,000 rows", "Work", "Seconds", "Ratio to Cholesky", "Tuned fit: s", "RMSE")
    print_row("Cholesky, float64", cholesky_seconds, 1.0, "", "")
    for algorithm, max_ratio in (("lstsvr", 2), ("tbsvr", 4)):
        tuned_seconds, rmse, model, _ = time_fit(split, algorithm, "rbf", device="cuda")
        seconds = time_fit(split, algorithm, "rbf", model.record.params, device="cuda")[0]
        print_row(algorithm, seconds, seconds / cholesky_seconds, tuned_seconds, rmse)
        check_target(f"`{algorithm}` time / Cholesky time", seconds / cholesky_seconds, "at most", max_ratio)


def time_gpytorch(split):
    """Return the seconds and the relative test RMSE of an exact Matérn-3/2 Gaussian process on `split`.

    As in Wang et al., "Exact Gaussian processes on a million data points" (2019), the length scale of each feature is
    trained on 10,000 rows, and then for three Adam steps on all rows. The time includes the solve for the predictions.
    """
    import gpytorch
    import torch

    class ExactModel(gpytorch.models.ExactGP):
        def __init__(self, features, target):
            super().__init__(features, target, gpytorch.likelihoods.GaussianLikelihood())
            self.mean = gpytorch.means.ConstantMean()
            self.kernel = gpytorch.kernels.ScaleKernel(
                gpytorch.kernels.MaternKernel(1.5, ard_num_dims=features.shape[1])
            )

        def forward(self, features):
            return gpytorch.distributions.MultivariateNormal(self.mean(features), self.kernel(features))

    dataset, test_features, test_target = split
    start_time, mean, std = time.perf_counter(), dataset.features.mean(axis=0), dataset.features.std(axis=0) + 1e-12
    features, test_features, target, test_target = (
        torch.tensor(array, dtype=torch.float32, device="cuda")
        for array in (
            *((rows - mean) / std for rows in (dataset.features, test_features)),
            *((values - dataset.target.mean()) / dataset.target.std() for values in (dataset.target, test_target)),
        )
    )
    model = ExactModel(features, target).cuda()
    likelihood = gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
    with gpytorch.settings.max_preconditioner_size(100):
        for row_count, step_count in ((10_000, 50), (len(target), 3)):
            model.set_train_data(features[:row_count], target[:row_count], strict=False)
            for _ in range(step_count):
                optimizer.zero_grad()
                (-likelihood(model(features[:row_count]), target[:row_count])).backward()
                optimizer.step()
        with torch.no_grad(), gpytorch.settings.skip_posterior_variances():
            rmse = float((model.eval()(test_features).mean - test_target).square().mean().sqrt())
    return time.perf_counter() - start_time, rmse


def compare_on_tables(data_directory, peer_name, time_peer, min_speedup):
    """Print the tuned learned kernel on each table in `data_directory`, beside the result of `time_peer(split)`.

    The targets are a speedup of at least `min_speedup` over the peer `peer_name`, and an RMSE of at most the peer's.
    """
    print_table_header(f"learned, against {peer_name}", "Table", "GPU: s", "RMSE", "Peer: s", "RMSE", "Speedup")
    for name in TABLE_PATHS:
        split = load_split(data_directory, name)
        (seconds, rmse, *_), (peer_seconds, peer_rmse, *_) = (
            time_fit(split, "lstsvr", "learned", device="cuda"),
            time_peer(split),
        )
        print_row(name, seconds, rmse, peer_seconds, peer_rmse, peer_seconds / seconds)
        check_target(f"{name}: speedup over {peer_name}", peer_seconds / seconds, "at least", min_speedup)
        check_target(f"{name}: RMSE / RMSE of {peer_name}", rmse / peer_rmse, "at most", 1)


def time_exact_cpu_fit(split):
    return time_fit(split, "lstsvr", "learned", landmark_count=len(split[0]))


def measure_million_rows(data_directory):
    """Tune the learned kernel on a million simulated rows of 12 features. `data_directory` is unused."""
    rng = np.random.default_rng(0)
    x = rng.uniform(-1, 1, (12, 1_020_000))
    signal = np.sin(3 * x[0] * x[1] + 2 * x[2]) + np.abs(x[3] + x[4] * x[5]) + 0.5 * x[11]
    signal += np.cos(4 * np.linalg.norm(x[6:10], axis=0)) * x[10]
    split = make_split(np.ascontiguousarray(x.T), signal + 0.1 * rng.normal(size=len(signal)), 1_000_000)
    print_table_header("learned, 1,000,000 x 12", "Device", "Seconds", "RMSE", "Representation")
    results = []
    for device in ("cuda", "cpu"):
        results.append(result := time_fit(split, "lstsvr", "learned", device=device))
        print_row(device, *result[:2], result[2].record.representation)
    check_target("A million rows: seconds", results[0][0], "at most", 300)
    check_target("A million rows: RMSE / RMSE of the CPU's approximation", results[0][1] / results[1][1], "at most", 1)


SECTIONS = {
    "solves": measure_solves,
    "million": measure_million_rows,
    "gpytorch": lambda data_directory: compare_on_tables(data_directory, "GPyTorch", time_gpytorch, 3),
    "cpu": lambda data_directory: compare_on_tables(data_directory, "the CPU's exact kernel", time_exact_cpu_fit, 10),
    "algorithms": measure_algorithms,
}


def main():
    data_directory, start_time = Path(sys.argv[1]), time.perf_counter()
    open_backend("cuda")
    import torch

    print(f"{torch.cuda.get_device_name()}, {get_cpu_count()} cores, torch {torch.__version__}")
    print(f"Start-up: {time.perf_counter() - start_time:.1f} s")
    time_fit(load_split(data_directory, "kin40k", 7000), "lstsvr", "learned", device="cuda")  # loads the CUDA kernels
    for name in sys.argv[2:] or SECTIONS:
        SECTIONS[name](data_directory)
    print_target_results()


if __name__ == "__main__":
    main()
