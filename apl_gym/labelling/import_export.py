"""Labels from a table, matched to a project's images and classes.

The files that a project is taken away in.
"""

import io
import itertools
import os
import posixpath
import warnings
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from apl_gym.bank.cache import key_of
from apl_gym.bank.unlabelled import Collection
from apl_gym.data.label_tables import NO_VALUE, Row, read_rows
from apl_gym.errors import InputError
from apl_gym.labelling.store import NO_CLASS, SKIPPED, Answers, ClassTable, Database
from apl_gym.learners.classifier import MODEL_NAME, Classifier, Prediction
from apl_gym.utils.files import write_whole
from apl_gym.utils.text import first_few, folded, loose, readable, shown, write_table


class LabelTable:
    """Rows without a label are passed over, so a table may be filled in only in part."""

    def __init__(self, path: Path) -> None:
        self.path = path
        rows, notes = read_rows(path)
        self._rows = [row for row in rows if folded(row.label)]
        self.key = key_of(sorted((shown(row.path), folded(row.label)) for row in self._rows))
        for note in notes if self._rows else [f"No row of {path.name} has a label."]:
            warnings.warn(note, stacklevel=2)

    def class_names(self) -> list[str]:
        spellings = {folded(row.label): readable(row.label) for row in self._rows if not NO_VALUE.fullmatch(row.label)}
        return [name for key, name in sorted(spellings.items()) if key not in NO_CLASS]

    def labels(self, collection: Collection, class_names: Sequence[str]) -> dict[str, str]:
        """By image id."""
        known = {folded(name): name for name in (*class_names, *NO_CLASS)}
        rows = [row for row in self._rows if folded(row.label) in known or not NO_VALUE.fullmatch(row.label)]
        finder = _Finder(collection, self.path.parent)
        by_image: dict[str, list[Row]] = defaultdict(list)
        lost: list[Row] = []
        for row in rows:
            image = finder.image(row.path)
            (lost if image is None else by_image[image]).append(row)
        if lost and not by_image:
            raise InputError(f"Cannot use the table {self.path}. None of its images is among these: {_lines(lost)}.")
        found = sorted((row for rows in by_image.values() for row in rows), reverse=True)
        if unknown := {row.label: row.line for row in found if folded(row.label) not in known}:
            listed = first_few(
                [f"{label!r} in line {unknown[label]}" for label in sorted(unknown, key=unknown.__getitem__)]
            )
            raise InputError(
                f"Cannot use the table {self.path}. These labels are not classes: {listed}. "
                "Mend them, or add them to `classes` (--classes)."
            )
        if lost:
            self._leave_out("their images are not here, or not one image", lost)
        torn = {image: rows for image, rows in by_image.items() if len({folded(row.label) for row in rows}) > 1}
        if torn:
            self._leave_out("they give one image different labels", [row for rows in torn.values() for row in rows])
        return {image: known[folded(rows[0].label)] for image, rows in by_image.items() if image not in torn}

    def _leave_out(self, reason: str, rows: list[Row]) -> None:
        warnings.warn(f"Rows of {self.path.name} are left out, because {reason}: {_lines(rows)}.", stacklevel=3)


def import_table(
    table: LabelTable, collection: Collection, database: Database, *, overwrite: bool, once: bool = False
) -> int:
    """An answer that is there already wins, unless `overwrite`.

    With `once`, the same labels do not overwrite twice running, so the same command again undoes no correction.
    """
    classes = ClassTable(database)
    answers = Answers(database, classes)
    with database.transaction():
        standing = {answer.image: answer.label for answer in answers.standing() if answer.label != SKIPPED}
        labels = table.labels(collection, classes.names())
        new = {image: label for image, label in labels.items() if label != standing.get(image) and label != SKIPPED}
        names = {image: shown(collection.names[image][0]) for image in new}
        is_repeat = once and overwrite and not database.set_fact("overwritten_by", table.key)
        if (is_repeat or not overwrite) and (differing := [image for image in new if image in standing]):
            listed = first_few(
                [f"{names[image]} is {standing[image]!r}, not {new.pop(image)!r}" for image in differing]
            )
            why = "They are newer than its import." if is_repeat else "`overwrite` (--overwrite) lets the table win."
            warnings.warn(f"These answers differ from {table.path.name}, and are kept: {listed}. {why}", stacklevel=3)
        for image, label in new.items():
            answers.add(image, names[image], label, "import")
    return len(new)


def _lines(rows: list[Row]) -> str:
    return first_few([f"{row.path!r} in line {row.line}" for row in rows])


class _Finder:
    """From a path as a table has it to an image's id."""

    def __init__(self, collection: Collection, table_folder: Path) -> None:
        self._root, self._table_folder = collection.root, table_folder
        self._exact = {shown(name): image for name, image in collection.ids.items()}
        self._alike: dict[str, set[str]] = defaultdict(set)
        self._bare: dict[str, set[str]] = defaultdict(set)
        for name, image in self._exact.items():
            self._alike[loose(name)].add(image)
            self._bare[loose(posixpath.basename(name))].add(image)
            self._bare[loose(posixpath.splitext(posixpath.basename(name))[0])].add(image)

    def image(self, typed: str) -> str | None:
        if exact := self._exact.get(shown(typed)):
            return exact
        path = posixpath.normpath(shown(typed).replace("\\", "/"))
        found = (
            self._alike.get(loose(path)) or self._alike.get(loose(self._inside(path))) or self._bare.get(loose(path))
        )
        return next(iter(found)) if found and len(found) == 1 else None

    def _inside(self, path: str) -> str:
        """The part after the images' folder, which may have moved since the table was written."""
        if self._root is None:
            return path
        place = self._table_folder / os.path.expanduser(path)  # noqa: PTH111 (never raises)
        if os.path.exists(place):  # noqa: PTH110 (never raises)
            return Path(os.path.relpath(place.parent.resolve() / place.name, self._root.resolve())).as_posix()
        return loose(f"/{path}").partition(loose(f"/{self._root.name}/"))[2]


PREDICTION_HEADER = ("path", "prediction", "confidence")


def prediction_row(prediction: Prediction) -> tuple[str, str, float]:
    return shown(prediction.path or ""), prediction.label, round(prediction.confidence, 4)


def table_content(header: Iterable[str], rows: Iterable[Iterable[object]]) -> bytes:
    """With the mark by which Excel knows UTF-8."""
    text = io.StringIO()
    write_table(text, header, rows)
    return text.getvalue().encode("utf-8-sig")


def write_labels(folder: Path, labels: Mapping[str, str]) -> list[Path]:
    """The file, and the earlier one if that differed: it may hold someone's edits, so it is moved aside."""
    file, earlier = folder / "labels.csv", []
    content = table_content(("path", "label"), ((shown(name), label) for name, label in labels.items()))
    try:
        if file.is_file() and file.read_bytes() != content:
            names = (folder / f"labels-{number}.csv" for number in itertools.count(1))
            earlier.append(file.rename(next(name for name in names if not name.exists())))
    except OSError as error:
        raise InputError(f"Cannot write {file}: {error.strerror}.") from None
    write_whole(file, content)
    return [file, *earlier]


def write_model(
    folder: Path, classifier: Classifier, predictions: Iterable[Prediction], labels: Mapping[str, str]
) -> list[Path]:
    table, model = folder / "predictions.csv", folder / MODEL_NAME
    rows = ((*prediction_row(each), labels.get(each.path or "", "")) for each in predictions)
    write_whole(table, table_content((*PREDICTION_HEADER, "label"), rows))
    classifier.save(model)
    return [table, model]
