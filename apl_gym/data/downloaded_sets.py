"""A folder as it was downloaded, whose labels may be in tables or parquet shards and not in its subfolders' names."""

import contextlib
import itertools
import posixpath
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from apl_gym.data.image_folders import FolderTree, read_folder
from apl_gym.data.label_tables import TableImages, source_of, table_images
from apl_gym.data.layouts import read_folder_with_split_file
from apl_gym.data.parquet import PARQUET_SUFFIXES
from apl_gym.data.source import Source, part_named
from apl_gym.data.table_columns import HEADINGS, NO_CHOICES, NotLabelsError, Row, TableChoices
from apl_gym.data.table_files import TABLE_SUFFIXES, read_grid, read_shards
from apl_gym.errors import InputError
from apl_gym.utils.text import first_few, reading

# Hugging Face's and Roboflow's names for the table of the images beside it.
_METADATA = ("metadata.jsonl", "metadata.csv", "metadata.parquet", "_classes.csv")
_NO_LABELS = re.compile(r"submission|readme|licen[cs]e|^~\$", re.IGNORECASE)  # "~$" is Excel's lock file
_STORAGE = re.compile(r"train|test|valid|\bval\b|image|img|photo|jpe?g|png|data|\b(part|batch) ?\d", re.IGNORECASE)
_MAX_TABLES = 20  # more are a file for each image
_MAX_PREVIEWS = 10
_LEVELS = 3  # as in data/train/metadata.csv


def read_any_folder(path: Path, data_root: Path | None, choices: TableChoices) -> Source:
    """Read a folder by CoOp's split file, its metadata, its class folders, its parquet shards or its other tables.

    Raises:
        InputError: If it has none of these, or as their readers do.
    """
    if source := read_folder_with_split_file(path):
        return source
    tree = FolderTree(path.absolute())
    tables = _find_tables(tree)
    metadata = [name for name in tables if posixpath.basename(name) in _METADATA]
    if any(choices) and tables:
        return _read_tables(tree, metadata or tables, data_root, choices)
    try:
        by_folders = read_folder(path)
    except InputError as error:
        if not tables:
            raise
        try:
            return _read_tables(tree, metadata or tables, data_root, choices)
        except NotLabelsError as fault:
            raise InputError(f"{error}\n{fault}") from None
    is_storage = all(map(_STORAGE.search, by_folders.class_names))  # train_images/ and test_images/ are no classes
    if not (tables and (is_storage or _has_labels(tree.root, metadata))):
        return by_folders
    try:
        by_tables = _read_tables(tree, metadata or tables, data_root, choices)
    except NotLabelsError as fault:
        return replace(by_folders, notes=(*by_folders.notes, f"The folders are taken as the classes. {fault}"))
    return by_folders if _only_numbers(by_tables, by_folders) else by_tables


def find_shards(tree: FolderTree) -> list[Path]:
    """Return a folder's parquet files if they are the data set, which has no image files but for a few previews."""
    n_images = len(list(itertools.islice(FolderTree(tree.root).images(""), _MAX_PREVIEWS + 1)))
    if n_images > _MAX_PREVIEWS:
        return []
    files = [tree.root / name for name in _find_tables(tree) if name.lower().endswith(PARQUET_SUFFIXES)]
    numbered = [file for file in files if re.search(r"-\d+-of-\d+", file.name)]  # as `datasets` names its shards
    return numbered or ([] if n_images else files)


def _find_tables(tree: FolderTree) -> list[str]:
    """List the tables in the upper folders. Class folders are many, so the search stops where it would meet them."""
    own, level = FolderTree(tree.root), [""]
    for _ in range(_LEVELS):
        level = [inner for folder in level if len(level) <= _MAX_TABLES for inner in own.children(folder)[0]]
    names = (name for name in own.skipped["not images"] if name.lower().endswith(TABLE_SUFFIXES))
    return [name for name in names if not _NO_LABELS.search(posixpath.basename(name))]


def _has_labels(root: Path, metadata: Sequence[str]) -> bool:
    """Tell whether the metadata has labels by name. It may instead hold captions, beside class folders."""
    for name in metadata:
        with contextlib.suppress(InputError, OSError):
            if name.endswith("_classes.csv") or set(read_grid(root / name, NO_CHOICES).keys) & set(HEADINGS["label"]):
                return True
    return False


def _only_numbers(by_tables: Source, by_folders: Source) -> bool:
    """Tell whether the tables' labels are just the numbers of the class folders."""
    labels, folders = (
        {
            each.root / name: label
            for images in each.listed.values()
            for name, label in zip(images.names, images.labels.tolist(), strict=True)
        }
        for each in (by_tables, by_folders)
    )
    pairs = {(label, folders.get(file)) for file, label in labels.items()}
    is_one_to_one = len(pairs) == len(dict(pairs)) == len({folder for _, folder in pairs})
    return is_one_to_one and all(map(str.isdecimal, by_tables.class_names))


def _read_tables(tree: FolderTree, names: Sequence[str], data_root: Path | None, choices: TableChoices) -> Source:
    """Read the only table of labels, or one for each part."""
    root = tree.root
    if shards := find_shards(tree):
        with reading(root, "folder"):
            return source_of(root, table_images(root, read_shards(root, shards, choices), data_root, choices))
    if not 0 < len(names) <= _MAX_TABLES:
        raise NotLabelsError(f"{root} has {len(names):,} tables. Give the path of the one with the labels.")
    tables: dict[str, TableImages] = {}
    faults = {}
    for name in sorted(names, key=lambda name: part_named(name) in ("val", "test")):
        # A test table without the labels' column must not have another column taken for it.
        first = next(iter(tables.values()), None) if part_named(name) in ("val", "test") else None
        own = choices._replace(label_column=choices.label_column or (first.heading if first else None))
        try:
            with reading(root / name, "table"):
                tables[name] = table_images(root / name, read_grid(root / name, own), data_root, own)
        except NotLabelsError as fault:
            faults[name] = fault
    if not tables:
        raise next(iter(faults.values()))
    places = [(posixpath.dirname(name), part_named(name) or "pool") for name in tables]
    if len(set(places)) < len(places):
        raise InputError(f"{root} has several tables of labels: {first_few(list(tables))}. Give the path of one.")
    notes = [f"{fault} It is left out." for name, fault in faults.items() if part_named(name)]
    return source_of(root, _joined(root, tables, notes))


def _joined(root: Path, tables: dict[str, TableImages], notes: list[str]) -> TableImages:
    """Join tables. A row without a split is in the part that its table's path names, or for metadata its image's."""
    rows: list[Row] = []
    skipped: dict[str, list[str]] = {}
    if len(roots := {table.root for table in tables.values()}) == 1 and not min(roots).is_relative_to(root):
        root = min(roots)
    for name, table in tables.items():
        start = table.root.relative_to(root) if table.root.is_relative_to(root) else table.root
        for row in table.rows:
            place = f"{name}/{posixpath.dirname(row.path)}" if name in _METADATA else name
            rows.append(
                row._replace(path=(start / row.path).as_posix(), split=row.split or part_named(place) or "pool")
            )
        for reason, lines in table.skipped.items():
            skipped.setdefault(reason, []).extend(f"{name} {line}" for line in lines)
        notes += table.notes
    if len({row.split for row in rows}) == 1:
        rows = [row._replace(split="") for row in rows]
    return TableImages(root, rows, None, skipped, list(dict.fromkeys(notes)))
