"""What the agents that follow a fixed rule share.

Random sampling, the control.

Entropy sampling (Holub et al., 2008).

Margin sampling.
"""

from abc import abstractmethod

import numpy as np
import torch
from torch import Tensor

from apl_agents.base import Agent, as_tensor
from apl_gym.core.state import State


class Heuristic(Agent):
    """Picks its rows outright, once something is labelled."""

    def weights(self, state: State) -> np.ndarray:
        rows = len(state.indices)
        if len(state.labels) == 0 or state.query_size >= rows:
            # The environment then draws the first query, so its seed makes that the same for every heuristic.
            return np.ones(rows)
        return selecting(self.select(state, int(state.query_size)), rows)

    @abstractmethod
    def select(self, state: State, count: int) -> np.ndarray:
        """`count` distinct positions among the state's rows, which number more than `count`."""


def selecting(positions: np.ndarray, rows: int) -> np.ndarray:
    """The weights that make the environment label exactly `positions`."""
    weights = np.zeros(rows)
    weights[positions] = 1
    return weights


def filled_up(picked: np.ndarray, count: int, rows: int, rng: np.random.Generator) -> np.ndarray:
    """`picked`, and then other positions at random, up to `count`."""
    return np.concatenate([picked, rng.choice(np.delete(np.arange(rows), picked), count - len(picked), replace=False)])


def highest(scores: Tensor, count: int) -> np.ndarray:
    return scores.topk(count).indices.cpu().numpy()


class Random(Agent):
    """Weighs every row alike, and leaves the draw to the environment."""

    def weights(self, state: State) -> np.ndarray:
        return np.ones(len(state.indices))


class Entropy(Heuristic):
    """Picks the rows whose predictions have the most entropy."""

    def select(self, state: State, count: int) -> np.ndarray:
        probabilities = as_tensor(state.probabilities, self.task.device)
        # The floor makes 0·log 0 zero. torch.special.entr does that too, but is not vectorised.
        logs = probabilities.clamp_min(torch.finfo(torch.float32).tiny).log_()
        return highest(-logs.mul_(probabilities).sum(dim=1), count)


class Margin(Heuristic):
    """Picks the rows whose two likeliest classes are closest."""

    def select(self, state: State, count: int) -> np.ndarray:
        likeliest = as_tensor(state.probabilities, self.task.device).topk(min(2, self.task.n_classes), dim=1).values
        return highest(likeliest[:, -1] - likeliest[:, 0], count)
