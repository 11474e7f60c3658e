"""Agents that pick a spread of candidates: BADGE and the greedy core set."""

from typing import Self

import numpy as np
import torch
from torch import Tensor
from typing_extensions import override

from apl_agents.base import as_tensor, dot_few_rows
from apl_agents.heuristics.simple import Heuristic, fill_at_random
from apl_gym.core.state import State

ROUNDING = 1e-5  # this share of the squared norms is float32 noise, and is taken off so that copies lie at 0
BLOCK = 2048  # rows, and centres, in one table of distances
MAX_TRIALS = 256  # k-means++ draws that are tried between two passes over the pool
SHORTLIST = 256  # points that farthest-first keeps up to date between two passes over the pool


class Points:
    """Points that are outer products of factors, with distances that never form the products.

    Point i is the outer product of row i of each factor, so ⟨r ⊗ f, r′ ⊗ f′⟩ = ⟨r, r′⟩·⟨f, f′⟩. With one factor, the
    points are its rows.
    """

    def __init__(self, factors: list[Tensor], squared_norms: Tensor) -> None:
        self.factors, self.squared_norms = factors, squared_norms

    @classmethod
    def of(cls, *arrays: np.ndarray, device: str) -> Self:
        """Create the points from factors that each have n rows."""
        factors = [as_tensor(array, device) for array in arrays]
        return cls(factors, torch.stack([torch.linalg.vector_norm(f, dim=1) for f in factors]).prod(dim=0).square())

    def __len__(self) -> int:
        return len(self.squared_norms)

    def __getitem__(self, rows: slice | np.ndarray | list[int]) -> "Points":
        index = rows if isinstance(rows, slice) else torch.as_tensor(rows).to(self.squared_norms.device)
        return Points([factor[index] for factor in self.factors], self.squared_norms[index])

    def pairwise_distances(self) -> np.ndarray:
        """Compute the squared distance between every two points, shape `(n, n)`."""
        return self._squared_distances(self).clamp_min_(0).cpu().numpy()

    def distances_to_nearest(self, centres: "Points") -> np.ndarray:
        """Compute each point's squared distance from the nearest of `centres`, shape `(n,)`."""
        nearest = [
            torch.stack([rows._squared_distances(some).amin(dim=1) for some in centres._blocks()]).amin(dim=0)
            for rows in self._blocks()
        ]
        return torch.cat(nearest).clamp_min_(0).cpu().double().numpy()

    def _blocks(self) -> list["Points"]:
        return [self[start : start + BLOCK] for start in range(0, len(self), BLOCK)]

    def _squared_distances(self, other: "Points") -> Tensor:
        table, *others = map(dot_few_rows, self.factors, other.factors)
        for products in others:
            table *= products
        table.mul_(-2).add_(self.squared_norms[:, None], alpha=1 - ROUNDING)
        return table.add_(other.squared_norms, alpha=1 - ROUNDING)


class Badge(Heuristic):
    """BADGE (Ash et al., 2020): k-means++ seeding on the gradient embeddings.

    It starts at the largest gradient, and draws each next candidate in proportion to its squared distance from the
    nearest one picked.
    """

    slower_for_larger_queries = True

    @override
    def select(self, state: State, count: int) -> np.ndarray:
        gradients = Points.of(state.residuals, state.features, device=self.task.device)
        return kmeans_seeds(gradients, int(gradients.squared_norms.argmax()), count, self.rng)


class Coreset(Heuristic):
    """The greedy core set (Sener and Savarese, 2018), on the image embeddings.

    Each pick is the candidate that lies farthest from all that is labelled, known to be junk, or picked.
    """

    slower_for_larger_queries = True

    @override
    def select(self, state: State, count: int) -> np.ndarray:
        points = Points.of(state.features, device=self.task.device)
        return farthest_first(points, Points.of(state.asked_features, device=self.task.device), count)


def kmeans_seeds(points: Points, first: int, count: int, rng: np.random.Generator) -> np.ndarray:
    """Draw `count` distinct points by k-means++, starting at the position `first`, and return their positions."""
    picked = [first]
    newest, distances = picked.copy(), np.full(len(points), np.inf)
    while len(picked) < count:
        np.minimum(distances, points.distances_to_nearest(points[newest]), out=distances)
        distances[newest] = 0
        if not distances.any():  # every row left repeats one that is picked
            return fill_at_random(np.array(picked), count, len(points), rng)
        newest = _next_seeds(points, distances, count - len(picked), rng)
        picked += newest
    return np.array(picked)


def _next_seeds(points: Points, distances: np.ndarray, most: int, rng: np.random.Generator) -> list[int]:
    """Make between one and `most` draws of k-means++, exactly, without a pass over the pool for each.

    This is rejection sampling. A pick can only shorten distances, so points are tried in proportion to the old
    `distances`, and each is accepted with the ratio of its current distance to its old one.
    """
    trials = rng.choice(len(distances), min(2 * most, MAX_TRIALS), p=distances / distances.sum())
    pairwise, current = points[trials].pairwise_distances(), distances[trials]
    accepted: list[int] = []
    for turn, threshold in enumerate(rng.random(len(trials)) * current):
        if len(accepted) < most and current[turn] >= threshold and trials[turn] not in accepted:
            accepted.append(int(trials[turn]))
            np.minimum(current, pairwise[turn], out=current)
    return accepted


def farthest_first(points: Points, centres: Points, count: int) -> np.ndarray:
    """Return the positions of `count` points, each the farthest from `centres` and from the points before it."""
    picked: list[int] = []
    distances = np.full(len(points), np.inf)
    while len(picked) < count:
        np.minimum(distances, points.distances_to_nearest(centres), out=distances)
        newest = _next_farthest(points, distances, count - len(picked))
        distances[newest] = -np.inf  # among identical points, 0 could be the farthest again
        centres = points[newest]
        picked += newest
    return np.array(picked)


def _next_farthest(points: Points, distances: np.ndarray, most: int) -> list[int]:
    """Make up to `most` exact picks from a shortlist of the farthest points: a pick can only shorten distances."""
    size = min(SHORTLIST, len(distances))
    shortlist = np.argpartition(distances, -size)[-size:]
    pairwise, current = points[shortlist].pairwise_distances(), distances[shortlist]
    floor = max(current.min(), 0)  # no row outside lies farther
    picked: list[int] = []
    while len(picked) < most and current[best := current.argmax()] >= floor:
        picked.append(int(shortlist[best]))
        np.minimum(current, pairwise[best], out=current)
        current[best] = -np.inf
    return picked
