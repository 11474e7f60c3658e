"""How long an episode will take, from a short trial."""

import time
from collections.abc import Callable

import numpy as np

from apl_gym.env import ActivePromptEnv
from apl_gym.learners.coop import CoOp


def round_seconds(env: ActivePromptEnv) -> list[float]:
    """The environment's time for each round, without the agent's."""
    task, learner = env.task, env.learner
    observation, info = env.reset(seed=0)
    counts = np.arange(info["labels_used"], task.pool_size, task.query_size)[: task.rounds] + task.query_size
    if not isinstance(learner, CoOp):
        return [_seconds(lambda: env.step(np.ones(len(observation["indices"]))))] * len(counts)
    context = learner.first_context(np.random.default_rng(0)).requires_grad_()
    # The first pass also lays out the weights.
    text_pass = min(_seconds(lambda: learner.layout.classifier(context).weights.sum().backward()) for _ in range(2))
    pseudo_labels = task.n_classes * (env.settings.ust.per_class or 10) if env.settings.self_training else 0
    # Half a pass more embeds the trained prompts.
    return [text_pass * (learner.text_passes(min(count + pseudo_labels, task.pool_size)) + 0.5) for count in counts]


def _seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def in_words(seconds: float) -> str:
    for size, unit in ((86_400, "days"), (3600, "hours"), (60, "minutes")):
        if seconds >= 2 * size:
            return f"{seconds / size:.0f} {unit}"
    return f"{max(2, seconds):.0f} seconds"
