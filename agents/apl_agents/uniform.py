"""Random sampling, the control."""

import numpy as np

from apl_agents.agent import Agent
from apl_gym.state import State


class Random(Agent):
    """Weighs every row alike, and leaves the draw to the environment."""

    def weights(self, state: State) -> np.ndarray:
        return np.ones(len(state.indices))
