"""Trained classifiers as plain tensors: what is left of a learner when its pool is taken away."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from typing import Any, ClassVar, Self

from torch import Tensor
from torch.nn.functional import normalize

from apl_gym.backbones.base import Backbone
from apl_gym.classifier import TextClassifier, text_logits
from apl_gym.hardware import dot_rows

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
