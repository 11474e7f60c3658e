"""From this folder: apl compare --agents own_agent:Disagreement,own_agent:Disagreement_pcb,random --learner residual"""

import numpy as np

import apl_agents


class Disagreement(apl_agents.Agent):
    """Asks about the images on which the classifier has moved furthest from the zero-shot model."""

    def weights(self, state):
        if len(state.labels) == 0:
            return np.ones(len(state.indices))  # nothing has moved yet, so let the environment draw
        moved = np.abs(state.probabilities - state.zero_shot).sum(axis=1)
        weights = np.zeros(len(moved))
        weights[np.argsort(-moved)[: state.query_size]] = 1  # exactly query_size weights select those rows
        return weights
