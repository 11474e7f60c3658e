"""Whether the class names mean anything to the model, as far as the paid labels can tell."""

import numpy as np
from torch import Tensor

from apl_gym.pool import Pool

_RANK_POWER, _UNKNOWN_NAMES, _NAMES_LOG_ODDS = 5, 0.15, 2.0  # chosen on validation data


def names_are_meaningful(zero_shot: Tensor, targets: Tensor) -> float:
    """The probability that the class names mean something, from the rank of each paid label among its logits (m, K).

    Without meaning, every rank is as likely. With it, most labels rank like the best of several random draws.
    """
    n_classes, ranks = targets.shape[1], zero_shot.argsort(dim=1).argsort(dim=1)
    chances = ((ranks + 1) / n_classes) ** _RANK_POWER - (ranks / n_classes) ** _RANK_POWER
    ratios = _UNKNOWN_NAMES + (1 - _UNKNOWN_NAMES) * n_classes * (chances * targets).sum(dim=1)
    repeats = (targets @ targets.sum(dim=0)).clamp(min=1)  # a class's labels all test the same name
    return float((_NAMES_LOG_ODDS + (ratios.log() / repeats.sqrt()).sum()).sigmoid())


def trust_in_names(pool: Pool, ids: np.ndarray, targets: Tensor) -> float:
    """The same for these pool ids. A model favours some names whatever the image, so that is taken off first."""
    zero_shot = pool.classes.zero_shot.logits
    return names_are_meaningful(zero_shot(pool.features(ids)) - zero_shot(pool.mean[None]), targets)
