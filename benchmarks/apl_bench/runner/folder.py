"""Writing a results folder, and the saved fits from which a slow run resumes.

Each run is a file of its own, which is written whole or not at all. results.csv is made from those files,
and is renamed, not replaced, whenever it has a row that they would not give.
"""

import contextlib
import csv
import dataclasses
import hashlib
import io
import itertools
import shutil
import time
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Self

import numpy as np
from torch import Tensor

from apl_bench.results.csv_io import COLUMNS, csv_bytes
from apl_bench.results.records import (
    Cell,
    Manifest,
    Record,
    Result,
    fits_folder,
    model_folder,
    read_json,
    record_path,
    results_files,
    setup_folder,
    storing,
    write_file,
    write_json,
    writing,
)
from apl_bench.results.tensorboard_logs import log_path, write_log
from apl_bench.runner.identity import Setup
from apl_bench.runner.planning import Plan
from apl_gym.core.learner import Learner
from apl_gym.errors import InputError
from apl_gym.utils.files import file_lock
from apl_gym.utils.tensor_files import TensorFormat, load_tensors, save_tensors

CLASSIFIER_FILE, PROMPTS_FILE = "classifier.safetensors", "prompts.safetensors"
FIT_FORMAT = TensorFormat("fit", 1, "a saved fit", as_json=True)
MIN_SECONDS_TO_SAVE_A_FIT = 0.05

# After rewriting results.csv, wait this many times as long as it took. Otherwise playing a large grid again would
# mostly be rewriting.
_PAUSE_PER_REWRITE = 20


