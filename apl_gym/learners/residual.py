"""The `residual` learner: a linear model of the zero-shot classifier's errors. It needs no text encoder."""

import numpy as np
import torch
from torch import Tensor
from typing_extensions import override

from apl_gym.config.env_settings import EnvSettings
from apl_gym.config.learner_settings import ResidualSettings
from apl_gym.core.learner import Head, Learner, LinearHead, TextHead, is_oracle_label
from apl_gym.core.pool import MIN_NORM, Pool, centre
from apl_gym.core.trust import label_support, trust_in_names
from apl_gym.learners.gradient import GradientLearner
from apl_gym.mixture.space import pool_agreement
from apl_gym.training.ridge import Ridge
from apl_gym.utils.devices import dot_rows

# Chosen on validation data.
PRIOR_PRECISION = 0.5  # of the belief that zero-shot is calibrated; it is worth two or three labels
HALVED_AT = 5  # examples a class, by weight
NOISY_PRIOR, FLOOR_SLOPE = 0.3, 0.4  # the prior's floor rises to the first, with the share of unsupported labels
ONE_SIDED_PRIOR = 0.6  # its floor where the labels are one-sided, times the share of classes that they leave out
SUREST_PRIOR = 0.45  # beyond it the logits are scaled down, or they would be surer than zero-shot is right
DISPERSION = 1.5  # agents ask less evenly than chance would
_GRADIENT_PRIOR = 0.3  # not estimated, since the labels that would judge zero-shot may be the wrong ones


class Residual(Learner):
    """Ridge regression in closed form, on top of the zero-shot classifier as far as the labels confirm it.

    With x = unit(f − pool mean), the logits are scale · (prior · zero-shot probabilities + intercept + xW).

    Attributes:
        coefficients: Wᵀ, shape `(K, D)`, or None before the first `fit`.
        intercept: Shape `(K,)`.
        prior: The weight of the zero-shot probabilities.
        scale: The factor on the logits.
    """

    def __init__(self, settings: ResidualSettings | None = None) -> None:
        self.settings = settings or ResidualSettings()
        self.coefficients: Tensor | None = None
        self.intercept = torch.zeros(0)
        self.prior, self.scale = 1.0, self.settings.scale

    @classmethod
    @override
    def trains_on_views(cls, settings: EnvSettings) -> bool:
        return needs_gradient(settings) and settings.residual.schedule == "paper"

    @override
    def reset(self, pool: Pool, rng: np.random.Generator) -> None:
        super().reset(pool, rng)
        self.coefficients = None

    @override
    def fit(self, ids: np.ndarray, targets: Tensor, weights: Tensor) -> None:
        if not len(ids):
            return
        settings, n_classes = self.settings, targets.shape[1]
        features, zero_shot = self.pool.samples(ids)
        inputs = centre(features, self.pool.mean)
        # Pseudo-labels echo their teacher, so only the oracle's labels say what the prior mean is.
        from_oracle = is_oracle_label(weights)
        is_mixed = bool(from_oracle.any() and not from_oracle.all())
        trusted = from_oracle if is_mixed else slice(None)
        trusted_ids = ids[from_oracle.cpu().numpy()] if is_mixed else ids
        ridge = Ridge(inputs[trusted], weights[trusted], settings.ridge)

        influence = influence_on_mean(ridge)
        unevenness = unevenness_of(targets[trusted], ridge.weights, influence)
        # Unevenness that the pool does not share says only where the labeller looked.
        one_sided = unevenness * (1 - pool_agreement(self.pool, trusted_ids, targets[trusted])) if unevenness else 0.0
        unevenness -= one_sided

        if settings.prior == "auto":
            per_class = float(weights.sum()) / n_classes
            # The prior fades, since the best weight for squared error lets zero-shot's confident mistakes stand.
            self.prior = likeliest_prior(ridge, targets[trusted], zero_shot[trusted]) / (1 + per_class / HALVED_AT)
            floor = prior_floor(inputs[trusted], targets[trusted], one_sided)
            # Names that do not fit the pool have only the weight that the labels earn them.
            granted = self.pool.alignment if self.pool.classes.have_meaning else 0.0
            if floor > self.prior or granted < 1:
                trust = trust_in_names(self.pool, trusted_ids, targets[trusted])
                self.prior = max(self.prior * (granted + (1 - granted) * trust), floor * trust)
            self.scale = settings.scale / max(1, self.prior / SUREST_PRIOR)
            # A class with a label would take the images of those without.
            covered = float((weights @ targets).clamp(max=1).mean())
            damping = ((1 - one_sided) * min(1, per_class) + one_sided * covered) ** 0.5
        else:
            self.prior, self.scale, damping = settings.prior, settings.scale, 1
        errors = targets - self.prior * zero_shot

        self.intercept = targets.new_zeros(n_classes)
        if settings.intercept:
            offsets = errors[trusted].T @ influence
            self.intercept = unevenness * (offsets - offsets.mean())
            # Self-training fills every class alike, which for a rare class takes wrong labels.
            sizes = 1 + unevenness * (n_classes * targets[trusted].mean(dim=0) - 1)
            weights = torch.where(from_oracle, weights, weights * (targets @ sizes.clamp(max=1)))
        if is_mixed:
            ridge = Ridge(inputs, weights, settings.ridge)
        self.coefficients = damping * ridge.coefficients(errors - self.intercept)

    @override
    def logits(self, features: Tensor) -> Tensor:
        return self.logits_given(features, self.pool.classes.zero_shot.logits(features).softmax(dim=-1))

    @override
    def logits_given(self, features: Tensor, zero_shot: Tensor) -> Tensor:
        if self.coefficients is None:
            return self.pool.classes.zero_shot.logits(features)
        # xW is expanded, so that the centred features, as large as the input, are never formed.
        mean, scale = self.pool.mean, self.scale
        products = dot_rows(features, torch.cat([self.coefficients, mean[None]]))
        distances = (1 - 2 * products[:, -1:] + mean @ mean).clamp(min=MIN_NORM**2).sqrt()
        correction = (products[:, :-1] - self.coefficients @ mean).mul_(scale / distances)
        return correction.add_(zero_shot, alpha=scale * self.prior).add_(self.intercept, alpha=scale)

    @override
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


