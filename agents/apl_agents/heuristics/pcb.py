"""PCB (Bang et al., 2024): another agent proposes candidates, and a balance sampler evens out the classes."""

import dataclasses
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from tianshou.data import Batch
from typing_extensions import override

from apl_agents.base import Agent, Observed, as_state, states_of
from apl_agents.heuristics.simple import selection_weights
from apl_agents.settings import PCBSettings
from apl_gym.core.query import draw_query, ms_indicator
from apl_gym.core.state import State, Task, with_junk_as_labelled
from apl_gym.errors import InputError
from apl_gym.utils.determinism import deterministic_cuda

PUBLISHED_SHARE = 0.1  # of the pool, in a proposal
# BADGE and Coreset take time in proportion to the pool times the proposal. A smaller share of a large pool would be
# cheap too, but leaves Coreset only outliers to propose. So the share stays, and the pool is subsampled.
SAMPLE_ROWS = 3000
SAMPLE_ROWS_PER_CLASS = 50


@dataclasses.dataclass(frozen=True, eq=False)
class Decision:
    """What PCB chose in one round, and what the agent inside needs in order to learn from it."""

    action: np.ndarray
    proposal: np.ndarray  # the base agent's action
    reward_scale: float  # turns the reward for `action` into the reward for `proposal`


