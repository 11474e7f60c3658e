"""How names and figures are written in every table."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from apl_bench.analysis import stats
from apl_bench.analysis.study import Runs, Study
from apl_bench.report.markup import Cell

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
