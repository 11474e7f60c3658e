"""The reader for lists of class names, as people type them or save them."""

import json
import os
import re
import warnings
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from apl_gym.data.table_columns import HEADINGS, heading_key
from apl_gym.data.table_files import TEXT_SUFFIXES
from apl_gym.errors import InputError
from apl_gym.utils.text import (
    DELIMITERS,
    HEADER_WITHIN_LINES,
    SPREADSHEET_SUFFIXES,
    DecodedText,
    Table,
    check_class_count,
    first_few,
    folded,
    from_cell,
    read_table,
    read_text,
    readable,
    reading,
    shown,
)

ClassList = str | os.PathLike[str] | Iterable[str]
"""Class names: a list, one text with commas between them, or the path of a file."""

MAX_CLASS_NAME = 200
MAX_CLASS_LIST_BYTES = 20 * 10**6

_UNREAD_SUFFIXES = (".rtf", ".doc", ".docx", ".odt", ".pages", ".pdf", ".yaml", ".yml", ".xml", ".npy", ".npz", ".pkl")
_FILE_SUFFIXES = (*TEXT_SUFFIXES, *SPREADSHEET_SUFFIXES, *_UNREAD_SUFFIXES, ".json", ".names", ".md")
_HEADINGS = ("classnames", "name", "names", "classes", "categories", *HEADINGS["label"])
_ID_HEADING = re.compile(r"(class|label|category)?(id|idx|index|no|number|code)s?")
_BULLET = re.compile(r"^[-*•]\s+")
# "001.Dense forest" is how a folder or a label is spelt, while "1. cat" and "1.cat" are items of a list.
_PADDED = re.compile(r"0\d+\.(?=\S)")
_NUMBER = re.compile(rf"^(?!{_PADDED.pattern})(\d+)(?:[.):]\s+|[.)](?=[^\W\d])|\s+|[,;|]\s*)(?=\S)")


def class_list(given: ClassList) -> list[str]:
    """Return the class names in a list, a text with commas, or a file. Two spellings of one name count once.

    Raises:
        InputError: If the file cannot be read, a name is not valid, or there are too few or too many.
    """
    if isinstance(given, os.PathLike) or (isinstance(given, str) and _is_file_name(given)):
        path = Path(os.path.expanduser(given))  # noqa: PTH111 (Path's raises on "~" and an unknown user)
        with reading(path, "class list"):
            return _distinct(_from_file(path))
    if not isinstance(given, Iterable):
        raise InputError(f"The classes must be a list of names, or a file of them, not {given!r:.60}.")
    return _distinct(_from_text(given.splitlines()) if isinstance(given, str) else given)


def class_name(typed: object) -> str:
    """Return one typed class name in its clean form.

    Raises:
        InputError: If it is blank, too long or not text.
    """
    if not isinstance(typed, str):
        raise InputError(f"A class name must be text, not {typed!r:.60}.")
    if len(name := readable(typed)) > MAX_CLASS_NAME:
        raise InputError(f"The class name {name[:40]!r}… is longer than {MAX_CLASS_NAME} characters.")
    if not name or shown(name) != name:
        raise InputError(f"The class name {typed!r} is blank, or not valid text.")
    return name


def as_stored(listed: list[str], stored: Iterable[str]) -> list[str]:
    """Give listed names the spelling of a project's classes, which may lack a number: "Forest" for "001.Forest"."""
    spare = {folded(name): name for name in stored}
    for name in listed:
        spare.pop(folded(name), None)
    return [spare.pop(folded(re.sub(r"^\d+\.", "", name)), name) for name in listed]


def _is_file_name(text: str) -> bool:
    exists = os.path.isfile(os.path.expanduser(text))  # noqa: PTH111, PTH113 (these never raise)
    is_one_name = not set(text) & set(DELIMITERS + "\n")
    return exists or (
        is_one_name and (text.lower().endswith(_FILE_SUFFIXES) or text.startswith(("/", "./", "../", "~/")))
    )


def _distinct(typed: Iterable[str]) -> list[str]:
    names = [class_name(name) for name in typed]
    first = {folded(name): name for name in reversed(names)}
    counts = Counter(map(folded, names))
    check_class_count(len(counts), "Put commas between the names, or give a file with one on each line.")
    if twice := [first[key] for key, count in counts.items() if count > 1]:
        warnings.warn(f"These classes are listed more than once, and count once: {first_few(twice)}.", stacklevel=2)
    return [first[key] for key in counts]


def _from_file(path: Path) -> Iterable[str]:
    text = read_text(path, max_bytes=MAX_CLASS_LIST_BYTES)
    if path.suffix.lower() in _UNREAD_SUFFIXES:
        raise InputError("Save the names as plain text, with one on each line.")
    if note := text.encoding_note(path, map(str.strip, text.lines)):
        warnings.warn(note, stacklevel=2)
    lines = [line for line in text.lines if not line.startswith("```")]  # as pasted from a chat or a README
    if path.suffix.lower() == ".json":
        return _from_json("".join(lines))
    return _from_table(lines) if path.suffix.lower() in (".csv", ".tsv", ".tab") else _from_text(lines)


