"""The kinds of noise, its rates and the numbers of labels that are tried.

One data set's runs: a cell of the grid, a way of training and a seed each.

noise.csv, which only ever grows.

Runs the trials that a folder lacks, and shows them all.
"""

import contextlib
import csv
import dataclasses
import io
import itertools
import json
import time
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from filelock import FileLock, Timeout
from pydantic import TypeAdapter, ValidationError
from rich import box
from rich.console import Console
from rich.table import Table
from sklearn.metrics import roc_auc_score

from apl_bench.results.records import write_whole, writing
from apl_bench.results.terminal import mean_and_spread, what_is_shown
from apl_bench.runner.estimate import in_words
from apl_bench.runner.identity import HARDWARE, OF_THE_BANK, bank_fingerprint, digest, env_changes, plain
from apl_gym.config.env_settings import JOAPR_STEPS, REVISION, env_settings
from apl_gym.config.overrides import merged
from apl_gym.core.classes import chosen_descriptions
from apl_gym.envs.active_prompt import ActivePromptEnv
from apl_gym.errors import InputError, unknown_name
from apl_gym.learners.gradient import OBJECTIVES
from apl_gym.learners.registry import check_learner, check_training
from apl_gym.utils.text import as_cell, from_cell

KINDS = ("symmetric", "pair")
RATES = (0, 0.125, 0.25, 0.375, 0.5, 0.625, 0.75, 1)
SHOTS, FEWER_SHOTS, RATE_WITH_FEWER = 16, (2, 4, 8), 0.5


class Cell(NamedTuple):
    noise: str  # "none" at the rate 0, where the kinds do not differ
    noise_rate: float
    shots: int


def grid(kinds: Sequence[str] = (), rates: Sequence[float] = (), shots: Sequence[int] = ()) -> list[Cell]:
    """The supplement's cells. With `rates` or `shots`, every combination of them instead."""
    for kind in kinds:
        if kind not in KINDS:
            raise unknown_name("noise", kind, KINDS)
    if wrong := [rate for rate in rates if not 0 <= rate <= 1]:
        raise InputError(f"A noise rate is a share from 0 to 1, such as 0.25 or 25%, not {wrong[0]:g}.")
    if wrong := [count for count in shots if count < 1]:
        raise InputError(f"Each class needs at least one label, not {wrong[0]}.")
    blocks = [[(rate, count) for count in shots or [SHOTS] for rate in rates or RATES]]
    if not rates and not shots:
        blocks.append([(RATE_WITH_FEWER, count) for count in FEWER_SHOTS])
    cells = (
        Cell(kind if rate else "none", float(rate), count)
        for block in blocks
        for kind in kinds or KINDS
        for rate, count in block
    )
    return list(dict.fromkeys(cells))


# Every way of training gets the same model and the same number of steps.
_ALIKE = {"residual": {"by_gradient": True}, "prompt": {"steps": JOAPR_STEPS}}
# Nothing is queried, so a single candidate saves scoring the pool.
_NO_QUERIES: dict[str, Any] = {"rounds": 0, "shots": 0, "query_size": 1, "max_candidates": 1}
_CHOSEN_BY_THE_STUDY = {*_NO_QUERIES, *Cell._fields, "data", "training", "oracle", "initial_labels"}


@dataclass(frozen=True, kw_only=True)
class Trial:
    """A row of noise.csv. docs/noise.md says what each column holds."""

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
    def key(self) -> tuple[str, Cell, str, int]:
        return self.setup, Cell(self.noise, self.noise_rate, self.shots), self.training, self.seed


def check_keywords(keywords: Mapping[str, Any], trainings: Sequence[str]) -> None:
    """Before any image is embedded."""
    if taken := sorted(keywords.keys() & _CHOSEN_BY_THE_STUDY):
        raise InputError(f"The study chooses `{taken[0]}` itself. `apl noise --help` has the flags that narrow it.")
    for training in trainings:
        settings = env_settings(**keywords, training=training)
        check_learner(settings.learner)
        check_training(settings)


