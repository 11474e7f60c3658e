"""A Gaussian mixture fitted to the whole pool, with the paid labels clamped. It needs no text tower."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from apl_gym.heads import Head, LinearHead, TextHead
from apl_gym.learners.base import Learner
from apl_gym.mixture.cross_check import Verdict, cross_check
from apl_gym.mixture.em import Problem
from apl_gym.mixture.margins import correction
from apl_gym.mixture.settings import TransductiveSettings
from apl_gym.mixture.space import Space
from apl_gym.pool import Pool


class Transductive(Learner):
    """The result is a linear classifier, so an image outside the pool is scored on its own.

    Attributes:
        clean_probabilities: for each example of the last `fit`, how likely its label is to be right.
        noise_rate: the estimated share of wrong labels.
    """

    takes_pseudo_labels = False

    def __init__(self, settings: TransductiveSettings | None = None) -> None:
        self.settings = settings or TransductiveSettings()

    def reset(self, pool: Pool, rng: np.random.Generator) -> None:
        super().reset(pool, rng)
        self.clean_probabilities, self.noise_rate = np.zeros(0, np.float32), 0.0
        self._zero_shot = TextHead.of(pool.classes.zero_shot)
        self._head: Head = self._zero_shot
        self._thinning_rng = rng.spawn(1)[0]
        self._space: Space | None = None  # made when first needed, since Tianshou resets often

    @property
    def space(self) -> Space:
        self._space = self._space or Space(self.pool, self.settings, self._thinning_rng)
        return self._space

    @torch.no_grad()
    def fit(self, ids: np.ndarray, targets: Tensor, weights: Tensor) -> None:
        if not len(ids):
            return
        space = self.space
        problem = Problem(space, ids, targets, self.settings)
        if self.settings.cross_check:
            verdict = cross_check(problem, targets, weights)
        else:
            verdict = Verdict(torch.ones_like(weights), 0.0, problem.usual_scales, believed=weights > 0)
        self.clean_probabilities, self.noise_rate = verdict.clean.cpu().numpy(), verdict.noise_rate
        mixture, ridge = problem.fit(weights * verdict.clean, self.settings.steps)
        mixture_scale, ridge_scale, zero_shot_scale = verdict.scales.cpu().tolist()
        coefficients = mixture_scale * mixture.weights + ridge_scale * ridge.weights
        head = LinearHead(
            **vars(self._zero_shot),
            mean=self.pool.mean,
            coefficients=coefficients @ space.whitener,
            bias=mixture_scale * mixture.bias + ridge_scale * ridge.bias,
            probability_weight=ridge_scale * problem.zero_shot_share,
            logit_weight=zero_shot_scale,
        )
        kept = verdict.believed & (weights > 0)
        logits = head.logits(self.pool.features(ids))
        coefficients += correction(problem.labelled[kept], logits[kept], targets[kept].argmax(dim=1))
        self._head = replace(head, coefficients=coefficients @ space.whitener)

    def logits(self, features: Tensor) -> Tensor:
        return self._head.logits(features)

    def head(self) -> Head:
        return self._head
