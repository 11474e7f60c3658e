"""What a results folder stores: a record of each run, the rows of results.csv, and the manifest that joins them.

A run is one episode: a setup (the bank, the environment's settings and the agent) played with one seed. The folder
holds:

    results.csv              a `Result` for each round, made from the records
    results.json             the `Manifest`: which setups the rows of results.csv stand for
    runs/ID/setup.json       a setup's settings
    runs/ID/seed-N.json      a run's `Record`
    runs/ID/seed-N.fits/     an unfinished slow run's fits
    runs/ID/seed-N.model/    a run's final classifier and prompts, if they were asked for
    files/DIGEST             copies of the files and plug-ins that the setups name
"""

import contextlib
import json
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from apl_bench.experiment import Quote
from apl_gym.errors import InputError
from apl_gym.utils.files import atomic_write

VERSION = 1
"""The format version of the folder's JSON files."""
HEURISTICS = ("entropy", "coreset", "badge")
"""The agents whose picks a query is compared with, as in PSP's Table 7."""
OVERLAPS = tuple(f"overlap_{name}" for name in HEURISTICS)
LOSSES = ("value_loss", "q_loss", "actor_loss")
"""The agent metrics that have a column in results.csv."""
MEASURES = (
    *("round", "labels", "accuracy", "reward", "seconds", "pseudo_labels", "pseudo_accuracy"),
    *("wrong_labels", "junk_labels", "class_balance", *OVERLAPS, *LOSSES),
)
"""The fields of `Result` that change from round to round."""

UNPLAYED = "unplayed"
"""The status of a run that was asked for and has no record. No file holds it."""

_ADVICE = "What was finished is kept: mend that, and run the same command again."


@dataclass(frozen=True, kw_only=True)
class Result:
    """One round of one run: a row of results.csv. A failed run is a single row, whose accuracy is NaN.

    Attributes:
        data: The data set's name.
        agent: The row's name: the agent's, or a variant's or a bound's.
        learner: The learner's name, or its `module:Class`.
        seed: The run's seed.
        round: The round. Round 0 is before the first query.
        labels: The number of labels used so far.
        accuracy: The accuracy after the round, from 0 to 1.
        reward: The round's reward.
        seconds: The round's time, the agent's included.
        self_training: Whether the learner was also given pseudo-labels.
        backbone: The model that embedded the images.
        preset: "default" or "paper".
        split: Where the split comes from, and whether it is the published one.
        evaluated_on: The part on which `accuracy` was measured, "test" or "val".
        pseudo_labels: The number of pseudo-labels.
        pseudo_accuracy: The share of them that is right.
        learned_from_validation: Whether the agent learned from validation labels, which are outside the budget.
        settings: The other settings that were given, as JSON.
        condition: The grid's values, such as "noise_rate=0.25". Compare rows only within one condition.
        is_bound: Whether the row makes no queries.
        schedule: The prompts' schedule, "fast" or "paper", or "none" for a learner without prompts.
        wrong_labels: The number of the oracle's wrong answers so far.
        class_balance: The entropy of the true classes of the labels so far, over that of equal classes.
        overlap_entropy: The share of the query that `entropy` would have picked too.
        overlap_coreset: The same for `coreset`.
        overlap_badge: The same for `badge`.
        value_loss: SAC's value loss, as a mean over the round's gradient steps.
        q_loss: The same for the critics' loss.
        actor_loss: The same for the actor's loss.
        status: "finished" or "failed".
        error: Why the run failed.
        setup: The id of the run's setup, which names its folder under `runs/`.
        pool_family: What makes the pool hard, in words, such as "30% junk"; or "clean". Empty if it is not recorded.
        pool_share: The share of the pool that each seed draws. None if it is not recorded, and then it was all.
        balanced: Whether `accuracy` is a mean over classes.
        junk_labels: The number of labels so far that were answered as junk.
        code: A digest of the code that played the run: the second half of `setup`. Empty if it is not recorded.
        test_copies: The number of test images with copies in the pool or the validation set. None if not recorded.
        cautions: The warnings that were given when the run was planned and played. Only its first row has them.
    """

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
    # A file may lack the fields that have defaults, as version 1 does.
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
    pool_family: str = ""
    pool_share: float | None = None
    balanced: bool = False
    junk_labels: int | None = None
    code: str = ""
    test_copies: int | None = None
    cautions: tuple[str, ...] = ()

    @property
    def pool(self) -> str:
        """The pool in words, such as "30% junk; each seed draws its own 80%". Empty if it is not recorded."""
        share = self.pool_share or 1
        return self.pool_family + f"; each seed draws its own {100 * share:.3g}%" * (share < 1)


