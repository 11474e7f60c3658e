"""The two ways to train. Each lowers `loss(features, examples)` by changing the tensors `context` in place."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from apl_gym.training.settings import ScheduleSettings

Loss = Callable[[Tensor, Tensor], Tensor]
Trained = Tensor | Sequence[Tensor]

_WARM_UP_RATE, _MOMENTUM, _WEIGHT_DECAY = 1e-5, 0.9, 5e-4


def train_fast(context: Trained, loss: Loss, features: Tensor, settings: ScheduleSettings) -> None:
    """A text pass costs the same for 32 images as for all, so take a few Adam steps on all."""
    optimiser = torch.optim.Adam(_listed(context), settings.learning_rate, settings.betas)
    examples = torch.arange(len(features), device=features.device)
    for step in range(settings.steps):
        _descend(optimiser, loss(features, examples), _cosine(settings.learning_rate, step / settings.steps))


def train_paper(
    context: Trained, loss: Loss, views: Tensor, settings: ScheduleSettings, rng: np.random.Generator
) -> None:
    """CoOp's SGD, in which each example is one of its views (m, L, D)."""
    optimiser = torch.optim.SGD(
        _listed(context), settings.learning_rate, momentum=_MOMENTUM, weight_decay=_WEIGHT_DECAY
    )
    count, n_views = views.shape[:2]
    for epoch in range(settings.epochs):
        # CoOp's cosine waits for the warm-up, so the second epoch has the full rate.
        rate = _cosine(settings.learning_rate, (epoch - 1) / settings.epochs) if epoch else _WARM_UP_RATE
        order = torch.as_tensor(rng.permutation(count), device=views.device)
        chosen = torch.as_tensor(rng.integers(n_views, size=count), device=views.device)
        for examples in order.split(settings.batch_size)[: paper_batches(count, settings.batch_size)]:
            _descend(optimiser, loss(views[examples, chosen[examples]], examples), rate)


def paper_batches(count: int, batch_size: int) -> int:
    """A short last batch is dropped, unless it is the only one."""
    return max(1, count // batch_size)


def extent(settings: ScheduleSettings, count: int) -> tuple[int, int]:
    """Epochs in a round with `count` examples, and steps in an epoch."""
    if settings.schedule == "fast":
        return settings.steps, 1
    return settings.epochs, paper_batches(count, settings.batch_size)


def _listed(context: Trained) -> list[Tensor]:
    return [context] if isinstance(context, Tensor) else list(context)


def _cosine(peak: float, progress: float) -> float:
    return peak * (1 + math.cos(math.pi * progress)) / 2


def _descend(optimiser: torch.optim.Optimizer, loss: Tensor, rate: float) -> None:
    optimiser.param_groups[0]["lr"] = rate
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()
