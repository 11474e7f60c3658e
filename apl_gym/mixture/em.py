"""A Gaussian mixture with one shared covariance, fitted by a few steps of EM from the class names and the labels.

The classifier is a weighted sum of three: the mixture's discriminant, ridge regression, and zero-shot. Their weights
are called the *scales*. Cross-validation on the labels tunes the scales and finds wrong labels, and a last correction
makes the classifier agree with the labels that are believed.
"""

import itertools
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import one_hot

from apl_gym.config.learner_settings import TransductiveSettings
from apl_gym.core.trust import trust_in_names
from apl_gym.mixture.space import (
    WhitenedPool,
    balanced_responsibilities,
    expected_shares,
    nearest_counts,
    pool_agreement,
)
from apl_gym.utils.devices import dot_rows

# Chosen together on validation data.
_RIDGE_PENALTY = 0.5
_START_RIDGE, _START_ZERO_SHOT = 25.0, 0.5  # their weights in the scores of the first E step
_E_STEP_SCALE = 0.63  # the inverse temperature of the later ones
_LAST_LABEL_WEIGHT = 0.2  # of `label_weight`: once the pool is sorted, the labels need not lead
_PRIOR_TILT = 0.4  # the power of a component's variance by which the means are shrunk less along it
_EVENING = 1 / 3  # the power of a class's squared length by which its discriminant is divided
_OFFSET = 0.75  # the factor on that squared length in the bias, which Fisher has at 1/2
_SIZE_WEIGHT = 2.0  # of the log class shares in the bias

# The default scales. "Guess" is the zero-shot probabilities' weight, and "lone" is for a pool of one image a class.
_MIXTURE_SCALE, _RIDGE_SCALE, _ZERO_SHOT_SCALE, _GUESS = 0.175, 2.5, 0.25, 0.5
_LONE_RIDGE_SCALE, _LONE_GUESS = 15.0, 0.3
_ENOUGH_ROWS = 9  # a class, for the mixture to count in full

# Cross-validation.
_FOLDS, _FOLD_STEPS = 4, 3
# Of the default scales: the mixture's, the ridge regression's and the zero-shot logits'.
_FACTORS = tuple(itertools.product((1 / 8, 1 / 4, 1 / 2, 1, 2, 4), (1 / 2, 1, 2, 4, 8), (1 / 4, 1 / 2, 1, 2)))
_FACTOR_SPREAD = 0.7  # of the log-normal prior around the default scales
_RATES = (0.0, 0.02, *(twentieths / 20 for twentieths in range(1, 19)))
_RATE_PRIOR = 4  # labels taken as right beforehand
_SURPRISE = 0.005  # the chance that the classifier knows nothing of an image
_RULED_OUT = 0.002  # a rate of 0 starts at a probability of 0.2, so this is a Bayes factor of about 100
_SURE, _SLIP = 0.9, 0.1  # how clean a label must be to be believed: from a noisy oracle, and from any other

# The margin correction.
_MARGIN = 0.2  # in logits; a wider one moves unlabelled images too, and costs accuracy
_MOST_PASSES = 50
_DAMPING = 0.05  # keeps the step finite where two rows are copies


class Linear(NamedTuple):
    """A linear classifier of whitened rows."""

    weights: Tensor  # (K, d)
    bias: Tensor  # (K,)

    def __call__(self, whitened: Tensor) -> Tensor:
        """Return scores `(n, K)` for rows `(n, d)`."""
        return dot_rows(whitened, self.weights) + self.bias


