"""The pool in its principal components: all that the mixture needs and no label changes."""

from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from apl_gym.hardware import dot_rows
from apl_gym.heads import SHORTEST
from apl_gym.mixture.settings import TransductiveSettings
from apl_gym.pool import Pool

_ROWS_PER_CLASS = 20
_MIDDLING_RANK = 128
_LEAST_VARIANCE = 0.05  # of an even share, for a pool that is nearly all copies
_TEXT_LENGTH, _AT_DIMENSIONS = 4.3, 320


class Rows(NamedTuple):
    whitened: Tensor  # (n, d)
    zero_shot: Tensor  # (n, K) logits


class Space:
    """With x = unit(f − pool mean), whitened rows are x · basis / spread. Their shrunken covariance is the identity."""

    def __init__(self, pool: Pool, settings: TransductiveSettings, rng: np.random.Generator) -> None:
        self.pool, n_classes = pool, len(pool.classes)
        most = max(settings.most_rows, _ROWS_PER_CLASS * n_classes)
        self.ids = ids = np.arange(pool.size) if pool.size <= most else rng.choice(pool.size, most, replace=False)
        self.places = np.full(pool.size, -1)  # of each pool id in `sample`
        self.places[ids] = np.arange(len(ids))

        features = pool.features(ids)
        centred = self._centred(features)
        columns = centred.T.contiguous()
        variances, basis = torch.linalg.eigh(dot_rows(columns, columns) / len(ids))
        kept = min(max(settings.dimensions, 2 * n_classes), pool.dim, len(ids))
        variances, basis = variances.flip(0)[:kept].clamp(min=0), basis.flip(1)[:, :kept]
        unit = middling(variances, _LEAST_VARIANCE / pool.dim)
        self.prominence = variances / unit + settings.shrinkage  # (d,)
        self.spread = (unit * self.prominence).sqrt()
        self.whitener = (basis / self.spread).T.contiguous()  # (d, D)

        self.sample = self._rows(centred, features)
        self.columns = self.sample.whitened.T.contiguous()

        text = normalize(pool.classes.zero_shot.weights.unflatten(0, (n_classes, -1)).sum(dim=1), dim=1)
        length = _TEXT_LENGTH * min(1, kept / _AT_DIMENSIONS) ** 0.5
        self.text = length * normalize(dot_rows(text - text.mean(dim=0), self.whitener), dim=1)  # (K, d)

    def rows(self, ids: np.ndarray) -> Rows:
        features = self.pool.features(ids)
        return self._rows(self._centred(features), features)

    def _centred(self, features: Tensor) -> Tensor:
        return normalize(features - self.pool.mean, dim=-1, eps=SHORTEST)

    def _rows(self, centred: Tensor, features: Tensor) -> Rows:
        return Rows(dot_rows(centred, self.whitener), self.pool.classes.zero_shot.logits(features))

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self


def middling(descending: Tensor, least: float) -> Tensor:
    """An eigenvalue from past the few large ones, as a unit that carries over between data sets."""
    return descending[min(_MIDDLING_RANK, len(descending) // 2)].clamp(min=least)
