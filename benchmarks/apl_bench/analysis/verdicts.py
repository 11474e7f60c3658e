"""A comparison in words: the answer, what the tests find on each data set, the marks, and the cautions."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from apl_bench.analysis import stats
from apl_bench.analysis.comparison import APART, VARIED, Caution, Comparison
from apl_bench.analysis.ranking import PairedTest, Ranking
from apl_bench.results.records import kind_of
from apl_bench.results.terminal import describe_copies

MISSING = "–"
TOO_FEW_SEEDS = f"Too few seeds to tell: a test needs {stats.MIN_SEEDS}. No winner is named."
INTERVALS = (
    "Gaps are in points of accuracy, paired by seed. Their intervals are of 95% or more: Holm's correction over all "
    "pairs of rows widens them, so that one excludes 0 only where the test finds a gap."
)
"""How to read the intervals of the sentences and of the tables of tests."""
AGGREGATES = (
    "The interquartile mean is of all sets and seeds. The probability of improvement is the chance that a run ends "
    "above one of the baseline on the same set. Both have 95% stratified bootstrap intervals and decide nothing: the "
    "probability's is stretched to 50% where the test finds no gap in its direction."
)
"""How to read the aggregates across data sets."""
MORE_SEEDS = (
    f"More seeds: how many would find the gap with a chance of {stats.POWER:.0%}, if the true gap is as measured. It "
    "may be zero, and then no number will."
)
"""How to read `Ranking.seeds_to_settle`."""


@dataclass(frozen=True, kw_only=True)
class Verdict:
    """What the tests of final accuracy find on one data set, or across all.

    Attributes:
        scope: The data set's name, or such as "all 3 sets".
        answer: Who won, by how much, and how many labels that saves; or why no winner is named.
        details: Sentences on the other rows.
    """

    scope: str
    answer: str
    details: list[str]


def verdicts(comparison: Comparison) -> list[Verdict]:
    """Return the verdict across the data sets, if there is one, and then each set's. One row alone may have none."""
    across = [_across_sets(comparison)] if comparison.overall.is_tested else []
    return [*across, *filter(None, (_on_one_set(comparison, data) for data in comparison.datasets))]


def mark_notes(comparison: Comparison) -> list[str]:
    """Explain each mark that `Comparison.label` puts after a name."""
    notes = []
    if any(runs.facts.learned_from_validation for runs in comparison.runs.values()):
        notes.append("*: learned from validation labels, which are outside the budget.")
    standings = comparison.standings
    references = " or ".join(dict.fromkeys(each.reference for each in standings.values() if each.reference))
    if varied := _listed({data: each.varied for data, each in standings.items()}):
        notes.append(
            f"{VARIED}: differs from {references} as the experiment asks, so a gap is not due to the queries alone. "
            f"{varied}"
        )
    if apart := _listed({data: each.apart for data, each in standings.items()}):
        notes.append(f"{APART}: plays another task than {references}, and is not ranked. {apart}")
    return notes


def cautions(comparison: Comparison) -> list[Caution]:
    """List all else that a reader must know: what is unfinished or unpaired, and every warning of the runs."""
    return list(dict.fromkeys([*_of_the_ranking(comparison), *_of_the_runs(comparison), *comparison.file_cautions]))


def format_number(value: float, digits: int = 1, sign: str = "") -> str:
    """Format a number with a true minus sign, or NaN as a dash. `sign="+"` marks positive numbers too."""
    return MISSING if math.isnan(value) else f"{value:{sign}z,.{digits}f}".replace("-", "−")


def format_points(share: float) -> str:
    """Format a difference of shares in points, with its sign. One that is not zero never reads as zero."""
    digits = next((digits for digits in range(1, 5) if round(100 * share, digits)), 1)
    return format_number(100 * share, digits, "+")


def format_gap(test: PairedTest) -> str:
    """Format a test's difference in points, with its interval if it has one: "+1.6 (+0.7 to +2.5)"."""
    value, low, high = test.difference
    return format_points(value) + (f" ({format_points(low)} to {format_points(high)})" if math.isfinite(low) else "")


def format_seeds(count: float) -> str:
    """Format a result of `Ranking.seeds_to_settle`, rounded up to two figures."""
    if count == math.inf:
        return f"over {stats.MAX_SEEDS:,}"
    return f"about {count if count < 100 else 10 * math.ceil(count / 10):,.0f}"


