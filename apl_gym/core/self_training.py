"""Uncertainty-augmented self-training (UST), the paper's Algorithm 2.

An unlabelled image gets a pseudo-label if the teacher is confident about it, and steady across its augmented views.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import one_hot

from apl_gym.config.env_settings import SelfTrainingSettings
from apl_gym.core.pool import Input, Pool, Samples
from apl_gym.core.trust import trust_in_names
from apl_gym.data.junk import JUNK

_MIN_TRUST = 0.9  # chosen on validation data


@dataclass(frozen=True)
class Labelled:
    """Pool `ids` with a class number for each in `labels`, both of shape `(m,)`. `+` joins two.

    Among an oracle's answers, a label may also be `JUNK`. The arrays are read-only, since a reward is shown the
    episode's own.
    """

    ids: np.ndarray
    labels: np.ndarray

    def __post_init__(self) -> None:
        self.ids.flags.writeable = self.labels.flags.writeable = False

    def __reduce__(self) -> tuple[type["Labelled"], tuple[np.ndarray, np.ndarray]]:
        return Labelled, (self.ids, self.labels)  # NumPy's own copies are writeable

    def __len__(self) -> int:
        return len(self.ids)

    def __add__(self, other: "Labelled") -> "Labelled":
        return Labelled(np.concatenate([self.ids, other.ids]), np.concatenate([self.labels, other.labels]))

    @property
    def junk(self) -> np.ndarray:
        """The ids whose label is `JUNK`, as a new array."""
        return self.ids[self.labels == JUNK]

    def without_junk(self) -> "Labelled":
        """Keep the ids whose label is a class."""
        is_class = self.labels != JUNK
        return Labelled(self.ids[is_class], self.labels[is_class])


NOTHING = Labelled(np.zeros(0, np.int64), np.zeros(0, np.int64))


def pseudo_label(
    teacher: Callable[[Samples], Tensor],
    pool: Pool,
    ids: np.ndarray,
    settings: SelfTrainingSettings,
    rng: np.random.Generator,
    form: Input = "embeddings",
) -> Labelled:
    """Run Algorithm 2 on the unlabelled pool `ids`. `teacher` gives the logits of a batch, which it reads in `form`."""
    if not len(ids):
        return NOTHING
    scored = [
        score_views(teacher(views.flattened()).unflatten(0, views.features.shape[:2]))
        for views in pool.view_batches(ids, with_plain=settings.plain_view, form=form)
    ]
    log_probabilities, uncertainty = (torch.cat(parts).cpu().numpy() for parts in zip(*scored, strict=True))
    confidence = np.exp(log_probabilities.max(axis=1), dtype=np.float64)
    size = settings.batch_size
    batches = np.zeros(len(ids), np.int64) if size is None else rng.permutation(len(ids)) // size
    rows, labels = balance_classes(log_probabilities, is_reliable(confidence, uncertainty, batches), settings.per_class)
    return Labelled(ids[rows], labels)


def names_mislead(pool: Pool, paid: Labelled) -> bool:
    """Return whether the real labels show that the class names mean little to the model.

    Every teacher descends from the zero-shot classifier, and would then hand its mistakes on from round to round.
    """
    targets = one_hot(torch.tensor(paid.labels, device=pool.device), len(pool.classes)).float()
    return trust_in_names(pool, paid.ids, targets) < _MIN_TRUST


def score_views(view_logits: Tensor) -> tuple[Tensor, Tensor]:
    """Compute lines 4–6 from the logits of L views of each image, shape `(n, L, K)`.

    Returns:
        The log-softmax of the mean logits, shape `(n, K)`, and the uncertainty, shape `(n,)`, which is the standard
        deviation of the views' top probabilities.
    """
    tops = view_logits.softmax(dim=-1).amax(dim=-1)
    spread = (tops - tops.mean(dim=1, keepdim=True)).square().mean(dim=1).sqrt()
    return view_logits.mean(dim=1).log_softmax(dim=-1), spread


def is_reliable(confidence: np.ndarray, uncertainty: np.ndarray, batches: np.ndarray) -> np.ndarray:
    """Mark the images with at least their batch's mean confidence, and at most its mean uncertainty (lines 7–8)."""

    def batch_mean(values: np.ndarray) -> np.ndarray:
        return (np.bincount(batches, values) / np.bincount(batches))[batches]

    rounding = 1e-12  # the mean of equal numbers can exceed them
    return (confidence >= batch_mean(confidence) - rounding) & (uncertainty <= batch_mean(uncertainty) + rounding)


def balance_classes(
    log_probabilities: np.ndarray, passed: np.ndarray, cap: int | None
) -> tuple[np.ndarray, np.ndarray]:
    """Choose pseudo-labels so that every class has some, and none has more than `cap`.

    A class keeps its most confident images among those that `passed`. A class with none gets the free images for which
    it is most probable.

    Returns:
        The chosen rows, ascending, and their labels.
    """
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
