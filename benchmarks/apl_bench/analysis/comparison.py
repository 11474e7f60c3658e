"""A comparison: its rows, which of them are ranked and why the others are not, and all that their tests find.

Every sentence, mark and bold figure of the report and the terminal is read from here.
"""

import dataclasses
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from apl_bench.analysis import stats, tasks
from apl_bench.analysis.ranking import Ranking
from apl_bench.analysis.runs import Runs
from apl_bench.results.records import Result

DEFAULT_BASELINE = "random"
VARIED, APART = "†", "‡"
"""The marks of a row whose task differs: as the experiment asks, and without its asking."""


class Caution(NamedTuple):
    """What a reader must know to judge the results. The hint names flags, and does not belong in a paper."""

    text: str
    hint: str = ""


@dataclass(frozen=True, kw_only=True)
class Standing:
    """How the contenders stand on one data set.

    Attributes:
        ranking: The tests of final accuracy between the rows that are complete, paired and comparable.
        runs: Those rows' episodes, on the seeds that they share.
        unsettled: For each row that is failed, unfinished or unpaired, the reason in a few words. While there is such
            a row, no winner is named.
        apart: For each row that plays another task, though the experiment does not ask about that, what differs.
        varied: For each row that plays another task as the experiment asks, what differs.
        reference: The row from whose task those differ.
        unasked: The settings that the experiment would have to vary, for the rows that are apart to be ranked.
    """

    ranking: Ranking
    runs: dict[str, Runs]
    unsettled: dict[str, str]
    apart: dict[str, str]
    varied: dict[str, str]
    reference: str
    unasked: list[str]

    @property
    def winner(self) -> str | None:
        """The row that beats every other, if there is one and no row is unsettled."""
        return None if self.unsettled else self.ranking.sole_leader


