"""What the `fast` schedule does to accuracy."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from apl_gym.envs.active_prompt import ActivePromptEnv
from apl_perf.speed.measure import Row


def accuracy(data: Path, seeds: int) -> Iterator[Row]:
    """Both schedules on the same random labels.

    The paper's schedule starts afresh in every round, so its last round alone gives its final accuracy.
    """
    fast = ActivePromptEnv(data=data, self_training=False)
    paper = ActivePromptEnv(data=data, self_training=False, preset="paper", descriptions=None)
    for seed in range(seeds):
        fast.reset(seed=seed)
        infos = [fast.step(np.ones(fast.task.pool_size))[-1] for _ in range(fast.task.rounds)]
        rows = np.concatenate([info["queried"] for info in infos])
        ours = 100 * infos[-1]["accuracy"]
        baseline = 100 * paper.reset(seed=seed, options={"initial_labels": rows})[1]["accuracy"]
        yield Row(
            work=f"final accuracy on {fast.bank.name}, fast minus paper schedule, seed {seed}",
            ours=f"{ours:.1f}%",
            baseline=f"{baseline:.1f}%",
            figure=ours - baseline,
            unit=" points",
            target=-1,
        )
