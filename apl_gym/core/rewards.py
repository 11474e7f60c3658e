"""Scores on held-out images.

The paper's reward, and the gain on validation data.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from apl_gym.bank.bank import Bank, find_duplicate_rows
from apl_gym.config.env_settings import HybridSettings
from apl_gym.core.classes import Classes
from apl_gym.core.episode import Episode
from apl_gym.core.pool import Samples, Vectors
from apl_gym.core.self_training import Labelled
from apl_gym.errors import InputError

Logits = Callable[[Samples], Tensor]


class HeldOut:
    """A bank's "val" or "test" part."""

    def __init__(self, bank: Bank, part: str, classes: Classes, rows: np.ndarray | None = None) -> None:
        labels = getattr(bank, f"{part}_labels")
        self._vectors = Vectors(bank, part, classes)
        self._rows = np.arange(len(labels)) if rows is None else rows
        self._labels = torch.tensor(labels[self._rows], dtype=torch.int64, device=self._vectors.device)

    def accuracy(self, logits: Logits) -> float:
        predicted = torch.cat([logits(batch).argmax(dim=1) for batch in self._vectors.batches(self._rows)])
        return int((predicted == self._labels).sum()) / len(predicted)

    def log_likelihood(self, logits: Logits) -> float:
        scores = torch.cat([logits(batch) for batch in self._vectors.batches(self._rows)])
        return -float(cross_entropy(scores, self._labels))


def rows_unlike_test(bank: Bank) -> np.ndarray:
    """The validation rows that a reward may use: none that is in the test set too."""
    val = np.asarray(bank.val)
    twins = [] if bank.test is None else find_duplicate_rows([val], [bank.test.astype(val.dtype, copy=False)])
    if len(twins) == len(val):
        raise InputError(f"The validation set of {bank.name!r} is all test images, and no reward may use those.")
    return np.delete(np.arange(len(val)), twins)


def mean_gap(scores: Tensor, labels: Tensor) -> float:
    """Eq. 5, averaged: how far the label's score falls short of the best class's. An empty mean is 0."""
    if not len(labels):
        return 0.0
    return float((scores.amax(dim=1) - scores.gather(1, labels[:, None])[:, 0]).mean())


def student_gap(episode: Episode, examples: Labelled, settings: HybridSettings) -> float:
    logits = episode.logits(episode.pool.samples(examples.ids))
    scores = logits.softmax(dim=1) if settings.gaps == "probabilities" else logits / episode.pool.classes.logit_scale
    return mean_gap(scores, torch.tensor(examples.labels, device=logits.device))


def hybrid_reward(ms_indicator: float, real_gap: float, pseudo_gap: float, settings: HybridSettings) -> float:
    """Eq. 4."""
    factor = {"keep": ms_indicator, "negate": -ms_indicator, "drop": 1.0}[settings.indicator]
    return factor * (real_gap + settings.beta * pseudo_gap) + 0.0  # adding 0.0 turns −0.0 into 0.0


def validation_score(episode: Episode, validation: HeldOut, reward: str) -> float:
    """The `accuracy` and `likelihood` rewards are gains in this. They use labels that nobody paid for."""
    return (validation.accuracy if reward == "accuracy" else validation.log_likelihood)(episode.logits)
