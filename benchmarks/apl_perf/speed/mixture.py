"""A round with the `transductive` learner."""

import time
from collections.abc import Iterator

import numpy as np

from apl_gym.envs.active_prompt import ActivePromptEnv
from apl_perf.speed.made_up import random_bank
from apl_perf.speed.measure import Row, duration

_SHAPES = {"DTD": (47, 2820, 1692), "EuroSAT": (10, 13_500, 8100), "Flowers102": (102, 4093, 2463)}
_SHAPES["Cars"] = (196, 6509, 8041)
_DIM = 768


def transductive() -> Iterator[Row]:
    for name, (n_classes, pool_size, test_size) in _SHAPES.items():
        bank = random_bank([f"class {number}" for number in range(n_classes)], pool_size, test_size, _DIM)
        env = ActivePromptEnv(data=bank, learner="transductive")
        slowest = min(_slowest_step(env) for _ in range(2))
        yield Row(
            work=f"the slowest round, {name}'s shape",
            ours=duration(slowest),
            figure=slowest,
            unit=" s",
            target=1,
            at_most=True,
            note="made-up vectors; a whole step, with the state and the test accuracy",
        )


def _slowest_step(env: ActivePromptEnv) -> float:
    env.reset(seed=0)
    seconds = []
    while env.is_running:
        start = time.perf_counter()
        env.step(np.ones(env.task.pool_size))
        seconds.append(time.perf_counter() - start)
    return max(seconds)
