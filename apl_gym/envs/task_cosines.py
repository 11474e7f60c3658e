"""The cosines among a drawn task's embeddings, which are all that the batched environment needs of them."""

from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from apl_gym.bank.bank import Bank
from apl_gym.core.pool import MIN_NORM
from apl_gym.envs.tasks import DrawnTask
from apl_gym.utils.devices import dot_rows

TABLE_BYTES = 256 << 20
"""A bank's cosines are computed once, and then looked up, if they take no more than this."""
_RESIDENT_BYTES = 512 << 20  # larger splits are converted a task at a time


class Cosines(NamedTuple):
    """Of a task's n pool images and K classes, with the r images of one split."""

    images: Tensor  # (n, r) after centring both on the pool's mean
    text: Tensor  # (K, r) plain


class _BankOnDevice:
    """A bank's unit embeddings and its tables of cosines, each made on first use."""

    def __init__(self, bank: Bank, device: torch.device) -> None:
        self._arrays, self.device = bank.embeddings, device
        self.text = self.unit(bank.text)
        rows = sum(map(len, self._arrays.values()))
        self.has_tables = 4 * rows * (len(bank.pool) + len(bank.text)) <= TABLE_BYTES
        self._features: dict[str, Tensor] = {}
        self._tables: dict[str, Tensor] = {}

    def unit(self, array: np.ndarray) -> Tensor:
        return normalize(torch.tensor(array, device=self.device).float(), dim=-1)

    def index(self, rows: np.ndarray) -> Tensor:
        return torch.from_numpy(rows).to(self.device)

    def features(self, part: str, rows: np.ndarray) -> Tensor:
        if 4 * self._arrays[part].size > _RESIDENT_BYTES:
            return self.unit(self._arrays[part][rows])
        if part not in self._features:
            self._features[part] = self.unit(self._arrays[part])
        return self._features[part].index_select(0, self.index(rows))

    def look_up(self, part: str, rows: np.ndarray, columns: np.ndarray) -> Tensor:
        """Return the cosines of `rows`, which count the pool and then the classes, with `columns` of a split."""
        if part not in self._tables:
            left = torch.cat([self.unit(self._arrays["pool"]), self.text])
            self._tables[part] = dot_rows(left, self.unit(self._arrays[part]))
        table = self._tables[part]
        places = self.index((rows * table.shape[1]).astype(np.int32))[:, None] + self.index(columns.astype(np.int32))
        return table.view(-1).index_select(0, places.view(-1)).view(places.shape)


_BANKS: WeakKeyDictionary[Bank, dict[torch.device, _BankOnDevice]] = WeakKeyDictionary()


def task_cosines(task: DrawnTask, parts: list[str], device: torch.device) -> dict[str, Cosines]:
    """Compute a task's cosines with its pool, and with each held-out split in `parts`."""
    on_devices = _BANKS.setdefault(task.source.bank, {})
    if device not in on_devices:
        on_devices[device] = _BankOnDevice(task.source.bank, device)
    bank = on_devices[device]
    rows = {"pool": task.rows} | {part: task.held_out[part][0] for part in parts}
    return (_looked_up if bank.has_tables and task.copies is None else _multiplied)(task, rows, bank)


def _looked_up(task: DrawnTask, rows: dict[str, np.ndarray], bank: _BankOnDevice) -> dict[str, Cosines]:
    size, members = len(task.rows), task.members[task.named]
    left = np.concatenate([task.rows, len(task.source.bank.pool) + members.ravel()])
    cosines = {}
    for part, columns in rows.items():
        plain = bank.look_up(part, left, columns)
        images, text = plain[:size], plain[size:]
        if members.shape[1] > 1:
            lengths = bank.text[bank.index(members)].sum(dim=1).norm(dim=1, keepdim=True)
            text = text.view(*members.shape, -1).sum(dim=1) / lengths
        # With the mean m: (f − m)·(g − m) = f·g − f·m − g·m + m·m, and f·m is the mean of f's cosines with the pool.
        with_mean = images.mean(dim=0)
        if part == "pool":
            square = with_mean.mean()
        scales = (1 + square - 2 * with_mean).clamp_(min=MIN_NORM**2).rsqrt_()
        if part == "pool":
            pool_shifts, pool_scales = (with_mean - square)[:, None], scales[:, None]
        cosines[part] = Cosines(images.sub_(with_mean).sub_(pool_shifts).mul_(scales).mul_(pool_scales), text)
    return cosines


def _multiplied(task: DrawnTask, rows: dict[str, np.ndarray], bank: _BankOnDevice) -> dict[str, Cosines]:
    features = {part: bank.features(part, each) for part, each in rows.items()}
    if task.copies is not None:
        places, blends = bank.index(task.copies.places), bank.index(task.copies.blends.astype(np.float32))
        copies = features["pool"][places].lerp_(bank.features("pool", task.copies.others), blends[:, None])
        features["pool"].index_copy_(0, places, normalize(copies, dim=1))
    text, mean = bank.unit(task.text), features["pool"].mean(dim=0)
    cosines = {}
    for part, each in features.items():  # the pool comes first, and is centred in place
        with_text = dot_rows(text, each)
        each.sub_(mean).div_(each.norm(dim=1, keepdim=True).clamp_(min=MIN_NORM))
        cosines[part] = Cosines(dot_rows(features["pool"], each), with_text)
    return cosines
