"""Many drawn tasks that are played as one batch of tensors. `TaskVectorEnv` is its Gymnasium form."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from apl_gym.config.env_settings import EnvSettings
from apl_gym.core.batch_features import Answered
from apl_gym.core.batch_state import UNASKED, BatchState
from apl_gym.data.junk import JUNK
from apl_gym.envs.batch_cosines import BatchCosines, padded
from apl_gym.envs.task_source import DrawnTask, TaskSource
from apl_gym.envs.tasks import has_own_oracle, task_settings
from apl_gym.errors import InputError
from apl_gym.learners import batch_residual
from apl_gym.learners.residual import Residual, needs_gradient
from apl_gym.utils.determinism import deterministic_cuda
from apl_gym.utils.devices import choose_device

_NO_CLASS = -1e4  # the logit of a padded class. It is finite, so that products with a mask are 0
_LEAST_LOGIT = -60.0  # exp is slow where it underflows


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
            {part: max(len(_held_out(task, part)[0]) for task in tasks) for part in _held_out_parts(settings)},
        )

    @classmethod
    def of_sources(cls, sources: Sequence[TaskSource], settings: EnvSettings) -> Self:
        """Return sizes that hold every task of these sources."""
        return cls(
            max(source.largest_pool for source in sources),
            max(source.class_counts[1] for source in sources),
            max(min(source.largest_query, source.largest_pool) for source in sources),
            max(source.ranges.rounds[1] for source in sources),
            {part: max(source.largest_held_out(part) for source in sources) for part in _held_out_parts(settings)},
        )

    def make_cosines(
        self, count: int, settings: EnvSettings, device: torch.device, sources: Sequence[TaskSource] | None = None
    ) -> BatchCosines:
        """Make room for the cosines of `count` such tasks. Those from `sources` are computed only on demand."""
        most = min(self.rows, settings.initial_labels + self.rounds * self.query)
        return BatchCosines(count, {"pool": self.rows, **self.held_out}, most, device, sources)


class _Split(NamedTuple):
    """The pool or a held-out split of B tasks, padded to R images. Classes come before images, as in the learner."""

    text: Tensor  # (B, K, R)
    zero_shot: Tensor  # (B, K, R)
    labels: Tensor  # (B, R)
    weights: Tensor  # (B, R) balanced over classes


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
        cosines: From `sizes.make_cosines`. By default all cosines are computed. If they are only computed on demand,
            which is faster, the state's `cosines` are empty and there is no hindsight.
        hindsight: Whether `hindsight()` may be called, which marks the episodes as training.

    Attributes:
        tasks: The task in each slot. They hold true labels, so they are not for agents.
        sizes: The padded sizes.
        accuracy: On the `evaluate_on` split, shape `(B,)`.
        round: The rounds done, shape `(B,)`.
        rounds: The rounds of each task, shape `(B,)`.
        answered: What the latest `step` asked, or the initial labels of the latest tasks to begin, or None.

    Raises:
        InputError: If a setting cannot be honoured, or hindsight is asked for with `evaluate_on="test"`.
    """

    @deterministic_cuda()
    def __init__(
        self,
        tasks: Sequence[DrawnTask],
        settings: EnvSettings | None = None,
        device: torch.device | str | None = None,
        *,
        sizes: BatchSizes | None = None,
        cosines: BatchCosines | None = None,
        hindsight: bool = False,
    ) -> None:
        self.settings = settings = settings or task_settings()
        check_batch_settings(settings, hindsight=hindsight)
        if not tasks:
            raise InputError("A batch needs at least one task.")
        self.device = device if isinstance(device, torch.device) else choose_device(device or settings.device)
        self.tasks = list(tasks)
        self.sizes = sizes = sizes or BatchSizes.of_tasks(tasks, settings)
        self.cosines = cosines or sizes.make_cosines(len(tasks), settings, self.device)
        self._has_hindsight = hindsight and self.cosines.is_complete
        self.answered: Answered | None = None
        self._may_tie = False

        def zeros(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
            return torch.zeros(len(tasks), *shape, dtype=dtype, device=self.device)

        self._splits = {
            part: _Split(
                zeros(sizes.classes, width),
                zeros(sizes.classes, width),
                zeros(width, dtype=torch.int64),
                zeros(width),
            )
            for part, width in {"pool": sizes.rows, **sizes.held_out}.items()
        }
        self._oracle, self._answers = zeros(sizes.rows, dtype=torch.int64), zeros(sizes.rows, dtype=torch.int64)
        self._row_mask, self._class_mask = zeros(sizes.rows, dtype=torch.bool), zeros(sizes.classes, dtype=torch.bool)
        self._pool_logits, self._pool_shares = zeros(sizes.classes), zeros(sizes.classes)
        self._probabilities = zeros(sizes.classes, sizes.rows)
        self._logit_scale, self._prior, self._score, self.accuracy = (zeros() for _ in range(4))
        self.round, self.rounds, self._query, self._left, self._count = (zeros(dtype=torch.int64) for _ in range(5))
        self._alignment = zeros()
        self._size = zeros(dtype=torch.int64)
        # The learner's examples are the rows that were answered with a class, in the order asked.
        most = min(sizes.rows, settings.initial_labels + sizes.rounds * sizes.query)
        self._examples, self._whitener = zeros(most, dtype=torch.int64), zeros(most, most)
        self._class_sums = zeros(sizes.classes, sizes.rows)  # of each row's cosines with a class's examples
        self._load(range(len(tasks)), tasks)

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
            cosines=self.cosines.complete("pool")
            if self.cosines.is_complete
            else self._score.new_zeros(len(self), 0, 0),
            text_cosines=self._splits["pool"].text.mT,
            probabilities=self._probabilities.mT,
            answers=self._answers,
            row_mask=self._row_mask,
            class_mask=self._class_mask,
            query_size=self.query_size,
        )

    @deterministic_cuda()
    def hindsight(self) -> Hindsight:
        """Return the training signal. It is valid until the next step.

        Raises:
            InputError: If the batch was not made with `hindsight=True`.
        """
        if not self._has_hindsight:
            raise InputError("Hindsight holds unpaid labels, and is only for training. Ask for it with hindsight=True.")
        pool, val = self._splits["pool"], self._splits["val"]
        return Hindsight(
            labels=pool.labels,
            answers=self._oracle,
            val_cosines=self.cosines.complete("val").mT,
            val_labels=val.labels,
            val_weights=val.weights,
            zero_shot=pool.zero_shot.mT,
            val_zero_shot=val.zero_shot.mT,
            prior=self._prior,
        )

    @torch.no_grad()
    @deterministic_cuda()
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
            self._learn(slots, picks[slots])
        return self._score - before

    @deterministic_cuda()
    def replace(self, slots: Sequence[int], tasks: Sequence[DrawnTask]) -> None:
        """Begin new tasks in these slots.

        Raises:
            InputError: If a task is larger than `sizes`.
        """
        if len(tasks):
            self.accuracy, self.round, self.rounds = self.accuracy.clone(), self.round.clone(), self.rounds.clone()
            self._answers, self._prior = self._answers.clone(), self._prior.clone()
            self._load(slots, tasks)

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
    def _load(self, slots: Sequence[int], tasks: Sequence[DrawnTask]) -> None:
        sizes, needed = self.sizes, BatchSizes.of_tasks(tasks, self.settings)
        have, need = ([*each[:4], *each.held_out.values()] for each in (sizes, needed))
        if np.greater(need, have).any():
            raise InputError(f"These tasks need {needed}, but the batch has {sizes}.")
        if self.settings.initial_labels >= (smallest := min(len(task.rows) for task in tasks)):
            raise InputError(f"initial_labels must be below {smallest}, the size of the smallest pool.")
        at = self._tensor(slots)
        self.cosines.load(slots, tasks, {part: split.text for part, split in self._splits.items()})
        self.answered = None
        for slot, task in zip(slots, tasks, strict=True):
            self.tasks[slot] = task
            # Without the names' say, the classes that have no label yet are all alike.
            self._may_tie |= task.source.has_twins or not task.source.zero_shot_scale or task.source.alignment < 1

        n_rows = self._tensor([len(task.rows) for task in tasks])
        self._size[at] = self._left[at] = n_rows
        self.rounds[at] = self._tensor([task.rounds for task in tasks])
        self._query[at] = self._tensor([task.query_size for task in tasks])
        self._row_mask[at] = exists = torch.arange(sizes.rows, device=self.device) < n_rows[:, None]
        self._class_mask[at] = self._tensor(np.arange(sizes.classes) < [[len(task.members)] for task in tasks], bool)
        self._logit_scale[at] = scale = self._tensor([task.source.zero_shot_scale for task in tasks], np.float32)
        self._alignment[at] = self._tensor([task.source.alignment for task in tasks], np.float32)
        self._oracle[at] = self._tensor(padded([task.answers for task in tasks], sizes.rows, JUNK))
        for each in (self.round, self._count, self._whitener, self._class_sums):
            each.index_fill_(0, at, 0)
        self._answers.index_fill_(0, at, UNASKED)
        self._prior.index_fill_(0, at, 1)

        pool = self._splits["pool"]
        pool.labels[at] = self._tensor(padded([task.labels for task in tasks], sizes.rows, JUNK))
        for part, width in sizes.held_out.items():
            split, labels = self._splits[part], padded([task.held_out[part][1] for task in tasks], width, -1)
            split.labels[at] = self._tensor(labels.clip(min=0))
            split.weights[at] = self._tensor(_balanced_weights(labels, sizes.classes), np.float32)
        logits = {part: self._zero_shot_logits(part, at) for part in self._splits}
        for part, split in self._splits.items():
            present = exists.float() if part == "pool" else split.weights[at].sign()
            split.zero_shot.index_copy_(0, at, logits[part].softmax(dim=1).mul_(present[:, None]))
        self._pool_shares[at] = pool.zero_shot.index_select(0, at).sum(dim=2) / n_rows[:, None]
        self._pool_logits[at] = pool.text.index_select(0, at).sum(dim=2) * (scale / n_rows)[:, None]
        if initial := self.settings.initial_labels:
            self._learn(at, torch.arange(initial, device=self.device).expand(len(at), -1))
        else:
            self._score_logits(at, logits)

    def _tensor(self, values: Any, dtype: type = np.int64) -> Tensor:
        return torch.from_numpy(np.asarray(values, dtype)).to(self.device)

    def _zero_shot_logits(self, part: str, slots: Tensor) -> Tensor:
        padding = (_NO_CLASS * ~self._class_mask[slots])[:, :, None]
        return self._splits[part].text.index_select(0, slots).mul_(self._logit_scale[slots, None, None]).add_(padding)

    def _learn(self, slots: Tensor, picks: Tensor) -> None:
        """Ask the oracle about `picks` `(b, Q)` in these slots, fit the learner, and score it."""
        is_all = len(slots) == len(self) and bool((slots.diff() > 0).all())
        at = slice(None) if is_all else slots  # a slice copies nothing
        examples = self._add_examples(slots, at, picks)
        fit = batch_residual.fit(examples, self.settings.residual)
        rows, duals = self._examples[at, : fit.duals.shape[2]], fit.scale[:, None, None] * fit.duals
        bias = (fit.scale[:, None] * fit.intercept).masked_fill_(~examples.class_mask, _NO_CLASS)[:, :, None]
        unfitted = (self._count[at] == 0).nonzero()[:, 0]  # all junk so far, so the classifier is still zero-shot
        logits = {}
        for part, split in self._splits.items():
            logits[part] = self.cosines.sums(part, slots, rows, duals).add_(bias)
            logits[part].addcmul_(split.zero_shot[at], (fit.scale * fit.prior)[:, None, None])
            if len(unfitted):
                logits[part][unfitted] = self._zero_shot_logits(part, slots[unfitted])
        self._prior[at] = fit.prior.index_fill(0, unfitted, 1)
        self._score_logits(at, logits)

    def _add_examples(self, slots: Tensor, at: Tensor | slice, picks: Tensor) -> batch_residual.Examples:
        """Record the oracle's answers, and return all the examples of these slots so far."""
        pool, is_pick = self._splits["pool"], picks >= 0
        picks, owners = picks.clamp(min=0), slots[:, None].expand_as(picks)
        answers = self._oracle[at].gather(1, picks)
        self._answers[owners[is_pick], picks[is_pick]] = answers[is_pick]
        self._left[at] -= is_pick.sum(dim=1)
        is_example = is_pick & (answers != JUNK)
        places = self._count[at, None] + is_example.cumsum(dim=1) - 1
        self._count[at] += is_example.sum(dim=1)
        added = owners[is_example], places[is_example]
        self._examples[added] = picks[is_example]

        count = self._count[at]
        most, n_classes = max(1, int(count.max())), self.sizes.classes
        rows, present = self._examples[at, :most], (torch.arange(most, device=self.device) < count[:, None]).float()

        def of_examples(values: Tensor) -> Tensor:
            return values.gather(2, rows[:, None].expand(-1, values.shape[1], -1)).mul_(present[:, None])

        cosines, weights = self.cosines.add(slots, picks, places, is_example), is_example.float()
        self.answered = Answered(slots, answers.masked_fill(~is_pick, UNASKED), cosines)
        self._class_sums[at] += _one_hot(answers, n_classes, weights) @ cosines
        self._whitener[:, :, :most][added] = batch_residual.whitener_rows(
            self._whitener[at, :most, :most],
            of_examples(cosines),
            _one_hot(places, most, weights).mT,
            self.settings.residual.ridge,
        )[is_example]
        return batch_residual.Examples(
            whitener=self._whitener[at, :most, :most],
            products=of_examples(self._class_sums[at]),
            targets=_one_hot(self._answers[at].gather(1, rows), n_classes, present),
            zero_shot=of_examples(pool.zero_shot[at]),
            logits=of_examples(pool.text[at]).mul_(self._logit_scale[at, None, None]),
            class_mask=self._class_mask[at],
            pool_logits=self._pool_logits[at],
            pool_shares=self._pool_shares[at],
            alignment=self._alignment[at],
        )

    def _score_logits(self, at: Tensor | slice, logits: Mapping[str, Tensor]) -> None:
        """Keep the candidates' probabilities and the held-out scores, from each split's logits `(b, K, R)`."""
        is_candidate = self._row_mask[at] & (self._answers[at] == UNASKED)
        self._probabilities[at] = logits["pool"].softmax(dim=1).mul_(is_candidate.float()[:, None])
        for part in self.sizes.held_out:
            labels, weights = self._splits[part].labels[at], self._splits[part].weights[at]
            shifted = logits[part].sub_(logits[part].amax(dim=1, keepdim=True))
            own = shifted.gather(1, labels[:, None])[:, 0]
            # Of classes that tie, the first is the prediction. Finding it is slow, and few banks have ties.
            accuracy = ((shifted.argmax(dim=1) == labels if self._may_tie else own == 0) * weights).sum(dim=1)
            if part == self.settings.evaluate_on:
                self.accuracy[at] = accuracy
            if part == "val" and self.settings.reward == "accuracy":
                self._score[at] = accuracy
            elif part == "val":
                totals = shifted.clamp_(min=_LEAST_LOGIT).exp_().sum(dim=1)
                self._score[at] = ((own - totals.log_()) * weights).sum(dim=1)


