"""Squared distances between rows that are outer products, without forming the products.

BADGE (Ash et al., 2020): k-means++ seeding on gradient embeddings.

The greedy core set (Sener and Savarese, 2018).
"""

from typing import Self

import numpy as np
import torch
from torch import Tensor

from apl_agents.base import as_tensor, dot_few_rows
from apl_agents.heuristics.simple import Heuristic, filled_up
from apl_gym.core.state import State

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


MOST_TRIALS = 256  # between two passes over the pool


class Badge(Heuristic):
    """Starts at the largest gradient, then draws each row in proportion to its squared distance from those picked."""

    slower_for_larger_queries = True

    def select(self, state: State, count: int) -> np.ndarray:
        gradients = Points.of(state.residuals, state.features, device=self.task.device)
        return kmeans_seeds(gradients, int(gradients.squared_norms.argmax()), count, self.rng)


def kmeans_seeds(points: Points, first: int, count: int, rng: np.random.Generator) -> np.ndarray:
    """The positions of `count` distinct rows by k-means++, from `first`."""
    picked = [first]
    newest, distances = picked.copy(), np.full(len(points), np.inf)
    while len(picked) < count:
        np.minimum(distances, points.to_nearest(points[newest]), out=distances)
        distances[newest] = 0
        if not distances.any():  # every row left repeats one that is picked
            return filled_up(np.array(picked), count, len(points), rng)
        newest = next_seeds(points, distances, count - len(picked), rng)
        picked += newest
    return np.array(picked)


def next_seeds(points: Points, distances: np.ndarray, most: int, rng: np.random.Generator) -> list[int]:
    """One or more draws of k-means++, exactly, without a pass over the pool for each.

    A pick can only shorten distances. So rows are tried in proportion to the old `distances`, and each is accepted
    with the ratio of its present distance to its old one: rejection sampling.
    """
    trials = rng.choice(len(distances), min(2 * most, MOST_TRIALS), p=distances / distances.sum())
    between, present = points[trials].between(), distances[trials]
    accepted: list[int] = []
    for turn, threshold in enumerate(rng.random(len(trials)) * present):
        if len(accepted) < most and present[turn] >= threshold and trials[turn] not in accepted:
            accepted.append(int(trials[turn]))
            np.minimum(present, between[turn], out=present)
    return accepted


SHORTLIST = 256  # rows that are kept up to date between two passes over the pool


class Coreset(Heuristic):
    """Picks, again and again, the row that is farthest from all that is labelled or picked."""

    slower_for_larger_queries = True

    def select(self, state: State, count: int) -> np.ndarray:
        points = Points.of(state.features, device=self.task.device)
        return farthest_first(points, Points.of(state.labelled_features, device=self.task.device), count)


def farthest_first(points: Points, centres: Points, count: int) -> np.ndarray:
    """The positions of `count` points, each the farthest from `centres` and the points before it."""
    picked: list[int] = []
    distances = np.full(len(points), np.inf)
    while len(picked) < count:
        np.minimum(distances, points.to_nearest(centres), out=distances)
        newest = _next_farthest(points, distances, count - len(picked))
        distances[newest] = -np.inf  # among identical points, 0 could be the farthest again
        centres = points[newest]
        picked += newest
    return np.array(picked)


def _next_farthest(points: Points, distances: np.ndarray, most: int) -> list[int]:
    """A pick can only shorten distances, so a shortlist of the farthest rows gives several picks, exactly."""
    size = min(SHORTLIST, len(distances))
    shortlist = np.argpartition(distances, -size)[-size:]
    between, present = points[shortlist].between(), distances[shortlist]
    floor = max(present.min(), 0)  # no row outside lies farther
    picked: list[int] = []
    while len(picked) < most and present[best := present.argmax()] >= floor:
        picked.append(int(shortlist[best]))
        np.minimum(present, between[best], out=present)
        present[best] = -np.inf
    return picked
