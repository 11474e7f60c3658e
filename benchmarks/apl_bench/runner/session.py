"""Running an experiment from start to end, as `apl compare` does, and its dry run."""

import contextlib
import dataclasses
import time
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Generator, Hashable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rich.console import Console
from typing_extensions import override

from apl_bench.experiment import Experiment
from apl_bench.results.records import Cell, Record, Result, settings_of
from apl_bench.runner.code import UnfitProcessError, list_files
from apl_bench.runner.env_cache import MAX_CACHED_ENVS
from apl_bench.runner.estimate import describe_work, format_duration, seconds_by_setup
from apl_bench.runner.executors import Executor, Job, ProcessExecutor
from apl_bench.runner.folder import Folder
from apl_bench.runner.grid import Row, expand, plugins_beside
from apl_bench.runner.identity import digest, versions
from apl_bench.runner.planning import SEEDS, SEEDS_WHEN_SLOW, Plan, Planner, check_rows
from apl_bench.runner.stand_in import embedding_seconds, stand_in_bank
from apl_gym.bank.bank import Bank
from apl_gym.bank.build import inspect_data
from apl_gym.bank.scan import ScannedImages
from apl_gym.config.env_settings import EnvSettings
from apl_gym.envs.keywords import resolve_settings
from apl_gym.errors import AplError, InputError
from apl_gym.learners.registry import is_slow_learner
from apl_gym.utils.code_digest import changed_code
from apl_gym.utils.devices import choose_device
from apl_gym.utils.progress import ProgressBar, progress_bar

PAPER_SECONDS = 1.91 * 3600  # PSP's Table 9: an episode on DTD, on an RTX 3090
MAX_QUIET_SECONDS = 30  # a log that has had no line for this long gets one for the next round that ends


CellsByRun = dict[tuple[str, int], list[Cell]]
"""For a setup's id and a seed, the cells that this run serves."""


@dataclass(frozen=True, kw_only=True)
class Outcome:
    """What `run_experiment` returns.

    Attributes:
        results: A row for each round of the runs that were asked for. The folder may hold more.
        failed: The records of the runs that failed in this call, with their `error` and `traceback`.
        path: The results.csv that was written.
        earlier: Where a results.csv was moved that had other settings or code, or rows without a record; or None.
    """

    results: list[Result]
    failed: list[Record]
    path: Path
    earlier: Path | None


def run_experiment(
    experiment: Experiment,
    out: str | Path,
    *,
    only: Sequence[str] | None = None,
    home: Path | None = None,
    jobs: int = 1,
    cluster: str | None = None,
    threads: int | None = None,
    keep_models: bool = False,
    tensorboard: bool = False,
    console: Console | None = None,
    banks: Mapping[str, Bank] | None = None,
    skip: Callable[[Cell, int], bool] | None = None,
    on_record: Callable[[Cell, Record], None] | None = None,
) -> Outcome:
    """Play the runs of an experiment that a results folder lacks, and write its results.csv.

    Whatever stops it, the same call goes on from what was finished. A run that raises an error is recorded as failed,
    the others go on, and the next call tries it again.

    Args:
        experiment: The experiment.
        out: The results folder.
        only: The names of the rows to play; by default all. A name that the experiment lacks is one more agent.
        home: The experiment's file. Relative paths and plug-ins are also looked for beside it.
        jobs: The number of runs at a time, each in a process of its own. The processes import your script only if a
            plug-in is named `"__main__:Class"`; then make this call under `if __name__ == "__main__":`.
        cluster: The address of a Dask scheduler, or the path of its scheduler file, to play the runs on its workers.
        threads: The threads of each run. By default one, or all for a slow learner or a very large pool.
        keep_models: Whether to keep each run's final model in `out/runs/ID/seed-N.model/`: `classifier.safetensors`
            for `Classifier.load`, and `prompts.safetensors` for `Prompts.load` if the learner has prompts. A finished
            run that lacks them is played again.
        tensorboard: Whether to log each round's accuracy, reward and agent metrics under `out/tensorboard/`, as each
            run finishes. The runs that results.csv has already are logged too.
        console: A Rich console for the estimate and the progress. By default nothing is shown.
        banks: Banks that are open already, by their entries in `experiment.data`. Every row uses them as they are.
        skip: Called with a cell and a seed. If it returns True, that run is left out.
        on_record: Called with a cell and a run's record: first for each run that the folder has finished, and then for
            each run that is played, failed ones too, as soon as it is stored.

    Returns:
        The results, and the runs that failed.

    Raises:
        InputError: If a name, a setting or the data is wrong, or `keep_models` is asked of a learner that cannot be
            exported. All that is checked before any run is played. Also if `out` is in use or cannot be written.
    """
    console, out, home = console or Console(quiet=True), Path(out), home and home.absolute()
    with contextlib.ExitStack() as stack:
        stack.enter_context(plugins_beside(home))
        rows = expand(experiment, only)
        check_rows(rows, home, keep_models=keep_models)
        executor = stack.enter_context(contextlib.closing(_make_executor(jobs, cluster, console)))
        folder = stack.enter_context(Folder(out))
        plan = Planner(
            experiment,
            home,
            threads,
            banks=banks,
            keep_models=keep_models,
            hardware=executor.hardware,
            device=executor.planning_device,
        ).plan(rows)
        plan = plan if threads else _with_earlier_threads(plan, folder)
        runs = _wanted_runs(plan, skip)
        waiting, finished = _missing_jobs(runs, plan, folder, experiment.overlap_seeds, keep_models)

        def notify(record: Record | None) -> None:
            if on_record and record:
                for cell in runs[record.setup, record.seed]:
                    on_record(cell, record)

        if note := _other_code_note(waiting, folder):
            console.print(note)
        folder.begin(plan)
        if tensorboard:
            folder.write_logs()
        if finished:
            console.print(f"{len(finished):,} of {len(runs):,} episodes are in {out} already.")
        for run in finished if on_record else ():
            notify(folder.record(*run))
        failed, shown = [], {caution for cell in plan.manifest.cells for caution in cell.cautions}
        try:
            for record in stack.enter_context(contextlib.closing(_play(waiting, plan, folder, executor, console))):
                for caution in (caution for caution in record.cautions if caution not in shown):
                    shown.add(caution)
                    warnings.warn(caution, stacklevel=2)
                if record.error:
                    failed.append(record)
                elif tensorboard:
                    folder.write_logs(record)
                notify(record)
        except KeyboardInterrupt:
            folder.write_results()
            console.print(f"\nStopped. What was finished is in {out}, and the same command goes on from there.")
            raise
        except UnfitProcessError as error:
            folder.write_results()
            raise AplError(f"A process {error}. What was finished is kept: run the same command again.") from None
        folder.write_results()
        results = list(folder.results(plan.manifest.cells))
    return Outcome(results=results, failed=failed, path=folder.path, earlier=folder.earlier)


