"""The `generate` command."""

from typing import Annotated, Literal

from typer import Argument, Option

from tsvr_cli.cli import options
from tsvr_cli.names import NOISE_KINDS, SYNTHETIC_FUNCTION_NAMES, resolve_choice


def generate_dataset(
    function_name: Annotated[
        str,
        Argument(
            metavar="NAME", help=f"Test function. One of {', '.join(SYNTHETIC_FUNCTION_NAMES)}.", show_default=False
        ),
    ],
    row_count: Annotated[int, Option("--rows", min=1, max=10**9, metavar="N", help="Number of rows.")] = 500,
    noise_specs: Annotated[
        options.StringList,
        Option(
            "--noise",
            metavar="KIND:SIZE",
            help=f"Add noise to the target. KIND is one of {', '.join(NOISE_KINDS)}. SIZE is the scale, in the units "
            "of the target. Repeatable.",
        ),
    ] = None,
    noise_profile: Annotated[
        Literal["even", "rising", "middle"],
        Option(
            "--spread",
            metavar="NAME",
            help="How the noise scale varies along the first feature. even: constant. rising: increasing linearly from "
            "0. middle: largest at the center of the range and 0 at both ends.",
        ),
    ] = "even",
    seed: options.SeedOption = 0,
    output_path: options.RowOutputOption = None,
) -> None:
    """Generate a synthetic data set from a standard test function.

    \b
    Example:
      tsvr generate sinc --rows 200 --noise gaussian:0.1 -o sinc.csv
    """
    from tsvr_cli.evaluation.contamination import parse_noise
    from tsvr_cli.evaluation.synthetic import BENCHMARK_FUNCTIONS, generate_blocks
    from tsvr_cli.io.output import check_output_paths, resolve_destination
    from tsvr_cli.io.row_writer import open_row_writer
    from tsvr_cli.io.xlsx_writer import check_sheet_size

    function = BENCHMARK_FUNCTIONS[resolve_choice(function_name, SYNTHETIC_FUNCTION_NAMES, "function")]
    noise_distributions = [parse_noise(noise_spec, "--noise") for noise_spec in noise_specs or ()]
    destination = resolve_destination("--output", output_path)
    check_sheet_size(destination, row_count)
    check_output_paths({"--output": output_path}, [])
    with open_row_writer(destination, [], [*function.feature_names, "y"]) as writer:
        for columns in generate_blocks(function, row_count, noise_distributions, noise_profile, seed):
            writer.write_batch([], columns)
