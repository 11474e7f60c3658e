"""Everything that decides what a training run learns.

A training run's folder. Every file appears whole or not at all, so a kill at any moment loses one update at most.

The training loop: collect, learn, log, save.
"""

import contextlib
import dataclasses
import hashlib
import json
import re
import shlex
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
from filelock import FileLock, Timeout
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress
from torch.utils.tensorboard import SummaryWriter

from apl_agents.rl.trainer import LearnedCourse, PSPCourse, Trainer, derived_seed
from apl_bench.results.records import read_json, write_json, write_whole, writing
from apl_gym.bank.bank import Bank
from apl_gym.config.overrides import dotted
from apl_gym.errors import InputError, unknown_name
from apl_gym.wrappers.task_sampler import FOR_TRAINING, TaskSampler
from apl_perf.held_out import area

COURSES: dict[str, type[LearnedCourse | PSPCourse]] = {"learned": LearnedCourse, "psp": PSPCourse}
_NOT_IN_THE_RECORD = ("data", "data_root", "device")  # they may change between two sittings


class Recipe:
    """`keywords` are `TaskSampler`'s, and the agent's own settings as a mapping under its name."""

    def __init__(self, agent: str, data: Sequence[Any], seed: int, keywords: Mapping[str, Any]) -> None:
        if agent not in COURSES:
            raise unknown_name("agent to train", agent, COURSES)
        self.agent, self.seed, self._keywords = agent, seed, dict(keywords)
        self._names = [part.name if isinstance(part, Bank) else Path(part).name for part in data]
        env = dict(keywords)
        own, tasks = env.pop(agent, {}), env.pop("tasks", {})
        if not isinstance(own, Mapping) or not isinstance(tasks, Mapping):
            raise InputError(f"`{agent}` and `tasks` are groups of settings. Write them as in tasks.classes=10.")
        if env.get("evaluate_on", "val") != "val":
            raise InputError("Training never looks at test data. Leave out `evaluate_on`.")
        if env.get("shots") is not None:
            raise InputError("`shots` could leave a task nothing to ask. Use `initial_labels`.")
        if all(env.get(name) in (None, FOR_TRAINING.get(name)) for name in ("learner", "self_training", "training")):
            env.setdefault("views", 0)  # nothing would read them
        self.sampler = TaskSampler(list(data), tasks=COURSES[agent].default_tasks | dict(tasks), **env)
        self.course: Trainer = COURSES[agent](self.sampler, seed, own)

    def record(self) -> dict[str, Any]:
        """Flat and in JSON's types. Defaults are spelled out, and a bank is known by its content, not by its path."""
        groups = {"tasks": self.sampler.ranges, self.agent: self.course.agent.settings}
        settings = dotted({name: _as_mapping(value) for name, value in (vars(self.sampler.settings) | groups).items()})
        banks = [_fingerprint(source.bank) for source in self.sampler.sources]
        kept = {name: value for name, value in settings.items() if name not in _NOT_IN_THE_RECORD}
        return json.loads(json.dumps({"agent": self.agent, "seed": self.seed, "data": banks, **kept}, default=_plain))

    def command(self, episodes: int) -> str:
        """The command that repeats the run, with the data in the current folder."""
        words = ["apl", "train", "--agent", self.agent, "--data", ",".join(self._names)]
        words += ["--episodes", str(episodes), "--seed", str(self.seed)]
        for name, value in dotted(self._keywords).items():
            if name not in _NOT_IN_THE_RECORD:
                words += ["--set", f"{name}={value if isinstance(value, str) else json.dumps(value, default=_plain)}"]
        return shlex.join(words)


def _as_mapping(value: Any) -> Any:
    return vars(value) if dataclasses.is_dataclass(value) and not isinstance(value, type) else value


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    return str(value) if isinstance(value, Path | type) else type(value).__qualname__


def _fingerprint(bank: Bank) -> str:
    digest = hashlib.sha256()
    for array in (bank.pool, bank.pool_labels, bank.val, bank.val_labels, bank.text):
        if array is not None:
            digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()[:16]


_CHECKPOINT = re.compile(r"checkpoint-(\d+)\.safetensors")
_ELSEWHERE = "Give this run another --out."


