"""A folder of results. Each run is a file of its own, and results.csv is made from those."""

import dataclasses
import shutil
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

from apl_bench.manifest import Cell, Manifest, Record, record_path, results_files, setup_folder
from apl_bench.result import Result
from apl_bench.results_file import ResultsFile, csv_bytes
from apl_bench.runner.fits import fits_folder
from apl_bench.runner.planning import Plan
from apl_bench.runner.setup import Setup
from apl_bench.storage import read_json, write_json, write_whole, writing
from apl_gym.errors import InputError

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
