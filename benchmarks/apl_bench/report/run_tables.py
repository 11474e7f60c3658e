"""The tables of what went on in the runs."""

import math
from collections.abc import Iterator

import numpy as np

from apl_bench.analysis.study import Runs, Study
from apl_bench.report.cells import by_set, label, number, recorded_mean
from apl_bench.report.markup import Cell, Table
from apl_bench.report.tables import ranked
from apl_bench.result import HEURISTICS, OVERLAPS


def overlap(study: Study) -> Iterator[Table]:
    """Table 7: over all rounds for every agent, and by round for those that learn in the episode."""

    def shares(runs: Runs) -> np.ndarray:
        return 100 * np.array([recorded_mean(runs[measure]) for measure in OVERLAPS])

    def write(runs: Runs) -> str:
        return " / ".join(number(share) for share in recorded_mean(shares(runs).T))

    sound = [runs for runs in study.runs.values() if not runs.failures]
    if not (counts := {count for runs in sound if (count := np.isfinite(runs[OVERLAPS[0]][:, -1]).sum())}):
        return
    notes = [
        "The share of a query that the heuristic would have picked too, from the same state. A first query, made "
        "without any label, is left out. Uniform queries show the level of chance. "
        f"Seeds: {' or '.join(map(str, sorted(counts)))}; --overlap-seeds records more."
    ]
    title = f"Overlap with the picks of {' / '.join(HEURISTICS)}, in %"
    groups = [by_set(study, ranked(study), write)]
    yield Table(name="overlap", title=title, header=["", *study.sets], groups=groups, notes=notes)
    if learning := [runs for runs in sound if np.isfinite(runs["q_loss"]).any()]:
        rounds = max(len(runs.labels) for runs in learning)
        groups = [
            [
                [Cell(f"{label(study, runs.facts.agent)}, {runs.facts.data}: {heuristic}")]
                + [Cell(number(row[index] if index < len(row) else math.nan)) for index in range(1, rounds)]
                for heuristic, row in zip(HEURISTICS, shares(runs), strict=True)
            ]
            for runs in learning
        ]
        header = ["round", *map(str, range(1, rounds))]
        yield Table(name="overlap-by-round", title="PSP's overlap in each round, in %", header=header, groups=groups)


def time(study: Study) -> Table:
    def write(runs: Runs) -> str:
        seconds = float(np.median(runs["seconds"].sum(axis=1)))
        return number(seconds, 2 if seconds < 10 else 0)

    notes = ["By the clock, the agent's time included, so it depends on what else the machine was doing."]
    groups = [by_set(study, names, write) for names in (ranked(study), study.bounds)]
    return Table(
        name="time", title="Seconds for an episode, the median", header=["", *study.sets], groups=groups, notes=notes
    )


def failures(study: Study) -> Iterator[Table]:
    rows = []
    for (name, data), runs in study.runs.items():
        for error in dict.fromkeys(runs.failures.values()):
            seeds = ", ".join(str(seed) for seed, each in sorted(runs.failures.items()) if each == error)
            rows.append([Cell(name), Cell(data), Cell(seeds), Cell(error)])
    if rows:
        yield Table(
            name="failures", title="Failed runs", header=["", "set", "seeds", "cause"], groups=[rows], is_prose=True
        )
