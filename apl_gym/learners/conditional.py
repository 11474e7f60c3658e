"""CoCoOp's classifier: prompts whose context is shifted by a small network of the image's embedding."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torch.nn.functional import linear
from torch.utils.checkpoint import checkpoint

from apl_gym.backbones.base import Backbone
from apl_gym.errors import InputError
from apl_gym.heads import Head
from apl_gym.learners.layout import Layout
from apl_gym.learners.prompts import Prompts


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
