"""The base class of the heuristics, and the simplest ones: random, entropy and margin sampling."""

from abc import abstractmethod

import numpy as np
import torch
from torch import Tensor
from typing_extensions import override

from apl_agents.base import Agent, as_tensor
from apl_gym.core.state import State


class Heuristic(Agent):
    """An agent that picks its query outright. Until it has had an answer, it leaves the draw to the environment."""

    reads_junk = True

    @override
    def weights(self, state: State) -> np.ndarray:
        size = len(state.indices)
        if len(state.labels) + len(state.junk_indices) == 0 or state.query_size >= size:
            # The environment then draws the first query, so its seed makes that the same for every heuristic.
            return np.ones(size)
        return selection_weights(self.select(state, int(state.query_size)), size)

    @abstractmethod
    def select(self, state: State, count: int) -> np.ndarray:
        """Pick `count` distinct positions, given a state with labels or junk, and more than `count` candidates."""


class Random(Agent):
    """Random sampling, the control: it weighs all candidates alike, and the environment draws."""

    reads_junk = True

    @override
    def weights(self, state: State) -> np.ndarray:
        return np.ones(len(state.indices))


class Entropy(Heuristic):
    """Entropy sampling (Holub et al., 2008): it picks the candidates whose predictions have the most entropy."""

    @override
    def select(self, state: State, count: int) -> np.ndarray:
        probabilities = as_tensor(state.probabilities, self.task.device)
        # The floor makes 0·log 0 zero. torch.special.entr does that too, but is not vectorised.
        logs = probabilities.clamp_min(torch.finfo(torch.float32).tiny).log_()
        return top_positions(-logs.mul_(probabilities).sum(dim=1), count)


class Margin(Heuristic):
    """Margin sampling: it picks the candidates whose two likeliest classes are closest."""

    @override
    def select(self, state: State, count: int) -> np.ndarray:
        likeliest = as_tensor(state.probabilities, self.task.device).topk(min(2, self.task.n_classes), dim=1).values
        return top_positions(likeliest[:, -1] - likeliest[:, 0], count)


def selection_weights(positions: np.ndarray, size: int) -> np.ndarray:
    """Return the `size` weights that make the environment label exactly the candidates at `positions`."""
    weights = np.zeros(size)
    weights[positions] = 1
    return weights


def fill_at_random(picked: np.ndarray, count: int, size: int, rng: np.random.Generator) -> np.ndarray:
    """Extend the positions `picked` to `count`, with random others below `size`."""
    return np.concatenate([picked, rng.choice(np.delete(np.arange(size), picked), count - len(picked), replace=False)])


def top_positions(scores: Tensor, count: int) -> np.ndarray:
    """Return the positions of the `count` highest scores."""
    return scores.topk(count).indices.cpu().numpy()
