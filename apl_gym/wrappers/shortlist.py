"""What the shortlist knows of a candidate, and the rules that put candidates forward. It reads only the observation.

The environment with a flat observation and an action of fixed size, for stock SAC and PPO.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np
from gymnasium.error import ResetNeeded
from numpy.typing import ArrayLike
from pydantic import Field
from pydantic.dataclasses import dataclass
from scipy.special import entr

from apl_gym.config.overrides import CHECKED, override
from apl_gym.core.state import State, check_wrappable
from apl_gym.errors import InputError, unknown_name

_REFERENCES = 128


class CandidateFeatures:
    """Some of a state's `rows`, in random order. Each measure runs from 0 to 1, whatever K, D and n are."""

    MEASURES = ("doubt", "entropy", "novelty", "density", "rarity", "agreement")

    def __init__(self, state: State, rows: np.ndarray) -> None:
        probabilities, n_classes = state.probabilities[rows], state.probabilities.shape[1]
        self.predicted = probabilities.argmax(axis=1)
        second, first = np.partition(probabilities, -2, axis=1)[:, -2:].T
        self.doubt = 1 - first + second
        self.entropy = entr(probabilities).sum(axis=1) / np.log(n_classes)
        self.agreement = np.minimum(probabilities, state.zero_shot[rows]).sum(axis=1)
        self.counts = np.bincount(state.labels, minlength=n_classes)
        even = 1 + len(state.labels) / n_classes
        self.rarity = even / (even + 1 + self.counts[self.predicted])

        # Embeddings lie in a narrow cone, so cosines tell little until the mean is taken out.
        features = state.features[rows]
        mean = features.mean(axis=0)
        self.points = _unit(features - mean)
        self.novelty = 1 - (self.points @ _unit(state.labelled_features - mean).T).max(axis=1, initial=0)
        similar = (self.points @ self.points[:_REFERENCES].T).clip(min=0)
        np.fill_diagonal(similar, 0)
        crowding = (similar**2).sum(axis=1)
        self.density = crowding / (crowding.max() or 1)

    def table(self) -> np.ndarray:
        return np.column_stack([getattr(self, name) for name in self.MEASURES])


def _unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.sqrt(np.einsum("nd,nd->n", vectors, vectors)).clip(min=1e-6)[:, None]


def _highest(scores: np.ndarray) -> Iterator[int]:
    return iter(np.argsort(-scores, kind="stable").tolist())


def coverage(nominees: CandidateFeatures) -> Iterator[int]:
    """Dense places that are far from every label, and from this rule's earlier choices."""
    novelty, is_free = nominees.novelty, np.ones(len(nominees.points), bool)
    while is_free.any():
        yield (best := int(np.where(is_free, nominees.density * novelty, -1).argmax()))
        is_free[best] = False
        novelty = np.minimum(novelty, 1 - nominees.points @ nominees.points[best])


def balance(nominees: CandidateFeatures) -> Iterator[int]:
    """As PCB does: always a row predicted to be of the class with the fewest labels, earlier choices counted."""
    order = np.argsort(nominees.predicted, kind="stable")
    classes = nominees.predicted[order]
    counts = np.empty(len(order), np.int64)
    counts[order] = nominees.counts[classes] + np.arange(len(order)) - np.searchsorted(classes, classes)
    return _highest(-counts)


RULES: dict[str, Callable[[CandidateFeatures], Iterator[int]]] = {
    "margin": lambda nominees: _highest(nominees.doubt),
    "entropy": lambda nominees: _highest(nominees.entropy),
    "novelty": lambda nominees: _highest(nominees.novelty),
    "coverage": coverage,
    "balance": balance,
    "random": lambda nominees: iter(range(len(nominees.points))),
}


_CHOICE = 4  # candidates on offer for each label that is wanted, at least
_FEWEST_NOMINEES = 256


@dataclass(frozen=True, kw_only=True, config=CHECKED)
class ShortlistSettings:
    size: int = Field(default=64, ge=2, le=65_536)
    rules: tuple[str, ...] = Field(default=("margin", "coverage", "balance", "random"), min_length=1)


