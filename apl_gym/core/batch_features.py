"""Cheap features of every candidate in a batch of tasks. They depend on neither K nor D, and use paid answers only."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from apl_gym.core.batch_state import UNASKED, BatchState
from apl_gym.data.junk import JUNK

ROW_FEATURES = (
    "confidence",
    "margin",
    "entropy",
    "zero_shot_agreement",
    "name_fit",
    "typicality",
    "nearest_label",
    "nearest_junk",
    "class_labels",
    "class_size",
)
"""What is known of each candidate, from 0 to 1. `docs/how-to/batched-environment.md` defines them."""

TASK_FEATURES = ("progress", "shots", "classes_seen", "junk_rate", "pool_confidence", "share_wanted")
"""What is known of each task as a whole, from 0 to 1."""


_PEERS = 8  # on each side

Pairs = Callable[[Tensor, Tensor, Tensor], Tensor]
"""Gives the cosines `(b, P, N)` in some slots `(b,)`, between the pool's rows `(b, 1, N)` and `(b, P, N)`."""


class Answered(NamedTuple):
    """One round's queries in some slots of a batch."""

    slots: Tensor  # (b,)
    answers: Tensor  # (b, Q) with `UNASKED` for padding
    cosines: Tensor  # (b, Q, N) of the picks with the pool


class BatchFeatures:
    """Keeps the features of B tasks up to date, from few of their cosines: it never reads the state's.

    Attributes:
        rows: The `ROW_FEATURES`, shape `(B, N, F)`. They are 0 in a row that is not a candidate.
        tasks: The `TASK_FEATURES`, shape `(B, G)`.
    """

    def __init__(self, state: BatchState) -> None:
        zeros, (count, size) = state.probabilities.new_zeros, state.row_mask.shape
        self.rows, self.tasks = zeros(count, size, len(ROW_FEATURES)), zeros(count, len(TASK_FEATURES))
        self._name_fit, self._typicality, self._nearest_label, self._nearest_junk = zeros(4, count, size).unbind()
        self._zero_shot_class = zeros(count, state.class_mask.shape[1], size)  # one-hot

    def begin(self, state: BatchState, slots: Tensor, pairs: Pairs) -> None:
        """Take note of new tasks in these slots."""
        exists = state.row_mask[slots].float()
        text = state.text_cosines.mT[slots].masked_fill_(~state.class_mask[slots][:, :, None], -2)
        best = text.amax(dim=1)
        self._zero_shot_class[slots] = chosen = _is_largest(text, best)
        numbers = torch.arange(1, text.shape[1] + 1, device=text.device)
        classes = (chosen * numbers[:, None]).amax(dim=1) * exists
        self._name_fit[slots] = _relative(best, exists)
        self._typicality[slots] = _relative(_likeness_to_peers(classes, slots, pairs), exists)
        self._nearest_label.index_fill_(0, slots, 0)
        self._nearest_junk.index_fill_(0, slots, 0)

    def tell(self, answered: Answered) -> None:
        """Take note of new answers."""
        slots, answers, cosines = answered
        for nearest, counts in ((self._nearest_label, answers >= 0), (self._nearest_junk, answers == JUNK)):
            if counts.any():
                found = (cosines if counts.all() else cosines * counts.float()[:, :, None]).amax(dim=1)
                nearest[slots] = torch.maximum(nearest[slots], found)

    def update(self, state: BatchState, slots: Tensor, progress: Tensor) -> None:
        """Compute `rows` and `tasks` for these slots, which ascend. `progress` `(B,)` is the share of rounds done."""
        at = slice(None) if len(slots) == len(self.rows) else slots
        # Classes come before rows, since torch is several times slower along a short last axis.
        probabilities, answers, offered = state.probabilities.mT[at], state.answers[at], state.candidates[at].float()
        n_classes, n_offered = state.class_mask[at].sum(dim=1), offered.sum(dim=1).clamp(min=1)
        counts = offered.new_zeros(len(offered), probabilities.shape[1] - UNASKED)
        counts.scatter_add_(1, answers - UNASKED, torch.ones_like(offered))
        n_junk, counts = counts[:, 1], counts[:, 2:]
        n_labels = counts.sum(dim=1)

        confidence = probabilities.amax(dim=1)
        predicted = _is_largest(probabilities, confidence)
        scratch = probabilities - predicted
        second = scratch.amax(dim=1).clamp_(min=0)
        entropy = torch.clamp(probabilities, min=1e-12, out=scratch).log_().mul_(probabilities).sum(dim=1)
        agreement = torch.mul(probabilities, self._zero_shot_class[at], out=scratch).sum(dim=1)
        sizes = probabilities.sum(dim=2) * (n_classes / n_offered)[:, None]
        even = (n_labels / n_classes)[:, None]
        of_class = torch.stack([(counts + 1) / (counts + even + 2), sizes / (sizes + 1)], dim=1) @ probabilities
        columns = [
            confidence,
            confidence - second,
            entropy / -n_classes.log()[:, None],
            agreement,
            self._name_fit[at],
            self._typicality[at],
            self._nearest_label[at],
            self._nearest_junk[at],
            *of_class.unbind(dim=1),
        ]
        self.rows[at] = torch.stack(columns, dim=1).mul_(offered[:, None]).clamp_(0, 1).mT
        overall = [
            progress[at],
            n_labels / (n_labels + 4 * n_classes),
            (counts > 0).sum(dim=1) / n_classes,
            n_junk / (n_junk + n_labels).clamp(min=1),
            confidence.sum(dim=1) / n_offered,
            state.query_size[at] / n_offered,
        ]
        self.tasks[at] = torch.stack(overall, dim=1).clamp_(0, 1)


def _is_largest(values: Tensor, largest: Tensor) -> Tensor:
    """Mark with 1 the values `(B, K, N)` that equal `largest` `(B, N)`. It is several times quicker than argmax."""
    return (values - largest[:, None]).sign_().add_(1)


def _likeness_to_peers(classes: Tensor, slots: Tensor, pairs: Pairs) -> Tensor:
    """Return each row's mean cosine with the rows of its class `(b, N)` just before and after it, or 0 if it has none.

    Rows are in a random order, so those are a sample of the class.
    """
    ordered, rows = classes.sort(dim=1, stable=True)
    size = classes.shape[1]
    is_peer = (pad(ordered, (_PEERS, _PEERS), value=-1).unfold(1, size, 1) == ordered[:, None]).float()
    is_peer[:, _PEERS].zero_()
    cosines = pairs(slots, rows[:, None], pad(rows, (_PEERS, _PEERS)).unfold(1, size, 1))
    means = cosines.mul_(is_peer).sum(dim=1) / is_peer.sum(dim=1).clamp(min=1)
    return torch.empty_like(means).scatter_(1, rows, means)


def _relative(values: Tensor, exists: Tensor) -> Tensor:
    """Standardise each task's values `(B, N)` over its rows, and squash them to between 0 and 1."""
    shares = exists / exists.sum(dim=1, keepdim=True)
    centred = values - (values * shares).sum(dim=1, keepdim=True)
    return (centred * ((centred.square() * shares).sum(dim=1, keepdim=True) + 1e-8).rsqrt()).sigmoid()
