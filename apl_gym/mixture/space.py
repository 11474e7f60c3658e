"""The pool in its whitened principal components, and estimates of the classes' sizes in it."""

from typing import Any, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.nn.functional import normalize

from apl_gym.config.learner_settings import TransductiveSettings
from apl_gym.core.pool import Pool, centre
from apl_gym.utils.devices import dot_rows

_ROWS_PER_CLASS = 20  # the fewest that a large pool is thinned to
_TYPICAL_RANK = 128
_LEAST_VARIANCE = 0.05  # of an even share, for a pool that is nearly all copies
_TEXT_LENGTH, _AT_DIMENSIONS = 4.3, 320  # a whitened name's length, and the dimensions from which it is that long
_DISPERSION = 1.5  # agents ask less evenly than chance would
_ABSENT_LABELS = 0.1  # added to each class's count, so that none has a share of 0
_BLOCK_ROWS, _COUNTED_ROWS = 512, 1024
# Between these, a sign of uneven sizes goes from counting in full to counting for nothing. Chosen on validation data.
CENTRAL, APART = 0.06, 0.12  # the mean cosine among the excess labels
ECHOED, UNECHOED = 0.35, 0.15  # the share of the labels' excess that zero-shot finds in the pool
COSINE_SPREAD = 0.2  # between random images, seen from the pool's mean


class Rows(NamedTuple):
    """Images as the mixture sees them."""

    whitened: Tensor  # (n, d)
    zero_shot: Tensor  # (n, K) logits


class WhitenedPool:
    """All that the mixture needs of the pool. No label changes it, so it is computed again only for new junk.

    With x = unit(f − pool mean), a whitened row is x · basis / spread, in d dimensions. The rows' shrunken covariance
    is the identity.

    Attributes:
        junk: The pool ids that are left out, since they belong to no class.
        ids: The pool ids that the mixture is fitted to: all the others, or a random subset of a large pool.
        sample: Their rows.
        places: The index in `sample` of each pool id, or −1.
        columns: `sample.whitened`, transposed.
        relative_variance: Each component's shrunken variance over a typical eigenvalue, shape `(d,)`.
        spread: Each component's shrunken standard deviation, shape `(d,)`.
        whitener: The map from centred embeddings to whitened rows, shape `(d, D)`.
        text: The class names' embeddings as whitened rows, shape `(K, d)`.
    """

    def __init__(
        self, pool: Pool, settings: TransductiveSettings, rng: np.random.Generator, junk: ArrayLike = ()
    ) -> None:
        self.pool, self.junk, n_classes = pool, np.array(junk, np.int64), len(pool.classes)
        most = max(settings.most_rows, _ROWS_PER_CLASS * n_classes)
        ids = np.delete(np.arange(pool.size), self.junk)
        self.ids = ids = ids if len(ids) <= most else rng.choice(ids, most, replace=False)
        self.places = np.full(pool.size, -1)
        self.places[ids] = np.arange(len(ids))

        features = pool.features(ids)
        centred = centre(features, self.pool.mean)
        columns = centred.T.contiguous()
        variances, basis = torch.linalg.eigh(dot_rows(columns, columns) / len(ids))
        kept = min(max(settings.dimensions, 2 * n_classes), pool.dim, len(ids))
        variances, basis = variances.flip(0)[:kept].clamp(min=0), basis.flip(1)[:, :kept]
        unit = typical_eigenvalue(variances, _LEAST_VARIANCE / pool.dim)
        self.relative_variance = variances / unit + settings.shrinkage
        self.spread = (unit * self.relative_variance).sqrt()
        self.whitener = (basis / self.spread).T.contiguous()

        self.sample = self._rows(centred, features)
        self.columns = self.sample.whitened.T.contiguous()

        text = normalize(pool.classes.zero_shot.weights.unflatten(0, (n_classes, -1)).sum(dim=1), dim=1)
        length = _TEXT_LENGTH * min(1, kept / _AT_DIMENSIONS) ** 0.5
        self.text = length * normalize(dot_rows(text - text.mean(dim=0), self.whitener), dim=1)

    def rows(self, ids: np.ndarray) -> Rows:
        """Return the rows of any pool ids, whether or not they are in `sample`."""
        features = self.pool.features(ids)
        return self._rows(centre(features, self.pool.mean), features)

    def _rows(self, centred: Tensor, features: Tensor) -> Rows:
        return Rows(dot_rows(centred, self.whitener), self.pool.classes.zero_shot.logits(features))

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self


