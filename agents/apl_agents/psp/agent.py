"""The PSP agent."""

import math
import os
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from numpy.typing import ArrayLike

from apl_agents.base import Observed, as_state
from apl_agents.heuristics.simple import selection_weights, top_positions
from apl_agents.psp import checkpoint
from apl_agents.psp.actor import Actor, ActorAgent
from apl_agents.psp.networks import Rows
from apl_agents.psp.replay import ReplayBuffer
from apl_agents.psp.sac import VectorisedSAC
from apl_agents.settings import PSP_PAPER, PSPSettings
from apl_gym.config.overrides import override
from apl_gym.core.query import row_weights
from apl_gym.core.state import State, Task
from apl_gym.errors import InputError


class PSP(ActorAgent):
    """PSP's sampling policy (Algorithm 1): a soft actor-critic that learns in `observe`, and across episodes.

    Args:
        task: The environment, or its `Task`.
        seed: The seed of the initial weights and of every random choice.
        **settings: The fields of `PSPSettings`.

    Attributes:
        actor: The policy network.
        replay: The transitions that `observe` has stored.

    Raises:
        InputError: If a setting is wrong, or the checkpoint cannot be read or does not fit the task.
    """

    self_training = True
    _unbound: VectorisedSAC

    def __init__(self, task: Task | gym.Env, seed: int | None = None, **settings: Any) -> None:
        super().__init__(task, seed, **settings)
        if (saved := self.settings.checkpoint) is not None:
            self.settings = override(self.settings, checkpoint.network_settings(saved) | settings)
        self.learns_from_reward = self.settings.updates_per_round > 0
        self.reads_junk = self.settings.state == "statistics"
        self.actor = Actor(self.task, self.settings, self.rng).to(self.task.device)
        self.replay = ReplayBuffer(self.settings)
        # Not a submodule, since the algorithm has this agent as one.
        object.__setattr__(self, "_unbound", VectorisedSAC(policy=self).bound_to(None))
        if saved is not None:
            self.load(saved)

    @property
    def algorithm(self) -> VectorisedSAC:
        """The critics and the update, as a Tianshou `Algorithm`, for training from a `Collector`'s buffer.

        Like a method, it is bound to the agent anew each time, with the same networks and optimisers.
        """
        return self._unbound.bound_to(self)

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
