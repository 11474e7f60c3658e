"""A project's settings: the defaults, changed by those that it remembers, changed by those that are given.

From what the user names to the images, and the file that holds their answers.

A set of images, its classes and its answers. Nothing here fits a learner.
"""

import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from pydantic_core import to_jsonable_python

from apl_gym.backbones.loading import canonical_name
from apl_gym.bank.bank import Bank
from apl_gym.bank.build import usable_data
from apl_gym.bank.cache import key_of
from apl_gym.bank.unlabelled import Collection
from apl_gym.config.env_settings import REVISION, BankSettings, env_settings
from apl_gym.data.class_lists import ClassList, class_list, class_name
from apl_gym.errors import InputError
from apl_gym.labelling.fitting import Embeddings
from apl_gym.labelling.import_export import LabelTable, import_table
from apl_gym.labelling.store import (
    NONE_OF_THESE,
    SKIPPED,
    Answer,
    Answers,
    Batches,
    ClassTable,
    Database,
    Guesses,
    Progress,
    Question,
)
from apl_gym.learners.registry import check_learner, make_learner
from apl_gym.utils.files import absolute
from apl_gym.utils.text import check_class_count, first_few, folded, shown

BACKBONE = "google/siglip-base-patch16-224"
DEFAULTS = {"learner": "transductive", "query_size": 10, "max_candidates": 10_000, "self_training": False}
_FOR_SIMULATION = (
    *("data_root", "pool_size", "val_size", "test_size", "skip_unreadable", "evaluate_on"),
    *("rounds", "initial_labels", "shots", "reward", "noise", "noise_rate", "oracle"),
)


def chosen(remembered: Mapping[str, Any], given: Mapping[str, Any], *, is_embedded: bool) -> dict[str, Any]:
    if refused := [name for name in given if name in _FOR_SIMULATION]:
        raise InputError(f"{refused[0]!r} is a setting of simulated episodes, and means nothing when a person labels.")
    choices = merged({**DEFAULTS, **remembered}, given)
    if backbone := choices.get("backbone") or (None if is_embedded else BACKBONE):
        is_name = isinstance(backbone, str | os.PathLike)  # the settings refuse anything else
        choices["backbone"] = canonical_name(os.fspath(backbone)) if is_name else backbone
    if isinstance(file := choices.get("descriptions"), str | os.PathLike) and os.path.isfile(file):  # noqa: PTH113
        choices["descriptions"] = os.path.abspath(file)  # noqa: PTH100
    return choices