class RunFolder:
    """Holds one `record` of settings, and refuses any other."""

    def __init__(self, path: Path, record: dict[str, Any]) -> None:
        self.path, self._record = path, record
        self.agent_file = path / "agent.safetensors"
        self._lock = FileLock(path / ".train.lock", blocking=False)

    def __enter__(self) -> Self:
        with writing(self.path), contextlib.ExitStack() as stack:
            self.path.mkdir(parents=True, exist_ok=True)
            try:
                stack.enter_context(self._lock)
            except Timeout:
                raise InputError(f"Another training is running in {self.path}. {_ELSEWHERE}") from None
            self._claim()
            stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._lock.release()

    def checkpoints(self) -> dict[int, Path]:
        """By the episodes played."""
        return {int(match[1]): file for file in self.path.iterdir() if (match := _CHECKPOINT.fullmatch(file.name))}

    def save(self, episodes: int, write: Callable[[Path], object]) -> None:
        """The count is in the checkpoint's name, so the two cannot part. The one before it stays, as a spare."""
        write(self.path / f"checkpoint-{episodes:08}.safetensors")
        self.publish()
        with writing(self.path):
            for _, file in sorted(self.checkpoints().items())[:-2]:
                file.unlink()

    def publish(self) -> None:
        """Copy the latest checkpoint to the name that users give to agents."""
        _, latest = max(self.checkpoints().items())
        write_whole(self.agent_file, latest.read_bytes())

    def _claim(self) -> None:
        file, checkpoints = self.path / "training.json", self.checkpoints()
        if self.agent_file.exists() and not checkpoints:
            raise InputError(f"{self.agent_file} has no checkpoint to go on from, and would be lost. {_ELSEWHERE}")
        if not checkpoints:
            write_json(file, {"settings": self._record}, indent=1)
            return
        if not isinstance(settings := (read_json(file) or {}).get("settings"), dict):
            raise InputError(f"{file} is missing or damaged, so the checkpoints' settings are unknown. {_ELSEWHERE}")
        # A setting that a later release adds is not in the file, and is no difference.
        changed = [name for name in settings if name in self._record and settings[name] != self._record[name]]
        if changed:
            listed = "; ".join(f"{name} was {settings[name]}, and is now {self._record[name]}" for name in changed[:5])
            raise InputError(f"{self.path} holds a run with other settings: {listed}. {_ELSEWHERE}")


CHECK_TASKS = 32
_TRAINING, _CHECKING = 0, 1  # streams of seeds


def train(recipe: Recipe, episodes: int, out: Path, console: Console, check_every: int = 1000) -> Path:
    """Train until `episodes` are played, counting those of earlier sittings in `out`. Gives the agent's file."""
    with RunFolder(out, recipe.record()) as folder:
        done = _resume(recipe, folder)
        if done >= episodes:
            console.print(f"{out} has been trained for {done} episodes already. Raise --episodes to go on.")
            return folder.agent_file
        console.print(f"Going on from episode {done}." if done else f"Training {recipe.agent} in {out}.")
        columns = (*Progress.get_default_columns(), MofNCompleteColumn())
        # Purging drops what a killed sitting logged after its last checkpoint.
        with (
            SummaryWriter(out / "logs", purge_step=done + 1 if done else 0, flush_secs=10) as log,
            Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress,
        ):
            bar = progress.add_task("episodes", total=episodes, completed=done)
            if check_every and not done:
                _report_check(recipe, done, log, console)
            while done < episodes:
                before, done = done, _advance(recipe, done, folder, log)
                progress.update(bar, completed=done)
                if check_every and (done >= episodes or done // check_every > before // check_every):
                    _report_check(recipe, done, log, console)
                elif not console.is_terminal and 10 * done // episodes > 10 * before // episodes:
                    console.print(f"episode {done} of {episodes}")
        return folder.agent_file


def check(recipe: Recipe) -> float:
    """The mean area under the validation curves of some tasks, which are the same at every check."""
    seeds = (derived_seed(recipe.seed, _CHECKING, number) for number in range(CHECK_TASKS))
    return float(np.mean([area(recipe.course.agent, recipe.sampler, seed) for seed in seeds]))


def _resume(recipe: Recipe, folder: RunFolder) -> int:
    if not (checkpoints := folder.checkpoints()):
        return 0
    done, latest = max(checkpoints.items())
    try:
        recipe.course.load(latest, done)
    except InputError as error:
        raise InputError(f"{error} Delete it to go on from the checkpoint before it.") from None
    folder.publish()
    return done


def _advance(recipe: Recipe, done: int, folder: RunFolder, log: SummaryWriter) -> int:
    collected, learned = recipe.course.advance(derived_seed(recipe.seed, _TRAINING, done))
    done += collected.n_collected_episodes
    figures = {"return": collected.returns.mean(), "steps_per_second": collected.collect_speed}
    for name, value in (figures | learned.get_loss_stats_dict()).items():
        log.add_scalar(f"train/{name}", value, done)
    folder.save(done, lambda path: recipe.course.save(path, recipe.command(done)))
    return done


def _report_check(recipe: Recipe, done: int, log: SummaryWriter, console: Console) -> None:
    score = check(recipe)
    log.add_scalar("check/area", score, done)
    console.print(f"episode {done}: area {score:.2%} on the validation data of {CHECK_TASKS} fixed tasks")
