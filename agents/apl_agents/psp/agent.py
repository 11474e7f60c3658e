"""The replay that `observe` fills. Tianshou's own buffers count slots, and a slot here can take 300 MB.

PSP as an agent: it acts, remembers and learns.
"""

import math
import os
from collections import deque
from dataclasses import dataclass
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import torch
from numpy.typing import ArrayLike

from apl_agents.base import Agent, Observed, as_state, as_tensor
from apl_agents.psp import checkpoint
from apl_agents.psp.actor import Actor
from apl_agents.psp.networks import Rows
from apl_agents.psp.sac import VectorisedSAC
from apl_agents.psp.settings import PAPER, PSPSettings
from apl_gym.config.overrides import override
from apl_gym.core.query import row_weights
from apl_gym.core.state import State, Task
from apl_gym.errors import InputError


@dataclass(frozen=True, eq=False)
class StoredState:
    """The part of a `State` that the networks read, in half precision."""

    indices: np.ndarray
    residuals: np.ndarray
    features: np.ndarray


class Transition(NamedTuple):
    state: StoredState
    action: np.ndarray
    reward: float
    next_state: StoredState | None  # None after the last step, which does not bootstrap


class Replay:
    """The newest transitions, within a count and a size. A state that ends one and begins the next is held once."""

    def __init__(self, settings: PSPSettings) -> None:
        self.settings = settings
        self.transitions: deque[Transition] = deque()

    def __len__(self) -> int:
        return len(self.transitions)

    def add(self, state: State, action: np.ndarray, reward: float, next_state: State, terminated: bool) -> None:
        stored = _store(state)
        previous = self.transitions[-1].next_state if self.transitions else None
        if previous is not None and _same(stored, previous):
            stored = previous
        self.transitions.append(Transition(stored, action, reward, None if terminated else _store(next_state)))
        while len(self) > self.settings.buffer_threshold + 1 and self._too_full():
            self.transitions.popleft()

    def sample(self, rng: np.random.Generator) -> Transition:
        return self.transitions[rng.integers(len(self))]

    @property
    def nbytes(self) -> int:
        states = {state for step in self.transitions for state in (step.state, step.next_state) if state is not None}
        state_bytes = sum(state.indices.nbytes + state.residuals.nbytes + state.features.nbytes for state in states)
        return state_bytes + sum(step.action.nbytes for step in self.transitions)

    def _too_full(self) -> bool:
        return len(self) > self.settings.replay_size or self.nbytes > self.settings.replay_megabytes * 1e6


def _store(state: State) -> StoredState:
    residuals, features = (as_tensor(factor, "cpu").half().numpy() for factor in (state.residuals, state.features))
    return StoredState(state.indices.copy(), residuals, features)


def _same(one: StoredState, other: StoredState) -> bool:
    pairs = zip(vars(one).values(), vars(other).values(), strict=True)
    return all(torch.equal(torch.from_numpy(left), torch.from_numpy(right)) for left, right in pairs)


class PSP(Agent):
    """Algorithm 1. It learns in `observe`, and goes on from one episode to the next.

    Attributes:
        algorithm: the critics and the update, as a Tianshou `Algorithm`, for training from a `Collector`'s buffer.
    """

    self_training = True
    settings: PSPSettings
    algorithm: VectorisedSAC

    def __init__(self, task: Task | gym.Env, seed: int | None = None, **settings: Any) -> None:
        super().__init__(task, seed, **settings)
        if (saved := self.settings.checkpoint) is not None:
            self.settings = override(self.settings, checkpoint.shaping_settings(saved) | settings)
        self.learns_from_reward = self.settings.updates_per_round > 0
        self.actor = Actor(self.task, self.settings, self.rng).to(self.task.device)
        self.replay = Replay(self.settings)
        # The algorithm has this agent as a submodule. Registering it in turn would send torch round in circles.
        object.__setattr__(self, "algorithm", VectorisedSAC(policy=self))
        if saved is not None:
            self.load(saved)

    @classmethod
    def default_settings(cls, task: Task) -> PSPSettings:
        return PAPER if task.preset == "paper" else PSPSettings()

    @torch.no_grad()
    def weights(self, state: State) -> np.ndarray:
        self._check_sizes(state)
        scores = self.actor.sample(Rows.of(state, self.task.device), self.rng).scores
        return scores.cpu().double().softmax(dim=0).numpy()

    def observe(self, obs: Observed, action: ArrayLike, reward: float, next_obs: Observed, terminated: bool) -> None:
        if not self.learns_from_reward:
            return
        if not math.isfinite(reward):
            raise InputError(f"The reward is {reward}, which would ruin the networks.")
        state = as_state(obs)
        self._check_sizes(state)
        action = self._by_pool_id(row_weights(action, state.indices, self.task.pool_size), state)
        self.replay.add(state, action, float(reward), as_state(next_obs), bool(terminated))
        if len(self.replay) > self.settings.buffer_threshold:
            for _ in range(self.settings.updates_per_round):
                self.algorithm.step(*self.replay.sample(self.rng))

    def pop_metrics(self) -> dict[str, float]:
        return self.algorithm.pop_losses()

    def save(self, path: str | os.PathLike) -> None:
        """Write the networks and their optimisers to a safetensors file. The replay is left out."""
        checkpoint.save(self.algorithm, path)

    def load(self, path: str | os.PathLike) -> None:
        """Take over the networks and optimisers that `save` wrote. The settings stay this agent's own."""
        checkpoint.load(self.algorithm, path)

    def _check_sizes(self, state: State) -> None:
        shown, own = (state.residuals.shape[1], state.features.shape[1]), (self.task.n_classes, self.task.dim)
        if shown != own:
            raise InputError(f"This agent's networks take (classes, dimensions) = {own}, but are shown {shown}.")
