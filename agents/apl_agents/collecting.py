"""The environment as Tianshou's `Collector` and replay buffers need it."""

from typing import Any

import gymnasium as gym

from apl_gym.state import Observation, State


class StateSpace(gym.Space[State]):
    """The states whose observations lie in `observations`."""

    def __init__(self, observations: gym.Space) -> None:
        super().__init__()
        self.observations = observations

    @property
    def is_np_flattenable(self) -> bool:
        return False

    def sample(self, mask: Any = None, probability: Any = None) -> State:
        return State.from_observation(self.observations.sample())

    def seed(self, seed: int | None = None) -> Any:
        return self.observations.seed(seed)

    def contains(self, x: Any) -> bool:
        return isinstance(x, State) and self.observations.contains(x.to_observation())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, StateSpace) and self.observations == other.observations


class PackedState(gym.ObservationWrapper, gym.utils.RecordConstructorArgs):
    """Tianshou's buffers refuse ragged arrays, but keep an object that cannot be indexed by reference."""

    def __init__(self, env: gym.Env) -> None:
        gym.utils.RecordConstructorArgs.__init__(self)
        super().__init__(env)
        self.observation_space = StateSpace(env.observation_space)

    def observation(self, observation: Observation) -> State:
        return State.from_observation(observation)


def for_tianshou(env: gym.Env) -> gym.Env:
    """`env` with each observation packed as one `State`."""
    return env if isinstance(env.observation_space, StateSpace) else PackedState(env)
