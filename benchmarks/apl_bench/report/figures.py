"""The figures of accuracy."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure

from apl_bench.analysis import contests, stats
from apl_bench.analysis.study import Study
from apl_bench.report.cells import label
from apl_bench.report.style import COLOURS, THIN, Picture, add_legend, columns_for, looks, panels, row_legend, short
from apl_bench.report.tables import ranked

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
