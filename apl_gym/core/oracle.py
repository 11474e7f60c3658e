"""Who answers for the oracle when it may err.

The one holder of the pool's true labels.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np

from apl_gym.config.env_settings import EnvSettings
from apl_gym.core.self_training import Labelled
from apl_gym.data.confusion import confusion_matrix
from apl_gym.errors import InputError


class Annotator(ABC):
    """An oracle of your own. It is no agent: it knows the truth, and decides what is reported."""

    rng: np.random.Generator

    def reset(self, rng: np.random.Generator) -> None:
        """Begin an episode. Every random choice must come from `rng`."""
        self.rng = rng

    @abstractmethod
    def answer(self, rows: np.ndarray, true_labels: np.ndarray) -> np.ndarray:
        """A class number for each of these rows of the bank's pool."""


class Confused(Annotator):
    """Answers class j for class i with probability `matrix[i, j]`.

    Each row's luck is drawn when the episode begins, so its answer does not depend on who asks, or when.
    """

    def __init__(self, matrix: np.ndarray, pool_size: int) -> None:
        cumulative = matrix.cumsum(axis=1)
        self._cumulative = cumulative / cumulative[:, -1:]
        self._pool_size = pool_size

    def reset(self, rng: np.random.Generator) -> None:
        self._luck = rng.random(self._pool_size)

    def answer(self, rows: np.ndarray, true_labels: np.ndarray) -> np.ndarray:
        answers = np.empty_like(true_labels)
        for label in np.unique(true_labels):
            members = true_labels == label
            answers[members] = np.searchsorted(self._cumulative[label], self._luck[rows[members]], side="right")
        return answers


def noise_matrix(settings: EnvSettings, class_names: Sequence[str]) -> np.ndarray | None:
    """(K, K) from `noise` and `noise_rate`, with a row for each true class; None where no answer is wrong."""
    noise, rate = settings.noise, settings.noise_rate
    if settings.oracle is not None:
        if noise is not None or rate:
            raise InputError("Give `oracle` or `noise`, not both: your own oracle decides which answers are wrong.")
        if not callable(getattr(settings.oracle, "answer", None)):
            raise InputError(f"The oracle {settings.oracle!r} lacks `answer`. Subclass apl_gym.Annotator.")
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


def make_annotator(settings: EnvSettings, class_names: Sequence[str], pool_size: int) -> Annotator | None:
    if (matrix := noise_matrix(settings, class_names)) is not None:
        return Confused(matrix, pool_size)
    return settings.oracle() if isinstance(settings.oracle, type) else settings.oracle


class Oracle:
    """Gives the true labels, unless an annotator answers for it. `rows` has the bank row of each pool id."""

    def __init__(
        self,
        labels_by_id: np.ndarray,
        annotator: Annotator | None = None,
        rows: np.ndarray | None = None,
        n_classes: int | None = None,
    ) -> None:
        self._labels = labels_by_id.astype(np.int64, copy=False)
        self._annotator = annotator
        self._rows = np.arange(len(labels_by_id)) if rows is None else rows
        self._n_classes = n_classes or int(labels_by_id.max()) + 1

    def ask(self, ids: np.ndarray) -> Labelled:
        if self._annotator is None:
            return Labelled(ids, self._labels[ids])
        answers = np.asarray(self._annotator.answer(self._rows[ids], self._labels[ids]))
        is_whole = answers.shape == ids.shape and answers.dtype.kind in "iu"
        if not is_whole or ((answers < 0) | (answers >= self._n_classes)).any():
            raise InputError(
                f"The oracle must answer with {len(ids)} class numbers from 0 to {self._n_classes - 1}, "
                f"but gave {np.array2string(answers, threshold=10)}."
            )
        return Labelled(ids, answers.astype(np.int64))

    def count_wrong(self, answers: Labelled) -> int:
        """For reports only."""
        return int((self._labels[answers.ids] != answers.labels).sum())

    def share_correct(self, guesses: Labelled) -> float:
        """For reports only. It is 0 when there are no guesses."""
        return float((self._labels[guesses.ids] == guesses.labels).mean()) if len(guesses) else 0.0


def first_of_each_class(labels: np.ndarray, count: int) -> np.ndarray:
    """The positions of each class's first `count` labels, or of as many as it has, ascending."""
    order = np.argsort(labels, kind="stable")
    ranks = np.arange(len(order)) - np.searchsorted(labels[order], labels[order])
    return np.sort(order[ranks < count])