class Folder:
    """A results folder. To write to it, enter it in a `with`, which keeps other experiments out, and call `begin`.

    Attributes:
        root: The folder.
        path: Its results.csv.
        earlier: Where a results.csv was moved that had other settings or code, or rows without a record; or None.
    """

    def __init__(self, root: Path) -> None:
        self.root = root
        self.path = root / "results.csv"
        self.earlier: Path | None = None
        self._manifest = Manifest(family="", cells=[])
        self._played_again: set[tuple[str, str]] = set()
        self._cells_by_setup: dict[str, list[Cell]] = defaultdict(list)
        self._next_rewrite = 0.0
        self._lock = contextlib.ExitStack()

    def __enter__(self) -> Self:
        busy = f"Another comparison is writing in {self.root}. Give this one another --out."
        try:
            self._lock.enter_context(file_lock(self.root / ".results.lock", wait=False, busy=busy))
        except OSError as error:
            raise InputError(f"Cannot write results in {self.root}: {error.strerror}.") from None
        return self

    def __exit__(self, *_: object) -> None:
        self._lock.close()

    def manifest(self) -> Manifest | None:
        """Read results.json, or return None if it is absent or damaged."""
        return Manifest.read(self.path.with_suffix(".json"))

    def setup(self, setup_id: str) -> Setup | None:
        """Read a setup, or return None if it is absent or damaged."""
        content = read_json(setup_folder(self.root, setup_id) / "setup.json") or {}
        names = {field.name for field in dataclasses.fields(Setup)}
        return Setup(**content) if names - {"code", "test_copies", "view_counts"} <= content.keys() <= names else None

    def record(self, setup_id: str, seed: int) -> Record | None:
        """Read a run's record, or return None if it is absent or damaged."""
        return Record.read(record_path(self.root, setup_id, seed))

    def finished_record(self, setup_id: str, seed: int) -> Record | None:
        """Read a run's record, or return None unless the run has finished."""
        record = self.record(setup_id, seed)
        return record if record and not record.error else None

    def has_model(self, setup_id: str, seed: int) -> bool:
        """Return whether a run's final model is kept."""
        return (model_folder(self.root, setup_id, seed) / CLASSIFIER_FILE).is_file()

    def stored_content(self, file_id: str) -> bytes:
        """Read the copy of a setting's file or a plug-in's source, by its digest."""
        try:
            return self._stored_file(file_id).read_bytes()
        except OSError as error:
            raise InputError(f"Cannot read {self._stored_file(file_id)}, a setting's file: {error.strerror}.") from None

    def results(self, cells: Iterable[Cell]) -> Iterator[Result]:
        """Yield the stored rows of these cells, in an order that does not depend on which run finished first."""
        cells = list(cells)
        for seed in range(max(cell.seeds for cell in cells)):
            for cell in cells:
                if seed < cell.seeds and (record := self.record(cell.setup, seed)):
                    yield from cell.results(record)

    def begin(self, plan: Plan) -> None:
        """Store a plan's setups, and join it to the latest experiment here that it only adds to.

        Any other results.csv is renamed to results-N.csv, unchanged.
        """
        for file_id, source in plan.sources.items():
            if not (copy := self._stored_file(file_id)).exists():
                with writing(copy):
                    write_file(copy, source.read_bytes())
        for setup in plan.setups.values():
            if self.setup(setup.id) != setup:
                write_json(setup_folder(self.root, setup.id) / "setup.json", vars(setup), indent=1)
        own = self.path.with_suffix(".json")
        earlier = ((path, Manifest.read(path)) for path in results_files(self.root, ".json"))
        path, joined = next(((path, old) for path, old in earlier if old and old.accepts(plan.manifest)), (None, None))
        self._manifest = joined.joined(plan.manifest, self._seeds_played) if joined else plan.manifest
        if path != own:
            self._rename_results()
        for cell in self._manifest.cells:
            self._cells_by_setup[cell.setup].append(cell)
        self.write_results()

    def add(self, record: Record, model: Mapping[str, bytes]) -> None:
        """Store a run, with the content of its model's files by name, if any.

        A finished run may have been played again, for its overlap or its model. Its earlier record is never lost: it
        stays if the new one failed or adds nothing, and is renamed if the two differ.
        """
        run = (self.root, record.setup, record.seed)
        earlier = self.finished_record(record.setup, record.seed)
        if earlier is None:
            if self.record(record.setup, record.seed) is None:  # a damaged record, or a model without its record
                self._rename_run(record)
            self._write_record(record)
        elif record.error:
            return
        elif _queries_and_accuracies(record) != _queries_and_accuracies(earlier):
            kept = self._rename_run(record)
            caution = "A finished run came out differently when it was played again."
            self._write_record(record.model_copy(update={"cautions": [*record.cautions, caution]}))
            warnings.warn(f"{caution} Its earlier record is now {kept}.", stacklevel=2)
        elif record.overlap and not earlier.overlap:
            self._write_record(record)
        for name in sorted(model, key=lambda name: name == CLASSIFIER_FILE):  # last, since it marks a whole model
            write_file(model_folder(*run) / name, model[name])
        if not record.error:
            shutil.rmtree(fits_folder(*run), ignore_errors=True)

    def write_results(self) -> None:
        """Write results.csv afresh from the records. If a row would be lost, the file is first renamed."""
        content = csv_bytes(self.results(self._manifest.cells), header=True)
        if self._has_other_rows(content):
            self._rename_results()
        if self.manifest() != self._manifest:
            write_json(self.path.with_suffix(".json"), self._manifest.model_dump(), indent=1)
        write_file(self.path, content)
        self._played_again.clear()

    def write_logs(self, run: Record | None = None) -> None:
        """Write the TensorBoard logs that are missing or older than their records: of one run, or of results.csv."""
        for cell in self._cells_by_setup[run.setup] if run else self._manifest.cells:
            for seed in [run.seed] if run else range(cell.seeds):
                path, source = log_path(self.root, cell, seed), record_path(self.root, cell.setup, seed)
                is_current = path.exists() and source.exists() and path.stat().st_mtime_ns > source.stat().st_mtime_ns
                if not is_current and (record := self.finished_record(cell.setup, seed)):
                    write_log(path, record)

    def _seeds_played(self, cell: Cell) -> int:
        """Count a cell's seeds up to the last one that has a record."""
        played = (seed for seed in reversed(range(cell.seeds)) if record_path(self.root, cell.setup, seed).exists())
        return next(played, -1) + 1

    def _stored_file(self, file_id: str) -> Path:
        return self.root / "files" / file_id

    def _write_record(self, record: Record) -> None:
        path = record_path(self.root, record.setup, record.seed)
        is_new = not path.exists()
        write_json(path, vars(record))
        if is_new:
            results = [result for cell in self._cells_by_setup[record.setup] for result in cell.results(record)]
            self._append(csv_bytes(results, header=False))
            return
        self._played_again.add((record.setup, str(record.seed)))
        if (start := time.monotonic()) >= self._next_rewrite:  # until then, the earlier rows stand
            self.write_results()
            self._next_rewrite = time.monotonic() + _PAUSE_PER_REWRITE * (time.monotonic() - start)

    def _append(self, content: bytes) -> None:
        with writing(self.path), self.path.open("ab", buffering=0) as file:
            size = file.tell()
            try:
                while content:
                    content = content[file.write(content) :]
            except BaseException:
                file.truncate(size)  # half an episode would pass for a short one
                raise

    def _has_other_rows(self, content: bytes) -> bool:
        """Return whether results.csv has a row that `content` lacks: one whose record is gone, or that was edited."""
        with writing(self.path):
            stored = self.path.read_bytes() if self.path.exists() else b""
        if content.startswith(stored):
            return False
        try:
            others = _rows(stored) - _rows(content)
        except csv.Error:
            return True
        runs = (dict(zip(COLUMNS, row, strict=False)) for row in others if row)
        return any((run.get("setup"), run.get("seed")) not in self._played_again for run in runs)

    def _rename_results(self) -> None:
        """Rename results.csv, and the results.json that describes it, to the first free results-N."""
        names = (self.path.with_name(f"results-{number}.csv") for number in itertools.count(1))
        free = next(name for name in names if not name.exists() and not name.with_suffix(".json").exists())
        with writing(self.path):
            if self.path.exists():
                self.earlier = self.path.rename(free)
            if (manifest := self.path.with_suffix(".json")).exists():
                manifest.rename(free.with_suffix(".json"))

    def _rename_run(self, record: Record) -> Path:
        """Keep what is stored of a run, its record and its model, under the first free name seed-N.earlier-K."""
        run = (self.root, record.setup, record.seed)
        path, model = record_path(*run), model_folder(*run)
        names = (path.with_suffix(f".earlier-{number}.json") for number in itertools.count(1))
        free = next(name for name in names if not name.exists() and not name.with_suffix(model.suffix).exists())
        with writing(path):
            if path.exists():
                write_file(free, path.read_bytes())
            if model.exists():
                model.rename(free.with_suffix(model.suffix))
        return free


