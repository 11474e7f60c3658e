"""The reader for a confusion matrix: an array, a data frame, or a table as a spreadsheet or NumPy saves it."""

import contextlib
import numbers
import os
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

import numpy as np

from apl_gym.errors import InputError, unknown_name
from apl_gym.utils.text import DecodedText, Table, check_file_size, first_few, folded, read_table, reading

MAX_BYTES = 64 << 20
_TOTALS = {"total", "totals", "grand total", "sum", "all"}


@runtime_checkable
class DataFrameLike(Protocol):
    """A data frame, known by its method so that pandas need not be imported."""

    def to_csv(self) -> str:
        """Return the frame as CSV text, with its headings."""


def confusion_matrix(given: Any, class_names: Sequence[str]) -> np.ndarray:
    """Read a confusion matrix of probabilities, counts or percentages.

    Args:
        given: An array, a data frame, or the path of a table or a .npy file.
        class_names: The K classes, which any headings must name.

    Returns:
        Shape `(K, K)`, with a row for each true class that sums to 1.

    Raises:
        InputError: If it has another shape, or cells that are not numbers, negative or ambiguous.
    """
    if isinstance(given, numbers.Real):
        raise InputError(f"`noise` is the kind of noise. For a share of wrong answers, give noise_rate={given}.")
    if isinstance(given, DataFrameLike):  # its headings may be in another order than the classes
        return _from_table(DecodedText(given.to_csv().splitlines(keepends=True)), class_names)
    if not isinstance(given, str | os.PathLike):
        return _normalise(given, class_names)
    path = Path(given).expanduser()
    if not path.suffix and not os.path.exists(path):  # noqa: PTH110 (never raises)
        raise InputError(f"{unknown_name('noise', str(given), ['symmetric', 'pair'])} Or give a confusion matrix.")
    with reading(path, "confusion matrix"):
        check_file_size(path, MAX_BYTES)
        if path.suffix.lower() != ".npy":
            return _from_table(path, class_names)
        try:
            return _normalise(np.load(path, allow_pickle=False), class_names)
        except (ValueError, EOFError) as error:
            raise InputError(str(error)) from None


def _normalise(given: Any, class_names: Sequence[str]) -> np.ndarray:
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


def _from_table(source: Path | DecodedText, class_names: Sequence[str]) -> np.ndarray:
    """Parse a table in which class names may head the columns, the rows or both, in any order.

    Without names, the order is that of `class_names`.
    """
    size = len(class_names)
    wrong_shape = f"It needs {size} rows of {size} numbers, one for each class, under at most one of headings."

    def is_wide_enough(table: Table) -> bool:
        rows = _cells(table, size)
        return bool(rows) and len(rows[-1]) >= size

    table = read_table(source, is_wide_enough, refusal=wrong_shape, has_header=False, delimiters="\t;, ")
    rows = _without_totals(_cells(table, size), _TOTALS - set(map(folded, class_names)))
    if len(rows) not in (size, size + 1):
        raise InputError(wrong_shape)
    header = rows.pop(0)[-size:] if len(rows) > size else None
    if len(widths := {len(row) for row in rows}) > 1 or max(widths) not in (size, size + 1):
        raise InputError(f"Each row needs {size} numbers, after the class's name if it is given, and nothing else.")
    columns = list(range(size)) if header is None else _positions(header, class_names)
    heads, counted = [row[0] for row in rows], list(map(str, range(size)))
    is_pandas_index = heads == counted and set(header or counted) != set(counted)
    order = columns if widths == {size} or is_pandas_index else _positions(heads, class_names)
    cells = [[rows[row][column - size] for column in (order if header is None else columns)] for row in order]
    return _parse_numbers(cells, table.delimiter, class_names)


def _cells(table: Table, size: int) -> list[list[str]]:
    """Return the rows that hold anything, without titles, a spreadsheet's `sep=` line, or its empty last columns."""
    rows = [row for _, row in table.rows() if any(row[1:]) or (any(row) and not re.search(r"[^\d\s.,%eE+-]", row[0]))]
    width = max((place for row in rows for place, cell in enumerate(row, 1) if cell), default=0)
    return [row[: max(width, size)] for row in rows]


def _without_totals(rows: list[list[str]], words: set[str]) -> list[list[str]]:
    if rows and folded(rows[-1][0]) in words:
        rows = rows[:-1]
    return [row[:-1] for row in rows] if rows and folded(rows[0][-1]) in words else rows


def _positions(headings: list[str], class_names: Sequence[str]) -> list[int]:
    """Return each class's position among the headings, which are class names or class numbers."""
    places = {folded(heading): place for place, heading in enumerate(headings)}
    for keys in ([folded(name) for name in class_names], list(map(str, range(len(class_names))))):
        if places.keys() == set(keys) and len(places) == len(class_names):
            return [places[key] for key in keys]
    if missing := [name for name in class_names if folded(name) not in places]:
        raise InputError(f"Its headings must name each class once, but lack {first_few(missing, 3)}.")
    raise InputError("Two classes have one name, so leave the headings out, or use class numbers from 0.")


def _parse_numbers(cells: list[list[str]], delimiter: str, class_names: Sequence[str]) -> np.ndarray:
    """Parse the cells with the decimal mark that makes each a number. Between commas, a point is preferred."""
    distinct, readings = dict.fromkeys(cell for row in cells for cell in row), []
    by_point, by_comma = ({cell: _parse_number(cell, mark) for cell in distinct} for mark in ".,")
    for values in (by_point, by_comma):
        if None not in values.values():
            readings.append(_normalise([[values[cell] for cell in row] for row in cells], class_names))
    if not readings:
        if wrong := [cell for cell in distinct if by_point[cell] is None and by_comma[cell] is None]:
            raise InputError(f"{wrong[0]!r} is not a number.")
        raise InputError("Some of its numbers have a decimal point, and others a decimal comma.")
    if delimiter != "," and not np.allclose(readings[0], readings[-1]):
        doubtful = next(cell for cell in distinct if by_point[cell] != by_comma[cell])
        raise InputError(f"{doubtful!r} may be thousands or a decimal. Leave out thousands marks, or add a decimal 0.")
    return readings[0]


def _parse_number(cell: str, mark: str) -> float | None:
    digits, other = unicodedata.normalize("NFKC", cell).removesuffix("%").strip(), ".,".replace(mark, "")
    if re.match(rf"[1-9]\d{{0,2}}([{other} ']\d{{3}})+([{mark}]|$)", digits):
        digits = re.sub(f"[{other} ']", "", digits)
    with contextlib.suppress(ValueError):
        if other not in digits:
            return float(digits.replace(",", ".") or 0) / (100 if cell.endswith("%") else 1)
    return None
