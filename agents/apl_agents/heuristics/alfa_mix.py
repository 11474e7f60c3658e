"""ALFA-Mix (Parvaneh et al., 2022): the rows whose prediction changes when they are mixed with a labelled class.

An agent is not shown the classifier. It is recovered from the state instead, as the linear map that fits the
log-probabilities best. For a linear classifier the mixing then has a closed form, and no mixed row is ever built.
"""

import importlib
from typing import Annotated, Any

import gymnasium as gym
import numpy as np
import torch
from pydantic import Field
from pydantic.dataclasses import dataclass
from torch import Tensor

from apl_agents.base import as_tensor
from apl_agents.heuristics.diversity import Points, kmeans_seeds
from apl_agents.heuristics.simple import Heuristic, filled_up
from apl_gym.config.overrides import CHECKED
from apl_gym.core.state import State, Task
from apl_gym.utils.devices import dot_rows

TINY = torch.finfo(torch.float32).tiny
ROWS_PER_DIMENSION = 8  # more rows add little to the fit. Pool ids are shuffled, so the first are a fair sample
LEAST_RIDGE = 1e-8
UNDERFLOWN_WEIGHT = 1e-6  # in the fit, of a row with a probability of 0, whose logit is lost


@dataclass(frozen=True, kw_only=True, config=CHECKED)
class AlfaMixSettings:
    epsilon_step: Annotated[float, Field(gt=0, le=1)] = 0.2
    """ε rises by this, up to 1, until there are enough candidates."""


class AlfaMix(Heuristic):
    """Clusters the candidates, and picks the one nearest each centre. Too few are filled up at random."""

    slower_for_larger_queries = True
    settings: AlfaMixSettings

    def __init__(self, task: Task | gym.Env, seed: int | None = None, **settings: Any) -> None:
        super().__init__(task, seed, **settings)
        # Too slow for `import apl_agents`. A limit on threads reaches only the libraries loaded before a run.
        importlib.import_module("sklearn.cluster")

    @classmethod
    def default_settings(cls, task: Task) -> AlfaMixSettings:
        return AlfaMixSettings()

    def select(self, state: State, count: int) -> np.ndarray:
        picked = candidates(flipping_epsilons(state, self.task.device), self.settings.epsilon_step, count)
        if len(picked) > count:
            picked = picked[representatives(state.features[picked], count, self.rng, self.task.device)]
        return filled_up(picked, count, len(state.indices), self.rng)


def flipping_epsilons(state: State, device: str) -> np.ndarray:
    """For each row, the least ε at which a move of ε‖anchor − f‖/√D along the loss's gradient changes ŷ.

    The direction is the same for every anchor, and a class's region is convex, so only the farthest anchor matters.
    """
    features, probabilities = as_tensor(state.features, device), as_tensor(state.probabilities, device)
    means = np.stack([state.labelled_features[state.labels == label].mean(axis=0) for label in np.unique(state.labels)])
    reach = torch.cdist(features, as_tensor(means, device)).amax(dim=1) / features.shape[1] ** 0.5
    fitted = slice(ROWS_PER_DIMENSION * features.shape[1])
    weights = linear_map(features[fitted], probabilities[fitted])
    return (distance_to_flip(probabilities, weights) / reach).cpu().numpy()


def linear_map(features: Tensor, probabilities: Tensor) -> Tensor:
    """The W (K, D) of log p ≈ Wf + b, up to the shift that a softmax ignores.

    The ridge grows with the share of the variance that no W explains. So a linear classifier is recovered exactly,
    and another one's curvature is not blown up by the directions in which the features hardly vary.
    """
    logs = probabilities.clamp_min(TINY).double().log()
    weights = torch.where(probabilities.amin(dim=1, keepdim=True) < TINY, UNDERFLOWN_WEIGHT, 1.0).double()
    inputs, outputs = (
        (values - (weights * values).sum(dim=0) / weights.sum()) * weights.sqrt()
        for values in (features.double(), logs - logs.mean(dim=1, keepdim=True))
    )
    gram, moments = inputs.T @ inputs, inputs.T @ outputs

    def solved(ridge: float) -> Tensor:
        penalty = max(ridge, LEAST_RIDGE) * gram.diagonal().mean().clamp_min(TINY)
        return torch.cholesky_solve(moments, torch.linalg.cholesky(gram + penalty.expand(len(gram)).diag()))

    unexplained = (inputs @ solved(0) - outputs).square().sum() / outputs.square().sum().clamp_min(TINY)
    return solved(unexplained.item()).T.float()


def distance_to_flip(probabilities: Tensor, weights: Tensor) -> Tensor:
    """How far each row can move along Wᵀ(p − onehot ŷ), the gradient of its loss, until another class overtakes ŷ."""
    logs = probabilities.clamp_min(TINY).log()
    top, predicted = logs.max(dim=1, keepdim=True)
    # p − onehot ŷ over 1 − p(ŷ): the same direction, and it survives rounding where p(ŷ) is nearly 1.
    errors = logs.scatter(1, predicted, -torch.inf).softmax(dim=1).scatter(1, predicted, -1.0)
    rates = dot_rows(errors, weights @ weights.T)
    gradient_norms = (rates * errors).sum(dim=1).clamp_min(0).sqrt()
    gains = rates - rates.gather(1, predicted)
    times = torch.where(gains > 0, (top - logs) / gains, torch.inf).amin(dim=1)
    return torch.where(times.isfinite(), times * gradient_norms, torch.inf)


def candidates(epsilons: np.ndarray, step: float, count: int) -> np.ndarray:
    """The rows that flip at the first multiple of `step` that gives `count` of them, or else at ε = 1."""
    needed = np.partition(epsilons, count - 1)[count - 1]
    return np.flatnonzero(epsilons <= np.fmin(max(np.ceil(needed / step), 1) * step, 1))


def representatives(features: np.ndarray, count: int, rng: np.random.Generator, device: str) -> np.ndarray:
    """The member nearest the centre of each of k-means' clusters. Copies count as one, so there may be fewer."""
    from sklearn.cluster import KMeans

    _, distinct, copies = np.unique(features, axis=0, return_index=True, return_counts=True)
    if len(distinct) <= count:
        return distinct
    points = features[distinct]
    seeds = kmeans_seeds(Points.of(points, device=device), int(rng.integers(len(points))), count, rng)
    clusters = KMeans(count, init=points[seeds], n_init=1, random_state=0).fit_predict(points, sample_weight=copies)
    nearest = []
    for cluster in np.unique(clusters):
        members = np.flatnonzero(clusters == cluster)
        # Not k-means' own centre, whose rounding depends on the threads, and would decide between two members.
        centre = np.average(points[members], axis=0, weights=copies[members])
        nearest.append(members[np.square(points[members] - centre).sum(axis=1).argmin()])
    return distinct[nearest]
