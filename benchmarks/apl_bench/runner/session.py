"""Plays what a folder lacks of a plan, with an estimate and progress.

An experiment from start to end: what `apl compare` does.

`--dry-run`: the number of runs and their time. It downloads no data, embeds no image and writes no result.
"""

import contextlib
import dataclasses
import time
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from rich.console import Console

from apl_bench.comparison import progress_bar
from apl_bench.experiment import Experiment
from apl_bench.plan import SEEDS, SEEDS_WHEN_SLOW
from apl_bench.results.records import Cell, Record, Result
from apl_bench.runner import estimate
from apl_bench.runner.env_cache import KEPT_ENVS
from apl_bench.runner.executors import Job, Processes, Workers, reproducibly
from apl_bench.runner.folder import Folder
from apl_bench.runner.grid import Row, expand
from apl_bench.runner.identity import digest, versions
from apl_bench.runner.planning import Plan, Planner
from apl_gym.backbones.loading import DEFAULT_BACKBONE, load_backbone
from apl_gym.bank.bank import Bank
from apl_gym.bank.build import inspect_data
from apl_gym.bank.scan import Screened
from apl_gym.config.env_settings import DEFAULT_VIEWS, EnvSettings, env_settings
from apl_gym.config.overrides import dotted
from apl_gym.errors import AplError, InputError
from apl_gym.utils.devices import choose_device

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


def play_jobs(
    jobs: Sequence[Job], plan: Plan, folder: Folder, workers: Workers, console: Console, on_record: Any
) -> list[Record]:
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
                for cell in plan.manifest.cells:
                    if on_record and cell.setup == record.setup:
                        on_record(cell, record)
                done, name = done + sum(seconds[record.setup]), f"{names[record.setup]}, seed {record.seed}"
                progress.update(bar, completed=done, description=name)
                if record.error:
                    failed.append(record)
                    console.print(f"[{number}/{len(jobs)}] {name}: FAILED. {record.error}")
                elif not console.is_terminal:  # a log gets no live bar
                    console.print(f"[{number}/{len(jobs)}] {name}: {record.rounds[-1]['accuracy']:.1%}")
    return failed


@dataclass(frozen=True, kw_only=True)
class Outcome:
    results: list[Result]
    """Of the runs that were asked for. The folder may hold more."""
    runs: list[tuple[Cell, Record]]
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
    banks: Any = None,
    skip: Callable[[Cell, int], bool] | None = None,
    on_record: Callable[[Cell, Record], None] | None = None,
) -> Outcome:
    """Play the runs that `out` lacks. `only` picks rows by name, and `home` is the experiment's file."""
    console = console or Console(quiet=True)
    rows = expand(experiment, only)
    with Folder(out) as folder, contextlib.closing(_workers(jobs, cluster, console)) as workers:
        planner = Planner(experiment, home, threads)
        planner.hardware, planner.supplies.device = workers.hardware, workers.planning_device
        planner.given = banks or {}
        plan = planner.plan(rows)
        plan = plan if threads else with_earlier_threads(plan, folder)
        waiting, finished = missing_jobs(plan, folder, experiment)
        folder.begin(plan)
        cells = [cell for cell in plan.manifest.cells]
        wanted = {(c.setup, s) for c in cells for s in range(c.seeds) if not (skip and skip(c, s))}
        waiting = [job for job in waiting if (job.setup.id, job.seed) in wanted]
        for c in cells:
            for s in range(c.seeds):
                if on_record and (c.setup, s) in wanted and (r := folder.record(c.setup, s)) and not r.error:
                    on_record(c, r)
        if finished:
            console.print(f"{finished:,} of {finished + len(waiting):,} episodes are in {out} already.")
        try:
            failed = play_jobs(waiting, plan, folder, workers, console, on_record) if waiting else []
        except KeyboardInterrupt:
            folder.write_results()
            console.print(f"\nStopped. What was finished is in {out}, and the same command goes on from there.")
            raise
        folder.write_results()
        results = list(folder.results(plan.manifest.cells))
        runs = [(c, r) for c in cells for s in range(c.seeds) if (r := folder.record(c.setup, s))]
    return Outcome(runs=runs, results=results, failed=failed, path=folder.path, earlier=folder.earlier)


def _workers(jobs: int, cluster: str | None, console: Console) -> Workers:
    if cluster is None:
        return Processes(jobs) if jobs > 1 else Workers()
    if jobs > 1:
        raise InputError("Give --jobs or --cluster, not both: on a cluster, each worker plays one run at a time.")
    from apl_bench.runner.cluster import Cluster

    workers = Cluster(cluster)
    if not workers.count:
        console.print(f"Waiting for a worker to join {cluster}.")
    return workers


PAPER_SECONDS = 1.91 * 3600  # PSP's Table 9: an episode on DTD, on an RTX 3090
_WITHOUT_PROMPTS = ("residual", "transductive")
_MOST_STAND_INS, _TRIAL_IMAGES = 20_000, 4


