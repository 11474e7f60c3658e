"""`apl noise`: JoAPR's experiment on wrong labels, and its table, noise.csv.

The study is an `Experiment` without queries, with a row for each noise condition and way of training.
`run_experiment` plays it in a subfolder, and each finished run adds a row to noise.csv.
"""

import contextlib
import csv
import dataclasses
import io
import itertools
import json
import statistics
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from pydantic import TypeAdapter, ValidationError
from rich.console import Console
from rich.table import Table

from apl_bench.analysis.ranking import Ranking
from apl_bench.analysis.stats import MIN_SEEDS
from apl_bench.analysis.verdicts import TOO_FEW_SEEDS, describe_arrows, format_arrow
from apl_bench.experiment import Experiment, Variant
from apl_bench.results.csv_io import read_results
from apl_bench.results.records import Cell, Record, results_files, settings_of, write_file, writing
from apl_bench.results.terminal import describe_copies, describe_figures, format_mean, new_table
from apl_bench.runner.code import run_code
from apl_bench.runner.identity import (
    BANK_KEYWORDS,
    HARDWARE,
    as_json,
    bank_fingerprint,
    digest,
    env_changes,
    setup_id,
)
from apl_bench.runner.session import run_experiment
from apl_bench.studies.noise_grid import (
    CHOSEN_BY_THE_STUDY,
    NO_QUERIES,
    TRAININGS,
    NoiseCondition,
    check_study_keywords,
)
from apl_gym.config.env_settings import REVISION, EnvSettings
from apl_gym.config.overrides import deep_merge
from apl_gym.core.classes import chosen_descriptions
from apl_gym.envs.active_prompt import ActivePromptEnv
from apl_gym.envs.keywords import resolve_settings
from apl_gym.errors import AplError, InputError
from apl_gym.learners.registry import check_training
from apl_gym.utils.files import file_lock
from apl_gym.utils.text import as_cell, from_cell

FORMAT_VERSION = 1
RUNS_FOLDER = "noise-runs"


class TrialKey(NamedTuple):
    """What identifies a run in noise.csv."""

    setup: str
    condition: NoiseCondition
    training: str
    seed: int


@dataclass(frozen=True, kw_only=True)
class Trial:
    """A row of noise.csv. docs/reference/file-formats.md says what each column holds."""

    data: str
    learner: str
    training: str
    noise: str
    noise_rate: float
    shots: int
    seed: int
    labels: int
    wrong_labels: int
    accuracy: float
    zero_shot: float
    auroc: float | None
    seconds: float
    evaluated_on: str
    backbone: str
    settings: str
    setup: str

    @property
    def key(self) -> TrialKey:
        """The run that this row reports."""
        return TrialKey(self.setup, NoiseCondition(self.noise, self.noise_rate, self.shots), self.training, self.seed)


COLUMNS = [*(field.name for field in dataclasses.fields(Trial)), "format_version"]
_TRIAL = TypeAdapter(Trial)


