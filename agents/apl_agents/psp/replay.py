"""The replay that `observe` fills. Tianshou's own buffers count slots, and a slot here can take 300 MB."""

from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from apl_agents.psp.settings import PSPSettings
from apl_agents.tensors import as_tensor
from apl_gym.state import State


@dataclass(frozen=True, eq=False)
class StoredState:
    """The part of a `State` that the networks read, in half precision."""

    indices: np.ndarray
    residuals: np.ndarray
    features: np.ndarray


class Transition(NamedTuple):
    state: StoredState
    action: np.ndarray
    reward: float
    next_state: StoredState | None  # None after the last step, which does not bootstrap


class Replay:
    """The newest transitions, within a count and a size. A state that ends one and begins the next is held once."""

    def __init__(self, settings: PSPSettings) -> None:
        self.settings = settings
        self.transitions: deque[Transition] = deque()

    def __len__(self) -> int:
        return len(self.transitions)

    def add(self, state: State, action: np.ndarray, reward: float, next_state: State, terminated: bool) -> None:
        stored = _store(state)
        previous = self.transitions[-1].next_state if self.transitions else None
        if previous is not None and _same(stored, previous):
            stored = previous
        self.transitions.append(Transition(stored, action, reward, None if terminated else _store(next_state)))
        while len(self) > self.settings.buffer_threshold + 1 and self._too_full():
            self.transitions.popleft()

    def sample(self, rng: np.random.Generator) -> Transition:
        return self.transitions[rng.integers(len(self))]

    @property
    def nbytes(self) -> int:
        states = {state for step in self.transitions for state in (step.state, step.next_state) if state is not None}
        state_bytes = sum(state.indices.nbytes + state.residuals.nbytes + state.features.nbytes for state in states)
        return state_bytes + sum(step.action.nbytes for step in self.transitions)

    def _too_full(self) -> bool:
        return len(self) > self.settings.replay_size or self.nbytes > self.settings.replay_megabytes * 1e6


def _store(state: State) -> StoredState:
    residuals, features = (as_tensor(factor, "cpu").half().numpy() for factor in (state.residuals, state.features))
    return StoredState(state.indices.copy(), residuals, features)


def _same(one: StoredState, other: StoredState) -> bool:
    pairs = zip(vars(one).values(), vars(other).values(), strict=True)
    return all(torch.equal(torch.from_numpy(left), torch.from_numpy(right)) for left, right in pairs)
