"""Files that are either whole or absent, whatever stops the program.

What is known of one round of one run. It imports nothing heavy, so that a report needs no torch.

results.json: which runs a results.csv holds, and what its experiment says of them.
"""

import contextlib
import json
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from apl_bench.experiment import Quote
from apl_gym.errors import InputError
from apl_gym.utils import files as places

VERSION = 1
_ADVICE = "What was finished is kept: mend that, and run the same command again."


class StorageError(InputError):
    """The folder cannot be written. That is no fault of the run that wanted to."""


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StorageError(f"Cannot write {path}: {error.strerror or error}. {_ADVICE}") from None


def write_whole(path: Path, content: bytes) -> None:
    try:
        places.write_whole(path, content)
    except InputError as error:
        raise StorageError(f"{error} {_ADVICE}") from None


def write_json(path: Path, content: Mapping[str, Any], indent: int | None = None) -> None:
    write_whole(path, json.dumps({"version": VERSION, **content}, indent=indent, default=str).encode())


def read_json(path: Path) -> dict[str, Any] | None:
    """None for a file that is absent, damaged or not ours."""
    try:
        content = json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return None
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    if not isinstance(content, dict) or not isinstance(version := content.pop("version", None), int):
        return None
    if version != VERSION:
        raise InputError(f"{path} has format version {version}, and this apl-gym reads version {VERSION}.")
    return content


HEURISTICS = ("entropy", "coreset", "badge")
"""Whose picks the queries are compared with, as in the paper's Table 7."""
OVERLAPS = tuple(f"overlap_{name}" for name in HEURISTICS)
LOSSES = ("value_loss", "q_loss", "actor_loss")
MEASURES = (
    *("round", "labels", "accuracy", "reward", "seconds", "pseudo_labels", "pseudo_accuracy"),
    *("wrong_labels", "class_balance", *OVERLAPS, *LOSSES),
)
"""The fields that change from round to round."""


@dataclass(frozen=True, kw_only=True)
class Result:
    """A row of results.csv. docs/compare.md says what each column holds."""

    data: str
    agent: str
    learner: str
    seed: int
    round: int
    labels: int
    accuracy: float
    reward: float
    seconds: float
    self_training: bool
    backbone: str
    preset: str
    split: str
    evaluated_on: str
    pseudo_labels: int
    pseudo_accuracy: float
    learned_from_validation: bool
    settings: str
    # Version 2 added the fields that have defaults.
    condition: str = ""
    is_bound: bool = False
    schedule: str = ""
    wrong_labels: int | None = None
    class_balance: float | None = None
    overlap_entropy: float | None = None
    overlap_coreset: float | None = None
    overlap_badge: float | None = None
    value_loss: float | None = None
    q_loss: float | None = None
    actor_loss: float | None = None
    status: str = "finished"
    error: str = ""
    setup: str = ""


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


write_file = write_whole
