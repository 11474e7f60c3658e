"""Hard pools from any bank: a long tail, junk, near copies and misleading names, drawn anew for each episode."""

import bisect
import dataclasses
import math
import warnings
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from apl_gym.bank.bank import TEACHER_LOGITS, Bank
from apl_gym.config.env_settings import EnvSettings
from apl_gym.core.oracle import first_of_each_class, ranks_within
from apl_gym.data.junk import JUNK
from apl_gym.errors import InputError

COPY_MIX = (0.05, 0.25)
"""The least and the most of another image that is mixed into a near copy."""

_BURSTINESS = 0.1  # the shape of the originals' gamma weights: a tenth of them get four fifths of the copies
_TAIL_TOLERANCE = 1.5  # how far whole images may leave a tail short of the ratio that was asked for


@dataclass(frozen=True, kw_only=True, eq=False)
class PoolDraw:
    """One episode's pool of N images, with its true labels. It is for the oracle and for reports.

    Attributes:
        rows: The bank's row of each image, or of a near copy's original, shape `(N,)`. Copies come last.
        partners: The bank's row that is mixed into each image, shape `(N,)`.
        mix: How much of it, shape `(N,)`. It is 0 for any image but a near copy.
        labels: The true label of each image, or `JUNK`, shape `(N,)`.
        renaming: For each of the bank's classes, the class under whose name its images go, shape `(K,)`.
    """

    rows: np.ndarray
    partners: np.ndarray
    mix: np.ndarray
    labels: np.ndarray
    renaming: np.ndarray

    def positions_of(self, rows: np.ndarray) -> np.ndarray:
        """Find these rows of the bank among the images that are not copies."""
        return np.searchsorted(self.rows[self.mix == 0], rows)


class _Sizes(NamedTuple):
    """How many images a draw has of the classes, of junk, and as near copies of either."""

    classes: np.ndarray  # largest first with a long tail, and otherwise one number for all of them
    junk: int
    copies: int

    @property
    def total(self) -> int:
        return int(self.classes.sum()) + self.junk + self.copies


