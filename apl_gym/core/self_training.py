"""UST, the paper's Algorithm 2: pseudo-labels on which the teacher is sure, and steady across views."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import one_hot

from apl_gym.config.env_settings import SelfTrainingSettings
from apl_gym.core.pool import Pool, Samples
from apl_gym.core.trust import trust_in_names

_LEAST_TRUST = 0.9  # chosen on validation data


@dataclass(frozen=True)
class Labelled:
    ids: np.ndarray
    labels: np.ndarray

    def __len__(self) -> int:
        return len(self.ids)

    def __add__(self, other: "Labelled") -> "Labelled":
        return Labelled(np.concatenate([self.ids, other.ids]), np.concatenate([self.labels, other.labels]))


NOTHING = Labelled(np.zeros(0, np.int64), np.zeros(0, np.int64))


def pseudo_label(
    teacher: Callable[[Samples], Tensor],
    pool: Pool,
    ids: np.ndarray,
    settings: SelfTrainingSettings,
    rng: np.random.Generator,
) -> Labelled:
    if not len(ids):
        return NOTHING
    judged = [
        judge(teacher(Samples(*(part.flatten(0, 1) for part in views))).unflatten(0, views.features.shape[:2]))
        for views in pool.view_batches(ids, with_plain=settings.plain_view)
    ]
    log_probabilities, uncertainty = (torch.cat(parts).cpu().numpy() for parts in zip(*judged, strict=True))
    confidence = np.exp(log_probabilities.max(axis=1), dtype=np.float64)
    size = settings.batch_size
    batches = np.zeros(len(ids), np.int64) if size is None else rng.permutation(len(ids)) // size
    rows, labels = balance(log_probabilities, reliable(confidence, uncertainty, batches), settings.per_class)
    return Labelled(ids[rows], labels)


def names_mislead(pool: Pool, paid: Labelled) -> bool:
    """Every teacher descends from the zero-shot classifier, and would hand its mistakes on from round to round."""
    targets = one_hot(torch.tensor(paid.labels, device=pool.device), len(pool.classes)).float()
    return trust_in_names(pool, paid.ids, targets) < _LEAST_TRUST


def judge(view_logits: Tensor) -> tuple[Tensor, Tensor]:
    """Lines 4–6, on (n, L, K): the log-softmax of the mean logits, and the spread of the views' top probabilities."""
    tops = view_logits.softmax(dim=-1).amax(dim=-1)
    spread = (tops - tops.mean(dim=1, keepdim=True)).square().mean(dim=1).sqrt()
    return view_logits.mean(dim=1).log_softmax(dim=-1), spread


def reliable(confidence: np.ndarray, uncertainty: np.ndarray, batches: np.ndarray) -> np.ndarray:
    """Lines 7–8: at or above the batch's mean confidence, and at or below its mean uncertainty."""

    def batch_mean(values: np.ndarray) -> np.ndarray:
        return (np.bincount(batches, values) / np.bincount(batches))[batches]

    rounding = 1e-12  # the mean of equal numbers can exceed them
    return (confidence >= batch_mean(confidence) - rounding) & (uncertainty <= batch_mean(uncertainty) + rounding)


def balance(log_probabilities: np.ndarray, passed: np.ndarray, cap: int | None) -> tuple[np.ndarray, np.ndarray]:
    """Rows and labels: each class's most confident among those that passed, and absent classes' most probable."""
    predicted = log_probabilities.argmax(axis=1)
    confidence = np.take_along_axis(log_probabilities, predicted[:, None], axis=1)[:, 0]
    rows = np.flatnonzero(passed)
    rows = rows[np.lexsort((-confidence[rows], predicted[rows]))]
    counts = np.bincount(predicted[rows], minlength=log_probabilities.shape[1])
    if cap is not None:
        ranks = np.arange(len(rows)) - (counts.cumsum() - counts)[predicted[rows]]
        rows = rows[ranks < cap]
    labels = np.full(len(predicted), -1)
    labels[rows] = predicted[rows]
    wanted = min(counts[counts > 0].clip(max=cap or len(predicted)), default=1)  # as the smallest present class has
    for absent in np.flatnonzero(counts == 0):
        free = np.flatnonzero(labels < 0)
        labels[free[np.argsort(-log_probabilities[free, absent], kind="stable")[:wanted]]] = absent
    rows = np.flatnonzero(labels >= 0)
    return rows, labels[rows]
