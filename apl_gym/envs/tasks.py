"""From the keywords of `APL-Tasks-v0` to its settings and its sources of tasks, and each family's standard task."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from apl_gym.bank.build import open_bank
from apl_gym.config.env_settings import EnvSettings
from apl_gym.config.overrides import override
from apl_gym.core.rewards import make_reward
from apl_gym.envs.keywords import resolve_settings
from apl_gym.envs.task_ranges import STRENGTHS, TaskRanges, task_ranges
from apl_gym.envs.task_source import TaskSource
from apl_gym.errors import InputError

FOR_TRAINING = {
    "learner": "residual",
    "self_training": False,
    "reward": "likelihood",
    "evaluate_on": "val",
    "balanced": True,
}
"""The keywords whose defaults differ on drawn tasks."""

_STANDARD = {"classes": 10, "pool_per_class": 32, "imbalance": 1, "rounds": 8, "query_per_class": 1}
FAMILIES: dict[str, dict[str, Any]] = {
    "clean": _STANDARD | {"families": "clean"},
    "long_tail": _STANDARD | {"families": "long_tail", "pool_per_class": 35, "long_tail": 40},  # from 120 to 3
    "junk": _STANDARD | {"families": "junk", "pool_per_class": 40, "junk": 0.5},
    "near_copies": _STANDARD | {"families": "near_copies", "near_copies": 0.5},
    "wrong_answers": _STANDARD | {"families": "wrong_answers", "noise_rate": 0.2},
    "misleading_names": _STANDARD | {"families": "misleading_names", "misleading_names": 0.5},
}
"""The `tasks` of each family's standard benchmark."""


def task_settings(**keywords: Any) -> EnvSettings:
    """Turn the environment's keywords into its settings, with the defaults of `FOR_TRAINING`."""
    given = {name: value for name, value in keywords.items() if value is not None and name != "rounds"}
    return resolve_settings(**FOR_TRAINING | given)


def task_sources(
    data: Any = "demo", tasks: TaskRanges | Mapping[str, Any] | None = None, **keywords: Any
) -> list[TaskSource]:
    """Open some banks, to draw tasks from them.

    Args:
        data: A data set's name, a path or a `Bank`, or a list of those.
        tasks: `TaskRanges`, or a dict of changes to them.
        **keywords: Those of `TaskSampler`.

    Returns:
        A source for each bank.

    Raises:
        InputError: If a keyword is wrong, or does not suit one of the banks.
    """
    ranges = task_ranges(tasks)
    if (rounds := keywords.get("rounds")) is not None:
        ranges = override(ranges, {"rounds": rounds})
    settings = task_settings(**keywords)
    names = list(data) if isinstance(data, Sequence) and not isinstance(data, str) else [data]
    if not names:
        raise InputError("Tasks need at least one bank in `data`.")
    if settings.pool_share not in (None, 1):
        raise InputError(
            "Each task has its own draw of the pool. Leave out `pool_share`, and set tasks.pool_per_class."
        )
    fixed = {family: getattr(settings, name) for family, name in STRENGTHS.items() if keywords.get(name) is not None}
    if has_own_oracle(settings):
        if "wrong_answers" in ranges.families:
            raise InputError("The family wrong_answers has symmetric noise. Leave it out, or `noise` and `oracle`.")
        fixed.pop("wrong_answers", None)
    if ranges.merged[1] > 1 and (ranges.classes == "all" or settings.descriptions is not None):
        raise InputError("tasks.merged needs a number in tasks.classes, and merged classes have no `descriptions`.")
    held_out = {settings.evaluate_on} | ({"val"} if make_reward(settings).uses_validation else set())
    if not isinstance(given := settings.initial_labels, int | np.integer) or given < 0:
        raise InputError("Rows change with the task, so give `initial_labels` as a count.")
    banks = (open_bank(override(settings, {"data": name})) for name in names)
    return [TaskSource(bank, ranges, held_out, fixed, settings.query_size, int(given)) for bank in banks]


def episode_seeds(rng: np.random.Generator, n_banks: int) -> tuple[int, int, int]:
    """Draw an environment's next bank, the seed of its task, and the seed of its episode."""
    bank = int(rng.integers(n_banks))
    task_seed, episode_seed = rng.integers(1 << 63, size=2).tolist()
    return bank, task_seed, episode_seed


def has_own_oracle(settings: EnvSettings) -> bool:
    """Say whether the settings ask for other mistakes than the symmetric ones that are drawn with a task."""
    is_symmetric = isinstance(settings.noise, str) and settings.noise == "symmetric" and settings.noise_rate is not None
    return settings.oracle is not None or not (settings.noise is None or is_symmetric)
