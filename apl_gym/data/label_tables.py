"""A table with a path, a label and perhaps a split in each row."""

import contextlib
import csv
import functools
import io
import itertools
import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from bs4 import UnicodeDammit

from apl_gym.data.source import PART_NAMES, Source, own_source
from apl_gym.errors import InputError
from apl_gym.utils.text import first_few, folded, from_cell, loose

TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".tab")
SPREADSHEET_SUFFIXES = (".xlsx", ".xls", ".ods", ".numbers")
HEADER_WITHIN_LINES = 50
# What R, databases and spreadsheets write for a missing value.
NO_VALUE = re.compile(r"na|n/a|nan|<na>|null|#n/a|#[a-z/0]+[!?]", re.IGNORECASE)
# Without spaces and punctuation. Where a table has several for one column, the first is used.
HEADINGS = {
    "path": ("path", "filepath", "imagepath", "imgpath", "file", "filename", "imagefile", "image", "imagename", "img"),
    "label": ("classname", "labelname", "label", "labels", "class", "category", "target"),
    "split": ("split", "splits", "datasplit", "set", "subset", "partition"),
}


class Row(NamedTuple):
    line: int
    path: str
    label: str
    split: str = ""


def read_table(path: Path, data_root: Path | None = None) -> Source:
    """Paths in the table start at its folder or, if the images are not there, at `data_root`."""
    rows, notes = read_rows(path)
    with table_faults(path):
        _check(rows)
        root, find = _root(rows, [folder.expanduser().absolute() for folder in (path.parent, data_root) if folder])
        entries, repeats = _entries(rows, find)
    if odd := [f"{row.label!r} in line {row.line}" for row in rows if NO_VALUE.fullmatch(row.label)]:
        notes.append(f"These labels count as classes, but look like missing values: {first_few(odd, 3)}.")
    return own_source(path, root, entries, {"repeated rows": repeats}, notes)


def read_rows(path: Path) -> tuple[list[Row], list[str]]:
    """The rows as they stand, with any cell perhaps empty, and what the user should know about them."""
    with table_faults(path):
        lines, is_unicode = read_lines(path)
        rows = _whole_numbers(list(_rows(lines)))
    notes = list(_column_notes(lines))
    if not is_unicode and (doubtful := sorted({row.label for row in rows if not row.label.isascii()})):
        notes.append(f"{path.name} is not UTF-8. If {first_few(doubtful, 3)} looks wrong, save it as UTF-8.")
    return rows, notes


def read_lines(path: Path) -> tuple[list[str], bool]:
    """A text file's lines, and whether it was saved as Unicode."""
    if path.suffix.lower() in SPREADSHEET_SUFFIXES:
        raise InputError("Save a spreadsheet as CSV.")
    decoded = UnicodeDammit(path.read_bytes(), user_encodings=["utf-8", "windows-1252"])
    lines = io.StringIO(decoded.unicode_markup or "", newline="").readlines()
    return lines, str(decoded.original_encoding).startswith("utf")


@contextlib.contextmanager
def table_faults(path: Path, kind: str = "table") -> Iterator[None]:
    """Names the file in every fault."""
    try:
        yield
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except InputError as error:
        raise InputError(f"Cannot use the {kind} {path}. {error}") from None


def _rows(lines: list[str]) -> Iterator[Row]:
    header_line, delimiter, header = _header(lines)
    columns = _columns(header)
    reader = csv.reader(lines[header_line:], delimiter=delimiter, skipinitialspace=True)
    line = header_line + 1
    try:
        for cells in reader:
            cells = [cell.strip() for cell in cells] + [""] * len(header)
            values = [from_cell(cells[column]) for column in columns]
            if any(cells[len(header) :]):
                raise InputError(f"Line {line} has more cells than the header. Quote a cell that has {delimiter!r}.")
            if any(delimiter in value and "\n" in value for value in values):
                raise InputError(f"Line {line} opens a quotation mark that it does not close.")
            if any(values) and list(map(heading, values)) != [header[column] for column in columns]:
                yield Row(line, *values)
            line = header_line + reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"Line {line} cannot be read: {error}. Is a quotation mark left open?") from None