class Shortlist(gym.Wrapper, gym.utils.RecordConstructorArgs):
    """Offers `size` slots of candidates. The `rules` fill them in turn, best first, so a slot keeps its meaning.

    Observation: `SLOT_FEATURES` for each slot, then `ROUND_FEATURES`; flat, and from 0 to 1. An empty slot is zeros.

    Action: a score for each slot. The highest slots are labelled until the query is full; ties fall at random.

    A slot holds one candidate. If the query is above a quarter of `size`, it holds as many as keep four on offer for
    each label, and shows their mean. So one policy fits any number of classes.
    """

    SLOT_FEATURES = ("filled", *CandidateFeatures.MEASURES)
    ROUND_FEATURES = ("progress", "shots", "classes_seen", "pool_doubt", "share_wanted")

    def __init__(
        self, env: gym.Env, size: int = ShortlistSettings().size, rules: Sequence[str] = ShortlistSettings().rules
    ) -> None:
        check_wrappable(env, "Shortlist")
        changes = {"size": size, "rules": [rules] if isinstance(rules, str) else rules}
        settings = override(ShortlistSettings(), changes)
        for name in set(settings.rules) - RULES.keys():
            raise unknown_name("rule", name, RULES)
        self.size, self.rules = settings.size, settings.rules
        gym.utils.RecordConstructorArgs.__init__(self, size=self.size, rules=self.rules)
        super().__init__(env)
        length = self.size * len(self.SLOT_FEATURES) + len(self.ROUND_FEATURES)
        self.observation_space = gym.spaces.Box(0, 1, (length,), np.float32)
        self.action_space = gym.spaces.Box(-1, 1, (self.size,), np.float32)
        self._rows = np.full((self.size, 1), -1)  # of the inner observation, for each slot
        self._ids = np.zeros(0, np.int64)

    @property
    def slots(self) -> np.ndarray:
        """(size, candidates in a slot): the pool ids on offer, padded with −1."""
        return np.append(self._ids, -1)[self._rows]

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        observation, info = self.env.reset(seed=seed, options=options)
        # From a copy of the env's generator, so that a seed gives the same pools with this wrapper as without.
        source: Any = self.np_random.bit_generator
        self._rng = np.random.default_rng(source.jumped().random_raw(2))
        return self._offer(State.from_observation(observation)), info

    def step(self, action: ArrayLike) -> tuple[np.ndarray, SupportsFloat, bool, bool, dict[str, Any]]:
        if not (len(self._ids) and self.get_wrapper_attr("is_running")):
            raise ResetNeeded("No episode is running: it has ended, or has not begun. Call reset().")
        scores = self._checked(action)
        ranked = self._rows[np.lexsort((self._rng.random(self.size), -scores))].ravel()
        weights = np.zeros(len(self._ids), np.float32)
        weights[ranked[ranked >= 0][: self._query_size]] = 1
        observation, reward, terminated, truncated, info = self.env.step(weights)
        return self._offer(State.from_observation(observation)), reward, terminated, truncated, info

    def _checked(self, action: ArrayLike) -> np.ndarray:
        try:
            scores = np.asarray(action, dtype=np.float64)
        except (TypeError, ValueError) as error:
            raise InputError(f"The action must be an array of numbers: {error}") from None
        if scores.shape != (self.size,):
            raise InputError(f"The action has shape {scores.shape}. It must be {self.size} scores, one for each slot.")
        if len(wrong := np.flatnonzero(~np.isfinite(scores))):
            raise InputError(f"The action has {len(wrong)} NaN or infinite scores, the first for slot {wrong[0]}.")
        return scores

    def _offer(self, state: State) -> np.ndarray:
        self._ids, self._query_size = state.indices, int(state.query_size)
        count, n_classes = state.probabilities.shape
        depth = max(1, math.ceil(min(_CHOICE * self._query_size, count) / self.size))
        self._rows = np.full((self.size, depth), -1)
        table, pool_doubt = np.zeros((self.size, len(self.SLOT_FEATURES))), 0.0
        if count:
            rows = self._rng.choice(count, min(count, max(_FEWEST_NOMINEES, _CHOICE * self._rows.size)), replace=False)
            nominees = CandidateFeatures(state, rows)
            chosen = self._fill(nominees, depth)
            held = chosen >= 0
            self._rows[held] = rows[chosen[held]]
            sums = (nominees.table()[chosen] * held[:, :, None]).sum(axis=1)
            table = np.column_stack([held[:, 0], sums / held.sum(axis=1, keepdims=True).clip(min=1)])
            pool_doubt = nominees.doubt.mean()
        overall = (
            state.round / max(1, self.get_wrapper_attr("task").rounds),
            len(state.labels) / (len(state.labels) + 4 * n_classes),
            len(np.unique(state.labels)) / n_classes,
            pool_doubt,
            self._query_size / max(1, (self._rows >= 0).sum()),
        )
        return np.append(table, overall).clip(0, 1).astype(np.float32)

    def _fill(self, nominees: CandidateFeatures, depth: int) -> np.ndarray:
        """(size, depth) positions among the nominees. A rule passes over those that have a slot already."""
        chosen, taken = np.full((self.size, depth), -1), set[int]()
        rankings = [(row for row in RULES[name](nominees) if row not in taken) for name in self.rules]
        for slot, ranking in zip(chosen, itertools.cycle(rankings)):
            best = list(itertools.islice(ranking, depth))
            slot[: len(best)] = best
            taken.update(best)
        return chosen
