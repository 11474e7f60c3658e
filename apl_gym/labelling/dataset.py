"""A labelling project's images, classes and answers, and how it is opened. Nothing here fits a learner."""

import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, Self, TypedDict, Unpack

import numpy as np

from apl_gym.bank.bank import Bank
from apl_gym.bank.build import usable_data
from apl_gym.bank.unlabelled import ImageCollection
from apl_gym.config.env_settings import (
    BankSettings,
    DistilledSettings,
    HybridSettings,
    Precision,
    PromptSettings,
    SelfTrainingSettings,
    UPLSettings,
    ViewSettings,
)
from apl_gym.config.learner_settings import ResidualSettings, RobustSettings, Training, TransductiveSettings
from apl_gym.config.overrides import override
from apl_gym.core.learner import Learner
from apl_gym.data.class_lists import ClassList, as_stored, class_list, class_name
from apl_gym.data.formats import holds_images, unknown_format
from apl_gym.data.junk import NONE_OF_THESE
from apl_gym.data.pixel_scale import PixelScale
from apl_gym.data.table_columns import NO_CHOICES, TableChoices
from apl_gym.envs.keywords import Changes, PathLike, resolve_settings
from apl_gym.errors import InputError, unknown_name
from apl_gym.labelling.embeddings import Embeddings
from apl_gym.labelling.fitting import settings_key
from apl_gym.labelling.import_export import LabelTable, import_table
from apl_gym.labelling.settings import choose_keywords, keywords_to_store
from apl_gym.labelling.store import (
    SKIPPED,
    Answer,
    AnswerTable,
    ClassTable,
    Database,
    Guesses,
    Progress,
    Question,
    QuestionTable,
)
from apl_gym.learners.registry import NEEDS, check_training, declared_needs, make_learner
from apl_gym.utils.files import absolute
from apl_gym.utils.text import check_class_count, first_few, folded, shown

Image = Question | PathLike

STORE_NAME = "apl-labels.sqlite"
_NAME_THE_CLASSES = "Name the classes, as in --classes cat,dog, or give a file with one on each line."


class LabellingKeywords(TypedDict, total=False):
    """The keywords of `ActivePromptEnv` that also apply when a person labels."""

    backbone: str | None
    template: str | None
    views: int | None
    train_views: int | None
    view_recipe: ViewSettings | Changes
    path_column: str | int | None
    label_column: str | int | None
    sheet: str | None
    pixel_range: tuple[float, float] | None
    device: str
    precision: Precision
    learner: str | type[Learner] | Learner
    training: Training
    descriptions: PathLike | Mapping[str, Any] | None
    query_size: int | None
    max_candidates: int | None
    sampling: Literal["multinomial", "top_k"]
    self_training: bool
    preset: Literal["default", "paper"]
    prompt: PromptSettings | Changes
    residual: ResidualSettings | Changes
    transductive: TransductiveSettings | Changes
    distilled: DistilledSettings | Changes
    upl: UPLSettings | Changes
    robust: RobustSettings | Changes
    ust: SelfTrainingSettings | Changes
    hybrid: HybridSettings | Changes


@dataclass(frozen=True)
class Location:
    """Where a project's images and answers are.

    Attributes:
        data: A folder of images, an archive, a table, an embedding file, or a bank in memory.
        store: The SQLite file of answers, or None if they stay in memory.
    """

    data: Path | Bank
    store: Path | None

    @classmethod
    def of(cls, data: PathLike | Bank, store: PathLike | None) -> Self:
        """Check what the user gave. The store is by default in the folder, or beside the file."""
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
        if holds_images(path):  # with its suffix, since photos.zip and photos.csv are two projects
            return cls(path, chosen or path.with_name(f"{path.name}.{STORE_NAME}"))
        if path.suffix.lower() != ".npz":
            raise unknown_format(path)
        return cls(path, chosen or path.with_name(f"{path.stem}.{STORE_NAME}"))

    @property
    def store_exists(self) -> bool:
        """Whether the project has been opened before."""
        return self.store is not None and os.path.exists(self.store)  # noqa: PTH110 (never raises)

    @property
    def is_embedded(self) -> bool:
        """Whether the images come as embeddings, and not as files."""
        return isinstance(self.data, Bank) or not holds_images(self.data)

    def read(
        self, images: Path | None, *, quick: bool = False, choices: TableChoices = NO_CHOICES
    ) -> tuple[ImageCollection, Bank | None]:
        """List the images, and load their bank if they come as embeddings.

        Args:
            images: The folder from which an embedding file's `pool_names` start; by default the file's own.
            quick: Whether to list a folder's images without decoding them.
            choices: What the user has said about a table that lists the images.
        """
        if isinstance(self.data, Path) and not self.is_embedded:
            if images:
                raise InputError("`images` (--images) is for an embedding file. A folder is its own.")
            return ImageCollection.of_folder(self.data, quick=quick, choices=choices), None
        bank = usable_data(BankSettings(data=self.data))
        assert isinstance(bank, Bank)
        root = images or (self.data.parent if isinstance(self.data, Path) else None)
        return ImageCollection.of_bank(bank, root), bank


