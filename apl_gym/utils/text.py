"""How names are compared and shown.

The largest input that is accepted. Each limit is checked before the work that it guards.

Tables for spreadsheets, in which a name stays text.
"""

import csv
import re
import unicodedata
from collections.abc import Iterable, Sequence
from typing import TextIO

from apl_gym.errors import InputError

# Underscores, and the invisible characters that exports and pasting leave behind.
_GAPS = re.compile(r"[_\x00-\x1f\u200b\ufeff]")
# Control characters, and the stand-ins for a file name's bytes that are not UTF-8.
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]")


def readable(name: str) -> str:
    """A class name as it goes into a prompt. macOS stores accents apart from their letters, so they are joined."""
    return " ".join(_GAPS.sub(" ", unicodedata.normalize("NFC", name)).split())


def folded(name: str) -> str:
    """The form in which two spellings of one name are equal."""
    return readable(unicodedata.normalize("NFKC", name)).casefold()


def loose(path: str) -> str:
    """A path as Windows and macOS compare it."""
    return unicodedata.normalize("NFC", path).casefold()


def shown(path: str) -> str:
    """A file's name as one line of valid text. What cannot be printed is written as \\xNN."""
    return _UNPRINTABLE.sub(lambda match: f"\\x{ord(match[0]) & 0xFF:02x}", path)


def first_few(items: Sequence[object], count: int = 5, separator: str = ", ") -> str:
    more = f"{separator}and {len(items) - count:,} more" if len(items) > count else ""
    return separator.join(map(str, items[:count])) + more


MAX_PIXELS = 150_000_000
MAX_IMAGE_BYTES = 2 * 10**9
MAX_CLASSES = 50_000
MAX_CLASS_NAME = 200
MAX_CLASS_LIST_BYTES = 20 * 10**6
MAX_EMBEDDING_BYTES = 128 * 10**9


def check_class_count(count: int, hint: str = "") -> None:
    if count < 2:
        raise InputError(
            f"At least two classes are needed, but there {'is one' if count else 'are none'}. {hint}".strip()
        )
    if count > MAX_CLASSES:
        raise InputError(f"There are {count:,} classes; the limit is {MAX_CLASSES:,}.")


_FORMULA_STARTS = ("=", "+", "-", "@", "＝", "＋", "－", "＠", " ", "\t", "\r", "'")


def as_cell(value: object) -> object:
    """A spreadsheet runs a cell that begins like a formula, unless an apostrophe comes first."""
    return f"'{value}" if isinstance(value, str) and value.startswith(_FORMULA_STARTS) else value


def from_cell(cell: str) -> str:
    """The text that `as_cell` was given."""
    return cell[1:] if cell.startswith("'") and cell.startswith(_FORMULA_STARTS, 1) else cell


def write_table(file: TextIO, header: Iterable[str], rows: Iterable[Iterable[object]]) -> None:
    """All text is quoted, for spreadsheets that split at semicolons and spaces too."""
    csv.writer(file, lineterminator="\n").writerow(header)
    csv.writer(file, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC).writerows(map(as_cell, row) for row in rows)
