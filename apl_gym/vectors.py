"""A bank's array as unit fp32 tensors on a device, without holding a large one in memory."""

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from apl_gym.bank.bank import Bank

_RESIDENT_BYTES = {"cpu": 512 << 20, "cuda": 4 << 30}
_BATCH_VECTORS = 4096


class Vectors:
    """Holds the bank and the part's name, not the array, so that a pickled env holds the bank once."""

    def __init__(self, bank: Bank, part: str, device: torch.device) -> None:
        self._bank = bank
        self._part = part
        self.device = device

    @property
    def _array(self) -> np.ndarray:
        return getattr(self._bank, self._part)

    def __len__(self) -> int:
        return len(self._array)

    @cached_property
    def _resident(self) -> Tensor | None:
        fits = 4 * self._array.size <= _RESIDENT_BYTES.get(self.device.type, 0)
        return self._convert(self._array) if fits else None

    def _convert(self, array: np.ndarray) -> Tensor:
        return normalize(torch.tensor(array, device=self.device).float(), dim=-1)

    def take(self, rows: np.ndarray) -> Tensor:
        """A copy of these rows."""
        if self._resident is None:
            return self._convert(self._array[rows])
        return self._resident.index_select(0, torch.tensor(rows, dtype=torch.int64, device=self.device))

    def batches(self, rows: np.ndarray | None = None) -> Iterator[Tensor]:
        """These rows, or all, a few thousand vectors at a time; one empty batch if there are none."""
        size = max(1, _BATCH_VECTORS // int(np.prod(self._array.shape[1:-1])))
        rows = np.arange(len(self)) if rows is None else rows
        for start in range(0, max(len(rows), 1), size):
            yield self.take(rows[start : start + size])

    def map(self, function: Callable[[Tensor], Tensor], rows: np.ndarray | None = None) -> Tensor:
        return torch.cat([function(batch) for batch in self.batches(rows)])

    @cached_property
    def mean(self) -> Tensor:
        return self.map(lambda batch: batch.sum(dim=0, keepdim=True)).sum(dim=0) / len(self)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_resident"}

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self
