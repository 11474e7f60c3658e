"""The SQLite file of a labelling project, with a class for each table and the records that they return.

An answer is never deleted, only marked as replaced or undone. The current ones have the status `standing`.
"""

import contextlib
import json
import os
import sqlite3
import threading
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from apl_gym.data.junk import NONE_OF_THESE, means_junk
from apl_gym.errors import AplError, InputError, unknown_name
from apl_gym.utils.text import folded

Guesses = tuple[tuple[str, float], ...]
"""Class names with their probabilities, the likeliest first."""

SKIPPED = "(skipped)"
NO_CLASS = (NONE_OF_THESE, SKIPPED)
"""The answers that name no class."""

BULK = "bulk"
"""The `source` of answers that were given for many images at once, which the person chose and no agent."""

NUMBER_KEYS = 10

APPLICATION_ID, VERSION = int.from_bytes(b"aplL"), 1
_WAIT_SECONDS = 20
_TABLES = """
CREATE TABLE facts (name TEXT PRIMARY KEY, json TEXT NOT NULL);
CREATE TABLE classes (
    id INTEGER PRIMARY KEY, folded TEXT NOT NULL UNIQUE, name TEXT NOT NULL,
    origin TEXT NOT NULL  -- listed, added, dropped or reserved
);
CREATE TABLE questions (
    id INTEGER PRIMARY KEY, image TEXT NOT NULL UNIQUE, batch INTEGER NOT NULL,
    guess INTEGER NOT NULL REFERENCES classes, guesses TEXT NOT NULL
);
CREATE TABLE answers (
    id INTEGER PRIMARY KEY, request TEXT NOT NULL UNIQUE, image TEXT NOT NULL, file TEXT NOT NULL,
    class INTEGER NOT NULL REFERENCES classes, source TEXT NOT NULL, replaces INTEGER REFERENCES answers,
    status TEXT NOT NULL DEFAULT 'standing',  -- or replaced, or undone
    time TEXT NOT NULL DEFAULT CURRENT_TIMESTAMP
);
CREATE UNIQUE INDEX standing_by_image ON answers (image) WHERE status = 'standing';
CREATE INDEX standing_by_class ON answers (class, image) WHERE status = 'standing';
CREATE TABLE snapshot (id INTEGER PRIMARY KEY, basis TEXT NOT NULL, examples TEXT NOT NULL, safetensors BLOB NOT NULL)
"""
_CONNECTION_SETUP = """
PRAGMA synchronous = EXTRA;
PRAGMA fullfsync = ON;  -- on macOS, a plain fsync leaves the data in the drive's cache
PRAGMA temp_store = MEMORY;
CREATE TEMP TABLE present (image TEXT PRIMARY KEY) WITHOUT ROWID;
CREATE TEMP VIEW standing AS
    SELECT answers.*, name AS label FROM answers JOIN classes ON classes.id = class
    WHERE status = 'standing' AND EXISTS (SELECT 1 FROM present WHERE present.image = answers.image);
"""
_HAS_LABELS = "EXISTS (SELECT 1 FROM answers WHERE class = classes.id AND status = 'standing')"
_IN_USE = f"(origin != 'dropped' OR {_HAS_LABELS})"
_ANSWERS = "SELECT request, image, label, source FROM standing"
_LABEL = "(SELECT label FROM standing WHERE standing.image = questions.image)"
_IN_GROUP = "(request = ? OR request BETWEEN ? AND ?)"
_PRESENT = "+image IN present"  # the plus keeps SQLite from looking up every image of the folder among the questions
_OPEN_BATCH = f"SELECT min(batch) FROM questions WHERE {_PRESENT} AND {_LABEL} IS NULL"


@dataclass(frozen=True)
class Answer:
    """A stored answer.

    Attributes:
        id: The answer's own id.
        image: The image's id.
        label: A class, "(none of these)" or "(skipped)".
        source: How it was given: "answer", "review", "import", or "bulk" for one of many at once.
    """

    id: str
    image: str
    label: str
    source: str


