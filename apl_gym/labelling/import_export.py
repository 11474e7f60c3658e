"""Import labels from a table, matching them to a project's images and classes, and encode the exported tables."""

import contextlib
import io
import os
import posixpath
import warnings
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from apl_gym.bank.cache import key_of
from apl_gym.bank.scan import digest_of, read_image_file
from apl_gym.bank.unlabelled import ImageCollection
from apl_gym.data.archives import unpacked
from apl_gym.data.downloaded_sets import read_any_folder
from apl_gym.data.formats import lone_table
from apl_gym.data.image_search import ImageSearch
from apl_gym.data.junk import JUNK, NONE_OF_THESE, means_junk
from apl_gym.data.label_tables import NO_VALUE, label_key
from apl_gym.data.source import part_named
from apl_gym.data.table_columns import Row, TableChoices, read_labels
from apl_gym.data.table_files import read_grid
from apl_gym.errors import InputError
from apl_gym.labelling.store import NO_CLASS, SKIPPED, AnswerTable, ClassTable, Database
from apl_gym.learners.classifier import Prediction
from apl_gym.utils.text import first_few, folded, loose, readable, reading, shown, write_table

PREDICTION_HEADER = ("path", "prediction", "confidence")


class LabelTable:
    """A table of paths and labels to import. Rows without a label are ignored, so it may be filled in only in part.

    A labelled folder or archive will do for the table.

    Attributes:
        path: The file.
        key: A digest of its labels.
    """

    def __init__(self, path: Path, choices: TableChoices) -> None:
        self.path = path
        self._folder, rows, notes = _read_rows(path, choices)
        self._rows = [row for row in rows if folded(row.label)]
        self.key = key_of(sorted((shown(row.path), folded(row.label)) for row in self._rows))
        for note in notes if self._rows else [f"No row of {path.name} has a label."]:
            warnings.warn(note, stacklevel=2)

    def class_names(self) -> list[str]:
        """List the classes that the labels name, sorted."""
        spellings = {folded(row.label): readable(row.label) for row in self._rows if not NO_VALUE.fullmatch(row.label)}
        return [name for key, name in sorted(spellings.items()) if label_key(key) not in NO_CLASS]

    def labels(self, collection: ImageCollection, class_names: Sequence[str]) -> dict[str, str]:
        """Match the rows to images and classes. Rows that name no image or contradict another get a warning.

        Returns:
            The label by image id.

        Raises:
            InputError: If a label is not a class, or no row names one of the images.
        """
        known = {folded(name): name for name in (*class_names, *NO_CLASS)}
        # A class that is itself called "none of these" keeps its name.
        known = {folded(row.label): NONE_OF_THESE for row in self._rows if means_junk(row.label)} | known
        rows = [row for row in self._rows if folded(row.label) in known or not NO_VALUE.fullmatch(row.label)]
        images = _ImageFinder(collection, self._folder).images(rows, part_named(self.path.name))
        by_image: dict[str, list[Row]] = defaultdict(list)
        unmatched: list[Row] = []
        for row, image in zip(rows, images, strict=True):
            (unmatched if image is None else by_image[image]).append(row)
        if unmatched and not by_image:
            raise InputError(
                f"Cannot use the table {self.path}. None of its images is among these: {_describe_rows(unmatched)}."
            )
        found = sorted((row for rows in by_image.values() for row in rows), reverse=True)
        if unknown := {row.label: row.line for row in found if folded(row.label) not in known}:
            listed = first_few(
                [f"{label!r} in line {unknown[label]}" for label in sorted(unknown, key=unknown.__getitem__)]
            )
            raise InputError(
                f"Cannot use the table {self.path}. These labels are not classes: {listed}. "
                "Mend them, or add them to `classes` (--classes)."
            )
        if unmatched:
            self._leave_out("their images are not here, or not one image", unmatched)
        conflicting = {
            image: rows for image, rows in by_image.items() if len({known[folded(row.label)] for row in rows}) > 1
        }
        if conflicting:
            self._leave_out(
                "they give one image different labels", [row for rows in conflicting.values() for row in rows]
            )
        return {image: known[folded(rows[0].label)] for image, rows in by_image.items() if image not in conflicting}

    def _leave_out(self, reason: str, rows: list[Row]) -> None:
        warnings.warn(f"Rows of {self.path.name} are left out, because {reason}: {_describe_rows(rows)}.", stacklevel=3)


