"""What an agent sees: the task's sizes, and the state of gradient embeddings as factors."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, Self

import numpy as np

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
