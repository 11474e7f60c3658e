"""Herding with corrections for hard pools: the best hand-made rule for each family of tasks.

The six agents differ only in their default settings, so any of them can be given another's correction too. All the
numbers here were tuned on validation data of CIFAR-100, Food-101, DTD and Flowers-102.
"""

import heapq
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize, one_hot
from typing_extensions import override

from apl_agents.base import as_tensor
from apl_agents.heuristics.herding import BLOCK_ROWS, Herding, gaussian_kernel, margin_uncertainty
from apl_agents.settings import HerdingVariantSettings
from apl_gym.core.state import State, Task
from apl_gym.utils.devices import dot_rows

RIDGE = 0.5
LABELS_SCALE = 3.0  # turns a ridge regression's outputs into logits
COPY_COSINE = 0.85  # between centred embeddings; in a very uniform class, distinct images can be closer
JUNK_WIDTH, JUNK_SCALE, TEXT_WEIGHT = 0.6, 8.0, 0.05
VOTERS, FULL_SUPPORT, LOGIT_SCALE = 32, 0.7, 100.0


class HerdingVariant(Herding):
    """Herding whose settings say what covering an image is worth, and how far an answer covers its neighbours."""

    defaults: ClassVar[HerdingVariantSettings] = HerdingVariantSettings()
    settings: HerdingVariantSettings

    @classmethod
    @override
    def default_settings(cls, task: Task) -> HerdingVariantSettings:
        return cls.defaults

    @override
    def _pick_among(self, state: State, rows: np.ndarray, picked: np.ndarray, count: int) -> np.ndarray:
        settings, device, size = self.settings, self.task.device, len(state.indices) - len(picked)
        n_labelled, n_asked = len(state.labels), len(state.labels) + len(state.junk_indices)
        features, known, names, probabilities = (
            as_tensor(array, device)
            for array in (
                state.features[rows],
                np.concatenate([state.asked_features, state.features[picked]]),  # labelled, junk, picked
                state.class_embeddings,
                state.probabilities[np.concatenate([rows, picked])],
            )
        )
        mean = (features.mean(dim=0) * size + known.sum(dim=0)) / (size + len(known))
        points, anchors = normalize(features - mean, dim=1), normalize(known - mean, dim=1)
        targets = one_hot(torch.tensor(state.labels, device=device), probabilities.shape[1]).float()

        if settings.doubt == "labels" and n_labelled:
            doubt = doubt_from_labels(points, anchors[:n_labelled], targets)
        else:
            doubt = (1 - probabilities[: len(rows)].amax(dim=1)).clamp(min=1e-6)
        worth = doubt ** (settings.uncertainty if n_labelled else settings.first_uncertainty)
        if settings.discount_copies:
            worth /= count_copies(points, torch.cat([points, anchors]))
        is_real = torch.ones_like(worth)
        if settings.avoid_junk and n_asked > n_labelled:
            fits = fit_to_names(torch.cat([features, known[:n_asked]]), names)
            was_real = np.arange(n_asked) < n_labelled
            some = self.rng.permutation(n_asked)[: settings.most_rows] if n_asked > settings.most_rows else slice(None)
            answers = anchors[:n_asked][some], fits[len(rows) :][some], as_tensor(was_real[some], device)
            is_real = chance_of_a_class(points, fits[: len(rows)], *answers)

        trust = anchors.new_ones(len(anchors))
        if settings.check_answers and n_labelled > 1:
            zero_shot = (LOGIT_SCALE * dot_rows(known[:n_labelled], names)).softmax(dim=1)
            trust[:n_labelled] = trust_in_answers(anchors[:n_labelled], targets, zero_shot, settings.width)
        covered = points.new_zeros(len(points))
        for start in range(0, len(anchors), BLOCK_ROWS):
            block = slice(start, start + BLOCK_ROWS)
            covered = covered.maximum((gaussian_kernel(points, anchors[block], settings.width) * trust[block]).amax(1))

        # Squaring sharpens the classifier's probabilities, which would otherwise give a rare class many images.
        classes, picked_classes = normalize(probabilities.clamp(min=1e-9).square(), p=1, dim=1).tensor_split(
            [len(rows)]
        )
        counts = 1 + targets.sum(dim=0) + picked_classes.sum(dim=0)
        sizes = counts + is_real @ classes * (size / len(rows))
        shares = (worth * is_real)[:, None] * classes * (sizes / sizes.min()) ** -settings.rarity
        kernel = gaussian_kernel(points, points, settings.width)
        parts = (part.cpu().numpy() for part in (kernel, covered, shares, is_real, classes, counts))
        return rows[herd_by_class(*parts, balance=settings.balance, count=count)]


class BalancedHerding(HerdingVariant):
    """For clean pools: it prefers the classes with few labels."""


class TailHerding(HerdingVariant):
    """For a long tail: it prefers the classes that seem rare in the pool, and those with few labels."""

    defaults = HerdingVariantSettings(rarity=1, balance=1.5, uncertainty=0.25)


class JunkHerding(HerdingVariant):
    """For pools with junk: it learns from the answers what junk looks like, and neither picks nor covers it."""

    defaults = HerdingVariantSettings(avoid_junk=True, balance=2, first_uncertainty=0)


class CopiesHerding(HerdingVariant):
    """For near copies: a burst of them is worth one image."""

    defaults = HerdingVariantSettings(discount_copies=True, rarity=0.5)


class NoiseHerding(HerdingVariant):
    """For wrong answers: it asks again near an answer that neither zero-shot nor the other answers support."""

    defaults = HerdingVariantSettings(check_answers=True, balance=0, uncertainty=1)


