"""The report's tables, built from a comparison. What every caption shares is added by `captions`."""

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from apl_bench.analysis import stats, verdicts
from apl_bench.analysis.comparison import Comparison
from apl_bench.analysis.runs import Runs
from apl_bench.analysis.sources import Source
from apl_bench.analysis.stats import Interval, recorded_mean
from apl_bench.analysis.verdicts import MISSING, format_arrow, format_number
from apl_bench.report.captions import accuracy_name
from apl_bench.report.exhibits import Cell, Table
from apl_bench.results.records import HEURISTICS, OVERLAPS

Formatter = Callable[[Runs], str | Cell]

_SPREAD = "± is half the 95% confidence interval of a row's mean over seeds."
_BOLD = "Bold is the highest mean of the ranked rows, which need not be a winner."


def accuracy(comparison: Comparison, measure: str) -> Table:
    """Tabulate the "final" accuracy or the "area" under the curve, marking significant differences to the baseline."""
    datasets, is_final = comparison.datasets, measure == "final"
    rankings = {data: comparison.ranking(data, measure) for data in datasets}

    def format_runs(runs: Runs) -> Cell:
        name, ranking = runs.facts.agent, rankings[runs.facts.data]
        text = format_percent(runs[measure]) + format_arrow(ranking.test(name, comparison.baseline))
        if runs.flaw:
            return Cell(f"({text}), {runs.flaw}")
        standing = comparison.standings[runs.facts.data]
        has_rivals = ranking.names or name in (*standing.runs, *standing.apart, *standing.unsettled)
        is_unranked = has_rivals and name in comparison.contenders and name not in ranking
        return Cell(f"({text})" if is_unranked else text, bold=ranking.is_highest(name))

    extra_columns: dict[str, dict[str, str]] = {}
    if ranks := comparison.mean_ranks(measure):
        extra_columns["mean rank"] = {name: format_number(rank) for name, rank in ranks.items()}
    counts = {name: _seed_counts(comparison, name) for name in comparison.names}
    if len(set(counts.values())) > 1:
        extra_columns["seeds"] = counts
    groups = [
        [
            row + [Cell(column.get(name, MISSING)) for column in extra_columns.values()]
            for name, row in zip(names, _rows(comparison, names, format_runs), strict=True)
        ]
        for names in (comparison.ranked_agents, comparison.bounds if is_final else [])
    ]

    texts = [cell.text for group in groups for row in group for cell in row[1:]]
    is_tested = any(each.is_tested and comparison.baseline in each for each in rankings.values())
    has_other_spans = any(name not in rankings[data] for data in datasets for name in comparison.standings[data].runs)
    notes = {
        _SPREAD: any("±" in text for text in texts),
        _BOLD: any(each.names for each in rankings.values()),
        verdicts.describe_arrows(comparison.baseline): is_tested,
        "A figure in brackets is not ranked.": any(text.startswith("(") for text in texts),
        "Areas are ranked only over the same span of labels.": has_other_spans and comparison.agents,
        "The mean rank is over the sets, among the rows that are ranked on all of them; 1 is the best.": ranks,
    }
    what = accuracy_name(comparison)
    return Table(
        name="accuracy" if is_final else "area",
        title=f"Final {what}, in %" if is_final else f"Area under the learning curve, as mean {what} in %",
        header=["", *datasets, *extra_columns],
        groups=groups,
        notes=[note for note, applies in notes.items() if applies] + verdicts.bound_notes(comparison) * is_final,
    )


def aggregates(comparison: Comparison) -> Iterator[Table]:
    """Yield the table of final accuracy across the data sets, if rows are ranked on each of several."""
    overall, baseline = comparison.overall, comparison.baseline
    rows = []
    for name in overall.names:
        test, improvement = overall.test(name, baseline), comparison.improvement(name, baseline)
        rows.append(
            [
                Cell(comparison.label(name)),
                Cell(format_percent(overall.scores[name]), bold=overall.is_highest(name)),
                Cell(verdicts.format_gap(test) + format_arrow(test) if test else MISSING),
                Cell(_format_interval(comparison.interquartile_means[name], 1)),
                Cell(_format_interval(improvement, 0) if improvement else MISSING),
            ]
        )
    if rows:
        yield Table(
            name="aggregates",
            title=f"Final {accuracy_name(comparison)} across {len(comparison.datasets)} sets, in %",
            header=["", "mean", f"points over {baseline}", "interquartile mean", "probability of improvement, %"],
            groups=[rows],
            notes=[
                *[_SPREAD] * (overall.seeds > 1),
                _BOLD,
                *verdicts.describe_aggregates(comparison),
                *[verdicts.describe_arrows(baseline), verdicts.INTERVALS] * (overall.is_tested and baseline in overall),
                *[f"{MISSING}: {baseline} is not ranked on every set."] * (baseline not in overall),
            ],
        )


