"""A base class whose `spec` bounds an episode's steps, which Gymnasium's `TimeAwareObservation` insists on."""

import dataclasses

import gymnasium
from gymnasium.envs.registration import EnvSpec
from numpy.typing import ArrayLike

from apl_gym.core.state import Observation, Task


class RoundsEnv(gymnasium.Env[Observation, ArrayLike]):
    """An environment that ends by itself after `task.rounds` steps. No id can register that, since it is a keyword."""

    task: Task
    _spec: EnvSpec | None = None

    @property
    def spec(self) -> EnvSpec | None:
        """What `gym.make` set, with a `max_episode_steps` of one more than the rounds, so that it never truncates."""
        return self._spec

    @spec.setter
    def spec(self, spec: EnvSpec | None) -> None:
        if spec is not None and spec.max_episode_steps is None:
            spec = dataclasses.replace(spec, max_episode_steps=self.task.rounds + 1)
        self._spec = spec
