"""Policy gradients with parameter-based exploration (PGPE; Sehnke et al., 2010), as a Tianshou algorithm.

An episode is played greedily with perturbed weights. Several perturbations play the same task, and the weights move
towards those that did better there, so a task's own difficulty cancels.
"""

from dataclasses import dataclass as plain_dataclass
from typing import Any

import numpy as np
import torch
from pydantic import PositiveFloat, PositiveInt
from pydantic.dataclasses import dataclass
from tianshou.algorithm.algorithm_base import OnPolicyAlgorithm, TrainingStats
from tianshou.algorithm.optim import TorchOptimizerFactory
from tianshou.data import Batch

from apl_agents.base import states_of
from apl_agents.heuristics.herding import HerdingSettings
from apl_agents.learned import policy as weights_file
from apl_agents.learned.policy import UNITS, Learned, LearnedSettings, like_herding
from apl_gym.config.overrides import CHECKED
from apl_gym.core.state import Task
from apl_gym.errors import InputError

UNIT_TABLE = np.outer([1, 1, 0.5], list(UNITS.values())).astype(np.float32)


@dataclass(frozen=True, kw_only=True, config=CHECKED)
class SearchSettings(LearnedSettings):
    """`checkpoint` is where the search starts; by default, at `herding`."""

    tasks_per_update: PositiveInt = 8
    pairs_per_task: PositiveInt = 2
    """Each pair is a perturbation and its opposite."""
    exploration: PositiveFloat = 1.0
    """The perturbations' standard deviation, in each weight's own unit."""
    learning_rate: PositiveFloat = 0.8


class Explorer(Learned):
    """In a `Collector` it perturbs `centre`; elsewhere it plays `table`, the average of the centres so far.

    Each run of `2 * pairs_per_task` envs must hold one task, and each env must play one episode a collection.
    """

    settings: SearchSettings

    def __init__(self, task: Task, seed: int | None = None, **settings: Any) -> None:
        super().__init__(task, seed, **settings)
        self.centre = torch.nn.Parameter(torch.from_numpy(self.table / UNIT_TABLE))  # in units

    @classmethod
    def default_settings(cls, task: Task) -> SearchSettings:
        return SearchSettings()

    def forward(self, batch: Batch, state: Any = None, **kwargs: Any) -> Batch:
        """An episode's noise is its hidden state, which the `Collector` hands back at each step and stores."""
        if state is None:
            half = self.rng.standard_normal((len(batch.obs) // 2, *UNIT_TABLE.shape), np.float32)
            state = np.stack([half, -half], axis=1).reshape(-1, *UNIT_TABLE.shape)
        tables = (self.centre.detach().numpy() + self.settings.exploration * state) * UNIT_TABLE
        seen = zip(tables, states_of(batch.obs), strict=True)
        actions = [self._by_pool_id(self.weights_with(table, observed), observed) for table, observed in seen]
        return Batch(act=np.stack(actions), state=state)

    def _first_table(self) -> np.ndarray:
        start = self.settings.checkpoint
        return like_herding(HerdingSettings()) if start is None else weights_file.read(start)


def area_gained(rewards: np.ndarray) -> float:
    """Rewards are gains in a score, so this is the mean score over the rounds, less the score at the start."""
    return float(np.cumsum(rewards).mean())


def advantages(returns: np.ndarray) -> np.ndarray:
    """(tasks, episodes), standardised within each task, so that an easy task has as much say as a hard one."""
    return (returns - returns.mean(axis=1, keepdims=True)) / (returns.std(axis=1, keepdims=True) + 1e-6)


@plain_dataclass(kw_only=True)
class SearchStats(TrainingStats):
    return_spread: float
    gradient_norm: float


class PGPE(OnPolicyAlgorithm[Explorer]):
    def __init__(self, *, policy: Explorer) -> None:
        super().__init__(policy=policy)
        self.optimiser = self._create_optimizer(
            policy, TorchOptimizerFactory(torch.optim.SGD, lr=policy.settings.learning_rate)
        )
        self.updates = 0

    def _update_with_batch(self, batch: Any, batch_size: int | None, repeat: int) -> SearchStats:
        """`batch` has whole episodes, in the order of their envs."""
        policy, ends = self.policy, np.flatnonzero(batch.done)
        if not np.isfinite(batch.rew).all():
            raise InputError("A reward is NaN or infinite, which would ruin the weights.")
        returns = np.array([area_gained(rewards) for rewards in np.split(batch.rew, ends[:-1] + 1)])
        returns = returns.reshape(-1, 2 * policy.settings.pairs_per_task)
        gradient = np.tensordot(advantages(returns).ravel(), batch.policy.hidden_state[ends], axes=1) / len(ends)
        self.optimiser.step(-(policy.centre * torch.from_numpy(gradient).float()).sum() * policy.settings.exploration)
        self.updates += 1
        # The centre wanders with the noise. Its average, with later updates counting more, does not.
        policy.table += (policy.centre.detach().numpy() * UNIT_TABLE - policy.table) * (3 / (self.updates + 2))
        spread = float(returns.std(axis=1).mean())
        return SearchStats(return_spread=spread, gradient_norm=float(np.linalg.norm(gradient)))