def _make_executor(jobs: int, cluster: str | None, console: Console) -> Executor:
    if cluster is None:
        return ProcessExecutor(jobs) if jobs > 1 else Executor()
    if jobs > 1:
        raise InputError("Give --jobs or --cluster, not both: on a cluster, each worker plays one run at a time.")
    from apl_bench.runner.cluster import ClusterExecutor  # Dask is optional

    executor = ClusterExecutor(cluster, console.print)
    if not executor.worker_count():
        console.print(f"Waiting for a worker to join {cluster}.")
    return executor


def _with_earlier_threads(plan: Plan, folder: Folder) -> Plan:
    """Give each setup that the folder knows its earlier number of threads, and so its earlier rounding."""
    setups = {
        setup_id: dataclasses.replace(setup, threads=(folder.setup(setup_id) or setup).threads)
        for setup_id, setup in plan.setups.items()
    }
    return dataclasses.replace(plan, setups=setups)


def _other_code_note(jobs: Sequence[Job], folder: Folder) -> str:
    """Say why runs are played whose settings the folder has results for, or return "" if there are none."""
    stored = defaultdict(list)
    for path in sorted(folder.root.glob("runs/*"), key=lambda path: -path.stat().st_mtime):
        stored[settings_of(path.name)].append(path.name)
    count, files = 0, set[str]()
    for job in jobs:
        others = (other for other in stored[settings_of(job.setup.id)] if other != job.setup.id)
        if other := next((other for other in others if folder.finished_record(other, job.seed)), None):
            count += 1
            if (earlier := folder.setup(other)) and earlier.code:
                files.update(changed_code(earlier.code, job.setup.code))
    where = f" (in {list_files(sorted(files))})" * bool(files)
    return f"{count:,} of the episodes were played before by other code{where}. Those are kept apart." * bool(count)


def _wanted_runs(plan: Plan, skip: Callable[[Cell, int], bool] | None = None) -> CellsByRun:
    runs: CellsByRun = defaultdict(list)
    for cell in plan.manifest.cells:
        for seed in range(cell.seeds):
            if not (skip and skip(cell, seed)):
                runs[cell.setup, seed].append(cell)
    return runs


