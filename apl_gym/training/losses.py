"""Losses of log-probabilities (m, K). Targets (m, K) are class probabilities.

What a schedule lowers in one round: plain cross-entropy, or GCE.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from apl_gym.config.learner_settings import RobustSettings


def cross_entropy(log_p: Tensor, targets: Tensor) -> Tensor:
    """(m,)"""
    return -(targets * log_p).sum(dim=1)


def entropy(log_p: Tensor) -> Tensor:
    """(m,)"""
    return cross_entropy(log_p, log_p.exp())


def generalised_cross_entropy(log_p: Tensor, targets: Tensor, q: float) -> Tensor:
    """(1 − p^q) / q (Zhang and Sabuncu 2018), which pulls the less, the less the model believes the label."""
    return -(targets * (q * log_p).expm1()).sum(dim=1) / q


def prior_penalty(log_p: Tensor, weights: Tensor) -> Tensor:
    """KL(uniform ‖ the weighted mean prediction), which keeps self-made targets from drifting to a few classes."""
    log_mean = (log_p + (weights / weights.sum()).log()[:, None]).logsumexp(dim=0)
    return -log_mean.mean() - math.log(len(log_mean))


def weighted_mean(values: Tensor, weights: Tensor) -> Tensor:
    return values @ weights / weights.sum()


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
        return weighted_mean(each, self.lesson.weights[batch])

    def clean_probabilities(self) -> np.ndarray:
        """(m,), after the last epoch."""
        raise NotImplementedError


class GCE(Objective):
    def loss(self, classifier: Classifier, features: Tensor, batch: Tensor) -> Tensor:
        log_p = classifier(features).log_softmax(dim=1)
        each = generalised_cross_entropy(log_p, self.lesson.targets[batch], self.settings.q)
        return weighted_mean(each, self.lesson.weights[batch])
