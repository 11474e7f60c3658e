"""What the `data` keyword takes: a set's name, or a path in one of `FORMATS`.

To add a format, write a module whose reader ends in `source.make_source`, and add a line to `FORMATS`.
"""

import os
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from apl_gym.data.archives import is_archive, plain_name, unpacked
from apl_gym.data.downloaded_sets import find_shards, read_any_folder
from apl_gym.data.image_folders import FolderTree
from apl_gym.data.label_tables import find_images, packed_images, read_label_table, source_of, table_images
from apl_gym.data.named import NAMED_SETS, read_named
from apl_gym.data.source import Source
from apl_gym.data.table_columns import NO_CHOICES, TableChoices, read_paths
from apl_gym.data.table_files import TABLE_SUFFIXES, read_grid, read_shards
from apl_gym.errors import InputError, unknown_name
from apl_gym.utils.files import data_folder
from apl_gym.utils.text import SPREADSHEET_SUFFIXES, first_few, reading

DEMO_FILES = {name: Path(__file__).parent / "demo" / f"{name}.npz" for name in ("demo", "demo-clip")}
_OTHER_ARCHIVES = (".7z", ".rar", ".zst", ".gz", ".bz2", ".xz")


@dataclass(frozen=True)
class DataFormat:
    """A kind of file or folder that `data=` takes.

    Attributes:
        description: What messages call it.
        matches: Whether an existing path is of this kind.
        read: Given the path, any data root and the choices for a table, returns the lists of images, or the path of
            an embedding file.
    """

    description: str
    matches: Callable[[Path], bool]
    read: Callable[[Path, Path | None, TableChoices], Source | Path]


def has_suffix(*suffixes: str) -> Callable[[Path], bool]:
    """Return a test of whether a path ends in one of these lower-case suffixes, in any case."""
    return lambda path: path.suffix.lower() in suffixes


def _read_archive(path: Path, data_root: Path | None, choices: TableChoices) -> Source:
    folder = unpacked(path)
    with reading(path, "archive"):
        if table := lone_table(folder):
            return source_of(table, table_images(path, read_grid(table, choices), data_root, choices))
        return replace(read_any_folder(folder, data_root, choices), name=plain_name(path))


# The first that matches a path reads it.
FORMATS = (
    DataFormat("a folder of images", Path.is_dir, read_any_folder),
    DataFormat("an archive (.zip, .tar.gz)", is_archive, _read_archive),
    DataFormat("a table (.csv, .xlsx, .json, .parquet)", has_suffix(*TABLE_SUFFIXES), read_label_table),
    DataFormat("an embedding file (.npz)", has_suffix(".npz"), lambda path, *_: path),
)


def find_data(
    data: object, data_root: Path | None, *, download: bool, choices: TableChoices = NO_CHOICES
) -> Source | Path:
    """Find and list the data that a name or a path stands for. A set's name wins over a folder of that name.

    Args:
        data: The value of the `data` keyword.
        data_root: The folder of the named sets, or None for the default.
        download: Whether to download a named set that is absent.
        choices: What the user has said about a table.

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
            return data_format.read(path, data_root, choices)
    raise unknown_format(path)


def holds_images(path: Path) -> bool:
    """Tell whether a path is one that `list_images` takes: a folder, an archive or a table."""
    return os.path.isdir(path) or is_archive(path) or path.suffix.lower() in TABLE_SUFFIXES  # noqa: PTH112 (no error)


def list_images(path: Path, choices: TableChoices = NO_CHOICES) -> tuple[Path, list[str]]:
    """List the images in a folder, an archive or parquet files, or those that a table names, whatever their labels.

    Returns:
        A folder, which may be in the cache, and the images' paths from there.

    Raises:
        InputError: If a file cannot be read.
    """
    tree = FolderTree(folder := unpacked(path))
    shards = find_shards(tree) if folder.is_dir() else []
    table = lone_table(folder) if folder != path and not shards else None
    if folder.is_dir() and not shards and not table:
        if not (names := list(tree.images(""))) and (packed := packed_images(folder)):
            if others := [file.name for file in sorted(folder.iterdir()) if is_archive(file) and file != packed[0]]:
                warnings.warn(f"Of {path.name}, {packed[0].name} is used, and not {first_few(others)}.", stacklevel=2)
            return (folder := unpacked(packed[0])), list(FolderTree(folder).images(""))
        if not names:
            raise InputError(f"{path} {tree.lack_of_images()}.")
        return folder, names
    with reading(path, "table"):
        grid = read_shards(folder, shards, choices) if shards else read_grid(table or path, choices)
        if not (rows := read_paths(grid, choices)):
            raise InputError("It names no images.")
        root, rows = find_images(path if table else folder, grid, rows, None, has_root_flag=False)
    files = list(dict.fromkeys(Path(os.path.normpath(root / row.path)) for row in rows))
    if outside := [file.parent for file in files if not file.is_relative_to(root) and os.path.isfile(file)]:  # noqa: PTH113
        root = Path(os.path.commonpath([root, *outside]))
    return root, [(file.relative_to(root) if file.is_relative_to(root) else file).as_posix() for file in files]


def lone_table(folder: Path) -> Path | None:
    """Return the table that is all that an archive's folder holds, as Kaggle's labels.csv.zip has one."""
    inside = list(folder.iterdir())
    return inside[0] if len(inside) == 1 and inside[0].suffix.lower() in TABLE_SUFFIXES else None


def unknown_format(path: Path) -> InputError:
    """Return the error for a file of none of the `FORMATS`."""
    hints = dict.fromkeys(SPREADSHEET_SUFFIXES, " Save it as CSV.") | dict.fromkeys(
        _OTHER_ARCHIVES, " Unpack it first."
    )
    return InputError(f"{path} is not {_list_formats()}.{hints.get(path.suffix.lower(), '')}")


def _list_formats() -> str:
    *others, last = (data_format.description for data_format in FORMATS)
    return f"{', '.join(others)} or {last}"


def _warn_of_folder(name: str, data_root: Path | None) -> None:
    if Path(name).is_dir() and data_root not in (Path.cwd(), Path(name).absolute()):
        warnings.warn(f"{name!r} is taken as the named set. For the folder here, write ./{name}", stacklevel=2)
