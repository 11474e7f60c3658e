"""Files that are either whole or absent, whatever stops the program."""

import contextlib
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from apl_gym.data import places
from apl_gym.errors import InputError

VERSION = 1
_ADVICE = "What was finished is kept: mend that, and run the same command again."


class StorageError(InputError):
    """The folder cannot be written. That is no fault of the run that wanted to."""


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StorageError(f"Cannot write {path}: {error.strerror or error}. {_ADVICE}") from None


def write_whole(path: Path, content: bytes) -> None:
    try:
        places.write_whole(path, content)
    except InputError as error:
        raise StorageError(f"{error} {_ADVICE}") from None


def write_json(path: Path, content: Mapping[str, Any], indent: int | None = None) -> None:
    write_whole(path, json.dumps({"version": VERSION, **content}, indent=indent, default=str).encode())


def read_json(path: Path) -> dict[str, Any] | None:
    """None for a file that is absent, damaged or not ours."""
    try:
        content = json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return None
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    if not isinstance(content, dict) or not isinstance(version := content.pop("version", None), int):
        return None
    if version != VERSION:
        raise InputError(f"{path} has format version {version}, and this apl-gym reads version {VERSION}.")
    return content