@dataclass(frozen=True, kw_only=True)
class Comparison:
    """The rows of one combination of an experiment's grid.

    Attributes:
        condition: The grid's values for these rows, as text; empty without a grid.
        played: Every episode, by the names of the row and the data set. Show `runs`, which agree with the tests.
        chosen_baseline: The row that the user asked to test against, if any.
        varies: The settings of the task that the experiment asks about.
        file_cautions: The cautions that come from the results file, and not from its runs.
    """

    condition: str
    played: dict[tuple[str, str], Runs]
    chosen_baseline: str | None = None
    varies: tuple[str, ...] = ()
    file_cautions: tuple[Caution, ...] = ()

    @cached_property
    def names(self) -> list[str]:
        """The names of all the rows."""
        return list(dict.fromkeys(name for name, _ in self.played))

    @cached_property
    def datasets(self) -> list[str]:
        """The names of the data sets."""
        return list(dict.fromkeys(data for _, data in self.played))

    @cached_property
    def bounds(self) -> list[str]:
        """The rows that make no queries."""
        querying = {name for (name, _), runs in self.played.items() if not runs.is_bound}
        return [name for name in self.names if name not in querying]

    @cached_property
    def agents(self) -> list[str]:
        """The rows that make queries."""
        return [name for name in self.names if name not in self.bounds]

    @cached_property
    def baseline(self) -> str:
        """The row that the others are set against: the chosen one, else `random`, else the first."""
        wanted = (name for name in (self.chosen_baseline, DEFAULT_BASELINE) if name in self.names)
        return next(wanted, (self.agents or self.names)[0]) or ""

    @cached_property
    def contenders(self) -> list[str]:
        """The rows that may be ranked: the agents and the baseline, or the bounds if there is no agent."""
        return [name for name in self.names if name in self.agents or name == self.baseline or not self.agents]

    @cached_property
    def standings(self) -> dict[str, Standing]:
        """How the contenders stand on each data set."""
        return {data: self._standing(data) for data in self.datasets}

    @cached_property
    def is_tested(self) -> bool:
        """Whether any data set has ranked rows with seeds enough for tests."""
        return any(standing.ranking.is_tested for standing in self.standings.values())

    @cached_property
    def runs(self) -> dict[tuple[str, str], Runs]:
        """The episodes to show, by the names of the row and the data set. A ranked row has only the shared seeds."""
        return {(name, data): self.standings[data].runs.get(name, runs) for (name, data), runs in self.played.items()}

    @cached_property
    def shared_finals(self) -> dict[str, np.ndarray]:
        """The final accuracies, shape (sets, seeds), of the rows that are ranked on each of several data sets."""
        sets = [standing.runs for standing in self.standings.values()]
        names = [name for name in self.contenders if all(name in runs for runs in sets)]
        if len(sets) < 2 or len(names) < 2:
            return {}
        seeds = set.intersection(*(set(runs[names[0]].seeds) for runs in sets))
        return {name: np.array([runs[name].on_seeds(seeds)["final"] for runs in sets]) for name in names if seeds}

    @cached_property
    def overall(self) -> Ranking:
        """The tests across data sets, of each seed's mean final accuracy over them. It has no rows for one set."""
        fixed = [name for name in self.shared_finals if all(runs.is_deterministic for runs in self.row_runs(name))]
        return Ranking({name: finals.mean(axis=0) for name, finals in self.shared_finals.items()}, fixed)

    @cached_property
    def interquartile_means(self) -> dict[str, stats.Interval]:
        """The interquartile mean of final accuracy over all sets and seeds, for the rows of `overall`."""
        return {name: stats.interquartile_mean(finals) for name, finals in self.shared_finals.items()}

    @cached_property
    def unsettled(self) -> list[str]:
        """The contenders that some data set lacks or cannot rank, though they play the same task as the others."""
        apart = {name for standing in self.standings.values() for name in standing.apart}
        return [name for name in self.contenders if name not in self.overall and name not in apart]

    @cached_property
    def overall_winner(self) -> str | None:
        """The row that beats every other across the sets, if no row is unsettled or has a higher interquartile mean."""
        if self.unsettled or not (leader := self.overall.sole_leader):
            return None
        means = self.interquartile_means
        return leader if means[leader].value >= max(each.value for each in means.values()) else None

    @cached_property
    def ranked_agents(self) -> list[str]:
        """The agents in the order of every table and legend: the ranked ones best first, and then the others."""
        rankings = (self.overall, *map(self.ranking, self.datasets))  # a set may not have begun
        ranked = [name for name in next((each.names for each in rankings if each.names), []) if name in self.agents]
        return [*ranked, *(name for name in self.agents if name not in ranked)]

    def ranking(self, data: str, measure: str = "final") -> Ranking:
        """Return the tests of the "final" accuracy or the "area" under the curve on a data set."""
        return self.standings[data].ranking if measure == "final" else self._area_rankings[data]

    def mean_ranks(self, measure: str = "final") -> dict[str, float]:
        """Average the places of the rows that are ranked on each of several data sets. Empty for fewer than two."""
        rankings = [self.ranking(data, measure) for data in self.datasets]
        names = [name for name in self.contenders if all(name in each for each in rankings)]
        if len(names) < 2 or len(rankings) < 2:
            return {}
        scores = np.array([[ranking.mean(name) for ranking in rankings] for name in names])
        return dict(zip(names, stats.mean_ranks(scores).tolist(), strict=True))

    def improvement(self, one: str, other: str) -> stats.Interval | None:
        """Return the chance that a run of `one` ends above a run of `other` on the same set, or None if not ranked.

        The bootstrap knows nothing of the other pairs, so its interval is stretched to a half unless the test across
        the sets finds the same direction.
        """
        if (test := self.overall.test(one, other)) is None:
            return None
        value, low, high = stats.probability_of_improvement(self.shared_finals[one], self.shared_finals[other])
        return stats.Interval(value, low if test.sign > 0 else min(low, 0.5), high if test.sign < 0 else max(high, 0.5))

    def labels_needed(self, name: str, data: str) -> stats.Interval | None:
        """Return the labels from which a row stays at the baseline's final accuracy, or None unless both are ranked.

        The interval is at the ranking's level, so it ends within the budget exactly if the row beats the baseline.
        """
        standing = self.standings[data]
        if name not in standing.runs or self.baseline not in standing.runs:
            return None
        runs, test = standing.runs[name], standing.ranking.test(name, self.baseline)
        level = standing.ranking.level if test and test.p is not None else None
        return stats.labels_to_reach(runs.labels, runs["accuracy"], standing.runs[self.baseline]["final"], level)

    def finished(self, name: str, data: str) -> Runs | None:
        """Return a row's runs on a data set so far, or None if it has none there or one of them failed."""
        runs = self.runs.get((name, data))
        return runs if runs and len(runs.seeds) and not runs.failures else None

    def row_runs(self, name: str) -> list[Runs]:
        """Return a row's runs on each data set where it has any."""
        return [runs for (row, _), runs in self.runs.items() if row == name]

    def row_facts(self, name: str) -> Result:
        """Return one result of a row, for the fields that hold on all its data sets, such as `self_training`."""
        return self.row_runs(name)[0].facts

    def label(self, name: str) -> str:
        """Return a row's name with its marks, which `verdicts.mark_notes` explains."""
        standings = self.standings.values()
        is_varied = any(name in each.varied for each in standings)
        is_apart = any(name in each.apart for each in standings)
        return name + "*" * self.row_facts(name).learned_from_validation + VARIED * is_varied + APART * is_apart

    @cached_property
    def _area_rankings(self) -> dict[str, Ranking]:
        """Areas compare only over the same span of labels, whatever the experiment varies."""
        rankings = {}
        for data, standing in self.standings.items():
            spans = {name: tuple(runs.labels[[0, -1]]) for name, runs in standing.runs.items() if not runs.is_bound}
            rankings[data] = _rank({name: standing.runs[name] for name in self._main_group(spans)}, "area")
        return rankings

    def _standing(self, data: str) -> Standing:
        rows = {name: self.played[name, data] for name in self.contenders if (name, data) in self.played}
        task = tasks.tasks_of({name: runs for name, runs in rows.items() if len(runs.seeds)})
        varies = self._varies(rows)

        def unasked(name: str, other: str) -> list[str]:
            # To choose a bound as the baseline is to ask how the agents compare with its labels.
            excused = ("budget", "self_training") if self.agents and {name, other} & {*self.bounds} else ()
            keys = tasks.differences(task[name], task[other])
            return [key for key in keys if not tasks.is_varied(key, (*varies, *excused))]

        agents_first = sorted(task, key=lambda name: name in self.bounds)
        alike = self._main_group({one: next(each for each in agents_first if not unasked(one, each)) for one in task})
        reference = min(alike, key=lambda name: (name in self.bounds, name != self.baseline), default="")
        others = [name for name in task if tasks.differences(task[name], task[reference])]
        words = {
            name: tasks.describe(tasks.differences(task[name], task[reference]), task[name], task[reference])
            for name in others
        }
        apart = {name: words[name] for name in others if name not in alike}
        flaws = {name: runs.flaw for name, runs in rows.items() if name not in apart}
        complete = {name: rows[name] for name, flaw in flaws.items() if not flaw}
        paired = _paired(complete)
        enough = min([stats.MIN_SEEDS, *(len(runs.seeds) for runs in paired.values())])
        for name in complete.keys() - paired.keys() if len(complete) > 1 else ():
            count = len(rows[name].seeds)
            flaws[name] = f"only {count} seed{'s' * (count > 1)}" if count < enough else "not paired by seed"
        keys = (key for name in apart for key in unasked(name, reference) if key not in tasks.SCORING)
        return Standing(
            ranking=_rank(paired, "final"),
            runs=paired,
            unsettled={name: flaw for name, flaw in flaws.items() if flaw},
            apart=apart,
            varied={name: words[name] for name in others if name in alike},
            reference=reference,
            unasked=list(dict.fromkeys(map(tasks.topic_of, keys))),
        )

    def _varies(self, rows: Mapping[str, Runs]) -> set[str]:
        """Add what is implied by asking for systems as they were published."""
        varies = set(self.varies)
        for name, runs in rows.items():
            if name.endswith("_published"):
                varies |= {"preset", "self_training"}
            if str(tasks.given_settings(runs.facts).get("self_training")).lower() == "published":
                varies.add("self_training")
        return varies

    def _main_group(self, keys: Mapping[str, Any]) -> list[str]:
        """Group rows by their keys, and return the baseline's group if it has another row, or else the largest."""
        groups = defaultdict(list)
        for name, key in keys.items():
            groups[key].append(name)
        return max(groups.values(), key=lambda rows: (len(rows) > 1, self.baseline in rows, len(rows)), default=[])


