"""The reader for a label table, which has an image's path, its label and perhaps its split in each row."""

import functools
import itertools
import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from apl_gym.data.junk import JUNK, NONE_OF_THESE, means_junk
from apl_gym.data.source import PART_NAMES, Source, make_source
from apl_gym.errors import InputError
from apl_gym.utils.text import Table, first_few, folded, from_cell, loose, read_table, reading

TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".tab")
# What R, databases and spreadsheets write for a missing value.
NO_VALUE = re.compile(r"na|n/a|nan|<na>|null|#n/a|#[a-z/0]+[!?]", re.IGNORECASE)
# The headings of each column, as `heading_key` gives them. Where a table has several for one column, the first is used.
HEADINGS = {
    "path": ("path", "filepath", "imagepath", "imgpath", "file", "filename", "imagefile", "image", "imagename", "img"),
    "label": ("classname", "labelname", "label", "labels", "class", "category", "target"),
    "split": ("split", "splits", "datasplit", "set", "subset", "partition"),
}
_NO_HEADER = "It needs a header that names the columns 'path' and 'label', and perhaps 'split'."


class Row(NamedTuple):
    """One row of a label table, with the number of the line on which it starts."""

    line: int
    path: str
    label: str
    split: str = ""


def read_label_table(path: Path, data_root: Path | None = None) -> Source:
    """Read a label table whose paths start at its own folder or, if the images are not there, at `data_root`.

    Raises:
        InputError: If a row is incomplete, an image has two labels, or none of the images is found.
    """
    rows, notes = read_rows(path)
    with reading(path, "table"):
        _check_rows(rows)
        root, find = _find_root(rows, [folder.expanduser().absolute() for folder in (path.parent, data_root) if folder])
        entries, repeats = _entries(rows, find)
    return make_source(path, root, entries, {"repeated rows": repeats}, notes)


def read_rows(path: Path) -> tuple[list[Row], list[str]]:
    """Read a label table without looking for its images.

    Returns:
        The rows, in which any cell may be empty, and what the user should know about them.

    Raises:
        InputError: If the file cannot be read, has no header, or has a row that cannot be parsed.
    """
    with reading(path, "table"):
        table = read_table(path, _has_header, refusal=_NO_HEADER)
        columns = _used_columns(table)
        rows = _whole_numbers(list(_parse_rows(table, columns)))
        notes = list(_column_notes(table, columns))
    if note := table.source.encoding_note(path, (row.label for row in rows)):
        notes.append(note)
    return rows, notes


def heading_key(cell: str) -> str:
    """Return a heading in lower case, without spaces and punctuation."""
    return re.sub(r"[\W_]", "", cell.casefold())


def label_key(label: str) -> str:
    """Return a key that is equal for all spellings of one label."""
    return NONE_OF_THESE if means_junk(label) else folded(label)


def _has_header(table: Table) -> bool:
    header = set(map(heading_key, table.header))
    return all(header.intersection(HEADINGS[column]) for column in ("path", "label"))


def _used_columns(table: Table) -> list[int]:
    """Return the indices of the path column, the label column and any split column, whatever that is called."""
    header = list(map(heading_key, table.header))
    used = [next((name for name in names if name in header), None) for names in HEADINGS.values()]
    if twice := [name for name in used if name and header.count(name) > 1]:
        raise InputError(f"Two columns are called {twice[0]!r}. Rename the one that should not be used.")
    columns = [header.index(name) for name in used if name]
    others = (column for column in range(len(header)) if column not in columns and _holds_split(table, column))
    return columns + list(itertools.islice(others, len(HEADINGS) - len(columns)))


def _holds_split(table: Table, column: int) -> bool:
    """Tell whether most of a column names parts, the pool and another. A stray value is then a row's error."""
    names = (folded(row.cells[column]) for row in table.body() if column < len(row.cells))
    parts = Counter(PART_NAMES.get(name) for name in names if name)
    return parts.pop(None, 0) < parts.total() and {"pool"} < parts.keys()


