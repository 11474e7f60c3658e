"""The observation space: rows whose number changes from step to step."""

from typing import Any

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, Sequence

from apl_gym.state import Task


class Rows(Sequence):
    """An array with any number of rows. Gymnasium's own `contains` checks them one by one, in Python."""

    def __init__(self, row: Box | Discrete) -> None:
        super().__init__(row, stack=True)

    def contains(self, x: Any) -> bool:
        row: Any = self.feature_space
        if not isinstance(x, np.ndarray) or x.ndim == 0 or x.shape[1:] != row.shape:
            return False
        low, high = (row.low, row.high) if isinstance(row, Box) else (0, row.n - 1)
        return bool(np.can_cast(x.dtype, row.dtype) and (x >= low).all() and (x <= high).all())


def observation_space(task: Task) -> Dict:
    def floats(low: int, width: int) -> Rows:
        return Rows(Box(low, 1, (width,), np.float32))

    return Dict(
        indices=Rows(Discrete(task.pool_size)),
        features=floats(-1, task.dim),
        probabilities=floats(0, task.n_classes),
        zero_shot=floats(0, task.n_classes),
        residuals=floats(-1, task.n_classes),
        labelled_indices=Rows(Discrete(task.pool_size)),
        labelled_features=floats(-1, task.dim),
        labels=Rows(Discrete(task.n_classes)),
        round=Discrete(task.rounds + 1),
        query_size=Discrete(task.query_size + 1),
    )
