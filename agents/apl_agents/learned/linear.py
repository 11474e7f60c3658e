"""The linear form of the `learned` agent: how it scores candidates, and the file of its weights.

A score is a weighted sum of features. The weights are a table with a row for each of `STAGES` and a column for each of
`NAMES`, and the rows are blended by the number of labels so far.
"""

import json
import os
from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import numpy as np
from typing_extensions import override

from apl_agents.base import Agent
from apl_agents.heuristics.simple import selection_weights
from apl_agents.learned.linear_features import Coverage, LinearModel, PoolFeatures
from apl_agents.settings import HerdingSettings, LearnedSettings
from apl_gym.core.state import State, Task
from apl_gym.errors import InputError
from apl_gym.utils.tensor_files import TensorFormat, has_format, load_tensors, save_tensors

# WORTH decides how much a sample counts in the gains of others. TRAITS belong to a candidate alone, and BATCH changes
# with each pick. Beside each name is the size of a change that matters, which is the unit in which training explores.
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

FORMAT = TensorFormat("apl-gym learned", 1, "the weights of a `learned` agent")
LARGEST_WEIGHT = 1000  # trained ones are near 1


class LinearPolicy(Agent):
    """A policy that builds its query one candidate at a time, by a weighted sum of features.

    Without a `checkpoint`, it picks as `herding` does.

    Attributes:
        table: The weights, shape `(len(STAGES), len(NAMES))`.
    """

    slower_for_larger_queries = True
    settings: LearnedSettings

    def __init__(self, task: Task | gym.Env, seed: int | None = None, **settings: Any) -> None:
        super().__init__(task, seed, **settings)
        checkpoint = self.settings.checkpoint
        self.table = like_herding(HerdingSettings()) if checkpoint is None else load_weights(checkpoint)

    @classmethod
    @override
    def default_settings(cls, task: Task) -> LearnedSettings:
        return LearnedSettings()

    @override
    def weights(self, state: State) -> np.ndarray:
        return self.weights_with(self.table, state)

    def weights_with(self, table: np.ndarray, state: State) -> np.ndarray:
        """Choose a query as `weights` does, but by another table than the agent's own."""
        size, count = len(state.indices), int(state.query_size)
        if count >= size:
            return np.ones(size)
        most = max(self.settings.most_rows, 2 * count)
        rows = slice(None) if size <= most else self.rng.choice(size, most, replace=False)
        picked = pick_batch(table, PoolFeatures.of(state, rows, self.task.device), count)
        return selection_weights(np.arange(size)[rows][picked], size)


def pick_batch(table: np.ndarray, pool: PoolFeatures, count: int) -> list[int]:
    """Pick `count` distinct candidates, each with the best score given the labels and the picks before it."""
    weight = weights_at_stage(table, pool.class_counts.mean())
    log_worth = np.sum([weight[f"worth.{name}"] * pool.traits[name] for name in WORTH], axis=0)
    worth = np.exp(np.maximum(log_worth - log_worth.max(), -20))  # the floor keeps out slow, denormal numbers
    steepness = float(2 * np.exp(-np.clip(weight["log_width"], -2.5, 5)))
    similarity = (pool.cosines - 1).mul_(steepness).exp_().cpu().numpy()
    coverage = Coverage(similarity, np.exp(steepness * (pool.nearest_label - 1)), worth)
    model = LinearModel(pool.covariance, pool.errors, worth, count)
    fixed = np.sum([weight[name] * pool.traits[name] for name in TRAITS], axis=0)
    in_batch = np.zeros(len(pool.class_counts), np.float32)  # the expected classes of the picks

    picked: list[int] = []
    while True:
        by_class = weight["class_count"] * surplus(pool.class_counts + in_batch)
        by_class += weight["batch_count"] * surplus(in_batch)
        scores = (
            fixed
            + weight["coverage"] * log_share(coverage.gains)
            + weight["variance"] * log_share(model.variance_gains())
            + weight["correction"] * signed_share(model.error_gains())
            + pool.probabilities @ by_class.astype(np.float32)
        )
        # A copy of a row that is labelled or picked teaches nothing, whatever the weights say.
        scores[coverage.covered > 1 - 1e-5 * steepness] -= 1e6
        scores[picked] = -np.inf
        picked.append(row := int(scores.argmax()))
        if len(picked) == count:
            return picked
        coverage.add(row)
        model.add(row)
        in_batch += pool.probabilities[row]


def weights_at_stage(table: np.ndarray, labels_per_class: float) -> dict[str, float]:
    """Blend the table's rows into one weight for each name.

    `first` fades into `later` at one label a class. The factor of `trend` then runs from −1 to +1, at eight a class.
    """
    progress = min(labels_per_class, 1.0)
    trend = np.log2(np.clip(labels_per_class, 1, 8)) / 1.5 - 1
    return dict(zip(NAMES, (np.array([1 - progress, progress, progress * trend]) @ table).tolist(), strict=True))


def like_herding(settings: HerdingSettings) -> np.ndarray:
    """Return the weights that pick as `herding` does, with no labels and from one label a class on."""
    table = np.zeros((len(STAGES), len(NAMES)), np.float32)
    table[:2, NAMES.index("log_width")] = np.log(settings.width)
    table[:2, NAMES.index("coverage")] = 1
    table[1, NAMES.index("worth.log_doubt")] = settings.uncertainty
    return table


def log_share(values: np.ndarray) -> np.ndarray:
    """Compute the logarithm of each value's share of the largest, with a floor above the noise of rounding."""
    return np.log(np.maximum(values / max(values.max(), 1e-30), 1e-4))


def signed_share(values: np.ndarray) -> np.ndarray:
    """Scale values to [−1, 1]. The largest becomes 1, unless it hardly stands out from 0."""
    return np.maximum(values / max(values.max(), values.std(), 1e-30), -1)


def surplus(counts: np.ndarray) -> np.ndarray:
    """Compute the logarithm of each class's count over the mean count, smoothed."""
    return np.log((counts + 0.5) / (counts.sum() / len(counts) + 0.5))


def is_linear(checkpoint: object) -> bool:
    """Say whether a setting is the path of a checkpoint of the linear form."""
    return isinstance(checkpoint, str | os.PathLike) and has_format(checkpoint, FORMAT)


def save_weights(path: str | os.PathLike, tables: Mapping[str, np.ndarray], command: str) -> None:
    """Write a weights file. `tables` has `weights` and whatever training needs to resume; `command` made them."""
    save_tensors(path, FORMAT, tables, {"names": json.dumps(NAMES), "command": command})


def load_weights(path: str | os.PathLike, key: str = "weights") -> np.ndarray:
    """Read and check one table of a weights file, shape `(len(STAGES), len(NAMES))`."""
    tensors, _ = load_tensors(path, FORMAT)
    if key not in tensors:
        raise InputError(f"Cannot read {FORMAT.description} from {path}: it has no table {key!r}.")
    if tensors[key].shape != (len(STAGES), len(NAMES)):
        raise InputError(f"{path} is damaged: {key} has the wrong shape.")
    table = tensors[key].float().numpy()
    if not (abs(table) <= LARGEST_WEIGHT).all():
        raise InputError(f"{path} is damaged: {key} holds a number that is not finite, or beyond ±{LARGEST_WEIGHT}.")
    return table
