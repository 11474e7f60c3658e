"""Playing runs, in this process or in several on this machine.

`play_job` plays one run, in the same way wherever it is called. An `Executor` decides where that is.
"""

import contextlib
import functools
import gc
import multiprocessing
import os
import platform
import random
import re
import signal
import sys
import tempfile
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import loky
import numpy as np
import torch
from loky.backend import get_context
from threadpoolctl import ThreadpoolController
from typing_extensions import override

from apl_agents.registry import make
from apl_bench.results.records import Record, StorageError, fits_folder, setup_folder
from apl_bench.runner.cautions import collecting
from apl_bench.runner.code import UnfitProcessError, check_code
from apl_bench.runner.env_cache import EnvCache
from apl_bench.runner.folder import CLASSIFIER_FILE, PROMPTS_FILE, SavedFits
from apl_bench.runner.gpus import take_own_gpu
from apl_bench.runner.identity import Setup, plugin_versions, replace_paths, versions
from apl_bench.runner.planning import Plan, local_hardware
from apl_bench.runner.rollout import rollout, unwrap
from apl_gym.bank.bank import Bank
from apl_gym.envs.active_prompt import ActivePromptEnv
from apl_gym.errors import AplError
from apl_gym.learners.classifier import Classifier
from apl_gym.utils.determinism import deterministic_cuda

_WORKER_ENVIRONMENT = {
    # Jobs with several threads each share the cores, where a thread that spins would starve the others.
    "OMP_WAIT_POLICY": "PASSIVE",
    # loky would take a model or a bank for a leak, and start a new process after every run.
    "LOKY_MAX_MEMORY_LEAK_SIZE": "1e15",
}
_SECONDS_BETWEEN_PROGRESS_CHECKS = 0.25

# Of this process, if it is a worker.
_worker_envs = EnvCache()
_worker_rounds: Connection


@dataclass(frozen=True)
class JobResult:
    """A run's record, and the content of its model's files by name. Only the main process writes either."""

    record: Record
    model: dict[str, bytes] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Job:
    """A run that is to be played.

    Attributes:
        setup: Its setup.
        seed: Its seed.
        overlap: Whether to compare its queries with the heuristics'.
        keep_model: Whether to export its final classifier and prompts.
        root: The results folder, in which a slow run saves its fits.
    """

    setup: Setup
    seed: int
    overlap: bool
    keep_model: bool
    root: Path

    def failed(self, error: str) -> JobResult:
        """Return the result of a run that could not even report its failure."""
        return JobResult(Record(setup=self.setup.id, seed=self.seed, error=error, test_copies=self.setup.test_copies))


OnRound = Callable[[Job, int], None]
"""Called with a job and the number of the round that it has just finished."""
JobResults = Generator[JobResult, None, None]


@deterministic_cuda()
def play_job(job: Job, envs: EnvCache, on_round: OnRound | None = None) -> JobResult:
    """Play one run. Any fault in it gives a failed record.

    Raises:
        StorageError: If the results folder cannot be written.
        UnfitProcessError: If this process has other code than the run was planned with.
    """
    setup, start = job.setup, time.perf_counter()
    rounds: list[dict[str, Any]] = []
    model: dict[str, bytes] = {}
    failure: dict[str, Any] = {}
    cautions: list[str] = []
    try:
        check_code(setup.code, setup, envs.checked)
        with reproducibly(setup.threads, job.seed), _collecting_garbage(), collecting() as cautions:
            for measures in _play_rounds(job, envs):
                rounds.append(measures)
                if on_round:
                    on_round(job, measures["round"])
            if job.keep_model:
                model = _export_model(unwrap(envs.env(setup.bank, setup.env)))
    except (StorageError, UnfitProcessError):
        raise
    except AplError as error:
        failure = {"error": str(error) or type(error).__name__}
    except (Exception, SystemExit) as error:  # a plug-in can raise anything
        failure = {"error": f"{type(error).__name__}: {error}", "traceback": traceback.format_exc()}
    record = Record(
        setup=setup.id,
        seed=job.seed,
        rounds=rounds,
        overlap=job.overlap,
        seconds=round(time.perf_counter() - start, 4),
        machine=_describe_machine(setup),
        versions=plugin_versions(setup) | versions(),
        cautions=cautions,
        test_copies=setup.test_copies,
        **failure,
    )
    return JobResult(record, model)