class PoolFamily:
    """Draws the pools that the settings describe. All have the same size, so that the spaces stay fixed.

    Args:
        bank: The data, without the classes that are set aside as junk.
        settings: The environment's settings.

    Attributes:
        size: The number of images in every draw, N.
        share: The share of the pool that a draw keeps. It is above `pool_share` if the budget needs more.
        is_whole: Whether every draw is all of the bank's pool, and nothing else.
    """

    def __init__(self, bank: Bank, settings: EnvSettings) -> None:
        self._labels = labels = np.asarray(bank.pool_labels)
        self._n_classes = len(bank.class_names)
        self._tail, self._copies, self._misleading = settings.long_tail, settings.near_copies, settings.misleading_names
        self._shots = settings.shots if isinstance(settings.shots, int) and self._tail is None else 0
        self._counts = np.bincount(labels[labels != JUNK], minlength=self._n_classes)
        self._own_junk = len(labels) - int(self._counts.sum())
        self._junk = self._own_junk / len(labels) if settings.junk is None else settings.junk
        # Otherwise which rows are drawn depends on no label.
        self._by_label = self._tail is not None or settings.junk is not None
        if self._by_label and not self._counts.any():
            raise InputError(f"The pool of {bank.name!r} is all junk, so `long_tail` and `junk` cannot apply to it.")

        self._head = 0 if self._tail is None else self._largest_head(self._tail)
        room = self._room_beside_junk()
        whole = self._sizes_at(room).total
        wanted = min(whole, self._budget(settings))
        self.share = max(settings.pool_share, wanted / whole)
        while (sizes := self._sizes_at(room * self.share)).total < wanted:  # rounding can leave it a few short
            self.share = min(1.0, 1.01 * self.share)
        self._sizes, self.size = sizes, sizes.total
        self.is_whole = self.size == len(labels) and not sizes.copies
        self._warn_of_shortfalls(bank.name, room)

    def draw(self, rng: np.random.Generator, required: np.ndarray) -> PoolDraw:
        """Draw a pool that holds the bank's rows `required`."""
        # A stream each, so that adding a family leaves the draws of the others as they were.
        rows_rng, tail_rng, copies_rng, names_rng = rng.spawn(4)
        rows = np.arange(self.size) if self.is_whole else self._draw_rows(required, rows_rng, tail_rng)
        originals, partners = self._draw_copies(rows, copies_rng)
        mix = np.concatenate([np.zeros(len(rows)), copies_rng.uniform(*COPY_MIX, len(originals))])
        partners, rows = np.concatenate([rows, partners]), np.concatenate([rows, originals])
        # The images change labels, while the list of names stays. That misleads every learner alike, whether it reads
        # class embeddings, prompts or descriptions, and none has to be made again.
        renaming, labels = swap_names(names_rng, self._n_classes, self._misleading), self._labels[rows]
        labels = np.where(labels == JUNK, JUNK, renaming[labels])
        return PoolDraw(rows=rows, partners=partners, mix=mix, labels=labels, renaming=renaming)

    @property
    def n_originals(self) -> int:
        """The number of images in a draw that are not near copies."""
        return self.size - self._sizes.copies

    @property
    def description(self) -> str:
        """The pool's faults in words, such as "long tail of 10 to 1, 30% junk". It is empty for a clean pool."""
        shares = {"junk": self._junk, "near copies": self._copies, "misleading names": self._misleading}
        tail = [] if self._tail is None else [f"long tail of {self._tail:g} to 1"]
        return ", ".join([*tail, *(f"{100 * share:.3g}% {name}" for name, share in shares.items() if share)])

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def _budget(self, settings: EnvSettings) -> int:
        """Count the labels that an episode can ask for. There is always one more image than initial labels."""
        given = settings.initial_labels
        initial = int(np.size(given) if np.ndim(given) else given)
        shots = int(np.minimum(self._counts, self._shots).sum())
        needed = initial + shots + settings.rounds * (settings.query_size or self._n_classes)
        return max(needed, math.ceil(max(initial + 1, shots) / (1 - self._copies)))

    def _tail_sizes(self, head: float, ratio: float) -> np.ndarray:
        head = max(1, head)
        return np.geomspace(head, max(1, head / ratio), np.count_nonzero(self._counts)).round().astype(np.int64)

    def _largest_head(self, ratio: float) -> int:
        """Size the largest class. If the bank has enough, half of its classes can fill that place, and not only one."""
        counts = np.sort(self._counts[self._counts > 0])[::-1]
        heads = range(1, min(counts[0], math.ceil(max(np.median(counts), ratio))) + 1)
        return bisect.bisect(heads, False, key=lambda head: bool((self._tail_sizes(head, ratio) > counts).any()))

    def _room_beside_junk(self) -> float:
        """Return the share of the classes' images for which the bank has enough junk."""
        needed = int(self._class_sizes(1).sum()) * self._junk / (1 - self._junk) if self._by_label else 0
        return min(1.0, self._own_junk / needed) if round(needed) > self._own_junk else 1.0

    def _class_sizes(self, scale: float) -> np.ndarray:
        if self._tail is not None:
            return self._tail_sizes(scale * self._head, self._tail)
        return np.array([max(1, round(scale * (int(self._counts.sum()) if self._by_label else len(self._labels))))])

    def _sizes_at(self, scale: float) -> _Sizes:
        classes = self._class_sizes(scale)
        count = int(classes.sum())
        junk = min(self._own_junk, round(count * self._junk / (1 - self._junk))) if self._by_label else 0
        return _Sizes(classes, junk, round((count + junk) * self._copies / (1 - self._copies)))

    def _warn_of_shortfalls(self, name: str, room: float) -> None:
        largest, smallest = self._sizes.classes[[0, -1]]
        if self._tail is not None and _TAIL_TOLERANCE * largest / smallest < self._tail:
            warnings.warn(
                f"{name!r} has too few images for long_tail={self._tail:g}: its classes have {largest} to {smallest}.",
                stacklevel=2,
            )
        if room < 1 / 3:
            warnings.warn(
                f"{name!r} has only {self._own_junk:,} images of junk, so junk={self._junk:g} leaves out "
                f"{1 - room:.0%} of the others.",
                stacklevel=2,
            )

    def _draw_rows(self, required: np.ndarray, rng: np.random.Generator, tail_rng: np.random.Generator) -> np.ndarray:
        """Fill each group's quota with its first rows in a random order. Returns them ascending."""
        order = rng.permutation(len(self._labels))
        labels, sizes = self._labels[order], self._sizes
        is_required = np.isin(order, required)
        if self._shots:  # or a small class would lose some of its shots
            is_required[first_of_each_class(labels, self._shots)] = True
        first = np.argsort(~is_required, kind="stable")
        order, labels, is_required = order[first], labels[first], is_required[first]
        if self._tail is not None:
            groups, quotas = labels, np.append(self._deal_sizes(tail_rng), sizes.junk)
        else:
            groups, quotas = np.where(self._by_label & (labels == JUNK), JUNK, 0), np.append(sizes.classes, sizes.junk)
        filled = (ranks_within(groups) + 1) / np.maximum(quotas[groups], 0.5)  # up to 1 within the quota
        filled[is_required] = 0
        return np.sort(order[np.argsort(filled, kind="stable")[: self.n_originals]])

    def _deal_sizes(self, rng: np.random.Generator) -> np.ndarray:
        """Give each of the tail's sizes, from the largest down, to a random class that has enough images."""
        quotas = np.zeros(self._n_classes, np.int64)
        for size in self._sizes.classes:
            quotas[rng.choice(np.flatnonzero((quotas == 0) & (self._counts >= size)))] = size
        return quotas

    def _draw_copies(self, rows: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Choose the original of each near copy among `rows`, and the other image that is mixed into it."""
        count = self._sizes.copies
        if not count:
            return rows[:0], rows[:0]
        # Junk gets its share of the copies apart, or one burst would change how much of the pool is junk.
        is_junk = self._by_label & (self._labels[rows] == JUNK)
        of_junk = round(count * is_junk.mean())
        originals = np.concatenate(
            [
                rng.choice(members, size, p=rng.dirichlet(np.full(len(members), _BURSTINESS)))
                for members, size in ((np.flatnonzero(~is_junk), count - of_junk), (np.flatnonzero(is_junk), of_junk))
                if size
            ]
        )
        others = (originals + rng.integers(1, max(2, len(rows)), count)) % len(rows)
        return rows[originals], rows[others]


def swap_names(rng: np.random.Generator, n_classes: int, share: float) -> np.ndarray:
    """Pass the names of a share of the classes round a cycle, so that none of those keeps its own. Shape `(K,)`."""
    names = np.arange(n_classes)
    if share:
        swapped = rng.permutation(n_classes)[: max(2, round(share * n_classes))]
        names[swapped] = np.roll(swapped, 1)
    return names


def kept_classes(settings: EnvSettings, n_classes: int, pool_labels: np.ndarray) -> np.ndarray:
    """List the classes that stay: all, unless `junk` is asked of a pool without any, and some are set aside for it.

    They are the same in every episode, so that the learner's prompts and the test set are too.

    Raises:
        InputError: If fewer than two would stay.
    """
    if not settings.junk or (np.asarray(pool_labels) == JUNK).any():
        return np.arange(n_classes)
    order = np.random.default_rng(0).permutation(n_classes)
    order = order[np.isin(order, pool_labels)]
    if len(order) < 3:
        raise InputError(
            "`junk` sets classes aside unless the pool has junk of its own, with the label -1. That takes three "
            f"classes, and this pool has {len(order)}."
        )
    count = min(math.ceil(round(settings.junk * len(order), 6)) or 1, len(order) // 2)
    return np.setdiff1d(np.arange(n_classes), order[:count])


def with_classes(bank: Bank, kept: np.ndarray) -> Bank:
    """Keep only these classes. The others become junk in the pool, whose rows stay, and leave "val" and "test"."""
    if len(kept) == len(bank.class_names):
        return bank
    numbers = np.full(len(bank.class_names), JUNK)
    numbers[kept] = np.arange(len(kept))
    changes: dict[str, Any] = {}
    for part, labels in bank.labels.items():
        if part == "pool":
            changes["pool_labels"] = numbers[labels]
        else:
            stays = np.flatnonzero(numbers[labels] != JUNK)
            changes |= bank.rows_of(part, stays) | {f"{part}_labels": numbers[labels[stays]] if len(stays) else None}
    if bank.pool_teacher_logits is not None:
        changes[TEACHER_LOGITS] = bank.pool_teacher_logits[..., kept]
    names = tuple(bank.class_names[number] for number in kept)
    return dataclasses.replace(bank, **changes, text=bank.text[kept], class_names=names)


def confusion_among(matrix: np.ndarray, kept: np.ndarray) -> np.ndarray:
    """Cut a confusion matrix `(K, K)` down to the classes that stay. An answer that named another is now right."""
    part = matrix[np.ix_(kept, kept)]
    return part + np.diag(matrix[kept].sum(axis=1) - part.sum(axis=1)).clip(min=0)