def dry_run(
    experiment: Experiment,
    out: Path,
    console: Console,
    *,
    only: Sequence[str] | None = None,
    home: Path | None = None,
    jobs: int = 1,
    threads: int | None = None,
) -> None:
    rows, folder = expand(experiment, only), Folder(out)
    Planner(experiment, home).check_agents(rows)
    settings = [env_settings(**row.keywords) for row in rows]
    with_prompts = [each for each in settings if each.learner not in _WITHOUT_PROMPTS]
    on_cpu = any(choose_device(each.device).type == "cpu" for each in with_prompts if each.device in ("auto", "cpu"))
    seeds = experiment.seeds or (SEEDS_WHEN_SLOW if on_cpu else SEEDS)
    sizes = {"row": len(rows), "data set": len(experiment.data), "seed": seeds}
    factors = " × ".join(f"{count:,} {name}{'s' * (count > 1)}" for name, count in sizes.items())
    runs = len(rows) * len(experiment.data) * seeds
    console.print(f"{runs:,} run{'s' * (runs > 1)}: {factors}.")
    seconds = {
        data: _try(experiment.model_copy(update={"data": [data], "seeds": seeds}), rows, folder, home, threads, console)
        for data in experiment.data
    }
    known = [each for each in seconds.values() if each is not None]
    if known:
        scope = " for the sets that are ready" * (len(known) < len(seconds)) + f" with {jobs} jobs" * (jobs > 1)
        console.print(f"Estimated time{scope}: about {estimate.in_words(sum(known) / jobs)}, plus the agents' own.")
    as_published = sum(each.prompt.schedule == "paper" and each.rounds > 0 for each in with_prompts)
    if guess := as_published * seeds * (len(seconds) - len(known)) * PAPER_SECONDS:
        console.print(
            "Estimated time for the sets that are not ready, at the paper's own 1.9 GPU-hours an episode on DTD: "
            f"about {estimate.in_words(guess / jobs)}."
        )


def _try(
    experiment: Experiment, rows: list[Row], folder: Folder, home: Path | None, threads: int | None, console: Console
) -> float | None:
    """The seconds that one data set still needs, or None if it cannot run."""
    [data], planner = experiment.data, _WithStandIns(experiment, home, threads)
    setups = (folder.setup(path.name) for path in folder.root.glob("runs/*"))
    planner.embedded = [setup.source for setup in setups if setup]
    try:
        plan = planner.plan(rows)
        waiting, finished = missing_jobs(plan, folder, experiment)
        by_setup = round_seconds(waiting, plan)
    except AplError as error:
        console.print(f"  {data}: not ready. {error}")
        return None
    seconds = sum(sum(by_setup[job.setup.id]) for job in waiting)
    line = f"{len(waiting):,} to play" + f", about {estimate.in_words(seconds)}" * bool(waiting)
    line += f"; {finished:,} finished" * bool(finished)
    if planner.embedding_seconds:
        line += f"; embedding, unless it is cached, about {estimate.in_words(planner.embedding_seconds)}"
    console.print(f"  {data}: {line}.")
    return seconds + planner.embedding_seconds


class _WithStandIns(Planner):
    """Random vectors stand in for images that the folder has not seen embedded."""

    embedded: Sequence[dict[str, Any]] = ()
    embedding_seconds = 0.0

    def open(self, settings: EnvSettings, source: dict[str, Any]) -> Bank:
        found = inspect_data(settings, download=False)
        if not isinstance(found, Screened) or source in self.embedded:
            return super().open(settings, source)
        backbone = load_backbone(settings.backbone or DEFAULT_BACKBONE, settings.device, settings.precision)
        views = DEFAULT_VIEWS if settings.views is None else settings.views
        view_counts = {"pool_views": views, "pool_train_views": settings.train_views or 0}
        images = torch.zeros(_TRIAL_IMAGES, 3, backbone.image_size, backbone.image_size)
        backbone.encode_images(images[:1])  # the first call lays out the weights
        start = time.perf_counter()
        backbone.encode_images(images)
        count = sum(map(len, found.parts.values())) + sum(view_counts.values()) * len(found.parts.get("pool", ()))
        self.embedding_seconds += count * (time.perf_counter() - start) / _TRIAL_IMAGES

        rng, names = np.random.default_rng(0), found.source.class_names
        template = settings.template or found.source.template
        arrays: dict[str, Any] = {}
        for part, listed in found.parts.items():
            arrays[f"{part}_labels"] = labels = rng.permutation(listed.labels)[:_MOST_STAND_INS]
            arrays[part] = rng.standard_normal((len(labels), backbone.dim), np.float32)
        arrays |= {name: np.repeat(arrays["pool"][:, None], each, axis=1) for name, each in view_counts.items() if each}
        text = backbone.encode_text([template.replace("{}", name) for name in names]).numpy()
        return Bank(**arrays, text=text, class_names=names, backbone=backbone.name, template=template)
