"""The time of a tuned `tsvr fit` with the Huber, nu and quantile algorithms, relative to `tbsvr`."""

import numpy as np
from measure import OUTPUT_DIRECTORY, check_target, print_row, print_table_header, time_tsvr

ALGORITHMS = "hubertsvr", "nutsvr", "tsvqr", "nusvr"


def measure_time_ratios(kernel, row_count):
    """Return the seconds that `tbsvr` takes, and the ratio to that time for each of `ALGORITHMS`.

    Each fit uses `kernel` on `row_count` rows of `friedman1`.
    """
    path = OUTPUT_DIRECTORY / f"friedman_{row_count}.csv"
    time_tsvr("generate", "friedman1", "--rows", row_count, "--noise", "gaussian:1", "-o", path)
    tbsvr_seconds, *other_seconds = (
        time_tsvr("fit", path, "-a", algorithm, "-k", kernel).seconds for algorithm in ("tbsvr", *ALGORITHMS)
    )
    return tbsvr_seconds, np.array(other_seconds) / tbsvr_seconds


def run_benchmarks(data_directory):
    title = "Tuned `fit` on `friedman1`: time ratio (algorithm / `tbsvr`)"
    print_table_header(title, "Kernel", "Rows", "`tbsvr` time (s)", *ALGORITHMS)
    max_ratios = np.zeros(len(ALGORITHMS))
    for kernel in ("linear", "rbf"):
        for row_count in (400, 5_000, 100_000):
            tbsvr_seconds, ratios = measure_time_ratios(kernel, row_count)
            print_row(kernel, f"{row_count:,}", tbsvr_seconds, *ratios)
            max_ratios = np.maximum(max_ratios, ratios)
    for algorithm, ratio in zip(ALGORITHMS, max_ratios, strict=True):
        check_target(f"Maximum time ratio (`{algorithm}` / `tbsvr`)", ratio, "at most", 3)
