"""GCNAL's graph and its two-layer network, which learns to tell labelled nodes from unlabelled ones.

GCNAL (Caramalau et al., 2021): a graph network learns which samples resemble the labelled ones.
"""

from typing import Annotated, Literal

import numpy as np
import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt
from pydantic.dataclasses import dataclass
from torch import Tensor
from torch.nn.functional import pad

from apl_agents.base import as_tensor, dot_columns, dot_few_rows
from apl_agents.heuristics.diversity import Points, farthest_first
from apl_agents.heuristics.simple import Heuristic, highest
from apl_gym.config.overrides import CHECKED
from apl_gym.core.state import State, Task
from apl_gym.errors import DivergenceError
from apl_gym.utils.devices import dot_rows

LEAST_MEAN_SIMILARITY = 0.01
NOISE_LEVELS = 1 << 16


class Graph:
    """A = D⁻¹(S − I) + I, for the cosines S = FFᵀ and their row sums D. It is applied through F, and never formed."""

    def __init__(self, features: Tensor) -> None:
        self.factor = features
        if self._degrees().min() < LEAST_MEAN_SIMILARITY * len(features):
            # Centred embeddings have row sums near 0, or below. Then S = (1 + cosine) / 2.
            self.factor = pad(features, (0, 1), value=1.0) * 0.5**0.5
        self.degrees = self._degrees().clamp_min(LEAST_MEAN_SIMILARITY)

    def spread(self, values: Tensor) -> Tensor:
        """A·values, for (n, C)."""
        return self._from_others(values) / self.degrees + values

    def spread_back(self, values: Tensor) -> Tensor:
        """Aᵀ·values."""
        return self._from_others(values / self.degrees) + values

    def _from_others(self, values: Tensor) -> Tensor:
        return dot_few_rows(self.factor, values.T @ self.factor) - values

    def _degrees(self) -> Tensor:
        return dot_few_rows(self.factor, self.factor.sum(dim=0, keepdim=True)) - 1


class Ceilings:
    """For each unit of a linear layer, a bound on its largest output, from the last time that it was computed."""

    def __init__(self, inputs: Tensor, width: int) -> None:
        self.centre = inputs.mean(dim=0)
        self.radius = (inputs - self.centre).norm(dim=1).max()
        self.known = inputs.new_zeros(width, inputs.shape[1])  # the weights at that time
        self.rises = inputs.new_zeros(width)  # the largest output then, less that at the centre

    def above_zero(self, weight: Tensor, bias: Tensor) -> Tensor:
        """The units that may be positive on some input. A change Δw adds at most ‖Δw‖·radius to a rise."""
        ceilings = weight @ self.centre + bias + self.rises + (weight - self.known).norm(dim=1) * self.radius
        return (ceilings > 0).nonzero()[:, 0]

    def record(self, units: Tensor, weight: Tensor, products: Tensor) -> None:
        self.known.index_copy_(0, units, weight)
        self.rises.index_copy_(0, units, products.amax(dim=0) - weight @ self.centre)


class GraphNetwork:
    """hidden = relu(A·F·W₁ + b₁), and score = sigmoid(A·dropout(hidden)·w₂ + b₂).

    A·F is computed once, and the gradient is written out, so that a step is two large products and little else.
    Image embeddings are much alike, so up to half the units are 0 on every node. The products leave those out.
    """

    def __init__(self, features: Tensor, width: int, rng: np.random.Generator) -> None:
        self.graph = Graph(features)
        self.inputs = self.graph.spread(features)
        self.ceilings = Ceilings(self.inputs, width)
        bound = width**-0.5  # each layer starts uniform within 1/√outputs
        shapes = [((width, features.shape[1]), bound), ((width,), bound), ((width,), 1), ((1,), 1)]
        self.weights = [torch.from_numpy(rng.uniform(-most, most, shape)).to(features) for shape, most in shapes]

    def hidden(self) -> Tensor:
        """(n, width)"""
        first, bias, *_ = self.weights
        return dot_rows(self.inputs, first).add_(bias).relu_()

    def scores(self, hidden: Tensor) -> Tensor:
        """(n, 1): the probability of being labelled."""
        return self._scores(hidden, self.weights[2])

    def set_gradients(self, targets: Tensor, shares: Tensor, dropout: float, rng: np.random.Generator) -> None:
        """Those of the sum over nodes of share × binary cross-entropy. `targets` and `shares` are (n, 1)."""
        units = self.ceilings.above_zero(*self.weights[:2])
        first, bias, second = (weight.index_select(0, units) for weight in self.weights[:3])
        second /= 1 - dropout
        kept = dropout_mask(len(self.weights[0]), len(targets), dropout, rng).to(units.device).index_select(0, units)
        hidden = dot_rows(self.inputs, first)
        self.ceilings.record(units, first, hidden)
        hidden.add_(bias).relu_().mul_(kept.T)
        by_logit = (self._scores(hidden, second) - targets) * shares
        by_output = self.graph.spread_back(by_logit)
        by_second = (by_output.T @ hidden)[0] / (1 - dropout)
        gated = hidden.sign_().mul_(by_output)  # the slope in the first layer's outputs, but for a factor a unit
        gradients = dot_columns(gated, self.inputs).mul_(second[:, None]), gated.sum(dim=0) * second, by_second
        for weight, gradient in zip(self.weights[:3], gradients, strict=True):
            weight.grad = torch.zeros_like(weight).index_copy_(0, units, gradient)
        self.weights[3].grad = by_logit.sum(dim=0)

    def _scores(self, hidden: Tensor, second: Tensor) -> Tensor:
        return self.graph.spread(dot_few_rows(hidden, second[None])).add_(self.weights[3]).sigmoid_()


