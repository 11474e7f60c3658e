"""Runs the trials that a folder lacks, and shows them all."""

import contextlib
import itertools
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from apl_bench.estimate import in_words
from apl_bench.noise_study.file import NoiseFile
from apl_bench.noise_study.grid import Cell
from apl_bench.noise_study.trials import Subject, Trial, check_keywords
from apl_bench.table import mean_and_spread, what_is_shown
from apl_gym.errors import InputError
from apl_gym.learners.gradient import OBJECTIVES


def run_study(
    data: Sequence[str],
    cells: Sequence[Cell],
    *,
    trainings: Sequence[str] = (),
    seeds: int,
    keywords: Mapping[str, Any],
    out: Path,
    console: Console,
) -> list[Trial]:
    """Seeds 0 to `seeds` − 1 of every cell, on every data set, by every way of training unless some are named."""
    if not data:
        raise InputError("Name at least one data set.")
    trainings = list(dict.fromkeys(trainings or OBJECTIVES))
    check_keywords(keywords, trainings)
    with NoiseFile(out) as file, _each_warning_once():
        subjects = {subject.setup: subject for subject in (Subject(source, keywords) for source in data)}
        wanted = list(itertools.product(subjects, cells, trainings, range(seeds)))
        done = {trial.key: trial for trial in file.trials}
        missing = [key for key in wanted if key not in done]
        console.print(f"{len(missing)} runs to do; {file.path} has the other {len(wanted) - len(missing)}.")
        spent = 0.0
        for number, key in enumerate(missing, 1):
            setup, cell, training, seed = key
            done[key] = trial = subjects[setup].trial(cell, training, seed)
            file.add(trial)
            spent += trial.seconds
            left = f"; about {in_words(spent / number * (len(missing) - number))} left" * (number < len(missing))
            console.print(
                f"[{number}/{len(missing)}] {trial.data}, {_name(cell)}, shots {cell.shots}, {training}, seed {seed}: "
                f"{trial.accuracy:.1%}{left}"
            )
    return [done[key] for key in wanted]


@contextlib.contextmanager
def _each_warning_once() -> Iterator[None]:
    """Python forgets what it has shown whenever a library changes the filters, as some do in every trial."""
    shown, show_warning = set[str](), warnings.showwarning

    def show_if_new(message: Warning | str, *details: Any, **more: Any) -> None:
        if str(message) not in shown:
            shown.add(str(message))
            show_warning(message, *details, **more)

    with warnings.catch_warnings():
        warnings.showwarning = show_if_new
        yield


def show(trials: Sequence[Trial], console: Console) -> None:
    for _, group in itertools.groupby(trials, lambda trial: trial.setup):
        of_data = list(group)
        first, seeds = of_data[0], len({trial.seed for trial in of_data})
        console.print(f"\n{first.data}, {first.learner}: {what_is_shown(first.evaluated_on, seeds)}", style="bold")
        console.print(_table(of_data, "accuracy"))
        console.print(f"Zero-shot: {100 * first.zero_shot:.1f}. Backbone: {first.backbone}.")
        if any(trial.auroc is not None for trial in of_data):
            console.print("\nAUROC in % of ranking the wrong labels", style="bold")
            console.print(_table(of_data, "auroc"))


def _table(trials: Sequence[Trial], measure: str) -> Table:
    values: dict[Cell, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for trial in trials:
        if (value := getattr(trial, measure)) is not None:
            values[trial.key[1]][trial.training].append(100 * value)
    trainings = list(dict.fromkeys(trial.training for trial in trials))
    table = Table("noise", box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
    for heading in ("shots", *trainings):
        table.add_column(heading, justify="right")
    for cell, by_training in values.items():
        table.add_row(_name(cell), str(cell.shots), *(mean_and_spread(by_training[each]) for each in trainings))
    return table


def _name(cell: Cell) -> str:
    return f"{100 * cell.noise_rate:g}% {cell.noise}" if cell.noise_rate else "clean"
