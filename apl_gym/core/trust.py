"""Whether the class names mean anything to the model, as far as the paid labels can tell."""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from apl_gym.core.learner import SHORTEST
from apl_gym.core.pool import Pool
from apl_gym.utils.devices import dot_rows

# Chosen on validation data.
_RANK_POWER, _UNKNOWN_NAMES, _NAMES_LOG_ODDS = 5, 0.15, 2.0
_NOISY_ORACLE, _NOISY_SHARE = 0.3, 0.7  # its prior probability, and how many of its unbacked labels rank at random


def names_are_meaningful(zero_shot: Tensor, targets: Tensor, backed: Tensor) -> float:
    """The probability that the class names mean something, from the rank of each paid label among its logits (m, K).

    Without meaning, every rank is as likely. With it, most labels rank like the best of several random draws, unless
    the oracle is noisy. That excuses only the labels that are not `backed` (m,), since random errors seldom agree.
    """
    n_classes, ranks = targets.shape[1], zero_shot.argsort(dim=1).argsort(dim=1)
    chances = ((ranks + 1) / n_classes) ** _RANK_POWER - (ranks / n_classes) ** _RANK_POWER
    ratios = n_classes * (chances * targets).sum(dim=1)
    repeats = (targets @ targets.sum(dim=0)).clamp(min=1)  # a class's labels all test the same name

    def evidence(at_random: Tensor | float) -> Tensor:
        return ((at_random + (1 - at_random) * ratios).log() / repeats.sqrt()).sum()

    clean = math.log(1 - _NOISY_ORACLE) + evidence(_UNKNOWN_NAMES)
    noisy = math.log(_NOISY_ORACLE) + evidence(_NOISY_SHARE + (_UNKNOWN_NAMES - _NOISY_SHARE) * backed)
    return float((_NAMES_LOG_ODDS + torch.logaddexp(clean, noisy)).sigmoid())


def backing(inputs: Tensor, targets: Tensor) -> Tensor:
    """(m,): 1 for a label whose class's other labels lie nearest to it, and else 0. `inputs` are centred and unit."""
    sums = targets.T @ inputs
    products = dot_rows(inputs, sums)
    squares = sums.square().sum(dim=1) - targets * (2 * products - targets)  # of the sums without the row itself
    nearest = ((products - targets) / squares.clamp(min=1e-3).sqrt()).argmax(dim=1, keepdim=True)
    return (targets * (targets.sum(dim=0) > 1.5)).gather(1, nearest)[:, 0]


def trust_in_names(pool: Pool, ids: np.ndarray, targets: Tensor) -> float:
    """`names_are_meaningful` for these pool ids, by the better of two readings of the logits.

    A model favours some names whatever the image, so one reading takes off the pool mean's logits. That also cancels
    a class that fills the pool, so the other does not.
    """
    features, zero_shot = pool.features(ids), pool.classes.zero_shot.logits
    logits, backed = zero_shot(features), backing(normalize(features - pool.mean, dim=-1, eps=SHORTEST), targets)
    return max(names_are_meaningful(each, targets, backed) for each in (logits, logits - zero_shot(pool.mean[None])))
