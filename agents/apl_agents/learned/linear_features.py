"""The features by which the linear form of `learned` scores a candidate. The meaning of none depends on K, D or n.

`PoolFeatures` is computed once a round. `Coverage` and `LinearModel` say what each candidate would add to the query,
and are updated after each pick.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from apl_agents.base import as_tensor
from apl_gym.core.state import State
from apl_gym.utils.devices import dot_rows

RIDGE = 0.5  # of the policy's own linear model, which stands in for whatever the learner is
SHARPNESS = 15.0  # turns cosines into the logits of being a neighbour
BLOCK = 256  # rows of a table at a time, so that no second table is formed


@dataclass(frozen=True, eq=False)
class PoolFeatures:
    """What is known of n candidates before any is picked. Embeddings are centred on the pool's mean and normalised."""

    cosines: Tensor  # (n, n)
    covariance: np.ndarray  # (n, n) of the linear model's predictions, given the labelled rows
    errors: np.ndarray  # (n, K) the smoothed probabilities, less the linear model's predictions
    nearest_label: np.ndarray  # (n,) the cosine with the nearest labelled row, or −∞
    probabilities: np.ndarray  # (n, K)
    class_counts: np.ndarray  # (K,) of the labels
    traits: dict[str, np.ndarray]  # each (n,)

    @classmethod
    def of(cls, state: State, rows: np.ndarray | slice, device: str) -> Self:
        """Compute the features of the state's candidates at `rows`."""
        size, n_classes = state.probabilities.shape
        features, probabilities, zero_shot = (
            as_tensor(array[rows], device) for array in (state.features, state.probabilities, state.zero_shot)
        )
        labelled = as_tensor(state.labelled_features, device)
        mean = (features.mean(dim=0) * size + labelled.sum(dim=0)) / (size + len(labelled))
        points, anchors = normalize(features - mean, dim=1), normalize(labelled - mean, dim=1)
        cosines = dot_rows(points, points)
        smoothed, of_neighbours = spread_labels(cosines, probabilities)
        if len(anchors):
            targets = as_tensor(state.labels[:, None] == np.arange(n_classes), device)
            predictions, covariance = fit_ridge(points, cosines, anchors, targets)
            nearest, errors = dot_rows(points, anchors).amax(dim=1), smoothed - predictions
        else:
            nearest, errors, covariance = points.new_full((len(points),), -torch.inf), smoothed, cosines
        traits = compute_traits(cosines, probabilities, zero_shot, of_neighbours)
        return cls(
            cosines=cosines,
            covariance=covariance.cpu().numpy(),
            errors=(errors - errors.mean(dim=1, keepdim=True)).cpu().numpy(),
            nearest_label=nearest.cpu().numpy(),
            probabilities=without_denormals(probabilities).cpu().numpy(),
            class_counts=np.bincount(state.labels, minlength=n_classes),
            traits={name: values.cpu().numpy() for name, values in traits.items()},
        )