class Subject:
    """A data set, and the keywords that all its trials share."""

    def __init__(self, data: str, keywords: Mapping[str, Any]) -> None:
        keywords = merged(_ALIKE, keywords)
        env = ActivePromptEnv(**keywords, **_NO_QUERIES, data=data)
        self.bank, self.settings = env.bank, env.settings
        self._keywords = {name: value for name, value in keywords.items() if name not in OF_THE_BANK}
        left_out = (*OF_THE_BANK, *HARDWARE, *_CHOSEN_BY_THE_STUDY)
        self._changes = env_changes({key: value for key, value in plain(env.settings).items() if key not in left_out})
        descriptions = chosen_descriptions(env.settings, env.bank.class_names)  # a file counts by its content
        self.setup = digest(REVISION, bank_fingerprint(self.bank), self._changes | {"descriptions": descriptions})
        """Stands for all that a trial depends on, but its cell, its training and its seed."""

    @cached_property
    def zero_shot(self) -> float:
        own: dict[str, Any] = {"data": self.bank, "learner": "residual", "descriptions": self.settings.descriptions}
        return ActivePromptEnv(**self._keywords | _NO_QUERIES | own).reset(seed=0)[1]["accuracy"]

    @lru_cache(maxsize=1)  # noqa: B019 (it holds one env, for the next seed)
    def _env(self, cell: Cell, training: str) -> ActivePromptEnv:
        noise: dict[str, Any] = {"noise": cell.noise, "noise_rate": cell.noise_rate} if cell.noise_rate else {}
        own: dict[str, Any] = {"data": self.bank, "shots": cell.shots, "training": training}
        return ActivePromptEnv(**self._keywords | _NO_QUERIES | noise | own)

    def trial(self, cell: Cell, training: str, seed: int) -> Trial:
        env, settings = self._env(cell, training), self.settings
        start = time.perf_counter()
        _, info = env.reset(seed=seed)
        seconds = time.perf_counter() - start
        return Trial(
            data=self.bank.name,
            learner=settings.learner if isinstance(settings.learner, str) else type(env.learner).__name__,
            training=training,
            **cell._asdict(),
            seed=seed,
            labels=info["labels_used"],
            wrong_labels=info["wrong_labels"],
            accuracy=info["accuracy"],
            zero_shot=self.zero_shot,
            auroc=wrong_label_auroc(env),
            seconds=round(seconds, 4),
            evaluated_on=settings.evaluate_on,
            backbone=self.bank.backbone or settings.backbone or "unknown",
            settings=json.dumps(self._changes, sort_keys=True, ensure_ascii=False),
            setup=self.setup,
        )


def wrong_label_auroc(env: ActivePromptEnv) -> float | None:
    """The chance that a wrong label is trusted less than a right one. None unless there are both.

    A learner without `clean_probabilities` trusts a label as far as it predicts it.
    """
    episode = env.episode
    is_right = np.asarray(env.bank.pool_labels)[env.labelled_rows] == episode.labelled.labels
    if is_right.all() or not is_right.any():
        return None
    trust = getattr(episode.learner, "clean_probabilities", None)
    if trust is None:
        log_p = episode.logits(episode.pool.samples(episode.labelled.ids)).cpu().double().log_softmax(dim=1).numpy()
        trust = log_p[np.arange(len(log_p)), episode.labelled.labels]
    return float(roc_auc_score(is_right, trust))


FORMAT_VERSION = 1
COLUMNS = [*(field.name for field in dataclasses.fields(Trial)), "format_version"]
_TRIAL = TypeAdapter(Trial)


class NoiseFile:
    """Within `with`, `trials` has its rows, and no other study can write to it."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / "noise.csv"
        self._lock = FileLock(folder / ".noise.lock", blocking=False)

    def __enter__(self) -> Self:
        with writing(self.path):
            self.path.parent.mkdir(parents=True, exist_ok=True)
            try:
                self._lock.acquire()
            except Timeout:
                raise InputError(f"Another study is writing {self.path}. Give this one another --out.") from None
        try:
            self.trials = self._read()
        except InputError:
            self._lock.release()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._lock.release()

    def add(self, trial: Trial) -> None:
        """The file is replaced in one step, so a stopped study never leaves half a row."""
        earlier = self._content().rstrip(b"\r\n")
        writer = csv.writer(text := io.StringIO(newline=""))
        writer.writerow([] if earlier else COLUMNS)  # an empty row is a line's end
        writer.writerow([*map(as_cell, dataclasses.astuple(trial)), FORMAT_VERSION])
        write_whole(self.path, earlier + text.getvalue().encode("utf-8", "backslashreplace"))
        self.trials.append(trial)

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
        return [self._trial(cells, number) for number, cells in enumerate(lines[1:], 2) if "".join(cells).strip()]

    def _trial(self, cells: list[str], number: int) -> Trial:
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
