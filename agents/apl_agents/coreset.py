"""The greedy core set (Sener and Savarese, 2018)."""

import numpy as np

from apl_agents.heuristic import Heuristic
from apl_agents.points import Points
from apl_gym.state import State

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