@dataclass(frozen=True, kw_only=True)
class Question:
    """An image to label, with the classifier's guesses.

    Attributes:
        id: The image's id. For a folder it is a digest of the file's content, so renaming does not change it.
        name: The image's path within its folder, or its name in the embedding file.
        path: The image's file, or None if that is not known.
        guesses: Up to ten classes with their probabilities, the likeliest first. "(none of these)" may be among them.
        label: The image's current answer, or None.
    """

    id: str
    name: str
    path: Path | None
    guesses: Guesses
    label: str | None = None

    @property
    def guess(self) -> str:
        """The likeliest class."""
        return self.guesses[0][0]

    @property
    def confidence(self) -> float:
        """The probability of `guess`."""
        return self.guesses[0][1]


@dataclass(frozen=True, kw_only=True)
class Progress:
    """How far the labelling has got. Copies of an image count once, and images that have left the folder not at all.

    Attributes:
        images: The number of images.
        counts: The number of labels, by class.
        none_of_these: The number of images that are in no class.
        skipped: The number of skipped images.
        guessed: The number of labelled images for which a guess was stored before the answer.
        guessed_right: How many of those guesses were right.
    """

    images: int
    counts: dict[str, int]
    none_of_these: int
    skipped: int
    guessed: int
    guessed_right: int

    @property
    def labelled(self) -> int:
        """The number of images that have a class."""
        return sum(self.counts.values())

    @property
    def left(self) -> int:
        """The number of images without any answer."""
        return self.images - self.labelled - self.none_of_these - self.skipped


class StoreError(AplError):
    """The file cannot be read or written now. Nothing was changed."""


class Database:
    """A connection to a project's store, which threads may share, while other processes use the same file.

    It keeps SQLite's plain journal, so at rest the store is one file.

    Args:
        file: The store, which is created if need be. With None it is kept in memory.

    Raises:
        InputError: If the file is another program's database, or has a later format.
        StoreError: If it cannot be opened.
    """

    def __init__(self, file: Path | None) -> None:
        self.file = file
        self._lock = threading.RLock()
        with self._store_errors():
            if file is not None:
                Path(file).parent.mkdir(parents=True, exist_ok=True)
            self._connection = sqlite3.connect(
                file or ":memory:", _WAIT_SECONDS, isolation_level=None, check_same_thread=False
            )
        if not self.execute("SELECT 1 FROM sqlite_master"):
            self._create()
        if self.value("PRAGMA application_id") != APPLICATION_ID:
            raise InputError(f"{file} is a database, but holds no labels from `apl label`. Give another --store.")
        if (version := self.value("PRAGMA user_version")) != VERSION:
            raise InputError(f"{file} has format version {version}, which needs a later apl-gym.")
        with self._store_errors():
            self._connection.executescript(_CONNECTION_SETUP)

    @property
    def is_writable(self) -> bool:
        """Whether the file and its folder, where the journal goes, can be written."""
        return self.file is None or all(os.access(path, os.W_OK) for path in (self.file, self.file.parent))

    def execute(self, sql: str, *values: object) -> list[Any]:
        """Run one statement with `values` for its placeholders, and return all its rows."""
        with self._lock, self._store_errors():
            return self._connection.execute(sql, values).fetchall()

    def value(self, sql: str, *values: object) -> Any:
        """Run a query, and return the first column of its first row, or None if it has no row."""
        return next((row[0] for row in self.execute(sql, *values)), None)

    @contextlib.contextmanager
    def transaction(self, *, write: bool = True) -> Iterator[None]:
        """Make a block atomic, and on disk when it ends. A nested transaction is part of the outer one."""
        with self._lock, self._store_errors():
            if self._connection.in_transaction:
                yield
                return
            self._connection.execute("BEGIN IMMEDIATE" if write else "BEGIN")
            with self._connection:
                yield

    def set_present(self, images: Iterable[str]) -> None:
        """Name the images that are in the folder now. The view `standing` has the answers for these only."""
        with self.transaction(write=False):
            self._connection.executemany("INSERT INTO present VALUES (?)", zip(images))

    def set_absent(self, images: Iterable[str]) -> None:
        """Take back some of `set_present`'s images. Their answers stay in the file."""
        with self.transaction(write=False):
            self._connection.executemany("DELETE FROM present WHERE image = ?", zip(images))

    def asked_or_answered(self) -> list[str]:
        """List the present images that have a question or an answer."""
        rows = self.execute(f"SELECT image FROM questions WHERE {_PRESENT} UNION SELECT image FROM standing")
        return [image for (image,) in rows]

    def fact(self, name: str) -> Any:
        """Read a stored JSON value, such as the project's "settings", or None if there is none."""
        return json.loads(self.value("SELECT json FROM facts WHERE name = ?", name) or "null")

    def set_fact(self, name: str, value: object) -> bool:
        """Store a JSON value, and return whether that changed it."""
        if is_new := self.fact(name) != value:
            self.execute("INSERT OR REPLACE INTO facts VALUES (?, ?)", name, json.dumps(value))
        return is_new

    def close(self) -> None:
        """Close the connection."""
        with self._lock:
            self._connection.close()

    def _create(self) -> None:
        with self.transaction():
            if self.execute("SELECT 1 FROM sqlite_master"):  # another process was first
                return
            for statement in _TABLES.split(";"):
                self.execute(statement)
            for name in NO_CLASS:
                self.execute("INSERT INTO classes VALUES (NULL, ?, ?, 'reserved')", name, name)
            self.set_fact("id", uuid.uuid4().hex)
            self.execute(f"PRAGMA application_id = {APPLICATION_ID}")
            self.execute(f"PRAGMA user_version = {VERSION}")

    @contextlib.contextmanager
    def _store_errors(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.OperationalError, OSError) as error:
            raise StoreError(
                f"Cannot keep the answers in {self.file}: {error}. If the folder has moved, start again with its new "
                "path. If it is read-only or full, give `store` (--store) a file somewhere else."
            ) from error
        except sqlite3.DatabaseError as error:
            raise StoreError(f"Cannot use {self.file}: {str(error).rstrip('.')}. It is left as it is.") from error


