"""CoCoOp's classifier: prompts whose context is shifted by a small network of the image's embedding.

CoCoOp (Zhou et al. 2022): CoOp, with a context that depends on the image.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import linear
from torch.utils.checkpoint import checkpoint

from apl_gym.backbones.base import Backbone
from apl_gym.core.learner import Head, TextHead
from apl_gym.core.pool import Pool
from apl_gym.errors import InputError
from apl_gym.learners.coop import FORWARD_ONLY, CoOp
from apl_gym.learners.gradient import extent
from apl_gym.learners.prompts import Layout, Prompts


class Parameters(NamedTuple):
    context: Tensor  # (vectors, width)
    hidden_weight: Tensor  # (hidden, D)
    hidden_bias: Tensor
    shift_weight: Tensor  # (width, hidden)
    shift_bias: Tensor

    def contexts(self, features: Tensor) -> Tensor:
        """(n, vectors, width): each image moves all the vectors alike."""
        hidden = linear(features, self.hidden_weight, self.hidden_bias).relu()
        return self.context + linear(hidden, self.shift_weight, self.shift_bias)[:, None]


@dataclass(frozen=True, eq=False)
class ConditionalHead(Head):
    """Every image needs its own pass through the text tower, for every class."""

    kind = "conditional"
    layout: Layout
    parameters: Parameters

    def logits(self, features: Tensor) -> Tensor:
        """Only one block of images has its activations in memory at a time, also in the backward pass."""
        if not len(features):
            return features.new_zeros(0, len(self.layout.class_names))
        blocks = features.to(self.parameters.context.device).split(self.layout.contexts_at_once)
        if len(blocks) > 1 and torch.is_grad_enabled() and self.parameters.context.requires_grad:
            parts = [checkpoint(self._block, block, use_reentrant=False, preserve_rng_state=False) for block in blocks]
        else:
            parts = [self._block(block) for block in blocks]
        return torch.cat(parts).to(features.device)

    def _block(self, features: Tensor) -> Tensor:
        classifiers = self.layout.classifiers(self.parameters.contexts(features))
        return torch.cat([each.logits(image) for each, image in zip(classifiers, features.split(1), strict=True)])

    def stored(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        check = self.layout.classifier(self.parameters.context).weights[0]
        return {**self.parameters._asdict(), "check": check}, self.layout.saved()

    @classmethod
    def restored(
        cls, tensors: Mapping[str, Tensor], facts: Mapping[str, Any], backbone: Callable[[], Backbone]
    ) -> Self:
        model = backbone()
        layout = Layout(backbone=model, **facts)
        parameters = Parameters(*(tensors[name].to(model.device) for name in Parameters._fields))
        check = tensors["check"]
        if not (layout.can_take(parameters.context, len(check)) and Prompts(layout, parameters.context).gives(check)):
            raise InputError(f"These conditional prompts were learned with another model than {model.name!r}.")
        return cls(layout, parameters)


_REDUCTION = 16


class CoCoOp(CoOp):
    """No fixed class embeddings come of it, so `prompts` stays None. `head()` is the trained classifier."""

    _head: ConditionalHead | None = None

    @classmethod
    def default_settings(cls, preset: str) -> dict[str, Any]:
        """Return the settings of the CoCoOp paper."""
        return {"prompt": {"context": "shared", "start": "a photo of a {}.", "epochs": 10, "batch_size": 1}}

    def reset(self, pool: Pool, rng: np.random.Generator) -> None:
        super().reset(pool, rng)
        self._head = None

    def first_parameters(self, rng: np.random.Generator) -> Parameters:
        """The last layer is zero, so that training starts from the template's own classifier."""
        context, dim = self.first_context(rng), self.layout.backbone.dim
        hidden, width = max(1, dim // _REDUCTION), context.shape[1]
        weight, bias = (
            context.new_tensor(rng.uniform(-1, 1, shape) / math.sqrt(dim)) for shape in ((hidden, dim), (hidden,))
        )
        return Parameters(context, weight, bias, context.new_zeros(width, hidden), context.new_zeros(width))

    def fit(self, ids: np.ndarray, targets: Tensor, weights: Tensor) -> None:
        if self._head and self.settings.schedule == "fast":
            parameters = Parameters(*(tensor.clone() for tensor in self._head.parameters))
        else:
            parameters = self.first_parameters(self.rng)
        self.descend(parameters, lambda: ConditionalHead(self.layout, parameters).logits, ids, targets, weights)
        self._head = ConditionalHead(self.layout, Parameters(*(tensor.detach() for tensor in parameters)))

    def logits(self, features: Tensor) -> Tensor:
        return self.head().logits(features)

    def head(self) -> Head:
        return self._head or TextHead.of(self.pool.classes.zero_shot)

    def snapshot(self) -> dict[str, Tensor] | None:
        return self._head.parameters._asdict() | self._saved_judgement() if self._head else None

    def restore(self, snapshot: Mapping[str, Tensor]) -> None:
        parameters = Parameters(*(snapshot[name].to(self.pool.device) for name in Parameters._fields))
        self._head = ConditionalHead(self.layout, parameters)
        self._restore_judgement(snapshot)

    def text_passes(self, examples: int) -> int:
        """One for each image in each step; half as much again where a batch's activations are computed twice."""
        is_fast = self.settings.schedule == "fast"
        epochs, batches = extent(self.settings, examples)
        batch = examples if is_fast else min(examples, self.settings.batch_size)
        passes = batches * batch * (1 + FORWARD_ONLY * (batch > self.layout.contexts_at_once))
        return math.ceil(epochs * passes)

    def judging_passes(self, examples: int, views: int) -> float:
        epochs, _ = extent(self.settings, examples)
        images = examples * (1 + views * (self.settings.schedule == "paper"))
        return epochs * self.scoring_passes(images) if self.objective.judges_labels else 0.0

    def scoring_passes(self, images: int) -> float:
        return FORWARD_ONLY * images
