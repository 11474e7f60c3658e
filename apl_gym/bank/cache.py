"""What the cache holds: finished banks, and key-value stores for the work that goes into them.

A bank is a folder that appears whole or not at all, and never changes. A store is an SQLite file, whose transactions
survive a kill, a full disk and a second process.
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

VERSION = 1

_WAIT_SECONDS = 600
_INDEX = "bank.json"


def key_of(*facts: object) -> str:
    """Return a cache key of 32 hex digits for values that JSON can hold."""
    return hashlib.blake2b(json.dumps(facts).encode(), digest_size=16).hexdigest()


class KeyValueStore:
    """An SQLite table from bytes to bytes."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        self._connection = connection

    def __contains__(self, key: bytes) -> bool:
        return self._connection.execute("SELECT 1 FROM entries WHERE key = ?", (key,)).fetchone() is not None

    def get(self, key: bytes) -> bytes:
        """Return the key's value, or empty bytes if it has none."""
        row = self._connection.execute("SELECT value FROM entries WHERE key = ?", (key,)).fetchone()
        return row[0] if row else b""

    def place(self, key: bytes) -> int:
        """Return a number that is higher for a key that was stored later, or 0 if it is not stored."""
        row = self._connection.execute("SELECT rowid FROM entries WHERE key = ?", (key,)).fetchone()
        return row[0] if row else 0

    def put(self, entries: Iterable[tuple[bytes, bytes]]) -> None:
        """Store (key, value) pairs in one transaction."""
        with self._connection:
            self._connection.executemany("INSERT OR REPLACE INTO entries VALUES (?, ?)", entries)

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        """Take the file's lock once for many reads. Writers wait meanwhile, so keep it short."""
        with self._connection:
            self._connection.execute("BEGIN")
            yield


@contextlib.contextmanager
def open_store(file: Path) -> Iterator[KeyValueStore]:
    """Open a store, which is created if need be.

    Raises:
        AplError: If it cannot be written, or is damaged.
    """
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise cache_error(error) from error
    try:
        with contextlib.closing(sqlite3.connect(file, timeout=_WAIT_SECONDS)) as connection:
            connection.execute("PRAGMA page_size = 16384")  # The default wastes a quarter of the space on vectors.
            connection.execute("CREATE TABLE IF NOT EXISTS entries (key BLOB PRIMARY KEY, value BLOB NOT NULL)")
            yield KeyValueStore(connection)
    except sqlite3.OperationalError as error:
        raise cache_error(error) from error
    except sqlite3.DatabaseError as error:
        raise AplError(f"{file} is damaged: {error}. Delete it, and what it held will be worked out again.") from error


class BankWriter:
    """Writes a bank's arrays to .npy files. Plain writes report a full disk, where a memory map would crash."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.shapes: dict[str, tuple[int, ...]] = {}

    def add(self, name: str, array: np.ndarray) -> None:
        """Write a whole array."""
        self.add_blocks(name, len(array), [array])

    def add_blocks(self, name: str, n_rows: int, blocks: Iterable[np.ndarray]) -> None:
        """Write an array from blocks of rows, which add up to `n_rows`."""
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
    """Return the bank under `key`. If there is none, `write` adds its arrays and returns its other fields."""
    folder = _banks_folder() / key
    if bank := _read_if_sound(folder):
        return bank
    try:
        busy = "Waiting for another process that is making the same embeddings."
        with file_lock(folder.with_suffix(".lock"), busy=busy):
            return _read_if_sound(folder) or _write(folder, write)
    except OSError as error:
        raise cache_error(error) from error


def find_bank(key: str) -> Bank | None:
    """Return the bank under `key`, or None if there is none."""
    return _read_if_sound(_banks_folder() / key)


def cached_banks() -> Iterator[tuple[Path, Bank]]:
    """Yield every finished bank in the cache, with its folder."""
    for folder in sorted(_banks_folder().glob("*/")):
        if not folder.suffix and (bank := _read_if_sound(folder)):
            yield folder, bank


def _banks_folder() -> Path:
    return cache_folder() / f"banks-v{VERSION}"


def _write(folder: Path, write: Callable[[BankWriter], Mapping[str, Any]]) -> Bank:
    draft = folder.with_suffix(".draft")
    for leftover in (draft, folder):
        shutil.rmtree(leftover, ignore_errors=True)
    try:
        draft.mkdir()
        writer = BankWriter(draft)
        index = {"version": VERSION, "fields": write(writer), "shapes": writer.shapes}
        (draft / _INDEX).write_text(json.dumps(index), encoding="utf-8")
        draft.rename(folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    return _read(folder)


def _read_if_sound(folder: Path) -> Bank | None:
    """Return None if the folder is absent or damaged."""
    try:
        return _read(folder)
    except (OSError, ValueError, EOFError, KeyError):
        return None


def _read(folder: Path) -> Bank:
    index = json.loads((folder / _INDEX).read_text(encoding="utf-8"))
    arrays = {name: open_array(folder / f"{name}.npy") for name in index["shapes"]}
    tuples = {name: tuple(value) for name, value in index["fields"].items() if isinstance(value, list)}
    return Bank(**index["fields"] | tuples | arrays)
