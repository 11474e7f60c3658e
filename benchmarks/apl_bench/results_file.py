"""results.csv."""

import csv
import dataclasses
import itertools
from collections.abc import Iterable
from pathlib import Path
from typing import Self

from filelock import FileLock, Timeout

from apl_bench.runs import Result
from apl_gym.errors import InputError

FORMAT_VERSION = 1
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "'")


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
        rows = [[*map(_as_text_cell, dataclasses.astuple(result)), FORMAT_VERSION] for result in episode]
        try:
            if not self._is_begun:
                self._move_earlier_aside()
                rows.insert(0, [*(field.name for field in dataclasses.fields(Result)), "format_version"])
                self._is_begun = True
            with self.path.open("a", newline="", encoding="utf-8") as file:
                csv.writer(file).writerows(rows)
        except OSError as error:
            raise InputError(f"Cannot write {self.path}: {error.strerror}.") from None

    def _move_earlier_aside(self) -> None:
        if self.path.exists():
            names = (self.path.with_name(f"results-{number}.csv") for number in itertools.count(1))
            self.earlier = self.path.rename(next(name for name in names if not name.exists()))


def _as_text_cell(value: object) -> object:
    """A spreadsheet runs a cell that begins like a formula, unless an apostrophe comes first."""
    return f"'{value}" if isinstance(value, str) and value.startswith(_FORMULA_STARTS) else value
