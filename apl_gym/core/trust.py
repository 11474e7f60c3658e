"""Estimate from the pool and the oracle's labels whether the class names mean anything to the model."""

import math

import numpy as np
import torch
from torch import Tensor

from apl_gym.core.pool import Pool, centre
from apl_gym.utils.devices import dot_rows

# Chosen on validation data.
RANK_POWER = 5  # with good names, a label ranks like the best of this many random draws
UNKNOWN_NAMES = 0.15  # the share of labels that rank at random even so
NAMES_LOG_ODDS = 2.0  # the prior that the names are meaningful
UNALIGNED_PENALTY = 6.0  # what that prior loses if the names do not fit the pool, which a few labels cannot tell
NOISY_ORACLE = 0.3  # the prior probability that the oracle is noisy
NOISY_SHARE = 0.7  # the share of a noisy oracle's unsupported labels that rank at random


def trust_in_names(pool: Pool, ids: np.ndarray, targets: Tensor) -> float:
    """Return the probability that the class names are meaningful, given labels `(m, K)` for these pool ids.

    It is the larger of two estimates. A model favours some names whatever the image, so one subtracts the logits of
    the pool's mean. That also cancels a class that fills the pool, so the other does not.
    """
    if not pool.classes.have_meaning:
        return 0.0
    log_odds = NAMES_LOG_ODDS - UNALIGNED_PENALTY * (1 - pool.alignment) * diversity(targets.sum(dim=0))
    features, zero_shot = pool.features(ids), pool.classes.zero_shot.logits
    logits, supported = zero_shot(features), label_support(centre(features, pool.mean), targets)
    debiased = logits - zero_shot(pool.mean[None])
    return max(names_are_meaningful(each, targets, supported, log_odds) for each in (logits, debiased))


def are_doubted(pool: Pool) -> bool:
    """Say whether there is reason to doubt the class names before any label."""
    return not pool.classes.have_meaning or pool.alignment < 1


def diversity(counts: Tensor) -> float:
    """Return the chance that two labels differ, over that with even classes, from each class's count `(K,)`.

    A pool that one class fills hardly varies from class to class, so its poor alignment says nothing of the names.
    """
    total = counts.sum()
    alike = counts @ (counts - 1) / (total * (total - 1)).clamp(min=1)
    return min(1.0, float(1 - alike) / (1 - 1 / len(counts)))


def names_are_meaningful(
    zero_shot: Tensor, targets: Tensor, supported: Tensor, log_odds: float = NAMES_LOG_ODDS
) -> float:
    """Return the posterior probability that the names are meaningful, from how zero-shot ranks each label.

    With meaningless names, every rank is as likely. With meaningful ones, most labels rank like the best of several
    random draws, unless the oracle is noisy. Noise explains only unsupported labels, since random errors seldom agree.

    Args:
        zero_shot: Zero-shot logits, shape `(m, K)`.
        targets: The labels, shape `(m, K)`.
        supported: Their `label_support`, shape `(m,)`.
        log_odds: The prior.
    """
    n_classes, ranks = targets.shape[1], zero_shot.argsort(dim=1).argsort(dim=1)
    chances = ((ranks + 1) / n_classes) ** RANK_POWER - (ranks / n_classes) ** RANK_POWER
    ratios = n_classes * (chances * targets).sum(dim=1)
    repeats = (targets @ targets.sum(dim=0)).clamp(min=1)  # a class's labels all test the same name

    def evidence(at_random: Tensor | float) -> Tensor:
        return ((at_random + (1 - at_random) * ratios).log() / repeats.sqrt()).sum()

    clean = math.log(1 - NOISY_ORACLE) + evidence(UNKNOWN_NAMES)
    noisy = math.log(NOISY_ORACLE) + evidence(NOISY_SHARE + (UNKNOWN_NAMES - NOISY_SHARE) * supported)
    return float((log_odds + torch.logaddexp(clean, noisy)).sigmoid())


def label_support(inputs: Tensor, targets: Tensor) -> Tensor:
    """Return `(m,)`: 1 where an example's nearest class mean, computed without it, is its own class's, else 0.

    `inputs` are centred unit embeddings `(m, D)`. A class's only label has no support.
    """
    sums = targets.T @ inputs
    products = dot_rows(inputs, sums)
    squares = sums.square().sum(dim=1) - targets * (2 * products - targets)  # of the sums without the row itself
    nearest = ((products - targets) / squares.clamp(min=1e-3).sqrt()).argmax(dim=1, keepdim=True)
    return (targets * (targets.sum(dim=0) > 1.5)).gather(1, nearest)[:, 0]
