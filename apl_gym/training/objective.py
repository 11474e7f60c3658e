"""What a schedule lowers in one round: plain cross-entropy, or GCE."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from apl_gym.training import losses
from apl_gym.training.settings import RobustSettings

Classifier = Callable[[Tensor], Tensor]
"""Logits (n, K) for unit embeddings (n, D)."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Lesson:
    """One round's examples, and how long they are studied."""

    features: Tensor  # (m, D)
    views: Tensor | None  # (m, L, D), where the schedule trains on views
    targets: Tensor  # (m, K)
    weights: Tensor  # (m,)
    zero_shot: Classifier
    pool_mean: Tensor  # (D,)
    epochs: int  # on the `fast` schedule an epoch is one step


class Objective:
    """Weighted cross-entropy. Other ways to train are subclasses, with a line in `OBJECTIVES`."""

    judges_labels = False
    """Whether `begin_epoch` scores every example, and `clean_probabilities` may be called."""

    def __init__(self, lesson: Lesson, settings: RobustSettings, rng: np.random.Generator) -> None:
        self.lesson = lesson
        self.settings = settings
        self.rng = rng

    def begin_epoch(self, epoch: int, classifier: Classifier) -> None:
        """Called without gradients, before the epoch's first `loss`."""

    def loss(self, classifier: Classifier, features: Tensor, batch: Tensor) -> Tensor:
        """For the examples numbered `batch`, each seen as its row of `features`."""
        each = torch.nn.functional.cross_entropy(classifier(features), self.lesson.targets[batch], reduction="none")
        return losses.weighted_mean(each, self.lesson.weights[batch])

    def clean_probabilities(self) -> np.ndarray:
        """(m,), after the last epoch."""
        raise NotImplementedError


class GCE(Objective):
    def loss(self, classifier: Classifier, features: Tensor, batch: Tensor) -> Tensor:
        log_p = classifier(features).log_softmax(dim=1)
        each = losses.generalised_cross_entropy(log_p, self.lesson.targets[batch], self.settings.q)
        return losses.weighted_mean(each, self.lesson.weights[batch])
