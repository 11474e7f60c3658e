"""A slow run keeps each fit of its learner, so that it can be played again without the training."""

import contextlib
import hashlib
import json
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import safetensors.torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from apl_bench.manifest import setup_folder
from apl_bench.storage import VERSION, write_whole
from apl_gym.learners.base import Learner

WORTH_KEEPING_SECONDS = 0.05


def fits_folder(root: Path, setup: str, seed: int) -> Path:
    return setup_folder(root, setup) / f"seed-{seed}.fits"


class Fits:
    """A fit is filed under a digest of all that the learner has been shown, so it never stands in for another."""

    def __init__(self, learner: Learner, folder: Path | None) -> None:
        self._learner, self._folder = learner, folder
        self._train = learner.fit
        self._shown = hashlib.sha256()
        self._saved_seconds = 0.0

    @contextlib.contextmanager
    def in_place(self) -> Iterator[None]:
        """For one episode, stand between the environment and the learner's `fit`."""
        if self._folder is not None:
            self._learner.fit = self._fit  # type: ignore[method-assign]
        try:
            yield
        finally:
            vars(self._learner).pop("fit", None)

    def take_saved_seconds(self) -> float:
        """The time that the fits restored since the last call once took, less that of restoring them."""
        seconds, self._saved_seconds = self._saved_seconds, 0.0
        return seconds

    def _fit(self, ids: np.ndarray, targets: Tensor, weights: Tensor) -> None:
        assert self._folder is not None
        for array in (ids, targets.argmax(dim=1).cpu().numpy(), weights.cpu().numpy()):
            self._shown.update(array.tobytes())
        path, start = self._folder / f"{self._shown.hexdigest()[:32]}.safetensors", time.perf_counter()
        if (seconds := self._restore(path)) is not None:
            self._saved_seconds += seconds - (time.perf_counter() - start)
            return
        self._train(ids, targets, weights)
        seconds = time.perf_counter() - start
        if seconds >= WORTH_KEEPING_SECONDS and (snapshot := self._learner.snapshot()) is not None:
            notes = {"version": VERSION, "seconds": seconds, "rng": self._learner.rng.bit_generator.state}
            tensors = {name: tensor.detach().cpu().contiguous().clone() for name, tensor in snapshot.items()}
            write_whole(path, safetensors.torch.save(tensors, {"fit": json.dumps(notes)}))

    def _restore(self, path: Path) -> float | None:
        try:
            with safe_open(path, "pt") as file:
                notes = json.loads(file.metadata()["fit"])
                snapshot = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118 (no dict)
        except (OSError, SafetensorError):
            return None
        self._learner.restore({name: tensor.to(self._learner.pool.device) for name, tensor in snapshot.items()})
        self._learner.rng.bit_generator.state = notes["rng"]
        return notes["seconds"]
