"""The tables of accuracy."""

import math
from collections.abc import Iterator

from apl_bench.analysis import contests, stats
from apl_bench.analysis.study import Runs, Study
from apl_bench.report.cells import NOTHING, by_set, mark_notes, number, percent, seed_counts
from apl_bench.report.markup import BETTER, WORSE, Cell, Table

_INTERVAL = "± is half the 95% confidence interval over seeds."


def ranked(study: Study) -> list[str]:
    """The agents, best first where there are seeds enough to speak of that."""
    if not any(len(contests.testable(study, data)) > 1 for data in study.sets):
        return study.agents
    ranks = contests.mean_ranks(study)
    return sorted(study.agents, key=lambda name: ranks.get(name, math.inf))


def accuracy(study: Study, measure: str) -> Table:
    found = {data: contests.against_baseline(study, data, measure) for data in study.sets}
    tested = {data: contests.testable(study, data) for data in study.sets}
    best = {
        data: max(study.runs[name, data][measure].mean() for name in names)
        for data, names in tested.items()
        if len(names) > 1
    }

    def write(runs: Runs) -> Cell:
        name, data = runs.facts.agent, runs.facts.data
        sign = found[data][name].sign if name in found[data] else 0
        is_best = name in tested[data] and runs[measure].mean() == best.get(data)
        return Cell(percent(runs[measure]) + {1: f" {BETTER}", 0: "", -1: f" {WORSE}"}[sign], bold=is_best)

    names = [ranked(study), study.bounds if measure == "final" else []]
    header, groups = ["", *study.sets], [by_set(study, some, write) for some in names]
    ranks = contests.mean_ranks(study, measure) if len(study.sets) > 1 else {}
    counts = {name: seed_counts(study, name) for name in study.names}
    extras = {"mean rank": {name: number(rank) for name, rank in ranks.items()}} if ranks else {}
    extras |= {"seeds": counts} if len(set(counts.values())) > 1 else {}
    for some, rows in zip(names, groups, strict=True):
        for name, row in zip(some, rows, strict=True):
            row += [Cell(column.get(name, NOTHING)) for column in extras.values()]

    part = "Validation" if next(iter(study.runs.values())).facts.evaluated_on == "val" else "Test"
    title = f"{part} accuracy at the end" if measure == "final" else "Area under the learning curve, as its mean height"
    seeds = "" if "seeds" in extras else f", {counts[study.baseline]} seed{'s' * (counts[study.baseline] != '1')}"
    notes = [_INTERVAL] * any(len(runs.seeds) > 1 for runs in study.runs.values())
    if best:
        notes.append(
            f"{BETTER} and {WORSE}: better and worse than {study.baseline}, by a paired t-test with Holm's correction "
            "within the set, at 5%. Bold is the highest mean, which need not be a winner."
        )
    if len(study.contenders) > 1 and any(len(runs.seeds) < stats.LEAST_SEEDS for runs in study.runs.values()):
        notes.append(f"Fewer than {stats.LEAST_SEEDS} seeds are too few to tell, and are not tested.")
    name = "accuracy" if measure == "final" else "area"
    return Table(
        name=name,
        title=f"{title}, in %{seeds}",
        header=[*header, *extras],
        groups=groups,
        notes=notes + mark_notes(study),
    )


def differences(study: Study) -> Iterator[Table]:
    found = {data: contests.against_baseline(study, data) for data in study.sets}

    def write(runs: Runs) -> Cell:
        if (contest := found[runs.facts.data].get(runs.facts.agent)) is None:
            return Cell(NOTHING)
        lead = percent(runs.minus(study.runs[study.baseline, runs.facts.data], "final"), sign="+")
        untested = "no spread to test" if contest.is_fixed else "too few seeds"
        p = untested if contest.p is None else "p < 0.001" if contest.p < 0.001 else f"p = {contest.p:.3f}"
        return Cell(f"{lead} ({p})", bold=contest.sign != 0)

    order = [*ranked(study), *study.bounds]
    if names := [name for name in order if name in study.contenders and name != study.baseline]:
        notes = [
            "Paired by seed. ± is half the 95% interval of one difference alone. The p-values have Holm's correction "
            "within the set, and those under 0.05 are bold."
        ]
        title = f"Points of final accuracy over {study.baseline}"
        groups = [by_set(study, names, write)]
        yield Table(name="tests", title=title, header=["", *study.sets], groups=groups, notes=notes + mark_notes(study))


def labels_needed(study: Study) -> Table:
    def write(runs: Runs) -> str:
        baseline = study.sound(study.baseline, runs.facts.data)
        if baseline is None or not len((shared := runs.paired(baseline))[0]):
            return NOTHING
        reach = stats.labels_to_reach(runs.labels, runs["accuracy"][shared[0]], baseline["final"][shared[1]])
        value, low, high = (f">{runs.labels[-1]:,.0f}" if each == math.inf else number(each, 0) for each in reach)
        return value if math.isnan(reach.low) or reach.low == math.inf else f"{value} ({low} to {high})"

    notes = [
        "Where the mean curve first gets there, between rounds along a straight line. In brackets, where the edges of "
        "its paired 95% band do. >N: not within the budget."
    ]
    title = f"Labels needed to reach the final accuracy of {study.baseline}"
    groups = [by_set(study, ranked(study), write)]
    return Table(name="labels", title=title, header=["", *study.sets], groups=groups, notes=notes + mark_notes(study))
