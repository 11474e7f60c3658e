"""The cache and data folders, locks between processes, and writes that lose nothing."""

import contextlib
import errno
import filecmp
import itertools
import os
import uuid
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import platformdirs
from filelock import BaseFileLock, FileLock, SoftFileLease, Timeout
from rich.console import Console

from apl_gym.errors import AplError, InputError

_SILENT_WAIT_SECONDS = 2
_LEASE_SECONDS = 60
_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)  # as Lustre, NFS and SMB say it


def absolute(path: str | os.PathLike[str]) -> Path:
    """Return an absolute path with `~` expanded. Links are kept, and an unknown `~user` does not raise."""
    return Path(os.path.abspath(os.path.expanduser(path)))  # noqa: PTH100, PTH111


def cache_folder() -> Path:
    """Return `$APL_CACHE`, or else the platform's cache folder for apl-gym, and keep other accounts out of it.

    It holds the names, labels and embeddings of private images. An `$APL_CACHE` that exists keeps its permissions.
    """
    chosen = os.environ.get("APL_CACHE")
    folder = Path(chosen or platformdirs.user_cache_dir("apl-gym")).expanduser().absolute()
    with contextlib.suppress(OSError):  # it may be read-only, and a write that fails says so
        folder.mkdir(0o700, parents=True, exist_ok=True)
        if not chosen:
            folder.chmod(0o700)
    return folder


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

    Where the file system has no locks, a lease takes its place, which a thread renews. A killed process's lease is
    free at once on the same machine, and after a minute on the others.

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
    lock: BaseFileLock = FileLock(path, thread_local=False, fallback_to_soft=False)  # that fallback never expires
    try:
        _acquire(lock, wait, busy)
    except OSError as error:
        if error.errno not in _NO_LOCKS:
            raise
        lock = SoftFileLease(f"{path}.lease", lease_duration=_LEASE_SECONDS, thread_local=False)
        _acquire(lock, wait, busy)
    try:
        yield
    finally:
        lock.release()


def _acquire(lock: BaseFileLock, wait: bool, busy: str) -> None:
    with contextlib.suppress(Timeout):
        lock.acquire(timeout=0)  # a try that finds a lease expired only removes it
        return
    try:
        lock.acquire(timeout=_SILENT_WAIT_SECONDS if wait else 0)
    except Timeout:
        if not wait:
            raise InputError(busy) from None
        Console(stderr=True).print(busy, markup=False)
        lock.acquire()


def set_aside(*paths: Path) -> list[Path]:
    """Rename those of the files that exist from NAME.EXT to NAME-N.EXT, with one N, and return their new paths.

    Raises:
        InputError: If a file cannot be renamed.
    """
    try:
        files = [path for path in paths if path.is_file()]
        choices = ([file.with_stem(f"{file.stem}-{number}") for file in files] for number in itertools.count(1))
        free = next(names for names in choices if not any(map(os.path.lexists, names)))
        return [file.rename(name) for file, name in zip(files, free, strict=True)]
    except OSError as error:
        raise InputError(f"Cannot write {error.filename}: {error.strerror}.") from None


@contextlib.contextmanager
def keeping_earlier(path: Path) -> Iterator[None]:
    """Let a block write `path` atomically. A file that was there and differs is kept by `set_aside`, with a warning."""
    moved = set_aside(path)
    try:
        yield
    finally:
        for earlier in moved:
            if not path.exists() or filecmp.cmp(earlier, path, shallow=False):
                earlier.replace(path)
            else:
                warnings.warn(f"The earlier {path.name} differs, and is kept as {earlier}.", stacklevel=3)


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
