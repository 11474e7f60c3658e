"""Rewards on one scale. The hybrid reward can reach −100, and a gain in accuracy is nearer 0.01.

Algorithm 1's gradient step.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from tianshou.algorithm.algorithm_base import LaggedNetworkPolyakUpdateAlgorithmMixin, OffPolicyAlgorithm, TrainingStats
from tianshou.algorithm.optim import TorchOptimizerFactory
from torch import Tensor, nn

from apl_agents.base import as_tensor, states_of
from apl_agents.psp.actor import centred, log_prior
from apl_agents.psp.alignment import VAE, align, padded, targets_by_id
from apl_agents.psp.networks import Q_CRITICS, Rows, VCritic
from apl_gym.errors import InputError


class Standardiser(nn.Module):
    """Gives each value's z-score among all that it has been given, itself included."""

    moments: torch.Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("moments", torch.zeros(3, dtype=torch.float64))  # a buffer, so that it is saved

    def forward(self, value: float) -> float:
        count, mean, squares = self.moments.tolist()
        count += 1
        new_mean = mean + (value - mean) / count  # Welford's update
        squares += (value - mean) * (value - new_mean)
        self.moments.copy_(torch.tensor([count, new_mean, squares], dtype=torch.float64))
        return (value - new_mean) / (squares / count) ** 0.5 if squares > 0 else 0.0


if TYPE_CHECKING:
    from apl_agents.psp.agent import PSP


def value_loss(values: Tensor, q_values: Tensor, log_pi: Tensor) -> Tensor:
    """Eq. 6: J_V = ½‖V − (Q − log π)‖², with a fresh action from the policy."""
    return 0.5 * (values - (q_values - log_pi).detach()).square().sum()


def q_target(reward: float, gamma: float, next_values: Tensor) -> Tensor:
    """Eq. 9: Q̂ = r + γ·V̄(s′)."""
    return reward + gamma * next_values


def q_loss(aligned_q_values: Tensor, aligned_targets: Tensor) -> Tensor:
    """Eq. 8: J_Q = ½‖Q′ − Q̂′‖²."""
    return 0.5 * (aligned_q_values - aligned_targets.detach()).square().sum()


def actor_loss(log_pi: Tensor, q_values: Tensor) -> Tensor:
    """Eq. 12: J_π = log π − mean Q."""
    return log_pi - q_values.mean()


@dataclass(kw_only=True)
class Losses(TrainingStats):
    value_loss: float
    q_loss: float
    actor_loss: float


