"""The report's figures, built from a comparison. Each row has the same look in all of them.

Each public function yields its figure, or nothing if the comparison has nothing to show in it.
"""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Mapping

import numpy as np

from apl_bench.analysis import stats, verdicts
from apl_bench.analysis.comparison import Comparison
from apl_bench.analysis.runs import Runs
from apl_bench.analysis.stats import Interval, recorded_mean
from apl_bench.report.captions import accuracy_name
from apl_bench.report.exhibits import Dash, IntervalPanel, IntervalPlot, Line, LinePlot, Look, Matrix, Panel

Measure = Callable[[Runs], np.ndarray]

# Okabe and Ito's colours, which the colour-blind can tell apart, and then some of Paul Tol's.
_COLOURS = (
    *("#D55E00", "#0072B2", "#009E73", "#CC79A7", "#E69F00", "#56B4E9"),
    *("#882255", "#999933", "#332288", "#44AA99", "#AA4499"),
)
_MARKERS = "s^DvX*P<>p"
_DASHES: tuple[Dash, ...] = ("solid", "dashdot", "dot", "longdash")
_BOUND_DASHES: tuple[Dash, ...] = ("dot", "dashdot", "longdash", "dash", "solid")
_PCB_SUFFIX = "_pcb"


def curves(comparison: Comparison) -> Iterator[LinePlot]:
    """Plot the learning curves with confidence bands, a panel for each data set, with the bounds as level lines."""
    panels = []
    for data in comparison.datasets:
        lines, levels = {}, {}
        for name in comparison.names:
            if (runs := comparison.finished(name, data)) and name in comparison.bounds:
                levels[comparison.label(name)] = 100 * float(runs["final"].mean())
            elif runs:
                lines[comparison.label(name)] = Line(runs.labels, *stats.band(100 * runs["accuracy"]))
        panels.append(Panel(title=data, y_label="accuracy, %", lines=lines, levels=levels))
    notes = ["Lines are means over seeds.", *["A band is one row's 95% confidence interval."] * _has_bands(panels)]
    notes += ["Grey level lines make no queries.", *verdicts.bound_notes(comparison)] * any(
        panel.levels for panel in panels
    )
    title = f"{accuracy_name(comparison).capitalize()} in %, against the number of labels"
    return _line_plot(comparison, "curves", title, notes, "labels", panels)


def gains(comparison: Comparison) -> Iterator[LinePlot]:
    """Plot each ranked agent's paired lead over the baseline. Only a tested one has a band, which reads as a test."""
    panels = []
    for data, standing in comparison.standings.items():
        lines, ranking, baseline = {}, standing.ranking, standing.runs.get(comparison.baseline)
        for name, runs in standing.runs.items():
            if baseline and runs is not baseline and np.array_equal(runs.labels, baseline.labels):
                leads = runs["accuracy"] - baseline["accuracy"]
                mean, _, high = 100 * np.transpose([stats.paired_interval(each, ranking.level) for each in leads.T])
                test = ranking.test(name, comparison.baseline)
                has_band = np.isfinite(high) & bool(test and test.p is not None)
                lines[comparison.label(name)] = Line(runs.labels, mean, np.where(has_band, high - mean, np.nan))
        levels = {comparison.label(comparison.baseline): 0.0} if lines else {}
        panels.append(Panel(title=data, y_label="lead, points", lines=lines, levels=levels))
    title = f"Points of {accuracy_name(comparison)} over {comparison.baseline}, against the number of labels"
    bands = (
        "A band is the paired 95% interval, widened by Holm's correction as for the test of the final gap. Only its "
        "end is a test, and a row that is not tested has none."
    )
    notes = ["Lines are means of differences that are paired by seed.", *[bands] * _has_bands(panels)]
    return _line_plot(comparison, "gains", title, notes, "labels", panels)