def differences(comparison: Comparison) -> Iterator[Table]:
    """Yield the table of each contender's paired lead over the baseline, with p-values, if there is any other."""

    def format_runs(runs: Runs) -> Cell:
        ranking = comparison.ranking(runs.facts.data)
        if (test := ranking.test(runs.facts.agent, comparison.baseline)) is None:
            return Cell(MISSING)
        if test.p is None:
            p = "no spread to test" if ranking.is_tested else "too few seeds"
        else:  # rounded down, so that a significant one never reads 0.050
            p = "p < 0.001" if test.p < 0.001 else f"p = {math.floor(1000 * test.p) / 1000:.3f}"
        return Cell(f"{verdicts.format_gap(test)}, {p}", bold=test.sign != 0)

    bold = "The p-values have that correction, and those under 0.05 are bold."
    if names := _rivals(comparison):
        rows = _rows(comparison, names, format_runs)
        yield Table(
            name="tests",
            title=f"Points of final {accuracy_name(comparison)} over {comparison.baseline}",
            header=["", *comparison.datasets],
            groups=[rows],
            notes=[verdicts.INTERVALS, bold] * comparison.is_tested + _explain_dashes(comparison, rows),
        )


def more_seeds(comparison: Comparison) -> Iterator[Table]:
    """Yield the table of the further seeds that would tell each row from the baseline, if any test found nothing."""
    rankings = [comparison.ranking(data) for data in comparison.datasets]
    scopes = comparison.datasets + ["all sets"] * comparison.overall.is_tested
    rows = []
    for name in _rivals(comparison):
        counts = [each.seeds_to_settle(name, comparison.baseline) for each in [*rankings, comparison.overall]]
        if any(counts):
            cells = [verdicts.format_seeds(count) if count else MISSING for count in counts[: len(scopes)]]
            rows.append([Cell(text) for text in (comparison.label(name), *cells)])
    note = (
        f"With these, the test would find the gap with a chance of {stats.POWER:.0%}, if the true gap is as measured. "
        f"If it is zero, no number will. {MISSING}: the gap is significant already, or there is none to test."
    )
    if rows:
        yield Table(
            name="seeds",
            title=f"More seeds needed to tell a row's final accuracy from that of {comparison.baseline}",
            header=["", *scopes],
            groups=[rows],
            notes=[note],
        )


def labels_needed(comparison: Comparison) -> Table:
    """Tabulate how many labels each agent needs to reach the baseline's final accuracy."""

    def format_runs(runs: Runs) -> str:
        if (reach := comparison.labels_needed(runs.facts.agent, runs.facts.data)) is None:
            return MISSING
        never = f">{runs.labels[-1]:,.0f}"
        value, low, high = (never if each == math.inf else format_number(each, 0) for each in reach)
        return value if math.isnan(reach.low) or reach.low == math.inf else f"{value} ({low} to {high})"

    rows = _rows(comparison, comparison.ranked_agents, format_runs)
    notes = [
        "From there on, the mean curve stays at that accuracy or above it. The curve is interpolated between rounds. "
        ">N: not within the budget."
    ]
    if comparison.is_tested:
        notes.append("In brackets, the same for the edges of its paired 95% band, widened by Holm's correction.")
    return Table(
        name="labels",
        title=f"Labels needed to reach the final accuracy of {comparison.baseline}",
        header=["", *comparison.datasets],
        groups=[rows],
        notes=notes + _explain_dashes(comparison, rows),
    )


def overlap(comparison: Comparison) -> Iterator[Table]:
    """Yield the paper's Table 7, the overlap of the queries with the heuristics' picks, if it was recorded.

    The first table is over all rounds, for every agent. A second is by round, for agents that learn in the episode.
    """

    def shares(runs: Runs) -> np.ndarray:  # (heuristics, rounds)
        return 100 * np.array([recorded_mean(runs[measure]) for measure in OVERLAPS])

    def format_runs(runs: Runs) -> str:
        return " / ".join(format_number(share) for share in recorded_mean(shares(runs).T))

    finished = [runs for runs in comparison.runs.values() if len(runs.seeds) and not runs.failures]
    if not (counts := {count for runs in finished if (count := np.isfinite(runs[OVERLAPS[0]][:, -1]).sum())}):
        return
    note = (
        "The share of a query that the heuristic would have picked too, from the same state. A first query, made "
        "without any label, is left out. Uniform queries show the level of chance. "
        f"Seeds on which it was recorded: {' or '.join(map(str, sorted(counts)))}."
    )
    yield Table(
        name="overlap",
        title=f"Overlap with the picks of {' / '.join(HEURISTICS)}, in %",
        header=["", *comparison.datasets],
        groups=[_rows(comparison, comparison.ranked_agents, format_runs)],
        notes=[note],
    )
    if learning := [runs for runs in finished if np.isfinite(runs["q_loss"]).any()]:
        rounds = max(len(runs.labels) for runs in learning)
        groups = [
            [
                [Cell(f"{comparison.label(runs.facts.agent)}, {runs.facts.data}: {heuristic}")]
                + [Cell(format_number(row[index] if index < len(row) else math.nan)) for index in range(1, rounds)]
                for heuristic, row in zip(HEURISTICS, shares(runs), strict=True)
            ]
            for runs in learning
        ]
        header = ["round", *map(str, range(1, rounds))]
        title = "Overlap with each heuristic's picks by round, in %"
        yield Table(name="overlap-by-round", title=title, header=header, groups=groups, notes=[note])


