"""Ridge regression on what the zero-shot classifier gets wrong. It needs no text tower."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from apl_gym.hardware import dot_rows
from apl_gym.heads import SHORTEST, Head, LinearHead, TextHead
from apl_gym.learners.base import Learner
from apl_gym.pool import Pool
from apl_gym.training.settings import ResidualSettings

_GRAM_BLOCK = 192


class Residual(Learner):
    """With x = unit(f − pool mean) and b = prior · zero-shot probabilities, the logits are scale · (b + xW)."""

    def __init__(self, settings: ResidualSettings | None = None) -> None:
        self.settings = settings or ResidualSettings()
        self.coefficients: Tensor | None = None  # Wᵀ, (K, D)

    def reset(self, pool: Pool, rng: np.random.Generator) -> None:
        super().reset(pool, rng)
        self.coefficients = None

    def fit(self, ids: np.ndarray, targets: Tensor, weights: Tensor) -> None:
        features, zero_shot = self.pool.samples(ids)
        roots = weights.sqrt()[:, None]
        inputs = normalize(features - self.pool.mean, dim=-1, eps=SHORTEST)
        errors = targets - self.settings.prior * zero_shot
        self.coefficients = ridge(roots * inputs, roots * errors, self.settings.ridge)

    def logits(self, features: Tensor) -> Tensor:
        return self.logits_given(features, self.pool.classes.zero_shot.logits(features).softmax(dim=-1))

    def logits_given(self, features: Tensor, zero_shot: Tensor) -> Tensor:
        if self.coefficients is None:
            return self.pool.classes.zero_shot.logits(features)
        # xW is expanded, so that the centred features, as large as the input, are never formed.
        mean = self.pool.mean
        products = dot_rows(features, torch.cat([self.coefficients, mean[None]]))
        distances = (1 - 2 * products[:, -1:] + mean @ mean).clamp(min=SHORTEST**2).sqrt()
        correction = (products[:, :-1] - self.coefficients @ mean).mul_(self.settings.scale / distances)
        return correction.add_(zero_shot, alpha=self.settings.scale * self.settings.prior)

    def head(self) -> Head:
        zero_shot = TextHead.of(self.pool.classes.zero_shot)
        if self.coefficients is None:
            return zero_shot
        return LinearHead(
            **vars(zero_shot),
            mean=self.pool.mean,
            coefficients=self.settings.scale * self.coefficients,
            bias=self.coefficients.new_zeros(len(self.coefficients)),
            probability_weight=self.settings.scale * self.settings.prior,
        )


def ridge(inputs: Tensor, outputs: Tensor, penalty: float) -> Tensor:
    """Wᵀ for the W that minimises ‖inputs·W − outputs‖² + penalty·‖W‖², from the smaller Gram matrix."""
    is_wide = len(inputs) < inputs.shape[1]
    factor = inputs if is_wide else inputs.T.contiguous()
    gram = _gram(factor)
    gram.diagonal().add_(penalty)
    root = torch.linalg.cholesky(gram)
    if is_wide:
        return torch.cholesky_solve(outputs, root).T @ inputs
    return torch.cholesky_solve(factor @ outputs, root).T.contiguous()


def _gram(rows: Tensor) -> Tensor:
    """`rows @ rows.T`, with only the blocks of one triangle computed."""
    gram = rows.new_empty(len(rows), len(rows))
    for start in range(0, len(rows), _GRAM_BLOCK):
        stop = start + _GRAM_BLOCK
        gram[:stop, start:stop] = block = dot_rows(rows[:stop], rows[start:stop])
        gram[start:stop, :start] = block[:start].T
    return gram
