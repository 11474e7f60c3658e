"""How long an episode will take, from a short trial."""

import time
from collections.abc import Callable

import numpy as np

from apl_gym.envs.active_prompt import ActivePromptEnv
from apl_gym.learners.coop import CoOp

_pass_seconds: dict[tuple[object, ...], float] = {}  # a pass can take a minute, and rows often share their prompts


def round_seconds(env: ActivePromptEnv) -> list[float]:
    """The environment's time for each round, without the agent's."""
    return episode_seconds(env)[1:]


def episode_seconds(env: ActivePromptEnv) -> list[float]:
    """The same from round 0, which trains on the initial labels if there are any."""
    task, learner = env.task, env.learner
    first = _initial_labels(env)
    counts = np.arange(first, task.pool_size, task.query_size)[: task.rounds] + task.query_size
    if isinstance(learner, CoOp):
        return [_text_pass(learner) * passes for passes in _text_passes(env, learner, first, counts)]
    if not hasattr(env, "_episode"):
        env.reset(seed=0)  # the first reset also makes the bank's tensors
    reset = _seconds(lambda: env.reset(seed=0))
    step = _seconds(lambda: env.step(np.ones(task.pool_size))) if env.is_running else 0.0
    return [reset, *[step] * len(counts)]


def _initial_labels(env: ActivePromptEnv) -> int:
    shots, initial = env.settings.shots, env.settings.initial_labels
    if shots is None:
        return len(initial) if np.ndim(initial) else int(initial)
    sizes = np.bincount(np.asarray(env.bank.pool_labels))
    return int(sizes.sum() if shots == "all" else np.minimum(sizes, shots).sum())


def _text_passes(env: ActivePromptEnv, learner: CoOp, first: int, counts: np.ndarray) -> list[float]:
    settings, task, bank = env.settings, env.task, env.bank
    self_trains = settings.self_training and learner.takes_pseudo_labels
    pseudo_labels = task.n_classes * (settings.ust.per_class or 10) if self_trains else 0
    views = 1 if bank.pool_views is None else bank.pool_views.shape[1] + settings.ust.plain_view
    crops = 1 if bank.pool_train_views is None else bank.pool_train_views.shape[1]
    candidates = min(settings.max_candidates or task.pool_size, task.pool_size)
    scoring = learner.scoring_passes(candidates * (1 + views * self_trains) + len(getattr(bank, settings.evaluate_on)))
    fits_at_reset = first > 0 or (settings.shots == 0 and not getattr(learner, "needs_labels", True))
    sizes = [first] * fits_at_reset + [min(count + pseudo_labels, task.pool_size) for count in counts]
    passes = [learner.text_passes(size) + learner.judging_passes(size, crops) + scoring for size in sizes]
    if learner.trains_once:
        passes[1:] = [scoring] * len(passes[1:])
    return [0.0] * (not fits_at_reset) + passes


def _text_pass(learner: CoOp) -> float:
    layout = learner.layout
    key = (layout.backbone.name, str(layout.backbone.device), layout.backbone.precision, *map(len, layout.symbols))
    if key not in _pass_seconds:
        context = learner.first_context(np.random.default_rng(0)).requires_grad_()

        def one_pass() -> None:
            layout.classifier(context).weights.sum().backward()
            context.grad.sum().item()  # type: ignore[union-attr]  # waits for a GPU

        _pass_seconds[key] = min(_seconds(one_pass) for _ in range(2))  # the first also lays out the weights
    return _pass_seconds[key]


def _seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def announcement(episodes: int, device: str, seconds: float, jobs: int = 1) -> str:
    jobs = max(1, min(jobs, episodes))
    return (
        f"{episodes:,} episode{'s' * (episodes > 1)} on {device}{f', {jobs} at a time' * (jobs > 1)}. "
        f"Estimated time: about {in_words(seconds / jobs)}, plus the agents' own."
    )


def in_words(seconds: float) -> str:
    for size, unit in ((86_400, "days"), (3600, "hours"), (60, "minutes")):
        if seconds >= 2 * size:
            return f"{seconds / size:,.0f} {unit}"
    return f"{max(2, seconds):.0f} seconds"