class _Stored(BaseModel):
    model_config = ConfigDict(frozen=True)

    @classmethod
    def read(cls, path: Path) -> Self | None:
        """Read a JSON file, or return None if it is absent or damaged."""
        try:
            return cls.model_validate(read_json(path))
        except ValidationError:
            return None


class Record(_Stored):
    """One run, finished or failed.

    Attributes:
        setup: The id of its setup.
        seed: Its seed.
        rounds: For each round from 0, the `MEASURES` that are known, and the round's new labels as `queried` (rows of
            the bank), `pool_ids` and `answers`. `metrics` holds those of the agent's metrics that have no column. A
            run without queries also has `auroc`: how well the learner tells its right labels from its wrong ones.
        overlap: Whether the queries were compared with the heuristics'.
        error: Why the run failed, or "".
        traceback: The failure's traceback.
        seconds: The time of the whole run.
        machine: The device, precision, threads and system that played it.
        versions: The versions of Python, the libraries and the plug-ins.
        test_copies: The number of test images with copies in the pool or the validation set, if it is recorded.
        cautions: The warnings that were given while it was played.
    """

    setup: str
    seed: int
    rounds: list[dict[str, Any]] = []
    overlap: bool = False
    error: str = ""
    traceback: str = ""
    seconds: float = 0.0
    machine: dict[str, Any] = {}
    versions: dict[str, str] = {}
    test_copies: int | None = None
    cautions: list[str] = []


class Cell(_Stored):
    """One row of an experiment on one data set, over all its seeds. Cells with the same settings share a setup.

    Attributes:
        setup: The id of its setup.
        bank: The bank's fingerprint.
        seeds: The number of seeds.
        facts: The fields of `Result` that all its runs share.
        cautions: The warnings that were given when its data was opened, and its environment and agent were made.
    """

    setup: str
    bank: str
    seeds: int
    facts: dict[str, Any]
    cautions: list[str] = []

    @property
    def place(self) -> tuple[str, str, str]:
        """The condition, the data set and the row, which are unique within a results.csv."""
        return self.facts["condition"], self.facts["data"], self.facts["agent"]

    @property
    def row(self) -> tuple[str, str]:
        """The condition and the row, whatever the data set."""
        return self.facts["condition"], self.facts["agent"]

    @property
    def name(self) -> str:
        """The place as text, for messages."""
        return ", ".join(filter(None, self.place))

    def results(self, record: Record) -> list[Result]:
        """Return a run's rows. A failed run is one row without an accuracy, so that none of it gets into a mean."""
        shared: dict[str, Any] = {**self.facts, "seed": record.seed, "setup": self.setup}
        rounds: list[dict[str, Any]] = [{name: each.get(name) for name in MEASURES} for each in record.rounds]
        if record.error:
            unknown = dict.fromkeys(("accuracy", "reward", "seconds", "pseudo_accuracy"), math.nan)
            shared |= {"status": "failed", "error": record.error}
            rounds = [{**unknown, "round": len(rounds), "labels": 0, "pseudo_labels": 0}]
        rounds[0]["cautions"] = tuple(dict.fromkeys([*self.cautions, *record.cautions]))
        return [Result(**shared, **measures) for measures in rounds]


