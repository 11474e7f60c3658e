"""Assemble a report from a folder of results, and write its HTML page, figures and tables."""

import base64
import io
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2
import matplotlib

from apl_bench.analysis import verdicts
from apl_bench.analysis.comparison import Comparison
from apl_bench.analysis.sources import Source, read_sources
from apl_bench.report import figures, published, tables
from apl_bench.report.figures import Plot
from apl_bench.report.output import write_output
from apl_bench.report.tables import Cell, Table
from apl_bench.results.records import Record, record_path
from apl_gym.errors import unknown_name

_MISSING_GLYPHS = (
    "Some letters of a name are not in the figures' font. Add one that has them to font.family in matplotlibrc."
)


@dataclass(frozen=True, kw_only=True)
class Chapter:
    """The part of the page that shows one comparison.

    Attributes:
        heading: The results file and the grid's values; empty if the page has only one part.
        notes: The experiment's own notes.
        comparison: Its rows, and what their tests find.
        cautions: Warnings of what makes the rows hard to compare.
        verdicts: What the significance tests found, in sentences, by data set.
        sections: The tables and figures under their headings, as the page's template takes them.
    """

    heading: str
    notes: str
    comparison: Comparison
    cautions: list[str]
    verdicts: dict[str, list[str]]
    sections: list[dict[str, Any]]


def write_report(
    place: Path, out: Path, baseline: str | None = None, only: Sequence[str] | None = None, varies: Sequence[str] = ()
) -> list[Chapter]:
    """Write the page `out/index.html`, and beside it each figure as a PDF and each table as LaTeX and Markdown.

    Args:
        place: A folder of results, or one results file.
        out: The folder to write in. An earlier report there is replaced, and any other file is kept.
        baseline: The row that the others are tested against; by default the experiment's, or else `random`.
        only: The rows to show; by default all.
        varies: Settings of the task in which rows are compared, beside those that the experiment names.

    Returns:
        A chapter for each results file and each combination of its grid.

    Raises:
        InputError: If there are no results, a row's name is unknown, or a file cannot be read or written.
    """
    sources = read_sources(place, only)
    parts = [(source, comparison) for source in sources for comparison in source.comparisons(baseline, varies)]
    names = {name for _, comparison in parts for name in comparison.names}
    if baseline is not None and baseline not in names:
        raise unknown_name("baseline", baseline, names)
    files: dict[str, bytes] = {}
    with matplotlib.rc_context(figures.RC_PARAMS), warnings.catch_warnings(record=True) as caught:
        chapters = [
            _chapter(*part, files, prefix=f"{number}-" if len(parts) > 1 else "", name_the_file=len(sources) > 1)
            for number, part in enumerate(parts, 1)
        ]
    messages = (str(each.message) for each in caught)
    for message in dict.fromkeys(_MISSING_GLYPHS if "Glyph" in text else text for text in messages):
        warnings.warn(message, stacklevel=2)
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__ or "", "."), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    title = (sources[0].manifest.title if sources[0].manifest else "") or "A comparison of sampling agents"
    write_output(out, templates.get_template("page.html").render(title=title, chapters=chapters), files)
    return chapters


def _sections(source: Source, comparison: Comparison) -> Iterator[tuple[str, Iterable[Table | Plot], str]]:
    """Yield each section's heading, its content, and what to say if it is empty ("" leaves it out)."""
    manifest = source.manifest
    conditions = manifest.conditions.get(comparison.condition, {}) if manifest else {}
    quotes = published.quotes_for(manifest.quotes, conditions) if manifest else []
    unrecorded = "It was not recorded for these runs."
    yield "Failed runs", tables.failures(comparison), ""
    yield "Final accuracy", [tables.accuracy(comparison, "final"), *tables.differences(comparison)], ""
    yield "Published figures", published.tables(comparison, quotes), "None is for these data sets." if quotes else ""
    if comparison.agents:
        curves = [*figures.curves(comparison), *figures.gains(comparison)]
        yield "Learning curves", curves, "No agent has a whole set of runs."
        yield "Area and labels needed", [tables.accuracy(comparison, "area"), tables.labels_needed(comparison)], ""
    yield "Pairwise wins", figures.wins(comparison), "No two rows have seeds enough to tell."
    if comparison.agents:
        yield "Class balance", figures.balance(comparison), unrecorded
        yield "Overlap with the heuristics", tables.overlap(comparison), unrecorded
        yield "Pseudo-labels", figures.pseudo_labels(comparison), "No run has any."
        yield "Wrong answers", figures.wrong_labels(comparison), ""
        yield "Junk", figures.junk_labels(comparison), ""
        yield "Rewards and SAC's losses", [*figures.rewards(comparison), *figures.losses(comparison)], unrecorded
    yield "Time", [tables.episode_times(comparison)], ""
    yield "Provenance", [_provenance(source, comparison)], ""