def group_results(
    results: Iterable[Result],
    baseline: str | None = None,
    varies: Sequence[str] = (),
    settings: Mapping[str, Mapping[str, Any]] | None = None,
) -> list[Comparison]:
    """Group results into one comparison for each combination of the grid.

    Where files were joined, one name may stand for several setups. Each is then a row of its own, with the setup's id
    after its name, so that runs of other code or settings share no mean.

    Args:
        results: The lines of a results file.
        baseline: The row to set the others against, in the comparisons that have it.
        varies: The settings of the task that the experiment asks about.
        settings: The environment's keywords as they were run, by the id of the setup.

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
        Comparison(
            condition=condition,
            played={key: Runs(some, (settings or {}).get(some[0].setup)) for key, some in cells.items()},
            chosen_baseline=baseline,
            varies=tuple(varies),
        )
        for condition, cells in grouped.items()
    ]


def _paired(rows: Mapping[str, Runs]) -> dict[str, Runs]:
    """Cut as many rows as can be tested down to the seeds that they share. With too few for that, cut none."""
    seeds = {name: frozenset(runs.seeds.tolist()) for name, runs in rows.items()}
    enough = [each for each in dict.fromkeys(seeds.values()) if len(each) >= stats.MIN_SEEDS]

    def having(wanted: Collection[int]) -> list[str]:
        is_enough = len(wanted) >= stats.MIN_SEEDS
        return [name for name, own in seeds.items() if (own.issuperset(wanted) if is_enough else own == wanted)]

    choices = [*dict.fromkeys(seeds.values()), *([frozenset.intersection(*enough)] if enough else [])]
    choices = [each for each in choices if len(having(each)) > 1]
    if not choices:
        return {}
    best = max(choices, key=lambda each: (len(each) >= stats.MIN_SEEDS, len(having(each)), len(each)))
    return {name: rows[name].on_seeds(best) for name in having(best)}


def _rank(rows: Mapping[str, Runs], measure: str) -> Ranking:
    scores = {name: runs[measure] for name, runs in rows.items()} if len(rows) > 1 else {}
    return Ranking(scores, [name for name, runs in rows.items() if runs.is_deterministic])
