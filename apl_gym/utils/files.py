"""The cache and data folders, locks between processes, and atomic writes."""

import contextlib
import os
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import platformdirs
from filelock import FileLock, Timeout
from rich.console import Console

from apl_gym.errors import AplError, InputError

_SILENT_WAIT_SECONDS = 2


def absolute(path: str | os.PathLike[str]) -> Path:
    """Return an absolute path with `~` expanded. Links are kept, and an unknown `~user` does not raise."""
    return Path(os.path.abspath(os.path.expanduser(path)))  # noqa: PTH100, PTH111


def cache_folder() -> Path:
    """Return `$APL_CACHE`, or else the platform's cache folder for apl-gym."""
    return Path(os.environ.get("APL_CACHE") or platformdirs.user_cache_dir("apl-gym")).expanduser().absolute()


def data_folder(data_root: Path | None) -> Path:
    """Return the folder of the named data sets: `data_root`, `$APL_DATA`, or else `data/` in the cache."""
    return Path(data_root or os.environ.get("APL_DATA") or cache_folder() / "data").expanduser().absolute()


def cache_error(error: Exception) -> AplError:
    """Return the error that tells the user about a failed write to the cache."""
    return AplError(
        f"Cannot write to the cache in {cache_folder()}: {error}. Make room there, or set $APL_CACHE to another "
        "folder. Work that was finished is kept."
    )


@contextlib.contextmanager
def file_lock(path: Path, *, wait: bool = True, busy: str | None = None) -> Iterator[None]:
    """Hold an inter-process file lock, which the system releases if the process dies.

    Args:
        path: The lock file. Its folder is created if need be.
        wait: Whether to block until the lock is free.
        busy: What to tell the user if the lock is held: printed while waiting, or else the error's message.

    Raises:
        InputError: If the lock is held and `wait` is false.
        OSError: If the lock file cannot be created.
    """
    busy = busy or f"Another process holds the lock {path}."
    path.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(path, thread_local=False)
    try:
        lock.acquire(timeout=_SILENT_WAIT_SECONDS if wait else 0)
    except Timeout:
        if not wait:
            raise InputError(busy) from None
        Console(stderr=True).print(busy, markup=False)
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


def atomic_write(path: Path, content: bytes) -> None:
    """Write a file that appears whole or not at all, as `atomic_open` does."""
    with atomic_open(path) as file:
        file.write(content)


@contextlib.contextmanager
def atomic_open(path: Path) -> Iterator[BinaryIO]:
    """Open a temporary file that replaces `path` when the block ends without an error.

    Missing folders are created. After an error, a file that was already at `path` is unchanged.

    Raises:
        InputError: If the file cannot be written.
    """
    draft = path.parent / f".{uuid.uuid4().hex}.draft"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with draft.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except FileExistsError as error:
        raise InputError(f"Cannot write {path}: {error.filename} is a file, not a folder.") from None
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror or error}.") from None
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()
