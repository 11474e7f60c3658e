"""The greedy core set (Sener and Savarese, 2018)."""

import numpy as np
import torch
from torch import Tensor

from apl_agents.heuristic import Heuristic, as_tensor
from apl_gym.hardware import dot_rows
from apl_gym.state import State

CENTRES_AT_ONCE = 256  # bounds the table of similarities


class Coreset(Heuristic):
    """Picks, again and again, the row that is farthest from all that is labelled or picked."""

    def select(self, state: State, count: int) -> np.ndarray:
        features = as_tensor(state.features, self.task.device)
        return farthest_first(features, as_tensor(state.labelled_features, self.task.device), count)


def farthest_first(points: Tensor, centres: Tensor, count: int) -> np.ndarray:
    """The positions of `count` points, each the farthest from `centres` and the points before it."""
    squared_norms = torch.linalg.vector_norm(points, dim=1).square()

    def squared_distance_to_nearest(others: Tensor) -> Tensor:
        return squared_norms + dot_rows(points, others).mul_(-2).add_(others.square().sum(dim=1)).amin(dim=1)

    distances = torch.full_like(squared_norms, torch.inf)
    for some in centres.split(CENTRES_AT_ONCE):
        distances = distances.minimum(squared_distance_to_nearest(some))
    picked = np.empty(count, np.int64)
    for turn in range(count):
        picked[turn] = position = int(distances.argmax())
        distances = distances.minimum(squared_distance_to_nearest(points[position, None]))
        distances[position] = -torch.inf  # among identical points, rounding could make it the farthest again
    return picked
