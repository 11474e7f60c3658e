"""A bank's array as unit fp32 tensors on a device, without holding a large one in memory."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from apl_gym.bank.bank import Bank
from apl_gym.classes import Classes

_RESIDENT_BYTES = {"cpu": 512 << 20, "cuda": 4 << 30}
_BATCH_VECTORS = {"cpu": 4096, "cuda": 65_536}


class Samples(NamedTuple):
    """Embeddings with their zero-shot probabilities, which never change and so need computing only once."""

    features: Tensor  # (..., D)
    zero_shot: Tensor  # (..., K)


class Vectors:
    """Holds the bank and the part's name, not the array, so that a pickled env holds the bank once."""

    def __init__(self, bank: Bank, part: str, classes: Classes) -> None:
        self._bank = bank
        self._part = part
        self._classes = classes
        self.device = classes.text.device

    @property
    def _array(self) -> np.ndarray:
        return getattr(self._bank, self._part)

    def __len__(self) -> int:
        return len(self._array)

    @cached_property
    def _resident(self) -> Samples | None:
        *leading, dim = self._array.shape
        fits = 4 * np.prod(leading) * (dim + len(self._classes)) <= _RESIDENT_BYTES.get(self.device.type, 0)
        return self._scored(self._convert(self._array)) if fits else None

    def _convert(self, array: np.ndarray) -> Tensor:
        return normalize(torch.tensor(array, device=self.device).float(), dim=-1)

    def _scored(self, features: Tensor) -> Samples:
        return Samples(features, self._classes.zero_shot.logits(features).softmax(dim=-1))

    def _index(self, rows: np.ndarray) -> Tensor:
        return torch.tensor(rows, dtype=torch.int64, device=self.device)

    def features(self, rows: np.ndarray) -> Tensor:
        """A copy of these rows."""
        if self._resident is None:
            return self._convert(self._array[rows])
        return self._resident.features.index_select(0, self._index(rows))

    def samples(self, rows: np.ndarray) -> Samples:
        """A copy of these rows."""
        if self._resident is None:
            return self._scored(self.features(rows))
        index = self._index(rows)
        return Samples(*(part.index_select(0, index) for part in self._resident))

    def batches(self, rows: np.ndarray) -> Iterator[Samples]:
        """These rows, a few thousand vectors at a time; one empty batch if there are none."""
        return map(self.samples, self._split(rows))

    def _split(self, rows: np.ndarray) -> list[np.ndarray]:
        size = max(1, _BATCH_VECTORS.get(self.device.type, 4096) // int(np.prod(self._array.shape[1:-1])))
        return np.split(rows, range(size, len(rows), size))

    @cached_property
    def mean(self) -> Tensor:
        sums = [self.features(rows).sum(dim=0) for rows in self._split(np.arange(len(self)))]
        return torch.stack(sums).sum(dim=0) / len(self)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_resident"}

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self
