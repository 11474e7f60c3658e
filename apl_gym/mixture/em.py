"""A few steps of EM for a Gaussian mixture with one covariance, started from the class names and the paid labels.

What the paid labels say when each is held out: which of them are wrong, and which classifier to believe.
"""

import itertools
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from apl_gym.config.learner_settings import TransductiveSettings
from apl_gym.core.trust import trust_in_names
from apl_gym.mixture.blend import usual_blend
from apl_gym.mixture.space import Space, balanced, expected_shares, pool_agreement, reach
from apl_gym.utils.devices import dot_rows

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


_FOLDS, _FOLD_STEPS = 4, 3
# Of the usual scales: the mixture's, the ridge regression's and the zero-shot logits'.
_FACTORS = tuple(itertools.product((1 / 8, 1 / 4, 1 / 2, 1, 2, 4), (1 / 2, 1, 2, 4, 8), (1 / 4, 1 / 2, 1, 2)))
_FACTOR_SPREAD = 0.7  # of the log-normal prior around the usual scales
_RATES = (0.0, 0.02, *(twentieths / 20 for twentieths in range(1, 19)))
_RATE_PRIOR = 4  # labels taken as right beforehand
_SURPRISE = 0.005  # the chance that the classifier knows nothing of an image
_RULED_OUT = 0.002  # a rate of 0 starts at a probability of 0.2, so this is a Bayes factor of about 100
_SURE, _SLIP = 0.9, 0.1


class Verdict(NamedTuple):
    clean: Tensor  # (m,) each label's probability of being right
    noise_rate: float
    scales: Tensor  # (3,) as in `Problem.usual_scales`
    believed: Tensor  # (m,) whether the classifier must agree with each label


def cross_check(problem: Problem, targets: Tensor, weights: Tensor) -> Verdict:
    folds = targets.argmax(dim=1).argsort(stable=True).argsort() % _FOLDS  # spreads each class over the folds
    mixture_scores, ridge_scores = torch.zeros_like(targets), problem.labelled_guess.clone()
    for fold in range(min(_FOLDS, len(targets))):
        held = folds == fold
        mixture, ridge = problem.fit(weights * ~held, _FOLD_STEPS)
        mixture_scores += held[:, None] * mixture(problem.labelled)
        ridge_scores += held[:, None] * ridge(problem.labelled)
    return weigh(torch.stack([mixture_scores, ridge_scores, problem.zero_shot], dim=2), problem.usual_scales, targets)


def weigh(scores: Tensor, usual_scales: Tensor, targets: Tensor) -> Verdict:
    """Posterior means over a grid of the scales and of the rate at which the oracle names any other class.

    `scores` (m, K, 3) are those of the three classifiers, each row from a fit that did not see its label.
    """
    n_classes, factors = targets.shape[1], torch.tensor(_FACTORS, device=targets.device)
    scales = factors * usual_scales
    scale_prior = -(factors.log() / _FACTOR_SPREAD).square().sum(dim=1) / 2
    agreement = torch.stack([((scores @ some).softmax(dim=1) * targets).sum(dim=1) for some in scales])
    agreement = (1 - _SURPRISE) * agreement + _SURPRISE / n_classes
    # Held out, a class's only label leaves just the name to speak for it. The name may mean nothing, and how it
    # fares says nothing of the scales that suit a class with a label.
    in_class = targets @ targets.sum(dim=0)
    usual = (scale_prior.softmax(dim=0) @ agreement).clamp(min=1 / n_classes)
    agreement = torch.where(in_class < 1.5, usual, agreement)

    rates = torch.tensor(_RATES, device=targets.device)[:, None, None]
    right = (1 - rates) * agreement  # (rates, scales, m)
    either = right + rates * (1 - agreement).clamp(min=0) / max(1, n_classes - 1)
    log_prior = _RATE_PRIOR * (1 - rates[:, 0]).log() + scale_prior
    posterior = (either.log().sum(dim=2) + log_prior).flatten().softmax(dim=0).view_as(log_prior)
    clean = (posterior[:, :, None] * right / either).sum(dim=(0, 1)).clamp(max=1)
    by_rate = posterior.sum(dim=1)
    # Hard images surprise a classifier too. Until the oracle is seen to err, only a plain slip is overruled, and
    # never in a class that has just a label or two.
    believed = clean > _SURE if by_rate[0] < _RULED_OUT else (clean > _SLIP) | (in_class < 2.5)
    return Verdict(clean, float(by_rate @ rates.flatten()), posterior.sum(dim=0) @ scales, believed)
