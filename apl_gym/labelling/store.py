"""What a labelling project hands out.

The SQLite file of a labelling project. Rows of `answers` are never deleted, only marked.

A project's classes. One that has labels stays, whatever the list says.

A project's answers. An image has at most one that stands.

The questions that were put, with the guesses that were made then.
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

from apl_gym.errors import AplError, InputError, unknown_name
from apl_gym.utils.text import folded

NONE_OF_THESE = "(none of these)"
SKIPPED = "(skipped)"
NO_CLASS = (NONE_OF_THESE, SKIPPED)


@dataclass(frozen=True)
class Answer:
    id: str
    image: str
    label: str  # a class, `NONE_OF_THESE` or `SKIPPED`
    source: str  # "answer", "review" or "import"


@dataclass(frozen=True, kw_only=True)
class Question:
    """An image to look at."""

    id: str  # follows the content, so it outlasts a new name
    name: str
    path: Path | None
    guesses: tuple[tuple[str, float], ...]  # classes with their probabilities, the likeliest first
    label: str | None = None  # the answer that it has now

    @property
    def guess(self) -> str:
        return self.guesses[0][0]

    @property
    def confidence(self) -> float:
        return self.guesses[0][1]


@dataclass(frozen=True, kw_only=True)
class Progress:
    """Copies of an image count once, and images that have left the folder not at all."""

    images: int
    counts: dict[str, int]  # labels by class
    none_of_these: int
    skipped: int
    guessed: int  # labelled images for which a guess was on record before the answer
    guessed_right: int

    @property
    def labelled(self) -> int:
        return sum(self.counts.values())

    @property
    def left(self) -> int:
        return self.images - self.labelled - self.none_of_these - self.skipped


APPLICATION, VERSION = int.from_bytes(b"aplL"), 1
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
_THIS_PROCESS = """
PRAGMA synchronous = EXTRA;
PRAGMA temp_store = MEMORY;
CREATE TEMP TABLE present (image TEXT PRIMARY KEY) WITHOUT ROWID;
CREATE TEMP VIEW standing AS
    SELECT answers.*, name AS label FROM answers JOIN classes ON classes.id = class
    WHERE status = 'standing' AND EXISTS (SELECT 1 FROM present WHERE present.image = answers.image);
"""


class StoreError(AplError):
    """The file cannot be read or written now. Nothing was changed."""


class Database:
    """Threads and processes may share it. It keeps SQLite's plain journal, so at rest it is one file."""

    def __init__(self, file: Path | None) -> None:
        self.file = file
        self._lock = threading.RLock()
        with self._faults():
            if file is not None:
                Path(file).parent.mkdir(parents=True, exist_ok=True)
            self._connection = sqlite3.connect(
                file or ":memory:", _WAIT_SECONDS, isolation_level=None, check_same_thread=False
            )
        if not self.rows("SELECT 1 FROM sqlite_master"):
            self._create()
        if self.value("PRAGMA application_id") != APPLICATION:
            raise InputError(f"{file} is a database, but holds no labels from `apl label`. Give another --store.")
        if (version := self.value("PRAGMA user_version")) != VERSION:
            raise InputError(f"{file} has format version {version}, which needs a later apl-gym.")
        with self._faults():
            self._connection.executescript(_THIS_PROCESS)

    @property
    def is_writable(self) -> bool:
        return self.file is None or all(os.access(path, os.W_OK) for path in (self.file, self.file.parent))

    def rows(self, sql: str, *values: object) -> list[Any]:
        with self._lock, self._faults():
            return self._connection.execute(sql, values).fetchall()

    def value(self, sql: str, *values: object) -> Any:
        """The first row's first, or None."""
        return next((row[0] for row in self.rows(sql, *values)), None)

    @contextlib.contextmanager
    def transaction(self, *, write: bool = True) -> Iterator[None]:
        """All or nothing, and on the disk when it ends. One inside another is part of it."""
        with self._lock, self._faults():
            if self._connection.in_transaction:
                yield
                return
            self._connection.execute("BEGIN IMMEDIATE" if write else "BEGIN")
            with self._connection:
                yield

    def set_present(self, images: Iterable[str]) -> None:
        """The view `standing` holds the answers for these images only."""
        with self.transaction(write=False):
            self._connection.executemany("INSERT INTO present VALUES (?)", zip(images))

    def fact(self, name: str) -> Any:
        return json.loads(self.value("SELECT json FROM facts WHERE name = ?", name) or "null")

    def set_fact(self, name: str, value: object) -> bool:
        """Whether that changed it."""
        if is_new := self.fact(name) != value:
            self.rows("INSERT OR REPLACE INTO facts VALUES (?, ?)", name, json.dumps(value))
        return is_new

    def close(self) -> None:
        with self._lock:
            self._connection.close()

    def _create(self) -> None:
        with self.transaction():
            if self.rows("SELECT 1 FROM sqlite_master"):  # another process was first
                return
            for statement in _TABLES.split(";"):
                self.rows(statement)
            for name in NO_CLASS:
                self.rows("INSERT INTO classes VALUES (NULL, ?, ?, 'reserved')", name, name)
            self.set_fact("id", uuid.uuid4().hex)
            self.rows(f"PRAGMA application_id = {APPLICATION}")
            self.rows(f"PRAGMA user_version = {VERSION}")

    @contextlib.contextmanager
    def _faults(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.OperationalError, OSError) as error:
            raise StoreError(
                f"Cannot keep the answers in {self.file}: {error}. If the folder has moved, start again with its new "
                "path. If it is read-only or full, give `store` (--store) a file somewhere else."
            ) from error
        except sqlite3.DatabaseError as error:
            raise StoreError(f"Cannot use {self.file}: {error}. It is left as it is.") from error


