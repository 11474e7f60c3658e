"""The episodes of one row on one data set, as arrays with a line for each seed.

A "row" is a row of the results table: an agent or a bound, under the name that the experiment gives it.
"""

import copy
import operator
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, Self

import numpy as np

from apl_bench.analysis.stats import area
from apl_bench.results.records import MEASURES, UNPLAYED, Result
from apl_gym.errors import InputError

_measures_of = operator.attrgetter(*MEASURES)


class Runs:
    """The episodes of one row on one data set, indexed by measure: `runs["accuracy"]`.

    Args:
        results: Every round of every seed.
        settings: Every keyword of the environment as it was run, and the agent's given settings under `agent`, by
            dotted name. None if the folder has no record of them.

    Attributes:
        facts: One of the results, for the fields that they all share, such as `agent` and `data`.
        seeds: The seeds of the finished episodes, ascending.
        failures: The cause of each failed run, by seed. A row with a failure has no mean, because its other runs
            are not a fair sample.
        unplayed: The number of runs that were asked for and are not played yet.
        cautions: The warnings that were given when the runs were planned and played.
        is_bound: Whether the row makes no queries, as zero-shot and full supervision do.

    Raises:
        InputError: If there are two different results for one seed and round.
    """

    def __init__(self, results: Sequence[Result], settings: Mapping[str, Any] | None = None) -> None:
        self.facts, self.settings = results[0], settings
        self.cautions = list(dict.fromkeys(caution for each in results for caution in each.cautions))
        played = [each for each in results if each.status != UNPLAYED]
        self.unplayed = len(results) - len(played)
        self.failures = {each.seed: each.error or each.status for each in played if each.status != "finished"}
        episodes = _by_seed_and_round(each for each in played if each.seed not in self.failures)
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
    def n_asked(self) -> int:
        """The number of runs: finished, failed or not played yet."""
        return len(self.seeds) + len(self.failures) + self.unplayed

    @property
    def flaw(self) -> str:
        """Why the row is not complete, such as "3 of 5 played"; or empty."""
        if self.failures:
            return f"{len(self.failures)} of {self.n_asked} failed"
        return f"{len(self.seeds)} of {self.n_asked} played" if self.unplayed else ""

    @property
    def is_deterministic(self) -> bool:
        """Whether there are several seeds, and all give the same learning curve."""
        return len(self.seeds) > 1 and bool((self["accuracy"] == self["accuracy"][0]).all())

    def on_seeds(self, seeds: Collection[int]) -> Self:
        """Return the finished episodes of these seeds alone."""
        some, kept = copy.copy(self), np.isin(self.seeds, list(seeds))
        some.seeds, some._values = self.seeds[kept], self._values[kept]
        return some


def _by_seed_and_round(results: Iterable[Result]) -> dict[int, dict[int, Result]]:
    episodes: dict[int, dict[int, Result]] = {}
    for each in results:
        if episodes.setdefault(each.seed, {}).setdefault(each.round, each) != each:
            raise InputError(
                f"There are two results for {each.agent} on {each.data}, seed {each.seed}, round {each.round}. "
                "Keep comparisons with other settings in files of their own."
            )
    return episodes
