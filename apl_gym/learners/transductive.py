"""A Gaussian mixture fitted to the whole pool, with the paid labels clamped. It needs no text tower.

Real prompts, trained to give the `transductive` learner's logits over the pool.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import kl_div

from apl_gym.config.env_settings import EnvSettings
from apl_gym.config.learner_settings import TransductiveSettings
from apl_gym.config.overrides import override
from apl_gym.core.classes import Classes
from apl_gym.core.learner import Head, Learner, LinearHead, TextHead
from apl_gym.core.pool import Pool
from apl_gym.learners.coop import CoOp
from apl_gym.learners.gradient import train_fast
from apl_gym.mixture.blend import correction
from apl_gym.mixture.em import Problem, Verdict, cross_check
from apl_gym.mixture.space import Space, middling
from apl_gym.utils.devices import dot_rows


class Transductive(Learner):
    """The result is a linear classifier, so an image outside the pool is scored on its own.

    Attributes:
        clean_probabilities: for each example of the last `fit`, how likely its label is to be right.
        noise_rate: the estimated share of wrong labels.
    """

    takes_pseudo_labels = False

    def __init__(self, settings: TransductiveSettings | None = None) -> None:
        self.settings = settings or TransductiveSettings()

    @classmethod
    def trains_on_views(cls, settings: EnvSettings) -> bool:
        return False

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


_RIDGE, _LEAST_VARIANCE = 0.25, 1e-3
_RELATIVE_RATE, _REGRESSION_WEIGHT = 0.25, 8.0  # chosen on validation data
_TINY = 1e-8


class Distilled(CoOp):
    """Its `prompts` are like `coop`'s, and classify without the pool or the teacher."""

    takes_pseudo_labels = False
    takes_robust_training = False

    def __init__(self, classes: Classes, settings: EnvSettings) -> None:
        own = settings.distilled
        rate = own.learning_rate or _RELATIVE_RATE * float(classes.backbone.text_tower.tokens.std())
        schedule = {"schedule": "fast", "steps": own.steps, "learning_rate": rate}
        super().__init__(classes, override(settings.prompt, schedule))
        self.teacher = Transductive(settings.transductive)
        self._damping = own.damping

    @classmethod
    def default_settings(cls, preset: str) -> dict[str, Any]:
        return {}

    @classmethod
    def trains_on_views(cls, settings: EnvSettings) -> bool:
        return False

    def reset(self, pool: Pool, rng: np.random.Generator) -> None:
        super().reset(pool, rng)
        self.teacher.reset(pool, rng)
        self.clean_probabilities = self.teacher.clean_probabilities

    def train(self, context: Tensor, ids: np.ndarray, targets: Tensor, weights: Tensor) -> None:
        self.teacher.fit(ids, targets, weights)
        self.clean_probabilities = self.teacher.clean_probabilities
        features = self.pool.features(self.teacher.space.ids)
        taught = within_reach(self.teacher.logits(features), self.pool.classes.zero_shot.logits(features))
        probes = regression_probes(features, self._damping)

        def loss(seen: Tensor, _: Tensor) -> Tensor:
            return imitation_loss(self.layout.classifier(context).logits(seen), taught, probes)

        with torch.enable_grad():
            train_fast([context.requires_grad_()], loss, features, self.settings)

    def snapshot(self) -> dict[str, Tensor] | None:
        saved = super().snapshot()
        return saved and saved | {"clean_probabilities": torch.tensor(self.clean_probabilities)}

    def restore(self, snapshot: Mapping[str, Tensor]) -> None:
        super().restore(snapshot)
        self.clean_probabilities = snapshot["clean_probabilities"].cpu().numpy()


def within_reach(taught: Tensor, zero_shot: Tensor) -> Tensor:
    """The teacher's logits, spread no wider than zero-shot's: class embeddings have a fixed length."""
    wanted, usual = (logits.std(dim=1, correction=0).mean() for logits in (taught, zero_shot))
    return taught * (usual / wanted.clamp(min=_TINY)).clamp(max=1)


def imitation_loss(logits: Tensor, taught: Tensor, probes: Tensor) -> Tensor:
    """Regression finds the way in few steps, and the divergence mends the errors that change a prediction.

    Their logarithms are added, so that neither's size, which differs between data sets, decides which counts.
    """
    errors = logits - taught
    regression = (probes @ (errors - errors.mean(dim=1, keepdim=True))).square().sum()
    divergence = kl_div(logits.log_softmax(dim=1), taught.log_softmax(dim=1), reduction="batchmean", log_target=True)
    return _REGRESSION_WEIGHT * regression.clamp(min=_TINY).log() + divergence.clamp(min=_TINY).log()


def regression_probes(features: Tensor, damping: float) -> Tensor:
    """(D, n): these turn errors in the logits into errors in the class embeddings, along the pool's own directions.

    A loss on the logits themselves weighs the pool's mean direction thousands of times above those that tell classes
    apart, and a few steps would mend little else. Here a direction of variance v weighs v / (v + damping).
    """
    columns = features.T.contiguous()
    variances, basis = torch.linalg.eigh(dot_rows(columns, columns) / len(features))
    variances = variances.clamp(min=0)
    unit = middling(variances.flip(0)[: len(features)], _LEAST_VARIANCE / len(variances))
    scales = ((variances + _RIDGE * unit) * (variances + damping * unit)).sqrt()
    return dot_rows((basis / scales).T, features) / len(features)
