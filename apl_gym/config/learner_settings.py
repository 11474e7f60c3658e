"""The groups of settings of the built-in learners, and of robust training."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from pydantic.dataclasses import dataclass

from apl_gym.config.overrides import CHECKED

Training = Literal["plain", "gce", "joapr", "joapr_star"]
Combine = Literal["as", "ae", "log_mean_exp"]
Decay = Annotated[float, Field(ge=0, lt=1)]


@dataclass(frozen=True, kw_only=True, config=CHECKED)
class ScheduleSettings:
    """How a learner that is trained by gradient spends one round."""

    schedule: Literal["fast", "paper"] = "fast"
    """With "fast", a few full-batch Adam steps a round. With "paper", the published epochs of minibatch SGD."""
    learning_rate: PositiveFloat = 0.002
    """The peak of the cosine schedule."""
    steps: PositiveInt = 10
    """Full-batch Adam steps a round, on the `fast` schedule. JoAPR raises the default for prompts to 30."""
    betas: tuple[Decay, Decay] = (0.7, 0.95)
    """Adam's decay rates, on the `fast` schedule."""
    epochs: PositiveInt = 200
    """Epochs of SGD a round, on the `paper` schedule."""
    batch_size: PositiveInt = 32
    """Images in a minibatch, on the `paper` schedule."""


@dataclass(frozen=True, kw_only=True, config=CHECKED)
class PromptSettings(ScheduleSettings):
    """The `prompt` group: the layout of learned prompts, and how they are trained."""

    context: Literal["shared", "class", "description"] = "class"
    """Whether there is one set of context vectors for all prompts, one for each class, or one for each description."""
    start: str = "template"
    """The context's first values: "template", "random", or a template of your own such as "a sketch of {}."."""
    length: PositiveInt | None = None
    """Context vectors in a prompt. By default the template's tokens, or 16 random ones; extra ones are random."""
    position: Literal["front", "middle", "end"] | None = None
    """Where the class name stands. By default where the template has it, or at the end."""
    combine: Combine = "as"
    """How a class's descriptions are combined: by the mean logit ("as"), the mean embedding ("ae"), or eq. 15–16."""
    join: Literal["fitting", "literal"] = "fitting"
    """What stands between a name and its description: the verb that fits, or PCB's literal ", which is/has "."""
    anchor: NonNegativeFloat = 0.2
    """How strongly `coop` is pulled toward the zero-shot classifier at one label a class, on the `fast` schedule.
    0 is CoOp as published."""


@dataclass(frozen=True, kw_only=True, config=CHECKED)
class UPLSettings:
    """The `upl` group: unsupervised prompt learning, for the learners `upl` and `upl_star`."""

    per_class: PositiveInt = 16
    """How many of the zero-shot classifier's most confident images of each class stand in for labels."""
    prompts: PositiveInt = 16
    """How many prompts are trained, each from its own random start. Their logits are averaged."""


@dataclass(frozen=True, kw_only=True, config=CHECKED)
class PLOTSettings:
    """The `plot` group: several prompts for each class, matched with an image's places by optimal transport."""

    prompts: PositiveInt = 4
    """Prompts for each class."""
    epsilon: Annotated[float, Field(ge=0.03)] = 0.1
    """The weight of the plan's entropy. Below the limit, Sinkhorn's kernel would underflow."""
    iterations: PositiveInt = 100
    """The most iterations of Sinkhorn."""
    tolerance: NonNegativeFloat = 0.01
    """Sinkhorn stops once the places' scaling factors move by less than this on average."""


@dataclass(frozen=True, kw_only=True, config=CHECKED)
class XPLSettings:
    """The `xpl` group: two prompts that teach each other. A step has `prompt.batch_size` labelled images."""

    ratio: NonNegativeInt = 7
    """Unlabelled images in a step, as a multiple of `prompt.batch_size`. With 0 only the labels teach."""
    threshold: Annotated[float, Field(ge=0, le=1)] = 0.7
    """The least confidence of a pseudo-label."""
    weight: NonNegativeFloat = 1.0
    """The weight of the loss on the unlabelled images."""
    least_crop: Annotated[float, Field(gt=0, le=1)] = 0.08
    """The smallest share of an image's area that a view keeps."""
    flip: Annotated[float, Field(ge=0, le=1)] = 0.5
    """The probability that a view is mirrored. Give 0 where left and right matter, as with digits."""


