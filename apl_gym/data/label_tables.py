"""The reader for label tables, which have an image's path, its label and perhaps its split in each row."""

import functools
import itertools
import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from apl_gym.data.archives import is_archive, unpacked
from apl_gym.data.image_folders import FolderTree
from apl_gym.data.image_search import ImageSearch
from apl_gym.data.images import SUFFIXES
from apl_gym.data.junk import JUNK, NONE_OF_THESE, means_junk
from apl_gym.data.source import PART_NAMES, Source, make_source, part_named
from apl_gym.data.table_columns import NO_CHOICES, SAMPLE_ROWS, Grid, NotLabelsError, Row, TableChoices, read_labels
from apl_gym.data.table_files import TABLE_SUFFIXES, read_grid
from apl_gym.errors import InputError
from apl_gym.utils.files import data_folder
from apl_gym.utils.text import first_few, folded, loose, reading

# What R, databases and spreadsheets write for a missing value.
NO_VALUE = re.compile(r"na|n/a|nan|<na>|null|#n/a|#[a-z/0]+[!?]", re.IGNORECASE)
_IMAGE_FOLDERS = ("images", "image", "imgs", "img", "jpegimages", "photos")


class TableImages(NamedTuple):
    """A table's labelled images.

    Attributes:
        root: The folder at which their paths start.
        rows: The rows, each with the real path of its image.
        heading: That of the labels' column, if there is one such column with a heading.
        skipped: The rows that were passed over, by reason.
        notes: What the user should know.
    """

    root: Path
    rows: list[Row]
    heading: str | None
    skipped: Mapping[str, Sequence[str]]
    notes: list[str]


def read_label_table(path: Path, data_root: Path | None = None, choices: TableChoices = NO_CHOICES) -> Source:
    """Read a label table whose images are in its own folder, in `data_root`, or in the file itself.

    Raises:
        InputError: If the columns are unclear, a row is incomplete, an image has two labels, or none is found.
    """
    with reading(path, "table"):
        table = table_images(path, read_grid(path, choices), data_root, choices)
    return source_of(path, table)


def table_images(path: Path, grid: Grid, data_root: Path | None, choices: TableChoices) -> TableImages:
    """Read and check the rows of the table at `path`, and find their images. Call it within `reading`."""
    rows, notes, heading, is_export = read_labels(grid, choices)
    skipped: dict[str, list[str]] = {}
    if is_export:
        has_split = any(folded(row.split) in PART_NAMES for row in rows)
        reasons = (
            ("rows without a label", lambda row: not row.label),
            ("rows in no part", lambda row: has_split and row.split and folded(row.split) not in PART_NAMES),
        )
        for reason, applies in reasons:
            if lines := [f"line {row.line}" for row in rows if applies(row)]:
                skipped[reason] = lines
                notes.append(f"{len(lines):,} {reason} are left out, from {lines[0]} of {path.name} on.")
                rows = [row for row in rows if not applies(row)]
    if not any(row.label for row in rows):
        raise NotLabelsError("No row has a label." if grid.rows else "It has a header, but no rows.")
    if not any(row.path for row in rows):
        raise NotLabelsError("No row has a path.")
    root, found = find_images(path, grid, rows, data_root)
    _check_rows(rows)
    return TableImages(root, found, heading, skipped, notes + grid.encoding_notes(path, rows))


def source_of(path: Path, table: TableImages) -> Source:
    """Make the data set of a table's images. `path` is what the user named."""
    with reading(path, "table"):
        entries, repeats = _entries(table.rows)
    return make_source(path, table.root, entries, {**table.skipped, "repeated rows": repeats}, table.notes)


def find_images(
    path: Path, grid: Grid, rows: list[Row], data_root: Path | None, *, has_root_flag: bool = True
) -> tuple[Path, list[Row]]:
    """Return the folder of a table's images, and the rows with their paths from there. Some may be missing.

    Paths are taken as they stand if any leads to a file. Only otherwise are the images searched for. Errors
    suggest `data_root` only if the command `has_root_flag`.

    Raises:
        InputError: If none of the images is found, or a row may mean several.
    """
    own = grid.images or (path if path.is_dir() else path.parent).expanduser().absolute()
    for folder in (own, data_folder(data_root)):
        find = _path_resolver(folder)
        # Trying other spellings is slow, so only a sample gets that.
        tried = itertools.chain((row.path for row in rows), (find(row.path) for row in rows[:SAMPLE_ROWS]))
        if any(posixpath.isfile(posixpath.join(folder, name)) for name in tried):
            return folder, [row._replace(path=find(row.path, or_stem=True)) for row in rows]
    mend = "Put the table in the images' folder"
    mend += ", or name that folder or archive with `data_root` (--data-root)" * has_root_flag
    part = part_named(path.name) or ("test" if "submission" in path.name.lower() else None)
    for folder in _folders_to_search(own, data_root):
        found = ImageSearch(_listable_images(folder), folder.name).find(rows, part)
        for row, names in zip(rows, found, strict=True):
            if len(names) > 1:
                raise InputError(
                    f"{row.path!r} in line {row.line} may be any of {first_few(names, 3)} in {folder}. {mend}."
                )
        if any(found):
            return folder, [row._replace(path=(*names, row.path)[0]) for row, names in zip(rows, found, strict=True)]
    raise NotLabelsError(
        f"None of its images, such as {rows[0].path!r}, is in {own}{f' or {data_root}' * bool(data_root)}. {mend}. "
        "If another column has the paths, name it with `path_column` (--path-column)."
    )