class NamesHerding(HerdingVariant):
    """For misleading class names: it judges uncertainty by the labels alone."""

    defaults = HerdingVariantSettings(doubt="labels", uncertainty=1.5, first_uncertainty=0, width=0.6)


def doubt_from_labels(points: Tensor, labelled: Tensor, targets: Tensor) -> Tensor:
    """Compute 1 minus the margin, `(n,)`, of a ridge regression from `labelled` `(m, D)` to `targets` `(m, K)`."""
    if len(labelled) < labelled.shape[1]:  # the smaller of the two systems
        coefficients = labelled.T @ _solve_ridge(dot_rows(labelled, labelled), targets)
    else:
        coefficients = _solve_ridge(labelled.T @ labelled, labelled.T @ targets)
    return margin_uncertainty((LABELS_SCALE * points @ coefficients).softmax(dim=1))


def count_copies(points: Tensor, pool: Tensor) -> Tensor:
    """Count each point's near copies in the pool, itself included, shape `(n,)`."""
    return sum(
        ((dot_rows(points, block) > COPY_COSINE).sum(dim=1) for block in pool.split(BLOCK_ROWS)),
        points.new_zeros(len(points)),
    ).clamp(min=1)


def fit_to_names(features: Tensor, names: Tensor) -> Tensor:
    """Say how well each image fits its best class name, both outright and beside the other names, as a z-score."""
    cosines = dot_rows(features, names)
    best = cosines.amax(dim=1)
    return _z_score(_z_score(best) + _z_score(best - cosines.mean(dim=1)))


def chance_of_a_class(points: Tensor, fits: Tensor, asked: Tensor, asked_fits: Tensor, is_real: Tensor) -> Tensor:
    """Estimate the chance that each point is not junk, by a Gaussian process on the answers so far.

    A poor fit to the names marks junk in some sets, and in others only the hard images, which are worth most. So the
    fit is a term of the kernel, and the answers decide its weight.

    Args:
        points: The candidates' centred unit embeddings, shape `(n, D)`.
        fits: Their `fit_to_names`, shape `(n,)`.
        asked: The embeddings that were asked about, shape `(m, D)`.
        asked_fits: Their `fit_to_names`, shape `(m,)`.
        is_real: 1 where the answer was a class, and 0 where it was junk, shape `(m,)`.

    Returns:
        Shape `(n,)`.
    """

    def kernel(left: Tensor, left_fits: Tensor) -> Tensor:
        return gaussian_kernel(left, asked, JUNK_WIDTH).addr_(left_fits, asked_fits, alpha=TEXT_WEIGHT)

    weights = _solve_ridge(kernel(asked, asked_fits), is_real[:, None] - 0.5)
    return (JUNK_SCALE * kernel(points, fits) @ weights)[:, 0].sigmoid()


def trust_in_answers(labelled: Tensor, targets: Tensor, zero_shot: Tensor, width: float) -> Tensor:
    """Say from 0 to 1, `(m,)`, how far zero-shot and the nearest other answers support each of two or more answers."""
    votes, labels = [], targets.argmax(dim=1)
    for start in range(0, len(labelled), BLOCK_ROWS):
        kernel = gaussian_kernel(labelled[start : start + BLOCK_ROWS], labelled, width)
        kernel.diagonal(start).zero_()
        weights, voters = kernel.topk(min(VOTERS, len(labelled) - 1), dim=1)
        agrees = labels[voters] == labels[start : start + BLOCK_ROWS, None]
        votes.append((normalize(weights, p=1, dim=1) * agrees).sum(dim=1))
    return ((torch.cat(votes) + (zero_shot * targets).sum(dim=1)) / FULL_SUPPORT).clamp(max=1)


def herd_by_class(
    similarity: np.ndarray,
    covered: np.ndarray,
    shares: np.ndarray,
    chances: np.ndarray,
    classes: np.ndarray,
    counts: np.ndarray,
    *,
    balance: float,
    count: int,
) -> list[int]:
    """Pick as `herd` does, while each pick lowers the worth of its own class.

    Gains still only fall, so the greedy search can stay lazy.

    Args:
        similarity: The kernel between the candidates, shape `(n, n)`.
        covered: How well each is covered already, shape `(n,)`.
        shares: What covering each is worth, divided among the classes, shape `(n, K)`.
        chances: A factor on the gain of picking each, shape `(n,)`.
        classes: What picking each adds to `counts`, shape `(n, K)`.
        counts: The labels of each class so far, plus one, shape `(K,)`.
        balance: A class's share is divided by its count to this power.
        count: How many to pick.

    Returns:
        Their positions, in the order picked.
    """
    fewest = counts.min()  # a common factor changes no pick, and this one keeps the powers within float32's range
    worth = shares @ (counts / fewest) ** -balance
    blocks = (similarity[start : start + 256] - covered for start in range(0, len(covered), 256))
    gains = chances * np.concatenate([np.maximum(block, 0, out=block) @ worth for block in blocks])
    queue = [(-gain, row) for row, gain in enumerate(gains.tolist())]
    heapq.heapify(queue)
    picked: list[int] = []
    while len(picked) < count:
        _, row = heapq.heappop(queue)
        entry = (-float(chances[row] * (np.maximum(similarity[row] - covered, 0) @ worth)), row)
        if queue and entry > queue[0]:
            heapq.heappush(queue, entry)
        else:
            picked.append(row)
            covered, counts = np.maximum(covered, similarity[row]), counts + classes[row]
            worth = shares @ (counts / fewest) ** -balance
    return picked


def _solve_ridge(gram: Tensor, outputs: Tensor) -> Tensor:
    return torch.linalg.solve(gram + RIDGE * torch.eye(len(gram), device=gram.device), outputs)


def _z_score(values: Tensor) -> Tensor:
    return (values - values.mean()) / (values.std(correction=0) + 1e-6)
