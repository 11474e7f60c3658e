"""The report's figures, sized for a paper. Each row has the same colour and marker in all of them.

Each public function yields its figure, or nothing if the comparison has nothing to show in it.
"""

import itertools
import math
import textwrap
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from apl_bench.analysis import stats
from apl_bench.analysis.comparison import Comparison
from apl_bench.analysis.runs import Runs
from apl_bench.analysis.stats import recorded_mean
from apl_bench.report.tables import printable_line

Style = dict[str, Any]
Measure = Callable[[Runs], np.ndarray]

RC_PARAMS: dict[Any, Any] = {
    **{"font.size": 7.5, "axes.titlesize": 8.5, "xtick.labelsize": 7, "ytick.labelsize": 7, "legend.frameon": False},
    **{"axes.spines.top": False, "axes.spines.right": False, "axes.linewidth": 0.6, "axes.axisbelow": True},
    **{"axes.grid": True, "grid.color": "#e8e8e8", "grid.linewidth": 0.5, "lines.linewidth": 1.1},
    **{"xtick.major.width": 0.6, "ytick.major.width": 0.6, "lines.markersize": 2.8, "lines.markeredgewidth": 0.6},
    "text.parse_math": False,  # a dollar in a name is a dollar
    "text.usetex": False,
    "pdf.fonttype": 42,  # publishers refuse Type 3
    "svg.hashsalt": "apl-gym",
}
"""The matplotlib settings under which the figures must be drawn and saved."""
_PAGE_WIDTH = 7.0  # inches: the text of a two-column page
# Okabe and Ito's colours, which the colour-blind can tell apart, and then some of Paul Tol's.
_COLOURS = (
    *("#D55E00", "#0072B2", "#009E73", "#CC79A7", "#E69F00", "#56B4E9"),
    *("#882255", "#999933", "#332288", "#44AA99"),
)
_THIN_LINES: Style = {"linewidth": 0.8, "markersize": 2.2}
_MARKERS = "os^Dv<>pPXh"
_BOUND_DASHES = ((0, (1, 1.5)), (0, (5, 1.5, 1, 1.5)), (0, (7, 2.5)), (0, (3, 1.5, 1, 1.5, 1, 1.5)))
_PCB_SUFFIX = "_pcb"
_MAX_NAME_LENGTH = 34
_MAX_BOLD_BANDS = 7  # with more agents, the confidence bands would hide the lines


@dataclass(frozen=True, kw_only=True)
class Plot:
    """A figure with its caption, and the stem of its file's name."""

    name: str
    figure: Figure
    caption: str