def _parse_rows(table: Table, columns: list[int]) -> Iterator[Row]:
    """Yield the rows that hold anything, without repeats of the header."""
    header, delimiter = list(map(heading_key, table.header)), table.delimiter
    for line, given in table.body():
        cells = given + [""] * len(header)
        values = [from_cell(cells[column]) for column in columns]
        if any(cells[len(header) :]):
            raise InputError(f"Line {line} has more cells than the header. Quote a cell that has {delimiter!r}.")
        if any(delimiter in value and "\n" in value for value in values):
            raise InputError(f"Line {line} opens a quotation mark that it does not close.")
        if any(values) and list(map(heading_key, values)) != [header[column] for column in columns]:
            yield Row(line, *values)


def _column_notes(table: Table, used: list[int]) -> Iterator[str]:
    """Yield a note for each column that is not used, though the user may expect it to be."""
    titles = table.header
    header = list(map(heading_key, titles))
    for (kind, names), chosen in zip(HEADINGS.items(), used, strict=False):
        for column in (column for column, name in enumerate(header) if name in names and column != chosen):
            yield f"The {kind} comes from the column {titles[chosen]!r}; {titles[column]!r} is not used."
        if header[chosen] not in names:
            yield f"The {kind} comes from the column {titles[chosen]!r}. To use another, call that one {kind!r}."


def _whole_numbers(rows: list[Row]) -> list[Row]:
    """Read "1.0" as "1" if all labels are whole numbers: pandas writes them so once their column has had a gap."""
    if not all(re.fullmatch(r"-?\d+(\.0+)?", row.label) for row in rows if row.label and not means_junk(row.label)):
        return rows
    return [row._replace(label=re.sub(r"\.0+$", "", row.label)) for row in rows]


def _check_rows(rows: list[Row]) -> None:
    if not rows:
        raise InputError("It has a header, but no rows.")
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


def _find_root(rows: list[Row], folders: list[Path]) -> tuple[Path, Callable[[str], str]]:
    """Return the first folder that has any of the images, and its path resolver."""
    for folder in folders:
        find = _path_resolver(folder)
        if any(_exists(folder / find(row.path)) for row in rows):
            return folder, find
    raise InputError(
        f"None of its images, such as {rows[0].path!r}, is in {' or '.join(map(str, folders))}. "
        "Paths start at the table's folder, or at data_root."
    )


def _path_resolver(root: Path) -> Callable[[str], str]:
    """Return a function from a path as it was typed on Windows or macOS to the file's real name under `root`."""

    @functools.cache
    def listing(folder: Path) -> dict[str, list[str]]:
        names = defaultdict(list)
        for child in folder.glob("*") if _exists(folder) else ():
            names[loose(child.name)].append(child.name)
        return names

    def find(typed: str) -> str:
        path = root / posixpath.normpath(typed.replace("\\", "/"))
        if not _exists(path):
            real = Path(path.anchor)
            for part in path.parts[1:]:
                alike = listing(real).get(loose(part), [])
                real /= alike[0] if len(alike) == 1 else part
            path = real
        return (path.relative_to(root) if path.is_relative_to(root) else path).as_posix()

    return find


def _exists(path: Path) -> bool:
    return posixpath.exists(path)  # Path.exists raises on a name that is too long.


def _entries(rows: list[Row], find: Callable[[str], str]) -> tuple[dict[str, list[tuple[str, str]]], list[str]]:
    """Return the (path, label) pairs of each part, and the lines that only repeat another."""
    entries, repeats = defaultdict(list), []
    first_rows: dict[str, Row] = {}
    seen = set()
    for row in rows:
        name, part = find(row.path), PART_NAMES.get(folded(row.split), "pool")
        first = first_rows.setdefault(name, row)
        if label_key(first.label) != label_key(row.label):
            raise InputError(f"{name} is {first.label!r} in line {first.line}, but {row.label!r} in line {row.line}.")
        if (name, part) in seen:
            repeats.append(f"line {row.line}")
        else:
            seen.add((name, part))
            entries[part].append((name, row.label))
    return entries, repeats
