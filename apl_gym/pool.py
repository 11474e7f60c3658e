"""The pool as a learner sees it: embeddings by pool id, and the classes, but no labels."""

import copy
from collections.abc import Iterator
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from apl_gym.bank.bank import Bank
from apl_gym.classes import Classes
from apl_gym.vectors import Samples, Vectors


class Pool:
    """Ids run from 0 to `size`. Tensors are unit fp32 embeddings on `device`."""

    def __init__(self, bank: Bank, classes: Classes) -> None:
        self.classes = classes
        self.device = classes.text.device
        self.size, self.dim = bank.pool.shape
        self._features = Vectors(bank, "pool", classes)
        self._views = None if bank.pool_views is None else Vectors(bank, "pool_views", classes)
        self._train_views = None if bank.pool_train_views is None else Vectors(bank, "pool_train_views", classes)
        self._rows = np.arange(self.size)

    def reordered(self, rows: np.ndarray) -> Self:
        """The same pool, with id i for the bank's row `rows[i]`. Rows may be left out."""
        pool = copy.copy(self)
        pool._rows, pool.size = rows, len(rows)
        return pool

    @property
    def mean(self) -> Tensor:
        """(D,)"""
        return self._features.mean

    def features(self, ids: np.ndarray) -> Tensor:
        """(n, D)"""
        return self._features.features(self._rows[ids])

    def samples(self, ids: np.ndarray) -> Samples:
        """The features with their zero-shot probabilities (n, K)."""
        return self._features.samples(self._rows[ids])

    def views(self, ids: np.ndarray) -> Tensor:
        """Self-training's views, (n, L, D). Where the bank has none, the plain embedding is the only one."""
        return self._views_or_plain(self._views, ids)

    def train_views(self, ids: np.ndarray) -> Tensor:
        """The crops and flips to train on, (n, L, D). Where the bank has none, the plain embedding is the only one."""
        return self._views_or_plain(self._train_views, ids)

    def _views_or_plain(self, views: Vectors | None, ids: np.ndarray) -> Tensor:
        return self.features(ids)[:, None] if views is None else views.features(self._rows[ids])

    def view_batches(self, ids: np.ndarray, *, with_plain: bool = False) -> Iterator[Samples]:
        """`views` with their zero-shot probabilities, a few thousand at a time; if asked, after the plain embedding."""
        for rows in (self._views or self._features).split(self._rows[ids]):
            shown = [] if self._views is None else [self._views.samples(rows)]
            if with_plain or not shown:
                shown.insert(0, Samples(*(part[:, None] for part in self._features.samples(rows))))
            yield (
                shown[0]
                if len(shown) == 1
                else Samples(*(torch.cat(parts, dim=1) for parts in zip(*shown, strict=True)))
            )

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self