def intervals(comparison: Comparison) -> Iterator[IntervalPlot]:
    """Plot the interquartile mean and the probability of improvement across the data sets, with their intervals."""
    if not comparison.overall.is_tested:
        return
    names, label, baseline = comparison.overall.names, comparison.label, comparison.baseline

    def in_percent(read: Callable[[str], Interval | None]) -> dict[str, Interval]:
        return {label(name): Interval(*(100 * end for end in ends)) for name in names if (ends := read(name))}

    panels = [IntervalPanel(title="interquartile mean, %", intervals=in_percent(comparison.interquartile_means.get))]
    if chances := in_percent(lambda name: comparison.improvement(name, baseline)):
        title = f"probability of improvement over {baseline}, %"
        panels.append(IntervalPanel(title=title, intervals=chances, digits=0, rule=50))
    looks = _looks(comparison)
    yield IntervalPlot(
        name="intervals",
        title=f"Final {accuracy_name(comparison)} across {len(comparison.datasets)} sets",
        notes=verdicts.describe_aggregates(comparison),
        panels=panels,
        looks={label(name): looks[label(name)] for name in names},
    )


def wins(comparison: Comparison) -> Iterator[Matrix]:
    """Plot the matrix of pairwise wins in final accuracy."""
    tested = [ranking for data in comparison.datasets if (ranking := comparison.ranking(data)).is_tested]
    order = (*comparison.ranked_agents, *comparison.bounds)
    if not (names := [name for name in order if any(name in ranking for ranking in tested)]):
        return
    shares, counts = np.full((len(names), len(names)), np.nan), np.zeros((len(names), len(names)), int)
    for (row, one), (column, other) in itertools.permutations(enumerate(names), 2):
        if shared := [ranking for ranking in tested if one in ranking and other in ranking]:
            leads = np.concatenate([ranking.scores[one] - ranking.scores[other] for ranking in shared])
            shares[row, column] = 50 * (1 + np.sign(leads.round(10)).mean())
            counts[row, column] = sum(ranking.beats(one, other) for ranking in shared)
    note = (
        f"The columns are the rows, by number. A figure counts the sets, of {len(tested)}, on which the row beats the "
        "column, by paired t-tests at 5% with Holm's correction over all pairs of a set. The shade is the share of "
        "paired runs that the row wins, with a tie as half, and is no test."
    )
    yield Matrix(
        name="wins",
        title=f"Pairwise wins in final {accuracy_name(comparison)}",
        notes=[note],
        labels=[comparison.label(name) for name in names],
        shares=shares,
        shade_label="runs won, %",
        counts=counts,
    )


def balance(comparison: Comparison) -> Iterator[LinePlot]:
    """Plot the class balance of the labelled images, by round."""
    note = "It is the normalised entropy of their true classes: 1 is as many of each class, and 0 is one class."
    measures: dict[str, Measure] = {"class balance": lambda runs: runs["class_balance"]}
    return _by_round(comparison, "balance", "Class balance of the labelled images", measures, note, digits=3)


def pseudo_labels(comparison: Comparison) -> Iterator[LinePlot]:
    """Plot the accuracy and the number of pseudo-labels, in the rounds that have any."""

    def where_any(runs: Runs, values: np.ndarray) -> np.ndarray:
        return np.where(runs["pseudo_labels"] > 0, values, np.nan)

    measures: dict[str, Measure] = {
        "right, %": lambda runs: where_any(runs, 100 * runs["pseudo_accuracy"]),
        "pseudo-labels": lambda runs: where_any(runs, runs["pseudo_labels"]),
    }
    title = "The share of self-training's pseudo-labels that is right, in %, and their number"
    return _by_round(comparison, "pseudo-labels", title, measures, "A round without any is left out.")


def wrong_labels(comparison: Comparison) -> Iterator[LinePlot]:
    """Plot the share of wrong answers by round, if the oracle gave any."""
    title = "The share of the oracle's answers so far that are wrong, in %"
    return _share_of_labels(comparison, "wrong_labels", title, "wrong answers, %")


def junk_labels(comparison: Comparison) -> Iterator[LinePlot]:
    """Plot the share of the labels that were spent on junk by round, if any were."""
    title = "The share of the labels so far that were spent on images of no class, in %"
    return _share_of_labels(comparison, "junk_labels", title, "spent on junk, %")


