"""results.json: which runs a results.csv holds, and what its experiment says of them."""

import math
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from apl_bench.experiment import Quote
from apl_bench.result import MEASURES, Result
from apl_bench.storage import read_json


class _Stored(BaseModel):
    model_config = ConfigDict(frozen=True)

    @classmethod
    def read(cls, path: Path) -> Self | None:
        """None for a file that is absent or damaged."""
        try:
            return cls.model_validate(read_json(path))
        except ValidationError:
            return None


class Record(_Stored):
    """One run, finished or failed."""

    setup: str
    seed: int
    rounds: list[dict[str, Any]] = []
    """`MEASURES`, and the round's new labels as `queried` (bank rows), `pool_ids` and `answers`."""
    overlap: bool = False
    """Whether the heuristics were asked."""
    error: str = ""
    traceback: str = ""
    seconds: float = 0.0
    machine: dict[str, Any] = {}
    versions: dict[str, str] = {}


class Cell(_Stored):
    """A row of a table on one data set."""

    setup: str
    bank: str
    seeds: int
    facts: dict[str, Any]
    """The fields of `Result` that its runs share."""

    @property
    def place(self) -> tuple[str, str, str]:
        return self.facts["condition"], self.facts["data"], self.facts["agent"]

    def results(self, record: Record) -> list[Result]:
        """A failed run is one row, without an accuracy, so that none of its rounds gets into a mean."""
        shared: dict[str, Any] = {**self.facts, "seed": record.seed, "setup": self.setup}
        rounds: list[dict[str, Any]] = [{name: each.get(name) for name in MEASURES} for each in record.rounds]
        if record.error:
            unknown = dict.fromkeys(("accuracy", "reward", "seconds", "pseudo_accuracy"), math.nan)
            shared |= {"status": "failed", "error": record.error}
            rounds = [{**unknown, "round": len(rounds), "labels": 0, "pseudo_labels": 0}]
        return [Result(**shared, **measures) for measures in rounds]


class Manifest(_Stored):
    family: str
    """A digest of the settings that all its rows share."""
    revision: int = 1
    """Of the built-in methods that played its runs."""
    title: str = ""
    notes: str = ""
    baseline: str | None = None
    conditions: dict[str, dict[str, Any]] = {}
    quotes: list[Quote] = []
    cells: list[Cell]

    def accepts(self, other: Self) -> bool:
        """Whether the other only adds seeds, rows or data sets: no name may come to mean two things."""
        setups = {cell.place: cell.setup for cell in self.cells}
        own_banks, other_banks = self._banks(), other._banks()
        return (
            self.family == other.family
            and all(setups.get(cell.place, cell.setup) == cell.setup for cell in other.cells)
            and all(banks & own_banks.get(data, banks) for data, banks in other_banks.items())
        )

    def joined(self, other: Self) -> Self:
        cells = {cell.place: cell for cell in self.cells}
        for cell in other.cells:
            if cell.seeds > cells.setdefault(cell.place, cell).seeds:
                cells[cell.place] = cells[cell.place].model_copy(update={"seeds": cell.seeds})
        return other.model_copy(update={"cells": list(cells.values()), "baseline": other.baseline or self.baseline})

    def _banks(self) -> dict[tuple[str, str], set[str]]:
        banks: dict[tuple[str, str], set[str]] = {}
        for cell in self.cells:
            banks.setdefault(cell.place[:2], set()).add(cell.bank)
        return banks


def setup_folder(folder: Path, setup: str) -> Path:
    return folder / "runs" / setup


def record_path(folder: Path, setup: str, seed: int) -> Path:
    return setup_folder(folder, setup) / f"seed-{seed}.json"


def results_files(folder: Path, suffix: str) -> list[Path]:
    """The latest first: results, and then results-N from the highest N."""
    numbered = [path for path in folder.glob(f"results-*{suffix}") if path.stem.removeprefix("results-").isdecimal()]
    numbered.sort(key=lambda path: -int(path.stem.removeprefix("results-")))
    return [path for path in (folder / f"results{suffix}", *numbered) if path.is_file()]
