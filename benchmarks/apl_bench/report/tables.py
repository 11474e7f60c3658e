"""The report's tables: how each is built from a comparison, and how it is written as LaTeX and as Markdown.

Names come from users, so both writers escape whatever would be read as markup.
"""

import math
import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from apl_bench.analysis import stats, verdicts
from apl_bench.analysis.comparison import Comparison
from apl_bench.analysis.runs import Runs
from apl_bench.analysis.stats import recorded_mean
from apl_bench.analysis.verdicts import MISSING, format_number
from apl_bench.results.records import HEURISTICS, OVERLAPS
from apl_bench.results.terminal import describe_pools

BETTER, WORSE = "▲", "▼"
_INTERVAL_NOTE = "± is half the 95% confidence interval over seeds."
_LATEX_ESCAPES = {
    **{sign: f"\\{sign}" for sign in "&%$#_{}"},
    **{sign: f"{{{sign}}}" for sign in "[]*"},  # after the end of a row, these would be its arguments
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"},
    **{"<": r"\textless{}", ">": r"\textgreater{}", "`": r"\textasciigrave{}", "–": "--", "…": r"\dots{}"},
    **{"±": r"$\pm$", "−": "$-$", "×": r"$\times$", BETTER: r"$\uparrow$", WORSE: r"$\downarrow$"},
}
_GREEK_LETTER = re.compile(r"GREEK SMALL LETTER (?!OMICRON)(\w+)")
# An underscore between two letters is plain text already, and the tables are read as source too.
_MARKDOWN_SYNTAX = re.compile(r"[\\`*\[\]<>|&~$#@]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.")


@dataclass(frozen=True)
class Cell:
    """The plain text of one cell, and whether it is set in bold."""

    text: str
    bold: bool = False


@dataclass(frozen=True, kw_only=True)
class Table:
    """A table of plain text, in no markup yet.

    Attributes:
        name: The stem of its files.
        title: The caption's first sentence.
        header: The column headings.
        groups: Groups of rows, with a rule between groups. A row's first cell is its name.
        notes: The caption's other sentences.
        is_prose: Whether the cells hold sentences rather than numbers.
    """

    name: str
    title: str
    header: list[str]
    groups: list[list[list[Cell]]]
    notes: list[str] = field(default_factory=list)
    is_prose: bool = False


Formatter = Callable[[Runs], str | Cell]


def accuracy(comparison: Comparison, measure: str) -> Table:
    """Tabulate the "final" accuracy or the "area" under the curve, marking significant differences to the baseline."""
    datasets, is_final = comparison.datasets, measure == "final"
    rankings = {data: comparison.ranking(data, measure) for data in datasets}

    def format_runs(runs: Runs) -> Cell:
        name, ranking = runs.facts.agent, rankings[runs.facts.data]
        sign = test.sign if (test := ranking.test(name, comparison.baseline)) else 0
        text = format_percent(runs[measure]) + {1: f" {BETTER}", 0: "", -1: f" {WORSE}"}[sign]
        is_unranked = ranking.is_tested and name in comparison.contenders and name not in ranking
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

    part = "Validation" if comparison.row_facts(comparison.names[0]).evaluated_on == "val" else "Test"
    title = f"{part} accuracy at the end" if is_final else "Area under the learning curve, as its mean height"
    count = counts[comparison.baseline]
    seeds = "" if "seeds" in extra_columns else f", {count} {'seed' if count == '1' else 'seeds'}"
    return Table(
        name="accuracy" if is_final else "area",
        title=f"{title}, in %{seeds}",
        header=["", *datasets, *extra_columns],
        groups=groups,
        notes=[
            *_accuracy_notes(comparison, has_tests=any(each.is_tested for each in rankings.values())),
            *_label_notes(comparison),
        ],
    )


