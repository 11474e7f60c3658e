"""A report's tables and figures as plain text and numbers, which the page, LaTeX, Markdown and the PDFs all render."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, TypeVar

import numpy as np

from apl_bench.analysis.stats import Interval

COLUMN_WIDTH, PAGE_WIDTH = 3.25, 6.75  # inches, as in ICML's style; CVPR's and IEEE's are a little wider
MAX_LINES = 6
"""The most lines with bands that can be told apart in one panel."""
SHADES, DARK_SHARE = "Blues", 65
"""A matrix's colour map, which darkens steadily and so survives greyscale, and the share above which text is white."""

Dash = Literal["solid", "dash", "dot", "dashdot", "longdash"]
_Item = TypeVar("_Item")


@dataclass(frozen=True, kw_only=True)
class Exhibit:
    """A table or a figure.

    Attributes:
        name: Its kind, with which the names of its files begin.
        title: The caption's first sentence, without the full stop.
        notes: The caption's other sentences.
    """

    name: str
    title: str
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Cell:
    """The text of one cell, and whether it is set in bold."""

    text: str
    bold: bool = False


@dataclass(frozen=True, kw_only=True)
class Table(Exhibit):
    """A table.

    Attributes:
        header: The column headings.
        groups: Groups of rows, with a rule between groups. A row's first cell is its name.
        is_prose: Whether the cells hold sentences rather than numbers.
    """

    header: list[str]
    groups: list[list[list[Cell]]]
    is_prose: bool = False


@dataclass(frozen=True, kw_only=True)
class Look:
    """How a row is drawn in every figure. The marker is one of matplotlib's, or empty."""

    colour: str
    marker: str = ""
    dash: Dash = "solid"
    is_hollow: bool = False


@dataclass(frozen=True)
class Line:
    """A mean at each `x`, and half the width of its band, which is NaN where there is none."""

    x: np.ndarray
    y: np.ndarray
    half: np.ndarray


@dataclass(frozen=True, kw_only=True)
class Panel:
    """One pair of axes, with its lines and its horizontal levels by the rows' labels."""

    title: str
    y_label: str
    lines: dict[str, Line]
    levels: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class LinePlot(Exhibit):
    """Panels of lines.

    Attributes:
        x_label: What every panel has on its horizontal axis.
        panels: The panels.
        looks: The look of each line and level, in the order of the legend.
        baseline: The label of the line that is repeated where the others are spread over several panels.
        digits: The decimals with which a value is read off.
    """

    x_label: str
    panels: list[Panel]
    looks: dict[str, Look]
    baseline: str
    digits: int = 1


@dataclass(frozen=True, kw_only=True)
class IntervalPanel:
    """An estimate with its interval for each row's label, their decimals, and where to draw a rule, if anywhere."""

    title: str
    intervals: dict[str, Interval]
    digits: int = 1
    rule: float | None = None


@dataclass(frozen=True, kw_only=True)
class IntervalPlot(Exhibit):
    """Panels of intervals side by side, with a line for each row in `looks`."""

    panels: list[IntervalPanel]
    looks: dict[str, Look]


@dataclass(frozen=True, kw_only=True)
class Matrix(Exhibit):
    """Each row against each other.

    Attributes:
        labels: The rows. The columns are the same, and go by their numbers.
        shares: What sets a cell's shade, from 0 to 100 or NaN, shape (rows, rows).
        shade_label: What those shares are.
        counts: The number that is written in a cell, or 0 for none, shape (rows, rows).
    """

    labels: list[str]
    shares: np.ndarray
    shade_label: str
    counts: np.ndarray


Plot = LinePlot | IntervalPlot | Matrix


def printable_line(text: str) -> str:
    """Replace each run of white space and unprintable characters by one space."""
    return " ".join("".join(sign if sign.isprintable() else " " for sign in text).split())


def even_parts(items: list[_Item], limit: int) -> list[list[_Item]]:
    """Cut a list into the fewest parts of at most `limit` items, of which only the last may be shorter."""
    size = math.ceil(len(items) / math.ceil(len(items) / limit)) if items else 1
    return [items[start : start + size] for start in range(0, len(items), size)]


def column_blocks(widths: Sequence[float], room: float) -> list[list[int]]:
    """Spread a table's columns evenly over blocks that each fit the room. Each block begins with the rows' names."""
    others = list(range(1, len(widths)))
    for limit in range(len(others), 0, -1):
        blocks = [[0, *part] for part in even_parts(others, limit)]
        if limit == 1 or all(sum(widths[index] for index in block) <= room for block in blocks):
            return blocks
    return [[0]]
