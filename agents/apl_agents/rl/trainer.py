"""What the training loop needs of an agent's way to learn.

How `learned` is trained.

How `psp` is trained across episodes.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

import gymnasium as gym
import numpy as np
import torch
from tianshou.algorithm.algorithm_base import Algorithm, TrainingStats
from tianshou.data import Collector, CollectStats, VectorReplayBuffer
from tianshou.env import DummyVectorEnv
from tianshou.utils.torch_utils import policy_within_training_step

from apl_agents import Agent, for_tianshou
from apl_agents.learned import policy as weights_file
from apl_agents.psp.agent import PSP
from apl_agents.rl.pgpe import PGPE, Explorer
from apl_bench.results.records import write_whole
from apl_gym.errors import InputError
from apl_gym.wrappers.task_sampler import TaskSampler


def derived_seed(*keys: int) -> int:
    return int(np.random.SeedSequence(keys).generate_state(1, np.uint64)[0] >> np.uint64(1))


class SeedOffsetWrapper(gym.Wrapper):
    """A `Collector` resets all its envs with one seed. Envs with the same `place` then draw the same task.

    A seat plays one episode a seed. The collector's two further resets, which no step follows, are not passed on, and
    `info` is dropped: together they would take a quarter of the time.
    """

    def __init__(self, env: gym.Env, place: int) -> None:
        super().__init__(env)
        self.place = place
        self._seed: int | None = None

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        if seed is not None and seed != self._seed:
            self._seed, (self._first, _) = seed, self.env.reset(seed=derived_seed(seed, self.place))
        return self._first, {}

    def step(self, action: Any) -> Any:
        return *self.env.step(action)[:4], {}


class Trainer(ABC):
    """An agent, its Tianshou algorithm, and a `Collector` with an env for each of `places`."""

    default_tasks: ClassVar[dict[str, Any]] = {}
    """Changes to `TaskRanges` that this agent needs."""

    def __init__(self, agent: Agent, algorithm: Algorithm, sampler: TaskSampler, places: list[int], slots: int) -> None:
        self.agent, self.algorithm = agent, algorithm
        self.episodes_per_update = len(places)
        envs = DummyVectorEnv([lambda at=at: for_tianshou(SeedOffsetWrapper(sampler.clone(), at)) for at in places])
        slots_each = max(slots // len(places), sampler.largest_task.rounds + 1)
        self.collector: Collector = Collector(agent, envs, VectorReplayBuffer(slots_each * len(places), len(places)))

    def advance(self, seed: int) -> tuple[CollectStats, TrainingStats]:
        """One episode in each env, then learning. Every random choice follows from `seed`."""
        self.agent.reset(seed)
        with policy_within_training_step(self.agent):
            collected = self.collector.collect(
                n_episode=self.episodes_per_update, reset_before_collect=True, gym_reset_kwargs={"seed": seed}
            )
            return collected, self.learn(collected.n_collected_steps)

    @abstractmethod
    def learn(self, new_steps: int) -> TrainingStats:
        """Update the agent from the collector's buffer."""

    @abstractmethod
    def save(self, path: Path, command: str) -> None:
        """Write, whole or not at all, a file that both `load` and the agent's `checkpoint` setting read."""

    @abstractmethod
    def load(self, path: Path, episodes: int) -> None:
        """Go on from a file that was saved after so many episodes."""


class LearnedCourse(Trainer):
    agent: Explorer
    algorithm: PGPE

    def __init__(self, sampler: TaskSampler, seed: int, settings: Mapping[str, Any]) -> None:
        if sampler.settings.reward == "hybrid":
            raise InputError("The hybrid reward says nothing of which labels help. Use accuracy or likelihood.")
        agent = Explorer(sampler.largest_task, seed, **settings)
        tasks, pairs = agent.settings.tasks_per_update, agent.settings.pairs_per_task
        places = [task for task in range(tasks) for _ in range(2 * pairs)]
        super().__init__(agent, PGPE(policy=agent), sampler, places, slots=0)

    def learn(self, new_steps: int) -> TrainingStats:
        stats = self.algorithm.update(self.collector.buffer, batch_size=None, repeat=1)
        self.collector.reset_buffer()
        return stats

    def save(self, path: Path, command: str) -> None:
        tables = {"weights": self.agent.table, "centre": self.agent.centre.detach().numpy()}
        write_whole(path, weights_file.to_bytes(tables, command))

    def load(self, path: Path, episodes: int) -> None:
        self.agent.table = weights_file.read(path)
        self.agent.centre.data = torch.from_numpy(weights_file.read(path, "centre"))
        self.algorithm.updates = episodes // self.episodes_per_update


EPISODES_PER_UPDATE = 2


class PSPCourse(Trainer):
    """The agent's own soft actor-critic, from a replay of the latest episodes. A checkpoint leaves the replay out."""

    agent: PSP
    default_tasks: ClassVar[dict[str, Any]] = {"classes": "all"}

    def __init__(self, sampler: TaskSampler, seed: int, settings: Mapping[str, Any]) -> None:
        shapes = {(count, source.bank.pool.shape[1]) for source in sampler.sources for count in source.class_counts}
        if len(shapes) > 1:
            raise InputError(
                f"psp's networks take one number of classes and one width, but these tasks have {sorted(shapes)}. "
                "Train on one bank, or on banks of one backbone with --set tasks.classes=N."
            )
        task = sampler.largest_task
        agent = PSP(task, seed, **settings)
        if agent.settings.updates_per_round == 0:
            raise InputError("With psp.updates_per_round=0, nothing would be trained.")
        state_bytes = 4 * task.pool_size * (task.dim + 3 * task.n_classes)
        slots = min(agent.settings.replay_size, int(agent.settings.replay_megabytes * 1e6 / state_bytes))
        super().__init__(agent, agent.algorithm, sampler, list(range(EPISODES_PER_UPDATE)), slots)

    def learn(self, new_steps: int) -> TrainingStats:
        return self.agent.algorithm.update(self.collector.buffer, self.agent.settings.updates_per_round * new_steps)

    def save(self, path: Path, command: str) -> None:
        self.agent.save(path)

    def load(self, path: Path, episodes: int) -> None:
        self.agent.load(path)
