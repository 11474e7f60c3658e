"""Who beats whom: paired tests with Holm's correction, and ranks."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from apl_bench.analysis import stats
from apl_bench.analysis.study import Study

Pair = tuple[str, str]


@dataclass(frozen=True, kw_only=True)
class Contest:
    """The first row less the second, on the seeds that they share."""

    difference: stats.Interval
    seeds: int
    p: float | None
    """After Holm's correction. None with too few seeds, or where `is_fixed`."""
    is_fixed: bool = False
    """Neither row varies with the seed. Their seeds are then copies of one run, and more of them prove nothing."""

    @property
    def sign(self) -> int:
        """1 if the first is better, −1 if it is worse, and 0 if that cannot be told."""
        return int(np.sign(self.difference.value)) if self.p is not None and self.p < stats.LEVEL else 0


def against_baseline(study: Study, data: str, measure: str = "final") -> dict[str, Contest]:
    return against(study.baseline, study, data, measure)


def against(rival: str, study: Study, data: str, measure: str = "final") -> dict[str, Contest]:
    """Every other contender less this one, as one family of tests."""
    pairs = [(name, rival) for name in study.contenders if name != rival]
    return {name: contest for (name, _), contest in _family(study, data, pairs, measure).items()}


def wins(study: Study, data: str) -> set[Pair]:
    """(winner, loser), with every pair of contenders in the family."""
    contests = _family(study, data, itertools.combinations(study.contenders, 2), "final")
    return {(one, other) if each.sign > 0 else (other, one) for (one, other), each in contests.items() if each.sign}


def testable(study: Study, data: str) -> list[str]:
    sound = {name: study.sound(name, data) for name in study.contenders}
    return [name for name, runs in sound.items() if runs and len(runs.seeds) >= stats.LEAST_SEEDS]


def mean_ranks(study: Study, measure: str = "final") -> dict[str, float]:
    """Of the contenders that have a mean on every set."""
    names = [name for name in study.contenders if all(study.sound(name, data) for data in study.sets)]
    scores = np.array([[study.runs[name, data][measure].mean() for data in study.sets] for name in names])
    return dict(zip(names, stats.mean_ranks(scores).tolist(), strict=True)) if len(names) > 1 else {}


def _family(study: Study, data: str, pairs: Iterable[Pair], measure: str) -> dict[Pair, Contest]:
    differences, fixed = {}, set()
    for pair in pairs:
        one, other = (study.sound(name, data) for name in pair)
        if one and other and len(values := one.minus(other, measure)):
            differences[pair] = values
            if one.ignores_its_seed and other.ignores_its_seed:
                fixed.add(pair)
    tested = [pair for pair, values in differences.items() if len(values) >= stats.LEAST_SEEDS and pair not in fixed]
    p = dict(zip(tested, stats.holm([stats.paired_p(differences[pair]) for pair in tested]).tolist(), strict=True))
    return {
        pair: Contest(difference=stats.interval(values), seeds=len(values), p=p.get(pair), is_fixed=pair in fixed)
        for pair, values in differences.items()
    }
