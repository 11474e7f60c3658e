"""What the `data` keyword means: a set's name, a folder, a table or an embedding file."""

import os
import warnings
from pathlib import Path

from apl_gym.data.image_folders import read_folder
from apl_gym.data.label_tables import SPREADSHEET_SUFFIXES, TABLE_SUFFIXES, read_table
from apl_gym.data.named import NAMED_SETS, read_named
from apl_gym.data.source import Source
from apl_gym.errors import InputError, unknown_name
from apl_gym.utils.files import data_folder

DEMO_FILES = {name: Path(__file__).parent / "demo" / f"{name}.npz" for name in ("demo", "demo-clip")}
KINDS = "a set's name, a folder of images, a table (.csv, .tsv) or an embedding file (.npz)"


def find_data(data: object, data_root: Path | None, *, download: bool) -> Source | Path:
    """Lists of images, or the path of an embedding file. A set's name goes before a folder that is called the same."""
    if not isinstance(data, str | os.PathLike) or not data:
        given = "" if data is None else f", not {data!r:.60}"
        raise InputError(f"Say which data to use: data= takes {KINDS}{given}.")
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
    if path.is_dir():
        return read_folder(path)
    if path.suffix.lower() in TABLE_SUFFIXES:
        return read_table(path, data_folder(data_root))
    if path.suffix.lower() == ".npz":
        return path
    hint = " Save a spreadsheet as CSV." if path.suffix.lower() in SPREADSHEET_SUFFIXES else ""
    raise InputError(f"{path} is not {KINDS.partition(', ')[2]}.{hint}")


def _warn_of_folder(name: str, data_root: Path | None) -> None:
    if Path(name).is_dir() and data_root not in (Path.cwd(), Path(name).absolute()):
        warnings.warn(f"{name!r} is taken as the named set. For the folder here, write ./{name}", stacklevel=2)
