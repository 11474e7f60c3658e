"""The `residual` learner for many tasks at once, in terms of cosines, so that no embedding is touched.

Each function mirrors the one of its name in `residual`, `core.trust` or `mixture.space`. Classes come before examples
in every shape, since torch is several times slower along a short last axis.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from apl_gym.config.learner_settings import ResidualSettings
from apl_gym.core import trust
from apl_gym.learners import residual
from apl_gym.mixture import space


class Examples(NamedTuple):
    """The labelled images of B tasks, padded with zeros to M examples and K classes."""

    whitener: Tensor  # (B, M, M) the inverse of the Cholesky factor of cosines + ridge · I
    products: Tensor  # (B, K, M) the sums of the cosines with each class's examples
    targets: Tensor  # (B, K, M) one-hot
    zero_shot: Tensor  # (B, K, M) probabilities
    logits: Tensor  # (B, K, M) zero-shot logits
    class_mask: Tensor  # (B, K)
    pool_logits: Tensor  # (B, K) the zero-shot logits of the pool's mean
    pool_shares: Tensor  # (B, K) the pool's mean zero-shot probabilities
    alignment: Tensor  # (B,) of the class names with the pool


class Fit(NamedTuple):
    """B classifiers, whose logits are scale · (prior · zero-shot probabilities + intercept + duals @ cosines)."""

    duals: Tensor  # (B, K, M)
    intercept: Tensor  # (B, K)
    prior: Tensor  # (B,)
    scale: Tensor  # (B,)


def whitener_rows(whitener: Tensor, cosines: Tensor, places: Tensor, ridge: float) -> Tensor:
    """Extend the whitener by Q new examples, which is much cheaper than to factor the whole matrix again.

    Args:
        whitener: Of the earlier examples, and 0 in the places of the new ones, shape `(B, M, M)`.
        cosines: Of the new examples with all of them, shape `(B, Q, M)`.
        places: Each new example's place as a one-hot row, or zeros for padding, shape `(B, Q, M)`.
        ridge: The L2 penalty.

    Returns:
        The whitener's rows for the new examples, and zeros for padding, shape `(B, Q, M)`.
    """
    cosines = cosines * places.sum(dim=2, keepdim=True)
    explained = cosines @ whitener.mT
    rest = torch.baddbmm(cosines @ places.mT, explained, explained.mT, alpha=-1)
    rest.diagonal(dim1=1, dim2=2).clamp_(min=0).add_(ridge)
    root = torch.linalg.cholesky(rest)
    return torch.linalg.solve_triangular(root, torch.baddbmm(places, explained, whitener, alpha=-1), upper=False)


def fit(examples: Examples, settings: ResidualSettings) -> Fit:
    """Fit each task as `Residual.fit` does without pseudo-labels. A task without examples gets finite numbers."""
    whitener, targets, zero_shot = examples.whitener, examples.targets, examples.zero_shot
    classes, present, counts = examples.class_mask.float(), targets.sum(dim=1), targets.sum(dim=2)
    n_classes, n_labels = classes.sum(dim=1), counts.sum(dim=1)
    per_class = n_labels / n_classes
    excess = (counts - per_class[:, None]) * classes

    solved = torch.cat([targets, zero_shot, present[:, None]], dim=1) @ whitener.mT @ whitener
    of_targets, of_zero_shot, of_ones = solved.split([classes.shape[1], classes.shape[1], 1], dim=1)

    influence = of_ones / of_ones.sum(dim=2, keepdim=True).clamp(min=1e-12)
    mean_target = (targets * influence).sum(dim=2)
    chi_square = (n_classes * (excess * mean_target).sum(dim=1)).clamp(min=1e-6)
    unevenness = (1 - residual.DISPERSION * (n_classes - 1) / chi_square).clamp(min=0)
    one_sided = unevenness * (1 - _pool_agreement(examples, counts, excess))
    unevenness = unevenness - one_sided

    if settings.prior == "auto":
        even = (classes / n_classes[:, None])[:, :, None]
        weighted = of_zero_shot - even * of_ones
        agreed, spread = ((weighted * each).sum(dim=(1, 2)) for each in (targets, zero_shot - even))
        likeliest = ((agreed + residual.PRIOR_PRECISION) / (spread + residual.PRIOR_PRECISION)).clamp(min=0)
        supported = _label_support(examples, counts)
        unsupported = 1 - supported.sum(dim=1) / n_labels.clamp(min=1)
        covered = counts.clamp(max=1).sum(dim=1) / n_classes
        floor = torch.maximum(
            (residual.FLOOR_SLOPE * unsupported).clamp(max=residual.NOISY_PRIOR),
            residual.ONE_SIDED_PRIOR * one_sided * (1 - covered),
        )
        faded = likeliest / (1 + per_class / residual.HALVED_AT)
        granted, trusted = examples.alignment, _trust_in_names(examples, supported, counts)
        prior = torch.maximum(faded * (granted + (1 - granted) * trusted), floor * trusted)
        prior *= examples.pool_logits.any(dim=1)  # they are all 0 where the names have no meaning
        scale = settings.scale / (prior / residual.SUREST_PRIOR).clamp(min=1)
        damping = ((1 - one_sided) * per_class.clamp(max=1) + one_sided * covered).sqrt()
    else:
        prior, scale, damping = (torch.full_like(n_labels, value) for value in (settings.prior, settings.scale, 1))

    intercept = torch.zeros_like(counts)
    if settings.intercept:
        offsets = mean_target - prior[:, None] * (zero_shot * influence).sum(dim=2)
        intercept = unevenness[:, None] * (offsets - (offsets.sum(dim=1) / n_classes)[:, None]) * classes
    duals = of_targets - prior[:, None, None] * of_zero_shot - intercept[:, :, None] * of_ones
    return Fit(damping[:, None, None] * duals, intercept, prior, scale)


def _pool_agreement(examples: Examples, counts: Tensor, excess: Tensor) -> Tensor:
    """Return `(B,)`: how far the pool confirms the labels' uneven class counts."""
    surplus = excess.clamp(min=0) / counts.clamp(min=1e-6)  # of each label of a class
    alone = (surplus.square() * counts).sum(dim=1)
    pairs = excess.clamp(min=0).square().sum(dim=1) - alone
    has_pairs, pairs = pairs >= 1e-3, pairs.clamp(min=1e-3)
    together = ((surplus[:, None] @ examples.products) * (surplus[:, None] @ examples.targets)).sum(dim=(1, 2))
    likeness = (together - alone) / pairs
    central = (space.APART - likeness + space.COSINE_SPREAD / pairs.sqrt()) / (space.APART - space.CENTRAL)
    n_labels = counts.sum(dim=1)
    beyond_chance = excess.square().sum(dim=1) - n_labels + n_labels / examples.class_mask.sum(dim=1)
    slope = n_labels * (examples.pool_shares * excess).sum(dim=1) / beyond_chance.clamp(min=1)
    echoed = (slope - space.UNECHOED) / (space.ECHOED - space.UNECHOED)
    return torch.where(has_pairs, torch.maximum(central, echoed).clamp(0, 1), 1)


