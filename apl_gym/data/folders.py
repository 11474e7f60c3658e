"""A folder for each class, with or without train, val and test above them."""

from collections import defaultdict
from collections.abc import Iterator
from os import scandir
from pathlib import Path

from apl_gym.data.images import SUFFIXES
from apl_gym.data.limits import check_class_count
from apl_gym.data.names import first_few, folded
from apl_gym.data.source import Source, own_source
from apl_gym.data.splits import PART_NAMES
from apl_gym.errors import InputError

SYSTEM_FILES = {"__macosx", "thumbs.db", "desktop.ini", "@eadir", "__pycache__", "$recycle.bin"}
NO_CLASS = "not in a class's folder"


class Tree:
    """Lists the folders and images under `root`, and remembers what it passed over. A folder's name ends in "/"."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.skipped: dict[str, list[str]] = defaultdict(list)

    def children(self, folder: str = "") -> tuple[list[str], list[str]]:
        """The folders and the images directly in `folder`."""
        try:
            entries = sorted(scandir(self.root / folder), key=lambda entry: entry.name)
        except OSError as error:
            raise InputError(f"Cannot list {self.root / folder}: {error.strerror}.") from None
        folders, images = [], []
        for entry in entries:
            name = folder + entry.name
            if entry.name.startswith(".") or entry.name.lower() in SYSTEM_FILES:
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
        folders, images = self.children(folder)
        yield from images
        for inner in folders:
            yield from self.images(inner)

    def _leads_back(self, name: str) -> bool:
        try:
            target = (self.root / name).resolve()
        except (OSError, RuntimeError):
            return True
        return any((self.root / above).resolve().is_relative_to(target) for above in Path(name).parents)


def folder_name(folder: str) -> str:
    return folder.removesuffix("/").rpartition("/")[2]


def read_folder(path: Path) -> Source:
    tree = Tree(path.absolute())
    folders, loose = tree.children()
    # Unpacking an archive often leaves everything inside one more folder.
    while len(folders) == 1 and not loose and (inner := Tree(tree.root / folders[0])).children()[0]:
        tree = Tree(inner.root)
        folders, loose = tree.children()
    tree.skipped[NO_CLASS] += loose

    entries: dict[str, list[tuple[str, str]]] = defaultdict(list)
    for part, class_folders in _class_folders(tree, folders):
        check_class_count(max(2, len(class_folders)))
        for folder in class_folders:
            label = folder_name(folder)
            entries[part] += (pairs := [(name, label) for name in tree.images(folder)])
            if not pairs:
                tree.skipped["folders without images"].append(folder)
    strays = tree.skipped[NO_CLASS]
    if not any(entries.values()):
        found = f"has images ({first_few(strays, 2)}), but none in a class's folder" if strays else "has no images"
        raise InputError(f"{path} {found}. Make a folder for each class, or give a table of paths and labels.")
    notes = [f"Images that are {NO_CLASS} are left out: {first_few(strays, 3)}."] if strays else []
    return own_source(path, tree.root, entries, tree.skipped, notes)


def _class_folders(tree: Tree, folders: list[str]) -> Iterator[tuple[str, list[str]]]:
    parts = {folder: PART_NAMES.get(folded(folder_name(folder))) for folder in folders}
    # "train" and "pool" can be classes too. Parts come at least in twos, and have class folders in them.
    nested = [folder for folder, part in parts.items() if part and Tree(tree.root).children(folder)[0]]
    if not nested or sum(map(bool, parts.values())) < 2:
        yield "pool", folders
        return
    for folder, part in parts.items():
        if part:
            class_folders, loose = tree.children(folder)
            tree.skipped[NO_CLASS] += loose
            yield part, class_folders
        else:
            tree.skipped[NO_CLASS] += tree.images(folder)
