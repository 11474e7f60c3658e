"""Each candidate's gain in hindsight: a signal for training across tasks, which reads labels that nobody paid for.

Ridge regression is a Gaussian process with a mean m and a covariance Σ over the pool and the validation images. Row
i's answer moves the mean by Σ[·, i] · (onehot(answer) − mᵢ) / (Σᵢᵢ + λ), so no candidate needs a fit of its own.
"""

import torch
from torch import Tensor

from apl_agents.learned.evidence import RIDGE, Evidence, Regression, mean_over, one_hot_columns, take_columns
from apl_gym.envs.task_batch import Hindsight

SCALE = 8.0
"""Turns scores into logits. A policy learned less from the gains at the learner's own, sharper scale."""
_SQUARED_ERROR_SHARE = 0.35  # of the signal. That gain is further from accuracy, but twice as predictable
_LEAST_SPREAD = 4e-4  # gains that are all smaller than this say nothing


def gains_in_hindsight(evidence: Evidence, hindsight: Hindsight, asked: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
    """Compute what some rows' answers would do for a ridge regression on the validation images. Junk does nothing.

    Args:
        evidence: The round's evidence.
        hindsight: The unpaid labels.
        asked: The rows whose answers the regression has already, shape `(B, N)`.
        rows: Other rows, shape `(B, R)`.

    Returns:
        The rise in the mean probability of the true class, and the fall in squared error, each of shape `(B, R)`.
    """
    n_classes = evidence.classes.shape[1]
    answers = one_hot_columns(hindsight.answers, n_classes)
    fit = Regression.on(evidence.state.cosines, asked & (hindsight.answers >= 0))
    prior = evidence.prior(fit, answers, fit.present.sum(2, keepdim=True).maximum(evidence.n_classes))
    unexplained = answers - prior * hindsight.zero_shot.mT
    coefficients = fit.coefficients(unexplained)
    with_val = take_columns(hindsight.val_cosines, fit.rows).mT * fit.present.mT  # (B, m, V)
    with_rows = take_columns(fit.cosines, rows)  # (B, m, R)
    solved = fit.precision @ with_rows
    noise = (1 - (solved * with_rows).sum(1, keepdim=True)).clamp(min=0) + RIDGE
    steps = (take_columns(hindsight.val_cosines, rows).mT - solved.mT @ with_val) / noise.mT  # (B, R, V)
    errors = take_columns(unexplained, rows) - coefficients @ with_rows  # (B, K, R)
    errors *= (hindsight.answers.gather(1, rows) >= 0)[:, None]
    mean = prior * hindsight.val_zero_shot.mT + coefficients @ with_val  # (B, K, V)
    truth, weights = hindsight.val_labels[:, None], hindsight.val_weights[:, :, None]

    # A class at a time, so that no tensor has both R, V and K.
    leads, own = mean - mean.gather(1, truth), errors.mT.gather(2, truth.expand_as(steps))
    leads = SCALE * leads - 60 * (1 - evidence.classes)
    odds, scaled = torch.zeros_like(steps), SCALE * steps
    for number in range(n_classes):
        odds += torch.addcmul(leads[:, number, None], errors[:, number, :, None] - own, scaled).clamp_(-60, 60).exp_()
    accuracy = (1 / odds - 1 / leads.exp().sum(1, keepdim=True)) @ weights

    misses, errors = (
        (each - mean_over(each, evidence.classes, 1)) * evidence.classes  # a shift of all classes changes nothing
        for each in (one_hot_columns(hindsight.val_labels, n_classes) - mean, errors)
    )
    along = (steps @ (misses.mT * weights) * errors.mT).sum(dim=2)
    return accuracy[:, :, 0], 2 * along - (steps.square() @ weights)[:, :, 0] * errors.square().sum(dim=1)


def standardised_gains(evidence: Evidence, hindsight: Hindsight, asked: Tensor, rows: Tensor, free: Tensor) -> Tensor:
    """Blend the two gains into one `(B, R)`, each standardised over the `free` `(B, R)` rows of its task."""
    gains, mask = torch.stack(gains_in_hindsight(evidence, hindsight, asked, rows)), free.float()
    gains = (gains - mean_over(gains, mask)) * mask
    accuracy, squared_error = (gains / (mean_over(gains.square(), mask).sqrt() + _LEAST_SPREAD)).clamp(-4, 4)
    return accuracy.lerp(squared_error, _SQUARED_ERROR_SHARE)
