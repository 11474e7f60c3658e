"""Small tasks cut from a bank at random: some classes, some of their images, a pool's faults, and a budget."""

import dataclasses
import math
import warnings
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from apl_gym.bank.bank import TEACHER_LOGITS, VECTORS, Bank, name_notes
from apl_gym.core.alignment import alignment
from apl_gym.core.rewards import validation_rows
from apl_gym.data.junk import JUNK
from apl_gym.envs.families import COPY_MIX, swap_names
from apl_gym.envs.task_ranges import STRENGTHS, TaskRanges
from apl_gym.errors import InputError

_MOST_ADDED = 0.9  # the share of a pool that junk and copies may fill together
_SHUFFLED_WHOLE = 400  # up to this many rows, shuffling all is quicker than choosing some
_TRIAL_DRAWS = 100


class Copies(NamedTuple):
    """The near copies in a pool. Each is unit((1 − blend) · its original + blend · another image)."""

    places: np.ndarray  # in the task's pool
    others: np.ndarray  # rows of the source
    blends: np.ndarray


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class DrawnTask:
    """One task, as indices into its source's bank. It holds true labels, so it is not for agents.

    Attributes:
        source: Where it was drawn.
        family: The family that was drawn.
        faults: The strength of each fault that it has, by family.
        members: The bank's classes that make up each class, shape `(K, merged)`.
        named: The class whose name and text embedding each class bears, shape `(K,)`.
        rows: The bank's row for each row of the pool, shape `(N,)`. A copy has its original's.
        labels: Their true classes, or −1 for junk, shape `(N,)`.
        answers: What the oracle says of each, shape `(N,)`.
        copies: Which rows are near copies, or None if none is.
        held_out: For "val" or "test", the bank's rows and their classes.
        rounds: Steps in its episode.
        query_size: Labels in a round.
    """

    source: "TaskSource"
    family: str
    faults: Mapping[str, float]
    members: np.ndarray
    named: np.ndarray
    rows: np.ndarray
    labels: np.ndarray
    answers: np.ndarray
    copies: Copies | None
    held_out: Mapping[str, tuple[np.ndarray, np.ndarray]]
    rounds: int
    query_size: int

    @property
    def classes(self) -> np.ndarray:
        """The bank's number for each class, or for the first of those that were merged, shape `(K,)`."""
        return self.members[:, 0]

    @property
    def text(self) -> np.ndarray:
        """The class embeddings, as the possibly misleading names give them, shape `(K, D)`."""
        text = self.source.bank.text[self.members[self.named]]
        return text[:, 0] if text.shape[1] == 1 else _unit(_unit(text).sum(axis=1))

    def rows_of(self, part: str) -> np.ndarray:
        """Return the task's rows of the bank's "pool", "val" or "test"."""
        return self.rows if part == "pool" else self.held_out[part][0]

    @cached_property
    def bank(self) -> Bank:
        """The task as a small bank, with its faults in it, but for the wrong answers."""
        whole = self.source.bank
        parts: dict[str, Any] = whole.rows_of("pool", self.rows) | {"pool_labels": self.labels}
        for part in ("val", "test"):
            rows, labels = self.held_out.get(part, (self.rows[:0], None))
            parts |= whole.rows_of(part, rows) | {f"{part}_labels": labels}
        for name in parts.keys() & VECTORS if self.copies else ():
            if name.startswith("pool"):
                parts[name] = self._with_copies(parts[name], whole.arrays[name])
        if TEACHER_LOGITS in parts:
            parts[TEACHER_LOGITS] = parts[TEACHER_LOGITS][..., self.members[self.named]].mean(axis=-1)
        return dataclasses.replace(
            whole,
            **parts,
            text=self.text,
            class_names=tuple(" or ".join(whole.class_names[n] for n in group) for group in self.members[self.named]),
            alignment=self.source.alignment,
            notes=(),
        )

    def _with_copies(self, drawn: np.ndarray, array: np.ndarray) -> np.ndarray:
        """Blend the near copies among the `drawn` rows of one of the bank's arrays."""
        assert self.copies is not None
        places, others, blends = self.copies
        vectors, blends = _unit(drawn), blends.reshape(-1, *[1] * (array.ndim - 1))
        vectors[places] = _unit((1 - blends) * vectors[places] + blends * _unit(array[others]))
        return vectors

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self