class ClassTable:
    """A project's classes. One that has labels stays in use, even if it is no longer listed."""

    def __init__(self, database: Database) -> None:
        self._db = database

    def names(self) -> tuple[str, ...]:
        """List the classes in use, in the order in which they were first named."""
        rows = self._db.execute(f"SELECT name FROM classes WHERE origin != 'reserved' AND {_IN_USE} ORDER BY id")
        return tuple(name for (name,) in rows)

    def id_of(self, label: object) -> int:
        """Return the row id of a class or of an answer in `NO_CLASS`. Any other label raises `InputError`."""
        typed = folded(label) if isinstance(label, str) else ""
        is_text = typed.encode(errors="ignore").decode() == typed
        if is_text and (number := self._db.value(f"SELECT id FROM classes WHERE folded = ? AND {_IN_USE}", typed)):
            return number
        names = self.names()
        raise unknown_name("class", str(label), names) if len(names) <= 30 else InputError(f"Unknown class {label!r}.")

    def removed(self) -> tuple[str, ...]:
        """List the listed classes that were removed since, and that `set_listed` therefore passes over."""
        in_use = set(map(folded, self.names()))
        return tuple(name for name in self._db.fact("removed") or () if folded(name) not in in_use)

    def keys(self) -> list[str | None]:
        """List the class of each number key, or None for a free key. A class keeps its key while it is in use.

        The list is empty in a project that began with more classes than there are keys.
        """
        with self._db.transaction(write=False):
            names, stored = self.names(), self._db.fact("keys")
        if stored is None:
            return list(names) if len(names) <= NUMBER_KEYS else []
        by_key = {folded(name): name for name in names}
        return [name and by_key.get(folded(name)) for name in stored]

    def set_listed(self, names: Sequence[str]) -> list[str]:
        """Replace the listed classes, and return those that are no longer listed but stay for their labels.

        A class that was removed stays so for as long as it is listed, so that the same command can resume.
        """
        with self._db.transaction():
            before, keys, removed = self.names(), self.keys(), set(map(folded, self.removed()))
            self._db.execute("UPDATE classes SET origin = 'dropped' WHERE origin = 'listed'")
            if len({*map(folded, (*names, *self.names()))} - removed) < 2:
                removed = set()
            for name in names:
                if folded(name) not in removed:
                    self._put(name, "listed")
            if self._db.fact("removed"):
                listed = set(map(folded, names))
                self._db.set_fact("removed", [name for name in self._db.fact("removed") if folded(name) in listed])
            if self.names() != before:
                self._hand_out_keys(before, keys)
                if not any(self.keys()):  # other classes altogether, so no habit is left to keep
                    self._db.set_fact("keys", None)
            rows = self._db.execute(f"SELECT name FROM classes WHERE origin = 'dropped' AND {_HAS_LABELS}")
        return [name for (name,) in rows]

    def add(self, name: str) -> None:
        """Add a class that a later `set_listed` does not drop."""
        with self._db.transaction():
            if folded(name) not in map(folded, before := self.names()):
                keys = self.keys()
                self._put(name, "added")
                self._hand_out_keys(before, keys)

    def remove(self, name: str) -> bool:
        """Remove a class that has no labels, and return whether there was such a class."""
        with self._db.transaction():
            if folded(name) not in map(folded, names := self.names()):
                return False
            if self._db.value(f"SELECT {_HAS_LABELS} FROM classes WHERE folded = ?", folded(name)):
                raise InputError(f"The class {name!r} has labels, so it stays. Give those images another class first.")
            if len(names) <= 2:
                raise InputError("At least two classes are needed. Add another first.")
            self._db.set_fact("keys", self.keys())
            if self._db.value("SELECT origin = 'listed' FROM classes WHERE folded = ?", folded(name)):
                self._db.set_fact("removed", [*(self._db.fact("removed") or ()), name])
            self._db.execute("UPDATE classes SET origin = 'dropped' WHERE folded = ?", folded(name))
        return True

    def _hand_out_keys(self, before: Sequence[str], keys: list[str | None]) -> None:
        """Store the keys from before a change of the classes, and give the free ones to the new classes."""
        self._db.set_fact("keys", keys)
        if any(keys := self.keys()):
            known = set(map(folded, before))
            new = (name for name in self.names() if folded(name) not in known)
            keys += [None] * (NUMBER_KEYS - len(keys))
            self._db.set_fact("keys", [name or next(new, None) for name in keys])

    def _put(self, name: str, origin: str) -> None:
        # A table's "none of these" is read as junk too. A project that has such a class already keeps it.
        is_new = not self._db.execute("SELECT 1 FROM classes WHERE folded = ?", folded(name))
        if folded(name) in NO_CLASS or (is_new and means_junk(name)):
            raise InputError(f"{name!r} is an answer of its own, and cannot be a class.")
        self._db.execute(
            "INSERT INTO classes VALUES (NULL, ?, ?, ?) "
            "ON CONFLICT (folded) DO UPDATE SET name = excluded.name, origin = excluded.origin",
            *(folded(name), name, origin),
        )