@contextlib.contextmanager
def reproducibly(threads: int, seed: int) -> Iterator[None]:
    """Fix the number of threads, on which rounding depends, and seed the global generators, which plug-ins may use."""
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


class Executor:
    """Plays jobs one after another in this process. Subclasses play them elsewhere."""

    planning_device: str | None = None
    """The device on which environments are made for checking, if this machine does not play the jobs."""

    def worker_count(self) -> int:
        """Return how many jobs are played at a time."""
        return 1

    def hardware(self, device: str, precision: str) -> tuple[str, str]:
        """Return the device and the precision that these settings, such as "auto", mean where the jobs are played."""
        return local_hardware(device, precision)

    def play(self, jobs: Sequence[Job], plan: Plan, on_round: OnRound) -> JobResults:
        """Yield each job's result as soon as it is done. `on_round` hears only of rounds on this machine."""
        for job in jobs:
            yield play_job(job, plan.envs, on_round)

    def close(self) -> None:
        """Release any connection."""


class ProcessExecutor(Executor):
    """Plays jobs in `count` processes.

    Each process is a pool of its own. A death breaks a whole pool, and must fail only the run that was being played.
    The system may also kill a process for the memory that another has taken, so that run is first tried again alone.
    """

    def __init__(self, count: int) -> None:
        self._count = count

    @override
    def worker_count(self) -> int:
        return self._count

    @override
    def play(self, jobs: Sequence[Job], plan: Plan, on_round: OnRound) -> JobResults:
        if len(jobs) < 2:
            yield from super().play(jobs, plan, on_round)
            return
        needs_main = any(name.startswith("__main__:") for job in jobs for name in job.setup.plugins)
        with contextlib.ExitStack() as stack:
            lifeline, _ = map(stack.enter_context, multiprocessing.Pipe(duplex=False))
            workers = [_Worker(lifeline, needs_main) for _ in range(min(self._count, len(jobs)))]
            for worker in workers:
                stack.callback(worker.stop)
            interrupted = []
            for job, result in _play_on(workers, jobs, plan, on_round):
                if isinstance(result, JobResult):
                    yield result
                else:
                    interrupted.append(job)
            *others, last = sorted(workers, key=lambda worker: not worker.has_died)
            for worker in others:
                worker.stop()
            for job, result in _play_on([last], interrupted, plan, on_round):
                yield result if isinstance(result, JobResult) else job.failed(_describe_death(result))


def _play_on(
    workers: Sequence["_Worker"], jobs: Sequence[Job], plan: Plan, on_round: OnRound
) -> Iterator[tuple[Job, JobResult | loky.BrokenProcessPool]]:
    """Yield each job as soon as it is done, with its result or its process's death."""
    waiting = deque(jobs)
    running = {worker.submit(waiting.popleft()): worker for worker in workers[: len(jobs)]}
    while running:
        done = wait(running, _SECONDS_BETWEEN_PROGRESS_CHECKS, FIRST_COMPLETED).done
        for worker in running.values():
            worker.report_rounds(on_round)
        for future in done:
            worker = running.pop(future)
            job, result = worker.job, worker.result(future)
            if result is None:
                running[worker.submit(job, plan.envs.banks[job.setup.bank])] = worker
                continue
            if waiting:
                running[worker.submit(waiting.popleft())] = worker
            yield job, result


def _describe_death(error: loky.BrokenProcessPool) -> str:
    code = re.search(r"\((-?\d+)\)}", str(error))  # loky gives it only as text, such as "{SIGKILL(-9)}"
    return f"Its process died{f' with code {code[1]}' if code else ''}, also when alone, perhaps for lack of memory."


