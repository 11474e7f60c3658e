"""A comparison in words: the answer, what the tests find on each data set, the marks, and the cautions."""

import itertools
import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

from apl_bench.analysis import stats, tasks
from apl_bench.analysis.comparison import APART, VARIED, Caution, Comparison
from apl_bench.analysis.ranking import PairedTest, Ranking
from apl_bench.results.records import kind_of
from apl_bench.results.terminal import describe_copies

MISSING = "–"
BETTER, WORSE = "▲", "▼"
TOO_FEW_SEEDS = f"Too few seeds to tell, since a test needs {stats.MIN_SEEDS}."
INTERVALS = (
    "A gap's interval is the paired 95% one, widened by Holm's correction over all pairs of rows. It excludes 0 only "
    "where the gap is significant."
)
"""How to read the intervals of the sentences and of the tables of tests."""

_MAX_NAMES = 3  # of a list in an answer


@dataclass(frozen=True, kw_only=True)
class Verdict:
    """What the tests of final accuracy find on one data set, or across all.

    Attributes:
        scope: The data set's name, or such as "all 3 sets".
        answer: Who won, by how much, and how many labels that saves; or who leads, and what would settle it.
        details: Sentences on how the other rows stand to the baseline.
    """

    scope: str
    answer: str
    details: list[str]


def verdicts(comparison: Comparison) -> list[Verdict]:
    """Return the verdict across the data sets, if there is one, and then each set's. One row alone may have none."""
    across = [_across_sets(comparison)] if comparison.overall.names else []
    if across and not comparison.is_tested:  # each set's would only repeat the table
        return across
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


def bound_notes(comparison: Comparison) -> list[str]:
    """Name the rows that make no queries and are not ranked, and say what else of the conditions they do not share."""
    remarks: dict[str, dict[str, str]] = {data: {} for data in comparison.datasets}
    for (name, data), runs in comparison.runs.items():
        if name in comparison.contenders:
            continue
        remarks[data][name] = "no queries, so neither a budget nor a rank"
        if len(runs.seeds) and (reference := comparison.standings[data].reference):
            own, usual = tasks.tasks_of({name: runs, reference: comparison.runs[reference, data]}).values()
            if keys := [key for key in tasks.differences(own, usual) if tasks.topic_of(key) != "budget"]:
                remarks[data][name] += f"; {tasks.describe(keys, own, usual)}"
    return [listed] if (listed := _listed(remarks)) else []


def describe_aggregates(comparison: Comparison) -> list[str]:
    """Explain the aggregates across the data sets, and their intervals if they have any."""
    overall, baseline = comparison.overall, comparison.baseline
    notes = {
        "The interquartile mean is over all sets and seeds.": True,
        f"The probability of improvement is how often a row's runs ended above those of {baseline} on the same set, "
        "over all pairs of seeds and with a tie as half.": baseline in overall,
        "Their intervals are 95% stratified bootstrap ones, and are not tests. The probability's is widened to reach "
        "50% unless the paired test is significant.": overall.is_tested and baseline in overall,
        "Its interval is a 95% stratified bootstrap one, and is no test.": overall.is_tested
        and baseline not in overall,
    }
    return [note for note, applies in notes.items() if applies]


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


def format_gap(test: PairedTest, unit: str = "") -> str:
    """Format a test's difference in points, with its interval if it has one: "+1.6 (+0.7 to +2.5)"."""
    value, low, high = map(format_points, test.difference)
    return value + unit + f" ({low} to {high})" * math.isfinite(test.difference.low)


def format_arrow(test: PairedTest | None) -> str:
    """Return what follows a figure that is significantly better or worse: a space and an arrow."""
    return {1: f" {BETTER}", 0: "", -1: f" {WORSE}"}[test.sign if test else 0]


def describe_arrows(baseline: str) -> str:
    """Explain the arrows of `format_arrow`."""
    return (
        f"{BETTER} and {WORSE}: better and worse than {baseline}, by paired t-tests at 5% with Holm's correction over "
        "all pairs."
    )


def format_seeds(count: float) -> str:
    """Format a result of `Ranking.seeds_to_settle`, rounded up to two figures."""
    if count == math.inf:
        return f"over {stats.MAX_SEEDS:,}"
    return f"about {count if count < 100 else 10 * math.ceil(count / 10):,.0f}"


def _on_one_set(comparison: Comparison, data: str) -> Verdict | None:
    standing = comparison.standings[data]
    ranking = standing.ranking
    rows = [runs for name in comparison.contenders if (runs := comparison.runs.get((name, data)))]
    if len(rows) < 2:
        return None
    if ranking.names:
        answer = [*_answer(comparison, ranking, standing.winner, standing.unsettled), *_saving(comparison, data)]
        answer += _to_settle(comparison, ranking)
    elif any(runs.flaw for runs in rows):
        answer = ["No winner is named while runs are missing."]
    elif len(rows) - len(standing.apart) < 2:
        answer = ["No winner is named, since no two rows play the same task."]
    elif sum(len(runs.seeds) >= stats.MIN_SEEDS for runs in rows if runs.facts.agent not in standing.apart) > 1:
        answer = ["No winner is named, since no two rows have the same seeds."]
    else:
        answer = [TOO_FEW_SEEDS]
    return Verdict(scope=data, answer=" ".join(answer), details=list(_against_baseline(comparison, ranking)))


