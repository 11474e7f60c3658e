"""Confidence intervals, paired tests and aggregates, on arrays with a line for each seed."""

import bisect
import math
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy import special, stats

SIGNIFICANCE_LEVEL = 0.05
MIN_SEEDS = 5
"""The fewest seeds that are tested. With fewer, a test rests on the shape that it assumes for the noise."""
MAX_SEEDS = 1000
"""The most seeds that `seeds_needed` considers."""
POWER = 0.8
"""The chance of a finding for which `seeds_needed` plans."""

_RESAMPLES = 10_000
_TOLERANCE = 1e-12  # a smaller difference is rounding error


class Interval(NamedTuple):
    """An estimate and the ends of its confidence interval."""

    value: float
    low: float
    high: float


def band(values: np.ndarray, level: float = SIGNIFICANCE_LEVEL) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean over seeds (axis 0) and the half width of its Student's t interval, which is NaN for one seed.

    The interval misses the true mean with the chance `level`.
    """
    mean = values.mean(axis=0)
    if len(values) < 2:
        return mean, np.full_like(mean, np.nan)
    return mean, special.stdtrit(len(values) - 1, 1 - level / 2) * values.std(axis=0, ddof=1) / math.sqrt(len(values))


def paired_p_value(differences: np.ndarray) -> float:
    """Return the p-value of the two-sided paired t-test on `differences`, shape (seeds,).

    Where the difference is the same for every seed, t is undefined, and the sign test stands in.
    """
    count = len(differences)
    if np.ptp(differences) <= _TOLERANCE:
        return 1.0 if abs(differences[0]) <= _TOLERANCE else 2.0 ** (1 - count)
    t = math.sqrt(count) * differences.mean() / differences.std(ddof=1)
    return float(2 * special.stdtr(count - 1, -abs(t)))


def paired_interval(differences: np.ndarray, level: float) -> Interval:
    """Return the mean difference, with the interval that excludes 0 exactly if `paired_p_value` is below `level`."""
    mean, half = map(float, band(differences, level))
    if np.ptp(differences) <= _TOLERANCE:
        if abs(mean) <= _TOLERANCE:
            return Interval(0.0, 0.0, 0.0)
        half = 0.0 if paired_p_value(differences) < level else math.inf
    return Interval(mean, mean - half, mean + half)


def holm(p_values: ArrayLike) -> np.ndarray:
    """Apply Holm's correction, so that the significance level bounds the chance of any false finding among them."""
    p = np.asarray(p_values, np.float64)
    order, adjusted = np.argsort(p), np.empty_like(p)
    adjusted[order] = np.maximum.accumulate(p[order] * np.arange(len(p), 0, -1))
    return adjusted.clip(max=1)


def seeds_needed(differences: np.ndarray, level: float) -> float:
    """Find the fewest seeds with which a test at `level` has the chance `POWER` to find a gap like this one.

    Args:
        differences: Paired differences, shape (seeds,). Their mean and spread are taken as the true ones.
        level: The error rate of the test.

    Returns:
        The number of seeds in all, or infinity if it is beyond `MAX_SEEDS`.
    """
    if abs(differences.mean()) <= _TOLERANCE:
        return math.inf
    if np.ptp(differences) <= _TOLERANCE:
        return math.floor(2 - math.log2(level))
    effect = abs(differences.mean()) / differences.std(ddof=1)

    def is_enough(seeds: int) -> bool:
        return stats.nct.sf(special.stdtrit(seeds - 1, 1 - level / 2), seeds - 1, effect * math.sqrt(seeds)) >= POWER

    seeds = bisect.bisect_left(range(MAX_SEEDS + 1), True, lo=2, key=is_enough)
    return seeds if seeds <= MAX_SEEDS else math.inf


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


