"""Rewards: the base class, what it is shown of a round, the built-in rewards, and scoring on held-out images."""

import copy
import math
import numbers
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from apl_gym.bank.bank import Bank
from apl_gym.bank.duplicates import find_duplicate_rows
from apl_gym.config.env_settings import EnvSettings, HybridSettings
from apl_gym.config.names import check_name
from apl_gym.core.classes import Classes
from apl_gym.core.episode import Episode
from apl_gym.core.pool import Samples, Vectors
from apl_gym.core.self_training import Labelled
from apl_gym.core.state import State
from apl_gym.errors import InputError
from apl_gym.utils.plugins import make_plugin, plugin_class

Logits = Callable[[Samples], Tensor]


@dataclass(frozen=True, kw_only=True, eq=False)
class Scores:
    """How well a classifier does on the validation images.

    If the environment is `balanced`, `accuracy` and `log_likelihood` are means over the classes' own means.

    Attributes:
        accuracy: The share classified correctly, from 0 to 1.
        log_likelihood: The mean log-probability of the true class.
        class_accuracies: The accuracy on each class, shape `(K,)`. It is NaN for a class with no validation image.
    """

    accuracy: float
    log_likelihood: float
    class_accuracies: np.ndarray


class Outcome:
    """A finished round, as a `Reward` sees it. It holds no test data, and no pool label that was not paid for.

    Args:
        episode: The episode, with the learner trained on this round's answers.
        answers: This round's pool `ids` and the oracle's `labels` for them, each of shape `(query_size,)`.
        ms_indicator: The log-probability of the query under the action (eq. 3).
        hybrid: The settings that say how a gap is measured.
        validation: The validation scores before and after the round, if the reward may see them.

    Attributes:
        episode: As above. It has `labelled`, `pseudo_labelled`, `round`, `pool`, `learner` and `logits`.
        answers: Those of the answers that are classes.
        junk: The pool ids of this round that were answered as junk.
        ms_indicator: As above.
        real_gap: How far the learner's score for this round's labels falls short of its best score, on average (eq. 5).
        pseudo_gap: The same on the pseudo-labels, or 0 if there are none.
    """

    def __init__(
        self,
        episode: Episode,
        answers: Labelled,
        ms_indicator: float,
        hybrid: HybridSettings,
        validation: tuple[Scores, Scores] | None = None,
    ) -> None:
        self.episode = episode
        self.answers, self.junk = answers.without_junk(), answers.junk
        self.ms_indicator = ms_indicator
        self.real_gap = student_gap(episode, self.answers, hybrid)
        self.pseudo_gap = student_gap(episode, episode.pseudo_labelled, hybrid)
        self._validation = validation

    @cached_property
    def state(self) -> State:
        """What the agent sees next, without wrappers' keys. Read it during `score`, as the episode moves on."""
        return self.episode.state()

    @property
    def validation(self) -> Scores:
        """The validation scores after this round. The reward must set `uses_validation`."""
        return self._validation_scores()[1]

    @property
    def validation_before(self) -> Scores:
        """The validation scores before this round. The reward must set `uses_validation`."""
        return self._validation_scores()[0]

    def _validation_scores(self) -> tuple[Scores, Scores]:
        if self._validation is None:
            raise InputError(
                "A reward that reads validation scores must say so: put `uses_validation = True` in its class. "
                "Results then record that an agent learned from labels outside the budget."
            )
        return self._validation


class Reward(ABC):
    """Base class of rewards. A subclass implements `score`.

    Pass it to the environment as `reward=MyReward` or `reward="module:MyReward"`, and it is made with no arguments.

    Attributes:
        uses_validation: Set it to True to get `Outcome.validation`. The data must then have a validation set, and
            results mark an agent that learns from this reward, since those labels are outside the budget.
        has_indicator: Whether the reward is a multiple of the MS indicator. PCB then rescales it for the agent inside.
        rng: The generator from which every random choice must come, set by `reset`.
    """

    uses_validation: bool = False
    has_indicator: bool = False
    rng: np.random.Generator

    def reset(self, start: Outcome, rng: np.random.Generator) -> None:
        """Begin an episode. Override it if the reward remembers anything between rounds.

        Args:
            start: The episode before its first round, with any initial labels, and with empty `answers`.
            rng: The generator from which every random choice must come.
        """
        self.rng = rng

    @abstractmethod
    def score(self, outcome: Outcome) -> float:
        """Compute the reward for a round.

        Args:
            outcome: The round, after the learner has been trained on its answers.

        Returns:
            One finite number.
        """


class HybridReward(Reward):
    """The paper's reward (eq. 4): the MS indicator × (the gap on the query + β × the gap on the pseudo-labels).

    Args:
        settings: The environment's `hybrid` group.
    """

    def __init__(self, settings: HybridSettings) -> None:
        self.settings = settings
        self.has_indicator = settings.indicator != "drop"

    def score(self, outcome: Outcome) -> float:
        """Compute eq. 4."""
        return hybrid_reward(outcome.ms_indicator, outcome.real_gap, outcome.pseudo_gap, self.settings)


class AccuracyGain(Reward):
    """The round's gain in validation accuracy."""

    uses_validation = True

    def score(self, outcome: Outcome) -> float:
        """Subtract the accuracy before the round from that after it."""
        return outcome.validation.accuracy - outcome.validation_before.accuracy


