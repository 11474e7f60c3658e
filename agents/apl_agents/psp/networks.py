"""PSP's networks: the per-candidate MLP that the actor and the critics are made of, and the vectorised critics."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from typing_extensions import override

from apl_agents.base import as_tensor, dot_columns
from apl_agents.psp.statistics import STATISTICS, candidate_statistics
from apl_agents.settings import PSPSettings
from apl_gym.core.state import State, Task
from apl_gym.utils.devices import dot_rows

BLOCK_ROWS = 2048  # candidates whose activations fit a CPU's cache
PICK_SOFTNESS = 0.2  # a score this far above a top-k query's threshold counts as 73% picked


@dataclass(frozen=True, eq=False)
class Rows:
    """The state of eq. 2 as factors: candidate i's gradient embedding is `outer(residuals[i], features[i])`.

    With `state="statistics"`, `features` holds the statistics, and `residuals` has no columns.
    """

    residuals: Tensor  # (n, K)
    features: Tensor  # (n, D)
    query_size: int = 1

    @classmethod
    def of(cls, state: Any, device: str, kind: str = "gradients") -> Self:
        """Read a `State` as the setting `state=kind` asks, or a state from the replay buffer as it was stored."""
        residuals, features = state.residuals, state.features
        if kind == "statistics" and isinstance(state, State):
            residuals, features = residuals[:, :0], candidate_statistics(state, device)
        return cls(as_tensor(residuals, device), as_tensor(features, device), int(state.query_size))

    def blocks(self) -> list["Rows"]:
        """Split the candidates into blocks that fit a CPU's cache. A GPU is faster with all of them at once."""
        size = BLOCK_ROWS if self.features.is_cpu else len(self.features)
        return list(map(Rows, self.residuals.split(size), self.features.split(size)))


def uniform_parameter(rng: np.random.Generator, bound: float, *shape: int) -> nn.Parameter:
    """Create a parameter that is uniform within ±`bound`. It comes from `rng`, not from torch's global generator."""
    return nn.Parameter(torch.from_numpy(rng.random(shape, np.float32)).mul_(2 * bound).sub_(bound))