def merged(remembered: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """A group, such as `prompt`, keeps the values that are not given again. Descriptions are no group."""
    groups = {
        name: {**remembered[name], **value}
        for name, value in given.items()
        if name != "descriptions" and isinstance(value, Mapping) and isinstance(remembered.get(name), Mapping)
    }
    return {**remembered, **given, **groups}


def plain(choices: Mapping[str, Any]) -> dict[str, Any]:
    """As JSON holds them, without the device, which may differ next time. A learner object becomes its type's name."""
    kept = {name: value for name, value in choices.items() if name != "device"}
    return to_jsonable_python(kept, fallback=lambda value: getattr(value, "__name__", type(value).__name__))


def to_remember(choices: Mapping[str, Any]) -> dict[str, Any]:
    is_named = isinstance(choices["learner"], str)
    return plain({name: value for name, value in choices.items() if is_named or name != "learner"})


STORE_NAME = "apl-labels.sqlite"
PathLike = str | os.PathLike[str]


@dataclass(frozen=True)
class Place:
    """A folder of images, an embedding file, or a bank in memory."""

    data: Path | Bank
    store: Path | None

    @classmethod
    def of(cls, data: PathLike | Bank, store: PathLike | None) -> "Place":
        chosen = None if store is None else absolute(store)
        if chosen and os.path.isdir(chosen):  # noqa: PTH112 (never raises)
            chosen /= STORE_NAME
        if isinstance(data, Bank):
            return cls(data, chosen)
        if not isinstance(data, str | os.PathLike) or not data:
            raise InputError(f"Give a folder of images, an embedding file (.npz) or a Bank, not {data!r:.60}.")
        if not os.path.exists(path := absolute(data)):  # noqa: PTH110 (never raises)
            raise InputError(f"There is no folder {path}.")
        if path.is_dir():
            return cls(path, chosen or path / STORE_NAME)
        if path.suffix.lower() != ".npz":
            raise InputError(f"{path} is not a folder of images or an embedding file (.npz).")
        return cls(path, chosen or path.with_name(f"{path.stem}.{STORE_NAME}"))

    @property
    def is_begun(self) -> bool:
        return self.store is not None and os.path.exists(self.store)  # noqa: PTH110 (never raises)

    @property
    def is_embedded(self) -> bool:
        return isinstance(self.data, Bank) or not self.data.is_dir()

    def read(self, images: Path | None) -> tuple[Collection, Bank | None]:
        """`images` is the folder from which an embedding file's `pool_names` start; by default the file's own."""
        if isinstance(self.data, Path) and not self.is_embedded:
            if images:
                raise InputError("`images` (--images) is for an embedding file. A folder is its own.")
            return Collection.of_folder(self.data), None
        bank = usable_data(BankSettings(data=self.data))
        assert isinstance(bank, Bank)
        return Collection.of_bank(bank, images or (self.data.parent if isinstance(self.data, Path) else None)), bank


Image = Question | PathLike
_NO_CLASSES = "Name the classes, as in --classes cat,dog, or give a file with one on each line."


class LabelledDataset:
    """docs/labelling.md has the arguments. Threads may share it."""

    def __init__(
        self,
        data: PathLike | Bank,
        classes: ClassList | None = None,
        *,
        store: PathLike | None = None,
        images: PathLike | None = None,
        labels: PathLike | None = None,
        overwrite: bool = False,
        seed: int | None = None,
        **settings: Any,
    ) -> None:
        place = Place.of(data, store)
        listed = None if classes is None else class_list(classes)
        table = None if labels is None else LabelTable(absolute(labels))
        if not (listed or table or place.is_begun or place.is_embedded):
            raise InputError(_NO_CLASSES)
        if seed is not None and (not isinstance(seed, int) or seed < 0):
            raise InputError(f"The seed must be a non-negative integer, not {seed!r}.")
        earlier = Database(place.store) if place.is_begun else None
        memory = (earlier and earlier.fact("settings")) or {}
        choices = chosen(memory.get("choices", {}), settings, is_embedded=place.is_embedded)
        self.settings = env_settings(**choices)
        check_learner(self.settings.learner)
        self.seed: int = memory.get("seed", 0) if seed is None else seed
        root = images or (memory.get("images") if place.is_embedded else None)
        self.collection, bank = place.read(absolute(root) if root else None)
        self.embeddings = Embeddings(self.collection, bank, self.settings)

        self.database = db = earlier or Database(place.store)
        db.set_present(self.collection.names)
        self._classes = ClassTable(db)
        self.answers, self.batches = Answers(db, self._classes), Batches(db, self._classes)
        if not listed and not self.classes:
            if not (bank or table):
                raise InputError(_NO_CLASSES)
            listed = class_list(bank.class_names if bank else table.class_names() if table else ())
        memory = {"choices": to_remember(choices), "seed": self.seed, "images": root and str(absolute(root))}
        self._begin(listed, memory, table, overwrite)
        self._basis = key_of(REVISION, sorted(plain(choices).items()))

    @property
    def classes(self) -> tuple[str, ...]:
        return self._classes.names()

    def tell(self, image: Image, label: str) -> None:
        """Record an answer, in place of any earlier one. It is on the disk when this returns."""
        self.record(self.find(image), label, "answer")

    def skip(self, image: Image) -> None:
        """It is not asked again until `unskip`."""
        self.tell(image, SKIPPED)

    def none_of_these(self, image: Image) -> None:
        self.tell(image, NONE_OF_THESE)

    def confirm(self, image: Image, label: str) -> None:
        """Like `tell`, after a second look: `review` does not list it again."""
        self.record(self.find(image), label, "review")

    def undo(self) -> Answer | None:
        """Take back the latest answer, and give it."""
        if last := self.answers.last():
            self.answers.undo(last.id)
        return last

    def unskip(self) -> None:
        self.answers.unskip()

    def add_class(self, name: str) -> str:
        """Gives the name as it is kept, which is the existing one if there is such a class."""
        name, known = class_name(name), {folded(each): each for each in self.classes}
        if folded(name) not in known:
            self._check_classes([*known.values(), name])
            self._classes.add(name)
        return known.get(folded(name), name)

    def remove_class(self, name: str) -> None:
        """Only one without labels."""
        with self.database.transaction():
            if self._classes.remove(class_name(name)):
                self.batches.withdraw()

    def import_labels(self, table: PathLike, *, overwrite: bool = False) -> int:
        """All of a table's labels or none. Gives the number that are new."""
        return import_table(LabelTable(absolute(table)), self.collection, self.database, overwrite=overwrite)

    def progress(self) -> Progress:
        return self.answers.progress(len(self.collection.names))

    def labels(self) -> dict[str, str]:
        """By file name, for every copy, and with `NONE_OF_THESE` but without what was skipped."""
        told = {answer.image: answer.label for answer in self.answers.standing() if answer.label != SKIPPED}
        return {name: told[image] for name, image in self.collection.ids.items() if image in told}

    def find(self, image: Image) -> str:
        """The id of a question, a name or a path."""
        return self.collection.find(image.id if isinstance(image, Question) else image)

    def record(self, image: str, label: str, source: str, request: str | None = None) -> None:
        self.answers.add(image, shown(self.collection.names[image][0]), label, source, request)

    def question(self, image: str, guesses: Guesses, label: str | None) -> Question:
        path = next(iter(self.collection.files(image)), None)
        return Question(id=image, name=self.collection.names[image][0], path=path, guesses=guesses, label=label)

    def close(self) -> None:
        self.database.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _standing(self) -> tuple[tuple[str, ...], list[Answer]]:
        with self.database.transaction(write=False):
            return self.classes, self.answers.standing()

    def _check_classes(self, names: Sequence[str]) -> None:
        """Before they are stored: what the backbone or the learner cannot take must not be remembered."""
        check_class_count(len(names))
        make_learner(self.embeddings.classes(names), self.settings)

    def _begin(
        self, listed: list[str] | None, memory: dict[str, Any], table: LabelTable | None, overwrite: bool
    ) -> None:
        if absent := self.answers.absent():
            warnings.warn(f"Answered images that are gone: {absent:,}. Their answers are kept.", stacklevel=3)
        if not (listed or table or self.database.fact("settings") != memory):
            return  # so that labels can be exported from a read-only store, and without the model
        self._check_classes(listed or self.classes)
        with self.database.transaction():
            before = self.classes
            if listed and (kept := self._classes.relist(listed)):
                warnings.warn(
                    f"These classes are not listed, but stay for their labels: {first_few(kept)}.", stacklevel=3
                )
            imported = table and import_table(table, self.collection, self.database, overwrite=overwrite, once=True)
            if self.database.set_fact("settings", memory) or imported or self.classes != before:
                self.batches.withdraw()