def _header(lines: list[str]) -> tuple[int, str, list[str]]:
    """The header is the first line in which some delimiter sets a path column apart from a label column."""
    for (number, line), delimiter in itertools.product(enumerate(lines[:HEADER_WITHIN_LINES], 1), ",;\t|"):
        cells = next(csv.reader([line[: csv.field_size_limit()]], delimiter=delimiter, skipinitialspace=True))
        header = list(map(heading, cells))
        if all(set(header) & set(HEADINGS[column]) for column in ("path", "label")):
            return number, delimiter, header
    first = next((line.strip()[:80] for line in lines if line.strip()), None)
    found = f"It starts with {first!r}" if first else "It is empty"
    raise InputError(f"It needs a header that names the columns 'path' and 'label', and perhaps 'split'. {found}.")


def heading(cell: str) -> str:
    return re.sub(r"[\W_]", "", cell.casefold())


def _columns(header: list[str]) -> list[int]:
    used = [next((name for name in names if name in header), None) for names in HEADINGS.values()]
    if twice := [name for name in used if name and header.count(name) > 1]:
        raise InputError(f"Two columns are called {twice[0]!r}. Rename the one that should not be used.")
    return [header.index(name) for name in used if name]


def _column_notes(lines: list[str]) -> Iterator[str]:
    """Columns that are not used, though the user may expect it."""
    header_line, delimiter, header = _header(lines)
    titles, *rows = csv.reader(lines[header_line - 1 :], delimiter=delimiter, skipinitialspace=True)
    used = _columns(header)
    for (kind, names), chosen in zip(HEADINGS.items(), used, strict=False):
        for column in (column for column, name in enumerate(header) if name in names and column != chosen):
            yield f"The {kind} comes from the column {titles[chosen]!r}; {titles[column]!r} is not used."
    if len(used) < len(HEADINGS):
        for column in sorted(set(range(len(titles))) - set(used)):
            values = {folded(row[column]) for row in rows if column < len(row)} - {"", folded(titles[column])}
            if values and values <= PART_NAMES.keys():
                yield f"The column {titles[column]!r} looks like a split, but is not used. To use it, call it 'split'."


def _check(rows: list[Row]) -> None:
    if not rows:
        raise InputError("It has a header, but no rows.")
    split = any(row.split for row in rows)
    faults = []
    for row in rows:
        if not row.path or "\0" in row.path:
            faults.append(f"line {row.line} has no path")
        elif not folded(row.label):
            faults.append(f"line {row.line} ({row.path!r}) has no label")
        elif split and folded(row.split) not in PART_NAMES:
            faults.append(f"line {row.line} has the split {row.split!r}, not train, val or test")
    if faults:
        raise InputError(f"Mend or remove these rows: {first_few(faults, 10, '; ')}.")


def _whole_numbers(rows: list[Row]) -> list[Row]:
    """pandas writes the class 1 as 1.0 once its column has had a gap."""
    if not all(re.fullmatch(r"-?\d+(\.0+)?", row.label) for row in rows if row.label):
        return rows
    return [row._replace(label=row.label.partition(".")[0]) for row in rows]


def _root(rows: list[Row], folders: list[Path]) -> tuple[Path, Callable[[str], str]]:
    for folder in folders:
        find = _finder(folder)
        if any(_exists(folder / find(row.path)) for row in rows):
            return folder, find
    raise InputError(
        f"None of its images, such as {rows[0].path!r}, is in {' or '.join(map(str, folders))}. "
        "Paths start at the table's folder, or at data_root."
    )


def _exists(path: Path) -> bool:
    return posixpath.exists(path)  # Path.exists raises on a name that is too long.


def _finder(root: Path) -> Callable[[str], str]:
    """A function from a path as it was typed on Windows or macOS to the file's real name under `root`."""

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


def _entries(rows: list[Row], find: Callable[[str], str]) -> tuple[dict[str, list[tuple[str, str]]], list[str]]:
    entries, repeats = defaultdict(list), []
    first_rows: dict[str, Row] = {}
    seen = set()
    for row in rows:
        name, part = find(row.path), PART_NAMES.get(folded(row.split), "pool")
        first = first_rows.setdefault(name, row)
        if folded(first.label) != folded(row.label):
            raise InputError(f"{name} is {first.label!r} in line {first.line}, but {row.label!r} in line {row.line}.")
        if (name, part) in seen:
            repeats.append(f"line {row.line}")
        else:
            seen.add((name, part))
            entries[part].append((name, row.label))
    return entries, repeats
