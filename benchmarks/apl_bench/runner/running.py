"""Plays what a folder lacks of a plan, with an estimate and progress."""

import contextlib
import dataclasses
import warnings
from collections.abc import Sequence

from rich.console import Console

from apl_bench import estimate
from apl_bench.comparison import progress_bar
from apl_bench.experiment import Experiment
from apl_bench.keywords import dotted
from apl_bench.manifest import Record
from apl_bench.runner.fingerprints import digest, versions
from apl_bench.runner.folder import Folder
from apl_bench.runner.job import Job, reproducibly
from apl_bench.runner.planning import Plan
from apl_bench.runner.supplies import KEPT_ENVS
from apl_bench.runner.workers import Workers

_DECIDE_TIME = (
    *("learner", "training", "rounds", "query_size", "shots", "self_training", "max_candidates"),
    *("residual.by_gradient", "residual.schedule", "residual.steps", "residual.epochs"),
)


def with_earlier_threads(plan: Plan, folder: Folder) -> Plan:
    """A setup that the folder knows keeps its number of threads, and so its rounding."""
    setups = {
        name: dataclasses.replace(setup, threads=(folder.setup(name) or setup).threads)
        for name, setup in plan.setups.items()
    }
    return dataclasses.replace(plan, setups=setups)


def missing_jobs(plan: Plan, folder: Folder, experiment: Experiment) -> tuple[list[Job], int]:
    """The runs that are absent or failed, and the number that are finished."""
    jobs, finished = [], []
    for name, seeds in {cell.setup: cell.seeds for cell in plan.manifest.cells}.items():
        for seed in range(seeds):
            # Beside the training of prompts, asking the heuristics costs nothing.
            overlap = experiment.overlap_seeds > (0 if name in plan.slow else seed)
            record = folder.record(name, seed)
            if record and not record.error and (record.overlap or not overlap or name in plan.slow):
                finished.append(record.versions)
            else:
                jobs.append(Job(setup=plan.setups[name], seed=seed, overlap=overlap, root=folder.root.absolute()))
    if changed := [each for each in finished if each != versions()]:
        names = sorted({name for each in changed for name in versions() if each.get(name) != versions()[name]})
        warnings.warn(
            f"{len(changed):,} finished runs are kept, though these have changed since: {', '.join(names)}. "
            "To play them afresh, give another --out.",
            stacklevel=2,
        )
    return _in_order(jobs), len(finished)


def _in_order(jobs: list[Job]) -> list[Job]:
    """Seed by seed, so that a stopped comparison is an even one; but among only as many envs as a process keeps."""
    keys = {setup.id: digest(setup.bank, setup.env) for setup in {job.setup.id: job.setup for job in jobs}.values()}
    numbers = {key: number for number, key in enumerate(dict.fromkeys(keys.values()))}
    return sorted(jobs, key=lambda job: (numbers[keys[job.setup.id]] // KEPT_ENVS, job.seed))


def round_seconds(jobs: Sequence[Job], plan: Plan, *, strict: bool = True) -> dict[str, list[float]]:
    """For each setup, from round 0. Setups that must take about as long share one trial.

    Unless `strict`, a setup whose trial raises counts as no time: its own runs will fail, and not the others'.
    """
    trials: dict[str, list[float]] = {}
    seconds = {}
    for name, setup in {job.setup.id: job.setup for job in jobs}.items():
        settings = dotted(setup.env)
        key = digest(setup.bank, settings if name in plan.slow else [settings[each] for each in _DECIDE_TIME])
        if key not in trials:
            with reproducibly(setup.threads, 0), contextlib.suppress(*() if strict else [Exception]):
                trials[key] = estimate.episode_seconds(plan.supplies.env(setup.bank, setup.env))
        seconds[name] = trials.get(key, [])
    return seconds


def play_jobs(jobs: Sequence[Job], plan: Plan, folder: Folder, workers: Workers, console: Console) -> list[Record]:
    """Gives the failed ones."""
    seconds = round_seconds(jobs, plan, strict=False)
    total = sum(sum(seconds[job.setup.id]) for job in jobs)
    console.print(estimate.announcement(len(jobs), jobs[0].setup.env["device"], total, workers.count))
    if workers.planning_device:
        console.print("That is at the speed of this machine's CPU, which may not be the workers'.")
    names = {cell.setup: ", ".join(filter(None, cell.place)) for cell in plan.manifest.cells}
    failed, done = [], 0.0
    with progress_bar(console) as progress:
        bar = progress.add_task("", total=total)

        def on_round(job: Job, number: int) -> None:
            description = f"{names[job.setup.id]}, seed {job.seed}, round {number}"
            progress.update(bar, completed=done + sum(seconds[job.setup.id][: number + 1]), description=description)

        with contextlib.closing(workers.play(jobs, plan, on_round)) as records:
            for number, record in enumerate(records, 1):
                folder.keep(record)
                done, name = done + sum(seconds[record.setup]), f"{names[record.setup]}, seed {record.seed}"
                progress.update(bar, completed=done, description=name)
                if record.error:
                    failed.append(record)
                    console.print(f"[{number}/{len(jobs)}] {name}: FAILED. {record.error}")
                elif not console.is_terminal:  # a log gets no live bar
                    console.print(f"[{number}/{len(jobs)}] {name}: {record.rounds[-1]['accuracy']:.1%}")
    return failed
