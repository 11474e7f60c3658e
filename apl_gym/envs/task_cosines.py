"""All the cosines of one drawn task: looked up in its bank's table if that is small, and otherwise multiplied."""

import itertools
import math
from collections.abc import Mapping
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from apl_gym.bank.bank import Bank
from apl_gym.core.pool import MIN_NORM
from apl_gym.envs.task_source import DrawnTask
from apl_gym.utils.devices import dot_rows

TABLE_BYTES = 256 << 20
"""A bank's cosines are computed once, and then looked up, if they take no more than this."""
_RESIDENT_BYTES = 512 << 20  # larger splits are converted a task at a time

_Rows = Mapping[str, np.ndarray]
_Outputs = Mapping[str, Tensor]


class BankVectors:
    """A bank's unit embeddings and its table of cosines, each made on first use.

    Attributes:
        text: The class embeddings, shape `(C, D)`.
        table_shape: The table has a row for each pool image and then each class, and a column for each image.
        starts: The first column of each split.
        has_table: Whether the table is small enough to be made.
    """

    def __init__(self, bank: Bank, device: torch.device) -> None:
        self._arrays, self.device = bank.embeddings, device
        self.text = self.unit(bank.text)
        *starts, rows = itertools.accumulate(map(len, self._arrays.values()), initial=0)
        self.starts = dict(zip(self._arrays, starts, strict=True))
        self.table_shape = (len(bank.pool) + len(bank.text), rows)
        self.has_table = 4 * math.prod(self.table_shape) <= TABLE_BYTES
        self._features: dict[str, Tensor] = {}
        self._table: Tensor | None = None

    def unit(self, array: np.ndarray) -> Tensor:
        """Convert embeddings to unit tensors."""
        return normalize(torch.tensor(array, device=self.device).float(), dim=-1)

    def index(self, array: np.ndarray) -> Tensor:
        """Bring an array to the device."""
        return torch.from_numpy(array).to(self.device)

    def whole(self, part: str) -> Tensor:
        """Return all the embeddings of a split, which are kept."""
        if part not in self._features:
            self._features[part] = self.unit(self._arrays[part])
        return self._features[part]

    def features(self, part: str, rows: np.ndarray) -> Tensor:
        """Return a copy of some embeddings."""
        if 4 * self._arrays[part].size > _RESIDENT_BYTES:
            return self.unit(self._arrays[part][rows])
        return self.whole(part).index_select(0, self.index(rows))

    def make_table(self) -> Tensor:
        """Compute the table."""
        left = torch.cat([self.whole("pool"), self.text])
        return torch.cat([dot_rows(left, self.whole(part)) for part in self._arrays], dim=1)

    def look_up(self, rows: np.ndarray, columns: Mapping[str, np.ndarray]) -> Tensor:
        """Return the table's `rows`, at `columns` of each split."""
        if self._table is None:  # so large a block misses the cache less often when it is read from the transpose
            self._table = self.make_table().T.contiguous()
        starts = np.concatenate([self.starts[part] + each for part, each in columns.items()]) * self._table.shape[1]
        if torch.get_num_threads() > 1:  # `index_select` is quicker on one thread, but never uses a second
            places = self.index(rows)[:, None] + self.index(starts)
            return self._table.view(1, -1).expand(len(rows), -1).gather(1, places)
        places = self.index(rows.astype(np.int32))[:, None] + self.index(starts.astype(np.int32))
        return self._table.view(-1).index_select(0, places.view(-1)).view(places.shape)


_BANKS: WeakKeyDictionary[Bank, dict[torch.device, BankVectors]] = WeakKeyDictionary()


def vectors_of(bank: Bank, device: torch.device) -> BankVectors:
    """Return a bank's vectors on a device. They are shared, and last as long as the bank."""
    on_devices = _BANKS.setdefault(bank, {})
    if device not in on_devices:
        on_devices[device] = BankVectors(bank, device)
    return on_devices[device]


def write_cosines(task: DrawnTask, images: Mapping[str, Tensor], text: Mapping[str, Tensor]) -> None:
    """Compute the cosines of a task's n pool images and K classes with the r images of each split.

    Args:
        task: The task.
        images: For "pool" and then each held-out split, where the cosines go that are centred on the pool's mean,
            shape `(n, r)`.
        text: Where the plain cosines with the classes go, shape `(K, r)`.
    """
    bank, rows = vectors_of(task.source.bank, images["pool"].device), {part: task.rows_of(part) for part in images}
    (_look_up if bank.has_table and task.copies is None else _multiply)(task, bank, rows, images, text)


def _look_up(task: DrawnTask, bank: BankVectors, rows: _Rows, images: _Outputs, text: _Outputs) -> None:
    size, members, widths = len(task.rows), task.members[task.named], [len(each) for each in rows.values()]
    plain = bank.look_up(np.concatenate([task.rows, len(task.source.bank.pool) + members.ravel()]), rows)
    plain, with_text = plain.split_with_sizes([size, members.size])
    if members.shape[1] > 1:
        lengths = bank.text[bank.index(members)].sum(dim=1).norm(dim=1, keepdim=True)
        with_text = with_text.view(*members.shape, -1).sum(dim=1) / lengths
    # With the mean m: (f − m)·(g − m) = f·g − f·m − g·m + m·m, and f·m is the mean of f's cosines with the pool.
    with_mean = plain.mean(dim=0)
    shifts = with_mean - with_mean[:size].mean()
    scales = (1 - with_mean - shifts).clamp_(min=MIN_NORM**2).rsqrt_()
    plain.sub_(with_mean).sub_(shifts[:size, None]).mul_(scales)
    pieces = zip(rows, plain.split_with_sizes(widths, dim=1), with_text.split_with_sizes(widths, dim=1), strict=True)
    for part, of_images, of_text in pieces:
        torch.mul(of_images, scales[:size, None], out=images[part])
        text[part].copy_(of_text)


def _multiply(task: DrawnTask, bank: BankVectors, rows: _Rows, images: _Outputs, text: _Outputs) -> None:
    features = {part: bank.features(part, each) for part, each in rows.items()}
    if task.copies is not None:
        places, blends = bank.index(task.copies.places), bank.index(task.copies.blends.astype(np.float32))
        copies = features["pool"].index_select(0, places)
        copies.lerp_(bank.features("pool", task.copies.others), blends[:, None])
        features["pool"].index_copy_(0, places, normalize(copies, dim=1))
    classes, mean = bank.unit(task.text), features["pool"].mean(dim=0)
    for part, each in features.items():  # the pool comes first, and is centred in place
        text[part].copy_(dot_rows(classes, each))
        each.sub_(mean).div_(each.norm(dim=1, keepdim=True).clamp_(min=MIN_NORM))
        images[part].copy_(dot_rows(features["pool"], each))