_HAS_LABELS = "EXISTS (SELECT 1 FROM answers WHERE class = classes.id AND status = 'standing')"
_IN_USE = f"(origin != 'dropped' OR {_HAS_LABELS})"


class ClassTable:
    def __init__(self, database: Database) -> None:
        self._db = database

    def names(self) -> tuple[str, ...]:
        rows = self._db.rows(f"SELECT name FROM classes WHERE origin != 'reserved' AND {_IN_USE} ORDER BY id")
        return tuple(name for (name,) in rows)

    def number(self, label: object) -> int:
        """The id of a class, or of one of the answers that name none."""
        typed = folded(label) if isinstance(label, str) else ""
        is_text = typed.encode(errors="ignore").decode() == typed
        if is_text and (number := self._db.value(f"SELECT id FROM classes WHERE folded = ? AND {_IN_USE}", typed)):
            return number
        names = self.names()
        raise unknown_name("class", str(label), names) if len(names) <= 30 else InputError(f"Unknown class {label!r}.")

    def relist(self, names: Sequence[str]) -> list[str]:
        """Make these the listed classes. Gives those that are not listed any more, but stay for their labels."""
        with self._db.transaction():
            self._db.rows("UPDATE classes SET origin = 'dropped' WHERE origin = 'listed'")
            for name in names:
                self._put(name, "listed")
            rows = self._db.rows(f"SELECT name FROM classes WHERE origin = 'dropped' AND {_HAS_LABELS}")
        return [name for (name,) in rows]

    def add(self, name: str) -> None:
        with self._db.transaction():
            if folded(name) not in map(folded, self.names()):
                self._put(name, "added")

    def remove(self, name: str) -> bool:
        """Whether there was such a class."""
        with self._db.transaction():
            if folded(name) not in map(folded, names := self.names()):
                return False
            if self._db.value(f"SELECT {_HAS_LABELS} FROM classes WHERE folded = ?", folded(name)):
                raise InputError(f"The class {name!r} has labels, so it stays. Give those images another class first.")
            if len(names) <= 2:
                raise InputError("At least two classes are needed. Add another first.")
            self._db.rows("UPDATE classes SET origin = 'dropped' WHERE folded = ?", folded(name))
        return True

    def _put(self, name: str, origin: str) -> None:
        if folded(name) in NO_CLASS:
            raise InputError(f"{name!r} is an answer of its own, and cannot be a class.")
        self._db.rows(
            "INSERT INTO classes VALUES (NULL, ?, ?, ?) "
            "ON CONFLICT (folded) DO UPDATE SET name = excluded.name, origin = excluded.origin",
            *(folded(name), name, origin),
        )


_ANSWERS = "SELECT request, image, label, source FROM standing"