def typical_eigenvalue(descending: Tensor, least: float) -> Tensor:
    """Return an eigenvalue from past the few large ones, as a unit that carries over between data sets."""
    return descending[min(_TYPICAL_RANK, len(descending) // 2)].clamp(min=least)


def pool_agreement(pool: Pool, ids: np.ndarray, targets: Tensor) -> float:
    """Return how far the pool confirms the labels' uneven class counts, from 0 to 1.

    Uneven counts may only mean that a user began with one class. Either of two signs confirms them. The classes with
    more than their share of labels lie around the pool's mean, so that seen from there their images are no more alike
    than any two. Or zero-shot finds the same excess in the pool.
    """
    counts = targets.sum(dim=0)
    excess = counts - counts.mean()
    surplus = targets @ (excess.clamp(min=0) / counts.clamp(min=1e-6))  # (m,) the part of each label that is excess
    inputs = centre(pool.features(ids), pool.mean)
    pairs = (surplus @ targets).square().sum() - surplus @ surplus
    if pairs < 1e-3:  # no class has two labels and more than its share
        return 1.0
    likeness = ((surplus @ inputs).square().sum() - surplus @ surplus) / pairs  # their mean cosine
    central = float((APART - likeness + COSINE_SPREAD / pairs.sqrt()) / (APART - CENTRAL))
    if central >= 1:
        return 1.0
    found = pool.samples(np.arange(0, pool.size, 1 + pool.size // _COUNTED_ROWS)).zero_shot.mean(dim=0)
    beyond_chance = excess @ excess - (counts.sum() - counts.mean())
    slope = counts.sum() * (found @ excess) / beyond_chance.clamp(min=1)
    return min(1.0, max(0.0, central, float((slope - UNECHOED) / (ECHOED - UNECHOED))))


def nearest_counts(space: WhitenedPool, labelled: Tensor) -> Tensor:
    """Return `(m,)`: how many rows of the pool lie nearest to each of the `labelled` rows `(m, d)`."""
    anchors = normalize(labelled * space.spread, dim=1) * space.spread  # undoes the whitening, on both sides
    blocks = space.sample.whitened.split(_BLOCK_ROWS)
    return torch.bincount(torch.cat([dot_rows(rows, anchors).argmax(1) for rows in blocks]), minlength=len(labelled))


def expected_shares(counts: Tensor, reached: Tensor, agreement: float = 1.0) -> Tensor:
    """Estimate each class's share of the pool, shape `(K,)`.

    Equal shares are moved toward `reached`, the numbers of images nearest to each class's labels, as far as those
    differ beyond chance (James–Stein). Agents ask most about the hard classes, so uneven label `counts` are evidence
    only where `reached` agrees. Labels are also nearest to the images of classes that have none, so the move is scaled
    by `agreement`, from `pool_agreement`.
    """
    even = counts.mean().clamp(min=1e-6)
    reached = reached * counts.sum() / reached.sum().clamp(min=1e-6)
    chi_square = ((counts - even) @ (reached - even) / even).clamp(min=1e-6)
    evidence = (1 - _DISPERSION * (len(counts) - 1) / chi_square).clamp(min=0)
    sizes = even.lerp(reached, agreement * evidence) + _ABSENT_LABELS
    return sizes / sizes.sum()


def balanced_responsibilities(scores: Tensor, bias: Tensor, unseen_variance: float) -> tuple[Tensor, Tensor]:
    """Run the E step: return each row's responsibilities `(n, K)`, and the class bias `(K,)` for the next step.

    Two damped Sinkhorn steps even out the class sizes, but only as far as their spread could be error of estimation,
    whose variance in the log sizes is `unseen_variance`.
    """
    free = scores.softmax(dim=1)
    variance = (free.sum(dim=0) + 1).log().var(correction=0)
    strength = unseen_variance**2 / (unseen_variance**2 + variance**2 + 1e-12)
    even = len(scores) / scores.shape[1] + 1
    for _ in range(2):
        odds = bias.exp()
        sizes = odds * ((free @ odds).reciprocal() @ free)
        bias = strength * (bias - ((sizes + 1) / even).log())
    shares = free.mul_(bias.exp())
    return shares.div_(shares.sum(dim=1, keepdim=True)), bias
