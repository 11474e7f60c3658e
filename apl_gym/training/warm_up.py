"""What share of the labels is right, judged before any training: by the class names, and by the other labels.

How long JoAPR warms up. The paper sets it by the noise rate, which a user does not know, so it is estimated.
"""

import math
from typing import NamedTuple

from torch import Tensor
from torch.nn.functional import normalize

from apl_gym.core.learner import SHORTEST
from apl_gym.training.losses import Lesson, weighted_mean
from apl_gym.training.ridge import Ridge

# Chosen on validation data: see docs/noise.md.
_RIDGE = 2.0
_LEAST_SKILL = 0.4  # of names that mean something
# In standard errors. Agreement needs more of them, since two neighbours that agree by chance count twice.
_SIGNIFICANT, _SOME_AGREEMENT, _FIRM_AGREEMENT = 2.3, 4, 8


class Estimate(NamedTuple):
    share: float
    labels_suffice: bool  # whether they show the classes, without help from the names


def estimate(lesson: Lesson) -> Estimate:
    """The share of right labels, by the names or by the labels' agreement, whichever is to be believed.

    A label is *typical* if the other labels predict it. Its *skill* is how high zero-shot ranks it, from −1 to 1.
    Where the typical labels have no skill, either the names mean nothing or most of each class was given one wrong
    label. In the second case the untypical labels are the right ones, and have more.
    """
    targets, weights = lesson.targets, lesson.weights
    n_classes = targets.shape[1]
    if n_classes < 2:
        return Estimate(1.0, labels_suffice=True)
    # Less the mean image's logits, so that a class that zero-shot never favours still ranks high for its own images.
    logits = lesson.zero_shot(lesson.features) - lesson.zero_shot(lesson.pool_mean[None])
    ranks = logits.argsort(dim=1).argsort(dim=1)
    skills = ((2 * ranks / (n_classes - 1) - 1) * targets).sum(dim=1)
    typical = weights * is_typical(lesson)
    untypical = weights - typical

    skill, error = mean_skill(skills, untypical, n_classes)
    backing, lead = skill / error, untypical_lead(skills, targets, typical, untypical) / error
    if min(backing, lead) > 1 and backing + lead > 2 * _SIGNIFICANT:
        return Estimate(0.0, labels_suffice=False)  # a warm-up would learn the wrong labels first

    by_names, agreement = share_by_names(ranks, targets, weights), float(typical.sum() / weights.sum())
    chance = float((targets.T @ weights / weights.sum()).square().sum())
    beyond_chance = (agreement - chance) / math.sqrt(max(chance * (1 - chance), 1e-6) / len(targets))
    if beyond_chance < _SOME_AGREEMENT:
        return Estimate(by_names, labels_suffice=False)
    skill, error = mean_skill(skills, typical, n_classes)
    if backing < _SIGNIFICANT and skill + _SIGNIFICANT * error < _LEAST_SKILL:
        # The names mean nothing. A label is typical if it is right and its neighbours are too: the share counts twice.
        return Estimate(max(by_names, math.sqrt(agreement)), labels_suffice=True)
    return Estimate(max(by_names, agreement), labels_suffice=beyond_chance > _FIRM_AGREEMENT)


def mean_skill(skills: Tensor, weights: Tensor, n_classes: int) -> tuple[float, float]:
    """The weighted mean, and its standard error were the ranks drawn by chance."""
    count = max(float(weights.sum()), 1e-6)
    return float(skills @ weights) / count, math.sqrt((n_classes + 1) / (3 * (n_classes - 1) * count))


def share_by_names(ranks: Tensor, targets: Tensor, weights: Tensor) -> float:
    """Zero-shot seldom ranks the right class in its lower half, but a wrong label lands there by chance."""
    n_classes = targets.shape[1]
    low = weighted_mean((targets * (ranks < n_classes // 2)).sum(dim=1), weights)
    chance = (n_classes // 2) / (n_classes - 1)
    return max(0.0, 1 - float(low) / chance)


def is_typical(lesson: Lesson) -> Tensor:
    """(m,): 1 for a label that the others predict, and else 0. It needs no class names."""
    centred = normalize(lesson.features - lesson.pool_mean, dim=-1, eps=SHORTEST)
    predicted = Ridge(centred, lesson.weights, _RIDGE).leave_one_out(lesson.targets).argmax(dim=1, keepdim=True)
    return lesson.targets.gather(1, predicted)[:, 0]


def untypical_lead(skills: Tensor, targets: Tensor, typical: Tensor, untypical: Tensor) -> float:
    """How much higher the names rank a class's untypical labels than its typical ones, whose weights (m,) are given.

    It is taken class by class, since some names are better than others.
    """
    sizes, other_sizes = targets.T @ untypical, targets.T @ typical
    means = targets.T @ (untypical * skills) / sizes.clamp(min=1e-6)
    other_means = targets.T @ (typical * skills) / other_sizes.clamp(min=1e-6)
    precisions = sizes * other_sizes / (sizes + other_sizes).clamp(min=1e-6)
    return float((means - other_means) @ precisions / precisions.sum().clamp(min=1e-6))


# Chosen on validation data. The slope also makes up for right labels that zero-shot ranks low.
_SLOPE, _OFFSET = 1.4, 0.15
_LONGEST = 1 / 2  # of the epochs
_ANCHOR = 0.5
_ANCHORED_BELOW, _FULLY_BELOW = 0.45, 0.25  # shares of right labels


class WarmUp:
    def __init__(self, lesson: Lesson, setting: int | str) -> None:
        self._lesson = lesson
        self._setting = setting
        self._share, self._labels_suffice = estimate(lesson)

    def is_over(self, epoch: int, log_p: Tensor) -> bool:
        """With "auto": once the model fits about as many labels as are right, since the rest it could only memorise."""
        lesson = self._lesson
        if isinstance(self._setting, int):
            return epoch >= min(self._setting, lesson.epochs - 1)
        is_fitted = lesson.targets.gather(1, log_p.argmax(dim=1, keepdim=True))[:, 0]
        fitted = float(weighted_mean(is_fitted, lesson.weights))
        return epoch >= int(_LONGEST * lesson.epochs) or fitted >= _SLOPE * self._share - _OFFSET

    @property
    def anchor(self) -> float:
        """Zero-shot's part in the guesses that mend the labels. With few right ones, the model's own would drift."""
        if self._setting != "auto" or self._labels_suffice:
            return 0.0
        return _ANCHOR * min(1, max(0, (_ANCHORED_BELOW - self._share) / (_ANCHORED_BELOW - _FULLY_BELOW)))

    @property
    def most_clean(self) -> float:
        """A generous bound on the share of right labels."""
        return _SLOPE * self._share + 1 / math.sqrt(len(self._lesson.targets))
