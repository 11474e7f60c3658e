"""Scores on held-out images."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from apl_gym.bank.bank import Bank
from apl_gym.errors import InputError
from apl_gym.vectors import Vectors

Logits = Callable[[Tensor], Tensor]


class HeldOut:
    """A bank's "val" or "test" part."""

    def __init__(self, bank: Bank, part: str, device: torch.device, purpose: str) -> None:
        labels = getattr(bank, f"{part}_labels")
        if getattr(bank, part) is None or labels is None or not len(labels):
            raise InputError(f"{purpose} needs `{part}` and `{part}_labels`, which the data {bank.name!r} lacks.")
        self._features = Vectors(bank, part, device)
        self._labels = torch.tensor(labels, dtype=torch.int64, device=device)

    def accuracy(self, logits: Logits) -> float:
        predicted = self._features.map(lambda batch: logits(batch).argmax(dim=1))
        return int((predicted == self._labels).sum()) / len(predicted)

    def log_likelihood(self, logits: Logits) -> float:
        return -float(cross_entropy(self._features.map(logits), self._labels))
