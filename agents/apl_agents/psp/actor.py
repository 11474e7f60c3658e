"""PSP's policy π: a Gaussian score for each candidate. The action is the softmax of the scores."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from apl_agents.base import Agent
from apl_agents.psp.networks import RowNetwork, Rows
from apl_agents.settings import PSPSettings
from apl_gym.core.state import Task

LOG_STD_RANGE = (-5.0, 2.0)
LOWEST_SCORE = -80.0  # relative to the highest; a float32 action cannot hold a much smaller ratio


class Sample(NamedTuple):
    """Scores drawn from the policy, with their log-probability."""

    scores: Tensor  # u, (n,)
    log_pi: Tensor  # ()


class Actor(RowNetwork):
    """The network that gives the mean and the spread of each candidate's score."""

    def __init__(self, task: Task, settings: PSPSettings, rng: np.random.Generator) -> None:
        super().__init__(task, settings, 2, rng)

    def forward(self, rows: Rows) -> tuple[Tensor, Tensor]:
        """Compute μ and log σ, each of shape `(n,)`."""
        mean, log_std = self.outputs(rows).unbind(dim=1)
        return mean, log_std.clamp(*LOG_STD_RANGE)

    def sample(self, rows: Rows, rng: np.random.Generator) -> Sample:
        """Draw a score for each candidate, differentiably."""
        mean, log_std = self(rows)
        noise = torch.from_numpy(rng.standard_normal(len(mean), np.float32)).to(mean)
        return Sample(reparameterise(mean, log_std, noise), log_probability(log_std, noise))


class ActorAgent(Agent):
    """An agent that acts through an `Actor`: what `VectorisedSAC` needs of the policy that it trains."""

    actor: Actor
    settings: PSPSettings


def reparameterise(mean: Tensor, log_std: Tensor, noise: Tensor) -> Tensor:
    """Compute the scores u = μ + ε·σ (eq. 11)."""
    return mean + noise * log_std.exp()


def log_probability(log_std: Tensor, noise: Tensor) -> Tensor:
    """Compute log π of eq. 11's draw, as the mean over candidates: a sum would swamp the mean Q of eq. 12."""
    return (-0.5 * noise.square() - log_std).mean() - 0.5 * math.log(2 * math.pi)


def log_prior(scores: Tensor) -> Tensor:
    """Compute the mean log-probability of the scores under N(0, 1).

    Subtracted from log π, it turns the entropy, which has no maximum, into a KL divergence.
    """
    return log_probability(torch.zeros_like(scores), scores)


def centre_scores(scores: Tensor) -> Tensor:
    """Centre the scores, as Q sees them.

    A softmax ignores a shift, so the result is the same for the scores and for the logarithm of their action.
    """
    relative = (scores - scores.max()).clamp_min(LOWEST_SCORE)
    return relative - relative.mean()
