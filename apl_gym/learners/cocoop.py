"""CoCoOp (Zhou et al. 2022): CoOp with a context that a small network shifts for each image."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import linear
from torch.utils.checkpoint import checkpoint
from typing_extensions import override

from apl_gym.backbones.base import Backbone
from apl_gym.core.learner import Head, TextHead
from apl_gym.core.pool import Pool
from apl_gym.errors import InputError
from apl_gym.learners.coop import FORWARD_COST, CoOp
from apl_gym.learners.gradient import schedule_length
from apl_gym.learners.prompts import PromptLayout

_REDUCTION = 16  # the embedding's width over the hidden layer's


class CoCoOpParameters(NamedTuple):
    """The context, and the two layers of the network that shifts it."""

    context: Tensor  # (vectors, width)
    hidden_weight: Tensor  # (hidden, D)
    hidden_bias: Tensor
    shift_weight: Tensor  # (width, hidden)
    shift_bias: Tensor

    def contexts(self, features: Tensor) -> Tensor:
        """Return a context for each image, shape `(n, vectors, width)`. An image shifts all the vectors alike."""
        hidden = linear(features, self.hidden_weight, self.hidden_bias).relu()
        return self.context + linear(hidden, self.shift_weight, self.shift_bias)[:, None]


@dataclass(frozen=True, eq=False)
class ConditionalHead(Head):
    """CoCoOp's classifier. Every image needs its own pass through the text encoder, for every class."""

    kind = "conditional"
    layout: PromptLayout
    parameters: CoCoOpParameters

    def logits(self, features: Tensor) -> Tensor:
        """Classify embeddings a block at a time, so that memory stays bounded, also in the backward pass."""
        if not len(features):
            return features.new_zeros(0, len(self.layout.class_names))
        blocks = features.to(self.parameters.context.device).split(self.layout.contexts_per_pass)
        if len(blocks) > 1 and torch.is_grad_enabled() and self.parameters.context.requires_grad:
            parts = [checkpoint(self._block, block, use_reentrant=False, preserve_rng_state=False) for block in blocks]
        else:
            parts = [self._block(block) for block in blocks]
        return torch.cat(parts).to(features.device)

    def _block(self, features: Tensor) -> Tensor:
        classifiers = self.layout.classifiers(self.parameters.contexts(features))
        return torch.cat([each.logits(image) for each, image in zip(classifiers, features.split(1), strict=True)])

    @override
    def to_tensors(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        check = self.layout.classifier(self.parameters.context).weights[0]
        return {**self.parameters._asdict(), "check": check}, self.layout.to_metadata()

    @classmethod
    @override
    def from_tensors(
        cls, tensors: Mapping[str, Tensor], metadata: Mapping[str, Any], backbone: Callable[[], Backbone]
    ) -> Self:
        model = backbone()
        layout = PromptLayout(backbone=model, **metadata)
        parameters = CoCoOpParameters(*(tensors[name].to(model.device) for name in CoCoOpParameters._fields))
        if not layout.reproduces(parameters.context, tensors["check"]):
            raise InputError(f"These conditional prompts were learned with another model than {model.name!r}.")
        return cls(layout, parameters)


class CoCoOp(CoOp):
    """Trains a `ConditionalHead`. It has no fixed class embeddings, so `prompts` stays None: export `head()`."""

    _head: ConditionalHead | None = None

    @classmethod
    def default_settings(cls, preset: str) -> dict[str, Any]:
        """Return the settings of the CoCoOp paper."""
        return {"prompt": {"context": "shared", "start": "a photo of a {}.", "epochs": 10, "batch_size": 1}}

    @override
    def reset(self, pool: Pool, rng: np.random.Generator) -> None:
        super().reset(pool, rng)
        self._head = None

    def first_parameters(self, rng: np.random.Generator) -> CoCoOpParameters:
        """Return untrained parameters. The last layer is zero, so training starts from the template's classifier."""
        context, dim = self.first_context(rng), self.layout.backbone.dim
        hidden, width = max(1, dim // _REDUCTION), context.shape[1]
        weight, bias = (
            context.new_tensor(rng.uniform(-1, 1, shape) / math.sqrt(dim)) for shape in ((hidden, dim), (hidden,))
        )
        return CoCoOpParameters(context, weight, bias, context.new_zeros(width, hidden), context.new_zeros(width))

    @override
    def fit(self, ids: np.ndarray, targets: Tensor, weights: Tensor) -> None:
        if self._head and self.settings.schedule == "fast":
            parameters = CoCoOpParameters(*(tensor.clone() for tensor in self._head.parameters))
        else:
            parameters = self.first_parameters(self.rng)
        self.descend(parameters, lambda: ConditionalHead(self.layout, parameters).logits, ids, targets, weights)
        self._head = ConditionalHead(self.layout, CoCoOpParameters(*(tensor.detach() for tensor in parameters)))

    @override
    def logits(self, features: Tensor) -> Tensor:
        return self.head().logits(features)

    @override
    def head(self) -> Head:
        return self._head or TextHead.of(self.pool.classes.zero_shot)

    @override
    def snapshot(self) -> dict[str, Tensor] | None:
        return self._head.parameters._asdict() | self._snapshot_clean_probabilities() if self._head else None

    @override
    def restore(self, snapshot: Mapping[str, Tensor]) -> None:
        parameters = CoCoOpParameters(*(snapshot[name].to(self.pool.device) for name in CoCoOpParameters._fields))
        self._head = ConditionalHead(self.layout, parameters)
        self._restore_clean_probabilities(snapshot)

    def text_passes(self, examples: int) -> int:
        """Count a pass for each image in each step, and half as many again if activations are recomputed."""
        is_fast = self.settings.schedule == "fast"
        epochs, batches = schedule_length(self.settings, examples)
        batch = examples if is_fast else min(examples, self.settings.batch_size)
        passes = batches * batch * (1 + FORWARD_COST * (batch > self.layout.contexts_per_pass))
        return math.ceil(epochs * passes)

    @override
    def judging_passes(self, examples: int, views: int) -> float:
        epochs, _ = schedule_length(self.settings, examples)
        images = examples * (1 + views * (self.settings.schedule == "paper"))
        return epochs * self.scoring_passes(images) if self.objective.estimates_clean_labels else 0.0

    @override
    def scoring_passes(self, images: int) -> float:
        return FORWARD_COST * images
