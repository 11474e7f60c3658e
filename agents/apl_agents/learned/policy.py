"""The policy: from its weights and a scene to a batch.

The weights are a table with a row for each of `STAGES` and a column for each of `NAMES`.

The policy's file format: safetensors, with a version and the weights' names in its metadata.

The trained policy as an agent.
"""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import safetensors
import safetensors.numpy
from pydantic import PositiveInt
from pydantic.dataclasses import dataclass

from apl_agents.base import Agent
from apl_agents.heuristics.herding import HerdingSettings
from apl_agents.heuristics.simple import selecting
from apl_agents.learned.features import Coverage, LinearModel, PoolFeatures
from apl_gym.config.overrides import CHECKED
from apl_gym.core.state import State, Task
from apl_gym.errors import InputError

# Beside each name is the size of a change that matters, which is the unit in which training explores.
WORTH = {"log_doubt": 0.3, "zero_shot_agreement": 0.6, "class_size": 0.5}
TRAITS = {
    "doubt": 0.3,
    "spread": 0.4,
    "zero_shot_agreement": 0.25,
    "neighbour_agreement": 0.35,
    "density": 0.2,
    "class_size": 0.2,
}
BATCH = {"coverage": 0.35, "variance": 0.45, "correction": 0.4, "class_count": 0.2, "batch_count": 0.2}
UNITS = {"log_width": 0.4} | {f"worth.{name}": unit for name, unit in WORTH.items()} | TRAITS | BATCH
NAMES = tuple(UNITS)
STAGES = ("first", "later", "trend")


def like_herding(settings: HerdingSettings) -> np.ndarray:
    """The weights that pick as `herding` does, at no labels and from one label a class on."""
    table = np.zeros((len(STAGES), len(NAMES)), np.float32)
    table[:2, NAMES.index("log_width")] = np.log(settings.width)
    table[:2, NAMES.index("coverage")] = 1
    table[1, NAMES.index("worth.log_doubt")] = settings.uncertainty
    return table


def at_stage(table: np.ndarray, labels_per_class: float) -> dict[str, float]:
    """`first` fades into `later` at one label a class. `trend` then runs from −1 to +1, which it reaches at eight."""
    begun = min(labels_per_class, 1.0)
    trend = np.log2(np.clip(labels_per_class, 1, 8)) / 1.5 - 1
    return dict(zip(NAMES, (np.array([1 - begun, begun, begun * trend]) @ table).tolist(), strict=True))


def pick(table: np.ndarray, scene: PoolFeatures, count: int) -> list[int]:
    """`count` distinct rows. Each has the best score, given the labels and the rows before it."""
    weight = at_stage(table, scene.class_counts.mean())
    log_worth = np.sum([weight[f"worth.{name}"] * scene.traits[name] for name in WORTH], axis=0)
    worth = np.exp(np.maximum(log_worth - log_worth.max(), -20))  # the floor keeps out slow, denormal numbers
    steepness = float(2 * np.exp(-np.clip(weight["log_width"], -2.5, 5)))
    similar = (scene.cosines - 1).mul_(steepness).exp_().cpu().numpy()
    coverage = Coverage(similar, np.exp(steepness * (scene.nearest_label - 1)), worth)
    model = LinearModel(scene.covariance, scene.errors, worth, count)
    fixed = np.sum([weight[name] * scene.traits[name] for name in TRAITS], axis=0)
    in_batch = np.zeros(len(scene.class_counts), np.float32)  # the expected classes of the picks

    picked: list[int] = []
    while True:
        by_class = weight["class_count"] * surplus(scene.class_counts + in_batch)
        by_class += weight["batch_count"] * surplus(in_batch)
        scores = (
            fixed
            + weight["coverage"] * log_share(coverage.gains)
            + weight["variance"] * log_share(model.variance_gains())
            + weight["correction"] * signed_share(model.error_gains())
            + scene.probabilities @ by_class.astype(np.float32)
        )
        # A copy of a row that is labelled or picked teaches nothing, whatever the weights say.
        scores[coverage.covered > 1 - 1e-5 * steepness] -= 1e6
        scores[picked] = -np.inf
        picked.append(row := int(scores.argmax()))
        if len(picked) == count:
            return picked
        coverage.add(row)
        model.add(row)
        in_batch += scene.probabilities[row]


