"""The environment with a flat observation and an action of fixed size, for stock SAC and PPO.

Rules put candidates forward for a fixed number of slots, and the policy scores the slots. All of it is computed from
the observation alone.
"""

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np
from gymnasium.error import ResetNeeded
from numpy.typing import ArrayLike
from pydantic import Field
from pydantic.dataclasses import dataclass
from scipy.special import entr

from apl_gym.config.names import check_name
from apl_gym.config.overrides import CHECKED, override
from apl_gym.core.state import State, check_wrappable
from apl_gym.errors import InputError
from apl_gym.utils.plugins import make_plugin

DEFAULT_SIZE = 64
DEFAULT_RULES = ("margin", "coverage", "balance", "random")
_OFFERED_PER_LABEL = 4  # at least this many candidates are on offer for each label that is wanted
_SMALLEST_SAMPLE = 256
_DENSITY_REFERENCES = 128


class CandidateFeatures:
    """Uncertainty and diversity features of a random sample of the candidates, each from 0 to 1 whatever K and D are.

    Args:
        state: The current observation.
        rows: The sample, as positions among the state's candidates in random order, shape `(s,)`.

    Attributes:
        state: As above. `state.probabilities[rows]` and `state.extras[key][rows]` belong to the sample.
        rows: As above.
        doubt: 1 minus the gap between the two highest probabilities, shape `(s,)` like the five below.
        entropy: The entropy of the probabilities, over log K.
        novelty: 1 minus the cosine to the nearest labelled image, at most 1.
        density: The sum of the squared positive cosines to 128 other candidates, over the sample's highest.
        rarity: ½ if the predicted class has an even share of the labels, and more if it has fewer.
        agreement: The overlap of the probabilities with the zero-shot ones.
        predicted: The most probable class, shape `(s,)`.
        points: The embeddings less the sample's mean, at unit length, shape `(s, D)`. Cosines are taken between these.
        counts: The number of labels of each class, shape `(K,)`.
    """

    MEASURES = ("doubt", "entropy", "novelty", "density", "rarity", "agreement")

    def __init__(self, state: State, rows: np.ndarray) -> None:
        self.state, self.rows = state, rows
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
        similar = (self.points @ self.points[:_DENSITY_REFERENCES].T).clip(min=0)
        np.fill_diagonal(similar, 0)
        crowding = (similar**2).sum(axis=1)
        self.density = crowding / (crowding.max() or 1)

    def __len__(self) -> int:
        return len(self.rows)

    def table(self) -> np.ndarray:
        """Return the `MEASURES` as columns, shape `(s, 6)`."""
        return np.column_stack([self.doubt, self.entropy, self.novelty, self.density, self.rarity, self.agreement])


class Rule(ABC):
    """Base class of the rules that fill a `Shortlist`'s slots. A subclass implements `rank`.

    Pass it as `Shortlist(env, rules=[MyRule, "margin"])` or as `"module:MyRule"`, and it is made with no arguments.
    """

    @abstractmethod
    def rank(self, candidates: CandidateFeatures) -> Iterable[int]:
        """Order the sampled candidates, best first.

        The shortlist reads only as many as it needs, and passes over those that another rule has placed. A rule that
        gives too few leaves its later slots empty.

        Args:
            candidates: The features of s candidates, in random order.

        Returns:
            Distinct positions from 0 to s − 1, such as `np.argsort(-scores)`. It may be a generator.
        """


class MarginRule(Rule):
    """Prefers the smallest gap between the two most probable classes."""

    def rank(self, candidates: CandidateFeatures) -> Iterable[int]:
        """Order by `doubt`."""
        return _descending(candidates.doubt)


class EntropyRule(Rule):
    """Prefers the highest entropy."""

    def rank(self, candidates: CandidateFeatures) -> Iterable[int]:
        """Order by `entropy`."""
        return _descending(candidates.entropy)


class NoveltyRule(Rule):
    """Prefers the candidates that are furthest from every labelled image."""

    def rank(self, candidates: CandidateFeatures) -> Iterable[int]:
        """Order by `novelty`."""
        return _descending(candidates.novelty)


class CoverageRule(Rule):
    """Prefers dense regions that are far from every labelled image, and from its own earlier choices."""

    def rank(self, candidates: CandidateFeatures) -> Iterator[int]:
        """Pick greedily by density × novelty."""
        novelty, is_free = candidates.novelty, np.ones(len(candidates), bool)
        while is_free.any():
            yield (best := int(np.where(is_free, candidates.density * novelty, -1).argmax()))
            is_free[best] = False
            novelty = np.minimum(novelty, 1 - candidates.points @ candidates.points[best])


