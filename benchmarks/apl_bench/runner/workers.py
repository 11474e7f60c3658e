"""Who plays the jobs: this process, or several on this machine."""

import contextlib
import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Callable, Generator, Mapping, Sequence
from multiprocessing.connection import Connection, wait
from typing import Any

import torch

from apl_bench.manifest import Record
from apl_bench.runner.job import Job, play
from apl_bench.runner.planning import Plan, hardware
from apl_bench.runner.supplies import Supplies
from apl_bench.storage import StorageError
from apl_gym.bank.bank import Bank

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
        supplies = Supplies(pipe.recv())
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
