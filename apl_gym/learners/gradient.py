"""The base class of learners that are trained by gradient descent, and its two schedules."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor
from typing_extensions import override

from apl_gym.config.learner_settings import RobustSettings, ScheduleSettings, Training
from apl_gym.core.learner import Learner
from apl_gym.core.pool import Pool
from apl_gym.errors import InputError
from apl_gym.training.joapr import JoAPR, JoAPRStar
from apl_gym.training.losses import GCE, LargeViews, LogitsFunction, Objective, TrainingSet
from apl_gym.utils.progress import track_steps

Loss = Callable[[Tensor, Tensor], Tensor]
"""The mean loss of a batch, from its embeddings `(b, D)` and its examples' indices `(b,)`."""
Parameters = Tensor | Iterable[Tensor]
Model = TypeVar("Model", bound=LogitsFunction)

OBJECTIVES: dict[str, type[Objective]] = {"plain": Objective, "gce": GCE, "joapr": JoAPR, "joapr_star": JoAPRStar}
_WARM_UP_RATE, _MOMENTUM, _WEIGHT_DECAY = 1e-5, 0.9, 5e-4  # CoOp's
_PROGRESS_TEXT = "Training the learner"


class GradientLearner(Learner):
    """Base class of learners whose `fit` calls `descend`, which supplies the optimiser and the loss.

    The environment's `training` and `robust` keywords then apply, so the learner can be trained with GCE or JoAPR.
    With JoAPR, `descend` also sets `clean_probabilities`.

    Attributes:
        settings: The schedule, such as `apl_gym.ScheduleSettings(steps=40)`. By default, 10 full-batch Adam steps.
            The environment's `prompt` group does not change it.
    """

    settings: ScheduleSettings = ScheduleSettings()
    objective: type[Objective] = Objective
    robust: RobustSettings = RobustSettings()
    takes_robust_training = True

    @override
    def set_training(self, training: Training, robust: RobustSettings) -> None:
        self.objective, self.robust = OBJECTIVES[training], robust

    @override
    def reset(self, pool: Pool, rng: np.random.Generator) -> None:
        super().reset(pool, rng)
        self.clean_probabilities = np.zeros(0) if self.objective.estimates_clean_labels else None

    @torch.enable_grad()
    def descend(
        self,
        parameters: Parameters,
        model: Callable[[], Model],
        ids: np.ndarray,
        targets: Tensor,
        weights: Tensor,
        penalty: Callable[[Model], Tensor] | None = None,
    ) -> None:
        """Train for one round on the schedule in `settings`. With no examples it does nothing.

        Args:
            parameters: The tensors to train, such as `[self.rows]` or `net.parameters()`. They are changed in place.
            model: Returns the classifier for the parameters' present values, as a function from what the learner
                `reads` to logits `(n, K)`. It is called once a step. Work that does not depend on the images, such as a
                pass through the text encoder, belongs in it: JoAPR's scoring then shares that work.
            ids: As passed to `fit`, shape `(m,)`.
            targets: As passed to `fit`, shape `(m, K)`.
            weights: As passed to `fit`, shape `(m,)`.
            penalty: Maps that classifier to a scalar, which is added to the examples' mean loss.

        Raises:
            InputError: If `settings` or `model` is of the wrong kind, or the logits do not depend on `parameters`.
            DivergenceError: If JoAPR finds NaN or infinite logits.
        """
        if not isinstance(self.settings, ScheduleSettings):
            raise InputError(f"{type(self).__name__}.settings must be an apl_gym.ScheduleSettings(...).")
        if model == self.logits:
            raise InputError("`descend` takes a function that returns the classifier: pass `lambda: self.logits`.")
        if self.reads == "images":
            raise InputError("`descend` trains on embeddings or local features. For images, write your own loop.")
        if not len(ids):
            return
        inputs = self.pool.inputs(ids, self.reads)
        views: Tensor | LargeViews | None = None
        if self.settings.schedule == "paper":
            read = partial(self.pool.train_views, form=self.reads)
            views = read(ids) if self.reads == "embeddings" else LargeViews(read, ids)
        epochs, batches = schedule_length(self.settings, len(ids))
        examples = TrainingSet(
            features=inputs if self.reads == "embeddings" else self.pool.features(ids),
            inputs=inputs,
            views=views,
            targets=targets,
            weights=weights,
            zero_shot=self.pool.classes.zero_shot.logits,
            pool_mean=self.pool.mean,
            epochs=epochs,
        )
        objective, steps = self.objective(examples, self.robust, self.rng), itertools.count()

        def loss(seen: Tensor, batch: Tensor) -> Tensor:
            classifier = model()
            epoch, place = divmod(next(steps), batches)
            if place == 0:
                with torch.no_grad():
                    objective.begin_epoch(epoch, classifier)
            fit = objective.loss(classifier, seen, batch)
            if not fit.requires_grad:
                raise InputError(
                    "The logits do not depend on the tensors given to `descend`. Give those that they use."
                )
            return fit if penalty is None else fit + penalty(classifier)

        parameters = [parameter.requires_grad_() for parameter in _as_list(parameters)]
        if views is None:
            train_fast(parameters, loss, inputs, self.settings)
        else:
            train_paper(parameters, loss, views, self.settings, self.rng)
        if objective.estimates_clean_labels:
            self.clean_probabilities = objective.clean_probabilities()


