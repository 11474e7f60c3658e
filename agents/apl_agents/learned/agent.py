"""The trained policy as an agent."""

from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from pydantic import PositiveInt
from pydantic.dataclasses import dataclass

from apl_agents.agent import Agent
from apl_agents.heuristic import selecting
from apl_agents.learned import weights_file
from apl_agents.learned.features import Scene
from apl_agents.learned.rule import pick
from apl_gym.options import CHECKED
from apl_gym.state import State, Task


@dataclass(frozen=True, kw_only=True, config=CHECKED)
class LearnedSettings:
    checkpoint: Path | None = None
    """A file that `apl train` wrote, in place of the weights that ship with the package."""
    most_rows: PositiveInt = 4096
    """A larger pool is thinned at random to this many rows, since the work is quadratic in them."""


class Learned(Agent):
    """Builds its batch row by row, with weights that were trained on other tasks. It learns nothing while it plays."""

    slower_for_larger_queries = True
    settings: LearnedSettings
    learned_from_validation = True
    """For reports: training spent validation labels, perhaps those of the set that is scored."""

    def __init__(self, task: Task | gym.Env, seed: int | None = None, **settings: Any) -> None:
        super().__init__(task, seed, **settings)
        self.table = self._first_table()

    @classmethod
    def default_settings(cls, task: Task) -> LearnedSettings:
        return LearnedSettings()

    def weights(self, state: State) -> np.ndarray:
        return self.weights_with(self.table, state)

    def weights_with(self, table: np.ndarray, state: State) -> np.ndarray:
        size, count = len(state.indices), int(state.query_size)
        if count >= size:
            return np.ones(size)
        most = max(self.settings.most_rows, 2 * count)
        rows = slice(None) if size <= most else self.rng.choice(size, most, replace=False)
        return selecting(np.arange(size)[rows][pick(table, Scene.of(state, rows, self.task.device), count)], size)

    def _first_table(self) -> np.ndarray:
        return weights_file.read(self.settings.checkpoint or weights_file.SHIPPED)
