"""The vectorised critics: a value for each row. A Q-critic reads the state once, and gives a function of the scores."""

from collections.abc import Callable

import numpy as np
from torch import Tensor

from apl_agents.psp.networks import RowNetwork, Rows, uniform
from apl_agents.psp.settings import PSPSettings
from apl_gym.state import Task


class VCritic(RowNetwork):
    def __init__(self, task: Task, settings: PSPSettings, rng: np.random.Generator) -> None:
        super().__init__(task, settings, 1, rng)

    def forward(self, rows: Rows) -> Tensor:
        return self.outputs(rows)[:, 0]


class LinearQCritic(RowNetwork):
    """Qᵢ = level(gᵢ) + slope(gᵢ)·uᵢ. The slope is all that the actor learns from, so it has an output of its own."""

    def __init__(self, task: Task, settings: PSPSettings, rng: np.random.Generator) -> None:
        super().__init__(task, settings, 2, rng)

    def forward(self, rows: Rows) -> Callable[[Tensor], Tensor]:
        level, slope = self.outputs(rows).unbind(dim=1)
        return lambda scores: level + slope * scores


class JointQCritic(RowNetwork):
    """The usual critic, whose first layer has one more input than V's: the row's own score."""

    def __init__(self, task: Task, settings: PSPSettings, rng: np.random.Generator) -> None:
        super().__init__(task, settings, 1, rng)
        self.by_score = uniform(rng, 0.1, settings.hidden)

    def forward(self, rows: Rows) -> Callable[[Tensor], Tensor]:
        first = self.first(rows)
        return lambda scores: self.rest(first.addr(scores, self.by_score))[:, 0]


Q_CRITICS = {"linear": LinearQCritic, "joint": JointQCritic}
