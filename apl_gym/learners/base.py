"""What the environment asks of a learner."""

from abc import ABC, abstractmethod

import numpy as np
from torch import Tensor

from apl_gym.pool import Pool


class Learner(ABC):
    """A classifier of embeddings, trained anew each round. It is shown the pool's features, never its labels."""

    pool: Pool
    rng: np.random.Generator

    def reset(self, pool: Pool, rng: np.random.Generator) -> None:
        """Begin an episode: forget all training. Every random choice must come from `rng`."""
        self.pool = pool
        self.rng = rng

    @abstractmethod
    def fit(self, ids: np.ndarray, targets: Tensor, weights: Tensor) -> None:
        """Train on all the examples so far: pool ids (m,), class probabilities (m, K) and weights (m,)."""

    @abstractmethod
    def logits(self, features: Tensor) -> Tensor:
        """(n, K) for unit embeddings (n, D). Before an episode's first `fit`, the zero-shot classifier stands in."""

    def logits_given(self, features: Tensor, zero_shot: Tensor) -> Tensor:
        """The same as `logits`. Override it to save computing the zero-shot probabilities (n, K), which are at hand."""
        return self.logits(features)