def train_fast(parameters: Parameters, loss: Loss, features: Tensor, settings: ScheduleSettings) -> None:
    """Run the `fast` schedule: a few Adam steps on all the `features` `(m, D)`, with a cosine rate.

    A pass through the text encoder costs the same for 32 images as for all, so small batches would save nothing.
    """
    batch = torch.arange(len(features), device=features.device)
    optimise(parameters, settings, 1, lambda: [loss(features, batch)])


def train_paper(
    parameters: Parameters, loss: Loss, views: Tensor | LargeViews, settings: ScheduleSettings, rng: np.random.Generator
) -> None:
    """Run the `paper` schedule: CoOp's SGD, which sees each example as a random one of its `views` `(m, L, D)`."""
    count, n_views = views.shape[:2]
    batches = paper_batches(count, settings.batch_size)

    def epoch() -> Iterator[Tensor]:
        order = torch.as_tensor(rng.permutation(count), device=views.device)
        chosen = torch.as_tensor(rng.integers(n_views, size=count), device=views.device)
        return (loss(views[batch, chosen[batch]], batch) for batch in order.split(settings.batch_size)[:batches])

    optimise(parameters, settings, batches, epoch)


def optimise(
    parameters: Parameters, settings: ScheduleSettings, batches: int, epoch: Callable[[], Iterable[Tensor]]
) -> None:
    """Run a schedule's optimiser and rates. `epoch` yields the losses of its `batches`, each after the last one's step.

    On the `fast` schedule there is an epoch for each of the `steps`.
    """
    parameters, peak = _as_list(parameters), settings.learning_rate
    optimiser: torch.optim.Optimizer
    if settings.schedule == "fast":
        optimiser = torch.optim.Adam(parameters, peak, settings.betas)
        rates = [_cosine(peak, step / settings.steps) for step in range(settings.steps)]
    else:
        optimiser = torch.optim.SGD(parameters, peak, momentum=_MOMENTUM, weight_decay=_WEIGHT_DECAY)
        # CoOp's cosine waits for the warm-up, so the second epoch has the full rate.
        rates = [_WARM_UP_RATE, *(_cosine(peak, done / settings.epochs) for done in range(settings.epochs - 1))]
    with track_steps(_PROGRESS_TEXT, len(rates) * batches) as advance:
        for rate in rates:
            optimiser.param_groups[0]["lr"] = rate
            for loss in epoch():
                optimiser.zero_grad()
                loss.backward()
                optimiser.step()
                advance()


def paper_batches(count: int, batch_size: int) -> int:
    """Count the batches in an epoch. A short last batch is dropped, unless it is the only one."""
    return max(1, count // batch_size)


def schedule_length(settings: ScheduleSettings, count: int) -> tuple[int, int]:
    """Return the epochs in a round with `count` examples, and the steps in an epoch."""
    if settings.schedule == "fast":
        return settings.steps, 1
    return settings.epochs, paper_batches(count, settings.batch_size)


def _as_list(parameters: Parameters) -> list[Tensor]:
    return [parameters] if isinstance(parameters, Tensor) else list(parameters)


def _cosine(peak: float, progress: float) -> float:
    return peak * (1 + math.cos(math.pi * progress)) / 2