class Mixture:
    """The mixture model for one round's labels. It can be fitted many times, with some labels held out.

    Attributes:
        labelled: The labelled images' whitened rows, shape `(m, d)`.
        zero_shot: Their zero-shot logits, shape `(m, K)`.
        zero_shot_share: The weight of the zero-shot probabilities in the ridge regression's prior mean.
        labelled_guess: That prior mean for the labelled images, shape `(m, K)`.
        default_scales: The scales before any cross-validation, shape `(3,)`.
    """

    def __init__(self, space: WhitenedPool, ids: np.ndarray, targets: Tensor, settings: TransductiveSettings) -> None:
        self._space, self._targets, self._settings = space, targets, settings
        self.labelled, self.zero_shot = space.rows(ids)
        trust = trust_in_names(space.pool, ids, targets)
        self.default_scales, self.zero_shot_share = choose_scales(len(space.ids), targets, trust)
        self.labelled_guess = self.zero_shot_share * self.zero_shot.softmax(dim=1)
        guess = self.zero_shot_share * space.sample.zero_shot.softmax(dim=1)
        self._start = _START_RIDGE * guess + _START_ZERO_SHOT * trust * space.sample.zero_shot
        self._text = trust * space.text
        # From all the labels, held out or doubted too: a rare class would otherwise be doubted into being rarer.
        reached = nearest_counts(space, self.labelled).to(targets.dtype) @ targets
        self._expected = expected_shares(targets.sum(dim=0), reached, pool_agreement(space.pool, ids, targets))
        sampled = np.flatnonzero(space.places[ids] >= 0)
        self._sampled = torch.as_tensor(sampled, device=targets.device)
        self._places = torch.as_tensor(space.places[ids[sampled]], device=targets.device)

    def fit(self, weights: Tensor, steps: int) -> tuple[Linear, Linear]:
        """Run EM, with a weight `(m,)` for each label. A weight of 0 holds a label out.

        Returns:
            The mixture's discriminant, and the ridge regression, which is to be added to its prior mean.
        """
        space, settings, expected = self._space, self._settings, self._expected
        weighted_targets = weights[:, None] * self._targets
        label_sums, label_counts = weighted_targets.T @ self.labelled, weighted_targets.sum(dim=0)
        ridge = self._ridge(weights, expected - expected.mean())
        scores = _START_RIDGE * ridge(space.sample.whitened) + self._start
        clamp = weights[self._sampled, None].clamp(max=1)
        unseen_variance = settings.balance / max(1, len(weighted_targets) / weighted_targets.shape[1]) ** 0.5
        bias = torch.zeros_like(label_counts)
        for step in range(1, steps + 1):
            responsibilities, bias = balanced_responsibilities(scores, bias, unseen_variance)
            responsibilities[self._places] = responsibilities[self._places].lerp(self._targets[self._sampled], clamp)
            sums, counts = dot_rows(responsibilities.T.contiguous(), space.columns), responsibilities.sum(dim=0) + 1e-3
            lead = settings.label_weight * (_LAST_LABEL_WEIGHT if step == steps else 1)
            means = self._means(sums + lead * label_sums, counts + lead * label_counts)
            mixture = discriminant(means, sums / (counts[:, None] * len(responsibilities)).sqrt())
            mixture.bias.add_(expected.log(), alpha=_SIZE_WEIGHT)
            if step < steps:
                scores = mixture(space.sample.whitened).mul_(_E_STEP_SCALE)
        return mixture, ridge

    def _ridge(self, weights: Tensor, intercept: Tensor) -> Linear:
        """Regress as `residual` does. A class that fills the pool lies at the origin, and needs the intercept."""
        weighted = self.labelled.T * weights
        gram = weighted @ self.labelled + torch.diag(_RIDGE_PENALTY / self._space.spread.square())
        errors = self._targets - self.labelled_guess - intercept
        return Linear(torch.cholesky_solve(weighted @ errors, torch.linalg.cholesky(gram)).T.contiguous(), intercept)

    def _means(self, sums: Tensor, counts: Tensor) -> Tensor:
        """Return class means that are drawn toward the names, and shrunk more where the pool varies little."""
        weight = self._settings.text_weight
        return (sums + weight * self._text) / (counts[:, None] + weight * self._space.relative_variance**-_PRIOR_TILT)


def choose_scales(rows: int, targets: Tensor, trust: float) -> tuple[Tensor, float]:
    """Choose the scales before any label is held out.

    A pool of one image a class has no clusters to find. Ridge regression then takes over, as classes get labels.

    Args:
        rows: The size of the pool.
        targets: The labels, shape `(m, K)`.
        trust: The trust in the class names, from 0 to 1.

    Returns:
        The scales `(3,)`, and the weight of the zero-shot probabilities in the ridge regression's prior mean.
    """
    clustered = min(1.0, max(0.0, (rows / targets.shape[1] - 1) / (_ENOUGH_ROWS - 1)))
    lone = (1 - clustered) * float(targets.sum(dim=0).clamp(max=1).mean())
    scales = [
        clustered * _MIXTURE_SCALE,
        _RIDGE_SCALE + lone * (_LONE_RIDGE_SCALE - _RIDGE_SCALE),
        trust * (1 - lone) * _ZERO_SHOT_SCALE,
    ]
    return torch.tensor(scales, device=targets.device), trust * (_GUESS + lone * (_LONE_GUESS - _GUESS))


