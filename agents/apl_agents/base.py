"""The interface that every agent shares.

The environment as Tianshou's `Collector` and replay buffers need it.

The state's arrays on the task's device, and two products that torch's own kernels are slow at.
"""

from abc import abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar

import gymnasium as gym
import numpy as np
import torch
from numpy.typing import ArrayLike
from tianshou.algorithm.algorithm_base import Policy
from tianshou.data import Batch
from torch import Tensor

from apl_gym.config.overrides import override
from apl_gym.core.query import row_weights
from apl_gym.core.state import Observation, State, Task
from apl_gym.errors import InputError
from apl_gym.utils.devices import ONEDNN, dot_rows, onednn_linear

Observed = State | Mapping[str, Any]


class Agent(Policy):
    """Chooses which samples to label. A subclass writes `weights`; `observe` and `reset` are optional.

    Attributes:
        task: the environment's sizes. The environment itself is not kept, since it holds the answers.
        rng: the source of every random choice.
        settings: a frozen dataclass, or None where there is nothing to set.
    """

    self_training: ClassVar[bool] = False
    """Whether the method is published with self-training."""
    slower_for_larger_queries: ClassVar[bool] = False
    """Whether its time grows with the number of rows that it picks. PCB then shows it a sample of a large pool."""
    learns_from_reward: bool = False
    """True by default for a class that writes `observe`."""

    # The environment is often given the same seed, and shuffles its pool with it. Sharing its stream
    # would tie an agent's draws to that shuffle.
    _stream: ClassVar[int] = 0xA9E17

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "observe" in vars(cls) and "learns_from_reward" not in vars(cls):
            cls.learns_from_reward = True

    def __init__(self, task: Task | gym.Env, seed: int | None = None, **settings: Any) -> None:
        task = task_of(task)
        action_space = gym.spaces.Box(0.0, 1.0, (task.pool_size,), np.float32)
        super().__init__(action_space, action_scaling=False, action_bound_method=None)
        self.task = task
        self.rng = self._generator(seed)
        defaults = self.default_settings(task)
        if defaults is None and settings:
            raise InputError(f"{type(self).__name__} has no settings, but was given: {', '.join(settings)}.")
        self.settings: Any = None if defaults is None else override(defaults, settings)

    @classmethod
    def default_settings(cls, task: Task) -> Any:
        """The frozen dataclass whose fields keywords may change."""
        return None

    @abstractmethod
    def weights(self, state: State) -> np.ndarray:
        """A non-negative weight for each row. Exactly `state.query_size` positive weights select those rows."""

    def observe(self, obs: Observed, action: ArrayLike, reward: float, next_obs: Observed, terminated: bool) -> None:
        """Learn from one step."""

    def reset(self, seed: int | None = None) -> None:
        """Begin an episode. A seed restarts the random choices; what was learned stays."""
        if seed is not None:
            self.rng = self._generator(seed)

    def compute_action(self, obs: Any, info: Any = None, state: Any = None) -> np.ndarray:
        """The action for one observation, as a weight for each pool id. `info` and `state` are dropped."""
        observed = as_state(obs)
        return self._by_pool_id(self.weights(observed), observed)

    def forward(self, batch: Batch, state: Any = None, **kwargs: Any) -> Batch:
        """The actions for a `Collector`'s batch. Its `info` holds test accuracy, so only `obs` is read."""
        return Batch(act=np.stack([self.compute_action(observed) for observed in states_of(batch.obs)]))

    def _by_pool_id(self, weights: ArrayLike, state: State) -> np.ndarray:
        name, pool_size = type(self).__name__, self.task.pool_size
        if len(state.indices) == 0:
            raise InputError("The observation has no unlabelled samples left. Reset the environment.")
        if state.indices[-1] >= pool_size:
            raise InputError(f"{name} was made for a pool of {pool_size}, but is shown pool id {state.indices[-1]}.")
        try:
            checked = row_weights(weights, state.indices, pool_size)
        except InputError as error:
            raise InputError(f"{name}.weights gave a bad action. {error}") from None
        action = np.zeros(pool_size, np.float32)
        action[state.indices] = checked / (checked.max() or 1.0)
        return action

    def _generator(self, seed: int | None) -> np.random.Generator:
        if seed is not None and (not isinstance(seed, int | np.integer) or seed < 0):
            raise InputError(f"The seed must be a non-negative integer or None, not {seed!r}.")
        return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(self._stream,)))

    @staticmethod
    def _compile() -> None:
        """Tianshou would spend seconds here on return estimators, which still compile on first use."""


def task_of(source: Task | gym.Env) -> Task:
    task = source if isinstance(source, Task) else getattr(getattr(source, "unwrapped", None), "task", None)
    if not isinstance(task, Task):
        raise InputError(f"An agent needs one apl-gym environment, or its task, not {type(source).__name__}.")
    return task


def as_state(obs: Observed) -> State:
    if isinstance(obs, State):
        return obs
    if not isinstance(obs, Mapping):
        raise InputError(f"Expected an observation, not {type(obs).__name__}. `env.reset()` returns (obs, info).")
    try:
        return State.from_observation(obs)
    except KeyError as error:
        raise InputError(f"The observation lacks the key {error}.") from None


def states_of(observations: Any) -> np.ndarray:
    """The observations in a Tianshou batch, which must have come through `for_tianshou`."""
    if not isinstance(observations, np.ndarray) or observations.dtype != object:
        raise InputError("Tianshou cannot store rows that shrink. Wrap each env in `apl_agents.for_tianshou(env)`.")
    return observations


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


def as_tensor(array: np.ndarray, device: str) -> Tensor:
    """A float32 tensor that shares the array's memory where it can: treat it as read-only."""
    return torch.from_numpy(np.require(array, requirements=["C", "W"])).to(device, torch.float32)


def dot_few_rows(left: Tensor, right: Tensor) -> Tensor:
    """`dot_rows`, where `right` may be one row. On AMD processors torch then takes twenty times as long as NumPy."""
    if left.is_cpu and len(right) == 1:
        return torch.from_numpy(np.vecdot(left.numpy(), right.numpy()))[:, None]
    return dot_rows(left, right)


def dot_columns(left: Tensor, right: Tensor) -> Tensor:
    """`left.T @ right`, without a gradient. `dot_rows` would spend longer transposing `right` than multiplying."""
    if ONEDNN and left.is_cpu and left.dtype == torch.float32 and left.numel() * right.shape[1] >= 1 << 22:
        return onednn_linear(left.T, right.contiguous().T)
    return left.T @ right
