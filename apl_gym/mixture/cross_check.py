"""What the paid labels say when each is held out: which of them are wrong, and which of two classifiers to believe."""

import itertools
from typing import NamedTuple

import torch
from torch import Tensor

from apl_gym.mixture.em import Problem

USUAL_SCALES = (0.175, 2.5)  # of the mixture's scores and the ridge regression's

_FOLDS, _FOLD_STEPS = 4, 3
_FACTORS = tuple(itertools.product((1 / 8, 1 / 4, 1 / 2, 1, 2, 4), (1 / 4, 1 / 2, 1, 2, 4, 8)))
_FACTOR_SPREAD = 0.7  # of the log-normal prior around the usual scales
_RATES = (0.0, 0.02, *(twentieths / 20 for twentieths in range(1, 19)))
_RATE_PRIOR = 4  # labels taken as right beforehand
_SURPRISE = 0.005  # the chance that the classifier knows nothing of an image


class Verdict(NamedTuple):
    clean: Tensor  # (m,) each label's probability of being right
    noise_rate: float
    scales: tuple[float, float]


def cross_check(problem: Problem, targets: Tensor, weights: Tensor) -> Verdict:
    folds = targets.argmax(dim=1).argsort(stable=True).argsort() % _FOLDS  # spreads each class over the folds
    mixture_scores, ridge_scores = torch.zeros_like(targets), problem.labelled_guess.clone()
    for fold in range(min(_FOLDS, len(targets))):
        held = folds == fold
        mixture, ridge = problem.fit(weights * ~held, _FOLD_STEPS)
        mixture_scores += held[:, None] * mixture(problem.labelled)
        ridge_scores += held[:, None] * ridge(problem.labelled)
    return weigh(mixture_scores, ridge_scores, targets)


def weigh(mixture_scores: Tensor, ridge_scores: Tensor, targets: Tensor) -> Verdict:
    """Posterior means over a grid of the two scales and of the rate at which the oracle names any other class."""
    n_classes, factors = targets.shape[1], torch.tensor(_FACTORS, device=targets.device)
    scales = factors * torch.tensor(USUAL_SCALES, device=targets.device)
    agreement = torch.stack([((a * mixture_scores + b * ridge_scores).softmax(1) * targets).sum(1) for a, b in scales])
    agreement = (1 - _SURPRISE) * agreement + _SURPRISE / n_classes
    # Held out, a class's only label leaves just the name to speak for it, and the name may mean nothing.
    is_alone = targets @ targets.sum(dim=0) < 1.5
    agreement = agreement.maximum(is_alone / n_classes)

    rates = torch.tensor(_RATES, device=targets.device)[:, None, None]
    right = (1 - rates) * agreement  # (rates, scales, m)
    either = right + rates * (1 - agreement).clamp(min=0) / max(1, n_classes - 1)
    log_prior = _RATE_PRIOR * (1 - rates[:, 0]).log() - (factors.log() / _FACTOR_SPREAD).square().sum(dim=1) / 2
    posterior = (either.log().sum(dim=2) + log_prior).flatten().softmax(dim=0).view_as(log_prior)
    mixture_scale, ridge_scale = (posterior.sum(dim=0) @ scales).cpu().tolist()
    clean = (posterior[:, :, None] * right / either).sum(dim=(0, 1)).clamp(max=1)
    return Verdict(clean, float(posterior.sum(dim=1) @ rates.flatten()), (mixture_scale, ridge_scale))
