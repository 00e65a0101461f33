"""The time of linear models for ten targets compared with one target, on 100,000 x 50."""

from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.csv
from measure import MODEL_PATH, OUTPUT_DIRECTORY, check_target, print_row, print_table_header, time_call, time_tsvr

ROW_COUNT, FEATURE_COUNT, TARGET_COUNT = 100_000, 50, 10


def run_benchmarks(data_directory):
    from sklearn.linear_model import Ridge, RidgeCV

    from tsvr_cli.estimators import LSTSVR

    rng, path = np.random.default_rng(0), OUTPUT_DIRECTORY / "targets.csv"
    features = rng.normal(size=(ROW_COUNT, FEATURE_COUNT)).round(5)
    coefficients = rng.normal(size=(FEATURE_COUNT, TARGET_COUNT))
    targets = (features @ coefficients + 3 * rng.normal(size=(ROW_COUNT, TARGET_COUNT))).round(5)
    names = [*(f"x{j}" for j in range(FEATURE_COUNT)), *(f"y{k}" for k in range(TARGET_COUNT))]
    pyarrow.csv.write_csv(pa.table(dict(zip(names, [*features.T, *targets.T], strict=True))), path)
    title = f"{TARGET_COUNT} targets on {ROW_COUNT:,} x {FEATURE_COUNT}"
    print_table_header(title, "Workload", "1 target (s)", f"{TARGET_COUNT} targets (s)", "Time ratio")
    for command in (["fit"], ["fit", "-p", "c=1"], ["fit", "-a", "tbsvr"], ["cv"]):
        arguments = [*command, path, *(["-o", MODEL_PATH] if command[0] == "fit" else [])]
        single_seconds = time_tsvr(*arguments, "-t", "y0", "--drop", "y*", max_runs=5).seconds
        multi_seconds = time_tsvr(*arguments, "-t", "y*", max_runs=5).seconds
        time_ratio = multi_seconds / single_seconds
        print_row(f"`{' '.join(command)}`", single_seconds, multi_seconds, time_ratio)
        if command == ["fit"]:
            check_target(f"Tuned linear `fit`: time ratio ({TARGET_COUNT} targets / 1)", time_ratio, "at most", 2)
    for model in (LSTSVR(), Ridge(), LSTSVR(c=None), RidgeCV()):
        single_seconds, _ = time_call(partial(model.fit, features, targets[:, 0]), max_runs=5)
        multi_seconds, _ = time_call(partial(model.fit, features, targets), max_runs=5)
        print_row(f"`{model}`, in memory", single_seconds, multi_seconds, multi_seconds / single_seconds)