def import_table(
    table: LabelTable, collection: ImageCollection, database: Database, *, overwrite: bool, once: bool = False
) -> int:
    """Store a table's labels in one transaction, and return how many are new.

    Args:
        table: The labels.
        collection: The project's images.
        database: The project's store.
        overwrite: Whether the table replaces answers that differ. Otherwise those stay, with a warning.
        once: If the last table to overwrite had the same labels, do not overwrite again. Resuming with the same
            command then undoes no correction.
    """
    classes = ClassTable(database)
    answers = AnswerTable(database, classes)
    with database.transaction():
        current = {answer.image: answer.label for answer in answers.current() if answer.label != SKIPPED}
        # A resumed command's table may name a class that was removed since. Its images have other answers by then.
        labels = table.labels(collection, classes.names() + classes.removed())
        new = {image: label for image, label in labels.items() if label != current.get(image) and label != SKIPPED}
        names = {image: shown(collection.names[image][0]) for image in new}
        is_repeat = once and overwrite and not database.set_fact("overwritten_by", table.key)
        if (is_repeat or not overwrite) and (differing := [image for image in new if image in current]):
            listed = first_few([f"{names[image]} is {current[image]!r}, not {new.pop(image)!r}" for image in differing])
            why = "They are newer than its import." if is_repeat else "`overwrite` (--overwrite) lets the table win."
            warnings.warn(f"These answers differ from {table.path.name}, and are kept: {listed}. {why}", stacklevel=3)
        for image, label in new.items():
            answers.add(image, names[image], label, "import")
    return len(new)


def prediction_row(prediction: Prediction) -> tuple[str, str, float]:
    """Return a prediction's cells, in the order of `PREDICTION_HEADER`."""
    return shown(prediction.path or ""), prediction.label, round(prediction.confidence, 4)


def table_content(header: Iterable[str], rows: Iterable[Iterable[object]]) -> bytes:
    """Encode a table as CSV, with the byte order mark by which Excel recognises UTF-8."""
    text = io.StringIO()
    write_table(text, header, rows)
    return text.getvalue().encode("utf-8-sig")


def _read_rows(path: Path, choices: TableChoices) -> tuple[Path, list[Row], list[str]]:
    """Return the folder at which a table's paths start, its rows, and what the user should know about them."""
    if os.path.isdir(file := unpacked(path)) and not (file != path and lone_table(file)):  # noqa: PTH112 (never raises)
        source = read_any_folder(file, None, choices)
        labels = dict(enumerate(source.class_names)) | {JUNK: NONE_OF_THESE}
        pairs = (pair for each in source.listed.values() for pair in zip(each.names, each.labels.tolist(), strict=True))
        return source.root, [Row(line, name, labels[label]) for line, (name, label) in enumerate(pairs, 1)], []
    with reading(path, "table"):
        grid = read_grid(path if file == path else lone_table(file) or path, choices)
        rows, notes, *_ = read_labels(grid, choices)
    return grid.images or path.parent, rows, notes + grid.encoding_notes(path, rows)


class _ImageFinder:
    """Finds images by paths as people write them: in any letter case, from another folder, or as bare names."""

    def __init__(self, collection: ImageCollection, table_folder: Path) -> None:
        self._collection, self._table_folder = collection, table_folder
        self._exact = {shown(name): image for name, image in collection.ids.items()}
        self._alike: dict[str, set[str]] = defaultdict(set)
        for name, image in self._exact.items():
            self._alike[loose(name)].add(image)

    def images(self, rows: Sequence[Row], part: str | None) -> list[str | None]:
        """Return each row's image id, or None if it fits no image or several. `part` is what the table's name says."""
        found = [self._by_path(row.path) for row in rows]
        if None in found:
            search = ImageSearch(self._exact, self._collection.root.name if self._collection.root else "")
            searched = search.find([row._replace(path=shown(row.path)) for row in rows], part)
            found = [
                {self._exact[name] for name in names} if images is None else images
                for images, names in zip(found, searched, strict=True)
            ]
        return [min(images) if images and len(images) == 1 else None for images in found]

    def _by_path(self, typed: str) -> set[str] | None:
        """Return the images to which a path leads, or None if they must be searched for."""
        path = posixpath.normpath(shown(typed).replace("\\", "/"))
        if exact := self._exact.get(shown(typed)):
            return {exact}
        if (alike := self._alike.get(loose(path))) or not (root := self._collection.root):
            return alike
        if not os.path.isfile(file := self._table_folder / os.path.expanduser(path)):  # noqa: PTH111, PTH113 (no errors)
            return None
        inside = Path(os.path.relpath(file.parent.resolve() / file.name, root.resolve())).as_posix()
        if alike := self._alike.get(loose(inside)):
            return alike
        # A file in another folder is one of the images if it has the same content, but not if it has only the name.
        with contextlib.suppress(InputError):
            if (image := digest_of(read_image_file(file)).hex()) in self._collection.names:
                return {image}
        return set() if "/" in path else None


def _describe_rows(rows: list[Row]) -> str:
    return first_few([f"{row.path!r} in line {row.line}" for row in rows])
