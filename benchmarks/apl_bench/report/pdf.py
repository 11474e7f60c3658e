"""Figures as PDFs of a column's or a page's width, in type that needs no scaling, and legible without colour."""

import dataclasses
import io
import math
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_pdf import PdfPages
from matplotlib.cm import ScalarMappable
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure, SubFigure
from matplotlib.font_manager import FontProperties
from matplotlib.lines import Line2D
from matplotlib.textpath import text_to_path
from matplotlib.ticker import MaxNLocator

from apl_bench.report.exhibits import (
    COLUMN_WIDTH,
    DARK_SHARE,
    MAX_LINES,
    PAGE_WIDTH,
    SHADES,
    IntervalPlot,
    LinePlot,
    Look,
    Matrix,
    Panel,
    Plot,
    even_parts,
    printable_line,
)

_RC_PARAMS: dict[Any, Any] = {
    **{"font.size": 7.5, "axes.titlesize": 8, "xtick.labelsize": 7.5, "ytick.labelsize": 7.5, "legend.frameon": False},
    **{"axes.labelsize": 7.5, "legend.fontsize": 7.5, "axes.titlepad": 3, "axes.labelpad": 2},
    **{"axes.spines.top": False, "axes.spines.right": False, "axes.linewidth": 0.6, "axes.axisbelow": True},
    **{"axes.grid": True, "grid.color": "#ececec", "grid.linewidth": 0.5, "axes.formatter.useoffset": False},
    **{"xtick.major.width": 0.6, "ytick.major.width": 0.6, "xtick.major.size": 2, "ytick.major.size": 2},
    **{"lines.linewidth": 1.0, "lines.markeredgewidth": 0.5, "legend.borderpad": 0, "legend.labelspacing": 0.2},
    **{"legend.handlelength": 2.6, "legend.handletextpad": 0.5, "legend.columnspacing": 1.1},
    "text.parse_math": False,  # a dollar in a name is a dollar
    "text.usetex": False,
    "savefig.bbox": "standard",  # a user's "tight" would change the width
    "pdf.fonttype": 42,  # publishers refuse Type 3
}
_DASHES = {"solid": "-", "dash": (0, (3, 1.2)), "dot": (0, (1, 1.2)), "dashdot": "-.", "longdash": (0, (7, 2.5))}
_MARKER_SIZES = {"o": 3.6, "s": 3.5, "D": 3.3, "*": 6.2}  # so that all look as large
_TICK_STEPS = [1, 2, 5, 10]
_GROUP_SIZE, _MAX_COLUMNS, _STRIPS_ON_A_PAGE, _INTERVALS_ON_A_PAGE = 4, 4, 3, 24
_LINE_HEIGHT, _HANDLE_WIDTH = 0.125, 0.48  # inches: a line of text, and a legend's sample with its gaps


@dataclass(frozen=True, kw_only=True)
class Pdf:
    """A drawn figure: its file, and its width and each page's height in inches."""

    content: bytes
    width: float
    heights: list[float]


class _Legend(NamedTuple):
    texts: dict[str, str]  # wrapped, by label
    columns: int
    lines: float


class _Strip(NamedTuple):
    panels: list[Panel]
    group: list[str]
    titles: list[str]
    x_label: str
    legend: _Legend
    height: float


def draw(plot: Plot) -> Pdf:
    """Draw a figure, on several pages if it would be too tall for one float."""
    title, subject = printable_line(plot.title), printable_line(" ".join(plot.notes))
    metadata = {"CreationDate": None, "Title": title, "Subject": subject}
    with matplotlib.rc_context(_RC_PARAMS), PdfPages(file := io.BytesIO(), metadata=metadata) as pdf:
        for figure in (figures := list(_pages(plot))):
            pdf.savefig(figure)
    heights = [float(figure.get_figheight()) for figure in figures]
    return Pdf(content=file.getvalue(), width=float(figures[0].get_figwidth()), heights=heights)


def _line_groups(plot: LinePlot) -> list[list[str]]:
    """Return the labels of the lines that share a panel: all of them, or else a few and the baseline."""
    labels = [label for label in plot.looks if any(label in panel.lines for panel in plot.panels)]
    if len(labels) <= MAX_LINES:
        return [labels]
    others = [label for label in labels if label != plot.baseline]
    return [group + [plot.baseline] * (plot.baseline in labels) for group in even_parts(others, _GROUP_SIZE)]


def _pages(plot: Plot) -> Iterator[Figure]:
    if isinstance(plot, LinePlot):
        return _line_pages(plot)
    return _interval_pages(plot) if isinstance(plot, IntervalPlot) else iter([_matrix_page(plot)])