def packed_images(folder: Path) -> list[Path]:
    """List a folder's archives of training images: Kaggle's labels.csv comes beside a train.zip."""
    files = (file for file in sorted(folder.glob("*")) if is_archive(file) and not file.stem.endswith(TABLE_SUFFIXES))
    return [file for file in files if part_named(file.name) == "pool" or file.name.lower().startswith("images.")]


def label_key(label: str) -> str:
    """Return a key that is equal for all spellings of one label."""
    return NONE_OF_THESE if means_junk(label) else folded(label)


def _folders_to_search(own: Path, data_root: Path | None) -> Iterator[Path]:
    """The default data root is not among them: it holds other sets, in which any id may occur."""
    if data_root and _exists(given := data_folder(data_root)):
        yield unpacked(given)
    yield own
    yield from map(unpacked, packed_images(own))
    if not data_root and not any(_listable_images(own)):  # as annotations/ lies beside images/
        yield from (each for each in sorted(own.parent.glob("*")) if each.name.lower() in _IMAGE_FOLDERS)


def _listable_images(root: Path, folder: str = "") -> Iterator[str]:
    """A table may lie anywhere, also beside folders that are closed."""
    try:
        folders, images = FolderTree(root).children(folder)
    except InputError:
        return
    yield from images
    for inner in folders:
        yield from _listable_images(root, inner)


def _check_rows(rows: list[Row]) -> None:
    split = any(row.split for row in rows)
    has_words = any(re.search(r"[^\W\d]", row.label) for row in rows if not means_junk(row.label))
    faults = []
    for row in rows:
        if not row.path or "\0" in row.path:
            faults.append(f"line {row.line} has no path")
        elif not folded(row.label):
            faults.append(f"line {row.line} ({row.path!r}) has no label")
        elif NO_VALUE.fullmatch(row.label) and not (row.label.isalpha() and row.label.istitle()):
            hint = f" (spell a class as {row.label.title()!r})" * row.label.isalpha()
            faults.append(f"line {row.line} has the missing value {row.label!r} for a label{hint}")
        elif has_words and row.label == str(JUNK):
            faults.append(f"line {row.line} has the label -1 among names (junk is labelled {NONE_OF_THESE})")
        elif split and folded(row.split) not in PART_NAMES and (row.split or not means_junk(row.label)):
            faults.append(f"line {row.line} has the split {row.split!r}, not train, val or test")
    if faults:
        raise InputError(f"Mend or remove these rows: {first_few(faults, 10, '; ')}.")


def _path_resolver(root: Path) -> Callable[..., str]:
    """Return a function from a path as it was typed on Windows or macOS to the file's real name under `root`.

    With `or_stem`, the path may lack an image's suffix.
    """

    @functools.cache
    def listing(folder: Path) -> dict[str, list[str]]:
        names = defaultdict(list)
        for child in folder.glob("*") if _exists(folder) else ():
            names[loose(child.name)].append(child.name)
        return names

    def find(typed: str, *, or_stem: bool = False) -> str:
        path = root / posixpath.normpath(typed.replace("\\", "/"))
        if not _exists(path):
            real = Path(path.anchor)
            for part in path.parts[1:]:
                alike = listing(real).get(loose(part), [])
                real /= alike[0] if len(alike) == 1 else part
            path = real
            if or_stem and not _exists(path):
                whole = [name for end in SUFFIXES for name in listing(path.parent).get(loose(path.name) + end, ())]
                path = path.with_name(whole[0]) if len(whole) == 1 else path
        return (path.relative_to(root) if path.is_relative_to(root) else path).as_posix()

    return find


def _exists(path: Path) -> bool:
    return posixpath.exists(path)  # Path.exists raises on a name that is too long.


def _entries(rows: list[Row]) -> tuple[dict[str, list[tuple[str, str]]], list[str]]:
    """Return the (path, label) pairs of each part, and the lines that only repeat another."""
    entries, repeats = defaultdict(list), []
    first_rows: dict[str, Row] = {}
    seen = set()
    for row in rows:
        name, part = row.path, PART_NAMES.get(folded(row.split), "pool")
        first = first_rows.setdefault(name, row)
        if label_key(first.label) != label_key(row.label):
            raise InputError(f"{name} is {first.label!r} in line {first.line}, but {row.label!r} in line {row.line}.")
        if (name, part) in seen:
            repeats.append(f"line {row.line}")
        else:
            seen.add((name, part))
            entries[part].append((name, row.label))
    return entries, repeats