class NoiseFile:
    """A folder's noise.csv, which only ever grows. Use it in a `with`, which reads it and keeps other studies out.

    Attributes:
        trials: The rows, by run.
    """

    def __init__(self, folder: Path) -> None:
        self.path = folder / "noise.csv"

    def __enter__(self) -> Self:
        busy = f"Another study is writing {self.path}. Give this one another --out."
        with contextlib.ExitStack() as stack:
            with writing(self.path):
                stack.enter_context(file_lock(self.path.with_name(".noise.lock"), wait=False, busy=busy))
            self.trials = {trial.key: trial for trial in self._read()}
            self._lock = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._lock.close()

    def add(self, trial: Trial) -> None:
        """Add a row. The file is replaced atomically, so a stopped study never leaves half a row."""
        earlier = self._content().rstrip(b"\r\n")
        writer = csv.writer(text := io.StringIO(newline=""))
        writer.writerow([] if earlier else COLUMNS)  # an empty row is a line's end
        writer.writerow([*map(as_cell, dataclasses.astuple(trial)), FORMAT_VERSION])
        write_file(self.path, earlier + text.getvalue().encode("utf-8", "backslashreplace"))
        self.trials[trial.key] = trial

    def _content(self) -> bytes:
        with writing(self.path):
            return self.path.read_bytes() if self.path.exists() else b""

    def _read(self) -> list[Trial]:
        try:
            lines = list(csv.reader(io.StringIO(self._content().decode("utf-8-sig"), newline="")))
        except (UnicodeDecodeError, csv.Error):
            raise self._refusal("it is not a CSV file in UTF-8") from None
        if any(lines) and lines[0] != COLUMNS:
            raise self._refusal("its first line is not the columns that this apl-gym writes, with commas between")
        return [self._parse_row(cells, number) for number, cells in enumerate(lines[1:], 2) if "".join(cells).strip()]

    def _parse_row(self, cells: list[str], number: int) -> Trial:
        if len(cells) != len(COLUMNS):
            raise self._refusal(f"row {number} has {len(cells)} cells, not {len(COLUMNS)}")
        row = {name: from_cell(cell) for name, cell in zip(COLUMNS, cells, strict=True)}
        if (version := row.pop("format_version")) != str(FORMAT_VERSION):
            raise self._refusal(f"row {number} has format version {version!r}, and this apl-gym reads {FORMAT_VERSION}")
        try:
            return _TRIAL.validate_python(row | {"auroc": row["auroc"] or None})
        except ValidationError as error:
            fault = error.errors()[0]
            raise self._refusal(f"row {number} has {fault['input']!r} for {fault['loc'][0]}") from None

    def _refusal(self, reason: str) -> InputError:
        return InputError(f"Cannot continue {self.path}: {reason}. It is unchanged. Move it, or give another --out.")


class _Dataset:
    """An opened data set, and the columns of noise.csv that all its runs share.

    Attributes:
        setup: A digest of all that a run depends on, but for its condition, its way of training and its seed.
    """

    def __init__(self, source: str, keywords: Mapping[str, Any]) -> None:
        env = ActivePromptEnv(**keywords, **NO_QUERIES, data=source)
        self.source, self.bank, self._settings = source, env.bank, env.settings
        self.fingerprint = bank_fingerprint(env.bank)
        self._keywords = {name: value for name, value in keywords.items() if name not in BANK_KEYWORDS}
        left_out = (*BANK_KEYWORDS, *HARDWARE, *CHOSEN_BY_THE_STUDY)
        self._changes = env_changes({key: value for key, value in as_json(env.settings).items() if key not in left_out})
        # Files count by their content.
        contents: dict[str, Any] = {"descriptions": chosen_descriptions(env.settings, env.bank.class_names)}
        settings = digest(REVISION, self.fingerprint, self._changes | contents)
        self.setup = setup_id(settings, run_code(None, vars(env.settings)))

    @cached_property
    def _untrained(self) -> ActivePromptEnv:
        own: dict[str, Any] = {"data": self.bank, "learner": "residual", "descriptions": self._settings.descriptions}
        return ActivePromptEnv(**self._keywords | NO_QUERIES | own)

    def zero_shot(self, seed: int) -> float:
        """Measure the zero-shot accuracy, which depends on the seed if names are swapped."""
        return self._untrained.reset(seed=seed)[1]["accuracy"]

    def trial(self, key: TrialKey, cell: Cell, record: Record) -> Trial:
        """Turn the runner's record of a finished run into a row."""
        [fit] = record.rounds
        return Trial(
            data=self.bank.name,
            learner=cell.facts["learner"],
            training=key.training,
            **key.condition._asdict(),
            seed=key.seed,
            labels=fit["labels"],
            wrong_labels=fit["wrong_labels"],
            accuracy=fit["accuracy"],
            zero_shot=self.zero_shot(key.seed),
            auroc=fit.get("auroc"),
            seconds=fit["seconds"],
            evaluated_on=cell.facts["evaluated_on"],
            backbone=cell.facts["backbone"],
            settings=json.dumps(self._changes, sort_keys=True, ensure_ascii=False),
            setup=self.setup,
        )


