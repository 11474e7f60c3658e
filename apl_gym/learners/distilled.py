"""Real prompts, trained on the `transductive` learner's soft labels over the pool."""

import numpy as np
from torch import Tensor

from apl_gym.classes import Classes
from apl_gym.learners.coop import CoOp
from apl_gym.learners.transductive import Transductive
from apl_gym.options import override
from apl_gym.pool import Pool
from apl_gym.settings import EnvSettings


class Distilled(CoOp):
    takes_pseudo_labels = False

    def __init__(self, classes: Classes, settings: EnvSettings) -> None:
        super().__init__(classes, override(settings.prompt, vars(settings.distilled)))
        self.teacher = Transductive(settings.transductive)

    def reset(self, pool: Pool, rng: np.random.Generator) -> None:
        super().reset(pool, rng)
        self.teacher.reset(pool, rng)

    def fit(self, ids: np.ndarray, targets: Tensor, weights: Tensor) -> None:
        self.teacher.fit(ids, targets, weights)
        everything = np.arange(self.pool.size)
        soft = self.teacher.logits(self.pool.features(everything)).softmax(dim=1)
        super().fit(everything, soft, soft.new_ones(len(soft)))
