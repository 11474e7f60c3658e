"""Learners that use the whole unlabelled pool: a Gaussian mixture, and prompts that are distilled from it."""

import copy
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import kl_div
from typing_extensions import override

from apl_gym.config.env_settings import EnvSettings
from apl_gym.config.learner_settings import PromptSettings, TransductiveSettings
from apl_gym.core.classes import Classes
from apl_gym.core.learner import Head, Learner, LinearHead, TextHead, is_oracle_label
from apl_gym.core.pool import Pool
from apl_gym.core.trust import are_doubted, trust_in_names
from apl_gym.learners.coop import CoOp
from apl_gym.learners.gradient import train_fast
from apl_gym.learners.prompts import PromptLayout
from apl_gym.mixture.em import CrossValidation, Mixture, cross_validate, margin_correction
from apl_gym.mixture.space import WhitenedPool, typical_eigenvalue
from apl_gym.utils.devices import dot_rows

# Distillation.
_RIDGE = 0.25  # in typical eigenvalues
_LEAST_VARIANCE = 1e-3  # of an even share, for a pool that is nearly all copies
_RELATIVE_RATE = 0.25  # the learning rate over the token embeddings' spread; chosen on validation data
_REGRESSION_WEIGHT = 8.0  # against the divergence; chosen on validation data
_LEAST_SPREAD = 2.0  # of the logits, as true names have it; those of meaningless names hardly differ
_TINY = 1e-8


class Transductive(Learner):
    """Fits a Gaussian mixture to the pool, with the labels clamped. It needs no text encoder.

    The result is a linear classifier, so an image outside the pool is scored on its own. It always estimates
    `clean_probabilities`.

    Attributes:
        noise_rate: The estimated share of wrong labels.
        held_out_logits: With `cross_check`, each labelled image's logits from a fit without its label, shape `(m, K)`.
    """

    takes_pseudo_labels = False
    clean_probabilities: np.ndarray

    def __init__(self, settings: TransductiveSettings | None = None) -> None:
        self.settings = settings or TransductiveSettings()

    @classmethod
    @override
    def trains_on_views(cls, settings: EnvSettings) -> bool:
        return False

    @override
    def reset(self, pool: Pool, rng: np.random.Generator) -> None:
        super().reset(pool, rng)
        self.clean_probabilities, self.noise_rate = np.zeros(0, np.float32), 0.0
        self.held_out_logits = np.zeros((0, len(pool.classes)), np.float32)
        self._zero_shot = TextHead.of(pool.classes.zero_shot)
        self._head: Head = self._zero_shot
        self._thinning_rng = rng.spawn(1)[0]
        self._space: WhitenedPool | None = None  # made when first needed, since Tianshou resets often

    @property
    def space(self) -> WhitenedPool:
        """The whitened principal components of the pool without its known junk, computed when first needed."""
        if self._space is None or not np.array_equal(self._space.junk, self.junk):
            # From a copy, so that the draw does not depend on which earlier fits were restored from a snapshot.
            self._space = WhitenedPool(self.pool, self.settings, copy.deepcopy(self._thinning_rng), self.junk)
        return self._space

    @torch.no_grad()
    @override
    def fit(self, ids: np.ndarray, targets: Tensor, weights: Tensor) -> None:
        if not len(ids):
            return
        space = self.space
        model = Mixture(space, ids, targets, self.settings)
        if self.settings.cross_check:
            validation = cross_validate(model, targets, weights)
        else:
            validation = CrossValidation(torch.ones_like(weights), 0.0, model.default_scales, weights > 0, targets[:0])
        self.clean_probabilities, self.noise_rate = validation.clean.cpu().numpy(), validation.noise_rate
        self.held_out_logits = validation.logits.cpu().numpy()
        mixture, ridge = model.fit(weights * validation.clean, self.settings.steps)
        mixture_scale, ridge_scale, zero_shot_scale = validation.scales.cpu().tolist()
        coefficients = mixture_scale * mixture.weights + ridge_scale * ridge.weights
        head = LinearHead(
            **vars(self._zero_shot),
            mean=self.pool.mean,
            coefficients=coefficients @ space.whitener,
            bias=mixture_scale * mixture.bias + ridge_scale * ridge.bias,
            probability_weight=ridge_scale * model.zero_shot_share,
            logit_weight=zero_shot_scale,
        )
        kept = validation.believed & (weights > 0)
        logits = head.logits(self.pool.features(ids))
        coefficients += margin_correction(model.labelled[kept], logits[kept], targets[kept].argmax(dim=1))
        self._head = replace(head, coefficients=coefficients @ space.whitener)

    @override
    def logits(self, features: Tensor) -> Tensor:
        return self._head.logits(features)

    @override
    def head(self) -> Head:
        return self._head


