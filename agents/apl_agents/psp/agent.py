"""The PSP agent, and the replay buffer from which it learns during an episode."""

import math
import os
from collections import deque
from dataclasses import dataclass
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import torch
from numpy.typing import ArrayLike

from apl_agents.base import Observed, as_state
from apl_agents.heuristics.simple import selection_weights, top_positions
from apl_agents.psp import checkpoint
from apl_agents.psp.actor import Actor, ActorAgent
from apl_agents.psp.networks import Rows
from apl_agents.psp.sac import VectorisedSAC
from apl_agents.settings import PSP_PAPER, PSPSettings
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
    query_size: int


class Transition(NamedTuple):
    """One step in the replay buffer. Its action has a weight for each pool id."""

    state: StoredState
    action: np.ndarray
    reward: float
    next_state: StoredState | None  # None after the last step, which does not bootstrap


class ReplayBuffer:
    """The newest transitions, limited by their number and by their memory.

    Tianshou's buffers count only slots, and a slot here can take 300 MB. A state that ends one transition and begins
    the next is stored once.
    """

    def __init__(self, settings: PSPSettings) -> None:
        self.settings = settings
        self.transitions: deque[Transition] = deque()

    def __len__(self) -> int:
        return len(self.transitions)

    def add(self, state: State, action: np.ndarray, reward: float, next_state: State, terminated: bool) -> None:
        """Store a copy of a transition, and drop the oldest ones that exceed the limits."""
        stored = self._compress(state)
        previous = self.transitions[-1].next_state if self.transitions else None
        if previous is not None and _equal(stored, previous):
            stored = previous
        self.transitions.append(Transition(stored, action, reward, None if terminated else self._compress(next_state)))
        while len(self) > self.settings.buffer_threshold + 1 and self._too_full():
            self.transitions.popleft()

    def sample(self, rng: np.random.Generator) -> Transition:
        """Draw one transition uniformly."""
        return self.transitions[rng.integers(len(self))]

    @property
    def nbytes(self) -> int:
        """The memory that the stored arrays take."""
        states = {state for step in self.transitions for state in (step.state, step.next_state) if state is not None}
        state_bytes = sum(state.indices.nbytes + state.residuals.nbytes + state.features.nbytes for state in states)
        return state_bytes + sum(step.action.nbytes for step in self.transitions)

    def _compress(self, state: State) -> StoredState:
        rows = Rows.of(state, "cpu", self.settings.state)
        residuals, features = rows.residuals.half().numpy(), rows.features.half().numpy()
        return StoredState(state.indices.copy(), residuals, features, rows.query_size)

    def _too_full(self) -> bool:
        return len(self) > self.settings.replay_size or self.nbytes > self.settings.replay_megabytes * 1e6


class PSP(ActorAgent):
    """PSP's sampling policy (Algorithm 1): a soft actor-critic that learns in `observe`, and across episodes.

    Args:
        task: The environment, or its `Task`.
        seed: The seed of the initial weights and of every random choice.
        **settings: The fields of `PSPSettings`.

    Attributes:
        actor: The policy network.
        replay: The transitions that `observe` has stored.
        algorithm: The critics and the update, as a Tianshou `Algorithm`, for training from a `Collector`'s buffer.

    Raises:
        InputError: If a setting is wrong, or the checkpoint cannot be read or does not fit the task.
    """

    self_training = True
    algorithm: VectorisedSAC

    def __init__(self, task: Task | gym.Env, seed: int | None = None, **settings: Any) -> None:
        super().__init__(task, seed, **settings)
        if (saved := self.settings.checkpoint) is not None:
            self.settings = override(self.settings, checkpoint.network_settings(saved) | settings)
        self.learns_from_reward = self.settings.updates_per_round > 0
        self.reads_junk = self.settings.state == "statistics"
        self.actor = Actor(self.task, self.settings, self.rng).to(self.task.device)
        self.replay = ReplayBuffer(self.settings)
        # The algorithm has this agent as a submodule. Registering it in turn would send torch round in circles.
        object.__setattr__(self, "algorithm", VectorisedSAC(policy=self))
        if saved is not None:
            self.load(saved)

    @classmethod
    def default_settings(cls, task: Task) -> PSPSettings:
        """Return the paper's settings with `preset="paper"`, and otherwise ours."""
        return PSP_PAPER if task.preset == "paper" else PSPSettings()

    @torch.no_grad()
    def weights(self, state: State) -> np.ndarray:
        """Draw a score for each candidate (eq. 11), and return their softmax, shape `(n,)`.

        With `q_critic="top_k"` the highest scores get a weight of 1 instead, and the rest 0.
        """
        self._check_sizes(state)
        settings = self.settings
        rows = Rows.of(state, self.task.device, settings.state)
        scores = self.actor.sample(rows, self.rng).scores
        if settings.q_critic == "top_k":
            return selection_weights(top_positions(scores, min(rows.query_size, len(scores))), len(scores))
        return scores.cpu().double().softmax(dim=0).numpy()

    def observe(self, obs: Observed, action: ArrayLike, reward: float, next_obs: Observed, terminated: bool) -> None:
        """Store the transition, and take gradient steps once enough are stored (Algorithm 1, lines 5 and 6)."""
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
        """Return the mean `value_loss`, `q_loss` and `actor_loss` of the gradient steps since the last call."""
        return self.algorithm.pop_losses()

    def save(self, path: str | os.PathLike) -> None:
        """Write the networks and their optimisers to a safetensors file. The replay buffer is left out.

        Args:
            path: The file. Missing folders are created.

        Raises:
            InputError: If it cannot be written.
        """
        checkpoint.save(self.algorithm, path)

    def load(self, path: str | os.PathLike) -> None:
        """Restore the networks and optimisers that `save` wrote. The settings stay this agent's own.

        Args:
            path: The file.

        Raises:
            InputError: If it cannot be read, is damaged, or holds networks of other sizes. Nothing is then changed.
        """
        checkpoint.load(self.algorithm, path)

    def _check_sizes(self, state: State) -> None:
        shown, own = (state.residuals.shape[1], state.features.shape[1]), (self.task.n_classes, self.task.dim)
        if shown != own and self.settings.state != "statistics":
            raise InputError(f"This agent's networks take (classes, dimensions) = {own}, but are shown {shown}.")


def _equal(one: StoredState, other: StoredState) -> bool:
    pairs = zip(vars(one).values(), vars(other).values(), strict=True)
    return all(torch.equal(torch.as_tensor(left), torch.as_tensor(right)) for left, right in pairs)
