"""Real prompts, trained to give the `transductive` learner's logits over the pool."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import kl_div

from apl_gym.classes import Classes
from apl_gym.hardware import dot_rows
from apl_gym.learners import schedules
from apl_gym.learners.coop import CoOp
from apl_gym.learners.transductive import Transductive
from apl_gym.mixture.space import middling
from apl_gym.options import override
from apl_gym.pool import Pool
from apl_gym.settings import EnvSettings

_RIDGE, _LEAST_VARIANCE = 0.25, 1e-3
_RELATIVE_RATE, _REGRESSION_WEIGHT = 0.25, 8.0  # chosen on validation data
_TINY = 1e-8


class Distilled(CoOp):
    """Its `prompts` are like `coop`'s, and classify without the pool or the teacher."""

    takes_pseudo_labels = False

    def __init__(self, classes: Classes, settings: EnvSettings) -> None:
        own = settings.distilled
        rate = own.learning_rate or _RELATIVE_RATE * float(classes.backbone.text_tower.tokens.std())
        schedule = {"schedule": "fast", "steps": own.steps, "learning_rate": rate}
        super().__init__(classes, override(settings.prompt, schedule))
        self.teacher = Transductive(settings.transductive)
        self._damping = own.damping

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
            schedules.train_fast([context.requires_grad_()], loss, features, self.settings)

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
