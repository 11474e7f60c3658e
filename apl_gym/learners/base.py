"""What the environment asks of a learner."""

from abc import ABC, abstractmethod
from collections.abc import Mapping

import numpy as np
from torch import Tensor

from apl_gym.errors import InputError
from apl_gym.heads import Head
from apl_gym.pool import Pool


class Learner(ABC):
    """A classifier of embeddings, trained anew each round. It is shown the pool's features, never its labels."""

    pool: Pool
    rng: np.random.Generator
    takes_pseudo_labels: bool = True
    """False for a learner that makes its own use of the unlabelled pool. Self-training is then skipped."""
    needs_labels: bool = True
    """False for a learner that can be fitted to no examples. With `shots=0` it then is, at reset."""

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

    def head(self) -> Head:
        """The classifier as it stands, without the pool, for export."""
        raise InputError(f"{type(self).__name__} cannot be exported: it needs a `head` method.")

    def snapshot(self) -> dict[str, Tensor] | None:
        """All that `fit` has changed, but for `rng`, so that a slow run can resume. None: just fit again."""
        return None

    def restore(self, snapshot: Mapping[str, Tensor]) -> None:
        """After `reset`, take up what `snapshot` gave."""
        raise NotImplementedError