def labels_to_reach(labels: np.ndarray, accuracy: np.ndarray, goals: np.ndarray, level: float | None) -> Interval:
    """Find the number of labels from which the mean learning curve stays at the mean goal or above it.

    Taking each seed's own crossing would have to drop the seeds that never cross, and so flatter a poor agent. So would
    the first crossing of a curve that falls back.

    Args:
        labels: The number of labels after each round, shape (rounds,).
        accuracy: The curves, shape (seeds, rounds).
        goals: The accuracy to reach, paired by seed, shape (seeds,).
        level: The error rate of the paired band, or None for no interval.

    Returns:
        Where the mean gets there, and where the edges of its paired band do, or NaN. Infinity means never.
    """
    leads = accuracy - goals[:, None]
    if level is None:
        return Interval(_last_zero(labels, leads.mean(axis=0)), math.nan, math.nan)
    lead, low, high = np.transpose([paired_interval(column, level) for column in leads.T]).clip(-1, 1)
    return Interval(*(_last_zero(labels, curve) for curve in (lead, high, low)))


def mean_ranks(scores: np.ndarray) -> np.ndarray:
    """Average each agent's rank over the data sets, from (agents, data sets). 1 is the best; ties share places."""
    return stats.rankdata(-scores.round(10), axis=0).mean(axis=1)


def interquartile_mean(scores: np.ndarray) -> Interval:
    """Return the mean of the middle half of `scores`, shape (sets, seeds), with a stratified bootstrap interval."""
    sets, seeds = scores.shape
    resampled = scores[np.arange(sets)[:, None], _resampled_seeds(sets, seeds)].reshape(_RESAMPLES, -1)
    return _bootstrap_interval(stats.trim_mean(scores.ravel(), 0.25), stats.trim_mean(resampled, 0.25, axis=1), seeds)


def probability_of_improvement(one: np.ndarray, other: np.ndarray) -> Interval:
    """Return the chance that a run of `one` scores above a run of `other` on a data set that is picked at random.

    It is Mann and Whitney's statistic, averaged over the sets, and a tie counts as half. Both have the shape
    (sets, seeds). The stratified bootstrap draws the same seeds for both, since they are paired.
    """
    sets, seeds = one.shape
    wins = (1 + np.sign((one[:, :, None] - other[:, None, :]).round(10))) / 2  # (sets, seeds, seeds)
    shares = np.zeros((sets, _RESAMPLES, seeds))
    np.add.at(
        shares, (np.arange(sets)[:, None], np.arange(_RESAMPLES)[:, None, None], _resampled_seeds(sets, seeds)), 1
    )
    resampled = ((shares @ wins) * shares).sum(axis=2).mean(axis=0) / seeds**2
    return _bootstrap_interval(wins.mean(), resampled, seeds)


def _resampled_seeds(sets: int, seeds: int) -> np.ndarray:
    """Draw seeds with replacement within each set, shape (resamples, sets, seeds). A report always draws the same."""
    return np.random.default_rng(0).integers(seeds, size=(_RESAMPLES, sets, seeds))


def _bootstrap_interval(value: float, resampled: np.ndarray, seeds: int) -> Interval:
    """Take percentiles that are moved out as far as t is from the normal. Plain ones are too narrow for few seeds."""
    if seeds < MIN_SEEDS:
        return Interval(float(value), math.nan, math.nan)
    tail = special.ndtr(math.sqrt(seeds / (seeds - 1)) * special.stdtrit(seeds - 1, SIGNIFICANCE_LEVEL / 2))
    return Interval(float(value), *np.quantile(resampled, [tail, 1 - tail]).tolist())


def _last_zero(labels: np.ndarray, curve: np.ndarray) -> float:
    """Find where a curve reaches 0 for good, interpolating between rounds."""
    below = np.flatnonzero(curve < -_TOLERANCE)
    if len(below) == 0:
        return float(labels[0])
    around = slice(below[-1], below[-1] + 2)
    return math.inf if below[-1] == len(curve) - 1 else float(np.interp(0, curve[around], labels[around]))
