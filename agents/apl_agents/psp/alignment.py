"""Soft-DTW (Cuturi and Blondel, 2017), which pairs the n Q-values with the fewer targets of the next state."""

import math

import numba
import numpy as np
import torch
from torch import Tensor

from apl_agents.psp.settings import PSPSettings

BOTH, FIRST, SECOND = range(3)  # which sequences a step of the path advances


def align(values: Tensor, targets: Tensor, settings: PSPSettings) -> tuple[Tensor, Tensor]:
    """Eq. 8's W: both vectors, gathered along the path. The path itself has no gradient."""
    banded = settings.full_table_rows is not None and len(values) > settings.full_table_rows
    first, second = (vector.detach().cpu().numpy() for vector in (values, targets))
    path = torch.from_numpy(soft_dtw_path(first, second, settings.dtw_smoothing, banded)).to(values.device)
    return values[path[:, 0]], targets[path[:, 1]]


def soft_dtw_path(first: np.ndarray, second: np.ndarray, smoothing: float, banded: bool) -> np.ndarray:
    """Eq. 19–21: the path's pairs (i, j), in order. The band keeps i − j between 0 and the difference in length."""
    n, m = len(first), len(second)
    low, high = (min(0, n - m), max(0, n - m)) if banded else (1 - m, n - 1)
    steps = _fill(first.astype(np.float64), second.astype(np.float64), smoothing, low, high)
    return _walk_back(steps, n, m, high)


@numba.njit(cache=True)
def _fill(first: np.ndarray, second: np.ndarray, smoothing: float, low: int, high: int) -> np.ndarray:
    n, m = len(first), len(second)
    steps = np.zeros((n, min(m, high - low + 1)), np.int8)
    above, row = np.full(m + 1, np.inf), np.full(m + 1, np.inf)
    above[0] = 0
    for i in range(n):
        start, stop = max(0, i - high), min(m, i - low + 1)
        row[start] = np.inf
        for j in range(start, stop):
            a, b, c = above[j], above[j + 1], row[j]
            least = min(a, b, c)
            steps[i, j - start] = BOTH if a == least else FIRST if b == least else SECOND
            row[j + 1] = (
                (first[i] - second[j]) ** 2 / smoothing
                + least
                - math.log(math.exp(least - a) + math.exp(least - b) + math.exp(least - c))
            )
        above, row = row, above
    return steps


@numba.njit(cache=True)
def _walk_back(steps: np.ndarray, n: int, m: int, high: int) -> np.ndarray:
    path = np.empty((n + m - 1, 2), np.int64)
    i, j, place = n - 1, m - 1, len(path)
    while i >= 0 and j >= 0:
        place -= 1
        path[place, 0], path[place, 1] = i, j
        step = steps[i, j - max(0, i - high)]
        i -= step != SECOND
        j -= step != FIRST
    return path[place:]
