"""Li and Fan's experiment on its five data sets, with both evaluation protocols and both solvers."""

from benchmark_data import list_paper_datasets
from measure import print_row, print_table_header, run_tsvr_json

RESULT_TITLES = {"rmse": "RMSE", "support_vectors": "Support vectors", "fit_seconds": "Time of a single fit (ms)"}


def run_benchmarks(data_directory):
    for title, options, result_keys in (
        ("nested cross-validation", (), RESULT_TITLES),
        ("nested cross-validation, `--solver quadprog`", ("--solver", "quadprog"), ["fit_seconds"]),
        ("`--protocol paper` (optimistically biased)", ("--protocol", "paper"), ["rmse"]),
        ("nested cross-validation, `--kernel rbf`", ("--kernel", "rbf"), ["rmse", "support_vectors"]),
    ):
        study = run_tsvr_json("compare", *list_paper_datasets(data_directory), *options)
        for result_key in result_keys:
            print_study_table(study, f"{RESULT_TITLES[result_key]}: {title}", result_key)


def format_result(value, result_key):
    if result_key == "rmse":
        return f"{value:.4g}"
    return value * 1000 if result_key == "fit_seconds" else round(value)


def print_study_table(study, title, result_key):
    """Print the field `result_key` for each data set and algorithm in `study`, the JSON output of `compare`.

    `title` is the heading of the table.
    """
    algorithms = list(study["ranks"])
    print_table_header(title, "Data set", *algorithms)
    for dataset in study["datasets"]:
        cells = [
            format_result(result[result_key], result_key)
            for result in study["results"]
            if result["dataset"] == dataset["name"] and result["algo"] in algorithms
        ]
        print_row(dataset["name"], *cells)
    if result_key == "rmse":
        print_row("mean rank", *study["ranks"].values())
        p_value, critical_difference = study["friedman"]["iman_davenport_p"], study["friedman"]["critical_difference"]
        print(f"\nIman-Davenport p = {p_value:.2g}; critical difference {critical_difference:.2f}.")
