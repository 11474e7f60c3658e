"""CoCoOp (Zhou et al. 2022): CoOp, with a context that depends on the image."""

import math
from collections.abc import Mapping

import numpy as np
from torch import Tensor

from apl_gym.heads import Head, TextHead
from apl_gym.learners import schedules
from apl_gym.learners.conditional import ConditionalHead, Parameters
from apl_gym.learners.coop import FORWARD_ONLY, CoOp
from apl_gym.pool import Pool

_REDUCTION = 16


class CoCoOp(CoOp):
    """No fixed class embeddings come of it, so `prompts` stays None. `head()` is the trained classifier."""

    _head: ConditionalHead | None = None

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
        epochs, batches = schedules.extent(self.settings, examples)
        batch = examples if is_fast else min(examples, self.settings.batch_size)
        passes = batches * batch * (1 + FORWARD_ONLY * (batch > self.layout.contexts_at_once))
        return math.ceil(epochs * passes)

    def judging_passes(self, examples: int, views: int) -> float:
        epochs, _ = schedules.extent(self.settings, examples)
        images = examples * (1 + views * (self.settings.schedule == "paper"))
        return epochs * self.scoring_passes(images) if self.objective.judges_labels else 0.0

    def scoring_passes(self, images: int) -> float:
        return FORWARD_ONLY * images
