"""Results as arrays with one row per seed, and the confidence intervals and p-values computed from them.

A "row" is a row of the results table: an agent or a bound, under the name that the experiment gives it.
"""

import dataclasses
import math
import operator
from collections import defaultdict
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
SIGNIFICANCE_LEVEL = 0.05
MIN_SEEDS = 5
"""The fewest seeds that are tested. With fewer, a test rests on the shape that it assumes for the noise."""
DEFAULT_BASELINE = "random"
_TOLERANCE = 1e-12  # a smaller difference is rounding error
_measures_of = operator.attrgetter(*MEASURES)


class Interval(NamedTuple):
    """An estimate and the ends of its confidence interval."""

    value: float
    low: float
    high: float


class Runs:
    """The episodes of one row on one data set, indexed by measure: `runs["accuracy"]`.

    Args:
        results: Every round of every seed.

    Attributes:
        facts: One of the results, for the fields that they all share, such as `agent` and `data`.
        seeds: The seeds of the finished episodes, ascending.
        failures: The cause of each failed run, by seed. A row with a failure has no mean, because its other runs
            are not a fair sample.
        is_bound: Whether the row makes no queries, as zero-shot and full supervision do.

    Raises:
        InputError: If there are two different results for one seed and round.
    """

    def __init__(self, results: Sequence[Result]) -> None:
        self.facts = results[0]
        self.failures = {each.seed: each.error or each.status for each in results if each.status != "finished"}
        episodes = _by_seed_and_round(each for each in results if each.seed not in self.failures)
        rounds = sorted({number for episode in episodes.values() for number in episode})
        self.failures |= {
            seed: "Some of its rounds are missing." for seed in episodes if len(episodes[seed]) < len(rounds)
        }
        self.seeds = np.array(sorted(episodes.keys() - self.failures.keys()), int)
        rows = [_measures_of(episodes[seed][number]) for seed in self.seeds for number in rounds]
        self._values = np.array(rows, float).reshape(len(self.seeds), len(rounds), len(MEASURES))
        self.is_bound = self.facts.is_bound or rounds == [0]

    def __getitem__(self, measure: str) -> np.ndarray:
        """Return one of `MEASURES` as (seeds, rounds), NaN where unrecorded, or "final" or "area" as (seeds,)."""
        if measure == "final":
            return self["accuracy"][:, -1]
        if measure == "area":
            return area(self.labels, self["accuracy"])
        return self._values[:, :, MEASURES.index(measure)]

    @property
    def labels(self) -> np.ndarray:
        """The mean number of labels after each round, shape (rounds,)."""
        return self["labels"].mean(axis=0)

    @property
    def n_played(self) -> int:
        """The number of runs, finished or failed."""
        return len(self.seeds) + len(self.failures)

    @property
    def is_deterministic(self) -> bool:
        """Whether there are several seeds, and all give the same learning curve."""
        return len(self.seeds) > 1 and bool((self["accuracy"] == self["accuracy"][0]).all())

    def shared_seed_indices(self, other: "Runs") -> tuple[np.ndarray, np.ndarray]:
        """Return the positions of the seeds that both have, in `self.seeds` and in `other.seeds`."""
        return np.intersect1d(self.seeds, other.seeds, return_indices=True)[1:]

    def paired_differences(self, other: "Runs", measure: str) -> np.ndarray:
        """Return this row's measure minus the other's, for each seed that both have."""
        own, others = self.shared_seed_indices(other)
        return self[measure][own] - other[measure][others]


@dataclass(frozen=True, kw_only=True)
class Comparison:
    """The rows that may be compared with each other: those of one combination of an experiment's grid.

    Attributes:
        condition: The grid's values for these rows, as text; empty without a grid.
        runs: The episodes, by the names of the row and the data set.
        chosen_baseline: The row that the user asked to test against, if any.
    """

    condition: str
    runs: dict[tuple[str, str], Runs]
    chosen_baseline: str | None = None

    @cached_property
    def names(self) -> list[str]:
        """The names of all the rows."""
        return list(dict.fromkeys(name for name, _ in self.runs))

    @cached_property
    def datasets(self) -> list[str]:
        """The names of the data sets."""
        return list(dict.fromkeys(data for _, data in self.runs))

    @cached_property
    def bounds(self) -> list[str]:
        """The rows that make no queries."""
        return [name for name in self.names if all(runs.is_bound for runs in self.row_runs(name))]

    @cached_property
    def agents(self) -> list[str]:
        """The rows that make queries."""
        return [name for name in self.names if name not in self.bounds]

    @cached_property
    def baseline(self) -> str:
        """The row that the others are tested against: the chosen one, else `random`, else the first."""
        wanted = (name for name in (self.chosen_baseline, DEFAULT_BASELINE) if name in self.names)
        return next(wanted, (self.agents or self.names)[0]) or ""

    @cached_property
    def contenders(self) -> list[str]:
        """The rows that are tested. Bounds are among them only if the baseline is one."""
        return self.names if self.baseline in self.bounds else self.agents

    def finished(self, name: str, data: str) -> Runs | None:
        """Return a row's runs on a data set, or None if it has none there or one of them failed."""
        runs = self.runs.get((name, data))
        return runs if runs and not runs.failures else None

    def row_runs(self, name: str) -> list[Runs]:
        """Return a row's runs on each data set where it has any."""
        return [runs for (row, _), runs in self.runs.items() if row == name]

    def row_facts(self, name: str) -> Result:
        """Return one result of a row, for the fields that hold on all its data sets, such as `self_training`."""
        return self.row_runs(name)[0].facts


