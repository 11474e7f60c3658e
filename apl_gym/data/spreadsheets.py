"""Tables for spreadsheets, in which a name stays text."""

import csv
from collections.abc import Iterable
from typing import TextIO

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
