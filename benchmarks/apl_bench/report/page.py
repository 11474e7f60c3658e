"""The report's HTML page, which holds its own style, scripts and numbers, and so needs no other file or network."""

import base64
import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import resources
from typing import Any

import jinja2
import matplotlib
import numpy as np
from matplotlib.colors import to_hex
from plotly.offline import get_plotlyjs
from pydantic_core import to_json

from apl_bench.analysis import verdicts
from apl_bench.analysis.comparison import Comparison
from apl_bench.report import captions
from apl_bench.report.exhibits import DARK_SHARE, MAX_LINES, SHADES, IntervalPlot, LinePlot, Plot, Table


@dataclass(frozen=True, kw_only=True)
class Section:
    """A heading with its tables and figures, each with the names of its files; and what to say if there is none."""

    heading: str
    content: list[tuple[Table | Plot, list[str]]]
    otherwise: str


@dataclass(frozen=True, kw_only=True)
class Chapter:
    """The part of the page that shows one comparison.

    Attributes:
        heading: The results file and the grid's values; empty if the page has only one part.
        notes: The experiment's own notes.
        comparison: Its rows, and what their tests find.
        sections: Its tables and figures.
    """

    heading: str
    notes: str
    comparison: Comparison
    sections: list[Section]


def render_page(title: str, chapters: Sequence[Chapter]) -> str:
    """Return the page. Its policy lets only its own two scripts run, and lets nothing be fetched."""
    files = resources.files("apl_bench.report")
    scripts = [get_plotlyjs(), (files / "page.js").read_text(encoding="utf-8")]
    scripts = [script.replace("\r\n", "\n") for script in scripts]  # as a browser does before it checks the digest
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("apl_bench.report", "."), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    return templates.get_template("page.html").render(
        title=title,
        chapters=chapters,
        scripts=scripts,
        digests=[base64.b64encode(hashlib.sha256(script.encode()).digest()).decode() for script in scripts],
        verdicts=verdicts,
        captions=captions,
        plot_json=_plot_json,
        shade=lambda share: to_hex(matplotlib.colormaps[SHADES](share / 100)),
        dark_share=DARK_SHARE,
    )


def _plot_json(plot: LinePlot | IntervalPlot) -> str:
    """Write what page.js draws. Rows are lists of pairs, since JavaScript would sort names that are numbers."""
    content: dict[str, Any] = {"looks": list(plot.looks.items())}
    if isinstance(plot, IntervalPlot):
        content["panels"] = [vars(panel) | {"intervals": list(panel.intervals.items())} for panel in plot.panels]
    else:
        content |= {"x_label": plot.x_label, "digits": plot.digits, "max_bands": MAX_LINES}
        content["panels"] = [
            vars(panel) | {"lines": list(panel.lines.items()), "levels": list(panel.levels.items())}
            for panel in plot.panels
        ]
    return to_json(content, inf_nan_mode="null", fallback=lambda array: np.round(array, 6).tolist()).decode()
