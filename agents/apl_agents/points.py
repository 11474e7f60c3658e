"""Squared distances between rows that are outer products, without forming the products."""

from typing import Self

import numpy as np
import torch
from torch import Tensor

from apl_agents.tensors import as_tensor, dot_few_rows

ROUNDING = 1e-5  # this share of the squared norms is float32 noise, and is taken off so that copies lie at 0
BLOCK = 2048  # rows, and centres, in one table of distances


class Points:
    """Row i is the outer product of the factors' rows i, so ⟨r ⊗ f, r′ ⊗ f′⟩ = ⟨r, r′⟩·⟨f, f′⟩. One factor will do."""

    def __init__(self, factors: list[Tensor], squared_norms: Tensor) -> None:
        self.factors, self.squared_norms = factors, squared_norms

    @classmethod
    def of(cls, *arrays: np.ndarray, device: str) -> Self:
        factors = [as_tensor(array, device) for array in arrays]
        return cls(factors, torch.stack([torch.linalg.vector_norm(f, dim=1) for f in factors]).prod(dim=0).square())

    def __len__(self) -> int:
        return len(self.squared_norms)

    def __getitem__(self, rows: slice | np.ndarray | list[int]) -> "Points":
        index = rows if isinstance(rows, slice) else torch.as_tensor(rows).to(self.squared_norms.device)
        return Points([factor[index] for factor in self.factors], self.squared_norms[index])

    def between(self) -> np.ndarray:
        """Every row's squared distance from every other."""
        return self._table(self).clamp_min_(0).cpu().numpy()

    def to_nearest(self, centres: "Points") -> np.ndarray:
        """Every row's squared distance from the nearest of `centres`."""
        nearest = [
            torch.stack([rows._table(some).amin(dim=1) for some in centres._blocks()]).amin(dim=0)
            for rows in self._blocks()
        ]
        return torch.cat(nearest).clamp_min_(0).cpu().double().numpy()

    def _blocks(self) -> list["Points"]:
        return [self[start : start + BLOCK] for start in range(0, len(self), BLOCK)]

    def _table(self, other: "Points") -> Tensor:
        table, *others = map(dot_few_rows, self.factors, other.factors)
        for products in others:
            table *= products
        table.mul_(-2).add_(self.squared_norms[:, None], alpha=1 - ROUNDING)
        return table.add_(other.squared_norms, alpha=1 - ROUNDING)