class TaskSource:
    """Draws tasks from one bank.

    Args:
        bank: The bank.
        ranges: What is drawn.
        held_out: Which of "val" and "test" the tasks hold.
        fixed: Strengths by family. Every task has these faults, whatever its own family.
        query_size: That of every task, in place of `ranges.query_per_class`.
        initial_labels: Every task's pool has more images than this.

    Raises:
        InputError: If the bank has too few classes or lacks a split, or its pools are too small for `initial_labels`.
    """

    def __init__(
        self,
        bank: Bank,
        ranges: TaskRanges,
        held_out: set[str],
        fixed: Mapping[str, float] | None = None,
        query_size: int | None = None,
        initial_labels: int = 0,
    ) -> None:
        self._rows = {part: _rows_by_class(bank, part) for part in ("pool", *sorted(held_out))}
        self.bank = bank if "test" in held_out else dataclasses.replace(bank, **bank.rows_of("test", np.arange(0)))
        self.ranges, self._fixed, self._query_size = ranges, dict(fixed or {}), query_size
        self._junk_rows = np.flatnonzero(bank.labels["pool"] == JUNK)
        self._sizes = np.array([len(rows) for rows in self._rows["pool"]])
        self._usable = np.flatnonzero(np.all([list(map(len, rows)) for rows in self._rows.values()], axis=0))
        self._text = _unit(bank.text)
        self.zero_shot_scale = 0.0 if bank.has_meaningless_names else bank.logit_scale  # as in `Classes.zero_shot`
        self.alignment = alignment(bank.pool, bank.text) if bank.backbone else 1.0
        for note in name_notes(bank):
            warnings.warn(note, stacklevel=2)
        if len(self._usable) < 2:
            raise InputError(f"{bank.name!r} needs two classes with images in each of: {', '.join(self._rows)}.")
        if self.strongest("junk") and self._most_classes(has_junk=True) < 2:
            raise InputError(
                f"Tasks with junk need a third class, or pool labels of -1, and {bank.name!r} has neither."
            )
        self._initial_labels = initial_labels
        if initial_labels:
            # A bound that holds for every draw would be many times too low, so some are tried. `draw` skips the rest.
            rng = np.random.default_rng(0)
            smallest = min(len(self._draw_any(rng).rows) for _ in range(_TRIAL_DRAWS))
            if initial_labels >= smallest:
                raise InputError(f"initial_labels must be below {smallest}, the size of the smallest task's pool.")

    def strongest(self, family: str) -> float:
        """Return the most of this family's fault that a task can have, or 0 if none has it."""
        if family in self._fixed:
            return self._fixed[family] if _is_fault(family, self._fixed[family]) else 0
        return getattr(self.ranges, STRENGTHS[family])[1] if family in self.ranges.families else 0

    @property
    def class_counts(self) -> tuple[int, int]:
        """The fewest and the most classes in a task."""
        always_junk = self._fixed.get("junk", set(self.ranges.families) == {"junk"} and self.ranges.junk[0])
        fewest, most = (math.inf, math.inf) if self.ranges.classes == "all" else self.ranges.classes
        return (
            int(min(fewest, self._most_classes(has_junk=bool(self.strongest("junk"))))),
            int(min(most, self._most_classes(has_junk=bool(always_junk)))),
        )

    @cached_property
    def has_twins(self) -> bool:
        """Whether two classes have the same text embedding, so that their logits can tie."""
        return len({row.tobytes() for row in self._text}) < len(self._text)

    @property
    def largest_pool(self) -> int:
        """An upper bound on the size of a task's pool."""
        count, most = self.class_counts[1], self.ranges.pool_per_class[1]
        sizes = np.sort(self._sizes)[-count * self.ranges.merged[1] :]
        if self.strongest("long_tail"):
            most += 1  # for rounding
        else:
            sizes = sizes.clip(max=most)
        return min(count * most, math.ceil(sizes.sum() / (1 - self._most_added)))

    @property
    def largest_query(self) -> int:
        """An upper bound on a task's query size."""
        return self._query_size or max(1, round(self.ranges.query_per_class[1] * self.class_counts[1]))

    def largest_held_out(self, part: str) -> int:
        """Return an upper bound on a task's images of "val" or "test"."""
        count, most = self.class_counts[1], self.ranges.held_out_per_class
        sizes = sorted(min(len(rows), most) for rows in self._rows[part])
        return min(count * most, sum(sizes[-count * self.ranges.merged[1] :]))

    def draw(self, rng: np.random.Generator) -> DrawnTask:
        """Draw a task."""
        while len((task := self._draw_any(rng)).rows) <= self._initial_labels:
            pass
        return task

    def _draw_any(self, rng: np.random.Generator) -> DrawnTask:
        ranges = self.ranges
        family, faults = self._draw_faults(rng)
        members = self._draw_classes(rng, has_junk="junk" in faults)
        rows, labels, copies = self._draw_pool(rng, members, faults)
        count = len(members)
        held_out = {}
        for part in sorted(self._rows.keys() - {"pool"}):
            # The test split has its own stream, so that nothing else depends on how its labels fall.
            stream = np.random.default_rng(rng.integers(1 << 63)) if part == "test" else rng
            held_out[part] = self._sample(stream, part, members, [ranges.held_out_per_class] * count)
        return DrawnTask(
            source=self,
            family=family,
            faults=faults,
            members=members,
            named=swap_names(rng, count, faults.get("misleading_names", 0)),
            rows=rows,
            labels=labels,
            answers=_answers(rng, labels, count, faults.get("wrong_answers", 0)),
            copies=copies,
            held_out=held_out,
            rounds=_whole(rng, *ranges.rounds),
            query_size=self._query_size or max(1, round(_uniform(rng, *ranges.query_per_class) * count)),
        )

    @property
    def _most_added(self) -> float:
        return sum(_added_shares(self.strongest("junk"), self.strongest("near_copies")))

    def _most_classes(self, *, has_junk: bool) -> int:
        if has_junk and not len(self._junk_rows):
            filled = int(np.count_nonzero(self._sizes))
            return min(len(self._usable), filled - max(1, round(filled / 3)))
        return len(self._sizes) if self.ranges.classes == "all" else len(self._usable)

    def _draw_faults(self, rng: np.random.Generator) -> tuple[str, dict[str, float]]:
        ranges, faults = self.ranges, {}
        family = ranges.families[_whole(rng, 0, len(ranges.families) - 1)]
        for name, strength in STRENGTHS.items():
            if name == family or (name in ranges.families and rng.random() < ranges.mixed):
                faults[name] = (_log_uniform if name == "long_tail" else _uniform)(rng, *getattr(ranges, strength))
        return family, {name: value for name, value in (faults | self._fixed).items() if _is_fault(name, value)}

    def _draw_classes(self, rng: np.random.Generator, *, has_junk: bool) -> np.ndarray:
        """Choose the bank's classes for each class of a task, shape `(K, merged)`."""
        ranges, most = self.ranges, self._most_classes(has_junk=has_junk)
        if ranges.classes == "all" and most == len(self._sizes):
            return np.arange(most)[:, None]
        count = most if ranges.classes == "all" else _whole(rng, *(min(bound, most) for bound in ranges.classes))
        merged = min(_whole(rng, *ranges.merged), most // count)
        order = rng.permutation(self._usable)
        if rng.random() < ranges.related:
            order = rng.permutation(self._nearest(order[0], order)[: round(ranges.neighbourhood * count * merged)])
        groups = np.sort(order[:count])[:, None]
        if merged == 1:
            return groups
        likeness = self._text[groups[:, 0]] @ self._text[self._usable].T
        likeness[:, np.searchsorted(self._usable, groups[:, 0])] = -np.inf
        joined = np.empty((count, merged - 1), np.int64)
        for turn, group in np.ndindex(merged - 1, count):
            joined[group, turn] = nearest = likeness[group].argmax()
            likeness[:, nearest] = -np.inf
        return np.concatenate([groups, self._usable[joined]], axis=1)

    def _nearest(self, number: int, among: np.ndarray) -> np.ndarray:
        return among[np.argsort(-(self._text @ self._text[number])[among], kind="stable")]

    def _draw_pool(
        self, rng: np.random.Generator, members: np.ndarray, faults: Mapping[str, float]
    ) -> tuple[np.ndarray, np.ndarray, Copies | None]:
        """Draw the bank's rows in a random order, their labels, and which of them are copies."""
        count, per_class = len(members), _whole(rng, *self.ranges.pool_per_class)
        junk_share, copy_share = _added_shares(faults.get("junk", 0), faults.get("near_copies", 0))
        real_share, steps = 1 - junk_share - copy_share, np.arange(count) / (count - 1)
        if "long_tail" in faults:
            shape, room = faults["long_tail"] ** -steps, count * (per_class + 1)
            largest = round(count * per_class * real_share / shape.sum())
        else:
            shape, room = _log_uniform(rng, *self.ranges.imbalance) ** -steps, count * per_class
            largest = min(int(per_class * real_share + 1e-6), self._sizes[members].sum(axis=1).max())
        sizes = np.maximum((largest * shape).round().astype(int), 1)
        sizes[0] -= max(0, sizes.sum() - room)
        rows, labels = self._sample(rng, "pool", members, rng.permutation(sizes).tolist())

        n_real = len(rows)
        n_added = min(round(n_real / real_share), room) - n_real
        n_junk = round(n_added * junk_share / (junk_share + copy_share)) if junk_share else 0
        if n_junk:
            junk = self._draw_junk(rng, members, n_junk)
            rows, labels = np.concatenate([rows, junk]), np.concatenate([labels, np.full(len(junk), JUNK)])
        if not (n_copies := n_added - n_junk):
            order = rng.permutation(len(rows))
            return rows[order], labels[order], None
        # Bursts: the original of rank r is copied in proportion to 1 / r.
        odds = np.cumsum(1 / np.arange(1, n_real + 1))
        originals = rng.permutation(n_real)[np.searchsorted(odds, odds[-1] * rng.random(n_copies))]
        others = rows[(originals + rng.integers(1, len(rows), n_copies)) % len(rows)]
        order = rng.permutation(len(rows) + n_copies)
        copies = Copies(np.flatnonzero(order >= len(rows)), others, rng.uniform(*COPY_MIX, n_copies))
        copied = order[copies.places] - len(rows)
        order[copies.places] = originals[copied]
        return rows[order], labels[order], copies._replace(others=others[copied])

    def _draw_junk(self, rng: np.random.Generator, members: np.ndarray, size: int) -> np.ndarray:
        """Draw from the bank's own junk, from few or many other classes that are near or not, or from both."""
        is_outside = self._sizes > 0
        is_outside[members] = False
        outside = rng.permutation(np.flatnonzero(is_outside))
        if rng.random() < 0.5:
            outside = self._nearest(members[_whole(rng, 0, len(members) - 1), 0], outside)
        groups = [self._rows["pool"][number] for number in outside]
        if len(self._junk_rows):
            groups.insert(0 if rng.random() < 0.5 else len(groups), self._junk_rows)
        enough = min(len(groups), int(np.searchsorted(np.cumsum([len(rows) for rows in groups]), size)) + 1)
        return _some(rng, np.concatenate(groups[: round(_log_uniform(rng, enough, len(groups)))]), size)

    def _sample(
        self, rng: np.random.Generator, part: str, members: np.ndarray, sizes: Sequence[int]
    ) -> tuple[np.ndarray, np.ndarray]:
        """Draw up to `sizes` rows of each class from one split, and return them with their labels."""
        by_class = self._rows[part]
        groups = [
            _some(rng, by_class[group[0]] if len(group) == 1 else np.concatenate([by_class[n] for n in group]), size)
            for group, size in zip(members.tolist(), sizes, strict=True)
        ]
        return np.concatenate(groups), np.arange(len(groups)).repeat([len(rows) for rows in groups])

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self


def _is_fault(family: str, strength: float) -> bool:
    return strength > (1 if family == "long_tail" else 0)


def _added_shares(junk: float, copies: float) -> tuple[float, float]:
    """Scale the shares of junk and of copies down, if together they would leave too little of the pool."""
    scale = min(1, max(_MOST_ADDED, junk, copies) / (junk + copies)) if junk and copies else 1
    return scale * junk, scale * copies


def _answers(rng: np.random.Generator, labels: np.ndarray, count: int, rate: float) -> np.ndarray:
    if not rate:
        return labels
    is_wrong = (rng.random(len(labels)) < rate) & (labels != JUNK)
    return np.where(is_wrong, (labels + rng.integers(1, count, len(labels))) % count, labels)


def _some(rng: np.random.Generator, rows: np.ndarray, size: int) -> np.ndarray:
    if size >= len(rows):
        return rows
    return rng.permutation(rows)[:size] if len(rows) <= _SHUFFLED_WHOLE else rng.choice(rows, size, replace=False)


def _uniform(rng: np.random.Generator, low: float, high: float) -> float:
    return low + (high - low) * rng.random()


def _log_uniform(rng: np.random.Generator, low: float, high: float) -> float:
    return low * (high / low) ** rng.random()


def _whole(rng: np.random.Generator, low: int, high: int) -> int:
    return low + int((high - low + 1) * rng.random())


def _unit(vectors: np.ndarray) -> np.ndarray:
    vectors = np.asarray(vectors, np.float32)
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


def _rows_by_class(bank: Bank, part: str) -> list[np.ndarray]:
    """List the usable rows of each class in one split."""
    labels = bank.labels.get(part)
    if labels is None:
        raise InputError(f"Drawing tasks needs `{part}` with `{part}_labels`, which the data {bank.name!r} lacks.")
    rows = validation_rows(bank) if part == "val" else np.arange(len(labels))
    rows = rows[np.argsort(labels[rows], kind="stable")]
    return np.split(rows, np.searchsorted(labels[rows], np.arange(len(bank.class_names))))[1:]  # junk comes first
