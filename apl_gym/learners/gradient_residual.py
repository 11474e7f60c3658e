"""The `residual` model, trained by gradient, which GCE and JoAPR need."""

import numpy as np
from torch import Tensor

from apl_gym.learners.gradient import GradientLearner
from apl_gym.learners.residual import Residual
from apl_gym.training.settings import ResidualSettings

_AUTO_PRIOR = 0.3  # not estimated, since the labels that would judge zero-shot may be the wrong ones


class GradientResidual(Residual, GradientLearner):
    """Each round starts from W = 0, and so forgets what it memorised in the last."""

    settings: ResidualSettings

    def fit(self, ids: np.ndarray, targets: Tensor, weights: Tensor) -> None:
        self.prior = _AUTO_PRIOR if self.settings.prior == "auto" else self.settings.prior
        self.intercept = targets.new_zeros(len(self.pool.classes))
        self.coefficients = coefficients = targets.new_zeros(len(self.pool.classes), self.pool.dim)
        self.descend([coefficients], lambda: self.logits, ids, targets, weights)
        self.coefficients = coefficients.detach()
