"""How often a classifier is right on the images that have no answer, estimated without any label of theirs.

The questions are the hard images, so the share of them that was guessed right says little. But they do show whether
the classifier is as often right as it is sure. Its probabilities are corrected by that, and averaged over the others.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from scipy.special import expit, logit, softmax

from apl_gym.data.junk import JUNK, NONE_OF_THESE
from apl_gym.training.calibration import fit_logistic

LEVEL = 0.9

# Chosen together on training pools. Offsets and spreads are in log-odds.
_BLIND_ODDS, _BLIND_DECAY, _LEAST_ANSWERS = 2.0, 1.3, 5  # of an error however sure, which fall with the answers
_OFFSET, _OFFSET_UNLABELLED, _OFFSET_SPREAD = 0.35, -2.1, 0.4  # the prior on the correction
_LASTING_SPREAD, _EARLY_VARIANCE = 0.35, 5.0  # of what no correction mends; the latter falls with the answers
_CLASS_SPREAD = 1.2  # between classes
_JUNK_SHARPNESS = 1.5  # the detector is calibrated on the questions, and is right more often on the rest
_DRAWS = 1000


@dataclass(frozen=True, kw_only=True)
class Accuracy:
    """The estimated share of some unanswered images whose prediction is right, with a 90% interval.

    The three figures are from 0 to 1, or NaN if there are no such images.

    Attributes:
        estimate: The estimate.
        low: The interval's lower end.
        high: Its upper end.
        images: The number of images that it is about.
        answers: The number of answers that it rests on. Skips and answers given in bulk do not count.
        by_class: The same for the images that are predicted as each class, and as "(none of these)".
    """

    estimate: float
    low: float
    high: float
    images: int
    answers: int
    by_class: dict[str, "Accuracy"] = field(default_factory=dict, repr=False)


class Unanswered(NamedTuple):
    """A random sample of the images that have no answer."""

    predicted: np.ndarray  # (n,) each one's predicted class, or `JUNK`
    logits: np.ndarray  # (n, K) from the classifier that was cross-validated, which need not be the one that predicts
    junk: np.ndarray  # (n,) the probability of having no class
    total: int  # the number of all such images


class Answered(NamedTuple):
    """The answers that name a class, and that were not chosen for being right."""

    labels: np.ndarray  # (m,)
    logits: np.ndarray  # (m, K), each row from a fit that did not see its label
    n_junk: int  # the number of further answers, which name no class


def estimate_accuracy(names: Sequence[str], rest: Unanswered, answered: Answered) -> Accuracy:
    """Estimate the accuracy on all the unanswered images, and by predicted class."""
    n_answers, n_classes = len(answered.labels) + answered.n_junk, len(names)
    if not len(rest.predicted):
        return Accuracy(estimate=math.nan, low=math.nan, high=math.nan, images=0, answers=n_answers)
    probabilities, held_out = softmax(rest.logits.astype(float), axis=1), softmax(answered.logits.astype(float), axis=1)
    best, guessed = probabilities.argmax(axis=1), held_out.argmax(axis=1)
    odds, held_odds = (_odds_right(each, len(answered.labels)) for each in (probabilities, held_out))
    was_right = guessed == answered.labels
    # A class with few labels takes in its neighbours' images unchecked, so it is less often right than it is sure.
    unlabelled = (1 / (1 + np.bincount(answered.labels, minlength=n_classes)))[best].mean()
    features, prior = np.stack([held_odds, np.ones(len(held_odds))], axis=1), _OFFSET + _OFFSET_UNLABELLED * unlabelled
    posterior = fit_logistic(features, was_right, mean=(1, prior), spread=(1e-3, _OFFSET_SPREAD))
    offset = posterior.mean[1]
    chances = _chances_right(rest, probabilities, expit(odds + offset))

    variance = posterior.covariance[1, 1] + _LASTING_SPREAD**2 + _EARLY_VARIANCE / (len(answered.labels) + 0.5)
    expected, by_class, rng = expit(held_odds + offset), {}, np.random.default_rng(0)
    for number, name in (*enumerate(names), (JUNK, NONE_OF_THESE)):
        members, own = rest.predicted == number, guessed == number
        # One Newton step toward what the answers show of this class alone.
        precision = _CLASS_SPREAD**-2 + (expected * (1 - expected))[own].sum()
        shift = (was_right - expected)[own].sum() / precision
        count = round(members.mean() * rest.total)
        estimate = expit(logit(chances[members].mean()) + shift) if count else math.nan
        by_class[name] = _with_interval(estimate, variance + 1 / precision, count, int(own.sum()), rng, {})
    return _with_interval(chances.mean(), variance, rest.total, n_answers, rng, by_class)


def _odds_right(probabilities: np.ndarray, n_labels: int) -> np.ndarray:
    """Return the log-odds that each likeliest class is right, before any correction."""
    blind_odds = _BLIND_ODDS * max(n_labels, _LEAST_ANSWERS) ** -_BLIND_DECAY
    return logit(probabilities.max(axis=1) / (1 + blind_odds))


def _chances_right(rest: Unanswered, probabilities: np.ndarray, best_is_right: np.ndarray) -> np.ndarray:
    """Return each prediction's chance of being right. The classes but the likeliest share the rest of the chance."""
    rows, best = np.arange(len(probabilities)), probabilities.argmax(axis=1)
    others = probabilities + np.finfo(float).tiny
    others[rows, best] = 0
    share = others[rows, rest.predicted] / others.sum(axis=1)
    if_no_junk = np.where(rest.predicted == best, best_is_right, (1 - best_is_right) * share)
    junk = expit(_JUNK_SHARPNESS * logit(rest.junk))
    return np.where(rest.predicted == JUNK, junk, (1 - junk) * if_no_junk)


def _with_interval(
    estimate: float, variance: float, images: int, answers: int, rng: np.random.Generator, by_class: dict[str, Accuracy]
) -> Accuracy:
    """Add the interval, from the uncertainty in log-odds and from the luck of so many images."""
    low = high = estimate = float(estimate)
    if images:
        rates = expit(logit(estimate) + math.sqrt(variance) * rng.standard_normal(_DRAWS))
        ends = np.quantile(rng.binomial(images, rates) / images, [(1 - LEVEL) / 2, (1 + LEVEL) / 2]).tolist()
        low, high = min(ends[0], estimate), max(ends[1], estimate)
    return Accuracy(estimate=estimate, low=low, high=high, images=images, answers=answers, by_class=by_class)
