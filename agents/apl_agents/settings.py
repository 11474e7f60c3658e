"""The settings of the built-in agents. This module loads no torch, so that a command can check them at once."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from pydantic.dataclasses import dataclass

from apl_gym.config.overrides import CHECKED


@dataclass(frozen=True, kw_only=True, config=CHECKED)
class PSPSettings:
    """The settings of `psp`. With `preset="paper"`, five of them have the paper's values as defaults."""

    hidden: PositiveInt = 256
    """The width of both hidden layers of the actor and the critics."""
    rank: PositiveInt | None = 32
    """The rank of the first layer's weight. None is a full weight of hidden × K × D."""
    learning_rate: PositiveFloat = 3e-4
    """The learning rate of all the Adam optimisers."""
    gamma: Annotated[float, Field(ge=0, le=1)] = 0.9
    """The discount factor, γ."""
    tau: Annotated[float, Field(gt=0, le=1)] = 0.1
    """The share of V that each update mixes into the target V, τ."""
    q_critic: Literal["linear", "joint", "top_k"] = "linear"
    """How Q takes a candidate's score: it multiplies an output (`linear`), or is an input (`joint`, the paper's). With
    `top_k` the agent picks the highest scores outright, and the factor is whether the candidate is among them."""
    score_prior: bool = True
    """Whether log π is taken relative to N(0, 1). Without that, as in the paper, μ and σ grow until the action is
    one-hot."""
    temperature: NonNegativeFloat = 0.03
    """The weight of log π in eq. 6 and 12. The paper's is 1."""
    standardise_rewards: bool = True
    """Whether rewards are brought to mean 0 and variance 1, so that one temperature suits any reward. The paper's are
    not."""
    buffer_threshold: NonNegativeInt = 1
    """τ_b: updates begin once the replay buffer holds more transitions than this."""
    updates_per_round: NonNegativeInt = 4
    """The number of gradient steps in `observe`, each on one transition. 0 freezes the agent."""
    replay_size: PositiveInt = 1000
    """The most transitions that the replay buffer keeps. The oldest go first, down to `buffer_threshold + 1`."""
    replay_megabytes: PositiveFloat = 2000
    """The most memory that the replay buffer takes, in the same way."""
    dtw_smoothing: PositiveFloat = 1.0
    """The γ of eq. 20's soft minimum."""
    full_table_rows: NonNegativeInt | None = 5000
    """Soft-DTW fills its whole table for up to this many candidates, and only a band of it for more. None, the
    paper's value, always fills the whole."""
    state: Literal["gradients", "features", "statistics"] = "gradients"
    """What the networks read of a candidate: eq. 2's gradient embedding, the image embedding alone, or
    statistics such as its uncertainty and coverage. Only with the last does a checkpoint fit any data."""
    critics: Literal["vector", "scalar"] = "vector"
    """Whether the critics give a value for each candidate, or one for the state as in plain SAC, which needs no
    alignment."""
    alignment: Literal["soft_dtw", "pad", "vae", "id"] = "soft_dtw"
    """How eq. 8 pairs the Q-values with the fewer targets: along Soft-DTW's path, by padding with zeros, by a VAE's
    codes, or by pool id."""
    episodes_per_task: PositiveInt = 1
    """In `apl train`, how many episodes play each task. With several, a reward counts by how far it exceeds the others'
    in the same round, which cancels the task's difficulty."""
    checkpoint: Path | None = None
    """A file that `PSP.save` wrote, to start from. It gives the networks' sizes, unless keywords do."""


PSP_PAPER = PSPSettings(
    q_critic="joint", score_prior=False, temperature=1.0, standardise_rewards=False, full_table_rows=None
)
"""The defaults of `psp` with `preset="paper"`."""


@dataclass(frozen=True, kw_only=True, config=CHECKED)
class PCBSettings:
    """The settings of PCB's balance sampler, which every `_pcb` agent takes beside its own."""

    proposal_share: Annotated[float, Field(gt=0, le=1)] | None = None
    """The proposal's size, as a share of the candidates and the labelled samples together. None is a tenth, and also
    lets PCB subsample a large pool for an agent that is slower for larger queries. With `preset="paper"` it is 0.1."""
    proposal_size: PositiveInt | None = None
    """A fixed size instead. Either is kept between the query size and the number of candidates."""
    fallback: Literal["next_rarest", "random"] = "next_rarest"
    """What to do when nothing in the proposal is predicted as the rarest class: go on to the next rarest, or fill the
    query at random, which is the default with `preset="paper"`."""


