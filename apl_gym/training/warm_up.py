"""JoAPR's warm-up, and the estimate of the share of right labels that decides its length.

The paper sets the length by the noise rate, which a user does not know. Here that is estimated before any training,
from the class names and from the agreement among the labels.
"""

import math
from typing import NamedTuple

from torch import Tensor

from apl_gym.core.pool import centre
from apl_gym.training.losses import TrainingSet, weighted_mean
from apl_gym.training.ridge import Ridge

# Chosen on validation data.
_RIDGE = 2.0
_LEAST_SKILL = 0.4  # of names that mean something
# In standard errors. Agreement needs more of them, since two neighbours that agree by chance count twice.
_SIGNIFICANT, _SOME_AGREEMENT, _FIRM_AGREEMENT = 2.3, 4, 8
# The warm-up ends once slope · clean share − offset of the labels are fitted.
# The slope also makes up for right labels that zero-shot ranks low.
_SLOPE, _OFFSET = 1.4, 0.15
_LONGEST = 1 / 2  # of the epochs
_ZERO_SHOT_SHARE = 0.5
_ZERO_SHOT_BELOW, _FULLY_BELOW = 0.45, 0.25  # shares of right labels


class WarmUp:
    """Decides when JoAPR stops training on all the labels as given.

    Args:
        examples: The round's examples.
        setting: A number of epochs, or "auto".
    """

    def __init__(self, examples: TrainingSet, setting: int | str) -> None:
        self._examples = examples
        self._setting = setting
        self._share, self._labels_suffice = estimate_clean_share(examples)

    def is_over(self, epoch: int, log_p: Tensor) -> bool:
        """Say whether the warm-up has ended.

        With "auto" it ends once the model fits about as many labels as are right, since it could only memorise the
        rest.

        Args:
            epoch: The epoch that is beginning, from 0.
            log_p: The model's log-probabilities for the examples, shape `(m, K)`.

        Returns:
            True if this epoch should partition the labels.
        """
        examples = self._examples
        if isinstance(self._setting, int):
            return epoch >= min(self._setting, examples.epochs - 1)
        is_fitted = examples.targets.gather(1, log_p.argmax(dim=1, keepdim=True))[:, 0]
        fitted = float(weighted_mean(is_fitted, examples.weights))
        return epoch >= int(_LONGEST * examples.epochs) or fitted >= _SLOPE * self._share - _OFFSET

    @property
    def zero_shot_share(self) -> float:
        """Zero-shot's share in the guesses that refurbish labels. With few right labels, the model's would drift."""
        if self._setting != "auto" or self._labels_suffice:
            return 0.0
        return _ZERO_SHOT_SHARE * min(1, max(0, (_ZERO_SHOT_BELOW - self._share) / (_ZERO_SHOT_BELOW - _FULLY_BELOW)))

    @property
    def max_clean_share(self) -> float:
        """A generous bound on the share of right labels."""
        return _SLOPE * self._share + 1 / math.sqrt(len(self._examples.targets))


class CleanShare(NamedTuple):
    """An estimate of the share of right labels."""

    share: float
    labels_suffice: bool  # whether they show the classes, without help from the names


def estimate_clean_share(examples: TrainingSet) -> CleanShare:
    """Estimate the share of right labels, by the names or by the labels' agreement, whichever is credible.

    A label is *typical* if the other labels predict it. Its *skill* is how high zero-shot ranks it, from −1 to 1.
    Where the typical labels have no skill, either the names mean nothing or most of each class was given one wrong
    label. In the second case the untypical labels are the right ones, and have more.
    """
    targets, weights = examples.targets, examples.weights
    n_classes = targets.shape[1]
    if n_classes < 2:
        return CleanShare(1.0, labels_suffice=True)
    # Less the mean image's logits, so that a class that zero-shot never favours still ranks high for its own images.
    logits = examples.zero_shot(examples.features) - examples.zero_shot(examples.pool_mean[None])
    ranks = logits.argsort(dim=1).argsort(dim=1)
    skills = ((2 * ranks / (n_classes - 1) - 1) * targets).sum(dim=1)
    typical = weights * is_typical(examples)
    untypical = weights - typical

    skill, error = mean_skill(skills, untypical, n_classes)
    support, lead = skill / error, untypical_lead(skills, targets, typical, untypical) / error
    if min(support, lead) > 1 and support + lead > 2 * _SIGNIFICANT:
        return CleanShare(0.0, labels_suffice=False)  # a warm-up would learn the wrong labels first

    by_names, agreement = share_by_names(ranks, targets, weights), float(typical.sum() / weights.sum())
    chance = float((targets.T @ weights / weights.sum()).square().sum())
    beyond_chance = (agreement - chance) / math.sqrt(max(chance * (1 - chance), 1e-6) / len(targets))
    if beyond_chance < _SOME_AGREEMENT:
        return CleanShare(by_names, labels_suffice=False)
    skill, error = mean_skill(skills, typical, n_classes)
    if support < _SIGNIFICANT and skill + _SIGNIFICANT * error < _LEAST_SKILL:
        # The names mean nothing. A label is typical if it is right and its neighbours are too: the share counts twice.
        return CleanShare(max(by_names, math.sqrt(agreement)), labels_suffice=True)
    return CleanShare(max(by_names, agreement), labels_suffice=beyond_chance > _FIRM_AGREEMENT)


def mean_skill(skills: Tensor, weights: Tensor, n_classes: int) -> tuple[float, float]:
    """Return the weighted mean skill, and its standard error if the ranks were drawn by chance."""
    count = max(float(weights.sum()), 1e-6)
    return float(skills @ weights) / count, math.sqrt((n_classes + 1) / (3 * (n_classes - 1) * count))


def share_by_names(ranks: Tensor, targets: Tensor, weights: Tensor) -> float:
    """Estimate the share of right labels from their zero-shot ranks.

    Zero-shot seldom ranks the right class in its lower half, but a wrong label lands there by chance.
    """
    n_classes = targets.shape[1]
    low = weighted_mean((targets * (ranks < n_classes // 2)).sum(dim=1), weights)
    chance = (n_classes // 2) / (n_classes - 1)
    return max(0.0, 1 - float(low) / chance)


def is_typical(examples: TrainingSet) -> Tensor:
    """Return `(m,)`: 1 for a label that the other labels predict, and else 0. It needs no class names."""
    centred = centre(examples.features, examples.pool_mean)
    predicted = Ridge(centred, examples.weights, _RIDGE).leave_one_out(examples.targets).argmax(dim=1, keepdim=True)
    return examples.targets.gather(1, predicted)[:, 0]


def untypical_lead(skills: Tensor, targets: Tensor, typical: Tensor, untypical: Tensor) -> float:
    """Return how much higher zero-shot ranks a class's untypical labels than its typical ones.

    `typical` and `untypical` are weights `(m,)`. The lead is taken class by class, since some names are better.
    """
    sizes, other_sizes = targets.T @ untypical, targets.T @ typical
    means = targets.T @ (untypical * skills) / sizes.clamp(min=1e-6)
    other_means = targets.T @ (typical * skills) / other_sizes.clamp(min=1e-6)
    precisions = sizes * other_sizes / (sizes + other_sizes).clamp(min=1e-6)
    return float((means - other_means) @ precisions / precisions.sum().clamp(min=1e-6))
