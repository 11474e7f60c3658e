"""Scores on held-out images."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from apl_gym.bank.bank import Bank
from apl_gym.classes import Classes
from apl_gym.errors import InputError
from apl_gym.vectors import Samples, Vectors

Logits = Callable[[Samples], Tensor]


class HeldOut:
    """A bank's "val" or "test" part."""

    def __init__(self, bank: Bank, part: str, classes: Classes, purpose: str) -> None:
        labels = getattr(bank, f"{part}_labels")
        if getattr(bank, part) is None or labels is None or not len(labels):
            raise InputError(f"{purpose} needs `{part}` and `{part}_labels`, which the data {bank.name!r} lacks.")
        self._vectors = Vectors(bank, part, classes)
        self._labels = torch.tensor(labels, dtype=torch.int64, device=self._vectors.device)

    def accuracy(self, logits: Logits) -> float:
        predicted = torch.cat([logits(batch).argmax(dim=1) for batch in self._vectors.batches()])
        return int((predicted == self._labels).sum()) / len(predicted)

    def log_likelihood(self, logits: Logits) -> float:
        return -float(cross_entropy(torch.cat([logits(batch) for batch in self._vectors.batches()]), self._labels))
