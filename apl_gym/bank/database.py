"""SQLite files in the cache. Their transactions are what survives a kill, a full disk and a second process."""

import contextlib
import sqlite3
from collections.abc import Iterable, Iterator
from pathlib import Path

from apl_gym.data.places import cache_error
from apl_gym.errors import AplError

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
