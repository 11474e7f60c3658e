"""The reader for a folder of images: a subfolder for each class, with or without train, val and test above them."""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from os import scandir
from pathlib import Path

from apl_gym.data.images import SUFFIXES
from apl_gym.data.junk import means_junk
from apl_gym.data.source import PART_NAMES, Source, make_source
from apl_gym.errors import InputError
from apl_gym.utils.text import check_class_count, first_few, folded, shown

_SYSTEM_FILES = {"__macosx", "thumbs.db", "desktop.ini", "@eadir", "__pycache__", "$recycle.bin"}
_NO_CLASS = "not in a class's folder"


class FolderTree:
    """Lists the folders and images under `root`, and records in `skipped` what it passed over, by reason.

    Names are paths from `root`. A folder's name ends in "/", and that of `root` itself is empty.
    """

    def __init__(self, root: Path) -> None:
        self.root = root
        self.skipped: dict[str, list[str]] = defaultdict(list)

    def children(self, folder: str = "") -> tuple[list[str], list[str]]:
        """Return the folders and the images directly in `folder`, sorted by name."""
        try:
            entries = sorted(scandir(self.root / folder), key=lambda entry: entry.name)
        except OSError as error:
            raise InputError(f"Cannot list {self.root / folder}: {error.strerror}.") from None
        folders, images = [], []
        for entry in entries:
            name = folder + entry.name
            if is_system_file(entry.name):
                self.skipped["hidden or system files"].append(name)
            elif entry.is_symlink() and self._leads_back(name):
                self.skipped["links that lead in a circle"].append(name)
            elif entry.is_dir():
                folders.append(f"{name}/")
            elif entry.name.lower().endswith(SUFFIXES):
                images.append(name)
            else:
                self.skipped["not images"].append(name)
        return folders, images

    def images(self, folder: str) -> Iterator[str]:
        """Yield the images in `folder`, at any depth."""
        folders, images = self.children(folder)
        yield from images
        for inner in folders:
            yield from self.images(inner)

    def lack_of_images(self) -> str:
        """Say what the listed folders have instead of images, as the rest of a sentence."""
        others = list(map(shown, dict.fromkeys(self.skipped["not images"])))
        return "has no images" + f", only files of other kinds ({first_few(others, 3)})" * bool(others)

    def _leads_back(self, name: str) -> bool:
        try:
            target = (self.root / name).resolve()
        except (OSError, RuntimeError):
            return True
        return any((self.root / above).resolve().is_relative_to(target) for above in Path(name).parents)


def read_folder(path: Path) -> Source:
    """Read a folder of class folders.

    Raises:
        InputError: If it has fewer than two classes, or it is not clear which level holds the classes.
    """
    tree = FolderTree(_innermost(path.absolute()))
    entries: dict[str, list[tuple[str, str]]] = defaultdict(list)
    deeper = []
    for part, class_folders in _class_folders(tree):
        check_class_count(max(2, len(class_folders)))
        _check_level(tree, class_folders)
        for folder in class_folders:
            label, names = folder_name(folder), list(tree.images(folder))
            entries[part] += ((name, label) for name in names)
            deeper += [name for name in names if "/" in name.removeprefix(folder)][:1]
            if not names:
                tree.skipped["folders without images"].append(folder)
    strays = tree.skipped[_NO_CLASS]
    if not any(entries.values()):
        found = f"has images ({first_few(strays, 2)}), but none in a class's folder"
        found = found if strays else tree.lack_of_images()
        hint = " To label them yourself, use `apl label`." if strays else ""
        raise InputError(f"{path} {found}. Make a folder for each class, or give a table of paths and labels.{hint}")
    if len(labels := {label for pairs in entries.values() for _, label in pairs}) == 1:
        raise InputError(
            f"At least two classes are needed, but the only folder with images in {tree.root} is {labels.pop()!r}. "
            "If the classes' folders are inside that one, give its path."
        )
    notes = [f"Images that are {_NO_CLASS} are left out: {first_few(strays, 3)}."] if strays else []
    if empty := tree.skipped["folders without images"]:
        notes.append(f"These folders hold no images, and are left out: {first_few(empty)}.")
    if split_file := next(path.glob("split_zhou_*.json"), None):
        notes.append(f"{split_file.name} is not used, since the first image that it lists is not in this folder.")
    if deeper:
        notes.append(f"Folders inside a class's folder count as that class, as for {deeper[0]}.")
    return make_source(path, tree.root, entries, tree.skipped, notes)


def is_system_file(name: str) -> bool:
    """Tell whether a file or folder is hidden, or one that an operating system leaves behind."""
    return name.startswith(".") or name.lower() in _SYSTEM_FILES


def folder_name(folder: str) -> str:
    """Return the last part of a folder's path."""
    return folder.removesuffix("/").rpartition("/")[2]


def _check_level(tree: FolderTree, class_folders: list[str]) -> None:
    """Refuse folders that all hold the same subfolders: the classes may be a level further down."""
    contents = [FolderTree(tree.root).children(folder) for folder in class_folders]
    inner = {tuple(folded(folder_name(folder)) for folder in folders) for folders, _ in contents}
    has_images = any(images for _, images in contents)
    if len(contents) > 1 and len(inner) == 1 and len(names := inner.pop()) > 1 and not has_images:
        raise InputError(
            f"In {tree.root}, each of {first_few(class_folders)} holds the folders {first_few(names)}, so it is not "
            "clear which are the classes. Call the upper ones train, val and test, or give a table of paths and labels."
        )


def _innermost(root: Path) -> Path:
    """Descend through the single folders that unpacking an archive often leaves around the images."""
    tree = FolderTree(root)
    folders, images = tree.children()
    filled = list(itertools.islice((folder for folder in folders if any(tree.images(folder))), 2))
    if len(filled) == 1 and not images and tree.children(filled[0])[0]:
        return _innermost(root / filled[0])
    return root


def _class_folders(tree: FolderTree) -> Iterator[tuple[str, list[str]]]:
    """Yield each part with its class folders."""
    folders, images = tree.children()
    tree.skipped[_NO_CLASS] += images
    parts = {folder: PART_NAMES.get(folded(folder_name(folder))) for folder in folders}
    # "train" and "pool" can be classes too; beside "val" or "test", they are parts.
    if len(set(parts.values()) - {None}) < 2:
        yield "pool", folders
        return
    for folder, part in parts.items():
        if part:
            class_folders, images = tree.children(folder)
            tree.skipped[_NO_CLASS] += images
            yield part, class_folders
        elif means_junk(folder_name(folder)):
            yield "pool", [folder]
        else:
            tree.skipped[_NO_CLASS] += tree.images(folder)
