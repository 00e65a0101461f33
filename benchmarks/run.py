"""Benchmark tsvr against external estimators and print Markdown. The exit status is 1 if a target is missed."""

import argparse
import compileall
from pathlib import Path

import ablation
import baselines
import defaults
import explain
import export
import intervals
import kernels
import large
import linear
import measure
import multi_target
import paper
import real_world
import reliability
import scale
import series
import survey

import tsvr_cli

# Each function takes the data directory.
SECTIONS = {
    "linear": linear.run_benchmarks,
    "baselines": baselines.run_benchmarks,
    "scale": scale.run_benchmarks,
    "survey": survey.run_benchmarks,
    "kernels": kernels.run_benchmarks,
    "splits": kernels.measure_alternative_splits,
    "intervals": intervals.run_benchmarks,
    "field": real_world.run_benchmarks,
    "field-splits": real_world.measure_alternative_splits,
    "field-hinged": real_world.measure_hinge_algorithms,
    "large": large.run_benchmarks,
    "parts": ablation.run_benchmarks,
    "trust": reliability.run_benchmarks,
    "reported-score": defaults.measure_reported_score,
    "bias": defaults.measure_bias,
    "explain": explain.run_benchmarks,
    "export": export.run_benchmarks,
    "series": series.run_benchmarks,
    "targets": multi_target.run_benchmarks,
    "paper": paper.run_benchmarks,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a directory with the data sets in paper/, large/, big/ and field/")
    parser.add_argument("sections", nargs="*", help=f"one or more of {', '.join(SECTIONS)} (default: all)")
    arguments = parser.parse_args()
    if unknown_sections := set(arguments.sections) - set(SECTIONS):
        parser.error(f"unknown section {', '.join(unknown_sections)}")
    measure.OUTPUT_DIRECTORY.mkdir(exist_ok=True)
    # pip compiled the external libraries to bytecode, but does not compile an editable installation.
    compileall.compile_dir(Path(tsvr_cli.__file__).parent, quiet=1)
    print(measure.describe_environment())
    for name in arguments.sections or SECTIONS:
        SECTIONS[name](arguments.data)
    measure.print_target_results()
    return 0 if all(result.is_met for result in measure.target_results) else 1


if __name__ == "__main__":
    raise SystemExit(main())