def curves(comparison: Comparison) -> Iterator[Plot]:
    """Plot the learning curves with confidence bands, a panel for each data set, with the bounds as level lines."""
    datasets, baseline = comparison.datasets, comparison.baseline
    names = [name for name in comparison.ranked_agents if any(comparison.finished(name, data) for data in datasets)]
    if not names:
        return
    figure, grid = _panels(datasets, columns := _column_count(len(datasets)), 2.4)
    styles, is_crowded = _row_styles(comparison), len(names) > _MAX_BOLD_BANDS
    for index, (axes, data) in enumerate(zip(grid, datasets, strict=True)):
        for name in reversed(names):
            if runs := comparison.finished(name, data):
                mean, half = stats.band(100 * runs["accuracy"])
                alpha = 0.07 if is_crowded and name != baseline else 0.17
                axes.fill_between(runs.labels, mean - half, mean + half, color=styles[name]["color"], alpha=alpha, lw=0)
                style: Style = {**styles[name], **(_THIN_LINES if is_crowded else {})}
                axes.plot(runs.labels, mean, **style, markevery=max(1, len(mean) // 10), zorder=2 + (name == baseline))
        for name in comparison.bounds:
            if runs := comparison.finished(name, data):
                axes.axhline(100 * runs["final"].mean(), **styles[name], zorder=1)
        low, high = axes.get_ylim()
        name = "balanced " * all(runs.facts.balanced for runs in comparison.runs.values()) + "accuracy, %"
        axes.set(xlabel="labels", ylabel="" if index % columns else name, ylim=(max(low, 0), min(high, 100.5)))
    _add_row_legend(figure, comparison, [*names, *comparison.bounds])
    caption = "The mean over seeds, with its 95% confidence band."
    if comparison.bounds:
        caption += " Grey lines have no queries."
    yield Plot(name="curves", figure=figure, caption=caption)


def gains(comparison: Comparison) -> Iterator[Plot]:
    """Plot each agent's paired lead over the baseline in a panel of its own, which stays legible for many agents."""
    leads: dict[str, dict[str, np.ndarray]] = {}
    for name, data in itertools.product(comparison.ranked_agents, comparison.datasets):
        ranked = comparison.standings[data].runs
        runs, baseline = ranked.get(name), ranked.get(comparison.baseline)
        if runs and baseline and runs is not baseline and np.array_equal(runs.labels, baseline.labels):
            leads.setdefault(name, {})[data] = 100 * (runs["accuracy"] - baseline["accuracy"])
    if not leads:
        return
    columns = _column_count(len(leads), 6 if len(leads) > 8 else 4)
    height = 1.25 if len(leads) > 4 else 1.9
    figure, grid = _panels([comparison.label(name) for name in leads], columns, height, share_axes=True)
    styles: dict[str, Style] = {
        data: {"color": colour} for data, colour in zip(comparison.datasets, itertools.cycle(_COLOURS))
    }
    for index, (axes, by_data) in enumerate(zip(grid, leads.values(), strict=True)):
        axes.axhline(0, color="#111111", linewidth=0.6)
        for data, lead in by_data.items():
            mean, half = stats.band(lead, comparison.ranking(data).level)
            axes.fill_between(range(len(mean)), mean - half, mean + half, **styles[data], alpha=0.2, lw=0)
            axes.plot(mean, **styles[data])
        axes.set_xlabel("round" if index >= len(leads) - columns else "")
    figure.supylabel(f"points over {_shorten(comparison.baseline, 18)}", fontsize="medium")
    _add_legend(figure, styles)
    caption = (
        f"Each agent's lead over {comparison.baseline}, paired by seed, with a band as wide as the tests' intervals."
    )
    yield Plot(name="gains", figure=figure, caption=caption)


def wins(comparison: Comparison) -> Iterator[Plot]:
    """Plot the matrix of pairwise wins in final accuracy."""
    tested = [ranking for data in comparison.datasets if (ranking := comparison.ranking(data)).is_tested]
    order = (*comparison.ranked_agents, *comparison.bounds)
    names = [name for name in order if any(name in some for some in tested)]
    if len(names) < 2:
        return
    titles = [_shorten(comparison.label(name), 24) for name in names]
    side = 1.0 + 0.24 * len(names) + 0.055 * max(map(len, titles))
    figure = Figure(figsize=(side + 0.9, side), layout="constrained")
    axes, shares = figure.subplots(), np.full((len(names), len(names)), np.nan)
    for (row, one), (column, other) in itertools.permutations(enumerate(names), 2):
        shared = [some for some in tested if one in some and other in some]
        leads = [lead for some in shared for lead in some.scores[one] - some.scores[other]]
        if leads:
            shares[row, column] = share = 50 * (1 + np.sign(np.round(leads, 10)).mean())
            if count := sum(some.beats(one, other) for some in shared):
                axes.text(column, row, str(count), ha="center", va="center", color="white" if share > 80 else "black")
    edges = np.arange(len(names) + 1) - 0.5
    colours = colormaps["RdBu"].with_extremes(bad="#dddddd")
    mesh = axes.pcolormesh(edges, edges, shares, cmap=colours, vmin=0, vmax=100, edgecolors="white", linewidth=0.6)
    axes.set_xticks(range(len(names)), titles, rotation=45, ha="right", rotation_mode="anchor")
    axes.set_yticks(range(len(names)), titles)
    axes.set(aspect="equal", ylim=(edges[-1], edges[0]))
    axes.tick_params(length=0)
    axes.grid(False)
    axes.spines[:].set_visible(False)
    figure.colorbar(mesh, label="paired runs that the row wins, %", shrink=0.6)
    caption = (
        f"A number counts the sets, of {len(tested)}, on which the row beats the column in final accuracy, by "
        "paired t-tests with Holm's correction over all the pairs of a set. In the colour, a tie counts as half a win."
    )
    yield Plot(name="wins", figure=figure, caption=caption)


def balance(comparison: Comparison) -> Iterator[Plot]:
    """Plot the class balance of the labelled images, by round."""
    caption = (
        "The entropy of the true classes of all the labels so far: 1 is as many of each class, and 0 is one class."
    )
    return _plot_by_round(comparison, "balance", {"class balance": lambda runs: runs["class_balance"]}, caption)


def pseudo_labels(comparison: Comparison) -> Iterator[Plot]:
    """Plot the accuracy and the number of pseudo-labels, in the rounds that have any."""

    def where_any(runs: Runs, values: np.ndarray) -> np.ndarray:
        return np.where(runs["pseudo_labels"] > 0, values, np.nan)

    measures: dict[str, Measure] = {
        "pseudo-labels right, %": lambda runs: where_any(runs, 100 * runs["pseudo_accuracy"]),
        "pseudo-labels": lambda runs: where_any(runs, runs["pseudo_labels"]),
    }
    caption = "Self-training's pseudo-labels in each round (the paper's Table 5)."
    return _plot_by_round(comparison, "pseudo-labels", measures, caption)


def wrong_labels(comparison: Comparison) -> Iterator[Plot]:
    """Plot the share of wrong answers by round, if the oracle gave any."""
    caption = "The share of the oracle's answers so far that are wrong."
    yield from _plot_share_of_labels(comparison, "wrong_labels", "wrong-labels", "wrong answers, %", caption)


def junk_labels(comparison: Comparison) -> Iterator[Plot]:
    """Plot the share of the labels that were spent on junk by round, if any were."""
    caption = "The share of the labels so far that were spent on images of no class."
    yield from _plot_share_of_labels(comparison, "junk_labels", "junk-labels", "labels spent on junk, %", caption)


def rewards(comparison: Comparison) -> Iterator[Plot]:
    """Plot the mean reward by round."""
    caption = "The mean reward. The paper's reward depends on how spread out an action is, so it does not rank agents."
    return _plot_by_round(comparison, "rewards", {"reward": lambda runs: runs["reward"]}, caption)


def losses(comparison: Comparison) -> Iterator[Plot]:
    """Plot SAC's three losses by round."""
    measures: dict[str, Measure] = {
        "V's loss": lambda runs: runs["value_loss"],
        "Q's loss": lambda runs: runs["q_loss"],
        "actor's loss": lambda runs: runs["actor_loss"],
    }
    caption = "SAC's losses (eq. 6, 8 and 12), as means over a round's gradient steps."
    return _plot_by_round(comparison, "losses", measures, caption)


def _plot_share_of_labels(comparison: Comparison, column: str, name: str, title: str, caption: str) -> Iterator[Plot]:
    """Plot a column that counts labels as a share of all the labels, unless it is always 0."""
    if any((runs[column] > 0).any() for runs in comparison.runs.values()):
        measures: dict[str, Measure] = {title: lambda runs: 100 * runs[column] / runs["labels"].clip(1)}
        yield from _plot_by_round(comparison, name, measures, caption)


def _plot_by_round(comparison: Comparison, name: str, measures: Mapping[str, Measure], caption: str) -> Iterator[Plot]:
    """Plot means over seeds in a panel for each measure and data set, if any agent has one of the measures."""
    datasets = comparison.datasets
    lines = {
        (title, agent, data): line
        for title, measure in measures.items()
        for agent in comparison.ranked_agents
        for data in datasets
        if (runs := comparison.finished(agent, data)) and np.isfinite(line := recorded_mean(measure(runs))[1:]).any()
    }
    if not lines:
        return
    agents = list(dict.fromkeys(agent for _, agent, _ in lines))
    panels = [(title, data) for title in measures for data in datasets]
    columns = len(datasets) if 1 < len(datasets) <= 4 else _column_count(len(panels))
    figure, grid = _panels([data for _, data in panels], columns, 1.9 if len(panels) <= columns else 1.6)
    styles = _row_styles(comparison)
    for index, (axes, (title, data)) in enumerate(zip(grid, panels, strict=True)):
        for agent in reversed(agents):
            if (title, agent, data) in lines:
                line = lines[title, agent, data]
                rounds = range(1, len(line) + 1)
                axes.plot(rounds, line, **styles[agent], **_THIN_LINES, markevery=max(1, len(line) // 10))
        is_first = index % columns == 0 or data == datasets[0]
        axes.set(xlabel="round" if index >= len(panels) - columns else "", ylabel=title if is_first else "")
        axes.ticklabel_format(axis="y", useOffset=False)
    _add_row_legend(figure, comparison, agents)
    yield Plot(name=name, figure=figure, caption=caption)


def _row_styles(comparison: Comparison) -> dict[str, Style]:
    """Give each row a line style. The baseline is black, and an agent's `_pcb` form is the agent dashed and hollow."""
    bases = list(dict.fromkeys(name.removesuffix(_PCB_SUFFIX) for name in comparison.agents))
    others = [base for base in bases if base != comparison.baseline.removesuffix(_PCB_SUFFIX)]
    styles: dict[str, Style] = {}
    for name in comparison.agents:
        base = name.removesuffix(_PCB_SUFFIX)
        colour = _COLOURS[others.index(base) % len(_COLOURS)] if base in others else "#111111"
        styles[name] = {"color": colour, "marker": _MARKERS[bases.index(base) % len(_MARKERS)]}
        if name != base:
            styles[name] |= {"linestyle": (0, (3, 1.2)), "markerfacecolor": "white"}
    for name, dashes in zip(comparison.bounds, itertools.cycle(_BOUND_DASHES)):
        styles[name] = {"color": "#777777", "linewidth": 0.8, "linestyle": dashes}
    return styles


def _panels(titles: list[str], columns: int, height: float, *, share_axes: bool = False) -> tuple[Figure, list[Axes]]:
    """Make a grid with a panel for each title, each `height` inches high."""
    rows = math.ceil(len(titles) / columns)
    width = _PAGE_WIDTH if columns > 1 else 0.6 * _PAGE_WIDTH
    figure = Figure(figsize=(width, rows * height + 0.25), layout="constrained")
    grid = list(figure.subplots(rows, columns, squeeze=False, sharex=share_axes, sharey=share_axes).flat)
    for spare in range(len(titles), len(grid)):
        grid[spare - columns].tick_params(labelbottom=True)
        grid[spare].remove()
    for axes, title in zip(grid, titles, strict=False):
        axes.set_title(textwrap.fill(_shorten(title, 2 * _MAX_NAME_LENGTH), int(11 * width / columns)))
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, steps=[1, 2, 5, 10]))
    return figure, grid[: len(titles)]


def _column_count(count: int, limit: int = 4) -> int:
    """Find how many columns, up to `limit`, spread `count` items evenly over the fewest rows."""
    return math.ceil(count / math.ceil(count / limit))


def _add_legend(figure: Figure, entries: dict[str, Style]) -> None:
    """Add a legend below the panels, growing the figure so that they keep their size."""
    names = [_shorten(name) for name in entries]
    width, height = figure.get_size_inches()
    columns = _column_count(len(names), max(1, int(width / (0.55 + 0.06 * max(map(len, names))))))
    handles = [Line2D([], [], **style) for style in entries.values()]
    legend = figure.legend(handles, ["."] * len(names), loc="outside lower center", ncols=columns, handlelength=2.6)
    for text, name in zip(legend.get_texts(), names, strict=True):
        text.set_text(name)  # given as a label, a name that begins with an underscore would be dropped
    figure.set_size_inches(width, height + 0.16 * math.ceil(len(names) / columns))


def _add_row_legend(figure: Figure, comparison: Comparison, names: list[str]) -> None:
    styles = _row_styles(comparison)
    _add_legend(figure, {comparison.label(name): styles[name] for name in names})


def _shorten(name: str, limit: int = _MAX_NAME_LENGTH) -> str:
    """Cut out the middle of a long name."""
    name = printable_line(name)
    return name if len(name) <= limit else f"{name[: limit // 2]}…{name[1 - limit // 2 :]}"
