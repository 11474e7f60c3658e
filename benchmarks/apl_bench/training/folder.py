"""A training run's folder. Every file appears whole or not at all, so a kill at any moment loses one update at most."""

import contextlib
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

from filelock import FileLock, Timeout

from apl_bench.storage import read_json, write_json, write_whole, writing
from apl_gym.errors import InputError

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
