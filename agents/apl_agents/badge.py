"""BADGE (Ash et al., 2020): k-means++ seeding on gradient embeddings."""

import numpy as np

from apl_agents.heuristic import Heuristic, filled_up
from apl_agents.points import Points
from apl_gym.state import State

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
