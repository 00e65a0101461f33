"""Option validation, style, layout and file output shared by all figures."""

import logging
import textwrap
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from tsvr_cli.arrays import IndexArray
from tsvr_cli.data.dataset import Column, Dataset
from tsvr_cli.errors import TsvrError, UsageError
from tsvr_cli.io.output import write_atomically
from tsvr_cli.model.model import Model
from tsvr_cli.text import escape_control_characters

BLUE, ORANGE, GREY = "#1f6fb2", "#d9730d", "#8a8a8a"
PRINT_DPI = 300
MAX_SCATTER_POINTS, MAX_TARGET_PANELS = 5000, 12
# Based on the Okabe-Ito palette, which is distinguishable with color vision deficiencies.
COLOR_PALETTE = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#6b4c9a")
RC_PARAMS: Any = {
    "text.parse_math": False,  # column names can contain math syntax, as in 50%_$
    "text.usetex": False,
    "axes.formatter.use_mathtext": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "font.size": 10,
    "legend.frameon": False,
    "figure.titlesize": 10,
    "axes.formatter.limits": (-4, 5),  # longer tick labels would overlap
    "pdf.fonttype": 42,
    "ps.fonttype": 42,
}


def check_curves_figure(figure_type: str, datasets: Sequence[Dataset]) -> None:
    """Raise TsvrError if `figure_type` is "curves" and any of `datasets` is not a single non-categorical feature."""
    if figure_type == "curves" and not all(dataset.is_univariate for dataset in datasets):
        raise TsvrError(
            "--figure curves requires exactly one feature, which must not be categorical; select one with --features"
        )


def check_plot_options(path: Path | None, figure_type: str = "auto") -> None:
    """Validate --plot (`path`) and --figure (`figure_type`), and check that matplotlib is installed if required."""
    if figure_type != "auto" and not path:
        raise UsageError("--figure requires --plot; add --plot FILE")
    if path and path.suffix.lower() not in (".png", ".svg", ".pdf", ".eps"):
        raise UsageError(f"--plot {path} must end in .png, .svg, .pdf or .eps")
    if path and not find_spec("matplotlib"):
        raise TsvrError("--plot requires matplotlib; install tsvr with the plot extra: pip install '.[plot]'")


@dataclass(frozen=True)
class TargetPanel:
    """The subfigure of one target in a figure of `panel_count` vertically stacked targets."""

    subfigure: Any
    panel_count: int


type PlotDestination = Path | TargetPanel


def plot_targets(path: Path, plot_target: Callable[..., None], arguments_by_target: Sequence[tuple[Any, ...]]) -> None:
    """Call `plot_target(destination, *arguments)` for each of `arguments_by_target`, and save the result to `path`.

    The panels are stacked vertically. Only the first `MAX_TARGET_PANELS` targets are plotted.
    """
    if len(arguments_by_target) == 1:
        plot_target(path, *arguments_by_target[0])
        return
    with open_figure(path, 1, 1) as figure:
        for subfigure, arguments in zip(
            figure.subfigures(panel_count := min(len(arguments_by_target), MAX_TARGET_PANELS)),
            arguments_by_target,
            strict=False,
        ):
            plot_target(TargetPanel(subfigure, panel_count), *arguments)


@contextmanager
def open_figure(destination: PlotDestination, width_inches: float, height_inches: float) -> Iterator[Any]:
    """Yield a new figure of `width_inches` by `height_inches`, and save it on exit if `destination` is a path.

    If `destination` is a panel, yield its subfigure after enlarging the parent figure to fit the requested size.
    """
    import matplotlib
    from matplotlib.figure import Figure

    if isinstance(destination, TargetPanel):
        parent_figure = destination.subfigure.figure
        parent_figure.set_size_inches(
            np.maximum(parent_figure.get_size_inches(), (width_inches, height_inches * destination.panel_count))
        )
        yield destination.subfigure
        return
    # Suppress the warning that EPS renders transparent markers as opaque.
    logging.getLogger("matplotlib.backends.backend_ps").setLevel(logging.ERROR)
    with matplotlib.rc_context(RC_PARAMS), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = Figure(figsize=(width_inches, height_inches), layout="constrained")
        yield figure
        with write_atomically(destination) as file:
            figure.savefig(file, format=destination.suffix[1:].lower(), dpi=PRINT_DPI)


def format_model_name(model: Model) -> str:
    return f"{format_label(model.record.title)}, {model.record.kernel_name} kernel"


def configure_x_ticks(axes: Any, column: Column, tick_count: int = 8) -> None:
    """Set about `tick_count` ticks on the x-axis of `axes`, formatted as dates if `column` is a date column."""
    if column.kind != "date":
        axes.locator_params(axis="x", nbins=tick_count)
        return
    from matplotlib.dates import AutoDateLocator, ConciseDateFormatter

    axes.xaxis.set_major_locator(locator := AutoDateLocator(minticks=tick_count // 2, maxticks=tick_count + 2))
    axes.xaxis.set_major_formatter(ConciseDateFormatter(locator))


def add_bottom_legend(figure: Any, axes: Any) -> None:
    """Add a legend of the collections and lines of `axes` at the bottom of `figure`."""
    # The labels are passed explicitly, because matplotlib otherwise skips labels that start with an underscore.
    artists = [*axes.collections, *axes.lines]
    figure.legend(
        artists, [artist.get_label() for artist in artists], loc="outside lower center", ncols=min(len(artists), 4)
    )


def format_label(text: str, max_length: int = 40) -> str:
    """Escape the control characters in `text`, and truncate it to `max_length` characters with an ellipsis."""
    text = escape_control_characters(text)
    return text if len(text) <= max_length else text[: max_length - 1] + "…"


def wrap_title(title: str, line_length: int = 95) -> str:
    return textwrap.fill(title, line_length)


def sample_row_indices(row_count: int) -> IndexArray:
    """Return at most `MAX_SCATTER_POINTS` indices below `row_count`, drawn with a fixed seed to limit overplotting."""
    return np.random.default_rng(0).permutation(row_count)[:MAX_SCATTER_POINTS]
