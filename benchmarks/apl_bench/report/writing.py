"""Puts a report together, and writes its files."""

import base64
import io
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2
import matplotlib

from apl_bench.analysis import verdicts
from apl_bench.analysis.study import Study, studies
from apl_bench.report import diagnostics, figures, markup, published, run_tables, tables
from apl_bench.report.markup import Table
from apl_bench.report.sources import Source, provenance, read_sources, unplayed
from apl_bench.report.style import RC, Picture
from apl_bench.storage import write_whole, writing
from apl_gym.errors import unknown_name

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
