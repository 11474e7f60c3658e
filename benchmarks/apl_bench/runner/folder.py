"""A slow run keeps each fit of its learner, so that it can be played again without the training.

A folder of results. Each run is a file of its own, and results.csv is made from those.
"""

import contextlib
import dataclasses
import hashlib
import json
import shutil
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import safetensors.torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from apl_bench.results.csv_io import ResultsFile, csv_bytes
from apl_bench.results.records import (
    VERSION,
    Cell,
    Manifest,
    Record,
    Result,
    read_json,
    record_path,
    results_files,
    setup_folder,
    write_json,
    write_whole,
    writing,
)
from apl_bench.runner.identity import Setup
from apl_bench.runner.planning import Plan
from apl_gym.core.learner import Learner
from apl_gym.errors import InputError

WORTH_KEEPING_SECONDS = 0.05


def fits_folder(root: Path, setup: str, seed: int) -> Path:
    return setup_folder(root, setup) / f"seed-{seed}.fits"


class Fits:
    """A fit is filed under a digest of all that the learner has been shown, so it never stands in for another."""

    def __init__(self, learner: Learner, folder: Path | None) -> None:
        self._learner, self._folder = learner, folder
        self._train = learner.fit
        self._shown = hashlib.sha256()
        self._saved_seconds = 0.0

    @contextlib.contextmanager
    def in_place(self) -> Iterator[None]:
        """For one episode, stand between the environment and the learner's `fit`."""
        if self._folder is not None:
            self._learner.fit = self._fit  # type: ignore[method-assign]
        try:
            yield
        finally:
            vars(self._learner).pop("fit", None)

    def take_saved_seconds(self) -> float:
        """The time that the fits restored since the last call once took, less that of restoring them."""
        seconds, self._saved_seconds = self._saved_seconds, 0.0
        return seconds

    def _fit(self, ids: np.ndarray, targets: Tensor, weights: Tensor) -> None:
        assert self._folder is not None
        for array in (ids, targets.argmax(dim=1).cpu().numpy(), weights.cpu().numpy()):
            self._shown.update(array.tobytes())
        path, start = self._folder / f"{self._shown.hexdigest()[:32]}.safetensors", time.perf_counter()
        if (seconds := self._restore(path)) is not None:
            self._saved_seconds += seconds - (time.perf_counter() - start)
            return
        self._train(ids, targets, weights)
        seconds = time.perf_counter() - start
        if seconds >= WORTH_KEEPING_SECONDS and (snapshot := self._learner.snapshot()) is not None:
            notes = {"version": VERSION, "seconds": seconds, "rng": self._learner.rng.bit_generator.state}
            tensors = {name: tensor.detach().cpu().contiguous().clone() for name, tensor in snapshot.items()}
            write_whole(path, safetensors.torch.save(tensors, {"fit": json.dumps(notes)}))

    def _restore(self, path: Path) -> float | None:
        try:
            with safe_open(path, "pt") as file:
                notes = json.loads(file.metadata()["fit"])
                snapshot = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118 (no dict)
        except (OSError, SafetensorError):
            return None
        self._learner.restore({name: tensor.to(self._learner.pool.device) for name, tensor in snapshot.items()})
        self._learner.rng.bit_generator.state = notes["rng"]
        return notes["seconds"]


_REST_PER_REWRITE = 20  # times as long as it took, or playing a large grid again would mostly be rewriting results.csv


class Folder(ResultsFile):
    """Use it in a `with`, which keeps other comparisons out, before anything is written."""

    def __init__(self, root: Path) -> None:
        super().__init__(root)
        self.root = root
        self._cells: dict[str, list[Cell]] = defaultdict(list)
        self._next_rewrite = 0.0

    def record(self, setup: str, seed: int) -> Record | None:
        return Record.read(record_path(self.root, setup, seed))

    def setup(self, name: str) -> Setup | None:
        content = read_json(setup_folder(self.root, name) / "setup.json") or {}
        return Setup(**content) if content.keys() == {field.name for field in dataclasses.fields(Setup)} else None

    def stored_file(self, digest: str) -> Path:
        return self.root / "files" / digest

    def stored_content(self, digest: str) -> bytes:
        try:
            return self.stored_file(digest).read_bytes()
        except OSError as error:
            raise InputError(f"Cannot read {self.stored_file(digest)}, a setting's file: {error.strerror}.") from None

    def begin(self, plan: Plan) -> None:
        """Join the latest comparison that the plan only adds to. Any other results.csv is set aside, untouched."""
        for digest, source in plan.sources.items():
            if not (copy := self.stored_file(digest)).exists():
                with writing(copy):
                    write_whole(copy, source.read_bytes())
        for setup in plan.setups.values():
            if self.setup(setup.id) != setup:
                write_json(setup_folder(self.root, setup.id) / "setup.json", vars(setup), indent=1)
        own = self.path.with_suffix(".json")
        earlier = ((path, Manifest.read(path)) for path in results_files(self.root, ".json"))
        path, joined = next(((path, old) for path, old in earlier if old and old.accepts(plan.manifest)), (None, None))
        self.manifest = joined.joined(plan.manifest) if joined else plan.manifest
        with writing(self.path):
            if path != own or not self._is_ours():
                self.set_aside()
        write_json(own, self.manifest.model_dump(), indent=1)
        for cell in self.manifest.cells:
            self._cells[cell.setup].append(cell)
        self.write_results()

    def keep(self, record: Record) -> None:
        path = record_path(self.root, record.setup, record.seed)
        is_new = not path.exists()
        if record.error and (earlier := Record.read(path)) and not earlier.error:
            return  # it was played again only for its overlap
        write_json(path, vars(record))
        if not record.error:
            shutil.rmtree(fits_folder(self.root, record.setup, record.seed), ignore_errors=True)
        if is_new:
            results = [result for cell in self._cells[record.setup] for result in cell.results(record)]
            self._append(csv_bytes(results, header=False))
        elif (start := time.monotonic()) >= self._next_rewrite:  # until then, the earlier try's rows stand
            self.write_results()
            self._next_rewrite = time.monotonic() + _REST_PER_REWRITE * (time.monotonic() - start)

    def results(self, cells: Iterable[Cell]) -> Iterator[Result]:
        cells = list(cells)
        for seed in range(max(cell.seeds for cell in cells)):
            for cell in cells:
                if seed < cell.seeds and (record := self.record(cell.setup, seed)):
                    yield from cell.results(record)

    def write_results(self) -> None:
        """In an order that does not depend on which run finished first."""
        write_whole(self.path, csv_bytes(self.results(self.manifest.cells), header=True))

    def _append(self, content: bytes) -> None:
        with writing(self.path), self.path.open("ab", buffering=0) as file:
            size = file.tell()
            try:
                while content:
                    content = content[file.write(content) :]
            except BaseException:
                file.truncate(size)  # half an episode would pass for a short one
                raise

    def _is_ours(self) -> bool:
        """False once a spreadsheet or another program has written results.csv, which must then not be lost."""
        if not self.path.exists():
            return True
        header = csv_bytes([], header=True)
        with self.path.open("rb") as file:
            return file.read(len(header)) == header and all(map(self._is_of_a_run, file))

    def _is_of_a_run(self, line: bytes) -> bool:
        """`ResultsFile` alone leaves the last column, `setup`, empty."""
        return not line.endswith(b",\r\n")
