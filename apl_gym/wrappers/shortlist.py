"""The environment with a flat observation and an action of fixed size, for stock SAC and PPO.

Rules put candidates forward for a fixed number of slots, and the policy scores the slots. All of it is computed from
the observation alone.
"""

import math
from collections.abc import Sequence
from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np
from gymnasium.error import ResetNeeded
from numpy.typing import ArrayLike
from pydantic import Field
from pydantic.dataclasses import dataclass

from apl_gym.config.env_settings import OFFERED_PER_LABEL, SHORTLIST_SIZE
from apl_gym.config.overrides import CHECKED, override
from apl_gym.core.rules import CandidateFeatures, Rule, RuleChoice, fill_slots, make_rule, sample_rows
from apl_gym.core.state import State, check_wrappable
from apl_gym.errors import InputError

DEFAULT_RULES = ("margin", "coverage", "balance", "random")


@dataclass(frozen=True, kw_only=True, config=CHECKED)
class _ShortlistSettings:
    size: int = Field(default=SHORTLIST_SIZE, ge=2, le=65_536)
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
        self, env: gym.Env, size: int = SHORTLIST_SIZE, rules: RuleChoice | Sequence[RuleChoice] = DEFAULT_RULES
    ) -> None:
        check_wrappable(env, "Shortlist")
        changes = {"size": size, "rules": [rules] if isinstance(rules, str | type | Rule) else rules}
        settings = override(_ShortlistSettings(), changes)
        self.size, self.rules = settings.size, settings.rules
        self._rankers = [make_rule(choice) for choice in self.rules]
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
        self._rankers = [make_rule(choice) for choice in self.rules]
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
        depth = max(1, math.ceil(min(OFFERED_PER_LABEL * self._query_size, count) / self.size))
        self._rows = np.full((self.size, depth), -1)
        table, pool_doubt = np.zeros((self.size, len(self.SLOT_FEATURES))), 0.0
        if count:
            rows = sample_rows(count, self._rows.size, self._rng)
            candidates = CandidateFeatures(state, rows)
            chosen = fill_slots(self._rankers, candidates, self.size, depth)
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
