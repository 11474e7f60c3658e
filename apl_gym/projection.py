"""The pool in two dimensions: t-SNE on a sample of it, and every other row beside its neighbours in that sample."""

from weakref import WeakKeyDictionary

import numpy as np
from sklearn.manifold import TSNE
from sklearn.utils.extmath import randomized_svd

from apl_gym.classes import Classes
from apl_gym.pool import Pool

ANCHORS = 1200
BACKDROP = 5000
_DIMENSIONS = 48
_NEIGHBOURS = 4
_NEARBY = 0.02  # of the map's width


class Projection:
    """A map of the unit square. It is made from features alone, and is the same in every episode on one pool."""

    def __init__(self, pool: Pool) -> None:
        rng = np.random.default_rng(0)
        rows = rng.choice(pool.size, min(pool.size, BACKDROP), replace=False)
        features = pool.reordered(np.arange(pool.size)).features(rows).cpu().numpy()
        self._mean = features.mean(axis=0)
        self._axes = randomized_svd(features[:ANCHORS] - self._mean, _DIMENSIONS, n_iter=2, random_state=0)[2].T
        self._anchors = self._reduced(features[:ANCHORS])
        self._places = _lay_out(self._anchors, rng)
        self.backdrop = self.place(features)

    def place(self, features: np.ndarray) -> np.ndarray:
        """(n, 2) for unit embeddings (n, D)."""
        points, anchors = self._reduced(features), self._anchors
        squares = (points**2).sum(axis=1)[:, None] - 2 * points @ anchors.T + (anchors**2).sum(axis=1)
        nearest = np.argpartition(squares, range(min(_NEIGHBOURS, len(anchors))), axis=1)[:, :_NEIGHBOURS]
        places = self._places[nearest]
        # A neighbour in another cluster must not drag the point into the empty space between the two.
        apart = ((places - places[:, :1]) ** 2).sum(axis=2) / _NEARBY**2
        weights = 1 / (np.take_along_axis(squares, nearest, axis=1).clip(min=1e-12) * (1 + apart))
        return (weights[:, :, None] * places).sum(axis=1) / weights.sum(axis=1, keepdims=True)

    def _reduced(self, features: np.ndarray) -> np.ndarray:
        return (features - self._mean).astype(np.float64) @ self._axes


def _lay_out(points: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    places = 1e-6 * rng.normal(size=(len(points), 2))  # parts rows that are equal
    places[:, : points.shape[1]] += points[:, :2]
    if len(points) > 10 and points.shape[1] > 2:
        start = 1e-4 * places / places[:, 0].std()
        perplexity = min(20, len(points) / 4)
        places = TSNE(perplexity=perplexity, init=start, max_iter=400, angle=0.8, random_state=0).fit_transform(points)
    middle = (places.min(axis=0) + places.max(axis=0)) / 2
    return 0.5 + (places - middle) / np.ptp(places, axis=0).clip(min=1e-3)


# An env's episodes each have a pool of their own, in another order, but one `Classes`.
_MADE: WeakKeyDictionary[Classes, Projection] = WeakKeyDictionary()


def projection_of(pool: Pool) -> Projection:
    if pool.classes not in _MADE:
        _MADE[pool.classes] = Projection(pool)
    return _MADE[pool.classes]
