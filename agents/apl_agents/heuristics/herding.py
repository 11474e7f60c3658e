"""Greedy kernel coverage of the pool: MaxHerding (Bae et al., 2024), then UHerding (Bae et al., 2025)."""

import heapq

import numpy as np
import torch
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt
from pydantic.dataclasses import dataclass
from torch import Tensor
from torch.nn.functional import normalize

from apl_agents.base import Agent, as_tensor
from apl_agents.heuristics.simple import selecting
from apl_gym.config.overrides import CHECKED
from apl_gym.core.state import State, Task
from apl_gym.utils.devices import dot_rows

_BLOCK_ROWS = 4096


@dataclass(frozen=True, kw_only=True, config=CHECKED)
class HerdingSettings:
    width: PositiveFloat = 0.6
    """The kernel is exp(−‖x − x′‖² / width), on features that are centred and made unit."""
    uncertainty: NonNegativeFloat = 1.0
    """A sample counts by (1 − its margin) to this power. 0 is MaxHerding."""
    most_rows: PositiveInt = 4096
    """A larger pool is thinned at random to this many rows, since the kernel is quadratic in them.
    At most half of them are picked: a larger query is made of several such samples."""


class Herding(Agent):
    """Picks, again and again, the row that adds most to the coverage of the uncertain part of the pool."""

    slower_for_larger_queries = True
    settings: HerdingSettings

    @classmethod
    def default_settings(cls, task: Task) -> HerdingSettings:
        return HerdingSettings()

    def weights(self, state: State) -> np.ndarray:
        size, count, most = len(state.indices), int(state.query_size), self.settings.most_rows
        if count >= size:
            return np.ones(size)
        picked = np.zeros(0, np.int64)
        while len(picked) < count:
            rows, wanted = np.delete(np.arange(size), picked), count - len(picked)
            if len(rows) > most:
                rows, wanted = self.rng.choice(rows, most, replace=False), min(wanted, max(1, most // 2))
            picked = np.append(picked, self._herded(state, rows, picked, wanted))
        return selecting(picked, size)

    def _herded(self, state: State, rows: np.ndarray, picked: np.ndarray, count: int) -> np.ndarray:
        """`count` of `rows`. The rows `picked` so far cover the pool as the labelled ones do."""
        size, settings = len(state.indices) - len(picked), self.settings
        known = np.concatenate([state.labelled_features, state.features[picked]])
        features, labelled, probabilities = (
            as_tensor(array, self.task.device) for array in (state.features[rows], known, state.probabilities[rows])
        )
        mean = (features.mean(dim=0) * size + labelled.sum(dim=0)) / (size + len(labelled))
        points, anchors = normalize(features - mean, dim=1), normalize(labelled - mean, dim=1)
        covered = points.new_zeros(len(points))
        for start in range(0, len(anchors), _BLOCK_ROWS):
            covered = covered.maximum(kernel(points, anchors[start : start + _BLOCK_ROWS], settings.width).amax(dim=1))
        worth = doubt(probabilities) ** settings.uncertainty if len(state.labels) else points.new_ones(len(points))
        return rows[herd(kernel(points, points, settings.width), covered, worth, count)]


def kernel(left: Tensor, right: Tensor, width: float) -> Tensor:
    """The Gaussian kernel between unit rows."""
    return dot_rows(left, right).sub_(1).mul_(2 / width).exp_()


def doubt(probabilities: Tensor) -> Tensor:
    """1 minus the margin between the two likeliest classes, and never quite 0, so that coverage breaks ties."""
    likeliest = probabilities.topk(min(2, probabilities.shape[1]), dim=1).values
    return (1 - likeliest[:, 0] + likeliest[:, -1]).clamp(min=1e-6)


def herd(similar: Tensor, covered: Tensor, worth: Tensor, count: int) -> list[int]:
    """The greedy maximiser of Σⱼ worthⱼ · max(coveredⱼ, maxᵢ similarᵢⱼ) over sets of `count` rows i.

    A pick can only lower another row's gain, so a row is looked at again only when its old gain leads.
    """
    gains = torch.cat([(block - covered).clamp_min_(0) @ worth for block in similar.split(256)])
    table, cover, values = (part.cpu().numpy() for part in (similar, covered, worth))
    queue = [(-gain, row) for row, gain in enumerate(gains.cpu().tolist())]
    heapq.heapify(queue)
    picked: list[int] = []
    while len(picked) < count:
        _, row = heapq.heappop(queue)
        entry = (-float(np.maximum(table[row] - cover, 0) @ values), row)
        if queue and entry > queue[0]:
            heapq.heappush(queue, entry)
        else:
            picked.append(row)
            cover = np.maximum(cover, table[row])
    return picked
