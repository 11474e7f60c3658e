"""Ridge regression on what the zero-shot classifier gets wrong. It needs no text tower."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from apl_gym.hardware import dot_rows
from apl_gym.heads import SHORTEST, Head, LinearHead, TextHead
from apl_gym.learners.base import Learner
from apl_gym.pool import Pool
from apl_gym.training.ridge import Ridge
from apl_gym.training.settings import ResidualSettings

# Chosen on validation data: see docs/methods.md.
_PRIOR_PRECISION = 0.5  # of the belief that zero-shot is calibrated; it is worth two or three labels
_HALVED_AT = 5  # examples a class, by weight
_SUREST_PRIOR = 0.45  # beyond it the logits are scaled down, or they would be surer than zero-shot is right
_DISPERSION = 1.5  # agents ask less evenly than chance would


class Residual(Learner):
    """Ridge regression on top of a prior mean, which is the zero-shot classifier as far as the labels bear it out.

    With x = unit(f − pool mean), the logits are scale · (prior · zero-shot probabilities + intercept + xW).
    """

    def __init__(self, settings: ResidualSettings | None = None) -> None:
        self.settings = settings or ResidualSettings()
        self.coefficients: Tensor | None = None  # Wᵀ, (K, D)
        self.intercept = torch.zeros(0)  # (K,)
        self.prior, self.scale = 1.0, self.settings.scale

    def reset(self, pool: Pool, rng: np.random.Generator) -> None:
        super().reset(pool, rng)
        self.coefficients = None

    def fit(self, ids: np.ndarray, targets: Tensor, weights: Tensor) -> None:
        if not len(ids):
            return
        settings, n_classes = self.settings, targets.shape[1]
        features, zero_shot = self.pool.samples(ids)
        inputs = normalize(features - self.pool.mean, dim=-1, eps=SHORTEST)
        # Pseudo-labels echo their teacher, so only the paid labels, which weigh 1, say what the prior mean is.
        is_paid = weights == 1
        is_mixed = bool(is_paid.any() and not is_paid.all())
        paid = is_paid if is_mixed else slice(None)
        ridge = Ridge(inputs[paid], weights[paid], settings.ridge)

        if settings.prior == "auto":
            per_class = float(weights.sum()) / n_classes
            # It fades, since the weight that is best for squared error lets zero-shot's confident mistakes stand.
            self.prior = likeliest_prior(ridge, targets[paid], zero_shot[paid]) / (1 + per_class / _HALVED_AT)
            self.scale = settings.scale / max(1, self.prior / _SUREST_PRIOR)
            damping = min(1, per_class) ** 0.5  # a class with a label would take the images of those without
        else:
            self.prior, self.scale, damping = settings.prior, settings.scale, 1
        errors = targets - self.prior * zero_shot

        self.intercept = targets.new_zeros(n_classes)
        if settings.intercept:
            offsets, unevenness = likeliest_intercept(ridge, targets[paid], errors[paid])
            self.intercept = unevenness * offsets
            # Self-training fills every class alike, which for a rare class takes wrong labels.
            sizes = 1 + unevenness * (n_classes * targets[paid].mean(dim=0) - 1)
            weights = torch.where(is_paid, weights, weights * (targets @ sizes.clamp(max=1)))
        if is_mixed:
            ridge = Ridge(inputs, weights, settings.ridge)
        self.coefficients = damping * ridge.coefficients(errors - self.intercept)

    def logits(self, features: Tensor) -> Tensor:
        return self.logits_given(features, self.pool.classes.zero_shot.logits(features).softmax(dim=-1))

    def logits_given(self, features: Tensor, zero_shot: Tensor) -> Tensor:
        if self.coefficients is None:
            return self.pool.classes.zero_shot.logits(features)
        # xW is expanded, so that the centred features, as large as the input, are never formed.
        mean, scale = self.pool.mean, self.scale
        products = dot_rows(features, torch.cat([self.coefficients, mean[None]]))
        distances = (1 - 2 * products[:, -1:] + mean @ mean).clamp(min=SHORTEST**2).sqrt()
        correction = (products[:, :-1] - self.coefficients @ mean).mul_(scale / distances)
        return correction.add_(zero_shot, alpha=scale * self.prior).add_(self.intercept, alpha=scale)

    def head(self) -> Head:
        zero_shot = TextHead.of(self.pool.classes.zero_shot)
        if self.coefficients is None:
            return zero_shot
        return LinearHead(
            **vars(zero_shot),
            mean=self.pool.mean,
            coefficients=self.scale * self.coefficients,
            bias=self.scale * self.intercept,
            probability_weight=self.scale * self.prior,
        )


def likeliest_prior(ridge: Ridge, targets: Tensor, zero_shot: Tensor) -> float:
    """The zero-shot probabilities' likeliest weight: about 1 where the names are good, 0 where they mean nothing."""
    guesses = zero_shot - 1 / targets.shape[1]
    weighted = ridge.precision_times(guesses)
    likeliest = ((weighted * targets).sum() + _PRIOR_PRECISION) / ((weighted * guesses).sum() + _PRIOR_PRECISION)
    return float(likeliest.clamp(min=0))


def likeliest_intercept(ridge: Ridge, targets: Tensor, errors: Tensor) -> tuple[Tensor, Tensor]:
    """The errors' likeliest offsets (K,), and how far the classes' sizes differ beyond chance, from 0 to 1.

    A class that fills the pool lies around the pool's mean, where xW cannot reach it. Agents also ask unevenly, but
    then about a region, which xW explains. So uneven counts are evidence only as far as what is left of them agrees.
    """
    n_classes = targets.shape[1]
    influence = ridge.precision_times(torch.ones_like(targets[:, :1]))[:, 0]
    influence /= influence.sum()
    excess = targets.T @ ridge.weights - ridge.weights.sum() / n_classes
    chi_square = (n_classes * excess @ (targets.T @ influence)).clamp(min=1e-6)
    offsets = errors.T @ influence
    return offsets - offsets.mean(), (1 - _DISPERSION * (n_classes - 1) / chi_square).clamp(min=0)  # James–Stein
