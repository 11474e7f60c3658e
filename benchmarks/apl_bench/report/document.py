"""What a folder holds to report on, and how it was made.

Puts a report together, and writes its files.
"""

import base64
import io
import re
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2
import matplotlib

from apl_bench.analysis import significance as verdicts
from apl_bench.analysis.stats import Study, studies
from apl_bench.report import figures, published, tables
from apl_bench.report import figures as diagnostics
from apl_bench.report import tables as markup
from apl_bench.report import tables as run_tables
from apl_bench.report.figures import RC, Picture
from apl_bench.report.tables import Cell, Table
from apl_bench.results.csv_io import read_results
from apl_bench.results.records import Manifest, Record, Result, record_path, results_files, write_whole, writing
from apl_gym.errors import InputError, unknown_name


@dataclass(frozen=True, kw_only=True)
class Source:
    """One results file. A file of version 1, or one that was copied alone, has no manifest."""

    path: Path
    results: list[Result]
    manifest: Manifest | None
    left_out: int = 0  # rows


def read_sources(place: Path, only: Sequence[str] | None = None) -> list[Source]:
    """The latest first. An earlier file is skipped if a later one has all its runs."""
    paths = [place] if place.is_file() else results_files(place, ".csv")
    if not paths:
        raise InputError(f"There is no results.csv in {place}. Give the folder that `apl compare --out` wrote.")
    sources: list[Source] = []
    shown: list[set[tuple[str, str, str, str]]] = []
    known: set[str] = set()
    for path in paths:
        results, manifest = read_results(path), Manifest.read(path.with_suffix(".json"))
        runs = {(each.setup, each.agent, each.condition, str(each.seed)) for each in results}
        if manifest and {each.setup for each in results} <= {cell.setup for cell in manifest.cells}:
            if any(runs <= later for later in shown):
                continue
            shown.append(runs)
        else:
            manifest = None
        names = {each.agent for each in results}
        known |= names
        if kept := [each for each in results if only is None or each.agent in only]:
            sources.append(Source(path=path, results=kept, manifest=manifest, left_out=len(names - set(only or names))))
    if not known:
        raise InputError(f"No run in {place} has finished yet.")
    for name in set(only or ()) - known:
        raise unknown_name("row", name, known)
    return sources


def unplayed(source: Source, study: Study) -> Iterator[str]:
    cells = [cell for cell in source.manifest.cells if cell.place[0] == study.condition] if source.manifest else []
    missing: Counter[str] = Counter()
    for cell in cells:
        _, data, name = cell.place
        if not source.left_out or name in study.names:
            runs = study.runs.get((name, data))
            missing[name] += max(0, cell.seeds - (len(runs.seeds) + len(runs.failures) if runs else 0))
    if missing.total():
        counts = ", ".join(f"{name} {count:,}" for name, count in missing.items() if count)
        yield f"Runs that were asked for and are not played yet: {counts}."
    if source.left_out:
        yield f"--agents left out {source.left_out} of the rows, and Holm's correction does not count those."


def provenance(source: Source, study: Study) -> Table:
    facts = [runs.facts for runs in study.runs.values()]
    found: dict[str, dict[str, None]] = {
        name: dict.fromkeys(str(getattr(each, name)) for each in facts)
        for name in ("learner", "backbone", "preset", "schedule", "evaluated_on", "settings")
    }
    if source.manifest:
        found["revision of the methods"] = {str(source.manifest.revision): None}
    banks = {cell.setup: cell.bank for cell in source.manifest.cells} if source.manifest else {}
    for runs in study.runs.values():
        bank = f", fingerprint {banks[runs.facts.setup]}" if runs.facts.setup in banks else ""
        found.setdefault(f"set {runs.facts.data}", {})[f"split {runs.facts.split}{bank}"] = None
    paths = (
        record_path(source.path.parent, runs.facts.setup, seed) for runs in study.runs.values() for seed in runs.seeds
    )
    for record in filter(None, map(Record.read, paths if banks else ())):
        for name, value in (record.machine | record.versions).items():
            found.setdefault(name, {})[str(value)] = None
    rows = [[Cell(name), Cell("; ".join(values))] for name, values in found.items() if any(values)]
    notes = [f"From {source.path.name}."]
    notes += ["Where a line has several values, the runs differ in it." if banks else "It has no record of its runs."]
    return Table(
        name="provenance", title="How the runs were made", header=["", ""], groups=[rows], notes=notes, is_prose=True
    )


PAGE = "index.html"
_CAPTION_FILES = re.compile(r"<code>([^<]*)</code></figcaption>")
_OWN_FILE = re.compile(r"[a-z\d-]+\.(md|tex|pdf)")


@dataclass(frozen=True, kw_only=True)
class Chapter:
    """One study on the page."""

    heading: str
    notes: str
    cautions: list[str]
    verdicts: dict[str, list[str]]  # by data set
    sections: list[dict[str, Any]]