def dropout_mask(units: int, nodes: int, dropout: float, rng: np.random.Generator) -> Tensor:
    """(units, nodes) of 0 or 1. Sixteen raw bits an entry take a fraction of the time that floats would."""
    noise = rng.bit_generator.random_raw(units * nodes // 4 + 1).view(np.uint16)[: units * nodes]
    return torch.from_numpy((noise >= int(dropout * NOISE_LEVELS)).view(np.uint8).reshape(units, nodes))


@dataclass(frozen=True, kw_only=True, config=CHECKED)
class GCNALSettings:
    pick: Literal["coreset", "uncertain"] = "coreset"
    """CoreGCN, farthest-first on the hidden layer; or UncertainGCN, the scores nearest `margin`."""
    margin: Annotated[float, Field(ge=0, le=1)] = 0.1
    width: PositiveInt = 128
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.3
    steps: PositiveInt = 200
    learning_rate: PositiveFloat = 1e-3
    weight_decay: NonNegativeFloat = 5e-4
    unlabelled_weight: PositiveFloat = 1.2
    """Of the unlabelled nodes' mean loss, against 1 for the labelled ones'."""
    most_rows: PositiveInt = 10_000
    """More unlabelled rows are thinned at random to this many, or to twice the number to pick if that is larger."""


class GCNAL(Heuristic):
    """Trains a new network in every round, on the graph of the labelled and the unlabelled samples."""

    slower_for_larger_queries = True
    settings: GCNALSettings

    @classmethod
    def default_settings(cls, task: Task) -> GCNALSettings:
        return GCNALSettings()

    def select(self, state: State, count: int) -> np.ndarray:
        settings, size = self.settings, len(state.indices)
        most = max(settings.most_rows, 2 * count)
        rows = np.arange(size) if size <= most else self.rng.choice(size, most, replace=False)
        nodes = as_tensor(np.concatenate([state.features[rows], state.labelled_features]), self.task.device)
        network = trained(nodes, len(rows), settings, self.rng)
        hidden = network.hidden()
        if not hidden.square().sum().isfinite():
            raise DivergenceError("GCNAL's network is NaN or infinite: training has diverged. Lower learning_rate.")
        if settings.pick == "uncertain":
            return rows[highest(-(network.scores(hidden)[: len(rows), 0] - settings.margin).abs(), count)]
        hidden -= hidden.mean(dim=0)  # the rows share a large part, whose rounding would drown their distances
        points = Points([hidden], hidden.square().sum(dim=1))
        return rows[farthest_first(points[: len(rows)], points[len(rows) :], count)]


def trained(nodes: Tensor, unlabelled: int, settings: GCNALSettings, rng: np.random.Generator) -> GraphNetwork:
    """The first `unlabelled` nodes are to score 0, and the others 1."""
    network = GraphNetwork(nodes, settings.width, rng)
    targets = (torch.arange(len(nodes), device=nodes.device) >= unlabelled).to(nodes.dtype)[:, None]
    shares = targets / (len(nodes) - unlabelled) + (1 - targets) * settings.unlabelled_weight / unlabelled
    adam = torch.optim.Adam(network.weights, settings.learning_rate, weight_decay=settings.weight_decay, fused=True)
    for _ in range(settings.steps):
        network.set_gradients(targets, shares, settings.dropout, rng)
        adam.step()
    return network