def _label_support(examples: Examples, counts: Tensor) -> Tensor:
    """Return `(B, M)`: 1 where an example's nearest class mean, computed without it, is its own class's."""
    targets, products = examples.targets, examples.products
    squares = (products * targets).sum(dim=2, keepdim=True) - targets * (2 * products - targets)
    nearness = (products - targets) * squares.clamp(min=1e-3).rsqrt()
    nearest = nearness.masked_fill(~examples.class_mask[:, :, None], -math.inf).amax(dim=1)
    return (targets * (counts > 1.5)[:, :, None]).sum(dim=1) * ((nearness * targets).sum(dim=1) >= nearest)


def _trust_in_names(examples: Examples, supported: Tensor, counts: Tensor) -> Tensor:
    """Return `(B,)`: the probability that the class names are meaningful."""
    targets, class_mask = examples.targets, examples.class_mask
    logits = torch.stack([examples.logits, examples.logits - examples.pool_logits[:, :, None]])
    own = (logits * targets).sum(dim=2, keepdim=True)
    ranks = ((own - logits).sign_().clamp_(min=0) * class_mask[:, :, None].float()).sum(dim=2)
    n_classes = class_mask.sum(dim=1, keepdim=True)
    ratios = n_classes * (((ranks + 1) / n_classes) ** trust.RANK_POWER - (ranks / n_classes) ** trust.RANK_POWER)
    weights = (counts.clamp(min=1).rsqrt()[:, :, None] * targets).sum(dim=1)

    def evidence(at_random: Tensor | float) -> Tensor:
        return ((at_random + (1 - at_random) * ratios).log() * weights).sum(dim=2)

    clean = math.log(1 - trust.NOISY_ORACLE) + evidence(trust.UNKNOWN_NAMES)
    at_random = trust.NOISY_SHARE + (trust.UNKNOWN_NAMES - trust.NOISY_SHARE) * supported
    noisy = math.log(trust.NOISY_ORACLE) + evidence(at_random)
    total = counts.sum(dim=1)
    alike = (counts * (counts - 1)).sum(dim=1) / (total * (total - 1)).clamp(min=1)
    diversity = ((1 - alike) / (1 - 1 / n_classes[:, 0])).clamp(max=1)
    log_odds = trust.NAMES_LOG_ODDS - trust.UNALIGNED_PENALTY * (1 - examples.alignment) * diversity
    return (log_odds + torch.logaddexp(clean, noisy)).sigmoid().amax(dim=0)