def group_results(results: Iterable[Result], baseline: str | None = None) -> list[Comparison]:
    """Group results into one comparison for each combination of the grid.

    Where files were joined, one name may stand for several setups. Each is then a row of its own, with the setup's id
    after its name, so that runs of other code or settings share no mean.

    Args:
        results: The lines of a results file.
        baseline: The row to test against, in the comparisons that have it.

    Returns:
        The comparisons, in the order in which their conditions first occur.

    Raises:
        InputError: If there are two different results for one row, data set, seed and round.
    """
    grouped: dict[str, dict[tuple[str, str], list[Result]]] = {}
    results, setups = list(results), defaultdict(set)
    for each in results:
        setups[each.condition, each.agent, each.data].add(each.setup)
    for each in results:
        if len(setups[each.condition, each.agent, each.data]) > 1:
            each = dataclasses.replace(each, agent=f"{each.agent} [{each.setup or 'no id'}]")
        grouped.setdefault(each.condition, {}).setdefault((each.agent, each.data), []).append(each)
    return [
        Comparison(condition=condition, runs={key: Runs(some) for key, some in cells.items()}, chosen_baseline=baseline)
        for condition, cells in grouped.items()
    ]


def band(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean over seeds (axis 0) and the half width of its Student's t interval, which is NaN for one seed."""
    mean = values.mean(axis=0)
    if len(values) < 2:
        return mean, np.full_like(mean, np.nan)
    quantile = stats.t.ppf((1 + CONFIDENCE) / 2, len(values) - 1)
    return mean, quantile * values.std(axis=0, ddof=1) / math.sqrt(len(values))


def interval(values: np.ndarray) -> Interval:
    """Return the mean of `values`, shape (seeds,), with its Student's t interval."""
    mean, half = map(float, band(values))
    return Interval(mean, mean - half, mean + half)


def recorded_mean(values: np.ndarray) -> np.ndarray:
    """Average over axis 0, leaving out NaN. The result is NaN where nothing was recorded."""
    return np.ma.masked_invalid(values).mean(axis=0).filled(np.nan)


def area(labels: np.ndarray, accuracy: np.ndarray) -> np.ndarray:
    """Compute the area under learning curves by trapezoids, divided by the span of labels: a mean accuracy.

    Args:
        labels: The number of labels after each round, shape (rounds,).
        accuracy: The curves, shape (..., rounds).

    Returns:
        One area for each curve, shape (...).
    """
    span = labels[-1] - labels[0]
    return np.trapezoid(accuracy, labels, axis=-1) / span if span else accuracy[..., -1]


def labels_to_reach(labels: np.ndarray, accuracy: np.ndarray, goals: np.ndarray) -> Interval:
    """Find the number of labels at which the mean learning curve first reaches the mean goal.

    Taking each seed's own crossing would have to drop the seeds that never cross, and so flatter a poor agent.

    Args:
        labels: The number of labels after each round, shape (rounds,).
        accuracy: The curves, shape (seeds, rounds).
        goals: The accuracy to reach, paired by seed, shape (seeds,).

    Returns:
        Where the mean reaches the goal, and where the edges of its paired band do. Infinity means never. With one
        seed, the ends are NaN.
    """
    lead, half = band(accuracy - goals[:, None])
    if len(accuracy) < 2:
        return Interval(_first_zero(labels, lead), math.nan, math.nan)
    return Interval(*(_first_zero(labels, curve) for curve in (lead, lead + half, lead - half)))


def paired_p_value(differences: np.ndarray) -> float:
    """Return the p-value of the two-sided paired t-test on `differences`, shape (seeds,).

    Where the difference is the same for every seed, t is undefined, and the sign test stands in.
    """
    if np.ptp(differences) > _TOLERANCE:
        return float(stats.ttest_1samp(differences, 0).pvalue)
    return 1.0 if abs(differences[0]) <= _TOLERANCE else float(stats.binomtest(0, len(differences)).pvalue)


def holm(p_values: ArrayLike) -> np.ndarray:
    """Apply Holm's correction, so that the significance level bounds the chance of any false finding among them."""
    p = np.asarray(p_values, np.float64)
    order, adjusted = np.argsort(p), np.empty_like(p)
    adjusted[order] = np.maximum.accumulate(p[order] * np.arange(len(p), 0, -1))
    return adjusted.clip(max=1)


def mean_ranks(scores: np.ndarray) -> np.ndarray:
    """Average each agent's rank over the data sets, from (agents, data sets). 1 is the best; ties share places."""
    return stats.rankdata(-scores.round(10), axis=0).mean(axis=1)


def _by_seed_and_round(results: Iterable[Result]) -> dict[int, dict[int, Result]]:
    episodes: dict[int, dict[int, Result]] = {}
    for each in results:
        if episodes.setdefault(each.seed, {}).setdefault(each.round, each) != each:
            raise InputError(
                f"There are two results for {each.agent} on {each.data}, seed {each.seed}, round {each.round}. "
                "Keep comparisons with other settings in files of their own."
            )
    return episodes


def _first_zero(labels: np.ndarray, curve: np.ndarray) -> float:
    """Find where a curve first reaches 0, interpolating between rounds."""
    reached = np.flatnonzero(curve >= -_TOLERANCE)
    if len(reached) == 0:
        return math.inf
    around = slice(max(reached[0] - 1, 0), reached[0] + 1)
    return float(np.interp(0, curve[around], labels[around]))
