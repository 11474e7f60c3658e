"""Estimating how long runs will take, from short trials of their environments and agents."""

import contextlib
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from apl_agents.base import Agent
from apl_agents.registry import make
from apl_bench.results.records import HEURISTICS
from apl_bench.runner.executors import Job, reproducibly
from apl_bench.runner.identity import Setup, digest
from apl_bench.runner.planning import Plan
from apl_bench.runner.rollout import unwrap
from apl_gym.config.overrides import flatten_keys
from apl_gym.core.state import Observation
from apl_gym.data.junk import JUNK
from apl_gym.envs.active_prompt import ActivePromptEnv
from apl_gym.utils.timing import work_seconds

_MAX_ENV_SECONDS = 2.0  # after which an environment's trial takes no further step
_MAX_SECONDS_TO_REPEAT = 20.0  # the first call of an agent may compile or import, for up to about this long
_MAX_AGENT_SECONDS = 10.0  # of all trials, after which the variants of an agent share one
_QUICK_STAND_IN = {"learner": "residual", "training": "plain", "self_training": False, "reward": "hybrid"}
# Setups with a quick learner that agree on these take about as long, and share one trial.
_SETTINGS_THAT_DECIDE_TIME = (
    *("learner", "training", "rounds", "query_size", "shots", "self_training", "max_candidates", "rules", "wrappers"),
    *("preset", "initial_labels", "reward", "long_tail", "junk", "near_copies", "pool_share"),
    *("residual.by_gradient", "residual.schedule", "residual.steps", "residual.epochs"),
)


class _Step(NamedTuple):
    """The arguments of `Agent.observe`."""

    obs: Observation
    action: np.ndarray
    reward: float
    next_obs: Observation
    terminated: bool


class _Episode(NamedTuple):
    """A trial of an environment: the seconds of each round from 0, and its first and its middle step."""

    seconds: list[float]
    steps: list[_Step]


def seconds_by_setup(jobs: Sequence[Job], plan: Plan, *, dry_run: bool = False) -> dict[str, list[float]]:
    """Estimate the seconds of each round from 0, for each setup among the jobs.

    Only a dry run tries out a user's agent, which may crash the process or keep what it sees. Otherwise a setup whose
    trial raises counts as no time: its own runs will fail, and the others go on.
    """
    trials, seconds = _Trials(plan), {}
    by_setup: dict[str, list[Job]] = {}
    for job in jobs:
        by_setup.setdefault(job.setup.id, []).append(job)
    for setup_id, own in by_setup.items():
        setup, overlap_share = own[0].setup, np.mean([job.overlap for job in own])
        total = np.zeros(0)
        with reproducibly(setup.threads, 0), contextlib.suppress(*() if dry_run else [Exception]):
            total = np.array(trials.episode(setup).seconds)
            if dry_run or not setup.has_users_agent:
                total += trials.agent(setup, setup.agent, setup.agent_changes)
            for name in HEURISTICS if overlap_share else ():
                total += overlap_share * trials.agent(setup, name, {})
        seconds[setup_id] = total.tolist()
    return seconds


class _Trials:
    """Tries out environments and agents, each only once."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._key, self._episode = "", _Episode([], [])  # only the latest keeps its observations, which are large
        self._seconds: dict[str, list[float]] = {}
        self._agents: dict[str, np.ndarray] = {}
        self._agent_seconds = 0.0

    def episode(self, setup: Setup, *, needs_steps: bool = False) -> _Episode:
        key = self._key_of(setup)
        if key != self._key and (needs_steps or key not in self._seconds):
            env = self._plan.envs.env(setup.bank, setup.env)
            if (declared := _learners_estimate(unwrap(env))) is None:
                self._episode = _play(env)
            else:
                quick = self._plan.envs.env(setup.bank, setup.env | _QUICK_STAND_IN)
                self._episode = _Episode(declared, _play(quick).steps)
            self._key, self._seconds[key] = key, self._episode.seconds
        return self._episode if key == self._key else _Episode(self._seconds[key], [])

    def agent(self, setup: Setup, name: str, changes: dict[str, Any]) -> np.ndarray:
        """Return an agent's seconds in each round from 0."""
        any_variant = digest(self._key_of(setup), name)
        key = digest(any_variant, changes)
        if key not in self._agents and any_variant in self._agents and self._agent_seconds > _MAX_AGENT_SECONDS:
            return self._agents[any_variant]
        if key not in self._agents:
            start, episode = time.perf_counter(), self.episode(setup, needs_steps=True)
            env = unwrap(self._plan.envs.env(setup.bank, setup.env))
            making, agent = work_seconds(lambda: make(name, env, 0, **changes))
            rounds = _agent_seconds(agent, episode.steps, len(episode.seconds) - 1)
            self._agents[key] = self._agents[any_variant] = np.array([making, *rounds])
            self._agent_seconds += time.perf_counter() - start
        return self._agents[key]

    def _key_of(self, setup: Setup) -> str:
        settings = flatten_keys(setup.env)
        is_slow = setup.id in self._plan.slow
        return digest(setup.bank, settings if is_slow else [settings[name] for name in _SETTINGS_THAT_DECIDE_TIME])


