"""Entropy sampling (Holub et al., 2008)."""

import numpy as np
import torch

from apl_agents.heuristic import Heuristic, highest
from apl_agents.tensors import as_tensor
from apl_gym.state import State


class Entropy(Heuristic):
    """Picks the rows whose predictions have the most entropy."""

    def select(self, state: State, count: int) -> np.ndarray:
        probabilities = as_tensor(state.probabilities, self.task.device)
        # The floor makes 0·log 0 zero. torch.special.entr does that too, but is not vectorised.
        logs = probabilities.clamp_min(torch.finfo(torch.float32).tiny).log_()
        return highest(-logs.mul_(probabilities).sum(dim=1), count)