def rewards(comparison: Comparison) -> Iterator[LinePlot]:
    """Plot the mean reward by round."""
    note = "PSP's hybrid reward depends on how spread out an action is, so it does not rank agents."
    measures: dict[str, Measure] = {"reward": lambda runs: runs["reward"]}
    return _by_round(comparison, "rewards", "The reward of each round", measures, note, digits=3)


def losses(comparison: Comparison) -> Iterator[LinePlot]:
    """Plot SAC's three losses by round."""
    measures: dict[str, Measure] = {
        "V's loss": lambda runs: runs["value_loss"],
        "Q's loss": lambda runs: runs["q_loss"],
        "actor's loss": lambda runs: runs["actor_loss"],
    }
    note = "They are PSP's eq. 6, 8 and 12, averaged over a round's gradient steps."
    return _by_round(comparison, "losses", "The losses of the soft actor-critic", measures, note, digits=4)


def _has_bands(panels: list[Panel]) -> bool:
    return any(np.isfinite(line.half).any() for panel in panels for line in panel.lines.values())


def _share_of_labels(comparison: Comparison, column: str, title: str, y_label: str) -> Iterator[LinePlot]:
    """Plot a column that counts labels as a share of all the labels, unless it is always 0."""
    if any((runs[column] > 0).any() for runs in comparison.runs.values()):
        measures: dict[str, Measure] = {y_label: lambda runs: 100 * runs[column] / runs["labels"].clip(1)}
        yield from _by_round(comparison, column.replace("_", "-"), title, measures)


def _by_round(
    comparison: Comparison, name: str, title: str, measures: Mapping[str, Measure], *notes: str, digits: int = 1
) -> Iterator[LinePlot]:
    """Plot means over seeds, in a panel for each measure and data set."""
    panels = []
    for (y_label, measure), data in itertools.product(measures.items(), comparison.datasets):
        lines = {}
        for agent in comparison.agents:
            if (runs := comparison.finished(agent, data)) and np.isfinite(y := recorded_mean(measure(runs))[1:]).any():
                lines[comparison.label(agent)] = Line(np.arange(1, len(y) + 1), y, np.full(len(y), np.nan))
        panels.append(Panel(title=data, y_label=y_label, lines=lines))
    return _line_plot(comparison, name, title, [*notes, "Lines are means over seeds."], "round", panels, digits)


def _line_plot(
    comparison: Comparison, name: str, title: str, notes: list[str], x_label: str, panels: list[Panel], digits: int = 1
) -> Iterator[LinePlot]:
    """Yield a plot of the panels that have a line, if any has."""
    if panels := [panel for panel in panels if panel.lines]:
        shown = {label for panel in panels for label in (*panel.lines, *panel.levels)}
        yield LinePlot(
            name=name,
            title=title,
            notes=notes,
            x_label=x_label,
            panels=panels,
            looks={label: look for label, look in _looks(comparison).items() if label in shown},
            baseline=comparison.label(comparison.baseline),
            digits=digits,
        )


def _looks(comparison: Comparison) -> dict[str, Look]:
    """Give each row a look, by its label and in the order of the tables. No two agents differ in colour alone.

    The baseline is black, and an agent's `_pcb` form is the agent dashed and hollow.
    """
    bases = dict.fromkeys(name.removesuffix(_PCB_SUFFIX) for name in comparison.agents)
    others = [base for base in bases if base != comparison.baseline.removesuffix(_PCB_SUFFIX)]
    looks = {}
    for name in comparison.ranked_agents:
        look = Look(colour="#111111", marker="o")
        if (base := name.removesuffix(_PCB_SUFFIX)) in others:
            index = others.index(base)
            turn, place = divmod(index, len(_MARKERS))
            colour, dash = _COLOURS[index % len(_COLOURS)], _DASHES[turn % len(_DASHES)]
            look = Look(colour=colour, marker=_MARKERS[place], dash=dash)
        if name != base:
            look = dataclasses.replace(look, dash="dash" if look.dash == "solid" else look.dash, is_hollow=True)
        looks[comparison.label(name)] = look
    for name, dash in zip(comparison.bounds, itertools.cycle(_BOUND_DASHES)):
        looks[comparison.label(name)] = Look(colour="#777777", dash=dash)
    return looks