class _Worker:
    """One process, which is started again after a death.

    Args:
        lifeline: A pipe that closes when the main process dies.
        needs_main: Whether it must import the main script, because a plug-in is defined there.

    Attributes:
        has_died: Whether its latest job ended in a death.
    """

    def __init__(self, lifeline: Connection, needs_main: bool) -> None:
        self._rounds_in, self._rounds_out = multiprocessing.Pipe(duplex=False)
        self._new_pool = functools.partial(
            loky.ProcessPoolExecutor,
            max_workers=1,
            context=get_context("loky_init_main" if needs_main else "loky"),
            initializer=_start_worker,
            initargs=(lifeline, self._rounds_out),
            env={name: os.environ.get(name, usual) for name, usual in _WORKER_ENVIRONMENT.items()},
        )
        self._pool, self.has_died = self._new_pool(), False

    def submit(self, job: Job, bank: Bank | None = None) -> Future[JobResult | None]:
        self.job = job
        try:
            return self._pool.submit(_play_in_worker, job, bank)
        except loky.BrokenProcessPool:
            self._pool.shutdown(kill_workers=True)
            self._pool = self._new_pool()
            return self._pool.submit(_play_in_worker, job, bank)

    def report_rounds(self, on_round: OnRound) -> None:
        while self._rounds_in.poll():
            on_round(self.job, self._rounds_in.recv())

    def result(self, future: Future[JobResult | None]) -> JobResult | loky.BrokenProcessPool | None:
        error = future.exception()
        self.has_died = isinstance(error, loky.BrokenProcessPool)
        return error if isinstance(error, loky.BrokenProcessPool) else future.result()

    def stop(self) -> None:
        self._pool.shutdown(kill_workers=True)
        self._rounds_in.close()
        self._rounds_out.close()


def _start_worker(lifeline: Connection, rounds: Connection) -> None:
    global _worker_rounds
    _worker_rounds = rounds

    def exit_with_parent() -> None:
        with contextlib.suppress(EOFError, OSError):
            lifeline.recv_bytes()  # nothing is ever sent
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the main process answers Ctrl-C
    threading.Thread(target=exit_with_parent, daemon=True).start()


def _play_in_worker(job: Job, bank: Bank | None) -> JobResult | None:
    """Play a job, or return None to ask for its bank. Only the process knows what it has: loky may replace one."""
    if bank is not None:
        _worker_envs.banks[job.setup.bank] = bank
    if job.setup.bank not in _worker_envs.banks:
        return None
    take_own_gpu(job.setup.env["device"])
    return play_job(job, _worker_envs, lambda _, finished: _worker_rounds.send(finished))


def _play_rounds(job: Job, envs: EnvCache) -> Iterator[dict[str, Any]]:
    setup = job.setup
    env = envs.env(setup.bank, setup.env)
    agent = make(setup.agent, unwrap(env), job.seed, **replace_paths(setup.agent_changes, envs.paths))
    can_see_folder = setup_folder(job.root, setup.id).is_dir()  # a cluster's worker may not
    fits = SavedFits(fits_folder(job.root, setup.id, job.seed)) if can_see_folder else None
    for measures in rollout(env, agent, job.seed, overlap=job.overlap, fit_cache=fits):
        saved_seconds = fits.pop_saved_seconds() if fits else 0.0
        yield measures | {"seconds": round(measures["seconds"] + saved_seconds, 4)}


def _export_model(env: ActivePromptEnv) -> dict[str, bytes]:
    with tempfile.TemporaryDirectory() as scratch:
        Classifier.of(env).save(Path(scratch, CLASSIFIER_FILE))
        if env.learner.prompts is not None:
            env.learner.prompts.save(Path(scratch, PROMPTS_FILE))
        return {path.name: path.read_bytes() for path in Path(scratch).iterdir()}


@contextlib.contextmanager
def _collecting_garbage() -> Iterator[None]:
    """Free the reference cycles that the block leaves, as PSP does. Freezing spares the sweep torch's objects."""
    gc.freeze()
    try:
        yield
    finally:
        gc.collect()
        gc.unfreeze()


@functools.lru_cache(maxsize=1)
def _thread_pools(imported_modules: int) -> ThreadpoolController:
    """Find the native thread pools. That is slow, and only an import can bring a new one."""
    return ThreadpoolController()


def _describe_machine(setup: Setup) -> dict[str, Any]:
    on_gpu = setup.env["device"].startswith("cuda") and torch.cuda.is_available()
    processor = f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}"
    return {
        "device": torch.cuda.get_device_name(setup.env["device"]) if on_gpu else f"CPU ({processor})",
        "precision": setup.env["precision"],
        "threads": setup.threads,
        "system": platform.system(),
    }
