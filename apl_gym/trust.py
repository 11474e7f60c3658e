"""Whether the class names mean anything to the model, as far as the paid labels can tell."""

import numpy as np
from torch import Tensor

from apl_gym.mixture.em import name_trust
from apl_gym.pool import Pool


def trust_in_names(pool: Pool, ids: np.ndarray, targets: Tensor) -> float:
    """`name_trust` for these pool ids. A model favours some names whatever the image, so that is taken off first."""
    zero_shot = pool.classes.zero_shot.logits
    return name_trust(zero_shot(pool.features(ids)) - zero_shot(pool.mean[None]), targets)
