"""A user's confusion matrix: an array, or a table as a spreadsheet or NumPy saves it."""

import csv
import io
import numbers
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from bs4 import UnicodeDammit

from apl_gym.data.names import first_few, folded
from apl_gym.errors import InputError, unknown_name

MOST_BYTES = 64 << 20
_THOUSANDS = re.compile(r"[1-9]\d{0,2}(,\d{3})+")


def confusion_matrix(given: Any, class_names: Sequence[str]) -> np.ndarray:
    """(K, K), with a row for each true class that sums to 1. Counts and percentages will do."""
    if isinstance(given, numbers.Real):
        raise InputError(f"`noise` is the kind of noise. For a share of wrong answers, give noise_rate={given}.")
    if not isinstance(given, str | os.PathLike):
        return _checked(given, class_names)
    path = Path(given).expanduser()
    if not path.suffix and not os.path.exists(path):  # noqa: PTH110 (never raises)
        raise InputError(f"{unknown_name('noise', str(given), ['symmetric', 'pair'])} Or give a confusion matrix.")
    try:
        return _checked(_read(path, class_names), class_names)
    except OSError as error:
        raise InputError(f"Cannot read the confusion matrix {path}: {error.strerror}.") from None
    except (InputError, csv.Error) as error:
        raise InputError(f"Cannot use {path}. {error}") from None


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


def _read(path: Path, class_names: Sequence[str]) -> list[list[float]]:
    """Class names may head the columns, the rows or both, in any order. Without names, the order is the classes'."""
    if path.stat().st_size > MOST_BYTES:
        raise InputError(f"A confusion matrix may have at most {MOST_BYTES >> 20} MB.")
    text = UnicodeDammit(path.read_bytes(), user_encodings=["utf-8", "windows-1252"]).unicode_markup or ""
    size = len(class_names)
    tables = ((delimiter, _cells(text, delimiter, size)) for delimiter in "\t;, ")
    delimiter, rows = next((table for table in tables if len(table[1][-1]) >= size), ("", []))
    if len(rows) not in (size, size + 1):
        raise InputError(f"A confusion matrix needs {size} rows of {size} numbers, one for each class.")
    header = rows.pop(0)[-size:] if len(rows) > size else None
    if len(widths := {len(row) for row in rows}) > 1 or max(widths) > size + 1:
        raise InputError(f"Each row needs {size} numbers, after the class's name if it is given.")
    columns = list(range(size)) if header is None else _positions(header, class_names)
    order = columns if widths == {size} else _positions([row[0] for row in rows], class_names)
    values = [[_number(cell, delimiter) for cell in row[-size:]] for row in rows]
    return [[values[row][column] for column in (order if header is None else columns)] for row in order]


def _cells(text: str, delimiter: str, size: int) -> list[list[str]]:
    """The rows that hold anything, without a spreadsheet's `sep=` line or its empty last columns."""
    lines = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    rows = [row for line in lines if any(row := [cell.strip() for cell in line]) and not row[0].startswith("sep=")]
    width = max((place for row in rows for place, cell in enumerate(row, 1) if cell), default=0)
    return [row[: max(width, size)] for row in rows] or [[]]


def _positions(headings: list[str], class_names: Sequence[str]) -> list[int]:
    """Where each class stands among the headings, which are class names or class numbers."""
    places = {folded(heading): place for place, heading in enumerate(headings)}
    for keys in ([folded(name) for name in class_names], list(map(str, range(len(class_names))))):
        if places.keys() == set(keys) and len(places) == len(class_names):
            return [places[key] for key in keys]
    if missing := [name for name in class_names if folded(name) not in places]:
        raise InputError(f"Its headings must name each class once, but lack {first_few(missing, 3)}.")
    raise InputError("Two classes have one name, so leave the headings out, or use class numbers from 0.")


def _number(cell: str, delimiter: str) -> float:
    digits = cell.removesuffix("%").strip()
    # A spreadsheet that writes decimal commas sets its cells apart by semicolons.
    digits = digits.replace(",", "" if delimiter != ";" and _THOUSANDS.fullmatch(digits) else ".")
    try:
        return float(digits or 0) / (100 if cell.endswith("%") else 1)
    except ValueError:
        raise InputError(f"{cell!r} is not a number.") from None
