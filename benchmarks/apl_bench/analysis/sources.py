"""Reading a folder's results files as comparisons, in the same way for the report and for the terminal."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from apl_bench.analysis import tasks
from apl_bench.analysis.comparison import Caution, Comparison, group_results
from apl_bench.experiment import as_varied
from apl_bench.results.csv_io import read_results
from apl_bench.results.records import (
    UNPLAYED,
    Manifest,
    Record,
    Result,
    read_json,
    record_path,
    results_files,
    setup_folder,
)
from apl_gym.errors import InputError, unknown_name


@dataclass(frozen=True, kw_only=True)
class Source:
    """One results file.

    Attributes:
        path: The CSV file.
        results: Its lines, for the rows that were asked for, and a line for each of their runs that is not played yet.
        manifest: The JSON file beside it. None for version 1, or for a file that was copied alone.
        left_out: The number of its rows that were not asked for.
        of_other_code: The rows that were played by other code than a later file's.
    """

    path: Path
    results: list[Result]
    manifest: Manifest | None
    left_out: int = 0
    of_other_code: frozenset[str] = frozenset()

    def comparisons(self, baseline: str | None = None, varies: Sequence[str] = ()) -> list[Comparison]:
        """Return a comparison for each combination of the grid that has begun.

        Args:
            baseline: The row to set the others against; by default the experiment's.
            varies: Settings of the task to ask about, beside those that the experiment does.

        Raises:
            InputError: If a setting is unknown, or there are two results for one round.
        """
        varies = list(map(as_varied, varies))
        if self.manifest:
            baseline, varies = baseline or self.manifest.baseline, [*self.manifest.varies, *varies]
        begun = {each.condition for each in self.results if each.status != UNPLAYED}
        results = (each for each in self.results if each.condition in begun)
        return [
            dataclasses.replace(comparison, file_cautions=tuple(self._cautions(comparison, begun)))
            for comparison in group_results(results, baseline, varies, self._settings())
        ]

    def records(self, comparison: Comparison) -> Iterator[Record]:
        """Yield the records of a comparison's finished runs, where the folder has them."""
        for runs in comparison.played.values() if self.manifest else ():
            paths = (record_path(self.path.parent, runs.facts.setup, seed) for seed in runs.seeds)
            yield from filter(None, map(Record.read, paths))

    def _settings(self) -> dict[str, dict[str, Any]]:
        """Read the keywords of each setup, as they were run."""
        ids = {cell.setup for cell in self.manifest.cells} if self.manifest else ()
        stored = {setup: read_json(setup_folder(self.path.parent, setup) / "setup.json") for setup in ids}
        return {
            setup: tasks.dotted(
                each["source"] | each.get("view_counts", {}) | each["env"] | {"agent": each["agent_changes"]}
            )
            for setup, each in stored.items()
            if each and {"source", "env", "agent_changes"} <= each.keys()
        }

    def _cautions(self, comparison: Comparison, begun: set[str]) -> Iterator[Caution]:
        if other := ", ".join(name for name in comparison.names if name in self.of_other_code):
            yield Caution(f"Played by other code than the later results, with which they share no mean: {other}.")
        versions = defaultdict(set)
        for record in self.records(comparison):
            for name, version in record.versions.items():
                versions[name].add(version)
        # Releases may differ where the code of a run does not.
        if mixed := sorted(name for name in versions.keys() - {"apl-gym", "code"} if len(versions[name]) > 1):
            yield Caution(f"The runs had several versions of {', '.join(mixed)}, which may round differently.")
        if waiting := dict.fromkeys(each.condition for each in self.results if each.condition not in begun):
            yield Caution(f"No run is played yet for {'; '.join(waiting)}.")
        if self.left_out:
            yield Caution(
                f"The report leaves out {self.left_out} of the rows, and Holm's correction does not count them."
            )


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
        if not results:
            continue
        finished = {(each.setup, each.agent, each.condition, str(each.seed)) for each in results if not each.error}
        if manifest and {each.setup for each in results} <= {cell.setup for cell in manifest.cells}:
            if any(finished <= later for later in shown):
                continue
            shown.append(finished)
            results += manifest.unplayed(results)
        else:
            manifest = None
        names = {each.agent for each in results}
        known |= names
        kept = [each for each in results if only is None or each.agent in only]
        if any(each.status != UNPLAYED for each in kept):
            left_out, other = len(names - set(only or names)), _of_other_code(kept, manifest, sources)
            sources.append(Source(path=path, results=kept, manifest=manifest, left_out=left_out, of_other_code=other))
    for name in set(only or ()) - known if known else ():
        raise unknown_name("row", name, known)
    if not sources:
        raise InputError(f"No run in {place} has finished yet.")
    return sources


def _of_other_code(results: Sequence[Result], manifest: Manifest | None, later: Sequence[Source]) -> frozenset[str]:
    """Return the rows that the latest file to have them has from other code. All are, if the environment's differs."""
    if later and later[0].manifest and later[0].manifest.code != (manifest.code if manifest else ""):
        return frozenset(each.agent for each in results)
    codes = {(each.condition, each.agent, each.learner): each.code for one in later[::-1] for each in one.results}
    return frozenset(
        each.agent for each in results if codes.get((each.condition, each.agent, each.learner), each.code) != each.code
    )
