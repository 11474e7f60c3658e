"""The row-wise network that the actor and both critics are made of.

The vectorised critics: a value for each row. A Q-critic reads the state once, and gives a function of the scores.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from apl_agents.base import as_tensor, dot_columns
from apl_agents.psp.settings import PSPSettings
from apl_gym.core.state import Task
from apl_gym.utils.devices import dot_rows

BLOCK_ROWS = 2048


@dataclass(frozen=True, eq=False)
class Rows:
    """Eq. 2's state as factors: row i is `outer(residuals[i], features[i])`."""

    residuals: Tensor  # (n, K)
    features: Tensor  # (n, D)

    @classmethod
    def of(cls, state: Any, device: str) -> Self:
        return cls(as_tensor(state.residuals, device), as_tensor(state.features, device))

    def blocks(self) -> list["Rows"]:
        """Parts whose activations fit a processor's cache. A GPU is faster with all the rows at once."""
        size = BLOCK_ROWS if self.features.is_cpu else len(self.features)
        return list(map(Rows, self.residuals.split(size), self.features.split(size)))


def uniform(rng: np.random.Generator, bound: float, *shape: int) -> nn.Parameter:
    """Drawn from `rng`, so that torch's global generator is neither read nor moved."""
    return nn.Parameter(torch.from_numpy(rng.random(shape, np.float32)).mul_(2 * bound).sub_(bound))


class Product(torch.autograd.Function):
    """`inputs @ weight.T`, with `dot_rows`'s speed in both directions."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(inputs, weight)
        return dot_rows(inputs, weight)

    @staticmethod
    def backward(ctx: Any, slope: Tensor) -> tuple[Tensor | None, Tensor | None]:
        inputs, weight = ctx.saved_tensors
        for_inputs, for_weight = ctx.needs_input_grad
        return dot_rows(slope, weight.T) if for_inputs else None, dot_columns(slope, inputs) if for_weight else None


class Linear(nn.Module):
    def __init__(self, inputs: int, outputs: int, rng: np.random.Generator, bound: float | None = None) -> None:
        super().__init__()
        bound = bound or inputs**-0.5
        self.weight = uniform(rng, bound, outputs, inputs)
        self.bias = uniform(rng, bound, outputs)

    def forward(self, inputs: Tensor) -> Tensor:
        return Product.apply(inputs, self.weight).add_(self.bias)


class LowRankLayer(nn.Module):
    """A linear layer on g whose weight is W[h, k, d] = Σᵣ mix[h, r] · by_class[r, k] · by_feature[r, d]."""

    def __init__(self, task: Task, outputs: int, rank: int, rng: np.random.Generator) -> None:
        super().__init__()
        # The factors of g have a norm near 1, so unit variance here gives products of about that size.
        self.by_class = uniform(rng, 3**0.5, rank, task.n_classes)
        self.by_feature = uniform(rng, 3**0.5, rank, task.dim)
        self.mix = Linear(rank, outputs, rng)

    def forward(self, rows: Rows) -> Tensor:
        return self.mix(Product.apply(rows.residuals, self.by_class) * Product.apply(rows.features, self.by_feature))


class FullRankLayer(nn.Module):
    """A linear layer on the dense g."""

    def __init__(self, task: Task, outputs: int, rng: np.random.Generator) -> None:
        super().__init__()
        self.dense = Linear(task.n_classes * task.dim, outputs, rng)

    def forward(self, rows: Rows) -> Tensor:
        return self.dense((rows.residuals[:, :, None] * rows.features[:, None, :]).flatten(1))


class FeatureLayer(nn.Module):
    """A linear layer on f alone."""

    def __init__(self, task: Task, outputs: int, rng: np.random.Generator) -> None:
        super().__init__()
        self.plain = Linear(task.dim, outputs, rng)

    def forward(self, rows: Rows) -> Tensor:
        # A unit vector's entries are tiny. Scaled to unit variance, they give outputs as large as `LowRankLayer`'s.
        return self.plain(rows.features * rows.features.shape[1] ** 0.5)


def first_layer(task: Task, settings: PSPSettings, rng: np.random.Generator) -> nn.Module:
    if settings.state == "features":
        return FeatureLayer(task, settings.hidden, rng)
    if settings.rank is None:
        return FullRankLayer(task, settings.hidden, rng)
    return LowRankLayer(task, settings.hidden, settings.rank, rng)


class RowNetwork(nn.Module):
    """Two hidden layers, applied to each row alone, so that it takes a pool of any size."""

    def __init__(self, task: Task, settings: PSPSettings, outputs: int, rng: np.random.Generator) -> None:
        super().__init__()
        hidden = settings.hidden
        self.first = first_layer(task, settings, rng)
        self.second = Linear(hidden, hidden, rng)
        self.last = Linear(hidden, outputs, rng, bound=3e-3)  # small, so that no row is preferred at the start

    def outputs(self, rows: Rows) -> Tensor:
        return torch.cat([self.rest(self.first(block)) for block in rows.blocks()])

    def rest(self, first: Tensor) -> Tensor:
        """The outputs, from the first layer's, which are overwritten."""
        return self.last(self.second(first.relu_()).relu_())


class VCritic(RowNetwork):
    def __init__(self, task: Task, settings: PSPSettings, rng: np.random.Generator) -> None:
        super().__init__(task, settings, 1, rng)

    def forward(self, rows: Rows) -> Tensor:
        return self.outputs(rows)[:, 0]


class LinearQCritic(RowNetwork):
    """Qᵢ = level(gᵢ) + slope(gᵢ)·uᵢ. The slope is all that the actor learns from, so it has an output of its own."""

    def __init__(self, task: Task, settings: PSPSettings, rng: np.random.Generator) -> None:
        super().__init__(task, settings, 2, rng)

    def forward(self, rows: Rows) -> Callable[[Tensor], Tensor]:
        level, slope = self.outputs(rows).unbind(dim=1)
        return lambda scores: level + slope * scores


class JointQCritic(RowNetwork):
    """The usual critic, whose first layer has one more input than V's: the row's own score."""

    def __init__(self, task: Task, settings: PSPSettings, rng: np.random.Generator) -> None:
        super().__init__(task, settings, 1, rng)
        self.by_score = uniform(rng, 0.1, settings.hidden)

    def forward(self, rows: Rows) -> Callable[[Tensor], Tensor]:
        first = self.first(rows)
        return lambda scores: self.rest(first.addr(scores, self.by_score))[:, 0]


Q_CRITICS = {"linear": LinearQCritic, "joint": JointQCritic}