def run_study(
    data: Sequence[str],
    conditions: Sequence[NoiseCondition],
    *,
    trainings: Sequence[str] = TRAININGS,
    seeds: int,
    keywords: Mapping[str, Any],
    out: Path,
    console: Console,
) -> list[Trial]:
    """Play the runs that noise.csv lacks, and add them to it.

    Args:
        data: Names or paths of data sets.
        conditions: The kinds and rates of noise, with their numbers of labels.
        trainings: The ways of training to compare.
        seeds: The number of runs of each, from seed 0.
        keywords: The env's other keywords.
        out: The folder of noise.csv.
        console: Where progress is printed.

    Returns:
        A trial for every run that was asked for, old or new.

    Raises:
        InputError: If a keyword is wrong, or noise.csv is in use or cannot be continued.
        AplError: If a run fails. The rows before it are kept.
    """
    if not data:
        raise InputError("Name at least one data set.")
    trainings = list(dict.fromkeys(trainings))
    check_study_keywords(keywords, trainings)
    for training in trainings:  # before any image is embedded
        check_training(resolve_settings(**keywords, training=training))
    # Every way of training gets the same model, and the number of steps that JoAPR has.
    steps = resolve_settings(**keywords, training="joapr").prompt.steps
    keywords = deep_merge({"residual": {"by_gradient": True}, "prompt": {"steps": steps}}, keywords, EnvSettings)
    with NoiseFile(out) as file, _each_warning_once():
        datasets = {each.setup: each for each in (_Dataset(source, keywords) for source in data)}
        wanted = list(itertools.starmap(TrialKey, itertools.product(datasets, conditions, trainings, range(seeds))))
        missing = [key for key in wanted if key not in file.trials]
        console.print(f"{len(missing)} runs to do; {file.path} has the other {len(wanted) - len(missing)}.")
        earlier = {key._replace(setup=settings_of(key.setup)) for key in file.trials}
        if again := sum(key._replace(setup=settings_of(key.setup)) in earlier for key in missing):
            console.print(
                f"{again} of them were played before by other code. Those rows stay, under their own `setup`."
            )
        if missing:
            _play(missing, datasets, keywords, file, console)
        trials = [file.trials[key] for key in wanted]
        copies = (describe_copies(each.bank.test_copies, each.bank.name) for each in datasets.values())
        for caution in dict.fromkeys(filter(None, (*copies, *_stored_cautions(trials, out / RUNS_FOLDER)))):
            console.print(f"Caution: {caution}")
    return trials


def print_trials(trials: Sequence[Trial], console: Console) -> None:
    """Print each data set's table of accuracy and, if any labels were wrong, of the AUROC of finding them."""
    for _, group in itertools.groupby(trials, lambda trial: trial.setup):
        of_data = list(group)
        first, seeds = of_data[0], len({trial.seed for trial in of_data})
        changes = json.loads(first.settings)
        is_balanced = changes.get("balanced", "long_tail" in changes)
        figures = describe_figures(first.evaluated_on, seeds, balanced=is_balanced)
        console.print(f"\n{first.data}, {first.learner}: {figures}", style="bold")
        trainings = list(dict.fromkeys(trial.training for trial in of_data))
        baseline = "plain" if "plain" in trainings else trainings[0]
        console.print(_table(_by_condition(of_data, lambda trial: trial.accuracy), baseline))
        zero_shot = statistics.fmean(trial.zero_shot for trial in of_data)
        console.print(f"Zero-shot: {100 * zero_shot:.1f}. Backbone: {first.backbone}.")
        if len(trainings) > 1:
            console.print(describe_arrows(baseline) if seeds >= MIN_SEEDS else TOO_FEW_SEEDS)
        if any(trial.auroc is not None for trial in of_data):
            console.print("\nAUROC in % of ranking the wrong labels", style="bold")
            console.print(_table(_by_condition(of_data, lambda trial: trial.auroc)))
            with_auroc = {trial.key.condition for trial in of_data if trial.auroc is not None}
            if any(trial.auroc is None for trial in of_data if trial.key.condition in with_auroc):
                console.print("Seeds whose labels are all right or all wrong have no AUROC, and are left out.")