class BalanceRule(Rule):
    """Prefers, as PCB does, a candidate predicted to be of the class with the fewest labels."""

    def rank(self, candidates: CandidateFeatures) -> Iterable[int]:
        """Order by the predicted class's number of labels, with earlier choices counted."""
        order = np.argsort(candidates.predicted, kind="stable")
        classes = candidates.predicted[order]
        counts = np.empty(len(order), np.int64)
        counts[order] = candidates.counts[classes] + np.arange(len(order)) - np.searchsorted(classes, classes)
        return _descending(-counts)


class RandomRule(Rule):
    """Prefers nothing."""

    def rank(self, candidates: CandidateFeatures) -> Iterable[int]:
        """Keep the sample's random order."""
        return range(len(candidates))


RULES: dict[str, type[Rule]] = {
    "margin": MarginRule,
    "entropy": EntropyRule,
    "novelty": NoveltyRule,
    "coverage": CoverageRule,
    "balance": BalanceRule,
    "random": RandomRule,
}
RuleChoice = str | type[Rule] | Rule


@dataclass(frozen=True, kw_only=True, config=CHECKED)
class _ShortlistSettings:
    size: int = Field(default=DEFAULT_SIZE, ge=2, le=65_536)
    rules: tuple[Any, ...] = Field(default=DEFAULT_RULES, min_length=1)


class Shortlist(gym.Wrapper, gym.utils.RecordConstructorArgs):
    """Offers a fixed number of slots of candidates, so that the spaces are flat and the same for any data.

    Each round, the rules take turns to fill the slots, each with its best candidate that has no slot yet. A slot
    therefore keeps its meaning, such as "the second choice of margin". The rules see a fresh random sample of the pool.

    **Observation.** The `SLOT_FEATURES` of each slot, then the `ROUND_FEATURES`: shape `(7 · size + 5,)`, from 0 to 1.
    An empty slot is zeros.

    **Action.** A score for each slot, shape `(size,)`. The highest slots are labelled until the query is full, and
    ties fall at random.

    A slot holds one candidate. If the query is above a quarter of `size`, it holds as many as keep four on offer for
    each label, and shows their mean. One policy thus fits any number of classes.

    Args:
        env: An apl-gym environment or a `TaskSampler`.
        size: The number of slots.
        rules: Each is "margin", "entropy", "novelty", "coverage", "balance" or "random", or your own `Rule` as
            `"module:Class"`, a class or an object.

    Attributes:
        SLOT_FEATURES: `filled`, which is 1, and then the measures of `CandidateFeatures`.
        ROUND_FEATURES: `progress` (rounds done, over `rounds`); `shots` (m / (m + 4K), with m labels); `classes_seen`
            (the share of classes with a label); `pool_doubt` (the sample's mean `doubt`); and `share_wanted` (the
            query's size, over the number of candidates on offer).

    Raises:
        InputError: If `env` does not have the environment's own observations, or `size` or a rule is wrong.
    """

    SLOT_FEATURES = ("filled", *CandidateFeatures.MEASURES)
    ROUND_FEATURES = ("progress", "shots", "classes_seen", "pool_doubt", "share_wanted")

    def __init__(
        self, env: gym.Env, size: int = DEFAULT_SIZE, rules: RuleChoice | Sequence[RuleChoice] = DEFAULT_RULES
    ) -> None:
        check_wrappable(env, "Shortlist")
        changes = {"size": size, "rules": [rules] if isinstance(rules, str | type | Rule) else rules}
        settings = override(_ShortlistSettings(), changes)
        self.size, self.rules = settings.size, settings.rules
        self._rankers = [_make_rule(choice) for choice in self.rules]
        gym.utils.RecordConstructorArgs.__init__(self, size=self.size, rules=self.rules)
        super().__init__(env)
        length = self.size * len(self.SLOT_FEATURES) + len(self.ROUND_FEATURES)
        self.observation_space = gym.spaces.Box(0, 1, (length,), np.float32)
        self.action_space = gym.spaces.Box(-1, 1, (self.size,), np.float32)
        self._rows = np.full((self.size, 1), -1)  # of the inner observation, for each slot
        self._ids = np.zeros(0, np.int64)

    @property
    def slots(self) -> np.ndarray:
        """The pool ids on offer, padded with −1, shape `(size, candidates in a slot)`."""
        return np.append(self._ids, -1)[self._rows]

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        """Begin an episode, and fill the slots.

        Args:
            seed: As for the environment. It gives the same pool order with this wrapper as without.
            options: As for the environment.

        Returns:
            The flat observation, and the environment's info.
        """
        observation, info = self.env.reset(seed=seed, options=options)
        # From a copy of the env's generator, so that a seed gives the same pools with this wrapper as without.
        source: Any = self.np_random.bit_generator
        self._rng = np.random.default_rng(source.jumped().random_raw(2))
        return self._offer(State.from_observation(observation)), info

    def step(self, action: ArrayLike) -> tuple[np.ndarray, SupportsFloat, bool, bool, dict[str, Any]]:
        """Label the candidates in the highest-scoring slots.

        Args:
            action: A score for each slot, shape `(size,)`. Only their order counts.

        Returns:
            What the environment's `step` returns, with the flat observation.

        Raises:
            InputError: If the action has the wrong shape, or a NaN or infinite score. Nothing has then changed.
            ResetNeeded: If no episode is running.
        """
        if not (len(self._ids) and self.get_wrapper_attr("is_running")):
            raise ResetNeeded("No episode is running: it has ended, or has not begun. Call reset().")
        scores = self._check_action(action)
        ranked = self._rows[np.lexsort((self._rng.random(self.size), -scores))].ravel()
        weights = np.zeros(len(self._ids), np.float32)
        weights[ranked[ranked >= 0][: self._query_size]] = 1
        observation, reward, terminated, truncated, info = self.env.step(weights)
        return self._offer(State.from_observation(observation)), reward, terminated, truncated, info

    def _check_action(self, action: ArrayLike) -> np.ndarray:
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
        """Fill the slots from a state, and return the flat observation."""
        self._ids, self._query_size = state.indices, int(state.query_size)
        count, n_classes = state.probabilities.shape
        depth = max(1, math.ceil(min(_OFFERED_PER_LABEL * self._query_size, count) / self.size))
        self._rows = np.full((self.size, depth), -1)
        table, pool_doubt = np.zeros((self.size, len(self.SLOT_FEATURES))), 0.0
        if count:
            sample_size = max(_SMALLEST_SAMPLE, _OFFERED_PER_LABEL * self._rows.size)
            rows = self._rng.choice(count, min(count, sample_size), replace=False)
            candidates = CandidateFeatures(state, rows)
            chosen = self._fill(candidates, depth)
            held = chosen >= 0
            self._rows[held] = rows[chosen[held]]
            sums = (candidates.table()[chosen] * held[:, :, None]).sum(axis=1)
            table = np.column_stack([held[:, 0], sums / held.sum(axis=1, keepdims=True).clip(min=1)])
            pool_doubt = candidates.doubt.mean()
        overall = (
            state.round / max(1, self.get_wrapper_attr("task").rounds),
            len(state.labels) / (len(state.labels) + 4 * n_classes),
            len(np.unique(state.labels)) / n_classes,
            pool_doubt,
            self._query_size / max(1, (self._rows >= 0).sum()),
        )
        return np.append(table, overall).clip(0, 1).astype(np.float32)

    def _fill(self, candidates: CandidateFeatures, depth: int) -> np.ndarray:
        """Let the rules take turns. Returns positions in the sample, padded with −1, shape `(size, depth)`."""
        chosen, taken = np.full((self.size, depth), -1), set[int]()
        rankings = [(row for row in _checked_ranking(rule, candidates) if row not in taken) for rule in self._rankers]
        for slot, ranking in zip(chosen, itertools.cycle(rankings)):
            best = list(itertools.islice(ranking, depth))
            slot[: len(best)] = best
            taken.update(best)
        return chosen


