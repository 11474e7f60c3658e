"""How often the report's bootstrap intervals hold the truth, and how often its counts of more seeds settle a gap."""

import math

import numpy as np
from scipy.special import ndtr

from apl_bench.analysis import stats
from apl_bench.analysis.ranking import Ranking

_SETS = np.array([[0.5], [0.7], [0.9]])  # mean accuracies, even about 0.7, which is so their interquartile mean
_SPREAD = 0.02


def intervals(trials: int = 1000) -> None:
    """Simulate runs with normal noise, and print both checks."""
    rng = np.random.default_rng(0)
    for seeds in (5, 10):
        held = np.zeros(2)
        for _ in range(trials):
            one, other = rng.normal(_SETS, _SPREAD, (2, len(_SETS), seeds))
            mean, chance = stats.interquartile_mean(one), stats.probability_of_improvement(one + _SPREAD, other)
            held += [mean.low <= 0.7 <= mean.high, chance.low <= ndtr(math.sqrt(0.5)) <= chance.high]
        print(f"{seeds} seeds: IQM held in {held[0] / trials:.0%}, the probability in {held[1] / trials:.0%}")
    for gap in (1.0, 0.5, 0.25, 0.0):
        counts: list[float] = []
        found = []
        while len(counts) < trials:
            first = rng.normal(gap, 1, stats.MIN_SEEDS)
            if more := Ranking({"a": first, "b": 0 * first}).seeds_to_settle("a", "b"):
                counts.append(more)
                if more < math.inf:
                    differences = np.append(first, rng.normal(gap, 1, int(more)))
                    found.append(stats.paired_p_value(differences) < stats.SIGNIFICANCE_LEVEL)
        low, middle, high = np.quantile(counts, [0.25, 0.5, 0.75], method="nearest")
        print(f"gap {gap:g}: {middle:g} more seeds ({low:g} to {high:g}), which found a gap in {np.mean(found):.0%}")
