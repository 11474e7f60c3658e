"""One run, from its setup to its record. It is the same in every process that plays it.

Who plays the jobs: this process, or several on this machine.
"""

import contextlib
import functools
import gc
import multiprocessing
import os
import platform
import random
import signal
import sys
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

import numpy as np
import torch
from threadpoolctl import ThreadpoolController

from apl_bench.results.records import MEASURES, Record, StorageError, setup_folder
from apl_bench.runner.env_cache import EnvCache
from apl_bench.runner.folder import Fits, fits_folder
from apl_bench.runner.identity import Setup, versions
from apl_bench.runner.planning import Plan, hardware
from apl_bench.runner.rollout import wrong_label_auroc
from apl_gym.bank.bank import Bank
from apl_gym.errors import AplError


@dataclass(frozen=True, kw_only=True)
class Job:
    setup: Setup
    seed: int
    overlap: bool
    root: Path  # of the results, where a slow run keeps its fits

    def failed(self, error: str) -> Record:
        return Record(setup=self.setup.id, seed=self.seed, error=error)


def play(job: Job, supplies: EnvCache, on_round: Callable[[int], None] = lambda number: None) -> Record:
    """A fault in the run becomes a failed record. Only a folder that cannot be written raises."""
    rounds: list[dict[str, Any]] = []
    failure: dict[str, Any] = {}
    start = time.perf_counter()
    try:
        with reproducibly(job.setup.threads, job.seed), _leaving_no_garbage():
            for each in _rounds(job, supplies):
                rounds.append(each)
                on_round(each["round"])
            if job.setup.env["rounds"] == 0:
                rounds[0]["auroc"] = wrong_label_auroc(supplies.entry(job.setup).env)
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


def _rounds(job: Job, supplies: EnvCache) -> Iterator[dict[str, Any]]:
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


OnRound = Callable[[Job, int], None]
Records = Generator[Record, None, None]


class Workers:
    """This process alone."""

    count = 1
    planning_device: str | None = None
    """Where environments are made to be checked, if this machine does not play them."""

    def hardware(self, device: str, precision: str) -> tuple[str, str]:
        return hardware(device, precision)

    def play(self, jobs: Sequence[Job], plan: Plan, on_round: OnRound) -> Records:
        """A record for each job, as soon as it is done."""
        for job in jobs:
            yield play(job, plan.supplies, lambda number, job=job: on_round(job, number))  # type: ignore[misc]

    def close(self) -> None:
        pass


class Processes(Workers):
    """Each has a pipe of its own, so that one that dies fails only the run that it was playing."""

    def __init__(self, count: int) -> None:
        self.count = count

    def play(self, jobs: Sequence[Job], plan: Plan, on_round: OnRound) -> Records:
        if len(jobs) < 2:
            yield from super().play(jobs, plan, on_round)
            return
        waiting = deque(jobs)
        banks = {job.setup.bank: plan.supplies.banks[job.setup.bank] for job in jobs}
        started = [_Process(number, banks) for number in range(min(self.count, len(jobs)))]
        try:
            busy = {process.give(waiting.popleft()): process for process in started}
            while busy:
                for pipe in wait(list(busy)):
                    process = busy.pop(pipe)  # type: ignore[call-overload]
                    record = process.receive()
                    if waiting:
                        if process.has_died:
                            started.append(process := _Process(process.number, banks))
                        busy[process.give(waiting.popleft())] = process
                    yield record
        finally:
            for process in started:
                process.stop()


class _Process:
    def __init__(self, number: int, banks: Mapping[str, Bank]) -> None:
        self.number, self.has_died = number, False
        self._unsent: list[Any] = [banks]
        context = multiprocessing.get_context("spawn")  # CUDA and OpenMP do not survive a fork
        self._pipe, far_end = context.Pipe()
        self._process = context.Process(target=_serve, args=(far_end, number))
        # Jobs with several threads each share the cores, where a thread that spins would starve the others.
        os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
        self._process.start()
        far_end.close()

    def give(self, job: Job) -> Connection:
        self._job = job
        with contextlib.suppress(OSError):  # if it has died, `receive` says so
            for message in (*self._unsent, job):
                self._pipe.send(message)
        self._unsent = []
        return self._pipe

    def receive(self) -> Record:
        try:
            answer = self._pipe.recv()
        except (EOFError, OSError):
            self._process.join()
            self.has_died = True
            return self._job.failed(f"Its process died with code {self._process.exitcode}, perhaps for lack of memory.")
        if isinstance(answer, StorageError):
            raise answer
        return answer

    def stop(self) -> None:
        self._process.kill()
        self._process.join()
        self._pipe.close()


def _serve(pipe: Connection, number: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent to answer
    threading.Thread(target=_die_with_parent, daemon=True).start()
    with contextlib.suppress(EOFError, ConnectionError):  # the parent is gone
        supplies = EnvCache(pipe.recv())
        while True:
            job = pipe.recv()
            if job.setup.env["device"] == "cuda":
                torch.cuda.set_device(number % torch.cuda.device_count())
            try:
                pipe.send(play(job, supplies))
            except StorageError as error:
                pipe.send(error)


def _die_with_parent() -> None:
    if (parent := multiprocessing.parent_process()) is not None:
        parent.join()
        os._exit(1)