def _stored_cautions(trials: Sequence[Trial], folder: Path) -> Iterator[str]:
    """Yield the warnings of the runs behind these trials. noise.csv has no column for them."""
    runs = {(_row_name(trial.key), trial.seed, trial.accuracy, trial.seconds) for trial in trials}
    for path in results_files(folder, ".csv"):
        for result in read_results(path):
            if (result.agent, result.seed, result.accuracy, result.seconds) in runs:
                yield from result.cautions


def _play(
    missing: Sequence[TrialKey],
    datasets: Mapping[str, _Dataset],
    keywords: Mapping[str, Any],
    file: NoiseFile,
    console: Console,
) -> None:
    """Play these runs as an experiment, and add each one to noise.csv as it finishes."""
    rows = {_row_name(key): (key.condition, key.training) for key in missing}
    banks = {datasets[key.setup].source: datasets[key.setup].bank for key in missing}
    setups = {dataset.fingerprint: setup for setup, dataset in datasets.items()}
    experiment = Experiment(
        title="Training with wrong labels",
        data=list(banks),
        variants=[
            Variant(name=name, settings=condition.keywords | {"training": training})
            for name, (condition, training) in rows.items()
        ],
        settings={"pool_share": 1.0, **keywords, **NO_QUERIES},  # the shots are each seed's own draw already
        seeds=1 + max(key.seed for key in missing),
        overlap_seeds=0,
        varies=["training"],
    )

    def key_of(cell: Cell, seed: int) -> TrialKey:
        return TrialKey(setups[cell.bank], *rows[cell.facts["agent"]], seed)

    def add_row(cell: Cell, record: Record) -> None:
        if record.error:
            name = f"{cell.facts['data']}, {cell.facts['agent']}, seed {record.seed}"
            raise AplError(f"The run {name} failed: {record.error}\n{record.traceback}".rstrip())
        key = key_of(cell, record.seed)
        file.add(datasets[key.setup].trial(key, cell, record))

    run_experiment(
        experiment,
        file.path.with_name(RUNS_FOLDER),
        threads=torch.get_num_threads(),  # rounding depends on it, and earlier rows were played so
        console=console,
        banks=banks,
        skip=lambda cell, seed: key_of(cell, seed) in file.trials,
        on_record=add_row,
    )


def _row_name(key: TrialKey) -> str:
    return f"{key.condition.noise_name}, shots {key.condition.shots}, {key.training}"


@contextlib.contextmanager
def _each_warning_once() -> Iterator[None]:
    """Show each warning once. Python forgets what it has shown whenever a library changes the filters."""
    shown, show_warning = set[str](), warnings.showwarning

    def show_if_new(message: Warning | str, *details: Any, **more: Any) -> None:
        if str(message) not in shown:
            shown.add(str(message))
            show_warning(message, *details, **more)

    with warnings.catch_warnings():
        warnings.showwarning = show_if_new
        yield


def _by_condition(
    trials: Sequence[Trial], measure: Callable[[Trial], float | None]
) -> dict[NoiseCondition, dict[str, list[float]]]:
    """Collect a measure in percent, by condition and way of training, wherever it is known."""
    values: dict[NoiseCondition, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for trial in trials:
        if (value := measure(trial)) is not None:
            values[trial.key.condition][trial.training].append(100 * value)
    return values


def _table(values: Mapping[NoiseCondition, Mapping[str, list[float]]], baseline: str | None = None) -> Table:
    """Tabulate means. With a baseline, each condition is one family of tests, and arrows mark its findings."""
    trainings = list(dict.fromkeys(training for by_training in values.values() for training in by_training))
    table = new_table("noise", "shots", *trainings)
    table.columns[0].justify = "left"
    for condition, by_training in values.items():
        cells = [format_mean(by_training[training]) for training in trainings]
        if baseline:
            fixed = [training for training, each in by_training.items() if len(set(each)) == 1]
            ranking = Ranking({training: np.array(each) for training, each in by_training.items()}, fixed)
            arrows = (format_arrow(ranking.test(training, baseline)) for training in trainings)
            cells = [f"{arrow} {cell}".strip() for cell, arrow in zip(cells, arrows, strict=True)]
        table.add_row(condition.noise_name, str(condition.shots), *cells)
    return table
