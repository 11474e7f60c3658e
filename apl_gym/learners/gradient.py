"""What learners trained by gradient share: either schedule, with any of the objectives."""

import itertools
from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from apl_gym.learners import schedules
from apl_gym.learners.base import Learner
from apl_gym.pool import Pool
from apl_gym.training.joapr import JoAPR, JoAPRStar
from apl_gym.training.objective import GCE, Classifier, Lesson, Objective
from apl_gym.training.settings import RobustSettings, ScheduleSettings

Model = TypeVar("Model", bound=Classifier)

OBJECTIVES: dict[str, type[Objective]] = {"plain": Objective, "gce": GCE, "joapr": JoAPR, "joapr_star": JoAPRStar}


class GradientLearner(Learner):
    """A learner whose `fit` calls `descend`. The env's `training` and `robust` keywords then apply to it."""

    settings: ScheduleSettings = ScheduleSettings()
    objective: type[Objective] = Objective
    robust: RobustSettings = RobustSettings()
    clean_probabilities: np.ndarray | None = None
    """With JoAPR: for each example of the last `fit`, how likely its label is to be right."""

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
        epochs, batches = schedules.extent(self.settings, len(ids))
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
            schedules.train_fast(parameters, loss, features, self.settings)
        else:
            schedules.train_paper(parameters, loss, views, self.settings, self.rng)
        if objective.judges_labels:
            self.clean_probabilities = objective.clean_probabilities()