def log_share(values: np.ndarray) -> np.ndarray:
    """The logarithm of each value's share of the largest, with a floor above the noise of rounding."""
    return np.log(np.maximum(values / max(values.max(), 1e-30), 1e-4))


def signed_share(values: np.ndarray) -> np.ndarray:
    """From −1 to 1, which the largest value gets unless it hardly stands out from 0."""
    return np.maximum(values / max(values.max(), values.std(), 1e-30), -1)


def surplus(counts: np.ndarray) -> np.ndarray:
    """The logarithm of how far each class is ahead of the mean."""
    return np.log((counts + 0.5) / (counts.sum() / len(counts) + 0.5))


FORMAT, VERSION = "apl-gym learned", 1
SHIPPED = Path(__file__).with_name("shipped.safetensors")
LARGEST_WEIGHT = 1000  # trained ones are near 1


def to_bytes(tables: Mapping[str, np.ndarray], command: str) -> bytes:
    """`tables` has `weights`, and whatever else training needs to go on. `command` is the one that made them."""
    metadata = {"format": FORMAT, "version": str(VERSION), "names": json.dumps(NAMES), "command": command}
    return safetensors.numpy.save(dict(tables), metadata)


def read(path: str | os.PathLike, key: str = "weights") -> np.ndarray:
    try:
        with safetensors.safe_open(os.path.expanduser(path), "pt") as file:  # noqa: PTH111 (Path's can raise)
            metadata = file.metadata() or {}
            if metadata.get("format") != FORMAT:
                raise InputError(f"{path} is a safetensors file, but not the weights of a `learned` agent.")
            if metadata.get("version") != str(VERSION):
                raise InputError(f"{path} has format version {metadata.get('version')}; this apl-gym reads {VERSION}.")
            if file.get_slice(key).get_shape() != [len(STAGES), len(NAMES)]:
                raise InputError(f"{path} is damaged: {key} has the wrong shape.")
            table = file.get_tensor(key).float().numpy().copy()
    except (OSError, safetensors.SafetensorError) as error:
        hint = " Name the agent.safetensors in that folder." if os.path.isdir(path) else ""  # noqa: PTH112
        raise InputError(f"Cannot read a `learned` agent's weights from {path}: {error}.{hint}") from None
    if not (abs(table) <= LARGEST_WEIGHT).all():
        raise InputError(f"{path} is damaged: {key} holds a number that is not finite, or beyond ±{LARGEST_WEIGHT}.")
    return table


@dataclass(frozen=True, kw_only=True, config=CHECKED)
class LearnedSettings:
    checkpoint: Path | None = None
    """A file that `apl train` wrote, in place of the weights that ship with the package."""
    most_rows: PositiveInt = 4096
    """A larger pool is thinned at random to this many rows, since the work is quadratic in them."""


class Learned(Agent):
    """Builds its batch row by row, with weights that were trained on other tasks. It learns nothing while it plays."""

    slower_for_larger_queries = True
    settings: LearnedSettings
    learned_from_validation = True
    """For reports: training spent validation labels, perhaps those of the set that is scored."""

    def __init__(self, task: Task | gym.Env, seed: int | None = None, **settings: Any) -> None:
        super().__init__(task, seed, **settings)
        self.table = self._first_table()

    @classmethod
    def default_settings(cls, task: Task) -> LearnedSettings:
        return LearnedSettings()

    def weights(self, state: State) -> np.ndarray:
        return self.weights_with(self.table, state)

    def weights_with(self, table: np.ndarray, state: State) -> np.ndarray:
        size, count = len(state.indices), int(state.query_size)
        if count >= size:
            return np.ones(size)
        most = max(self.settings.most_rows, 2 * count)
        rows = slice(None) if size <= most else self.rng.choice(size, most, replace=False)
        return selecting(
            np.arange(size)[rows][pick(table, PoolFeatures.of(state, rows, self.task.device), count)], size
        )

    def _first_table(self) -> np.ndarray:
        return read(self.settings.checkpoint or SHIPPED)
