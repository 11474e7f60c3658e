"""noise.csv, which only ever grows."""

import csv
import dataclasses
import io
from pathlib import Path
from typing import Self

from filelock import FileLock, Timeout
from pydantic import TypeAdapter, ValidationError

from apl_bench.noise_study.trials import Trial
from apl_bench.storage import write_whole, writing
from apl_gym.data.spreadsheets import as_cell, from_cell
from apl_gym.errors import InputError

FORMAT_VERSION = 1
COLUMNS = [*(field.name for field in dataclasses.fields(Trial)), "format_version"]
_TRIAL = TypeAdapter(Trial)


class NoiseFile:
    """Within `with`, `trials` has its rows, and no other study can write to it."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / "noise.csv"
        self._lock = FileLock(folder / ".noise.lock", blocking=False)

    def __enter__(self) -> Self:
        with writing(self.path):
            self.path.parent.mkdir(parents=True, exist_ok=True)
            try:
                self._lock.acquire()
            except Timeout:
                raise InputError(f"Another study is writing {self.path}. Give this one another --out.") from None
        try:
            self.trials = self._read()
        except InputError:
            self._lock.release()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._lock.release()

    def add(self, trial: Trial) -> None:
        """The file is replaced in one step, so a stopped study never leaves half a row."""
        earlier = self._content().rstrip(b"\r\n")
        writer = csv.writer(text := io.StringIO(newline=""))
        writer.writerow([] if earlier else COLUMNS)  # an empty row is a line's end
        writer.writerow([*map(as_cell, dataclasses.astuple(trial)), FORMAT_VERSION])
        write_whole(self.path, earlier + text.getvalue().encode("utf-8", "backslashreplace"))
        self.trials.append(trial)

    def _content(self) -> bytes:
        with writing(self.path):
            return self.path.read_bytes() if self.path.exists() else b""

    def _read(self) -> list[Trial]:
        try:
            lines = list(csv.reader(io.StringIO(self._content().decode("utf-8-sig"), newline="")))
        except (UnicodeDecodeError, csv.Error):
            raise self._refusal("it is not a CSV file in UTF-8") from None
        if any(lines) and lines[0] != COLUMNS:
            raise self._refusal("its first line is not the columns that this apl-gym writes, with commas between")
        return [self._trial(cells, number) for number, cells in enumerate(lines[1:], 2) if "".join(cells).strip()]

    def _trial(self, cells: list[str], number: int) -> Trial:
        if len(cells) != len(COLUMNS):
            raise self._refusal(f"row {number} has {len(cells)} cells, not {len(COLUMNS)}")
        row = {name: from_cell(cell) for name, cell in zip(COLUMNS, cells, strict=True)}
        if (version := row.pop("format_version")) != str(FORMAT_VERSION):
            raise self._refusal(f"row {number} has format version {version!r}, and this apl-gym reads {FORMAT_VERSION}")
        try:
            return _TRIAL.validate_python(row | {"auroc": row["auroc"] or None})
        except ValidationError as error:
            fault = error.errors()[0]
            raise self._refusal(f"row {number} has {fault['input']!r} for {fault['loc'][0]}") from None

    def _refusal(self, reason: str) -> InputError:
        return InputError(f"Cannot continue {self.path}: {reason}. It is unchanged. Move it, or give another --out.")
