"""Published figures beside ours, with a mark wherever the two were not made alike."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from apl_bench.analysis.stats import Study
from apl_bench.experiment import Quote
from apl_bench.report.tables import NOTHING, Cell, Table, figure_for, label, number, percent, recorded_mean
from apl_bench.results.records import Result
from apl_gym.backbones.loading import canonical_name
from apl_gym.config.overrides import dotted
from apl_gym.data.source import PUBLISHED

_MARKS = {"backbone": "B", "split": "S", "schedule": "T"}
_IN_UNITS = ("pseudo_labels", "seconds")  # the other measures are shares


def quotes_for(quotes: Sequence[Quote], values: Mapping[str, Any]) -> list[Quote]:
    """`values` are the grid's. Where a flag has taken a list's place, every quote stands, and the marks tell."""
    return [
        quote for quote in quotes if all(values.get(name, value) == value for name, value in dotted(quote.when).items())
    ]


def differences(quote: Quote, ours: Result, data: str) -> dict[str, str]:
    """What ours has instead, for each of backbone, split and schedule that is not the published one."""
    is_trained = not (ours.is_bound and ours.labels == 0)
    same = {
        "backbone": canonical_name(quote.backbone) == canonical_name(ours.backbone),
        "split": quote.split == ours.split == PUBLISHED and ours.data == data and ours.evaluated_on == "test",
        "schedule": quote.schedule == ours.schedule or not is_trained,
    }
    instead = {
        "backbone": ours.backbone,
        "split": f"{ours.data}, {ours.split}" + ", scored on its validation set" * (ours.evaluated_on == "val"),
        "schedule": f"{ours.learner}, without prompts" if ours.schedule == "none" else ours.schedule,
    }
    return {name: instead[name] for name in same if not same[name]}


def tables(study: Study, quotes: Sequence[Quote]) -> Iterator[Table]:
    if final := [quote for quote in quotes if any(_key(quote.accuracy, data) for data in study.sets)]:
        yield _final(study, final)
    if by_round := [quote for quote in quotes if any(_key(quote.by_round, data) for data in study.sets)]:
        yield _by_round(study, by_round)


def _key(figures: Mapping[str, Any], data: str) -> str | None:
    """The published name for our set. A file such as dtd-72px counts as dtd with another split."""
    return (
        data if data in figures else next((key for key in figures if re.split(r"[-_ .]", data.lower())[0] == key), None)
    )


class _Marker:
    """Gathers the footnotes while the cells are written."""

    def __init__(self, study: Study, quotes: Sequence[Quote]) -> None:
        self._study, self._quotes = study, quotes
        self._found: dict[str, tuple[dict[str, None], dict[str, None]]] = {}

    def marks(self, quote: Quote, data: str, key: str) -> str:
        runs = self._study.runs.get((quote.name, data)) or next(
            runs for (_, own), runs in self._study.runs.items() if own == data
        )
        found = differences(quote, runs.facts, key)
        for name, instead in found.items():
            theirs, ours = self._found.setdefault(name, ({}, {}))
            stated = getattr(quote, name) or "unstated"
            theirs["the published one" if stated == PUBLISHED else stated] = ours[instead] = None
        return f" [{''.join(_MARKS[name] for name in found)}]" if found else ""

    def name(self, quote: Quote) -> str:
        has_twin = sum(each.name == quote.name for each in self._quotes) > 1
        which = ", ".join(f"{name}={value}" for name, value in dotted(quote.when).items()) * has_twin
        own = label(self._study, quote.name) if quote.name in self._study.names else f"{quote.name} (quoted only)"
        return own + f" ({which})" * bool(which)

    def notes(self) -> list[str]:
        sources = "; ".join(dict.fromkeys(quote.source for quote in self._quotes if quote.source))
        notes = [f"Source: {sources}."] * bool(sources)
        for name in (name for name in _MARKS if name in self._found):
            theirs, ours = ("; ".join(each) for each in self._found[name])
            notes.append(f"{_MARKS[name]}: the {name} differs (Theirs: {theirs}. Ours: {ours}).")
        notes.append("A marked pair is not the same task." if self._found else "Backbone, split and schedule agree.")
        return notes + list(dict.fromkeys(f"{quote.name}: {quote.note}" for quote in self._quotes if quote.note))


def _final(study: Study, quotes: Sequence[Quote]) -> Table:
    marker, rows = _Marker(study, quotes), []
    for quote in quotes:
        row = [Cell(marker.name(quote))]
        for data in study.sets:
            theirs = NOTHING
            if key := _key(quote.accuracy, data):
                spread = f" ± {quote.spread[key]:.2f}" if key in quote.spread else ""
                theirs = f"{quote.accuracy[key]:.2f}{spread}{marker.marks(quote, data, key)}"
            row += [figure_for(study, quote.name, data, lambda runs: percent(runs["final"])), Cell(theirs)]
        rows.append(row)
    header = ["", *(f"{data}: {whose}" for data in study.sets for whose in ("ours", "published"))]
    notes = ["Our ± is half the 95% interval; the published one is as printed.", *marker.notes()]
    return Table(
        name="published", title="Final accuracy beside the published, in %", header=header, groups=[rows], notes=notes
    )


def _by_round(study: Study, quotes: Sequence[Quote]) -> Table:
    marker, pairs = _Marker(study, quotes), []
    for quote in quotes:
        for data in study.sets:
            for measure, theirs in quote.by_round.get(key := _key(quote.by_round, data) or "", {}).items():
                runs, scale = study.sound(quote.name, data), 1 if measure in _IN_UNITS else 100
                ours = (scale * recorded_mean(runs[measure])[1:]).tolist() if runs else []
                name = f"{marker.name(quote)}, {data}: {measure}"
                pairs.append({f"{name}, ours": ours, f"published{marker.marks(quote, data, key)}": theirs})
    rounds = max(len(values) for pair in pairs for values in pair.values())
    groups = [
        [
            [Cell(name), *(Cell(number(value)) for value in [*values, *[math.nan] * (rounds - len(values))])]
            for name, values in pair.items()
        ]
        for pair in pairs
    ]
    header, title = ["round", *map(str, range(1, rounds + 1))], "Each round beside the published, with shares in %"
    return Table(name="published-by-round", title=title, header=header, groups=groups, notes=marker.notes())