class AnswerTable:
    """A project's answers. An image has at most one current answer."""

    def __init__(self, database: Database, classes: ClassTable) -> None:
        self._db, self._classes = database, classes

    def current(self) -> list[Answer]:
        """List the current answers for the images that are present, oldest first."""
        return [Answer(*row) for row in self._db.execute(f"{_ANSWERS} ORDER BY id")]

    def label_of(self, image: str) -> str | None:
        """Return an image's current answer, or None."""
        return self._db.value("SELECT label FROM standing WHERE image = ?", image)

    def with_label(self, label: str) -> list[str]:
        """List the images whose current answer is a class or one of `NO_CLASS`, the latest first."""
        rows = self._db.execute(
            "SELECT image FROM standing WHERE class = ? ORDER BY id DESC", self._classes.id_of(label)
        )
        return [image for (image,) in rows]

    def reviewed(self) -> set[str]:
        """Return the images whose current label was kept or given after a second look."""
        rows = self._db.execute(
            "SELECT image FROM standing WHERE (image, class) IN "
            "(SELECT image, class FROM answers WHERE source = 'review' AND status != 'undone')"
        )
        return {image for (image,) in rows}

    def has(self, request: str) -> bool:
        """Return whether an answer or a group of answers with this id was ever stored, even if it has been undone."""
        return bool(self._db.execute(f"SELECT 1 FROM answers WHERE {_IN_GROUP} LIMIT 1", *_group_bounds(request)))

    def add(self, image: str, file: str, label: str, source: str, request: str | None = None) -> None:
        """Store an answer, in place of the image's current one.

        Args:
            image: The image's id.
            file: Its name, which is only for someone who reads the database.
            label: A class, or one of `NO_CLASS`.
            source: As in `Answer`.
            request: The answer's id; by default a new one.
        """
        with self._db.transaction():
            number = self._classes.id_of(label)
            earlier = self._db.value("SELECT id FROM answers WHERE image = ? AND status = 'standing'", image)
            self._db.execute("UPDATE answers SET status = 'replaced' WHERE id = ?", earlier)
            self._db.execute(
                "INSERT INTO answers (request, image, file, class, source, replaces) VALUES (?, ?, ?, ?, ?, ?)",
                *(request or uuid.uuid4().hex, image, file, number, source, earlier),
            )

    def add_many(self, files: Mapping[str, str], label: str, request: str | None = None) -> None:
        """Store one answer for many images, given as names by id, as a group that is stored and undone as a whole."""
        group = request or uuid.uuid4().hex
        with self._db.transaction():
            for number, (image, file) in enumerate(files.items()):
                self.add(image, file, label, BULK, f"{group}/{number}")

    def last(self) -> Answer | None:
        """Return the answer that undo would take back, or None. Undo stops at an import."""
        rows = self._db.execute(f"{_ANSWERS} ORDER BY id DESC LIMIT 1")
        return Answer(*rows[0]) if rows and rows[0][-1] != "import" else None

    def undo(self, request: str) -> int:
        """Take back the answer with this id, or its whole group, and restore those that were replaced.

        A question joins the open batch if that is another, as after `unskip`, so that it can be answered again at once.

        Returns:
            How many answers were taken back. One that has been replaced or undone since is left as it is.
        """
        with self._db.transaction():
            # The plus keeps SQLite to the index of ids.
            rows = self._db.execute(
                f"SELECT id, replaces, image, source FROM answers WHERE {_IN_GROUP} AND +status = 'standing'",
                *_group_bounds(request),
            )
            for number, earlier, image, source in rows:
                self._db.execute("UPDATE answers SET status = 'undone' WHERE id = ?", number)
                self._db.execute("UPDATE answers SET status = 'standing' WHERE id = ?", earlier)
                if source == "answer" and (batch := self._db.value(_OPEN_BATCH)) is not None:
                    self._db.execute("UPDATE questions SET batch = ? WHERE image = ?", batch, image)
        return len(rows)

    def unskip(self) -> None:
        """Undo every skip, and make those questions a batch that comes before all others."""
        with self._db.transaction():
            skipped = "(SELECT {} FROM standing WHERE label = ?)"
            first = self._db.value("SELECT min(coalesce(min(batch), 0), 0) - 1 FROM questions")
            self._db.execute(f"UPDATE questions SET batch = ? WHERE image IN {skipped.format('image')}", first, SKIPPED)
            self._db.execute(f"UPDATE answers SET status = 'undone' WHERE id IN {skipped.format('id')}", SKIPPED)

    def count_absent(self) -> int:
        """Count the answers whose images have left the folder."""
        return self._db.value("SELECT count(*) FROM answers WHERE status = 'standing' AND image NOT IN present")

    def progress(self, images: int) -> Progress:
        """Count the current answers of a project that has `images` images."""
        with self._db.transaction(write=False):
            names = self._classes.names()
            counts = dict(self._db.execute("SELECT label, count(*) FROM standing GROUP BY class"))
            [(guessed, right)] = self._db.execute(
                "SELECT count(*), total(guess = class) FROM questions CROSS JOIN standing USING (image) "
                "WHERE source NOT IN ('import', ?) AND label NOT IN (?, ?)",
                *(BULK, *NO_CLASS),
            )
        return Progress(
            images=images,
            counts={name: counts.get(name, 0) for name in names},
            none_of_these=counts.get(NONE_OF_THESE, 0),
            skipped=counts.get(SKIPPED, 0),
            guessed=guessed,
            guessed_right=int(right),
        )


