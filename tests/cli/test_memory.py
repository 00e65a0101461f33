"""Tests that the peak memory of a process stays below --memory, whether the command succeeds or is rejected."""

import re
import subprocess
import sys
import time
from contextlib import suppress

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.csv
import pytest
from support import COMMAND, make_regression

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="peak memory is read from /proc")


def measure_peak_memory(*arguments):
    """Run tsvr with `arguments`, and return its peak memory in MiB, its exit status and its stderr.

    The peak is the maximum of the process's VmHWM and, if it has workers, of the sampled total PSS of all processes.
    """
    process = psutil.Popen([*COMMAND, *map(str, arguments)], stdout=subprocess.DEVNULL, stderr=subprocess.PIPE)
    peak_bytes = 0
    while process.poll() is None:
        with suppress(psutil.Error, OSError, IndexError), open(f"/proc/{process.pid}/status") as status_file:
            peak_bytes = max(peak_bytes, 1024 * int(status_file.read().partition("VmHWM:")[2].split()[0]))
            if workers := process.children():
                peak_bytes = max(peak_bytes, sum(member.memory_full_info().pss for member in (process, *workers)))
        time.sleep(0.01)
    return peak_bytes / 2**20, process.returncode, process.communicate()[1].decode()


def write_regression_csv(path, row_count, feature_count):
    features, target = make_regression(row_count, feature_count)
    table = pa.table({f"x{index}": column for index, column in enumerate(np.c_[features, target].round(3).T)})
    pyarrow.csv.write_csv(table, path)
    return path


@pytest.mark.parametrize(
    ("row_count", "feature_count", "arguments", "insufficient_megabytes", "sufficient_megabytes"),
    [
        (100, 30_000, "fit", 250, 330),
        (700_000, 10, "fit -a tbsvr --interval 0.9", 300, 440),
        (12_000, 8, "fit -k laplace -p gamma=0.5 --interval 0.9", 170, 280),
        (8000, 8, "fit -k learned --interval 0.9", 200, 330),
        (1500, 8, "compare -a lstsvr,tbsvr -k laplace -p gamma=0.5 --folds 2 --jobs 2", 160, 260),
        (1500, 8, "compare -a lstsvr,tbsvr -k laplace -p gamma=0.5 --folds 2 --jobs 2", 160, 900),
    ],
)
def test_peak_memory_within_limit(
    tmp_path, row_count, feature_count, arguments, insufficient_megabytes, sufficient_megabytes
):
    command, *options = arguments.split()
    path = write_regression_csv(tmp_path / "d.csv", row_count, feature_count)
    for limit_megabytes, expected_status in ((insufficient_megabytes, 1), (sufficient_megabytes, 0)):
        peak_megabytes, status, stderr = measure_peak_memory(command, path, *options, "--memory", f"{limit_megabytes}M")
        assert status == expected_status, stderr
        has_memory_error = bool(re.search("--memory allows|exceeds the --memory limit", stderr))
        assert has_memory_error == (expected_status == 1), stderr
        assert 50 < peak_megabytes < limit_megabytes
