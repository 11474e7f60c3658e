"""The base class of every agent, the adapter to Tianshou's `Collector`, and the tensor helpers that agents share."""

import dataclasses
from abc import abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar, NoReturn, overload

import gymnasium as gym
import numpy as np
import torch
import typing_extensions
from gymnasium.vector import VectorEnv
from numpy.typing import ArrayLike
from tianshou.algorithm.algorithm_base import Policy
from tianshou.data import Batch
from torch import Tensor

from apl_agents.tianshou_batch import TianshouBatch
from apl_gym.config.overrides import override
from apl_gym.core.query import row_weights
from apl_gym.core.state import Observation, State, Task
from apl_gym.envs.vector import TaskVectorEnv
from apl_gym.errors import InputError
from apl_gym.utils.determinism import deterministic_cuda
from apl_gym.utils.devices import ONEDNN, dot_rows, onednn_linear

Observed = State | Mapping[str, Any]
"""An observation, as the environment's dict or as a `State`."""


class Agent(Policy):
    """A query strategy: it chooses which samples of the pool get labelled.

    A subclass writes `weights`. It may also write `observe`, `reset`, `default_settings` and `pop_metrics`. An
    `__init__` of its own takes `(task, seed=None, **settings)` and passes them on. `check_agent` tests all of this.

    Args:
        task: The environment, or its `Task`.
        seed: The seed of `rng`. None takes one from the operating system.
        **settings: Changes to the fields of `default_settings(task)`.

    Attributes:
        task: The environment's sizes. The environment itself is not kept, since it holds the answers.
        rng: The NumPy generator from which every random choice must come.
        settings: The frozen dataclass of `default_settings` with the changes made, or None if there is none.

    Raises:
        InputError: If the task, the seed or a setting is wrong.
    """

    self_training: ClassVar[bool] = False
    """Whether the method is published with self-training. `apl compare --self-training published` follows this."""
    slower_for_larger_queries: bool = False
    """Whether its time grows with the number of samples that it picks. PCB then shows it a subset of a large pool."""
    reads_junk: bool = False
    """Whether `weights` takes account of the state's known junk. A class that writes `weights` must say so itself.

    If not, the labelling tool also lists junk among the labelled images, under the classifier's guess. The agent would
    otherwise take that part of the pool for unexplored, and ask about it in every batch.
    """
    learns_from_reward: bool = False
    """Whether it learns from rewards. It is true by default for a class that writes `observe`."""
    learned_from_validation: bool = False
    """Whether it was trained beforehand with validation labels. Reports mark its results if so."""
    weights_digest: str | None = None
    """What identifies trained weights that it has loaded. A results folder plays its runs again when this changes."""

    # The environment is often given the same seed, and shuffles its pool with it. Sharing its stream
    # would tie an agent's draws to that shuffle.
    _stream: ClassVar[int] = 0xA9E17

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "observe" in vars(cls) and "learns_from_reward" not in vars(cls):
            cls.learns_from_reward = True
        if "weights" in vars(cls) and "reads_junk" not in vars(cls):
            cls.reads_junk = False

    def __init__(self, task: Task | gym.Env | VectorEnv, seed: int | None = None, **settings: Any) -> None:
        task = task_of(task)
        action_space = gym.spaces.Box(0.0, 1.0, (task.pool_size,), np.float32)
        super().__init__(action_space, action_scaling=False, action_bound_method=None)
        self.task = task
        self.rng = self._generator(seed)
        name, defaults = type(self).__name__, self.default_settings(task)
        if defaults is None and settings:
            raise InputError(f"{name} has no settings, but was given: {', '.join(settings)}.")
        if defaults is not None and (isinstance(defaults, type) or not dataclasses.is_dataclass(defaults)):
            raise InputError(
                f"{name}.default_settings must return an instance of a dataclass, or None, not {defaults!r}."
            )
        self.settings: Any = None if defaults is None else override(defaults, settings)

    @classmethod
    def default_settings(cls, task: Task) -> Any:
        """Give the agent's default settings.

        Args:
            task: The environment's sizes and preset, on which the defaults may depend.

        Returns:
            An instance of a frozen dataclass, whose fields the constructor's keywords change. None if the agent has
                no settings.
        """
        return None

    @abstractmethod
    def weights(self, state: State) -> np.ndarray:
        """Score the candidates for the next query.

        The environment draws `state.query_size` candidates in proportion to the weights. If exactly that many weights
        are positive, it takes exactly those candidates.

        Args:
            state: The observation, with n candidates. It must not be changed. In the first round `state.labels` may be
                empty, and in the last `state.query_size` may be n. PCB asks for more than `task.query_size`.

        Returns:
            A finite, non-negative weight for each candidate, shape `(n,)`.
        """

    def observe(self, obs: Observed, action: ArrayLike, reward: float, next_obs: Observed, terminated: bool) -> None:
        """Learn from one step. By default nothing is learned.

        Args:
            obs: The observation before the step, usually as the environment's dict. `State.from_observation` gives
                it attributes.
            action: The action that was taken: a weight for each pool id, shape `(N,)`.
            reward: The step's reward.
            next_obs: The observation after the step.
            terminated: Whether the step ended the episode.
        """

    def reset(self, seed: int | None = None) -> None:
        """Begin an episode, keeping what was learned. An override must call `super().reset(seed)`.

        Args:
            seed: Restarts `rng` if given.

        Raises:
            InputError: If the seed is not a non-negative integer or None.
        """
        if seed is not None:
            self.rng = self._generator(seed)

    def pop_metrics(self) -> dict[str, float]:
        """Report what the agent has measured since the last call, and forget it. The runner calls it every round.

        Returns:
            Numbers by name, such as PSP's mean `value_loss`, `q_loss` and `actor_loss`. By default it is empty.
        """
        return {}

    @deterministic_cuda()
    def compute_action(self, obs: Any, info: Any = None, state: Any = None) -> np.ndarray:
        """Choose the action for one observation.

        Args:
            obs: The environment's observation, or a `State`.
            info: Ignored, since it holds the test accuracy.
            state: Ignored. It is Tianshou's hidden state of a recurrent policy.

        Returns:
            A weight from 0 to 1 for each pool id, shape `(N,)`, in float32. It is 0 for all but the candidates.

        Raises:
            InputError: If the observation does not fit the task, or `weights` gives a bad result.
        """
        observed = as_state(obs)
        return self._by_pool_id(self.weights(observed), observed)

    def forward(self, batch: Batch, state: Any = None, **kwargs: Any) -> Batch:
        """Choose the actions for a Tianshou `Collector`.

        Args:
            batch: Its `obs` holds a `State` for each of B environments. Its `info` holds the test accuracy, and is
                never read.
            state: Ignored.
            **kwargs: Ignored.

        Returns:
            A batch whose `act` has shape `(B, N)`.

        Raises:
            InputError: If the environments were not wrapped in `for_tianshou`.
        """
        return Batch(act=np.stack([self.compute_action(observed) for observed in states_of(batch.obs)]))

    def _by_pool_id(self, weights: ArrayLike, state: State) -> np.ndarray:
        """Check the candidates' weights, `(n,)`, and spread them into an action, `(N,)`."""
        name, pool_size = type(self).__name__, self.task.pool_size
        if len(state.indices) == 0:
            raise InputError("The observation has no unlabelled samples left. Reset the environment.")
        if state.indices[-1] >= pool_size:
            raise InputError(f"{name} was made for a pool of {pool_size}, but is shown pool id {state.indices[-1]}.")
        try:
            checked = row_weights(weights, state.indices, pool_size)
        except InputError as error:
            are_picks = isinstance(weights, np.ndarray) and weights.shape == (state.query_size,) != state.indices.shape
            hint = " To choose the query outright, give the picks a weight of 1 and the rest 0." if are_picks else ""
            raise InputError(f"{name}.weights gave a bad action. {error}{hint}") from None
        action = np.zeros(pool_size, np.float32)
        action[state.indices] = checked / (checked.max() or 1.0)
        return action

    def _generator(self, seed: int | None) -> np.random.Generator:
        if seed is not None and (not isinstance(seed, int | np.integer) or seed < 0):
            raise InputError(f"The seed must be a non-negative integer or None, not {seed!r}.")
        return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(self._stream,)))

    @staticmethod
    def _compile() -> None:
        """Skip Tianshou's warm-up of its return estimators, which takes seconds. They still compile on first use."""


