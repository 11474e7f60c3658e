"""results.csv: writing version 2, and reading any version, also after a spreadsheet has saved it."""

import csv
import dataclasses
import io
import math
import re
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from apl_bench.results.records import Result
from apl_gym.errors import InputError
from apl_gym.utils.text import as_cell, from_cell, read_table, reading

FORMAT_VERSION = 2
COLUMNS = (
    *(field.name for field in dataclasses.fields(Result) if field.default is dataclasses.MISSING),
    "format_version",  # where version 1 has it
    *(field.name for field in dataclasses.fields(Result) if field.default is not dataclasses.MISSING),
)
REQUIRED_COLUMNS = ("data", "agent", "seed", "round", "labels", "accuracy")
MAX_FILE_BYTES = 2 << 30

_WITH_THOUSANDS_SEPARATORS = re.compile(r"[1-9]\d{0,2}([\s.,'’]\d{3})+")
_BOOLEANS = {"true": True, "1": True, "false": False, "0": False, "": False}


def csv_bytes(results: Iterable[Result], *, header: bool) -> bytes:
    """Return results as lines of results.csv, in UTF-8. NaN and None become empty cells."""
    writer = csv.writer(text := io.StringIO(newline=""))
    if header:
        writer.writerow(COLUMNS)
    for result in results:
        cells = vars(result) | {"format_version": FORMAT_VERSION}
        writer.writerow(_format_cell(cells[name]) for name in COLUMNS)
    return text.getvalue().encode("utf-8", "backslashreplace")  # a file's name need not be valid text


def read_results(path: Path) -> list[Result]:
    """Read a results.csv. A last line that was cut short is left out, with a warning.

    Raises:
        InputError: If the file cannot be read, lacks a required column, or has a cell that makes no sense.
    """
    with reading(path, "results file"):
        table = read_table(
            path,
            lambda table: set(REQUIRED_COLUMNS) <= set(_column_names(table.header)),
            refusal=f"It is not a table of results: it needs the columns {', '.join(REQUIRED_COLUMNS)}.",
            max_bytes=MAX_FILE_BYTES,
        )
        rows = list(table.body())
    header = _column_names(table.header)
    results, width = [], max(place for place, name in enumerate(header) if name) + 1
    for row in rows:
        if not any(row.cells) or _column_names(row.cells) == header:  # files that were joined repeat their header
            continue
        if len(row.cells) < width and row is rows[-1] and not table.source.text.endswith(("\n", "\r")):
            warnings.warn(f"The last line of {path} is cut short, and is left out.", stacklevel=2)
            continue
        try:
            if any(row.cells[width:]):
                raise ValueError(f"it has {len(row.cells)} cells, and the header {width}")
            results.append(_parse_result(dict(zip(header, row.cells, strict=False))))
        except ValueError as error:
            raise InputError(f"Cannot use line {row.line} of {path}: {error}.") from None
    return results


def _format_cell(value: object) -> object:
    if isinstance(value, tuple):
        value = " | ".join(text.replace("|", "¦") for text in value)
    return None if isinstance(value, float) and math.isnan(value) else as_cell(value)


def _column_names(cells: list[str]) -> list[str]:
    return ["_".join(cell.lower().split()) for cell in cells]


def _parse_result(cells: dict[str, str]) -> Result:
    if (version := _parse_float(cells.get("format_version", ""))) > FORMAT_VERSION:
        raise ValueError(f"it has format version {version:g}, and this apl-gym reads up to {FORMAT_VERSION}")
    values: dict[str, Any] = {}
    for name, parse in _PARSERS.items():
        cell = cells.get(name, "")
        try:
            values[name] = parse(cell)
        except (ValueError, KeyError, OverflowError):
            raise ValueError(f"its {name} is {cell!r}") from None
    values["status"] = values["status"].lower() or "finished"
    if values["status"] == "finished":
        if empty := [name for name in REQUIRED_COLUMNS if not cells.get(name)]:
            raise ValueError(f"its {empty[0]} is empty")
        if not 0 <= values["accuracy"] <= 1:
            raise ValueError(f"its accuracy is {cells['accuracy']}, which is not a share from 0 to 1")
    return Result(**values)


def _parse_float(cell: str) -> float:
    digits = cell.removesuffix("%").replace(",", ".").replace("−", "-").strip()
    return float(digits or math.nan) / (100 if cell.endswith("%") else 1)


def _parse_int(cell: str) -> int:
    if _WITH_THOUSANDS_SEPARATORS.fullmatch(cell):
        return int(re.sub(r"\D", "", cell))
    return int(re.sub(r"[.,]0+$", "", cell) or 0)


_PARSERS_BY_TYPE: dict[Any, Callable[[str], Any]] = {
    str: from_cell,
    bool: lambda cell: _BOOLEANS[cell.lower()],
    int: _parse_int,
    float: _parse_float,
    tuple[str, ...]: lambda cell: tuple(filter(None, map(str.strip, from_cell(cell).split("|")))),
    int | None: lambda cell: _parse_int(cell) if cell else None,
    float | None: lambda cell: _parse_float(cell) if cell else None,
}
_PARSERS = {field.name: _PARSERS_BY_TYPE[field.type] for field in dataclasses.fields(Result)}
