"""A user's confusion matrix: an array, a data frame, or a table as a spreadsheet or NumPy saves it."""

import contextlib
import csv
import numbers
import os
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from apl_gym.data.label_tables import read_lines, table_faults
from apl_gym.errors import InputError, unknown_name
from apl_gym.utils.text import first_few, folded

MOST_BYTES = 64 << 20
_TOTALS = {"total", "totals", "grand total", "sum", "all"}


def confusion_matrix(given: Any, class_names: Sequence[str]) -> np.ndarray:
    """(K, K), with a row for each true class that sums to 1. Counts and percentages will do."""
    if isinstance(given, numbers.Real):
        raise InputError(f"`noise` is the kind of noise. For a share of wrong answers, give noise_rate={given}.")
    if hasattr(given, "to_csv"):  # a data frame, whose headings may be in another order than the classes
        return _parsed(given.to_csv().splitlines(keepends=True), class_names)
    if not isinstance(given, str | os.PathLike):
        return _checked(given, class_names)
    path = Path(given).expanduser()
    if not path.suffix and not os.path.exists(path):  # noqa: PTH110 (never raises)
        raise InputError(f"{unknown_name('noise', str(given), ['symmetric', 'pair'])} Or give a confusion matrix.")
    with table_faults(path, "confusion matrix"):
        if path.stat().st_size > MOST_BYTES:
            raise InputError(f"It may have at most {MOST_BYTES >> 20} MB.")
        try:
            if path.suffix.lower() == ".npy":
                return _checked(np.load(path, allow_pickle=False), class_names)
            return _parsed(read_lines(path)[0], class_names)
        except (ValueError, EOFError, csv.Error) as error:
            raise InputError(str(error)) from None


def _checked(given: Any, class_names: Sequence[str]) -> np.ndarray:
    size = len(class_names)
    try:
        matrix = np.asarray(given, dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(f"A confusion matrix must be {size} rows of {size} numbers: {error}") from None
    if matrix.shape != (size, size):
        raise InputError(f"The confusion matrix has shape {matrix.shape}, but there are {size} classes.")
    totals = matrix.sum(axis=1)
    if len(bad := np.flatnonzero(~np.isfinite(totals) | (matrix < 0).any(axis=1) | (totals == 0))):
        raise InputError(
            f"The confusion matrix's row for {class_names[bad[0]]!r} must be finite, not negative, and not all zero."
        )
    return matrix / totals[:, None]


def _parsed(lines: list[str], class_names: Sequence[str]) -> np.ndarray:
    """Class names may head the columns, the rows or both, in any order. Without names, the order is the classes'."""
    size = len(class_names)
    tables = ((delimiter, _cells(lines, delimiter, size)) for delimiter in "\t;, ")
    delimiter, rows = next((table for table in tables if table[1] and len(table[1][-1]) >= size), ("", []))
    rows = _without_totals(rows, _TOTALS - set(map(folded, class_names)))
    if len(rows) not in (size, size + 1):
        raise InputError(f"It needs {size} rows of {size} numbers, one for each class, under at most one of headings.")
    header = rows.pop(0)[-size:] if len(rows) > size else None
    if len(widths := {len(row) for row in rows}) > 1 or max(widths) not in (size, size + 1):
        raise InputError(f"Each row needs {size} numbers, after the class's name if it is given, and nothing else.")
    columns = list(range(size)) if header is None else _positions(header, class_names)
    heads, counted = [row[0] for row in rows], list(map(str, range(size)))
    is_pandas_index = heads == counted and set(header or counted) != set(counted)
    order = columns if widths == {size} or is_pandas_index else _positions(heads, class_names)
    cells = [[rows[row][column - size] for column in (order if header is None else columns)] for row in order]
    return _values(cells, delimiter, class_names)


def _cells(lines: list[str], delimiter: str, size: int) -> list[list[str]]:
    """The rows that hold anything, without titles, a spreadsheet's `sep=` line, or its empty last columns."""
    stripped = ([cell.strip() for cell in row] for row in csv.reader(lines, delimiter=delimiter, skipinitialspace=True))
    rows = [row for row in stripped if any(row[1:]) or (any(row) and not re.search(r"[^\d\s.,%eE+-]", row[0]))]
    width = max((place for row in rows for place, cell in enumerate(row, 1) if cell), default=0)
    return [row[: max(width, size)] for row in rows]


def _without_totals(rows: list[list[str]], words: set[str]) -> list[list[str]]:
    if rows and folded(rows[-1][0]) in words:
        rows = rows[:-1]
    return [row[:-1] for row in rows] if rows and folded(rows[0][-1]) in words else rows


def _positions(headings: list[str], class_names: Sequence[str]) -> list[int]:
    """Where each class stands among the headings, which are class names or class numbers."""
    places = {folded(heading): place for place, heading in enumerate(headings)}
    for keys in ([folded(name) for name in class_names], list(map(str, range(len(class_names))))):
        if places.keys() == set(keys) and len(places) == len(class_names):
            return [places[key] for key in keys]
    if missing := [name for name in class_names if folded(name) not in places]:
        raise InputError(f"Its headings must name each class once, but lack {first_few(missing, 3)}.")
    raise InputError("Two classes have one name, so leave the headings out, or use class numbers from 0.")


def _values(cells: list[list[str]], delimiter: str, class_names: Sequence[str]) -> np.ndarray:
    """By the decimal mark with which every cell is a number. Where commas set the cells apart, a point is preferred."""
    distinct, readings = dict.fromkeys(cell for row in cells for cell in row), []
    by_point, by_comma = ({cell: _number(cell, mark) for cell in distinct} for mark in ".,")
    for values in (by_point, by_comma):
        if None not in values.values():
            readings.append(_checked([[values[cell] for cell in row] for row in cells], class_names))
    if not readings:
        if wrong := [cell for cell in distinct if by_point[cell] is None and by_comma[cell] is None]:
            raise InputError(f"{wrong[0]!r} is not a number.")
        raise InputError("Some of its numbers have a decimal point, and others a decimal comma.")
    if delimiter != "," and not np.allclose(readings[0], readings[-1]):
        doubtful = next(cell for cell in distinct if by_point[cell] != by_comma[cell])
        raise InputError(f"{doubtful!r} may be thousands or a decimal. Leave out thousands marks, or add a decimal 0.")
    return readings[0]


def _number(cell: str, mark: str) -> float | None:
    digits, other = unicodedata.normalize("NFKC", cell).removesuffix("%").strip(), ".,".replace(mark, "")
    if re.match(rf"[1-9]\d{{0,2}}([{other} ']\d{{3}})+([{mark}]|$)", digits):
        digits = re.sub(f"[{other} ']", "", digits)
    with contextlib.suppress(ValueError):
        if other not in digits:
            return float(digits.replace(",", ".") or 0) / (100 if cell.endswith("%") else 1)
    return None
