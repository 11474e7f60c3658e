"""Shortlist rules, which put promising candidates forward, and the features that they judge by.

The `Shortlist` wrapper fills its slots with them, and the `rules` keyword narrows an episode's candidates with them.
"""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from scipy.special import entr

from apl_gym.config.env_settings import OFFERED_PER_LABEL
from apl_gym.config.names import check_name
from apl_gym.core.state import State, with_junk_as_labelled
from apl_gym.errors import InputError
from apl_gym.utils.plugins import make_plugin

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
        novelty: 1 minus the cosine to the nearest labelled image or known junk, at most 1.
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
        self.novelty = 1 - (self.points @ _unit(state.asked_features - mean).T).max(axis=1, initial=0)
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
    """Base class of the rules that put candidates on a shortlist. A subclass implements `rank`.

    Pass it in the `rules` of `Shortlist` or of the environment, as `MyRule` or `"module:MyRule"`, and it is made with
    no arguments, anew for each episode.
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
    """Prefers the candidates that are furthest from every image that has been asked about."""

    def rank(self, candidates: CandidateFeatures) -> Iterable[int]:
        """Order by `novelty`."""
        return _descending(candidates.novelty)


class CoverageRule(Rule):
    """Prefers dense regions that are far from every image asked about, and from its own earlier choices."""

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
        """Order by the predicted class's number of labels, with earlier choices and the junk that it drew counted."""
        asked = np.bincount(with_junk_as_labelled(candidates.state).labels, minlength=len(candidates.counts))
        order = np.argsort(candidates.predicted, kind="stable")
        classes = candidates.predicted[order]
        counts = np.empty(len(order), np.int64)
        counts[order] = asked[classes] + np.arange(len(order)) - np.searchsorted(classes, classes)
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


def make_rule(choice: RuleChoice) -> Rule:
    """Return the rule that a name, a `module:Class`, a class or an object stands for, or raise `InputError`."""
    check_name("rule", choice)
    return make_plugin(RULES.get(choice, choice) if isinstance(choice, str) else choice, "rule", Rule)


def sample_rows(count: int, offered: int, rng: np.random.Generator) -> np.ndarray:
    """Draw the positions, among `count` candidates, from which the rules are to put `offered` forward."""
    return rng.choice(count, min(count, max(_SMALLEST_SAMPLE, OFFERED_PER_LABEL * offered)), replace=False)


def fill_slots(rules: Sequence[Rule], candidates: CandidateFeatures, size: int, depth: int = 1) -> np.ndarray:
    """Let the rules take turns to fill a slot, each with its best `depth` candidates that have none yet.

    Returns:
        Positions in the sample, padded with −1, shape `(size, depth)`.

    Raises:
        InputError: If a rule's ranking is not of distinct positions in the sample.
    """
    chosen, taken = np.full((size, depth), -1), set[int]()
    rankings = [(row for row in _checked_ranking(rule, candidates) if row not in taken) for rule in rules]
    for slot, ranking in zip(chosen, itertools.cycle(rankings)):
        best = list(itertools.islice(ranking, depth))
        slot[: len(best)] = best
        taken.update(best)
    return chosen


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
