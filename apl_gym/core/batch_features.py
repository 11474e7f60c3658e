"""Cheap features of every candidate in a batch of tasks. They depend on neither K nor D, and use paid answers only."""

import torch
from torch import Tensor

from apl_gym.core.batch_state import UNASKED, BatchState

ROW_FEATURES = (
    "confidence",
    "margin",
    "entropy",
    "zero_shot_agreement",
    "name_fit",
    "density",
    "nearest_label",
    "nearest_junk",
    "class_labels",
    "class_size",
)
"""What is known of each candidate, from 0 to 1. `docs/how-to/batched-environment.md` defines them."""

TASK_FEATURES = ("progress", "shots", "classes_seen", "junk_rate", "pool_confidence", "share_wanted")
"""What is known of each task as a whole, from 0 to 1."""


class BatchFeatures:
    """Keeps the features of B tasks up to date, so that a round reads only the cosines of its own picks.

    Attributes:
        rows: The `ROW_FEATURES`, shape `(B, N, F)`. They are 0 in a row that is not a candidate.
        tasks: The `TASK_FEATURES`, shape `(B, G)`.
    """

    def __init__(self, state: BatchState) -> None:
        zeros, (count, size) = state.cosines.new_zeros, state.row_mask.shape
        self.rows, self.tasks = zeros(count, size, len(ROW_FEATURES)), zeros(count, len(TASK_FEATURES))
        self._name_fit, self._density, self._nearest_label, self._nearest_junk = zeros(4, count, size).unbind()
        self._zero_shot_class = zeros(count, state.class_mask.shape[1], size)  # one-hot

    def begin(self, state: BatchState, slots: Tensor) -> None:
        """Take note of new tasks in these slots, and of their initial labels."""
        exists = state.row_mask[slots].float()
        text = state.text_cosines.mT[slots].masked_fill_(~state.class_mask[slots][:, :, None], -2)
        best = text.amax(dim=1)
        self._zero_shot_class[slots] = _is_largest(text, best)
        self._name_fit[slots] = _relative(best, exists)
        lengths = [torch.linalg.vector_norm(state.cosines[slot], dim=1) for slot in slots.cpu().tolist()]
        self._density[slots] = _relative(torch.stack(lengths), exists)
        self._nearest_label.index_fill_(0, slots, 0)
        self._nearest_junk.index_fill_(0, slots, 0)
        is_asked = state.answers[slots] != UNASKED
        if most := int(is_asked.sum(dim=1).max()):
            asked, rows = is_asked.float().topk(most)
            self.tell(state, slots, rows.masked_fill(asked == 0, -1))

    def tell(self, state: BatchState, slots: Tensor, picks: Tensor) -> None:
        """Take note of the answers to `picks` `(b, Q)`, padded with −1, in these slots."""
        rows = picks.clamp(min=0)
        answers = state.answers[slots].gather(1, rows).masked_fill_(picks < 0, UNASKED)
        flat = (slots[:, None] * state.cosines.shape[1] + rows).flatten()
        cosines = state.cosines.flatten(0, 1).index_select(0, flat).unflatten(0, rows.shape)
        for nearest, counts in ((self._nearest_label, answers >= 0), (self._nearest_junk, answers == -1)):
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
            self._density[at],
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


def _relative(values: Tensor, exists: Tensor) -> Tensor:
    """Standardise each task's values `(B, N)` over its rows, and squash them to between 0 and 1."""
    shares = exists / exists.sum(dim=1, keepdim=True)
    centred = values - (values * shares).sum(dim=1, keepdim=True)
    return (centred * ((centred.square() * shares).sum(dim=1, keepdim=True) + 1e-8).rsqrt()).sigmoid()