def _one_hot(values: Tensor, count: int, weights: Tensor) -> Tensor:
    """Spread `weights` `(B, M)` to shape `(B, count, M)` by `values`, which may be negative where the weight is 0."""
    spread = weights.new_zeros(len(values), count, values.shape[1])
    return spread.scatter_(1, values.clamp(min=0)[:, None], weights[:, None])


def _balanced_weights(labels: np.ndarray, n_classes: int) -> np.ndarray:
    """Weigh labels `(B, R)`, padded with −1, so that the classes of each row have equal shares of 1."""
    groups = labels + 1 + (n_classes + 1) * np.arange(len(labels))[:, None]
    counts = np.bincount(groups.ravel(), minlength=(n_classes + 1) * len(labels))
    present = np.count_nonzero(counts.reshape(len(labels), -1)[:, 1:], axis=1, keepdims=True)
    return (labels >= 0) / (counts[groups] * present)


def _held_out_parts(settings: EnvSettings) -> list[str]:
    return ["val", "test"] if settings.evaluate_on == "test" else ["val"]


def _held_out(task: DrawnTask, part: str) -> tuple[np.ndarray, np.ndarray]:
    if part not in task.held_out:
        raise InputError(f"A task has no `{part}` images. Give `task_sources` the same keywords as `task_settings`.")
    return task.held_out[part]
