"""A few steps of EM for a Gaussian mixture with one covariance, started from the class names and the paid labels."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from apl_gym.hardware import dot_rows
from apl_gym.mixture.blend import usual_blend
from apl_gym.mixture.settings import TransductiveSettings
from apl_gym.mixture.sizes import balanced, expected_shares, pool_agreement, reach
from apl_gym.mixture.space import Space
from apl_gym.trust import trust_in_names

# Chosen together on validation data: see docs/transductive.md.
_RIDGE = 0.5
_START_RIDGE, _START_ZERO_SHOT, _E_STEP_SCALE = 25.0, 0.5, 0.63
_LAST_LABEL_WEIGHT = 0.2  # of `label_weight`: once the pool is sorted, the labels need not lead
_PRIOR_TILT, _EVENING, _OFFSET = 0.4, 1 / 3, 0.75
_SIZE_WEIGHT = 2.0


class Linear(NamedTuple):
    """Scores for whitened rows."""

    weights: Tensor  # (K, d)
    bias: Tensor  # (K,)

    def __call__(self, whitened: Tensor) -> Tensor:
        return dot_rows(whitened, self.weights) + self.bias


class Problem:
    """One round's labels in the pool's space. `fit` takes a weight for each, and 0 holds it out."""

    def __init__(self, space: Space, ids: np.ndarray, targets: Tensor, settings: TransductiveSettings) -> None:
        self._space, self._targets, self._settings = space, targets, settings
        self.labelled, self.zero_shot = space.rows(ids)
        trust = trust_in_names(space.pool, ids, targets)
        self.usual_scales, self.zero_shot_share = usual_blend(len(space.ids), targets, trust)
        self.labelled_guess = self.zero_shot_share * self.zero_shot.softmax(dim=1)
        guess = self.zero_shot_share * space.sample.zero_shot.softmax(dim=1)
        self._start = _START_RIDGE * guess + _START_ZERO_SHOT * trust * space.sample.zero_shot
        self._text = trust * space.text
        # From all the labels, held out or doubted too: a rare class would otherwise be doubted into being rarer.
        reached = reach(space, self.labelled).to(targets.dtype) @ targets
        self._expected = expected_shares(targets.sum(dim=0), reached, pool_agreement(space.pool, ids, targets))
        sampled = np.flatnonzero(space.places[ids] >= 0)
        self._sampled = torch.as_tensor(sampled, device=targets.device)
        self._places = torch.as_tensor(space.places[ids[sampled]], device=targets.device)

    def fit(self, weights: Tensor, steps: int) -> tuple[Linear, Linear]:
        """The mixture's discriminant, and the ridge regression. The second is to be added to the zero-shot guess."""
        space, settings, expected = self._space, self._settings, self._expected
        paid = weights[:, None] * self._targets
        paid_sums, paid_counts = paid.T @ self.labelled, paid.sum(dim=0)
        ridge = self._ridge(weights, expected - expected.mean())
        scores = _START_RIDGE * ridge(space.sample.whitened) + self._start
        clamp = weights[self._sampled, None].clamp(max=1)
        unseen_variance = settings.balance / max(1, len(paid) / paid.shape[1]) ** 0.5
        bias = torch.zeros_like(paid_counts)
        for step in range(1, steps + 1):
            shares, bias = balanced(scores, bias, unseen_variance)
            shares[self._places] = shares[self._places].lerp(self._targets[self._sampled], clamp)
            sums, counts = dot_rows(shares.T.contiguous(), space.columns), shares.sum(dim=0) + 1e-3
            lead = settings.label_weight * (_LAST_LABEL_WEIGHT if step == steps else 1)
            means = self._means(sums + lead * paid_sums, counts + lead * paid_counts)
            mixture = discriminant(means, sums / (counts[:, None] * len(shares)).sqrt())
            mixture.bias.add_(expected.log(), alpha=_SIZE_WEIGHT)
            if step < steps:
                scores = mixture(space.sample.whitened).mul_(_E_STEP_SCALE)
        return mixture, ridge

    def _ridge(self, weights: Tensor, intercept: Tensor) -> Linear:
        """As in the `residual` learner. A class that fills the pool lies at the origin, and needs the intercept."""
        weighted = self.labelled.T * weights
        gram = weighted @ self.labelled + torch.diag(_RIDGE / self._space.spread.square())
        errors = self._targets - self.labelled_guess - intercept
        return Linear(torch.cholesky_solve(weighted @ errors, torch.linalg.cholesky(gram)).T.contiguous(), intercept)

    def _means(self, sums: Tensor, counts: Tensor) -> Tensor:
        """Drawn toward the names, and shrunk more along the directions in which the pool varies little."""
        weight = self._settings.text_weight
        return (sums + weight * self._text) / (counts[:, None] + weight * self._space.prominence**-_PRIOR_TILT)


def discriminant(means: Tensor, between: Tensor) -> Linear:
    """Fisher's, where the covariance within classes is I − betweenᵀ·between, inverted by Woodbury's identity.

    The classes' lengths are then partly evened, since one with few images has a mean that is shrunk too far.
    """
    inner = -between @ between.T
    inner.diagonal().add_(1 + 1e-4)  # against rounding, where classes are single points
    weights = means + torch.cholesky_solve(between @ means.T, torch.linalg.cholesky(inner)).T @ between
    squares = (weights * means).sum(dim=1).clamp(min=1e-6)
    stretch = (squares / squares.mean()) ** -_EVENING
    return Linear(stretch[:, None] * weights, -_OFFSET * stretch.square() * squares)