class Product(torch.autograd.Function):
    """The product `inputs @ weight.T`, with the speed of `dot_rows` in the forward and the backward pass."""

    @staticmethod
    @override
    def forward(ctx: Any, inputs: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(inputs, weight)
        return dot_rows(inputs, weight)

    @staticmethod
    @override
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
        inputs, weight = ctx.saved_tensors
        for_inputs, for_weight = ctx.needs_input_grad
        return dot_rows(grad, weight.T) if for_inputs else None, dot_columns(grad, inputs) if for_weight else None


class Linear(nn.Module):
    """A linear layer that is initialised from a NumPy generator, within ±`bound` or else ±1/√inputs."""

    def __init__(self, inputs: int, outputs: int, rng: np.random.Generator, bound: float | None = None) -> None:
        super().__init__()
        bound = bound or inputs**-0.5
        self.weight = uniform_parameter(rng, bound, outputs, inputs)
        self.bias = uniform_parameter(rng, bound, outputs)

    @override
    def forward(self, inputs: Tensor) -> Tensor:
        return Product.apply(inputs, self.weight).add_(self.bias)


class LowRankLayer(nn.Module):
    """A linear layer on the gradient embedding, with W[h, k, d] = Σᵣ mix[h, r] · by_class[r, k] · by_feature[r, d]."""

    def __init__(self, task: Task, outputs: int, rank: int, rng: np.random.Generator) -> None:
        super().__init__()
        # The factors of g have a norm near 1, so unit variance here gives products of about that size.
        self.by_class = uniform_parameter(rng, 3**0.5, rank, task.n_classes)
        self.by_feature = uniform_parameter(rng, 3**0.5, rank, task.dim)
        self.mix = Linear(rank, outputs, rng)

    @override
    def forward(self, rows: Rows) -> Tensor:
        return self.mix(Product.apply(rows.residuals, self.by_class) * Product.apply(rows.features, self.by_feature))


class FullRankLayer(nn.Module):
    """A linear layer on the dense gradient embedding, of length K·D."""

    def __init__(self, task: Task, outputs: int, rng: np.random.Generator) -> None:
        super().__init__()
        self.dense = Linear(task.n_classes * task.dim, outputs, rng)

    @override
    def forward(self, rows: Rows) -> Tensor:
        return self.dense((rows.residuals[:, :, None] * rows.features[:, None, :]).flatten(1))


class FeatureLayer(nn.Module):
    """A linear layer on the image embedding alone."""

    def __init__(self, task: Task, outputs: int, rng: np.random.Generator) -> None:
        super().__init__()
        self.plain = Linear(task.dim, outputs, rng)

    @override
    def forward(self, rows: Rows) -> Tensor:
        # A unit vector's entries are tiny. Scaled to unit variance, they give outputs as large as `LowRankLayer`'s.
        return self.plain(rows.features * rows.features.shape[1] ** 0.5)


class StatisticsLayer(nn.Module):
    """A linear layer on a candidate's statistics. It is the only first layer whose size depends on neither K nor D."""

    def __init__(self, outputs: int, rng: np.random.Generator) -> None:
        super().__init__()
        self.plain = Linear(len(STATISTICS), outputs, rng)

    @override
    def forward(self, rows: Rows) -> Tensor:
        return self.plain(rows.features)


def make_first_layer(task: Task, settings: PSPSettings, rng: np.random.Generator) -> nn.Module:
    """Create the layer that the settings ask for, from `Rows` to `(n, hidden)`."""
    if settings.state == "statistics":
        return StatisticsLayer(settings.hidden, rng)
    if settings.state == "features":
        return FeatureLayer(task, settings.hidden, rng)
    if settings.rank is None:
        return FullRankLayer(task, settings.hidden, rng)
    return LowRankLayer(task, settings.hidden, settings.rank, rng)


class RowNetwork(nn.Module):
    """An MLP with two hidden layers that is applied to each candidate alone, and so takes a pool of any size."""

    def __init__(self, task: Task, settings: PSPSettings, outputs: int, rng: np.random.Generator) -> None:
        super().__init__()
        hidden = settings.hidden
        self.first = make_first_layer(task, settings, rng)
        self.second = Linear(hidden, hidden, rng)
        self.last = Linear(hidden, outputs, rng, bound=3e-3)  # small, so that no row is preferred at the start

    def outputs(self, rows: Rows) -> Tensor:
        """Apply the network to every candidate, giving shape `(n, outputs)`."""
        return torch.cat([self.after_first_layer(self.first(block)) for block in rows.blocks()])

    def after_first_layer(self, first: Tensor) -> Tensor:
        """Apply the rest of the network to the first layer's outputs, which it overwrites."""
        return self.last(self.second(first.relu_()).relu_())


class VCritic(RowNetwork):
    """The state-value critic V, with a value for each candidate."""

    def __init__(self, task: Task, settings: PSPSettings, rng: np.random.Generator) -> None:
        super().__init__(task, settings, 1, rng)

    def forward(self, rows: Rows) -> Tensor:
        """Compute V, shape `(n,)`."""
        return self.outputs(rows)[:, 0]


class LinearQCritic(RowNetwork):
    """A Q-critic that is linear in each candidate's score u: Qᵢ = level(gᵢ) + slope(gᵢ)·uᵢ.

    The slope is all that the actor learns from, so it has an output of its own.
    """

    def __init__(self, task: Task, settings: PSPSettings, rng: np.random.Generator) -> None:
        super().__init__(task, settings, 2, rng)

    def forward(self, rows: Rows) -> Callable[[Tensor], Tensor]:
        """Read the state once, and return Q as a function of the scores, from `(n,)` to `(n,)`."""
        level, slope = self.outputs(rows).unbind(dim=1)
        return lambda scores: level + slope * scores


class TopKQCritic(LinearQCritic):
    """A Q-critic for top-k queries, which is linear in whether a candidate is picked.

    Only 3% of the scores may decide a query. To a critic that is linear in all of them, the rest are noise.
    """

    def forward(self, rows: Rows) -> Callable[[Tensor], Tensor]:
        """Read the state once, and return Q as a function of the scores, from `(n,)` to `(n,)`."""
        linear = super().forward(rows)
        return lambda scores: linear(soft_top_k(scores, rows.query_size))


def soft_top_k(scores: Tensor, count: int) -> Tensor:
    """Say, smoothly, whether each score is among the `count` highest. The results add up to `count`."""
    if count >= len(scores):
        return torch.ones_like(scores)
    threshold = scores.detach().topk(count + 1).values[-2:].mean()
    picked = ((scores - threshold) / PICK_SOFTNESS).clamp(min=-30).sigmoid()
    return picked * (count / picked.sum())


class JointQCritic(RowNetwork):
    """The usual Q-critic, whose first layer has one more input than V's: the candidate's score."""

    def __init__(self, task: Task, settings: PSPSettings, rng: np.random.Generator) -> None:
        super().__init__(task, settings, 1, rng)
        self.by_score = uniform_parameter(rng, 0.1, settings.hidden)

    def forward(self, rows: Rows) -> Callable[[Tensor], Tensor]:
        """Read the state once, and return Q as a function of the scores, from `(n,)` to `(n,)`."""
        first = self.first(rows)
        return lambda scores: self.after_first_layer(first.addr(scores, self.by_score))[:, 0]


Q_CRITICS = {"linear": LinearQCritic, "joint": JointQCritic, "top_k": TopKQCritic}
