"""What PSP's two short cuts, a first layer of low rank and Soft-DTW's band, do to accuracy."""

from pathlib import Path
from typing import Any

import numpy as np
from scipy.stats import sem

from apl_bench.runner.rollout import Entry
from apl_gym.envs.active_prompt import ActivePromptEnv
from apl_perf.speed.agent_work import bank_of
from apl_perf.speed.measure import Row

VARIANTS: dict[str, dict[str, Any]] = {
    "the band": {"full_table_rows": 0},
    "rank 16": {"rank": 16},
    "no updates": {"updates_per_round": 0},
}


def psp_accuracy(data: Path | None, seeds: int = 5, full_rank: bool = False) -> list[Row]:
    """Each variant's last accuracy, less that of the shipped settings. `full_rank` takes minutes for each seed."""
    bank = bank_of(data)
    env = ActivePromptEnv(data=bank, learner="residual", self_training=True, ust={"weight": 1})

    def accuracies(settings: dict[str, Any]) -> np.ndarray:
        entry = Entry(data=bank.name, env=env, agent="psp", agent_settings=settings, changed_settings="")
        return np.array([100 * list(entry.play(seed))[-1].accuracy for seed in range(seeds)])

    shipped, rows = accuracies({}), []
    for name, settings in (VARIANTS | {"full rank": {"rank": None}} if full_rank else VARIANTS).items():
        changed = accuracies(settings)
        rows.append(
            Row(
                work=f"psp's accuracy on {bank.name} with {name}, against rank 32 and the whole table",
                ours=f"{changed.mean():.1f}%",
                baseline=f"{shipped.mean():.1f}%",
                figure=float(np.mean(changed - shipped)),
                unit=" points",
                note=f"residual, ust.weight=1, {seeds} seeds; standard error {sem(changed - shipped):.1f} points",
            )
        )
    return rows
