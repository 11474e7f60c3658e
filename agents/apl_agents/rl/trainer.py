"""Trainers, which collect episodes on sampled tasks and update an agent from them.

`Trainer` is what `apl train` needs of one. Those here play single environments through Tianshou's `Collector`, and
`per_candidate.CandidateTrainer` plays batches of tasks.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import torch
from tianshou.algorithm.algorithm_base import Algorithm, TrainingStats
from tianshou.data import Collector, VectorReplayBuffer
from tianshou.env import DummyVectorEnv
from tianshou.utils.torch_utils import policy_within_training_step
from typing_extensions import override

from apl_agents.base import Agent, for_tianshou
from apl_agents.learned.linear import load_weights, save_weights
from apl_agents.psp.agent import PSP
from apl_agents.psp.checkpoint import network_settings
from apl_agents.rl.pgpe import PGPE, PGPEPolicy
from apl_gym.errors import InputError
from apl_gym.utils.determinism import deterministic_cuda
from apl_gym.wrappers.task_sampler import TaskSampler

PSP_TASKS = 2  # in each update


def derive_seed(*keys: int) -> int:
    """Hash some integers into one 63-bit seed."""
    return int(np.random.SeedSequence(keys).generate_state(1, np.uint64)[0] >> np.uint64(1))


def check_reward(sampler: TaskSampler) -> None:
    """Refuse a reward that cannot be read as the gain in a score."""
    if sampler.settings.reward == "hybrid":
        raise InputError("The hybrid reward says nothing of which labels help. Use accuracy or likelihood.")


class SeedOffsetWrapper(gym.Wrapper):
    """Derive a sub-environment's reset seed from the collector's shared seed and its index.

    Sub-environments with the same `index` draw the same task. Each plays one episode per seed: the collector resets
    twice more, with no step after, and those resets are not passed on. `info` is dropped too. Together they would
    take a quarter of the time.
    """

    def __init__(self, env: gym.Env, index: int) -> None:
        super().__init__(env)
        self.index = index
        self._seed: int | None = None

    @override
    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        if seed is not None and seed != self._seed:
            self._first_observation, _ = self.env.reset(seed=derive_seed(seed, self.index))
            self._seed = seed
        return self._first_observation, {}

    @override
    def step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, _ = self.env.step(action)
        return observation, reward, terminated, truncated, {}


class Progress(NamedTuple):
    """The episodes and the environment steps of one `train_step`, and its metrics by name."""

    episodes: int
    steps: int
    metrics: dict[str, float]


class Trainer(ABC):
    """Base class of trainers.

    Attributes:
        agent: The agent as it stands, to be evaluated.
        settings: The settings of the agent and of its training, as a dataclass or a mapping.
        needed_settings: Those that the agent must be given again, beside its checkpoint.
        notes: What the user should know of the choices that the trainer made.
    """

    agent: Agent
    settings: Any
    needed_settings: Mapping[str, Any] = MappingProxyType({})
    notes: Sequence[str] = ()

    @abstractmethod
    def train_step(self, seed: int) -> Progress:
        """Collect some episodes, then update. Every random choice follows from `seed`."""

    @abstractmethod
    def save(self, path: Path, command: str) -> None:
        """Write a checkpoint atomically, for `load` and the agent's `checkpoint` setting. `command` reproduces it."""

    @abstractmethod
    def load(self, path: Path, episodes: int) -> None:
        """Resume from a checkpoint that was saved after `episodes` episodes."""


