"""The settings of drawn tasks: the ranges of their sizes, their families, and the strengths of their faults."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, get_args

import numpy as np
from pydantic import AfterValidator, BeforeValidator, Field, PositiveFloat, PositiveInt
from pydantic.dataclasses import dataclass

from apl_gym.config.env_settings import Ratio, Share
from apl_gym.config.overrides import CHECKED, override
from apl_gym.errors import InputError, unknown_name

Family = Literal["clean", "long_tail", "junk", "near_copies", "wrong_answers", "misleading_names"]

STRENGTHS = {
    "long_tail": "long_tail",
    "junk": "junk",
    "near_copies": "near_copies",
    "wrong_answers": "noise_rate",
    "misleading_names": "misleading_names",
}
"""For each fault, the name of its strength, both in `TaskRanges` and among the environment's keywords."""


def _ordered(bounds: tuple[float, float]) -> tuple[float, float]:
    if bounds[0] > bounds[1]:
        raise ValueError("give the lowest value first")
    return bounds


def _family_names(value: Any) -> Any:
    if isinstance(value, str):
        value = get_args(Family) if value == "all" else [name.strip() for name in value.split(",")]
    for name in value if isinstance(value, Sequence) else ():
        if name not in get_args(Family):
            raise ValueError(str(unknown_name("family", str(name), get_args(Family))).rstrip("."))
    return value


_ONE_OR_PAIR = BeforeValidator(lambda value: (value, value) if isinstance(value, int | float | np.number) else value)
_ORDERED = AfterValidator(_ordered)
_Classes = Annotated[int, Field(ge=2)]
_Part = Annotated[float, Field(ge=0, lt=1)]


@dataclass(frozen=True, kw_only=True, config=CHECKED)
class TaskRanges:
    """The ranges from which the sizes and the faults of tasks are drawn.

    Each pair is the lowest and the highest value, and one number fixes it. A bank gives no more than it has.
    """

    classes: Annotated[tuple[_Classes, _Classes], _ONE_OR_PAIR, _ORDERED] | Literal["all"] = (8, 24)
    """The number of classes, or "all"."""
    related: Share = 1.0
    """The share of tasks whose classes look alike, by text embedding. Unrelated classes can be too easy."""
    neighbourhood: Ratio = 2.0
    """K related classes are drawn from this many times K that are nearest to a random one."""
    merged: Annotated[tuple[PositiveInt, PositiveInt], _ONE_OR_PAIR, _ORDERED] = (1, 1)
    """Each class is the union of this many neighbouring classes of the bank, with the mean of their embeddings."""
    pool_per_class: Annotated[tuple[PositiveInt, PositiveInt], _ONE_OR_PAIR, _ORDERED] = (25, 70)
    """Pool images of the largest class, in a clean pool. Junk and copies take the place of some, and a long tail
    moves them from rare classes to common ones, so that no fault makes the pool larger."""
    imbalance: Annotated[tuple[Ratio, Ratio], _ONE_OR_PAIR, _ORDERED] = (1.0, 3.0)
    """The largest class's size over the smallest's, in a pool without a long tail."""
    rounds: Annotated[tuple[PositiveInt, PositiveInt], _ONE_OR_PAIR, _ORDERED] = (3, 8)
    """Steps in an episode."""
    query_per_class: Annotated[tuple[PositiveFloat, PositiveFloat], _ONE_OR_PAIR, _ORDERED] = (0.6, 1.3)
    """The query size, over the number of classes."""
    held_out_per_class: PositiveInt = 50
    """The most images of a class that are scored."""
    families: Annotated[tuple[Family, ...], BeforeValidator(_family_names), Field(min_length=1)] = ("clean",)
    """Names, or "all". Each task is of one of them, so a name that is given twice comes twice as often.
    If a dict gives strengths and no `families`, as in `{"junk": 0.5}`, every task has those faults."""
    mixed: Share = 0.0
    """The chance that a task also has the fault of each other family in `families`."""
    long_tail: Annotated[tuple[Ratio, Ratio], _ONE_OR_PAIR, _ORDERED] = (10.0, 60.0)
    """In that family, the largest class's size over the smallest's."""
    junk: Annotated[tuple[_Part, _Part], _ONE_OR_PAIR, _ORDERED] = (0.2, 0.6)
    """In that family, the share of the pool that is of no class: the bank's own junk, or classes outside the task.
    A bank without junk keeps at least a third of its classes out of such a task."""
    near_copies: Annotated[tuple[_Part, _Part], _ONE_OR_PAIR, _ORDERED] = (0.2, 0.6)
    """In that family, the share of the pool that nearly repeats another image."""
    noise_rate: Annotated[tuple[Share, Share], _ONE_OR_PAIR, _ORDERED] = (0.1, 0.3)
    """In the family "wrong_answers", the chance that an answer is another class."""
    misleading_names: Annotated[tuple[Share, Share], _ONE_OR_PAIR, _ORDERED] = (0.2, 0.8)
    """In that family, the share of classes whose names are swapped among themselves."""


def task_ranges(tasks: TaskRanges | Mapping[str, Any] | None) -> TaskRanges:
    """Check the keyword `tasks`. A dict that has strengths and no `families` gives every task those faults."""
    if tasks is None or isinstance(tasks, TaskRanges):
        return tasks or TaskRanges()
    if not isinstance(tasks, Mapping):
        raise InputError(f'`tasks` must be a dict, such as {{"families": "junk", "classes": 10}}, not {tasks!r}.')
    named = [family for family, strength in STRENGTHS.items() if strength in tasks]
    implied = {"families": named, "mixed": 1.0} if named and "families" not in tasks else {}
    return override(TaskRanges(), {**implied, **tasks}, "tasks.")