def differences(comparison: Comparison) -> Iterator[Table]:
    """Yield the table of each contender's paired lead over the baseline, with p-values, if there is any other."""
    baseline = comparison.baseline

    def format_runs(runs: Runs) -> Cell:
        ranking = comparison.ranking(runs.facts.data)
        if (test := ranking.test(runs.facts.agent, baseline)) is None:
            return Cell(MISSING)
        untested = "no spread to test" if ranking.is_tested else "too few seeds"
        p = (
            untested
            if test.p is None
            else "p < 0.001"
            if test.p < 0.001
            else f"p = {math.floor(1000 * test.p) / 1000:.3f}"
        )
        return Cell(f"{verdicts.format_gap(test)}, {p}", bold=test.sign != 0)

    order = [*comparison.ranked_agents, *comparison.bounds]
    if names := [name for name in order if name in comparison.contenders and name != baseline]:
        note = f"{verdicts.INTERVALS} The p-values have that correction, and those under 0.05 are bold."
        yield Table(
            name="tests",
            title=f"Points of final accuracy over {baseline}",
            header=["", *comparison.datasets],
            groups=[_rows(comparison, names, format_runs)],
            notes=[note, *_label_notes(comparison)],
        )


def labels_needed(comparison: Comparison) -> Table:
    """Tabulate how many labels each agent needs to reach the baseline's final accuracy."""

    def format_runs(runs: Runs) -> str:
        if (reach := comparison.labels_needed(runs.facts.agent, runs.facts.data)) is None:
            return MISSING
        never = f">{runs.labels[-1]:,.0f}"
        value, low, high = (never if each == math.inf else format_number(each, 0) for each in reach)
        return value if math.isnan(reach.low) or reach.low == math.inf else f"{value} ({low} to {high})"

    note = (
        "Where the mean curve gets there for good, between rounds along a straight line. In brackets, where the edges "
        "of its paired band do, which is as wide as the tests' intervals. >N: not within the budget."
    )
    return Table(
        name="labels",
        title=f"Labels needed to reach the final accuracy of {comparison.baseline}",
        header=["", *comparison.datasets],
        groups=[_rows(comparison, comparison.ranked_agents, format_runs)],
        notes=[note, *_label_notes(comparison)],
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
        f"Seeds: {' or '.join(map(str, sorted(counts)))}; --overlap-seeds records more."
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
        yield Table(name="overlap-by-round", title="PSP's overlap in each round, in %", header=header, groups=groups)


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
        notes=["By the clock, the agent's time included, so it depends on what else the machine was doing."],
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


def result_cell(comparison: Comparison, name: str, data: str, format_runs: Formatter) -> Cell:
    """Make the cell of one row and data set. `format_runs` is called only if it has runs and all of them finished."""
    if (runs := comparison.runs.get((name, data))) is None:
        return Cell(MISSING)
    if not comparison.finished(name, data):
        return Cell(runs.flaw)
    return cell if isinstance(cell := format_runs(runs), Cell) else Cell(cell)


def format_percent(values: np.ndarray, sign: str = "") -> str:
    """Format shares, shape (seeds,), as their mean in percent ± half its 95% confidence interval."""
    mean, half = stats.band(100 * values)
    return format_number(float(mean), sign=sign) + ("" if math.isnan(half) else f" ± {half:.1f}")


def printable_line(text: str) -> str:
    """Replace each run of white space and unprintable characters by one space."""
    return " ".join("".join(sign if sign.isprintable() else " " for sign in text).split())


def to_latex(table: Table, label: str) -> str:
    """Write a table as a booktabs float, which a paper can refer to as `tab:<label>`."""

    def line(cells: list[Cell]) -> str:
        texts = (f"\\textbf{{{_escape_latex(cell.text)}}}" if cell.bold else _escape_latex(cell.text) for cell in cells)
        return "    " + " & ".join(texts) + r" \\"

    lines = [
        r"% Needs \usepackage{booktabs,graphicx}",
        r"\begin{table}",
        r"  \centering\small",
        f"  \\caption{{{_escape_latex(' '.join([f'{table.title}.', *table.notes]))}}}",
        f"  \\label{{tab:{label}}}",
        r"  \resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
        f"  \\begin{{tabular}}{{l{('l' if table.is_prose else 'c') * (len(table.header) - 1)}}}",
        r"    \toprule",
        line([Cell(heading) for heading in table.header]),
        *(text for group in table.groups if group for text in (r"    \midrule", *map(line, group))),
        r"    \bottomrule",
        r"  \end{tabular}}",
        r"\end{table}",
    ]
    return "\n".join(lines) + "\n"


def to_markdown(table: Table) -> str:
    """Write a table as GitHub Markdown, with its title above and its notes below."""

    def line(cells: list[Cell]) -> str:
        texts = (f"**{_escape_markdown(cell.text)}**" if cell.bold else _escape_markdown(cell.text) for cell in cells)
        return f"| {' | '.join(texts)} |"

    lines = [
        f"{_escape_markdown(table.title)}:",
        "",
        line([Cell(heading) for heading in table.header]),
        "|---" * len(table.header) + "|",
        *(line(row) for group in table.groups for row in group),
    ]
    return "\n".join([*lines, "", _escape_markdown(" ".join(table.notes))]).rstrip() + "\n"


def _rows(comparison: Comparison, names: Sequence[str], format_runs: Formatter) -> list[list[Cell]]:
    """Make a table row for each name, with a cell for each data set."""
    return [
        [Cell(comparison.label(name))]
        + [result_cell(comparison, name, data, format_runs) for data in comparison.datasets]
        for name in names
    ]


def _seed_counts(comparison: Comparison, name: str) -> str:
    """Give a row's number of seeds: one number, or one for each data set if they differ."""
    counts = [
        len(runs.seeds) + len(runs.failures) if (runs := comparison.runs.get((name, data))) else 0
        for data in comparison.datasets
    ]
    return str(counts[0]) if len(set(counts)) == 1 else ", ".join(map(str, counts))


def _accuracy_notes(comparison: Comparison, *, has_tests: bool) -> Iterator[str]:
    facts = [runs.facts for runs in comparison.runs.values()]
    if pools := describe_pools(facts):
        yield pools
    if all(each.balanced for each in facts):
        yield "Accuracy is balanced over classes."
    seed_counts = [len(runs.seeds) for runs in comparison.runs.values()]
    if max(seed_counts) > 1:
        yield _INTERVAL_NOTE
    if has_tests:
        yield (
            f"{BETTER} and {WORSE}: better and worse than {comparison.baseline}, by a paired t-test with Holm's "
            "correction over all pairs of the set, at 5%. Bold is the highest mean of the ranked rows, which need not be "
            "a winner. A figure in brackets is not ranked."
        )
    if len(comparison.contenders) > 1 and min(seed_counts) < stats.MIN_SEEDS:
        yield f"Fewer than {stats.MIN_SEEDS} seeds are too few to tell, and are not tested."


def _label_notes(comparison: Comparison) -> Iterator[str]:
    """Explain the marks of `Comparison.label`, and the cells of failed runs."""
    yield from verdicts.mark_notes(comparison)
    if any(runs.failures for runs in comparison.runs.values()):
        yield "A row with a failed run has no mean."


def _escape_latex(text: str) -> str:
    return "".join(_LATEX_ESCAPES.get(sign) or _greek_macro(sign) or sign for sign in printable_line(text))


def _greek_macro(sign: str) -> str | None:
    found = _GREEK_LETTER.fullmatch(unicodedata.name(sign, ""))
    return found and f"$\\{found[1].lower().replace('lamda', 'lambda')}$"


def _escape_markdown(text: str) -> str:
    return _MARKDOWN_SYNTAX.sub(r"\\\g<0>", printable_line(text))
