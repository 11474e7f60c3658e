"""Many drawn tasks that are played as one batch of tensors. `TaskVectorEnv` is its Gymnasium form."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from apl_gym.bank.bank import JUNK
from apl_gym.config.env_settings import EnvSettings
from apl_gym.core.batch_state import UNASKED, BatchState
from apl_gym.envs.task_cosines import task_cosines
from apl_gym.envs.tasks import DrawnTask, TaskSource, has_own_oracle, task_settings
from apl_gym.errors import InputError
from apl_gym.learners import batch_residual
from apl_gym.learners.residual import Residual, needs_gradient
from apl_gym.mixture.space import COUNTED_ROWS
from apl_gym.utils.devices import choose_device

_NO_CLASS = -1e4  # the logit of a padded class. It is finite, so that products with a mask are 0


@dataclass(frozen=True, kw_only=True, eq=False)
class Hindsight:
    """Labels that were not paid for, as a signal for training a policy. It must never be a policy's input.

    Shapes are those of `BatchState`, with V validation images. Padding is 0 in every float tensor.

    Attributes:
        labels: The pool's true classes, and −1 for junk and padding, shape `(B, N)`.
        answers: What the oracle would say of each row, and −1 for junk and padding, shape `(B, N)`.
        val_cosines: Between validation and pool images, centred on the pool's mean, shape `(B, V, N)`.
        val_labels: The validation classes, and 0 for padding, shape `(B, V)`.
        val_weights: They give each class the same weight, and sum to 1, shape `(B, V)`.
        zero_shot: The pool's zero-shot probabilities, shape `(B, N, K)`.
        val_zero_shot: The validation images', shape `(B, V, K)`.
        prior: The weight that the learner now gives zero-shot probabilities, and 1 before any label, shape `(B,)`.
    """

    labels: Tensor
    answers: Tensor
    val_cosines: Tensor
    val_labels: Tensor
    val_weights: Tensor
    zero_shot: Tensor
    val_zero_shot: Tensor
    prior: Tensor


class BatchSizes(NamedTuple):
    """The sizes to which the tasks of a batch are padded."""

    rows: int
    classes: int
    query: int
    rounds: int
    held_out: Mapping[str, int]

    @classmethod
    def of_tasks(cls, tasks: Sequence[DrawnTask], settings: EnvSettings) -> Self:
        """Return the least sizes that hold these tasks."""
        return cls(
            max(len(task.rows) for task in tasks),
            max(len(task.members) for task in tasks),
            max(min(task.query_size, len(task.rows)) for task in tasks),
            max(task.rounds for task in tasks),
            {part: max(len(_held_out(task, part)[0]) for task in tasks) for part in _splits(settings)},
        )

    @classmethod
    def of_sources(cls, sources: Sequence[TaskSource], settings: EnvSettings) -> Self:
        """Return sizes that hold every task of these sources."""
        return cls(
            max(source.largest_pool for source in sources),
            max(source.class_counts[1] for source in sources),
            max(min(source.largest_query, source.largest_pool) for source in sources),
            max(source.ranges.rounds[1] for source in sources),
            {part: max(source.largest_held_out(part) for source in sources) for part in _splits(settings)},
        )

    def check_memory(self, count: int, device: torch.device) -> None:
        """Raise an `InputError` if the cosines of `count` such tasks alone would not fit on the device."""
        needed = 4 * count * self.rows * (self.rows + sum(self.held_out.values()))
        if needed > (total := _memory_of(device)):
            raise InputError(
                f"{count:,} tasks of up to {self.rows:,} images need {needed / 1e9:,.1f} GB for their cosines, and "
                f"{device} has {total / 1e9:,.1f} GB. Play fewer at once, or lower tasks.classes or tasks.pool_per_class."
            )


def unsupported_settings(settings: EnvSettings) -> list[str]:
    """Say what a batch cannot honour of these settings. The list is empty if it can play them."""
    needs = {
        'learner="residual"': settings.learner in ("residual", Residual),
        'training="plain" and residual.by_gradient=False': not needs_gradient(settings),
        "balanced=True": settings.is_balanced,
        "self_training=False": not settings.self_training,
        'reward="likelihood" or "accuracy"': settings.reward in ("likelihood", "accuracy"),
        "no `oracle`, and no `noise` but symmetric with a `noise_rate`": not has_own_oracle(settings),
    }
    for name in ("descriptions", "shots", "max_candidates", "rules", "wrappers"):
        value = getattr(settings, name)
        needs[f"no `{name}`"] = value is None or (isinstance(value, tuple) and not value)
    return [need for need, is_met in needs.items() if not is_met]


def check_batch_settings(settings: EnvSettings, *, hindsight: bool = False) -> None:
    """Raise an `InputError` if a batch cannot honour these settings, or may not give hindsight under them."""
    if hindsight and settings.evaluate_on == "test":
        raise InputError('Hindsight is for training, and cannot be had with evaluate_on="test".')
    if needs := unsupported_settings(settings):
        raise InputError(
            f"The batched environment needs {'; '.join(needs)}. "
            'gym.make("APL-Tasks-v0") plays one task at a time, with any settings.'
        )


class TaskBatch:
    """B tasks under the `residual` learner, padded to N rows and K classes. Scores are balanced over classes.

    Args:
        tasks: From `TaskSource.draw`. Their banks may differ, even in the width of the embeddings.
        settings: From `task_settings`, whose defaults apply without them. `initial_labels` are a pool's first rows.
        device: Where the tensors are. By default the settings say.
        sizes: What to pad to, if later tasks may be larger than these.
        hindsight: Whether `hindsight()` may be called, which marks the episodes as training.

    Attributes:
        tasks: The task in each slot. They hold true labels, so they are not for agents.
        sizes: The padded sizes.
        accuracy: On the `evaluate_on` split, shape `(B,)`.
        round: The rounds done, shape `(B,)`.
        rounds: The rounds of each task, shape `(B,)`.

    Raises:
        InputError: If a setting cannot be honoured, or hindsight is asked for with `evaluate_on="test"`.
    """

    def __init__(
        self,
        tasks: Sequence[DrawnTask],
        settings: EnvSettings | None = None,
        device: torch.device | str | None = None,
        *,
        sizes: BatchSizes | None = None,
        hindsight: bool = False,
    ) -> None:
        self.settings = settings = settings or task_settings()
        check_batch_settings(settings, hindsight=hindsight)
        if not tasks:
            raise InputError("A batch needs at least one task.")
        self.device = device if isinstance(device, torch.device) else choose_device(device or settings.device)
        self.tasks = list(tasks)
        self.sizes = sizes = sizes or BatchSizes.of_tasks(tasks, settings)
        sizes.check_memory(len(tasks), self.device)
        self._has_hindsight = hindsight

        def zeros(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
            return torch.zeros(len(tasks), *shape, dtype=dtype, device=self.device)

        # The pool and the held-out splits lie side by side, so that one product classifies them all.
        widths = {"pool": sizes.rows, **sizes.held_out}
        ends = np.cumsum(list(widths.values())).tolist()
        self._columns = {part: slice(end - widths[part], end) for part, end in zip(widths, ends, strict=True)}
        self._cosines = {part: zeros(sizes.rows, width) for part, width in widths.items()}
        self._text, self._zero_shot = zeros(sizes.classes, ends[-1]), zeros(sizes.classes, ends[-1])
        self._labels, self._weights = zeros(ends[-1], dtype=torch.int64), zeros(ends[-1])
        self._oracle, self._answers = zeros(sizes.rows, dtype=torch.int64), zeros(sizes.rows, dtype=torch.int64)
        self._row_mask, self._class_mask = zeros(sizes.rows, dtype=torch.bool), zeros(sizes.classes, dtype=torch.bool)
        self._pool_logits, self._pool_shares = zeros(sizes.classes), zeros(sizes.classes)
        self._probabilities = zeros(sizes.classes, sizes.rows)
        self._logit_scale, self._prior, self._score, self.accuracy = (zeros() for _ in range(4))
        self.round, self.rounds, self._query, self._left, self._count = (zeros(dtype=torch.int64) for _ in range(5))
        self._size = zeros(dtype=torch.int64)
        # The rows that were answered with a class, in the order asked, and their cosines with every image.
        most = min(sizes.rows, settings.initial_labels + sizes.rounds * sizes.query)
        self._examples, self._known = zeros(most, dtype=torch.int64), zeros(most, ends[-1])
        self._load(range(len(tasks)), tasks, is_blank=True)

    def __len__(self) -> int:
        return len(self.tasks)

    @property
    def running(self) -> Tensor:
        """Which tasks have another round, shape `(B,)`."""
        return (self.round < self.rounds) & (self._left > 0)

    @property
    def query_size(self) -> Tensor:
        """How many rows each task picks now, which is 0 once it has ended, shape `(B,)`."""
        return torch.minimum(self._query, self._left) * self.running

    @property
    def labels_used(self) -> Tensor:
        """How many rows have been asked about, junk and initial labels included, shape `(B,)`."""
        return self._size - self._left

    def state(self) -> BatchState:
        """Return what an agent may see."""
        return BatchState(
            cosines=self._cosines["pool"],
            text_cosines=self._text[:, :, self._columns["pool"]].mT,
            probabilities=self._probabilities.mT,
            answers=self._answers,
            row_mask=self._row_mask,
            class_mask=self._class_mask,
            query_size=self.query_size,
        )

    def hindsight(self) -> Hindsight:
        """Return the training signal. It is valid until the next step.

        Raises:
            InputError: If the batch was not made with `hindsight=True`.
        """
        if not self._has_hindsight:
            raise InputError("Hindsight holds unpaid labels, and is only for training. Ask for it with hindsight=True.")
        pool, val = self._columns["pool"], self._columns["val"]
        return Hindsight(
            labels=self._labels[:, pool],
            answers=self._oracle,
            val_cosines=self._cosines["val"].mT,
            val_labels=self._labels[:, val],
            val_weights=self._weights[:, val],
            zero_shot=self._zero_shot[:, :, pool].mT,
            val_zero_shot=self._zero_shot[:, :, val].mT,
            prior=self._prior,
        )

    @torch.no_grad()
    def step(self, picks: Tensor, active: Tensor | None = None) -> Tensor:
        """Play one round of every running task.

        Args:
            picks: Each task's `query_size` distinct candidates, padded with −1, shape `(B, Q)`.
            active: Which tasks play, shape `(B,)`, if not all. The others pick nothing, and wait.

        Returns:
            The rewards, which are 0 for tasks that did not play, shape `(B,)`.

        Raises:
            InputError: If the picks are wrong. The batch is then unchanged.
        """
        running = self.running if active is None else self.running & active
        picks = self._checked(picks, self.query_size * running)
        # Small tensors are replaced and not overwritten, so that a caller may keep those of each round.
        before, self._score = self._score, self._score.clone()
        self.accuracy, self._prior, self._answers = self.accuracy.clone(), self._prior.clone(), self._answers.clone()
        self.round = self.round + running
        slots = running.nonzero()[:, 0]
        if len(slots):
            self._ask(slots, picks[slots])
            self._fit(slots)
        return self._score - before

    def replace(self, slots: Sequence[int], tasks: Sequence[DrawnTask]) -> None:
        """Begin new tasks in these slots.

        Raises:
            InputError: If a task is larger than `sizes`.
        """
        if len(tasks):
            self.accuracy, self.round, self.rounds = self.accuracy.clone(), self.round.clone(), self.rounds.clone()
            self._answers, self._prior = self._answers.clone(), self._prior.clone()
            self._load(slots, tasks, is_blank=False)

    def _checked(self, picks: Tensor, wanted: Tensor) -> Tensor:
        picks = torch.as_tensor(picks).to(self.device)
        if picks.ndim != 2 or len(picks) != len(self) or picks.is_floating_point() or picks.dtype == torch.bool:
            raise InputError(f"Picks must be row numbers of shape ({len(self)}, Q), not {tuple(picks.shape)}.")
        picks = picks.long()
        inside = (picks >= 0) & (picks < self.sizes.rows)
        times = torch.zeros_like(self._answers).scatter_add_(1, picks * inside, inside.long())
        good = ((times > 0) & self._row_mask & (self._answers == UNASKED)).sum(dim=1)
        wrong = (good != wanted) | ((picks != -1).sum(dim=1) != wanted)
        if wrong.any():
            slot = int(wrong.nonzero()[0])
            raise InputError(
                f"Task {slot} must pick {int(wanted[slot])} distinct candidates, padded with -1, "
                f"but picked {picks[slot].cpu().tolist()}."
            )
        return picks

    @torch.no_grad()
    def _load(self, slots: Sequence[int], tasks: Sequence[DrawnTask], *, is_blank: bool) -> None:
        sizes, pool, needed = self.sizes, self._columns["pool"], BatchSizes.of_tasks(tasks, self.settings)
        have, need = ([*each[:4], *each.held_out.values()] for each in (sizes, needed))
        if np.greater(need, have).any():
            raise InputError(f"These tasks need {needed}, but the batch has {sizes}.")
        if self.settings.initial_labels >= (smallest := min(len(task.rows) for task in tasks)):
            raise InputError(f"initial_labels must be below {smallest}, the size of the smallest pool.")
        labels = np.zeros((len(tasks), self._labels.shape[1]), np.int64)
        labels[:, pool] = JUNK
        oracle, weights = labels[:, pool].copy(), np.zeros(labels.shape, np.float32)
        counted = np.zeros(oracle.shape, np.float32)
        text = self._text.new_zeros(len(tasks), *self._text.shape[1:])
        for place, (slot, task) in enumerate(zip(slots, tasks, strict=True)):
            size, old = len(task.rows), self.tasks[slot]
            labels[place, :size], oracle[place, :size], weights[place, :size] = task.labels, task.answers, 1 / size
            counted[place, : size : 1 + size // COUNTED_ROWS] = 1
            for part in sizes.held_out:
                classes, start = task.held_out[part][1], self._columns[part].start
                counts = np.bincount(classes)
                labels[place, start : start + len(classes)] = classes
                weights[place, start : start + len(classes)] = 1 / (counts[classes] * np.count_nonzero(counts))
            for part, (images, with_text) in task_cosines(task, list(sizes.held_out), self.device).items():
                block, start, width = self._cosines[part][slot], self._columns[part].start, images.shape[1]
                block[:size, :width] = images
                text[place, : len(with_text), start : start + width] = with_text
                if not is_blank:
                    block[size : len(old.rows)] = 0
                    block[:size, width:] = 0
            self.tasks[slot] = task

        def tensor(values: Any, dtype: type = np.int64) -> Tensor:
            return torch.from_numpy(np.asarray(values, dtype)).to(self.device)

        at, n_rows = tensor(slots), tensor([len(task.rows) for task in tasks])
        class_mask = tensor(np.arange(sizes.classes) < [[len(task.members)] for task in tasks], bool)
        scale = tensor([task.source.bank.logit_scale for task in tasks], np.float32)
        shares, sampled = tensor(weights, np.float32), tensor(counted / counted.sum(axis=1, keepdims=True), np.float32)
        logits = (text * scale[:, None, None]).masked_fill_(~class_mask[:, :, None], _NO_CLASS)
        zero_shot = logits.softmax(dim=1).mul_(shares.sign()[:, None])
        self._text[at], self._zero_shot[at], self._logit_scale[at] = text, zero_shot, scale
        self._labels[at], self._oracle[at], self._weights[at] = tensor(labels), tensor(oracle), shares
        self._row_mask[at], self._class_mask[at] = shares[:, pool] > 0, class_mask
        self._pool_logits[at] = (text[:, :, pool].sum(dim=2)) * (scale / n_rows)[:, None]
        self._pool_shares[at] = (zero_shot[:, :, pool] * sampled[:, None]).sum(dim=2)
        self.rounds[at], self._query[at] = tensor([t.rounds for t in tasks]), tensor([t.query_size for t in tasks])
        self._size[at] = self._left[at] = n_rows
        for each, value in ((self.round, 0), (self._count, 0), (self._answers, UNASKED), (self._prior, 1)):
            each.index_fill_(0, at, value)
        if initial := self.settings.initial_labels:
            self._ask(at, torch.arange(initial, device=self.device).expand(len(at), -1))
            self._fit(at)
        else:
            self._score_logits(at, logits)

    def _ask(self, slots: Tensor, picks: Tensor) -> None:
        """Record the oracle's answers to `picks` `(b, Q)` in these slots."""
        is_pick = picks >= 0
        rows, owners = picks.clamp(min=0), slots[:, None].expand_as(picks)
        answers = self._oracle[owners, rows]
        self._answers[owners[is_pick], rows[is_pick]] = answers[is_pick]
        self._left[slots] -= is_pick.sum(dim=1)
        is_example = is_pick & (answers != JUNK)
        places = self._count[slots, None] + is_example.cumsum(dim=1) - 1
        self._count[slots] += is_example.sum(dim=1)
        owners, rows, places = owners[is_example], rows[is_example], places[is_example]
        self._examples[owners, places] = rows
        flat = owners * self.sizes.rows + rows
        known = torch.cat([each.flatten(0, 1).index_select(0, flat) for each in self._cosines.values()], dim=1)
        self._known.flatten(0, 1).index_copy_(0, owners * self._known.shape[1] + places, known)

    def _fit(self, slots: Tensor) -> None:
        """Fit the learner in these slots, which ascend, and score it."""
        at = slice(None) if len(slots) == len(self) else slots
        count, class_mask, scale = self._count[at], self._class_mask[at], self._logit_scale[at, None, None]
        most = max(1, int(count.max()))
        rows, known, zero_shot = self._examples[at, :most], self._known[at, :most], self._zero_shot[at]
        present = (torch.arange(most, device=self.device) < count[:, None]).float()[:, None]
        by_class = rows[:, None].expand(-1, self.sizes.classes, -1)
        answers = self._answers[at].gather(1, rows).clamp_(min=0)
        examples = batch_residual.Examples(
            gram=known.gather(2, rows[:, None].expand(-1, most, -1)).mul_(present).mul_(present.mT),
            targets=known.new_zeros(by_class.shape).scatter_(1, answers[:, None], present),
            zero_shot=zero_shot.gather(2, by_class).mul_(present),
            logits=self._text[at].gather(2, by_class).mul_(scale * present),
            class_mask=class_mask,
            pool_logits=self._pool_logits[at],
            pool_shares=self._pool_shares[at],
        )
        fit = batch_residual.fit(examples, self.settings.residual)
        logits = (fit.scale[:, None, None] * fit.duals) @ known
        logits.addcmul_(zero_shot, (fit.scale * fit.prior)[:, None, None])
        if (unfitted := count == 0).any():  # all junk so far, so the classifier is still the zero-shot one
            logits[unfitted] = self._text[at][unfitted] * scale[unfitted]
        logits.add_((fit.scale[:, None] * fit.intercept).masked_fill_(~class_mask, _NO_CLASS)[:, :, None])
        self._prior[at] = fit.prior.masked_fill(unfitted, 1)
        self._score_logits(at, logits)

    def _score_logits(self, at: Tensor | slice, logits: Tensor) -> None:
        """Keep the candidates' probabilities and the held-out scores of logits `(b, K, columns)`, which it changes."""
        pool, labels, weights = self._columns["pool"], self._labels[at], self._weights[at]
        own = logits.sub_(logits.amax(dim=1, keepdim=True)).gather(1, labels.clamp(min=0)[:, None])[:, 0]
        odds = logits.clamp_(min=math.log(1e-30)).exp_()  # exp is slow where it underflows
        totals = odds.sum(dim=1)
        is_candidate = self._row_mask[at] & (self._answers[at] == UNASKED)
        probabilities = odds[:, :, pool] * (is_candidate / totals[:, pool])[:, None]
        self._probabilities[at] = probabilities.mul_(self._class_mask[at][:, :, None].float())
        right = (own == 0) * weights
        self.accuracy[at] = right[:, self._columns[self.settings.evaluate_on]].sum(dim=1)
        val = self._columns["val"]
        if self.settings.reward == "accuracy":
            self._score[at] = right[:, val].sum(dim=1)
        else:
            self._score[at] = ((own[:, val] - totals[:, val].log()) * weights[:, val]).sum(dim=1)


def _memory_of(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else math.inf


def _splits(settings: EnvSettings) -> list[str]:
    return ["val", "test"] if settings.evaluate_on == "test" else ["val"]


def _held_out(task: DrawnTask, part: str) -> tuple[np.ndarray, np.ndarray]:
    if part not in task.held_out:
        raise InputError(f"A task has no `{part}` images. Give `task_sources` the same keywords as `task_settings`.")
    return task.held_out[part]
