"""Greedy kernel coverage of the pool: MaxHerding (Bae et al., 2024), then UHerding (Bae et al., 2025)."""

import heapq

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize
from typing_extensions import override

from apl_agents.base import Agent, as_tensor
from apl_agents.heuristics.simple import selection_weights
from apl_agents.settings import HerdingSettings
from apl_gym.core.state import State, Task
from apl_gym.utils.devices import dot_rows

BLOCK_ROWS = 4096  # labelled samples in one kernel matrix


class Herding(Agent):
    """Herding: each pick is the candidate that adds most to the coverage of the uncertain part of the pool."""

    slower_for_larger_queries = True
    reads_junk = True
    settings: HerdingSettings

    @classmethod
    @override
    def default_settings(cls, task: Task) -> HerdingSettings:
        return HerdingSettings()

    @override
    def weights(self, state: State) -> np.ndarray:
        size, count, most = len(state.indices), int(state.query_size), self.settings.most_rows
        if count >= size:
            return np.ones(size)
        picked = np.zeros(0, np.int64)
        while len(picked) < count:
            rows, wanted = np.delete(np.arange(size), picked), count - len(picked)
            if len(rows) > most:
                rows, wanted = self.rng.choice(rows, most, replace=False), min(wanted, max(1, most // 2))
            picked = np.append(picked, self._pick_among(state, rows, picked, wanted))
        return selection_weights(picked, size)

    def _pick_among(self, state: State, rows: np.ndarray, picked: np.ndarray, count: int) -> np.ndarray:
        """Pick `count` of the candidates `rows`. Those `picked` so far cover the pool as those asked about do."""
        size, settings = len(state.indices) - len(picked), self.settings
        known = np.concatenate([state.asked_features, state.features[picked]])
        features, labelled, probabilities = (
            as_tensor(array, self.task.device) for array in (state.features[rows], known, state.probabilities[rows])
        )
        mean = (features.mean(dim=0) * size + labelled.sum(dim=0)) / (size + len(labelled))
        points, anchors = normalize(features - mean, dim=1), normalize(labelled - mean, dim=1)
        covered = points.new_zeros(len(points))
        for start in range(0, len(anchors), BLOCK_ROWS):
            block = anchors[start : start + BLOCK_ROWS]
            covered = covered.maximum(gaussian_kernel(points, block, settings.width).amax(dim=1))
        has_answers = len(state.labels) or len(state.junk_indices)
        uncertainty = margin_uncertainty(probabilities) if has_answers else points.new_ones(len(points))
        worth = uncertainty**settings.uncertainty
        return rows[herd(gaussian_kernel(points, points, settings.width), covered, worth, count)]


def gaussian_kernel(left: Tensor, right: Tensor, width: float) -> Tensor:
    """Compute the Gaussian kernel between two sets of unit vectors, shape `(len(left), len(right))`."""
    return dot_rows(left, right).sub_(1).mul_(2 / width).exp_()


def margin_uncertainty(probabilities: Tensor) -> Tensor:
    """Compute 1 minus the margin of the two likeliest classes. It is never quite 0, so that coverage breaks ties."""
    likeliest = probabilities.topk(min(2, probabilities.shape[1]), dim=1).values
    return (1 - likeliest[:, 0] + likeliest[:, -1]).clamp(min=1e-6)


def herd(similarity: Tensor, covered: Tensor, worth: Tensor, count: int) -> list[int]:
    """Greedily pick `count` rows i to maximise Σⱼ worthⱼ · max(coveredⱼ, maxᵢ similarityᵢⱼ).

    A pick can only lower another row's gain, so a gain is recomputed only when its old value leads (lazy greedy).
    """
    gains = torch.cat([(block - covered).clamp_min_(0) @ worth for block in similarity.split(256)])
    table, cover, values = (part.cpu().numpy() for part in (similarity, covered, worth))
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
