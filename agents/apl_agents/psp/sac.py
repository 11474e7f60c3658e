"""PSP's update: the losses of the vectorised soft actor-critic, and the gradient step of Algorithm 1."""

import copy
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from tianshou.algorithm.algorithm_base import LaggedNetworkPolyakUpdateAlgorithmMixin, OffPolicyAlgorithm, TrainingStats
from tianshou.algorithm.optim import TorchOptimizerFactory
from torch import Tensor, nn
from typing_extensions import override

from apl_agents.base import as_tensor, states_of
from apl_agents.psp.actor import ActorAgent, centre_scores, log_prior
from apl_agents.psp.alignment import VAE, align, pad_to_match, targets_by_id
from apl_agents.psp.networks import Q_CRITICS, Rows, VCritic
from apl_gym.errors import InputError
from apl_gym.utils.determinism import deterministic_cuda

LOSS_NAMES = ("value_loss", "q_loss", "actor_loss")


def value_loss(values: Tensor, q_values: Tensor, log_pi: Tensor) -> Tensor:
    """Compute J_V = ½‖V − (Q − log π)‖² (eq. 6), where Q is that of a fresh action from the policy."""
    return 0.5 * (values - (q_values - log_pi).detach()).square().sum()


def q_target(reward: float, gamma: float, next_values: Tensor) -> Tensor:
    """Compute Q̂ = r + γ·V̄(s′) (eq. 9)."""
    return reward + gamma * next_values


def q_loss(aligned_q_values: Tensor, aligned_targets: Tensor) -> Tensor:
    """Compute J_Q = ½‖Q′ − Q̂′‖² (eq. 8)."""
    return 0.5 * (aligned_q_values - aligned_targets.detach()).square().sum()


def actor_loss(log_pi: Tensor, q_values: Tensor) -> Tensor:
    """Compute J_π = log π − mean Q (eq. 12)."""
    return log_pi - q_values.mean()


def scores_from_weights(weights: Tensor) -> Tensor:
    """Recover the centred scores whose softmax is in proportion to `weights`."""
    return centre_scores(weights.clamp_min(torch.finfo(weights.dtype).tiny).log())


class Standardiser(nn.Module):
    """A running z-score of rewards. The hybrid reward can reach −100, and a gain in accuracy is nearer 0.01."""

    moments: torch.Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("moments", torch.zeros(3, dtype=torch.float64))  # a buffer, so that it is saved

    def forward(self, value: float) -> float:
        """Add a value to the running moments, and return its z-score."""
        count, mean, squares = self.moments.tolist()
        count += 1
        new_mean = mean + (value - mean) / count  # Welford's update
        squares += (value - mean) * (value - new_mean)
        self.moments.copy_(torch.tensor([count, new_mean, squares], dtype=torch.float64))
        return (value - new_mean) / (squares / count) ** 0.5 if squares > 0 else 0.0


@dataclass(kw_only=True)
class Losses(TrainingStats):
    """The mean losses of one `update`, as Tianshou logs them."""

    value_loss: float
    q_loss: float
    actor_loss: float