@dataclass(frozen=True, kw_only=True, config=CHECKED)
class ResidualSettings(ScheduleSettings):
    """The `residual` group. That learner's logits are scale · (prior · zero-shot probabilities + intercept + xW)."""

    prior: NonNegativeFloat | Literal["auto"] = "auto"
    """The weight of the zero-shot probabilities. With "auto" it is as much as the labels support, and fades as they
    grow; or 0.3, if W is trained by gradient."""
    intercept: bool = True
    """Whether ridge regression has an intercept, as far as the labels show the classes to differ in size."""
    ridge: PositiveFloat = 0.5
    """The L2 penalty on W."""
    scale: PositiveFloat = 15.0
    """The factor that turns scores into logits."""
    by_gradient: bool = False
    """Train W on the schedule, not by ridge regression. Any `training` but "plain" does so anyway."""
    learning_rate: PositiveFloat = 0.003
    """The peak of the cosine schedule, if W is trained by gradient."""
    steps: PositiveInt = 40
    """Full-batch Adam steps a round, if W is trained by gradient on the `fast` schedule."""


@dataclass(frozen=True, kw_only=True, config=CHECKED)
class TransductiveSettings:
    """The `transductive` group: a Gaussian mixture that is fitted to the whole pool by EM."""

    steps: PositiveInt = 5
    """Iterations of EM."""
    shrinkage: PositiveFloat = 0.6
    """Added to the covariance's diagonal, in units of a typical eigenvalue: the 129th, or a small space's median."""
    label_weight: NonNegativeFloat = 10.0
    """While EM runs, a labelled image counts in its class's mean as this many more images."""
    text_weight: NonNegativeFloat = 45.0
    """A class's name counts in its mean as this many images."""
    balance: NonNegativeFloat = 0.45
    """How readily class sizes are evened out: the variance of the log sizes that one label a class cannot tell from
    none. 0 never evens them."""
    cross_check: bool = True
    """Hold out the labels in turn, to find the wrong ones and to weigh the mixture against ridge regression."""
    dimensions: PositiveInt = 320
    """Principal components kept, or twice the number of classes if that is more."""
    most_rows: PositiveInt = 6000
    """A larger pool is subsampled at random to this many images, or to 20 a class if that is more."""


@dataclass(frozen=True, kw_only=True, config=CHECKED)
class DistilledSettings:
    """The `distilled` group: prompts that are trained to imitate the `transductive` learner."""

    steps: PositiveInt = 12
    """Adam steps a round. The context is carried over between rounds."""
    learning_rate: PositiveFloat | None = None
    """By default a quarter of the spread of the backbone's token embeddings: 0.003 with CLIP, 0.046 with SigLIP."""
    damping: PositiveFloat = 15.0
    """Directions in which the pool varies less than this many typical eigenvalues weigh less in the loss."""


@dataclass(frozen=True, kw_only=True, config=CHECKED)
class RobustSettings:
    """The `robust` group: GCE and JoAPR, the two ways of training on labels that may be wrong."""

    q: Annotated[float, Field(gt=0, le=1)] = 0.7
    """GCE's exponent: near 0 the loss is cross-entropy, and at 1 the absolute error."""
    warm_up: NonNegativeInt | Literal["auto"] = "auto"
    """Epochs before JoAPR first partitions the labels; never the last epoch. With "auto" there are more if the labels
    look clean. A number also switches off the tie to the zero-shot classifier."""
    warm_up_loss: Literal["gce", "penalised"] = "gce"
    """The loss during the warm-up: GCE, or cross-entropy with a penalty on confidence, CE − α₁·H."""
    entropy_weight: NonNegativeFloat = 0.2
    """α₁, in the penalised loss CE − α₁·H."""
    regulariser: Literal["prior", "entropy"] = "prior"
    """What is added to the loss after the warm-up: KL(uniform ‖ mean prediction), or −H as on Food-101N."""
    prior_weight: NonNegativeFloat = 1.0
    """α₂, the weight of that term."""
    mixup: NonNegativeFloat = 0.001
    """The shares of a mixed pair are drawn from Beta(mixup, mixup). 0 switches mixing off."""
    equal_parts: bool = False
    """Whether the clean and the noisy part weigh the same, however large each is."""
