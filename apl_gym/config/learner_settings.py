"""The settings of the `transductive` learner. docs/transductive.md says how they were chosen.

The settings of training by gradient, and of the `residual` learner, which can be trained so.
"""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from pydantic.dataclasses import dataclass

from apl_gym.config.overrides import CHECKED


@dataclass(frozen=True, kw_only=True, config=CHECKED)
class TransductiveSettings:
    steps: PositiveInt = 5
    """Of EM."""
    shrinkage: PositiveFloat = 0.6
    """Added to the covariance's diagonal, in units of a middling eigenvalue."""
    label_weight: NonNegativeFloat = 10.0
    """While EM runs, a paid label counts in its class's mean as this many more images."""
    text_weight: NonNegativeFloat = 45.0
    """A class's name counts in its mean as this many images."""
    balance: NonNegativeFloat = 0.45
    """The variance of the log class sizes that one label a class cannot tell from none. 0 never evens the sizes."""
    cross_check: bool = True
    """Hold out the paid labels in turn, to find the wrong ones and to weigh the mixture against ridge regression."""
    dimensions: PositiveInt = 320
    """Principal components kept, or twice the number of classes if that is more."""
    most_rows: PositiveInt = 6000
    """A larger pool is thinned at random to this many rows, or to 20 a class if that is more."""


Training = Literal["plain", "gce", "joapr", "joapr_star"]
Decay = Annotated[float, Field(ge=0, lt=1)]


@dataclass(frozen=True, kw_only=True, config=CHECKED)
class ScheduleSettings:
    """The optimiser's work in one round."""

    schedule: Literal["fast", "paper"] = "fast"
    learning_rate: PositiveFloat = 0.002
    steps: PositiveInt = 10
    """Full-batch Adam steps a round, on the `fast` schedule."""
    betas: tuple[Decay, Decay] = (0.7, 0.95)
    epochs: PositiveInt = 200
    """Epochs of SGD a round, on the `paper` schedule."""
    batch_size: PositiveInt = 32


@dataclass(frozen=True, kw_only=True, config=CHECKED)
class ResidualSettings(ScheduleSettings):
    """The `residual` learner's logits are scale · (prior · zero-shot probabilities + intercept + xW)."""

    prior: NonNegativeFloat | Literal["auto"] = "auto"
    """With "auto": as much as the paid labels bear out, fading as they grow; or 0.3, if trained by gradient."""
    intercept: bool = True
    """Give ridge regression an intercept, as far as the paid labels show the classes to differ in size."""
    ridge: PositiveFloat = 0.5
    scale: PositiveFloat = 15.0
    by_gradient: bool = False
    """Train W on the schedule, not by ridge regression. Any `training` but "plain" does so anyway."""
    learning_rate: PositiveFloat = 0.003
    steps: PositiveInt = 40


@dataclass(frozen=True, kw_only=True, config=CHECKED)
class RobustSettings:
    """GCE and JoAPR. See docs/noise.md."""

    q: Annotated[float, Field(gt=0, le=1)] = 0.7
    """GCE's exponent: near 0 it is cross-entropy, and at 1 the absolute error."""
    warm_up: NonNegativeInt | Literal["auto"] = "auto"
    """Epochs before the first partition. "auto" takes the more, the cleaner the labels look."""
    warm_up_loss: Literal["gce", "penalised"] = "gce"
    entropy_weight: NonNegativeFloat = 0.2
    """α₁, in the penalised loss CE − α₁·H."""
    prior_weight: NonNegativeFloat = 1.0
    """α₂, on KL(uniform ‖ mean prediction)."""
    mixup: NonNegativeFloat = 0.001
    """The shares of a mixed pair are drawn from Beta(mixup, mixup). 0 switches mixing off."""
    equal_parts: bool = False
    """Whether the clean and the noisy part weigh the same, however large each is."""