def _rows(content: bytes) -> set[tuple[str, ...]]:
    return set(map(tuple, csv.reader(io.StringIO(content.decode("latin-1"), newline=""))))


def _queries_and_accuracies(record: Record) -> list[tuple[Any, ...]]:
    return [(each.get("queried"), each.get("answers"), each.get("accuracy")) for each in record.rounds]


class SavedFits:
    """A `FitCache` that saves each slow fit of one run, so that an interrupted run need not train again.

    A fit is filed under a digest of all the examples that the learner has been given in the episode, so it never
    stands in for another.

    Args:
        folder: Where the fits are saved.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._history = hashlib.sha256()
        self._saved_seconds = 0.0

    def fit(self, learner: Learner, ids: np.ndarray, targets: Tensor, weights: Tensor) -> None:
        """Restore the learner from this fit if it is saved. Otherwise fit it, and save the result if that was slow."""
        for array in (ids, targets.argmax(dim=1).cpu().numpy(), weights.cpu().numpy()):
            self._history.update(array.tobytes())
        path, start = self._folder / f"{self._history.hexdigest()[:32]}.safetensors", time.perf_counter()
        if (seconds := self._restore(learner, path)) is not None:
            self._saved_seconds += seconds - (time.perf_counter() - start)
            return
        learner.fit(ids, targets, weights)
        seconds = time.perf_counter() - start
        if seconds >= MIN_SECONDS_TO_SAVE_A_FIT and (snapshot := learner.snapshot()) is not None:
            with storing():
                save_tensors(path, FIT_FORMAT, snapshot, {"seconds": seconds, "rng": learner.rng.bit_generator.state})

    def pop_saved_seconds(self) -> float:
        """Return the time that restoring has saved since the last call, so that a round can report its full time."""
        seconds, self._saved_seconds = self._saved_seconds, 0.0
        return seconds

    def _restore(self, learner: Learner, path: Path) -> float | None:
        """Return the seconds that the fit once took, or None if it is absent, damaged or of another version."""
        try:
            snapshot, notes = load_tensors(path, FIT_FORMAT)
        except InputError:
            return None
        learner.restore({name: tensor.to(learner.pool.device) for name, tensor in snapshot.items()})
        learner.rng.bit_generator.state = notes["rng"]
        return notes["seconds"]