class Manifest(_Stored):
    """results.json: which runs a results.csv holds, and what its experiment says of them.

    Attributes:
        family: A digest of the settings and the code that all its rows share.
        revision: The revision of the built-in methods that played its runs.
        code: A digest of the environment's code, without any agent or learner. Empty if it is not recorded.
        title: The experiment's title.
        notes: The experiment's notes.
        baseline: The row that the others are tested against.
        varies: The settings of the task in which the experiment compares its rows.
        conditions: The grid's values, by the condition's label.
        quotes: The published rows.
        cells: Each row on each data set.
    """

    family: str
    revision: int = 1
    code: str = ""
    title: str = ""
    notes: str = ""
    baseline: str | None = None
    varies: list[str] = []
    conditions: dict[str, dict[str, Any]] = {}
    quotes: list[Quote] = []
    cells: list[Cell]

    def accepts(self, other: Self) -> bool:
        """Return whether `other` only adds seeds, rows or data sets, so that no name comes to mean two things."""
        setups = {cell.place: cell.setup for cell in self.cells}
        codes = {cell.row: code_of(cell.setup) for cell in self.cells}
        own_banks, other_banks = self._banks(), other._banks()
        return (
            self.family == other.family
            and all(setups.get(cell.place, cell.setup) == cell.setup for cell in other.cells)
            and all(codes.get(cell.row) in (None, code_of(cell.setup)) for cell in other.cells)
            and all(banks & own_banks.get(data, banks) for data, banks in other_banks.items())
        )

    def joined(self, other: Self, seeds_played: Callable[[Cell], int]) -> Self:
        """Return `other` with the cells of both. One that both have keeps its seeds only as far as they were played."""
        cells = {cell.place: cell for cell in self.cells}
        for cell in other.cells:
            old = cells.get(cell.place, cell)
            seeds = cell.seeds if cell.seeds >= old.seeds else max(cell.seeds, seeds_played(old))
            cautions = list(dict.fromkeys([*old.cautions, *cell.cautions]))
            cells[cell.place] = old.model_copy(update={"seeds": seeds, "cautions": cautions})
        kept = {"baseline": other.baseline or self.baseline, "varies": other.varies or self.varies}
        return other.model_copy(update={"cells": list(cells.values()), **kept})

    def unplayed(self, results: Iterable[Result]) -> list[Result]:
        """Return a row with the status `UNPLAYED` for each run that was asked for and is not among `results`."""
        played = {(each.setup, each.seed) for each in results}
        return [
            replace(cell.results(Record(setup=cell.setup, seed=seed, error=UNPLAYED))[0], status=UNPLAYED)
            for cell in self.cells
            for seed in range(cell.seeds)
            if (cell.setup, seed) not in played
        ]

    def _banks(self) -> dict[tuple[str, str], set[str]]:
        banks: dict[tuple[str, str], set[str]] = {}
        for cell in self.cells:
            banks.setdefault(cell.place[:2], set()).add(cell.bank)
        return banks


def kind_of(caution: str) -> str:
    """Return a warning without its numbers. A plug-in may give the same one with others in every round."""
    return re.sub(r"\d+", "0", caution)


def code_of(setup: str) -> str:
    """Return the half of a setup's id that stands for its code. It is empty in ids from before there was one."""
    return setup.partition("-")[2]


def settings_of(setup: str) -> str:
    """Return the half of a setup's id that stands for its settings and its data."""
    return setup.partition("-")[0]


def setup_folder(folder: Path, setup: str) -> Path:
    """Return the folder of a setup's runs, within the results `folder`."""
    return folder / "runs" / setup


def record_path(folder: Path, setup: str, seed: int) -> Path:
    """Return the path of a run's record."""
    return setup_folder(folder, setup) / f"seed-{seed}.json"


def fits_folder(folder: Path, setup: str, seed: int) -> Path:
    """Return the folder in which an unfinished run saves its learner's fits."""
    return setup_folder(folder, setup) / f"seed-{seed}.fits"


def model_folder(folder: Path, setup: str, seed: int) -> Path:
    """Return the folder of a run's final classifier and prompts."""
    return setup_folder(folder, setup) / f"seed-{seed}.model"


def results_files(folder: Path, suffix: str) -> list[Path]:
    """List a folder's results files, the latest first: `results`, and then `results-N` from the highest N."""
    numbered = [path for path in folder.glob(f"results-*{suffix}") if path.stem.removeprefix("results-").isdecimal()]
    numbered.sort(key=lambda path: -int(path.stem.removeprefix("results-")))
    return [path for path in (folder / f"results{suffix}", *numbered) if path.is_file()]


class StorageError(InputError):
    """The results folder cannot be written. It stops the whole experiment, and does not count as a run's failure."""


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn an `OSError` in the block into a `StorageError` that names `path`."""
    try:
        yield
    except OSError as error:
        raise StorageError(f"Cannot write {path}: {error.strerror or error}. {_ADVICE}") from None


@contextlib.contextmanager
def storing() -> Iterator[None]:
    """Turn the `InputError` of an atomic write in the block into a `StorageError`."""
    try:
        yield
    except InputError as error:
        raise StorageError(f"{error} {_ADVICE}") from None


def write_file(path: Path, content: bytes) -> None:
    """Write a file atomically, or raise a `StorageError`."""
    with storing():
        atomic_write(path, content)


def write_json(path: Path, content: Mapping[str, Any], indent: int | None = None) -> None:
    """Write a JSON object atomically, with the format's version."""
    write_file(path, json.dumps({"version": VERSION, **content}, indent=indent, default=str).encode())


def read_json(path: Path) -> dict[str, Any] | None:
    """Read what `write_json` wrote, or return None if the file is absent, damaged or someone else's.

    Raises:
        InputError: If the file cannot be read, or has another version.
    """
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
