"""The oracle, which alone holds the pool's true labels, and the annotators that can make it err."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np

from apl_gym.config.env_settings import EnvSettings
from apl_gym.core.self_training import Labelled
from apl_gym.data.confusion import confusion_matrix
from apl_gym.data.junk import JUNK
from apl_gym.errors import InputError
from apl_gym.utils.plugins import make_plugin, plugin_class


class Annotator(ABC):
    """Base class of simulated annotators: told the true labels, it decides which labels are reported.

    A subclass implements `answer`. Pass it to the environment as `oracle=MyOracle` or `oracle="module:MyOracle"`, and
    it is made with no arguments.

    Attributes:
        rng: The generator from which every random choice must come, set by `reset`.
        sees_junk: Set it to True to be asked about junk too, whose true label is −1. Otherwise junk is always
            answered as junk, and `answer` gets only the rest of a query.
    """

    rng: np.random.Generator
    sees_junk: bool = False

    def reset(self, rng: np.random.Generator) -> None:
        """Begin an episode.

        Args:
            rng: The generator from which every random choice must come. It follows the episode's seed.
        """
        self.rng = rng

    @abstractmethod
    def answer(self, rows: np.ndarray, true_labels: np.ndarray) -> np.ndarray:
        """Label some images.

        Args:
            rows: Their rows in the bank's pool, shape `(q,)`. Unlike pool ids, these are the same in every episode.
            true_labels: Their true classes, shape `(q,)`.

        Returns:
            An integer for each, shape `(q,)`: a class from 0 to K − 1, or −1 for "none of these".
        """


class NoisyAnnotator(Annotator):
    """Answers class j for an image of class i with probability `matrix[i, j]`.

    Each image's random number is drawn when the episode begins, so its answer does not depend on who asks, or when.
    """

    def __init__(self, matrix: np.ndarray, pool_size: int) -> None:
        cumulative = matrix.cumsum(axis=1)
        self._cumulative = cumulative / cumulative[:, -1:]
        self._pool_size = pool_size

    def reset(self, rng: np.random.Generator) -> None:
        """Draw a uniform number for each image."""
        self._draws = rng.random(self._pool_size)

    def answer(self, rows: np.ndarray, true_labels: np.ndarray) -> np.ndarray:
        """Look up each image's number in the cumulative distribution of its true class."""
        answers = np.empty_like(true_labels)
        for label in np.unique(true_labels):
            members = true_labels == label
            answers[members] = np.searchsorted(self._cumulative[label], self._draws[rows[members]], side="right")
        return answers


class Oracle:
    """Answers queries by pool id: with the true labels, or through an annotator.

    Args:
        labels_by_id: The true label of each pool id, which may be `JUNK`, shape `(N,)`.
        annotator: Who answers, if the answers may be wrong.
        rows: The bank row of each pool id, shape `(N,)`.
        n_classes: K.
    """

    def __init__(self, labels_by_id: np.ndarray, annotator: Annotator | None, rows: np.ndarray, n_classes: int) -> None:
        self._labels = labels_by_id.astype(np.int64, copy=False)
        self._annotator = annotator
        self._rows = rows
        self._n_classes = n_classes

    def ask(self, ids: np.ndarray) -> Labelled:
        """Answer for each of these pool ids with a class number or `JUNK`."""
        answers = self._labels[ids]
        if self._annotator is not None and (shown := (answers != JUNK) | self._annotator.sees_junk).any():
            answers[shown] = self._checked_answers(self._annotator, ids[shown])
        return Labelled(ids, answers)

    def _checked_answers(self, annotator: Annotator, ids: np.ndarray) -> np.ndarray:
        answers = np.asarray(annotator.answer(self._rows[ids], self._labels[ids]))
        is_complete = answers.shape == ids.shape and answers.dtype.kind in "iu"
        if not is_complete or ((answers < JUNK) | (answers >= self._n_classes)).any():
            raise InputError(
                f"The oracle must answer with {len(ids)} class numbers from 0 to {self._n_classes - 1}, "
                f"or -1 for junk, but gave {np.array2string(answers, threshold=10)}."
            )
        return answers

    def count_wrong(self, answers: Labelled) -> int:
        """Count the wrong labels, for reports only."""
        return int((self._labels[answers.ids] != answers.labels).sum())

    def share_correct(self, guesses: Labelled) -> float:
        """Return the share of labels that are right, or 0 if there are none. For reports only."""
        return float((self._labels[guesses.ids] == guesses.labels).mean()) if len(guesses) else 0.0


def make_annotator(settings: EnvSettings, class_names: Sequence[str], pool_size: int) -> Annotator | None:
    """Make the annotator that `noise` or `oracle` asks for, or return None if every answer is true."""
    if (matrix := noise_matrix(settings, class_names)) is not None:
        return NoisyAnnotator(matrix, pool_size)
    return None if settings.oracle is None else make_plugin(settings.oracle, "oracle", Annotator)


def noise_matrix(settings: EnvSettings, class_names: Sequence[str]) -> np.ndarray | None:
    """Check `noise`, `noise_rate` and `oracle`, and build the confusion matrix that they describe.

    Returns:
        A matrix of shape `(K, K)` with a row for each true class, or None if no noise is asked for.
    """
    noise, rate = settings.noise, settings.noise_rate
    if settings.oracle is not None:
        if noise is not None or rate:
            raise InputError("Give `oracle` or `noise`, not both: your own oracle decides which answers are wrong.")
        plugin_class(settings.oracle, "oracle", Annotator)
        return None
    if noise is not None and not (isinstance(noise, str) and noise in ("symmetric", "pair")):
        matrix = confusion_matrix(noise, class_names)
        if rate is not None:
            raise InputError("A confusion matrix has its own rates. Leave out `noise_rate`.")
        return matrix
    if noise is not None and rate is None:
        raise InputError(f"noise={noise!r} needs `noise_rate`, the share of wrong answers, such as 0.25.")
    if not rate:
        return None
    if len(class_names) < 2:
        raise InputError("With one class, no answer can be wrong. Leave out `noise_rate`.")
    right = np.eye(len(class_names))
    wrong = np.roll(right, 1, axis=1) if noise == "pair" else (1 - right) / (len(right) - 1)
    return (1 - rate) * right + rate * wrong


def first_of_each_class(labels: np.ndarray, count: int) -> np.ndarray:
    """Find the positions of each class's first `count` labels, or of all it has, ascending. Junk is no class."""
    return np.flatnonzero((ranks_within(labels) < count) & (labels != JUNK))


def ranks_within(groups: np.ndarray) -> np.ndarray:
    """Count, for each item, the earlier items of its group."""
    order = np.argsort(groups, kind="stable")
    ranks = np.empty_like(order)
    ranks[order] = np.arange(len(order)) - np.searchsorted(groups[order], groups[order])
    return ranks
