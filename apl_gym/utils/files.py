"""Where data and the cache are kept, how processes take turns at them, and how a file is replaced."""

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


def absolute(path: str | os.PathLike[str]) -> Path:
    return Path(os.path.abspath(os.path.expanduser(path)))  # noqa: PTH100, PTH111 (links stay, and "~x" does not raise)


def cache_folder() -> Path:
    return Path(os.environ.get("APL_CACHE") or platformdirs.user_cache_dir("apl-gym")).expanduser().absolute()


def data_folder(data_root: Path | None) -> Path:
    return Path(data_root or os.environ.get("APL_DATA") or cache_folder() / "data").expanduser().absolute()


def cache_error(error: Exception) -> AplError:
    return AplError(
        f"Cannot write to the cache in {cache_folder()}: {error}. Make room there, or set $APL_CACHE to another "
        "folder. Work that was finished is kept."
    )


@contextlib.contextmanager
def file_lock(file: Path, work: str) -> Iterator[None]:
    """Hold a lock that the system frees if the process dies."""
    file.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(file)
    try:
        lock.acquire(timeout=2)
    except Timeout:
        Console(stderr=True).print(f"Waiting for another process that is {work}.", markup=False)
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


def write_whole(path: Path, content: bytes) -> None:
    with replacing(path) as file:
        file.write(content)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that is already at `path` is replaced only by a complete one."""
    draft = path.parent / f".{uuid.uuid4().hex}.draft"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with draft.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror or error}.") from None
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()
