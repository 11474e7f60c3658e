"""What the figures share: a paper's sizes, and a look for each row that is the same in all of them."""

import math
import textwrap
from dataclasses import dataclass
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from apl_bench.analysis.study import Study
from apl_bench.report.cells import label

WIDTH = 7.0  # inches: the text of a two-column page
RC: dict[Any, Any] = {
    **{"font.size": 7.5, "axes.titlesize": 8.5, "xtick.labelsize": 7, "ytick.labelsize": 7, "legend.frameon": False},
    **{"axes.spines.top": False, "axes.spines.right": False, "axes.linewidth": 0.6, "axes.axisbelow": True},
    **{"axes.grid": True, "grid.color": "#e8e8e8", "grid.linewidth": 0.5, "lines.linewidth": 1.1},
    **{"xtick.major.width": 0.6, "ytick.major.width": 0.6, "lines.markersize": 2.8, "lines.markeredgewidth": 0.6},
    "text.parse_math": False,  # a dollar in a name is a dollar
    "text.usetex": False,
    "pdf.fonttype": 42,  # publishers refuse Type 3
    "svg.hashsalt": "apl-gym",
}
# Okabe and Ito's colours, which the colour-blind can tell apart, and then some of Paul Tol's.
COLOURS = ("#D55E00", "#0072B2", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#882255", "#999933", "#332288", "#44AA99")
THIN: dict[str, Any] = {"linewidth": 0.8, "markersize": 2.2}  # for many lines
_MARKERS = "os^Dv<>pPXh"
_BOUND_DASHES = ((0, (1, 1.5)), (0, (5, 1.5, 1, 1.5)), (0, (7, 2.5)), (0, (3, 1.5, 1, 1.5, 1, 1.5)))
_BALANCED = "_pcb"
_LONGEST_NAME = 34


@dataclass(frozen=True, kw_only=True)
class Picture:
    name: str  # of its file
    figure: Figure
    caption: str


def looks(study: Study) -> dict[str, dict[str, Any]]:
    """The baseline is black. An agent's `_pcb` form has its colour and marker, dashed and hollow."""
    bases = dict.fromkeys(name.removesuffix(_BALANCED) for name in study.agents)
    others = [base for base in bases if base != study.baseline.removesuffix(_BALANCED)]
    styles: dict[str, dict[str, Any]] = {}
    for name in study.agents:
        base = name.removesuffix(_BALANCED)
        colour = COLOURS[others.index(base) % len(COLOURS)] if base in others else "#111111"
        styles[name] = {"color": colour, "marker": _MARKERS[list(bases).index(base) % len(_MARKERS)]}
        if name != base:
            styles[name] |= {"linestyle": (0, (3, 1.2)), "markerfacecolor": "white"}
    for number, name in enumerate(study.bounds):
        styles[name] = {"color": "#777777", "linewidth": 0.8, "linestyle": _BOUND_DASHES[number % len(_BOUND_DASHES)]}
    return styles


def short(name: str, most: int = _LONGEST_NAME) -> str:
    name = " ".join("".join(sign if sign.isprintable() else " " for sign in name).split())
    return name if len(name) <= most else f"{name[: most // 2]}…{name[1 - most // 2 :]}"


def panels(titles: list[str], columns: int, height: float, shared: bool = False) -> tuple[Figure, list[Axes]]:
    """`height` is a panel's."""
    rows = math.ceil(len(titles) / columns)
    width = WIDTH if columns > 1 else 0.6 * WIDTH
    figure = Figure(figsize=(width, rows * height + 0.25), layout="constrained")
    grid = list(figure.subplots(rows, columns, squeeze=False, sharex=shared, sharey=shared).flat)
    for spare in range(len(titles), len(grid)):
        grid[spare - columns].tick_params(labelbottom=True)
        grid[spare].remove()
    for axes, title in zip(grid, titles, strict=False):
        axes.set_title(textwrap.fill(short(title, 2 * _LONGEST_NAME), int(11 * width / columns)))
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, steps=[1, 2, 5, 10]))
    return figure, grid[: len(titles)]


def columns_for(count: int, most: int = 4) -> int:
    return math.ceil(count / math.ceil(count / most))


def add_legend(figure: Figure, entries: dict[str, dict[str, Any]]) -> None:
    """Below the panels, which keep their size."""
    names = [short(name) for name in entries]
    width, height = figure.get_size_inches()
    columns = columns_for(len(names), max(1, int(width / (0.55 + 0.06 * max(map(len, names))))))
    handles = [Line2D([], [], **style) for style in entries.values()]
    legend = figure.legend(handles, ["."] * len(names), loc="outside lower center", ncols=columns, handlelength=2.6)
    for text, name in zip(legend.get_texts(), names, strict=True):
        text.set_text(name)  # given as a label, a name that begins with an underscore would be dropped
    figure.set_size_inches(width, height + 0.16 * math.ceil(len(names) / columns))


def row_legend(figure: Figure, study: Study, names: list[str]) -> None:
    styles = looks(study)
    add_legend(figure, {label(study, name): styles[name] for name in names})
