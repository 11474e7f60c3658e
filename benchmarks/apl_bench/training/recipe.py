"""Everything that decides what a training run learns."""

import dataclasses
import hashlib
import json
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from apl_bench.keywords import dotted
from apl_bench.training.course import Course
from apl_bench.training.learned import LearnedCourse
from apl_bench.training.psp import PSPCourse
from apl_gym.bank.bank import Bank
from apl_gym.errors import InputError, unknown_name
from apl_gym.wrappers.task_sampler import FOR_TRAINING, TaskSampler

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
        self.course: Course = COURSES[agent](self.sampler, seed, own)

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