def _on_one_set(comparison: Comparison, data: str) -> Verdict | None:
    standing = comparison.standings[data]
    ranking, details = standing.ranking, []
    rows = [runs for name in comparison.contenders if (runs := comparison.runs.get((name, data)))]
    if len(rows) < 2:
        return None
    if ranking.is_tested:
        answer = [*_answer(comparison, ranking, standing.winner, standing.unsettled), *_saving(comparison, data)]
        details = [*_against_baseline(comparison, ranking), *_to_settle(comparison, ranking)]
    elif any(runs.flaw for runs in rows):
        answer = ["No winner is named while runs are missing."]
    elif len(rows) - len(standing.apart) < 2:
        answer = ["No winner is named, since no two rows play the same task."]
    elif sum(len(runs.seeds) >= stats.MIN_SEEDS for runs in rows if runs.facts.agent not in standing.apart) > 1:
        answer = ["No winner is named, since no two rows have the same seeds."]
    else:
        answer = [TOO_FEW_SEEDS]
    return Verdict(scope=data, answer=" ".join(answer), details=details)


def _across_sets(comparison: Comparison) -> Verdict:
    ranking, label = comparison.overall, comparison.label
    leader = ranking.names[0]
    answer = list(_answer(comparison, ranking, comparison.overall_winner, comparison.unsettled))
    means = comparison.interquartile_means
    if means[highest := max(means, key=lambda name: means[name].value)].value > means[leader].value:
        answer.append(f"The highest interquartile mean is that of {label(highest)}.")
    for data in comparison.datasets:
        if better := [label(name) for name in ranking.names if comparison.ranking(data).beats(name, leader)]:
            answer.append(f"On {data}, {label(leader)} is worse than {', '.join(better)}.")
    return Verdict(
        scope=f"all {len(comparison.datasets)} sets",
        answer=" ".join(answer),
        details=[*_against_baseline(comparison, ranking), *_to_settle(comparison, ranking)],
    )


def _answer(comparison: Comparison, ranking: Ranking, winner: str | None, unsettled: Iterable[str]) -> Iterator[str]:
    label, baseline = comparison.label, comparison.baseline
    leader, *others = ranking.names
    tests = {name: test for name in others if (test := ranking.test(leader, name))}
    who = f"{label(leader)}, at {100 * ranking.mean(leader):.1f}%"
    opening = "No winner is named while rows are unranked" if list(unsettled) else "No winner"
    if winner:
        has_others = any(standing.apart for standing in comparison.standings.values())
        yield f"{'Of the ranked rows, the' if has_others else 'The'} winner is {who}."
    elif all(test.sign for test in tests.values()):
        yield f"{opening}: {who}, beats every other ranked row."
    else:
        close = [label(name) for name, test in tests.items() if test.p is not None and not test.sign]
        untested = [label(name) for name, test in tests.items() if test.p is None]
        buts = [f"cannot be told from {', '.join(close)}"] * bool(close)
        buts += [f"is not tested against {', '.join(untested)}, since neither varies with the seed"] * bool(untested)
        highest = "shares" if ranking.is_highest(others[0]) else "has"
        yield f"{opening}: {who}, {highest} the highest mean of the ranked rows, but {' and '.join(buts)}."
    rivals = [name for name in dict.fromkeys((baseline, others[0])) if name in tests]
    yield f"Its gap in points is {' and '.join(f'{format_gap(tests[name])} to {label(name)}' for name in rivals)}."
    if any(name in each.varied for each in comparison.standings.values() for name in (leader, *rivals)):
        yield f"These rows play different tasks ({VARIED}), so a gap is not due to the queries alone."


def _saving(comparison: Comparison, data: str) -> Iterator[str]:
    """Say how many labels the leader saves, if it is known to beat the baseline."""
    ranking, baseline = comparison.ranking(data), comparison.baseline
    own, usual = (comparison.labels_needed(name, data) for name in (ranking.names[0], baseline))
    if (
        own
        and usual
        and usual.value >= 1
        and ranking.beats(ranking.names[0], baseline)
        and ranking.names[0] in comparison.agents
    ):
        value, low, high, theirs = map(round, (*own, usual.value))
        saving = f"which saves {theirs - value:,} ({1 - value / theirs:.0%})" if value < theirs else "so it saves none"
        yield (
            f"It reaches the final accuracy of {comparison.label(baseline)} with {value:,} labels ({low:,} to "
            f"{high:,}) in place of {theirs:,}, {saving}."
        )


def _against_baseline(comparison: Comparison, ranking: Ranking) -> Iterator[str]:
    if len(ranking.names) < 3:  # the answer has said it
        return
    baseline, groups = comparison.label(comparison.baseline), defaultdict(list)
    words = {1: f"Better than {baseline}", 0: f"Cannot be told from {baseline}", -1: f"Worse than {baseline}"}
    untested = f"Not tested against {baseline}, since neither varies with the seed"
    for name in ranking.names:
        if test := ranking.test(name, comparison.baseline):
            group = untested if test.p is None else words[test.sign]
            groups[group].append(f"{comparison.label(name)} ({format_points(test.difference.value)})")
    yield from (f"{group}: {', '.join(groups[group])}." for group in (*words.values(), untested) if group in groups)


