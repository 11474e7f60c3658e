"""What the figures share: a paper's sizes, and a look for each row that is the same in all of them.

The figures of accuracy.

The figures of what went on in the episodes.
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

from apl_bench.analysis import significance as contests
from apl_bench.analysis import stats
from apl_bench.analysis.stats import Runs, Study
from apl_bench.report.tables import label, ranked, recorded_mean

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


_CROWD = 7  # with more agents, the bands would hide the lines


def curves(study: Study) -> Iterator[Picture]:
    names = [name for name in ranked(study) if any(study.sound(name, data) for data in study.sets)]
    if not names:
        return
    figure, grid = panels(study.sets, columns := columns_for(len(study.sets)), 2.4)
    styles, is_crowded = looks(study), len(names) > _CROWD
    for place, (axes, data) in enumerate(zip(grid, study.sets, strict=True)):
        for name in reversed(names):
            if runs := study.sound(name, data):
                mean, half = stats.band(100 * runs["accuracy"])
                faint = 0.07 if is_crowded and name != study.baseline else 0.17
                axes.fill_between(runs.labels, mean - half, mean + half, color=styles[name]["color"], alpha=faint, lw=0)
                style: dict[str, Any] = {**styles[name], **(THIN if is_crowded else {})}
                every = max(1, len(mean) // 10)
                axes.plot(runs.labels, mean, **style, markevery=every, zorder=2 + (name == study.baseline))
        for name in study.bounds:
            if runs := study.sound(name, data):
                axes.axhline(100 * runs["final"].mean(), **styles[name], zorder=1)
        low, high = axes.get_ylim()
        axes.set(xlabel="labels", ylabel="" if place % columns else "accuracy, %", ylim=(max(low, 0), min(high, 100.5)))
    row_legend(figure, study, [*names, *study.bounds])
    caption = "The mean over seeds, with its 95% confidence band." + " Grey lines have no queries." * bool(study.bounds)
    yield Picture(name="curves", figure=figure, caption=caption)


def gains(study: Study) -> Iterator[Picture]:
    """A panel for each agent, which stays legible however many there are."""
    leads: dict[str, dict[str, np.ndarray]] = {}
    for name, data in itertools.product(ranked(study), study.sets):
        runs, baseline = study.sound(name, data), study.sound(study.baseline, data)
        is_comparable = runs and baseline and name != study.baseline and np.array_equal(runs.labels, baseline.labels)
        if runs and baseline and is_comparable and len(lead := runs.minus(baseline, "accuracy")):
            leads.setdefault(name, {})[data] = 100 * lead
    if not leads:
        return
    columns = columns_for(len(leads), 6 if len(leads) > 8 else 4)
    height = 1.25 if len(leads) > 4 else 1.9
    figure, grid = panels([label(study, name) for name in leads], columns, height, shared=True)
    styles: dict[str, dict[str, Any]] = {
        data: {"color": colour} for data, colour in zip(study.sets, itertools.cycle(COLOURS))
    }
    for place, (axes, by_data) in enumerate(zip(grid, leads.values(), strict=True)):
        axes.axhline(0, color="#111111", linewidth=0.6)
        for data, lead in by_data.items():
            mean, half = stats.band(lead)
            axes.fill_between(range(len(mean)), mean - half, mean + half, **styles[data], alpha=0.2, lw=0)
            axes.plot(mean, **styles[data])
        axes.set_xlabel("round" if place >= len(leads) - columns else "")
    figure.supylabel(f"points over {short(study.baseline, 18)}", fontsize="medium")
    add_legend(figure, styles)
    caption = f"Each agent's lead over {study.baseline}, paired by seed, with its 95% confidence band."
    yield Picture(name="gains", figure=figure, caption=caption)


def wins(study: Study) -> Iterator[Picture]:
    tested = {data: contests.testable(study, data) for data in study.sets}
    names = [name for name in (*ranked(study), *study.bounds) if any(name in some for some in tested.values())]
    if len(names) < 2:
        return
    won = [contests.wins(study, data) for data in study.sets]
    titles = [short(label(study, name), 24) for name in names]
    side = 1.0 + 0.24 * len(names) + 0.055 * max(map(len, titles))
    figure = Figure(figsize=(side + 0.9, side), layout="constrained")
    axes, shares = figure.subplots(), np.full((len(names), len(names)), np.nan)
    for (row, one), (column, other) in itertools.permutations(enumerate(names), 2):
        shared = [data for data, some in tested.items() if one in some and other in some]
        leads = [lead for data in shared for lead in study.runs[one, data].minus(study.runs[other, data], "final")]
        if leads:
            shares[row, column] = share = 50 * (1 + np.sign(np.round(leads, 10)).mean())
            if count := sum((one, other) in pairs for pairs in won):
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
        f"A number counts the sets, of {len(study.sets)}, on which the row beats the column in final accuracy, by "
        "paired t-tests with Holm's correction over all the pairs of a set. In the colour, a tie counts as half a win."
    )
    yield Picture(name="wins", figure=figure, caption=caption)


Measure = Callable[[Runs], np.ndarray]


def balance(study: Study) -> Iterator[Picture]:
    caption = (
        "The entropy of the true classes of all the labels so far: 1 is as many of each class, and 0 is one class."
    )
    return _by_round(study, "balance", {"class balance": lambda runs: runs["class_balance"]}, caption)


def pseudo_labels(study: Study) -> Iterator[Picture]:
    def where_any(runs: Runs, values: np.ndarray) -> np.ndarray:
        return np.where(runs["pseudo_labels"] > 0, values, np.nan)

    measures: dict[str, Measure] = {
        "pseudo-labels right, %": lambda runs: where_any(runs, 100 * runs["pseudo_accuracy"]),
        "pseudo-labels": lambda runs: where_any(runs, runs["pseudo_labels"]),
    }
    return _by_round(
        study, "pseudo-labels", measures, "Self-training's pseudo-labels in each round (the paper's Table 5)."
    )


def wrong_labels(study: Study) -> Iterator[Picture]:
    if any((runs["wrong_labels"] > 0).any() for runs in study.runs.values()):
        measures: dict[str, Measure] = {
            "wrong answers, %": lambda runs: 100 * runs["wrong_labels"] / runs["labels"].clip(1)
        }
        yield from _by_round(
            study, "wrong-labels", measures, "The share of the oracle's answers so far that are wrong."
        )


def rewards(study: Study) -> Iterator[Picture]:
    caption = "The mean reward. The paper's reward depends on how spread out an action is, so it does not rank agents."
    return _by_round(study, "rewards", {"reward": lambda runs: runs["reward"]}, caption)


def losses(study: Study) -> Iterator[Picture]:
    measures: dict[str, Measure] = {
        "V's loss": lambda runs: runs["value_loss"],
        "Q's loss": lambda runs: runs["q_loss"],
        "actor's loss": lambda runs: runs["actor_loss"],
    }
    return _by_round(
        study, "losses", measures, "SAC's losses (eq. 6, 8 and 12), as means over a round's gradient steps."
    )


def _by_round(study: Study, name: str, measures: Mapping[str, Measure], caption: str) -> Iterator[Picture]:
    """A panel for each measure and set, if any agent has the measure."""
    lines = {
        (title, agent, data): line
        for title, measure in measures.items()
        for agent in ranked(study)
        for data in study.sets
        if (runs := study.sound(agent, data)) and np.isfinite(line := recorded_mean(measure(runs))[1:]).any()
    }
    if not lines:
        return
    agents = list(dict.fromkeys(agent for _, agent, _ in lines))
    places = [(title, data) for title in measures for data in study.sets]
    columns = len(study.sets) if 1 < len(study.sets) <= 4 else columns_for(len(places))
    figure, grid = panels([data for _, data in places], columns, 1.9 if len(places) <= columns else 1.6)
    styles = looks(study)
    for index, (axes, (title, data)) in enumerate(zip(grid, places, strict=True)):
        for agent in reversed(agents):
            if (title, agent, data) in lines:
                line = lines[title, agent, data]
                axes.plot(range(1, len(line) + 1), line, **styles[agent], **THIN, markevery=max(1, len(line) // 10))
        is_first = index % columns == 0 or data == study.sets[0]
        axes.set(xlabel="round" if index >= len(places) - columns else "", ylabel=title if is_first else "")
        axes.ticklabel_format(axis="y", useOffset=False)
    row_legend(figure, study, agents)
    yield Picture(name=name, figure=figure, caption=caption)
