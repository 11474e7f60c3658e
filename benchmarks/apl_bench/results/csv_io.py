"""results.csv, as it is written.

results.csv, as any release wrote it or a spreadsheet saved it.
"""

import csv
import dataclasses
import io
import itertools
import math
import re
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, Self

from bs4 import UnicodeDammit
from filelock import FileLock, Timeout

from apl_bench.results.records import Result
from apl_gym.errors import InputError
from apl_gym.utils.text import as_cell, from_cell

FORMAT_VERSION = 2
COLUMNS = (
    *(field.name for field in dataclasses.fields(Result) if field.default is dataclasses.MISSING),
    "format_version",  # where version 1 has it
    *(field.name for field in dataclasses.fields(Result) if field.default is not dataclasses.MISSING),
)


class ResultsFile:
    """Grows by whole episodes, so a stopped comparison keeps those that it finished."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / "results.csv"
        self.earlier: Path | None = None
        """Where a file that was there already went."""
        self._is_begun = False
        self._lock = FileLock(folder / ".results.lock", blocking=False)

    def __enter__(self) -> Self:
        folder = self.path.parent
        try:
            folder.mkdir(parents=True, exist_ok=True)
            self._lock.acquire()
        except Timeout:
            raise InputError(f"Another comparison is writing in {folder}. Give this one another --out.") from None
        except OSError as error:
            raise InputError(f"Cannot write results in {folder}: {error.strerror}.") from None
        return self

    def __exit__(self, *_: object) -> None:
        self._lock.release()

    def add(self, episode: Iterable[Result]) -> None:
        content = csv_bytes(episode, header=not self._is_begun)
        try:
            if not self._is_begun:
                self.set_aside()
                self._is_begun = True
            with self.path.open("ab") as file:
                file.write(content)
        except OSError as error:
            raise InputError(f"Cannot write {self.path}: {error.strerror}.") from None

    def set_aside(self) -> None:
        """Rename results.csv, and the results.json that describes it, to the first free results-N."""
        names = (self.path.with_name(f"results-{number}.csv") for number in itertools.count(1))
        free = next(name for name in names if not name.exists() and not name.with_suffix(".json").exists())
        if self.path.exists():
            self.earlier = self.path.rename(free)
        if (manifest := self.path.with_suffix(".json")).exists():
            manifest.rename(free.with_suffix(".json"))


def csv_bytes(results: Iterable[Result], *, header: bool) -> bytes:
    writer = csv.writer(text := io.StringIO(newline=""))
    if header:
        writer.writerow(COLUMNS)
    for result in results:
        cells = vars(result) | {"format_version": FORMAT_VERSION}
        writer.writerow(_as_cell(cells[name]) for name in COLUMNS)
    return text.getvalue().encode("utf-8", "backslashreplace")  # a file's name need not be valid text


def _as_cell(value: object) -> object:
    return None if isinstance(value, float) and math.isnan(value) else as_cell(value)


NEEDED = ("data", "agent", "seed", "round", "labels", "accuracy")
MOST_BYTES = 2 << 30
_HEADER_WITHIN = 20  # lines, for a title above it
_IN_THOUSANDS = re.compile(r"[1-9]\d{0,2}([\s.,'’]\d{3})+")
_TRUTHS = {"true": True, "1": True, "false": False, "0": False, "": False}


def read_results(path: Path) -> list[Result]:
    try:
        if path.stat().st_size > MOST_BYTES:
            raise InputError(f"{path} is over 2 GB, which is the limit for a results file.")
        text = UnicodeDammit(path.read_bytes(), user_encodings=["utf-8", "windows-1252"]).unicode_markup or ""
        return _results(list(io.StringIO(text, newline="")), path)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except csv.Error as error:
        raise InputError(f"Cannot read {path}: {error}.") from None


def _results(lines: list[str], path: Path) -> list[Result]:
    start, delimiter, header = _header(lines, path)
    reader = csv.reader(lines[start + 1 :], delimiter=delimiter, skipinitialspace=True)
    results, width = [], max(place for place, name in enumerate(header) if name) + 1
    for row in reader:
        line = start + 1 + reader.line_num
        if not "".join(row).strip() or _headings(row) == header:
            continue
        if len(row) < width and line == len(lines) and not lines[-1].endswith(("\n", "\r")):
            warnings.warn(f"The last line of {path} is cut short, and is left out.", stacklevel=3)
            continue
        try:
            if "".join(row[width:]).strip():
                raise ValueError(f"it has {len(row)} cells, and the header {width}")
            results.append(_result(dict(zip(header, row, strict=False))))
        except ValueError as error:
            raise InputError(f"Cannot use line {line} of {path}: {error}.") from None
    return results


def _header(lines: list[str], path: Path) -> tuple[int, str, list[str]]:
    for number, line in enumerate(lines[:_HEADER_WITHIN]):
        for delimiter in ",;\t|":
            header = _headings(next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), []))
            if set(NEEDED) <= set(header):
                return number, delimiter, header
    raise InputError(f"{path} is not a table of results: it needs the columns {', '.join(NEEDED)}.")


def _headings(row: list[str]) -> list[str]:
    return ["_".join(cell.lower().split()) for cell in row]


def _result(cells: dict[str, str]) -> Result:
    if (version := _number(cells.get("format_version", ""))) > FORMAT_VERSION:
        raise ValueError(f"it has format version {version:g}, and this apl-gym reads up to {FORMAT_VERSION}")
    values: dict[str, Any] = {}
    for name, read in _READERS.items():
        cell = cells.get(name, "").strip()
        try:
            values[name] = read(cell)
        except (ValueError, KeyError, OverflowError):
            raise ValueError(f"its {name} is {cell!r}") from None
    values["status"] = values["status"].lower() or "finished"
    if values["status"] == "finished":
        if empty := [name for name in NEEDED if not cells.get(name, "").strip()]:
            raise ValueError(f"its {empty[0]} is empty")
        if not 0 <= values["accuracy"] <= 1:
            raise ValueError(f"its accuracy is {cells['accuracy']}, which is not a share from 0 to 1")
    return Result(**values)


def _number(cell: str) -> float:
    digits = cell.removesuffix("%").replace(",", ".").replace("−", "-").strip()
    return float(digits or math.nan) / (100 if cell.endswith("%") else 1)


def _whole(cell: str) -> int:
    if _IN_THOUSANDS.fullmatch(cell):
        return int(re.sub(r"\D", "", cell))
    return int(re.sub(r"[.,]0+$", "", cell) or 0)


_BY_TYPE: dict[Any, Callable[[str], Any]] = {
    str: from_cell,
    bool: lambda cell: _TRUTHS[cell.lower()],
    int: _whole,
    float: _number,
    int | None: lambda cell: _whole(cell) if cell else None,
    float | None: lambda cell: _number(cell) if cell else None,
}
_READERS = {field.name: _BY_TYPE[field.type] for field in dataclasses.fields(Result)}
