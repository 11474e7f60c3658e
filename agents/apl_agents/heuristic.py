"""What the agents that follow a fixed rule share."""

from abc import abstractmethod

import numpy as np
from torch import Tensor

from apl_agents.agent import Agent
from apl_gym.state import State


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
