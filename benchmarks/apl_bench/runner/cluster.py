"""Playing runs on a Dask cluster, whose workers need not see this machine's files.

Each worker is given one run at a time, by name. Dask blames a death on every task that is queued on the worker, so
with a queue, the runs that wait behind one that kills its workers would fail with it.
"""

import contextlib
import socket
import tempfile
import threading
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, CancelledError, Future, wait
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from typing_extensions import override

from apl_bench.results.records import StorageError, code_of
from apl_bench.runner.code import Code, UnfitProcessError, check_code
from apl_bench.runner.env_cache import EnvCache, PluginCopies, copy_files
from apl_bench.runner.executors import Executor, Job, JobResult, JobResults, OnRound, play_job
from apl_bench.runner.gpus import take_own_gpu
from apl_bench.runner.identity import Setup, digest
from apl_bench.runner.planning import Plan, local_hardware
from apl_gym.bank.bank import Bank
from apl_gym.errors import AplError, InputError
from apl_gym.utils.devices import choose_device

try:
    import distributed
    from distributed.comm import CommClosedError
except ImportError:
    raise AplError('--cluster needs Dask: pip install "apl-gym[cluster]"') from None

CONNECT_SECONDS = 15
MAX_DEATHS = 3
"""A run fails once this many workers have died while they played it."""

_SECONDS_BETWEEN_ROLL_CALLS = 0.5
_ONE_AT_A_TIME = threading.Lock()  # the episodes of a process share its environments, threads and global generators


class ClusterExecutor(Executor):
    """Plays jobs on the workers of a Dask scheduler.

    Args:
        address: The scheduler's address, or the path of its scheduler file.
        say: Shows a line of news about the workers.

    Raises:
        InputError: If no scheduler answers there.
    """

    planning_device = "cpu"

    def __init__(self, address: str, say: Callable[[str], object]) -> None:
        self._address, self._say = address, say
        self._hardware: dict[tuple[str, str], tuple[str, str]] = {}
        where: dict[str, Any] = {"scheduler_file" if Path(address).is_file() else "address": address}
        try:
            self._client = distributed.Client(**where, timeout=CONNECT_SECONDS, set_as_default=False)
        except (OSError, ValueError, TypeError) as error:
            raise InputError(
                f"No Dask scheduler answers at {address}: {error}. Start one with `dask scheduler`."
            ) from None

    @override
    def worker_count(self) -> int:
        return len(self._client.nthreads())

    @override
    def hardware(self, device: str, precision: str) -> tuple[str, str]:
        """Ask a worker, which may have a GPU that this machine lacks. It waits for the first worker to join."""
        if (device, precision) not in self._hardware:
            answer = self._client.submit(local_hardware, device, precision, pure=False)
            self._hardware[device, precision] = answer.result()
        return self._hardware[device, precision]

    @override
    def play(self, jobs: Sequence[Job], plan: Plan, on_round: OnRound) -> JobResults:
        if not jobs:
            return
        # Named after the folder, so that a command that resumes replaces what a killed one left on the workers.
        name = f"apl-{digest(socket.gethostname(), jobs[0].root)}"
        try:
            self._client.register_plugin(_JobInputs([job.setup for job in jobs], plan), name=name)
            names = {cell.setup: cell.name for cell in plan.manifest.cells}
            yield from _Dispatcher(self._client, name, jobs, names, self._say).results()
        except (CancelledError, CommClosedError, distributed.client.ClosedClientError):
            raise AplError(
                f"The scheduler at {self._address} is gone. What was finished is kept: run the same command again."
            ) from None
        finally:
            if self._client.status == "running":
                self._client.unregister_worker_plugin(name)

    @override
    def close(self) -> None:
        self._client.close()


