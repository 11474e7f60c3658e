"""Losses of log-probabilities (m, K). Targets (m, K) are class probabilities."""

import math

from torch import Tensor


def cross_entropy(log_p: Tensor, targets: Tensor) -> Tensor:
    """(m,)"""
    return -(targets * log_p).sum(dim=1)


def entropy(log_p: Tensor) -> Tensor:
    """(m,)"""
    return cross_entropy(log_p, log_p.exp())


def generalised_cross_entropy(log_p: Tensor, targets: Tensor, q: float) -> Tensor:
    """(1 − p^q) / q (Zhang and Sabuncu 2018), which pulls the less, the less the model believes the label."""
    return -(targets * (q * log_p).expm1()).sum(dim=1) / q


def prior_penalty(log_p: Tensor, weights: Tensor) -> Tensor:
    """KL(uniform ‖ the weighted mean prediction), which keeps self-made targets from drifting to a few classes."""
    log_mean = (log_p + (weights / weights.sum()).log()[:, None]).logsumexp(dim=0)
    return -log_mean.mean() - math.log(len(log_mean))


def weighted_mean(values: Tensor, weights: Tensor) -> Tensor:
    return values @ weights / weights.sum()
