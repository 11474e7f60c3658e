"""What the policy knows of the rows before a batch is begun. No feature's meaning depends on K, D or n.

What each row would add to a batch, kept up to date as rows are picked.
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
    """The n rows that may be picked. Embeddings are centred on the pool's mean and made unit."""

    cosines: Tensor  # (n, n)
    covariance: np.ndarray  # (n, n) of the linear model's predictions, given the labelled rows
    errors: np.ndarray  # (n, K) the neighbourhood's opinion of each row, less the linear model's
    nearest_label: np.ndarray  # (n,) the cosine with the nearest labelled row, or −∞
    probabilities: np.ndarray  # (n, K)
    class_counts: np.ndarray  # (K,) of the labels
    traits: dict[str, np.ndarray]  # each (n,)

    @classmethod
    def of(cls, state: State, rows: np.ndarray | slice, device: str) -> Self:
        size, n_classes = state.probabilities.shape
        features, probabilities, zero_shot = (
            as_tensor(array[rows], device) for array in (state.features, state.probabilities, state.zero_shot)
        )
        labelled = as_tensor(state.labelled_features, device)
        mean = (features.mean(dim=0) * size + labelled.sum(dim=0)) / (size + len(labelled))
        points, anchors = normalize(features - mean, dim=1), normalize(labelled - mean, dim=1)
        cosines = dot_rows(points, points)
        opinion, of_neighbours = propagate(cosines, probabilities)
        if len(anchors):
            targets = as_tensor(state.labels[:, None] == np.arange(n_classes), device)
            predictions, covariance = linear_model(points, cosines, anchors, targets)
            nearest, errors = dot_rows(points, anchors).amax(dim=1), opinion - predictions
        else:
            nearest, errors, covariance = points.new_full((len(points),), -torch.inf), opinion, cosines
        traits = row_traits(cosines, probabilities, zero_shot, of_neighbours)
        return cls(
            cosines=cosines,
            covariance=covariance.cpu().numpy(),
            errors=(errors - errors.mean(dim=1, keepdim=True)).cpu().numpy(),
            nearest_label=nearest.cpu().numpy(),
            probabilities=without_denormals(probabilities).cpu().numpy(),
            class_counts=np.bincount(state.labels, minlength=n_classes),
            traits={name: values.cpu().numpy() for name, values in traits.items()},
        )


def linear_model(points: Tensor, cosines: Tensor, anchors: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Ridge regression's predictions at the points X, and their covariance.

    That is XXᵀ − XAᵀ(AAᵀ + λ)⁻¹AXᵀ, and also λX(AᵀA + λ)⁻¹Xᵀ: whichever has the smaller inverse.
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


def propagate(cosines: Tensor, probabilities: Tensor) -> tuple[Tensor, Tensor]:
    """Three steps of label spreading: each row's smoothed probabilities, and its neighbours' part in them."""
    neighbours = (cosines - 1).mul_(SHARPNESS).exp_()
    neighbours.diagonal().zero_()
    totals = neighbours.sum(dim=1, keepdim=True)
    opinion = own = without_denormals(probabilities)
    for _ in range(3):
        of_neighbours = dot_rows(neighbours, opinion.T) / totals
        opinion = 0.25 * own + 0.75 * of_neighbours
    return opinion, of_neighbours


def row_traits(cosines: Tensor, probabilities: Tensor, zero_shot: Tensor, of_neighbours: Tensor) -> dict[str, Tensor]:
    """Each lies in [0, 1], or is a logarithm."""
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
    """Products of the smallest floats are many times slower than others."""
    return probabilities.clamp(min=1e-12)


class Coverage:
    """Herding's gain: Σⱼ worthⱼ · max(0, similarᵢⱼ − coveredⱼ), where `similar` is symmetric."""

    def __init__(self, similar: np.ndarray, covered: np.ndarray, worth: np.ndarray) -> None:
        self.similar, self.covered, self.worth = similar, covered, worth
        self.gains = np.zeros(len(worth))
        for start in range(0, len(worth), BLOCK):
            block = similar[start : start + BLOCK] - covered
            self.gains[start : start + BLOCK] = np.maximum(block, 0, out=block) @ worth

    def add(self, row: int) -> None:
        """Only the rows that are now better covered change any gain, and they are few."""
        raised = np.flatnonzero(self.similar[row] > self.covered)
        for start in range(0, len(raised), BLOCK):
            some = raised[start : start + BLOCK]
            before, after = self.covered[some, None], self.similar[row, some, None]
            lost = np.minimum(self.similar[some], after)
            lost -= before
            self.gains -= self.worth[some] @ np.maximum(lost, 0, out=lost)
        self.covered = np.maximum(self.covered, self.similar[row])


class LinearModel:
    """What a label at row i would do to a ridge regression with the covariance C and the errors E.

    A pick takes uuᵀ from C. The vectors u are kept apart, so C is only ever read.
    """

    def __init__(self, covariance: np.ndarray, errors: np.ndarray, worth: np.ndarray, most_picks: int) -> None:
        self._covariance, self._errors, self._worth = covariance, errors.copy(), worth
        self._own = covariance.diagonal().clip(min=0) + RIDGE  # Cᵢᵢ + λ
        blocks = (covariance[start : start + BLOCK] for start in range(0, len(worth), BLOCK))
        self._reach = np.concatenate([np.square(block) @ worth for block in blocks], dtype=np.float64)
        self._pull = covariance @ (worth[:, None] * errors)
        self._taken = np.empty((most_picks, len(worth)), covariance.dtype)
        self._picks = 0

    def variance_gains(self) -> np.ndarray:
        """The fall in Σⱼ worthⱼ · Cⱼⱼ."""
        return self._reach / self._own

    def error_gains(self) -> np.ndarray:
        """The fall in Σⱼ worthⱼ · ‖Eⱼ‖², if the label is the one that row i's error points to."""
        along, sizes = (np.einsum("ik,ik->i", self._errors, other) for other in (self._pull, self._errors))
        return (2 * along - sizes * self.variance_gains()) / self._own

    def add(self, row: int) -> None:
        taken, root = self._taken[: self._picks], np.sqrt(self._own[row])
        u, step = (self._covariance[row] - taken[:, row] @ taken) / root, self._errors[row] / root
        weighted = self._worth * u
        spread = self._covariance @ weighted - (taken @ weighted) @ taken
        self._reach += u * (u * (weighted @ u) - 2 * spread)
        self._errors -= u[:, None] * step
        self._pull -= np.stack([spread, u], axis=1) @ np.stack([step, weighted @ self._errors])
        self._own = np.maximum(self._own - u * u, RIDGE)
        self._taken[self._picks] = u
        self._picks += 1