def _line_pages(plot: LinePlot) -> Iterator[Figure]:
    """Draw strips of panels: one for each few panels and each group of lines."""
    groups, chunks = _line_groups(plot), even_parts(plot.panels, _MAX_COLUMNS)
    columns = len(chunks[0])
    width = COLUMN_WIDTH if columns == 1 else PAGE_WIDTH
    levels = [label for label in plot.looks if any(label in panel.levels for panel in plot.panels)]
    looks = plot.looks | {label: dataclasses.replace(plot.looks[label], marker="") for label in levels}
    for page in even_parts([(chunk, group) for chunk in chunks for group in groups], _STRIPS_ON_A_PAGE):
        strips = []
        for index, (chunk, group) in enumerate(page):
            # Nothing is said again that the strip above has said, or that the strip below will.
            is_first, is_last = (
                all(each is not chunk for each, _ in some) for some in (page[:index], page[index + 1 :])
            )
            titles = [_wrap(panel.title, width / columns - 0.55) * is_first for panel in chunk]
            legend = _lay_out_legend(group * (index == 0 or len(groups) > 1) + levels * (index == 0), width)
            lines = legend.lines + max(map(_line_count, titles)) * is_first + is_last
            height = (1.8 if len(page) == 1 else 1.4) + _LINE_HEIGHT * lines
            strips.append(_Strip(chunk, group, titles, plot.x_label * is_last, legend, height))
        heights = [strip.height for strip in strips]
        figure = Figure(figsize=(width, sum(heights)), layout="constrained")
        parts = figure.subfigures(len(strips), squeeze=False, height_ratios=heights).flat
        for part, strip in zip(parts, strips, strict=True):
            _draw_strip(part, strip, columns, looks)
        yield figure


def _draw_strip(part: SubFigure, strip: _Strip, columns: int, looks: Mapping[str, Look]) -> None:
    grid = part.subplots(1, columns, squeeze=False)[0]
    for index, (axes, panel) in enumerate(zip(grid, strip.panels, strict=False)):
        _draw_panel(axes, panel, strip.group, looks)
        is_new = index == 0 or panel.y_label != strip.panels[index - 1].y_label
        axes.set(title=strip.titles[index], xlabel=strip.x_label, ylabel=panel.y_label * is_new)
    for spare in grid[len(strip.panels) :]:
        spare.set_axis_off()
    if texts := strip.legend.texts:
        handles = [Line2D([], [], **_style(looks[label])) for label in texts]
        legend = part.legend(handles, ["."] * len(texts), loc="outside upper center", ncols=strip.legend.columns)
        for text, name in zip(legend.get_texts(), texts.values(), strict=True):
            text.set_text(name)  # given as a label, a name that begins with an underscore would be dropped


def _draw_panel(axes: Axes, panel: Panel, group: Sequence[str], looks: Mapping[str, Look]) -> None:
    for label, level in panel.levels.items():
        axes.axhline(level, **_style(looks[label]), linewidth=0.8, zorder=1)
    for label, line in panel.lines.items():
        # Each group's panel holds all the means and final intervals, so heights compare between the groups. An early
        # band may be many times wider, and would flatten the lines.
        reach = np.nan_to_num(line.half[-1])
        axes.update_datalim(
            [*zip(line.x, line.y, strict=True), *((line.x[-1], line.y[-1] + end) for end in (-reach, reach))]
        )
        if label in group:
            place, step = group.index(label), max(1, len(line.x) // 8)
            axes.plot(line.x, line.y, **_style(looks[label]), markevery=(place % step, step), zorder=3 - place / 100)
    axes.autoscale_view()
    axes.set_ylim(axes.get_ylim())
    for label, line in panel.lines.items():
        if label in group and np.isfinite(line.half).any():
            low, high = line.y - line.half, line.y + line.half
            axes.fill_between(line.x, low, high, color=looks[label].colour, alpha=0.09, linewidth=0)
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, steps=_TICK_STEPS))
    axes.yaxis.set_major_locator(MaxNLocator(6, steps=_TICK_STEPS))


def _lay_out_legend(labels: Sequence[str], width: float) -> _Legend:
    texts = {label: _wrap(label, COLUMN_WIDTH - _HANDLE_WIDTH - 0.15) for label in labels}
    for count in range(len(texts), 0, -1):
        columns = np.array_split(np.array(list(texts.values()), object), count)  # as matplotlib fills them
        if count == 1 or sum(_HANDLE_WIDTH + max(map(_inches, column)) for column in columns) <= width:
            return _Legend(texts, count, max(sum(map(_line_count, column)) for column in columns) + 0.5)
    return _Legend({}, 0, 0)


