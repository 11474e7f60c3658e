"""GCNAL (Caramalau et al., 2021): a graph network learns to tell labelled samples from unlabelled ones."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad
from typing_extensions import override

from apl_agents.base import as_tensor, dot_columns, dot_few_rows
from apl_agents.heuristics.diversity import Points, farthest_first
from apl_agents.heuristics.simple import Heuristic, top_positions
from apl_agents.settings import GCNALSettings
from apl_gym.core.state import State, Task
from apl_gym.errors import DivergenceError
from apl_gym.utils.devices import dot_rows

MIN_MEAN_SIMILARITY = 0.01  # below this, the row sums are too small to divide by
NOISE_LEVELS = 1 << 16  # of the 16 random bits behind each entry of a dropout mask


class Graph:
    """The normalised adjacency A = D⁻¹(S − I) + I, where S = FFᵀ holds the cosines and D the row sums of S − I.

    It is applied through the features F, and never formed.
    """

    def __init__(self, features: Tensor) -> None:
        self.factor = features
        if self._degrees().min() < MIN_MEAN_SIMILARITY * len(features):
            # Centred embeddings have row sums near 0, or below. Then S = (1 + cosine) / 2.
            self.factor = pad(features, (0, 1), value=1.0) * 0.5**0.5
        self.degrees = self._degrees().clamp_min(MIN_MEAN_SIMILARITY)

    def propagate(self, values: Tensor) -> Tensor:
        """Compute A·values, for values of shape `(n, C)`."""
        return self._from_others(values) / self.degrees + values

    def propagate_back(self, values: Tensor) -> Tensor:
        """Compute Aᵀ·values, for values of shape `(n, C)`."""
        return self._from_others(values / self.degrees) + values

    def _from_others(self, values: Tensor) -> Tensor:
        return dot_few_rows(self.factor, values.T @ self.factor) - values

    def _degrees(self) -> Tensor:
        return dot_few_rows(self.factor, self.factor.sum(dim=0, keepdim=True)) - 1


class ActivationBounds:
    """Upper bounds on each unit's output in a linear layer with fixed inputs, from the last time it was computed."""

    def __init__(self, inputs: Tensor, width: int) -> None:
        self.centre = inputs.mean(dim=0)
        self.radius = (inputs - self.centre).norm(dim=1).max()
        self.known = inputs.new_zeros(width, inputs.shape[1])  # the weights at that time
        self.rises = inputs.new_zeros(width)  # the largest output then, less that at the centre

    def active_units(self, weight: Tensor, bias: Tensor) -> Tensor:
        """Return the units that may be positive on some input. A change Δw adds at most ‖Δw‖·radius to a rise."""
        bounds = weight @ self.centre + bias + self.rises + (weight - self.known).norm(dim=1) * self.radius
        return (bounds > 0).nonzero()[:, 0]

    def record(self, units: Tensor, weight: Tensor, products: Tensor) -> None:
        """Tighten the bounds of `units`, given their `weight` and its `products` with the inputs, `(n, units)`."""
        self.known.index_copy_(0, units, weight)
        self.rises.index_copy_(0, units, products.amax(dim=0) - weight @ self.centre)


