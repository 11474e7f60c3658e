"""JoAPR's joint adaptive partition of labels into clean and noisy ones (Algorithm 1, lines 3–6)."""

import math
from collections import deque
from typing import NamedTuple

import numpy as np
from scipy.special import expit

_EPOCHS_AVERAGED = 5
_DENSITY_RATIO = 2
_EM_STEPS, _ADDED_VARIANCE = 10, 5e-4
_LEAST_SPREAD = 1e-6  # below it, scores differ by rounding alone


class Split(NamedTuple):
    """The outcome of a partition, for each of the m labels."""

    posterior: np.ndarray  # w, of the lower Gaussian
    is_clean: np.ndarray


class Partition:
    """Splits the labels once an epoch, from their losses ℓ averaged over the last five epochs.

    Args:
        weights: Each example's weight, shape `(m,)`.

    Attributes:
        theta_2: The threshold θ₂ on the posterior, which each split adapts.
    """

    def __init__(self, weights: np.ndarray) -> None:
        self.theta_2 = 0.5
        self._weights = weights
        self._history: deque[np.ndarray] = deque(maxlen=_EPOCHS_AVERAGED)

    def split(self, scores: np.ndarray) -> Split:
        """Partition the labels: one is clean if ℓ < θ₁ or w > θ₂. If all scores are alike, all are clean.

        Args:
            scores: This epoch's loss of each label, shape `(m,)`.

        Returns:
            Each label's posterior w, and whether it is clean.
        """
        spread = np.ptp(scores)
        self._history.append((scores - scores.min()) / spread if spread > _LEAST_SPREAD else np.zeros_like(scores))
        averaged = np.mean(self._history, axis=0)
        if not np.ptp(averaged) > _LEAST_SPREAD:
            return Split(np.ones(len(scores)), np.ones(len(scores), bool))
        gaussians = fit_gaussians(averaged, self._weights)
        clamped = gaussians.clamp_at_turning_point(averaged)
        posterior = gaussians.posterior(clamped)
        is_below_theta_1 = gaussians.log_ratio(clamped) > math.log(_DENSITY_RATIO)
        is_clean = is_below_theta_1 | (posterior > self.theta_2)
        self.theta_2 = float(np.average(posterior <= self.theta_2, weights=self._weights))
        return Split(posterior, is_clean)


class Gaussians(NamedTuple):
    """A mixture of two one-dimensional Gaussians. Each field has two entries, the lower Gaussian first."""

    shares: np.ndarray
    means: np.ndarray
    variances: np.ndarray

    def log_ratio(self, values: np.ndarray) -> np.ndarray:
        """Return the log of the lower Gaussian's density over the higher one's."""
        log_densities = -((values[:, None] - self.means) ** 2 / self.variances + np.log(self.variances)) / 2
        return log_densities[:, 0] - log_densities[:, 1]

    def posterior(self, values: np.ndarray) -> np.ndarray:
        """Return the probability that each value comes from the lower Gaussian."""
        return expit(self.log_ratio(values) + math.log(self.shares[0] / self.shares[1]))

    def clamp_at_turning_point(self, values: np.ndarray) -> np.ndarray:
        """Clamp values so that a higher loss never looks cleaner: the wider Gaussian would win in both tails."""
        curvature = 1 / self.variances[0] - 1 / self.variances[1]
        if curvature == 0:
            return values
        turn = (self.means[0] / self.variances[0] - self.means[1] / self.variances[1]) / curvature
        return np.maximum(values, turn) if curvature > 0 else np.minimum(values, turn)


def fit_gaussians(values: np.ndarray, weights: np.ndarray, steps: int = _EM_STEPS) -> Gaussians:
    """Fit two Gaussians by EM, from a split at the mean. scikit-learn's mixture takes no weights.

    Args:
        values: Shape `(m,)`.
        weights: Shape `(m,)`.
        steps: The number of EM steps.

    Returns:
        The mixture.
    """
    lower = (values <= np.average(values, weights=weights)).astype(float)
    for _ in range(steps):
        mass = np.stack([lower, 1 - lower]) * weights + 1e-12
        sizes = mass.sum(axis=1)
        means = mass @ values / sizes
        variances = (mass * (values - means[:, None]) ** 2).sum(axis=1) / sizes + _ADDED_VARIANCE
        order = means.argsort()
        gaussians = Gaussians(sizes[order] / sizes.sum(), means[order], variances[order])
        lower = gaussians.posterior(values)
    return gaussians
