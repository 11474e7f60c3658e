"""Trained classifiers as plain tensors: what is left of a learner when its pool is taken away.

What the environment asks of a learner.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from typing import Any, ClassVar, Self

import numpy as np
from torch import Tensor
from torch.nn.functional import normalize

from apl_gym.backbones.base import Backbone
from apl_gym.core.classes import TextClassifier, text_logits
from apl_gym.core.pool import Pool
from apl_gym.errors import InputError
from apl_gym.utils.devices import dot_rows

SHORTEST = 1e-2  # a feature this near the pool's mean has no reliable direction


class Head(ABC):
    """A new kind is a subclass, and a line in `apl_gym.learners.HEADS`."""

    kind: ClassVar[str]

    @abstractmethod
    def logits(self, features: Tensor) -> Tensor:
        """(n, K) for unit embeddings (n, D)."""

    def stored(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """Its tensors, and facts that JSON can hold. By default, a dataclass's fields."""
        values = {field.name: getattr(self, field.name) for field in fields(self)}  # type: ignore[arg-type]
        tensors = {name: value for name, value in values.items() if isinstance(value, Tensor)}
        return tensors, {name: value for name, value in values.items() if name not in tensors}

    @classmethod
    def restored(
        cls, tensors: Mapping[str, Tensor], facts: Mapping[str, Any], backbone: Callable[[], Backbone]
    ) -> Self:
        """From what `stored` gave. `backbone` loads the model, for a head that needs the text tower."""
        return cls(**tensors, **facts)


@dataclass(frozen=True, kw_only=True, eq=False)
class TextHead(Head):
    """Class embeddings, from the template or from learned prompts."""

    kind = "text"
    weights: Tensor
    log_shares: Tensor | None = None

    @classmethod
    def of(cls, classifier: TextClassifier) -> Self:
        return cls(weights=classifier.weights.detach(), log_shares=classifier.log_shares)

    def logits(self, features: Tensor) -> Tensor:
        return text_logits(features, self.weights, self.log_shares)


@dataclass(frozen=True, kw_only=True, eq=False)
class LinearHead(Head):
    """With x = unit(f − mean) and zero-shot logits z: x·coefficients + bias + a·softmax(z − favour) + c·z."""

    kind = "linear"
    weights: Tensor  # of the zero-shot classifier, as in `TextHead`
    log_shares: Tensor | None = None
    mean: Tensor  # (D,)
    coefficients: Tensor  # (K, D)
    bias: Tensor  # (K,)
    probability_weight: float = 0.0  # a
    logit_weight: float = 0.0  # c
    favour: Tensor | None = None  # (K,); only in classifiers that were exported with one

    def logits(self, features: Tensor) -> Tensor:
        zero_shot = text_logits(features, self.weights, self.log_shares)
        guess = (zero_shot if self.favour is None else zero_shot - self.favour).softmax(dim=-1)
        linear = dot_rows(normalize(features - self.mean, dim=-1, eps=SHORTEST), self.coefficients)
        return linear + self.bias + self.probability_weight * guess + self.logit_weight * zero_shot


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