def _play(env: gymnasium.Env) -> _Episode:
    """Time a reset and random queries, up to the middle of the episode. The last one timed stands for the rest."""
    inner, steps = unwrap(env), list[_Step]()
    rounds, action = len(_label_counts(inner)), np.ones(inner.task.pool_size, np.float32)
    reset, (observation, _) = work_seconds(lambda: env.reset(seed=0))
    if reset < _MAX_ENV_SECONDS:  # the first reset also makes the bank's tensors
        reset, (observation, _) = work_seconds(lambda: env.reset(seed=0))
    seconds = [reset]
    while inner.is_running and len(seconds) <= rounds // 2 + 1 and (not steps or sum(seconds[1:]) < _MAX_ENV_SECONDS):
        took, (following, reward, terminated, *_) = work_seconds(lambda: env.step(action))
        steps[1:] = [_Step(observation, action, float(reward), following, terminated)]
        seconds.append(took)
        observation = following
    return _Episode(seconds + seconds[-1:] * (rounds + 1 - len(seconds)), steps)


def _agent_seconds(agent: Agent, steps: Sequence[_Step], rounds: int) -> np.ndarray:
    """Time an agent's first round, and a middle one in place of the others."""
    if not steps:
        return np.zeros(rounds)
    first, middle = steps[0], steps[-1]
    labelled = middle.obs if len(steps) > 1 or rounds == 1 else middle.next_obs

    def once_warm(work: Callable[[], object]) -> float:
        seconds = work_seconds(work)[0]
        return work_seconds(work)[0] if seconds < _MAX_SECONDS_TO_REPEAT else seconds

    seconds = np.full(rounds, once_warm(lambda: agent.compute_action(labelled)))
    seconds[0] = work_seconds(lambda: agent.compute_action(first.obs))[0]
    for number in range(rounds if agent.learns_from_reward else 0):
        took = work_seconds(lambda: agent.observe(*middle))[0]
        if agent.pop_metrics():  # it has begun to learn, which it may do only once it has seen some steps
            seconds[number:] += (
                work_seconds(lambda: agent.observe(*middle))[0] if took < _MAX_SECONDS_TO_REPEAT else took
            )
            break
        seconds[number] += took
    return seconds


def describe_work(episodes: int, device: str, seconds: float, jobs: int = 1, untimed: Sequence[str] = ()) -> str:
    """Say what is about to be played, given the seconds that it would take one at a time without `untimed` agents."""
    jobs = max(1, min(jobs, episodes))
    more = f", plus that of {', '.join(untimed)}, which the first runs will show" * bool(untimed)
    return (
        f"{episodes:,} episode{'s' * (episodes > 1)} on {device}{f', {jobs} at a time' * (jobs > 1)}. "
        f"Estimated time: about {format_duration(seconds / jobs)}{more}."
    )


def format_duration(seconds: float) -> str:
    """Format a rough duration, such as "3 hours"."""
    for size, unit in ((86_400, "days"), (3600, "hours"), (60, "minutes")):
        if seconds >= 2 * size:
            return f"{seconds / size:,.0f} {unit}"
    return f"{max(2, seconds):.0f} seconds"


def _initial_label_count(env: ActivePromptEnv) -> int:
    shots, initial = env.settings.shots, env.settings.initial_labels
    if shots is None:
        return len(initial) if np.ndim(initial) else int(initial)
    labels = env.family.draw(np.random.default_rng(0), np.zeros(0, np.int64)).labels
    sizes = np.bincount(labels[labels != JUNK])
    return int(sizes.sum() if shots == "all" else np.minimum(sizes, shots).sum())


def _label_counts(env: ActivePromptEnv) -> np.ndarray:
    """Return the number of labels after each query."""
    task = env.task
    return np.arange(_initial_label_count(env), task.pool_size, task.query_size)[: task.rounds] + task.query_size


def _learners_estimate(env: ActivePromptEnv) -> list[float] | None:
    """Tell the learner how many examples it will be fitted to and will classify, and return its estimate."""
    settings, task, bank, learner = env.settings, env.task, env.bank, env.learner
    first, label_counts = _initial_label_count(env), _label_counts(env)
    self_trains = settings.self_training and learner.takes_pseudo_labels
    pseudo_labels = task.n_classes * (settings.ust.per_class or 10) if self_trains else 0
    views = 1 if bank.pool_views is None else bank.pool_views.shape[1] + settings.ust.plain_view
    candidates = min(settings.max_candidates or task.pool_size, task.pool_size)
    fits_at_reset = first > 0 or (settings.shots == 0 and not learner.needs_labels)
    seconds = env.estimate_seconds(
        [first] * fits_at_reset + [int(min(count + pseudo_labels, task.pool_size)) for count in label_counts],
        scored=candidates * (1 + views * self_trains) + len(bank.embeddings[settings.evaluate_on]),
        train_views=1 if bank.pool_train_views is None else bank.pool_train_views.shape[1],
    )
    return None if seconds is None else [0.0] * (not fits_at_reset) + seconds