def write_report(
    place: Path, out: Path, baseline: str | None = None, only: Sequence[str] | None = None
) -> list[Chapter]:
    """`place` is a folder of results, or one results file. The page is `out / PAGE`."""
    sources = read_sources(place, only)
    found = [
        (source, study)
        for source in sources
        for study in studies(source.results, baseline or (source.manifest.baseline if source.manifest else None))
    ]
    if baseline is not None and baseline not in (names := {name for _, study in found for name in study.names}):
        raise unknown_name("baseline", baseline, names)
    with matplotlib.rc_context(RC), warnings.catch_warnings(record=True) as heard:
        chapters = [
            _chapter(source, study, out, f"{number}-" * (len(found) > 1), len(sources) > 1)
            for number, (source, study) in enumerate(found, 1)
        ]
    glyphs = (
        "Some letters of a name are not in the figures' font. Add one that has them to font.family in matplotlibrc."
    )
    for message in dict.fromkeys(glyphs if "Glyph" in str(each.message) else str(each.message) for each in heard):
        warnings.warn(message, stacklevel=2)
    pages = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__ or "", "."), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    title = (sources[0].manifest.title if sources[0].manifest else "") or "A comparison of sampling agents"
    _replace_page(out / PAGE, pages.get_template("page.html").render(title=title, chapters=chapters))
    return chapters


def _replace_page(path: Path, page: str) -> None:
    """The files that only the earlier page lists go with it: a paper that inputs one would keep its old figures."""
    with writing(path):
        earlier = path.read_text(encoding="utf-8", errors="replace") if path.exists() else ""
        for name in _files_of(earlier) - _files_of(page):
            path.with_name(name).unlink(missing_ok=True)
    write_whole(path, page.encode())


def _files_of(page: str) -> set[str]:
    return {name for names in _CAPTION_FILES.findall(page) for name in names.split(", ") if _OWN_FILE.fullmatch(name)}


def _sections(source: Source, study: Study) -> Iterator[tuple[str, Iterable[Table | Picture], str]]:
    """A heading, its content, and what to say where there is none."""
    manifest = source.manifest
    quotes = published.quotes_for(manifest.quotes, manifest.conditions.get(study.condition, {})) if manifest else []
    unrecorded = "It was not recorded for these runs."
    yield "Failed runs", run_tables.failures(study), ""
    yield "Final accuracy", [tables.accuracy(study, "final"), *tables.differences(study)], ""
    yield "Published figures", published.tables(study, quotes), "None is for these data sets." * bool(quotes)
    if study.agents:
        yield "Learning curves", [*figures.curves(study), *figures.gains(study)], "No agent has a whole set of runs."
        yield "Area and labels needed", [tables.accuracy(study, "area"), tables.labels_needed(study)], ""
    yield "Pairwise wins", figures.wins(study), "No two rows have seeds enough to tell."
    if study.agents:
        yield "Class balance", diagnostics.balance(study), unrecorded
        yield "Overlap with the heuristics", run_tables.overlap(study), unrecorded
        yield "Pseudo-labels", diagnostics.pseudo_labels(study), "No run has any."
        yield "Wrong answers", diagnostics.wrong_labels(study), ""
        yield "Rewards and SAC's losses", [*diagnostics.rewards(study), *diagnostics.losses(study)], unrecorded
    yield "Time", [run_tables.time(study)], ""
    yield "Provenance", [provenance(source, study)], ""


def _chapter(source: Source, study: Study, out: Path, prefix: str, name_the_file: bool) -> Chapter:
    sections = []
    for heading, content, otherwise in _sections(source, study):
        items = [_write(item, out, prefix + item.name) for item in content]
        if items or otherwise:
            sections.append({"heading": heading, "content": items, "otherwise": otherwise})
    return Chapter(
        heading=": ".join(filter(None, [source.path.name * name_the_file, study.condition])),
        notes=source.manifest.notes if source.manifest else "",
        cautions=[*verdicts.cautions(study), *unplayed(source, study)],
        verdicts={data: sentences for data in study.sets if (sentences := verdicts.verdict(study, data))},
        sections=sections,
    )


def _write(item: Table | Picture, out: Path, name: str) -> dict[str, Any]:
    """Write its files, and give what the page needs."""
    if isinstance(item, Table):
        if not item.is_prose:
            write_whole(out / f"{name}.tex", markup.latex(item, name).encode())
        write_whole(out / f"{name}.md", markup.markdown(item).encode())
        return {"table": item, "files": f"{name}.md" + f", {name}.tex" * (not item.is_prose)}
    item.figure.savefig(pdf := io.BytesIO(), format="pdf", metadata={"CreationDate": None})
    write_whole(out / f"{name}.pdf", pdf.getvalue())
    item.figure.set_layout_engine("none")  # it is laid out already
    item.figure.savefig(svg := io.BytesIO(), format="svg", metadata={"Date": None, "Creator": None})
    image, inches = base64.b64encode(svg.getvalue()).decode(), item.figure.get_figwidth()
    return {"image": image, "inches": inches, "caption": item.caption, "files": f"{name}.pdf"}
