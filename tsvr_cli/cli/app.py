"""The Typer application. Commands import their dependencies when they run, so that `--help` does not load numpy."""

from collections import Counter
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from tsvr_cli import __version__
from tsvr_cli.cli.compare import compare_models
from tsvr_cli.cli.completion import print_completion_script
from tsvr_cli.cli.cv import cross_validate_model
from tsvr_cli.cli.explain import explain_predictions
from tsvr_cli.cli.export import export_model
from tsvr_cli.cli.fit import fit_model
from tsvr_cli.cli.generate import generate_dataset
from tsvr_cli.cli.inspect import inspect_model
from tsvr_cli.cli.options import expand_option_groups
from tsvr_cli.cli.predict import predict_rows
from tsvr_cli.cli.rank import rank_models
from tsvr_cli.cli.score import score_model
from tsvr_cli.errors import UsageError

COMMANDS: dict[str, Any] = {
    "fit": fit_model,
    "predict": predict_rows,
    "score": score_model,
    "cv": cross_validate_model,
    "compare": compare_models,
    "rank": rank_models,
    "inspect": inspect_model,
    "explain": explain_predictions,
    "export": export_model,
    "generate": generate_dataset,
    "completion": print_completion_script,
}
# The options of `compare` that are not repeatable, but accept a comma-separated list.
COMMA_SEPARATED_OPTIONS = ("--algo", "--kernel", "--contaminate")


class _StrictCommand(TyperCommand):
    """A command that rejects a repeated single-value option, where Typer would silently use the last value."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        option_counts: Counter[Any] = Counter(self.make_parser(ctx).parse_args(list(args))[2])
        for option, count in option_counts.items():
            if count > 1 and not (option.multiple or option.is_flag):
                option_name = max(option.opts, key=len)
                is_list_option = self.name == "compare" and option_name in COMMA_SEPARATED_OPTIONS
                hint = "; separate its values with commas" if is_list_option else ""
                raise UsageError(f"{option_name} is given {count} times, but may be given only once{hint}")
        return super().parse_args(ctx, args)


# Help is plain text, because formatting it with rich takes three times as long.
app = typer.Typer(
    name="tsvr",
    add_completion=False,
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["--help", "-h"]},
)
for command_name, command in COMMANDS.items():
    app.command(command_name, cls=_StrictCommand)(expand_option_groups(command))


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"tsvr {__version__}")
        raise typer.Exit


@app.callback()
def handle_global_options(
    should_print_version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version and exit.")
    ] = False,
) -> None:
    """Fit, evaluate and apply twin support vector regression models.

    \b
    Examples:
      tsvr compare data.csv
      tsvr fit data.csv --kernel learned -o m.joblib
      tsvr predict m.joblib new.csv
    """