class LikelihoodGain(Reward):
    """The round's gain in the mean log-likelihood of the validation labels."""

    uses_validation = True

    def score(self, outcome: Outcome) -> float:
        """Subtract the log-likelihood before the round from that after it."""
        return outcome.validation.log_likelihood - outcome.validation_before.log_likelihood


REWARDS: dict[str, type[Reward]] = {"hybrid": HybridReward, "accuracy": AccuracyGain, "likelihood": LikelihoodGain}


def make_reward(settings: EnvSettings) -> Reward:
    """Make the reward that the settings choose, by built-in name, `module:Class`, class or object."""
    choice = settings.reward
    check_name("reward", choice)
    if isinstance(choice, str):
        choice = REWARDS.get(choice, choice)
    arguments = [settings.hybrid] if issubclass(plugin_class(choice, "reward", Reward), HybridReward) else []
    return make_plugin(choice, "reward", Reward, *arguments)


def checked_score(reward: Reward, outcome: Outcome) -> float:
    """Score a round, and refuse anything but one finite number."""
    value: Any = reward.score(outcome)
    if isinstance(value, Tensor | np.ndarray | np.generic) and value.ndim == 0:
        value = value.item()
    if not isinstance(value, numbers.Real) or not math.isfinite(value):
        raise InputError(
            f"{type(reward).__name__}.score must return one finite number, but gave {value!r:.80} "
            f"in round {outcome.episode.round}."
        )
    return float(value)


def hybrid_reward(ms_indicator: float, real_gap: float, pseudo_gap: float, settings: HybridSettings) -> float:
    """Compute eq. 4 from its parts."""
    factor = {"keep": ms_indicator, "negate": -ms_indicator, "drop": 1.0}[settings.indicator]
    return factor * (real_gap + settings.beta * pseudo_gap) + 0.0  # adding 0.0 turns −0.0 into 0.0


def student_gap(episode: Episode, examples: Labelled, settings: HybridSettings) -> float:
    """Compute the trained learner's `mean_gap` on some examples, in probabilities or in cosines."""
    if not len(examples):
        return 0.0
    logits = episode.logits(episode.pool.samples(examples.ids))
    scores = logits.softmax(dim=1) if settings.gaps == "probabilities" else logits / episode.pool.classes.logit_scale
    return mean_gap(scores, torch.tensor(examples.labels, device=logits.device))


def mean_gap(scores: Tensor, labels: Tensor) -> float:
    """Average eq. 5 over scores `(m, K)`: how far the label's score falls short of the best. An empty mean is 0."""
    if not len(labels):
        return 0.0
    return float((scores.amax(dim=1) - scores.gather(1, labels[:, None])[:, 0]).mean())


class HeldOut:
    """A bank's "val" or "test" split, or some `rows` of it. Only scores leave it, never its labels.

    With `balanced`, every class that has an image weighs the same in the scores.
    """

    def __init__(
        self, bank: Bank, part: str, classes: Classes, rows: np.ndarray | None = None, *, balanced: bool = False
    ) -> None:
        labels = bank.labels[part]
        self._balanced = balanced
        self._vectors = Vectors(bank, part, classes)
        self._rows = np.arange(len(labels)) if rows is None else rows
        self._labels = torch.tensor(labels[self._rows], dtype=torch.int64, device=self._vectors.device)

    def renamed(self, renaming: np.ndarray) -> Self:
        """Return the same images, with those of class c labelled `renaming[c]`."""
        held_out = copy.copy(self)
        held_out._labels = self._labels.new_tensor(renaming)[self._labels]
        return held_out

    def accuracy(self, logits: Logits) -> float:
        """Measure a classifier's accuracy, without holding all its logits at once."""
        predicted = torch.cat([logits(batch).argmax(dim=1) for batch in self._vectors.batches(self._rows)])
        return self._mean((predicted == self._labels).cpu().numpy())

    def scores(self, logits: Logits) -> Scores:
        """Measure all that a reward may know of a classifier."""
        values = torch.cat([logits(batch) for batch in self._vectors.batches(self._rows)])
        labels, n_classes = self._labels.cpu().numpy(), values.shape[1]
        is_right = values.argmax(dim=1).cpu().numpy() == labels
        right, sizes = np.bincount(labels[is_right], minlength=n_classes), np.bincount(labels, minlength=n_classes)
        if self._balanced:
            loss = self._mean(cross_entropy(values, self._labels, reduction="none").cpu().numpy())
        else:
            loss = float(cross_entropy(values, self._labels))
        return Scores(
            accuracy=self._mean(is_right),
            log_likelihood=-loss,
            class_accuracies=np.divide(right, sizes, out=np.full(n_classes, np.nan), where=sizes > 0),
        )

    def _mean(self, values: np.ndarray) -> float:
        """Average one value for each image."""
        if not self._balanced:
            return float(values.mean())
        labels = self._labels.cpu().numpy()
        sizes = np.bincount(labels)
        return float((np.bincount(labels, values)[sizes > 0] / sizes[sizes > 0]).mean())

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self


def validation_rows(bank: Bank) -> np.ndarray:
    """Find the validation rows that a reward may use, which are those that have no copy in the test set."""
    val = np.asarray(bank.val)
    test = [] if bank.test is None else [bank.test.astype(val.dtype, copy=False)]
    shared = find_duplicate_rows([val], test, bank.copy_groups)
    if len(shared) == len(val):
        raise InputError(f"The validation set of {bank.name!r} is all test images, and no reward may use those.")
    return np.delete(np.arange(len(val)), shared)
