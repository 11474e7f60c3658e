"""Playing a `CandidatePolicy` on drawn tasks, and keeping of each step what its algorithms learn from."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
import torch
from tianshou.data import Batch, ReplayBuffer
from torch import Tensor

from apl_agents.learned.evidence import take_rows
from apl_agents.learned.open_query import OpenQuery
from apl_agents.learned.policy import CandidatePolicy
from apl_agents.rl.gains import standardised_gains
from apl_gym.core.batch_state import BatchState
from apl_gym.core.state import State
from apl_gym.envs.task_batch import Hindsight
from apl_gym.envs.task_source import DrawnTask
from apl_gym.wrappers.task_sampler import TaskSampler

LESSON_ROWS = 80
"""The candidates whose gain in hindsight is computed at a pick."""


class Lesson(NamedTuple):
    """Some rows at one pick: their `features` `(R, F)`, whether they were `free` `(R,)`, and their `gains` `(R,)`."""

    features: Tensor
    free: Tensor
    gains: Tensor


class Choices(NamedTuple):
    """Every pick of a query: the `features` `(Q, N, F)`, which rows were `free` `(Q, N)`, and the `picks` `(Q,)`."""

    features: Tensor
    free: Tensor
    picks: Tensor


@dataclasses.dataclass(eq=False)
class Decision:
    """One step of one episode. It is the `obs` of a transition, which Tianshou's buffer stores by reference.

    Attributes:
        task: The number of its task. Episodes on one task are compared with each other.
        choices: If the query was drawn at a temperature, all its picks.
        lessons: With hindsight, the gains at a few of its picks.
        state: With hindsight, what the policy saw, as a batch of one.
        labels: With hindsight, the true labels of its rows, shape `(1, N)`.
    """

    task: int
    choices: Choices | None = None
    lessons: list[Lesson] = dataclasses.field(default_factory=list)
    state: BatchState | None = None
    labels: Tensor | None = None


class Tasks(Protocol):
    """Tasks that step together, as those of a `TaskBatch` do."""

    @property
    def running(self) -> Tensor:
        """Which tasks have another round, shape `(B,)`."""

    def state(self) -> BatchState:
        """Return what an agent may see."""

    def step(self, picks: Tensor) -> Tensor:
        """Play a round, and return the rewards."""


class SingleTask:
    """One task in the ordinary environment, with any learner and reward, as a batch of one."""

    def __init__(self, sampler: TaskSampler, task: DrawnTask, seed: int, policy: CandidatePolicy) -> None:
        self._env, self._policy = sampler, policy
        self._observation, _ = sampler.reset(seed=seed, options={"task": task})
        self._is_running = True

    @property
    def running(self) -> Tensor:
        """Whether it has another round, shape `(1,)`."""
        return torch.tensor([self._is_running])

    def state(self) -> BatchState:
        """Return what an agent may see."""
        return self._policy.as_batch(State.from_observation(self._observation))

    def step(self, picks: Tensor) -> Tensor:
        """Label the candidates `picks` `(1, Q)`, and return the reward, shape `(1,)`."""
        action = np.zeros(self._env.largest_task.pool_size, np.float32)
        action[self._observation["indices"][picks[0].cpu().numpy()]] = 1
        self._observation, reward, terminated, truncated, _ = self._env.step(action)
        self._is_running = not (terminated or truncated)  # a wrapper may end it early
        return torch.tensor([reward], dtype=torch.float64)


def play(
    policy: CandidatePolicy,
    tasks: Tasks,
    numbers: Sequence[int],
    buffer: ReplayBuffer,
    *,
    noise: np.ndarray,
    exploration: float = 0.0,
    temperature: float = 0.0,
    hindsight: Hindsight | None = None,
) -> None:
    """Play an episode of each of B tasks, and add them to a buffer, one after another.

    Args:
        policy: What picks. Its `rng` makes every random choice.
        tasks: The tasks, at their start.
        numbers: The `Decision.task` of each.
        buffer: A transition's `obs` is a `Decision`, and its `policy.noise` is the episode's.
        noise: The direction in which each episode's bonus is perturbed, shape `(B, len(policy.bonus))`.
        exploration: The factor on that noise.
        temperature: As `CandidatePolicy.choose` takes it.
        hindsight: The tasks' unpaid labels. The policy acts without them.
    """
    perturbation = exploration * torch.from_numpy(noise).to(policy.bonus)
    episodes: list[list[tuple[Decision, float]]] = [[] for _ in numbers]
    while any(running := tasks.running.cpu().tolist()):
        state = tasks.state()
        recorder = _Recorder(state, numbers, policy.rng, hindsight, keeps_choices=temperature > 0)
        picks = policy.choose(state, perturbation=perturbation, temperature=temperature, watcher=recorder)
        steps = zip(recorder.decisions(), tasks.step(picks).cpu().tolist(), strict=True)
        for episode, step, is_running in zip(episodes, steps, running, strict=True):
            episode += [step] if is_running else []
    for episode, direction in zip(episodes, noise, strict=True):
        for place, (decision, reward) in enumerate(episode, 1):
            ends = {"terminated": place == len(episode), "truncated": False}
            buffer.add(Batch(obs=decision, act=0, rew=reward, policy=Batch(noise=direction), **ends))  # type: ignore[arg-type]


def split_episodes(batch: Batch) -> list[Batch]:
    """Split the transitions of whole episodes, which `play` added in order."""
    ends = np.flatnonzero(batch.done) + 1
    return [batch[start:end] for start, end in zip([0, *ends[:-1]], ends, strict=True)]


class _Recorder:
    """Watches the picks of one round."""

    def __init__(
        self,
        state: BatchState,
        numbers: Sequence[int],
        rng: np.random.Generator,
        hindsight: Hindsight | None,
        *,
        keeps_choices: bool,
    ) -> None:
        self._state, self._numbers, self._rng, self._hindsight = state, numbers, rng, hindsight
        self._keeps_choices, self._place = keeps_choices, 0
        self._choices: list[Choices] = []
        self._lessons: list[Lesson] = []
        # The first labels matter most, and their gains change most from one pick to the next.
        shots, size = float((state.answers >= 0).sum() / state.class_mask.sum()), int(state.query_size.max())
        self._studied = rng.permutation(size)[: 3 if shots < 1.5 else 2 if shots < 4.5 else 1]

    def __call__(self, query: OpenQuery, features: Tensor, picks: Tensor) -> None:
        if self._keeps_choices:
            self._choices.append(Choices(features.half(), query.free, picks))
        if self._hindsight is not None and self._place in self._studied:
            order = torch.from_numpy(self._rng.random(query.free.shape)).to(features) + query.free
            rows = order.topk(min(LESSON_ROWS, order.shape[1])).indices
            free = query.free.gather(1, rows) & (picks >= 0)[:, None]
            gains = standardised_gains(query.evidence, self._hindsight, self._state.row_mask & ~query.free, rows, free)
            self._lessons.append(Lesson(take_rows(features, rows), free, gains))
        self._place += 1

    def decisions(self) -> list[Decision]:
        """Return each task's record of the round. Call it before the step, which overwrites the state."""
        decisions = [Decision(number) for number in self._numbers]
        state = dataclasses.replace(self._state, probabilities=self._state.probabilities.clone())
        for slot, (decision, size) in enumerate(zip(decisions, state.query_size.cpu().tolist(), strict=True)):
            if self._choices and size:
                parts = zip(*self._choices[:size], strict=True)
                decision.choices = Choices(*(torch.stack([each[slot] for each in part]) for part in parts))
            if self._hindsight is not None:
                lessons = (Lesson(*(part[slot] for part in lesson)) for lesson in self._lessons)
                decision.lessons = [lesson for lesson in lessons if lesson.free.any()]
                decision.state = BatchState(**{name: part[slot : slot + 1] for name, part in vars(state).items()})
                decision.labels = self._hindsight.labels[slot : slot + 1]
        return decisions
