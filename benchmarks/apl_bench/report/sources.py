"""What a folder holds to report on, and how it was made."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from apl_bench.analysis.reading import read_results
from apl_bench.analysis.study import Study
from apl_bench.manifest import Manifest, Record, record_path, results_files
from apl_bench.report.markup import Cell, Table
from apl_bench.result import Result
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
