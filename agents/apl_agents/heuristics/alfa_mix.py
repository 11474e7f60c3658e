"""ALFA-Mix (Parvaneh et al., 2022): query the candidates whose prediction flips when mixed with a labelled class.

An agent is not shown the classifier. It is recovered from the state instead, as the linear map that fits the
log-probabilities best. For a linear classifier the mixing then has a closed form, and no mixed embedding is built.
"""

import numpy as np
import torch
from sklearn.cluster import KMeans
from torch import Tensor
from typing_extensions import override

from apl_agents.base import as_tensor
from apl_agents.heuristics.diversity import Points, kmeans_seeds
from apl_agents.heuristics.simple import Heuristic, fill_at_random
from apl_agents.settings import AlfaMixSettings
from apl_gym.core.state import State, Task
from apl_gym.utils.devices import dot_rows, float64_device

TINY = torch.finfo(torch.float32).tiny
ROWS_PER_DIMENSION = 8  # more rows add little to the fit. Pool ids are shuffled, so the first are a fair sample
MIN_RIDGE = 1e-8
UNDERFLOWN_WEIGHT = 1e-6  # in the fit, of a row with a probability of 0, whose logit is lost


class AlfaMix(Heuristic):
    """ALFA-Mix: it clusters the candidates that flip, and picks the one nearest each centre.

    If too few flip, the query is filled at random. The anchors are the mean embeddings of the labelled classes,
    or that of the junk while there is nothing else.
    """

    slower_for_larger_queries = True
    settings: AlfaMixSettings

    @classmethod
    @override
    def default_settings(cls, task: Task) -> AlfaMixSettings:
        return AlfaMixSettings()

    @override
    def select(self, state: State, count: int) -> np.ndarray:
        picked = flipped_rows(flipping_epsilons(state, self.task.device), self.settings.epsilon_step, count)
        if len(picked) > count:
            picked = picked[pick_cluster_centres(state.features[picked], count, self.rng, self.task.device)]
        return fill_at_random(picked, count, len(state.indices), self.rng)


def flipping_epsilons(state: State, device: str) -> np.ndarray:
    """Find each candidate's least ε at which a move of ε‖anchor − f‖/√D along the loss's gradient changes ŷ, `(n,)`.

    The direction is the same for every anchor, and a class's region is convex, so only the farthest anchor matters.
    """
    features, probabilities = as_tensor(state.features, device), as_tensor(state.probabilities, device)
    groups = [state.labelled_features[state.labels == label] for label in np.unique(state.labels)]
    means = np.stack([group.mean(axis=0) for group in groups or [state.junk_features]])
    reach = torch.cdist(features, as_tensor(means, device)).amax(dim=1) / features.shape[1] ** 0.5
    fitted = slice(ROWS_PER_DIMENSION * features.shape[1])
    weights = fit_linear_map(features[fitted], probabilities[fitted])
    return (distance_to_flip(probabilities, weights) / reach).cpu().numpy()


def fit_linear_map(features: Tensor, probabilities: Tensor) -> Tensor:
    """Fit the W of log p ≈ Wf + b, shape `(K, D)`, up to the shift that a softmax ignores.

    The ridge grows with the share of the variance that no W explains. So a linear classifier is recovered exactly,
    and another one's curvature is not blown up by the directions in which the features hardly vary.
    """
    device = features.device
    features, probabilities = (values.to(float64_device(device)) for values in (features, probabilities))
    logs = probabilities.clamp_min(TINY).double().log()
    weights = torch.where(probabilities.amin(dim=1, keepdim=True) < TINY, UNDERFLOWN_WEIGHT, 1.0).double()
    inputs, outputs = (
        (values - (weights * values).sum(dim=0) / weights.sum()) * weights.sqrt()
        for values in (features.double(), logs - logs.mean(dim=1, keepdim=True))
    )
    gram, moments = inputs.T @ inputs, inputs.T @ outputs

    def solve(ridge: float) -> Tensor:
        penalty = max(ridge, MIN_RIDGE) * gram.diagonal().mean().clamp_min(TINY)
        return torch.cholesky_solve(moments, torch.linalg.cholesky(gram + penalty.expand(len(gram)).diag()))

    unexplained = (inputs @ solve(0) - outputs).square().sum() / outputs.square().sum().clamp_min(TINY)
    return solve(unexplained.item()).T.float().to(device)


def distance_to_flip(probabilities: Tensor, weights: Tensor) -> Tensor:
    """Compute how far each candidate can move along its loss's gradient, Wᵀ(p − onehot ŷ), until ŷ changes, `(n,)`."""
    logs = probabilities.clamp_min(TINY).log()
    top, predicted = logs.max(dim=1, keepdim=True)
    # p − onehot ŷ over 1 − p(ŷ): the same direction, and it survives rounding where p(ŷ) is nearly 1.
    errors = logs.scatter(1, predicted, -torch.inf).softmax(dim=1).scatter(1, predicted, -1.0)
    rates = dot_rows(errors, weights @ weights.T)
    gradient_norms = (rates * errors).sum(dim=1).clamp_min(0).sqrt()
    gains = rates - rates.gather(1, predicted)
    times = torch.where(gains > 0, (top - logs) / gains, torch.inf).amin(dim=1)
    return torch.where(times.isfinite(), times * gradient_norms, torch.inf)


def flipped_rows(epsilons: np.ndarray, step: float, count: int) -> np.ndarray:
    """Return the candidates that flip at the first multiple of `step` that gives `count` of them, or else at ε = 1."""
    needed = np.partition(epsilons, count - 1)[count - 1]
    return np.flatnonzero(epsilons <= np.fmin(max(np.ceil(needed / step), 1) * step, 1))


def pick_cluster_centres(features: np.ndarray, count: int, rng: np.random.Generator, device: str) -> np.ndarray:
    """Cluster `features` by k-means, and return the position of the member nearest each centre.

    Duplicates count as one, so there may be fewer than `count`.
    """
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
