"""The cosines among a drawn task's embeddings, which are all that the batched environment needs of them."""

import itertools
from collections.abc import Mapping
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


class _BankOnDevice:
    """A bank's unit embeddings and its table of cosines, each made on first use."""

    def __init__(self, bank: Bank, device: torch.device) -> None:
        self._arrays, self.device = bank.embeddings, device
        self.text = self.unit(bank.text)
        *starts, rows = itertools.accumulate(map(len, self._arrays.values()), initial=0)
        self._starts = dict(zip(self._arrays, starts, strict=True))
        self.has_table = 4 * rows * (len(bank.pool) + len(bank.text)) <= TABLE_BYTES
        self._features: dict[str, Tensor] = {}
        self._table: Tensor | None = None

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

    def look_up(self, rows: np.ndarray, columns: Mapping[str, np.ndarray]) -> Tensor:
        """Return the cosines of `rows`, which count the pool and then the classes, with `columns` of each split."""
        if self._table is None:  # the transpose of what is read from it, which misses the cache less often
            right = torch.cat([self.unit(self._arrays["pool"]), self.text])
            self._table = torch.cat([dot_rows(self.unit(array), right) for array in self._arrays.values()])
        starts = np.concatenate([self._starts[part] + each for part, each in columns.items()]) * self._table.shape[1]
        if torch.get_num_threads() > 1:  # `index_select` is quicker on one thread, but never uses a second
            places = self.index(rows)[:, None] + self.index(starts)
            return self._table.view(1, -1).expand(len(rows), -1).gather(1, places)
        places = self.index(rows.astype(np.int32))[:, None] + self.index(starts.astype(np.int32))
        return self._table.view(-1).index_select(0, places.view(-1)).view(places.shape)


_BANKS: WeakKeyDictionary[Bank, dict[torch.device, _BankOnDevice]] = WeakKeyDictionary()


def write_cosines(task: DrawnTask, images: Mapping[str, Tensor], text: Mapping[str, Tensor]) -> None:
    """Compute the cosines of a task's n pool images and K classes with the r images of each split.

    Args:
        task: The task.
        images: For "pool" and then each held-out split, where the cosines go that are centred on the pool's mean,
            shape `(n, r)`.
        text: Where the plain cosines with the classes go, shape `(K, r)`.
    """
    on_devices, device = _BANKS.setdefault(task.source.bank, {}), images["pool"].device
    if device not in on_devices:
        on_devices[device] = _BankOnDevice(task.source.bank, device)
    bank = on_devices[device]
    rows = {part: task.rows if part == "pool" else task.held_out[part][0] for part in images}
    (_look_up if bank.has_table and task.copies is None else _multiply)(task, bank, rows, images, text)


_Rows, _Outputs = Mapping[str, np.ndarray], Mapping[str, Tensor]


def _look_up(task: DrawnTask, bank: _BankOnDevice, rows: _Rows, images: _Outputs, text: _Outputs) -> None:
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


def _multiply(task: DrawnTask, bank: _BankOnDevice, rows: _Rows, images: _Outputs, text: _Outputs) -> None:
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
