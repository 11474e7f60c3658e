"""The objectives that a round of training minimises, and the losses that they are made of.

Throughout, `log_p` is log-probabilities `(m, K)`, `targets` is class probabilities `(m, K)`, and `weights` is `(m,)`.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from typing_extensions import override

from apl_gym.config.learner_settings import RobustSettings
from apl_gym.utils.arrays import in_blocks

LogitsFunction = Callable[[Tensor], Tensor]
"""A classifier: it maps unit embeddings `(n, D)` to logits `(n, K)`."""
_BLOCK_EXAMPLES = 32


class LargeViews:
    """Examples' views `(m, L, …)` that would take gigabytes as one tensor, and so are read whenever they are used.

    Args:
        read: Gives the views of some pool ids.
        ids: The examples' pool ids.
    """

    def __init__(self, read: Callable[[np.ndarray], Tensor], ids: np.ndarray) -> None:
        self._read, self._ids, first = read, ids, read(ids[:1])
        self.shape, self.device = (len(ids), *first.shape[1:]), first.device

    def __getitem__(self, index: tuple[Tensor, Tensor]) -> Tensor:
        examples, views = index
        return self._read(self._ids[examples.cpu().numpy()])[torch.arange(len(views), device=self.device), views]

    def blocks(self) -> Iterator[Tensor]:
        """Yield all the views, a few examples at a time."""
        return map(self._read, in_blocks(self._ids, _BLOCK_EXAMPLES))


@dataclass(frozen=True, kw_only=True, eq=False)
class TrainingSet:
    """One round's examples, with what robust training needs to judge their labels."""

    features: Tensor  # (m, D)
    inputs: Tensor  # what the classifier takes: `features`, or (m, 1 + M, D) with the local ones
    views: Tensor | LargeViews | None  # (m, L, …) of the same form, where the schedule trains on views
    targets: Tensor  # (m, K)
    weights: Tensor  # (m,)
    zero_shot: LogitsFunction
    pool_mean: Tensor  # (D,)
    epochs: int  # on the `fast` schedule an epoch is one step


class Objective:
    """Weighted cross-entropy. Other ways to train are subclasses, listed in `learners.gradient.OBJECTIVES`."""

    estimates_clean_labels = False
    """Whether `begin_epoch` scores every example, and `clean_probabilities` may be called."""

    def __init__(self, examples: TrainingSet, settings: RobustSettings, rng: np.random.Generator) -> None:
        self.examples = examples
        self.settings = settings
        self.rng = rng

    def begin_epoch(self, epoch: int, classifier: LogitsFunction) -> None:
        """Prepare an epoch. It is called without gradients, before the epoch's first `loss`."""

    def loss(self, classifier: LogitsFunction, features: Tensor, batch: Tensor) -> Tensor:
        """Return the mean loss of the examples with indices `batch`, whose embeddings or views are `features`."""
        each = torch.nn.functional.cross_entropy(classifier(features), self.examples.targets[batch], reduction="none")
        return weighted_mean(each, self.examples.weights[batch])

    def clean_probabilities(self) -> np.ndarray:
        """Return the probability `(m,)` that each label is right, after the last epoch."""
        raise NotImplementedError


class GCE(Objective):
    """Generalised cross-entropy, which limits the harm of wrong labels."""

    @override
    def loss(self, classifier: LogitsFunction, features: Tensor, batch: Tensor) -> Tensor:
        log_p = classifier(features).log_softmax(dim=1)
        each = generalised_cross_entropy(log_p, self.examples.targets[batch], self.settings.q)
        return weighted_mean(each, self.examples.weights[batch])


def cross_entropy(log_p: Tensor, targets: Tensor) -> Tensor:
    """Return each example's cross-entropy, shape `(m,)`."""
    return -(targets * log_p).sum(dim=1)


def entropy(log_p: Tensor) -> Tensor:
    """Return each prediction's entropy, shape `(m,)`."""
    return cross_entropy(log_p, log_p.exp())


def generalised_cross_entropy(log_p: Tensor, targets: Tensor, q: float) -> Tensor:
    """Return (1 − p^q) / q (Zhang and Sabuncu 2018), in which labels that the model doubts weigh less."""
    return -(targets * (q * log_p).expm1()).sum(dim=1) / q


def prior_penalty(log_p: Tensor, weights: Tensor) -> Tensor:
    """Return KL(uniform ‖ weighted mean prediction), which keeps self-made targets from collapsing to few classes."""
    log_mean = (log_p + (weights / weights.sum()).log()[:, None]).logsumexp(dim=0)
    return -log_mean.mean() - math.log(len(log_mean))


def weighted_mean(values: Tensor, weights: Tensor) -> Tensor:
    """Return the weighted mean of `values`, shape `(m,)`."""
    return values @ weights / weights.sum()
