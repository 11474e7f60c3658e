"""Intervals and tests. Arrays have a row for each seed."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy import stats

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