def _from_json(text: str) -> list[str]:
    """Read a JSON list, or a mapping between names and their numbers in either direction."""
    try:
        found = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"It is not valid JSON: {error}.") from None
    if isinstance(found, dict):
        if all(isinstance(value, int) for value in found.values()):
            return list(found)
        if all(key.isdecimal() for key in found):
            return list(found.values())
    if not isinstance(found, list):
        raise InputError('It must hold a list of names, such as ["cat", "dog"].')
    return found


def _from_text(lines: list[str]) -> list[str]:
    """Read a name from each line, or all from one. Comments, a title, bullets and numbering are dropped."""
    lines = [line.strip() for line in lines if readable(line) and not re.match(r"\s*#+(\s|$)", line)]
    if lines[:1] == ["["]:  # a printed list, over several lines
        lines = [" ".join(lines)]
    elif len(lines) > 1 and _has_columns(lines):
        return _from_table(lines)
    elif len(lines) > 1 and lines[0].endswith(":"):
        lines = lines[1:]
    elif len(lines) > 2 and heading_key(lines[0]) in _HEADINGS:
        _warn_of_heading(lines.pop(0))
    if len(lines) == 1:
        line = re.sub(r"^\[([^]]*)]$", r"\1", lines[0])  # as Python prints a list
        names = _cells([line])[0]
    else:
        names = _without_id_heading([_BULLET.sub("", line).rstrip(",;").strip() for line in _unnumbered(lines)])
        if several := [name for name in names if "," in name and not name.startswith('"')]:
            warnings.warn(f"Each line is one class, also with commas in it, as in {several[0]!r}.", stacklevel=2)
    return [re.sub(r"""^(["'“‘])(.*)(\1|[”’])$""", r"\2", name) for name in names if name]


def _has_columns(lines: list[str]) -> bool:
    """Tell whether a .txt file holds a table. Commas alone do not make columns: "tench, Tinca tinca" is a name."""
    bare = [_BULLET.sub("", line) for line in _unnumbered(lines)]
    titles = re.split("[,;]", lines[0])
    has_header = len(titles) > 1 and all(titles) and any(heading_key(title) in _HEADINGS for title in titles)
    return all(re.search(r"\t|[,;]." if has_header else r"\t|[,;]\d+$", line) for line in bare)


def _unnumbered(lines: list[str]) -> list[str]:
    """Drop leading numbers if they count the lines and the names differ without them: "1 euro" and "2 euro" stay."""
    numbers = [int(match[1][:9]) for line in lines if (match := _NUMBER.match(line))]
    names = [_NUMBER.sub("", line) for line in lines]
    counts = any(numbers == list(range(first, first + len(lines))) for first in (0, 1))
    return names if counts and len(set(names)) == len(names) else lines


def _from_table(lines: list[str]) -> list[str]:
    """Read the column with a heading such as "class", or else the only row, or the only column of words."""
    lines = [line for line in lines if not re.match(r"sep=.\s*$|#+\s", line)]
    rows = [row for row in _cells(lines) if any(row)]
    for number, row in enumerate(rows[:HEADER_WITHIN_LINES]):
        titles = list(map(heading_key, row))
        title = next((name for name in (*HEADINGS["label"][:2], *_HEADINGS) if name in titles), None)
        # In an only row, or below the top of an only column, "target" or "label" is more likely a class.
        is_placed = len(rows) > 1 and (number == 0 or len(row) > 1)
        if title and (title.startswith("class") or titles[0] == "id" or is_placed):
            column = titles.index(title)
            below = (cells[column] for cells in rows[number + 1 :] if column < len(cells))
            return [name for name in below if name and name != row[column]]
    words = {column for row in rows for column, cell in enumerate(row) if cell and not cell.isdecimal()}
    if len(rows) > 1 and len(words) > 1:
        raise InputError("It has several columns. Put the heading 'class' above the one with the names.")
    column = min(words, default=0)
    names = [name for row in rows for name in (row if len(rows) == 1 else row[column : column + 1]) if name]
    has_pandas_header = len(rows) > 2 and names[:1] == ["0"] and not any(map(str.isdecimal, names[1:]))
    return names[1:] if has_pandas_header else _without_id_heading(names) if len(rows) > 1 else names


def _without_id_heading(column: list[str]) -> list[str]:
    """Refuse a column of ids. Above words, "id" is a heading too, while "index" or "no" may well be a class."""
    if len(column) < 3 or not (heading := _ID_HEADING.fullmatch(heading_key(column[0]))):
        return column
    if all(re.search(r"\d", cell) for cell in column[1:]):
        raise InputError(f"It has only the column {column[0]!r}, and no names. Put those under the heading 'class'.")
    if heading[2] != "id":
        return column
    _warn_of_heading(column[0])
    return column[1:]


def _warn_of_heading(line: str) -> None:
    warnings.warn(f"The first line, {line!r}, is taken as a heading and not as a class.", stacklevel=3)


def _cells(lines: list[str]) -> list[list[str]]:
    """Split the lines at the delimiter that splits the most of the first ones."""
    first = read_table(DecodedText(lines[:HEADER_WITHIN_LINES]), _delimiter_score, has_header=False)
    table = Table(DecodedText(lines), first.delimiter)
    return [list(map(from_cell, row.cells)) for row in table.rows()]


def _delimiter_score(table: Table) -> int:
    return 1 + sum(len(row.cells) > 1 for row in table.rows())  # above 0, since one column is a table too