class PCB(Agent):
    """PCB's balance sampler around another agent.

    The agent inside proposes about a tenth of the pool. Then, once for each place in the query, the sampler takes the
    class with the fewest labels, and picks a proposed candidate that is predicted as that class. The agent inside
    learns as if its proposal had been the action. A name with `_pcb` makes the same thing.

    Args:
        base: The agent that proposes.
        seed: The seed of the sampler's random choices.
        **settings: The fields of `PCBSettings`.

    Attributes:
        base: The agent inside.

    Raises:
        InputError: If `base` is not an `Agent`, or the seed or a setting is wrong.
    """

    _stream = Agent._stream + 1

    def __init__(self, base: Agent, seed: int | None = None, **settings: Any) -> None:
        if not isinstance(base, Agent):
            raise InputError(f"PCB wraps an agent, such as `make('badge', env)`, not {type(base).__name__}.")
        super().__init__(base.task, seed, **settings)
        self.base = base
        self.learns_from_reward = base.learns_from_reward
        self.reads_junk = base.reads_junk
        self.learned_from_validation, self.weights_digest = base.learned_from_validation, base.weights_digest
        self._last: Decision | None = None

    @classmethod
    @override
    def default_settings(cls, task: Task) -> PCBSettings:
        is_paper = task.preset == "paper"
        return PCBSettings(proposal_share=PUBLISHED_SHARE, fallback="random") if is_paper else PCBSettings()

    @override
    def weights(self, state: State) -> np.ndarray:
        self._last = self._decide(state)
        return self._last.action[state.indices]

    @override
    def observe(self, obs: Observed, action: ArrayLike, reward: float, next_obs: Observed, terminated: bool) -> None:
        if self._last is not None and np.array_equal(action, self._last.action):
            action, reward = self._last.proposal, reward * self._last.reward_scale
        self.base.observe(obs, action, reward, next_obs, terminated)

    @override
    def reset(self, seed: int | None = None) -> None:
        super().reset(seed)
        self.base.reset(seed)

    @override
    def pop_metrics(self) -> dict[str, float]:
        return self.base.pop_metrics()

    @deterministic_cuda()
    def forward(self, batch: Batch, state: Any = None, **kwargs: Any) -> Batch:
        """Choose a `Collector`'s actions, and store the proposals in `policy` for the inner agent's algorithm."""
        decisions = [self._decide(as_state(observed)) for observed in states_of(batch.obs)]
        return Batch(
            act=np.stack([decision.action for decision in decisions]),
            policy=Batch(
                proposal=np.stack([decision.proposal for decision in decisions]),
                reward_scale=np.array([decision.reward_scale for decision in decisions]),
            ),
        )

    def _decide(self, whole: State) -> Decision:
        state, size = self._proposal_request(whole)
        rows = len(state.indices)
        proposal = self.base.compute_action(dataclasses.replace(state, query_size=np.int64(size)))
        weights = proposal[state.indices]
        if len(state.labels) == 0 and weights.min() == weights.max():
            uniform = self._by_pool_id(np.ones(len(whole.indices)), whole)  # the first query that all heuristics share
            return Decision(uniform, proposal, 1.0)
        drawn = draw_query(weights, size, self.rng, self.task.sampling)
        count = min(int(state.query_size), rows)
        predicted = state.probabilities[drawn.positions].argmax(axis=1)
        # Junk counts too. A class that attracts it would otherwise stay the rarest, and take every query.
        class_counts = np.bincount(with_junk_as_labelled(state).labels, minlength=self.task.n_classes)
        chosen = drawn.positions[balance_classes(predicted, class_counts, count, self.rng, self.settings.fallback)]
        scale = reward_scale(drawn.ms_indicator, count) if self.task.reward_has_indicator else 1.0
        return Decision(self._by_pool_id(selection_weights(chosen, rows), state), proposal, scale)

    def _proposal_request(self, state: State) -> tuple[State, int]:
        """Return the state that the agent inside is shown, and the number of candidates that it must propose."""
        settings, query_size = self.settings, int(state.query_size)
        pool_size = len(state.indices) + len(np.union1d(state.labelled_indices, state.junk_indices))
        most = max(SAMPLE_ROWS, SAMPLE_ROWS_PER_CLASS * max(self.task.n_classes, query_size))
        may_subsample = self.base.slower_for_larger_queries and not (settings.proposal_size or settings.proposal_share)
        if may_subsample and len(state.indices) > most:
            rows = np.sort(self.rng.choice(len(state.indices), most, replace=False))
            state, pool_size = state.subset(rows), most
        size = settings.proposal_size or round((settings.proposal_share or PUBLISHED_SHARE) * pool_size)
        if self.task.shortlist_size and not settings.proposal_size:  # a tenth of it would leave nothing to balance
            size = max(size, len(state.indices) // 2)
        return state, min(max(size, query_size), len(state.indices))


def balance_classes(
    predicted: np.ndarray, class_counts: np.ndarray, count: int, rng: np.random.Generator, fallback: str
) -> np.ndarray:
    """Pick `count` candidates, each predicted as the class that has the fewest labels and picks so far.

    Args:
        predicted: Each proposed candidate's predicted class, shape `(p,)`.
        class_counts: The number of labels of each class, shape `(K,)`.
        count: The query size, at most p.
        rng: Chooses among the candidates of one class.
        fallback: See `PCBSettings.fallback`.

    Returns:
        Positions in `predicted`, shape `(count,)`.
    """
    waiting: list[list[int]] = [[] for _ in class_counts]
    for candidate in rng.permutation(len(predicted)):
        waiting[predicted[candidate]].append(candidate)
    counts = class_counts.astype(np.float64)
    picked: list[int] = []
    while len(picked) < count:
        rarest = counts.argmin()  # ties go to the lowest index, as in PCB's program
        if waiting[rarest]:
            picked.append(waiting[rarest].pop())
            counts[rarest] += 1
        elif fallback == "next_rarest":
            counts[rarest] = np.inf
        else:
            left = [candidate for candidates in waiting for candidate in candidates]
            picked.extend(rng.choice(left, count - len(picked), replace=False))
    return np.array(picked)


def reward_scale(proposal_indicator: float, count: int) -> float:
    """Compute the factor that turns the query's reward into the proposal's.

    Eq. 4's reward is a multiple of the MS indicator (eq. 3). This divides out the indicator of an outright choice of
    `count` candidates, and multiplies by that of the proposal.
    """
    outright = ms_indicator(np.ones(count), np.full(count, 1 / count))
    return proposal_indicator / outright if count > 1 else 1.0  # one row's indicator is 0, and so is its reward
