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


class Gaussians(NamedTuple):
    """Two of them, the lower first."""

    shares: np.ndarray
    means: np.ndarray
    variances: np.ndarray

    def log_ratio(self, values: np.ndarray) -> np.ndarray:
        """Of the lower one's density to the higher one's."""
        log_densities = -((values[:, None] - self.means) ** 2 / self.variances + np.log(self.variances)) / 2
        return log_densities[:, 0] - log_densities[:, 1]

    def posterior(self, values: np.ndarray) -> np.ndarray:
        """Of the lower one."""
        return expit(self.log_ratio(values) + math.log(self.shares[0] / self.shares[1]))

    def before_the_turn(self, values: np.ndarray) -> np.ndarray:
        """The wider Gaussian wins in both tails. Held at the turning point, a higher loss never looks cleaner."""
        curvature = 1 / self.variances[0] - 1 / self.variances[1]
        if curvature == 0:
            return values
        turn = (self.means[0] / self.variances[0] - self.means[1] / self.variances[1]) / curvature
        return np.maximum(values, turn) if curvature > 0 else np.minimum(values, turn)


def fit_gaussians(values: np.ndarray, weights: np.ndarray, steps: int = _EM_STEPS) -> Gaussians:
    """EM from a split at the mean. scikit-learn's mixture takes no weights."""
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


class Split(NamedTuple):
    posterior: np.ndarray  # w, of the lower Gaussian
    is_clean: np.ndarray


class Partition:
    """Remembers the last epochs' scores, and θ₂."""

    def __init__(self, weights: np.ndarray) -> None:
        self.theta_2 = 0.5
        self._weights = weights
        self._history: deque[np.ndarray] = deque(maxlen=_EPOCHS_AVERAGED)

    def split(self, scores: np.ndarray) -> Split:
        """A label is clean if ℓ < θ₁ or w > θ₂. Where all scores are alike, all are clean."""
        spread = np.ptp(scores)
        self._history.append((scores - scores.min()) / spread if spread > _LEAST_SPREAD else np.zeros_like(scores))
        averaged = np.mean(self._history, axis=0)
        if not np.ptp(averaged) > _LEAST_SPREAD:
            return Split(np.ones(len(scores)), np.ones(len(scores), bool))
        gaussians = fit_gaussians(averaged, self._weights)
        held = gaussians.before_the_turn(averaged)
        posterior = gaussians.posterior(held)
        is_below_theta_1 = gaussians.log_ratio(held) > math.log(_DENSITY_RATIO)
        is_clean = is_below_theta_1 | (posterior > self.theta_2)
        self.theta_2 = float(np.average(posterior <= self.theta_2, weights=self._weights))
        return Split(posterior, is_clean)