class QuestionTable:
    """The questions that were asked, in numbered batches, with the guesses that were made at the time.

    A batch of skipped questions that were brought back has a negative number.
    """

    def __init__(self, database: Database, classes: ClassTable) -> None:
        self._db, self._classes = database, classes

    def count_batches(self) -> int:
        """Return the number of the latest batch, or 0."""
        return self._db.value("SELECT coalesce(max(batch), 0) FROM questions WHERE batch > 0")

    def open_batch(self) -> int | None:
        """Find the earliest batch that lacks an answer, if any. Undo thus leads back through the batches."""
        return self._db.value(_OPEN_BATCH)

    def batch(self, number: int | None) -> list[tuple[str, Guesses, str | None]]:
        """List each image of a batch with its guesses, less any class that was removed, and its answer."""
        with self._db.transaction(write=False):
            names = self._classes.names()
            rows = self._db.execute(
                f"SELECT image, guesses, {_LABEL} FROM questions WHERE batch = ? AND {_PRESENT} ORDER BY id", number
            )
        return [(image, _guesses_among(json.loads(guesses), names), label) for image, guesses, label in rows]

    def add_batch(self, guesses: Mapping[str, Guesses]) -> None:
        """Store a batch, given as guesses by image id, unless another was opened while it was being chosen."""
        with self._db.transaction():
            if self.open_batch() is not None:
                return
            number, names = self.count_batches() + 1, {*self._classes.names(), NONE_OF_THESE}
            for image, best in guesses.items():
                if best[0][0] in names and not self._db.execute("SELECT 1 FROM standing WHERE image = ?", image):
                    self._db.execute(
                        "INSERT OR REPLACE INTO questions VALUES (NULL, ?, ?, ?, ?)",
                        *(image, number, self._classes.id_of(best[0][0]), json.dumps(best)),
                    )

    def drop_unanswered(self) -> None:
        """Delete the questions that never had an answer, when their guesses are out of date."""
        self._db.execute("DELETE FROM questions WHERE image NOT IN (SELECT image FROM answers)")