class Answers:
    def __init__(self, database: Database, classes: ClassTable) -> None:
        self._db, self._classes = database, classes

    def standing(self) -> list[Answer]:
        """In the order given."""
        return [Answer(*row) for row in self._db.rows(f"{_ANSWERS} ORDER BY id")]

    def label_of(self, image: str) -> str | None:
        return self._db.value("SELECT label FROM standing WHERE image = ?", image)

    def has(self, request: str) -> bool:
        return bool(self._db.rows("SELECT 1 FROM answers WHERE request = ?", request))

    def add(self, image: str, file: str, label: str, source: str, request: str | None = None) -> None:
        """`file` is only for whoever reads the database. `request` becomes the answer's id."""
        with self._db.transaction():
            number = self._classes.number(label)
            earlier = self._db.value("SELECT id FROM answers WHERE image = ? AND status = 'standing'", image)
            self._db.rows("UPDATE answers SET status = 'replaced' WHERE id = ?", earlier)
            self._db.rows(
                "INSERT INTO answers (request, image, file, class, source, replaces) VALUES (?, ?, ?, ?, ?, ?)",
                *(request or uuid.uuid4().hex, image, file, number, source, earlier),
            )

    def last(self) -> Answer | None:
        """The one that undo would take back. Undo stops at an import."""
        rows = self._db.rows(f"{_ANSWERS} ORDER BY id DESC LIMIT 1")
        return Answer(*rows[0]) if rows and rows[0][-1] != "import" else None

    def undo(self, request: str) -> None:
        """The answer that it replaced stands again. Doing it twice changes nothing more."""
        with self._db.transaction():
            for number, earlier in self._db.rows("SELECT id, replaces FROM standing WHERE request = ?", request):
                self._db.rows("UPDATE answers SET status = 'undone' WHERE id = ?", number)
                self._db.rows("UPDATE answers SET status = 'standing' WHERE id = ?", earlier)

    def unskip(self) -> None:
        with self._db.transaction():
            skipped = "(SELECT {} FROM standing WHERE label = ?)"
            self._db.rows(f"DELETE FROM questions WHERE image IN {skipped.format('image')}", SKIPPED)
            self._db.rows(f"UPDATE answers SET status = 'undone' WHERE id IN {skipped.format('id')}", SKIPPED)

    def absent(self) -> int:
        """Answers whose images have left the folder."""
        return self._db.value("SELECT count(*) FROM answers WHERE status = 'standing' AND image NOT IN present")

    def progress(self, images: int) -> Progress:
        with self._db.transaction(write=False):
            names = self._classes.names()
            counts = dict(self._db.rows("SELECT label, count(*) FROM standing GROUP BY class"))
            [(guessed, right)] = self._db.rows(
                "SELECT count(*), total(guess = class) FROM questions CROSS JOIN standing USING (image) "
                "WHERE source != 'import' AND label NOT IN (?, ?)",
                *NO_CLASS,
            )
        return Progress(
            images=images,
            counts={name: counts.get(name, 0) for name in names},
            none_of_these=counts.get(NONE_OF_THESE, 0),
            skipped=counts.get(SKIPPED, 0),
            guessed=guessed,
            guessed_right=int(right),
        )


Guesses = tuple[tuple[str, float], ...]

_LABEL = "(SELECT label FROM standing WHERE standing.image = questions.image)"
_PRESENT = "image IN present"


class Batches:
    def __init__(self, database: Database, classes: ClassTable) -> None:
        self._db, self._classes = database, classes

    def count(self) -> int:
        return self._db.value("SELECT coalesce(max(batch), 0) FROM questions")

    def open_number(self) -> int | None:
        """The earliest batch that lacks an answer, so that undo leads back through the batches."""
        return self._db.value(f"SELECT min(batch) FROM questions WHERE +{_PRESENT} AND {_LABEL} IS NULL")

    def questions(self, number: int | None) -> list[tuple[str, Guesses, str | None]]:
        """Each image of a batch, its guesses among the classes of today, and its answer."""
        with self._db.transaction(write=False):
            names = self._classes.names()
            rows = self._db.rows(
                f"SELECT image, guesses, {_LABEL} FROM questions WHERE batch = ? AND +{_PRESENT} ORDER BY id", number
            )
        return [(image, _among(json.loads(guesses), names), label) for image, guesses, label in rows]

    def pose(self, guesses: Mapping[str, Guesses]) -> None:
        """Begin a batch, unless one was opened while this one was being chosen."""
        with self._db.transaction():
            if self.open_number() is not None:
                return
            number, names = self.count() + 1, set(self._classes.names())
            for image, best in guesses.items():
                if best[0][0] in names and not self._db.rows("SELECT 1 FROM standing WHERE image = ?", image):
                    self._db.rows(
                        "INSERT OR REPLACE INTO questions VALUES (NULL, ?, ?, ?, ?)",
                        *(image, number, self._classes.number(best[0][0]), json.dumps(best)),
                    )

    def withdraw(self) -> None:
        """Drop the questions that never had an answer, since their guesses are out of date."""
        self._db.rows("DELETE FROM questions WHERE image NOT IN (SELECT image FROM answers)")


def _among(guesses: Iterable[tuple[str, float]], names: tuple[str, ...]) -> Guesses:
    return tuple((name, share) for name, share in guesses if name in names) or ((names[0], 0.0),)