def task_of(source: Task | gym.Env | VectorEnv) -> Task:
    """Return an environment's `Task`, or the task itself. That of the batched environment has its padded sizes."""
    if isinstance(source, TaskVectorEnv):
        sizes, dim = source.sizes, max(each.bank.pool.shape[1] for each in source.sources)
        largest = Task.from_settings(
            source.settings,
            pool_size=sizes.rows,
            n_classes=sizes.classes,
            dim=dim,
            device=source.device,
            reward_has_indicator=False,
        )
        return dataclasses.replace(largest, query_size=sizes.query, rounds=sizes.rounds)
    task: object = source
    if isinstance(source, gym.Env) and source.unwrapped.has_wrapper_attr("task"):
        task = source.unwrapped.get_wrapper_attr("task")
    if not isinstance(task, Task):
        raise InputError(f"An agent needs one apl-gym environment, or its task, not {type(source).__name__}.")
    return task


def as_state(obs: Observed) -> State:
    """Convert an observation to a `State`, unless it is one."""
    if isinstance(obs, State):
        return obs
    if not isinstance(obs, Mapping):
        raise InputError(f"Expected an observation, not {type(obs).__name__}. `env.reset()` returns (obs, info).")
    try:
        return State.from_observation(obs)
    except KeyError as error:
        raise InputError(f"The observation lacks the key {error}.") from None


