"""Text from users: decoding files, reading and writing delimited tables, and comparing names."""

import contextlib
import csv
import io
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, TextIO

from apl_gym.errors import InputError

MAX_CLASSES = 50_000
DELIMITERS = ",;\t|"
HEADER_WITHIN_LINES = 50
SPREADSHEET_SUFFIXES = (".xlsx", ".xls", ".ods", ".numbers")

# Underscores, and the invisible characters that exports and pasting leave behind.
_GAPS = re.compile(r"[_\x00-\x1f\u200b\ufeff]")
# Control characters, and the stand-ins for a file name's bytes that are not UTF-8.
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]")
_FORMULA_STARTS = ("=", "+", "-", "@", "＝", "＋", "－", "＠", " ", "\t", "\r", "'")


@dataclass(frozen=True)
class DecodedText:
    """The content of a text file.

    Attributes:
        lines: The lines, with their ends as they were saved.
        is_unicode: Whether it was saved as Unicode. If not, letters outside ASCII may have been misread.
    """

    lines: list[str]
    is_unicode: bool = True

    @property
    def text(self) -> str:
        """The lines as one string."""
        return "".join(self.lines)

    def encoding_note(self, path: Path, values: Iterable[str]) -> str | None:
        """Return a warning that names those of the file's `values` that may have been misread, or None."""
        if self.is_unicode or not (doubtful := sorted({value for value in values if not value.isascii()})):
            return None
        return f"{path.name} is not UTF-8. If {first_few(list(map(repr, doubtful)), 3)} looks wrong, save it as UTF-8."


class TableRow(NamedTuple):
    """A row's cells, stripped of spaces, and the number (from 1) of the line on which it starts."""

    line: int
    cells: list[str]


@dataclass(frozen=True)
class Table:
    """Text read with one delimiter, from one line on.

    Attributes:
        source: The whole text.
        delimiter: The character between cells.
        title_lines: How many lines stand above the table.
    """

    source: DecodedText
    delimiter: str
    title_lines: int = 0

    @cached_property
    def header(self) -> list[str]:
        """The cells of the table's first line."""
        line = "".join(self.source.lines[self.title_lines : self.title_lines + 1])
        return next(self._parse([line[: csv.field_size_limit()]], self.title_lines)).cells

    def rows(self) -> Iterator[TableRow]:
        """Yield every row, the first and empty ones included."""
        return self._parse(self.source.lines[self.title_lines :], self.title_lines)

    def body(self) -> Iterator[TableRow]:
        """Yield the rows below the header, empty ones included."""
        return self._parse(self.source.lines[self.title_lines + 1 :], self.title_lines + 1)

    def _parse(self, lines: list[str], lines_before: int) -> Iterator[TableRow]:
        reader = csv.reader(lines, delimiter=self.delimiter, skipinitialspace=True)
        line = lines_before + 1
        try:
            for cells in reader:
                yield TableRow(line, [cell.strip() for cell in cells])
                line = lines_before + reader.line_num + 1
        except csv.Error as error:
            raise InputError(f"Line {line} cannot be read: {error}. Is a quotation mark left open?") from None


@contextlib.contextmanager
def reading(path: Path, kind: str) -> Iterator[None]:
    """Turn an `OSError` or `InputError` in the block into an `InputError` that names the file and its kind."""
    try:
        yield
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except InputError as error:
        raise type(error)(f"Cannot use the {kind} {path}. {error}") from None


def check_file_size(path: Path, max_bytes: int) -> None:
    """Raise an `InputError` if the file is larger than `max_bytes`."""
    if path.stat().st_size > max_bytes:
        raise InputError(f"It is larger than {max_bytes:,} bytes.")


def read_text(path: Path, *, max_bytes: int | None = None) -> DecodedText:
    """Decode a file saved as UTF-8, UTF-16, UTF-32 or Windows-1252. Call it within `reading`, to name the file.

    Raises:
        InputError: If the file is a spreadsheet, or larger than `max_bytes`.
        OSError: If it cannot be read.
    """
    from bs4 import UnicodeDammit  # slow to import, and most commands read no text file

    if path.suffix.lower() in SPREADSHEET_SUFFIXES:
        raise InputError("Save a spreadsheet as CSV.")
    if max_bytes is not None:
        check_file_size(path, max_bytes)
    decoded = UnicodeDammit(path.read_bytes(), user_encodings=["utf-8", "windows-1252"])
    lines = io.StringIO(decoded.unicode_markup or "", newline="").readlines()
    return DecodedText(lines, str(decoded.original_encoding).startswith("utf"))