def _make_rule(choice: RuleChoice) -> Rule:
    check_name("rule", choice)
    return make_plugin(RULES.get(choice, choice) if isinstance(choice, str) else choice, "rule", Rule)


def _checked_ranking(rule: Rule, candidates: CandidateFeatures) -> Iterator[int]:
    """Yield a rule's positions, each checked as it is read, since a rule may compute them one by one."""
    ranking, count, seen = rule.rank(candidates), len(candidates), set[int]()

    def refusal(fault: str) -> InputError:
        return InputError(
            f"{type(rule).__name__}.rank must give distinct integer positions from 0 to {count - 1}, best first, "
            f"such as np.argsort(-scores). It gave {fault}."
        )

    if not isinstance(ranking, Iterable) or (isinstance(ranking, np.ndarray) and ranking.ndim == 0):
        raise refusal(f"{ranking!r:.60}")
    for row in ranking:
        if isinstance(row, bool) or not isinstance(row, int | np.integer) or not 0 <= row < count:
            raise refusal(f"{row!r:.60}")
        if row in seen:
            raise refusal(f"{row} twice")
        seen.add(int(row))
        yield int(row)


def _descending(scores: np.ndarray) -> list[int]:
    return np.argsort(-scores, kind="stable").tolist()


def _unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.sqrt(np.einsum("nd,nd->n", vectors, vectors)).clip(min=1e-6)[:, None]
