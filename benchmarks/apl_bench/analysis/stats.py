"""Intervals and tests. Arrays have a row for each seed.

Results in the shape that statistics want: by row and data set, with an array for each measure.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy import stats

from apl_bench.results.records import MEASURES, Result
from apl_gym.errors import InputError

CONFIDENCE = 0.95
LEVEL = 0.05
LEAST_SEEDS = 5
"""With fewer, a test rests on the shape that it assumes for the noise, and none is made."""
_ROUNDING = 1e-12


class Interval(NamedTuple):
    value: float
    low: float
    high: float


def band(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mean over seeds, and the half width of its Student's t interval, which is NaN for one seed."""
    mean = values.mean(axis=0)
    if len(values) < 2:
        return mean, np.full_like(mean, np.nan)
    quantile = stats.t.ppf((1 + CONFIDENCE) / 2, len(values) - 1)
    return mean, quantile * values.std(axis=0, ddof=1) / math.sqrt(len(values))


def interval(values: np.ndarray) -> Interval:
    mean, half = map(float, band(values))
    return Interval(mean, mean - half, mean + half)


def area(labels: np.ndarray, accuracy: np.ndarray) -> np.ndarray:
    """Under each seed's learning curve, by trapezoids, over the labels that it spans: its mean height."""
    span = labels[-1] - labels[0]
    return np.trapezoid(accuracy, labels, axis=-1) / span if span else accuracy[..., -1]


def labels_to_reach(labels: np.ndarray, accuracy: np.ndarray, goals: np.ndarray) -> Interval:
    """Where the mean curve first reaches the mean goal, and where the edges of its paired band do; infinity if never.

    Taking each seed's own crossing would have to drop the seeds that never cross, and so flatter a poor agent.
    """
    lead, half = band(accuracy - goals[:, None])
    if len(accuracy) < 2:
        return Interval(_first_zero(labels, lead), math.nan, math.nan)
    return Interval(*(_first_zero(labels, curve) for curve in (lead, lead + half, lead - half)))


def _first_zero(labels: np.ndarray, curve: np.ndarray) -> float:
    reached = np.flatnonzero(curve >= -_ROUNDING)
    if len(reached) == 0:
        return math.inf
    around = slice(max(reached[0] - 1, 0), reached[0] + 1)
    return float(np.interp(0, curve[around], labels[around]))


def paired_p(differences: np.ndarray) -> float:
    """Of the two-sided paired t-test. Where every seed differs alike, t is undefined, and the sign test stands in."""
    if np.ptp(differences) > _ROUNDING:
        return float(stats.ttest_1samp(differences, 0).pvalue)
    return 1.0 if abs(differences[0]) <= _ROUNDING else float(stats.binomtest(0, len(differences)).pvalue)


def holm(p_values: ArrayLike) -> np.ndarray:
    """Adjusted so that the chance of any false finding among them is at most the level."""
    p = np.asarray(p_values, np.float64)
    order, adjusted = np.argsort(p), np.empty_like(p)
    adjusted[order] = np.maximum.accumulate(p[order] * np.arange(len(p), 0, -1))
    return adjusted.clip(max=1)


def mean_ranks(scores: np.ndarray) -> np.ndarray:
    """For (agents, sets): 1 is the highest, and ties share their places."""
    return stats.rankdata(-scores.round(10), axis=0).mean(axis=1)


USUAL_BASELINE = "random"


class Runs:
    """One row's episodes on one data set.

    Attributes:
        seeds: of the finished episodes.
        failures: the cause for each seed that failed. With any, the row has no mean: the rest are not a fair sample.
    """

    def __init__(self, results: Sequence[Result]) -> None:
        self.facts = results[0]
        self.failures = {each.seed: each.error or each.status for each in results if each.status != "finished"}
        episodes: dict[int, dict[int, Result]] = {}
        for each in results:
            if (
                each.seed not in self.failures
                and episodes.setdefault(each.seed, {}).setdefault(each.round, each) != each
            ):
                raise InputError(
                    f"There are two results for {each.agent} on {each.data}, seed {each.seed}, round {each.round}. "
                    "Keep comparisons with other settings in files of their own."
                )
        rounds = sorted({number for episode in episodes.values() for number in episode})
        self.failures |= {
            seed: "Some of its rounds are missing." for seed in episodes if len(episodes[seed]) < len(rounds)
        }
        self.seeds = np.array(sorted(episodes.keys() - self.failures.keys()), int)
        rows = [
            [getattr(episodes[seed][number], name) for name in MEASURES] for seed in self.seeds for number in rounds
        ]
        self._values = np.array(rows, float).reshape(len(self.seeds), len(rounds), len(MEASURES))
        self.is_bound = self.facts.is_bound or rounds == [0]

    def __getitem__(self, measure: str) -> np.ndarray:
        """(seeds, rounds), with NaN where it was not recorded. `final` and `area` are (seeds,)."""
        if measure == "final":
            return self["accuracy"][:, -1]
        if measure == "area":
            return area(self.labels, self["accuracy"])
        return self._values[:, :, MEASURES.index(measure)]

    @property
    def labels(self) -> np.ndarray:
        return self["labels"].mean(axis=0)

    @property
    def ignores_its_seed(self) -> bool:
        """Whether its episodes are copies of one."""
        return len(self.seeds) > 1 and bool((self["accuracy"] == self["accuracy"][0]).all())

    def paired(self, other: "Runs") -> tuple[np.ndarray, np.ndarray]:
        """Each one's positions of the seeds that they share."""
        return np.intersect1d(self.seeds, other.seeds, return_indices=True)[1:]

    def minus(self, other: "Runs", measure: str) -> np.ndarray:
        own, others = self.paired(other)
        return self[measure][own] - other[measure][others]


@dataclass(frozen=True, kw_only=True)
class Study:
    """Rows that may be compared: those of one combination of a grid."""

    condition: str
    runs: dict[tuple[str, str], Runs]  # by row and data set
    chosen_baseline: str | None = None

    @cached_property
    def names(self) -> list[str]:
        return list(dict.fromkeys(name for name, _ in self.runs))

    @cached_property
    def sets(self) -> list[str]:
        return list(dict.fromkeys(data for _, data in self.runs))

    @cached_property
    def bounds(self) -> list[str]:
        """The rows without queries."""
        return [name for name in self.names if all(runs.is_bound for runs in self.of_row(name))]

    @cached_property
    def agents(self) -> list[str]:
        return [name for name in self.names if name not in self.bounds]

    @cached_property
    def baseline(self) -> str:
        wanted = (name for name in (self.chosen_baseline, USUAL_BASELINE) if name in self.names)
        return next(wanted, (self.agents or self.names)[0]) or ""

    @cached_property
    def contenders(self) -> list[str]:
        """The rows that are tested. Bounds are among them only if the baseline is one."""
        return self.names if self.baseline in self.bounds else self.agents

    def sound(self, name: str, data: str) -> Runs | None:
        """None where the row has no run on this set, or a failed one."""
        runs = self.runs.get((name, data))
        return runs if runs and not runs.failures else None

    def of_row(self, name: str) -> list[Runs]:
        return [runs for (row, _), runs in self.runs.items() if row == name]


def studies(results: Iterable[Result], baseline: str | None = None) -> list[Study]:
    grouped: dict[str, dict[tuple[str, str], list[Result]]] = {}
    for each in results:
        grouped.setdefault(each.condition, {}).setdefault((each.agent, each.data), []).append(each)
    return [
        Study(condition=condition, runs={key: Runs(some) for key, some in cells.items()}, chosen_baseline=baseline)
        for condition, cells in grouped.items()
    ]
