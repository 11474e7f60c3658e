"""Estimating how long runs will take, from short trials. The agents' own time is left out."""

import contextlib
import time
from collections.abc import Callable, Sequence

import gymnasium
import numpy as np

from apl_bench.runner.executors import Job, reproducibly
from apl_bench.runner.identity import digest
from apl_bench.runner.planning import Plan
from apl_bench.runner.rollout import unwrap
from apl_gym.config.overrides import flatten_keys
from apl_gym.data.junk import JUNK
from apl_gym.envs.active_prompt import ActivePromptEnv

_MAX_SECONDS_TO_REPEAT = 2.0
# Setups with a quick learner that agree on these take about as long, and share one trial.
_SETTINGS_THAT_DECIDE_TIME = (
    *("learner", "training", "rounds", "query_size", "shots", "self_training", "max_candidates", "rules", "wrappers"),
    *("long_tail", "junk", "near_copies", "pool_share"),
    *("residual.by_gradient", "residual.schedule", "residual.steps", "residual.epochs"),
)


def seconds_by_setup(jobs: Sequence[Job], plan: Plan, *, strict: bool = True) -> dict[str, list[float]]:
    """Estimate the seconds of each round from 0, for each setup among the jobs.

    Unless `strict`, a setup whose trial raises counts as no time: its own runs will fail, and the others go on.
    """
    trials: dict[str, list[float]] = {}
    seconds = {}
    for setup in {job.setup.id: job.setup for job in jobs}.values():
        settings = flatten_keys(setup.env)
        decisive = settings if setup.id in plan.slow else [settings[name] for name in _SETTINGS_THAT_DECIDE_TIME]
        if (key := digest(setup.bank, decisive)) not in trials:
            with reproducibly(setup.threads, 0), contextlib.suppress(*() if strict else [Exception]):
                trials[key] = episode_seconds(plan.envs.env(setup.bank, setup.env))
        seconds[setup.id] = trials.get(key, [])
    return seconds


def episode_seconds(env: gymnasium.Env) -> list[float]:
    """Estimate the seconds of each round from round 0, which trains on the initial labels if there are any.

    The learner's own estimate is used if it has one. Otherwise a reset and one step are timed.
    """
    inner = unwrap(env)
    task, first = inner.task, _initial_label_count(inner)
    label_counts = np.arange(first, task.pool_size, task.query_size)[: task.rounds] + task.query_size
    if (seconds := _learners_estimate(inner, first, label_counts)) is not None:
        return seconds
    reset = _seconds(lambda: env.reset(seed=0))
    if reset < _MAX_SECONDS_TO_REPEAT:  # the first reset also makes the bank's tensors
        reset = _seconds(lambda: env.reset(seed=0))
    step = _seconds(lambda: env.step(np.ones(task.pool_size))) if inner.is_running else 0.0
    return [reset, *[step] * len(label_counts)]


def describe_work(episodes: int, device: str, seconds: float, jobs: int = 1) -> str:
    """Say what is about to be played, given the seconds that it would take one at a time."""
    jobs = max(1, min(jobs, episodes))
    return (
        f"{episodes:,} episode{'s' * (episodes > 1)} on {device}{f', {jobs} at a time' * (jobs > 1)}. "
        f"Estimated time: about {format_duration(seconds / jobs)}, plus the agents' own."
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


def _learners_estimate(env: ActivePromptEnv, first: int, label_counts: np.ndarray) -> list[float] | None:
    """Tell the learner how many examples it will be fitted to and will classify, and return its estimate."""
    settings, task, bank, learner = env.settings, env.task, env.bank, env.learner
    self_trains = settings.self_training and learner.takes_pseudo_labels
    pseudo_labels = task.n_classes * (settings.ust.per_class or 10) if self_trains else 0
    views = 1 if bank.pool_views is None else bank.pool_views.shape[1] + settings.ust.plain_view
    candidates = min(settings.max_candidates or task.pool_size, task.pool_size)
    fits_at_reset = first > 0 or (settings.shots == 0 and not learner.needs_labels)
    seconds = learner.estimate_seconds(
        [first] * fits_at_reset + [int(min(count + pseudo_labels, task.pool_size)) for count in label_counts],
        scored=candidates * (1 + views * self_trains) + len(bank.embeddings[settings.evaluate_on]),
        train_views=1 if bank.pool_train_views is None else bank.pool_train_views.shape[1],
    )
    return None if seconds is None else [0.0] * (not fits_at_reset) + seconds


def _seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start