def read_table(
    source: Path | DecodedText,
    accept: Callable[[Table], float],
    *,
    refusal: str = "It is not a table.",
    has_header: bool = True,
    delimiters: str = DELIMITERS,
    max_bytes: int | None = None,
) -> Table:
    """Find a table's delimiter and its first line. Call it within `reading`, to name the file.

    Args:
        source: A file, or text that is decoded already.
        accept: Tests one way to read the text, by its header or its shape. Lines are tried from the top, each with
            every delimiter, and the first `True` wins. If it gives scores instead, the first highest above 0 wins.
        refusal: The error's first sentence, if no way is accepted.
        has_header: Whether `accept` looks for a header, which may stand below some lines of titles.
        delimiters: The delimiters to try.
        max_bytes: The size of the largest file that is read.

    Raises:
        InputError: If no way is accepted, or as `read_text` does.
        OSError: If the file cannot be read.
    """
    text = source if isinstance(source, DecodedText) else read_text(source, max_bytes=max_bytes)
    best, best_score, fault = None, 0.0, None
    for title_lines in range(min(len(text.lines), HEADER_WITHIN_LINES) if has_header else 1):
        for delimiter in delimiters:
            table = Table(text, delimiter, title_lines)
            try:
                score = accept(table)
            except InputError as error:  # a wrong delimiter can leave a quotation mark open
                fault = fault or error
                continue
            if score is True:
                return table
            if score > best_score:
                best, best_score = table, score
    if best is None:
        first = next((line.strip()[:80] for line in text.lines if line.strip()), None)
        raise fault or InputError(f"{refusal} {f'It starts with {first!r}' if first else 'It is empty'}.")
    return best


def write_table(file: TextIO, header: Iterable[str], rows: Iterable[Iterable[object]]) -> None:
    """Write a CSV table. All text is quoted, for spreadsheets that split at semicolons and spaces too."""
    csv.writer(file, lineterminator="\n").writerow(header)
    csv.writer(file, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC).writerows(map(as_cell, row) for row in rows)


def as_cell(value: object) -> object:
    """Put an apostrophe before text that a spreadsheet would otherwise run as a formula."""
    return f"'{value}" if isinstance(value, str) and value.startswith(_FORMULA_STARTS) else value


def from_cell(cell: str) -> str:
    """Remove the apostrophe that `as_cell` adds."""
    return cell[1:] if cell.startswith("'") and cell.startswith(_FORMULA_STARTS, 1) else cell


def readable(name: str) -> str:
    """Return a class name as it goes into a prompt: single spaces for underscores, and accents composed (NFC)."""
    return " ".join(_GAPS.sub(" ", unicodedata.normalize("NFC", name)).split())


def folded(name: str) -> str:
    """Return a key that is equal for spellings of a name that differ in case, spacing or Unicode form."""
    return readable(unicodedata.normalize("NFKC", name)).casefold()


def loose(path: str) -> str:
    """Return a key that is equal for paths that Windows or macOS take to be the same."""
    return unicodedata.normalize("NFC", path).casefold()


def shown(path: str) -> str:
    r"""Return a file's name as one line of valid text, with `\xNN` for each character that cannot be printed."""
    return _UNPRINTABLE.sub(lambda match: f"\\x{ord(match[0]) & 0xFF:02x}", path)


def first_few(items: Sequence[object], count: int = 5, separator: str = ", ") -> str:
    """List the first items for a message, and say how many more there are."""
    more = f"{separator}and {len(items) - count:,} more" if len(items) > count else ""
    return separator.join(map(str, items[:count])) + more


def check_class_count(count: int, hint: str = "") -> None:
    """Raise an `InputError` for fewer than two classes, with `hint` added, or for more than `MAX_CLASSES`."""
    if count < 2:
        raise InputError(
            f"At least two classes are needed, but there {'is one' if count else 'are none'}. {hint}".strip()
        )
    if count > MAX_CLASSES:
        raise InputError(f"There are {count:,} classes; the limit is {MAX_CLASSES:,}.")