def fit_ridge(points: Tensor, cosines: Tensor, anchors: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Fit a ridge regression to the anchors A, and return its predictions at the points X and their covariance.

    The covariance is XXᵀ − XAᵀ(AAᵀ + λ)⁻¹AXᵀ, and also λX(AᵀA + λ)⁻¹Xᵀ. The form with the smaller inverse is used.
    """
    is_wide = len(anchors) < anchors.shape[1]
    gram = anchors @ anchors.T if is_wide else anchors.T @ anchors
    root = torch.linalg.cholesky(gram + RIDGE * torch.eye(len(gram), device=gram.device))
    if is_wide:
        factor = dot_rows(points, torch.linalg.solve_triangular(root, anchors, upper=False))
        covariance = dot_rows(factor, factor).neg_().add_(cosines)
    else:
        factor = torch.linalg.solve_triangular(root, points.T, upper=False).T.contiguous()
        covariance, targets = dot_rows(factor, factor).mul_(RIDGE), anchors.T @ targets
    return factor @ torch.linalg.solve_triangular(root, targets, upper=False), covariance


def spread_labels(cosines: Tensor, probabilities: Tensor) -> tuple[Tensor, Tensor]:
    """Run three steps of label spreading. Return the smoothed probabilities and the neighbours' part, each `(n, K)`."""
    neighbours = (cosines - 1).mul_(SHARPNESS).exp_()
    neighbours.diagonal().zero_()
    totals = neighbours.sum(dim=1, keepdim=True)
    smoothed = own = without_denormals(probabilities)
    for _ in range(3):
        of_neighbours = dot_rows(neighbours, smoothed.T) / totals
        smoothed = 0.25 * own + 0.75 * of_neighbours
    return smoothed, of_neighbours


def compute_traits(
    cosines: Tensor, probabilities: Tensor, zero_shot: Tensor, of_neighbours: Tensor
) -> dict[str, Tensor]:
    """Compute the features that no pick changes, each of shape `(n,)`. Each lies in [0, 1], or is a logarithm."""
    likeliest = probabilities.topk(2, dim=1).values
    doubt = (1 - likeliest[:, 0] + likeliest[:, 1]).clamp(min=1e-6)
    density = torch.cat([block.clamp(min=0).square_().square_().sum(dim=1) for block in cosines.split(BLOCK)]) + 1e-6
    class_sizes = probabilities.mean(dim=0) * probabilities.shape[1]
    return {
        "doubt": doubt,
        "log_doubt": doubt.log(),
        "spread": 1 - likeliest.sum(dim=1),
        "zero_shot_agreement": (probabilities * zero_shot).sum(dim=1),
        "neighbour_agreement": (probabilities * of_neighbours).sum(dim=1),
        "density": (density / density.mean()).log(),
        "class_size": probabilities @ (class_sizes + 0.1).log(),
    }


def without_denormals(probabilities: Tensor) -> Tensor:
    """Raise tiny probabilities to a floor, since products of denormal floats are many times slower than others."""
    return probabilities.clamp(min=1e-12)


class Coverage:
    """Each candidate's herding gain, Σⱼ worthⱼ · max(0, similarityᵢⱼ − coveredⱼ), for a symmetric `similarity`."""

    def __init__(self, similarity: np.ndarray, covered: np.ndarray, worth: np.ndarray) -> None:
        self.similarity, self.covered, self.worth = similarity, covered, worth
        self.gains = np.zeros(len(worth))
        for start in range(0, len(worth), BLOCK):
            block = similarity[start : start + BLOCK] - covered
            self.gains[start : start + BLOCK] = np.maximum(block, 0, out=block) @ worth

    def add(self, row: int) -> None:
        """Update the gains after a pick. Only the few candidates that it covers better change any gain."""
        raised = np.flatnonzero(self.similarity[row] > self.covered)
        for start in range(0, len(raised), BLOCK):
            some = raised[start : start + BLOCK]
            before, after = self.covered[some, None], self.similarity[row, some, None]
            lost = np.minimum(self.similarity[some], after)
            lost -= before
            self.gains -= self.worth[some] @ np.maximum(lost, 0, out=lost)
        self.covered = np.maximum(self.covered, self.similarity[row])


class LinearModel:
    """The effect of labelling each candidate on a ridge regression with the covariance C and the errors E.

    A pick subtracts uuᵀ from C. The vectors u are kept apart, so C is only ever read.
    """

    def __init__(self, covariance: np.ndarray, errors: np.ndarray, worth: np.ndarray, max_picks: int) -> None:
        self._covariance, self._errors, self._worth = covariance, errors.copy(), worth
        self._variances = covariance.diagonal().clip(min=0) + RIDGE  # Cᵢᵢ + λ
        blocks = (covariance[start : start + BLOCK] for start in range(0, len(worth), BLOCK))
        self._squared_covariances = np.concatenate([np.square(block) @ worth for block in blocks], dtype=np.float64)
        self._error_correlations = covariance @ (worth[:, None] * errors)
        self._downdates = np.empty((max_picks, len(worth)), covariance.dtype)
        self._picks = 0

    def variance_gains(self) -> np.ndarray:
        """Compute the fall in Σⱼ worthⱼ · Cⱼⱼ that each label would bring, shape `(n,)`."""
        return self._squared_covariances / self._variances

    def error_gains(self) -> np.ndarray:
        """Compute the fall in Σⱼ worthⱼ · ‖Eⱼ‖² if each label is the one that its error points to, shape `(n,)`."""
        along, sizes = (
            np.einsum("ik,ik->i", self._errors, other) for other in (self._error_correlations, self._errors)
        )
        return (2 * along - sizes * self.variance_gains()) / self._variances

    def add(self, row: int) -> None:
        """Update the model after a pick."""
        downdates, root = self._downdates[: self._picks], np.sqrt(self._variances[row])
        u, step = (self._covariance[row] - downdates[:, row] @ downdates) / root, self._errors[row] / root
        weighted = self._worth * u
        spread = self._covariance @ weighted - (downdates @ weighted) @ downdates
        self._squared_covariances += u * (u * (weighted @ u) - 2 * spread)
        self._errors -= u[:, None] * step
        self._error_correlations -= np.stack([spread, u], axis=1) @ np.stack([step, weighted @ self._errors])
        self._variances = np.maximum(self._variances - u * u, RIDGE)
        self._downdates[self._picks] = u
        self._picks += 1
