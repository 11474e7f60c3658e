"""The Tianshou algorithms that train a `CandidatePolicy`, from a buffer of whole episodes that `rollouts.play` filled.

A reward is read as the gain in a score, and an episode's return is the mean of that score over its rounds.
"""

import dataclasses
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from tianshou.algorithm.algorithm_base import OnPolicyAlgorithm, TrainingStats
from tianshou.algorithm.optim import AdamOptimizerFactory, TorchOptimizerFactory
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.checkpoint import checkpoint

from apl_agents.learned.evidence import Evidence, mean_over
from apl_agents.learned.policy import CandidatePolicy
from apl_agents.rl.pgpe import episode_return
from apl_agents.rl.rollouts import Choices, Decision, split_episodes
from apl_gym.core.batch_state import BatchState
from apl_gym.errors import InputError

_BELIEF_BATCH = 8
_BELIEF_SHARE = 1 / 3  # of the states. Those of one episode are much alike
_MOST_KEPT = 1 << 21  # features in a query. Beyond it, activations are computed again in the backward pass

Item = TypeVar("Item")


@dataclasses.dataclass(kw_only=True)
class HindsightStats(TrainingStats):
    """The mean squared error of the predicted gains, and the belief's cross-entropy."""

    gain_loss: float
    belief_loss: float


class HindsightLearning(OnPolicyAlgorithm[CandidatePolicy]):
    """Teach the network each candidate's gain in hindsight, and the belief each row's true label.

    `update(buffer, batch_size, repeat)` makes `repeat` passes over the lessons, `batch_size` at a time.

    Args:
        policy: The policy.
        learning_rate: Adam's for the network. The belief has fewer steps, and twice that.
    """

    def __init__(self, *, policy: CandidatePolicy, learning_rate: float = 2e-3) -> None:
        super().__init__(policy=policy)
        adam, faster = AdamOptimizerFactory(lr=learning_rate), AdamOptimizerFactory(lr=2 * learning_rate)
        self.gain_optimiser = self._create_optimizer(policy.network, adam, max_grad_norm=1.0)
        self.belief_optimiser = self._create_optimizer(policy.belief, faster, max_grad_norm=1.0)

    def _update_with_batch(self, batch: Any, batch_size: int | None, repeat: int) -> HindsightStats:
        decisions: list[Decision] = list(batch.obs)
        if any(decision.state is None for decision in decisions):
            raise InputError("These episodes were played without hindsight.")
        lessons, losses = [lesson for decision in decisions for lesson in decision.lessons], []
        for _ in range(repeat):
            for some in _minibatches(lessons, batch_size, self.policy.rng):
                features, free, gains = (pad_sequence(list(part), batch_first=True) for part in zip(*some, strict=True))
                errors, mask = self.policy.predict(features, free).masked_fill(~free, 0) - gains, free.float()
                loss = mean_over((errors - mean_over(errors, mask)).square(), mask).mean()  # only differences count
                self.gain_optimiser.step(loss)
                losses.append(loss.item())
        return HindsightStats(gain_loss=float(np.mean(losses)), belief_loss=self._train_belief(decisions))

    def _train_belief(self, decisions: Sequence[Decision]) -> float:
        rng, by_shape, losses = self.policy.rng, defaultdict(list), []
        for decision in decisions:
            assert decision.state is not None
            by_shape[decision.state.probabilities.shape].append((decision.labels, *vars(decision.state).values()))
        batches = [some for alike in by_shape.values() for some in _minibatches(alike, _BELIEF_BATCH, rng)]
        for place in rng.permutation(len(batches))[: 1 + int(_BELIEF_SHARE * len(batches))]:
            labels, *parts = map(torch.cat, zip(*batches[place], strict=True))
            names = (field.name for field in dataclasses.fields(BatchState))
            evidence = Evidence(BatchState(**dict(zip(names, parts, strict=True))))
            self.belief_optimiser.step(loss := self.policy.belief(evidence).loss(labels, evidence.rows))
            losses.append(loss.item())
        return float(np.mean(losses))


@dataclasses.dataclass(kw_only=True)
class PPOStats(TrainingStats):
    """The clipped loss, a pick's mean entropy, and the share of queries whose ratio was clipped."""

    loss: float
    entropy: float
    clipped: float


