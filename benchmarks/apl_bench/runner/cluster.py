"""The same jobs on Dask distributed."""

import dataclasses
import itertools
import socket
import sys
import tempfile
import threading
import uuid
from collections.abc import Sequence
from concurrent.futures import CancelledError
from pathlib import Path
from typing import Any

import numpy as np

from apl_bench.results.records import Record
from apl_bench.runner.env_cache import EnvCache, import_agents, lay_out_files
from apl_bench.runner.executors import Job, OnRound, Records, Workers, play
from apl_bench.runner.identity import Setup, digest
from apl_bench.runner.planning import Plan, hardware
from apl_gym.bank.bank import Bank
from apl_gym.errors import AplError, InputError

try:
    import distributed
    from distributed.comm import CommClosedError
except ImportError:
    raise AplError('--cluster needs Dask: pip install "apl-gym[cluster]"') from None

CONNECT_SECONDS = 15
_SUBMITTED = 2000  # at a time, so that a large grid does not swamp the scheduler
_ONE_AT_A_TIME = threading.Lock()  # the episodes of a process share its environments, threads and global generators


class Cluster(Workers):
    planning_device = "cpu"

    def __init__(self, address: str) -> None:
        """`address` may also be the path of a scheduler file."""
        self._address = address
        self._hardware: dict[tuple[str, str], tuple[str, str]] = {}
        where: dict[str, Any] = {"scheduler_file" if Path(address).is_file() else "address": address}
        try:
            self._client = distributed.Client(**where, timeout=CONNECT_SECONDS, set_as_default=False)
        except (OSError, ValueError, TypeError) as error:
            raise InputError(
                f"No Dask scheduler answers at {address}: {error}. Start one with `dask scheduler`."
            ) from None

    @property
    def count(self) -> int:  # type: ignore[override]
        return len(self._client.nthreads())

    def hardware(self, device: str, precision: str) -> tuple[str, str]:
        """The workers', which may have GPUs that this machine lacks. It waits for the first worker."""
        if (device, precision) not in self._hardware:
            self._hardware[device, precision] = self._client.submit(hardware, device, precision, pure=False).result()
        return self._hardware[device, precision]

    def play(self, jobs: Sequence[Job], plan: Plan, on_round: OnRound) -> Records:
        if not jobs:
            return
        # Named after the folder, so that a command that resumes replaces what a killed one left on the workers.
        name, token = f"apl-{digest(socket.gethostname(), jobs[0].root)}", uuid.uuid4().hex
        waiting, running = enumerate(jobs), {}
        finished = distributed.as_completed(loop=self._client.loop)

        def submit(count: int) -> None:
            for index, job in itertools.islice(waiting, count):
                future = self._client.submit(_play_there, name, job, key=f"apl-{token}-{index}", priority=-index)
                running[future.key] = job
                finished.add(future)

        try:
            self._client.register_plugin(Shipment([job.setup for job in jobs], plan), name=name)
            submit(_SUBMITTED)
            for future in finished:
                job = running.pop(future.key)
                try:
                    record = future.result()
                except distributed.KilledWorker:
                    record = job.failed("Every worker that tried it died, perhaps for lack of memory.")
                future.release()
                submit(1)
                yield record
        except (CancelledError, CommClosedError, distributed.client.ClosedClientError):
            raise AplError(
                f"The scheduler at {self._address} is gone. What was finished is kept: run the same command again."
            ) from None
        finally:
            if self._client.status == "running":
                self._client.unregister_worker_plugin(name)

    def close(self) -> None:
        self._client.close()


class Shipment(distributed.WorkerPlugin):
    """Banks, files and users' agents. The scheduler gives it to each worker once, also to one that joins later."""

    def __init__(self, setups: Sequence[Setup], plan: Plan) -> None:
        self._setups = list({setup.id: setup for setup in setups}.values())
        self._banks = {bank: _in_memory(plan.supplies.banks[bank]) for bank in {setup.bank for setup in self._setups}}
        self._contents = {digest: path.read_bytes() for digest, path in plan.sources.items()}
        self._supplies: EnvCache | None = None

    def supplies(self) -> EnvCache:
        """Unpacked by the first job, not in `setup`: a slow import there would stall the worker's heartbeat."""
        if self._supplies is None:
            folder = Path(self._scratch.name)
            paths = lay_out_files(self._setups, self._contents.__getitem__, folder / "files")
            import_agents(self._setups, self._contents.__getitem__, folder / "modules")
            self._supplies = EnvCache(self._banks, paths)
        return self._supplies

    def setup(self, worker: distributed.Worker) -> None:
        self._scratch = tempfile.TemporaryDirectory(dir=worker.local_directory)

    def teardown(self, worker: distributed.Worker) -> None:
        sys.path[:] = [path for path in sys.path if not path.startswith(self._scratch.name)]
        self._scratch.cleanup()


def _play_there(name: str, job: Job) -> Record:
    with _ONE_AT_A_TIME:
        shipment: Any = distributed.get_worker().plugins[name]
        try:
            supplies = shipment.supplies()
        except ImportError as error:
            return job.failed(f"A worker cannot import the agent: {error}.")
        return play(job, supplies)


def _in_memory(bank: Bank) -> Bank:
    """A mapped array is pickled as its path, which another machine may not have."""
    arrays: dict[str, Any] = {name: np.asarray(x).copy() for name, x in vars(bank).items() if isinstance(x, np.ndarray)}
    return dataclasses.replace(bank, **arrays)
