"""A set of images, its classes and its answers. Nothing here fits a learner."""

import warnings
from collections.abc import Sequence
from typing import Any, Self

from apl_gym.bank.bank import Bank
from apl_gym.bank.cache import key_of
from apl_gym.data.class_lists import ClassList, class_list, class_name
from apl_gym.data.limits import check_class_count
from apl_gym.data.names import first_few, folded, shown
from apl_gym.data.places import absolute
from apl_gym.errors import InputError
from apl_gym.labelling import choices
from apl_gym.labelling.answers import Answers
from apl_gym.labelling.batches import Batches, Guesses
from apl_gym.labelling.class_table import ClassTable
from apl_gym.labelling.database import Database
from apl_gym.labelling.embeddings import Embeddings
from apl_gym.labelling.importing import LabelTable, import_table
from apl_gym.labelling.opening import PathLike, Place
from apl_gym.labelling.records import NONE_OF_THESE, SKIPPED, Answer, Progress, Question
from apl_gym.learners import check_learner, make_learner
from apl_gym.settings import REVISION, env_settings

Image = Question | PathLike
_NO_CLASSES = "Name the classes, as in --classes cat,dog, or give a file with one on each line."


class Ledger:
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
        chosen = choices.chosen(memory.get("choices", {}), settings, is_embedded=place.is_embedded)
        self.settings = env_settings(**chosen)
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
        memory = {"choices": choices.to_remember(chosen), "seed": self.seed, "images": root and str(absolute(root))}
        self._begin(listed, memory, table, overwrite)
        self._basis = key_of(REVISION, sorted(choices.plain(chosen).items()))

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
