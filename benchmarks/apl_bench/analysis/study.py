"""Results in the shape that statistics want: by row and data set, with an array for each measure."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from apl_bench.analysis import stats
from apl_bench.result import MEASURES, Result
from apl_gym.errors import InputError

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
            return stats.area(self.labels, self["accuracy"])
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