class QueryPPO(OnPolicyAlgorithm[CandidatePolicy]):
    """Proximal policy optimisation (Schulman et al., 2017), in which an action is a whole query.

    A query is drawn one row at a time, so its log-probability is the sum of its picks'. The baseline is not a critic,
    but the other episodes on the same task, since tasks differ far more than queries do.

    Args:
        policy: The policy. Its network and its bonus are trained.
        temperature: That at which the episodes were played.
        learning_rate: Adam's.
        clip: How far a query's probability ratio may leave 1.
    """

    def __init__(
        self, *, policy: CandidatePolicy, temperature: float, learning_rate: float = 1e-3, clip: float = 0.2
    ) -> None:
        super().__init__(policy=policy)
        self.temperature, self.clip = temperature, clip
        trained = nn.ModuleList([policy.network, nn.ParameterList([policy.bonus])])
        self.optimiser = self._create_optimizer(trained, AdamOptimizerFactory(lr=learning_rate), max_grad_norm=1.0)

    def log_probability(self, choices: Choices) -> tuple[Tensor, Tensor]:
        """Return the log-probability of a query, in the order picked, and the mean entropy of its picks."""
        if torch.is_grad_enabled() and choices.features.numel() > _MOST_KEPT:
            return checkpoint(self._log_probability, choices, use_reentrant=False)
        return self._log_probability(choices)

    def _log_probability(self, choices: Choices) -> tuple[Tensor, Tensor]:
        logits = self.policy.preferences(choices.features.float(), choices.free) / self.temperature
        logs = logits.masked_fill(~choices.free, -1e9).log_softmax(dim=1)
        return logs.gather(1, choices.picks[:, None]).sum(), -(logs.exp() * logs).sum(dim=1).mean()

    def _update_with_batch(self, batch: Any, batch_size: int | None, repeat: int) -> PPOStats:
        if any(decision.choices is None for decision in batch.obs):
            raise InputError("PPO needs episodes that were played at a temperature above 0.")
        self.policy.eval()  # as it played: dropout or a batch's statistics would change the probabilities
        episodes = split_episodes(batch)
        to_go = [returns_to_go(episode.rew) for episode in episodes]
        advantages = np.concatenate(compare_within_tasks(to_go, [episode.obs[0].task for episode in episodes]))
        with torch.no_grad():
            before = [self.log_probability(decision.choices)[0] for decision in batch.obs]
        steps, logged = list(zip(batch.obs, before, advantages.tolist(), strict=True)), []
        for _ in range(repeat):
            for some in _minibatches(steps, batch_size, self.policy.rng):
                decisions, old, advantage = zip(*some, strict=True)
                logs, entropy = map(
                    torch.stack, zip(*(self.log_probability(each.choices) for each in decisions), strict=True)
                )
                ratio, worth = (logs - torch.stack(old)).clamp(max=10).exp(), torch.tensor(advantage).to(logs)
                loss = -torch.minimum(ratio * worth, ratio.clamp(1 - self.clip, 1 + self.clip) * worth).mean()
                self.optimiser.step(loss)
                logged.append(
                    [loss.item(), entropy.mean().item(), ((ratio - 1).abs() > self.clip).float().mean().item()]
                )
        return PPOStats(**dict(zip(("loss", "entropy", "clipped"), np.mean(logged, axis=0).tolist(), strict=True)))


@dataclasses.dataclass(kw_only=True)
class SearchStats(TrainingStats):
    """The norm of the gradient by the bonus."""

    gradient_norm: float


class BonusSearch(OnPolicyAlgorithm[CandidatePolicy]):
    """PGPE (Sehnke et al., 2010) on the bonus: move it towards the perturbations that did better on their task.

    A gain in hindsight is that of one label, now. The return also counts what a label is worth later, and what it
    tells the policy. It is a far weaker signal, so it tunes only these few weights.

    Args:
        policy: The policy.
        learning_rate: SGD's.
    """

    def __init__(self, *, policy: CandidatePolicy, learning_rate: float = 0.8) -> None:
        super().__init__(policy=policy)
        sgd = TorchOptimizerFactory(torch.optim.SGD, lr=learning_rate)
        self.optimiser = self._create_optimizer(nn.ParameterList([policy.bonus]), sgd)

    def _update_with_batch(self, batch: Any, batch_size: int | None, repeat: int) -> SearchStats:
        episodes = split_episodes(batch)
        returns = [np.array([episode_return(episode.rew)]) for episode in episodes]
        advantages = np.concatenate(compare_within_tasks(returns, [episode.obs[0].task for episode in episodes]))
        gradient = advantages @ np.stack([episode.policy.noise[0] for episode in episodes]) / len(episodes)
        self.optimiser.step(-self.policy.bonus @ torch.from_numpy(gradient).to(self.policy.bonus))
        return SearchStats(gradient_norm=float(np.linalg.norm(gradient)))


def returns_to_go(rewards: np.ndarray) -> np.ndarray:
    """Compute the part of an episode's return that comes from each step on. A gain counts in every later round."""
    weighted = rewards * np.arange(len(rewards), 0, -1) / len(rewards)
    return np.cumsum(weighted[::-1])[::-1]


def compare_within_tasks(values: Sequence[np.ndarray], tasks: Sequence[int]) -> list[np.ndarray]:
    """Subtract from each episode's values the mean over its task's episodes, and bring all to a spread of 1.

    An episode that ended before the others counts as 0 from there on.

    Raises:
        InputError: If a value is not finite.
    """
    if not np.isfinite(np.concatenate(values)).all():
        raise InputError("A reward is NaN or infinite, which would ruin the weights.")
    by_task, longest = defaultdict(list), max(map(len, values))
    for task, each in zip(tasks, values, strict=True):
        by_task[task].append(np.pad(each, (0, longest - len(each))))
    centred = [each - np.mean(by_task[task], axis=0)[: len(each)] for task, each in zip(tasks, values, strict=True)]
    spread = np.concatenate(centred).std() + 1e-9
    return [(each / spread).clip(-2.5, 2.5) for each in centred]


def _minibatches(items: Sequence[Item], size: int | None, rng: np.random.Generator) -> Iterator[list[Item]]:
    order, size = rng.permutation(len(items)), size or len(items)
    return ([items[place] for place in order[start : start + size]] for start in range(0, len(items), size))
