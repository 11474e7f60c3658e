"""Assemble a report from a folder of results, and write its HTML page, figures and tables."""

import dataclasses
import warnings
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from apl_bench.analysis.comparison import Comparison
from apl_bench.analysis.sources import Source, read_sources
from apl_bench.report import captions, figures, latex, pdf, published, tables
from apl_bench.report.exhibits import Plot, Table
from apl_bench.report.markdown import to_markdown
from apl_bench.report.naming import file_stems
from apl_bench.report.output import write_output
from apl_bench.report.page import Chapter, Section, render_page
from apl_gym.errors import unknown_name

_MISSING_GLYPHS = (
    "Some letters of a name are not in the figures' font. Add one that has them to font.family in matplotlibrc."
)


def write_report(
    place: Path, out: Path, baseline: str | None = None, only: Sequence[str] | None = None, varies: Sequence[str] = ()
) -> list[Chapter]:
    """Write the page `out/index.html`, and beside it each figure as PDF and LaTeX, each table as LaTeX and Markdown.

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
    stems = file_stems(sources[0].path, {source.path for source in sources if not source.manifest})
    files: dict[str, bytes] = {}
    with warnings.catch_warnings(record=True) as caught:
        chapters = [
            _chapter(source, each, stems[source.path, each.condition], files, name_the_file=len(sources) > 1)
            for source, each in parts
        ]
    messages = (str(each.message) for each in caught)
    for message in dict.fromkeys(_MISSING_GLYPHS if "Glyph" in text else text for text in messages):
        warnings.warn(message, stacklevel=2)
    title = (sources[0].manifest.title if sources[0].manifest else "") or "A comparison of sampling agents"
    write_output(out, render_page(title, chapters), files)
    return chapters


def _sections(source: Source, comparison: Comparison) -> Iterator[tuple[str, Iterable[Table | Plot], str]]:
    """Yield each section's heading, its content, and what to say if it is empty ("" leaves it out)."""
    manifest = source.manifest
    conditions = manifest.conditions.get(comparison.condition, {}) if manifest else {}
    quotes = published.quotes_for(manifest.quotes, conditions) if manifest else []
    unrecorded = "It was not recorded for these runs."
    yield "Failed runs", tables.failures(comparison), ""
    yield "Final accuracy", [tables.accuracy(comparison, "final")], ""
    yield "Across the sets", [*tables.aggregates(comparison), *figures.intervals(comparison)], ""
    if comparison.agents:
        curves = [*figures.curves(comparison), *figures.gains(comparison)]
        yield "Learning curves", curves, "No agent has a whole set of runs."
    yield "Tests", [*tables.differences(comparison), *tables.more_seeds(comparison)], ""
    yield "Pairwise wins", figures.wins(comparison), "No two rows have seeds enough to tell."
    yield "Published figures", published.tables(comparison, quotes), "None is for these data sets." if quotes else ""
    if comparison.agents:
        yield "Area and labels needed", [tables.accuracy(comparison, "area"), tables.labels_needed(comparison)], ""
        yield "Class balance", figures.balance(comparison), unrecorded
        yield "Overlap with the heuristics", tables.overlap(comparison), unrecorded
        yield "Pseudo-labels", figures.pseudo_labels(comparison), "No run has any."
        yield "Wrong answers", figures.wrong_labels(comparison), ""
        yield "Junk", figures.junk_labels(comparison), ""
        yield "Rewards and SAC's losses", [*figures.rewards(comparison), *figures.losses(comparison)], unrecorded
    yield "Time", [tables.episode_times(comparison)], ""
    yield "Provenance", [tables.provenance(source, comparison)], ""


def _chapter(
    source: Source, comparison: Comparison, stem: str, files: dict[str, bytes], *, name_the_file: bool
) -> Chapter:
    """Make a chapter, and add its files to `files`, unless a later part that has all its runs has written them."""
    shared, sections = captions.shared_notes(comparison), []
    for heading, content, otherwise in _sections(source, comparison):
        items = []
        for exhibit in content:
            own = _files(dataclasses.replace(exhibit, notes=[*exhibit.notes, *shared]), f"{exhibit.name}_{stem}")
            items.append((exhibit, new := [name for name in own if name not in files]))
            files |= {name: own[name] for name in new}
        if items or otherwise:
            sections.append(Section(heading=heading, content=items, otherwise=otherwise))
    file = source.path.name + " (other code)" * any(name in source.of_other_code for name in comparison.names)
    return Chapter(
        heading=": ".join(filter(None, [file if name_the_file else "", comparison.condition])),
        notes=source.manifest.notes if source.manifest else "",
        comparison=comparison,
        sections=sections,
    )


def _files(exhibit: Table | Plot, name: str) -> dict[str, bytes]:
    if isinstance(exhibit, Table):
        tex = {} if exhibit.is_prose else {f"{name}.tex": latex.table_floats(exhibit, name).encode()}
        return tex | {f"{name}.md": to_markdown(exhibit).encode()}
    drawn = pdf.draw(exhibit)
    tex_float = latex.figure_floats(exhibit, name, drawn.width, drawn.heights)
    return {f"{name}.tex": tex_float.encode(), f"{name}.pdf": drawn.content}