def episode_times(comparison: Comparison) -> Table:
    """Tabulate the median wall-clock seconds of an episode."""

    def format_runs(runs: Runs) -> str:
        seconds = float(np.median(runs["seconds"].sum(axis=1)))
        return format_number(seconds, 2 if seconds < 10 else 0)

    return Table(
        name="time",
        title="Seconds for an episode, the median",
        header=["", *comparison.datasets],
        groups=[_rows(comparison, names, format_runs) for names in (comparison.ranked_agents, comparison.bounds)],
        notes=[
            "By the clock, the agent's time included, so it depends on what else the machine was doing.",
            *verdicts.bound_notes(comparison),
        ],
    )


def failures(comparison: Comparison) -> Iterator[Table]:
    """Yield the table of failed runs and their causes, if any run failed."""
    rows = []
    for (name, data), runs in comparison.runs.items():
        for error in dict.fromkeys(runs.failures.values()):
            seeds = ", ".join(str(seed) for seed, each in sorted(runs.failures.items()) if each == error)
            rows.append([Cell(name), Cell(data), Cell(seeds), Cell(error)])
    if rows:
        yield Table(
            name="failures", title="Failed runs", header=["", "set", "seeds", "cause"], groups=[rows], is_prose=True
        )


def provenance(source: Source, comparison: Comparison) -> Table:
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
    for record in source.records(comparison):
        for name, value in (record.machine | record.versions).items():
            values.setdefault(name, {})[str(value)] = None
    rows = [[Cell(name), Cell("; ".join(seen))] for name, seen in values.items() if any(seen)]
    notes = [f"From {source.path.name}."]
    notes += ["Where a line has several values, the runs differ in it." if banks else "It has no record of its runs."]
    return Table(
        name="provenance", title="How the runs were made", header=["", ""], groups=[rows], notes=notes, is_prose=True
    )


def result_cell(comparison: Comparison, name: str, data: str, format_runs: Formatter) -> Cell:
    """Make the cell of one row and data set. `format_runs` is called only if it has runs and all of them finished."""
    if (runs := comparison.runs.get((name, data))) is None:
        return Cell(MISSING)
    if not comparison.finished(name, data):
        return Cell(runs.flaw)
    return cell if isinstance(cell := format_runs(runs), Cell) else Cell(cell)


def format_percent(values: np.ndarray) -> str:
    """Format shares, shape (seeds,), as their mean in percent ± half its 95% confidence interval."""
    mean, half = stats.band(100 * values)
    return format_number(float(mean)) + ("" if math.isnan(half) else f" ± {half:.1f}")


def _rows(comparison: Comparison, names: Sequence[str], format_runs: Formatter) -> list[list[Cell]]:
    """Make a table row for each name, with a cell for each data set."""
    return [
        [Cell(comparison.label(name))]
        + [result_cell(comparison, name, data, format_runs) for data in comparison.datasets]
        for name in names
    ]


def _explain_dashes(comparison: Comparison, rows: Sequence[list[Cell]]) -> list[str]:
    """Explain the empty cells of a table that sets rows against the baseline, if it has any."""
    note = f"{MISSING}: the row or {comparison.baseline} is not ranked on that set."
    return [note] * any(cell.text == MISSING for row in rows for cell in row[1:])


def _seed_counts(comparison: Comparison, name: str) -> str:
    """Give a row's number of seeds: one number, or one for each data set if they differ."""
    counts = [
        len(runs.seeds) + len(runs.failures) if (runs := comparison.runs.get((name, data))) else 0
        for data in comparison.datasets
    ]
    return str(counts[0]) if len(set(counts)) == 1 else ", ".join(map(str, counts))


def _rivals(comparison: Comparison) -> list[str]:
    """List the rows that are set against the baseline, in the order of the tables."""
    order = [*comparison.ranked_agents, *comparison.bounds]
    return [name for name in order if name in comparison.contenders and name != comparison.baseline]


def _format_interval(shares: Interval, digits: int) -> str:
    value, low, high = (format_number(100 * share, digits) for share in shares)
    return value if math.isnan(shares.low) else f"{value} ({low} to {high})"