def _chapter(
    source: Source, comparison: Comparison, files: dict[str, bytes], *, prefix: str, name_the_file: bool
) -> Chapter:
    """Make a chapter, and add its tables and figures to `files`."""
    sections = []
    for heading, content, otherwise in _sections(source, comparison):
        items = [
            _add_table(item, files, prefix) if isinstance(item, Table) else _add_plot(item, files, prefix)
            for item in content
        ]
        if items or otherwise:
            sections.append({"heading": heading, "content": items, "otherwise": otherwise})
    file = source.path.name + " (other code)" * any(name in source.of_other_code for name in comparison.names)
    return Chapter(
        heading=": ".join(filter(None, [file if name_the_file else "", comparison.condition])),
        notes=source.manifest.notes if source.manifest else "",
        comparison=comparison,
        cautions=[
            *verdicts.mark_notes(comparison),
            *(" ".join(each).strip() for each in verdicts.cautions(comparison)),
        ],
        verdicts={each.scope: [each.answer, *each.details] for each in verdicts.verdicts(comparison)},
        sections=sections,
    )


def _add_table(table: Table, files: dict[str, bytes], prefix: str) -> dict[str, Any]:
    """Add a table's files, and return what the page's template needs of it."""
    name = prefix + table.name
    own = {f"{name}.md": tables.to_markdown(table).encode()}
    if not table.is_prose:
        own[f"{name}.tex"] = tables.to_latex(table, name).encode()
    files |= own
    return {"table": table, "files": ", ".join(own)}


def _add_plot(plot: Plot, files: dict[str, bytes], prefix: str) -> dict[str, Any]:
    """Add a figure's PDF, and return what the page's template needs of it, with the figure as inline SVG."""
    file = f"{prefix}{plot.name}.pdf"
    plot.figure.savefig(pdf := io.BytesIO(), format="pdf", metadata={"CreationDate": None})
    files[file] = pdf.getvalue()
    plot.figure.set_layout_engine("none")  # it is laid out already
    plot.figure.savefig(svg := io.BytesIO(), format="svg", metadata={"Date": None, "Creator": None})
    image = base64.b64encode(svg.getvalue()).decode()
    return {"image": image, "inches": plot.figure.get_figwidth(), "caption": plot.caption, "files": file}


def _provenance(source: Source, comparison: Comparison) -> Table:
    """Tabulate the settings, data fingerprints, machines and library versions behind the runs."""
    all_runs = comparison.runs.values()
    values: dict[str, dict[str, None]] = {  # ordered sets, by the name of the line
        name: dict.fromkeys(str(vars(runs.facts)[name]) for runs in all_runs)
        for name in ("learner", "backbone", "preset", "schedule", "evaluated_on", "settings")
    }
    values["pool"] = dict.fromkeys(runs.facts.pool for runs in all_runs if runs.facts.pool)
    values["code"] = dict.fromkeys(f"{each.facts.agent} {each.facts.code}" for each in all_runs if each.facts.code)
    if source.manifest:
        values["revision of the methods"] = {str(source.manifest.revision): None}
    banks = {cell.setup: cell.bank for cell in source.manifest.cells} if source.manifest else {}
    for runs in all_runs:
        bank = f", fingerprint {banks[runs.facts.setup]}" if runs.facts.setup in banks else ""
        copies = "" if runs.facts.test_copies is None else f", test images with copies {runs.facts.test_copies:,}"
        values.setdefault(f"set {runs.facts.data}", {})[f"split {runs.facts.split}{bank}{copies}"] = None
    paths = (record_path(source.path.parent, runs.facts.setup, seed) for runs in all_runs for seed in runs.seeds)
    for record in filter(None, map(Record.read, paths if banks else ())):
        for name, value in (record.machine | record.versions).items():
            values.setdefault(name, {})[str(value)] = None
    rows = [[Cell(name), Cell("; ".join(seen))] for name, seen in values.items() if any(seen)]
    notes = [f"From {source.path.name}."]
    notes += ["Where a line has several values, the runs differ in it." if banks else "It has no record of its runs."]
    return Table(
        name="provenance", title="How the runs were made", header=["", ""], groups=[rows], notes=notes, is_prose=True
    )
