"""Scores on held-out images."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from apl_gym.bank.bank import Bank
from apl_gym.bank.twins import twin_rows
from apl_gym.classes import Classes
from apl_gym.errors import InputError
from apl_gym.vectors import Samples, Vectors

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
    twins = [] if bank.test is None else twin_rows([val], [bank.test.astype(val.dtype, copy=False)])
    if len(twins) == len(val):
        raise InputError(f"The validation set of {bank.name!r} is all test images, and no reward may use those.")
    return np.delete(np.arange(len(val)), twins)
