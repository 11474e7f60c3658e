"""Margin sampling."""

import numpy as np

from apl_agents.heuristic import Heuristic, highest
from apl_agents.tensors import as_tensor
from apl_gym.state import State


class Margin(Heuristic):
    """Picks the rows whose two likeliest classes are closest."""

    def select(self, state: State, count: int) -> np.ndarray:
        likeliest = as_tensor(state.probabilities, self.task.device).topk(min(2, self.task.n_classes), dim=1).values
        return highest(likeliest[:, -1] - likeliest[:, 0], count)
