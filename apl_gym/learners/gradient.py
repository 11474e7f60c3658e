"""The two ways to train. Each lowers `loss(features, examples)` by changing the tensors `context` in place.

What learners trained by gradient share: either schedule, with any of the objectives.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from apl_gym.config.learner_settings import RobustSettings, ScheduleSettings, Training
from apl_gym.core.learner import Learner
from apl_gym.core.pool import Pool
from apl_gym.training.joapr import JoAPR, JoAPRStar
from apl_gym.training.losses import GCE, Classifier, Lesson, Objective

Loss = Callable[[Tensor, Tensor], Tensor]
Trained = Tensor | Sequence[Tensor]

_WARM_UP_RATE, _MOMENTUM, _WEIGHT_DECAY = 1e-5, 0.9, 5e-4


def train_fast(context: Trained, loss: Loss, features: Tensor, settings: ScheduleSettings) -> None:
    """A text pass costs the same for 32 images as for all, so take a few Adam steps on all."""
    optimiser = torch.optim.Adam(_listed(context), settings.learning_rate, settings.betas)
    examples = torch.arange(len(features), device=features.device)
    for step in range(settings.steps):
        _descend(optimiser, loss(features, examples), _cosine(settings.learning_rate, step / settings.steps))


def train_paper(
    context: Trained, loss: Loss, views: Tensor, settings: ScheduleSettings, rng: np.random.Generator
) -> None:
    """CoOp's SGD, in which each example is one of its views (m, L, D)."""
    optimiser = torch.optim.SGD(
        _listed(context), settings.learning_rate, momentum=_MOMENTUM, weight_decay=_WEIGHT_DECAY
    )
    count, n_views = views.shape[:2]
    for epoch in range(settings.epochs):
        # CoOp's cosine waits for the warm-up, so the second epoch has the full rate.
        rate = _cosine(settings.learning_rate, (epoch - 1) / settings.epochs) if epoch else _WARM_UP_RATE
        order = torch.as_tensor(rng.permutation(count), device=views.device)
        chosen = torch.as_tensor(rng.integers(n_views, size=count), device=views.device)
        for examples in order.split(settings.batch_size)[: paper_batches(count, settings.batch_size)]:
            _descend(optimiser, loss(views[examples, chosen[examples]], examples), rate)


def paper_batches(count: int, batch_size: int) -> int:
    """A short last batch is dropped, unless it is the only one."""
    return max(1, count // batch_size)


def extent(settings: ScheduleSettings, count: int) -> tuple[int, int]:
    """Epochs in a round with `count` examples, and steps in an epoch."""
    if settings.schedule == "fast":
        return settings.steps, 1
    return settings.epochs, paper_batches(count, settings.batch_size)


def _listed(context: Trained) -> list[Tensor]:
    return [context] if isinstance(context, Tensor) else list(context)


def _cosine(peak: float, progress: float) -> float:
    return peak * (1 + math.cos(math.pi * progress)) / 2


def _descend(optimiser: torch.optim.Optimizer, loss: Tensor, rate: float) -> None:
    optimiser.param_groups[0]["lr"] = rate
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()


Model = TypeVar("Model", bound=Classifier)

OBJECTIVES: dict[str, type[Objective]] = {"plain": Objective, "gce": GCE, "joapr": JoAPR, "joapr_star": JoAPRStar}


class GradientLearner(Learner):
    """A learner whose `fit` calls `descend`. The env's `training` and `robust` keywords then apply to it."""

    settings: ScheduleSettings = ScheduleSettings()
    objective: type[Objective] = Objective
    robust: RobustSettings = RobustSettings()
    takes_robust_training = True

    def set_training(self, training: Training, robust: RobustSettings) -> None:
        self.objective, self.robust = OBJECTIVES[training], robust

    def reset(self, pool: Pool, rng: np.random.Generator) -> None:
        super().reset(pool, rng)
        if self.objective.judges_labels:
            self.clean_probabilities = np.zeros(0)

    @torch.enable_grad()
    def descend(
        self,
        parameters: Sequence[Tensor],
        model: Callable[[], Model],
        ids: np.ndarray,
        targets: Tensor,
        weights: Tensor,
        penalty: Callable[[Model], Tensor] | None = None,
    ) -> None:
        """One round of the schedule, which changes `parameters` in place.

        `model()` gives the classifier for their present values. It is called once a step, so work that no image
        changes, such as a pass through the text tower, belongs there: JoAPR's scoring then shares it.
        `penalty` of that classifier is added to the examples' mean loss.
        """
        if not len(ids):
            return
        features = self.pool.features(ids)
        views = None if self.settings.schedule == "fast" else self.pool.train_views(ids)
        epochs, batches = extent(self.settings, len(ids))
        lesson = Lesson(
            features=features,
            views=views,
            targets=targets,
            weights=weights,
            zero_shot=self.pool.classes.zero_shot.logits,
            pool_mean=self.pool.mean,
            epochs=epochs,
        )
        objective, steps = self.objective(lesson, self.robust, self.rng), itertools.count()

        def loss(seen: Tensor, batch: Tensor) -> Tensor:
            classifier = model()
            epoch, place = divmod(next(steps), batches)
            if place == 0:
                with torch.no_grad():
                    objective.begin_epoch(epoch, classifier)
            fit = objective.loss(classifier, seen, batch)
            return fit if penalty is None else fit + penalty(classifier)

        for parameter in parameters:
            parameter.requires_grad_()
        if views is None:
            train_fast(parameters, loss, features, self.settings)
        else:
            train_paper(parameters, loss, views, self.settings, self.rng)
        if objective.judges_labels:
            self.clean_probabilities = objective.clean_probabilities()
