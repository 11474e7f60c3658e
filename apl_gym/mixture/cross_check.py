"""What the paid labels say when each is held out: which of them are wrong, and which classifier to believe."""

import itertools
from typing import NamedTuple

import torch
from torch import Tensor

from apl_gym.mixture.em import Problem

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