class VectorisedSAC(OffPolicyAlgorithm["PSP"], LaggedNetworkPolyakUpdateAlgorithmMixin):
    """Trains a PSP agent's actor. `update(buffer, sample_size)` takes one gradient step for each transition drawn."""

    def __init__(self, *, policy: "PSP") -> None:
        super().__init__(policy=policy)
        task, settings = policy.task, policy.settings
        LaggedNetworkPolyakUpdateAlgorithmMixin.__init__(self, tau=settings.tau)
        self.q = Q_CRITICS[settings.q_critic](task, settings, policy.rng).to(task.device)
        self.v = VCritic(task, settings, policy.rng).to(task.device)
        self.target_v = self._add_lagged_network(self.v).requires_grad_(False)
        self.standardised = Standardiser()
        self._loss_sums, self._steps = np.zeros(3), 0
        adam = TorchOptimizerFactory(torch.optim.Adam, lr=settings.learning_rate, fused=True)
        self.v_optimiser = self._create_optimizer(self.v, adam)
        self.q_optimiser = self._create_optimizer(self.q, adam)
        self.actor_optimiser = self._create_optimizer(policy.actor, adam)
        self.vae = VAE(policy.rng).to(task.device) if settings.alignment == "vae" else None
        if self.vae is not None:
            self.vae_optimiser = self._create_optimizer(self.vae, adam)

    def _update_with_batch(self, batch: Any) -> Losses:
        actions, rewards = batch.act, batch.rew
        if "proposal" in batch.policy:  # collected through PCB; a random warm-up leaves it all zeros
            proposed = batch.policy.proposal.any(axis=1)
            actions = np.where(proposed[:, None], batch.policy.proposal, actions)
            rewards = np.where(proposed, rewards * batch.policy.reward_scale, rewards)
        if not np.isfinite(rewards).all():
            raise InputError("The buffer holds a reward that is NaN or infinite, which would ruin the networks.")
        next_states = np.where(batch.terminated, None, batch.obs_next)
        transitions = zip(states_of(batch.obs), actions, rewards.tolist(), next_states, strict=True)
        losses = np.mean([self.step(*transition) for transition in transitions], axis=0).tolist()
        return Losses(value_loss=losses[0], q_loss=losses[1], actor_loss=losses[2])

    @torch.enable_grad()
    def step(self, state: Any, action: np.ndarray, reward: float, next_state: Any | None) -> list[float]:
        """Lines 7 to 10, on one transition whose action is by pool id. Gives J_V, J_Q and J_π."""
        settings, device = self.policy.settings, self.policy.task.device
        rows = Rows.of(state, device)
        draw = self.policy.actor.sample(rows, self.policy.rng)
        scores = centred(draw.scores)
        log_pi = settings.temperature * (draw.log_pi - log_prior(draw.scores) if settings.score_prior else draw.log_pi)
        if settings.standardise_rewards:
            reward = self.standardised(reward)

        q_of = self.q(rows)
        with torch.no_grad():
            fresh_q = q_of(scores)
        j_v = value_loss(self._pooled(self.v(rows)), self._pooled(fresh_q), log_pi)
        self.v_optimiser.step(j_v)

        taken_q = self._pooled(q_of(scores_behind(as_tensor(action[state.indices], device))))
        if next_state is None:  # the last step does not bootstrap
            j_q = q_loss(taken_q, torch.full_like(taken_q, reward))
        else:
            targets = q_target(reward, settings.gamma, self._pooled(self.target_v(Rows.of(next_state, device))))
            j_q = q_loss(*self._aligned(taken_q, targets, state.indices, next_state.indices))
        self.q_optimiser.step(j_q)

        self.q.requires_grad_(False)  # the actor needs only Q's slope in the action
        j_pi = actor_loss(log_pi, self.q(rows)(scores))
        self.q.requires_grad_(True)
        self.actor_optimiser.step(j_pi)

        self._update_lagged_network_weights()
        losses = [j_v.item(), j_q.item(), j_pi.item()]
        self._loss_sums += losses
        self._steps += 1
        return losses

    def pop_losses(self) -> dict[str, float]:
        """Return the mean losses of the steps since the last call, or nothing if there were none."""
        sums, steps = self._loss_sums, self._steps
        self._loss_sums, self._steps = np.zeros(3), 0
        return dict(zip(("value_loss", "q_loss", "actor_loss"), (sums / steps).tolist(), strict=True)) if steps else {}

    def _pooled(self, values: Tensor) -> Tensor:
        """A scalar critic is the mean over rows, which equals pooling its last hidden layer."""
        return values.mean()[None] if self.policy.settings.critics == "scalar" else values

    def _aligned(self, values: Tensor, targets: Tensor, ids: np.ndarray, next_ids: np.ndarray) -> tuple[Tensor, Tensor]:
        """Eq. 8's W."""
        settings = self.policy.settings
        if settings.critics == "scalar":
            return values, targets
        if self.vae is not None:
            self.vae_optimiser.step(self.vae.loss([values, targets], self.policy.rng))
            return self.vae(values), self.vae(targets)
        if settings.alignment == "pad":
            return padded(values, targets)
        if settings.alignment == "id":
            return values, targets_by_id(ids, next_ids, targets)
        return align(values, targets, settings)


def scores_behind(weights: Tensor) -> Tensor:
    """The centred scores whose softmax is in proportion to `weights`."""
    return centred(weights.clamp_min(torch.finfo(weights.dtype).tiny).log())
