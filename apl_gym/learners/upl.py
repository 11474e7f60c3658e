"""UPL and UPL* (Huang et al. 2022): an ensemble of prompts, trained on the most confident zero-shot predictions."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.nn.functional import one_hot
from typing_extensions import override

from apl_gym.config.env_settings import EnvSettings
from apl_gym.core.classes import Classes
from apl_gym.core.oracle import ranks_within
from apl_gym.core.pool import Pool
from apl_gym.core.self_training import Labelled
from apl_gym.learners.coop import PUBLISHED_LENGTH, CoOp
from apl_gym.learners.prompts import Prompts
from apl_gym.utils.arrays import in_blocks

_BATCH = 4096


class UPL(CoOp):
    """Several CoOp prompts, trained once an episode on zero-shot's surest predictions. It ignores every label."""

    takes_pseudo_labels = False
    needs_labels = False
    takes_robust_training = False
    trains_once = True

    def __init__(self, classes: Classes, settings: EnvSettings) -> None:
        self._per_class, self._n_prompts = settings.upl.per_class, settings.upl.prompts
        super().__init__(classes, settings.prompt, PUBLISHED_LENGTH)

    @classmethod
    def default_settings(cls, preset: str) -> dict[str, Any]:
        """Learn shared contexts, with no pull toward zero-shot, and for UPL's 50 epochs on the `paper` schedule."""
        return {"prompt": {"context": "shared", "anchor": 0.0, "epochs": 50}}

    def teacher_logits(self, ids: np.ndarray) -> Tensor:
        """Return the logits `(n, T, K)` from which the pseudo-labels come. Here the one teacher is zero-shot."""
        return self.pool.classes.by_texts.logits(self.pool.features(ids))[:, None]

    @override
    def fit(self, ids: np.ndarray, targets: Tensor, weights: Tensor) -> None:
        pool = self.pool
        if self.prompts or not len(guessed := most_confident(pool, self.teacher_logits, self._per_class, self.junk)):
            return
        guesses = one_hot(torch.tensor(guessed.labels, device=pool.device), len(pool.classes)).float()
        contexts = [context.clone() for context in self.first_contexts(self._n_prompts)]
        for context in contexts:
            self.train(context, guessed.ids, guesses, guesses.new_ones(len(guessed)))
        self.restore({"context": torch.cat(contexts)})

    @override
    def restore(self, snapshot: Mapping[str, Tensor]) -> None:
        context = snapshot["context"].to(self.pool.device)
        self.prompts = Prompts(self.layout.ensemble(self._n_prompts, len(context) // self._n_prompts), context)

    @override
    def text_passes(self, examples: int) -> int:
        return self._n_prompts * super().text_passes(self._per_class * len(self.layout.class_names))


class UPLStar(UPL):
    """UPL whose pseudo-labels come from the mean probabilities of the bank's `teachers`."""

    needs = ("teachers",)

    @override
    def teacher_logits(self, ids: np.ndarray) -> Tensor:
        return self.pool.teacher_logits(ids)


def most_confident(
    pool: Pool, teachers: Callable[[np.ndarray], Tensor], per_class: int, junk: ArrayLike = ()
) -> Labelled:
    """Pick each class's surest images outside `junk`, by the mean probabilities of the teachers' logits `(n, T, K)`.

    A class that is never predicted gets none.
    """
    batches = in_blocks(np.arange(pool.size), _BATCH)
    logits = (teachers(ids).cpu().double() for ids in batches)  # in fp32, many probabilities would tie at 1
    best = [each.log_softmax(dim=2).logsumexp(dim=1).max(dim=1) for each in logits]
    confidence, predicted = (torch.cat(parts).numpy() for parts in zip(*best, strict=True))
    order = np.lexsort((-confidence, predicted))
    order = order[~np.isin(order, junk)]
    ids = order[ranks_within(predicted[order]) < per_class]
    return Labelled(ids, predicted[ids])