class _Dispatcher:
    """Hands jobs to idle workers, and takes them back from workers that die or cannot play them.

    Args:
        client: The connection to the scheduler.
        inputs: The name of the workers' `_JobInputs`.
        jobs: The jobs, in order.
        names: Each setup's name, by id.
        say: Shows a line of news.
    """

    def __init__(
        self,
        client: distributed.Client,
        inputs: str,
        jobs: Sequence[Job],
        names: dict[str, str],
        say: Callable[[str], object],
    ) -> None:
        self._client, self._inputs, self._names, self._say = client, inputs, names, say
        self._waiting = deque(jobs)
        self._running: dict[str, tuple[Job, Future[JobResult]]] = {}
        self._workers: dict[str, str] = {}  # the status of each, by its address
        self._had_workers = True  # one has answered for the hardware
        self._refusals: dict[str, dict[str, str]] = defaultdict(dict)  # by a worker's address, and by a setup's code
        self._deaths: Counter[tuple[str, int]] = Counter()

    def results(self) -> JobResults:
        next_roll_call = 0.0
        while self._waiting or self._running:
            if time.monotonic() >= next_roll_call:
                yield from self._roll_call()
                next_roll_call = time.monotonic() + _SECONDS_BETWEEN_ROLL_CALLS
            self._hand_out()
            if futures := [future for _, future in self._running.values()]:
                wait(futures, _SECONDS_BETWEEN_ROLL_CALLS, FIRST_COMPLETED)
            elif self._waiting:
                self._check_that_a_worker_is_able()
                time.sleep(_SECONDS_BETWEEN_ROLL_CALLS)
            for address in [address for address, (_, future) in self._running.items() if future.done()]:
                yield from self._collect(address)

    def _roll_call(self) -> JobResults:
        if self._client.status != "running":
            raise CommClosedError
        self._workers = {
            address: each["status"] for address, each in self._client.scheduler_info(-1)["workers"].items()
        }
        for address in self._running.keys() - self._workers.keys():
            if self._running[address][1].cancel():
                yield from self._after_death(address, self._running.pop(address)[0])
        if self._had_workers and not self._workers and self._waiting:
            self._say(
                f"The last worker is gone, with {self._count_waiting()} to play. Waiting for another to join. "
                "Ctrl-C keeps what is finished."
            )
        self._had_workers = bool(self._workers)

    def _count_waiting(self) -> str:
        return f"{len(self._waiting):,} episode{'s' * (len(self._waiting) > 1)}"

    def _hand_out(self) -> None:
        for address, status in self._workers.items():
            if status != "running" or address in self._running:
                continue
            if job := next(
                (job for job in self._waiting if code_of(job.setup.id) not in self._refusals[address]), None
            ):
                self._waiting.remove(job)
                executor = self._client.get_executor(workers=[address], pure=False)
                self._running[address] = job, executor.submit(_play_on_worker, self._inputs, job, job.setup.code)

    def _collect(self, address: str) -> JobResults:
        job, future = self._running.pop(address)
        try:
            result = future.result()
        except distributed.KilledWorker:
            yield from self._after_death(address, job)
        except (CancelledError, CommClosedError, StorageError):
            raise
        except Exception as error:  # `play_job` has caught the run's own faults, so this one is the worker's
            why = (
                error if isinstance(error, UnfitProcessError) else f"may have another apl-gym, since it says {error!r}"
            )
            refusal = f"The worker {address} cannot play {self._names[job.setup.id]}: it {why}."
            self._refusals[address][code_of(job.setup.id)] = refusal
            self._say(refusal)
            self._waiting.appendleft(job)
        else:
            yield result

    def _after_death(self, address: str, job: Job) -> JobResults:
        self._say(f"The worker {address} died while it played {self._names[job.setup.id]}, seed {job.seed}.")
        self._deaths[job.setup.id, job.seed] += 1
        if self._deaths[job.setup.id, job.seed] < MAX_DEATHS:
            self._waiting.append(job)  # last, so that the others finish while there are workers left
        else:
            yield job.failed(f"{MAX_DEATHS} workers died while they played it, perhaps for lack of memory.")

    def _check_that_a_worker_is_able(self) -> None:
        codes = {code_of(job.setup.id) for job in self._waiting}
        if self._workers and all(codes <= self._refusals[address].keys() for address in self._workers):
            first = self._refusals[next(iter(self._workers))][code_of(self._waiting[0].setup.id)]
            raise AplError(
                f"No worker can play the last {self._count_waiting()}. {first} What was finished is kept: mend "
                "that, restart the workers, and run the same command again."
            )


class _JobInputs(distributed.WorkerPlugin):
    """The jobs' banks, files and plug-ins. The scheduler sends them to each worker once, also to one that joins later.

    They are unpacked by the first job, and not in `setup`, where a slow import would stall the worker's heartbeat.
    """

    def __init__(self, setups: Sequence[Setup], plan: Plan) -> None:
        self._setups = list({setup.id: setup for setup in setups}.values())
        self._banks = {bank: _bank_fields(plan.envs.banks[bank]) for bank in {setup.bank for setup in self._setups}}
        self._contents = {file_id: path.read_bytes() for file_id, path in plan.sources.items()}

    def setup(self, worker: distributed.Worker) -> None:
        self._scratch = tempfile.TemporaryDirectory(dir=worker.local_directory)

    def teardown(self, worker: distributed.Worker) -> None:
        self._scratch.cleanup()

    @cached_property
    def envs(self) -> EnvCache:
        paths = copy_files(self._setups, self._contents.__getitem__, Path(self._scratch.name, "files"))
        return EnvCache({bank: Bank(**fields) for bank, fields in self._banks.items()}, paths)

    @cached_property
    def plugins(self) -> PluginCopies:
        modules = {relative: file_id for setup in self._setups for relative, file_id in setup.modules.items()}
        return PluginCopies(modules, self._contents.__getitem__, Path(self._scratch.name, "modules"))


def _play_on_worker(name: str, job: Job, code: Code) -> JobResult:
    """Play a job if this worker has its code. An apl-gym that does not check that also refuses the argument."""
    with _ONE_AT_A_TIME, contextlib.ExitStack() as stack:
        inputs: Any = distributed.get_worker().plugins[name]
        plugins = inputs.plugins
        try:
            stack.enter_context(plugins.imported(job.setup.plugins))
        except Exception as error:  # importing runs the user's code
            raise UnfitProcessError(f"cannot import {', '.join(job.setup.plugins)} ({error})") from None
        check_code(code, job.setup, inputs.envs.checked)
        try:
            choose_device(device := job.setup.env["device"])
        except InputError:
            raise UnfitProcessError(f"has no device {device}") from None
        take_own_gpu(device)
        return play_job(job, inputs.envs)


def _bank_fields(bank: Bank) -> dict[str, Any]:
    """Take a bank apart. A `Bank` pickles its large arrays as paths, which another machine may not have."""
    return vars(bank) | {name: np.asarray(array) for name, array in bank.arrays.items()}
