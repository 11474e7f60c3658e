"""A table of text, and that table in LaTeX and in Markdown. A user's names stay text in both.

How names and figures are written in every table.

The tables of accuracy.

The tables of what went on in the runs.
"""

import math
import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from apl_bench.analysis import significance as contests
from apl_bench.analysis import stats
from apl_bench.analysis.stats import Runs, Study
from apl_bench.results.records import HEURISTICS, OVERLAPS

BETTER, WORSE = "▲", "▼"
_LATEX = {
    **{sign: f"\\{sign}" for sign in "&%$#_{}"},
    **{sign: f"{{{sign}}}" for sign in "[]*"},  # after the end of a row, these would be its arguments
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"},
    **{"<": r"\textless{}", ">": r"\textgreater{}", "`": r"\textasciigrave{}", "–": "--", "…": r"\dots{}"},
    **{"±": r"$\pm$", "−": "$-$", "×": r"$\times$", BETTER: r"$\uparrow$", WORSE: r"$\downarrow$"},
}
_GREEK = re.compile(r"GREEK SMALL LETTER (?!OMICRON)(\w+)")
# An underscore between two letters is plain text already, and the tables are read as source too.
_MARKDOWN = re.compile(r"[\\`*\[\]<>|&~$#@]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.")


@dataclass(frozen=True)
class Cell:
    text: str
    bold: bool = False


@dataclass(frozen=True, kw_only=True)
class Table:
    """The first cell of a row is its name."""

    name: str  # of its files
    title: str
    header: list[str]
    groups: list[list[list[Cell]]]  # of rows, with a rule between them
    notes: list[str] = field(default_factory=list)
    is_prose: bool = False  # rather than numbers


def latex_text(text: str) -> str:
    return "".join(_LATEX.get(sign) or _greek(sign) or sign for sign in _one_line(text))


def _greek(sign: str) -> str | None:
    found = _GREEK.fullmatch(unicodedata.name(sign, ""))
    return found and f"$\\{found[1].lower().replace('lamda', 'lambda')}$"


def markdown_text(text: str) -> str:
    return _MARKDOWN.sub(r"\\\g<0>", _one_line(text))


def _one_line(text: str) -> str:
    return " ".join("".join(sign if sign.isprintable() else " " for sign in text).split())


def latex(table: Table, label: str) -> str:
    def line(cells: list[Cell]) -> str:
        texts = (f"\\textbf{{{latex_text(cell.text)}}}" if cell.bold else latex_text(cell.text) for cell in cells)
        return "    " + " & ".join(texts) + r" \\"

    rows = [text for group in table.groups if group for text in (r"    \midrule", *map(line, group))]
    tabular = [
        f"  \\begin{{tabular}}{{l{('l' if table.is_prose else 'c') * (len(table.header) - 1)}}}",
        r"    \toprule",
        line([Cell(heading) for heading in table.header]),
        *rows,
        r"    \bottomrule",
        r"  \end{tabular}}",
    ]
    lines = [
        r"% Needs \usepackage{booktabs,graphicx}",
        r"\begin{table}",
        r"  \centering\small",
        f"  \\caption{{{latex_text(' '.join([f'{table.title}.', *table.notes]))}}}",
        f"  \\label{{tab:{label}}}",
        r"  \resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
        *tabular,
        r"\end{table}",
    ]
    return "\n".join(lines) + "\n"


def markdown(table: Table) -> str:
    def line(cells: list[Cell]) -> str:
        texts = (f"**{markdown_text(cell.text)}**" if cell.bold else markdown_text(cell.text) for cell in cells)
        return f"| {' | '.join(texts)} |"

    lines = [
        f"{markdown_text(table.title)}:",
        "",
        line([Cell(heading) for heading in table.header]),
        "|---" * len(table.header) + "|",
        *(line(row) for group in table.groups for row in group),
    ]
    return "\n".join([*lines, "", markdown_text(" ".join(table.notes))]).rstrip() + "\n"


NOTHING = "–"


def label(study: Study, name: str) -> str:
    """The row's name with its marks. Self-training is marked only where the agents differ in it."""
    facts = study.of_row(name)[0].facts
    differ = len({study.of_row(agent)[0].facts.self_training for agent in study.agents}) > 1
    return name + "*" * facts.learned_from_validation + " +UST" * (differ and facts.self_training)


def mark_notes(study: Study) -> list[str]:
    notes = []
    if any(runs.facts.learned_from_validation for runs in study.runs.values()):
        notes.append("*: learned from validation labels, which are outside the budget.")
    if any(label(study, name).endswith(" +UST") for name in study.agents):
        notes.append("+UST: with self-training.")
    if any(runs.failures for runs in study.runs.values()):
        notes.append("A row with a failed run has no mean.")
    return notes


def number(value: float, digits: int = 1, sign: str = "") -> str:
    return NOTHING if math.isnan(value) else f"{value:{sign}z,.{digits}f}".replace("-", "−")


def percent(values: np.ndarray, sign: str = "") -> str:
    """The mean of shares, with the half width of its interval."""
    mean, half = stats.band(100 * values)
    return number(float(mean), sign=sign) + ("" if math.isnan(half) else f" ± {half:.1f}")


def figure_for(study: Study, name: str, data: str, write: Callable[[Runs], str | Cell]) -> Cell:
    """`write` is asked only about a row whose runs all finished."""
    if (runs := study.runs.get((name, data))) is None:
        return Cell(NOTHING)
    if runs.failures:
        return Cell(f"{len(runs.failures)} of {len(runs.failures) + len(runs.seeds)} failed")
    return cell if isinstance(cell := write(runs), Cell) else Cell(cell)


def by_set(study: Study, names: Sequence[str], write: Callable[[Runs], str | Cell]) -> list[list[Cell]]:
    return [
        [Cell(label(study, name)), *(figure_for(study, name, data, write) for data in study.sets)] for name in names
    ]


def seed_counts(study: Study, name: str) -> str:
    by_data = (study.runs.get((name, data)) for data in study.sets)
    counts = [len(runs.seeds) + len(runs.failures) if runs else 0 for runs in by_data]
    return str(counts[0]) if len(set(counts)) == 1 else ", ".join(map(str, counts))


def recorded_mean(values: np.ndarray) -> np.ndarray:
    """Over the seeds that have the measure, for each round; NaN where none has."""
    return np.ma.masked_invalid(values).mean(axis=0).filled(np.nan)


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