class Distilled(CoOp):
    """Trains CoOp's prompts to give a `Transductive` teacher's logits over the pool.

    Its `prompts` then classify without the pool or the teacher.
    """

    takes_pseudo_labels = False
    takes_robust_training = False

    def __init__(self, classes: Classes, settings: EnvSettings) -> None:
        super().__init__(classes, distilling_schedule(classes, settings))
        self.teacher = Transductive(settings.transductive)
        self._damping = settings.distilled.damping

    @classmethod
    @override
    def default_settings(cls, preset: str) -> dict[str, Any]:
        return {}

    @classmethod
    @override
    def trains_on_views(cls, settings: EnvSettings) -> bool:
        return False

    @override
    def reset(self, pool: Pool, rng: np.random.Generator) -> None:
        super().reset(pool, rng)
        self.teacher.reset(pool, rng)
        self.clean_probabilities = self.teacher.clean_probabilities

    @override
    def train(self, context: Tensor, ids: np.ndarray, targets: Tensor, weights: Tensor) -> None:
        self.teacher.junk = self.junk
        self.teacher.fit(ids, targets, weights)
        self.clean_probabilities = self.teacher.clean_probabilities
        distil(self.teacher, self.layout, context, self.settings, self._damping)


class CoOpOrDistilled(CoOp):
    """The `coop` learner: CoOp, which is trained as `Distilled` is while the class names mean nothing.

    Prompts that start from meaningless names are so alike that a few steps of cross-entropy end far below a linear
    probe. CoOp as published, without the anchor or on the `paper` schedule, and robust training are left as they are.
    """

    def __init__(self, classes: Classes, settings: EnvSettings) -> None:
        super().__init__(classes, settings.prompt)
        self._teacher = Transductive(settings.transductive)
        is_published = settings.prompt.schedule == "paper" or not settings.prompt.anchor
        self._may_distil = settings.training == "plain" and not is_published
        self._distilling, self._damping = distilling_schedule(classes, settings), settings.distilled.damping

    @override
    def reset(self, pool: Pool, rng: np.random.Generator) -> None:
        super().reset(pool, rng)
        self._teacher.reset(pool, rng)

    @override
    def train(self, context: Tensor, ids: np.ndarray, targets: Tensor, weights: Tensor) -> None:
        real = is_oracle_label(weights)
        if self._may_distil and are_doubted(self.pool) and real.any():
            real_ids = ids[real.cpu().numpy()]
            if trust_in_names(self.pool, real_ids, targets[real]) < 1 / 2:
                self._teacher.junk = self.junk
                self._teacher.fit(real_ids, targets[real], weights[real])
                distil(self._teacher, self.layout, context, self._distilling, self._damping)
                return
        super().train(context, ids, targets, weights)


def distilling_schedule(classes: Classes, settings: EnvSettings) -> PromptSettings:
    """Return the prompts' settings with the steps and the rate of the `distilled` group."""
    own = settings.distilled
    rate = own.learning_rate or _RELATIVE_RATE * float(classes.backbone.text_tower.tokens.std())
    return replace(settings.prompt, schedule="fast", steps=own.steps, learning_rate=rate)


def distil(
    teacher: Transductive, layout: PromptLayout, context: Tensor, schedule: PromptSettings, damping: float
) -> None:
    """Train `context` in place, so that its prompts give the fitted teacher's logits over the pool."""
    pool = teacher.pool
    features = pool.features(teacher.space.ids)
    least = _LEAST_SPREAD if are_doubted(pool) else 0.0
    teacher_logits = limit_spread(teacher.logits(features), pool.classes.by_texts.logits(features), least)
    probes = regression_probes(features, damping)

    def loss(seen: Tensor, _: Tensor) -> Tensor:
        return imitation_loss(layout.classifier(context).logits(seen), teacher_logits, probes)

    with torch.enable_grad():
        train_fast([context.requires_grad_()], loss, features, schedule)


def limit_spread(teacher_logits: Tensor, zero_shot: Tensor, least: float = 0.0) -> Tensor:
    """Scale the teacher's logits down to zero-shot's spread, or `least`: embeddings of fixed length can reach that."""
    wanted, usual = (logits.std(dim=1, correction=0).mean() for logits in (teacher_logits, zero_shot))
    return teacher_logits * (usual.clamp(min=least) / wanted.clamp(min=_TINY)).clamp(max=1)


def imitation_loss(logits: Tensor, teacher_logits: Tensor, probes: Tensor) -> Tensor:
    """Return the distillation loss, from a regression term and a KL divergence.

    Regression converges in few steps, and the divergence mends the errors that change a prediction. Their logarithms
    are added, so that neither's size, which differs between data sets, decides which counts.
    """
    errors = logits - teacher_logits
    regression = (probes @ (errors - errors.mean(dim=1, keepdim=True))).square().sum()
    divergence = kl_div(
        logits.log_softmax(dim=1), teacher_logits.log_softmax(dim=1), reduction="batchmean", log_target=True
    )
    return _REGRESSION_WEIGHT * regression.clamp(min=_TINY).log() + divergence.clamp(min=_TINY).log()


def regression_probes(features: Tensor, damping: float) -> Tensor:
    """Return the map `(D, n)` from errors in the logits to errors in the class embeddings, along the pool's axes.

    A loss on the logits themselves weighs the pool's mean direction thousands of times above those that tell classes
    apart, and a few steps would mend little else. Here a direction of variance v weighs v / (v + damping).
    """
    columns = features.T.contiguous()
    variances, basis = torch.linalg.eigh(dot_rows(columns, columns) / len(features))
    variances = variances.clamp(min=0)
    unit = typical_eigenvalue(variances.flip(0)[: len(features)], _LEAST_VARIANCE / len(variances))
    scales = ((variances + _RIDGE * unit) * (variances + damping * unit)).sqrt()
    return dot_rows((basis / scales).T, features) / len(features)
