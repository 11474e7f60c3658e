"""Small tasks cut from a bank at random: some classes, some of their images, and a labelling budget."""

import dataclasses
from typing import Annotated, Any, Literal, NamedTuple, Self

import numpy as np
from pydantic import AfterValidator, BeforeValidator, Field, PositiveFloat, PositiveInt
from pydantic.dataclasses import dataclass

from apl_gym.bank.bank import VIEWS, Bank
from apl_gym.config.env_settings import Share
from apl_gym.config.overrides import CHECKED
from apl_gym.core.rewards import validation_rows
from apl_gym.errors import InputError


def _ordered(bounds: tuple[float, float]) -> tuple[float, float]:
    if bounds[0] > bounds[1]:
        raise ValueError("give the lowest value first")
    return bounds


_ONE_OR_PAIR = BeforeValidator(lambda value: (value, value) if isinstance(value, int | float | np.number) else value)
_ORDERED = AfterValidator(_ordered)
_Classes = Annotated[int, Field(ge=2)]
_Ratio = Annotated[float, Field(ge=1)]


@dataclass(frozen=True, kw_only=True, config=CHECKED)
class TaskRanges:
    """The ranges from which a `TaskSampler` draws the sizes of its tasks.

    Each pair is the lowest and the highest value, and one number fixes it. A bank gives no more than it has.
    """

    classes: Annotated[tuple[_Classes, _Classes], _ONE_OR_PAIR, _ORDERED] | Literal["all"] = (8, 24)
    """The number of classes, or "all"."""
    related: Share = 0.5
    """The share of tasks made of one class and its nearest by text embedding. Unrelated classes can be too easy."""
    pool_per_class: Annotated[tuple[PositiveInt, PositiveInt], _ONE_OR_PAIR, _ORDERED] = (25, 70)
    """Pool images of the largest class."""
    imbalance: Annotated[tuple[_Ratio, _Ratio], _ONE_OR_PAIR, _ORDERED] = (1.0, 3.0)
    """The largest class's size over the smallest's, in the pool only."""
    rounds: Annotated[tuple[PositiveInt, PositiveInt], _ONE_OR_PAIR, _ORDERED] = (3, 8)
    """Steps in an episode."""
    query_per_class: Annotated[tuple[PositiveFloat, PositiveFloat], _ONE_OR_PAIR, _ORDERED] = (0.6, 1.3)
    """The query size, over the number of classes."""
    held_out_per_class: PositiveInt = 50
    """The most images of a class that are scored."""


class DrawnTask(NamedTuple):
    """One task: a small bank, where it came from, and its budget."""

    bank: Bank
    classes: np.ndarray  # the source's number for each class
    rows: np.ndarray  # the source's row for each row of the pool
    rounds: int
    query_size: int


class TaskSource:
    """Draws tasks from one bank. Of "val" and "test", they hold only the splits named in `held_out`."""

    def __init__(self, bank: Bank, ranges: TaskRanges, held_out: set[str]) -> None:
        self._rows = {part: _rows_by_class(bank, part) for part in ("pool", *sorted(held_out))}
        self.bank = bank if "test" in held_out else dataclasses.replace(bank, test=None, test_labels=None)
        self.ranges = ranges
        self._usable = np.flatnonzero(np.all([list(map(len, rows)) for rows in self._rows.values()], axis=0))
        if len(self._usable) < 2:
            raise InputError(f"{bank.name!r} needs two classes with images in each of: {', '.join(self._rows)}.")

    @property
    def class_counts(self) -> tuple[int, int]:
        """The fewest and the most classes in a task."""
        if self.ranges.classes == "all":
            return len(self.bank.class_names), len(self.bank.class_names)
        return min(self.ranges.classes[0], len(self._usable)), min(self.ranges.classes[1], len(self._usable))

    @property
    def smallest_pool(self) -> int:
        """A lower bound on the size of a task's pool."""
        fewest, ratio = self.ranges.pool_per_class[0], self.ranges.imbalance[1]
        sizes = sorted(max(1, int(min(len(self._rows["pool"][number]), fewest) / ratio)) for number in self._usable)
        return sum(sizes[: self.class_counts[0]])

    @property
    def largest_pool(self) -> int:
        """An upper bound on the size of a task's pool."""
        sizes = sorted(min(len(rows), self.ranges.pool_per_class[1]) for rows in self._rows["pool"])
        return sum(sizes[-self.class_counts[1] :])

    @property
    def largest_query(self) -> int:
        """An upper bound on a task's query size."""
        return max(1, round(self.ranges.query_per_class[1] * self.class_counts[1]))

    def draw(self, rng: np.random.Generator) -> DrawnTask:
        """Draw a task."""
        ranges, classes = self.ranges, self._draw_classes(rng)
        available = max(len(self._rows["pool"][number]) for number in classes)
        largest = min(int(rng.integers(*ranges.pool_per_class, endpoint=True)), available)
        imbalance = np.exp(rng.uniform(*np.log(ranges.imbalance)))
        pool_sizes = rng.permutation(np.geomspace(largest, largest / imbalance, len(classes)).round().clip(min=1))
        parts: dict[str, Any] = dict.fromkeys(("val", "val_labels", "test", "test_labels"))
        chosen = {}
        for part, by_class in self._rows.items():
            sizes = pool_sizes.astype(int) if part == "pool" else [ranges.held_out_per_class] * len(classes)
            groups = [rng.permutation(by_class[number])[:size] for number, size in zip(classes, sizes, strict=True)]
            chosen[part] = np.concatenate(groups)
            parts[part] = np.asarray(self.bank.embeddings[part][chosen[part]])
            parts[f"{part}_labels"] = np.repeat(np.arange(len(classes)), list(map(len, groups)))
        for name in (*VIEWS, "pool_names"):
            if (array := self.bank.arrays.get(name)) is not None:
                parts[name] = np.asarray(array[chosen["pool"]])
        bank = dataclasses.replace(
            self.bank,
            **parts,
            text=self.bank.text[classes],
            class_names=tuple(self.bank.class_names[number] for number in classes),
            notes=(),
        )
        query_size = max(1, round(rng.uniform(*ranges.query_per_class) * len(classes)))
        return DrawnTask(bank, classes, chosen["pool"], int(rng.integers(*ranges.rounds, endpoint=True)), query_size)

    def _draw_classes(self, rng: np.random.Generator) -> np.ndarray:
        if self.ranges.classes == "all":
            return np.arange(len(self.bank.class_names))
        count, order = rng.integers(*self.class_counts, endpoint=True), rng.permutation(self._usable)
        if rng.random() < self.ranges.related:
            text = self.bank.text[order].astype(np.float32)
            order = order[np.argsort(-text @ text[0] / np.linalg.norm(text, axis=1), kind="stable")]
        return np.sort(order[:count])

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self


def _rows_by_class(bank: Bank, part: str) -> list[np.ndarray]:
    """List the usable rows of each class in one split."""
    labels = bank.labels.get(part)
    if labels is None:
        raise InputError(f"Drawing tasks needs `{part}` with `{part}_labels`, which the data {bank.name!r} lacks.")
    rows = validation_rows(bank) if part == "val" else np.arange(len(labels))
    rows = rows[np.argsort(labels[rows], kind="stable")]
    return np.split(rows, np.searchsorted(labels[rows], np.arange(1, len(bank.class_names))))