def _missing_jobs(
    runs: CellsByRun, plan: Plan, folder: Folder, overlap_seeds: int, keep_models: bool
) -> tuple[list[Job], list[tuple[str, int]]]:
    """Return a job for each run that is absent, failed or lacks what is asked of it, and the other runs."""
    jobs, finished, changed, root = [], [], [], folder.root.absolute()
    for setup_id, seed in runs:
        # Beside a slow learner the heuristics cost nothing, but its runs are not played again just for their sake.
        is_slow = setup_id in plan.slow
        overlap = overlap_seeds > (0 if is_slow else seed)
        record = folder.finished_record(setup_id, seed)
        if (
            record is None
            or (overlap and not record.overlap and not is_slow)
            or (keep_models and not folder.has_model(setup_id, seed))
        ):
            overlap = overlap or bool(record and record.overlap)
            jobs.append(Job(setup=plan.setups[setup_id], seed=seed, overlap=overlap, keep_model=keep_models, root=root))
            continue
        finished.append((setup_id, seed))
        changed.append({name for name, now in versions().items() if record.versions.get(name) != now} - {"apl-gym"})
    if names := sorted(set().union(*changed)):
        warnings.warn(
            f"{sum(map(bool, changed)):,} finished runs are kept. Their code is the same, but these have changed "
            f"since, and may round differently: {', '.join(names)}.",
            stacklevel=3,
        )
    return _in_playing_order(jobs), finished