class VectorisedSAC(OffPolicyAlgorithm[ActorAgent], LaggedNetworkPolyakUpdateAlgorithmMixin):
    """PSP's critics and its update, as a Tianshou `OffPolicyAlgorithm`. It is `agent.algorithm`.

    `update(buffer, sample_size)` takes one gradient step for each transition that it draws.

    Args:
        policy: The agent whose actor it trains, and whose settings and generator it uses.
    """

    def __init__(self, *, policy: ActorAgent) -> None:
        super().__init__(policy=policy)
        task, settings = policy.task, policy.settings
        LaggedNetworkPolyakUpdateAlgorithmMixin.__init__(self, tau=settings.tau)
        self.q = Q_CRITICS[settings.q_critic](task, settings, policy.rng).to(task.device)
        self.v = VCritic(task, settings, policy.rng).to(task.device)
        self.target_v = self._add_lagged_network(self.v).requires_grad_(False)
        self.standardised = Standardiser()
        self._totals = np.zeros(1 + len(LOSS_NAMES))  # of steps and losses, changed in place since copies share it
        adam = TorchOptimizerFactory(torch.optim.Adam, lr=settings.learning_rate, fused=True)
        self.v_optimiser = self._create_optimizer(self.v, adam)
        self.q_optimiser = self._create_optimizer(self.q, adam)
        self.actor_optimiser = self._create_optimizer(policy.actor, adam)
        self.vae = VAE(policy.rng).to(task.device) if settings.alignment == "vae" else None
        if self.vae is not None:
            self.vae_optimiser = self._create_optimizer(self.vae, adam)

    def bound_to(self, policy: ActorAgent | None) -> Self:
        """Return a copy with the same networks and optimisers, which refers to this policy or to none.

        An agent and an algorithm that held each other would stay in memory until a full garbage collection.
        """
        bound = copy.copy(self)
        vars(bound).update(_modules=self._modules | {"policy": policy}, _unbound=None if policy is None else self)
        return bound

    @override
    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name != "policy" and (unbound := vars(self).get("_unbound")) is not None:
            setattr(unbound, name, value)  # so that `agent.algorithm.name = value` outlasts this copy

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
    @deterministic_cuda()
    def step(self, state: Any, action: np.ndarray, reward: float, next_state: Any | None) -> list[float]:
        """Take one gradient step on V, Q and the actor, and update the target V (Algorithm 1, lines 7 to 10).

        Args:
            state: A `State`, or a state from the agent's replay buffer.
            action: A weight for each pool id, shape `(N,)`.
            reward: The step's reward.
            next_state: The state after the step, or None if the episode ended.

        Returns:
            The losses J_V, J_Q and J_π.
        """
        settings, device = self.policy.settings, self.policy.task.device
        rows = Rows.of(state, device, settings.state)
        draw = self.policy.actor.sample(rows, self.policy.rng)
        scores = centre_scores(draw.scores)
        log_pi = settings.temperature * (draw.log_pi - log_prior(draw.scores) if settings.score_prior else draw.log_pi)
        if settings.standardise_rewards:
            reward = self.standardised(reward)

        q_of = self.q(rows)
        with torch.no_grad():
            fresh_q = q_of(scores)
        j_v = value_loss(self._pool(self.v(rows)), self._pool(fresh_q), log_pi)
        self.v_optimiser.step(j_v)

        taken_q = self._pool(q_of(scores_from_weights(as_tensor(action[state.indices], device))))
        if next_state is None:  # the last step does not bootstrap
            j_q = q_loss(taken_q, torch.full_like(taken_q, reward))
        else:
            next_values = self.target_v(Rows.of(next_state, device, settings.state))
            targets = q_target(reward, settings.gamma, self._pool(next_values))
            j_q = q_loss(*self._align(taken_q, targets, state.indices, next_state.indices))
        self.q_optimiser.step(j_q)

        self.q.requires_grad_(False)  # the actor needs only Q's slope in the action
        j_pi = actor_loss(log_pi, self.q(rows)(scores))
        self.q.requires_grad_(True)
        self.actor_optimiser.step(j_pi)

        self._update_lagged_network_weights()
        losses = [j_v.item(), j_q.item(), j_pi.item()]
        self._totals += [1, *losses]
        return losses

    def pop_losses(self) -> dict[str, float]:
        """Return the mean losses of the steps since the last call, or nothing if there were none."""
        steps, *sums = self._totals.tolist()
        self._totals.fill(0)
        return {name: total / steps for name, total in zip(LOSS_NAMES, sums, strict=True)} if steps else {}

    def _pool(self, values: Tensor) -> Tensor:
        """Average over the candidates for a scalar critic, which equals pooling its last hidden layer."""
        return values.mean()[None] if self.policy.settings.critics == "scalar" else values

    def _align(self, values: Tensor, targets: Tensor, ids: np.ndarray, next_ids: np.ndarray) -> tuple[Tensor, Tensor]:
        """Pair the Q-values with their targets (eq. 8's W)."""
        settings = self.policy.settings
        if settings.critics == "scalar":
            return values, targets
        if self.vae is not None:
            self.vae_optimiser.step(self.vae.loss([values, targets], self.policy.rng))
            return self.vae(values), self.vae(targets)
        if settings.alignment == "pad":
            return pad_to_match(values, targets)
        if settings.alignment == "id":
            return values, targets_by_id(ids, next_ids, targets)
        return align(values, targets, settings)