class GraphNetwork:
    """A two-layer graph network: hidden = relu(A·F·W₁ + b₁), and score = sigmoid(A·dropout(hidden)·w₂ + b₂).

    A·F is computed once, and the gradient is written out, so that a step is two large products and little else.
    Image embeddings are much alike, so up to half the units are 0 on every node. The products leave those out.
    """

    def __init__(self, features: Tensor, width: int, rng: np.random.Generator) -> None:
        self.graph = Graph(features)
        self.inputs = self.graph.propagate(features)
        self.bounds = ActivationBounds(self.inputs, width)
        bound = width**-0.5  # each layer starts uniform within 1/√outputs
        shapes = [((width, features.shape[1]), bound), ((width,), bound), ((width,), 1), ((1,), 1)]
        self.weights = [torch.from_numpy(rng.uniform(-most, most, shape)).to(features) for shape, most in shapes]

    def hidden(self) -> Tensor:
        """Compute the hidden layer without dropout, shape `(n, width)`."""
        first, bias, *_ = self.weights
        return dot_rows(self.inputs, first).add_(bias).relu_()

    def scores(self, hidden: Tensor) -> Tensor:
        """Compute each node's probability of being labelled, shape `(n, 1)`."""
        return self._scores(hidden, self.weights[2])

    def set_gradients(self, targets: Tensor, loss_weights: Tensor, dropout: float, rng: np.random.Generator) -> None:
        """Set the gradients of the weighted binary cross-entropy. `targets` and `loss_weights` are `(n, 1)`."""
        units = self.bounds.active_units(*self.weights[:2])
        first, bias, second = (weight.index_select(0, units) for weight in self.weights[:3])
        second /= 1 - dropout
        kept = dropout_mask(len(self.weights[0]), len(targets), dropout, rng).to(units.device).index_select(0, units)
        hidden = dot_rows(self.inputs, first)
        self.bounds.record(units, first, hidden)
        hidden.add_(bias).relu_().mul_(kept.T)
        logit_grad = (self._scores(hidden, second) - targets) * loss_weights
        output_grad = self.graph.propagate_back(logit_grad)
        second_grad = (output_grad.T @ hidden)[0] / (1 - dropout)
        gated = hidden.sign_().mul_(output_grad)  # times `second`, the gradient at the first layer's outputs
        gradients = dot_columns(gated, self.inputs).mul_(second[:, None]), gated.sum(dim=0) * second, second_grad
        for weight, gradient in zip(self.weights[:3], gradients, strict=True):
            weight.grad = torch.zeros_like(weight).index_copy_(0, units, gradient)
        self.weights[3].grad = logit_grad.sum(dim=0)

    def _scores(self, hidden: Tensor, second: Tensor) -> Tensor:
        return self.graph.propagate(dot_few_rows(hidden, second[None])).add_(self.weights[3]).sigmoid_()


def dropout_mask(units: int, nodes: int, dropout: float, rng: np.random.Generator) -> Tensor:
    """Draw a mask of 0 and 1, shape `(units, nodes)`. Sixteen raw bits an entry are much faster than floats."""
    noise = rng.bit_generator.random_raw(units * nodes // 4 + 1).view(np.uint16)[: units * nodes]
    return torch.from_numpy((noise >= int(dropout * NOISE_LEVELS)).view(np.uint8).reshape(units, nodes))


class GCNAL(Heuristic):
    """GCNAL: it picks the candidates that a graph network finds least like the labelled samples.

    A new network is trained in every round, on the graph of the labelled samples and the candidates. Known junk
    counts as labelled.
    """

    slower_for_larger_queries = True
    settings: GCNALSettings

    @classmethod
    @override
    def default_settings(cls, task: Task) -> GCNALSettings:
        return GCNALSettings()

    @override
    def select(self, state: State, count: int) -> np.ndarray:
        settings, size = self.settings, len(state.indices)
        most = max(settings.most_rows, 2 * count)
        rows = np.arange(size) if size <= most else self.rng.choice(size, most, replace=False)
        nodes = as_tensor(np.concatenate([state.features[rows], state.asked_features]), self.task.device)
        network = train_network(nodes, len(rows), settings, self.rng)
        hidden = network.hidden()
        if not hidden.square().sum().isfinite():
            raise DivergenceError("GCNAL's network is NaN or infinite: training has diverged. Lower learning_rate.")
        if settings.pick == "uncertain":
            return rows[top_positions(-(network.scores(hidden)[: len(rows), 0] - settings.margin).abs(), count)]
        hidden -= hidden.mean(dim=0)  # the rows share a large part, whose rounding would drown their distances
        points = Points([hidden], hidden.square().sum(dim=1))
        return rows[farthest_first(points[: len(rows)], points[len(rows) :], count)]


def train_network(nodes: Tensor, unlabelled: int, settings: GCNALSettings, rng: np.random.Generator) -> GraphNetwork:
    """Train a new network to score the first `unlabelled` nodes 0, and the others 1."""
    network = GraphNetwork(nodes, settings.width, rng)
    targets = (torch.arange(len(nodes), device=nodes.device) >= unlabelled).to(nodes.dtype)[:, None]
    loss_weights = targets / (len(nodes) - unlabelled) + (1 - targets) * settings.unlabelled_weight / unlabelled
    adam = torch.optim.Adam(network.weights, settings.learning_rate, weight_decay=settings.weight_decay, fused=True)
    for _ in range(settings.steps):
        network.set_gradients(targets, loss_weights, settings.dropout, rng)
        adam.step()
    return network
