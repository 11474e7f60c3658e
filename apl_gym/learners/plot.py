"""PLOT (Chen et al. 2023): several prompts for each class, matched with an image's places by optimal transport."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize
from torch.utils.checkpoint import checkpoint
from typing_extensions import override

from apl_gym.backbones.base import LOCAL_GRID
from apl_gym.config.env_settings import EnvSettings
from apl_gym.config.learner_settings import Combine
from apl_gym.core.classes import Classes
from apl_gym.core.learner import Head, TextHead
from apl_gym.core.pool import Pool
from apl_gym.learners.coop import PUBLISHED_LENGTH, CoOp
from apl_gym.learners.gradient import schedule_length
from apl_gym.utils.devices import dot_rows
from apl_gym.utils.timing import work_seconds

_BLOCK_COSINES = 1 << 21  # that are matched at once
_KEPT_COSINES = 1 << 27  # beyond this, plans are computed again in the backward pass
_TRIAL_IMAGES = 16


@torch.no_grad()
def transport_plan(cosines: Tensor, epsilon: float, iterations: int, tolerance: float) -> Tensor:
    """Return Sinkhorn's plans `(…, M, N)` for the costs 1 − `cosines`, with uniform marginals.

    Each problem stops on its own, so that an image's plan does not depend on the others in its batch.
    """
    kernel = ((cosines - 1) / epsilon).exp()
    n_places, n_prompts = kernel.shape[-2:]
    by_place, by_prompt = torch.ones_like(kernel[..., :1]), torch.ones_like(kernel[..., :1, :])
    is_moving = torch.ones_like(kernel[..., :1, :1], dtype=torch.bool)
    for _ in range(iterations):
        moved = torch.where(is_moving, 1 / (n_places * (kernel * by_prompt).sum(dim=-1, keepdim=True)), by_place)
        by_prompt = 1 / (n_prompts * (kernel * moved).sum(dim=-2, keepdim=True))
        is_moving = (moved - by_place).abs().mean(dim=-2, keepdim=True) >= tolerance
        by_place = moved
        if not is_moving.any():
            break
    return by_place * kernel * by_prompt


@dataclass(frozen=True, kw_only=True, eq=False)
class TransportHead(Head):
    """PLOT's classifier: a logit is the scale times the cosines of places and prompts, weighted by their plan.

    Attributes:
        prompts: Each class's N unit text embeddings, shape `(K, N, D)`.
        scale: The logit scale.
    """

    kind = "transport"
    reads = "local_features"
    prompts: Tensor
    scale: float
    epsilon: float
    iterations: int
    tolerance: float

    @override
    def logits(self, features: Tensor) -> Tensor:
        places = features[:, 1:]
        per_image = places.shape[1] * self.prompts.shape[:2].numel()
        blocks = places.split(max(1, _BLOCK_COSINES // per_image))
        if self.prompts.requires_grad and torch.is_grad_enabled() and len(places) * per_image > _KEPT_COSINES:
            return torch.cat([checkpoint(self._block, block, use_reentrant=False) for block in blocks])
        return torch.cat([self._block(block) for block in blocks])

    def _block(self, places: Tensor) -> Tensor:
        flat = dot_rows(places, self.prompts.flatten(0, 1))
        cosines = flat.unflatten(2, self.prompts.shape[:2]).transpose(1, 2)  # (images, K, M, N)
        plan = transport_plan(cosines, self.epsilon, self.iterations, self.tolerance)
        return self.scale * (plan * cosines).sum(dim=(2, 3))


class PLOT(CoOp):
    """Trains a `TransportHead`. Its class embeddings do not classify on their own, so `prompts` stays None."""

    reads = "local_features"
    _contexts: Tensor | None = None  # (N, vectors, width)
    _head: TransportHead | None = None

    def __init__(self, classes: Classes, settings: EnvSettings) -> None:
        # A prompt must be one point, so a class's descriptions can only be averaged.
        combine: Combine = "ae" if settings.prompt.combine == "ae" else "as"
        super().__init__(classes, replace(settings.prompt, combine=combine), PUBLISHED_LENGTH)
        self._plot = settings.plot

    @classmethod
    def default_settings(cls, preset: str) -> dict[str, Any]:
        """Return the settings of the PLOT paper. On validation data, the `fast` schedule needed more steps."""
        steps = {} if preset == "paper" else {"steps": 100}
        return {"prompt": {"context": "shared", "anchor": 0.0, "epochs": 50, "batch_size": 128, **steps}}

    @override
    def reset(self, pool: Pool, rng: np.random.Generator) -> None:
        super().reset(pool, rng)
        self._contexts = self._head = None

    def head_of(self, contexts: Tensor) -> TransportHead:
        """Return the classifier for some contexts `(N, vectors, width)`, in one pass through the text encoder."""
        prompts = torch.stack([each.weights for each in self.layout.classifiers(contexts)], dim=1)
        return TransportHead(
            prompts=normalize(prompts, dim=-1),
            scale=self.layout.logit_scale,
            epsilon=self._plot.epsilon,
            iterations=self._plot.iterations,
            tolerance=self._plot.tolerance,
        )

    @override
    def fit(self, ids: np.ndarray, targets: Tensor, weights: Tensor) -> None:
        if self._contexts is not None and self.settings.schedule == "fast":
            contexts = self._contexts.clone()
        else:
            contexts = self.first_contexts(self._plot.prompts)
        self.descend([contexts], lambda: self.head_of(contexts).logits, ids, targets, weights)
        self._keep(contexts.detach())

    def _keep(self, contexts: Tensor) -> None:
        self._contexts, self._head = contexts, self.head_of(contexts)

    @override
    def logits(self, features: Tensor) -> Tensor:
        return self._head.logits(features) if self._head else super().logits(features[:, 0])

    @override
    def head(self) -> Head:
        return self._head or TextHead.of(self.pool.classes.zero_shot)

    @override
    def snapshot(self) -> dict[str, Tensor] | None:
        return None if self._contexts is None else {"contexts": self._contexts} | self._snapshot_clean_probabilities()

    @override
    def restore(self, snapshot: Mapping[str, Tensor]) -> None:
        self._keep(snapshot["contexts"].to(self.pool.device))
        self._restore_clean_probabilities(snapshot)

    @override
    def text_passes(self, examples: int) -> int:
        return self._plot.prompts * super().text_passes(examples)

    @override
    def estimate_seconds(self, fit_sizes: Sequence[int], *, scored: int, train_views: int) -> list[float] | None:
        """Add the matching of places and prompts, which outweighs the text encoder where there are many classes."""
        of_texts = super().estimate_seconds(fit_sizes, scored=scored, train_views=train_views) or []
        judged = self.objective.estimates_clean_labels * (1 + train_views * (self.settings.schedule == "paper"))
        images = [schedule_length(self.settings, size)[0] * size * (1 + judged) + scored for size in fit_sizes]
        per_image = self._seconds_per_image()
        return [seconds + count * per_image for seconds, count in zip(of_texts, images, strict=True)]

    def _seconds_per_image(self) -> float:
        rng = np.random.default_rng(0)
        head = self.head_of(torch.stack([self.first_context(rng) for _ in range(self._plot.prompts)]))
        shape = (_TRIAL_IMAGES, 1 + LOCAL_GRID**2, self.pool.dim)
        images = normalize(head.prompts.new_tensor(rng.normal(size=shape)), dim=-1)
        return min(work_seconds(lambda: head.logits(images).sum().item())[0] for _ in range(2)) / _TRIAL_IMAGES
