"""Soft-DTW (Cuturi and Blondel, 2017), as the paper's appendix uses it: for its path.

The table R is filled by antidiagonals, whose cells do not depend on each other, so the inner loop runs on vector
registers. Numba cannot vectorise `exp` and `log`; the two series below stand in for them, to 1e-11. Only the last
two antidiagonals are kept, and a byte for each cell that names its least predecessor.
"""

import math
from collections.abc import Callable
from typing import Any

import numba
import numpy as np

from apl_gym.errors import DivergenceError

BOTH, FIRST, SECOND = range(3)  # which sequences a step of the path advances


def compiled(function: Callable[..., Any]) -> Any:
    """Compile a function at its first call. Numba's cache saves each process two seconds, where it can be written."""
    try:
        return numba.njit(cache=True, error_model="numpy", fastmath={"contract"})(function)
    except RuntimeError:  # the install and the user's cache folder are both read-only
        return numba.njit(error_model="numpy", fastmath={"contract"})(function)


def soft_dtw_path(first: np.ndarray, second: np.ndarray, smoothing: float, banded: bool) -> np.ndarray:
    """Find the path that aligns two vectors (eq. 21).

    Args:
        first: Shape `(n,)`.
        second: Shape `(m,)`.
        smoothing: The γ of the soft minimum.
        banded: Whether to keep i − j between 0 and n − m, and so fill only a band of the table.

    Returns:
        The path's index pairs (i, j) in order, shape `(length, 2)`.

    Raises:
        DivergenceError: If a value is NaN or infinite.
    """
    if not (np.isfinite(first).all() and np.isfinite(second).all()):  # the walk back would leave the table
        raise DivergenceError("The critics' values are NaN or infinite: training has diverged. Lower learning_rate.")
    n, m = len(first), len(second)
    low, high = (min(0, n - m), max(0, n - m)) if banded else (1 - m, n - 1)
    sums = np.arange(n + m - 1)  # the antidiagonal i + j = s holds the cells with starts[s] <= i < stops[s]
    starts = np.maximum(np.maximum(sums - m + 1, 0), (sums + low + 1) // 2)
    stops = np.minimum(np.minimum(sums, n - 1), (sums + high) // 2) + 1
    offsets = np.concatenate([[0], np.cumsum(stops - starts)])
    steps = np.empty(offsets[-1], np.int8)
    # Dividing the costs by γ divides R by γ, and leaves a soft minimum with γ = 1.
    first, backwards = (vector.astype(np.float64) / math.sqrt(smoothing) for vector in (first, second[::-1]))
    _fill(steps, offsets, starts, stops, first, backwards)
    return _walk_back(steps, offsets, starts, n, m)


@compiled
def soft_minimum(a: float, b: float, c: float) -> float:
    """Compute eq. 20's −log(e⁻ᵃ + e⁻ᵇ + e⁻ᶜ). At least one argument must be finite."""
    lower, upper = min(a, b), max(a, b)
    least, other = min(lower, c), max(lower, c)
    return least - _log_of_1_to_3(1 + _exp_of_negative(least - upper) + _exp_of_negative(least - other))


@compiled
def _exp_of_negative(x: float) -> float:
    t = max(x, -40.0) / 64  # e⁻⁴⁰ vanishes beside 1
    root = 1 + t * (1 + t * (1 / 2 + t * (1 / 6 + t * (1 / 24 + t * (1 / 120 + t * (1 / 720 + t * (1 / 5040)))))))
    for _ in range(6):
        root *= root
    return root


@compiled
def _log_of_1_to_3(x: float) -> float:
    z = (x - math.sqrt(3)) / (x + math.sqrt(3))
    t = z * z
    tail = 1 / 9 + t * (1 / 11 + t * (1 / 13 + t * (1 / 15 + t * (1 / 17))))
    return math.log(3) / 2 + 2 * z * (1 + t * (1 / 3 + t * (1 / 5 + t * (1 / 7 + t * tail))))  # the series of atanh


@compiled
def _fill(
    steps: np.ndarray,
    offsets: np.ndarray,
    starts: np.ndarray,
    stops: np.ndarray,
    first: np.ndarray,
    backwards: np.ndarray,
) -> None:
    """Fill `steps`. An antidiagonal's array holds the cell of row i at i + 1, with infinity on either side."""
    size = len(first) + 2
    older, last, new = np.full(size, np.inf), np.full(size, np.inf), np.full(size, np.inf)
    older[0] = 0
    for s in range(len(starts)):
        start, stop = starts[s], stops[s]
        xs, ys = first[start:], backwards[len(backwards) - 1 - s + start :]
        _fill_antidiagonal(new[start + 1 : stop + 1], steps[offsets[s] :], xs, ys, older[start:], last[start:])
        new[start] = new[stop + 1] = np.inf
        older, last, new = last, new, older


@compiled
def _fill_antidiagonal(
    cells: np.ndarray, steps: np.ndarray, xs: np.ndarray, ys: np.ndarray, older: np.ndarray, last: np.ndarray
) -> None:
    """Apply eq. 19 and 20. Numba vectorises this loop only as a function of its own that counts from zero."""
    for k in range(len(cells)):
        corner, above, left = older[k], last[k], last[k + 1]
        cells[k] = (xs[k] - ys[k]) ** 2 + soft_minimum(corner, above, left)
        steps[k] = BOTH if corner <= min(above, left) else FIRST if above <= left else SECOND


@compiled
def _walk_back(steps: np.ndarray, offsets: np.ndarray, starts: np.ndarray, n: int, m: int) -> np.ndarray:
    path = np.empty((n + m - 1, 2), np.int64)
    i, j, place = n - 1, m - 1, len(path)
    while i >= 0 and j >= 0:
        place -= 1
        path[place, 0], path[place, 1] = i, j
        step = steps[offsets[i + j] + i - starts[i + j]]
        i -= step != SECOND
        j -= step != FIRST
    return path[place:]
