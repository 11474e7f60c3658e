"""The SQLite file of a labelling project. Rows of `answers` are never deleted, only marked."""

import contextlib
import json
import os
import sqlite3
import threading
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from apl_gym.errors import AplError, InputError
from apl_gym.labelling.records import NO_CLASS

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
