"""Tells the images that belong to no class, from a few such answers and the unlabelled pool, beside any learner.

Each image is averaged with its nearest neighbours, so that a cluster is judged as a whole. A Gaussian process is fitted
to the answers there. Its prior mean is higher for images that are far from every class name.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from apl_gym.core.pool import Pool
from apl_gym.core.self_training import Labelled
from apl_gym.data.junk import JUNK
from apl_gym.mixture.space import typical_eigenvalue
from apl_gym.training.calibration import fit_logistic

_MOST_OF_A_KIND, _MOST_ANCHORS = 500, 2500  # answers, and images in all

# Chosen together on training pools.
_DIMENSIONS, _SHRINKAGE = 256, 6.0  # the latter in typical eigenvalues
_NEIGHBOURS, _TEMPERATURE = 10, 0.15
_SHARPNESS, _NOISE = 1.5, 0.2  # of the kernel, and the variance of an answer
_NAME_WEIGHTS, _NAME_VARIANCE = (0.11, 0.11), 0.004
_SLOPE, _SLOPE_SPREAD, _OFFSET_SPREAD = 8.0, 2.5, 1.0  # the prior on the map from scores to log-odds
_SHIFT = 0.5  # of the difference in log-odds of junk between the pool and the answers
_MOST_REJECTED = 0.03  # of the images that have a class, as expected; refusing one is worse than passing junk

_BLOCK_ROWS = 2048


@dataclass(frozen=True, eq=False)
class JunkDetector:
    """Gives an image the mean probability of junk of the nearest *anchors*, which are images of the pool.

    Attributes:
        mean: The anchors' mean embedding, shape `(D,)`.
        whitener: The map from centred embeddings to the space of the anchors, shape `(D, d)`.
        anchors: Their unit vectors there, shape `(n, d)`.
        junk: Each one's probability of junk, shape `(n,)`.
        threshold: The probability above which an image is called junk, a scalar.
    """

    mean: Tensor
    whitener: Tensor
    anchors: Tensor
    junk: Tensor
    threshold: Tensor

    @classmethod
    def fit(cls, pool: Pool, answers: Labelled) -> Self | None:
        """Fit a detector on the CPU, or return None unless some answers are junk and some name a class.

        The pool's ids must be in a random order, since its first images stand for all.
        """
        is_junk = answers.labels == JUNK
        if is_junk.all() or not is_junk.any():
            return None
        kept = np.concatenate([np.flatnonzero(kind)[:_MOST_OF_A_KIND] for kind in (is_junk, ~is_junk)])
        ids = np.concatenate([answers.ids[kept], np.setdiff1d(np.arange(pool.size), answers.ids)])[:_MOST_ANCHORS]
        images = pool.features(ids).cpu()
        mean = images.mean(dim=0)
        centred = normalize(images - mean)
        variances, basis = torch.linalg.eigh(centred.T @ centred / len(images))
        variances, basis = variances.flip(0)[:_DIMENSIONS].clamp(min=0), basis.flip(1)[:, :_DIMENSIONS]
        whitener = basis / (variances + _SHRINKAGE * typical_eigenvalue(variances, 0.05 / pool.dim)).sqrt()
        anchors = normalize(centred @ whitener).half().float()  # as they are saved

        cosines, nearest = _nearest(anchors, anchors)
        cosines[:, 0] = cosines[:, 1]  # an image counts as much as its nearest neighbour
        smooth = torch.zeros(len(images), len(images)).scatter_(1, nearest, _weights(cosines)).to_sparse()
        remoteness = _remoteness(images, centred, normalize(pool.classes.text.cpu())) * pool.classes.have_meaning
        remoteness = smooth @ (smooth @ remoteness)
        remoteness = (remoteness - remoteness.mean(dim=0)) / remoteness.std(dim=0).clamp(min=1e-6)

        told = torch.tensor(is_junk[kept]).float()
        scores, left_out = _regress(normalize(smooth @ (smooth @ anchors)), remoteness, told)
        junk = _calibrate(scores[len(told) :], left_out, told)
        return cls(mean, whitener, anchors, torch.cat([told, junk]), _threshold(junk, int((~is_junk).sum())))

    def probabilities(self, features: Tensor) -> np.ndarray:
        """Return the probability of junk, shape `(n,)`, for unit embeddings `(n, D)`."""
        cosines, nearest = _nearest(normalize((features.cpu() - self.mean) @ self.whitener), self.anchors)
        return (_weights(cosines) * self.junk[nearest]).sum(dim=1).clamp(0, 1).numpy()

    def to_tensors(self) -> dict[str, Tensor]:
        """Return what `from_tensors` takes."""
        return vars(self) | {"anchors": self.anchors.half()}

    @classmethod
    def from_tensors(cls, tensors: dict[str, Tensor]) -> Self:
        """Make the detector that gave these tensors."""
        return cls(**{name: tensor.float() for name, tensor in tensors.items()})


def _nearest(rows: Tensor, anchors: Tensor) -> tuple[Tensor, Tensor]:
    """Return the cosines to each row's nearest anchors, the nearest first, and those anchors' indices."""
    found = [(block @ anchors.T).topk(min(_NEIGHBOURS, len(anchors))) for block in rows.split(_BLOCK_ROWS)]
    return torch.cat([each.values for each in found]), torch.cat([each.indices for each in found])


def _weights(cosines: Tensor) -> Tensor:
    return (cosines / _TEMPERATURE).softmax(dim=1)


def _remoteness(images: Tensor, centred: Tensor, text: Tensor) -> Tensor:
    """Measure how far each image is from its nearest name: as it is, and seen from the means. Shape `(n, 2)`."""
    plain, from_means = images @ text.T, centred @ normalize(text - text.mean(dim=0)).T
    return -torch.stack([plain.amax(dim=1), from_means.amax(dim=1)], dim=1)


def _regress(places: Tensor, remoteness: Tensor, answers: Tensor) -> tuple[Tensor, Tensor]:
    """Return the process's mean at every anchor, and at each answered one without its own answer."""
    count = len(answers)
    prior = remoteness @ torch.tensor(_NAME_WEIGHTS) * answers.mean().mul(5).clamp(max=1)
    kernel = (_SHARPNESS * (places @ places[:count].T - 1)).exp() + 1
    kernel += _NAME_VARIANCE * remoteness @ remoteness[:count].T
    inverse = torch.cholesky_inverse(torch.linalg.cholesky(kernel[:count] + _NOISE * torch.eye(count)))
    dual = inverse @ (answers - prior[:count])
    return prior + kernel @ dual, answers - dual / inverse.diagonal()


def _calibrate(scores: Tensor, left_out: Tensor, answers: Tensor) -> Tensor:
    """Turn the unanswered anchors' scores into probabilities, by how the answers' own scores fared."""
    features = np.stack([left_out.numpy() - 0.5, np.ones(len(answers))], axis=1)
    posterior = fit_logistic(features, answers.numpy() > 0, mean=(_SLOPE, 0), spread=(_SLOPE_SPREAD, _OFFSET_SPREAD))
    slope, offset = posterior.mean.tolist()
    odds = max(slope, 1.0) * (scores - 0.5) + offset
    # Agents ask about junk more or less often than chance would, so move toward the share that the pool shows.
    asked = (answers.sum() + 1) / (len(answers) + 2)
    return (odds + _SHIFT * (odds.sigmoid().mean().logit(1e-4) - asked.logit())).sigmoid()


def _threshold(junk: Tensor, n_labelled: int) -> Tensor:
    """Return one half, or more if that would reject too many of the images that have a class."""
    descending = junk.sort(descending=True).values
    too_many = (1 - descending).cumsum(dim=0) > _MOST_REJECTED * ((1 - junk).sum() + n_labelled)
    return torch.cat([descending[too_many][:1], torch.tensor([0.5])]).max()
