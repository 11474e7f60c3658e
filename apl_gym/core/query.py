"""Turning an action into the images that get labelled: multinomial sampling, and its MS indicator."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import gammaln

from apl_gym.errors import InputError


@dataclass(frozen=True)
class Query:
    """The distinct `positions` that were drawn among the candidates, and the draw's log-probability (eq. 3)."""

    positions: np.ndarray
    ms_indicator: float


def row_weights(action: ArrayLike, ids: np.ndarray, pool_size: int) -> np.ndarray:
    """Check an action, given by candidate or by pool id, and return its weights for the candidates `ids`."""
    try:
        weights = np.asarray(action, dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(f"The action must be an array of numbers: {error}") from None
    if weights.shape == (pool_size,):
        weights = weights[ids]
    elif weights.shape != ids.shape:
        raise InputError(
            f"The action has shape {weights.shape}. It must have length {len(ids)} (a weight for each row of the "
            f"observation) or {pool_size} (a weight for each pool id)."
        )
    for fault, wrong in (("NaN or infinite", ~np.isfinite(weights)), ("negative", weights < 0)):
        if wrong.any():
            raise InputError(
                f"The action has {wrong.sum()} {fault} weights, the first for pool id {ids[wrong][0]}. "
                "Weights must be finite and non-negative."
            )
    return weights


def normalise(weights: np.ndarray) -> np.ndarray:
    """Turn weights into probabilities. All zeros state no preference, and so are uniform."""
    largest = weights.max()
    scaled = weights.astype(np.float64) / largest if largest > 0 else np.ones(len(weights))
    return scaled / scaled.sum()


def ms_indicator(counts: np.ndarray, probabilities: np.ndarray) -> float:
    """Compute eq. 3: the log-probability of drawing these `counts` by multinomial sampling."""
    drawn = counts > 0
    hits = counts[drawn]
    # Top-k can take a row of weight zero; the floor keeps the reward finite.
    log_probabilities = np.log(np.maximum(probabilities[drawn], np.finfo(np.float64).tiny))
    return min(0.0, float(gammaln(hits.sum() + 1) - gammaln(hits + 1).sum() + hits @ log_probabilities))


def draw_query(weights: np.ndarray, size: int, rng: np.random.Generator, sampling: str = "multinomial") -> Query:
    """Draw `size` times with replacement, and replace each duplicate by the most probable row not yet picked."""
    probabilities = normalise(weights)
    shuffled = rng.permutation(len(weights))  # breaks ties at random
    ranked = shuffled[np.argsort(-weights[shuffled], kind="stable")]
    if sampling == "top_k" or np.count_nonzero(weights) == size:
        # The outcome is certain, so each row counts once, and the indicator follows from the action alone.
        counts = np.bincount(ranked[:size], minlength=len(weights))
    else:
        counts = np.bincount(rng.choice(len(weights), size, p=probabilities), minlength=len(weights))
    drawn = counts[ranked] > 0
    positions = np.concatenate([ranked[drawn], ranked[~drawn][: size - drawn.sum()]])
    return Query(positions, ms_indicator(counts, probabilities))


def check_initial_labels(choice: object, pool_size: int, shots: object = None) -> int | np.ndarray:
    """Check the `initial_labels` keyword, and return it as a count or as distinct rows of the bank."""
    rows = np.asarray(choice)
    if rows.ndim > 1 or (rows.size and rows.dtype.kind not in "iu"):
        raise InputError(f"initial_labels must be a count or a list of bank rows, not {choice!r}.")
    count = len(rows) if rows.ndim else int(rows)
    if count and shots is not None:
        raise InputError("Give `initial_labels` or `shots`, not both.")
    if not 0 <= count < pool_size:
        raise InputError(f"initial_labels asks for {count} labels. It may be 0 to {pool_size - 1}, to leave a choice.")
    if rows.ndim and (len(np.unique(rows)) < count or ((rows < 0) | (rows >= pool_size)).any()):
        raise InputError(f"The rows in initial_labels must be distinct, and from 0 to {pool_size - 1}.")
    return rows.astype(np.int64) if rows.ndim else count
