"""The centred cosines of a batch's tasks. A round needs only those of its picks, so the rest can wait in a table."""

import math
import os
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from apl_gym.core.pool import MIN_NORM
from apl_gym.envs.task_cosines import BankVectors, vectors_of, write_cosines
from apl_gym.envs.task_source import DrawnTask, TaskSource
from apl_gym.errors import InputError
from apl_gym.utils.devices import dot_rows


class _Part(NamedTuple):
    """How to find each task's cosines between its pool and one split of R images.

    That of rows i and j is (values[starts[i] + columns[j]] − with_mean[j] − the pool's shifts[i]) · both scales.
    """

    starts: Tensor  # (B, N)
    columns: Tensor  # (B, R)
    with_mean: Tensor  # (B, R) plain cosines with the pool's mean
    scales: Tensor  # (B, R) over the distances from the pool's mean, and 0 for padding
    known: Tensor  # (B, M, R) the cosines of the learner's examples, side by side


class BatchCosines:
    """Holds the cosines of B tasks, either all computed when a task begins, or looked up when a row is picked.

    Args:
        count: B.
        widths: The padded size of "pool", and then of each held-out split.
        most_examples: M, the most labels of a task.
        device: Where the tensors are.
        sources: If given, the cosines of their tasks are computed only on demand, as far as each bank fits in a table.
            Tasks with near copies are always computed in full.

    Attributes:
        is_complete: Whether all cosines of every task are computed, so that `complete` may be called.
    """

    def __init__(
        self,
        count: int,
        widths: Mapping[str, int],
        most_examples: int,
        device: torch.device,
        sources: Sequence[TaskSource] | None = None,
    ) -> None:
        self._count, self._widths, self._device, self.is_complete = count, dict(widths), device, sources is None
        banks = {source: each for source in sources or () if (each := vectors_of(source.bank, device)).has_table}
        has_blocks = sources is None or any(each not in banks or each.strongest("near_copies") for each in sources)
        size, most = widths["pool"], 0 if self.is_complete else most_examples
        check_memory(count, size, 4 * count * (has_blocks * size + most) * sum(widths.values()), device)

        # One flat tensor has a block for each task and split, and then each bank's table, so one gather reads any.
        self._block_starts, end = {}, 0
        for part, width in widths.items():
            self._block_starts[part], end = end, end + has_blocks * count * size * width
        self._table_starts: dict[TaskSource, int] = {}
        for source, bank in banks.items():
            self._table_starts[source], end = end, end + math.prod(bank.table_shape)
        self._values = torch.zeros(end, device=device)
        for source, start in self._table_starts.items():
            self._values[start : start + math.prod(banks[source].table_shape)] = banks[source].make_table().flatten()

        def zeros(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
            return torch.zeros(count, *shape, dtype=dtype, device=device)

        self._parts = {
            part: _Part(
                zeros(size, dtype=torch.int64),
                zeros(width, dtype=torch.int64),
                zeros(width),
                zeros(width),
                zeros(most, width),
            )
            for part, width in widths.items()
        }
        self._shifts = zeros(size)
        self._filled = [dict.fromkeys(widths, 0) for _ in range(count)]  # the images in each slot's blocks

    def complete(self, part: str) -> Tensor:
        """Return the cosines between the pool and a split, shape `(B, N, R)`. They are there if `is_complete`."""
        shape, start = (self._count, self._widths["pool"], self._widths[part]), self._block_starts[part]
        return self._values[start : start + math.prod(shape)].view(shape)

    def load(self, slots: Sequence[int], tasks: Sequence[DrawnTask], text: Mapping[str, Tensor]) -> None:
        """Begin these tasks, and write their plain cosines with the classes into each split's `text` `(B, K, R)`."""
        groups: dict[TaskSource | None, dict[int, DrawnTask]] = {}
        for slot, task in zip(slots, tasks, strict=True):
            is_in_table = task.source in self._table_starts and task.copies is None
            groups.setdefault(task.source if is_in_table else None, {})[slot] = task
        for source, group in groups.items():
            if source is None:
                self._fill_blocks(group, text)
            else:
                self._point_at_table(source, group, text)

    def add(self, slots: Tensor, picks: Tensor, places: Tensor, is_example: Tensor) -> Tensor:
        """Return the cosines of `picks` `(b, Q)` with the pool, shape `(b, Q, N)`, and keep the examples' for `sums`.

        `places` number the examples of each task from 0.
        """
        owners = slots[:, None]
        if self.is_complete:
            flat = (owners * self._widths["pool"] + picks).flatten()
            return self.complete("pool").flatten(0, 1).index_select(0, flat).unflatten(0, picks.shape)
        shifts, scales = self._shifts[owners, picks, None], self._parts["pool"].scales[owners, picks, None]
        kept = slice(None) if is_example.all() else is_example.flatten()
        found = {}
        for name, part in self._parts.items():
            columns, with_mean, others = (
                each.index_select(0, slots)[:, None] for each in (part.columns, part.with_mean, part.scales)
            )
            plain = self._read(part.starts[owners, picks, None] + columns)
            found[name] = cosines = plain.sub_(with_mean).sub_(shifts).mul_(others).mul_(scales)
            flat = (owners * part.known.shape[1] + places).flatten()
            part.known.flatten(0, 1).index_copy_(0, flat[kept], cosines.flatten(0, 1)[kept])
        return found["pool"]

    def sums(self, part: str, slots: Tensor, examples: Tensor, weights: Tensor) -> Tensor:
        """Sum the cosines of the `examples` `(b, M)` with a split, by each of K `weights` `(b, K, M)`: `(b, K, R)`."""
        table = self.complete(part) if self.is_complete else self._parts[part].known
        rows = examples if self.is_complete else torch.arange(examples.shape[1], device=self._device)
        bags = (slots[:, None] * table.shape[1] + rows)[:, None].expand_as(weights).flatten(0, 1)
        # This reads the rows where they lie. A matrix product would need a copy of them.
        sums = embedding_bag(bags, table.flatten(0, 1), per_sample_weights=weights.flatten(0, 1), mode="sum")
        return sums.unflatten(0, weights.shape[:2])

    def pairs(self, slots: Tensor, left: Tensor, right: Tensor) -> Tensor:
        """Return the cosines between the pool's rows `left` `(b, 1, N)` and `right` `(b, P, N)`, shape `(b, P, N)`."""
        pool = self._parts["pool"]

        def at(values: Tensor, rows: Tensor) -> Tensor:
            return values.index_select(0, slots)[:, None].expand_as(rows).gather(2, rows)

        plain = self._read(at(pool.columns, right).add_(at(pool.starts, left)))
        plain.sub_(at(pool.with_mean, right)).sub_(at(self._shifts, left))
        return plain.mul_(at(pool.scales, right)).mul_(at(pool.scales, left))

    def _read(self, places: Tensor) -> Tensor:
        rows = places.flatten(0, 1)
        return self._values.expand(len(rows), -1).gather(1, rows).view(places.shape)  # twice as quick as `take`

    def _index(self, values: object) -> Tensor:
        return torch.from_numpy(np.asarray(values, np.int64)).to(self._device)

    def _fill_blocks(self, tasks: Mapping[int, DrawnTask], text: Mapping[str, Tensor]) -> None:
        """Compute all the cosines of these tasks, already centred, and point at them."""
        at, blocks, size = self._index(list(tasks)), {part: self.complete(part) for part in text}, self._widths["pool"]
        self._shifts.index_fill_(0, at, 0)
        for name, part in self._parts.items():
            width, rows = self._widths[name], at[:, None] * size + torch.arange(size, device=self._device)
            part.starts[at] = self._block_starts[name] + rows * width
            part.columns[at] = torch.arange(width, device=self._device)
            for values, value in ((part.with_mean, 0), (part.scales, 1), (text[name], 0)):
                values.index_fill_(0, at, value)
        for slot, task in tasks.items():
            size, old, new = len(task.rows), self._filled[slot], {part: len(task.rows_of(part)) for part in blocks}
            for name, block in blocks.items():  # clear only what the new task will not cover
                if old["pool"] > size:
                    block[slot, size : old["pool"], : old[name]].zero_()
                if old[name] > new[name]:
                    block[slot, :size, new[name] : old[name]].zero_()
            write_cosines(
                task,
                {name: block[slot, :size, : new[name]] for name, block in blocks.items()},
                {name: each[slot, : len(task.members), : new[name]] for name, each in text.items()},
            )
            self._filled[slot] = new

    def _point_at_table(self, source: TaskSource, tasks: Mapping[int, DrawnTask], text: Mapping[str, Tensor]) -> None:
        """Find these tasks in their bank's table, and compute only what centres their cosines."""
        at, bank = self._index(list(tasks)), vectors_of(source.bank, self._device)
        start, stride = self._table_starts[source], bank.table_shape[1]
        rows = {
            part: self._index(padded([task.rows_of(part) for task in tasks.values()], width, -1))
            for part, width in self._widths.items()
        }
        pool, exists = rows["pool"].clamp(min=0), rows["pool"] >= 0
        shares = exists / exists.sum(dim=1, keepdim=True)
        means = embedding_bag(pool, bank.whole("pool"), per_sample_weights=shares, mode="sum")
        square = means.square().sum(dim=1, keepdim=True)
        classes, weights = self._mixtures(bank, list(tasks.values()), text["pool"].shape[1])
        class_starts = (start + (len(source.bank.pool) + classes) * stride).flatten(1)[:, :, None]
        for name, part in self._parts.items():
            own, present = rows[name].clamp(min=0), (rows[name] >= 0).float()
            with_mean, columns = dot_rows(means, bank.whole(name)).gather(1, own), bank.starts[name] + own
            part.starts[at], part.columns[at], part.with_mean[at] = start + pool * stride, columns, with_mean
            part.scales[at] = (1 + square - 2 * with_mean).clamp_(min=MIN_NORM**2).rsqrt_().mul_(present)
            with_text = self._read(class_starts + columns[:, None]).unflatten(1, classes.shape[1:])
            text[name].index_copy_(0, at, with_text.mul_(weights[..., None]).sum(dim=2).mul_(present[:, None]))
        self._shifts[at] = self._parts["pool"].with_mean[at] - square

    def _mixtures(self, bank: BankVectors, tasks: Sequence[DrawnTask], n_classes: int) -> tuple[Tensor, Tensor]:
        """Return the bank's classes whose embeddings sum to each class's, and their weights, both `(b, K, merged)`."""
        members = np.full((len(tasks), n_classes, max(task.members.shape[1] for task in tasks)), -1)
        for each, task in zip(members, tasks, strict=True):
            each[: len(task.members), : task.members.shape[1]] = task.members[task.named]
        classes, weights = self._index(members.clip(min=0)), self._index(members >= 0).float()
        if members.shape[2] > 1:
            sums = embedding_bag(classes.flatten(0, 1), bank.text, per_sample_weights=weights.flatten(0, 1), mode="sum")
            weights /= sums.norm(dim=1).clamp(min=1e-12).view(len(tasks), n_classes, 1)
        return classes, weights


def padded(arrays: Sequence[np.ndarray], width: int, padding: int) -> np.ndarray:
    """Stack arrays of integers that are up to `width` long."""
    table = np.full((len(arrays), width), padding)
    table[np.arange(width) < [[len(array)] for array in arrays]] = np.concatenate(arrays)
    return table


def check_memory(count: int, size: int, needed: int, device: torch.device) -> None:
    """Refuse `count` tasks of `size` images if the bytes that their cosines need are more than the device has."""
    if device.type == "cuda":
        total: float = torch.cuda.get_device_properties(device).total_memory
    else:
        total = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else math.inf
    if needed > total:
        raise InputError(
            f"{count:,} tasks of up to {size:,} images need {needed / 1e9:,.1f} GB for their cosines, and {device} has "
            f"{total / 1e9:,.1f} GB. Play fewer at once, or lower tasks.pool_per_class."
        )