def _in_playing_order(jobs: list[Job]) -> list[Job]:
    """Order jobs by seed, so that a stopped experiment is an even one, within groups whose envs fit in the cache."""
    keys = {setup.id: digest(setup.bank, setup.env) for setup in {job.setup.id: job.setup for job in jobs}.values()}
    numbers = {key: number for number, key in enumerate(dict.fromkeys(keys.values()))}
    return sorted(jobs, key=lambda job: (numbers[keys[job.setup.id]] // MAX_CACHED_ENVS, job.seed))


def _play(
    jobs: Sequence[Job], plan: Plan, folder: Folder, executor: Executor, console: Console
) -> Generator[Record, None, None]:
    """Play the jobs, with an estimate and progress, and yield each record once it is stored."""
    if not jobs:
        return
    seconds = seconds_by_setup(jobs, plan)
    total = float(sum(sum(seconds[job.setup.id]) for job in jobs))
    untimed = {job.setup.id: job.setup.agent for job in jobs if job.setup.has_users_agent}
    workers, left = executor.worker_count(), Counter(job.setup.id for job in jobs)
    console.print(describe_work(len(jobs), jobs[0].setup.env["device"], total, workers, sorted({*untimed.values()})))
    measured = dict(seconds)
    if executor.planning_device:
        console.print("That is at the speed of this machine's CPU, which may not be the workers'.")
    names = {cell.setup: cell.name for cell in plan.manifest.cells}
    with progress_bar(f"{names[jobs[0].setup.id]}, seed {jobs[0].seed}", total, console=console) as bar:
        progress = _Progress(bar, console, names, seconds, len(jobs))
        with contextlib.closing(executor.play(jobs, plan, progress.round_finished)) as results:
            for result in results:
                folder.add(result.record, result.model)
                progress.run_finished(record := result.record)
                left[record.setup] -= 1
                if untimed.pop(record.setup, None):
                    measured[record.setup] = [record.seconds]
                    if not untimed and (count := left.total()):
                        rest = sum(runs * sum(measured[setup]) for setup, runs in left.items())
                        console.print(f"About {format_duration(rest / max(1, min(workers, count)))} to go.")
                yield record


class _Progress:
    """Shows finished rounds and runs: on a terminal's bar, or as lines in a log.

    Args:
        bar: A bar whose total is the estimated seconds of all the runs.
        console: The bar's console.
        names: Each setup's name, by id.
        seconds: The estimated seconds of each setup's rounds, by id.
        runs: The number of runs to play.
    """

    def __init__(
        self,
        bar: ProgressBar,
        console: Console,
        names: Mapping[str, str],
        seconds: Mapping[str, list[float]],
        runs: int,
    ) -> None:
        self._bar, self._console, self._names, self._seconds, self._runs = bar, console, names, seconds, runs
        self._finished_runs = 0
        self._counted_rounds: dict[tuple[str, int], int] = {}
        self._last_line = time.monotonic()

    def round_finished(self, job: Job, number: int) -> None:
        text = f"{self._names[job.setup.id]}, seed {job.seed}, round {number}"
        self._advance(job.setup.id, job.seed, number + 1, text)
        if not self._console.is_terminal and time.monotonic() - self._last_line >= MAX_QUIET_SECONDS:
            self._print(f"{text} is done.")

    def run_finished(self, record: Record) -> None:
        self._finished_runs += 1
        text = f"{self._names[record.setup]}, seed {record.seed}"
        self._advance(record.setup, record.seed, len(self._seconds[record.setup]), text)
        if record.error or not self._console.is_terminal:
            ending = f"FAILED. {record.error}" if record.error else f"{record.rounds[-1]['accuracy']:.1%}"
            self._print(f"[{self._finished_runs}/{self._runs}] {text}: {ending}")

    def _advance(self, setup_id: str, seed: int, rounds: int, text: str) -> None:
        """Move the bar on to where this many of a run's rounds are done."""
        self._bar.advance(sum(self._seconds[setup_id][self._counted_rounds.get((setup_id, seed), 0) : rounds]))
        self._bar.update(description=text)
        self._counted_rounds[setup_id, seed] = rounds

    def _print(self, line: str) -> None:
        self._console.print(line)
        self._last_line = time.monotonic()


def dry_run(
    experiment: Experiment,
    out: Path,
    console: Console,
    *,
    only: Sequence[str] | None = None,
    home: Path | None = None,
    jobs: int = 1,
    threads: int | None = None,
    keep_models: bool = False,
) -> None:
    """Print the number of runs that `run_experiment` would play with these arguments, and their estimated time.

    It downloads no data, embeds no image and writes no result.
    """
    with plugins_beside(home):
        rows = expand(experiment, only)
        check_rows(rows, home, keep_models=keep_models)
        slow = [each for each in (resolve_settings(**row.keywords) for row in rows) if is_slow_learner(each.learner)]
        on_cpu = any(choose_device(each.device).type == "cpu" for each in slow if each.device in ("auto", "cpu"))
        seeds = experiment.seeds or (SEEDS_WHEN_SLOW if on_cpu else SEEDS)
        sizes = {"row": len(rows), "data set": len(experiment.data), "seed": seeds}
        factors = " × ".join(f"{count:,} {name}{'s' * (count > 1)}" for name, count in sizes.items())
        runs = len(rows) * len(experiment.data) * seeds
        console.print(f"{runs:,} run{'s' * (runs > 1)}: {factors}.")
        known = []
        for data in experiment.data:
            part = experiment.model_copy(update={"data": [data], "seeds": seeds})
            try:
                seconds, summary = _estimate_data_set(part, rows, Folder(out), home, threads, keep_models)
            except AplError as error:
                console.print(f"  {data}: not ready. {error}")
            else:
                console.print(f"  {data}: {summary}.")
                known.append(seconds)
    unknown = len(experiment.data) - len(known)
    if known:
        scope = " for the sets that are ready" * bool(unknown) + f" with {jobs} jobs" * (jobs > 1)
        console.print(f"Estimated time{scope}: about {format_duration(sum(known) / jobs)}.")
    as_published = sum(each.prompt.schedule == "paper" and each.rounds > 0 for each in slow)
    if guess := as_published * seeds * unknown * PAPER_SECONDS:
        console.print(
            "Estimated time for the sets that are not ready, at the paper's own 1.9 GPU-hours an episode on DTD: "
            f"about {format_duration(guess / jobs)}."
        )


def _estimate_data_set(
    experiment: Experiment, rows: list[Row], folder: Folder, home: Path | None, threads: int | None, keep_models: bool
) -> tuple[float, str]:
    """Return the seconds that an experiment with one data set still needs, and a summary of its work."""
    setups = (folder.setup(path.name) for path in folder.root.glob("runs/*"))
    planner = _DryRunPlanner(experiment, home, threads, [setup.source for setup in setups if setup])
    plan = planner.plan(rows)
    waiting, finished = _missing_jobs(_wanted_runs(plan), plan, folder, experiment.overlap_seeds, keep_models)
    by_setup = seconds_by_setup(waiting, plan, dry_run=True)
    seconds = sum(sum(by_setup[job.setup.id]) for job in waiting)
    summary = f"{len(waiting):,} to play" + f", about {format_duration(seconds)}" * bool(waiting)
    summary += f"; {len(finished):,} finished" * bool(finished)
    if embedding := sum(planner.embedding_seconds.values()):
        summary += f"; embedding, unless it is cached, about {format_duration(embedding)}"
    return seconds + embedding, summary


class _DryRunPlanner(Planner):
    """Plans with random vectors in place of images, unless `embedded` shows that those have been embedded before.

    Attributes:
        embedding_seconds: The estimated time to embed the images that random vectors stand in for, by piece of work.
    """

    def __init__(
        self, experiment: Experiment, home: Path | None, threads: int | None, embedded: Sequence[dict[str, Any]]
    ) -> None:
        super().__init__(experiment, home, threads)
        self._embedded = embedded
        self.embedding_seconds: dict[Hashable, float] = {}

    @override
    def find_data(self, settings: EnvSettings, source: dict[str, Any]) -> Bank | ScannedImages:
        found = inspect_data(settings, download=False)
        return super().find_data(settings, source) if isinstance(found, Bank) or source in self._embedded else found

    @override
    def open_bank(self, found: Bank | ScannedImages, settings: EnvSettings, source: dict[str, Any]) -> Bank:
        if isinstance(found, Bank) or source in self._embedded:
            return super().open_bank(found, settings, source)
        for work, seconds in embedding_seconds(found, settings).items():
            self.embedding_seconds[work] = max(seconds, self.embedding_seconds.get(work, 0))
        return stand_in_bank(found, settings)
