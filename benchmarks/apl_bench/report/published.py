"""Tables of a paper's published figures beside ours, marked wherever the two were not measured alike."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from apl_bench.analysis import protocol
from apl_bench.analysis.comparison import Comparison
from apl_bench.analysis.runs import Runs
from apl_bench.analysis.stats import recorded_mean
from apl_bench.analysis.verdicts import MISSING, format_number
from apl_bench.experiment import Quote
from apl_bench.report.exhibits import Cell, Table
from apl_bench.report.tables import format_percent, result_cell
from apl_gym.config.overrides import flatten_keys

_NOT_SHARES = ("pseudo_labels", "seconds")  # the other measures are shown in percent


def quotes_for(quotes: Sequence[Quote], values: Mapping[str, Any]) -> list[Quote]:
    """Select the published rows that apply to one combination of a grid, given as dotted settings.

    A setting that is not among `values`, because a flag replaced its list, excludes no row: the marks show the rest.
    """
    return [
        quote
        for quote in quotes
        if all(values.get(name, value) == value for name, value in flatten_keys(quote.when).items())
    ]


def tables(comparison: Comparison, quotes: Sequence[Quote]) -> Iterator[Table]:
    """Yield the table of final accuracy and that of figures by round, each if any is published for our data sets."""
    datasets = comparison.datasets
    if final := [quote for quote in quotes if any(_published_name(quote.accuracy, data) for data in datasets)]:
        yield _final_table(comparison, final)
    if by_round := [quote for quote in quotes if any(_published_name(quote.by_round, data) for data in datasets)]:
        yield _by_round_table(comparison, by_round)


def _final_table(comparison: Comparison, quotes: Sequence[Quote]) -> Table:
    footnotes, rows = _Footnotes(comparison, quotes), []
    for quote in quotes:
        row = [Cell(footnotes.row_name(quote))]
        for data in comparison.datasets:
            theirs = MISSING
            if key := _published_name(quote.accuracy, data):
                spread = f" ± {quote.spread[key]:.2f}" if key in quote.spread else ""
                theirs = f"{quote.accuracy[key]:.2f}{spread}{footnotes.mark(quote, data, key)}"
            row += [result_cell(comparison, quote.name, data, _format_ours), Cell(theirs)]
        rows.append(row)
    return Table(
        name="published",
        title="Final accuracy beside the published, in %",
        header=["", *(f"{data}: {whose}" for data in comparison.datasets for whose in ("ours", "published"))],
        groups=[rows],
        notes=["Our ± is half the 95% interval; the published one is as printed.", *footnotes.notes()],
    )


def _format_ours(runs: Runs) -> str:
    return ", ".join(filter(None, (format_percent(runs["final"]), runs.flaw)))


def _by_round_table(comparison: Comparison, quotes: Sequence[Quote]) -> Table:
    footnotes, pairs = _Footnotes(comparison, quotes), []
    for quote in quotes:
        for data in comparison.datasets:
            key = _published_name(quote.by_round, data) or ""
            for measure, theirs in quote.by_round.get(key, {}).items():
                runs, scale = comparison.finished(quote.name, data), 1 if measure in _NOT_SHARES else 100
                ours = (scale * recorded_mean(runs[measure])[1:]).tolist() if runs else []
                name = f"{footnotes.row_name(quote)}, {data}: {measure}"
                pairs.append({f"{name}, ours": ours, f"published{footnotes.mark(quote, data, key)}": theirs})
    rounds = max(len(values) for pair in pairs for values in pair.values())
    groups = [
        [
            [Cell(name), *(Cell(format_number(value)) for value in [*values, *[math.nan] * (rounds - len(values))])]
            for name, values in pair.items()
        ]
        for pair in pairs
    ]
    return Table(
        name="published-by-round",
        title="Each round beside the published, with shares in %",
        header=["round", *map(str, range(1, rounds + 1))],
        groups=groups,
        notes=footnotes.notes(),
    )


class _Footnotes:
    """Collects one table's footnotes while its cells are marked."""

    def __init__(self, comparison: Comparison, quotes: Sequence[Quote]) -> None:
        self._comparison, self._quotes = comparison, quotes
        # For each mark and setting that differs: the published values and ours, as ordered sets.
        self._differing: dict[tuple[str, str], tuple[dict[str, None], dict[str, None]]] = {}

    def mark(self, quote: Quote, data: str, published_name: str) -> str:
        """Return the letters to put after a published figure, such as " [BS]", and keep their footnotes."""
        own = self._comparison.runs.get((quote.name, data))
        runs = own or next(runs for (_, each), runs in self._comparison.runs.items() if each == data)
        differences = [*protocol.of_the_origin(quote, runs.facts, published_name)]
        differences += protocol.of_the_settings(quote, own) if own else ()
        for each in differences:
            theirs, ours = self._differing.setdefault((each.mark, each.name), ({}, {}))
            theirs[each.theirs] = ours[each.ours] = None
        marks = "".join(mark for mark in protocol.MARKS if any(each.mark == mark for each in differences))
        return f" [{marks}]" * bool(marks)

    def row_name(self, quote: Quote) -> str:
        """Name a published row, with its settings if another has the same name."""
        is_ours = quote.name in self._comparison.names
        label = self._comparison.label(quote.name) if is_ours else f"{quote.name} (quoted only)"
        settings = ", ".join(f"{name}={value}" for name, value in flatten_keys(quote.when).items())
        has_namesake = sum(each.name == quote.name for each in self._quotes) > 1
        return f"{label} ({settings})" if has_namesake and settings else label

    def notes(self) -> list[str]:
        """Return the sources, the meaning of each mark that was used, and the published rows' own notes."""
        sources = "; ".join(dict.fromkeys(quote.source for quote in self._quotes if quote.source))
        notes = [f"Source: {sources}."] if sources else []
        for mark, kind in protocol.MARKS.items():
            parts = [
                f"{name} is " * (name != kind) + f"{' or '.join(ours)} here, and {' or '.join(theirs)} there"
                for (own, name), (theirs, ours) in self._differing.items()
                if own == mark
            ]
            notes += [f"{mark}, {kind}: {'; '.join(parts)}."] * bool(parts)
        if self._differing:
            notes.append("A marked pair is not the same task.")
        run = [quote for quote in self._quotes if quote.name in self._comparison.names]
        if self._differing and len(run) < len(self._quotes):
            notes.append("A row that is quoted only is marked for the backbone, the split and the schedule alone.")
        if not run or not all("preset" in quote.settings for quote in run):
            notes.append("The source's setup is known only in part, so more may differ than is marked.")
        notes += dict.fromkeys(departure for quote in run for departure in quote.departures)
        return notes + list(dict.fromkeys(f"{quote.name}: {quote.note}" for quote in self._quotes if quote.note))


def _published_name(figures: Mapping[str, Any], data: str) -> str | None:
    """Find our data set among the published ones. A file such as dtd-72px counts as dtd with another split."""
    if data in figures:
        return data
    first_word = re.split(r"[-_ .]", data.lower())[0]
    return first_word if first_word in figures else None
