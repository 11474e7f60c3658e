"""SQLite files in the cache. Their transactions are what survives a kill, a full disk and a second process.

The cache of finished banks. Each is a folder that appears whole or not at all, and never changes.
"""

import contextlib
import hashlib
import json
import os
import shutil
import sqlite3
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from apl_gym.bank.bank import Bank
from apl_gym.bank.memmap import open_array
from apl_gym.errors import AplError
from apl_gym.utils.files import cache_error, cache_folder, file_lock

WAIT_SECONDS = 600


class Store:
    """A table from bytes to bytes."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        self._connection = connection

    def __contains__(self, key: bytes) -> bool:
        return self._connection.execute("SELECT 1 FROM entries WHERE key = ?", (key,)).fetchone() is not None

    def get(self, key: bytes) -> bytes:
        """The value, or no bytes."""
        row = self._connection.execute("SELECT value FROM entries WHERE key = ?", (key,)).fetchone()
        return row[0] if row else b""

    def put(self, entries: Iterable[tuple[bytes, bytes]]) -> None:
        with self._connection:
            self._connection.executemany("INSERT OR REPLACE INTO entries VALUES (?, ?)", entries)

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        """Take the file's lock once for many reads. Writers wait meanwhile, so keep it short."""
        with self._connection:
            self._connection.execute("BEGIN")
            yield


@contextlib.contextmanager
def open_store(file: Path) -> Iterator[Store]:
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise cache_error(error) from error
    try:
        with contextlib.closing(sqlite3.connect(file, timeout=WAIT_SECONDS)) as connection:
            connection.execute("PRAGMA page_size = 16384")  # The default wastes a quarter of the space on vectors.
            connection.execute("CREATE TABLE IF NOT EXISTS entries (key BLOB PRIMARY KEY, value BLOB NOT NULL)")
            yield Store(connection)
    except sqlite3.OperationalError as error:
        raise cache_error(error) from error
    except sqlite3.DatabaseError as error:
        raise AplError(f"{file} is damaged: {error}. Delete it, and what it held will be worked out again.") from error


VERSION = 1
INDEX = "bank.json"


def banks_folder() -> Path:
    return cache_folder() / f"banks-v{VERSION}"


def key_of(*facts: object) -> str:
    return hashlib.blake2b(json.dumps(facts).encode(), digest_size=16).hexdigest()


class BankWriter:
    """Writes a bank's arrays in blocks. Plain writes report a full disk, where a memory map would crash."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.shapes: dict[str, tuple[int, ...]] = {}

    def add(self, name: str, array: np.ndarray) -> None:
        self.add_blocks(name, len(array), [array])

    def add_blocks(self, name: str, n_rows: int, blocks: Iterable[np.ndarray]) -> None:
        with (self.folder / f"{name}.npy").open("wb") as file:
            for block in blocks:
                if name not in self.shapes:
                    self.shapes[name] = (n_rows, *block.shape[1:])
                    header = {"descr": block.dtype.str, "fortran_order": False, "shape": self.shapes[name]}
                    np.lib.format.write_array_header_1_0(file, header)
                file.write(np.ascontiguousarray(block).data)
            file.flush()
            os.fsync(file.fileno())


def cached_bank(key: str, write: Callable[[BankWriter], Mapping[str, Any]]) -> Bank:
    """The bank under `key`. If there is none, `write` adds its arrays and returns its other fields."""
    folder = banks_folder() / key
    if bank := read_bank(folder):
        return bank
    try:
        with file_lock(
            folder.with_suffix(".lock"), busy="Waiting for another process that is making the same embeddings."
        ):
            return read_bank(folder) or _make(folder, write)
    except OSError as error:
        raise cache_error(error) from error


def _make(folder: Path, write: Callable[[BankWriter], Mapping[str, Any]]) -> Bank:
    draft = folder.with_suffix(".draft")
    for leftover in (draft, folder):
        shutil.rmtree(leftover, ignore_errors=True)
    try:
        draft.mkdir()
        writer = BankWriter(draft)
        index = {"version": VERSION, "fields": write(writer), "shapes": writer.shapes}
        (draft / INDEX).write_text(json.dumps(index), encoding="utf-8")
        draft.rename(folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    return _read(folder)


def read_bank(folder: Path) -> Bank | None:
    """None if the folder is absent or damaged."""
    try:
        return _read(folder)
    except (OSError, ValueError, EOFError, KeyError):
        return None


def cached_banks() -> Iterator[tuple[Path, Bank]]:
    for folder in sorted(banks_folder().glob("*/")):
        if not folder.suffix and (bank := read_bank(folder)):
            yield folder, bank


def _read(folder: Path) -> Bank:
    index = json.loads((folder / INDEX).read_text(encoding="utf-8"))
    arrays = {name: open_array(folder / f"{name}.npy") for name in index["shapes"]}
    tuples = {name: tuple(value) for name, value in index["fields"].items() if isinstance(value, list)}
    return Bank(**index["fields"] | tuples | arrays)
