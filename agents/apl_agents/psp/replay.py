"""The replay buffer from which PSP learns during an episode."""

from collections import Counter, deque
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from apl_agents.psp.networks import Rows
from apl_agents.settings import PSPSettings
from apl_gym.core.state import State

_POINTER_BYTES = 8


@dataclass(frozen=True, eq=False)
class StoredState:
    """The part of a `State` that the networks read, in half precision."""

    indices: np.ndarray
    residuals: np.ndarray
    pieces: tuple[bytes, ...]  # of `features`, which other states may hold too
    query_size: int

    @property
    def features(self) -> np.ndarray:
        """The candidates' embeddings or statistics, shape `(n, D)`."""
        return np.frombuffer(bytearray().join(self.pieces), np.float16).reshape(len(self.indices), -1)

    @property
    def nbytes(self) -> int:
        """The memory that it shares with no other state."""
        return self.indices.nbytes + self.residuals.nbytes + _POINTER_BYTES * len(self.pieces)


class Transition(NamedTuple):
    """One step in the replay buffer. Its action has a weight for each pool id."""

    state: StoredState
    action: np.ndarray
    reward: float
    next_state: StoredState | None  # None after the last step, which does not bootstrap

    @property
    def states(self) -> list[StoredState]:
        """The one or two states that it holds."""
        return [state for state in (self.state, self.next_state) if state is not None]


class ReplayBuffer:
    """The newest transitions, limited by their number and by their memory.

    Tianshou's buffers count only slots, and a slot here can take 300 MB. A state that ends one transition and begins
    the next is stored once, and so is an image's embedding, in however many rounds and episodes it is a candidate.
    """

    def __init__(self, settings: PSPSettings) -> None:
        self.settings = settings
        self.transitions: deque[Transition] = deque()
        self._pieces: dict[bytes, bytes] = {}
        self._uses: Counter[bytes] = Counter()

    def __len__(self) -> int:
        return len(self.transitions)

    def add(self, state: State, action: np.ndarray, reward: float, next_state: State, terminated: bool) -> None:
        """Store a copy of a transition, and drop the oldest ones that exceed the limits."""
        stored = self._compress(state)
        previous = self.transitions[-1].next_state if self.transitions else None
        if previous is not None and _equal(stored, previous):
            stored = previous
        self.transitions.append(Transition(stored, action, reward, None if terminated else self._compress(next_state)))
        for each in self.transitions[-1].states:
            self._uses.update(each.pieces)
        while len(self) > self.settings.buffer_threshold + 1 and self._too_full():
            self._drop_oldest()

    def sample(self, rng: np.random.Generator) -> Transition:
        """Draw one transition uniformly."""
        return self.transitions[rng.integers(len(self))]

    @property
    def nbytes(self) -> int:
        """The memory that the stored arrays take."""
        states = {state for step in self.transitions for state in step.states}
        actions = sum(step.action.nbytes for step in self.transitions)
        return sum(map(len, self._pieces)) + sum(state.nbytes for state in states) + actions

    def _compress(self, state: State) -> StoredState:
        rows = Rows.of(state, "cpu", self.settings.state)
        residuals, features = rows.residuals.half().numpy(), rows.features.half().numpy()
        # Ids are shuffled for each episode, so an embedding is known by its bytes. Statistics change in every round.
        pieces = map(np.ndarray.tobytes, [features] if self.settings.state == "statistics" else features)
        shared = tuple(self._pieces.setdefault(piece, piece) for piece in pieces)
        return StoredState(state.indices.copy(), residuals, shared, rows.query_size)

    def _drop_oldest(self) -> None:
        for state in self.transitions.popleft().states:
            for piece in state.pieces:
                self._uses[piece] -= 1
                if not self._uses[piece]:
                    del self._uses[piece], self._pieces[piece]

    def _too_full(self) -> bool:
        return len(self) > self.settings.replay_size or self.nbytes > self.settings.replay_megabytes * 1e6


def _equal(one: StoredState, other: StoredState) -> bool:
    return (
        (one.query_size, one.pieces) == (other.query_size, other.pieces)
        and np.array_equal(one.indices, other.indices)
        and one.residuals.tobytes() == other.residuals.tobytes()  # NumPy compares halves slowly
    )
