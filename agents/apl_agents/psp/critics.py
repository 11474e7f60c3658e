"""The vectorised critics: a value for each row."""

import numpy as np
from torch import Tensor

from apl_agents.psp.networks import RowNetwork, Rows, uniform
from apl_agents.psp.settings import PSPSettings
from apl_gym.state import Task


class VCritic(RowNetwork):
    def __init__(self, task: Task, settings: PSPSettings, rng: np.random.Generator) -> None:
        super().__init__(task, settings, 1, rng)

    def forward(self, rows: Rows) -> Tensor:
        return self.rest(self.first(rows))[:, 0]


class QCritic(RowNetwork):
    """Its first layer has one more input than V's: the row's own score."""

    def __init__(self, task: Task, settings: PSPSettings, rng: np.random.Generator) -> None:
        super().__init__(task, settings, 1, rng)
        self.by_score = uniform(rng, 0.1, settings.hidden)

    def forward(self, rows: Rows, scores: Tensor) -> Tensor:
        return self.rest(self.first(rows).addr(scores, self.by_score))[:, 0]
