"""results.csv, as it is written."""

import csv
import dataclasses
import io
import itertools
import math
from collections.abc import Iterable
from pathlib import Path
from typing import Self

from filelock import FileLock, Timeout

from apl_bench.result import Result
from apl_gym.data.spreadsheets import as_cell
from apl_gym.errors import InputError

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
