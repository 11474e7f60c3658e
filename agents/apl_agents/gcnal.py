"""GCNAL (Caramalau et al., 2021): a graph network learns which samples resemble the labelled ones."""

from typing import Annotated, Literal

import numpy as np
import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt
from pydantic.dataclasses import dataclass
from torch import Tensor

from apl_agents.coreset import farthest_first
from apl_agents.graph_network import GraphNetwork
from apl_agents.heuristic import Heuristic, highest
from apl_agents.points import Points
from apl_agents.tensors import as_tensor
from apl_gym.errors import DivergenceError
from apl_gym.options import CHECKED
from apl_gym.state import State, Task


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
