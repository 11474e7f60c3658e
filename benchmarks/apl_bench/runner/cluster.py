"""Playing runs on a Dask cluster, whose workers need not see this machine's files."""

import contextlib
import itertools
import socket
import tempfile
import threading
import uuid
from collections.abc import Sequence
from concurrent.futures import CancelledError
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from typing_extensions import override

from apl_bench.runner.env_cache import EnvCache, PluginCopies, copy_files
from apl_bench.runner.executors import Executor, Job, JobResult, JobResults, OnRound, play_job
from apl_bench.runner.identity import Setup, digest
from apl_bench.runner.planning import Plan, local_hardware
from apl_gym.bank.bank import Bank
from apl_gym.errors import AplError, InputError

try:
    import distributed
    from distributed.comm import CommClosedError
except ImportError:
    raise AplError('--cluster needs Dask: pip install "apl-gym[cluster]"') from None

CONNECT_SECONDS = 15

_MAX_SUBMITTED = 2000  # at a time, so that a large grid does not swamp the scheduler
_ONE_AT_A_TIME = threading.Lock()  # the episodes of a process share its environments, threads and global generators


class ClusterExecutor(Executor):
    """Plays jobs on the workers of a Dask scheduler.

    Args:
        address: The scheduler's address, or the path of its scheduler file.

    Raises:
        InputError: If no scheduler answers there.
    """

    planning_device = "cpu"

    def __init__(self, address: str) -> None:
        self._address = address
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
        name, token = f"apl-{digest(socket.gethostname(), jobs[0].root)}", uuid.uuid4().hex
        waiting, running = enumerate(jobs), {}
        finished = distributed.as_completed(loop=self._client.loop)

        def submit(count: int) -> None:
            for index, job in itertools.islice(waiting, count):
                future = self._client.submit(_play_on_worker, name, job, key=f"apl-{token}-{index}", priority=-index)
                running[future.key] = job
                finished.add(future)

        try:
            self._client.register_plugin(_JobInputs([job.setup for job in jobs], plan), name=name)
            submit(_MAX_SUBMITTED)
            for future in finished:
                job = running.pop(future.key)
                try:
                    result = future.result()
                except distributed.KilledWorker:
                    result = job.failed("Every worker that tried it died, perhaps for lack of memory.")
                future.release()
                submit(1)
                yield result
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


def _play_on_worker(name: str, job: Job) -> JobResult:
    with _ONE_AT_A_TIME, contextlib.ExitStack() as stack:
        inputs: Any = distributed.get_worker().plugins[name]
        plugins = inputs.plugins
        try:
            stack.enter_context(plugins.imported(job.setup.plugins))
        except Exception as error:  # importing runs the user's code
            return job.failed(f"A worker cannot import {', '.join(job.setup.plugins)}: {error}.")
        return play_job(job, inputs.envs)


def _bank_fields(bank: Bank) -> dict[str, Any]:
    """Take a bank apart. A `Bank` pickles its large arrays as paths, which another machine may not have."""
    return vars(bank) | {name: np.asarray(array) for name, array in bank.arrays.items()}
