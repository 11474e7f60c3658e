"""What the `data` keyword takes: a set's name, or a path in one of `FORMATS`.

To add a format, write a module whose reader ends in `source.make_source`, and add a line to `FORMATS`.
"""

import os
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from apl_gym.data.image_folders import read_folder
from apl_gym.data.label_tables import TABLE_SUFFIXES, read_label_table
from apl_gym.data.layouts import read_folder_with_split_file
from apl_gym.data.named import NAMED_SETS, read_named
from apl_gym.data.source import Source
from apl_gym.errors import InputError, unknown_name
from apl_gym.utils.files import data_folder
from apl_gym.utils.text import SPREADSHEET_SUFFIXES

DEMO_FILES = {name: Path(__file__).parent / "demo" / f"{name}.npz" for name in ("demo", "demo-clip")}


@dataclass(frozen=True)
class DataFormat:
    """A kind of file or folder that `data=` takes.

    Attributes:
        description: What messages call it.
        matches: Whether an existing path is of this kind.
        read: Given the path and the data root, returns the lists of images, or the path of an embedding file.
    """

    description: str
    matches: Callable[[Path], bool]
    read: Callable[[Path, Path], Source | Path]


def has_suffix(*suffixes: str) -> Callable[[Path], bool]:
    """Return a test of whether a path ends in one of these lower-case suffixes, in any case."""
    return lambda path: path.suffix.lower() in suffixes


# The first that matches a path reads it.
FORMATS = (
    DataFormat(
        "a folder of images", Path.is_dir, lambda path, _: read_folder_with_split_file(path) or read_folder(path)
    ),
    DataFormat("a table (.csv, .tsv)", has_suffix(*TABLE_SUFFIXES), read_label_table),
    DataFormat("an embedding file (.npz)", has_suffix(".npz"), lambda path, _: path),
)


def find_data(data: object, data_root: Path | None, *, download: bool) -> Source | Path:
    """Find and list the data that a name or a path stands for. A set's name wins over a folder of that name.

    Args:
        data: The value of the `data` keyword.
        data_root: The folder of the named sets, or None for the default.
        download: Whether to download a named set that is absent.

    Returns:
        The lists of images, or the path of an embedding file.

    Raises:
        InputError: If there is no such data, or it cannot be read.
    """
    if not isinstance(data, str | os.PathLike) or not data:
        given = "" if data is None else f", not {data!r:.60}"
        raise InputError(f"Say which data to use: data= takes a set's name, {_list_formats()}{given}.")
    name = data.lower() if isinstance(data, str) else None
    if name in DEMO_FILES:
        _warn_of_folder(str(data), None)
        return DEMO_FILES[name]
    if name in NAMED_SETS:
        _warn_of_folder(str(data), data_folder(data_root))
        return read_named(NAMED_SETS[name], data_root, download=download)
    path = Path(os.path.expanduser(data))  # noqa: PTH111 (Path's raises on "~" and an unknown user)
    if not os.path.exists(path):  # noqa: PTH110 (Path's raises on a name that is too long)
        if name and not path.suffix and path.name == data:
            raise InputError(f"{unknown_name('data set', str(data), [*DEMO_FILES, *NAMED_SETS])} Or give a path.")
        raise InputError(f"There is no file or folder {path.absolute()}.")
    for data_format in FORMATS:
        if data_format.matches(path):
            return data_format.read(path, data_folder(data_root))
    hint = " Save a spreadsheet as CSV." if path.suffix.lower() in SPREADSHEET_SUFFIXES else ""
    raise InputError(f"{path} is not {_list_formats()}.{hint}")


def _list_formats() -> str:
    *others, last = (data_format.description for data_format in FORMATS)
    return f"{', '.join(others)} or {last}"


def _warn_of_folder(name: str, data_root: Path | None) -> None:
    if Path(name).is_dir() and data_root not in (Path.cwd(), Path(name).absolute()):
        warnings.warn(f"{name!r} is taken as the named set. For the folder here, write ./{name}", stacklevel=2)