def states_of(observations: Any) -> np.ndarray:
    """Return the `State` objects in a Tianshou batch's `obs`, which must have come through `for_tianshou`."""
    if is_batched(observations):
        raise InputError(
            "This agent reads embeddings, which the batched environment does not show. Use a CandidatePolicy, or "
            'single environments from gym.make("APL-Tasks-v0").'
        )
    if not isinstance(observations, np.ndarray) or observations.dtype != object:
        raise InputError("Tianshou cannot store rows that shrink. Wrap each env in `apl_agents.for_tianshou(env)`.")
    return observations


def is_batched(observations: Any) -> bool:
    """Say whether a Tianshou batch's `obs` came from the batched environment."""
    return isinstance(observations, Batch) and "mask" in observations and "indices" not in observations


class _NoDtype:
    """The `dtype` of a space of objects. Tianshou reads its `type` only to lay observations out in shared memory."""

    def __repr__(self) -> str:
        return "object"

    @property
    def type(self) -> NoReturn:
        raise InputError(
            "ShmemVectorEnv needs arrays of a fixed shape, and a State's rows change from round to round. Use "
            "SubprocVectorEnv, or wrap each env in `apl_gym.wrappers.Shortlist` in place of `for_tianshou`."
        )


class StateSpace(gym.Space[State]):
    """The space of the `State` objects whose observations lie in the space `observations`."""

    def __init__(self, observations: gym.Space) -> None:
        super().__init__()
        self.observations = observations
        self.dtype: Any = _NoDtype()

    @property
    @typing_extensions.override
    def is_np_flattenable(self) -> bool:
        return False

    @typing_extensions.override
    def sample(self, mask: Any = None, probability: Any = None) -> State:
        return State.from_observation(self.observations.sample())

    @typing_extensions.override
    def seed(self, seed: int | None = None) -> Any:
        return self.observations.seed(seed)

    @typing_extensions.override
    def contains(self, x: Any) -> bool:
        return isinstance(x, State) and self.observations.contains(x.to_observation())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, StateSpace) and self.observations == other.observations


class PackedState(gym.ObservationWrapper, gym.utils.RecordConstructorArgs):
    """The wrapper behind `for_tianshou`: it turns each observation into a `State`."""

    def __init__(self, env: gym.Env) -> None:
        gym.utils.RecordConstructorArgs.__init__(self)
        super().__init__(env)
        self.observation_space = StateSpace(env.observation_space)

    @typing_extensions.override
    def observation(self, observation: Observation) -> State:
        return State.from_observation(observation)


@overload
def for_tianshou(env: gym.Env) -> gym.Env: ...
@overload
def for_tianshou(env: VectorEnv | TianshouBatch) -> TianshouBatch: ...
def for_tianshou(env: gym.Env | VectorEnv | TianshouBatch) -> gym.Env | TianshouBatch:
    """Wrap an environment for Tianshou's `Collector` and replay buffers.

    The buffers refuse arrays that change in length, but store an object that cannot be indexed by reference. So each
    observation is packed into one `State`.

    Args:
        env: One apl-gym environment. Apply this wrapper last, and to each environment of a `DummyVectorEnv` or a
            `SubprocVectorEnv`. `ShmemVectorEnv` cannot hold a `State`. Or the batched environment, which keeps its
            observations and becomes a Tianshou vector environment.

    Returns:
        The wrapped environment, or `env` if it is wrapped already.
    """
    if isinstance(env, VectorEnv | TianshouBatch):
        return TianshouBatch(env) if isinstance(env, VectorEnv) else env
    return env if isinstance(env.observation_space, StateSpace) else PackedState(env)


def as_tensor(array: np.ndarray, device: str) -> Tensor:
    """Convert an array to a float32 tensor on `device`. It may share the array's memory, so treat it as read-only."""
    return torch.from_numpy(np.require(array, requirements=["C", "W"])).to(device, torch.float32)


def dot_few_rows(left: Tensor, right: Tensor) -> Tensor:
    """Compute `left @ right.T`. One row in `right` goes to NumPy: torch takes twenty times as long on AMD CPUs."""
    if left.is_cpu and len(right) == 1:
        return torch.from_numpy(np.vecdot(left.numpy(), right.numpy()))[:, None]
    return dot_rows(left, right)


def dot_columns(left: Tensor, right: Tensor) -> Tensor:
    """Compute `left.T @ right`, without a gradient. `dot_rows` would spend longer transposing than multiplying."""
    if ONEDNN and left.is_cpu and left.dtype == torch.float32 and left.numel() * right.shape[1] >= 1 << 22:
        return onednn_linear(left.T, right.contiguous().T)
    return left.T @ right
