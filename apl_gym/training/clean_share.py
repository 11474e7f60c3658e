"""What share of the labels is right, judged before any training: by the class names, and by the other labels."""

import math
from typing import NamedTuple

from torch import Tensor
from torch.nn.functional import normalize

from apl_gym.heads import SHORTEST
from apl_gym.training.losses import weighted_mean
from apl_gym.training.objective import Lesson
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