def discriminant(means: Tensor, between: Tensor) -> Linear:
    """Return Fisher's discriminant, for the within-class covariance I − betweenᵀ·between.

    That is inverted by Woodbury's identity. The classes' lengths are then partly evened, since one with few images has
    a mean that is shrunk too far.
    """
    inner = -between @ between.T
    inner.diagonal().add_(1 + 1e-4)  # against rounding, where classes are single points
    weights = means + torch.cholesky_solve(between @ means.T, torch.linalg.cholesky(inner)).T @ between
    squares = (weights * means).sum(dim=1).clamp(min=1e-6)
    stretch = (squares / squares.mean()) ** -_EVENING
    return Linear(stretch[:, None] * weights, -_OFFSET * stretch.square() * squares)


class CrossValidation(NamedTuple):
    """What the held-out labels say of the oracle and of the three classifiers."""

    clean: Tensor  # (m,) each label's probability of being right
    noise_rate: float
    scales: Tensor  # (3,) as in `Mixture.default_scales`
    believed: Tensor  # (m,) whether the classifier must agree with each label
    logits: Tensor  # (m, K) for each image, from a fit that did not see its label


def cross_validate(model: Mixture, targets: Tensor, weights: Tensor) -> CrossValidation:
    """Hold out the labels in four folds, to find the wrong ones and to tune the scales."""
    folds = targets.argmax(dim=1).argsort(stable=True).argsort() % _FOLDS  # spreads each class over the folds
    mixture_scores, ridge_scores = torch.zeros_like(targets), model.labelled_guess.clone()
    for fold in range(min(_FOLDS, len(targets))):
        held = folds == fold
        mixture, ridge = model.fit(weights * ~held, _FOLD_STEPS)
        mixture_scores += held[:, None] * mixture(model.labelled)
        ridge_scores += held[:, None] * ridge(model.labelled)
    scores = torch.stack([mixture_scores, ridge_scores, model.zero_shot], dim=2)
    return posterior_over_scales(scores, model.default_scales, targets)


def posterior_over_scales(scores: Tensor, default_scales: Tensor, targets: Tensor) -> CrossValidation:
    """Take posterior means over a grid of the scales and of the rate at which the oracle names any other class.

    `scores` `(m, K, 3)` are those of the three classifiers, each row from a fit that did not see its label.
    """
    n_classes, factors = targets.shape[1], torch.tensor(_FACTORS, device=targets.device)
    scales = factors * default_scales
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
    tuned = posterior.sum(dim=0) @ scales
    return CrossValidation(clean, float(by_rate @ rates.flatten()), tuned, believed, (scores * tuned).sum(dim=2))


def margin_correction(rows: Tensor, logits: Tensor, labels: Tensor) -> Tensor:
    """Return weights `(K, d)` to add, so that each of `rows` `(m, d)`, now scored `logits`, gets its label.

    Each pass takes the shortest step that lifts the contradicted labels over their strongest rivals, as a
    passive-aggressive classifier does. Where no linear classifier fits all the labels, the best pass is kept.
    """
    n_classes = logits.shape[1]
    own = one_hot(labels, n_classes).to(logits.dtype)
    change = best = rows.new_zeros(n_classes, rows.shape[1])
    fewest = len(rows) + 1
    for _ in range(_MOST_PASSES):
        scores = logits + rows @ change.T
        rival_scores, rivals = scores.masked_fill(own > 0, -torch.inf).max(dim=1)
        leads = (scores * own).sum(dim=1) - rival_scores
        short = leads < _MARGIN / 2
        if (count := int(short.sum())) < fewest:
            best, fewest = change, count
        if not count:
            break
        wanted = (_MARGIN - leads[short, None]) / 2 * (own[short] - one_hot(rivals[short], n_classes))
        gram = rows[short] @ rows[short].T
        gram.diagonal().add_(_DAMPING * gram.diagonal().mean() + 1e-6)
        change = change + torch.cholesky_solve(wanted, torch.linalg.cholesky(gram)).T @ rows[short]
    return best