def _to_settle(comparison: Comparison, ranking: Ranking) -> Iterator[str]:
    """Say how many more seeds would tell the leader from the next row that it does not beat, and from the baseline."""
    leader, *others = ranking.names
    counts = {name: count for name in others if (count := ranking.seeds_to_settle(leader, name))}
    rivals = [name for name in dict.fromkeys([*list(counts)[:1], comparison.baseline]) if name in counts]
    if rivals:
        parts = [f"from {comparison.label(name)} would take {format_seeds(counts[name])} more seeds" for name in rivals]
        yield (
            f"To tell {comparison.label(leader)} {', and '.join(parts)}, if the true gap is as measured. "
            "It may be zero, and then no number will."
        )


def _of_the_ranking(comparison: Comparison) -> Iterator[Caution]:
    standings = comparison.standings
    unranked = {data: dict(standing.unsettled) for data, standing in standings.items()}
    for name, data in itertools.product(comparison.names, comparison.datasets):
        if flaw := runs.flaw if (runs := comparison.runs.get((name, data))) else "not run":
            unranked[data][name] = flaw
    if listed := _listed(unranked):
        is_missing = any(runs.flaw for runs in comparison.runs.values())
        hint = "The same `apl compare` plays what is missing, and `apl report --agents` leaves rows out." * is_missing
        yield Caution(f"Unfinished or unpaired, and so not ranked. {listed}", hint)
    cut = {
        data: {
            name: f"{len(runs.seeds)} of {comparison.played[name, data].n_asked} seeds"
            for name, runs in standing.runs.items()
            if len(runs.seeds) < comparison.played[name, data].n_asked
        }
        for data, standing in standings.items()
    }
    if listed := _listed(cut):
        most = max(runs.n_asked for runs in comparison.played.values())
        hint = f"To use them all, play every row with --seeds {most}."
        yield Caution(f"Only the seeds that all ranked rows share are used. {listed}", hint)
    if comparison.overall.names and any(each.ranking.seeds > comparison.overall.seeds for each in standings.values()):
        yield Caution(f"Across the sets, only the seeds that all of them have are used: {comparison.overall.seeds}.")
    if unasked := list(dict.fromkeys(name for each in standings.values() for name in each.unasked)):
        yield Caution(
            f"The rows marked {APART} differ in {', '.join(unasked)}, which the experiment does not ask about.",
            f"If that is your question, add --varies {','.join(unasked)}, or `varies` to the experiment's file.",
        )


def _of_the_runs(comparison: Comparison) -> Iterator[Caution]:
    rows_by_warning: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    alike: dict[tuple[str, str], list[str]] = defaultdict(list)
    for (name, data), runs in comparison.played.items():
        if copies := describe_copies(runs.facts.test_copies, data):
            yield Caution(copies)
        for warning in runs.cautions:
            (same := alike[data, kind_of(warning)]).append(warning)
            rows_by_warning[same[0]][data].append(name)
    repeated = {same[0] for same in alike.values() if len(set(same)) > 1}
    for warning, rows in rows_by_warning.items():
        names = list(dict.fromkeys(name for some in rows.values() for name in some))
        where = [*rows] * (len(rows) < len(comparison.datasets)) + names * (len(names) < len(comparison.names))
        more = " There were more like it, with other numbers." * (warning in repeated)
        yield Caution(f"{', '.join(where)}: " * bool(where) + warning + "." * warning[-1:].isalnum() + more)
    if fixed := [
        name for name in comparison.agents if any(runs.is_deterministic for runs in comparison.row_runs(name))
    ]:
        yield Caution(
            f"Every seed gives the same curve for {', '.join(fixed)}. That is one run on one pool, and its interval of "
            "zero says nothing of another pool.",
            "With --pool-share below 1, each seed draws its own.",
        )


def _listed(remarks: Mapping[str, Mapping[str, str]]) -> str:
    """Join remarks on rows, by data set, into sentences that name together the rows and the sets that share one."""
    sets: dict[tuple[str, str], list[str]] = defaultdict(list)
    for data, by_row in remarks.items():
        for name, remark in by_row.items():
            sets[name, remark].append(data)
    rows: dict[str, list[str]] = defaultdict(list)
    for (name, remark), some in sets.items():
        rows[f" on {', '.join(some)}" * (len(some) < len(remarks)) + f": {remark}."].append(name)
    return " ".join(", ".join(names) + ending for ending, names in rows.items())