class GradientResidual(Residual, GradientLearner):
    """The same model trained by gradient descent, which GCE and JoAPR need.

    Each round starts from W = 0, and so forgets what it memorised in the last.
    """

    settings: ResidualSettings

    @override
    def fit(self, ids: np.ndarray, targets: Tensor, weights: Tensor) -> None:
        self.prior = _GRADIENT_PRIOR if self.settings.prior == "auto" else self.settings.prior
        self.intercept = targets.new_zeros(len(self.pool.classes))
        self.coefficients = coefficients = targets.new_zeros(len(self.pool.classes), self.pool.dim)
        self.descend([coefficients], lambda: self.logits, ids, targets, weights)
        self.coefficients = coefficients.detach()


def needs_gradient(settings: EnvSettings) -> bool:
    """Say whether the settings ask for `GradientResidual` and not the closed form."""
    return settings.residual.by_gradient or settings.training != "plain"


def likeliest_prior(ridge: Ridge, targets: Tensor, zero_shot: Tensor) -> float:
    """Estimate the zero-shot probabilities' weight: about 1 where the names are good, 0 where they mean nothing."""
    guesses = zero_shot - 1 / targets.shape[1]
    weighted = ridge.precision_times(guesses)
    likeliest = ((weighted * targets).sum() + PRIOR_PRECISION) / ((weighted * guesses).sum() + PRIOR_PRECISION)
    return float(likeliest.clamp(min=0))


def prior_floor(inputs: Tensor, targets: Tensor, one_sided: float) -> float:
    """Return the least weight that good names should keep, if the labels are noisy or leave classes out.

    Wrong labels shrink the likeliest weight just when it is needed. Unlike poor names, they disagree with each other.
    """
    unsupported = 1 - float(label_support(inputs, targets).mean())
    left_out = float((targets.sum(dim=0) < 0.5).float().mean())
    return max(min(NOISY_PRIOR, FLOOR_SLOPE * unsupported), ONE_SIDED_PRIOR * one_sided * left_out)


def influence_on_mean(ridge: Ridge) -> Tensor:
    """Return each example's share `(m,)` in the generalised least-squares estimate of the outputs' mean."""
    influence = ridge.precision_times(torch.ones_like(ridge.weights[:, None]))[:, 0]
    return influence / influence.sum()


def unevenness_of(targets: Tensor, weights: Tensor, influence: Tensor) -> float:
    """Return how far the classes' label counts differ beyond chance, from 0 to 1.

    A class that fills the pool lies around the pool's mean, where xW cannot reach it. Agents also ask unevenly, but
    then about a region, which xW explains. So uneven counts are evidence only as far as what is left of them agrees.
    """
    n_classes = targets.shape[1]
    excess = targets.T @ weights - weights.sum() / n_classes
    chi_square = (n_classes * excess @ (targets.T @ influence)).clamp(min=1e-6)
    return float((1 - DISPERSION * (n_classes - 1) / chi_square).clamp(min=0))  # James–Stein