class SnapshotTable:
    """The learner's snapshot from its latest fit, as the bytes of a safetensors file."""

    def __init__(self, database: Database) -> None:
        self._db = database

    def load(self, setup_key: str) -> tuple[str, bytes] | None:
        """Return the key of the answers and the snapshot, if one is stored for these settings, seed and classes."""
        return next(
            iter(self._db.execute("SELECT examples, safetensors FROM snapshot WHERE basis = ?", setup_key)), None
        )

    def save(self, setup_key: str, answers_key: str, content: bytes) -> None:
        """Replace the snapshot. A read-only store is left as it is."""
        if self._db.is_writable:
            self._db.execute("INSERT OR REPLACE INTO snapshot VALUES (1, ?, ?, ?)", setup_key, answers_key, content)


def _group_bounds(request: str) -> tuple[str, str, str]:
    """Give the values of `_IN_GROUP`. A group's answers have the ids "ID/0", "ID/1" and so on, and ":" follows "9"."""
    group = request.partition("/")[0]
    return group, f"{group}/", f"{group}/:"


def _guesses_among(guesses: Iterable[tuple[str, float]], names: tuple[str, ...]) -> Guesses:
    kept = tuple((name, share) for name, share in guesses if name in names or name == NONE_OF_THESE)
    return kept or ((names[0], 0.0),)
