"""The policy π: a Gaussian score for each row, whose softmax is the action."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from apl_agents.psp.networks import RowNetwork, Rows
from apl_agents.psp.settings import PSPSettings
from apl_gym.core.state import Task

LOG_STD_RANGE = (-5.0, 2.0)
LOWEST_SCORE = -80.0  # below the best; a float32 action cannot hold a much smaller ratio


class Draw(NamedTuple):
    scores: Tensor  # u, (n,)
    log_pi: Tensor  # ()


class Actor(RowNetwork):
    def __init__(self, task: Task, settings: PSPSettings, rng: np.random.Generator) -> None:
        super().__init__(task, settings, 2, rng)

    def forward(self, rows: Rows) -> tuple[Tensor, Tensor]:
        """μ and log σ, each (n,)."""
        mean, log_std = self.outputs(rows).unbind(dim=1)
        return mean, log_std.clamp(*LOG_STD_RANGE)

    def sample(self, rows: Rows, rng: np.random.Generator) -> Draw:
        mean, log_std = self(rows)
        noise = torch.from_numpy(rng.standard_normal(len(mean), np.float32)).to(mean)
        return Draw(reparameterise(mean, log_std, noise), log_probability(log_std, noise))


def reparameterise(mean: Tensor, log_std: Tensor, noise: Tensor) -> Tensor:
    """Eq. 11: u = μ + ε·σ."""
    return mean + noise * log_std.exp()


def log_probability(log_std: Tensor, noise: Tensor) -> Tensor:
    """log π of eq. 11's draw, as the mean over rows: a sum would swamp the mean Q of eq. 12."""
    return (-0.5 * noise.square() - log_std).mean() - 0.5 * math.log(2 * math.pi)


def log_prior(scores: Tensor) -> Tensor:
    """The same mean for u ~ N(0, 1). Taken from log π, it turns the entropy, which has no maximum, into a KL."""
    return log_probability(torch.zeros_like(scores), scores)


def centred(scores: Tensor) -> Tensor:
    """What Q sees of u. A softmax ignores any shift, so this is the same for u and for the log of its action."""
    relative = (scores - scores.max()).clamp_min(LOWEST_SCORE)
    return relative - relative.mean()
