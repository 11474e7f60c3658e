"""A Gaussian mixture fitted to the whole pool, with the paid labels clamped."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from apl_gym.heads import SHORTEST, Head, LinearHead, TextHead
from apl_gym.learners.base import Learner
from apl_gym.mixture.settings import TransductiveSettings
from apl_gym.pool import Pool


class Transductive(Learner):
    takes_pseudo_labels = False

    def __init__(self, settings: TransductiveSettings | None = None) -> None:
        self.settings = settings or TransductiveSettings()

    def reset(self, pool: Pool, rng: np.random.Generator) -> None:
        super().reset(pool, rng)
        self._head: Head = TextHead.of(pool.classes.zero_shot)

    def fit(self, ids: np.ndarray, targets: Tensor, weights: Tensor) -> None:
        features, shares = self.pool.samples(np.arange(self.pool.size))
        x = normalize(features - self.pool.mean, dim=-1, eps=SHORTEST)
        shares = 0.1 * shares
        for _ in range(self.settings.steps):
            shares[ids] = 10 * targets
            sizes = shares.sum(dim=0)[:, None] + 1e-6
            means = shares.T @ x / sizes
            within = ((x.T * shares.sum(dim=1)) @ x - (sizes * means).T @ means) / sizes.sum()
            coefficients = torch.linalg.solve(within + 2 * torch.eye(len(within)) / len(within), means.T).T
            self._head = LinearHead(
                **vars(TextHead.of(self.pool.classes.zero_shot)),
                mean=self.pool.mean,
                coefficients=coefficients,
                bias=-(coefficients * means).sum(dim=1) / 2,
                logit_weight=self.settings.prior,
            )
            shares = self.logits(features).softmax(dim=1)

    def logits(self, features: Tensor) -> Tensor:
        return self._head.logits(features)

    def head(self) -> Head:
        return self._head
