"""The greedy core set (Sener and Savarese, 2018)."""

import numpy as np
import torch
from torch import Tensor

from apl_agents.heuristic import Heuristic
from apl_agents.tensors import as_tensor, dot_with_row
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
    distances = torch.full_like(squared_norms, torch.inf)
    for some in centres.split(CENTRES_AT_ONCE):
        nearest = dot_rows(points, some).mul_(-2).add_(some.square().sum(dim=1)).amin(dim=1)
        distances = distances.minimum(squared_norms + nearest)
    picked = np.empty(count, np.int64)
    for turn in range(count):
        picked[turn] = position = int(distances.argmax())
        distances = distances.minimum(squared_norms + squared_norms[position] - 2 * dot_with_row(points, position))
        distances[position] = -torch.inf  # among identical points, rounding could make it the farthest again
    return picked
