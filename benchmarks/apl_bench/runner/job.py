"""One run, from its setup to its record. It is the same in every process that plays it."""

import contextlib
import functools
import gc
import platform
import random
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from threadpoolctl import ThreadpoolController

from apl_bench.manifest import Record, setup_folder
from apl_bench.result import MEASURES
from apl_bench.runner.fingerprints import versions
from apl_bench.runner.fits import Fits, fits_folder
from apl_bench.runner.setup import Setup
from apl_bench.runner.supplies import Supplies
from apl_bench.storage import StorageError
from apl_gym.errors import AplError


@dataclass(frozen=True, kw_only=True)
class Job:
    setup: Setup
    seed: int
    overlap: bool
    root: Path  # of the results, where a slow run keeps its fits

    def failed(self, error: str) -> Record:
        return Record(setup=self.setup.id, seed=self.seed, error=error)


def play(job: Job, supplies: Supplies, on_round: Callable[[int], None] = lambda number: None) -> Record:
    """A fault in the run becomes a failed record. Only a folder that cannot be written raises."""
    rounds: list[dict[str, Any]] = []
    failure: dict[str, Any] = {}
    start = time.perf_counter()
    try:
        with reproducibly(job.setup.threads, job.seed), _leaving_no_garbage():
            for each in _rounds(job, supplies):
                rounds.append(each)
                on_round(each["round"])
    except StorageError:
        raise
    except AplError as error:
        failure = {"error": str(error) or type(error).__name__}
    except (Exception, SystemExit) as error:  # a user's agent can raise anything
        failure = {"error": f"{type(error).__name__}: {error}", "traceback": traceback.format_exc()}
    return Record(
        setup=job.setup.id,
        seed=job.seed,
        rounds=rounds,
        overlap=job.overlap,
        seconds=round(time.perf_counter() - start, 4),
        machine=_machine(job.setup),
        versions=versions(),
        **failure,
    )


def _rounds(job: Job, supplies: Supplies) -> Iterator[dict[str, Any]]:
    entry = supplies.entry(job.setup)
    env, known = entry.env, 0
    can_see_folder = setup_folder(job.root, job.setup.id).is_dir()  # a cluster's worker may not
    fits = Fits(env.learner, fits_folder(job.root, job.setup.id, job.seed) if can_see_folder else None)
    with fits.in_place():
        for result in entry.play(job.seed, overlap=job.overlap):
            labelled = env.episode.labelled
            yield {name: value for name in MEASURES if (value := getattr(result, name)) is not None} | {
                "seconds": round(result.seconds + fits.take_saved_seconds(), 4),
                "queried": env.labelled_rows[known:].tolist(),
                "pool_ids": labelled.ids[known:].tolist(),
                "answers": labelled.labels[known:].tolist(),
            }
            known = len(labelled)


@contextlib.contextmanager
def reproducibly(threads: int, seed: int) -> Iterator[None]:
    """Rounding depends on the number of threads. The global generators are seeded for users' agents that use them."""
    random.seed(seed)
    np.random.seed(seed)  # noqa: NPY002
    torch.default_generator.manual_seed(seed)  # torch.manual_seed would format a traceback for each absent device
    if torch.cuda.is_available():
        torch.cuda.manual_seed_all(seed)
    before = torch.get_num_threads()
    try:
        with _thread_pools(len(sys.modules)).limit(limits=threads):
            torch.set_num_threads(threads)
            yield
    finally:
        torch.set_num_threads(before)


@contextlib.contextmanager
def _leaving_no_garbage() -> Iterator[None]:
    """PSP and its replay are a cycle, which Python is slow to free. Freezing keeps torch's objects out of the sweep."""
    gc.freeze()
    try:
        yield
    finally:
        gc.collect()
        gc.unfreeze()


@functools.lru_cache(maxsize=1)
def _thread_pools(modules: int) -> ThreadpoolController:
    """Finding them is slow, and only an import can bring a new one."""
    return ThreadpoolController()


def _machine(setup: Setup) -> dict[str, Any]:
    on_gpu = setup.env["device"].startswith("cuda") and torch.cuda.is_available()
    processor = f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}"
    return {
        "device": torch.cuda.get_device_name(setup.env["device"]) if on_gpu else f"CPU ({processor})",
        "precision": setup.env["precision"],
        "threads": setup.threads,
        "system": platform.system(),
    }
