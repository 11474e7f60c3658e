"""Policy gradients with parameter-based exploration (PGPE; Sehnke et al., 2010), for the linear form of `learned`.

An episode is played greedily with perturbed weights. Several perturbations play the same task, and the weights move
towards those that did better there, so a task's own difficulty cancels.
"""

import dataclasses
from typing import Any, Literal

import numpy as np
import torch
from pydantic import PositiveFloat, PositiveInt
from pydantic.dataclasses import dataclass
from tianshou.algorithm.algorithm_base import OnPolicyAlgorithm, TrainingStats
from tianshou.algorithm.optim import TorchOptimizerFactory
from tianshou.data import Batch
from typing_extensions import override

from apl_agents.base import states_of
from apl_agents.learned.linear import UNITS, LinearPolicy
from apl_agents.settings import LearnedSettings
from apl_gym.config.overrides import CHECKED
from apl_gym.core.state import Task
from apl_gym.errors import InputError

WEIGHT_SCALES = np.outer([1, 1, 0.5], list(UNITS.values())).astype(np.float32)
"""The size of a change that matters in each weight. The search works on the weights divided by these."""


@dataclass(frozen=True, kw_only=True, config=CHECKED)
class PGPESettings(LearnedSettings):
    """How `apl train` trains the linear form of `learned`. Give them as `--set learned.NAME=VALUE`.

    Training starts from the weights in `checkpoint`, or by default from those that pick as `herding` does.
    """

    algorithm: Literal["linear"] = "linear"
    """What chooses this form."""
    tasks_per_update: PositiveInt = 8
    """The tasks that are drawn for each update."""
    pairs_per_task: PositiveInt = 2
    """The pairs of episodes on each task. A pair is played with a perturbation and its opposite."""
    exploration: PositiveFloat = 1.0
    """The perturbations' standard deviation, relative to each weight's own scale."""
    learning_rate: PositiveFloat = 0.8
    """The step size of SGD on the scaled weights."""


class PGPEPolicy(LinearPolicy):
    """The linear policy in training, which explores by perturbing its weights.

    In a `Collector` it plays perturbations of `centre`. Each run of `2 * pairs_per_task` envs must then hold one task,
    and each env must play one episode per collection. Elsewhere it plays `table`.

    Attributes:
        centre: The mean of the search distribution, divided by `WEIGHT_SCALES`.
        table: The average of the centres so far, as the agent's weights.
    """

    settings: PGPESettings

    def __init__(self, task: Task, seed: int | None = None, **settings: Any) -> None:
        super().__init__(task, seed, **settings)
        self.centre = torch.nn.Parameter(torch.from_numpy(self.table / WEIGHT_SCALES))

    @classmethod
    @override
    def default_settings(cls, task: Task) -> PGPESettings:
        return PGPESettings()

    def forward(self, batch: Batch, state: Any = None, **kwargs: Any) -> Batch:
        """Act in each env with that episode's perturbed weights.

        The noise is drawn at an episode's first step and kept as its hidden `state`, which the `Collector` stores and
        hands back at each later step.
        """
        noise = state  # (envs, stages, features)
        if noise is None:
            half = self.rng.standard_normal((len(batch.obs) // 2, *WEIGHT_SCALES.shape), np.float32)
            noise = np.stack([half, -half], axis=1).reshape(-1, *WEIGHT_SCALES.shape)
        tables = (self.centre.detach().numpy() + self.settings.exploration * noise) * WEIGHT_SCALES
        actions = [
            self._by_pool_id(self.weights_with(table, observed), observed)
            for table, observed in zip(tables, states_of(batch.obs), strict=True)
        ]
        return Batch(act=np.stack(actions), state=noise)


def episode_return(rewards: np.ndarray) -> float:
    """Return the mean score over an episode's rounds, less the score at its start. Rewards are gains in that score."""
    return float(np.cumsum(rewards).mean())


def advantages(returns: np.ndarray) -> np.ndarray:
    """Standardise returns of shape `(tasks, episodes)` within each task, so that easy and hard tasks weigh alike."""
    return (returns - returns.mean(axis=1, keepdims=True)) / (returns.std(axis=1, keepdims=True) + 1e-6)


@dataclasses.dataclass(kw_only=True)
class PGPEStats(TrainingStats):
    """What an update logs: the returns' standard deviation within a task, and the gradient's norm."""

    return_spread: float
    gradient_norm: float


class PGPE(OnPolicyAlgorithm[PGPEPolicy]):
    """Move the policy's centre towards the perturbations that beat the others on their task."""

    def __init__(self, *, policy: PGPEPolicy) -> None:
        super().__init__(policy=policy)
        self.optimiser = self._create_optimizer(
            policy, TorchOptimizerFactory(torch.optim.SGD, lr=policy.settings.learning_rate)
        )
        self.updates = 0

    def _update_with_batch(self, batch: Any, batch_size: int | None, repeat: int) -> PGPEStats:
        """Take one gradient step. `batch` holds whole episodes, in the order of their envs."""
        if not np.isfinite(batch.rew).all():
            raise InputError("A reward is NaN or infinite, which would ruin the weights.")
        policy, ends = self.policy, np.flatnonzero(batch.done)
        returns = np.array([episode_return(rewards) for rewards in np.split(batch.rew, ends[:-1] + 1)])
        returns = returns.reshape(-1, 2 * policy.settings.pairs_per_task)  # (tasks, episodes)
        noise = batch.policy.hidden_state[ends]  # (tasks * episodes, stages, features)
        gradient = np.tensordot(advantages(returns).ravel(), noise, axes=1) / len(ends)
        loss = -(policy.centre * torch.from_numpy(gradient).float()).sum() * policy.settings.exploration
        self.optimiser.step(loss)
        self.updates += 1
        # The centre wanders with the noise. Its average, with later updates counting more, does not.
        policy.table += (policy.centre.detach().numpy() * WEIGHT_SCALES - policy.table) * (3 / (self.updates + 2))
        return PGPEStats(return_spread=float(returns.std(axis=1).mean()), gradient_norm=float(np.linalg.norm(gradient)))
