"""An experiment from start to end: what `apl compare` does."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from rich.console import Console

from apl_bench.experiment import Experiment
from apl_bench.manifest import Record
from apl_bench.result import Result
from apl_bench.runner.folder import Folder
from apl_bench.runner.planning import Planner
from apl_bench.runner.rows import expand
from apl_bench.runner.running import missing_jobs, play_jobs, with_earlier_threads
from apl_bench.runner.workers import Processes, Workers
from apl_gym.errors import InputError


@dataclass(frozen=True, kw_only=True)
class Outcome:
    results: list[Result]
    """Of the runs that were asked for. The folder may hold more."""
    failed: list[Record]
    path: Path
    earlier: Path | None
    """Where a results.csv with other settings went."""


def run_experiment(
    experiment: Experiment,
    out: Path,
    *,
    only: Sequence[str] | None = None,
    home: Path | None = None,
    jobs: int = 1,
    cluster: str | None = None,
    threads: int | None = None,
    console: Console | None = None,
) -> Outcome:
    """Play the runs that `out` lacks. `only` picks rows by name, and `home` is the experiment's file."""
    console = console or Console(quiet=True)
    rows = expand(experiment, only)
    with Folder(out) as folder, contextlib.closing(_workers(jobs, cluster, console)) as workers:
        planner = Planner(experiment, home, threads)
        planner.hardware, planner.supplies.device = workers.hardware, workers.planning_device
        plan = planner.plan(rows)
        plan = plan if threads else with_earlier_threads(plan, folder)
        waiting, finished = missing_jobs(plan, folder, experiment)
        folder.begin(plan)
        if finished:
            console.print(f"{finished:,} of {finished + len(waiting):,} episodes are in {out} already.")
        try:
            failed = play_jobs(waiting, plan, folder, workers, console) if waiting else []
        except KeyboardInterrupt:
            folder.write_results()
            console.print(f"\nStopped. What was finished is in {out}, and the same command goes on from there.")
            raise
        folder.write_results()
        results = list(folder.results(plan.manifest.cells))
    return Outcome(results=results, failed=failed, path=folder.path, earlier=folder.earlier)


def _workers(jobs: int, cluster: str | None, console: Console) -> Workers:
    if cluster is None:
        return Processes(jobs) if jobs > 1 else Workers()
    if jobs > 1:
        raise InputError("Give --jobs or --cluster, not both: on a cluster, each worker plays one run at a time.")
    from apl_bench.runner.cluster import Cluster  # Dask is an extra

    workers = Cluster(cluster)
    if not workers.count:
        console.print(f"Waiting for a worker to join {cluster}.")
    return workers
