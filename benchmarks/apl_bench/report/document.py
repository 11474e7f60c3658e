"""Assemble a report from a folder of results, and write its HTML page, figures and tables."""

import base64
import io
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2
import matplotlib

from apl_bench.analysis import significance
from apl_bench.analysis.stats import Comparison, group_results
from apl_bench.report import figures, published, tables
from apl_bench.report.figures import Plot
from apl_bench.report.output import write_output
from apl_bench.report.tables import Cell, Table
from apl_bench.results.csv_io import read_results
from apl_bench.results.records import Manifest, Record, Result, record_path, results_files
from apl_gym.errors import InputError, unknown_name

_MISSING_GLYPHS = (
    "Some letters of a name are not in the figures' font. Add one that has them to font.family in matplotlibrc."
)


@dataclass(frozen=True, kw_only=True)
class Source:
    """One results file that the report shows.

    Attributes:
        path: The CSV file.
        results: Its lines, for the rows that were asked for.
        manifest: The JSON file beside it. None for version 1, or for a file that was copied alone.
        left_out: The number of its rows that were not asked for.
        of_other_code: The rows that were played by other code than a later file's.
    """

    path: Path
    results: list[Result]
    manifest: Manifest | None
    left_out: int = 0
    of_other_code: frozenset[str] = frozenset()


@dataclass(frozen=True, kw_only=True)
class Chapter:
    """The part of the page that shows one comparison.

    Attributes:
        heading: The results file and the grid's values; empty if the page has only one part.
        notes: The experiment's own notes.
        cautions: Warnings of what makes the rows hard to compare.
        verdicts: What the significance tests found, in sentences, by data set.
        sections: The tables and figures under their headings, as the page's template takes them.
    """

    heading: str
    notes: str
    cautions: list[str]
    verdicts: dict[str, list[str]]
    sections: list[dict[str, Any]]


def write_report(
    place: Path, out: Path, baseline: str | None = None, only: Sequence[str] | None = None
) -> list[Chapter]:
    """Write the page `out/index.html`, and beside it each figure as a PDF and each table as LaTeX and Markdown.

    Args:
        place: A folder of results, or one results file.
        out: The folder to write in. An earlier report there is replaced, and any other file is kept.
        baseline: The row that the others are tested against; by default the experiment's, or else `random`.
        only: The rows to show; by default all.

    Returns:
        A chapter for each results file and each combination of its grid.

    Raises:
        InputError: If there are no results, a row's name is unknown, or a file cannot be read or written.
    """
    sources = read_sources(place, only)
    parts = [
        (source, comparison)
        for source in sources
        for comparison in group_results(
            source.results, baseline or (source.manifest.baseline if source.manifest else None)
        )
    ]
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


def read_sources(place: Path, only: Sequence[str] | None = None) -> list[Source]:
    """Read a results file, or those of a folder, latest first. One is skipped if a later one has all its runs."""
    paths = [place] if place.is_file() else results_files(place, ".csv")
    if not paths:
        raise InputError(f"There is no results.csv in {place}. Give the folder that `apl compare --out` wrote.")
    sources: list[Source] = []
    shown: list[set[tuple[str, str, str, str]]] = []
    known: set[str] = set()
    for path in paths:
        results, manifest = read_results(path), Manifest.read(path.with_suffix(".json"))
        finished = {(each.setup, each.agent, each.condition, str(each.seed)) for each in results if not each.error}
        if manifest and {each.setup for each in results} <= {cell.setup for cell in manifest.cells}:
            if any(finished <= later for later in shown):
                continue
            shown.append(finished)
        else:
            manifest = None
        names = {each.agent for each in results}
        known |= names
        if kept := [each for each in results if only is None or each.agent in only]:
            left_out, other = len(names - set(only or names)), _of_other_code(kept, manifest, sources)
            sources.append(Source(path=path, results=kept, manifest=manifest, left_out=left_out, of_other_code=other))
    if not known:
        raise InputError(f"No run in {place} has finished yet.")
    for name in set(only or ()) - known:
        raise unknown_name("row", name, known)
    return sources


def _of_other_code(results: Sequence[Result], manifest: Manifest | None, later: Sequence[Source]) -> frozenset[str]:
    """Return the rows that the latest file to have them has from other code. All are, if the environment's differs."""
    if later and later[0].manifest and later[0].manifest.code != (manifest.code if manifest else ""):
        return frozenset(each.agent for each in results)
    codes = {(each.condition, each.agent, each.learner): each.code for one in later[::-1] for each in one.results}
    return frozenset(
        each.agent for each in results if codes.get((each.condition, each.agent, each.learner), each.code) != each.code
    )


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
    verdicts = {data: significance.verdict(comparison, data) for data in comparison.datasets}
    other = ", ".join(name for name in comparison.names if name in source.of_other_code)
    file = source.path.name + " (other code)" * bool(other)
    apart = [f"Played by other code than the later results, with which they share no mean: {other}."] * bool(other)
    return Chapter(
        heading=": ".join(filter(None, [file if name_the_file else "", comparison.condition])),
        notes=source.manifest.notes if source.manifest else "",
        cautions=[*apart, *significance.cautions(comparison), *_missing_run_cautions(source, comparison)],
        verdicts={data: sentences for data, sentences in verdicts.items() if sentences},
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


def _missing_run_cautions(source: Source, comparison: Comparison) -> Iterator[str]:
    """Yield warnings of runs that are not played yet, and of rows that were left out."""
    missing: Counter[str] = Counter()
    for cell in source.manifest.cells if source.manifest else ():
        condition, data, name = cell.place
        if condition == comparison.condition and (not source.left_out or name in comparison.names):
            runs = comparison.runs.get((name, data))
            missing[name] += max(0, cell.seeds - (runs.n_played if runs else 0))
    if missing.total():
        counts = ", ".join(f"{name} {count:,}" for name, count in missing.items() if count)
        yield f"Runs that were asked for and are not played yet: {counts}."
    if source.left_out:
        yield f"--agents left out {source.left_out} of the rows, and Holm's correction does not count those."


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
