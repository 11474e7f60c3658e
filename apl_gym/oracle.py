"""The one holder of the pool's true labels."""

import numpy as np

from apl_gym.annotators import Annotator
from apl_gym.errors import InputError
from apl_gym.self_training import Labelled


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