class LabelledDataset:
    """Images, their classes, and the answers given so far. Threads may share it.

    The arguments are those of `apl_agents.Labeller`, without the agent's.

    Attributes:
        settings: The settings in use.
        seed: The seed in use.
        collection: The images' ids and names.
        embeddings: The images' and classes' embeddings.
        database: The store.
        answers: The store's table of answers.
        questions: The store's table of questions.
    """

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
        background: bool = False,
        **keywords: Unpack[LabellingKeywords],
    ) -> None:
        location = Location.of(data, store)
        listed = None if classes is None else class_list(classes)
        # These are for the table to import, if there is one, and so are not remembered as the other keywords are.
        given: dict[str, Any] = dict(keywords)
        choices = _table_choices({name: given.pop(name, None) for name in TableChoices._fields})
        table = None if labels is None else LabelTable(absolute(labels), choices)
        if not (listed or table or location.store_exists or location.is_embedded):
            raise InputError(_NAME_THE_CLASSES)
        if seed is not None and (not isinstance(seed, int | np.integer) or seed < 0):
            raise InputError(f"The seed must be a non-negative integer, not {seed!r}.")

        existing = Database(location.store) if location.store_exists else None
        stored = (existing and existing.fact("settings")) or {}
        stored_keywords = stored.get("choices", {})
        chosen = choose_keywords(stored_keywords, given, is_embedded=location.is_embedded)
        self.settings = resolve_settings(**chosen)
        check_training(self.settings)
        if needs := declared_needs(self.settings.learner):
            raise InputError(
                f"This learner needs {NEEDS[needs[0]].words}, and the labelling tool keeps only embeddings. Label with "
                "another, and give the exported labels to the environment as `data`."
            )
        self.seed: int = stored.get("seed", 0) if seed is None else int(seed)
        root = images or (stored.get("images") if location.is_embedded else None)
        if not any(choices) or (table and table.path != location.data):
            choices = TableChoices(*stored.get("table", ()))
        self.collection, bank = location.read(absolute(root) if root else None, quick=background, choices=choices)
        kept_scale = self._keep_scale(PixelScale.from_text(stored.get("scale")))
        self._settings_key = settings_key(chosen | self.collection.scale.ranges if bank is None else chosen)
        self.embeddings = Embeddings(self.collection, bank, self.settings)

        self.database = existing or Database(location.store)  # only now, so that a wrong argument leaves no file
        self.database.set_present(self.collection.names)
        self._classes = ClassTable(self.database)
        self.answers = AnswerTable(self.database, self._classes)
        self.questions = QuestionTable(self.database, self._classes)
        listed = listed and as_stored(listed, (*self.classes, *self._classes.removed()))
        if not listed and not self.classes:
            if bank:
                listed = class_list(bank.class_names)
            elif table:
                listed = class_list(table.class_names())
            else:
                raise InputError(_NAME_THE_CLASSES)
        if absent := self.answers.count_absent():
            warnings.warn(f"Answered images that are gone: {absent:,}. Their answers are kept.", stacklevel=2)
        to_store = {
            "choices": keywords_to_store(chosen, stored_keywords, given),
            "seed": self.seed,
            "images": root and str(absolute(root)),
            **({"table": list(choices)} if any(choices) else {}),
            **({"scale": kept_scale.text} if kept_scale.text else {}),
        }
        self._store_arguments(listed, to_store, table, overwrite=overwrite)
        if background:
            known = [self.collection.rows[image] for image in self.database.asked_or_answered()]
            self.embeddings.embed_in_background(self.seed, known, self.database.set_absent)

    @property
    def classes(self) -> tuple[str, ...]:
        """The names of the classes."""
        return self._classes.names()

    @property
    def number_keys(self) -> list[str | None]:
        """The class of each of the page's number keys, or None. It is empty if the keys go to the likeliest classes."""
        return self._classes.keys()

    def tell(self, image: Image, label: str) -> None:
        """Record an answer for any image, asked or not, in place of an earlier one. It is on disk when this returns.

        Args:
            image: A `Question`, or an image's name or path.
            label: The name of a class, in any letter case.

        Raises:
            InputError: If the image or the class is unknown.
            AplError: If the store cannot be written.
        """
        self.record(self.find(image), label, "answer")

    def tell_many(self, images: Iterable[Image], label: str) -> None:
        """Record one answer for many images, in place of earlier ones: for all or for none. One `undo` takes it back.

        Args:
            images: Each is a `Question`, or an image's name or path.
            label: The name of a class, in any letter case, or "(none of these)".

        Raises:
            InputError: If an image or the class is unknown.
            AplError: If the store cannot be written.
        """
        if isinstance(images, str) or not isinstance(images, Iterable):
            raise InputError(f"Give a list of images, not {images!r:.60}. `tell` takes a single one.")
        self.record_many(map(self.find, images), label)

    def skip(self, image: Image) -> None:
        """Leave an image without a label. It is not asked again until `unskip`.

        Args:
            image: A `Question`, or an image's name or path.

        Raises:
            InputError: If the image is unknown.
        """
        self.tell(image, SKIPPED)

    def none_of_these(self, image: Image) -> None:
        """Record that an image belongs to no class. The learner never sees it, and the agent takes it as explored.

        Args:
            image: A `Question`, or an image's name or path.

        Raises:
            InputError: If the image is unknown.
        """
        self.tell(image, NONE_OF_THESE)

    def confirm(self, image: Image, label: str) -> None:
        """Record an answer after a second look, so that `review` does not list the image again.

        Args:
            image: A `Question`, or an image's name or path.
            label: The class to keep, or a better one.

        Raises:
            InputError: If the image or the class is unknown.
        """
        self.record(self.find(image), label, "review")

    def undo(self) -> Answer | None:
        """Take back the latest answer, also one from an earlier start. An answer that it replaced counts again.

        Answers that were given at once are taken back together.

        Returns:
            The answer, or None if there is none or it was imported.
        """
        if last := self.answers.last():
            self.answers.undo(last.id)
        return last

    def unskip(self) -> None:
        """Bring back the skipped questions, as the batch that `ask` gives next."""
        self.answers.unskip()

    def add_class(self, name: str) -> str:
        """Add a class, unless it exists in some letter case.

        Args:
            name: Words that can stand in a prompt. Underscores become spaces. It is one name, also with commas in it.

        Returns:
            The class's name as it is stored.

        Raises:
            InputError: If the name cannot be used, or there is no backbone to embed it.
        """
        name, known = class_name(name), {folded(each): each for each in self.classes}
        if folded(name) not in known:
            self._check_classes([*known.values(), name])
            self._classes.add(name)
        return known.get(folded(name), name)

    def remove_class(self, name: str) -> None:
        """Remove a class that has no labels. An unknown name changes nothing.

        It stays removed at later starts that still list it in `classes`, until `add_class` brings it back.

        Args:
            name: The class.

        Raises:
            InputError: If the class has labels, or fewer than two classes would be left.
        """
        with self.database.transaction():
            if self._classes.remove(class_name(name)):
                self.questions.drop_unanswered()

    def import_labels(self, table: PathLike, *, overwrite: bool = False, **choices: str | int | None) -> int:
        """Take labels from a table, such as an exported labels.csv. After an error, none has been taken.

        Args:
            table: A table of paths and labels, or a labelled folder or archive.
            overwrite: Whether the table replaces answers that differ. Otherwise those stay, with a warning.
            **choices: `path_column`, `label_column` or `sheet`, where the table leaves them unclear.

        Returns:
            The number of new labels.

        Raises:
            InputError: If the table cannot be read, has a label that is not a class, or names none of the images.
        """
        labels = LabelTable(absolute(table), _table_choices(choices))
        return import_table(labels, self.collection, self.database, overwrite=overwrite)

    def progress(self) -> Progress:
        """Count the answers.

        Returns:
            The number of images, of labels for each class, and of right guesses.
        """
        return self.answers.progress(self.embeddings.total)

    def labels(self) -> dict[str, str]:
        """List the answers.

        Returns:
            The class or "(none of these)" by file name, for every copy of an image. Skipped images are left out.
        """
        told = {answer.image: answer.label for answer in self.answers.current() if answer.label != SKIPPED}
        return {name: told[image] for name, image in self.collection.ids.items() if image in told}

    def find(self, image: Image) -> str:
        """Return the id of an image that is given as a `Question`, a name or a path."""
        return self.collection.find(image.id if isinstance(image, Question) else image)

    def record(self, image: str, label: str, source: str, request: str | None = None) -> None:
        """Store an answer for an image's id. `source` and `request` become the `Answer`'s `source` and `id`."""
        self.answers.add(image, shown(self.collection.names[image][0]), label, source, request)

    def record_many(self, images: Iterable[str], label: str, request: str | None = None) -> None:
        """Store one answer for many images' ids, with the source "bulk". `request` becomes the group's id."""
        self.answers.add_many({image: shown(self.collection.names[image][0]) for image in images}, label, request)

    def close(self) -> None:
        """Stop any background work and close the store, as leaving a `with` block does."""
        self.embeddings.close()
        self.database.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _question(self, image: str, guesses: Guesses, label: str | None) -> Question:
        path = next(iter(self.collection.files(image)), None)
        return Question(id=image, name=self.collection.names[image][0], path=path, guesses=guesses, label=label)

    def _classes_and_answers(self) -> tuple[tuple[str, ...], list[Answer]]:
        """Read both in one transaction, since another thread or process may be changing them."""
        with self.database.transaction(write=False):
            return self.classes, self.answers.current()

    def _keep_scale(self, stored: PixelScale) -> PixelScale:
        """Give deep images the scale that the project began with, unless `pixel_range` is set. Return that scale."""
        if not (depths := self.collection.depths.values()):
            return stored
        found, given = self.collection.scale, PixelScale.given(self.settings.pixel_range)
        self.collection = replace(self.collection, scale=given.over(stored).over(found).only(depths))
        if not given.ranges and self.collection.scale != found:
            warnings.warn(
                f"Black to white stays {self.collection.scale}, although the images now call for {found}. "
                "To change it, give `pixel_range` (--pixel-range). They are then embedded again, and the answers stay.",
                stacklevel=3,
            )
        return stored.over(found)

    def _check_classes(self, names: Sequence[str]) -> None:
        """Refuse classes that the backbone or the learner cannot take, before they are stored."""
        check_class_count(len(names))
        make_learner(self.embeddings.classes(names), self.settings)

    def _store_arguments(
        self, listed: list[str] | None, settings: dict[str, Any], table: LabelTable | None, *, overwrite: bool
    ) -> None:
        """Store the classes, the settings and the imported labels in one transaction."""
        if not (listed or table or self.database.fact("settings") != settings):
            return  # so that labels can be exported from a read-only store, and without the model
        self._check_classes(listed or self.classes)
        with self.database.transaction():
            before = self.classes
            if listed and (kept := self._classes.set_listed(listed)):
                warnings.warn(
                    f"These classes are not listed, but stay for their labels: {first_few(kept)}.", stacklevel=3
                )
            imported = table and import_table(table, self.collection, self.database, overwrite=overwrite, once=True)
            if self.database.set_fact("settings", settings) or imported or self.classes != before:
                self.questions.drop_unanswered()


def _table_choices(keywords: Mapping[str, Any]) -> TableChoices:
    if unknown := keywords.keys() - TableChoices._fields:
        raise unknown_name("keyword", min(unknown), TableChoices._fields)
    return TableChoices.of(override(BankSettings(), keywords))