@dataclass(frozen=True, kw_only=True, config=CHECKED)
class AlfaMixSettings:
    """The settings of `alfa_mix`."""

    epsilon_step: Annotated[float, Field(gt=0, le=1)] = 0.2
    """The mixing strength ε rises by this, up to 1, until enough predictions change."""


@dataclass(frozen=True, kw_only=True, config=CHECKED)
class GCNALSettings:
    """The settings of `gcnal`."""

    pick: Literal["coreset", "uncertain"] = "coreset"
    """How to pick: farthest-first on the hidden layer (CoreGCN), or the scores nearest `margin` (UncertainGCN)."""
    margin: Annotated[float, Field(ge=0, le=1)] = 0.1
    """The predicted probability of being labelled that `pick="uncertain"` looks for."""
    width: PositiveInt = 128
    """The width of the hidden layer."""
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.3
    """The hidden layer's dropout rate in training. It is off when picking."""
    steps: PositiveInt = 200
    """The number of Adam steps in each round, each on all the nodes."""
    learning_rate: PositiveFloat = 1e-3
    """Adam's learning rate."""
    weight_decay: NonNegativeFloat = 5e-4
    """Adam's weight decay."""
    unlabelled_weight: PositiveFloat = 1.2
    """The weight of the unlabelled nodes' mean loss, against 1 for that of the labelled ones."""
    most_rows: PositiveInt = 10_000
    """More candidates are subsampled at random to this many, or to twice the query size if that is larger."""


@dataclass(frozen=True, kw_only=True, config=CHECKED)
class HerdingSettings:
    """The settings of `herding`."""

    width: PositiveFloat = 0.6
    """The width of the kernel exp(−‖x − x′‖² / width), on embeddings that are centred and normalised."""
    uncertainty: NonNegativeFloat = 1.0
    """Covering a sample is worth (1 − its margin) to this power. 0 is MaxHerding."""
    most_rows: PositiveInt = 4096
    """More candidates are subsampled at random to this many, since the kernel is quadratic in them. At most half of
    a subsample is picked: a larger query is made from several."""


@dataclass(frozen=True, kw_only=True, config=CHECKED)
class HerdingVariantSettings(HerdingSettings):
    """The settings of `herding`'s variants. The defaults are `herding_balanced`'s, and each other one changes a few."""

    width: PositiveFloat = 0.8
    """The width of the kernel, as for `herding`."""
    uncertainty: NonNegativeFloat = 0.5
    """Covering a sample is worth its doubt to this power."""
    first_uncertainty: NonNegativeFloat = 0.5
    """The same power, while there is no label."""
    doubt: Literal["classifier", "labels"] = "classifier"
    """A sample's doubt: 1 − the classifier's highest probability, or 1 − the margin of a linear model of the labels
    alone, which no class name can mislead."""
    balance: Annotated[float, Field(ge=0, le=4)] = 1.0
    """A sample's worth is divided by the labels of its predicted class, this query's included, to this power."""
    rarity: Annotated[float, Field(ge=0, le=4)] = 0.0
    """It is also divided by that class's predicted size in the pool, to this power."""
    avoid_junk: bool = False
    """Whether the gain of picking a sample, and the worth of covering it, go by its chance of not being junk."""
    discount_copies: bool = False
    """Whether a sample's worth is divided by the number of its near copies."""
    check_answers: bool = False
    """Whether a label covers its neighbours only as far as zero-shot and the other labels support it."""


@dataclass(frozen=True, kw_only=True, config=CHECKED)
class LearnedSettings:
    """The settings of `learned`, and of any other `CandidatePolicy`."""

    checkpoint: Path | None = None
    """A file that `apl train` wrote, in place of the weights that `learned` ships with."""
    most_rows: PositiveInt = 4096
    """More candidates are subsampled at random to this many, since the work is quadratic in them. A small query
    among many classes uses fewer."""


@dataclass(frozen=True, kw_only=True, config=CHECKED)
class SkactivemlSettings:
    """The adapter's settings for `skactiveml:Strategy`. Any other setting goes to the strategy's constructor."""

    classifier: Literal["learner", "logistic"] = "learner"
    """The classifier that the strategy consults: the environment's learner, through its probabilities for the
    candidates, or a logistic regression that is fitted to the labelled embeddings in each round."""
    most_rows: PositiveInt | None = None
    """More candidates are subsampled at random to this many, or to twice the query size if that is larger. None sets
    a limit only for a strategy whose time or memory needs one, and warns when it applies."""
