"""What an agent sees: the task's sizes, and the state of gradient embeddings as factors.

The observation space: rows whose number changes from step to step.

What the wrappers ask of the environment that they wrap.
"""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, Self

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, Sequence

from apl_gym.errors import InputError

Observation = dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class Task:
    """The fixed facts of an environment that an agent may know. It holds no data."""

    pool_size: int  # N, also the length of an action by pool id
    n_classes: int  # K
    dim: int  # D
    query_size: int
    rounds: int
    preset: str  # "default" or "paper"
    device: str
    sampling: str  # "multinomial" or "top_k"
    reward_has_indicator: bool  # whether the reward is a multiple of the MS indicator


@dataclass(frozen=True, kw_only=True, eq=False)
class State:
    """An observation with attributes for keys: n unlabelled rows and m labelled ones."""

    indices: np.ndarray  # (n,) pool ids, ascending
    features: np.ndarray  # (n, D)
    probabilities: np.ndarray  # (n, K)
    zero_shot: np.ndarray  # (n, K)
    residuals: np.ndarray  # (n, K)
    labelled_indices: np.ndarray  # (m,)
    labelled_features: np.ndarray  # (m, D)
    labels: np.ndarray  # (m,)
    round: np.int64
    query_size: np.int64

    @classmethod
    def from_observation(cls, observation: Mapping[str, Any]) -> Self:
        return cls(**{field.name: observation[field.name] for field in fields(cls)})

    def to_observation(self) -> Observation:
        return {field.name: getattr(self, field.name) for field in fields(self)}


def residuals(probabilities: np.ndarray) -> np.ndarray:
    """Eq. 2's class factor: the one-hot of the prediction, minus the probabilities."""
    result = -probabilities
    result[np.arange(len(result)), probabilities.argmax(axis=1)] += 1
    return result


def gradient_embeddings(state: State | Mapping[str, Any]) -> np.ndarray:
    """Eq. 2 in its dense form, (n, K·D): row i is `outer(residuals[i], features[i])`, flattened."""
    factors = state if isinstance(state, State) else State.from_observation(state)
    (rows, n_classes), dim = factors.residuals.shape, factors.features.shape[1]
    return (factors.residuals[:, :, None] * factors.features[:, None, :]).reshape(rows, n_classes * dim)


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


def check_inner(env: object, wrapper: str) -> None:
    space = getattr(env, "observation_space", None)
    if not isinstance(env, gym.Env) or not isinstance(space, gym.spaces.Dict) or "residuals" not in space.spaces:
        raise InputError(
            f"{wrapper} needs one apl-gym environment with its own observations, not {type(env).__name__}. "
            "Apply it before other wrappers that change them, and to each env of a vector env."
        )
