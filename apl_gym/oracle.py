"""The one holder of the pool's true labels."""

import numpy as np

from apl_gym.self_training import Labelled


class Oracle:
    def __init__(self, labels_by_id: np.ndarray) -> None:
        self._labels = labels_by_id.astype(np.int64, copy=False)

    def ask(self, ids: np.ndarray) -> Labelled:
        return Labelled(ids, self._labels[ids])

    def share_correct(self, guesses: Labelled) -> float:
        """For reports only. It is 0 when there are no guesses."""
        return float((self._labels[guesses.ids] == guesses.labels).mean()) if len(guesses) else 0.0
