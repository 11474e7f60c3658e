"""One question, such as which row ends best on a data set, and the one family of tests that answers it."""

import itertools
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import numpy as np

from apl_bench.analysis import stats

Pair = tuple[str, str]


@dataclass(frozen=True, kw_only=True)
class PairedTest:
    """A test of one row against another, paired by seed.

    Attributes:
        difference: The first row's mean minus the second's. Its interval is at the ranking's `level`, and so excludes
            0 exactly if the test is significant. The ends are NaN without a test.
        p: The p-value after Holm's correction. None with too few seeds, or if neither row varies with the seed: their
            seeds are then copies of one run, and more of them prove nothing.
    """

    difference: stats.Interval
    p: float | None

    @property
    def sign(self) -> int:
        """1 if the first row is significantly better, −1 if it is significantly worse, and otherwise 0."""
        return int(np.sign(self.difference.value)) if self.p is not None and self.p < stats.SIGNIFICANCE_LEVEL else 0


class Ranking:
    """Rows that are complete, have the same seeds and may be compared, with a paired test of every pair.

    Holm's correction is over all the pairs, so no finding depends on which row is the baseline.

    Args:
        scores: Each row's score for each of the seeds, shape (seeds,). There are no rows, or at least two.
        deterministic: The rows that do not vary with the seed.

    Attributes:
        seeds: The number of seeds.
        is_tested: Whether there are seeds enough for tests. If not, no row beats another.
        names: The rows, with the highest mean first.
        level: The error rate at which Holm's correction stopped. Intervals of differences are drawn at it.
    """

    def __init__(self, scores: Mapping[str, np.ndarray], deterministic: Collection[str] = ()) -> None:
        self.scores = scores
        self.seeds = min(map(len, scores.values()), default=0)
        self.is_tested = self.seeds >= stats.MIN_SEEDS
        self.names = sorted(scores, key=lambda name: -self.mean(name))
        pairs = itertools.combinations(self.names if self.is_tested else (), 2)
        family = [(one, other) for one, other in pairs if one not in deterministic or other not in deterministic]
        p = stats.holm([stats.paired_p_value(scores[one] - scores[other]) for one, other in family])
        self._p = {frozenset(pair): each for pair, each in zip(family, p.tolist(), strict=True)}
        self.level = stats.SIGNIFICANCE_LEVEL / max(1, int((p >= stats.SIGNIFICANCE_LEVEL).sum()))

    def __contains__(self, name: str) -> bool:
        """Return whether the row is one of those that are compared."""
        return name in self.scores

    @property
    def sole_leader(self) -> str | None:
        """The row that beats every other, if there is one."""
        is_sole = self.is_tested and all(self.beats(self.names[0], other) for other in self.names[1:])
        return self.names[0] if is_sole else None

    def mean(self, name: str) -> float:
        """Return a row's mean score, rounded so that equal means compare as equal."""
        return round(float(self.scores[name].mean()), 10)

    def test(self, one: str, other: str) -> PairedTest | None:
        """Return the test of `one` against `other`, or None unless they are two of the rows."""
        if one == other or one not in self or other not in self:
            return None
        differences = self.scores[one] - self.scores[other]
        if (p := self._p.get(frozenset((one, other)))) is None:
            return PairedTest(difference=stats.Interval(float(differences.mean()), math.nan, math.nan), p=None)
        return PairedTest(difference=stats.paired_interval(differences, self.level), p=p)

    def beats(self, one: str, other: str) -> bool:
        """Return whether `one` is significantly better than `other`."""
        p = self._p.get(frozenset((one, other)), 1.0)
        return p < stats.SIGNIFICANCE_LEVEL and self.mean(one) > self.mean(other)

    def is_highest(self, name: str) -> bool:
        """Return whether no row has a higher mean."""
        return name in self and self.mean(name) == self.mean(self.names[0])

    def are_equal(self, one: str, other: str) -> bool:
        """Return whether two rows have the same score on every seed."""
        return bool((self.scores[one] == self.scores[other]).all())

    def seeds_to_settle(self, one: str, other: str) -> float | None:
        """Estimate how many more seeds a test that found nothing needs, if the true gap is the measured one.

        Returns:
            The number, infinity if it is beyond `stats.MAX_SEEDS`, or None unless there is such a test and a gap.
        """
        if (test := self.test(one, other)) is None or test.p is None or test.sign or self.are_equal(one, other):
            return None
        return max(1, stats.seeds_needed(self.scores[one] - self.scores[other], self.level) - self.seeds)