class CollectorTrainer(Trainer):
    """Collect episodes from a vector environment and update the agent.

    Args:
        agent: The policy that acts.
        algorithm: The Tianshou algorithm that updates it.
        sampler: The environment, which is cloned for each sub-environment.
        task_indices: One for each sub-environment. Those with the same index play the same task.
        buffer_size: Transitions to keep in all. The buffer always holds an episode of each sub-environment.
    """

    def __init__(
        self,
        *,
        agent: Agent,
        algorithm: Algorithm,
        sampler: TaskSampler,
        task_indices: Sequence[int],
        buffer_size: int = 0,
    ) -> None:
        self.agent, self.algorithm, self.settings = agent, algorithm, agent.settings
        self.num_envs = len(task_indices)
        envs = DummyVectorEnv([partial(_make_env, sampler, index) for index in task_indices])
        size_per_env = max(buffer_size // self.num_envs, sampler.largest_task.rounds + 1)
        buffer = VectorReplayBuffer(size_per_env * self.num_envs, self.num_envs)
        self.collector: Collector = Collector(agent, envs, buffer)

    @override
    @deterministic_cuda()
    def train_step(self, seed: int) -> Progress:
        self.agent.reset(seed)
        with policy_within_training_step(self.agent):
            rollout = self.collector.collect(
                n_episode=self.num_envs, reset_before_collect=True, gym_reset_kwargs={"seed": seed}
            )
            losses = self.update(rollout.n_collected_steps).get_loss_stats_dict()
        metrics = {"return": rollout.returns.mean(), "steps_per_second": rollout.collect_speed}
        return Progress(rollout.n_collected_episodes, rollout.n_collected_steps, metrics | losses)

    @abstractmethod
    def update(self, new_steps: int) -> TrainingStats:
        """Update the agent from the collector's buffer, to which `new_steps` transitions were just added."""


class LinearTrainer(CollectorTrainer):
    """Train the linear form of `learned` with PGPE. `settings` are changes to `PGPESettings`."""

    agent: PGPEPolicy
    algorithm: PGPE

    def __init__(self, sampler: TaskSampler, seed: int, settings: Mapping[str, Any]) -> None:
        check_reward(sampler)
        agent = PGPEPolicy(sampler.largest_task, seed, **settings)
        envs_per_task = 2 * agent.settings.pairs_per_task
        task_indices = [task for task in range(agent.settings.tasks_per_update) for _ in range(envs_per_task)]
        super().__init__(agent=agent, algorithm=PGPE(policy=agent), sampler=sampler, task_indices=task_indices)

    @override
    def update(self, new_steps: int) -> TrainingStats:
        stats = self.algorithm.update(self.collector.buffer, batch_size=None, repeat=1)
        self.collector.reset_buffer()
        return stats

    @override
    def save(self, path: Path, command: str) -> None:
        tables = {"weights": self.agent.table, "centre": self.agent.centre.detach().numpy()}
        save_weights(path, tables, command)

    @override
    def load(self, path: Path, episodes: int) -> None:
        self.agent.table = load_weights(path)
        self.agent.centre.data = torch.from_numpy(load_weights(path, "centre"))
        self.algorithm.updates = episodes // self.num_envs


class PSPTrainer(CollectorTrainer):
    """Train `psp` with its own soft actor-critic. `settings` are changes to `PSPSettings`.

    The replay buffer holds the latest episodes, and is not part of a checkpoint.
    """

    agent: PSP

    @staticmethod
    def defaults_for(settings: Mapping[str, Any]) -> dict[str, Any]:
        """Return keywords of `TaskSampler` that suit PSP with these settings. Only statistics fit any K."""
        start = settings.get("checkpoint")
        stored = network_settings(start) if isinstance(start, str | Path) else {}
        return {} if {**stored, **settings}.get("state") == "statistics" else {"tasks": {"classes": "all"}}

    def __init__(self, sampler: TaskSampler, seed: int, settings: Mapping[str, Any]) -> None:
        task = sampler.largest_task
        agent = PSP(task, seed, **settings)
        shapes = {(count, source.bank.pool.shape[1]) for source in sampler.sources for count in source.class_counts}
        if len(shapes) > 1 and agent.settings.state != "statistics":
            raise InputError(
                f"psp's networks take one number of classes and one width, but these tasks have {sorted(shapes)}. "
                "Use --set psp.state=statistics, one bank, or banks of one backbone with --set tasks.classes=N."
            )
        if not agent.learns_from_reward:
            raise InputError("With psp.updates_per_round=0, nothing would be trained.")
        state_bytes = 4 * task.pool_size * (task.dim + 3 * task.n_classes)
        buffer_size = min(agent.settings.replay_size, int(agent.settings.replay_megabytes * 1e6 / state_bytes))
        super().__init__(
            agent=agent,
            algorithm=agent.algorithm,
            sampler=sampler,
            task_indices=np.repeat(range(PSP_TASKS), agent.settings.episodes_per_task).tolist(),
            buffer_size=buffer_size,
        )

    @override
    def update(self, new_steps: int) -> TrainingStats:
        if self.agent.settings.episodes_per_task > 1:
            self._subtract_baselines()
        return self.agent.algorithm.update(self.collector.buffer, self.agent.settings.updates_per_round * new_steps)

    def _subtract_baselines(self) -> None:
        """Take from each reward of the newest episodes the mean of those on the same task, in the same round."""
        buffer = self.collector.buffer
        for rows in buffer.last_index.reshape(PSP_TASKS, -1):  # a task's episodes are equally long
            while True:
                buffer.rew[rows] -= buffer.rew[rows].mean()
                if ((earlier := buffer.prev(rows)) == rows).any():
                    break
                rows = earlier

    @override
    def save(self, path: Path, command: str) -> None:
        self.agent.save(path)

    @override
    def load(self, path: Path, episodes: int) -> None:
        self.agent.load(path)


def _make_env(sampler: TaskSampler, index: int) -> gym.Env:
    return for_tianshou(SeedOffsetWrapper(sampler.clone(), index))
