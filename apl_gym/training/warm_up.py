"""How long JoAPR warms up. The paper sets it by the noise rate, which a user does not know, so it is estimated."""

import warnings

import numpy as np
from torch import Tensor
from torch.nn.functional import normalize

from apl_gym.heads import SHORTEST
from apl_gym.training.losses import weighted_mean
from apl_gym.training.objective import Lesson

# Chosen on validation data. The slope also makes up for right labels that zero-shot ranks low.
_SLOPE, _OFFSET = 1.4, 0.15
_LONGEST = 1 / 2  # of the epochs
_SUSPICIOUS_GAP = 0.2
_MOST_NEIGHBOURS = 2000


class WarmUp:
    def __init__(self, lesson: Lesson, setting: int | str) -> None:
        self._lesson = lesson
        self._setting = setting
        self._share, self._agreement = clean_share(lesson), neighbour_agreement(lesson)
        self._error = 1 / np.sqrt(len(lesson.targets))  # about the standard error of the share
        if setting == "auto" and self._agreement - self._share > _SUSPICIOUS_GAP + 2 * self._error:
            warnings.warn(
                "The labels agree with one another, but not with the class names, and JoAPR goes by the names. "
                "If those mean little to the model, set robust.warm_up to half the steps.",
                stacklevel=2,
            )

    def is_over(self, epoch: int, log_p: Tensor) -> bool:
        """With "auto": once the model fits about as many labels as are right, since the rest it could only memorise."""
        lesson = self._lesson
        if isinstance(self._setting, int):
            return epoch >= min(self._setting, lesson.epochs - 1)
        is_fitted = lesson.targets.gather(1, log_p.argmax(dim=1, keepdim=True))[:, 0]
        fitted = float(weighted_mean(is_fitted, lesson.weights))
        return epoch >= int(_LONGEST * lesson.epochs) or fitted >= _SLOPE * self._share - _OFFSET

    @property
    def most_clean(self) -> float:
        """A generous bound on the share of right labels."""
        return _SLOPE * max(self._share, self._agreement) + self._error


def clean_share(lesson: Lesson) -> float:
    """Zero-shot seldom ranks the right class in its lower half, but a wrong label lands there by chance."""
    n_classes = lesson.targets.shape[1]
    if n_classes < 2:
        return 1.0
    # Less the mean image's logits, so that a class that zero-shot never favours still ranks high for its own images.
    logits = lesson.zero_shot(lesson.features) - lesson.zero_shot(lesson.pool_mean[None])
    middle = logits.sort(dim=1).values[:, n_classes // 2, None]
    low = weighted_mean((lesson.targets * (logits < middle)).sum(dim=1), lesson.weights)
    chance = (n_classes // 2) / (n_classes - 1)
    return max(0.0, 1 - float(low) / chance)


def neighbour_agreement(lesson: Lesson) -> float:
    """The share of labels that the nearest other example has too. It needs no class names."""
    if len(lesson.targets) < 2:
        return 0.0
    features, targets, weights = (part[:_MOST_NEIGHBOURS] for part in (lesson.features, lesson.targets, lesson.weights))
    centred = normalize(features - lesson.pool_mean, dim=-1, eps=SHORTEST)
    nearest = (centred @ centred.T).fill_diagonal_(-2).argmax(dim=1)
    return float(weighted_mean((targets * targets[nearest]).sum(dim=1), weights))
