"""What the training loop needs of an agent's way to learn."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any, ClassVar

import gymnasium as gym
import numpy as np
from tianshou.algorithm.algorithm_base import Algorithm, TrainingStats
from tianshou.data import Collector, CollectStats, VectorReplayBuffer
from tianshou.env import DummyVectorEnv
from tianshou.utils.torch_utils import policy_within_training_step

from apl_agents import Agent, for_tianshou
from apl_gym.wrappers.task_sampler import TaskSampler


def derived_seed(*keys: int) -> int:
    return int(np.random.SeedSequence(keys).generate_state(1, np.uint64)[0] >> np.uint64(1))


class Seat(gym.Wrapper):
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


class Course(ABC):
    """An agent, its Tianshou algorithm, and a `Collector` with an env for each of `places`."""

    default_tasks: ClassVar[dict[str, Any]] = {}
    """Changes to `TaskRanges` that this agent needs."""

    def __init__(self, agent: Agent, algorithm: Algorithm, sampler: TaskSampler, places: list[int], slots: int) -> None:
        self.agent, self.algorithm = agent, algorithm
        self.episodes_per_update = len(places)
        envs = DummyVectorEnv([lambda at=at: for_tianshou(Seat(sampler.clone(), at)) for at in places])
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
