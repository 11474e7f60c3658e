"""What the shortlist knows of a candidate, and the rules that put candidates forward. It reads only the observation."""

from collections.abc import Callable, Iterator

import numpy as np
from scipy.special import entr

from apl_gym.state import State

_REFERENCES = 128


class Nominees:
    """Some of a state's `rows`, in random order. Each measure runs from 0 to 1, whatever K, D and n are."""

    MEASURES = ("doubt", "entropy", "novelty", "density", "rarity", "agreement")

    def __init__(self, state: State, rows: np.ndarray) -> None:
        probabilities, n_classes = state.probabilities[rows], state.probabilities.shape[1]
        self.predicted = probabilities.argmax(axis=1)
        second, first = np.partition(probabilities, -2, axis=1)[:, -2:].T
        self.doubt = 1 - first + second
        self.entropy = entr(probabilities).sum(axis=1) / np.log(n_classes)
        self.agreement = np.minimum(probabilities, state.zero_shot[rows]).sum(axis=1)
        self.counts = np.bincount(state.labels, minlength=n_classes)
        even = 1 + len(state.labels) / n_classes
        self.rarity = even / (even + 1 + self.counts[self.predicted])

        # Embeddings lie in a narrow cone, so cosines tell little until the mean is taken out.
        features = state.features[rows]
        mean = features.mean(axis=0)
        self.points = _unit(features - mean)
        self.novelty = 1 - (self.points @ _unit(state.labelled_features - mean).T).max(axis=1, initial=0)
        similar = (self.points @ self.points[:_REFERENCES].T).clip(min=0)
        np.fill_diagonal(similar, 0)
        crowding = (similar**2).sum(axis=1)
        self.density = crowding / (crowding.max() or 1)

    def table(self) -> np.ndarray:
        return np.column_stack([getattr(self, name) for name in self.MEASURES])


def _unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.sqrt(np.einsum("nd,nd->n", vectors, vectors)).clip(min=1e-6)[:, None]


def _highest(scores: np.ndarray) -> Iterator[int]:
    return iter(np.argsort(-scores, kind="stable").tolist())


def coverage(nominees: Nominees) -> Iterator[int]:
    """Dense places that are far from every label, and from this rule's earlier choices."""
    novelty, is_free = nominees.novelty, np.ones(len(nominees.points), bool)
    while is_free.any():
        yield (best := int(np.where(is_free, nominees.density * novelty, -1).argmax()))
        is_free[best] = False
        novelty = np.minimum(novelty, 1 - nominees.points @ nominees.points[best])


def balance(nominees: Nominees) -> Iterator[int]:
    """As PCB does: always a row predicted to be of the class with the fewest labels, earlier choices counted."""
    order = np.argsort(nominees.predicted, kind="stable")
    classes = nominees.predicted[order]
    counts = np.empty(len(order), np.int64)
    counts[order] = nominees.counts[classes] + np.arange(len(order)) - np.searchsorted(classes, classes)
    return _highest(-counts)


RULES: dict[str, Callable[[Nominees], Iterator[int]]] = {
    "margin": lambda nominees: _highest(nominees.doubt),
    "entropy": lambda nominees: _highest(nominees.entropy),
    "novelty": lambda nominees: _highest(nominees.novelty),
    "coverage": coverage,
    "balance": balance,
    "random": lambda nominees: iter(range(len(nominees.points))),
}