def _interval_pages(plot: IntervalPlot) -> Iterator[Figure]:
    width = COLUMN_WIDTH if len(plot.panels) == 1 else PAGE_WIDTH
    for labels in even_parts(list(plot.looks), _INTERVALS_ON_A_PAGE):
        names = [_wrap(label, 1.9 if len(plot.panels) > 1 else 1.3) for label in labels]
        lines = np.array([_line_count(name) + 0.4 for name in names])
        places = lines.cumsum() - lines / 2
        figure = Figure(figsize=(width, 0.6 + _LINE_HEIGHT * lines.sum()), layout="constrained")
        grid = figure.subplots(1, len(plot.panels), squeeze=False, sharey=True)[0]
        for axes, panel in zip(grid, plot.panels, strict=True):
            for place, label in zip(places, labels, strict=True):
                if interval := panel.intervals.get(label):
                    style = _style(plot.looks[label]) | {"linestyle": "-"}
                    axes.plot([interval.low, interval.high], [place, place], color=style["color"], linewidth=1.4)
                    axes.plot(interval.value, place, **style | {"marker": style["marker"] or "o"})
            if panel.rule is not None:
                axes.axvline(panel.rule, color="#555555", linewidth=0.7, linestyle=_DASHES["dot"])
            axes.set_xlabel(_wrap(panel.title, 0.6 * width / len(plot.panels)))
            axes.xaxis.set_major_locator(MaxNLocator(5, steps=_TICK_STEPS))
        grid[0].set_yticks(places, names)
        grid[0].set_ylim(lines.sum(), 0)
        yield figure


def _matrix_page(plot: Matrix) -> Figure:
    count = len(plot.labels)
    width = COLUMN_WIDTH if count <= 12 and max(map(_inches, plot.labels)) <= 1 else PAGE_WIDTH
    row_lines = 1 if count > 18 else 2  # of a name
    names = [f"{_wrap(label, 0.42 * width, max_lines=row_lines)} ({n})" for n, label in enumerate(plot.labels, 1)]
    row_height = _LINE_HEIGHT * (max(map(_line_count, names)) + 0.35)
    figure = Figure(figsize=(width, min(0.85 + row_height * count, 6.5)), layout="constrained")
    axes, edges = figure.subplots(), np.arange(count + 1) - 0.5
    shades = matplotlib.colormaps[SHADES].with_extremes(bad="white")
    mesh = axes.pcolormesh(edges, edges, plot.shares, cmap=shades, vmin=0, vmax=100, edgecolors="#dddddd", lw=0.4)
    for row, column in np.argwhere(plot.counts).tolist():
        colour = "white" if plot.shares[row, column] > DARK_SHARE else "black"
        axes.text(column, row, str(plot.counts[row, column]), ha="center", va="center_baseline", color=colour)
    numbered = range(0, count, math.ceil(count / 24))
    axes.set_xticks(numbered, [str(index + 1) for index in numbered])
    axes.set_yticks(range(count), names)
    axes.set_ylim(edges[-1], edges[0])
    axes.tick_params(length=0, labeltop=True, labelbottom=False)
    axes.grid(False)
    axes.spines[:].set_visible(False)
    scale = ScalarMappable(mesh.norm, shades)
    figure.colorbar(scale, ax=axes, location="bottom", aspect=7 * width, pad=0.02, label=plot.shade_label)
    return figure


def _style(look: Look) -> dict[str, Any]:
    return {
        "color": look.colour,
        "linestyle": _DASHES[look.dash],
        "marker": look.marker,
        "markersize": _MARKER_SIZES.get(look.marker, 4.4),
        "markerfacecolor": "white" if look.is_hollow else look.colour,
        "markeredgecolor": tuple(0.55 * part for part in to_rgb(look.colour)),  # a pale colour fades in greyscale
    }


def _wrap(text: str, inches: float, max_lines: int = 3) -> str:
    """Break text into lines that fit a width. One that needs more than `max_lines` loses its middle."""
    text = printable_line(text)
    characters = len(text)
    while True:
        half = (characters * max_lines - 1) // 2
        kept = text if len(text) <= characters * max_lines else f"{text[:half]}…{text[len(text) - half :]}"
        lines = textwrap.wrap(kept, max(characters, 1))
        if len(lines) > max_lines:  # breaking between words has wasted room
            lines = [kept[start : start + characters] for start in range(0, len(kept), characters)]
        if (width := _inches(wrapped := "\n".join(lines))) <= inches:
            return wrapped
        characters = int(characters * max(inches / width, 0.9))


def _inches(text: str) -> float:
    widths = (text_to_path.get_text_width_height_descent(line, FontProperties(), False) for line in text.split("\n"))
    return max(width for width, _, _ in widths) / 72


def _line_count(text: str) -> int:
    return text.count("\n") + 1
