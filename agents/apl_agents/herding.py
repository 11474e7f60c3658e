"""Greedy kernel coverage of the pool: MaxHerding (Bae et al., 2024), then UHerding (Bae et al., 2025)."""

import heapq

import numpy as np
import torch
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt
from pydantic.dataclasses import dataclass
from torch import Tensor
from torch.nn.functional import normalize

from apl_agents.agent import Agent
from apl_agents.heuristic import selecting
from apl_agents.tensors import as_tensor
from apl_gym.hardware import dot_rows
from apl_gym.options import CHECKED
from apl_gym.state import State, Task


@dataclass(frozen=True, kw_only=True, config=CHECKED)
class HerdingSettings:
    width: PositiveFloat = 0.6
    """The kernel is exp(−‖x − x′‖² / width), on features that are centred and made unit."""
    uncertainty: NonNegativeFloat = 1.0
    """A sample counts by (1 − its margin) to this power. 0 is MaxHerding."""
    most_rows: PositiveInt = 4096
    """A larger pool is thinned at random to this many rows, since the kernel is quadratic in them."""


class Herding(Agent):
    """Picks, again and again, the row that adds most to the coverage of the uncertain part of the pool."""

    settings: HerdingSettings

    @classmethod
    def default_settings(cls, task: Task) -> HerdingSettings:
        return HerdingSettings()

    def weights(self, state: State) -> np.ndarray:
        size, count, settings = len(state.indices), int(state.query_size), self.settings
        if count >= size:
            return np.ones(size)
        most = max(settings.most_rows, 2 * count)
        rows = np.arange(size) if size <= most else self.rng.choice(size, most, replace=False)
        features, labelled, probabilities = (
            as_tensor(array, self.task.device)
            for array in (state.features[rows], state.labelled_features, state.probabilities[rows])
        )
        mean = (features.mean(dim=0) * size + labelled.sum(dim=0)) / (size + len(labelled))
        points, anchors = normalize(features - mean, dim=1), normalize(labelled - mean, dim=1)
        similar = kernel(points, points, settings.width)
        if len(anchors):
            covered = kernel(points, anchors, settings.width).amax(dim=1)
            worth = doubt(probabilities) ** settings.uncertainty
        else:
            covered, worth = points.new_zeros(len(points)), points.new_ones(len(points))
        return selecting(rows[herd(similar, covered, worth, count)], size)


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
