"""UPL (Huang et al. 2022): CoOp on zero-shot's most confident guesses. It uses no label."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import one_hot

from apl_gym.classes import Classes
from apl_gym.learners.coop import CoOp
from apl_gym.pool import Pool
from apl_gym.self_training import Labelled
from apl_gym.settings import EnvSettings

_BATCH = 4096


class UPL(CoOp):
    takes_pseudo_labels = False
    needs_labels = False
    trains_once = True

    def __init__(self, classes: Classes, settings: EnvSettings) -> None:
        super().__init__(classes, settings.prompt)
        self._per_class = settings.upl.per_class

    def fit(self, ids: np.ndarray, targets: Tensor, weights: Tensor) -> None:
        if self.prompts is None:
            guessed = most_confident(self.pool, self._per_class)
            guesses = one_hot(torch.tensor(guessed.labels, device=self.pool.device), len(self.pool.classes)).float()
            super().fit(guessed.ids, guesses, guesses.new_ones(len(guessed)))

    def text_passes(self, examples: int) -> int:
        """In an episode's first round, at most; later ones need none."""
        return super().text_passes(self._per_class * len(self.layout.class_names))


def most_confident(pool: Pool, per_class: int) -> Labelled:
    """For each class, the surest of the images that zero-shot gives it. A class that gets none stays without."""
    batches = np.split(np.arange(pool.size), range(_BATCH, pool.size, _BATCH))
    logits = (pool.classes.zero_shot.logits(pool.features(ids)).cpu().double() for ids in batches)
    best = [each.log_softmax(dim=1).max(dim=1) for each in logits]  # in fp32, many probabilities would tie at 1
    confidence, predicted = (torch.cat(parts).numpy() for parts in zip(*best, strict=True))
    order = np.lexsort((-confidence, predicted))
    ranks = np.arange(len(order)) - np.searchsorted(predicted[order], predicted[order])
    ids = order[ranks < per_class]
    return Labelled(ids, predicted[ids])