def _across_sets(comparison: Comparison) -> Verdict:
    ranking, label = comparison.overall, comparison.label
    leader = ranking.names[0]
    answer = list(_answer(comparison, ranking, comparison.overall_winner, comparison.unsettled))
    means = comparison.interquartile_means
    if means[highest := max(means, key=lambda name: means[name].value)].value > means[leader].value:
        answer.append(f"But {label(highest)} has the highest interquartile mean.")
    for data in comparison.datasets:
        if better := [label(name) for name in ranking.names if comparison.ranking(data).beats(name, leader)]:
            answer.append(f"On {data}, {label(leader)} is worse than {_some(better)}.")
    return Verdict(
        scope=f"all {len(comparison.datasets)} sets",
        answer=" ".join([*answer, *_to_settle(comparison, ranking)]),
        details=list(_against_baseline(comparison, ranking)),
    )


def _answer(comparison: Comparison, ranking: Ranking, winner: str | None, unsettled: Collection[str]) -> Iterator[str]:
    """Name the winner or else the leader, and give its gaps to the baseline and to the next row."""
    label = comparison.label
    leader, *others = ranking.names
    tests = {name: test for name in others if (test := ranking.test(leader, name))}
    mean = f"{100 * ranking.mean(leader):.1f}%"
    among = " of the ranked rows" * any(name not in ranking for name in comparison.contenders)
    leads = f"{label(leader)} {'shares' if ranking.is_highest(others[0]) else 'has'} the highest mean{among}, {mean}"
    opening = "No winner is named while rows are unranked" if unsettled else "No clear winner"
    if winner:
        yield f"The winner{among} is {label(leader)}, at {mean}."
    elif not ranking.is_tested:
        yield f"{TOO_FEW_SEEDS} So far, {leads}."
    else:
        buts = []
        if close := [label(name) for name, test in tests.items() if test.p is not None and not test.sign]:
            buts.append(f"cannot be told from {_some(close)}")
        if untested := [label(name) for name, test in tests.items() if test.p is None]:
            buts.append(f"is not tested against {_some(untested)}, since neither varies with the seed")
        yield f"{opening}: {leads}" + f", but {', and '.join(buts)}" * bool(buts) + "."
    rivals = [name for name in dict.fromkeys((comparison.baseline, others[0])) if name in tests]
    for name in rivals:
        gap = format_gap(tests[name], " points")
        if ranking.are_equal(leader, name):
            yield f"On every seed it ends exactly as {label(name)} does."
        else:
            yield f"It beats {label(name)} by {gap}." if tests[name].sign else f"Its gap to {label(name)} is {gap}."
    if any(name in each.varied for each in comparison.standings.values() for name in (leader, *rivals)):
        yield f"These rows play different tasks ({VARIED}), so a gap is not due to the queries alone."


def _saving(comparison: Comparison, data: str) -> Iterator[str]:
    """Say how many labels the leader saves, if it is known to beat the baseline."""
    ranking, baseline = comparison.ranking(data), comparison.baseline
    leader = ranking.names[0]
    if leader not in comparison.agents or not ranking.beats(leader, baseline):
        return
    own, usual = (comparison.labels_needed(name, data) for name in (leader, baseline))
    if own and usual and usual.value >= 1:
        value, low, high, theirs = map(round, (*own, usual.value))
        saving = f"which saves {theirs - value:,} ({1 - value / theirs:.0%})" if value < theirs else "so it saves none"
        yield (
            f"Interpolated between rounds, it reaches the final accuracy of {comparison.label(baseline)} with "
            f"{value:,} labels ({low:,} to {high:,}) in place of {theirs:,}, {saving}."
        )


def _against_baseline(comparison: Comparison, ranking: Ranking) -> Iterator[str]:
    """Name the rows that are significantly better or worse than the baseline, unless the answer has said it all."""
    if len(ranking.names) < 3 or not ranking.is_tested:
        return
    tests = {name: test for name in ranking.names if (test := ranking.test(name, comparison.baseline))}
    for sign, words in {1: "Better", -1: "Worse"}.items():
        gaps = [
            f"{comparison.label(name)} ({format_points(test.difference.value)})"
            for name, test in tests.items()
            if test.sign == sign
        ]
        if gaps:
            yield f"{words} than {comparison.label(comparison.baseline)}: {', '.join(gaps)}."


def _to_settle(comparison: Comparison, ranking: Ranking) -> Iterator[str]:
    """Say how many more seeds would tell the leader from the next row that it does not beat, and from the baseline."""
    leader, *others = ranking.names
    counts = {name: count for name in others if (count := ranking.seeds_to_settle(leader, name))}
    if counts:
        label, baseline, nearest = comparison.label, comparison.baseline, next(iter(counts))
        seeds = f"{format_seeds(counts[nearest])} more seed{'s' * (counts[nearest] > 1)}"
        if baseline in counts and baseline != nearest:
            seeds += f", and from {label(baseline)} {format_seeds(counts[baseline])}"
        yield f"If the true gap is as measured, to tell {label(leader)} from {label(nearest)} would take {seeds}."


def _some(names: Sequence[str]) -> str:
    """Join a few names, or give the first of many and count the rest."""
    *first, last = names if len(names) <= _MAX_NAMES else [names[0], f"{len(names) - 1} others"]
    return f"{', '.join(first)} and {last}" if first else last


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
